"""Step scores from files, the probe's controls, ProcessBench's F1, and whether comparisons are fair."""

import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from metacog_nbs import MetacogError
from metacog_nbs.automeco import best_of_n, step_errors
from metacog_nbs.automeco.parts.first_error import accuracies, add_first_errors
from metacog_nbs.automeco.parts.probe import out_of_fold, regression
from metacog_nbs.automeco.parts.solutions import read_solutions
from metacog_nbs.automeco.parts.tables import add_detection, add_mira, step_frame
from metacog_nbs.launch.stages import stage_params
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.report.results import Results
from metacog_nbs.stage.ledger import Ledger

SOLUTIONS = [
    {"id": "a", "problem": "P", "steps": [["One.", "Two."], ["Three."]], "label": 1},
    {"id": "b", "problem": "Q", "steps": [["Four."]], "label": -1},
]
SCORES = [{"id": "b", "scores": [0.7]}, {"id": "a", "scores": [0.9, 0.6, 0.1]}]


def collected(folder, scores=SCORES, solutions=SOLUTIONS, **values):
    for name, rows in [("solutions.json", solutions), ("prm.json", scores)]:
        (folder / name).write_text(json.dumps(rows))
    values = {"lenses": "scores:{}"} | values
    values = {name: value.format(folder / "prm.json") for name, value in values.items()}
    params = step_errors.Params(responses=folder / "solutions.json", **values)
    items = step_errors.collect(params, ledger := Ledger(params))
    assert not ledger.roster.models
    return items


def values(results, table):
    return results.frame.query("table == @table").set_index(["method", "metric"]).value


def made_up(scores, labels, lengths=None, lens="maxprob"):
    items = [
        {"question": str(i), "lengths": size, "scores": {lens: own}, "labels": {"j": marks}, "rewards": {"j": marks}}
        for i, (own, marks, size) in enumerate(
            zip(scores, labels, lengths or [[1] * len(s) for s in scores], strict=True)
        )
    ]
    return step_frame(items, 1.0, "sigmoid")


@pytest.mark.parametrize("scores", [SCORES, [{"rewards": [0.6, 0.1]}, {"rewards": [[0.3, 0.0, 0.7]]}]])
def test_a_file_is_a_lens_and_a_judge_with_no_model(tmp_path, scores):
    items = collected(tmp_path, scores, judge="scores:{}", threshold="0.65")
    assert [list(item["scores"].values()) for item in items] == [[[0.6, 0.1]], [[0.7]]]
    assert [list(item["labels"].values()) for item in items] == [[[1, 0], [0, 0]], [[1], [1]]]


@pytest.mark.parametrize(
    "scores, cause",
    [
        (SCORES[:1], "no scores for 1 solution.*'a'"),
        (SCORES * 2, "Two rows .* have the id 'b'"),
        ([{"scores": [0.1, 0.2]}], "1 rows for 2 solutions"),
        ([{"id": "a", "reward": 1}], "no column of step scores"),
        ([SCORES[0], {"id": "a", "scores": [0.1]}], "record 2: 1 scores, but a has 2 steps in 3 sub-steps"),
        ([SCORES[0], {"id": "a", "scores": 0.1}], "must be a list"),
        *[
            ([SCORES[1], {"id": "b", "scores": [bad]}], "a score is a finite number")
            for bad in (None, "high", "inf", [0.4, 0.6], [0.9, 0.9, 0.9])
        ],
        ([SCORES[1], {"id": "b", "scores": [-3.5]}], "between 0 and 1, but .* has -3.5"),
    ],
)
def test_bad_scores_are_named(tmp_path, scores, cause):
    with pytest.raises(MetacogError, match=cause):
        collected(tmp_path, scores, judge="scores:{}")


