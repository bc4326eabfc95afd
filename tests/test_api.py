import asyncio
import math
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from itertools import count

import numpy as np
import pytest
from fake_server import HANG_UP, Response, completion, failure, fake_server

from metacog_nbs.core.errors import CapabilityError, MetacogError
from metacog_nbs.models.loading import load_model
from metacog_nbs.models.records import Choice
from metacog_nbs.models.remote import transport

pytestmark = pytest.mark.slow

KEY = "sk-test-0123456789"
NOW = {"Retry-After": "0"}


def model_at(server, **options):
    return load_model("openai:toy", **{"base_url": server.url} | options)


def in_turn(*results):
    waiting = list(results)
    return lambda call: waiting.pop(0)


def texts(replies):
    return [reply.text for group in replies for reply in group]


def token(text, probability=1.0, **rivals):
    top = [{"token": word, "logprob": math.log(p)} for word, p in {text: probability, **rivals}.items()]
    return top[0] | {"top_logprobs": top}


def test_replies_keep_their_order_and_replay_without_a_call():
    def slow_first(call):
        time.sleep(0.1 if call.text == "a" else 0)
        return call.text.upper()

    with fake_server(slow_first) as server:
        for offline in (False, False, True):
            assert texts(model_at(server, offline=offline).generate(["a", "b", "é\ud800"])) == ["A", "B", "É\ud800"]
    assert len(server.calls) == 3
    assert model_at(server).name == "openai:toy"


def test_the_opening_think_tag_may_be_missing():
    with fake_server(lambda call: "two and two</think>4") as server:
        [[reply]] = model_at(server).generate("q")
    assert (reply.reasoning, reply.text) == ("two and two", "4")


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_a_trace_is_kept_under_either_name(name):
    with fake_server(lambda call: completion("4", **{name: "hm"})) as server:
        [[reply]] = model_at(server).generate("q")
    assert (reply.reasoning, reply.text) == ("hm", "4")


def test_thinking_that_uses_the_budget_is_stored_once_as_truncated():
    with fake_server(lambda call: completion(None, "length", reasoning="hm")) as server:
        replies = [model_at(server).generate("q")[0][0] for _ in range(2)]
    assert [(reply.text, reply.truncated, reply.reasoning) for reply in replies] == [("", True, "hm")] * 2
    assert len(server.calls) == 1


def test_the_cap_changes_its_name_once_refused():
    def handler(call):
        if "max_tokens" in call.body:
            return failure(400, "Use 'max_completion_tokens' instead.", param="max_tokens")
        return "word " * call.body["max_completion_tokens"]

    with fake_server(handler) as server:
        replies = model_at(server, concurrency=1).generate(["a", "b"], max_tokens=5)
    assert [(reply.n_tokens, reply.notes) for [reply] in replies] == [(5, ())] * 2
    assert len(server.calls) == 3


def test_a_server_that_knows_only_max_tokens_is_capped_and_one_that_ignores_it_is_flagged():
    with fake_server(lambda call: "word " * (9 if call.text == "ignore" else call.body.get("max_tokens", 9))) as server:
        [capped], [over] = model_at(server).generate(["obey", "ignore"], max_tokens=5)
    assert (capped.n_tokens, capped.notes) == (5, ())
    assert over.n_tokens == 9 and "cap of 5" in over.notes[0]


def test_a_refused_temperature_is_noted_on_every_sample_and_on_replay():
    def handler(call):
        if call.body.get("temperature", 1) != 1:
            return failure(400, "No.", param="temperature", code="unsupported_value")
        return "4"

    with fake_server(handler) as server:
        for _ in range(2):
            model = model_at(server)
            model.generate(["a", "b", "c"])
            assert model.notes == {"The server refused temperature 0 and sampled with its own default.": 3}
        assert model.generate("a", temperature=1)[0][0].notes == ()


