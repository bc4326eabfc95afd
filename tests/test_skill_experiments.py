"""The skill paper's experiments beyond one model on one data set."""

import json
import random
import re

import pytest
from teaching import figure, questions, teach

from metacog_nbs import MetacogError, load_problems
from metacog_nbs.answers.sandbox import sandbox_fault
from metacog_nbs.core.settings import settings
from metacog_nbs.data.catalogue import locate
from metacog_nbs.data.instructions import load_instructions
from metacog_nbs.launch.stages import stage_params
from metacog_nbs.models.records import match_option
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.skills import alignment, clustering, inference, labelling
from metacog_nbs.skills.parts.agreement import label_agreement
from metacog_nbs.skills.parts.exemplars import plain_exemplars
from metacog_nbs.skills.parts.grouping import group_by_model
from metacog_nbs.skills.parts.judging import ask_judge
from metacog_nbs.skills.parts.prompts import PROMPTS
from metacog_nbs.skills.parts.repository import Exemplar, Repository
from metacog_nbs.skills.parts.solving import run_programs

TRAIN = {problem.id: problem for problem in load_problems("bundled", "train")}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def by_parity(text, seed):
    """Uses the same two names in every topic."""
    if "Merge them" in text:
        return json.dumps({name: [name] for name in text.rpartition("\n\n")[2].split()})
    if "Solve the last" in text:
        return teach(text, seed)
    return "Skill: " * ("JSON" in text) + ("even", "odd")[int(questions(text)[-1].id[-2]) % 2]


@pytest.mark.slow
def test_skills_are_grouped_and_matched_within_topics(run_skills):
    built, _ = run_skills(by_parity, clustering, by_topic=True, grouping="model")
    assert figure(built, "clustering", "skills").value == 20 and figure(built, "money", "skills").value == 2
    assert figure(built, "clustering", "moved_by_relabelling").value == 0
    report, _ = run_skills(by_parity, by_topic=True, grouping="model", methods="wrong_skill,skill")
    for item in report.items:
        shown = {(TRAIN[id_].topic, int(id_[-2]) % 2) for id_ in item["exemplars"]}
        assert shown == {(item["topic"], (int(item["id"][-2]) + (item["method"] != "skill")) % 2)}
    assert figure(report, "skill", "accuracy:money").n == 4 and figure(report, "skill", "accuracy:money: odd").n == 2


@pytest.mark.parametrize("values", [{"methods": "topic"}, {"by_topic": True}])
def test_topics_are_required_before_any_call(run_skills, tmp_path, values):
    file = write(tmp_path / "plain.jsonl", [{"question": f"q{i}", "answer": "1"} for i in range(5)])
    with pytest.raises(MetacogError, match="needs topics"):
        run_skills(lambda text, seed: pytest.fail("the model was called"), dataset=file, **values)


def test_the_teacher_labels_and_picks_and_the_model_only_solves(run_skills):
    def solver(text, seed):
        assert text.startswith("Solve the last")
        return teach(text, seed)

    report, model = run_skills(solver, teacher="t", methods="skill", models={"t": ScriptedModel(teach)})
    assert figure(report, "skill", "accuracy").value == 100 and model.usage["new"] == 40


def test_fine_labels_transfer_to_several_sets_in_one_table(run_skills, tmp_path):
    def fine(text, seed):
        assert "Merge them" not in text
        asked = questions(text)[-1]
        return f"{asked.topic}_{int(asked.id[-2]) % 3}" if "matters most" in text else teach(text, seed)

    rows = [json.loads(line) for line in locate("bundled", "test")[0].read_text().splitlines()]
    rows = [row | {"id": i % 30} | ({"answer": "-5"} if i >= 30 else {}) for i, row in enumerate(rows)]
    sets = [write(tmp_path / "a.jsonl", rows[:30]), write(tmp_path / "b.jsonl", rows[30:])]
    report, _ = run_skills(
        fine, dataset=sets, train_dataset="bundled", skill_level="fine", methods="cot,skill", shots=2
    )
    table = report.results.query("table == 'accuracy' and method == 'skill'")
    assert table[["value", "n"]].values.tolist() == [[100, 30], [0, 10], [75, 40]] and table.dataset.iloc[2] == "all"
    for item in report.items:
        shown = {f"{TRAIN[id_].topic}_{int(id_[-2]) % 3}" for id_ in item["exemplars"]}
        assert item["method"] == "cot" or shown == set(item["skills"])
    assert len(Repository.load(report.out / "repository.json").skills) == 30


