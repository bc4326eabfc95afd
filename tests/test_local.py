import json
import shutil

import numpy as np
import pytest
import torch
from tiny import SHAPES, TEMPLATE, save_tiny

from metacog_nbs import MetacogError, load_model, score_steps
from metacog_nbs.answers.steps import join_steps
from metacog_nbs.models import progress
from metacog_nbs.models.local import attention, decoding, devices, kernels
from metacog_nbs.models.local.chat import Chat
from metacog_nbs.models.records import as_messages

SHARED = "A prefix that is long enough to stay in the trunk, shared by all of the prompts. "
PROMPTS = ["Hi", "Hi there", "A rather longer prompt, with é and 猫.", "Hi", "Z" * 150]
MISFITS = ["gpt_oss", "lfm2"]
KINDS = list(SHAPES)
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*takes the plain path")]


@pytest.fixture
def tiny(tmp_path):
    """`tiny(kind)` gives the plain network, and a function that loads it behind an empty store, on any GPU there is."""
    stores = (tmp_path / f"store{i}" for i in range(100))

    def make(kind="llama", **changes):
        network = save_tiny(tmp_path / kind, kind, **changes)
        return network, lambda **options: load_model(tmp_path / kind, next(stores), **{"dtype": "float32"} | options)

    return make


def ids(model, prompt, reply=""):
    chat = Chat(model.tokenizer)
    return chat.encode(chat.opening(as_messages(prompt), reply) + reply).input_ids


def texts(samples):
    return [[reply.text for reply in replies] for replies in samples]


@pytest.mark.parametrize("prefix", ["", SHARED])
@pytest.mark.parametrize("kind, changes", [(kind, {}) for kind in KINDS] + [("mistral", {"sliding_window": 8})])
def test_greedy_equals_transformers(tiny, kind, changes, prefix):
    network, load = tiny(kind, **changes)
    model, prompts = load(batch_size=2), [prefix + prompt for prompt in PROMPTS]
    for prompt, [reply] in zip(prompts, model.generate(prompts, max_tokens=12, logprobs=True), strict=True):
        start = torch.tensor([ids(model, prompt)])
        output = network.generate(start, max_new_tokens=12, output_logits=True, return_dict_in_generate=True)
        tokens = output.sequences[0, start.shape[1] :].tolist()
        assert reply.text == model.tokenizer.decode(tokens, skip_special_tokens=True)
        assert reply.n_tokens == len(tokens)
        expected = [logits[0].log_softmax(0)[token] for logits, token in zip(output.logits, tokens, strict=True)]
        assert np.allclose(reply.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_check_passes_the_models_that_fit_and_names_the_others_once(tiny, kind, dtype, recwarn):
    model = tiny(kind)[1](dtype=dtype)
    for prompt in ("Hi", "Bye"):
        model.generate(prompt, max_tokens=2)
        model.release()
    assert sum("takes the plain path" in str(warning.message) for warning in recwarn) == (kind in MISFITS)


@pytest.mark.parametrize("kind", ["qwen3_moe", *MISFITS])
def test_experts_and_misfits_get_the_fast_weights(tiny, kind, monkeypatch):
    monkeypatch.setattr(kernels, "_packing_wins", lambda: True)
    network, load = tiny(kind)
    packed, tokens = load(device="cpu").network, torch.arange(5, 40)[None]
    assert [name for name, weight in packed.named_parameters() if "proj" in name and "bias" not in name] == []
    assert torch.allclose(packed(tokens).logits, network(tokens).logits, atol=1e-4)


def test_rules_that_change_with_the_length_are_left_to_the_model(tiny):
    factors = {"short_factor": [1.0] * 4, "long_factor": [5.0] * 4, "original_max_position_embeddings": 64}
    rope = {"rope_type": "longrope", "rope_theta": 10000.0, **factors}
    network, load = tiny("phi3", rope_parameters=rope, original_max_position_embeddings=64)
    model = load()
    for prompt, reading in zip(["Hi", "Z" * 150], model.read(["Hi", "Z" * 150], ["a", "a"]), strict=True):
        expected = network(torch.tensor([ids(model, prompt, "a")])).logits[0, -2].logsumexp(0).item()
        assert reading.logsumexp == pytest.approx([expected], abs=1e-4)
    [[alone]] = load().generate(["Hi"], max_tokens=8, logprobs=True)
    [[in_company], _] = load().generate(["Hi", "Z" * 150], max_tokens=8, logprobs=True)
    assert in_company.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "qwen2_moe", "lfm2"])
