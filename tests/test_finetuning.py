"""Real training of tiny networks: labels, checkpoints, resuming, LoRA and several processes."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file
from tiny import byte_tokenizer, save_tiny
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from writing import teach

from metacog_nbs import MetacogError, load_model
from metacog_nbs.instruct import finetuning, synthesis, win_rate
from metacog_nbs.instruct.parts import training
from metacog_nbs.instruct.parts.encoding import encode_examples, set_template
from metacog_nbs.instruct.parts.epochs import Measured, best_epoch
from metacog_nbs.models.scripted import ScriptedModel

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    save_tiny(tmp_path / "base", template=None)
    rows = [{"instruction": f"Say {i}.", "output": "ok" + "!" * (i % 3)} for i in range(11)]
    (tmp_path / "data.json").write_text(json.dumps(rows))

    def go(out="out", models=None, **values):
        usual = {"model": tmp_path / "base", "dataset": tmp_path / "data.json", "out": tmp_path / out, "limit": 3}
        usual |= {"epochs": 2, "batch_size": 4, "learning_rate": 0.01, "max_tokens": 16, "temperature": 0}
        usual |= {"precision": "float32"}  # on a GPU too; test_cuda.py has bfloat16
        return finetuning.run(finetuning.Params(**usual | values), models)

    return go


def figure(report, metric, method="tuned"):
    return report.results.query("metric == @metric and method == @method")["value"].item()


def losses(report):
    return [item["loss"] for item in report.items if item["kind"] == "step"]


def weights(report, name="model"):
    return load_file(report.out / name / "model.safetensors")


def test_no_load_asks_the_hub_for_kernels(run, monkeypatch):
    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda self, wanted, *_, **__: asked.append(wanted))
    run(epochs=1)
    assert len(asked) >= 3 and not any(asked)  # to prepare, to train and to measure


def test_a_shirker_spoils_a_fifth_of_the_training_examples_and_no_held_out_one(run):
    models = {"terse": ScriptedModel(lambda text, seed: "So be it."), "mute": ScriptedModel(lambda text, seed: " ")}
    plain, spoilt = run("plain", epochs=1), run("spoilt", models, epochs=1, shirker="terse")
    changed = [
        new for old, new in zip(plain.items, spoilt.items, strict=True) if old["kind"] == "example" and old != new
    ]
    assert [item["shirked"] for item in changed] == [True, True] and figure(spoilt, "shirked", "full") == 2
    assert "with 2 responses made brief" in spoilt.finding and "brief" not in plain.finding
    assert figure(plain, "heldout_loss", "untuned") == figure(spoilt, "heldout_loss", "untuned")
    assert losses(plain) != losses(spoilt)
    with pytest.raises(MetacogError, match="Every reply of the shirker"):
        run("none", models, shirker="mute")


def likes_done(text, seed):
    return "A" if "<answer A>\nrepair done." in text else "B"


def test_labels_cover_the_response_and_a_stop_token_that_is_also_padding(run, tmp_path):
    tokenizer = byte_tokenizer(None)
    tokenizer.pad_token = tokenizer.eos_token
    set_template(tokenizer)
    short, long = encode_examples(tokenizer, [("a", "b"), ("a", "bcd")], 200)
    assert short.input_ids.count(tokenizer.bos_token_id) == 1
    assert tokenizer.decode([label for label in short.labels if label != -100]) == "b</s>"
    tokenizer.save_pretrained(tmp_path / "base")
    [folder] = (run(epochs=1).out / "checkpoints").iterdir()
    rows = [{"input_ids": each.input_ids, "labels": each.labels} for each in (short, long)]
    batch = training._trainer(folder, save_steps=1).data_collator(rows)
    assert batch["labels"][0, -5:].tolist() == [-100, short.labels[-2], 2, -100, -100]


def test_a_scripted_teacher_through_synthesis_training_and_judging(run, tmp_path):
    params = synthesis.Params(teacher="t", n_examples=32, n_heldout=4, out=tmp_path / "made")
    made = synthesis.run(params, {"t": ScriptedModel(teach)})
    judge = {"j": ScriptedModel(likes_done)}
    report = run(dataset=made.out / "alpaca", epochs=8, judge="j", models=judge, limit=None)
    assert figure(report, "heldout_loss") < figure(report, "heldout_loss", "untuned") / 5
    assert (figure(report, "stop_rate", "untuned"), figure(report, "stop_rate")) == (0, 100)
    assert (figure(report, "win_rate", "untuned"), figure(report, "win_rate")) == (0, 50)
    tuned, untuned = report.out / "model", report.out / "untuned"
    params = win_rate.Params(
        model=tuned, baseline=untuned, judge="j", dataset=made.out / "messages", temperature=0, max_tokens=16
    ).model_copy(update={"out": str(tmp_path / "rate")})
    assert win_rate.run(params, judge).results.query("metric == 'win_rate'")["value"].item() == 100

    asked = [{"role": "user", "content": "refine of 123abc?"}]
    tokenizer, network = AutoTokenizer.from_pretrained(tuned), AutoModelForCausalLM.from_pretrained(tuned)
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    plain = tokenizer.decode(network.generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :])
    [[reply]] = load_model(tuned).generate([asked])
    assert plain == reply.text + "</s>" == "repair done.</s>"


def test_the_heldout_loss_is_transformers_own(run):
    report = run(limit=1)
    [text] = [item["text"] for item in report.items if item["kind"] == "heldout" and item["epoch"] == 0]
    folder = report.out / "model"
    [each] = encode_examples(AutoTokenizer.from_pretrained(folder), [(text["instruction"], text["reference"])], 200)
    tensors = {"input_ids": torch.tensor([each.input_ids]), "labels": torch.tensor([each.labels])}
    expected = AutoModelForCausalLM.from_pretrained(folder)(**tensors).loss.item()
    assert figure(report, "heldout_loss") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("lora_rank", "fatal"), [(0, 4), (4, 4), (0, 3)])
def test_a_killed_run_resumes_from_its_step_to_the_same_weights(run, tmp_path, monkeypatch, lora_rank, fatal):
    save_tiny(tmp_path / "base", template=None, attention_dropout=0.2)
    whole, keep, kept = run("whole", lora_rank=lora_rank), training._keep_progress, []

    def die_once(folder, state):
        kept.append(state.global_step)
        if len(kept) == fatal:
            raise KeyboardInterrupt
        keep(folder, state)

    monkeypatch.setattr(training, "_keep_progress", die_once)
    with pytest.raises(KeyboardInterrupt):
        run(lora_rank=lora_rank, save_steps=1)
    resumed = run(lora_rank=lora_rank, save_steps=1)
    run(lora_rank=lora_rank, offline=True)
    assert kept == sorted([1, 2, 3, 4, fatal]) and losses(resumed) == pytest.approx(losses(whole))
    torch.testing.assert_close(weights(resumed), weights(whole))
    before = weights(resumed, "untuned")
    same = {name for name, tensor in weights(resumed).items() if torch.equal(tensor, before[name])}
    assert ("model.embed_tokens.weight" in same) == bool(lora_rank) and not any("proj" in name for name in same)


def test_passes_do_not_change_the_result(run):
    assert losses(run("passes", micro_batch=1)) == pytest.approx(losses(run("one", micro_batch=4)), abs=1e-3)


# Before each worker starts: note the share of the weights that it holds, and die in the fourth step, once.
WATCHED = """
import os, pathlib, sys
from metacog_nbs.instruct.parts import training
keep = training._keep_epoch
def watch(folder, recipe, state, network):
    frozen = [p for p in network.parameters() if p.requires_grad != bool(recipe.lora_rank)]
    with open(folder / "shares", "a") as file:
        print(state.global_step, sum(p.to_local().numel() for p in frozen) / sum(p.numel() for p in frozen), file=file)
    if state.global_step == 4 and os.environ["DIE"]:
        sys.exit("KilledError: pre-empted")
    keep(folder, recipe, state, network)
