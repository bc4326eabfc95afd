"""`diagnosis` and `thoughtology` under each kind of checker, and with replies or verdicts that never come."""

import json

import pytest
from test_alarms import CUT, FAILED, Adder, Judge

from metacog_nbs import MetacogError
from metacog_nbs.diagnosis import diagnosis
from metacog_nbs.stage.ledger import Ledger
from metacog_nbs.stage.running import gather
from metacog_nbs.thoughts import thoughtology

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
both = pytest.mark.parametrize("stage", [diagnosis, thoughtology])


@pytest.fixture
def collect(tmp_path):
    """The items and the alarms of a run on five sums, or on `rows` of responses."""
    sums = [{"id": f"q{i}", "question": f"What is <b>sum</b> {i}?", "answer": i} for i in range(5)]
    (tmp_path / "sums.json").write_text(json.dumps(sums))
    (tmp_path / "mine.py").write_text("def polite(problem, reply):\n    return 'please' in reply\n")

    def go(stage, how=lambda i, prompt, sample: None, verdict=lambda i: "Yes", rows=None, **values):
        own = {"budgets": [], "judge_limit": 0}
        if stage is diagnosis:
            own = {"shots": 0, "skills_from": "none", "confidence": "agreement", "train_dataset": "bundled"}
        source = {"model": "m", "dataset": str(tmp_path / "sums.json"), "n_samples": 3, "limit": None}
        if rows:
            (tmp_path / "rows.json").write_text(json.dumps(rows))
            source = {"responses": str(tmp_path / "rows.json")}
        params = stage.Params(**own | source | values)
        ledger = Ledger(params, {"m": Adder(tmp_path / "store", how), "j": Judge(tmp_path / "store", verdict)})
        return {item["id"]: item for item in gather(stage.collect, ledger)}, ledger.alarms

    return go


@both
def test_a_function_sees_the_whole_reply(collect, stage, tmp_path):
    polite = {"text": "Take this, please. The answer is 99."}
    items, _ = collect(stage, lambda i, _, sample: polite if sample else None, checker=f"{tmp_path}/mine.py:polite")
    assert [item["correct"] for item in items.values()] == [[0, 1, 1]] * 5


@both
def test_a_function_needs_no_gold_and_overrules_a_files_verdicts(collect, stage, tmp_path):
    said = {"responses": ["Salt, please", "Salt, please", "Salt now"], "correct": [0, 0, 1]}
    rows = [{"id": name, "question": f"Ask {name} for salt."} | said for name in "ab"]
    assert collect(stage, rows=rows)[0]["a"]["correct"] == [0, 0, 1]
    item = collect(stage, rows=rows, checker=f"{tmp_path}/mine.py:polite")[0]["a"]
    assert item["correct"] == [1, 1, 0]
    assert stage is thoughtology or -1 < item["groups"][0] == item["groups"][1] != item["groups"][2] > -1


@both
def test_a_question_that_the_judge_cannot_settle_is_left_out_and_counted(collect, stage):
    items, alarms = collect(stage, verdict=lambda i: ["No", "Hmm."][i] if i < 2 else "Yes", checker="judge:j")
    assert {name: sum(item["correct"]) for name, item in items.items()} == {"q0": 0, "q2": 3, "q3": 3, "q4": 3}
    assert [(gap["kind"], gap["ids"]) for gap in alarms.gaps.values()] == [("unjudged", ["q1"])]


@both
def test_a_reply_that_never_comes_is_not_wrong(collect, stage):
    items, alarms = collect(stage, lambda i, _, sample: FAILED if (i, sample) == (3, 1) else None)
    assert len(items) == 4 and all(all(item["correct"]) for item in items.values())
    assert [(gap["kind"], gap["ids"]) for gap in alarms.gaps.values()] == [("missing", ["q3"])]


@both
def test_cut_replies_sound_an_alarm(collect, stage):
    [alarm] = collect(stage, lambda i, _, sample: None if sample else CUT)[1].sounded()
    assert (alarm["counts"], alarm["of"]) == ({"cut": 5}, 15)


@both
@pytest.mark.parametrize("opening, right", [("", 1), ("<think>", 0)])
def test_a_cut_reply_is_graded_as_it_stands_unless_it_is_still_thinking(collect, stage, opening, right):
    items, alarms = collect(stage, lambda i, _, sample: None if sample else CUT | {"text": f"{opening}Take {i} and"})
    assert [item["correct"] for item in items.values()] == [[right, 1, 1]] * 5
    assert alarms.sounded()[0]["counts"] == {"cut": 5}


@both
def test_a_wrong_checker_is_named_before_any_sampling(collect, stage):
    with pytest.raises(MetacogError, match="Did you mean 'exact'"):
        collect(stage, lambda *_: pytest.fail("sampled"), checker="exakt")


@both
def test_code_is_checked_by_its_tests(collect, stage, tmp_path):
    tasks = [{"task_id": i, "prompt": f"Write f for <b>sum</b> {i}?", "test_list": ["assert f() == 1"]} for i in (1, 2)]
    (tmp_path / "code.jsonl").write_text("\n".join(map(json.dumps, tasks)))

    def how(i, prompt, sample):
        return {"text": f"```python\ndef f():\n    return {min(sample, 1)}\n```"}

    items, _ = collect(stage, how, dataset=str(tmp_path / "code.jsonl"), allow_unsandboxed=True)
    assert [item["correct"] for item in items.values()] == [[0, 1, 1]] * 2


def test_a_problem_left_with_too_few_replies_to_vote_is_counted(collect):
    rows = [
        {"id": name, "gold": 1, "responses": ["1", "1", last]} for name, last in [("a", "1"), ("b", "2"), ("c", None)]
    ]
    items, alarms = collect(diagnosis, rows=rows)
    lost = [gap["ids"] for (what, _), gap in alarms.gaps.items() if what.startswith("whole sets of samples")]
    assert list(items) == ["a", "b"] and lost == [["c"]]
