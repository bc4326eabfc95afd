"""A user's own method gets what ours get, however it is given, and its run outlives it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from metacog_nbs import MetacogError, compare, load_model, load_report
from metacog_nbs.answers.selecting import SELECTORS as OURS
from metacog_nbs.automeco import best_of_n
from metacog_nbs.automeco.parts.lenses import LENSES
from metacog_nbs.cli.command import main
from metacog_nbs.core.records import Problem
from metacog_nbs.core.registry import load_function
from metacog_nbs.evidence.rebuild import reanalyse
from metacog_nbs.launch.stages import stage_notebook
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.sampling import coverage
from metacog_nbs.skills import inference
from metacog_nbs.skills.parts.exemplars import SELECTORS, select
from metacog_nbs.skills.parts.repository import Exemplar

CHECKPOINT = str(Path(__file__).parent / "fixtures/released/checkpoint")
SUMS = pd.DataFrame({"question": [f"Say {i}." for i in range(12)], "answer": range(12), "solution": "Repeat it."})
VOTES = pd.DataFrame([{"question": q, "answer": 1, "response": f"The answer is {a}."} for q in "abcd" for a in "1222"])
MINE = """
import numpy as np

def likely(reading):
    return np.exp(reading.step_means(reading.top_logprob))

def rarest(groups, rewards):
    return -(groups[:, :, None] == groups[:, None, :]).sum(axis=2)

def even(problem, reply):
    return sum(reply.encode()) % 2 == 0
