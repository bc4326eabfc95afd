import json
import re
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from metacog_nbs.bench import suite as bench
from metacog_nbs.bench import workloads
from metacog_nbs.core.errors import MetacogError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def numbers(pattern, result):
    return [int(number.replace(",", "")) for number in re.search(pattern, result.note).groups()]


@pytest.mark.parametrize(
    ("key", "sizes", "tokens"),
    [
        ("sampling", {"n": 3}, [24, 24]),
        ("few_shot", {}, [8, 8]),
        ("few_shot", {"dtype": "int8"}, [8, 8]),
        ("lenses", {"n": 3, "baseline_samples": 1}, [24, 4]),
    ],
)
def test_both_sides_count_the_tokens_that_they_wrote(tiny, key, sizes, tokens):
    result = getattr(workloads, key)(tiny, questions=2, max_tokens=4, **sizes)
    assert numbers(r"wrote (\d+) tokens.*baseline (\d+) in", result) == tokens
    assert result.ratio == result.ours / result.baseline > 0


def test_the_baseline_reads_what_we_read(tiny):
    with workloads._contenders(tiny) as (ours, baseline):
        [[reply]] = ours.generate(["Hi"], max_tokens=1)
        [expected] = ours.read(["Hi"], [reply.text])
        found = baseline.sample_and_read("Hi", 0.0, 1, lambda text: [(0, len(text))])
    for name in ("step", "logprob", "top_logprob", "mean_logprob", "entropy", "logsumexp", "states"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-3)


def test_reading_counts_prompts_as_well_as_solutions(tiny):
    fed, scored = numbers(r"([\d,]+) tokens went.* scored ([\d,]+)", workloads.reading(tiny, solutions=3, matrix=64))
    assert fed > scored > 0


def test_int8_reading_is_held_against_the_same_tokens_in_float32(tiny):
    result = workloads.reading(tiny, solutions=3, matrix=64, dtype="int8")
    ours, theirs = numbers(r"scored ([\d,]+) tokens.*baseline ([\d,]+) in", result)
    assert ours == theirs > 0 and result.target == 2 and result.limit > 0


def test_the_baseline_of_read_memory_holds_all_the_logits(tiny):
    result = workloads.read_memory(tiny, tokens=1500)
    assert numbers(r"trace of ([\d,]+)", result) == [1500]
    assert result.baseline > 0.9 * 1500 * 49152 * 4 / 1e6 and 0 < result.ours < result.baseline


def test_replay_has_two_targets():
    verdicts = [bench._ReplayResult("s", *times, 12, 0, at_most=True).met for times in [(20, 2), (30, 2), (60, 6)]]
    assert verdicts == [True, False, False]


def test_results_are_printed_and_merged_by_key(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bench, "_api", partial(bench._api, requests=8, latency=0.02, concurrency=4))
    monkeypatch.setattr(bench, "_replay", partial(bench._replay, samples=100))
    path = tmp_path / "bench.json"
    bench.run_bench(["api"], json_path=path)
    first = json.loads(path.read_text())
    bench.run_bench(["replay"], json_path=path)
    both = json.loads(path.read_text())
    assert list(both) == ["api", "replay"] and both["api"] == first["api"]
    assert both["api"]["baseline"] == pytest.approx(4 / 0.02) and 0 < both["api"]["ratio"] < 1
    assert re.search(r"^api .*>= 0.85 +(met|missed).*^Hardware: ", capsys.readouterr().out, re.M | re.S)


def test_a_wrong_key_or_file_fails_before_any_work(tmp_path, capsys):
    with pytest.raises(MetacogError, match="Did you mean 'replay'"):
        bench.run_bench(["api", "repaly"])
    (path := tmp_path / "other.json").write_text('{"mine": 1}')
    with pytest.raises(MetacogError, match="does not hold benchmark results"):
        bench.run_bench(["api"], json_path=path)
    assert path.read_text() == '{"mine": 1}' and not capsys.readouterr().out