def test_scores_need_their_solutions_and_other_labels(tmp_path):
    bare = [{name: row[name] for name in ("id", "problem", "steps")} for row in SOLUTIONS]
    with pytest.raises(MetacogError, match="no labels"):
        collected(tmp_path, solutions=bare)
    with pytest.raises(MetacogError, match="its own labels"):
        collected(tmp_path, solutions=bare, judge="scores:{}")
    for stage in (step_errors, best_of_n):
        with pytest.raises(MetacogError, match="the one set that was scored"):
            stage.Params(lenses="scores:prm.json")


@pytest.mark.parametrize("first, labels", [("N/A", [1, 1]), ("1", [0, None]), (2, [1, 0]), (0, None)])
def test_mr_maths_column_counts_from_one(tmp_path, first, labels):
    row = {"question": "Q", "steps": ["a", "b"], "model_output_solution_first_error_step": first}
    (file := tmp_path / "a.jsonl").write_text(json.dumps(row))
    if labels:
        assert read_solutions(file)[0].labels == labels
    else:
        with pytest.raises(MetacogError, match="from 1 to 2"):
            read_solutions(file)


def test_three_reward_models_on_mr_math(public_data):
    params = stage_params("step_errors", "published:mr_math")
    items = step_errors.collect(params, Ledger(params))
    step_errors.tabulate(results := Results(), ("none", "mr_math"), items, params)
    rows = results.frame.set_index(["method", "metric"]).sort_index()
    for name, auroc in {"shepherd": 77.18, "reasoneval_7b": 89.45, "reasoneval_34b": 92.82}.items():
        assert tuple(rows.loc[(f"mr_math_{name}", "auroc"), ["value", "n"]]) == pytest.approx((auroc, 729), abs=0.005)
    for name, rho in {"shepherd": 0.592, "reasoneval_7b": 0.754}.items():
        row = rows.loc[(f"scores:mr_math_{name} vs scores:mr_math_reasoneval_34b", "step_spearman"), ["value", "n"]]
        assert tuple(row) == pytest.approx((rho, 1078), abs=0.0005)
    assert rows.value["people", "labelled_wrong"] == 83


