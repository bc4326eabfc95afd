"""Each thing that chat templates and checkpoints do, on tiny random models."""

import io
import json
import shutil

import pytest
import sentencepiece
from huggingface_hub.errors import EntryNotFoundError
from peft import LoraConfig, get_peft_model
from tiny import TEMPLATE, byte_tokenizer, save_tiny

from metacog_nbs import MetacogError, load_model
from metacog_nbs.instruct import finetuning
from metacog_nbs.instruct.parts.encoding import encode_examples
from metacog_nbs.models.local.chat import Chat, render
from metacog_nbs.models.records import as_messages
from metacog_nbs.models.rewards import load_reward_model
from metacog_nbs.models.rewards.formats import lay_out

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


def test_a_default_system_prompt_gives_way_to_the_users():
    chat = Chat(byte_tokenizer("{% if messages[0].role != 'system' %}[system]Be kind.{% endif %}" + TEMPLATE))
    assert "Be kind." in chat.opening(as_messages("Why?"))
    assert chat.opening(RULED) == "<s>[system]Be brief.\n[user]Why?\n[assistant]"


def test_a_template_that_refuses_the_messages_says_why():
    with pytest.raises(MetacogError, match="refuses these messages: Roles must alternate"):
        Chat(byte_tokenizer("{{ raise_exception('Roles must alternate') }}")).opening(RULED)


def test_a_tokenizer_with_several_templates_uses_its_default():
    tokenizer = byte_tokenizer({"default": DATED[0] + TEMPLATE, "tool_use": "tools"})
    assert render(tokenizer, as_messages("?")) == "01 Jan 2025<s>[user]?\n"


def test_a_tokenizer_with_only_a_sentencepiece_file(tmp_path):
    network = save_tiny(folder := tmp_path / "m")
    network.resize_token_embeddings(400, mean_resizing=False)
    network.save_pretrained(folder)
    (folder / "tokenizer.json").unlink()
    lines, file = ["the cat sat on the mat", "a dog ran to the log", "[user] [assistant]"] * 9, io.BytesIO()
    options = {
        "vocab_size": 400,
        "byte_fallback": True,
        "hard_vocab_limit": False,
        "model_type": "bpe",
        "minloglevel": 2,
    }
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=file, **options)
    (folder / "tokenizer.model").write_bytes(file.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    model, own = load_model(folder), sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    assert model.tokenizer("the cat ran", add_special_tokens=False).input_ids == own.encode("the cat ran")
    assert model.generate("the cat", max_tokens=2)[0][0].n_tokens
    assert model.read("the cat", " sat on the mat", [[(0, 7), (7, 15)]])[0].lengths.tolist() == [2, 2]


@pytest.fixture
def adapter(tmp_path):
    """A LoRA adapter's folder, beside `base` and `merged`."""
    network = save_tiny(tmp_path / "base")
    network.name_or_path = str(tmp_path / "base")
    tuned = get_peft_model(network, LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "lora")
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    byte_tokenizer().save_pretrained(tmp_path / "merged")
    return tmp_path / "lora"


def test_an_adapter_gives_what_its_merged_weights_give(adapter):
    models = [load_model(adapter.parent / name) for name in ("lora", "merged", "base")]
    tuned, merged, base = (model.read("?", "abc")[0].logprob for model in models)
    assert tuned == pytest.approx(merged, abs=1e-4) and tuned != pytest.approx(base, abs=1e-2)


def test_an_adapter_that_does_not_fit_is_not_passed_over(adapter):
    with pytest.raises(MetacogError, match="Cannot merge the adapter .* missing adapter keys"):
        load_model(adapter).embed("abc")
    save_tiny(adapter.parent / "base", hidden_size=16)
    with pytest.raises(MetacogError, match="Cannot merge the adapter .* size mismatch"):
        load_model(adapter).generate("?")


def test_an_adapter_without_its_weights_says_so(adapter):
    (adapter / "adapter_model.safetensors").unlink()
    with pytest.raises(MetacogError, match="has no adapter_model"):
        load_model(adapter)


def test_an_adapter_is_known_by_itself_and_its_base(adapter, tmp_path):
    first = load_model(adapter).identity
    assert first["files"] == load_model(tmp_path / "base").identity["files"] != first["adapter"]["files"]
    save_tiny(tmp_path / "base", seed=1)
    assert load_model(adapter).identity != first


def test_an_adapters_own_tokenizer_wins(adapter):
    assert load_model(adapter).tokenizer.chat_template == TEMPLATE
    byte_tokenizer("own" + TEMPLATE).save_pretrained(adapter)
    assert load_model(adapter).tokenizer.chat_template == "own" + TEMPLATE


def test_a_hub_adapter_is_pinned_and_replays_without_its_files(adapter, tmp_path, monkeypatch):
    snapshot = shutil.copytree(adapter, tmp_path / ("c" * 40))

    def download(name, file, **_):
        if not (snapshot / file).exists():
            raise EntryNotFoundError(file)
        return str(snapshot / file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    model = load_model("someone/lora")
    assert model._adapter == ("someone/lora", "c" * 40) and model.source == str(tmp_path / "base")
    model._shelf.prepare()
    shutil.rmtree(snapshot)
    assert load_model("someone/lora", offline=True).identity == model.identity


@pytest.mark.parametrize(
    "change, message",
    [
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "gone"}, "needs its base model. The model 'gone'"),
        ({"base_model_name_or_path": "lora"}, "itself an adapter"),
        ({"peft_type": "PROMPT_TUNING"}, "only LoRA"),
    ],
)
def test_an_adapter_that_cannot_load_says_why(adapter, monkeypatch, change, message):
    monkeypatch.chdir(adapter.parent)
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(MetacogError, match=message):
        load_model(adapter, offline=True)


def test_an_adapter_is_not_passed_over_in_rewards_or_training(adapter, tmp_path):
    with pytest.raises(MetacogError, match="is an adapter"):
        load_reward_model(adapter, format="outcome")
    with pytest.raises(MetacogError, match="is an adapter"):
        finetuning.run(finetuning.Params(model=adapter, out=tmp_path / "out"))
