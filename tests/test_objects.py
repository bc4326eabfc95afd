"""Objects as parameters, presets in a notebook, and the learnt selector."""

import json
import re

import pandas as pd
import papermill
import pytest

from metacog_nbs import MetacogError, load_problems
from metacog_nbs.core.records import Problem
from metacog_nbs.evidence.rebuild import reanalyse
from metacog_nbs.launch.stages import preset_values, run_notebook, stage_notebook, stage_params
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.sampling import coverage
from metacog_nbs.skills import inference
from metacog_nbs.skills.parts.repository import draw_by_rank

SUMS = pd.DataFrame({"Prompt": [f"Say {i}." for i in range(6)], "Gold": [0, 1, 2, 3, 4.5, "five"]})


def echo():
    return ScriptedModel(lambda text, seed: "The answer is " + re.findall(r"Say (\d)", text)[-1] + ".")


def first(problems, pool, shots):
    return [draw_by_rank(problem.question, [[exemplar] for exemplar in pool], pool, shots) for problem in problems]


def test_a_model_a_table_and_functions_are_parameters_and_are_recorded(tmp_path):
    values = {"model": echo(), "dataset": SUMS, "train_dataset": load_problems("bundled", "train"), "limit": None}
    values |= {"methods": ["cot", first], "out": tmp_path}
    report = inference.run(inference.Params(**values))
    accuracy = report.results.query("table == 'accuracy'").set_index("method").value
    assert accuracy.to_dict() == pytest.approx({"cot": 500 / 6, "own:first": 500 / 6})
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["functions"]["own:first"].startswith("def first(") and len(record["data"]) == 2
    assert record["models"][record["parameters"]["model"]]["new"] == 12
    assert reanalyse(tmp_path).results.frame.equals(report.results)
    with pytest.raises(MetacogError, match="only in this process"):
        run_notebook("inference", inference.Params(**values))


def test_two_runs_keep_their_own_functions_of_one_name(tmp_path):
    shared = {"model": echo(), "dataset": SUMS, "columns": "question=Prompt,answer=Gold", "out": tmp_path, "limit": 6}
    even = coverage.Params(**shared, checker=lambda problem, reply: problem.question[4] in "024")
    every = coverage.Params(**shared, checker=lambda problem, reply: True)
    assert [coverage.run(params).results.value[0] for params in (even, every)] == [50, 100]


def test_problems_come_back_as_they_were_given():
    choice = Problem("m", "Which is a metal?\nA. wood\nB. iron", "B", options=("wood", "iron"))
    code = Problem("c", "Write f.", "", extra={"test_list": ["assert f() == 1"]})
    for problems in ([choice], [code], [Problem("007", "Who?", "007", "He is.", "spies")]):
        [back] = load_problems(coverage.Params(dataset=problems).dataset)
        assert [back] == problems and back.extra.get("test_list") == problems[0].extra.get("test_list")


def test_a_preset_gives_what_was_neither_passed_nor_edited():
    cell = inference.Params().model_dump() | {"preset": "paper", "limit": 7}
    history = ["\n".join(f"{name} = {value!r}" for name, value in cell.items()), "# Parameters\nshots = 2\n"]
    params = inference.Params.from_notebook(cell | {"In": history}, preset_values("inference", "paper"))
    assert params == stage_params("inference", "paper", {"limit": 7, "shots": 2})
    assert params.shots == inference.Params().shots != stage_params("inference", given={"preset": "paper"}).shots


@pytest.mark.slow
def test_plain_papermill_takes_a_preset(tmp_path):
    given = {"preset": "laptop", "n_pieces": 5000, "n_skills": 100, "out": str(tmp_path)}
    papermill.execute_notebook(stage_notebook("emergence"), tmp_path / "out.ipynb", given, progress_bar=False)
    used = json.loads((tmp_path / "run.json").read_text())["parameters"]
    assert (used["graphs"], used["n_pieces"]) == (10, 5000)
