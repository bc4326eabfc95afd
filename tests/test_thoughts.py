import json
import math
import random
import time

import pytest
from conftest import ROOT

from metacog_nbs.core.errors import CapabilityError, MetacogError
from metacog_nbs.core.registry import lending
from metacog_nbs.data.catalogue import locate
from metacog_nbs.models.loading import load_model
from metacog_nbs.models.remote.loopback import completion, scripted_server
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.stage.ledger import Ledger
from metacog_nbs.thoughts.parts.anatomy import trace_view
from metacog_nbs.thoughts.parts.findings import binned_accuracy, tabulate
from metacog_nbs.thoughts.parts.items import ProblemItem, describe
from metacog_nbs.thoughts.parts.phases import (
    Cycle,
    Split,
    agreement,
    lexical_entropy,
    measure_cycles,
    parse_split,
    repetition,
    split_by_cues,
    words,
)
from metacog_nbs.thoughts.parts.summary import finding
from metacog_nbs.thoughts.parts.traces import EXAMPLE, Trace, enforce_budget, read_traces, sentences
from metacog_nbs.thoughts.thoughtology import Params, analyse, collect, run


@pytest.fixture
def write(tmp_path):
    def write(name, rows):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / name)

    return write


@pytest.fixture
def stage(tmp_path):
    return lambda models=None, **values: run(Params(out=tmp_path / "out", **values), models)


def collected(models=None, **values):
    params = Params(**values)
    return collect(params, Ledger(params, models))


def measured(models=None, **values):
    """A run's figures, without the time that its plots take."""
    return tabulate(collected(models, **values)).frame


def figure(results, table, metric, method=None):
    rows = results[(results.table == table) & (results.metric == metric)]
    return (rows[rows.method == method] if method else rows).value.item()


class Thinker(ScriptedModel):
    """Counts to 7 in 8 tokens of thinking, a word each. Made to answer, it gives the last number reached."""

    can_prefill = True

    def __init__(self, opening="<think>"):
        super().__init__(None)
        self.whole, self.requests = f"{opening}1 2 3 4 5 6 7 </think> The answer is 7".split(), []

    def _sample(self, jobs, keep):
        for job in jobs:
            start, cap = job.request.prefill, job.request.max_tokens
            self.requests.append(job.request)
            reached = [word for word in start.split() if word.isdigit()]
            rest = self.whole
            if start:
                rest = ["", *["The", "answer", "is", reached[-1]][len(start.partition("</think>")[2].split()) :]]
            written = " ".join(rest[:cap])
            finish = "length" if cap < len(rest) else "stop"
            keep(job, {"text": start + written, "finish_reason": finish, "n_tokens": len(written.split())})


def test_check_values():
    assert repetition(words("a b c d e a b c d e")) == pytest.approx(1 / 6)
    assert lexical_entropy(words("a a b b")) == 0.5
    assert (repetition(words("a b c d e")), lexical_entropy(words("a A")), lexical_entropy(words("a b"))) == (0, 0, 1)
    assert all(map(math.isnan, [repetition(words("a b c d")), lexical_entropy([]), lexical_entropy(["a"])]))


def test_pieces_always_rejoin():
    atoms = ["Wait", "So 4", "First", "The answer is 4", "Alternatively,", "x " * 16, "1.", "e.g.", "等等。", '"', ")"]
    atoms += [". ", ". ", "? ", "\n", "\n\n", "\r\n", " ", "\t", "\u2028", "\x00"]
    generator, cycles = random.Random(0), 0
    for _ in range(1500):
        text = "".join(generator.choices(atoms, k=generator.randrange(60)))
        parts = sentences(text)
        bloom, final, *starts = (generator.randrange(-1, len(parts) + 3) for _ in range(5))
        asked, _ = parse_split(json.dumps({"bloom": bloom, "cycles": starts, "final": final}), len(parts))
        for split in filter(None, [split_by_cues(parts), split_by_cues(parts, finished=False), asked]):
            pieces = split.pieces(parts)
            assert "".join(pieces) == text and len(split.labels()) == len(parts)
            assert sum(len(words(piece)) for piece in pieces) == len(words(text))
            assert all(cycle.words for cycle in measure_cycles(pieces))
            cycles += len(split.cycles)
    assert cycles > 200


