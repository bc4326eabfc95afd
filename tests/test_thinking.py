"""The thinking switch, and stop strings around a trace: local, served and in a stage."""

import json

import pytest
from batch_server import BatchServer
from fake_server import Response, completion, failure, fake_server
from tiny import TEMPLATE, byte_tokenizer, save_tiny

from metacog_nbs import MetacogError, load_model
from metacog_nbs.answers.thinking import find_stop, split_thinking
from metacog_nbs.cli.command import main
from metacog_nbs.instruct.parts.encoding import encode_examples
from metacog_nbs.launch.dry_run import Step, rehearse
from metacog_nbs.launch.shards import work_shard
from metacog_nbs.models.interface import answer_briefly
from metacog_nbs.models.local.chat import Chat
from metacog_nbs.models.local.tokens import Row
from metacog_nbs.models.records import as_messages
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.sampling import coverage
from metacog_nbs.skills import inference
from metacog_nbs.skills.labelling import label_questions
from metacog_nbs.stage.ledger import Ledger
from metacog_nbs.thoughts import thoughtology
from metacog_nbs.thoughts.parts.traces import enforce_budget

pytestmark = pytest.mark.slow

SWITCHED = TEMPLATE + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
INVITED = "{% if thinking %}Think first.{% endif %}" + TEMPLATE
OPENED = TEMPLATE.replace("[assistant]", "[assistant]<think>\n")
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>"
    "{{ m.content }}{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
MARKS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"]
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
TURN = "<|end|><|start|>assistant"
TRACE = "Two\nQ: and two"


@pytest.fixture
def local(tmp_path, monkeypatch):
    """A tiny model that writes `script(prompt)` in place of its random tokens. `prompts` lists what it was given."""
    accept = Row.accept

    def make(template, script="", **options):
        network = save_tiny(tmp_path / "m")
        network.resize_token_embeddings(259 + len(MARKS), mean_resizing=False)
        network.save_pretrained(tmp_path / "m")
        tokenizer = byte_tokenizer(template)
        tokenizer.add_tokens(MARKS, special_tokens=True)
        tokenizer.save_pretrained(tmp_path / "m")
        model = load_model(tmp_path / "m", **options)
        model.prompts = []
        monkeypatch.setattr(Row, "accept", accept)
        assert model.network  # checked against the plain path before the script takes over

        def scripted(row, token, logprob):
            prompt = tokenizer.decode(row.prompt)
            model.prompts += [prompt] * (not row.tokens)
            text = script(prompt) if callable(script) else script
            accept(row, tokenizer(text + "</s>", add_special_tokens=False).input_ids[len(row.tokens)], logprob)

        monkeypatch.setattr(Row, "accept", scripted)
        return model

    return make


@pytest.mark.parametrize(
    "text, start, kept",
    [
        ("a\nb", 0, "a"),
        ("a\nb\nc", 2, "a\nb"),
        ("<think>a\nb", 0, "<think>a\nb"),
        ("a\nb</think>\n\nc\nd", 0, "a\nb</think>\n\nc"),
        ("<think>a</think>\n\n", 0, "<think>a</think>\n\n"),
        ("a\n<think>b", 0, "a"),
    ],
)
def test_where_a_reply_stops(text, start, kept):
    assert text[: find_stop(text, ["\n"], start)] == kept


def test_response_tags_after_a_trace_are_dropped():
    assert split_thinking("<think>hm</think><response>It is 4.</response>") == ("hm", "It is 4.")


@pytest.mark.parametrize(
    "template, thinking, reply, expected",
    [
        (SWITCHED, None, "", "<s>[user]?\n[assistant]"),
        (SWITCHED, True, "", "<s>[user]?\n[assistant]"),
        (SWITCHED, False, "So", "<s>[user]?\n[assistant]<think></think>So"),
        (INVITED, None, "", "<s>[user]?\n[assistant]"),
        (INVITED, True, "", "Think first.<s>[user]?\n[assistant]"),
        (OPENED, True, "", "<s>[user]?\n[assistant]<think>\n"),
        (OPENED, False, "", "<s>[user]?\n[assistant]<think>\n</think>\n\n"),
        (OPENED, None, "So", "<s>[user]?\n[assistant]<think>\n</think>\n\nSo"),
        (OPENED, True, "<think>hm", "<s>[user]?\n[assistant]<think>hm"),
        (TEMPLATE, False, "", "<s>[user]?\n[assistant]"),
        (CHANNELS, True, "", f"<|start|>user<|message|>?{TURN}"),
        (CHANNELS, False, "", f"<|start|>user<|message|>?{TURN}{FINAL}"),
        (CHANNELS, None, "So", f"<|start|>user<|message|>?{TURN}{FINAL}So"),
        (CHANNELS, True, "<think>\nhm\n</think>\n\nSo", f"<|start|>user<|message|>?{TURN}{ANALYSIS}hm{TURN}{FINAL}So"),
    ],
)
def test_what_the_model_is_given(template, thinking, reply, expected):
    chat = Chat(byte_tokenizer(template), thinking)
    assert chat.opening(as_messages("?"), reply) + chat.native(reply) == expected