@pytest.mark.parametrize("message", ["temperature must be at most 2", "max_tokens is too large", "Unsupported role"])
def test_other_bad_requests_stop_at_once(message):
    with fake_server(lambda call: failure(400, message)) as server, pytest.raises(MetacogError, match=message):
        model_at(server).generate("q", temperature=3)
    assert len(server.calls) == 1


def test_stop_strings_hold_even_if_the_server_refuses_them():
    def handler(call):
        if "stop" in call.body:
            return failure(400, "Unsupported parameter: 'stop'")
        return completion("4\nQ: more", "length", {"content": [token(t, 0.5) for t in ["4", "\n", "Q:", " more"]]})

    with fake_server(handler) as server:
        [[reply]] = model_at(server).generate("q", stop=["\nQ:"], logprobs=True)
    assert (reply.text, reply.finish_reason, reply.logprobs) == ("4", "stop", [math.log(0.5)])


def test_each_sample_is_a_call_with_its_own_repeatable_seed(tmp_path):
    with fake_server(lambda call: str(call.body["seed"])) as server:
        first, second = (texts(model_at(server, store=tmp_path / s).generate("q", 4, 0.8)) for s in "ab")
    assert first == second and len(set(first)) == 4
    assert len(server.calls) == 8 and not any("n" in call.body for call in server.calls)


def test_a_server_that_seems_to_ignore_the_temperature_is_flagged():
    with fake_server(lambda call: "word " * 60 + (str(call.body["seed"]) if call.text == "varied" else "")) as server:
        model = model_at(server)
        model.generate("same", n=3)
        model.generate(["same", "varied"], n=3, temperature=0.8)
        assert not model.notes
        with pytest.warns(UserWarning, match="ignoring the temperature"):
            model.generate("same", n=3, temperature=0.8)
    assert model.notes.total() == 3


def test_more_samples_extend_the_earlier_ones_and_a_new_temperature_does_not():
    numbers = count()
    with fake_server(lambda call: str(next(numbers))) as server:
        model = model_at(server, concurrency=1)
        assert texts(model.generate("q", n=3)) == list("012")
        assert texts(model.generate("q", n=5)) == list("01234")
        assert texts(model.generate("q", temperature=0.8)) == ["5"]


@pytest.mark.parametrize("answer", ["4", failure(403, "You are not allowed to request logprobs from this model")])
def test_missing_logprobs_are_a_capability_error_and_nothing_is_stored(answer):
    with fake_server(lambda call: answer) as server:
        model = model_at(server)
        with pytest.raises(CapabilityError, match="log-probabilities"):
            model.generate("q", logprobs=True)
    assert not model.store.exists()


def test_bare_text_goes_to_the_completions_endpoint():
    choice = {"text": " 4", "finish_reason": "length", "logprobs": {"tokens": [" 4"], "token_logprobs": [-0.5]}}
    with fake_server(lambda call: Response({"choices": [choice]})) as server:
        [[reply]] = model_at(server).generate("2 + 2 =", chat=False, logprobs=True)
    assert (server.calls[0].path, server.calls[0].body["prompt"]) == ("/v1/completions", "2 + 2 =")
    assert (reply.text, reply.logprobs, reply.n_tokens, reply.truncated) == (" 4", [-0.5], 1, True)


def test_prefill_needs_the_option_and_is_part_of_the_text():
    with fake_server(lambda call: " add") as server:
        with pytest.raises(CapabilityError):
            model_at(server).generate("q", prefill="Step 1:")
        assert texts(model_at(server, prefill="true").generate("q", prefill="Step 1:")) == ["Step 1: add"]
    [call] = server.calls
    assert call.body["messages"][-1] == {"role": "assistant", "content": "Step 1:"}
    assert call.body["continue_final_message"] and not call.body["add_generation_prompt"]


def test_retry_after_is_obeyed():
    times = []

    def handler(call):
        times.append(time.monotonic())
        return "4" if times[1:] else failure(429, headers={"Retry-After": "2"})

    with fake_server(handler) as server:
        assert texts(model_at(server).generate("q")) == ["4"]
    assert 2 <= times[1] - times[0] < 4