def test_zero_cycles_and_no_final_decision():
    parts = sentences("I need 2 + 2. First, add. So it is 4. The answer is 4.")
    assert split_by_cues(parts) == Split(1, [], 3, 4)
    assert split_by_cues(parts, finished=False).pieces(parts)[-1] == ""
    assert math.isnan(agreement(Split(1, [], 3, 4), Split(1, [], 3, 4))["cycle_f1"])


def test_kinds_follow_the_thresholds():
    cycles = [Cycle(100, 0.5, True), Cycle(99, 0.5, False), Cycle(99, 0.5, True), Cycle(500, 0.49, False)]
    assert [cycle.kind() for cycle in cycles] == ["re_bloom", "abandonment", "rumination", "rumination"]
    assert cycles[3].kind(novelty=0.4) == "re_bloom"
    [check] = measure_cycles(["", "It is 75.", "Wait, count in packs of five instead. Yep, same result.", ""])
    assert check.kind() == "rumination"


def test_missing_tags():
    traces = read_traces(["a</think>4", "<think>b", "so 4", "<think></think>4", "4"], ["", "", "", "", "c"])
    assert [trace[:2] for trace in traces] == [("a", "4"), ("b", ""), ("so 4", ""), ("", "4"), ("c", "4")]
    assert read_traces(["so 4"], tagless="unclosed")[0].reply == ""
    assert read_traces(["a</think>4", "4"], tagless="untagged")[1].reply == "4"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('{"bloom": 2, "cycles": [4, 6], "final": 9}', (Split(1, [3, 5], 8, 10), "ok")),
        ('```json\n{"bloom": 2, "cycles": [], "final": null}\n```', (Split(1, [], 10, 10), "ok")),
        ('{"bloom": 2, "cycles": [6, 4, 4, 1, -5, 40], "final": 9}', (Split(1, [3, 5], 8, 10), "repaired")),
        ("Bloom: 2\nCycles: none\nFinal: 10", (Split(1, [], 9, 10), "repaired")),
        ('{"bloom": 2, "cycles": [4, 6', (None, "failed")),
        ('{"bloom": 0, "cycles": [], "final": 9}', (None, "failed")),
        ('{"bloom": 2.5, "cycles": [], "final": 9}', (None, "failed")),
        ('{"bloom": 5, "cycles": [], "final": 3}', (None, "failed")),
        ('{"bloom": 2, "cycles": [], "final": 11}', (None, "failed")),
        ("", (None, "failed")),
    ],
)
def test_judge_replies(reply, expected):
    assert parse_split(reply, 10) == expected


def test_judge_outcomes_are_counted(write):
    replies = {"good": '{"bloom": 3, "cycles": [6, 8, 10], "final": 15}', "bad": "No idea."}
    replies["messy"] = '{"bloom": 3, "cycles": [10, 6, 99], "final": 15}'
    rows = [{"question": name, "response": f"{EXAMPLE}</think>25"} for name in replies]
    rows.append({"question": "long", "response": "word " * 400 + "</think>25"})
    judge = ScriptedModel(lambda text, seed: replies[text.split("Question: ")[1].split()[0]])
    results = measured({"j": judge}, responses=write("r.jsonl", rows), judge="j", judge_limit=None, judge_words=300)
    assert [figure(results, "agreement", name) for name in ("ok", "repaired", "failed", "too_long")] == [1] * 4
    assert figure(results, "agreement", "cycle_f1") == pytest.approx(90)


@pytest.mark.parametrize("opening", ["<think>", ""])
def test_enforced_budget(opening):
    model = Thinker(opening)
    [[cut]], [[replying]], [[free]] = (enforce_budget(model, ["q"], budget) for budget in (3, 10, 50))
    assert cut == ("1 2 3", "The answer is 3", 4, True)
    assert (model.requests[1].prefill, model.requests[1].max_tokens) == (
        "<think>\n1 2 3\n</think>\n\nThe answer is",
        16,
    )
    assert replying == free == ("1 2 3 4 5 6 7", "The answer is 7", 12, False)
    assert len(model.requests) == 5


