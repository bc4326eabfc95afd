"""`skip` on imported responses and on drawn tasks, and the advice that leads to it."""

import json

import pytest
from tiny import save_tiny

from metacog_nbs import MetacogError
from metacog_nbs.automeco import step_errors
from metacog_nbs.diagnosis import diagnosis
from metacog_nbs.instruct import win_rate
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.report.stage import Ledger, gather
from metacog_nbs.sampling import coverage
from metacog_nbs.skillmix import skillmix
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


def test_a_long_imported_solution_is_named_and_skipping_takes_its_whole_question(write, tmp_path):
    save_tiny(reader := tmp_path / "reader")
    shapes = [("a", "First?", 5), ("b", "Second?", 5), ("c", "Second?", 600), ("d", "Third?", 5)]
    rows = [{"id": name, "problem": asked, "steps": ["x" * size, "y"], "label": 1} for name, asked, size in shapes]
    values = {"model": reader, "responses": write("steps.json", rows), "lenses": "ppl"}
    with pytest.raises(MetacogError, match="`-p skip b`"):
        ids(step_errors, **values)
    assert ids(step_errors, **values, skip="b") == ["a", "d"]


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
