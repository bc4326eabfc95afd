"""`skip` on imported responses and on drawn tasks, and the advice that leads to it."""

import json

import pytest
from tiny import save_tiny

from metacog_nbs import MetacogError
from metacog_nbs.automeco import step_errors
from metacog_nbs.diagnosis import diagnosis
from metacog_nbs.instruct import finetuning, win_rate
from metacog_nbs.instruct.parts.examples import draw_examples
from metacog_nbs.models.records import Job, Refused
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.sampling import coverage
from metacog_nbs.skillmix import skillmix
from metacog_nbs.stage.ledger import Ledger
from metacog_nbs.stage.running import gather
from metacog_nbs.thoughts import thoughtology


@pytest.fixture
def write(tmp_path):
    def go(name, rows):
        (tmp_path / name).write_text(json.dumps(rows))
        return str(tmp_path / name)

    return go


def ids(stage, models=None, **values):
    items = gather(stage.collect, Ledger(stage.Params(**values), models))
    return list(dict.fromkeys(item["id"] for item in items if "id" in item))


@pytest.mark.parametrize("stage", [coverage, thoughtology, diagnosis])
@pytest.mark.parametrize("matched", [False, True])
def test_imported_samples_are_skipped_by_their_own_ids(write, stage, matched):
    rows = [{"id": name, "responses": ["<think>So.</think>1"] * 3} | ({} if matched else {"gold": 1}) for name in "abc"]
    values = {"responses": write("samples.json", rows)}
    if matched:
        values["dataset"] = write("set.json", [{"id": name, "question": f"{name}?", "answer": 1} for name in "abc"])
    assert ids(stage, **values) == ["a", "b", "c"]
    assert ids(stage, **values, skip="b") == ["a", "c"]
    with pytest.raises(MetacogError, match="skip leaves none of the problems"):
        ids(stage, **values, skip="a,b,c")


@pytest.mark.slow
def test_a_long_solution_is_named_by_its_question_and_not_by_one_that_it_quotes(write, tmp_path):
    save_tiny(reader := tmp_path / "reader")
    shapes = [("a", "First?", 5), ("b", "Second?", 5), ("c", "Second?", 600), ("d", "Third?", 5)]
    rows = [{"id": name, "problem": asked, "steps": ["x" * size, "Third?"], "label": 1} for name, asked, size in shapes]
    values = {"model": reader, "responses": write("steps.json", rows), "lenses": "ppl"}
    with pytest.raises(MetacogError, match="`-p skip b,c`"):
        ids(step_errors, **values)
    assert ids(step_errors, **values, skip="b") == ["a", "d"]


@pytest.mark.slow
def test_a_long_imported_sample_is_named_by_its_own_id_and_not_the_data_sets(write, tmp_path):
    save_tiny(reader := tmp_path / "reader")
    problems = [{"id": f"theirs-{name}", "question": f"Which is {name}?", "answer": 1} for name in "abc"]
    rows = [
        {"id": name, "question": f"Which is {name}?", "responses": ["x" * size + " 1"] * 3}
        for name, size in zip("abc", [5, 600, 5], strict=True)
    ]
    values = {"responses": write("samples.json", rows), "dataset": write("set.json", problems), "reader": reader}
    with pytest.raises(MetacogError, match="`-p skip b`"):
        ids(diagnosis, **values)
    assert ids(diagnosis, **values, skip="b") == ["a", "c"]


def test_annotations_are_skipped(write):
    rows = [{"instruction": f"q{i}", "output_1": "a", "output_2": "b", "preference": 2} for i in range(3)]
    values = {"responses": write("annotations.json", rows), "lc_files": "none"}
    first, *rest = ids(win_rate, **values)
    assert len(rest) == 2 and ids(win_rate, **values, skip=first) == rest


