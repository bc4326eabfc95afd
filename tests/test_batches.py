import json
from collections import Counter
from types import SimpleNamespace

import pytest
from batch_server import BatchServer
from fake_server import HANG_UP, Response, completion, failure, fake_server

from metacog_nbs import MetacogError, load_model
from metacog_nbs.launch.dry_run import bill, rehearse
from metacog_nbs.models.remote import batches, transport
from metacog_nbs.models.spending import Budget
from metacog_nbs.models.upkeep import take_stock
from metacog_nbs.skills import inference

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    pause = transport._pause
    monkeypatch.setattr(transport, "_pause", lambda *arguments: pause(*arguments) / 1000)


def model_at(server, **options):
    return load_model("openai:toy", base_url=server.url, **{"batch": True, "poll_seconds": 0.001} | options)


def texts(replies):
    return [reply.text for group in replies for reply in group]


def upper(call):
    return call.text.upper()


def leave(server, handler, prompts, monkeypatch, run=None):
    """Submit, and press Ctrl-C at the first wait."""

    def interrupt(seconds):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(batches, "time", SimpleNamespace(sleep=interrupt))  # other threads must still sleep
        run() if run else model_at(server).generate(prompts)
    assert len(handler.batches) == 1 and not handler.asked


def test_rows_are_joined_by_id_and_share_their_keys_with_direct_calls():
    with fake_server(handler := BatchServer(lambda call: f"{call.text}{call.body['seed']}")) as server:
        replies = model_at(server).generate(["a", "b", "a"], n=2, temperature=1.0)
        assert [text[0] for text in texts(replies)] == list("aabbaa") and len(set(texts(replies))) == 4
        assert model_at(server, batch=False).generate(["a", "b", "a"], n=2, temperature=1.0) == replies
    assert len(handler.batches) == 1 and len(handler.asked) == 4
    assert not list(model_at(server).store.glob("*/batches/*"))


@pytest.mark.parametrize("ending", ["completed", "expired"])
@pytest.mark.parametrize("fault", [None, failure(500), failure(429), Response({"choices": []})])
def test_a_missing_or_failed_row_alone_is_ordered_again(fault, ending):
    faults = {"b": fault}
    with fake_server(handler := BatchServer(lambda call: faults.pop(call.text, upper(call)), ending=ending)) as server:
        assert texts(model_at(server).generate(["a", "b", "c"])) == ["A", "B", "C"]
    assert Counter(call.text for call in handler.asked) == {"a": 1, "b": 2, "c": 1}


def test_a_row_that_never_comes_ends_in_an_error_and_no_reply():
    with fake_server(handler := BatchServer(lambda call: None if call.text == "b" else "ok")) as server:
        with pytest.raises(MetacogError, match="no answer for a request. Gave up after 3"):
            model_at(server, max_retries=2).generate(["a", "b"])
        assert len(handler.batches) == 3 and texts(model_at(server, offline=True).generate("a")) == ["ok"]
        with pytest.raises(MetacogError, match="lacks 1"):
            model_at(server, offline=True).generate("b")


@pytest.mark.parametrize("limit, value", [("MAX_REQUESTS", 2), ("MAX_BYTES", 2600)])
def test_batches_are_split_at_the_limits(limit, value, monkeypatch):
    monkeypatch.setattr(batches, limit, value)
    prompts = [letter * 1000 for letter in "abcde"]
    with fake_server(handler := BatchServer(upper)) as server:
        assert texts(model_at(server).generate(prompts)) == [prompt.upper() for prompt in prompts]
    assert [batch["tokens"] for batch in handler.batches] == [2, 2, 1] and handler.most_queued == 5


@pytest.mark.parametrize("told", [1000, None])
def test_three_requests_of_600_tokens_take_turns_in_a_queue_of_1000(told):
    with fake_server(handler := BatchServer(lambda call: call.text[0], queue_limit=1000)) as server:
        replies = model_at(server, batch_tokens=told).generate([f"{letter}he " * 600 for letter in "tsw"])
    assert texts(replies) == list("tsw") and handler.most_queued == 600 and len(handler.asked) == 3
    assert any(batch["status"] == "failed" for batch in handler.batches) == (told is None)


