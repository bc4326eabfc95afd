import json
import math
from itertools import product
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics
from tiny import save_tiny

from metacog_nbs import MetacogError, load_model, load_problems, mira, score_steps
from metacog_nbs.answers.steps import split_steps
from metacog_nbs.automeco import best_of_n, step_errors
from metacog_nbs.automeco.parts.lenses import LENSES, PAPER_LENSES
from metacog_nbs.automeco.parts.metrics import Detection, _coefficients, ranking_agreement
from metacog_nbs.automeco.parts.probe import Probe
from metacog_nbs.automeco.parts.solutions import read_solutions
from metacog_nbs.automeco.parts.tables import step_frame
from metacog_nbs.core.records import short_name
from metacog_nbs.data.catalogue import locate
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.report.papers import paper_figures
from metacog_nbs.report.results import Results
from metacog_nbs.stage.items import without_text
from metacog_nbs.stage.ledger import Ledger
from metacog_nbs.stage.running import gather


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("reader"))
    return str(folder)


def labelled(path, numbers, wrong=True):
    """Solutions whose wrong step, and nothing else about them, is written with other letters."""
    rows = [{"problem": f"Q{i}", "steps": ["aaaa"] * 3, "label": i % 4 - 1 if wrong else -1} for i in numbers]
    for row in rows:
        row["steps"] = ["zzzz" if i == row["label"] else step for i, step in enumerate(row["steps"])]
    path.write_text(json.dumps(rows))
    return str(path)


def figure(report, method, metric):
    return report.results.query("method == @method and metric == @metric").iloc[0]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["Step 1:", "**Step 2.**", "\n", "\r\n\r\n", " ", "猫", "x", "Answer:"])).map("".join))
def test_steps_are_ordered_trimmed_parts_of_the_text(text):
    steps = split_steps(text)
    edges = [edge for span in steps.spans for edge in span]
    assert edges == sorted(edges) and all(step and step == step.strip() for step in steps.texts)
    assert (steps.kind == "empty") == (not steps.spans)


