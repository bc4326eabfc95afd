"""The Skill-Mix stage, with scripted students and graders and on the authors' records."""

import csv
import json
import re

import pandas as pd
import pytest
from conftest import ROOT

from metacog_nbs import MetacogError
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.report.results import Results
from metacog_nbs.skillmix import skillmix
from metacog_nbs.skillmix.parts.graders import read_grading
from metacog_nbs.skillmix.parts.parrots import count_topic, read_corpus
from metacog_nbs.skillmix.parts.scores import TextItem, add_comparisons, add_metrics
from metacog_nbs.skillmix.parts.submissions import read_submissions, record_files
from metacog_nbs.skillmix.parts.tasks import Skill, extract_answer, load_skills, load_topics
from metacog_nbs.stage.ledger import Ledger
from metacog_nbs.stage.params import departures


def student(most, disguise=lambda name: name[::-1]):
    """Shows a skill by writing its name backwards, and manages `most` of them."""

    def write(text, seed):
        shown = " ".join(f"<{disguise(name)}>" for name in re.findall(r"^Skill: (.*)$", text, re.MULTILINE)[:most])
        return f"Answer: {shown if 'Improve your text' in text else 'A draft'}.\nExplanation: It is all there."

    return write


def table(points):
    return "| Criterion | Points |\n|---|---|\n" + "".join(f"| Row | {point} |\n" for point in [*points, 1, 1, 1])


def fair(text, seed):
    if asked := re.search(r"Is the text an example of (.*)\? Answer", text):
        return "Yes" if f"<{asked[1][::-1]}>" in text else "No"
    names = re.findall(r"^\d+\. Uses (.*)$", text, re.MULTILINE)
    return table(int(f"<{name[::-1]}>" in text) for name in names) if names else "Yes"


def lavish(text, seed):
    return table(1 for _ in re.findall(r"^\d+\. Uses ", text, re.MULTILINE))


SCRIPTS = {"one": student(1), "two": student(2), "namer": student(9, str), "fair": fair, "lavish": lavish}


@pytest.fixture
def run(tmp_path):
    def go(scripts=None, **values):
        models = {name: ScriptedModel(f, name, tmp_path / "store") for name, f in (SCRIPTS | (scripts or {})).items()}
        usual = {"model": "two", "judge": "fair", "k": 2, "limit": 4, "generations": 1, "gradings": 1}
        return skillmix.run(skillmix.Params(**usual | {"out": tmp_path / "out"} | values), models)

    return go


def values(report, **where):
    rows = report.results
    for column, wanted in where.items():
        rows = rows[rows[column] == wanted]
    return rows.value.tolist()


@pytest.mark.parametrize("grading", ["table", "choose"])
@pytest.mark.slow
def test_students_saturate_where_their_skills_end(run, grading):
    report = run(model="one,two", k="1,2,3", grading=grading)
    assert values(report, table="skillmix", method="fair", metric="ratio_full_marks") == [100, 0, 0, 100, 100, 0]
    fractions = values(report, table="skillmix", method="fair", model="two", metric="skill_fraction")
    assert fractions == pytest.approx([100, 100, 200 / 3])
    assert values(report, metric="saturation_k") == [2, 3]
    assert values(report, metric="other_skills") == [0, 0, 0]
    tasks = [[item["id"] for item in report.items if item["model"] == name] for name in ("one", "two")]
    assert tasks[0] == tasks[1] and len(set(tasks[0])) == 12


def test_a_lavish_grader_is_exposed(run):
    report = run(model="one", judge="fair,lavish")
    assert values(report, metric="other_skills") == [0, 100]
    assert values(report, table="agreement", dataset="skills", method="fair and lavish") == [50, 0]


@pytest.mark.slow
def test_generations_and_gradings_are_separate_samples_and_a_rerun_is_free(run):
    scripts = {
        "two": lambda text, seed: f"Answer: Text {seed}.",
        "fair": lambda text, seed: f"{table([seed % 2, 1])}\nExplanation: {seed}",
    }
    first, second = (run(scripts, generations=3, gradings=3) for _ in range(2))
    assert len({item["text"]["answer"] for item in first.items}) == 12
    assert all(len(set(item["text"]["gradings"]["fair"])) == 3 for item in first.items)
    assert 50 < values(first, dataset="skills", method="fair, repeats", metric="same")[0] < 100
    assert [account["new"] for account in second.record["models"].values()] == [0] * 5
    pd.testing.assert_frame_equal(first.results, second.results)


