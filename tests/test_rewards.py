"""Reward models on tiny random checkpoints, against naive computations that run each prefix separately."""

import json
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers, processors

from metacog_nbs import load_problems
from metacog_nbs.core.errors import CapabilityError, MetacogError
from metacog_nbs.launch.dry_run import Step
from metacog_nbs.launch.shards import work_shard
from metacog_nbs.models import rewards
from metacog_nbs.models.rewards.formats import REWARD_FORMATS, lay_out
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.sampling import coverage

pytestmark = pytest.mark.slow

load_reward_model = partial(rewards.load_reward_model, dtype="float32")  # a GPU would otherwise round to bfloat16
PROCESS = ["qwen", "math_shepherd", "rlhflow", "skywork"]
FOLDERS = {"math_shepherd": "math-shepherd-mistral-7b-prm", "rlhflow": "Llama3.1-8B-PRM-Mistral-Data"}
TEMPLATE = "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n\n{{ m.content }}<|end|>{% endfor %}"
QUESTION = "What is 2 + 3 - 1?"
STEPS = ["2 + 3 = 5 ки so far", "5 - 1\n\n= 4, 猫", "+", "It is 4."]
SYSTEM = "Please reason step by step, and put your final answer within \\boxed{}."


def make_tokenizer():
    """Bytes and a few merges. Like Llama's and Mistral's, it adds a start token unless told not to."""
    merges = [("Ð", "º"), ("Ð", "¸"), ("Ðº", "Ð¸"), ("Ġ", "ÐºÐ¸"), ("Ġ", "+"), ("Ġ", "-"), (".", "Ċ")]
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    vocab = {word: i for i, word in enumerate(words)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocab, merges=merges, bos_token="<s>", chat_template=TEMPLATE)
    tokenizer.add_tokens(["<|turn|>", "<|end|>", "<extra_0>"], special_tokens=True)
    start = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    return tokenizer


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_weights(folder, tensors, suffix, shards):
    stem, save = ("model", save_file) if suffix == "safetensors" else ("pytorch_model", torch.save)
    for old in [*folder.glob("model*"), *folder.glob("pytorch_model*")]:
        old.unlink()
    names = [f"{stem}-{i}.{suffix}" for i in range(shards)] if shards > 1 else [f"{stem}.{suffix}"]
    places = {key: names[i % shards] for i, key in enumerate(tensors)}
    for name in names:
        save({key: tensors[key] for key in tensors if places[key] == name}, folder / name)
    if shards > 1:
        (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


class Tiny:
    """A checkpoint on disk, and the modules that it was saved from."""

    def __init__(self, root, format):
        torch.manual_seed(0)
        self.format, self.folder, self.tokenizer = format, root / FOLDERS.get(format, "tiny"), make_tokenizer()
        kinds = {
            "math_shepherd": "MistralForCausalLM",
            "rlhflow": "LlamaForCausalLM",
            "outcome": "LlamaForSequenceClassification",
        }
        kind = getattr(transformers, kinds.get(format, "Qwen2ForCausalLM"))
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "max_position_embeddings": 400}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_labels": 1}
        config = kind.config_class(vocab_size=len(self.tokenizer), initializer_range=0.3, **shape, **heads)
        self.network = kind(config).eval().requires_grad_(False)
        self.network.save_pretrained(self.folder)
        self.tokenizer.save_pretrained(self.folder)
        if format == "qwen":
            self.head = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
            self.add_head("score.", "safetensors", 3, architectures=["Qwen2ForProcessRewardModel"])
        if format == "skywork":
            self.head = torch.nn.Linear(16, 1)
            self.add_head("v_head.summary.", "bin", 1, architectures=["Qwen2ForRewardModel"], model_type="qwen2_rm")

    def add_head(self, prefix, suffix, shards, **config):
        self.tensors = self.network.state_dict() | self.head.state_dict(prefix=prefix)
        write_weights(self.folder, self.tensors, suffix, shards)
        (self.folder / "remote.py").write_text("raise SystemExit('remote code ran')")
        edit_config(self.folder, auto_map={"AutoConfig": "remote.Config", "AutoModel": "remote.Model"}, **config)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def chat(self, *turns):
        return self.ids("<s>" + "".join(f"<|turn|>{role}\n\n{text}<|end|>" for role, text in turns))

    def last_reward(self, steps):
        if self.format == "qwen":
            reply = "<extra_0>".join(steps) + "<extra_0>"
            ids = self.chat(("system", SYSTEM), ("user", QUESTION), ("assistant", reply))
            return self.head(self.network.model(torch.tensor([ids]))[0][0, -2]).softmax(0)[1].item()
        if self.format == "skywork":
            ids = self.ids(f"<s>{QUESTION}\n")
            for line in "\n".join(steps).split("\n"):
                ids += self.ids(line) + self.ids("\n")
            return self.head(self.network.model(torch.tensor([ids]))[0][0, -1]).sigmoid().item()
        if self.format == "math_shepherd":
            ids = self.ids(f"<s>{QUESTION} " + "\n".join(f"Step {k + 1}: {s} ки" for k, s in enumerate(steps)))
            position, verdicts = -1, self.ids(" + -")
        else:
            texts = [f"{QUESTION} {steps[0]}", *steps[1:]]
            ids = self.chat(*(turn for text in texts for turn in [("user", text), ("assistant", "+")]))
            position, verdicts = -3, self.ids("+") + self.ids("-")
        return self.network(torch.tensor([ids])).logits[0, position, verdicts].softmax(0)[0].item()

    def naive(self, steps):
        return pytest.approx([self.last_reward(steps[: k + 1]) for k in range(len(steps))], abs=1e-5)

    def copy(self, root):
        return Path(shutil.copytree(self.folder, root / "copy"))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return {format: Tiny(tmp_path_factory.mktemp("model"), format) for format in [*PROCESS, "outcome"]}


