"""What step_errors, best_of_n and the heat-map say in words, from made-up items."""

import re

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT

from metacog_nbs.automeco import best_of_n, step_errors
from metacog_nbs.automeco.parts.scoring import RECORD, heat_map
from metacog_nbs.report.wording import COMMON


def solved(i, scores, labels, lens="maxprob", **more):
    item = {"model": "m", "dataset": "d", "id": str(i), "question": str(i), "split": "given", "truncated": False}
    judged = {"labels": {"people": labels}, "rewards": {"people": labels}}
    return item | judged | {"lengths": [5] * len(scores), "scores": {lens: scores}} | more


def check(found, said):
    assert re.search(said, found.finding), found.finding
    assert found.plot in [section.title for section in found.sections if section.figure]
    names = {
        part for name in {*found.results.frame.method, *found.results.frame.metric} for part in re.split("[-+]", name)
    }
    assert names - {"mine"} <= (COMMON | found.terms).keys()


@pytest.mark.parametrize(
    ("scores", "labels", "more", "said"),
    [
        ([0.9, 0.1], [1, 0], {}, r"^On 40 steps of d as m reads .* tells right .* 100.0 \[.* better than trusting"),
        ([0.9, 0.1], [1, 0], {"lengths": [5, 9], "lens": "mine"}, "mine tells right .* not clearly different"),
        ([0.5, 0.5], [1, 0], {}, "is not shown to tell"),
        ([0.1, 0.9], [1, 0], {}, "trusts wrong steps more .* worse than"),
        (
            [0.9, 0.1],
            [1, 0],
            {"lens": "probe", "controls": {"no_states": [0.9, 0.1]}},
            "not clearly different from its",
        ),
        ([0.9, 0.1], [1, 1], {}, "^Too few .* 40 right and 0 wrong"),
    ],
)
def test_step_errors(scores, labels, more, said):
    check(step_errors.analyse([solved(i, scores, labels, **more) for i in range(20)], step_errors.Params()), said)


def test_a_setting_with_nothing_to_measure_does_not_lead():
    items = [solved(i, [0.9, 0.1], [1, int(name == "a")], model=name) for name in "ab" for i in range(20)]
    check(found := step_errors.analyse(items, step_errors.Params()), "as b reads .* in 1 of the run's 2 settings")
    assert found.plot.endswith("b on d")


@pytest.mark.parametrize(
    ("right", "scores", "count", "said"),
    [
        ([1, 0, 0], [0.9, 0.1, 0.1], 30, "gets 100.0% .* better than a majority vote .* better than a random pick"),
        ([1, 1, 0], [0.1, 0.1, 0.9], 30, "gets 0.0% .* worse than a majority vote"),
        ([1, 0, 0], [0.5, 0.5, 0.5], 30, "not clearly different from a random pick"),
        ([0, 0, 0], [0.9, 0.1, 0.1], 2, "at the floor"),
        ([1, 1, 1], [0.9, 0.1, 0.1], 2, "at the ceiling"),
    ],
)
def test_best_of_n(right, scores, count, said):
    items = [solved(i, [0.9, 0.1], [1, 0]) for i in range(count)] + [
        solved(i, [score], [], sample=k, correct=bool(own), answer_group=own, status="correct", fallback=False)
        for i in range(count)
        for k, (own, score) in enumerate(zip(right, scores, strict=True))
    ]
    check(best_of_n.analyse(items, best_of_n.Params(n_samples=3)), said)


def test_the_heat_maps_record_is_that_of_the_reference_run():
    results = pd.read_csv(ROOT / "reports/step_errors_processbench/results.csv")
    rows = results.query("table == 'detection' and metric == 'auroc'").set_index("method")
    fresh = {name: tuple(round(float(rows.loc[name, end]), 1) for end in ("value", "low", "high")) for name in RECORD}
    assert fresh == RECORD, "copy these figures to RECORD in nbs/automeco/parts/05_scoring.ipynb"


@pytest.mark.parametrize(
    ("columns", "said", "marked"),
    [
        (
            {"energy": [1, 2, 3], "entropy": [3, 1, 2]},
            f"step 2</b>, by inverse entropy.* {RECORD['entropy'][0]}%",
            ["b"],
        ),
        ({"probe": [np.nan] * 3, "<mine>": [2, 1, 1]}, "step 2 and 3</b>, by &lt;mine.* no record", ["b", "c"]),
        ({"maxprob": [1, 1, 1]}, "No step stands out", []),
        ({"probe": [np.nan] * 3}, "No step has a score", []),
    ],
)
def test_the_heat_map_names_its_most_suspect_step(columns, said, marked):
    page = heat_map(pd.DataFrame(columns, list("abc"), dtype=float))
    assert re.search(said, page) and re.findall(r"Most suspect</b><br>(\w)", page) == marked