@pytest.mark.slow
def test_budget_in_the_stage(write, stage):
    data = write("d.jsonl", [{"question": f"q{gold}", "answer": gold} for gold in ("7", "7.0", "14/2", "3")])
    results = stage({"m": Thinker()}, model="m", dataset=data, limit=None, budgets="3,50", judge_limit=0).results
    assert [figure(results, "budget", "accuracy", m) for m in ("unconstrained", "budget_3", "budget_50")] == [
        75,
        25,
        75,
    ]
    assert figure(results, "budget", "accuracy_change", "budget_3") == -50
    assert [figure(results, "budget", "forced", method) for method in ("budget_3", "budget_50")] == [100, 0]
    assert [figure(results, "half_budget", name) for name in ("budget", "budget_share", "accuracy_change")] == [
        3,
        25,
        -50,
    ]


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
@pytest.mark.slow
def test_api_reasoning_fields(field, tmp_path):
    def reply(call):
        if call.body["messages"][-1]["role"] == "assistant":
            return completion(None, **{field: "25"})
        return (
            completion("4", **{field: EXAMPLE})
            if call.body["max_tokens"] > 5
            else completion(None, "length", **{field: "Hm"})
        )

    with scripted_server(reply) as address:
        plain, prefilling = (load_model("openai:r", tmp_path, base_url=address, prefill=flag) for flag in (False, True))
        params = Params(model="m", limit=1, n_samples=1, judge_limit=0)
        [item] = collect(params, ledger := Ledger(params, {"m": plain}))
        [[cut]] = enforce_budget(prefilling, ["q"], 5)
        with pytest.raises(CapabilityError, match="prefill"):
            enforce_budget(plain, ["q"], 5)
    assert "".join(item["traces"][0]["text"]["pieces"]) == EXAMPLE
    assert any("takes no prefill" in note for note in ledger.deviations)
    assert (cut.thought, cut.reply) == ("Hm", "The answer is 25")


def test_length_is_scaled_within_problems():
    assert binned_accuracy([0, 1, 2, 3, 4, 5], [1, 0, 1, 0, 1, 0]).tolist() == [1, 0, 1, 0, 0.5]
    samples = [([10, 11, 12, 20], [1, 1, 1, 1]), ([900, 990], [0, 0]), ([5, 9], [1, 0]), ([7, 7], [1, 1])]
    shared = {"model": "m", "dataset": "d", "unit": "tokens", "counts": {}, "traces": []}
    results = tabulate([shared | {"lengths": a, "correct": b} for a, b in samples], bins=2).frame
    assert [figure(results, "length", "accuracy", f"bin_{i}") for i in (1, 2)] == pytest.approx([200 / 3, 100 / 3])
    assert figure(results, "length", "above_own_mean", "bin_2") == pytest.approx(-50 / 3)
    assert figure(results, "verdicts", "length_in_tokens", "wrong-right") == 4


@pytest.mark.slow
def test_twins_without_text(write, stage):
    def rows(times, golds):
        return [{"id": i, "gold": gold, "response": f"{EXAMPLE} " * times + "</think>25"} for i, gold in golds]

    ordinary = write("a.jsonl", rows(1, [("p", 25), ("q", 25), ("r", 1)]))
    removed = write("b.jsonl", rows(3, [("q", 25), ("r", 2), ("s", 25)]))
    options = {"responses": [ordinary, removed], "premise_removed": {removed: ordinary}, "keep_text": False}
    report = stage(**options)
    assert [item["id"] for item in report.items if "twin" in item] == ["q"]
    assert [item["correct"] for item in report.items] == [[True], [True], [False], [], [], []]
    assert figure(report.results, "twins", "repetition", "premise_removed-ordinary") > 50
    assert figure(report.results, "twins", "repetition_equal_length", "premise_removed-ordinary") == 0
    saved = (report.out / "items.jsonl").read_text()
    assert "baker" not in saved + (report.out / "report.html").read_text()
    assert analyse(list(map(json.loads, saved.splitlines())), Params(**options)).results.frame.equals(report.results)