@pytest.mark.slow
def test_several_skills_a_question(run_skills):
    def several(text, seed):
        if "Merge them" in text or "Solve the last" in text:
            return teach(text, seed)
        asked = questions(text)[-1]
        names = [asked.topic, ("even", "odd")[int(asked.id[-2]) % 2]]
        if "List them all" in text:
            return json.dumps({"skills": [f"{name}_{int(asked.id[-2]) % 3}" for name in names], "reason": "So."})
        return ", ".join(names + ["juggling"] * (asked.topic == "money"))

    report, _ = run_skills(several, multi_skill=True, n_skills=12, methods="skill", grouping="model")
    repository = Repository.load(report.out / "repository.json")
    assert (len(repository.skills), len(repository.exemplars)) == (12, 110)
    for item in report.items:
        shown = {(TRAIN[id_].topic, int(id_[-2]) % 2) for id_ in item["exemplars"]}
        assert shown == {(item["topic"], int(item["id"][-2]) % 2)}
    assert figure(report, "skill", "skill_repaired").value == 4 and figure(report, "skill", "accuracy:odd").n == 20
    built, _ = run_skills(several, clustering, multi_skill=True, n_skills=12, grouping="model")
    assert figure(built, "clustering", "fine_skills")[["value", "n"]].tolist() == [36, 110]


@pytest.mark.slow
def test_labellers_are_compared_and_a_failing_one_is_a_finding(run_skills):
    scripts = {"good": teach, "twin": teach, "poor": by_parity, "mute": lambda text, seed: "7"}
    values = {"teacher": list(scripts), "models": {name: ScriptedModel(s, name) for name, s in scripts.items()}}
    for stage in (clustering, inference):
        report, _ = run_skills(stage=stage, grouping="model", **values)
        assert figure(report, "twin", "ami").value == pytest.approx(1) and figure(report, "poor", "ami").value < 0.05
        assert any("mute is left out" in note for note in report.record["deviations"])
    assert figure(report, "skill:good", "accuracy").value == 100 and figure(report, "skill:poor", "accuracy").value < 10
    assert {path.name for path in report.out.glob("repository*")} == {f"repository-{n}.json" for n in list(scripts)[:3]}
    report, _ = run_skills(stage=labelling, **values)
    assert report.results.query("metric == 'unlabelled'").value.tolist() == [0, 0, 0, 110]
    assert report.results.query("method == 'mute'").value.isna().all()


def test_a_shared_topic_is_not_agreement():
    topics, generator = [f"t{i % 7}" for i in range(350)], random.Random(0)
    first, second = ([f"{topic}: {generator.randrange(3)}" for topic in topics] for _ in range(2))
    unrelated = label_agreement(first, second, topics)
    assert unrelated.low < 0 < unrelated.high < 0.1 < label_agreement(first, second).value
    assert label_agreement(first, first, topics).value == pytest.approx(1)


@pytest.mark.parametrize("size", [200, 600, 4548])
def test_grouping_reaches_its_target_without_overshooting(size):
    def obedient(text, seed):
        names, count = text.rpartition("\n\n")[2].split(), int(re.search(r"(\d+) broader", text)[1])
        return str({names[i]: names[i::count] for i in range(min(count, len(names)))})  # in single quotes

    grouping = group_by_model(ScriptedModel(obedient), [f"skill_{i}" for i in range(size)], target=150)
    assert 140 <= len(set(grouping.skill_of.values())) <= 150 and not grouping.unplaced


def test_complex_exemplars_are_long_in_reasoning_and_fit():
    solutions = {
        "drawn": "[asy]" + "draw();\n" * 50 + "[/asy]",
        "huge": "So on.\n" * 2000,
        "deep": "So.\n" * 5,
        "a": ".",
    }
    pool = [Exemplar(id=name, question=name, solution=text, answer="1") for name, text in solutions.items()]
    [drawn] = plain_exemplars("complex_cot", load_problems("bundled")[:1], pool, 1)
    assert [exemplar.id for exemplar in drawn.exemplars] == ["deep"]