@pytest.mark.parametrize("imported", [False, True])
def test_skillmix_tasks_are_skipped(write, imported):
    grading = "| Criterion | Points |\n|---|---|\n" + "| Row | 1 |\n" * 4
    models = {"m": ScriptedModel(lambda text, seed: "Answer: So."), "j": ScriptedModel(lambda text, seed: grading)}
    values = {"model": "m", "judge": "j", "k": 1, "limit": 3, "generations": 1, "gradings": 1}
    if imported:
        rows = [{"skills": "pun", "topic": topic, "answer": "Answer: So.", "grading_1": grading} for topic in "ABC"]
        values = {"responses": write("records.json", rows)}
    first, *rest = ids(skillmix, models, **values)
    assert len(rest) == 2 and ids(skillmix, models, **values, skip=first) == rest


@pytest.mark.slow
def test_a_refused_skillmix_text_is_named_by_its_task(write, tmp_path):
    save_tiny(judge := tmp_path / "judge", max_position_embeddings=2000)
    texts = {"Kites": "A kite is a string's idea of a bird.", "Knots": "A knot" + " and a knot" * 300}
    rows = [{"skills": "red herring", "topic": topic, "answer": f"Answer: {text}"} for topic, text in texts.items()]
    values = {"responses": write("records.json", rows), "decoy_limit": 0}
    short, long = ids(skillmix, {"j": ScriptedModel(lambda text, seed: "Yes")}, **values, judge="j", grading="choose")
    with pytest.raises(MetacogError, match=f"`-p skip {long}`"):
        ids(skillmix, **values, judge=judge, grading="choose")
    assert ids(skillmix, **values, judge=judge, grading="choose", skip=long) == [short]


def test_rows_skipped_for_their_question_leave_the_guessing_control(write):
    golds = {"x": 9, "x2": 9, "x3": 9, "a": 1, "b": 1, "c": 2}
    rows = [{"id": name, "question": name[0], "gold": gold, "answers": ["1"]} for name, gold in golds.items()]
    params = coverage.Params(responses=write("samples.json", rows), skip="x")
    assert [item["gold_rank"] for item in gather(coverage.collect, Ledger(params))] == [1, 1, 2]


def test_nothing_is_drawn_in_place_of_a_skipped_instruction():
    models = {"m": ScriptedModel(lambda text, seed: "A")}
    values = {"model": "m", "judge": "m", "limit": 5, "lc_files": "none"}
    first, *rest = ids(win_rate, models, **values)
    assert ids(win_rate, models, **values, skip=first) == rest

    def drawn(*skip):
        return draw_examples(Ledger(finetuning.Params(skip=skip)).sources, "bundled", "", {}, "auto", "auto")

    train, held = drawn()
    assert drawn(train[0].id, held[0].id) == (train[1:], held[1:])


def test_a_skipped_instruction_leaves_annotated_and_judged_models_alike(write):
    asked = write("set.json", [{"id": f"i{i}", "instruction": f"q{i}", "output": "a"} for i in range(3)])
    annotated = [{"instruction": f"q{i}", "output_1": "a", "output_2": "b", "preference": 2} for i in range(3)]
    outputs = [{"instruction": f"q{i}", "output": "c", "generator": "mine"} for i in range(3)]
    files = [write("annotations.json", annotated), write("outputs.json", outputs)]
    params = win_rate.Params(responses=files, dataset=asked, judge="j", lc_files="none", skip="i1")
    items = gather(win_rate.collect, Ledger(params, {"j": ScriptedModel(lambda text, seed: "A")}))
    assert [item["text"]["instruction"] for item in items if item["kind"] == "pair"] == ["q0", "q2"] * 2


def test_advice_quotes_an_id_with_a_comma_and_never_repeats_one(write):
    path = write("set.json", [{"id": name, "question": f"Is {name} odd?", "answer": 1} for name in ("1,5", "7", "9")])

    def refuse(params, ledger):
        ledger.problems(path)
        raise Refused("No.", [Job("", 0, "Is 1,5 odd? Is 7 odd?")])

    with pytest.raises(MetacogError, match="""-p skip '7,"1,5"'`"""):
        gather(refuse, Ledger(coverage.Params(skip="7")))
    assert coverage.Params(skip='7,"1,5"').skip == ["7", "1,5"]
