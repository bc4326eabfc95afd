"""A failed call is no answer, and each provider is met as its documents describe it."""

import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from batch_server import BatchServer
from fake_server import Response, completion, failure, fake_server

from metacog_nbs import MetacogError, load_model, load_problems
from metacog_nbs.core.errors import CapabilityError
from metacog_nbs.core.records import digest
from metacog_nbs.launch.dry_run import Step
from metacog_nbs.launch.shards import Shard
from metacog_nbs.models import progress
from metacog_nbs.models.interface import scheduled_by
from metacog_nbs.models.records import Choice, Missing, Refused
from metacog_nbs.models.remote import transport
from metacog_nbs.models.upkeep import merge_stores, take_stock
from metacog_nbs.skills import inference

pytestmark = pytest.mark.slow

either_way = pytest.mark.parametrize("batch", [False, True])
FAILURES = {
    "null": completion(None),
    "blank": completion(" \n"),
    "only a trace": completion(None, reasoning="hm"),
    "filtered": completion("The answer", "content_filter"),
    "gemini's filter": Response({"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),
    "stopped by a classifier": completion("The answer", "refusal"),
    "aborted": completion("The answer", "abort"),
    "deepseek": completion("The answer", "insufficient_system_resource"),
    "error": Response({"error": {"message": "Upstream failed.", "code": 502}}),
    "error beside text": Response({"choices": [completion("The").body["choices"][0] | {"error": {"code": 502}}]}),
}
SPENT = failure(400, "Could not finish the message because max_tokens or model output limit was reached.")


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    pause = transport._pause
    monkeypatch.setattr(transport, "_pause", lambda *arguments: pause(*arguments) / 1000)


def serving(answer, batch=False):
    return fake_server(BatchServer(answer) if batch else answer)


def model_at(server, **options):
    return load_model("openai:toy", **{"base_url": server.url, "max_retries": 2, "poll_seconds": 0.001} | options)


def texts(replies):
    return [reply.text for group in replies for reply in group]


def counted(response, **usage):
    return Response(response.body | {"usage": usage})


@either_way
@pytest.mark.parametrize("kind", FAILURES)
def test_a_failure_is_retried_and_then_named_but_never_stored(kind, batch):
    asked, mended = Counter(), []

    def answer(call):
        asked[call.text] += 1
        return FAILURES[kind] if (call.text == "never" and not mended) or asked[call.text] == 1 else "4"

    with serving(answer, batch) as server:
        model = model_at(server, batch=batch)
        with pytest.raises(Refused, match=r"no reply to 1 call.* prompt\(s\) 2\..*run again"):
            model.generate(["once", "never"])
        assert asked == {"once": 2, "never": 3} and take_stock(model.store)[0].counts["records"] == 1
        mended.append(True)
        assert texts(model.generate(["once", "never"])) == ["4", "4"]
    assert asked == {"once": 2, "never": 4}


def test_a_perfect_model_stays_perfect_and_what_fails_for_good_is_counted_apart(monkeypatch, tmp_path):
    problems, seen = load_problems("bundled", "test"), set()

    def answer(call):
        problem = max(problems, key=lambda problem: call.text.rfind(problem.question))
        first = problem.id not in seen and int(digest(problem.id), 16) % 2
        seen.add(problem.id)
        return completion(None) if first or problem == problems[3] else f"The answer is {problem.answer}."

    values = {"model": "openai:toy", "methods": "cot", "limit": None, "out": tmp_path}
    with serving(answer) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        with pytest.warns(UserWarning, match="no reply to 1 call.*goes on without"):
            results = inference.run(inference.Params(**values)).results
    assert results[results.metric == "accuracy"][["value", "n"]].values[0].tolist() == [100, len(problems) - 1]
    assert results[results.metric == "missing"][["value", "n"]].values.tolist() == [[1, len(problems)]]


def test_a_server_that_fails_nearly_always_is_not_asked_for_everything():
    with serving(lambda call: completion(None)) as server, pytest.raises(MetacogError, match="was empty.*Nearly all"):
        model_at(server, max_retries=0).generate([str(i) for i in range(1000)])
    assert len(server.calls) < 200


def test_an_empty_account_inside_a_200_ends_the_run():
    with serving(lambda call: "4" if call.text == "a" else Response({"error": {"code": 402}})) as server:
        with pytest.raises(MetacogError, match="402"):
            model_at(server, concurrency=1).generate(list("abc"))
        assert len(server.calls) == 2


def test_a_reply_that_a_stop_string_leaves_empty_is_the_models_own():
    with serving(lambda call: "" if "stop" in call.body else "\nQ: next") as server:
        for offline in (False, True):
            assert texts(model_at(server, offline=offline).generate("q", stop=["\nQ:"])) == [""]
    assert len(server.calls) == 2


def test_a_model_may_end_a_started_reply_at_once_but_null_is_still_a_failure():
    with serving(lambda call: counted(completion("" if "a" in call.text else None), completion_tokens=1)) as server:
        assert texts(model_at(server, prefill=True).generate("a", prefill="So 4.")) == ["So 4."]
        with pytest.raises(Refused, match="was empty"):
            model_at(server, prefill=True).generate("b", prefill="So 4.")


@pytest.mark.parametrize("old", [{"text": ""}, {"finish_reason": "content_filter"}, {"prompt_tokens": 200}])
def test_a_failure_in_an_old_store_is_named_offline_and_else_fetched_again(old, tmp_path, monkeypatch):
    prompts = ["a", "b " * 300]
    with serving(lambda call: "4") as server:
        earlier = model_at(server, store=tmp_path / "old")
        earlier.generate(prompts[:1])
        put = earlier._shelf.put
        monkeypatch.setattr(earlier._shelf, "put", lambda key, value: put(key, value | {"text": "?"} | old))
        earlier.generate(prompts)
        offline = model_at(server, store=tmp_path / "old", offline=True)
        for _ in range(2):
            with pytest.raises(Refused, match=r"prompt\(s\) 2. The store holds only a failure"):
                offline.generate(prompts)
        for _ in range(2):
            assert texts(model_at(server, store=tmp_path / "old").generate(prompts)) == ["4", "4"]
    assert len(server.calls) == 3


def test_a_merge_prefers_a_sample_to_an_old_failure(tmp_path, monkeypatch):
    with serving(lambda call: "4") as server:
        put = (earlier := model_at(server, store=tmp_path / "old"))._shelf.put
        monkeypatch.setattr(earlier._shelf, "put", lambda key, value: put(key, value | {"text": ""}))
        earlier.generate("q")
        model_at(server, store=tmp_path / "new").generate("q")
    assert [merge_stores([tmp_path / "new"], tmp_path / "old")["copied"] for _ in range(2)] == [1, 0]
    assert texts(model_at(server, store=tmp_path / "old", offline=True).generate("q")) == ["4"]


def test_shards_do_not_wait_for_a_failed_call(tmp_path):
    def work(rank):
        with scheduled_by(Shard(tmp_path, rank, 3, Step("all", None, once=False))), pytest.raises(Refused) as caught:
            model_at(server).generate(list("abcdef"))
        return caught.value.texts

    with serving(lambda call: completion(None) if call.text == "b" else "4") as server, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(3), timeout=60)) == [["b"]] * 3
    assert sum(call.text != "b" for call in server.calls) == 5