def test_int8_logits_are_the_same_to_the_last_bit_in_any_batch(tiny, kind):
    _, load = tiny(kind)

    def logits(prompts, **options):
        model, seen = load(dtype="int8", **options), set()
        model.network.register_forward_hook(
            lambda _, __, output: seen.update(row.numpy().tobytes() for row in output.logits.flatten(0, 1))
        )
        samples = model.generate(prompts, n=2, temperature=1.0, max_tokens=12, stop=list("aeiouAEIOU"))
        assert not model.notes
        return texts(samples), seen

    prompts = [SHARED + prompt for prompt in PROMPTS]
    together, alone, few = logits(prompts), logits(prompts[2:3], batch_size=1), logits(prompts[::-1], batch_size=3)
    assert together[0][2:3] == alone[0] and together[0] == few[0][::-1]
    assert alone[1] < together[1] == few[1]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "granite", "phi", "gpt_oss"])
def test_int8_is_near_float32_and_stored_apart(tiny, kind):
    _, load = tiny(kind)
    small, full = load(dtype="int8"), load()
    found, expected = (model.read("Q", "A reply of some length.")[0].logprob for model in (small, full))
    assert 0 < np.median(np.abs(found - expected)) < 0.1 * expected.std()
    assert small.identity == full.identity | {"dtype": "int8"}
    assert small.runtime == {"device": "cpu", "dtype": "int8", "processor": torch.backends.cpu.get_cpu_capability()}


def test_int8_is_refused_on_a_gpu(tiny):
    with pytest.raises(MetacogError, match="int8 runs on the CPU"):
        tiny()[1](dtype="int8", device="cuda").generate("Hi")


@pytest.mark.parametrize(
    "settings, package",
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 4}, "gptqmodel"),
        ({"quant_method": "awq", "bits": 4}, "gptqmodel"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"quant_method": "a-new-method"}, "transformers"),
    ],
)
def test_a_quantised_checkpoint_names_what_to_install(tiny, tmp_path, settings, package):
    _, load = tiny()
    path = tmp_path / "llama" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))
    with pytest.raises(MetacogError, match=f"quantised with.*pip install.*{package}"):
        load().generate("Hi")


@pytest.mark.parametrize("tuned", [True, False])
def test_progress_moves_before_any_reply_ends(tiny, tuned, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    model = tiny()[1](tuned=tuned)
    model.generate(PROMPTS[:2], max_tokens=10)
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("generate")]
    shares = [int(line.split()[1].rstrip("%:")) for line in lines]
    assert shares == sorted(shares) and shares[-1] == 100 and lines[-1].endswith("about 00:00 left")
    assert len({share for share, line in zip(shares, lines, strict=True) if "0/2 done" in line}) > 5
    assert "tokens/s written" in lines[-1]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_samples_do_not_depend_on_their_batch(tiny, kind):
    _, load = tiny(kind)
    prompts = [SHARED + prompt for prompt in PROMPTS]
    options = {"temperature": 1.0, "top_p": 0.95, "max_tokens": 30, "stop": list("aeiouAEIOU")}
    together = load().generate(prompts, n=5, **options)
    assert len({reply.n_tokens for replies in together for reply in replies}) > 5  # so slots were moved and refilled
    assert texts(load(batch_size=3).generate(prompts[::-1], n=5, **options))[::-1] == texts(together)
    assert texts(load(tuned=False).generate(prompts, n=5, **options)) == texts(together)
    assert texts(load().generate(prompts[2], n=2, **options)) == [texts(together)[2][:2]]
    assert texts(load().generate(prompts, n=5, seed=1, **options)) != texts(together)


@pytest.mark.parametrize("tuned", [True, False])
def test_the_checkpoints_own_decoding_options_are_not_inherited(tiny, tuned):
    _, load = tiny()
    clean = texts(load(tuned=tuned).generate(["Hi"], n=3, temperature=1.5, max_tokens=20))
    _, load = tiny(generation={"do_sample": True, "top_k": 1, "repetition_penalty": 5.0})
    assert texts(load(tuned=tuned).generate(["Hi"], n=3, temperature=1.5, max_tokens=20)) == clean