def test_limit_and_dataset_apply_to_responses(write):
    data = write("d.jsonl", [{"question": f"q{i}", "answer": i} for i in range(9)])
    rows = [{"id": i, "question": f"q{i}", "response": f"Hm, it may be {i}.</think>{i}"} for i in range(9)]
    ordinary, removed = write("a.jsonl", rows), write("b.jsonl", rows[::-1])
    assert len(collected(responses=ordinary)) == 9
    items = collected(responses=[ordinary, removed], premise_removed={removed: ordinary}, dataset=data, limit=3)
    assert [(item["correct"], "twin" in item) for item in items] == [([True], False)] * 3 + [([], True)] * 3


def test_code_is_checked_by_its_tests_under_a_budget_too(public_data):
    values = {"dataset": "humaneval", "limit": 1, "judge_limit": 0, "allow_unsandboxed": True}
    [item] = collected({"m": Thinker()}, model="m", **values)
    assert item["traces"] and item["correct"] == item["budgets"][0]["correct"] == [False] * len(item["traces"])


def test_view_escapes_text():
    assert "&lt;b&gt;x" in trace_view(["bloom"], [1], ["<b>x"])


@pytest.mark.slow
def test_empty_thinking(write, stage):
    results = stage(responses=write("r.jsonl", [{"id": 1, "gold": 4, "response": "<think></think>4"}])).results
    assert figure(results, "overview", "accuracy") == 100 and math.isnan(figure(results, "rumination", "repetition"))


def test_bad_input(write, stage):
    with pytest.raises(MetacogError, match="neither text nor token counts"):
        stage(responses=write("c.jsonl", [{"id": 1, "n": 4, "n_correct": 2}]))
    with pytest.raises(MetacogError, match="not among the responses"):
        stage(responses="r1_math", premise_removed="r1_mth=r1_math")
    with pytest.raises(MetacogError, match="trace to show"):
        stage(responses=write("r.jsonl", [{"id": "p", "response": "a</think>b"}]), show="z")


