import random
from itertools import permutations

import pytest

from metacog_nbs.answers.voting import group_answers, vote
from metacog_nbs.core.errors import MetacogError


def test_equivalent_answers_share_a_group():
    assert group_answers(["7", "0.5", None, r"\frac12", "", " ", "7.0", "east"]) == [0, 1, None, 1, None, None, 0, 2]


@pytest.mark.parametrize(
    ("pair", "groups"),
    [(["x>4", r"(4,\infty)"], [0, 0]), (["7x-y=5", "5"], [0, 1]), (["4.47e33", "4.5e33"], [0, 1])],
)
def test_the_rule_is_symmetric(pair, groups):
    assert group_answers(pair) == group_answers(pair[::-1]) == groups


def test_a_go_between_does_not_join_different_answers():
    for answers in permutations(["50%", "50", "0.5"]):
        groups = dict(zip(answers, group_answers(answers), strict=True))
        assert groups["50%"] == groups["0.5"] != groups["50"]


def test_missing_answers_get_no_vote():
    assert vote([None, None, None, 0]) == 3
    assert vote([None]) is None
    assert vote([]) is None


def test_weights():
    assert vote([0, 1, 1]) == 1
    assert vote([0, 1, 1, None], [0.9, 0.4, 0.4, float("nan")]) == 0


def test_ties_follow_the_generator():
    winners = [vote([0, 1, 2, 1, 0], rng=random.Random(seed)) for seed in range(40)]
    assert set(winners) == {0, 1}
    assert winners == [vote([0, 1, 2, 1, 0], rng=random.Random(seed)) for seed in range(40)]


@pytest.mark.parametrize("weights", [[1.0], [1.0, float("nan")]])
def test_bad_weights(weights):
    with pytest.raises(MetacogError):
        vote([0, 1], weights)