def test_ten_minutes_are_waited_but_a_day_is_not():
    with pytest.warns(UserWarning, match="Waiting"):
        assert transport._pause(transport.ServerError("Busy.", 429, wait=600), 1, 6) == 600
    busy = failure(429, headers={"Retry-After": "86400"})
    with fake_server(lambda call: busy) as server, pytest.raises(MetacogError, match="1440 minutes"):
        model_at(server).generate("q")


@pytest.mark.parametrize("fields", [{"type": "insufficient_quota"}, {"code": "credit_balance_exhausted"}])
def test_exhausted_credit_stops_the_run_and_keeps_results(fields):
    with fake_server(in_turn("A", failure(429, "Slow down", **fields), "B", "C")) as server:
        with pytest.raises(MetacogError, match="out of credit"):
            model_at(server, concurrency=1).generate(["a", "b", "c"])
        assert len(server.calls) == 2
        assert texts(model_at(server, concurrency=1).generate(["a", "b", "c"])) == ["A", "B", "C"]


BROKEN = [
    HANG_UP,
    failure(503),
    Response(b"<html>Gateway</html>"),
    Response({"choices": []}),
    Response({"error": {"message": "upstream"}}),
    completion("half a rep", "error"),
    completion(4 * "x", logprobs="nonsense"),
]


@pytest.mark.parametrize("broken", BROKEN)
def test_a_broken_answer_is_retried_and_never_stored(broken):
    with fake_server(in_turn(broken, broken, "4")) as server:
        with pytest.raises(MetacogError, match="Gave up after 1 attempt"):
            model_at(server, max_retries=0).generate("q")
        assert texts(model_at(server).generate("q")) == ["4"]


def test_calls_in_flight_are_kept_when_another_fails_for_good():
    def handler(call):
        if call.text == "bad":
            return failure(500, "Out of order", NOW)
        time.sleep(1)
        return "ok"

    with fake_server(handler) as server:
        model = model_at(server, concurrency=3, max_retries=2)
        with pytest.raises(MetacogError, match="Out of order.*3 attempt.*run again"):
            model.generate(["a", "bad", "b", "c"])
    assert sorted(call.text for call in server.calls) == ["a", "b", "bad", "bad", "bad"]
    assert texts(model_at(server, offline=True).generate(["a", "b"])) == ["ok", "ok"]


def test_a_silent_or_closed_server_is_named():
    with fake_server(lambda call: time.sleep(1) or "late") as server, pytest.raises(MetacogError, match="in time"):
        model_at(server, timeout=0.1, max_retries=0).generate("q")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}/v1"
        with pytest.raises(MetacogError, match=f"Cannot reach {url}"):
            load_model("openai:toy", base_url=url, max_retries=0, timeout=2).generate("q")


def test_a_prompt_too_long_is_reported_by_item():
    full = failure(400, "'max_tokens' is not allowed to exceed the maximum context length of 8")
    with (
        fake_server(lambda call: full if "long" in call.text else "ok") as server,
        pytest.raises(MetacogError, match="Prompt 3 .*a long one.* too long"),
    ):
        model_at(server).generate(["a", "b", "a long one"], n=2)


