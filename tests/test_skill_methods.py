"""Which exemplars each method of `inference` picks, and how programs, choices and votes give an answer."""

import re

import numpy as np
import pytest
from teaching import PROBLEMS, figure, questions, teach

from metacog_nbs import MetacogError, grade, load_problems
from metacog_nbs.answers.sandbox import sandbox_fault
from metacog_nbs.core.records import Problem
from metacog_nbs.evidence.rebuild import reanalyse
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.skills import alignment, inference
from metacog_nbs.skills.parts.exemplars import SELECTORS, plain_exemplars, skill_exemplars
from metacog_nbs.skills.parts.repository import Draw, Exemplar, Repository, draw_by_rank
from metacog_nbs.skills.parts.solving import run_programs
from metacog_nbs.stage.params import departures

TRAIN = {problem.id: problem for problem in load_problems("bundled", "train")}
sandboxed = pytest.mark.skipif(bool(sandbox_fault()), reason=sandbox_fault())


def picked(report, method):
    """Each test question's item, with its exemplars."""
    return [(item, [TRAIN[id_] for id_ in item["exemplars"]]) for item in report.items if item["method"] == method]


def test_cot_is_fixed_and_random_is_not(run_skills):
    report, _ = run_skills(methods="cot,random")
    assert len({tuple(shown) for _, shown in picked(report, "cot")}) == 1
    assert len({tuple(shown) for _, shown in picked(report, "random")}) == 40


def test_topic_and_skill_match_and_wrong_skill_shares_another(run_skills):
    report, _ = run_skills(methods="wrong_skill,topic,skill")
    for method in ("topic", "skill"):
        assert all({e.topic for e in shown} == {item["topic"]} for item, shown in picked(report, method))
    wrong = [(item["topic"], {e.topic for e in shown}) for item, shown in picked(report, "wrong_skill")]
    assert all(len(topics) == 1 and own not in topics for own, topics in wrong)
    assert len(set.union(*(topics for _, topics in wrong))) > 5
    assert figure(report, "skill-wrong_skill", "accuracy_gain").value == 100
    assert figure(report, "topic", "accuracy:money").value == 100


def test_complex_cot_takes_the_most_lines(run_skills):
    most = sorted((p.solution.count("\n") for p in TRAIN.values()), reverse=True)[:3]
    for _, shown in picked(run_skills(methods="complex_cot")[0], "complex_cot"):
        assert [e.solution.count("\n") for e in shown] == most


def test_similar_takes_the_nearest_and_says_what_it_is_not(run_skills):
    class ByLength(ScriptedModel):
        def embed(self, texts):
            return np.array([[np.cos(len(text) / 200), np.sin(len(text) / 200)] for text in texts])

    report, _ = run_skills(methods="similar", embedder="e", models={"e": ByLength(teach)})
    for item, shown in picked(report, "similar"):
        size = len(item["text"]["question"])
        gaps = sorted(abs(len(p.question) - size) for p in TRAIN.values())
        assert [abs(len(e.question) - size) for e in shown] == gaps[:3]
    assert any("not the paper's Retrieval-RSD" in note for note in report.record["deviations"])


@pytest.fixture
def register():
    before = dict(SELECTORS)
    yield SELECTORS.register
    SELECTORS.clear()
    SELECTORS.update(before)


def test_a_registered_selector_is_a_method_and_causes_no_labelling(run_skills, register):
    @register()
    def first(problems, pool, shots):
        return [draw_by_rank(problem.question, [pool[:shots]], pool, shots) for problem in problems]

    report, model = run_skills(methods="first,cot", limit=4)
    expected = set(sorted(TRAIN.values(), key=lambda problem: problem.question)[:3])
    assert [set(shown) for _, shown in picked(report, "first")] == [expected] * 4
    assert figure(report, "first-cot", "accuracy_gain").n == 4 and model.usage["new"] == 8
    assert alignment.Params(methods="first").methods == ["first"]
    with pytest.raises(MetacogError, match="Did you mean 'first'"):
        alignment.Params(methods="frist")


