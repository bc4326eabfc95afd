import math

import numpy as np
import pytest
from scipy import optimize, stats

from metacog_nbs.core.errors import MetacogError
from metacog_nbs.stats.intervals import Scale, bootstrap, mean_estimate, paired_difference


def pairs(wins, losses, n):
    ties = [1] * (n - wins - losses)
    return [1] * wins + [0] * losses + ties, [0] * wins + [1] * losses + ties


@pytest.mark.parametrize("k, n", [(0, 1), (1, 1), (0, 16), (12, 100), (100, 100), (700, 1319)])
def test_verdicts_get_wilsons_interval(k, n):
    expected = stats.binomtest(k, n).proportion_ci(method="wilson")
    assert mean_estimate([True] * k + [False] * (n - k)) == pytest.approx((k / n, *expected, n))


def test_other_means_agree_with_the_normal_interval_in_any_order():
    values = np.random.default_rng(1).normal(5, 2, 400)
    estimate = mean_estimate(values)
    assert estimate[1:3] == pytest.approx(stats.norm.interval(0.95, values.mean(), stats.sem(values)), abs=0.02)
    assert estimate == mean_estimate(values[::-1])


@pytest.mark.parametrize("values", [[0.3], [12.1] * 7])
def test_no_zero_width_interval(values):
    assert mean_estimate(values) == pytest.approx((values[0], math.nan, math.nan, len(values)), nan_ok=True)


def test_equal_shares_leave_room_for_a_question_unlike_them():
    share, gain = mean_estimate([0.1] * 8), paired_difference([0.1] * 8, [0.1] * 8)
    assert share.low < 0.05 and share.high > 0.3 and gain == pytest.approx((0, -0.3, 0.3, 8), abs=0.01)


def test_a_scale_stretches_the_interval_and_refuses_values_beyond_it():
    a, b = np.array([[0, 0.25, 1, 1, 0.5], [0, 0, 0.5, 1, 0.75]])
    assert mean_estimate(1 + 4 * a, scale=Scale(1, 5))[:3] == pytest.approx(1 + 4 * np.array(mean_estimate(a)[:3]))
    marks = paired_difference(1 + 4 * a, 1 + 4 * b, Scale(1, 5))
    assert marks[:3] == pytest.approx(4 * np.array(paired_difference(a, b)[:3]))
    with pytest.raises(MetacogError, match="from 1 to 5, but they run from 0 to 1"):
        mean_estimate(a, scale=Scale(1, 5))


@pytest.mark.parametrize("values", [[], [1, math.nan], [1, None], [math.inf, 1]])
def test_empty_or_missing_values_are_undefined(values):
    for estimate in mean_estimate(values), paired_difference(values, [0] * len(values)):
        assert np.isnan(estimate[:3]).all() and estimate.n == len(values)


def test_wrong_shapes_are_errors():
    with pytest.raises(MetacogError, match="one value a question"):
        mean_estimate([[1, 0], [0, 1]])
    with pytest.raises(MetacogError, match="same questions"):
        paired_difference([1], [1, 0])


@pytest.mark.parametrize("wins, losses, n", [(8, 0, 100), (5, 9, 40), (0, 0, 16), (1, 1, 3), (150, 86, 1600)])
def test_paired_limits_are_where_the_score_test_rejects(wins, losses, n):
    estimate = paired_difference(*pairs(wins, losses, n))
    assert estimate.low < estimate.value == (wins - losses) / n < estimate.high
    for delta in estimate.low, estimate.high:
        rate = optimize.minimize_scalar(
            lambda q, d=delta: (
                -stats.multinomial.logpmf([wins, losses, n - wins - losses], n, [q + d, q, 1 - 2 * q - d])
            ),
            bounds=(max(0, -delta), (1 - delta) / 2),
            options={"xatol": 1e-10},
        ).x
        score = (wins - losses - n * delta) / math.sqrt(n * (2 * rate + delta * (1 - delta)))
        assert abs(score) == pytest.approx(1.96, abs=1e-3)


def test_paired_extremes_mirror_each_other():
    better, worse = paired_difference([1] * 5, [0] * 5), paired_difference([0] * 5, [1] * 5)
    assert 0 < better.low < better.value == better.high == 1
    assert worse[:3] == pytest.approx((-1, -1, -better.low))


def test_differences_of_scores_are_not_taken_for_verdicts():
    assert math.isnan(paired_difference([3, 4, 5], [3, 4, 5]).high)


def test_bootstrap_draws_whole_groups_reproducibly():
    groups, seen = ["a", "b", "a", ("c", 1), "b", "a"], []

    def statistic(rows):
        seen.append(np.bincount(rows, minlength=6))
        return rows.mean()

    estimate = bootstrap(statistic, groups, rounds=100)
    assert all(count[0] == count[2] == count[5] and count[1] == count[4] for count in seen)
    assert estimate.value == 2.5 and estimate.n == 6 and estimate == bootstrap(statistic, groups, rounds=100)


def test_bootstrap_with_undefined_rounds_or_too_few_groups():
    partly = bootstrap(lambda rows: rows.mean() if 0 in rows else math.nan, range(10))
    assert partly.low < partly.value < partly.high
    assert np.isnan(bootstrap(lambda rows: math.nan, range(10))[:3]).all()
    assert np.isnan(bootstrap(np.mean, [])[:3]).all()
    assert bootstrap(np.mean, "aaa") == pytest.approx((1, math.nan, math.nan, 3), nan_ok=True)


@pytest.mark.parametrize("n", [8, 30, 100])
@pytest.mark.parametrize("a, b", [(0.1, 1.9), (0.5, 0.5), (3, 0.2)])
def test_intervals_of_shares_and_their_gains_cover_and_are_not_wide(n, a, b):
    rng, truth = np.random.default_rng(n), a / (a + b)
    chance = rng.beta(a, b, (1000, n))
    plain, helped = (rng.binomial(8, own) / 8 for own in (chance, np.where(rng.random((1000, n)) < 0.1, 1, chance)))
    cases = [(map(mean_estimate, plain), truth), (map(paired_difference, helped, plain), 0.1 * (1 - truth))]
    for estimates, true in cases:
        values, lows, highs, _ = np.array(list(estimates)).T
        assert np.mean((lows <= true) & (true <= highs)) >= 0.93
        assert n < 100 or true < 0.01 or np.mean(highs - lows) <= 1.2 * np.ptp(np.percentile(values, [2.5, 97.5]))