@pytest.mark.parametrize("status", [400, 401, 404, 500, 200])
def test_secrets_reach_neither_errors_nor_the_store(status, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    with fake_server(in_turn("4", failure(status, f"Bad {KEY}, sesame or abcd1234"))) as server:
        url = server.url.replace("//", "//ann:sesame@") + "/?key=abcd1234"
        model = model_at(server, base_url=url, max_retries=0)
        model.generate("a")
        with pytest.raises(MetacogError) as caught:
            model.generate("b")
    written = "".join(path.read_text() for path in model.store.rglob("*.json*"))
    written += "".join(traceback.format_exception(caught.value))
    assert not any(secret in written for secret in (KEY, "sesame", "abcd1234"))
    assert model.identity == model_at(server).identity
    assert server.calls[0].path == "/v1/chat/completions?key=abcd1234"


def test_the_environment_gives_address_and_key(monkeypatch):
    with fake_server(lambda call: call.headers["authorization"]) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.setenv("OTHER_KEY", "other")
        assert texts(load_model("openai:toy").generate("a")) == [f"Bearer {KEY}"]
        assert texts(load_model("openai:toy", api_key_env="OTHER_KEY").generate("b")) == ["Bearer other"]
        assert KEY not in texts(load_model("openai:toy", api_key_env="UNSET_KEY").generate("c"))[0]


def test_the_default_server_needs_a_key(monkeypatch):
    with fake_server(lambda call: "4") as server:
        monkeypatch.setattr(transport, "_OPENAI", server.url)
        with pytest.raises(MetacogError, match="Set OPENAI_API_KEY"):
            load_model("openai:toy").generate("q")
    assert not server.calls


def test_an_alias_finds_the_samples_of_a_server_that_has_moved():
    with fake_server(lambda call: "first") as one, fake_server(lambda call: "second") as other:
        model_at(one, alias="ours").generate("q")
        assert texts(model_at(other, alias="ours").generate("q") + model_at(other).generate("q")) == ["first", "second"]


def test_identity_follows_what_changes_replies():
    with fake_server(lambda call: call.body["reasoning_effort"]) as server:
        plain = model_at(server).identity
        assert model_at(server, concurrency=2, timeout=5, max_retries=1, api_key_env="OTHER").identity == plain
        for options in [{"base_url": server.url + "2"}, {"revision": "2"}, {"extra_body": {"top_k": 1}}]:
            assert model_at(server, **options).identity != plain
        assert texts(model_at(server, extra_body='{"reasoning_effort": "low"}').generate("q")) == ["low"]


@pytest.mark.parametrize(
    "options",
    [
        {"concurrency": 0},
        {"timeout": 0},
        {"requests_per_minute": -1},
        {"poll_seconds": 0},
        {"max_retries": -1},
        {"base_url": "no scheme"},
        {"api_key_env": KEY},
        {"extra_body": "[1]"},
        {"extra_body": {"temperature": 1}},
    ],
)
def test_a_bad_option_is_named(options):
    with fake_server(lambda call: "4") as server, pytest.raises(MetacogError, match=next(iter(options))) as caught:
        model_at(server, **options)
    assert KEY not in str(caught.value)


def test_calls_overlap_up_to_the_limit_inside_an_event_loop():
    together, threads = threading.Barrier(4, timeout=10), set()

    def handler(call):
        together.wait()
        threads.add(threading.current_thread())
        return "4"

    async def cell():
        return model_at(server, concurrency=4).generate("q", n=12)

    with fake_server(handler) as server:
        assert texts(asyncio.run(cell())) == ["4"] * 12
    assert len(threads) == 4


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_keeps_finished_samples_and_does_not_wait():
    stuck, finished = threading.Event(), threading.Event()

    def handler(call):
        if call.text == "c":
            stuck.set()
            finished.wait(60)
        return call.text

    with fake_server(handler) as server:
        code = (
            "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
            "from metacog_nbs.models.loading import load_model\n"
            f"load_model('openai:toy', base_url={server.url!r}, concurrency=1).generate(list('abcd'))"
        )
        with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) as process:
            try:
                assert stuck.wait(60)
                time.sleep(0.2)
                process.send_signal(signal.SIGINT)
                assert "KeyboardInterrupt" in process.communicate(timeout=20)[1]
            finally:
                finished.set()
    assert texts(model_at(server, offline=True).generate(["a", "b"])) == ["a", "b"]
    assert len(server.calls) == 3