@pytest.mark.parametrize("thinking", [None, True])
@pytest.mark.parametrize(
    "template, start",
    [
        (SWITCHED, f"<think>{TRACE}</think>\n\n"),
        (OPENED, f"{TRACE}</think>\n\n"),
        (CHANNELS, ANALYSIS + TRACE + TURN + FINAL),
    ],
)
def test_a_stop_string_ends_the_answer_and_not_the_trace(local, template, start, thinking):
    model = local(template, start + "4\nQ: next", thinking=thinking)
    [[reply]] = model.generate("?", stop=["\nQ:", "\n\n"])
    assert (reply.reasoning, reply.text, reply.finish_reason) == (TRACE, "4", "stop") and not model.notes
    assert reply.n_tokens == len(model.tokenizer(start + "4\nQ:", add_special_tokens=False).input_ids)
    [[cut]] = model.generate("?", stop=["\nQ:"], max_tokens=18)
    assert cut.reasoning.startswith("Two\nQ:") and (cut.text, cut.truncated) == ("", True)


def test_a_trace_cut_between_channels_has_no_answer(local):
    model = local(CHANNELS, f"{ANALYSIS}hm{TURN}{FINAL}4")
    for cap in range(12, 31):
        [[reply]] = model.generate("?", max_tokens=cap)
        assert (reply.reasoning, reply.text) == ("hm", "")


def test_a_base_model_stops_at_its_templates_end_of_turn(local):
    [[reply]] = local(TEMPLATE.replace("\n", "<|end|>\n"), "4<|end|>[user]And then?").generate("?")
    assert (reply.text, reply.finish_reason, reply.n_tokens) == ("4", "stop", 2)


def test_channels_are_read_and_trained_on_as_the_model_writes_them(local):
    model = local(CHANNELS)
    [reading] = model.read("?", "<think>hm</think>So 4", [[(7, 9), (17, 21)]])
    assert reading.lengths.tolist() == [2, 4] and reading.step[-4:].tolist() == [1] * 4
    [example] = encode_examples(model.tokenizer, [("?", "4")], 99)
    assert model.tokenizer.decode(example.input_ids).endswith(f"{TURN}{FINAL}4<|return|>")


def test_choose_has_thinking_off(local):
    chances = [local(SWITCHED, thinking=t).choose("?", ["a", "b"])[0].probabilities for t in (None, True, False)]
    closed = local(TEMPLATE.replace("[assistant]", "[assistant]<think></think>"))
    assert chances == [pytest.approx(closed.choose("?", ["a", "b"])[0].probabilities)] * 3


def test_a_switch_that_does_nothing_is_not_silent(local):
    with pytest.raises(MetacogError, match="cannot be told to think"):
        local(TEMPLATE, thinking=True).generate("?")
    for thinking, script, note in [(True, "4", "has none"), (False, "<think>hm</think>4", "has some")]:
        model = local(SWITCHED, script, thinking=thinking)
        with pytest.warns(UserWarning, match=note):
            model.generate("?", n=2)
        assert list(model.notes.values()) == [2]


def test_a_stored_trace_that_a_stop_string_cut_is_pointed_out():
    with pytest.warns(UserWarning, match="ended in its thinking"):
        ScriptedModel(lambda text, seed: "<think>Two").generate("?", stop=["\nQ:"])


def test_the_switch_is_in_the_identity_only_when_set(local, settings_file):
    settings_file("[model.quiet]\nspec = openai:toy\nthinking = false")
    assert load_model("quiet").identity == load_model("openai:toy").identity | {"thinking": False}
    assert "thinking" not in load_model("openai:toy").identity
    plain = local(SWITCHED).identity
    assert list(plain) == ["files"]
    assert [local(SWITCHED, thinking=t).identity for t in (True, False)] == [
        plain | {"thinking": t} for t in (True, False)
    ]