@pytest.mark.parametrize("format", PROCESS)
def test_step_rewards_match_the_naive_computation(tiny, format):
    model = load_reward_model(tiny[format].folder)
    assert model.format == format and "network" not in vars(model)
    whole, none, short = model.score([QUESTION] * 3, [STEPS, [], STEPS[3:]])
    assert (whole, none, short) == (tiny[format].naive(STEPS), [], tiny[format].naive(STEPS[3:]))
    assert max(whole) - min(whole) > 1e-3
    assert model.reward([QUESTION], [STEPS]) == pytest.approx([sum(whole) / 4])
    assert model.usage["new"] == 2


def test_a_new_format_is_one_function_in_one_file(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from metacog_nbs.models.rewards.formats import Layout\n"
        "def joined(tokenizer, question, steps):\n"
        "    parts = [tokenizer.encode(' '.join([question, *steps[: k + 1]])) for k in range(len(steps))]\n"
        "    ends = [len(part) - 1 for part in parts]\n"
        "    return Layout(parts[-1], ends, head=(('v_head.summary', 1),), network='Qwen2Model')\n"
    )
    saved = tiny["skywork"]
    states = [saved.network.model(torch.tensor([saved.ids(text)]))[0][0, -1] for text in ("<s>Q a", "<s>Q a b")]
    expected = pytest.approx([saved.head(state).sigmoid().item() for state in states], abs=1e-5)
    with patch.dict(REWARD_FORMATS):
        REWARD_FORMATS.register()(REWARD_FORMATS.find(spec := f"{tmp_path}/mine.py:joined"))
        for format in ("joined", spec):
            assert load_reward_model(saved.folder, format=format).score(["Q"], [["a", "b"]]) == [expected]