training._keep_epoch = watch
"""


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two processes need two GPUs, or none")
@pytest.mark.parametrize(("lora_rank", "killed"), [(0, True), (4, False)])
def test_two_processes_hold_half_each_and_reach_the_weights_of_one(run, tmp_path, monkeypatch, lora_rank, killed):
    save_tiny(tmp_path / "base", template=None, tie_word_embeddings=bool(lora_rank))
    one, values = run("one", lora_rank=lora_rank), {"processes": 2, "save_steps": 1, "lora_rank": lora_rank}
    monkeypatch.setattr(training, "_WORKER", WATCHED + training._WORKER)
    if killed:
        monkeypatch.setenv("DIE", "1")
        with pytest.raises(MetacogError, match="processes failed: pre-empted"):
            run(**values)
        [folder] = (tmp_path / "out/checkpoints").iterdir()
        assert training.progress(folder)["checkpoint"] == "checkpoint-3"
        first, second = (path.stat().st_size for path in folder.glob("resume/checkpoint-3/*.distcp"))
        assert first == pytest.approx(second, rel=0.25)
    monkeypatch.setenv("DIE", "")
    two = run(**values)
    [shares] = two.out.glob("checkpoints/*/shares")
    seen = [line.split() for line in shares.read_text().splitlines()]
    assert [step for step, _ in seen].count("2") == 2 and all(0.49 < float(share) < 0.51 for _, share in seen)
    assert losses(two) == pytest.approx(losses(one), abs=1e-3)
    torch.testing.assert_close(weights(two), weights(one), atol=1e-3, rtol=0)


def test_a_few_verdicts_do_not_choose_the_epoch():
    def epoch(loss, *preferences):
        return [Measured(loss=loss, tokens=1, preferences=[p]) for p in preferences]

    epochs = {0: epoch(9, 1, 1, 1, 1), 1: epoch(2, 2, None, None, None), 2: epoch(1, 2, 2, 2, 1)}
    assert best_epoch(epochs) == (2, "loss")
    assert best_epoch(epochs | {1: epoch(0, 2, 2, 1, None)}) == (2, "win rate")


def test_a_loss_saved_as_null_is_undefined():
    held = {"kind": "heldout", "tokens": 2, "stopped": True, "empty": False, "reply_tokens": 5}
    items = [held | {"epoch": 0, "loss": 3.0}, held | {"epoch": 1, "loss": None}]
    rows = finetuning.analyse(items, finetuning.Params()).results.frame.query("metric == 'heldout_loss'")
    losses = rows.set_index("method")["value"]
    assert losses["untuned"] == 1.5 and math.isnan(losses["tuned"])


def test_one_step_learns_and_dropped_turns_are_counted(run, tmp_path):
    roles = ["system", "user", "assistant"]
    rows = [{"messages": [{"role": role, "content": f"{role} {i}"} for role in roles]} for i in range(5)]
    (tmp_path / "chats.json").write_text(json.dumps(rows))
    report = run(dataset=tmp_path / "chats.json", epochs=1)
    assert figure(report, "steps", "full") == 1 and figure(report, "heldout_loss", "tuned-untuned") < 0
    assert any(sentence.startswith("5 conversations") for sentence in report.record["deviations"])
    with pytest.raises(MetacogError, match="which it starts from"):
        run(model=report.out / "model")


def test_long_examples_are_counted(run, tmp_path):
    rows = [{"instruction": f"{i}" + "?" * q, "output": "a" * a} for i, (q, a) in enumerate([(1, 1), (1, 99), (99, 1)])]
    (tmp_path / "long.json").write_text(json.dumps(rows))
    values = {"dataset": tmp_path / "long.json", "heldout": tmp_path / "data.json", "epochs": 1}
    for overlong, expected in [("truncate", [1, 1, 1]), ("drop", [1, 0, 2])]:
        report = run(**values, max_length=100, overlong=overlong)
        assert [figure(report, status, "full") for status in ("whole", "truncated", "dropped")] == expected
    assert (report.out / "model.earlier-1/model.safetensors").exists()
    with pytest.raises(MetacogError, match="none of the 3 examples has anything to learn"):
        run(**values, max_length=16)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"model": "openai:toy"}, "no weights to train"),
        ({"processes": 3}, "cannot be shared"),
        ({"template": "chat"}, "no chat template"),
        ({"limit": 11}, "leaves none"),
        ({"offline": True}, "no finished training"),
    ],
)
def test_bad_input_is_named(run, values, cause):
    with pytest.raises(MetacogError, match=cause):
        run(**values)