@pytest.mark.parametrize(
    "template, start, end",
    [(SWITCHED, "<think>", "</think>"), (OPENED, "", "</think>"), (CHANNELS, ANALYSIS, TURN + FINAL)],
)
def test_a_budget_closes_the_trace_and_forces_an_answer(local, template, start, end):
    model = local(template, lambda text: " 7" if text.endswith("is") else f"{start}{'x' * 30}{end}9", thinking=True)
    [[tight]], [[ample]] = (enforce_budget(model, ["?"], budget) for budget in (20, 99))
    assert (tight.reply, tight.forced, set(tight.thought)) == ("The answer is 7", True, {"x"})
    assert (ample.thought, ample.reply, ample.forced) == ("x" * 30, "9", False)
    assert model.prompts[1].count(start or "<think>") == model.prompts[1].count(end) == 1


def served(server, **options):
    return load_model("openai:toy", base_url=server.url, **options)


def thinker(call, form="field"):
    """Thinks unless it is switched off and, like vLLM, applies stop strings to all that it writes."""
    body = call.body
    if body.get("chat_template_kwargs", {}).get("enable_thinking") is False or body.get("reasoning_effort") == "none":
        return completion("The answer is 4.")
    text = f"{TRACE}</think>\n\n4\nQ: next"
    for stop in body.get("stop", []):
        text = text.partition(stop)[0]
    thought, _, answer = text.partition("</think>")
    return completion(answer or None, reasoning=thought) if form == "field" else completion(form + text)


@pytest.mark.parametrize(
    "field, message",
    [
        ("chat_template_kwargs", "Unrecognized request argument supplied: chat_template_kwargs"),
        ("reasoning_effort", "body.reasoning_effort: Input should be 'low', 'medium' or 'high'"),
        ("reasoning_effort", '"toy" does not support thinking'),
    ],
)
def test_a_refused_switch_is_dropped_and_the_other_serves(field, message):
    with fake_server(lambda call: failure(400, message) if field in call.body else thinker(call)) as server:
        on, off = (served(server, thinking=thinking).generate("?")[0][0] for thinking in (True, False))
    assert (on.reasoning, off.reasoning, off.notes) == (TRACE, "", ()) and len(server.calls) == 4


def hidden(call):
    usage = {"completion_tokens": 10, "completion_tokens_details": {"reasoning_tokens": 9}}
    return Response(completion("4").body | {"usage": usage})


@pytest.mark.parametrize("handler", [lambda call: completion("4", reasoning="hm"), lambda call: "hm</think>4", hidden])
def test_a_server_that_ignores_off_stops_the_run(handler):
    with fake_server(handler) as server:
        with pytest.raises(MetacogError, match="still thinks"):
            (model := served(server, thinking=False)).generate("?")
        assert not model.usage["new"]
        (model := served(server, thinking=True)).generate("?")
        assert not model.notes


def test_the_users_own_fields_win_and_are_never_dropped():
    extra = {"reasoning_effort": "high", "chat_template_kwargs": {"style": "terse"}}
    with fake_server(thinker) as server:
        served(server, thinking=True, extra_body=extra).generate("?")
    assert server.calls[0].body["reasoning_effort"] == "high"
    assert server.calls[0].body["chat_template_kwargs"] == {"enable_thinking": True, "thinking": True, "style": "terse"}
    refusal = failure(400, "Unknown: reasoning_effort")
    with fake_server(lambda call: refusal) as server, pytest.raises(MetacogError, match="reasoning_effort"):
        served(server, thinking=True, extra_body=extra).generate("?")


@pytest.mark.parametrize("form, thinking", [("field", None), ("<think>", None), ("field", True), ("", True)])
def test_a_server_gets_no_stop_string_for_a_model_that_thinks(form, thinking):
    with fake_server(lambda call: thinker(call, form)) as server:
        samples = served(server, thinking=thinking, concurrency=1).generate(["a", "b"], stop=["\nQ:", "\n\n"])
    assert [(reply.reasoning, reply.text.strip()) for [reply] in samples] == [(TRACE, "4")] * 2
    assert ["stop" in call.body for call in server.calls] == [True] * (thinking is None) + [False, False]
    assert not {"reasoning_effort", "chat_template_kwargs"} & server.calls[0].body.keys() or thinking


def test_a_batch_whose_traces_were_stopped_is_ordered_again():
    with fake_server(handler := BatchServer(thinker)) as server:
        samples = served(server, batch=True, poll_seconds=0.001).generate(["a", "b"], stop=["\nQ:"])
    assert [(reply.reasoning, reply.text.strip()) for [reply] in samples] == [(TRACE, "4")] * 2
    assert len(handler.batches) == 2