@pytest.mark.parametrize(
    "unit", ["So x = {i}. Wait, let me check that step once more, as it may be {i} after all.\n", "so {i} "]
)
@pytest.mark.slow
def test_a_trace_of_100000_words(unit, write, stage):
    trace = "".join(unit.format(i=i) for i in range(100_000 // len(unit.split()) + 1))
    started = time.process_time()
    report = stage(responses=write("r.jsonl", [{"id": 1, "gold": 4, "response": trace + "</think>4"}]))
    assert time.process_time() - started < 60
    assert figure(report.results, "rumination", "words") >= 100_000
    assert "".join(report.items[0]["traces"][0]["text"]["pieces"]) == trace.strip()


def test_r1_error_row_is_not_a_trace(public_data):
    rows = json.loads((public_data / "r1_mip/gsm8k_normal_deepseekR1.json").read_text())
    statuses = [trace.status for trace in read_traces([row["deepseek-reasoner (question)"] for row in rows])]
    assert (statuses.count("closed"), statuses.count("error")) == (581, 1)


def test_an_item_is_stored_as_it_was_read_and_a_damaged_one_is_refused():
    items = list(map(json.loads, (ROOT / "reports/thoughtology_r1/items.jsonl").read_text().splitlines()))
    assert [item.stored() for item in ProblemItem.parse(items)] == items
    items[1]["traces"][0]["split"].pop()
    with pytest.raises(MetacogError, match="Item 2, traces.0.split"):
        analyse(items, Params())


def repeating(rows):
    """Figures on repetition, from a problem for each row of words, verdict and share repeated."""
    trace = describe(Trace(EXAMPLE, "25", "closed"))
    shared = {"model": "m", "dataset": "d", "unit": "words", "counts": {}}
    items = [
        shared
        | {"lengths": [n], "correct": [right], "traces": [trace | {"words": n, "pieces": pieces, "repetition": share}]}
        for n, right, share in rows
        for pieces in [[n * part // trace["words"] for part in trace["pieces"]]]
    ]
    return tabulate(items).frame.query("table == 'verdicts' and metric == 'repetition'").set_index("method")


@pytest.mark.parametrize("planted", [0, 3])
def test_repetition_is_compared_at_equal_length(planted):
    verdicts = {n: n % 700 > n // 8 for n in range(100, 6000, 53)}
    found = repeating((n, right, (2 * math.log2(n) + planted * (not right)) / 100) for n, right in verdicts.items())
    assert found.value["wrong-right_overall"] > planted + 2
    assert found.value["wrong-right_equal_length"] == pytest.approx(planted, abs=1e-9)


def test_traces_of_no_common_length_cannot_be_compared():
    found = repeating([(100 + i, True, 0.01) for i in range(6)] + [(9000 + i, False, 0.3) for i in range(6)])
    assert math.isnan(found.value["wrong-right_equal_length"]) and found.n["wrong-right_equal_length"] == 0


@pytest.mark.parametrize("golds", [["", ""], ["7", ""]])
def test_budgets_are_refused_before_any_call_for_problems_with_no_gold(write, golds):
    data, model = write("d.jsonl", [{"question": f"q{i}", "answer": gold} for i, gold in enumerate(golds)]), Thinker()
    with pytest.raises(MetacogError, match="answer"):
        collected({"m": model}, model="m", dataset=data, budgets="3", judge_limit=0)
    assert not model.requests


def test_budgets_need_no_gold_with_a_checker_of_ones_own(write):
    values = {"dataset": write("d.jsonl", [{"question": "q"}]), "checker": lambda problem, reply: "7" in reply}
    params = Params(model="m", budgets="3,50", judge_limit=0, n_samples=1, **values)
    with lending(params._objects):
        [item] = collect(params, Ledger(params, {"m": Thinker()}))
    assert [row["correct"] for row in item["budgets"]] == [[False], [True]]


def forced(branches, **more):
    return {"gold_answer": "7", "probe_freq": 100, "each_branch": branches} | more


def test_forced_answers_are_lined_up_by_place_and_not_by_tokens(write):
    branches = [[["1", "1", "14/2", "7"], 520, "7"], [["7", "7", "ERR"], 300, "ERR"], [["7"], 180, "9"], [[], 80, "7"]]
    results = measured(responses=write("f.jsonl", [forced(branches)] * 2))
    assert [figure(results, "budget", "accuracy", f"budget_{b}") for b in (100, 200, 400)] == [75, 50, 50]
    assert [figure(results, "budget", "forced", f"budget_{b}") for b in (100, 200, 400)] == [75, 50, 0]
    assert figure(results, "budget", "tokens", "budget_100") == (130 + 100 + 90 + 80) / 4
    assert [figure(results, "half_budget", name) for name in ("budget", "accuracy_change")] == [100, 25]
    changes = [
        figure(results, "changes", name) for name in ("ever_right", "lost", "lost_after_two", "lost_to_no_answer")
    ]
    assert changes == [100, 50, 25, 25] and set(results.model) == set(results.dataset)


def test_forced_answers_with_no_gold_give_no_budgets(write):
    params = Params(responses=write("f.jsonl", [forced([[["1", "7"], 200, "7"]], gold_answer="")]))
    found = analyse(collect(params, ledger := Ledger(params)), params)
    assert "budget" not in set(found.results.frame.table) and "no text" in found.finding
    assert any("no gold answer" in note for note in ledger.deviations)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([forced([["7", 100, "7"]])], "each branch must be"),
        ([forced([[["7"], -1, "7"]])], "each branch must be"),
        ([forced([])], "need a list"),
        ([forced([[["7"], 100, "7"]], probe_freq=None)], "probe_freq"),
        ([forced([[["7"], 900, "7"]])], "Check probe_freq"),
        ([forced([[["7"], 100, "7"]], id="a")] * 2, "comes twice"),
        ([forced([[["7"], 100, "7"]], probe_freq=step) for step in (100, 90)], "was 100 before"),
        ([{"data": [{"text": "Hm.", "gt-class-1": "Check", "gt-class-2": "Read"}]}], "General, Verify or Explore"),
        ([{"data": [{"text": "Hm.", "gt-class-1": "Verify"}]}], "needs a list data"),
    ],
)
def test_bad_forced_answers_and_labels(write, rows, message):
    with pytest.raises(MetacogError, match=message):
        collected(responses=write("f.jsonl", rows))


def test_the_published_forced_answers(public_data):
    results = measured(responses="forced_answers", checker="exact")
    assert results.query("table == 'overview' and metric == 'accuracy'").value.round(2).tolist() == [
        16.77,
        35.36,
        64.84,
        67.06,
    ]
    rows = json.loads((public_data / "forced_answers/Qwen3-8B/aime25.json").read_text())
    right = [along[:16][-1] == row["gold_answer"] for row in rows for along, _, _ in row["each_branch"]]
    assert figure(results[results.model == "Qwen3-8B"], "budget", "accuracy", "budget_8000") == pytest.approx(
        100 * sum(right) / 3840
    )


def test_the_episodes_are_scored_on_traces_that_were_not_tuned_on(public_data):
    tuned, scored = (sorted(int(path.stem) for path in locate("episodes", split)) for split in ("train", "test"))
    assert sorted(tuned + scored)[1::2] == scored and len(scored) == 13
    items = collected(responses="episodes")
    assert [int(item["id"]) for item in items] == scored
    for [trace] in (item["traces"] for item in items):
        assert sum(map(sum, trace["people"]["confusion"])) == trace["split"][3]
        assert "</think>" not in "".join(trace["text"]["pieces"])


@pytest.mark.parametrize(
    ("row", "count", "said"),
    [
        (forced([[["1", "1", "1", "7"], 400, "7"]]), 12, "of 50% of the mean length changes accuracy by −100.0 points"),
        (forced([[["1", "1"], 200, "1"]]), 2, "too few problems to tell, but accuracy is at the floor"),
        ({"gold": "7", "answers": ["7", "7"], "tokens": [5, 9]}, 2, "no wrong sample"),
        ({"gold": "7", "answers": ["7", "1"], "tokens": [5, 5]}, 12, "not shown to be longer"),
        ({"gold": "7", "response": "It is 7."}, 3, "3 of the 3 replies had no thinking"),
        ({"gold": "25", "response": f"{EXAMPLE}</think>25"}, 12, "spent going back over its work is 6"),
    ],
)
def test_the_finding(write, row, count, said):
    assert said in finding(measured(responses=write("r.jsonl", [row | {"id": i} for i in range(count)])))[0]


def test_a_failed_call_is_not_the_shortest_trace(write):
    row = {"gold": "7", "answers": ["", "7", "7", "7"], "tokens": [0, 100, 130, 200]}
    results = measured(responses=write("r.jsonl", [row]))
    assert figure(results, "overview", "accuracy") == 100 and figure(results, "counts", "error") == 1
    assert figure(results, "peak", "accuracy_change", "second-first_bin") == 0


def test_a_fall_that_the_token_cap_makes_is_gone_short_of_it(write):
    row = {"gold": "7", "answers": ["7", "7", "7", "", ""], "tokens": [100, 600, 700, 990, 1000]}
    results = measured(responses=write("r.jsonl", [row]))
    assert figure(results, "peak", "accuracy_change", "last-previous_bin") == -100
    assert figure(results, "short_of_cap", "near_longest") == 2
    row = row | {"answers": ["7", *row["answers"]], "tokens": [500, *row["tokens"]]}
    assert figure(measured(responses=write("s.jsonl", [row])), "short_of_cap", "accuracy_change") == 0


def test_items_without_text_give_the_same_figures(write):
    rows = [{"id": last, "gold": "7", "answers": ["7", last], "tokens": [5, 9]} for last in "71"]
    whole, bare = (collected(responses=write("r.jsonl", rows), keep_text=keep) for keep in (True, False))
    assert ["correct" in item for item in bare] == [False, True]
    assert tabulate(whole).frame.equals(tabulate(bare).frame)


def test_models_with_a_file_each_go_by_their_names_alone(write):
    rows = [{"id": i, "gold": "7", "answers": ["7", "1"], "tokens": [5, 9]} for i in range(12)]
    files = [write(f"{name}.jsonl", [row | {"model": name} for row in rows]) for name in ("small", "large")]
    assert ".jsonl" not in finding(measured(responses=files))[0]


def test_twins_of_release_0_1_still_pair(write):
    ordinary, removed = (
        write(name, [{"id": "p", "response": f"{EXAMPLE}</think>25"}]) for name in ("a.jsonl", "b.jsonl")
    )
    items = collected(responses=[ordinary, removed], premise_removed={removed: ordinary})
    results = analyse([item | {"model": "imported"} for item in items], Params()).results.frame
    assert figure(results, "twins", "words", "premise_removed-ordinary") == 0 and "imported" not in set(results.model)
