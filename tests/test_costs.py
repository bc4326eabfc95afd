import json
import re
import threading
import time

import pytest
from fake_server import HANG_UP, Response, completion, failure, fake_server
from teaching import teach
from tiny import save_tiny

from metacog_nbs import MetacogError, load_model, load_problems
from metacog_nbs.cli.command import main
from metacog_nbs.launch.dry_run import bill, rehearse
from metacog_nbs.launch.jobs import plan
from metacog_nbs.launch.stages import STAGES, stage_params
from metacog_nbs.models.spending import Budget, price
from metacog_nbs.sampling import coverage
from metacog_nbs.skills import inference

pytestmark = pytest.mark.slow

PROMPTS = [str(i) for i in range(40)]


def teacher(call):
    return teach(call.text, 0)


@pytest.fixture
def skills(tmp_path, monkeypatch):
    def params(server, **changes):
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        values = {"model": "openai:toy", "train_limit": 30, "limit": 12, "out": tmp_path / "out"}
        return inference.Params(**values | changes)

    return params


def test_max_cost_is_never_passed_and_nearly_reached(settings_file):
    settings_file("[prices]\ntoy = 0, 1000000")
    with fake_server(lambda call: time.sleep(0.01) or "word " * 4) as server:
        for total in (23, 40):  # each costs 4 dollars and may cost 10, so the 24th might pass 100
            model = load_model("openai:toy", base_url=server.url, max_cost=100, concurrency=16)
            try:
                model.generate(PROMPTS, max_tokens=10)
            except MetacogError as error:
                assert "$92.0000 of $100.0000 is spent" in str(error) and total == 23
            assert len(server.calls) == total


@pytest.mark.parametrize("answer", [HANG_UP, Response({"choices": [{"message": {"content": "uncounted"}}]})])
def test_a_call_of_unknown_cost_counts_at_its_most(answer, settings_file, monkeypatch):
    settings_file("[prices]\ntoy = 0, 1000000")
    monkeypatch.setattr("metacog_nbs.models.remote.transport._pause", lambda *arguments: 0)
    with fake_server(lambda call: answer) as server, pytest.raises(MetacogError, match="Stopped by max_cost"):
        load_model("openai:toy", base_url=server.url, max_cost=35).generate(PROMPTS, max_tokens=10)
    assert len(server.calls) == 3


def test_processes_that_share_an_account_share_the_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("METACOG_ACCOUNT", str(tmp_path / "account"))
    killed, second = Budget(10), Budget(10)
    killed.hold(6)
    second.hold(3)
    second.settle(3, 1)
    assert second.left() == 3
    with pytest.raises(MetacogError, match=r"\$7.0000 of"):
        Budget(10).hold(4)


def test_one_limit_covers_all_models_of_a_stage_and_a_rerun_finishes(skills, settings_file, tmp_path):
    settings_file("[prices]\ntoy = 1000000, 0\nwise = 1000000, 0")

    def billed(call):
        return Response(completion(teacher(call)).body | {"usage": {"prompt_tokens": 200, "completion_tokens": 5}})

    with fake_server(billed) as server:
        with pytest.raises(MetacogError, match="Stopped by max_cost"):
            inference.run(skills(server, teacher="openai:wise", max_cost=19_400))
        assert {call.body["model"] for call in server.calls} == {"toy", "wise"} and len(server.calls) <= 97
        assert not (tmp_path / "out/report.html").exists()
        report = inference.run(skills(server, teacher="openai:wise", max_cost=19_400))
    assert len({json.dumps(call.body) for call in server.calls}) == len(server.calls)
    assert sum(model["dollars"] for model in report.record["models"].values()) == 200 * len(server.calls)


def test_an_unknown_price_refuses_to_start(skills, settings_file):
    settings_file("[prices]\ntoy = 1, 2\n[model.strict]\nspec = openai:Judge")
    with fake_server(teacher) as server, pytest.raises(MetacogError, match="add `judge = PROMPT, NEW`"):
        inference.run(skills(server, judge="strict", max_cost=5))
    assert not server.calls


@pytest.mark.parametrize("listed", ["2.5", "2,5, 10", "-1, 2", "nan, 1", "cheap, dear"])
def test_a_bad_price_is_named(listed, settings_file):
    settings_file(f"[prices]\ntoy = {listed}")
    with pytest.raises(MetacogError, match="must be two numbers"):
        price("openai:toy")