"""


def figures(report, table, method):
    rows = report.results.query("table == @table and method == @method")
    return rows.set_index("metric")[["value", "low", "high", "n"]]


def test_an_exemplar_selector_may_return_lists_and_its_run_opens_without_it(tmp_path, monkeypatch):
    def backwards(problems, pool, shots):
        pool.reverse()  # which must not reach the other methods
        return [pool[:shots] for _ in problems]

    def run(methods, out):
        model = ScriptedModel(lambda text, seed: "The answer is " + re.findall(r"Say (\d+)", text)[-1])
        return inference.run(inference.Params(model=model, dataset=SUMS, methods=methods, out=tmp_path / out))

    with monkeypatch.context() as patch:
        patch.setitem(SELECTORS, "backwards", backwards)
        report = run(["backwards", "cot"], "a")
    assert [i["exemplars"] for i in report.items[3:]] == [i["exemplars"] for i in run(["cot"], "b").items]
    assert figures(report, "differences", "backwards-cot").low.notna().all()
    assert (
        reanalyse(report.out).results.frame.equals(report.results) and len(load_report(report.out).transcripts()) == 6
    )
    with pytest.raises(MetacogError, match="must return a Draw"):
        run([lambda problems, shots: [["text"] * shots for _ in problems]], "c")


def test_a_sample_selectors_figures_outlive_an_edit_to_its_file(tmp_path):
    def run(source, out):
        (tmp_path / "mine.py").write_text(source)
        return coverage.run(
            coverage.Params(responses=VOTES, selectors=f"{tmp_path}/mine.py:rarest", out=tmp_path / out)
        )

    before, after = run(MINE, "a"), run(MINE.replace("return -(", "return ("), "b")
    (tmp_path / "mine.py").unlink()
    assert reanalyse(before.out).results.frame.equals(before.results)
    gains = compare(before.out, after.out).results.query("metric == 'accuracy@4_gain'")
    assert list(gains.value) == [100]


def test_a_sample_selector_stands_in_every_table_that_ours_does(tmp_path):
    def twin(groups, rewards):
        return OURS["majority"](groups, rewards)

    small, large = (ScriptedModel(lambda text, seed: f"The answer is {seed % 3}.", name) for name in ("small", "large"))
    given = {"dataset": SUMS, "limit": 6, "n_samples": 8, "against_samples": 1, "out": tmp_path}
    given["prices"] = {"small": "1:1", "large": "3.3:3.3"}
    rows = coverage.run(coverage.Params(model=small, against=large, selectors=["majority", twin], **given)).results
    ours, own = (
        rows[rows.method == name].drop(columns="method").reset_index(drop=True) for name in ("majority", "own:twin")
    )
    assert "equal_dollars" in set(ours.table) and own.equals(ours)


def test_a_file_can_import_its_neighbour(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "my_neighbour.py").write_text("SIZE = 3")
    (tmp_path / "mine.py").write_text("from my_neighbour import SIZE\ndef size(): return SIZE")
    assert load_function(f"{tmp_path}/mine.py:size")() == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_best_of_n_takes_a_lens_a_selector_and_a_checker_as_objects_or_in_shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("mine.py").write_text(MINE)
    SUMS.to_csv("sums.csv", index=False)
    given = {"model": CHECKPOINT, "dataset": "sums.csv", "limit": "6", "max_tokens": "6", "n_samples": "3", "out": "a"}
    given |= {"lenses": "maxprob,mine.py:likely", "selectors": "mine.py:rarest", "checker": "mine.py:even"}
    assert main(["run", "best_of_n", "--shards", "2", *(word for pair in given.items() for word in ("-p", *pair))]) == 0
    sharded, own = load_report("a"), {name: load_function(f"mine.py:{name}") for name in ("likely", "rarest", "even")}
    given |= {"model": load_model(CHECKPOINT), "lenses": ["maxprob", "likely"], "selectors": own["rarest"], "out": "b"}
    with monkeypatch.context() as patch:
        patch.setitem(LENSES, "likely", own["likely"])
        report = best_of_n.run(best_of_n.Params(**given | {"checker": own["even"]}))
    Path("mine.py").unlink()
    for table, there, here in [
        ("best_of_n", "mine.py:rarest", "own:rarest"),
        ("detection", "likely+mira", "likely+mira"),
    ]:
        pd.testing.assert_frame_equal(figures(sharded, table, there), figures(report, table, here))
        assert list(figures(report, table, here).index) == list(figures(report, table, "maxprob").index)
        assert there.removesuffix("+mira") in Path("a/report.html").read_text()
    assert set(sharded.record["functions"].values()) == {MINE}
    assert load_report("a").sections and load_report("b").sections


def test_best_of_n_picks_by_a_selectors_merits():
    def pick(*merits):
        base = {"id": "p", "scores": {}, "lengths": [3], "answer_group": 0}
        pool = [base | {"correct": i == 1, "merits": {"mine": merit}} for i, merit in enumerate(merits)]
        return best_of_n.select(pool, best_of_n.Params())["mine"]

    assert [pick(0, 1), pick(1, 0), pick(None, -5), pick(None, None)] == [True, False, True, False]


@pytest.mark.slow
def test_the_papermill_command_takes_a_preset_of_ones_own_with_a_plug_in(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    VOTES.to_csv(tmp_path / "votes.csv", index=False)
    preset = "[preset.mine.coverage]\nresponses = votes.csv\nselectors = mine.py:rarest\nseed = 5\nks = 1,4\n"
    (tmp_path / "settings.ini").write_text(preset)
    command = [sys.executable, "-m", "papermill", stage_notebook("coverage"), "out.ipynb", "-p", "preset", "mine"]
    subprocess.run([*command, "-p", "seed", "0"], cwd=tmp_path, check=True, capture_output=True)
    used = json.loads((tmp_path / "runs/coverage/run.json").read_text())["parameters"]
    assert (used["seed"], used["ks"]) == (0, [1, 4])
    assert figures(load_report(tmp_path / "runs/coverage"), "selectors", "mine.py:rarest").value["accuracy@4"] == 100


class Planted:
    """Embeds `question N` as a story with a faint sign of its skill, and `solution N` mostly as its skill."""

    name = "planted"

    def __init__(self, seed, width=384, count=500):
        random = np.random.default_rng(seed)
        self.skill = random.integers(6, size=count)
        story = random.normal(size=(count, 20)) @ random.normal(size=(20, width)) / 20**0.5
        (signs, methods), (noise, more) = random.normal(size=(2, 6, width)), random.normal(size=(2, count, width))
        question, solution = (
            story + 0.2 * signs[self.skill] + 0.1 * noise,
            methods[self.skill] + 0.2 * story + 0.3 * more,
        )
        self.vectors = {"question": question, "solution": solution}

    def embed(self, texts):
        rows = np.array([self.vectors[text.split()[0]][int(text.split()[1])] for text in texts], np.float32)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.slow
def test_latent_learns_planted_skills_from_the_solutions():
    embedder = Planted(1)

    def matched(rule, shift=0):
        problems = [Problem(str(i), f"question {i}", "1", f"solution {(i + shift) % 500}") for i in range(500)]
        draws = select(rule, problems[400:], [*map(Exemplar.of, problems[:400])], 4, embedder=embedder)
        return np.mean(embedder.skill[[[int(e.id) for e in d.exemplars] for d in draws]] == embedder.skill[400:, None])

    assert matched("similar") < 0.6 and matched("latent") > 0.9
    assert matched("latent", shift=7) < 0.4  # with the solutions of other questions there is nothing to learn