def test_a_prompt_and_a_shared_prefix_are_computed_once(tiny):
    model, computed = tiny()[1](), []
    model.network.get_input_embeddings().register_forward_hook(lambda _, args, __: computed.append(args[0].numel()))
    samples = model.generate([SHARED + "a", SHARED + "b"], n=10, temperature=1.0, max_tokens=6, stop=list("abcdefgh"))
    written = sum(reply.n_tokens for replies in samples for reply in replies)
    assert sum(computed) == len(ids(model, SHARED + "a")) + len("b\n[assistant]") - 2 + written


def test_exactly_one_start_token(tiny):
    for template in (TEMPLATE, None):
        model = tiny("llama" if template else "gpt2", template=template)[1]()
        assert ids(model, "hi").count(1) == 1
        assert model.generate("hi", max_tokens=1)[0][0].prompt_tokens == len(ids(model, "hi"))
    assert len(ids(model, "hi")) == 3  # a base model gets the bare text


def test_a_template_that_opens_the_thinking(tiny):
    model = tiny(template=TEMPLATE.replace("[assistant]", "[assistant]<think>"))[1]()
    [[reply]] = model.generate("hi", max_tokens=8)
    assert reply.truncated and reply.text == "" and reply.reasoning
    assert model.generate("hi", max_tokens=1, prefill="So")[0][0].text.startswith("So")


def test_a_stop_string_over_several_tokens(tiny):
    model = tiny()[1]()
    [[greedy]] = model.generate("Hi", max_tokens=60)
    stop = next(greedy.text[i : i + 2] for i in range(2, 50) if greedy.text[i : i + 2].isascii())
    [[cut]] = model.generate("Hi", max_tokens=60, stop=stop)
    assert (cut.text, cut.finish_reason) == (greedy.text.partition(stop)[0], "stop") and cut.n_tokens < 60


def test_out_of_memory_halves_the_batch_and_keeps_the_samples(tiny, monkeypatch):
    _, load = tiny()
    expected, sample, batches = load().generate(PROMPTS, n=4, temperature=1.0, max_tokens=8), decoding.sample, []

    def hungry(network, rows, finished, batch, chunk):
        batches.append(batch)
        sample(network, rows if batch <= 4 else rows[:1], finished, batch, chunk)
        if batch > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(decoding, "sample", hungry)
    model = load()
    assert model.generate(PROMPTS, n=4, temperature=1.0, max_tokens=8) == expected
    assert batches == [16, 8, 4] and model.usage["new"] == 16


def test_a_prompt_beyond_the_context_is_named_and_the_rest_are_kept(tiny):
    model = tiny("gpt2")[1]()
    with pytest.raises(MetacogError, match="512 tokens.*prompt 2 needs 6"):
        model.generate(["Hi", "x" * 600], max_tokens=4)
    assert model.usage["new"] == 1
    [[reply]] = model.generate("y" * 491, max_tokens=100)
    assert reply.truncated and (reply.prompt_tokens, reply.n_tokens) == (510, 2)


@pytest.mark.parametrize("kind", KINDS)
def test_reading_equals_one_naive_pass(tiny, kind):
    network, load = tiny(kind)
    model, steps = load(), join_steps(["Étape 1: 猫 + 猫", "x" * 300, "So 🙂"])
    others = ["b" * 400, "c" * 90]  # these push the passage across a chunk's end
    reading = model.read(["A", "B", "Q?"], [*others, steps.text], [[(0, 400)], [(0, 90)], steps.spans])[2]
    tokens, first = ids(model, "Q?", steps.text), len(ids(model, "Q?"))
    with torch.no_grad():
        output = network(torch.tensor([tokens]), output_hidden_states=True)
    logits, states = output.logits[0, first - 1 : -1], torch.stack(output.hidden_states, 2)[0]
    logprobs = logits.log_softmax(1)
    expected = {
        "logprob": logprobs[range(len(logits)), tokens[first:]],
        "top_logprob": logprobs.amax(1),
        "mean_logprob": logprobs.mean(1),
        "entropy": -(logprobs.exp() * logprobs).sum(1),
        "logsumexp": logits.logsumexp(1),
    }
    for name, values in expected.items():
        assert np.allclose(getattr(reading, name), values, atol=1e-4), name
    for step, text in enumerate(steps.texts):
        places = first + np.flatnonzero(reading.step == step)
        assert model.tokenizer.decode([tokens[place] for place in places]) == text
        assert np.allclose(reading.states[step], states[places - 1].mean(0), atol=1e-3)
        assert np.allclose(reading.end_states[step], states[places[-1]], atol=1e-3)