def test_every_redraw_equals_scikit_learn():
    rng = np.random.default_rng(0)
    labels, scores = rng.integers(2, size=90), rng.integers(12, size=90)
    detection = Detection(labels, np.arange(90) // 3, rounds=20)
    assert (detection.weights[:, 0] == detection.weights[:, 2]).all()  # a question's steps are drawn together
    draws = detection.draws(scores)
    for i, weights in enumerate(detection.weights.astype(int)):
        y, x = labels.repeat(weights), scores.repeat(weights)
        (fpr, tpr, _), (precision, recall, _) = metrics.roc_curve(y, x), metrics.precision_recall_curve(y, x)
        areas = [metrics.auc(fpr, tpr), metrics.auc(recall, precision), metrics.average_precision_score(y, x)]
        assert [values[i] for values in draws.values()] == pytest.approx([*areas, np.interp(0.95, tpr, fpr)])


@pytest.mark.parametrize("kind", ["spearman", "kendall", "pearson"])
@pytest.mark.parametrize("steps", [600, 1200])
def test_correlations_equal_scipy(kind, steps):
    rng, test = np.random.default_rng(0), getattr(stats, kind + ("tau" if kind == "kendall" else "r"))
    x, weights = rng.integers(30, size=steps) / 7, rng.integers(3, size=(4, steps))
    y = np.round(x + rng.normal(size=steps))
    expected = [test(x.repeat(row), y.repeat(row)).statistic for row in weights]
    assert _coefficients(kind, x, y, weights) == pytest.approx(expected)


@pytest.mark.parametrize("model, pairs", [("Qwen2.5-7B", 20), ("Llama-3-8B-Instruct", 24)])
def test_the_papers_consistency_rate_follows_from_its_table_2(model, pairs):
    rows = paper_figures("ma2025", table="Table 2", model=model)
    rates = []
    for _, own in rows[~rows.method.str.contains("mira|vote|prm")].groupby("dataset"):
        table = own.pivot(index="method", columns="metric", values="value")
        rates.append(ranking_agreement(dict(table.auroc_pct), dict(table.best_of_n_accuracy_pct))["concordant"])
    assert np.mean(rates) == pytest.approx(pairs / 45)


def test_mira_at_the_edges():
    assert mira([]).tolist() == [] and mira([-1e4, 1e4, -1e4]).tolist() == pytest.approx([0, 0.5, 0])
    for bad in ({"gamma": 0}, {"gamma": 1.1}, {"squash": "tanh"}):
        with pytest.raises(MetacogError):
            mira([1.0], **bad)


@pytest.mark.slow
def test_peoples_labels_probes_and_transfer(reader, tmp_path):
    files = [labelled(tmp_path / "a.json", range(40)), labelled(tmp_path / "b.json", range(30, 60))]
    (tmp_path / "own.py").write_text("def first_state(reading):\n    return reading.states[:, 0, 0]\n")
    lenses = ["maxprob", "probe", f"{tmp_path / 'own.py'}:first_state"]
    params = step_errors.Params(model=reader, responses=files, limit=None, lenses=lenses, out=tmp_path / "out")
    report = step_errors.run(params)
    assert figure(report, "probe", "auroc").value > 99 and figure(report, "probe", "auroc").n == 90
    assert figure(report, "step_length", "auroc").value == 50
    assert figure(report, "probe", "lead_over_length").value > 49
    assert figure(report, "surface", "auroc").value < 80  # the wrong step differs only in its letters
    for metric in ("auroc", "processbench_f1"):
        for probe, control in [(f"probe{end}", f"no_states{end}") for end in ("", f"_from_{short_name(files[1])}")]:
            lead = figure(report, probe, metric).value - figure(report, control, metric).value
            assert figure(report, f"{probe}-{control}", metric).value == pytest.approx(lead)
    assert {"step_position", "constant+mira", "first_state+mira"} <= set(report.results.method)
    assert any("b.json was trained on the 20 solutions" in note for note in report.record["deviations"])
    items = [json.loads(line) for line in (report.out / "items.jsonl").read_text().splitlines()]
    pd.testing.assert_frame_equal(step_errors.analyse(without_text(items), params).results.frame, report.results)

    saved = next(report.out.glob("probe-*a.json.json"))
    scores = score_steps(load_model(reader), "New", ["aaaa", "zzzz"], [Probe.load(saved)])["probe"]
    assert scores.iloc[0] > 0.5 > scores.iloc[1]
    reused = step_errors.Params(model=reader, responses=files[1], probe=saved, limit=None, lenses="ppl", out=tmp_path)
    assert len(step_errors.run(reused).items) == 20  # the 10 questions that the probe has seen are left out
    save_tiny(tmp_path / "other", seed=1)
    with pytest.raises(MetacogError, match="not trained on"):
        score_steps(tmp_path / "other", "New", ["aaaa"], [Probe.load(saved)])
    with pytest.raises(MetacogError, match="0 of the saved probes"):
        step_errors.run(step_errors.Params(model=tmp_path / "other", responses=files, probe=saved, out=tmp_path))


@pytest.mark.parametrize("stage", [step_errors, best_of_n])
@pytest.mark.slow
def test_rollouts_that_cannot_be_made_are_refused_before_any_call(reader, tmp_path, stage):
    api = ScriptedModel(lambda text, seed: "Step 1: The answer is 1.")
    api.can_prefill = False
    with pytest.raises(MetacogError, match="Rollouts need a model that can continue"):
        stage.run(stage.Params(model="api", reader=reader, out=tmp_path), {"api": api})
    assert not api.usage["new"]


@pytest.mark.slow
def test_one_class_is_undefined(reader, tmp_path):
    file = labelled(tmp_path / "a.json", range(6), wrong=False)
    report = step_errors.run(step_errors.Params(model=reader, responses=file, out=tmp_path / "out"))
    assert report.results.query("table in ['detection', 'correlation']").value.isna().all()
    assert "undefined" in (report.out / "report.html").read_text()


@pytest.mark.slow
def test_best_of_n_with_a_scripted_writer(reader, tmp_path):
    golds = {problem.question: problem.answer for problem in load_problems("bundled")}

    def write(text, seed):
        """Two samples in six are right and short, three agree on a wrong answer, and one has no step."""
        if "Is the last step correct" in text:
            return str("oops" not in text)
        if seed % 6 < 2:
            return f"Step 1: ok\nAnswer: {golds[text.rpartition('Problem: ')[2]]}"
        return "Step 1: oops, at length\nAnswer: -1" if seed % 6 < 5 else ""

    params = best_of_n.Params(model="w", reader=reader, judge="w", limit=8, lenses="maxprob,ppl", out=tmp_path)
    report = best_of_n.run(params, {"w": ScriptedModel(write)})
    accuracy = {method: figure(report, method, "accuracy").value for method in report.results.method.unique()[:10]}
    assert (accuracy["step_length"], accuracy["oracle"], accuracy["majority_vote"]) == (100, 100, 0)
    assert figure(report, "samples", "no_markers").value == figure(report, "samples", "unparsed").value == 8
    assert math.isfinite(figure(report, "rankings", "concordant").value)


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"steps": ["a"], "label": 1}, "line 1: label must be -1 or a step's index from 0 to 0"),
        ({"steps": ["a"], "label": "first"}, "label must be"),
        ({"steps": ["a", " "], "label": -1}, "Step 2 is empty"),
        ({"steps": [], "label": -1}, "must be a list of steps"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, cause):
    (tmp_path / "a.jsonl").write_text(json.dumps({"problem": "Q"} | row))
    with pytest.raises(MetacogError, match=cause):
        read_solutions(tmp_path / "a.jsonl")


@pytest.mark.slow
def test_the_heat_map_keeps_text_as_text(reader):
    page = score_steps(reader, "Q", ["<b>one</b>", "two"])._repr_html_()
    assert "&lt;b&gt;one" in page and "background" in page


def test_processbench_has_its_published_counts(public_data):
    labels = [label for solution in read_solutions(locate("processbench")[0]) for label in solution.labels]
    assert (labels.count(0) + labels.count(1), labels.count(0)) == (1568, 207)