def test_a_request_larger_than_the_queue_is_an_error():
    with fake_server(BatchServer(upper, queue_limit=1)) as server, pytest.raises(MetacogError, match="queue is full"):
        model_at(server).generate(["a b", "c d"])


def test_a_restart_reattaches_even_with_other_prompts(monkeypatch):
    with fake_server(handler := BatchServer(upper)) as server:
        leave(server, handler, ["a", "b", "c"], monkeypatch)
        assert take_stock(model_at(server).store)[0].counts["batches"] == 1
        assert texts(model_at(server).generate(["b", "d"])) == ["B", "D"]
        assert texts(model_at(server).generate(list("abcd"))) == list("ABCD")
    assert sorted(call.text for call in handler.asked) == list("abcd")
    assert take_stock(model_at(server).store)[0].counts["batches"] == 0


@pytest.mark.parametrize("retries", [0, 3])
def test_a_batch_whose_id_never_arrived_is_found_and_not_made_twice(retries):
    handler, lost = BatchServer(upper), []

    def lose_the_answer(call):
        answer = handler(call)
        if call.path.endswith("/batches") and not lost:
            lost.append(call)
            handler.batches += [{"id": f"other-{i}", "status": "completed", "tokens": 0} for i in range(5)]
            return HANG_UP
        return answer

    with fake_server(lose_the_answer) as server:
        if not retries:
            with pytest.raises(MetacogError, match="Cannot reach"):
                model_at(server, max_retries=0).generate(["a", "b"])
        assert texts(model_at(server, max_retries=retries).generate(["a", "b"])) == ["A", "B"]
    assert len(handler.batches) == 1 + 5


def test_a_batch_that_was_refused_is_not_waited_for():
    handler, credit = BatchServer(upper), []
    broke = failure(400, "No credit.", code="billing_hard_limit_reached")
    with fake_server(lambda call: handler(call) if credit or not call.path.endswith("/batches") else broke) as server:
        with pytest.raises(MetacogError, match="out of credit"):
            model_at(server).generate("a")
        credit.append(1)
        assert texts(model_at(server).generate("a")) == ["A"]


def test_polling_outlasts_an_outage_and_a_garbled_download():
    handler = BatchServer(upper)
    faults = {"batch-0": [failure(503)] * 10, "content": [Response(b"<html>Gateway</html>")]}
    with fake_server(lambda call: (faults.get(call.path.rpartition("/")[2]) or [handler(call)]).pop()) as server:
        assert texts(model_at(server, max_retries=1).generate("a")) == ["A"]
    assert len(handler.batches) == 1 and not any(faults.values())


def test_a_batch_that_the_server_does_not_know_is_not_paid_for_again_unasked(monkeypatch):
    with fake_server(handler := BatchServer(upper)) as server:
        leave(server, handler, ["a"], monkeypatch)
        handler.batches.clear()
        with pytest.raises(MetacogError, match=r"does not know the batch batch-0.*delete .*batches/\w+\.json"):
            model_at(server).generate("a")
    assert not handler.batches


def test_a_cancelled_batch_stops_the_run_and_keeps_what_it_finished():
    handler = BatchServer(lambda call: None if call.text == "b" else "ok", ending="cancelled")
    with fake_server(handler) as server, pytest.raises(MetacogError, match="was cancelled"):
        model_at(server).generate(["a", "b"])
    assert len(handler.batches) == 1 and texts(model_at(server, offline=True).generate("a")) == ["ok"]


def test_refused_fields_and_prompts_are_treated_as_in_direct_calls():
    def answer(call):
        if "temperature" in call.body:
            return failure(400, "Only the default is supported.", param="temperature")
        return failure(400, code="context_length_exceeded") if call.text == "long" else "ok"

    with fake_server(BatchServer(answer)) as server, pytest.raises(MetacogError, match="Prompt 2 .*too long"):
        model_at(server).generate(["a", "long", "b"])
    replies = model_at(server, offline=True).generate(["a", "b"])
    assert all("refused temperature 0" in reply.notes[0] for [reply] in replies)