@pytest.mark.parametrize("limit", [{"requests_per_minute": 1200}, {"tokens_per_minute": 1200 * 1000}])
def test_rate_limits_hold_for_retries_too(limit):
    times, lock = [], threading.Lock()

    def handler(call):
        with lock:
            times.append(time.monotonic())
            return failure(429, headers={"Retry-After": "0"}) if len(times) <= 5 else "ok"

    with fake_server(handler) as server:
        load_model("openai:toy", base_url=server.url)._endpoint._connect()  # the import takes a while
        start = time.monotonic()
        load_model("openai:toy", base_url=server.url, **limit).generate(PROMPTS[:10], max_tokens=1000)
    assert len(times) == 15 and all(when - start >= 0.05 * i for i, when in enumerate(times))


def test_a_call_above_the_token_rate_is_refused_at_once():
    with fake_server(lambda call: "ok") as server, pytest.raises(MetacogError, match="tokens_per_minute is 100"):
        load_model("openai:toy", base_url=server.url, tokens_per_minute=100).generate("a", max_tokens=500)


def test_a_dry_run_calls_and_writes_nothing_and_foresees_the_calls(skills, settings_file, tmp_path):
    settings_file("[prices]\ntoy = 1000, 2000")
    with fake_server(teacher) as server:
        before = rehearse("inference", params := skills(server))
        assert not server.calls and [path.name for path in tmp_path.iterdir()] == ["settings.ini"]
        inference.run(params)
        lines = {phase: line for (phase, _), line in before.lines.items()}
        assert [phase for phase, line in lines.items() if line.exact] == ["label"] and not before.fault
        assert sum(line.calls for line in lines.values()) == len(server.calls) == 30 + 1 + 30 + 2 * 12 + 3 * 12
        label = lines["label"]
        assert label.prompt_tokens == pytest.approx(sum(len(call.text) for call in server.calls[:30]) / 4, rel=0.1)
        assert label.dollars == pytest.approx((1000 * label.prompt_tokens + 2000 * 30 * 256) / 1e6)
        assert bill(rehearse("inference", params)).startswith("Nothing is left to pay")
        more = rehearse("inference", skills(server, limit=20, methods="cot")).lines["solve: cot", "openai:toy"]
    assert (more.exact, more.calls, more.new_tokens) == (True, 8, 8 * 4) and more.at_cap > more.dollars