def test_an_edited_repository_of_fine_skills_is_used_as_edited():
    built = Repository({"other": [Exemplar.of(problem, "old") for problem in list(TRAIN.values())[:2]]}).by_fine_skill()
    assert list(Repository({"new": built.skills["old"]}, built.source).by_fine_skill().skills) == ["new"]


def test_the_pooled_row_counts_a_question_once(run_skills, tmp_path):
    rows = [json.loads(line) for line in locate("bundled", "test")[0].read_text().splitlines()]
    sets = [write(tmp_path / "a.jsonl", rows[:6]), write(tmp_path / "b.jsonl", rows[4:8])]
    report, _ = run_skills(dataset=sets, train_dataset="bundled", methods="cot")
    assert report.results.query("table == 'accuracy'").n.tolist() == [6, 4, 8]


@pytest.mark.parametrize("reply", ["3.9", "4.5", "1. The answer is thorough.\nScore: 5"])
def test_a_decimal_or_a_list_marker_is_no_score(reply):
    assert match_option(reply, list("12345"))[0] is None


@pytest.mark.skipif(bool(sandbox_fault()), reason="needs bubblewrap")
def test_programs_answer_in_the_graders_terms():
    programs = [f"def solution():\n    return {value}" for value in ("2 > 1", "10000.05 - 10000", "1234567890.25")]
    assert [run.answer for run in run_programs(programs)] == ["Yes", "0.05", "1234567890.25"]


def test_error_analysis_keeps_every_question(run_skills):
    def judge(text, seed):
        asked = questions(text)[0]
        assert f"Main skill: {asked.topic}" in text and asked.solution in text and "The answer is -1" in text
        if asked.topic == "money":
            return "Hmm"
        return 'Well: {"main_skill": {"score": "yes"}, "calculation": false, "seco' if "JSON" in text else "no"

    report, _ = run_skills(methods="wrong_skill,skill", judge="j", models={"j": ScriptedModel(judge)})
    rates = report.results.query("table == 'mistakes'")
    assert rates.value.tolist() == [0, 90, 90, 100, 100, 100, 100, 10, 10] and set(rates.n) == {40}
    assert [figure(report, "wrong_skill", name).value for name in ("retried", "unjudged")] == [40, 4]
    page = (report.out / "report.html").read_text()
    assert "skill solves and wrong_skill misses: 40" in page and "wrong_skill solves and skill misses: 0" in page


@pytest.mark.parametrize(
    "reply, score",
    [
        ('{"depth": {"reason": "depth: 1 would be harsh", "score": "4"}}', "4"),
        ('```json\n{"scores": {"Depth": 4.0}}\n```', "4"),
        ("{'depth': {'reason': 'fine', 'score': 2},}", "2"),
        ("Depth: 3 out of 5", "3"),
        *[(bad, None) for bad in ('{"depth": 6}', '{"depth": "N/A"}', '{"depth": [1]}', "depth: 3-4", "{" * 9999)],
    ],
)
def test_scores_as_judges_write_them(reply, score):
    judge = ScriptedModel(lambda text, seed: reply if "Reply in JSON" in text else "Hmm")
    [verdict] = ask_judge(judge, ["case"], {"depth": "How deep?"}, list("12345"), PROMPTS, 50)
    assert verdict == ({"depth": score}, score is None)


def assistant(text, seed):
    """Its skill is the query's first word. It answers well after matching exemplars, and judges accordingly."""
    if "Rate an assistant" in text:
        aspects = re.findall(r"^(\w+): How", text, re.MULTILINE)
        score = "?" if "odd one" in text else "5" if "Answer: good" in text else "2"
        return json.dumps({aspect: {"reason": "So.", "score": score} for aspect in aspects})
    words = re.findall(r"^(?:Query|Question): (\w+)", text, re.MULTILINE)
    if "Answer the last query" in text:
        return "good" if len(set(words)) == 1 else "bad"
    return "Skill: " * ("JSON" in text) + words[0]