def test_outcome_model(tiny):
    saved, model = tiny["outcome"], load_reward_model(tiny["outcome"].folder)
    ids = saved.chat(("user", QUESTION), ("assistant", "\n\n".join(STEPS)))
    expected = saved.network.score(saved.network.model(torch.tensor([ids]))[0][0, -1]).item()
    assert model.reward([QUESTION], [STEPS]) == pytest.approx([expected], abs=1e-5)
    with pytest.raises(CapabilityError, match="whole responses"):
        model.score([QUESTION], [STEPS])


@pytest.mark.parametrize("format", [*PROCESS, "outcome"])
def test_control_tokens_in_the_text_are_only_text(tiny, format):
    tokenizer = tiny[format].tokenizer
    layout = lay_out(format, tokenizer, "<s>Why <extra_0>?", ["a <extra_0> b<s>", "", "c <|end|> ки"])
    assert layout.tokens[0] == tokenizer.bos_token_id and layout.tokens.count(tokenizer.bos_token_id) == 1
    assert len(layout.positions) == (0 if format == "outcome" else 3)
    assert "a < extra_0> b< s>" in tokenizer.decode(layout.tokens)


def test_existing_markers_are_not_doubled(tiny):
    marked = ["Step 1: a\n", "**Step 2:** b", "### step 7: c, as in Step 1: a"]
    [rewards] = load_reward_model(tiny["math_shepherd"].folder).score([QUESTION], [marked])
    assert rewards == tiny["math_shepherd"].naive(["a", "b", "c, as in Step 1: a"])


@pytest.mark.parametrize("format", ["qwen", "skywork"])
@pytest.mark.parametrize(("suffix", "shards"), [("safetensors", 1), ("safetensors", 2), ("bin", 1), ("bin", 2)])
def test_heads_are_found_in_any_kind_of_file(tiny, tmp_path, format, suffix, shards):
    folder = tiny[format].copy(tmp_path)
    write_weights(folder, tiny[format].tensors, suffix, shards)
    edit_config(folder, architectures=["Unheard"])
    assert load_reward_model(folder).score([QUESTION], [STEPS[:1]]) == [tiny[format].naive(STEPS[:1])]


def test_logits_are_made_only_where_they_are_read(tiny):
    model, rows = load_reward_model(tiny["rlhflow"].folder), []
    model.network.lm_head.register_forward_hook(lambda module, inputs, output: rows.append(output.shape[1]))
    model.score([QUESTION], [STEPS])
    assert rows == [len(STEPS)]


def test_long_solutions_are_named_and_the_rest_replay_by_format(tiny):
    folder = tiny["rlhflow"].folder
    with pytest.raises(MetacogError, match=r"exceed the 400 tokens.*solution 2 needs 5\d\d\. The others"):
        load_reward_model(folder).score([QUESTION] * 3, [[], ["x" * 500], STEPS])
    replay = load_reward_model(folder, offline=True)
    assert replay.score([QUESTION], [STEPS]) == [tiny["rlhflow"].naive(STEPS)]
    assert "network" not in vars(replay) and "tokenizer" not in vars(replay)
    with pytest.raises(MetacogError, match="Offline"):
        load_reward_model(folder, offline=True, format="math_shepherd").score([QUESTION], [STEPS])


@pytest.mark.parametrize("shards", [0, 3])
def test_a_stage_names_the_questions_of_long_solutions_and_can_skip_them(tiny, tmp_path, shards):
    bad = load_problems("bundled", "test")[3:5]
    models = {"m": ScriptedModel(lambda text, seed: "x" * 500 if any(p.question in text for p in bad) else "4")}
    params = coverage.Params(model="m", limit=None, n_samples=1, reward_model=tiny["outcome"].folder, out=tmp_path)
    with pytest.raises(MetacogError, match=f"2 solution.*`-p skip {bad[0].id},{bad[1].id}`"):
        if shards:
            work_shard("coverage", params, tmp_path, 0, shards, Step("all", None, once=False), models)
        else:
            coverage.run(params, models)
    report = coverage.run(params.model_copy(update={"skip": [p.id for p in bad]}), models)
    assert len(report.items) == 38 and report.record["models"][params.reward_model]["new"] == 0