def test_the_command_marks_estimates_and_unknown_prices(capsys):
    assert main(["run", "inference", "-p", "model", "openai:toy", "--dry-run"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[1][:3] == ["label", "openai:toy", "8"] and rows[2][2] == "~1" and rows[1][5:8] == ["unknown"] * 3
    assert main(["run", "inference", "-p", "model", "openai:toy", "-p", "dataset", "lost.csv", "--dry-run"]) == 2


@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_can_be_walked_to_its_end(stage, tmp_path):
    rehearsal = rehearse(stage, stage_params(stage, given={"out": tmp_path / "out"}))
    assert not rehearsal.fault and bool(rehearsal.steps) == (stage != "emergence")
    assert not (tmp_path / "out").exists() and not (tmp_path / "cache/store").exists()


def test_a_walk_foresees_the_calls_that_follow_a_trace():
    values = {"model": "r1", "limit": 5, "max_tokens": 32000, "budgets": 64, "judge": "openai:toy"}
    lines = rehearse("thoughtology", stage_params("thoughtology", "paper", values | {"dataset": "bundled"})).lines
    assert {phase: line.calls for (phase, _), line in lines.items()} == {"think": 5, "budget 64": 10, "split": 5}


def test_a_walk_that_ends_early_says_so(monkeypatch, capsys):
    monkeypatch.setattr("metacog_nbs.skills.labelling.label_shape", lambda *arguments: "?")
    rehearsal = rehearse("inference", inference.Params(model="openai:toy"))
    assert "INCOMPLETE" in bill(rehearsal) and rehearsal.steps[-1].visit is None
    plan("inference", inference.Params(model="openai:toy"), 2)
    assert rehearsal.fault in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--dry-run"], ["--shards", "2"]])
def test_a_model_that_cannot_do_a_later_phase_is_refused_before_the_first(flags, tmp_path, monkeypatch, capsys):
    save_tiny(tmp_path / "tiny")
    command = f"run step_errors -p model openai:toy -p reader {tmp_path / 'tiny'} -p out {tmp_path}".split()
    with fake_server(lambda call: "Step 1: Add.\nStep 2: The answer is 4.") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        assert main([*command, *flags]) == 2
    assert "Rollouts need a model that can continue" in capsys.readouterr().err and not server.calls


def test_a_very_large_call_is_counted_exactly_and_what_rests_on_it_is_flagged(tmp_path, monkeypatch):
    save_tiny(tmp_path / "tiny")
    values = {"model": tmp_path / "tiny", "limit": 3, "n_samples": 4, "lenses": "entropy"}
    whole = rehearse("best_of_n", params := stage_params("best_of_n", given=values))
    monkeypatch.setattr("metacog_nbs.launch.dry_run.MANY", 10)
    short = rehearse("best_of_n", params)
    calls = [{phase: line.calls for (phase, _), line in walk.lines.items()} for walk in (whole, short)]
    assert [(each["sample"], each["read"]) for each in calls] == [(12, 3 + 12), (12, 3 + 3)]  # 3 train the probe
    assert "too low" not in bill(whole) and bill(short).endswith(" read.")


def test_refused_prompts_are_named_by_question_and_can_be_skipped(skills):
    bad = load_problems("bundled", "test")[3:30:20]

    def handler(call):
        return (
            failure(400, code="context_length_exceeded") if any(p.question in call.text for p in bad) else teacher(call)
        )

    with fake_server(handler) as server:
        with pytest.raises(MetacogError, match=f"`-p skip {bad[0].id},{bad[1].id}`"):
            inference.run(skills(server, methods="cot", limit=None))
        report = inference.run(skills(server, methods="cot", limit=None, skip=[p.id for p in bad]))
    assert len(server.calls) == 40 and set(report.results.query("metric == 'accuracy'").n) >= {38}
    assert any(f"were skipped: {bad[0].id}, {bad[1].id}" in note for note in report.record["deviations"])


def test_hours_come_from_the_settings_or_a_pilot_and_gigabytes_match_the_store(skills, settings_file, tmp_path):
    def line(**changes):
        params = coverage.Params(
            model="openai:toy", max_tokens=50, out=tmp_path / "out", store=tmp_path / "s", **changes
        )
        return params, *rehearse("coverage", params).lines.values()

    with fake_server(lambda call: "and " * 50) as server:
        skills(server)
        params, first = line(limit=10)
        pilot = coverage.run(params).record["models"]["openai:toy"]["phases"]["sample: openai:toy"]
        stored = sum(path.stat().st_size for path in (tmp_path / "s").glob("*/*.jsonl"))
        assert first.seconds is None and first.size == pytest.approx(stored, rel=0.25)
        assert line(limit=30)[1].seconds == pytest.approx(2 * pilot["seconds"])
        settings_file("[speeds]\ntoy = 1e12, 100")
        assert line(limit=30)[1].seconds == pytest.approx(20 * 8 * 50 / 100)
        settings_file("[speeds]\ntoy = fast")
        with pytest.raises(MetacogError, match=r"Under \[speeds\]"):
            line(limit=30)


def test_the_prompts_that_a_dry_run_warns_of_are_those_that_the_run_refuses(tmp_path):
    save_tiny(tmp_path / "tiny", max_position_embeddings=400)
    sizes = {"short": 1, "tight": 250, "long": 500}
    (file := tmp_path / "q.csv").write_text(
        "id,question,answer\n" + "".join(f"{i},{'x' * n},1\n" for i, n in sizes.items())
    )
    values = {"model": tmp_path / "tiny", "dataset": file, "n_samples": 1, "max_tokens": 150, "out": tmp_path / "out"}
    said = bill(rehearse("coverage", params := stage_params("coverage", given=values)))
    assert re.findall(r"WARNING: (1 of 3) .* (will not fit|leave less)", said) == [
        ("1 of 3", "will not fit"),
        ("1 of 3", "leave less"),
    ]
    with pytest.raises(MetacogError, match="`-p skip long`"):
        coverage.run(params)


def test_a_judge_is_counted_for_every_model_and_every_step_of_every_sample(tmp_path):
    for seed, name in enumerate("ab"):
        save_tiny(tmp_path / name, hidden_size=32 * (seed + 1))
    values = {"limit": 2, "n_samples": 3, "max_tokens": 180, "judge": "openai:toy", "lenses": "p_true"}
    walk = rehearse("best_of_n", stage_params("best_of_n", given=values | {"model": f"{tmp_path}/a,{tmp_path}/b"}))
    calls = [(phase, line.calls) for (phase, _), line in walk.lines.items()]
    assert calls.count(("p_true", 2 * (1 + 3) * 3)) == 2 and ("judge: openai:toy", 2 * 2 * 3) in calls
