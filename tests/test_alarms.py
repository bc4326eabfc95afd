"""What stays missing or unchecked is in no figure, and a run that measures its own troubles says so first."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from metacog_nbs import MetacogError
from metacog_nbs.answers import checkers
from metacog_nbs.answers.sandbox import Outcome
from metacog_nbs.evidence.rebuild import rebuild_run
from metacog_nbs.launch.dry_run import Step
from metacog_nbs.launch.shards import work_shard
from metacog_nbs.models.interface import Model
from metacog_nbs.report.page import holding
from metacog_nbs.sampling import coverage
from metacog_nbs.skills import inference
from metacog_nbs.skills.parts import solving
from metacog_nbs.stage import grader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Adder(Model):
    """Knows that the answer to question i is i. `how(i, prompt, sample)` may give another record."""

    identity = {"test": "adder"}

    def __init__(self, store, how=lambda i, prompt, sample: None):
        super().__init__("adder", store)
        self.how = how

    def _sample(self, jobs, keep):
        for job in jobs:
            prompt = job.request.messages[-1]["content"]
            i = int(prompt.rpartition("<b>sum</b> ")[2].partition("?")[0])
            sound = {"text": f"The answer is {i}.", "finish_reason": "stop", "n_tokens": 4}
            keep(job, sound | (self.how(i, prompt, int(job.key.rpartition(":")[2])) or {}))


class Judge(Adder):
    def __init__(self, store, verdict):
        super().__init__(store, lambda i, prompt, sample: {"text": verdict(i)})
        self.name = "judge"

    def _sample(self, jobs, keep):
        for job in jobs:
            i = int(job.request.messages[0]["content"].partition("<b>sum</b> ")[2].partition("?")[0])
            keep(job, {"finish_reason": "stop", "n_tokens": 1} | self.how(i, "", 0))


FAILED, CUT = {"failed": "It is busy."}, {"text": "First we", "finish_reason": "length"}


@pytest.fixture
def run(tmp_path):
    rows = [{"id": f"q{i}", "question": f"What is <b>sum</b> {i}?", "answer": i} for i in range(10)]
    (tmp_path / "sums.json").write_text(json.dumps(rows))
    shared = {"model": "m", "dataset": str(tmp_path / "sums.json"), "limit": None, "out": tmp_path / "out"}

    def go(how=lambda i, prompt, sample: None, stage=inference, verdict=None, **values):
        own = {"train_dataset": "bundled", "methods": "cot,random"} if stage is inference else {"n_samples": 10}
        go.params = stage.Params(**shared | own | values)
        judge = {"j": Judge(tmp_path / "store", verdict)} if verdict else {}
        return stage.run(go.params, {"m": Adder(tmp_path / "store", how)} | judge)

    return go


def figures(report, metric):
    return report.results[report.results.metric == metric][["value", "n"]].values.tolist()


def test_a_question_that_fails_for_one_method_is_left_out_for_all_and_a_rerun_fetches_it(run):
    asked = []

    def how(i, prompt, sample):
        asked.append(i)
        return FAILED if i == 3 and asked.count(3) > 1 else None

    report = run(how)
    assert figures(report, "accuracy") == [[100, 9]] * 2 and figures(report, "accuracy_gain") == [[0, 9]]
    assert figures(report, "missing") == [[1, 10]] and len(asked) == 20 and not report.record["alarms"]
    assert (
        "sums.json are missing (q3)"
        in (report.out / "summary.txt").read_text().removeprefix(report.finding).strip().splitlines()[0]
    )
    before = (report.out / "results.csv").read_text()
    rebuild_run(report.out)
    assert (report.out / "results.csv").read_text() == before
    again = run()
    assert figures(again, "accuracy") == [[100, 10]] * 2 and again.record["models"]["m"]["new"] == 1


def test_a_run_with_no_reply_at_all_is_an_error(run):
    with pytest.raises(MetacogError, match="None of the test questions.*It is busy"):
        run(lambda i, prompt, sample: FAILED)


def test_shards_go_on_past_a_missing_reply(run, tmp_path):
    run()
    models = [Adder(tmp_path / "other", lambda i, prompt, sample: FAILED if i == 3 else None) for _ in range(2)]
    step = Step("solve: random", 1, once=False)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda r: work_shard("inference", run.params, tmp_path, r, 2, step, {"m": models[r]}), range(2)))
    assert sum(model.usage["new"] for model in models) == 18


def test_coverage_spares_a_few_samples_of_a_problem_but_not_many(run):
    report = run(lambda i, prompt, sample: FAILED if sample < {1: 2, 2: 3}.get(i, 0) else None, coverage)
    assert {item["id"]: item["n"] for item in report.items if item["n"] < 10} == {"q1": 8}
    assert figures(report, "pass@1")[0] == [100, 9]
    assert [(gap["count"], gap["of"]) for gap in report.record["missing"]] == [(1, 10), (2, 90)]


@pytest.mark.parametrize("stage", [inference, coverage])
@pytest.mark.parametrize(
    "spoilt, count, words",
    [
        (CUT, 3, "max_tokens"),
        ({"text": "I <cannot> say."}, 3, "prompts"),
        (FAILED, 3, "max_retries"),
        ({"text": "The answer is 77."}, 10, "columns"),
    ],
)
def test_an_alarm_opens_the_page_and_the_summary(run, stage, spoilt, count, words):
    with pytest.warns(UserWarning, match=f"`{words}`"):
        report = run(lambda i, prompt, sample: spoilt if i < count else None, stage)
    alarm, page = report.record["alarms"][0], (report.out / "report.html").read_text()
    assert len(alarm["examples"]) == 3 and sum(alarm["counts"].values()) / alarm["of"] == count / 10
    assert page.index(f"<code>{words}</code>") < page.index("<table>") and "<cannot>" not in page
    assert (report.out / "summary.txt").read_text().removeprefix(report.finding).strip().startswith("ALARM")


def test_a_fifth_is_borne_and_troubles_add_up(run, tmp_path):
    assert not run(lambda i, prompt, sample: CUT if i < 2 else None).record["alarms"]
    mixed = {0: CUT, 1: CUT, 2: {"text": "Secret words."}}
    report = run(lambda i, prompt, sample: mixed.get(i), seed=1, keep_text=False)
    assert report.record["alarms"][0]["counts"] == {"cut": 2, "unparsed": 1}
    assert "Secret" not in (report.out / "run.json").read_text()


@pytest.mark.parametrize("stage, metric", [(inference, "accuracy"), (coverage, "pass@1")])
def test_a_judge_or_a_function_checks_and_an_unreadable_verdict_is_not_wrong(run, tmp_path, stage, metric):
    report = run(stage=stage, checker="judge:j", verdict=lambda i: "Hmm." if i < 2 else "No" if i < 4 else "Yes")
    assert figures(report, metric)[0] == [75, 8] and figures(report, "unjudged") == [[2, 10]]
    (tmp_path / "mine.py").write_text("def odd(problem, reply):\n    return int(problem.answer) % 2 == 1\n")
    assert figures(run(stage=stage, checker=f"{tmp_path}/mine.py:odd"), metric)[0] == [50, 10]
    with pytest.raises(MetacogError, match="Did you mean 'exact'"):
        run(lambda *_: pytest.fail("sampled"), stage, checker="exakt", seed=5)


def test_a_sandbox_that_does_not_start_is_not_a_failed_program(run, monkeypatch):
    def run_tests(code, *_, **__):
        value = code.rpartition("return ")[2].partition("\n")[0]
        return Outcome("unstarted") if value == "4" else Outcome("passed", f"=> {value}")

    for module in (solving, inference, checkers, grader):
        monkeypatch.setattr(module, "run_tests", run_tests)
    report = run(lambda i, prompt, sample: {"text": f"def solution():\n    return {i}\n"}, methods="pal")
    assert figures(report, "accuracy") == [[100, 9]] and figures(report, "unstarted") == [[1, 10]]


def test_the_questions_have_a_seed_of_their_own(run):
    def ids(**seeds):
        return [item["id"] for item in run(limit=3, methods="cot", **seeds).items]

    assert ids(seed=0) == ids(seed=1, question_seed=0) != ids(seed=1) == ids(seed=0, question_seed=1)


def test_a_folder_takes_one_run_and_a_failed_rerun_leaves_it_whole(run):
    out = run().out
    before = {path: path.read_bytes() for path in out.rglob("[!.]*") if path.is_file()}
    with holding(out), pytest.raises(MetacogError, match="Another run is writing"):
        run(seed=1)
    with holding(out), pytest.raises(MetacogError, match="Another run is writing"):
        rebuild_run(out)
    with pytest.raises(MetacogError):
        run(lambda i, prompt, sample: FAILED, seed=2)
    assert {path: path.read_bytes() for path in out.rglob("[!.]*") if path.is_file()} == before
