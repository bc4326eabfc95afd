"""What the pages of synthesis, finetuning and win_rate say first, from made-up items."""

import re

import pytest

from metacog_nbs.instruct import finetuning, synthesis, win_rate


def check(found, said):
    assert re.search(said, found.finding), found.finding
    assert {*found.results.frame.metric, *found.results.frame.method} <= found.terms.keys()
    assert found.plot in [section.title for section in found.sections if section.figure]


@pytest.mark.parametrize(
    ("statuses", "said"),
    [
        (["kept"] * 3 + ["duplicate"], r"Of 4 attempted by t, 3 could be kept .* 75.0% \[30.1, 95.4\].* 50% of the 4"),
        (["truncated", "unparsed", "truncated"], "no usable .* 0 duplicate, 2 cut off, 1 unreadable"),
    ],
)
def test_synthesis(statuses, said):
    lists = {"kind": "lists", "topics": [], "skills": list("abcd"), "query_types": [], "counts": {}}
    example = {"kind": "example", "id": "", "split": "train", "skills": ["a", "b"], "query_type": "", "words": [5, 9]}
    example |= {"turns": 3, "cut_turns": 0, "redone": 0, "headless": False, "overlaps": ""}
    items = [lists, *(example | {"status": status} for status in statuses)]
    check(synthesis.analyse(items, synthesis.Params(teacher="t", ablations="junk")), said)


@pytest.mark.parametrize(
    ("count", "change", "preferences", "said"),
    [
        (12, -5, [], r"from 3.\d\d to 2.\d\d .* it falls on 12 examples\. .* the cap changes by 0.0 .* No judge"),
        (12, 5, [2, 2], r"it rises .* 100.0% .* after"),
        (12, 0, [1, 2], "too few examples to tell .* the judge failed its check"),
        (1, -5, [None, None], "too few examples to tell .* too few judged pairs"),
    ],
)
def test_finetuning(count, change, preferences, said):
    held = {"kind": "heldout", "tokens": 10, "stopped": True, "preferences": preferences}
    items = [held | {"epoch": e, "loss": 30 + e * (change + (-1) ** i)} for e in (0, 1) for i in range(count)]
    check(finetuning.analyse([{"kind": "step", "epoch": 1, "loss": 2}, *items], finetuning.Params()), said)


@pytest.mark.parametrize(
    ("preferences", "cut", "said"),
    [
        ([[2, 2]] * 12, False, "^m beats b, with a win rate of 100.0% .* not a leaderboard figure"),
        ([[1]] * 12, False, "^m loses to b"),
        ([[1, 1], [2, 2]] * 6, False, "^m cannot be told from b"),
        ([[2, 1.4]] * 12, False, "^m against b has .* 70.0% .* the judge failed its check"),
        ([[2, 2]] * 12, True, "^m against b has .* cut off"),
        ([[2]] * 12 + [[None]] * 20, False, "^m against b has .* either side of 50"),
        ([[2, 2]] * 9, False, "^m against b has .* too few"),
        ([[None]], False, r"^m has no pair with a verdict\.$"),
    ],
)
def test_win_rate(preferences, cut, said):
    contest = {"model": "m", "baseline": "b", "judge": "j"}
    pair = contest | {"kind": "pair", "dataset": "d", "swapped": False, "lengths": [1, 2], "truncated": [False, cut]}
    items = [*(pair | {"preferences": own} for own in preferences), contest | {"kind": "fit", "comparable": False}]
    listed = {"kind": "listed", "model": "other", "win_rate": 9, "standard_error": 1, "n": 805, "characters": 9}
    check(win_rate.analyse([*items, listed | {"lc_listed": 9, "lc_published": 9}], win_rate.Params()), said)
