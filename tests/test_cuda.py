"""CUDA against the CPU, in float32 and in bfloat16, and memory that really runs out."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from test_local import KINDS, PROMPTS, SHARED, texts
from test_rewards import PROCESS, QUESTION, STEPS, Tiny
from tiny import byte_tokenizer, save_tiny
from transformers import BertConfig, BertModel

from metacog_nbs import MetacogError, load_model
from metacog_nbs.core.settings import resource
from metacog_nbs.instruct import finetuning
from metacog_nbs.models.local import decoding, devices, plain
from metacog_nbs.models.local.tokens import Row
from metacog_nbs.models.rewards import load_reward_model

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
WIDE = {"head_dim": 128, "num_attention_heads": 8, "max_position_embeddings": 32768}


@pytest.fixture
def load(tmp_path):
    """Loads the model saved in `tmp_path / "m"`, each time behind an empty store."""
    stores = (tmp_path / f"store{i}" for i in range(100))
    return lambda **options: load_model(tmp_path / "m", next(stores), **options)


@contextmanager
def only(megabytes):
    """Leave this process so much more of the GPU's memory. Yields the number of allocations that have failed."""
    devices.free_memory()
    allowed, before = torch.cuda.memory_reserved() + megabytes * 2**20, torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        yield lambda: torch.cuda.memory_stats()["num_ooms"] - before
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_float32_equals_the_cpu(tmp_path, load, kind, tuned):
    save_tiny(tmp_path / "m", kind)
    gpu, cpu = load(dtype="float32", tuned=tuned, batch_size=4), load(device="cpu")
    for prompts in (PROMPTS, [SHARED + prompt for prompt in PROMPTS]):
        options = {"n": 3, "temperature": 1.0, "top_p": 0.95, "max_tokens": 12, "stop": list("aeiou")}
        assert texts(gpu.generate(prompts, **options)) == texts(cpu.generate(prompts, **options))
        for ours, expected in zip(*(model.read(prompts, PROMPTS[::-1]) for model in (gpu, cpu)), strict=True):
            for name in ("logprob", "top_logprob", "mean_logprob", "entropy", "logsumexp", "states", "end_states"):
                np.testing.assert_allclose(getattr(ours, name), getattr(expected, name), atol=2e-3, err_msg=name)
        for ours, expected in zip(*(model.choose(prompts, ["ab", "ac", "z"]) for model in (gpu, cpu)), strict=True):
            assert ours.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
    assert gpu.network.device.type == "cuda"


@pytest.mark.parametrize("prefix", [0, 40])
@pytest.mark.parametrize(("kind", "path"), [(kind, decoding) for kind in KINDS[:-1]] + [(k, plain) for k in KINDS])
@torch.inference_mode()
def test_bfloat16_is_as_close_to_float32_as_transformers_own(tmp_path, monkeypatch, load, kind, path, prefix):
    monkeypatch.setattr(decoding, "_worth_sharing", lambda prefix, rows, device: prefix > 0)
    exact, half = save_tiny(tmp_path / "m", kind), load().network
    assert half.dtype is torch.bfloat16
    rows = [Row([*range(3, 3 + prefix), *range(50 + i, 55 + 4 * i)], 20 + i, 1.0, seed=[i]) for i in range(12)]
    path.sample(half, rows, lambda row: None, 5, 64)
    sequences, firsts = [row.prompt + row.tokens for row in rows], [len(row.prompt) - 1 for row in rows]

    def logprobs(logits):
        return logits.float().cpu().log_softmax(1)[range(len(logits)), [t for row in rows for t in row.tokens]]

    def naive(network):
        whole = [network(torch.tensor([tokens], device=network.device)).logits[0] for tokens in sequences]
        return logprobs(torch.cat([logits[first:-1] for logits, first in zip(whole, firsts, strict=True)]))

    spans = sorted(path.scan(half, [tokens[:-1] for tokens in sequences], firsts, False, 64), key=lambda s: s[:2])
    truth, read = naive(exact), logprobs(torch.cat([span.logits for span in spans]))
    for ours in (read, torch.tensor([logprob for row in rows for logprob in row.logprobs])):
        assert (ours - truth).abs().mean() < 1.5 * (naive(half) - truth).abs().mean()


def test_many_samples_of_a_long_prompt_share_it(tmp_path, load):
    save_tiny(tmp_path / "m")
    gpu, cpu = (load(device=d, dtype="float32").generate(SHARED * 4, 128, 1.0, 4) for d in ("cuda", "cpu"))
    assert texts(gpu) == texts(cpu) and decoding._worth_sharing(len(SHARED * 4), 128, torch.device("cuda"))


