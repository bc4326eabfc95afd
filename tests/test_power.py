import math

import numpy as np
import pytest

from metacog_nbs import MetacogError, questions_needed


def test_the_worked_value_and_what_moves_it():
    assert questions_needed(gain=0.02, disagreement=0.2, power=0.8) == questions_needed(np.float64(-0.02), 0.2) == 3923
    assert questions_needed(0.02, 0.2, power=0.9) == 5250 and questions_needed(0.02, 0.2, alpha=0.01) == 5837
    assert questions_needed(1, 1) == 4


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"gain": 0}, "gain of 0"),
        ({"gain": 2}, "give 0.02"),
        ({"gain": math.nan}, "gain must be a number"),
        ({"gain": "0.02"}, "gain must be a number"),
        ({"gain": -0.3}, "disagree on at least"),
        ({"disagreement": 0}, "disagreement cannot be 0"),
        ({"disagreement": 20}, "give 0.2"),
        ({"power": 1}, "power must be"),
        ({"power": 0.01}, "power must be"),
        ({"power": 80}, "give 0.8"),
        ({"alpha": 0}, "alpha must be"),
        ({"alpha": 1}, "alpha must be"),
    ],
)
def test_impossible_inputs_are_named(given, message):
    with pytest.raises(MetacogError, match=message):
        questions_needed(**{"gain": 0.02, "disagreement": 0.2} | given)
