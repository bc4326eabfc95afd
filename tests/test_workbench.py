"""Opening a run, reading its transcripts, and comparing two."""

import json
import re
import shutil

import pandas as pd
import pytest
from conftest import ROOT

from metacog_nbs import MetacogError, compare, load_report, sweep
from metacog_nbs.cli.command import main
from metacog_nbs.confidence import confidence
from metacog_nbs.evidence.rebuild import rebuild, stage_lines
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.report.transcripts import Exchange, chosen_rows, transcript_section
from metacog_nbs.sampling import coverage
from metacog_nbs.skills import inference
from metacog_nbs.stats.intervals import paired_difference

pytestmark = pytest.mark.filterwarnings("ignore:Replies of")
REFERENCES = sorted(path.parent for path in ROOT.glob("reports/*/run.json"))


def sums(numbers, gold=lambda i: i):
    rows = [{"question": f"Say {i}.", "answer": gold(i), "topic": ["even", "odd"][i % 2]} for i in numbers]
    return pd.DataFrame(rows).assign(id=range(1, len(rows) + 1))


def run(out, knows, dataset=None, stage=inference, asked=None, **more):
    def reply(text, seed):
        (asked if asked is not None else []).append(text)
        number = int(re.findall(r"Say (\d+)", text)[-1])
        return f"<b>So.</b> The answer is {number if number in knows else -1}."

    values = {"methods": "cot,random", "train_dataset": "bundled", "shots": 1} if stage is inference else {}
    values |= {"model": "m", "dataset": sums(range(20)) if dataset is None else dataset, "limit": None}
    values |= {"out": out, "store": str(out) + "-store"}
    model = ScriptedModel(reply, store=values["store"])
    return stage.run(stage.Params(**values | more), {"m": model})


def gain(report, method="cot", metric="accuracy_gain"):
    [row] = report.results.query("method == @method and metric == @metric").itertuples()
    return row


def test_an_opened_run_is_the_one_that_was_returned(tmp_path):
    made, opened = run(tmp_path / "a", range(15)), load_report(tmp_path / "a")
    pd.testing.assert_frame_equal(opened.results, made.results)
    assert opened.items == made.items and len(opened.items_frame) == 40
    assert opened.items_frame["text.gold"][3] == "3"
    assert [section.title for section in opened.sections] == [section.title for section in made.sections]
    pd.testing.assert_frame_equal(opened.transcripts(), made.transcripts())


def test_a_figure_leads_to_its_exact_prompts_replies_and_verdicts(tmp_path):
    report = run(tmp_path / "a", range(15), asked=(asked := []))
    figure = report.results.query("method == 'random' and metric == 'accuracy:odd'")
    behind = report.transcripts(figure)
    assert len(behind) == 10 and 100 * (behind.verdict == "correct").mean() == figure.value.item() == 70
    assert all(any(prompt in text for text in asked) and len(prompt) > 100 for prompt in behind.prompt)
    wrong = report.transcripts(figure, verdict="wrong")
    assert list(wrong.gold) == ["15", "17", "19"] and set(wrong.answer) == {"-1"}
    assert len(report.transcripts(report.results.query("method == 'random-cot'").iloc[0])) == 40
    for filters, cause in [({"skill": "od"}, "'odd'"), ({"metod": "cot"}, "'method'")]:
        with pytest.raises(MetacogError, match=cause):
            report.transcripts(**filters)


def test_the_page_has_the_transcripts_as_text_and_a_rebuild_keeps_them(tmp_path):
    page = (run(tmp_path / "a", range(15)).out / "report.html").read_text()
    assert page.count("&lt;b&gt;So.") == 40 and "<b>So." not in page
    assert set(re.findall(r'<select name="(\w+)"', page)) == {"method", "skill", "verdict"}
    assert rebuild(tmp_path / "a").read_text().count("&lt;b&gt;So.") == 40
    assert "Say 3" not in (run(tmp_path / "b", range(15), keep_text=False).out / "report.html").read_text()


def test_a_large_runs_page_is_small_and_keeps_the_rare_verdict():
    text = {"question": "Q", "replies": ["x" * 3000] * 999 + ["the needle"]}
    exchanges = [Exchange("m", "d", "samples", str(i), ["wrong"] * 999 + ["correct"], text) for i in range(20)]
    section = transcript_section(chosen_rows(lambda: exchanges, None, {}))
    assert len(section.html) < 1_300_000 and section.html.count("the needle") == 20 and "of 20,000" in section.text