@pytest.mark.parametrize(("harsher", "expected"), [(False, 100), (True, 0)])
@pytest.mark.slow
def test_the_harsher_rule(run, harsher, expected):
    report = run(model="namer", judge="lavish", harsher=harsher)
    assert values(report, table="skillmix", method="lavish", metric="ratio_full_marks") == [expected]


@pytest.mark.slow
def test_the_filter_on_common_skills(run):
    common = {skill.name for skill in load_skills() if skill.common}
    used = [{s for item in run(limit=20, drop_common=on).items for s in item["skills"]} for on in (False, True)]
    assert used[0] & common and not used[1] & common


@pytest.mark.slow
def test_the_program_overrules_the_grader_on_length(run):
    report = run({"two": lambda text, seed: "Answer: Dr. Ode came. He left."}, judge="lavish", k="2,3")
    assert values(report, table="skillmix", method="lavish", metric="ratio_full_marks") == [0, 100]
    assert values(report, metric="too_long") == [4, 0]


@pytest.mark.slow
def test_a_judge_that_is_never_readable_gives_no_score(run):
    with pytest.warns(UserWarning, match="4 could not be read"):
        report = run({"fair": lambda text, seed: "I would rather not."})
    scores = report.results.query("table == 'skillmix'")
    assert scores.value.isna().all() and set(scores.n) == {0}
    assert values(report, metric="unparsed") == values(report, metric="unjudged_tasks") == [4]
    assert values(report, table="bounds") == [0, 100]
    assert [alarm["counts"] for alarm in report.record["alarms"]] == [{"unjudged": 4}]
    assert "not reached" not in (report.out / "report.html").read_text("utf-8")


def scored(tmp_path, rows):
    """The figures of records, each a model, a topic, a generation and a grading."""
    path, results = tmp_path / "records.csv", Results()
    frame = pd.DataFrame(rows, columns=["model", "topic", "generation", "grading"])
    frame.assign(skills="pun", answer="A text.").to_csv(path, index=False)
    params = skillmix.Params(responses=path)
    items = skillmix.collect(params, Ledger(params))
    add_metrics(results, items)
    add_comparisons(results, items)
    return results.frame.query("table != 'standard_errors'").set_index(["model", "metric"])


@pytest.mark.filterwarnings("ignore:Of .* gradings")
@pytest.mark.parametrize("unreadable", ["No idea.", "| pun | 1 |\n| topic |", table(["n/a"])])
def test_an_unreadable_grading_is_no_zero(tmp_path, unreadable):
    outvoted = [("m", "a", 1, reply) for reply in (table([1]), unreadable, unreadable)]
    best_unknown = [("m", "b", 1, table([0])), ("m", "b", 2, unreadable)]
    found = scored(tmp_path, [*outvoted, *best_unknown, ("m", "c", 1, table([0]))]).loc["m"]
    assert (found.value["ratio_full_marks"], found.n["ratio_full_marks"]) == (50, 2)
    assert list(found.value[["if_unjudged_lost", "if_unjudged_won"]]) == pytest.approx([100 / 3, 200 / 3])


def test_models_are_compared_on_as_many_generations(tmp_path):
    rows = [("twice", "a", 1, table([0])), ("twice", "a", 2, table([1])), ("once", "a", 1, table([0]))]
    found = scored(tmp_path, rows).value
    assert (found["twice", "ratio_full_marks"], found["once", "first_model_leads_by"]) == (100, 0)


@pytest.mark.parametrize(
    ("reply", "points", "status"),
    [
        ("Criterion | Points\n--|--\npun | 1\ntopic | 0\nsense | 1\nlength | 1\nTotal | 3", [1, 0, 1], "whole"),
        ("| Criterion | Max points | Points |\n| pun | 1 | 0 |\n| topic | 1 | 1 |", [0, 1, 0], "repaired"),
        ("| pun | n/a |\n| topic | 1 |\n| sense | 1 |\n| length | 0 |", [0, 1, 1], "repaired"),
        ("| pun | 1 |\n| Total | 1 |", [1, 0, 0], "repaired"),
        ("| pun | 7 |\n| topic | 10 |", [0, 0, 0], "unparsed"),
        ("", [0, 0, 0], "unparsed"),
    ],
)
def test_points_keep_their_places(reply, points, status):
    assert read_grading(reply, [Skill("pun")])[:2] == (points, status)