def test_embeddings_are_matched_by_index_scaled_and_stored():
    def handler(call):
        rows = [{"index": i, "embedding": [int(text), 1]} for i, text in enumerate(call.body["input"])]
        return Response({"data": rows[::-1], "usage": {"prompt_tokens": len(rows) + 3}})

    with fake_server(handler) as server:
        for _ in range(2):
            model = model_at(server)
            vectors = model.embed([str(i) for i in range(40)])
    np.testing.assert_allclose(vectors, [np.array([i, 1]) / math.hypot(i, 1) for i in range(40)], rtol=1e-6)
    assert len(server.calls) == 2 and model.usage["prompt_tokens"] == 46


@pytest.mark.parametrize("vectors", [[[1, 0]], [[1, 0], [0, 0]]])
def test_missing_or_empty_embeddings_are_an_error(vectors):
    with fake_server(lambda call: vectors) as server, pytest.raises(MetacogError, match="no usable reply"):
        model_at(server, max_retries=0).embed(["a", "b"])


def test_a_text_too_long_to_embed_is_found_in_its_batch():
    full = failure(400, code="context_length_exceeded")
    with (
        fake_server(lambda call: full if "long" in call.body["input"] else [[1, 0]]) as server,
        pytest.raises(MetacogError, match="Prompt 2 "),
    ):
        model_at(server).embed(["a", "long", "b"])


@pytest.mark.parametrize("before", [[], ["**"], ["<think>", "No", "</think>", "\n"]])
def test_choice_probabilities_come_from_the_first_token_of_the_reply(before):
    tokens = [*(token(text) for text in before), token("Yes", 0.5, No=0.2, Well=0.2, yes=0.1)]
    with fake_server(lambda call: completion("".join(before) + "Yes", logprobs={"content": tokens})) as server:
        [first], [second] = (model_at(server).choose("q", ["yes", "no"]) for _ in range(2))
    assert first == second and len(server.calls) == 1
    assert first.option == "yes" and first.probabilities == pytest.approx({"yes": 0.75, "no": 0.25})


@pytest.mark.parametrize(
    ("tokens", "options", "option"),
    [
        ([token("unit", 0.9), token("_rates")], ["unit_conversion", "unit_rates"], "unit_rates"),
        ([token("1", 0.9), token("0")], ["1", "10"], "10"),
        ([token("I", 0.9, no=0.1), token(" say yes")], ["yes", "no"], "yes"),
        ([{"token": "yes", "logprob": -0.5, "top_logprobs": []}], ["yes", "no"], "yes"),
    ],
)
def test_no_probabilities_unless_the_first_token_settles_the_choice(tokens, options, option):
    text = "".join(each["token"] for each in tokens)
    with fake_server(lambda call: completion(text, logprobs={"content": tokens})) as server:
        [choice] = model_at(server).choose("q", options)
    assert (choice.option, choice.probabilities) == (option, None)


def test_choosing_falls_back_on_writing_and_then_on_the_list():
    def handler(call):
        if "logprobs" in call.body:
            return failure(400, "logprobs is not supported")
        return "no" if call.text == "easy" or ("hard" in call.text and "exactly one" in call.text) else "Who knows?"

    with fake_server(handler) as server:
        choices = model_at(server).choose(["easy", "hard", "hopeless"], ["yes", "no"], prefill="Answer:")
    assert choices == [Choice("no"), Choice("no", attempts=2), Choice(None, attempts=3)]


@pytest.mark.parametrize("cut", [completion(None, "length"), completion("It might be yes, or", "length")])
def test_a_thinking_model_gets_room_to_choose(cut):
    with fake_server(lambda call: "hm</think>no" if call.body["max_tokens"] > 1000 else cut) as server:
        assert model_at(server).choose("q", ["yes", "no"]) == [Choice("no")]


def test_a_cut_reply_that_opens_with_an_option_is_enough():
    with fake_server(lambda call: completion(" No, because nine is", "length")) as server:
        assert model_at(server, prefill=True).choose("q", ["yes", "no"], prefill="Yes or no:")[0].option == "no"
    assert len(server.calls) == 1