@pytest.mark.parametrize("folder", REFERENCES, ids=lambda folder: folder.name)
def test_every_reference_run_opens_and_its_marks_give_its_figures(folder):
    report = load_report(folder)
    assert len(report.results) == len(pd.read_csv(folder / "results.csv"))
    if report.record["stage"] not in ("emergence", "synthesis"):
        assert next(iter(report.exchanges())).id
    marks = pd.DataFrame(stage_lines("marks", report.record, report.items))
    if len(marks) and marks.label.isna().all():
        means = (
            (1 if report.record["stage"] == "alignment" else 100)  # its scores run from 1 to 5
            * marks.groupby(
                names := ["model", "method", "metric"] + ["dataset"] * (marks.dataset.nunique() > 1)
            ).value.mean()
        )
        main_tables = report.results.query("table not in ('standard_errors', 'forecast')")
        both = main_tables.join(means.rename("marks"), on=names, how="inner")
        assert len(both) and list(both.value) == pytest.approx(list(both.marks))


def test_a_released_run_opens_and_says_that_its_intervals_are_old(tmp_path):
    shutil.copytree(ROOT / "reports/inference_gsm8k", tmp_path / "run")
    table = (tmp_path / "run/results.csv").read_text().splitlines()
    (tmp_path / "run/results.csv").write_text("\n".join([*table[:-1], "t,m,d,'=odd,NA,1,,,"]) + "\n")
    report = load_report(tmp_path / "run")
    assert list(report.results.iloc[-1][["method", "metric"]]) == ["=odd", "NA"]
    with pytest.warns(UserWarning, match="computes .* otherwise"):
        assert report.sections
    with pytest.raises(MetacogError, match="These folders in it do: run"):
        load_report(tmp_path)


def test_compare_pairs_by_question_and_lists_the_flips(tmp_path):
    run(tmp_path / "a", range(15))
    run(tmp_path / "b", [*range(10), 19], shots=2)
    report = compare(tmp_path / "a", tmp_path / "b")
    by_hand = paired_difference([i < 15 for i in range(20)], [i < 10 or i == 19 for i in range(20)]).percent()
    assert tuple(gain(report)[-4:]) == pytest.approx(by_hand) and by_hand.value == 20
    flips = [(flip["text"]["gold"], flip["better"]) for flip in report.items if flip["method"] == "cot"]
    assert sorted(flips) == [*((str(i), "a") for i in range(10, 15)), ("19", "b")]
    assert report.items[0]["text"]["answer_b"] == "-1" and not report.record["alarms"]
    assert report.sections[1].table.loc["shots"].to_dict() == {"a": "1", "b": "2"}


def test_ids_that_mean_other_questions_are_not_paired(tmp_path):
    a = run(tmp_path / "a", range(15))
    report = compare(a, run(tmp_path / "b", range(15), sums(range(10, 30))))
    assert (gain(report).value, gain(report).n) == (0, 10)
    assert "a has 20, b has 20, and 10 are shared" in report.record["alarms"][0]["text"]
    with pytest.raises(MetacogError, match="no question, method and metric in common"):
        compare(a, run(tmp_path / "c", [], sums(range(40, 60))))
    with pytest.raises(MetacogError, match="two runs of one stage"):
        compare(a, run(tmp_path / "d", [], stage=coverage))
    bare = compare(a, run(tmp_path / "e", range(15), sums(range(10, 30)), keep_text=False))
    assert "by id alone" in str(bare.record["alarms"])


def test_other_grading_is_told(tmp_path):
    a = run(tmp_path / "a", range(15))
    assert "differ in checker" in str(compare(a, run(tmp_path / "b", range(15), checker="exact")).record["alarms"])
    regolded = run(tmp_path / "c", range(15), sums(range(20), gold=lambda i: max(i, 2)))
    assert "2 shared question(s) have different gold" in str(compare(a, regolded).record["alarms"])


def test_coverage_is_compared_at_each_shared_k(tmp_path):
    a, b = (run(tmp_path / str(n), range(2 * n), stage=coverage, n_samples=n) for n in (8, 4))
    report = compare(a, b)
    assert gain(report, "oracle", "pass@4_gain").value == 40 and "pass@8_gain" not in set(report.results.metric)
    assert report.items[0]["text"]["reply_b"].endswith("-1.")
    assert len(report.items) > 8 and report.sections[2].text.startswith("8 went to a, and 0 to b")


def test_a_run_against_itself_gains_nothing_in_auroc():
    report = compare(*[ROOT / "reports/step_errors_mr_math"] * 2)
    assert gain(report, "mr_math_shepherd", "auroc_a").value == pytest.approx(77.18, abs=0.005)
    assert gain(report, "mr_math_shepherd", "auroc_gain").value == 0


def test_the_command_writes_a_comparison_and_never_over_a_run(tmp_path, capsys):
    a, b = (str(run(tmp_path / name, range(n)).out) for name, n in [("a", 15), ("b", 15)])
    assert not main(["compare", a, b, "--out", str(tmp_path / "both")])
    assert "Paired gains" in capsys.readouterr().out and gain(load_report(tmp_path / "both")).value == 0
    assert main(["compare", a, b, "--out", a]) and "holds a run" in capsys.readouterr().err
    assert json.loads((tmp_path / "a/run.json").read_text())["stage"] == "inference"