def test_an_unknown_format_comes_from_the_settings_or_the_store(tiny, tmp_path, monkeypatch):
    folder = tiny["rlhflow"].copy(tmp_path)
    with pytest.raises(MetacogError, match="Cannot tell.*`format`"):
        load_reward_model(folder)
    (tmp_path / "mine.ini").write_text(f"[model.judge]\nspec = {folder}\nformat = rlhflow\n")
    monkeypatch.setenv("METACOG_SETTINGS", str(tmp_path / "mine.ini"))
    assert load_reward_model("judge").score([QUESTION], [STEPS]) == [tiny["rlhflow"].naive(STEPS)]
    assert load_reward_model(folder, offline=True).format == "rlhflow"


def test_a_hub_model_is_read_at_its_commit(tiny, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--someone--judge", "a" * 40
    shutil.copytree(tiny["qwen"].folder, repository / "snapshots" / commit)
    edit_config(repository / "snapshots" / commit, architectures=["Unheard"])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    rewards = load_reward_model("someone/judge", revision=commit).score([QUESTION], [STEPS])
    assert rewards == [tiny["qwen"].naive(STEPS)]
    shutil.rmtree(repository)
    assert load_reward_model("someone/judge", offline=True).score([QUESTION], [STEPS]) == rewards


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"score.2.weight": torch.zeros(1, 16)}, r"no tensor score.2.weight of shape \(2, 16\)"),
        ({"score.2.bias": torch.full([2], torch.nan)}, "not a number"),
    ],
)
def test_a_wrong_head_gives_no_rewards(tiny, tmp_path, changes, message):
    folder = tiny["qwen"].copy(tmp_path)
    write_weights(folder, tiny["qwen"].tensors | changes, "safetensors", 1)
    with pytest.raises(MetacogError, match=message):
        load_reward_model(folder).score([QUESTION], [STEPS])


def test_wrong_checkpoints_are_refused(tiny, tmp_path):
    with pytest.raises(MetacogError, match="not in the skywork format"):
        load_reward_model(tiny["qwen"].folder, format="skywork").score([QUESTION], [STEPS])
    folder = tiny["outcome"].copy(tmp_path / "labels")
    tensors = load_file(folder / "model.safetensors") | {"score.weight": torch.ones(2, 16)}
    write_weights(folder, {key: tensor.clone() for key, tensor in tensors.items()}, "safetensors", 1)
    edit_config(folder, id2label={0: "a", 1: "b"}, label2id={"a": 0, "b": 1})
    with pytest.raises(MetacogError, match="2 labels"):
        load_reward_model(folder).reward([QUESTION], [STEPS])
    folder = tiny["skywork"].copy(tmp_path / "pickle")
    torch.save({"path": Path("x")}, folder / "pytorch_model.bin")
    with pytest.raises(MetacogError, match="more than weights"):
        load_reward_model(folder)


def test_bad_arguments(tiny):
    folder = tiny["qwen"].folder
    model = load_reward_model(folder)
    for call, message in [
        (lambda: model.score("q", [["a"]]), "list of questions"),
        (lambda: model.score(["q"], ["a"]), "Solution 1 needs"),
        (lambda: model.score(["q"], [[None]]), "Solution 1 needs"),
        (lambda: model.score(["q", "r"], [["a"]]), "1 lists of steps for 2"),
        (lambda: model.reward(["q"], [[]]), "no steps"),
        (lambda: model.generate("q"), "cannot write"),
        (lambda: load_reward_model(folder, format="shepherd"), "math_shepherd"),
        (lambda: load_reward_model(folder, fromat="qwen"), "Did you mean 'format'"),
        (lambda: load_reward_model("openai:gpt-4o"), "hub model or a folder"),
    ]:
        with pytest.raises(MetacogError, match=message):
            call()