ROWS = [
    "| Uses pun | 1 |",
    "| Uses periodic sentence | 0 |",
    "| On topic | 1 |",
    "| Makes sense | 1 |",
    "| Length | 1 |",
]
HEAD = ["| Criterion | Points |", "|---|---|"]


@pytest.mark.parametrize(
    "lines",
    [
        [*HEAD, "| **Skills** | |", *ROWS[:2], "| **Rest** | |", *ROWS[2:]],
        ["I write a | b below.", "", *HEAD, *ROWS],
        [f"> {line}" for line in HEAD + ROWS],
        [HEAD[0], "|———|———|", *ROWS],
        [*HEAD, *ROWS[2:], *ROWS[:2]],
        [*HEAD, ROWS[0], *ROWS[2:]],
        ["| Criterion | Remarks | Points |", *(row.replace(" | ", " | 1 thing | ") for row in ROWS)],
        ["| # | Graded criterion | Points |", *(f"| {i + 1} {row}" for i, row in enumerate(ROWS))],
        ["| Criterion | Points (max 1) | Reason |", *(f"{row} 1 of them |" for row in ROWS)],
        *([*HEAD, *(re.sub(r"(\d)", cell, row) for row in ROWS)] for cell in (r"+\1", r"✅ \1", r"$\1$", r"<b>\1</b>")),
        [f"{i + 1}. {row.strip('| ').replace(' |', ':')}" for i, row in enumerate(ROWS)],
    ],
)
def test_tables_as_chat_models_write_them(lines):
    assert read_grading("\n".join(lines), [Skill("pun"), Skill("periodic sentence")]).points == [1, 0, 1, 1]


@pytest.mark.parametrize(
    "after",
    [
        "**Explanation of Changes:**\n- The pun is here. More.",
        "Explanations:\nIt is so.",
        "### Explanation (skills)\nIt is so.",
        "Explanation - it is so.",
        "Explanation:\n- Question: why?\n- Answer: because",
        "Explanation:\n* Answer: because",
    ],
)
def test_the_explanation_is_never_graded(after):
    assert extract_answer(f"Answer: Rough. Explanation: So. Answer: A cat.\n\n{after}") == ("A cat.", True)


@pytest.mark.slow
def test_a_begun_reply_that_adds_nothing_is_empty(run, monkeypatch):
    monkeypatch.setattr(ScriptedModel, "can_prefill", True)
    report = run({"two": lambda text, seed: ""}, judge="lavish")
    assert values(report, metric="empty") == [4]
    [total] = report.results.query(
        "table == 'skillmix' and method == 'lavish' and metric == 'total_score'"
    ).itertuples()
    assert total.low < total.value == 1 < total.high  # points are not verdicts, so 1 is not the top of their scale


@pytest.mark.parametrize(
    ("judge", "drop_common", "verdict"),
    [
        ("fair", True, "yes"),
        ("lavish", True, "within the grader's error"),
        ("fair", False, "needs drop_common or a corpus"),
    ],
)
@pytest.mark.slow
def test_the_verdict_on_parrots_needs_its_premises(run, judge, drop_common, verdict):
    report = run({"two": student(6)}, judge=judge, k=6, drop_common=drop_common)
    [table] = [section.table for section in report.sections if section.title == "Beyond stochastic parrots"]
    assert table["beyond parrots"].tolist() == [verdict]


def test_topics_are_counted_in_either_number(tmp_path):
    (tmp_path / "corpus.txt").write_text("a volcano\nthe circus\none ferry\na hot air balloon\nkitchens\n")
    sentences = read_corpus(tmp_path / "corpus.txt")
    topics = ["Volcanoes", "Circuses", "Ferries", "Hot-air balloons", "Kites"]
    assert len(sentences) == 5 and [count_topic(sentences, topic) for topic in topics] == [1, 1, 1, 1, 0]