def test_a_servers_replies_move_the_progress_bar(monkeypatch):
    finished = []
    monkeypatch.setattr(progress._Display, "show", lambda display: finished.append(display.work.finished))
    with serving(lambda call: "4") as server:
        model_at(server).generate(list("abc"))
    assert finished == [1, 2, 3]


@either_way
@pytest.mark.parametrize("form", ["400", "length", "stop"])
def test_openai_thinking_that_spends_the_cap_is_truncated_and_choose_gets_room(form, batch):
    def answer(call):
        if (cap := call.body["max_tokens"]) > 1000:
            return "no"
        return SPENT if form == "400" else counted(completion("", form), completion_tokens=cap)

    with serving(answer, batch) as server:
        model = model_at(server, batch=batch)
        [[reply]] = model.generate("q", max_tokens=40)
        assert (reply.text, reply.truncated, reply.n_tokens) == ("", True, 40)
        assert model.choose("q", ["yes", "no"]) == [Choice("no")]


def test_gemini_refuses_log_probabilities_in_its_own_words():
    refusal = Response([{"error": {"code": 400, "message": "Logprobs is not enabled for models/gemini-2.5-pro"}}], 400)
    with serving(lambda call: refusal if "logprobs" in call.body else "no") as server:
        assert model_at(server).choose("q", ["yes", "no"]) == [Choice("no")] and len(server.calls) == 2
        with pytest.raises(CapabilityError, match="no log-probabilities"):
            model_at(server).generate("q", logprobs=True)


