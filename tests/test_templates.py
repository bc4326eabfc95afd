"""Each thing that chat templates and checkpoints do, on tiny random models."""

import pytest
from tiny import TEMPLATE, byte_tokenizer, save_tiny

from metacog_nbs import load_model
from metacog_nbs.instruct.encoding import encode_examples
from metacog_nbs.models.chat import Chat, render
from metacog_nbs.models.records import as_messages
from metacog_nbs.models.reward_formats import lay_out

pytestmark = pytest.mark.slow

RULED = [{"role": "system", "content": "Be brief."}, *as_messages("Why?")]
DATED = [
    "{{ strftime_now('%d %b %Y') }}",
    "{% if strftime_now is defined %}{% set day = strftime_now('%d %b %Y') %}{% endif %}{{ day }}",
    "{% macro head() %}{{ 'On ' + strftime_now('%d %b %Y') }}{% endmacro %}{{ head() }}",
]


@pytest.mark.parametrize("date", DATED)
def test_the_date_is_fixed_for_sampling_rewards_and_training(date):
    tokenizer = byte_tokenizer(date + TEMPLATE)
    assert "01 Jan 2025" in Chat(tokenizer).opening(as_messages("?"))
    assert "01 Jan 2025" in tokenizer.decode(lay_out("outcome", tokenizer, "?", ["Yes."]).tokens)
    assert "01 Jan 2025" in tokenizer.decode(encode_examples(tokenizer, [("?", "Yes.")], 99)[0].input_ids)


@pytest.mark.parametrize("head", ["", "\n", "  {% if true %}x{% endif %}", "{# note #}\n ", " \n{{- 'x' }}"])
def test_a_template_without_a_date_is_rendered_as_transformers_does(head):
    tokenizer = byte_tokenizer(head + TEMPLATE)
    assert render(tokenizer, RULED) == tokenizer.apply_chat_template(RULED, tokenize=False)


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + TEMPLATE,
        TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
    ],
)
def test_a_refused_or_dropped_system_message_opens_the_user_turn(template):
    assert Chat(byte_tokenizer(template)).opening(RULED) == "<s>[user]Be brief.\n\nWhy?\n[assistant]"


def test_a_dated_model_samples_chooses_and_reads(tmp_path):
    save_tiny(tmp_path / "m", template=DATED[0] + TEMPLATE)
    model = load_model(tmp_path / "m")
    assert model.generate("?", max_tokens=3)[0][0].prompt_tokens == 1 + len("01 Jan 2025[user]?\n[assistant]")
    assert model.choose("?", ["a", "b"])[0].option
    assert len(model.read("?", "abc")[0].logprob) == 3