def test_a_selector_in_a_file_gets_each_teachers_picks_and_is_rebuilt_without_the_file(run_skills, tmp_path):
    (file := tmp_path / "palette.py").write_text(
        "from metacog_nbs.skills.parts.repository import draw\n"
        "def mine(problems, skills, repository, pool, shots):\n"
        "    return [draw(p.question, repository.skills[s[0]], pool, shots) for p, s in zip(problems, skills)]\n"
    )
    name, teachers = f"{file}:mine", {"teacher": "m,t", "models": {"t": ScriptedModel(teach)}}
    report, _ = run_skills(methods=[name, "cot"], limit=4, **teachers)
    for column in (f"{name}:m", f"{name}:t"):
        assert figure(report, column, "accuracy").value == 100 and figure(report, column, "no_skill").value == 0
        assert figure(report, f"{column}-cot", "accuracy_gain").n == 4
    file.unlink()
    assert reanalyse(report.out).results.frame.equals(report.results)


@pytest.mark.parametrize(
    "selector, cause",
    [
        (lambda problems: None, "a Draw of 1 exemplars for each question"),
        (lambda pool: [[pool[1].question]], "a Draw of 1 exemplars for each question"),
        (lambda pool: [Draw(pool, 0)], "a Draw of 1 exemplars for each question"),
        (lambda pool: [Draw(pool[:1], 0)], "itself as an exemplar"),
        (lambda questions: [], "cannot be called.*'questions'"),
    ],
)
def test_a_faulty_selector_is_refused(register, selector, cause):
    register("faulty")(selector)
    problems = list(TRAIN.values())[:2]
    with pytest.raises(MetacogError, match=cause):
        plain_exemplars("faulty", problems[:1], [Exemplar.of(problem) for problem in problems], 1)


def test_the_papers_values_are_listed_and_a_damaged_item_is_refused(run_skills):
    report, _ = run_skills(methods="cot", limit=2)
    assert "shots is 3; the paper has 8 for GSM8K" in (said := " ".join(report.record["deviations"]))
    assert "temperature is 0; the paper has 1 for GSM8K" in said and "picking is" not in said
    assert "nearest by embedding" in departures(inference.Params(picking="nearest"))[0]
    with pytest.raises(MetacogError, match="Item 2, correct"):
        inference.analyse([report.items[0], report.items[1] | {"correct": None}], inference.Params())


def test_overlap_ranks_exemplars_and_draws_among_ties():
    pool = [Exemplar(f"q{i}", "s", "1") for i in range(9)]
    repository = Repository({"a": pool[:6], "b": pool[:2], "c": pool[:1], "d": pool[6:]})
    problems = [Problem(str(i), f"t{i}", "1") for i in range(40)]
    draws = skill_exemplars(problems, [["a", "b", "c"]] * 40, repository, 3)
    assert {tuple(d.exemplars[:2]) for d in draws} == {tuple(pool[:2])}
    assert {d.exemplars[2] for d in draws} == set(pool[2:6]) and not any(d.topped_up for d in draws)
    assert skill_exemplars(problems[:1], [["b"]], repository, 3)[0].topped_up == 1
    assert skill_exemplars(problems[:1], [["unheard_of"]], repository, 3)[0].topped_up == 3


@sandboxed
@pytest.mark.parametrize(
    "method, shots, words, code", [("pal", 4, 0, 4), ("pal+skill", 4, 3, 1), ("pal+skill", 8, 7, 1)]
)
def test_pal_prompts(run_skills, method, shots, words, code):
    seen = []

    def coder(text, seed):
        if "Python function" not in text:
            return teach(text, seed)
        seen.append(text)
        return f"```python\ndef solution():\n    return {questions(text)[-1].answer!r}\n```"

    report, _ = run_skills(coder, methods=method, shots=shots, limit=4)
    assert figure(report, method, "accuracy").value == 100 and len(seen) == 4
    for text in seen:
        *shown, asked = questions(text)
        assert [e.topic for e in shown] == [asked.topic] * words and text.count("```python") == code
        assert text.rfind("Solution:") < text.find("```python")