def test_geminis_thinking_tokens_are_paid_for(settings_file):
    settings_file("[prices]\ntoy = 0, 1000000")
    answer = counted(completion("4"), prompt_tokens=10, completion_tokens=1, total_tokens=111)
    with serving(lambda call: answer) as server:
        (model := model_at(server, max_cost=300)).generate("q")
    assert model.usage["tokens"] == take_stock(model.store)[0].dollars == 300 - model.budget.left() == 101


@either_way
@pytest.mark.parametrize("said", ["Range of top_logprobs should be [0, 5]", "logprobs of 20 is above max allowed: 5."])
def test_a_server_that_lists_only_five_tokens_still_gives_probabilities(said, batch):
    top = [{"token": "no", "logprob": math.log(0.6)}, {"token": "yes", "logprob": math.log(0.2)}]
    answer = completion("no", logprobs={"content": [top[0] | {"top_logprobs": top}]})
    with serving(lambda call: failure(400, said) if call.body["top_logprobs"] > 5 else answer, batch) as server:
        choices = model_at(server, batch=batch).choose(list("abc"), ["yes", "no"])
    assert [choice.probabilities["no"] for choice in choices] == pytest.approx([0.75] * 3)


def test_openrouters_403_for_one_prompt_lets_the_others_finish_and_another_403_does_not():
    flagged = failure(403, "Forbidden", code=403, metadata={"reasons": ["violence"], "flagged_input": "b"})
    answers = {"a": "4", "b": flagged, "c": failure(403, "Key limit exceeded")}
    with serving(lambda call: answers[call.text]) as server:
        with pytest.raises(Refused, match=r"prompt\(s\) 1\..*others are stored"):
            model_at(server, concurrency=1).generate(["b", "a"])
        with pytest.raises(MetacogError, match="Key limit"):
            model_at(server, concurrency=1).generate(["a", "c", "b"])
    assert [call.text for call in server.calls] == list("bac")


@either_way
def test_a_content_filters_400_is_a_failure_of_that_prompt_alone(batch):
    filtered = failure(400, "The response was filtered.", code="content_filter", param="prompt")
    with serving(lambda call: filtered if call.text == "b" else "4", batch) as server:
        model = model_at(server, batch=batch, concurrency=1)
        with pytest.raises(Missing, match=r"prompt\(s\) 1\..*others are stored"):
            model.generate(["b", "a"])
        assert texts(model_at(server, offline=True).generate(["a"])) == ["4"]


def test_a_prompt_that_ollama_cuts_is_refused_and_one_that_fills_its_context_is_noted():
    def answer(call):
        response = counted(completion("4"), prompt_tokens=min(len(call.text) // 3, 2048), completion_tokens=1)
        return Response(response.body | {"system_fingerprint": "fp_ollama"})

    with serving(answer) as server:
        with pytest.raises(Refused, match="Prompt 2 .*too long.*cut it to 2,048 tokens.*OLLAMA_CONTEXT_LENGTH"):
            model_at(server).generate(["word " * 1000, "word " * 3000])
        [fits], [full] = model_at(server).generate(["word " * 1000, "word " * 1500])
    assert not fits.notes and "cut the prompt" in full.notes[0] and len(server.calls) == 3


@pytest.mark.parametrize(
    "answer",
    [
        failure(404, "The model `gpt-4-0613` does not exist or you do not have access to it.", code="model_not_found"),
        failure(400, "The model `gpt-4-0613` has been decommissioned and is no longer supported."),
    ],
)
def test_a_retired_model_is_met_with_how_to_name_another(answer, monkeypatch, tmp_path):
    with serving(lambda call: answer) as server, pytest.raises(MetacogError, match="retired.*`-p model openai:NAME`"):
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        inference.run(inference.Params(model="openai:gpt-4-0613", methods="cot", out=tmp_path))
