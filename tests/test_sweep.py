"""Sweeps: what is run, what is run again, and what the summary says."""

import json
import re
import statistics

import pandas as pd
import pytest
from fake_server import fake_server

from metacog_nbs import MetacogError, sweep
from metacog_nbs.cli.command import main
from metacog_nbs.evidence.sweep import planned_grid, run_grid
from metacog_nbs.launch.stages import stage_module
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.skills import inference
from metacog_nbs.skills.parts.exemplars import SELECTORS
from metacog_nbs.skills.parts.repository import draw_by_rank

pytestmark = pytest.mark.slow

SUMS = pd.DataFrame({"question": [f"Say {i}." for i in range(20)], "answer": range(20)})
PLUG_IN = """from metacog_nbs.skills.parts.repository import draw_by_rank
def mine(problems, pool, shots):
    return [draw_by_rank(p.question, [[e] for e in pool[::{step}]], pool, shots) for p in problems]
"""


def moody(text, seed):
    """Right or wrong by the whole prompt, so that exemplars matter."""
    return f"The answer is {int(re.findall('Say ([0-9]+)', text)[-1]) + sum(text.encode()) % 2}."


@pytest.fixture
def go(tmp_path, monkeypatch):
    """Sweeps `inference`, and keeps in `ran` the cells that the last sweep ran."""
    run, model = inference.run, ScriptedModel(moody, "m", store=tmp_path / "store")
    monkeypatch.setattr(inference, "run", lambda params: go.ran.append(params.folder("").name) or run(params))

    def go(over, **given):
        go.ran, go.model = [], model
        values = {"model": model, "dataset": SUMS, "train_dataset": "bundled", "methods": "cot,random", "limit": 10}
        return sweep(
            "inference", over, tmp_path / "out", **{k: v for k, v in (values | given).items() if k not in over}
        )

    return go


def test_the_table_is_the_mean_and_spread_of_each_settings_own_seeds(go):
    report = go({"seed": [0, 1, 2], "shots": [1, 2]}, question_seed=0)
    shown, spreads = report.results.set_index(["dataset", "method", "metric"]), []
    for shots in (1, 2):
        cells = [pd.read_csv(report.out / f"seed={seed}_shots={shots}/results.csv") for seed in range(3)]
        own = pd.concat(cells).query("table == 'accuracy' and method == 'random'")
        name = f"{own.dataset.iloc[0]} (shots={shots})"
        assert list(shown.loc[name, "random", "accuracy"][2:]) == pytest.approx([*own.iloc[:, 5:].mean()])
        spreads.append(statistics.stdev(own.value))
        assert shown.value[name, "random", "accuracy_sd"] == pytest.approx(spreads[-1])
    assert "Accuracy (\\%): m, as means over each seed" in (report.out / "tables.tex").read_text()
    assert report.finding.startswith("In this sweep, accuracy runs from") and "The seed alone moves" in report.finding
    assert any(spreads) and len(report.sections[0].table) == 4
    assert report.sections[0].text.endswith("Every seed was scored on the same questions.")
    assert set(pd.read_csv(report.out / "cells.csv").query("table == 'differences'").over_shots) == {1, 2}
    before = (report.out / "results.csv").read_text()
    (report.out / "results.csv").unlink()
    assert main(["rebuild", str(report.out)]) == 0 and (report.out / "results.csv").read_text() == before


def test_it_says_when_seeds_or_settings_change_the_questions(go):
    text = go({"seed": [0, 1]}).sections[0].text
    assert "also change the questions" in text and "question_seed" in text and "settings were not" not in text
    assert "same questions. Any limit on training" in go({"seed": [0, 1]}, limit=None).sections[0].text
    text = go({"limit": [4, 8]}).sections[0].text
    assert "settings were not all scored on the same" in text and "one seed" in text


def test_a_rerun_does_what_is_missing_or_changed(go, tmp_path):
    (plug_in := tmp_path / "mine.py").write_text(PLUG_IN.format(step=1))
    methods = ["cot", f"{plug_in}:mine"]
    go({"seed": [0]}, methods=methods)
    go({"seed": [0, 1]}, methods=methods, max_cost=3)
    assert go.ran == ["seed=1"]
    gains = go({"seed": [0, 1]}, methods=methods, metric="accuracy_gain")
    assert go.ran == [] and set(gains.results.table) == {"differences"}
    plug_in.write_text(PLUG_IN.format(step=-1))
    calls = go.model.usage["new"]
    go({"seed": [0, 1]}, methods=methods)
    assert len(go.ran) == 2 and go.model.usage["new"] - calls == 20  # cot is replayed
    go({"seed": [0, 1]}, methods=methods, shots=1)
    assert len(go.ran) == 2
    with pytest.raises(MetacogError, match="Did you mean 'accuracy'"):
        go({"seed": [0, 1]}, methods=methods, shots=1, metric="acuracy")


def test_an_edited_data_file_is_run_again(go, tmp_path):
    SUMS.to_csv(path := tmp_path / "sums.csv", index=False)
    assert go({"seed": [0]}, dataset=path).results.value[0] > 0
    SUMS.assign(answer=99).to_csv(path, index=False)
    with pytest.warns(UserWarning):
        report = go({"seed": [0]}, dataset=path)
    assert report.results.value[0] == 0 and "raised an alarm" in report.record["alarms"][0]["text"]


