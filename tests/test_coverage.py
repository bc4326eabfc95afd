import gzip
import json
import math
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import combinations
from unittest import mock

import numpy as np
import pytest

from metacog_nbs import MetacogError, load_problems
from metacog_nbs.answers.checkers import check_code
from metacog_nbs.answers.sandbox import Limits, sandbox_fault
from metacog_nbs.answers.selecting import SELECTORS
from metacog_nbs.core.records import Problem, short_name
from metacog_nbs.data.catalogue import locate
from metacog_nbs.data.responses import read_responses
from metacog_nbs.launch.stages import stage_params
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.sampling.coverage import Params, analyse, collect, run
from metacog_nbs.sampling.parts.estimator import pass_at_k
from metacog_nbs.sampling.parts.selectors import selector_tables
from metacog_nbs.stage.ledger import Ledger

sandboxed = pytest.mark.skipif(bool(sandbox_fault()), reason=f"no sandbox: {sandbox_fault()}")


def figures(params, models=None, check=None):
    items = collect(params, Ledger(params, models), check)
    frame = analyse(items, params).results.frame.replace(short_name(params.responses), "file")
    return {(row.table, row.model, row.method, row.metric): row.value for row in frame.itertuples()}


def saved(folder, rows):
    (folder / "r.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(folder / "r.jsonl")


@pytest.mark.parametrize(
    ("n", "c", "k"), [(1, 0, 1), (5, 5, 5), (9, 3, 6), (9, 3, 7), (10_000, 3, 4_000), (10_000, 1, 1)]
)
def test_estimator_is_exact(n, c, k):
    assert pass_at_k(n, c, k) == pytest.approx(1 - Fraction(math.comb(n - c, k), math.comb(n, k)), rel=1e-10)


@pytest.mark.parametrize(
    "arguments", [(4, 1, 5), (4, 1, 0), (4, 5, 1), (4, -1, 1), (4, 1.5, 1), (0, 0, 1), (4, 1, "2")]
)
def test_estimator_refuses(arguments):
    with pytest.raises(MetacogError):
        pass_at_k(*arguments)


def test_majority_matches_enumeration():
    groups = [0, 0, 1, 1, 2, -1, -1, -1]

    def chance(chosen):
        votes = [chosen.count(group) for group in range(3)]
        return (0 < votes[0] == max(votes)) / votes.count(max(votes))

    problem = {"n": 8, "c": 2, "correct": [int(group == 0) for group in groups], "groups": groups}
    measured = selector_tables([problem] * 200, [1, 3, 8])["majority"][0].mean(axis=0)
    expected = [sum(map(chance, combinations(groups, k))) / math.comb(8, k) for k in (1, 3, 8)]
    assert list(measured) == pytest.approx(expected, abs=0.01)


def test_k_above_n_is_refused(tmp_path):
    with pytest.raises(MetacogError, match="k = 9"):
        Params(ks="1,9", n_samples=8)
    with pytest.raises(MetacogError, match="n = 4"):
        figures(Params(responses=saved(tmp_path, [{"n": 4, "c": 1}, {"n": 9, "c": 1}]), ks="8"))


@pytest.mark.parametrize("right", [0, 8])
def test_flat_counts_get_no_fit(tmp_path, right):
    found = figures(Params(responses=saved(tmp_path, [{"n": 8, "c": right}] * 5)))
    assert found["coverage", "file", "oracle", "pass@8"] == 100 * right / 8
    assert {table for table, *_ in found} == {"coverage", "growth", "counts"}
    assert found["growth", "file", "oracle", "gain"] == 0


@pytest.mark.slow
def test_two_models_at_equal_cost_and_without_text(tmp_path):
    golds = {problem.question: problem.answer for problem in load_problems("bundled")}

    def script(chance):
        return lambda text, seed: (
            f"The answer is {golds[text.rpartition(chr(10) * 2)[0]] if random.Random(seed).random() < chance else -77}"
        )

    models = {"small": ScriptedModel(script(0.3), "small"), "large": ScriptedModel(script(1), "large")}
    costs = {"prices": "small=0:1,large=0:4", "sizes": "small=1e6:2:4,large=1e9:2:4"}
    params = Params(model="small", against="large", keep_text=False, out=tmp_path, **costs)
    report = run(params, models)
    frame = report.results.set_index(["table", "model", "method", "metric"]).value
    assert frame["equal_dollars", "small", "oracle", "k"] == 4 and frame["equal_flops", "small", "oracle", "k"] == 8
    assert frame["equal_dollars", "small", "oracle", "gain"] == pytest.approx(
        frame["coverage", "small", "oracle", "pass@4"] - 100
    )
    assert "At equal FLOPs" in (tmp_path / "summary.txt").read_text()
    assert "but only 8 were drawn" in (tmp_path / "report.html").read_text()
    assert "answer is" not in (written := (tmp_path / "items.jsonl").read_text())
    assert analyse([json.loads(line) for line in written.splitlines()], params).results.frame.equals(report.results)


def test_limit_draws_the_same_problems_for_every_model(tmp_path):
    responses = saved(tmp_path, [{"id": i, "model": m, "gold": i, "n": 2, "c": 1} for m in "ab" for i in range(9)])
    for given, size in [({}, 9), ({"limit": "4"}, 4), ({"limit": "all"}, 9)]:
        params = Params(responses=responses, **given)
        items = collect(params, ledger := Ledger(params))
        assert list(Counter(item["id"] for item in items).values()) == [2] * size
        assert all(item["gold_rank"] == int(item["id"]) + 1 for item in items)
        assert any("4 of the 9" in note for note in ledger.deviations) == (size == 4)


@sandboxed
def test_code_is_found_however_it_is_laid_out():
    extra = {"test": "def check(f):\n    assert f(4) == 8", "entry_point": "double"}
    problem = Problem("p", 'def double(x):\n    """Twice x."""\n', "", extra=extra)
    replies = [
        "y = 2\n    return y * x",
        "    return 2 * x\n```\nThis doubles it.",
        "1. Code:\n   ```python\n   def double(x):\n       return 2 * x\n   ```",
        "import math\ndef double(x):\n    return math.prod([2, x])",
        "The body:\n```python\n    return x + x\n```",
    ]
    assert check_code(problem, [*replies, "return x"], Limits()) == ["correct"] * 5 + ["wrong"]


def test_own_checker(tmp_path):
    (tmp_path / "mine.py").write_text("def short(problem, reply):\n    return len(reply) < 3\n")
    responses = saved(tmp_path, [{"id": "a", "responses": ["hi", "hello"]}])
    found = figures(Params(responses=responses, checker=f"{tmp_path}/mine.py:short"))
    assert found["coverage", "file", "oracle", "pass@1"] == 50
    for check, message in [
        (lambda problem, reply: 1 / 0, "ZeroDivisionError"),
        (lambda problem, reply: "no", "True or"),
    ]:
        with pytest.raises(MetacogError, match=message):
            figures(Params(responses=responses), check=check)
    with pytest.raises(MetacogError, match="Did you mean 'maths'"):
        figures(Params(responses=responses, checker="math"))
    with pytest.raises(MetacogError, match="without a gold answer"):
        figures(Params(responses=responses))


def test_reward_model_outvotes_the_majority(tmp_path):
    class Judge(ScriptedModel):
        def reward(self, questions, steps):
            return [0.9 if "9" in solution[-1] else 0.1 for solution in steps]

    responses = saved(
        tmp_path, [{"question": "3 x 3?", "gold": 9, "responses": ["It is 7.", "So 7.0", "It is 9.", ""]}]
    )
    found = figures(Params(responses=responses, reward_model="judge"), {"judge": Judge(str)})
    picked = [found["selectors", "file", name, "accuracy@4"] for name in ("majority", "best_reward", "weighted_vote")]
    assert picked == [0, 100, 100]


@pytest.mark.slow
def test_a_million_answers_in_a_minute(tmp_path):
    generator = random.Random(0)
    answers = [[str(generator.randrange(1 + 5 * i)) for _ in range(10_000)] for i in range(100)]
    responses = saved(tmp_path, [{"id": i, "gold": "0", "answers": own} for i, own in enumerate(answers)])
    started = time.process_time()
    frame = run(Params(responses=responses, out=tmp_path / "out")).results
    assert time.process_time() - started < 60
    assert frame.value[0] == pytest.approx(sum(own.count("0") for own in answers) / 1e4)


def test_boinf_by_exact_match(public_data):
    found = figures(Params(responses="samples_boinf", checker="exact", ks="1,80"))
    assert found["coverage", "Nemotron-Nano-9B-v2", "oracle", "pass@1"] == pytest.approx(93.8175)
    assert found["selectors", "Nemotron-Nano-9B-v2", "majority", "accuracy@80"] == pytest.approx(100 * 478 / 500)
    assert found["counts", "Nemotron-Nano-9B-v2", "samples", "unparsed"] == 8
    golds = Counter(samples.gold for samples in read_responses(locate("samples_boinf")))
    assert found["coverage", "control", "commonest_golds", "pass@1"] == pytest.approx(max(golds.values()) / 5)


@sandboxed
def test_every_canonical_humaneval_solution_passes(public_data):
    with ThreadPoolExecutor(2) as pool:
        statuses = list(pool.map(lambda p: check_code(p, [p.solution], Limits()), load_problems("humaneval")))
    assert statuses == [["correct"]] * 164


@sandboxed
def test_bad_code_is_a_failed_sample_and_the_run_goes_on(public_data, tmp_path):
    problem = load_problems("mbpp")[0]
    bad = ["while True: pass", "hog = bytearray(200 * 2**20)", "import sys; sys.exit(0)"]
    responses = saved(
        tmp_path, [{"task_id": problem.id, "completion": c} for c in [*bad, f"```python\n{problem.solution}\n```"]]
    )
    found = figures(Params(responses=responses, dataset="mbpp", test_seconds=1, test_memory_mb=128))
    assert [found["counts", "file", "samples", name] for name in ("correct", "timeout", "memory", "exited")] == [1] * 4


@pytest.mark.slow
def test_own_selectors_are_reported_beside_ours(tmp_path):
    (tmp_path / "mine.py").write_text("def gloomy(groups, rewards):\n    return -rewards\n")
    row = {"gold": "9", "answers": ["7", "7", "9"], "rewards": [0.9, 0.8, 0.1]}
    responses = saved(tmp_path, [row | {"id": "a"}])

    def picked(**given):
        found = figures(Params(responses=responses, checker="exact", **given))
        return {key[2]: value for key, value in found.items() if key[::3] == ("selectors", "accuracy@3")}

    own = {"oracle": 100, "majority": 0, f"{tmp_path.name}/mine.py:gloomy": 100}
    assert picked(selectors=f"majority,{tmp_path}/mine.py:gloomy") == own
    with mock.patch.dict(SELECTORS):
        SELECTORS.register("gloomy")(lambda groups, rewards: -rewards)
        assert picked() == {"oracle": 100, "majority": 0, "best_reward": 0, "weighted_vote": 0, "gloomy": 100}
        for bad in (lambda groups, rewards: rewards[0], lambda groups, rewards: rewards * math.nan):
            SELECTORS["gloomy"] = bad
            with pytest.raises(MetacogError, match="gloomy must give a number for each sample"):
                picked()


def test_an_unknown_selector_is_refused_before_any_call():
    model, params = ScriptedModel(lambda text, seed: "1"), Params(model="m", selectors="majorty")
    with pytest.raises(MetacogError, match="Did you mean 'majority'"):
        collect(params, Ledger(params, {"m": model}))
    assert not model.usage["new"]


def test_selectors_take_arrays_as_well_as_lists():
    groups = np.array([1, 0, 0])
    problem = {"n": np.int64(3), "c": (groups == 0).sum(), "correct": groups == 0, "groups": groups}
    assert selector_tables([problem], [3])["majority"][0].tolist() == [[1]]


def test_the_papers_values_are_listed_only_where_they_apply():
    assert Ledger(Params(temperature=1, reward_model="mine")).deviations == [
        "n_samples is 8; the paper has 10000.",
        "reward_model is mine; the paper has ArmoRM-Llama3-8B-v0.1.",
        "temperature is 1; the paper has 0.6.",
        "max_tokens is 96; the paper has 512 on maths, and 1024 on code.",
    ]
    assert Ledger(Params(responses="samples.jsonl")).deviations == []


def test_a_damaged_item_is_refused():
    with pytest.raises(MetacogError, match="Item 1, c:"):
        analyse([{"id": "a", "model": "m", "n": 4, "checker": "given"}], Params())


def tried(groups, count=20, model="m", **more):
    """Items in which group 0 is the right answer."""
    right = [int(group == 0) for group in groups]
    shared = {"model": model, "checker": "maths", "n": len(groups), "c": sum(right), "correct": right, "groups": groups}
    return [shared | {"id": str(i)} | more for i in range(count)]


@pytest.mark.parametrize(
    ("items", "said"),
    [
        (tried([0, 0, 1, 2]), ["from 50.0% solved with one sample to 100.0% with any of 4", "vote of 4 beats one"]),
        (tried([0, 0], gold_rank=1), ["not shown to beat blind guessing", "not shown to beat one sample"]),
        ([item | {"gold_rank": i % 4 + 1} for i, item in enumerate(tried([0, 1, 1, 1], count=4))], ["to test against"]),
        (tried([1, 1], count=1), ["1 problem, too few", "at the floor"]),
        (tried([0]), ["100.0% with its one sample"]),
        (
            tried([0, 1], tokens=[9], price=(0, 1)) + tried([1], model="big", tokens=[9], price=(0, 2)),
            ["price of one sample of big, m with 2 samples and a perfect checker solves more: 100.0"],
        ),
    ],
)
def test_the_finding(items, said):
    found = analyse(items, Params())
    assert [part for part in said if part not in found.finding] == []
    assert next(section for section in found.sections if section.title == found.plot).figure


def test_files_are_compared_by_id_and_named_after_themselves(tmp_path):
    def file(name, gold, answers, **more):
        row = {"id": "p", "gold": gold, "answers": answers, "tokens": [9] * len(answers)} | more
        (tmp_path / name).write_text(json.dumps(row))
        return str(tmp_path / name)

    small, large = file("small.jsonl", "4", ["4", "5"]), file("large.jsonl", "4", ["4"])
    found = figures(Params(responses=small, against=large, prices={"imported": "0:1", short_name(large): "0:2"}))
    assert found["equal_dollars", "file", "oracle", "k"] == 2
    assert found["coverage", short_name(large), "oracle", "pass@1"] == 100
    with pytest.raises(MetacogError, match="ids must agree"):
        figures(Params(responses=small, against=file("other.jsonl", "5", ["5"])))
    with pytest.raises(MetacogError, match="Two files hold samples of 'm'"):
        figures(
            Params(responses=file("a.jsonl", "4", ["4"], model="m"), against=file("b.jsonl", "4", ["4"], model="m"))
        )
    old = analyse(tried([0], model="imported"), Params(responses="samples_boinf"))
    assert set(old.results.frame.model) == {"Nemotron-Nano-9B-v2"}


def test_items_without_text_are_shorter_and_give_the_same_figures(tmp_path):
    rows = [{"id": i, "gold": "4", "answers": own} for i, own in enumerate([["4", "4.0"], ["4", "5"], ["5", "5"]])]
    whole, bare = (Params(responses=saved(tmp_path, rows), keep_text=keep) for keep in (True, False))
    assert ["groups" in item for item in collect(bare, Ledger(bare))] == [False, True, True]
    assert figures(whole) == figures(bare)


def test_the_four_boinf_models_at_equal_flops(public_data):
    params = stage_params("coverage", "published:boinf", {"checker": "exact", "limit": 12})
    found, items = figures(params), collect(params, Ledger(params))
    names = ["samples_boinf", *params.against]
    for name, (model, size) in zip(names, params.sizes.items(), strict=True):
        rows = [json.loads(line) for line in locate(name)[0].read_text().splitlines()]
        rows = [row for row in rows if str(row["problem_num"]) in {item["id"] for item in items}]
        right = [answer == row["gold_answer"] for row in rows for answer, _ in row["all_answers"]]
        assert found["coverage", model, "oracle", "pass@1"] == pytest.approx(100 * np.mean(right))
        weights, layers, width = map(float, size.split(":"))
        costs = [2 * weights * t + 2 * layers * width * t * (t + 1) for row in rows for _, t in row["all_answers"]]
        assert found["costs", model, "sample", "flops"] == pytest.approx(np.mean(costs))


def test_the_interval_of_the_gain_in_coverage_stays_above_zero():
    items = [{"id": str(i), "model": "m", "checker": "given", "n": 8, "c": c} for i, c in enumerate([3, 0, 0, 0])]
    [gain] = analyse(items, Params()).results.frame.query("table == 'growth'").itertuples()
    assert gain.low == 0 and gain.value == pytest.approx(15.625)


def test_the_final_answers_of_forced_traces_are_samples(public_data):
    params = stage_params("coverage", "published:forced", {})
    items = collect(params, ledger := Ledger(params))
    right = Counter()
    for item in items:
        right[item["model"]] += item["c"]
    assert [round(count / 38.4, 2) for count in right.values()] == [16.77, 35.36, 64.84, 67.06]
    assert len(set(ledger.sources.data.values())) == 4


def test_files_of_one_name_each_keep_their_checksum(tmp_path):
    for name, count in [("small", 1), ("large", 2)]:
        (tmp_path / name).mkdir()
        saved(tmp_path / name, [{"id": "a", "n": 2, "n_correct": count}])
    params = Params(responses=str(tmp_path / "small/r.jsonl"), against=[str(tmp_path / "large/r.jsonl")])
    collect(params, ledger := Ledger(params))
    assert list(ledger.sources.data) == ["small/r.jsonl", "large/r.jsonl"]


FORCED = [{"asked": f"{i} + 0?", "probe_freq": 100.0, "each_branch": [[["1"], 100.0, "1"]]} for i in (1, 2)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_forced_answers_as_people_save_them(tmp_path, encoding):
    rows = [row | {"truth": row["asked"][0]} for row in FORCED]
    (path := tmp_path / "f.json.gz").write_bytes(gzip.compress(json.dumps(rows).encode(encoding)))
    assert figures(Params(responses=str(path), columns="gold=truth"))["coverage", "file", "oracle", "pass@1"] == 50
    for columns, message in [("gold=absent", "absent"), ("glod=truth", "glod"), ("text=asked", "only id, model")]:
        with pytest.raises(MetacogError, match=message):
            figures(Params(responses=str(path), columns=columns))


def test_files_in_different_orders_are_not_paired_by_place(tmp_path):
    rows = [row | {"question": row["asked"]} for row in FORCED]
    golds = [{"question": row["asked"], "answer": row["asked"][0]} for row in rows]
    for name, content in {"responses": rows, "against": rows[::-1], "dataset": golds}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    with pytest.raises(MetacogError, match="compared by id"):
        figures(Params(**{path.stem: str(path) for path in tmp_path.glob("*.json")}))