def test_batching_changes_no_score_and_a_new_lens_needs_no_pass(tiny):
    _, load = tiny("gpt2")
    steps, batched = join_steps(["Hi", "there"]), load()
    batched.read(["Q", "Q", "a longer one" * 9], [steps.text, steps.text + "!", "y" * 99], [steps.spans] * 3)
    assert np.allclose(score_steps(batched, "Q", steps.texts), score_steps(load(), "Q", steps.texts), atol=1e-4)
    own = score_steps(batched, "Q", steps.texts, [lambda reading: reading.lengths])
    assert own.iloc[:, 0].tolist() == [2, 5] and batched.usage["new"] == 3


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_choose_shares_probability_at_each_fork(tiny, kind):
    network, load = tiny(kind)
    model = load()
    [choice] = model.choose("Pick", ["ab", "ac", "zzz"], prefill="It is ")

    def share(before, one, other):
        logits = network(torch.tensor([ids(model, "Pick", before)])).logits[0, -1].detach()
        return logits[model.tokenizer.convert_tokens_to_ids([one, other])].softmax(0)[0].item()

    a, b = share("It is ", "a", "z"), share("It is a", "b", "c")
    assert choice.probabilities == pytest.approx({"ab": a * b, "ac": a * (1 - b), "zzz": 1 - a}, abs=1e-4)


def test_a_folder_is_known_by_its_weights(tmp_path):
    save_tiny(tmp_path / "a")
    first = load_model(tmp_path / "a").generate("Hi", max_tokens=5)
    shutil.copytree(tmp_path / "a", tmp_path / "moved")
    moved = load_model(tmp_path / "moved", offline=True)
    assert moved.generate("Hi", max_tokens=5) == first and "network" not in vars(moved)
    save_tiny(tmp_path / "a", seed=1)
    with pytest.raises(MetacogError, match="Offline"):
        load_model(tmp_path / "a", offline=True).generate("Hi", max_tokens=5)


def test_bfloat16_runs_and_is_stored_apart(tiny):
    _, load = tiny()
    half = load(dtype="bfloat16")
    assert half.identity != load().identity
    assert len(half.generate([SHARED + "a", SHARED + "b"], n=2, temperature=1.0, max_tokens=4)[1]) == 2
    assert np.allclose(half.read("Q", "abc")[0].entropy, load().read("Q", "abc")[0].entropy, atol=0.3)


def test_large_attention_scores_are_not_rounded_to_bfloat16():
    torch.manual_seed(0)
    device = devices.pick_device()
    query, cache = torch.randn(3, 4, 16, device=device).bfloat16(), torch.randn(2, 2, 40, 16, device=device).bfloat16()
    query[..., 0], cache[0, ..., 0] = 64, 64  # every score gains 1,024, which a softmax should not notice
    own, mask = cache[:, None, :, 30:].repeat(1, 3, 1, 1, 1), query.new_zeros(40)
    half = attention._attend_rows(query, cache[:, :, :30], own, mask, attention._Rule(0.25))
    exact = attention._attend_rows(
        query.float(), cache[:, :, :30].float(), own.float(), mask.float(), attention._Rule(0.25)
    )
    assert (half - exact).abs().max() < 0.02


@pytest.mark.parametrize("prefix", ["", SHARED])
def test_bundled_segments_equal_separate_ones(tiny, monkeypatch, prefix):
    _, load = tiny()
    prompts, found = [prefix + prompt for prompt in [*PROMPTS, "Y" * 300, "Y" * 200 + "X" * 200]], []
    for bundled in (False, True):
        monkeypatch.setattr(attention, "_worth_bundling", lambda segments, query, on=bundled: on and bool(segments))
        samples = load(batch_size=8).generate(prompts, n=3, temperature=1.0, max_tokens=10, stop=list("aeiouAEIOU"))
        found.append((texts(samples), [reading.end_states for reading in load().read(prompts, ["Yes"] * 7)]))
    assert found[0][0] == found[1][0] and np.allclose(found[0][1], found[1][1], atol=1e-4)


@pytest.mark.parametrize("device", ["cuda:99", "cpu:x", "gpu"])
def test_a_device_that_is_not_there(device):
    with pytest.raises(MetacogError, match="not available. This machine has"):
        devices.pick_device(device)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_cuda_equals_cpu(tiny):
    _, load = tiny()
    prompts = [SHARED + prompt for prompt in PROMPTS]
    gpu, cpu = (load(device=d, dtype="float32").generate(prompts, 3, 1.0, 12) for d in ("cuda", "cpu"))
    assert texts(gpu) == texts(cpu)