@pytest.mark.parametrize("cell", ['["it\'s", "b, c"]', "[\"it's\", 'b, c']", "[\"it's\"\n 'b, c']"])
def test_a_list_in_a_spreadsheet_cell(tmp_path, cell):
    pd.DataFrame([{"Problem": "Q", "Steps": cell, "Label": 1}]).to_csv(tmp_path / "a.csv", index=False)
    assert read_solutions(tmp_path / "a.csv")[0].steps.texts == ["it's", "b, c"]


def test_large_scores_do_not_tie_under_mira():
    items = [{"question": "q", "lengths": [1], "scores": {"e": [s]}, "rewards": {}, "labels": {}} for s in (40, 50)]
    assert step_frame(items, 1.0, "sigmoid")["score", "e+mira"].nunique() == 2


@pytest.mark.slow
def test_a_registered_lens_serves_by_name_and_changes_no_default(reader, tmp_path):
    usual = step_errors.Params().lenses
    (tmp_path / "own.py").write_text(
        "from metacog_nbs.automeco.parts.lenses import LENSES\n"
        "@LENSES.register()\n"
        "def brevity(reading):\n    return -reading.lengths\n"
    )
    rows = [{"problem": f"Q{i}", "steps": ["a", "a far longer step"], "label": 1} for i in range(3)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    with mock.patch.dict(LENSES):
        for name in (f"{tmp_path}/own.py:brevity", "brevity"):
            params = step_errors.Params(model=reader, responses=tmp_path / "a.json", lenses=name, out=tmp_path)
            assert figure(step_errors.run(params), "brevity", "auroc").value == 100
        assert "brevity" in score_steps(reader, "Q", ["a"]) and step_errors.Params().lenses == usual
        LENSES["step_length"] = LENSES["brevity"]
        for names in ("step_length", f"brevity,{tmp_path}/own.py:brevity"):
            with pytest.raises(MetacogError, match="a name that no other lens has"):
                step_errors.Params(lenses=names)


@pytest.mark.slow
def test_a_solution_with_no_step_is_kept_by_every_scorer(reader):
    def write(text, seed):
        return "True" if "Is the last step correct" in text else "Step 1: ok\nAnswer: 1" if len(text) % 2 else ""

    params = step_errors.Params(model="w", reader=reader, judge="w", limit=8, lenses="ppl,p_true,probe", timing=True)
    items = step_errors.collect(params, Ledger(params, {"w": ScriptedModel(write)}))
    assert {len(item["lengths"]) for item in items} == {0, 1}
    for item in items:
        assert list(item["scores"]) == ["ppl", "p_true", "probe"] and ("milliseconds" in item) == bool(item["lengths"])
        assert {len(own) for own in [*item["scores"].values(), item["labels"]["w"]]} == {len(item["lengths"])}


@pytest.mark.parametrize("stage", [step_errors, best_of_n])
def test_a_damaged_item_is_refused(stage):
    item = {"model": "m", "dataset": "d", "id": "1", "split": "given", "truncated": False, "lengths": [], "scores": {}}
    with pytest.raises(MetacogError, match="Item 1, question"):
        stage.analyse([item], stage.Params())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_checker_grades_rollouts_and_samples_and_an_unchecked_question_is_left_out(reader, tmp_path):
    (tmp_path / "a.json").write_text(
        json.dumps([{"id": q, "question": f"Town {q}?", "answer": "Beijing"} for q in "xyz"])
    )
    writer = ScriptedModel(lambda text, seed: "Step 1: Think.\nAnswer: Peking")
    writer.can_prefill = True
    judge = ScriptedModel(lambda text, seed: "Ha." if "Town y?" in text else "Yes", name="j")
    for checker, ids, right in [("auto", "xyz", False), ("judge:j", "xz", True)]:
        values = {"model": "w", "reader": reader, "dataset": tmp_path / "a.json", "limit": None, "lenses": "ppl"}
        params = best_of_n.Params(**values, n_samples=2, checker=checker)
        items = gather(best_of_n.collect, ledger := Ledger(params, {"w": writer, "j": judge}))
        assert {item["id"] for item in items} == set(ids)
        assert {item["correct"] for item in items if "sample" in item} == {right}
        assert {label for item in items if "sample" not in item for label in item["labels"]["rollouts"]} == {right}
        troubles = [list(alarm["counts"]) for alarm in ledger.alarms.sounded()]
        assert troubles == ([["unjudged"]] if right else [["wrong"], ["wrong"]])


def test_tied_lenses_do_not_count_against_the_agreement_of_rankings():
    results, draw = Results(), np.random.default_rng(0)
    for dataset, lens in product(range(200), PAPER_LENSES):
        results.add("detection", "m", str(dataset), lens, "auroc", draw.random())
        results.add("best_of_n", "m", str(dataset), lens, "accuracy", draw.integers(2))
    best_of_n._add_agreement(results)
    found = results.frame.query("table == 'ranking_agreement'").set_index("metric")
    assert (
        found.value["concordant"] < 30 and -10 < found.low["consistency_eq17"] < 0 < found.high["consistency_eq17"] < 10
    )