def test_no_attention_kernel_plans_for_each_shape(tmp_path, load):
    save_tiny(tmp_path / "m", **WIDE)
    torch.backends.cuda.enable_cudnn_sdp(True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for tuned in (True, False):
            load(tuned=tuned).generate(PROMPTS, max_tokens=3)
    kernels = {event.name for event in profile.events() if "_attention" in event.name}
    assert kernels and not any("cudnn" in name for name in kernels)


@pytest.mark.parametrize("tuned", [True, False])
def test_the_default_reads_and_chooses_in_bfloat16(tmp_path, load, tuned):
    save_tiny(tmp_path / "m")
    gpu, cpu = load(tuned=tuned), load(device="cpu")
    ours, expected = (model.read("Q", SHARED)[0] for model in (gpu, cpu))
    assert 0 < abs(ours.entropy - expected.entropy).mean() < 0.05 and ours.states.dtype == np.float32
    ours, expected = (model.choose("Pick", ["ab", "ac", "z"])[0].probabilities for model in (gpu, cpu))
    assert ours == pytest.approx(expected, abs=0.05)
    assert gpu.runtime == {"device": "cuda:0", "dtype": "bfloat16"}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("auto", 0.02)])
def test_embeddings_equal_the_cpus(tmp_path, load, dtype, tolerance):
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    BertModel(BertConfig(vocab_size=259, **shape)).save_pretrained(tmp_path / "m")
    byte_tokenizer(None).save_pretrained(tmp_path / "m")
    np.testing.assert_allclose(load(dtype=dtype).embed(PROMPTS), load(device="cpu").embed(PROMPTS), atol=tolerance)


@pytest.mark.parametrize("format", [*PROCESS, "outcome"])
def test_rewards_in_bfloat16(tmp_path, format):
    folder = Tiny(tmp_path, format).folder
    gpu, cpu = (load_reward_model(folder, tmp_path / d, device=d).reward([QUESTION], [STEPS]) for d in ("cuda", "cpu"))
    assert gpu != cpu and gpu == pytest.approx(cpu, abs=0.05)


@pytest.mark.parametrize("tuned", [True, False])
def test_sampling_and_reading_go_on_when_memory_runs_out(tmp_path, load, tuned):
    save_tiny(tmp_path / "m", intermediate_size=8192, **WIDE)
    free, cramped = (load(dtype="float32", tuned=tuned) for _ in range(2))
    prompts, trace = [f"{i} " + "x" * 900 for i in range(16)], SHARED * 60
    samples, [reading] = free.generate(prompts, 4, 1.0, 4), free.read("Q", trace)
    cramped.generate("Hi", max_tokens=1)
    with only(200) as failures:
        assert texts(cramped.generate(prompts, 4, 1.0, 4)) == texts(samples)
        assert (so_far := failures())
        np.testing.assert_allclose(cramped.read("Q", trace)[0].entropy, reading.entropy, atol=0.01)
        assert failures() > so_far
    with only(20), pytest.raises(MetacogError, match="runs out of memory on one prompt"):
        cramped.read("Q", SHARED * 390)


def test_weights_that_do_not_fit_and_a_gpu_that_is_not_there(tmp_path, load):
    save_tiny(tmp_path / "m", intermediate_size=400_000)
    with only(20), pytest.raises(MetacogError, match="does not fit"):
        load().generate("Hi")
    with pytest.raises(MetacogError, match="not available.*cuda:0"):
        load(device=f"cuda:{torch.cuda.device_count()}").generate("Hi")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_long_trace_never_holds_all_its_attention_scores(tmp_path, load, dtype):
    save_tiny(tmp_path / "m", **WIDE)
    model = load(dtype=dtype)
    model.read("Q", "warm")
    with only(700) as failures:  # one chunk's scores alone take 8 x 4,096 x 4,096 x 4 bytes, which is 537 MB
        model.read("Q", SHARED * 100)
        assert not failures()


@pytest.fixture
def tune(tmp_path):
    save_tiny(tmp_path / "base", template=None)
    rows = [{"instruction": f"Say {i}.", "output": "ok" + "!" * (i % 3)} for i in range(19)]
    (tmp_path / "data.json").write_text(json.dumps(rows))

    def go(out, **values):
        usual = {"model": tmp_path / "base", "dataset": tmp_path / "data.json", "out": tmp_path / out, "limit": 3}
        usual |= {"epochs": 2, "batch_size": 4, "learning_rate": 0.01, "max_tokens": 8}
        report = finetuning.run(finetuning.Params(**usual | values))
        [held] = report.results.query("metric == 'heldout_loss' and method == 'tuned'")["value"]
        kinds = {tensor.dtype for tensor in load_file(report.out / "model/model.safetensors").values()}
        return [item["loss"] for item in report.items if item["kind"] == "step"] + [held], kinds

    return go


@pytest.mark.parametrize("fsdp", [False, True])
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_training_in_bfloat16_follows_float32(tune, lora_rank, fsdp):
    launch = {"accelerate_config": str(resource("data/accelerate_fsdp.yaml"))} if fsdp else {}
    half, kinds = tune("half", lora_rank=lora_rank, gradient_checkpointing=True, **launch)
    exact, _ = tune("exact", lora_rank=lora_rank, precision="float32")
    assert kinds == {torch.bfloat16} and half[-1] < half[0] - 1
    assert half == pytest.approx(exact, abs=0.2)


def test_more_processes_than_gpus(tune):
    processes = torch.cuda.device_count() + 1
    with pytest.raises(MetacogError, match=f"{processes} processes.*GPU"):
        tune("out", processes=processes, batch_size=processes)
