"""The competence bound, its simulation and its link to scale, against values computed independently."""

import math
import re

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from metacog_nbs import MetacogError, competence_bound
from metacog_nbs.launch.stages import stage_params
from metacog_nbs.skillmix import emergence
from metacog_nbs.skillmix.parts.bound import competence_curve, simulate, tolerated_theta
from metacog_nbs.stage.ledger import Ledger

NAN = math.nan
ALPHAS = [0.05, 0.1, 0.2, 0.3, 0.5]
BOUNDS = {
    (8, 0.05): [0.6240, 0.7533, 0.8351, 0.8696, 0.9049],
    (8, 0.1): [0.3244, 0.5498, 0.6933, 0.7541, 0.8167],
    (8, 0.2): [NAN, 0.1983, 0.4405, 0.5439, 0.6507],
    (8, 0.4): [NAN, NAN, 0.0188, 0.1810, 0.3501],
    (16, 0.1): [0.5241, 0.6654, 0.7574, 0.7971, 0.8385],
    (4, 0.1): [0.0120, 0.3766, 0.6035, 0.6980, NAN],
    (1, 0.1): [NAN] * 5,
}
shares = st.floats(0.001, 0.999)


@pytest.mark.parametrize(("k", "theta"), BOUNDS)
def test_the_bound(k, theta):
    found = [competence_bound(k, theta, alpha) for alpha in ALPHAS]
    assert found == pytest.approx(BOUNDS[k, theta], abs=5e-5, nan_ok=True)


def test_pairs_at_half_the_failures_have_the_curve_of_single_skills():
    assert competence_curve(8, 0.05, ALPHAS, tuple_size=2) == pytest.approx(BOUNDS[8, 0.1], abs=5e-5)


def test_a_curve_is_a_running_maximum_whatever_the_order():
    assert competence_curve(4, 0.1, [0.5, 0.05, 0.3]) == pytest.approx([0.6980, 0.0120, 0.6980], abs=5e-5)


@seed(0)
@settings(deadline=None)
@given(st.integers(1, 200), shares, shares)
def test_a_bound_solves_the_theorems_other_form(k, theta, alpha):
    def entropy(p):
        return -p * math.log(p) - (1 - p) * math.log(1 - p)

    if not math.isnan(bound := competence_bound(k, theta, alpha)):
        share = alpha * (1 - bound) / theta
        assert 0 <= bound < 1 - theta
        inner = entropy(share) + share * math.log(alpha) + (1 - share) * math.log(1 - alpha)
        assert entropy(theta) + k * theta * inner == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("theta", [0.05, 0.1, 0.2])
def test_tolerated_theta_inverts_the_bound(theta):
    assert tolerated_theta(8, 0.2, competence_bound(8, theta, 0.2)) == pytest.approx(theta)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((0, 0.1, 0.2), "k must be a whole"),
        ((2.5, 0.1, 0.2), "k must be a whole"),
        (("8", 0.1, 0.2), "k must be a whole"),
        ((8, 0, 0.2), "theta is a share"),
        ((8, 10, 0.2), "theta is a share"),
        ((8, NAN, 0.2), "theta is a share"),
        ((8, 0.1, 1), "alpha is a share"),
        ((8, 0.3, 0.2, 4), "4 × 0.3 is 1.2"),
    ],
)
def test_outside_the_domain(arguments, cause):
    with pytest.raises(MetacogError, match=cause):
        competence_bound(*arguments)


def test_numpy_numbers_are_numbers():
    assert competence_bound(np.int64(8), np.float32(0.1), np.float64(0.2)) == pytest.approx(0.6933, abs=5e-5)


def test_the_simulation():
    worst = simulate(8, 0.1, ALPHAS[:4])
    assert worst["adversarial"] == pytest.approx([0.592, 0.697, 0.770, 0.804], abs=0.005)
    assert worst["random"] == pytest.approx([0.878, 0.880, 0.885, 0.887], abs=0.005)


def test_skill_mixs_presets_do_not_reach_the_theory():
    assert stage_params("emergence", "laptop").k == emergence.Params().k != stage_params("skillmix", "laptop").k


@pytest.mark.slow
def test_the_stage(tmp_path):
    report = emergence.run(emergence.Params(graphs=2, n_pieces=20_000, out=tmp_path))
    values = report.results.set_index(["table", "model", "dataset", "method", "metric"]).value
    assert values["bounds", "k=8, theta=0.1", "alpha=0.2", "tuple_size=1", "competence"] == pytest.approx(69.33, 1e-4)
    assert report.results.query("method == 'below_bound'").value.tolist() == [0] * 5
    gains = report.results.query("metric == 'gain_at_ten_times'").set_index("method").value
    assert gains[["parameters_and_tokens", "compute"]].tolist() == pytest.approx([2.001, 1.415], abs=5e-4)
    assert report.results.query("metric == 'tuple_size'").value.tolist() == [1, 2, 5]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"n_pieces": 500}, "far more pieces"),
        ({"n_tokens": [1e9, 1e10]}, "same number of values"),
        ({"theta_per_loss": 5}, "theta_per_loss"),
        ({"theta": [1.5]}, "theta"),
        ({"theta": [0.3]}, "tuple_sizes under 3.33"),
    ],
)
def test_the_stage_names_what_is_wrong(tmp_path, values, cause):
    with pytest.raises(MetacogError, match=cause):
        emergence.run(emergence.Params(out=tmp_path, **values))


@pytest.mark.parametrize(
    ("k", "simulated", "said"),
    [
        (8, {}, r"a competence of 69.3% on 80% of skills.* 2.00 times .* 1.4\d times"),
        (1, {}, "guarantees nothing"),
        (8, {"competence": 0.1}, "^2 simulated values fall below"),
    ],
)
def test_the_finding(k, simulated, said):
    params = emergence.Params(k=k, theta=0.1, alpha=0.2, tuple_sizes=2, graphs=1, n_skills=50, n_pieces=1000)
    items = [i | simulated if i["kind"] == "simulation" else i for i in emergence.collect(params, Ledger(params))]
    found = emergence.analyse(items, params)
    assert re.search(said, found.finding), found.finding
    assert {*found.results.frame.metric, *found.results.frame.method} <= found.terms.keys()