@sandboxed
@pytest.mark.parametrize(
    "body, gold",
    [
        ("return 0.1 + 0.2", "0.3"),
        ("return 1 / 3", r"\frac{1}{3}"),
        ("return 2.0**60", str(2**60)),
        ("return 0.00001", "0.00001"),
        ("print('working', end=''); return [7]", "7"),
        ("return (1, -2.5)", "(1,-2.5)"),
        ("return 1 + 2j", "1+2i"),
        ("import fractions; return fractions.Fraction(3, 4)", r"\frac34"),
        ("import sympy; return sympy.sqrt(8)", r"2\sqrt{2}"),
    ],
)
def test_a_programs_value_is_graded_as_it_is_meant(body, gold):
    [(answer, status)] = run_programs([f"def solution():\n    {body}"])
    assert status == "ok" and grade(rf"\boxed{{{answer}}}", gold) and not grade(rf"\boxed{{{answer}}}", "99")


@sandboxed
def test_bad_programs_are_counted_and_cannot_touch_files(run_skills, tmp_path):
    bodies = ["while True: pass", f"open({str(tmp_path / 'mark')!r}, 'w')", "print(5)", "return ("]
    replies = iter([*(f"def solution():\n    {body}" for body in bodies), "No."])
    report, _ = run_skills(lambda text, seed: next(replies), methods="pal", limit=5, program_seconds=1)
    assert [item["program"] for item in report.items] == ["timeout", "failed", "no_answer", "failed", "no_program"]
    assert figure(report, "pal", "program_failed").value == figure(report, "pal", "accuracy").n == 5
    assert not (tmp_path / "mark").exists()


@sandboxed
@pytest.mark.parametrize("taste, accuracy, count", [("code", 100, "chose_program"), ("none", 0, "unchosen")])
def test_cot_and_pal_with_the_model_choosing(run_skills, taste, accuracy, count):
    places = set()

    def script(text, seed):
        if "Two solutions" in text:
            places.add(place := "A" if re.search(r"Solution A:\ndef", text) else "B")
            return place if taste == "code" else "Hmm"
        answer = questions(text)[-1].answer
        return f"def solution():\n    return {answer!r}" if "Python function" in text else "The answer is -1."

    report, _ = run_skills(script, methods="cot,cot+pal", limit=8)
    assert figure(report, "cot+pal", "accuracy").value == accuracy and figure(report, "cot+pal", count).value == 8
    assert places == {"A", "B"}
    assert [shown for _, shown in picked(report, "cot")] == [shown for _, shown in picked(report, "cot+pal")]


def test_a_vote_shares_exemplars_and_first_sample_with_its_method(run_skills):
    def shaky(text, seed):
        return f"The answer is {PROBLEMS[text.rpartition('Question: ')[2]].answer if seed % 3 else -1}."

    report, model = run_skills(shaky, methods="random,random+maj@3", temperature=1)
    assert figure(report, "random", "accuracy").value < 90 and figure(report, "random+maj@3", "accuracy").value == 100
    assert model.usage["new"] == 120 and figure(report, "random+maj@3-random", "accuracy_gain").value > 10
    assert [shown for _, shown in picked(report, "random")] == [shown for _, shown in picked(report, "random+maj@3")]


@pytest.mark.parametrize(
    "values, cause",
    [
        ({"methods": "skil"}, "Did you mean 'skill'"),
        ({"methods": "skill+maj@1", "temperature": 1}, "at least 2"),
        ({"methods": "skill+maj@5"}, "temperature above 0"),
        ({"methods": "pal+skill", "shots": 1}, "at least 2 shots"),
        ({"compare": "skill,topic"}, "two of the methods"),
        ({"dataset": "svamp,asdiv"}, "train_dataset"),
    ],
)
def test_impossible_requests_are_refused(values, cause):
    with pytest.raises(MetacogError, match=cause):
        inference.Params(**values)