def test_the_threshold_is_the_best_by_brute_force():
    rng = np.random.default_rng(0)
    firsts = rng.integers(-1, 3, 80)
    scores = rng.integers(12, size=(80, 3)) - 4.0 * (np.arange(3) == firsts[:, None])

    def hits(threshold):
        return np.where((scores < threshold).any(1), (scores < threshold).argmax(1), -1) == firsts

    def f1(hit, row):
        a, b = (np.average(hit[side], weights=row[side]) for side in (firsts >= 0, firsts < 0))
        return a * b and 2 * a * b / (a + b)

    weights = np.vstack([np.ones(160, int), np.tile(rng.integers(3, size=80), 2)])
    found = accuracies([*scores, *scores], np.tile(firsts, 2), np.arange(160) // 80, weights)  # each fold is the other
    for (a, b), row in zip(found.T, weights[:, :80], strict=True):
        assert 2 * a * b / (a + b) == pytest.approx(max(f1(hits(t), row) for t in np.arange(-5, 13)))


def test_a_threshold_never_comes_from_its_own_solutions():
    scores = np.array([[0.1], [0.2], [0.8], [0.9]])  # each fold alone could be parted perfectly
    found = accuracies(scores, np.array([0, -1, 0, -1]), np.array([0, 0, 1, 1]), np.ones((1, 4)))
    assert found.tolist() == [[0.5], [0.5]]


def test_f1_counts_only_solutions_labelled_up_to_their_error():
    labels = [[1, 1], [0, None], [None, 0], [1, None]] * 6
    add_first_errors(results := Results(), ("m", "d"), made_up([[1, 1], [0, 1]] * 12, labels), seed=0)
    assert results.frame.query("method == 'maxprob'")[["value", "n"]].values.tolist() == [[100, 12], [100, 6], [100, 6]]


def test_a_control_cannot_learn_a_question_by_heart():
    labels, names = [[i % 2] * 2 for i in range(40) for _ in range(2)], np.eye(40).repeat(4, 0)
    scores = out_of_fold(lambda known: regression(names, known, names), labels, np.arange(80) // 2, seed=0)
    assert roc_auc_score(np.ravel(labels), regression(names, labels, names)) == 1
    assert np.allclose(scores, 0.5, atol=0.01)


def test_both_readings_of_mira_equal_scikit_learn():
    rng = np.random.default_rng(0)
    scores, firsts = rng.random((30, 4)), rng.integers(6, size=(30, 1))
    labels = np.where(np.arange(4) > firsts, None, 1 * (np.arange(4) < firsts))
    add_mira(results := Results(), ("m", "d"), made_up(scores.tolist(), labels.tolist()))
    right, q = np.arange(4) < firsts, scores[:, ::-1].cumsum(1)[:, ::-1]
    for metric, kept in [("mira_gain", np.arange(4) <= firsts), ("mira_gain_later_wrong", scores >= 0)]:
        gain = roc_auc_score(right[kept], q[kept]) - roc_auc_score(right[kept], scores[kept])
        assert values(results, "mira")["maxprob", metric] == pytest.approx(100 * gain)
    assert values(results, "lens_means").item() == pytest.approx(100 * gain)


def test_a_lens_that_follows_length_is_at_chance_at_equal_length():
    lengths, labels = [[5, 50]] * 20, [[1, 0]] * 16 + [[0, 1]] * 4
    for scores, expected in [([[0.9, 0.1]] * 20, (80, 50)), (labels, (100, 100))]:
        add_detection(results := Results(), ("m", "d"), made_up(scores, labels, lengths))
        means = values(results, "lens_means")["1_lenses"]
        assert (means["mean_auroc"], means["mean_auroc_equal_length"]) == pytest.approx(expected)


def test_a_lens_may_pass_over_what_the_vote_passes_over():
    common = {"model": "m", "dataset": "d", "question": "q", "split": "lines", "truncated": False, "fallback": False}
    kinds = [([0.9] * 3, None, "unparsed"), ([0.5], 0, "ok")]
    samples = [
        common
        | {"id": str(i), "sample": k, "lengths": [1] * len(own), "scores": {"maxprob": own}}
        | {"answer_group": group, "correct": group == 0, "status": status}
        for i in range(4)
        for k, (own, group, status) in enumerate(kinds)
    ]
    params = best_of_n.Params(n_samples=2)
    best_of_n._add_selection(results := Results(), ("m", "d"), best_of_n.Sampled.parse(samples), params)
    assert values(results, "best_of_n")["maxprob"].tolist() == [0, -100, 0]
    luck = values(results, "best_of_n")["random", "accuracy"]
    assert values(results, "selection_means")["constant"].item() == -luck
    for sample in samples:
        sample["answer_group"] = None  # as for programs
    best_of_n._add_selection(results := Results(), ("m", "d"), best_of_n.Sampled.parse(samples), params)
    assert values(results, "best_of_n")["maxprob"].isna().tolist() == [False, True, True]


def test_a_step_without_a_verdict_is_unlabelled_and_reported(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(SOLUTIONS))
    (tmp_path / "prm.json").write_text(json.dumps(SCORES))
    params = step_errors.Params(responses=tmp_path / "a.json", lenses=f"scores:{tmp_path}/prm.json", judge="j")
    ledger = Ledger(params, {"j": ScriptedModel(lambda text, seed: "Ha." if "Three" in text else "True")})
    assert [item["labels"]["j"] for item in step_errors.collect(params, ledger)] == [[1, None], [1]]
    assert [(gap["ids"], gap["count"], gap["of"]) for gap in ledger.alarms.gaps.values()] == [(["a"], 1, 3)]


def test_an_id_that_was_saved_as_a_decimal_is_the_same_id(tmp_path):
    [item] = collected(tmp_path, [{"id": "7.0", "scores": [0.5]}], [SOLUTIONS[1] | {"id": 7}])
    assert list(item["scores"].values()) == [[0.5]]