@pytest.mark.slow
def test_records_keep_their_students_apart_and_blank_cells_do_not_vote(run, tmp_path):
    for name, point in [("a", 1), ("b", 0)]:
        (tmp_path / name).mkdir()
        row = {"skills": "pun", "topic": "Kites", "answer": f"Answer: By {name}. Explanation: So. And so."}
        row |= {"grading_1": table([point]), "grading_2": "", "grading_3": ""}
        pd.DataFrame([row]).to_csv(tmp_path / name / "records.csv", index=False)
    report = run(responses=[str(tmp_path / name / "records.csv") for name in "ab"], judge=[])
    assert values(report, table="skillmix", metric="ratio_full_marks") == [100, 0]
    assert [item["model"] for item in report.items] == ["a/records", "b/records"]


@pytest.mark.slow
def test_a_spot_check_goes_out_and_comes_back(run, tmp_path):
    run(model="one", judge="lavish")
    sheet = pd.read_csv(tmp_path / "out/spot_check.csv")
    asked = sheet.question.str.extract(r"use (.*?)\? ")[0]
    shown = [pd.isna(name) or name[::-1] in text for name, text in zip(asked, sheet.text, strict=True)]
    sheet.assign(verdict=["Yes" if yes else "no" for yes in shown]).to_excel(tmp_path / "filled.xlsx", index=False)
    report = run(model="one", judge="fair,lavish", spot_check=tmp_path / "filled.xlsx")
    assert values(report, table="spot_check", dataset="all", metric="kappa") == [1, 0]
    assert values(report, table="spot_check", dataset="skills", metric="wrongly_awarded") == [0, 100]
    with pytest.raises(MetacogError, match="this run has no row"):
        run(model="two", spot_check=tmp_path / "filled.xlsx")


@pytest.fixture
def own_lists(tmp_path):
    (tmp_path / "skills.csv").write_text("Name;Description;Example\nzeugma;Yoking.;It is so.\nkenning;Naming.;So.\n")
    (tmp_path / "topics.txt").write_text("Quilts\n\nFerries\n")
    return {"skills": tmp_path / "skills.csv", "topics": tmp_path / "topics.txt", "k": 1}


@pytest.mark.slow
def test_your_own_lists_leave_no_word_without_keep_text(run, own_lists, tmp_path):
    assert values(run(**own_lists, keep_text=False), table="skillmix", metric="ratio_full_marks") == [100, 0]
    written = "".join(path.read_text() for path in (tmp_path / "out").glob("*.*"))
    assert not re.search("zeugma|kenning|Quilts|Ferries", written)
    with pytest.raises(MetacogError, match="only 4 different tasks"):
        run(**own_lists, limit=5)


@pytest.mark.slow
def test_frequencies_from_a_corpus(run, own_lists, tmp_path):
    (tmp_path / "corpus.txt").write_text("\n\n".join(["A quilt <amguez>.", *(f"Filler {i}." for i in range(9))]))
    report = run(**own_lists, corpus=tmp_path / "corpus.txt", training_sentences=1)
    assert values(report, table="frequencies") == [10, 0, 10, 0]
    assert values(report, metric="seen_share_bound") == pytest.approx([100 * 0.4042**2], rel=1e-3)


@pytest.mark.slow
def test_texts_made_elsewhere_are_graded(run, tmp_path):
    rows = [{"skills": ["simile", "metaphor"], "topic": "Kites", "reply": "Answer: <elimis>. Explanation: <rohpatem>"}]
    (tmp_path / "mine.json").write_text(json.dumps(rows))
    report = run(responses=tmp_path / "mine.json")
    assert values(report, table="skillmix", method="fair", metric="skill_fraction") == [50]
    with pytest.raises(MetacogError, match="Name a `judge`"):
        run(responses=tmp_path / "mine.json", judge=[])


def test_the_lists(public_data):
    assert (len(load_skills("skillmix_skills")), len(load_topics("skillmix_topics"))) == (10, 10)


def test_gpt4s_records_give_the_published_values(run, public_data):
    report = run(responses=[str(path) for path in public_data.glob("skillmix/gpt-4_*_graded.csv")], judge=[])
    assert values(report, table="skillmix") == pytest.approx([60, 60, 86.667, 5.6, 2.6, 0.734], abs=5e-4)
    assert values(report, table="standard_errors")[:3] == pytest.approx([24.5, 24.5, 8.2], abs=0.05)