def test_a_trace_that_ends_by_itself_is_not_asked_for_without_end():
    with fake_server(lambda call: "<think>hm") as server, pytest.warns(UserWarning):
        assert served(server).generate("?", stop=["\nQ:"])[0][0].text == ""
    assert len(server.calls) == 2


def test_a_truncated_trace_with_no_tag_is_not_an_answer():
    with fake_server(lambda call: completion(TRACE, "length")) as server:
        [[reply]] = served(server, thinking=True).generate("?", stop=["\nQ:"])
    assert (reply.reasoning, reply.text, reply.truncated) == (TRACE, "", True)


@pytest.fixture
def server(settings_file):
    with fake_server(thinker) as running:
        settings_file(f"[model.toy]\nspec = openai:toy\nbase_url = {running.url}\nprefill = true")
        yield running


def test_the_parameter_reaches_the_models_under_study_and_no_judge(server):
    ledger = Ledger(
        inference.Params(model="toy", teacher="openai:t", judge="openai:j", embedder="openai:e", thinking="false")
    )
    assert [ledger.model(f"openai:{name}").thinking for name in "tje"] == [False, None, None]
    assert (ledger.model("toy").thinking, ledger.judge("toy").thinking) == (False, None)
    assert Ledger(coverage.Params(against="toy", thinking=True)).model("toy").thinking is True
    with pytest.raises(MetacogError, match="Load it with thinking=True"):
        Ledger(coverage.Params(model="toy", thinking=True), {"toy": load_model("toy")}).model("toy")


@pytest.mark.parametrize("thinking", [None, True, False])
def test_a_model_that_is_to_think_gets_no_lead_in(server, tmp_path, thinking):
    values = {"model": "toy", "thinking": thinking, "out": tmp_path / "out"}
    inference.run(inference.Params(methods="cot", limit=2, **values))
    label_questions(load_model("toy", thinking=thinking), ["What is 2 + 2?"])
    assert any("continue_final_message" in call.body for call in server.calls) == (not thinking)


def test_shards_dry_runs_and_the_command_line_share_the_switch(server, tmp_path):
    params = thoughtology.Params(model="toy", thinking=True, limit=1, n_samples=1, out=tmp_path / "out")
    assert rehearse("thoughtology", params).lines
    work_shard("thoughtology", params, tmp_path, 0, 1, Step("the rest", None, once=False))
    assert ["reasoning_effort" in call.body for call in server.calls] == [True, True, False]  # the judge comes last
    assert not rehearse("thoughtology", params).lines
    assert rehearse("thoughtology", params.model_copy(update={"thinking": None})).lines
    given = {"model": "toy", "thinking": "true", "limit": "1", "n_samples": "1", "offline": "true", "out": params.out}
    assert not main(["run", "thoughtology", *(word for pair in given.items() for word in ("-p", *pair))])
    models = json.loads((tmp_path / "out" / "run.json").read_text())["models"]
    assert {name: account.get("thinking") for name, account in models.items()} == {"toy": True, "toy as judge": None}


def test_no_budget_is_enforced_with_thinking_off(server, tmp_path):
    report = thoughtology.run(thoughtology.Params(model="toy", thinking=False, judge_limit=0, out=tmp_path / "out"))
    assert "No budget was enforced, since thinking is off." in report.record["deviations"]


def slow_thinker(call):
    """Needs 600 tokens, and 6,000 for a hard question."""
    if call.body["max_tokens"] < (6000 if "hard" in call.text else 600) and "easy" not in call.text:
        return completion(None, "length", reasoning="hm")
    return completion('{"skill": "halving", "reason": "It halves."}', reasoning="hm")


def test_a_label_gets_room_when_thinking_used_its_cap():
    with fake_server(slow_thinker) as server:
        model = load_model("openai:toy", base_url=server.url)
        labels = label_questions(model, ["An easy one?", "Half of 4?"], max_tokens=12)
        assert [(label.skill, label.attempts) for label in labels] == [("halving", 1)] * 2 and not model.notes
        assert [call.body["max_tokens"] for call in server.calls] == [12, 12, 12 + 4096]
        with pytest.warns(UserWarning, match="Thinking left too little room"):
            assert not label_questions(model, ["A hard one?"], max_tokens=12)[0].skill
        assert model.notes.total() == 3


def test_a_store_with_only_the_cut_reply_still_replays_offline():
    with fake_server(slow_thinker) as server:
        cut = load_model("openai:toy", base_url=server.url).generate(["?"], 1, 0.0, 12)
    with pytest.warns(UserWarning, match="Thinking left too little room"):
        assert answer_briefly(load_model("openai:toy", base_url=server.url, offline=True), ["?"], 1, 0.0, 12, 0) == cut