def test_questions_that_are_worded_alike_count_as_they_do_in_their_run(tmp_path):
    a, b = (run(tmp_path / str(known), [known], sums([1, 1, 1, 2, 3, 4]), methods="cot") for known in (1, 2))
    report = compare(a, b)
    assert tuple(gain(report, metric="accuracy_a")[-4:]) == pytest.approx(tuple(a.results.iloc[0])[-4:])
    assert (gain(report).value, gain(report).n) == (pytest.approx(100 / 3), 6) and not report.record["alarms"]


def test_a_higher_brier_score_is_no_win(tmp_path):
    def told(name, sure):
        rows = sums(range(12)).assign(model="m", correct=[1] * 11 + [0], confidence=sure)
        return confidence.run(confidence.Params(responses=rows.drop(columns="answer"), out=tmp_path / name))

    report = compare(told("a", 0.95), told("b", 0.05))
    assert gain(report, "stated", "brier_gain").value < -50 and not report.items
    assert "shared questions" in report.finding and "figures" in report.finding
    assert "For brier, lower is better" in report.sections[0].text


def test_solutions_to_one_question_are_redrawn_together_without_their_text(tmp_path):
    shutil.copytree(ROOT / "reports/step_errors_gsm8k", tmp_path / "run")
    items = [json.loads(line) for line in (tmp_path / "run/items.jsonl").read_text().splitlines()]
    again = [*items, *(item | {"id": f"{item['id']}-again"} for item in items)]
    (tmp_path / "run/items.jsonl").write_text("\n".join(map(json.dumps, again)))
    once, twice = (compare(folder, folder) for folder in (ROOT / "reports/step_errors_gsm8k", tmp_path / "run"))
    assert tuple(gain(twice, "ppl", "auroc_a")[-4:]) == pytest.approx(tuple(gain(once, "ppl", "auroc_a")[-4:]))


def test_what_was_left_out_or_changed_under_one_name_is_told(tmp_path):
    a, b = (
        run(tmp_path / "a", range(15)),
        run(tmp_path / "b", range(15), methods="cot,topic", train_dataset=sums(range(30, 36)).assign(solution="So.")),
    )
    b.record["models"]["m"]["files"] = "retrained"
    a.record["models"]["m"]["processor"], b.record["models"]["m"]["processor"] = "AVX2", "AVX512"
    b.record["deviations"].append("The prompt 'solve' was overridden for sums: 'Guess.'")
    gains, differing = compare(a, b).sections[:2]
    assert "only one run has them: random, topic." in gains.text
    assert {"files of m", "processor of m", "overridden prompts"} <= set(differing.table.index)


def test_a_skills_figure_leads_to_its_own_questions_or_warns():
    for name, table in [("inference_math", "by_skill"), ("clustering_gsm8k", "skills")]:
        report = load_report(ROOT / "reports" / name)
        for figure in report.results.query("table == @table").tail(4).to_dict("records"):
            assert len(report.transcripts(figure)) == figure["value" if table == "skills" else "n"]
    report = load_report(ROOT / "reports/diagnosis_asdiv")
    with pytest.warns(UserWarning, match="do not say which of them"):
        report.transcripts(report.results.query("method == '(rare skills)'").iloc[0])


def test_opening_a_run_executes_no_file_that_it_names(tmp_path):
    out = run(tmp_path / "a", range(15), stage=coverage, n_samples=2).out
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\ndef pick(groups, rewards): ...")
    record = json.loads((out / "run.json").read_text())
    record["parameters"]["selectors"] = [f"{tmp_path}/mine.py:pick"]
    (out / "run.json").write_text(json.dumps(record))
    assert len(load_report(out).transcripts()) == 40
    with pytest.raises(MetacogError, match="would call a function of yours"):
        compare(out, out)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_folder_with_a_comparison_and_a_sweep_is_rebuilt(tmp_path):
    model = ScriptedModel(lambda text, seed: "The answer is 1.")
    grid = sweep("inference", {"seed": [0, 1]}, tmp_path / "runs/grid", model=model, methods="cot")
    page = (compare(grid.out / "seed=0", grid.out / "seed=0", tmp_path / "runs/both").out / "report.html").read_text()
    assert "both/report.html" in rebuild(tmp_path / "runs").read_text()
    assert (tmp_path / "runs/both/report.html").read_text() == page


@pytest.mark.slow
def test_the_guide_runs_from_top_to_bottom(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = json.loads((ROOT / "nbs/guide/13_your_idea.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    exec(code.replace('"smol-360m-int8"', "model"), names := {"model": ScriptedModel(lambda text, seed: "It is 12.")})
    assert gain(names["comparison"], "own:as_many_numbers").n == 12