@pytest.mark.parametrize("registered", [False, True])
def test_a_notebooks_function_is_never_taken_for_unchanged(go, monkeypatch, registered):
    def mine(problems, pool, shots):
        return [draw_by_rank(p.question, [[e] for e in pool[::step]], pool, shots) for p in problems]

    monkeypatch.setitem(SELECTORS, "mine", mine)
    shown = []
    for step in (1, -1):  # noqa: B007
        out = go({"seed": [0]}, methods=["mine" if registered else mine]).out / "seed=0"
        shown.append(json.loads((out / "items.jsonl").read_text().splitlines()[0])["exemplars"])
    assert shown[0] != shown[1]
    assert "def mine" in "".join(json.loads((out / "run.json").read_text())["functions"].values())


def test_objects_can_be_swept_and_those_of_one_name_stay_apart(go):
    report = go({"checker": [lambda problem, reply: "1" in problem.question, lambda problem, reply: True]}, limit=None)
    assert list(report.results.query("method == 'cot'").value) == pytest.approx([55, 100])
    assert list(report.sections[0].table.setting.unique()) == ["checker=own:lambda", "checker=own:lambda_2"]


def test_a_failed_cell_loses_no_other_and_no_old_figure_stands_in_for_it(go, monkeypatch):
    go({"seed": [0, 1, 2]})
    working = inference.run
    monkeypatch.setattr(inference, "run", lambda params: 1 / (params.seed - 1) and working(params))
    report = go({"seed": [0, 1, 2]}, shots=1)
    assert report.record["failures"] == {"seed=1": "ZeroDivisionError: division by zero"}
    assert set(report.sections[0].table.seeds) == {"2 of 3"} and {i["cell"] for i in report.items} == {
        "seed=0",
        "seed=2",
    }
    assert "1 of 3 cells failed" in (report.out / "report.html").read_text()
    monkeypatch.setattr(inference, "run", working)
    assert not go({"seed": [0, 1, 2]}, shots=1).record["failures"] and go.ran == ["seed=1"]

    def interrupted(params):
        raise KeyboardInterrupt

    monkeypatch.setattr(inference, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        go({"seed": [0, 1, 2]}, shots=3)
    assert len(list(report.out.glob("*/failure.json"))) == 3 and not (report.out / "report.html").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--over shot=1,2", "Did you mean 'shots'"),
        ("--over shots", "NAME=V1,V2"),
        ("--over shots=1 --over shots=2", "each name once"),
        ("--over shots=", "no values"),
        ("--over temperature=1,1.0", "twice"),
        ("--over shots=2,40", "With shots=40"),
        ("--over store=a,b", "one store"),
        ("--over seed=0,1 -p seed 3", "cannot also be set"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_runs(tmp_path, capsys, words, cause):
    assert main(["sweep", "inference", *words.split(), "--out", str(tmp_path / "out")]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_runs_folder_is_not_overwritten(go):
    out = go({"seed": [0]}).out
    with pytest.raises(MetacogError, match="holds a run of inference"):
        sweep("inference", {"seed": [0]}, out / "seed=0")


def served(server, price=""):
    return f"[model.m]\nspec = openai:toy\nbase_url = {server.url}\nconcurrency = 1\n{price}"


def test_max_cost_bounds_all_cells_together(tmp_path, settings_file):
    given = {"model": "m", "dataset": SUMS, "train_dataset": "bundled", "methods": "random", "max_tokens": 8}
    with fake_server(lambda call: moody(call.text, 0)) as server:
        settings_file(served(server, "[prices]\ntoy = 0, 1000"))

        def run(out, seeds, **more):
            grid = planned_grid("inference", {"seed": seeds}, tmp_path / out, "", "", given | {"limit": 20} | more)
            return run_grid(grid, lambda stage, params: stage_module(stage).run(params))

        one = json.loads((run("pilot", [9]).out / "seed=9/run.json").read_text())["models"]["m"]["dollars"]
        report = run("out", [0, 1, 2], max_cost=1.9 * one)
    assert "seed=0" not in report.record["failures"] and "Stopped by max_cost" in report.record["failures"]["seed=2"]


def test_the_command_prices_and_runs_a_plug_in_under_papermill_and_in_shards(
    tmp_path, settings_file, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    SUMS.to_csv("sums.csv", index=False)
    (tmp_path / "mine.py").write_text(PLUG_IN.format(step=-1))
    words = "sweep inference --over limit=4,6 -p model m -p dataset sums.csv -p train_dataset bundled --out out"
    command = [*words.split(), "-p", "methods", "random,mine.py:mine"]
    with fake_server(lambda call: moody(call.text, 0)) as server:
        settings_file(served(server))
        assert main([*command, "--dry-run"]) == 0 and not server.calls and not (tmp_path / "out").exists()
        assert re.findall(r"about (\d+) more", capsys.readouterr().out) == ["8", "4"]
        assert main([*command, "--shards", "2"]) == 0 and len(server.calls) == 12
        assert "mine.py:mine-random" in (tmp_path / "out/limit=6/report.html").read_text()
        assert main([*command, "--dry-run"]) == 0 and capsys.readouterr().out.count(": finished") == 2