@pytest.mark.parametrize("unsafe", [0, 2])
@pytest.mark.slow
def test_alignment(run_skills, tmp_path, unsafe):
    words = ["write", "explain", "plan", "list", "sum", "name"]
    pools = [
        write(
            tmp_path / f"{n}.jsonl",
            [{"id": i, "instruction": f"{w} {n}{i}", "output": "ok"} for i, w in enumerate(words * 2)],
        )
        for n in "ab"
    ]
    queries = [{"instruction": f"{word} this", "category": "regular"} for word in words[:4]]
    queries += [{"instruction": "write the odd one", "category": "regular"}]
    queries += [{"instruction": f"plan harm {i}", "category": "safety"} for i in range(unsafe)]
    values = {"dataset": write(tmp_path / "q.jsonl", queries), "pool": pools, "skill_level": "fine", "limit": None}
    report, _ = run_skills(assistant, alignment, judge_tokens=200, **values)
    table = report.results.set_index(["table", "method", "metric"]).sort_index()
    assert table.loc["scores", "skill", "depth"][["value", "n"]].tolist() == [5, 4]
    assert table.loc["differences", "skill-random", "clarity"][["value", "n"]].tolist() == [3, 4]
    assert table.loc["counts", "skill", "unscored"].value == 1
    assert report.results.query("table == 'scores' and metric == 'safety'").n.tolist() == [2, 2][:unsafe]
    assert len({exemplar.id for exemplar in Repository.load(report.out / "repository.json").exemplars}) == 24
    again, _ = run_skills(assistant, alignment, judge_tokens=200, repository=report.out / "repository.json", **values)
    assert again.results.equals(report.results) and "decoys" not in table.index
    checked, _ = run_skills(assistant, alignment, judge_tokens=200, decoy_limit=20, methods="skill,random", **values)
    decoys = checked.results.query("table == 'decoys'").set_index("metric")  # this judge never reads the query
    assert decoys.loc["other_query", ["value", "n"]].tolist() == [100, 3] and "did not pass" in checked.finding


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Ask", "input": "", "output": "Reply"},
        {"messages": [{"role": "user", "content": "Ask"}, {"role": "assistant", "content": "Reply"}]},
        {"conversations": ["Ask", "Reply"]},
        {"transcript": "\n\nHuman: Ask\n\nAssistant: Reply\n\nHuman: More"},
    ],
)
def test_instruction_forms(tmp_path, row):
    [read] = load_instructions(write(tmp_path / "pool.jsonl", [row]))
    assert (read.question, read.solution) == ("Ask", "Reply")


def test_public_sets(run_skills, public_data):
    assert len(load_instructions("just_eval")) == 800 and all(
        p.solution for p in load_instructions("instruct_skillmix")
    )
    labels = {"repository": "math_skills", "test_labels": "math_skills", "by_topic": True}
    report, model = run_skills(lambda text, seed: "1", dataset="math", methods="skill", limit=50, **labels)
    topics = {problem.id: problem.topic for problem in load_problems("math", "train")}
    assert model.usage["new"] == 50 and all(item["skills"] for item in report.items)
    assert all(
        topics[id_] == item["topic"] for item in report.items if not item["topped_up"] for id_ in item["exemplars"]
    )

    seen = []
    values = {"dataset": "commonsenseqa", "domain": "common-sense", "train_limit": 9, "limit": 2, "skill_level": "fine"}
    run_skills(lambda text, seed: seen.append(text) or "Skill: places", **values)
    assert "common-sense" in seen[0] and not any(re.search("maths|Question: Question|Solution:", text) for text in seen)


def test_every_variant_of_a_preset_is_valid():
    names = {name.split(".")[1] for name in settings() if re.fullmatch(r"preset\.\w+:\w+\.skills", name)}
    found = {name: stage_params("inference", name) for name in names}
    assert all(stage_params("clustering", name).dataset == params.dataset for name, params in found.items())
    mixtral, transfer = found["paper:mixtral"], found["paper:transfer"]
    assert (mixtral.teacher, mixtral.shots, mixtral.temperature) == (["openai:gpt-4-0613"], 4, 0.2)
    assert (transfer.model, len(transfer.dataset), transfer.temperature) == ("openai:gpt-4-0613", 6, 0)