def test_max_cost_holds_for_batches_at_half_price(settings_file):
    settings_file("[prices]\ntoy = 0, 1000000")
    with fake_server(handler := BatchServer(lambda call: "word " * 4)) as server:
        with pytest.raises(MetacogError, match="Stopped by max_cost"):
            model_at(server, max_cost=20).generate([str(i) for i in range(30)], max_tokens=10)
        # Each costs 2 dollars and may cost 5, so the ninth might pass 20.
        assert len(handler.asked) == 8 and take_stock(model_at(server).store)[0].dollars == 16


def test_a_stage_gives_the_same_table_for_half_the_price(tmp_path, settings_file, monkeypatch):
    def answer(call):
        return completion(f"The answer is {call.body['seed'] % 9}.")

    reports, handler = {}, BatchServer(answer)
    with fake_server(lambda call: answer(call) if "chat" in call.path else handler(call)) as server:
        for batch in ("false", "true"):
            settings_file(
                f"[prices]\ntoy = 2, 8\n[model.m]\nspec = openai:toy\nbase_url = {server.url}\n"
                f"batch = {batch}\npoll_seconds = 0.001"
            )
            params = inference.Params(model="m", methods="cot", limit=12, store=tmp_path / batch, out=tmp_path / "out")
            if batch == "true":
                leave(server, handler, [], monkeypatch, lambda params=params: inference.run(params))
                [line] = rehearse("inference", params).lines.values()
                assert (line.calls, line.in_batches, line.dollars) == (0, 12, 0)
            reports[batch] = inference.run(params), json.loads((tmp_path / "out/run.json").read_text())["models"]["m"]
    (direct, full), (batched, half) = reports.values()
    assert direct.results.equals(batched.results) and direct.items == batched.items
    assert (
        full["dollars"] == pytest.approx(12 * (1 * 2 + 4 * 8) / 1e6) == 2 * half["dollars"] == 2 * half["dollars_spent"]
    )


@pytest.mark.parametrize("parts, spent", [(["abcd"], 8), (["ab", "abcd"], 20)])
def test_a_batch_collected_after_a_restart_counts_at_its_real_cost(parts, spent, tmp_path, settings_file, monkeypatch):
    settings_file("[prices]\ntoy = 0, 1000000")
    monkeypatch.setenv("METACOG_ACCOUNT", str(tmp_path / "account"))

    def ask(prompts):
        return model_at(server, max_cost=21).generate(list(prompts), max_tokens=10)

    with fake_server(handler := BatchServer(lambda call: "word " * 4)) as server:
        leave(server, handler, None, monkeypatch, lambda: ask("abcd"))
        assert Budget(21).left() == 1  # each may cost 5 dollars, and will cost 2
        for prompts in parts:  # collected in parts, it stays at its most
            ask(prompts)
    assert Budget(21).left() == 21 - spent and len(handler.batches) == 1


def test_direct_calls_say_that_they_pay_again_for_a_batch_in_flight(tmp_path, settings_file, monkeypatch):
    with fake_server(lambda call: "ok" if "completions" in call.path else handler(call)) as server:
        handler = BatchServer(upper)
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        settings_file("[model.m]\nspec = openai:toy\nbatch = true")
        leave(server, handler, None, monkeypatch, lambda: inference.run(inference.Params(model="m", out=tmp_path)))
        told = bill(rehearse("inference", inference.Params(model="openai:toy")))
        assert "8 call(s) are in batches already ordered, and direct calls pay again" in told
        leave(server, handler := BatchServer(upper), ["a", "b"], monkeypatch)
        with pytest.warns(UserWarning, match="1 call.* pay again"):
            model_at(server, batch=False).generate(["b", "c"])