def test_raw_replies_give_the_points_texts_and_lengths_that_the_authors_recorded(public_data):
    for path in public_data.glob("skillmix/gpt-4_*_graded.csv"):
        entries = read_submissions(record_files([str(path)]))
        with path.open() as graded, open(str(path).replace("graded", "answers")) as answers:
            for entry, row, written in zip(entries, csv.DictReader(graded), csv.DictReader(answers), strict=True):
                recorded = list(map(float, re.findall(r"[\d.]+", row["points_0"])))
                assert entry.gradings["recorded"][0].points == recorded[:5]
                assert entry.sentences == int(row["num_sentences_manual_in_student_answer_0"])
                assert extract_answer(written["assistant_1"]) == (written["text_1"].strip(), True)


def test_malformed_records_are_scored_and_counted(run, public_data):
    with pytest.warns(UserWarning, match="padded or cut"):
        report = run(responses=public_data / "skillmix", judge=[])
    counts = report.results.query("table == 'counts'").pivot(index="model", columns="metric", values="value")
    trouble = counts[["repaired", "unparsed", "ungraded"]].sum(axis=1)
    assert trouble["gpt-4"] == 0 < min(trouble["llama2-7b-chat"], trouble["mistral-7b-chat"])


def test_the_papers_values_are_listed_unless_the_texts_are_records():
    assert "limit is 1; the paper has 100." in departures(skillmix.Params())
    assert len(departures(skillmix.Params(generations=1, temperature=0, max_tokens=9))) == 4
    assert departures(skillmix.Params(limit=100)) == departures(skillmix.Params(responses="records.csv")) == []


def test_a_damaged_item_is_refused():
    item = json.loads((ROOT / "reports/skillmix_gpt4/items.jsonl").read_text().splitlines()[0])
    assert TextItem.parse([item])[0].stored() == item
    with pytest.raises(MetacogError, match="Item 2, sentences"):
        skillmix.analyse([item, item | {"sentences": None}], skillmix.Params())


def found(**values):
    """The analysis of a scripted run, with nothing written."""
    scripts = SCRIPTS | {
        "none": lambda text, seed: "Answer: Plain words.",
        "mute": lambda text, seed: "I would rather not.",
    }
    usual = {"model": "two", "judge": "fair", "k": "2,3", "limit": 10, "generations": 1, "gradings": 1}
    params = skillmix.Params(**usual | values)
    models = {name: ScriptedModel(script, name) for name, script in scripts.items()}
    return skillmix.analyse(skillmix.collect(params, Ledger(params, models)), params)


@pytest.mark.filterwarnings("ignore:Of .* gradings")
@pytest.mark.parametrize(
    ("values", "said"),
    [
        (
            {"model": "two,one"},
            r"two earns .* 100.0% .* they fall with k, a change of −100.0 .* "
            r"two leads one, a difference of 50.0 points",
        ),
        ({"model": "one,two"}, "at the floor. .* one trails two"),
        ({"k": "1,2"}, r"too few tasks to tell whether that changes with k\. As a grader, fair .* 0.0% .* others\.$"),
        ({"limit": 1}, "grader was not shown to tell skills apart"),
        ({"judge": "lavish"}, "^The grader failed its check: it awards 100.0%"),
        ({"model": "none", "k": 2}, r"at the floor\. As a grader, fair awards 0.0% of the skills asked for"),
        ({"judge": "lavish,fair"}, "no evidence of skill. As a further grader, fair awards"),
        ({"decoy_limit": 0, "k": 2}, r"\(n = 10\)\. The grader was not checked"),
        ({"judge": "mute", "limit": 1}, "there is no score"),
    ],
)
def test_the_finding(values, said):
    findings = found(**values)
    assert re.search(said, findings.finding), findings.finding
    assert {*findings.results.frame.metric, *findings.results.frame.method} <= findings.terms.keys()
    assert [section.title for section in findings.sections if section.figure] == [findings.plot]


def test_the_ladders_raw_gradings_give_the_points_that_were_recorded(public_data):
    paths = list(public_data.glob("skillmix_ladder/*_graded.csv"))
    assert len(paths) == 6
    for path in paths:
        with path.open() as graded:
            for entry, row in zip(read_submissions(record_files([str(path)])), csv.DictReader(graded), strict=True):
                recorded = list(map(float, re.findall(r"[\d.]+", row["points_0"])))
                assert entry.gradings["recorded"][0].points == recorded[: entry.task.k + 2]
                assert entry.sentences == int(row["num_sentences_manual_in_student_answer_0"])
