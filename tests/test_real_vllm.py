"""The `vllm:` back end against vLLM itself. `make test-vllm` runs this.

A start takes a minute or more, so the tests share servers where they can.
"""

import ipaddress
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch
from uuid import uuid4

import numpy as np
import psutil
import pytest
from cluster import slurm, wait_for
from huggingface_hub import hf_hub_download

from metacog_nbs import MetacogError, load_model
from metacog_nbs.cli.command import main
from metacog_nbs.data.problems import load_problems
from metacog_nbs.launch.stages import stage_module, stage_params
from metacog_nbs.thoughts.parts.traces import enforce_budget

VLLM = os.environ.get("METACOG_TEST_VLLM")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not VLLM, reason="it needs a real vLLM: run `make test-vllm`")]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = "--enforce-eager --max-model-len 2048 --kv-cache-memory-bytes 400000000"
SETTINGS = f"[model.m]\nspec = vllm:{NAME}\ndtype = float32\nbatch_size = 8\narguments = {SMALL}\n"
QUESTIONS = [problem.question for problem in load_problems("bundled", "test")[:8]]
COVERAGE = {"limit": 4, "n_samples": 8, "max_tokens": 16}
STEP_ERRORS = {"limit": 2, "max_tokens": 48, "rollouts": 1}
MARK = uuid4().hex


def servers():
    """The processes of every server that these tests started, orphans included."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if "VLLM_API_KEY" in (seen := process.environ()) and seen.get("METACOG_TEST_MARK") == MARK:
                found.append(process)
    return found


def no_server_is_left():
    wait_for(lambda: not servers(), "the server's processes to end", 60)
    return True


@pytest.fixture(scope="module", autouse=True)
def real_vllm():
    # Without the last, vLLM's workers write their titles over the environment that `servers` reads.
    with patch.dict(os.environ, METACOG_VLLM=VLLM, METACOG_TEST_MARK=MARK, SPT_NOENV="1"):
        yield
    for process in servers():
        process.kill()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The model, from a folder whose own defaults would spoil the sampling if vLLM were let to use them."""
    folder = tmp_path_factory.mktemp("opinionated")
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(hf_hub_download(NAME, name))
    defaults = {"eos_token_id": 2, "do_sample": True, "top_k": 1, "repetition_penalty": 2.0, "max_new_tokens": 3}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    model = load_model(f"vllm:{folder}", tmp_path_factory.mktemp("store"), dtype="float32", arguments=SMALL)
    yield model
    model.release()


def run(stage, model, out, **values):
    return stage_module(stage).run(stage_params(stage, given={"model": "m", "out": out} | values), {"m": model})


def flags(values):
    return [word for name, value in values.items() for word in ("-p", name, str(value))]


def replies(out):
    return [json.loads(line)["text"] for line in (out / "items.jsonl").open()]


def stored(tmp_path):
    return sum(path.read_bytes().count(b'"token_ids"') for path in tmp_path.glob("cache/store/*/*.jsonl"))


def test_replies_and_choices_are_the_local_ones(served, tmp_path):
    def work(model):
        groups = model.generate([*QUESTIONS, "Say hi."], max_tokens=32, logprobs=True)
        groups += model.generate(QUESTIONS[:4], max_tokens=24, prefill="Step 1:", stop=[".", "\n"], logprobs=True)
        groups += model.generate("Count.", max_tokens=12, prefill="1, 2,", stop=list("ABCD5"), logprobs=True)
        groups += model.generate("Count.", max_tokens=6, prefill="<think>", stop=[" "], logprobs=True)
        groups += model.generate("猫猫猫猫", max_tokens=5, chat=False, logprobs=True)
        options = ["addition", "addition and subtraction", "ratios", *map(chr, range(0x21, 0x100))]
        choices = model.choose(QUESTIONS[:2], [o for o in options if o.strip()], prefill="The skill is ")
        return [reply for [reply] in groups], choices, enforce_budget(model, QUESTIONS[:2], 8)

    local = load_model(NAME, tmp_path, dtype="float32")
    (expected, their_choices, their_budgets), (found, choices, budgets) = work(local), work(served)
    assert {reply.finish_reason for reply in found} == {"stop", "length"}
    for ours, theirs in zip(found, expected, strict=True):
        assert replace(ours, logprobs=None) == replace(theirs, logprobs=None)
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-3)
    for ours, theirs in zip(choices, their_choices, strict=True):
        assert ours.option == theirs.option and ours.probabilities == pytest.approx(theirs.probabilities, rel=2e-3)
    assert budgets == their_budgets and all(sample.forced for [sample] in budgets)


def test_samples_vary_and_the_server_listens_only_on_loopback(served):
    [samples] = served.generate("Write a poem.", n=8, temperature=1.0, max_tokens=8)
    assert len({sample.text for sample in samples}) > 4
    open_to = [c.laddr.ip for process in servers() for c in process.net_connections() if c.status == "LISTEN"]
    assert open_to and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in open_to)


def test_inference_gives_the_local_figures(served, tmp_path):
    size = {"train_limit": 4, "limit": 2, "shots": 1, "label_tokens": 12, "max_tokens": 16, "grouping": "embeddings"}
    with patch.object(served, "release"):  # the next test can use its server
        run("inference", served, tmp_path / "served", **size)
    with patch.object(served, "release"):
        run("inference", load_model(NAME, tmp_path, dtype="float32"), tmp_path / "local", **size)
    assert replies(tmp_path / "served") == replies(tmp_path / "local")


@pytest.fixture(scope="module")
def unbroken(served, tmp_path_factory):
    with patch.object(served, "release"):
        run("coverage", served, out := tmp_path_factory.mktemp("coverage"), **COVERAGE)
    return replies(out)


def test_step_errors_stops_the_server_and_reads_the_very_tokens(served, unbroken, tmp_path):
    [wild] = served.generate("Write.", n=16, temperature=1.6, max_tokens=24, logprobs=True)
    report = run("step_errors", served, tmp_path, **STEP_ERRORS)
    assert no_server_is_left()
    for item in report.items:
        assert len(item["scores"]["entropy"]) == len(item["scores"]["p_true"]) == len(item["labels"]["rollouts"]) > 0
    texts = [reply.text for reply in wild if reply.truncated]
    written = [reply.logprobs for reply in wild if reply.truncated]
    for reading, logprobs in zip(served.read(["Write."] * len(texts), texts), written, strict=True):
        np.testing.assert_allclose(reading.logprob, logprobs, atol=1e-3)
    afresh = load_model(NAME, tmp_path, dtype="float32").read(["Write."] * len(texts), texts)
    assert any(len(reading.logprob) != 24 for reading in afresh)  # so the tokenizer's own spelling would not have done


@contextmanager
def command(*arguments):
    launcher = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    launcher += "from metacog_nbs.cli.command import main; sys.exit(main(sys.argv[1:]))"
    with subprocess.Popen([sys.executable, "-c", launcher, *arguments], start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_coverage_goes_on_after_a_kill_and_after_ctrl_c(served, unbroken, tmp_path, monkeypatch, settings_file):
    served.release()
    settings_file(SETTINGS)
    arguments = ["run", "coverage", *flags(COVERAGE | {"model": "m", "out": tmp_path / "out"})]
    for blow in signal.SIGKILL, signal.SIGINT:
        with command(*arguments) as process:
            before = stored(tmp_path)
            wait_for(lambda: stored(tmp_path) > before or process.poll() is not None, "a sample", 900)  # noqa: B023
            assert len(servers()) >= 3  # the keeper, the server and its engine
            os.killpg(process.pid, blow)
            assert process.wait(120) and no_server_is_left()
    kept = stored(tmp_path)
    assert main(arguments) == 0 and no_server_is_left()
    used = json.loads((tmp_path / "out/run.json").read_text())["models"]["m"]
    assert 0 < used["replayed"] == kept == 32 - used["new"] < 32 and used["vllm_version"]
    assert replies(tmp_path / "out") == unbroken
    monkeypatch.setenv("METACOG_VLLM", "/nowhere")
    assert main(arguments) == 0


def test_a_failed_start_gives_vllms_reason(tmp_path):
    with pytest.raises(MetacogError, match=r"(?s)did not start.*max_model_len \(999999\) is greater"):
        load_model(f"vllm:{NAME}", tmp_path, arguments="--max-model-len 999999").generate("?")
    assert no_server_is_left()


def test_a_slurm_job_stops_its_server_when_warned_and_goes_on(served, tmp_path, monkeypatch, settings_file, capsys):
    served.release()
    monkeypatch.chdir(tmp_path)
    jobs = "[slurm]\ngpus = 1\ncpus = 4\nmem = 500M\n"  # one job at a time
    settings_file(SETTINGS.replace("batch_size = 8", "batch_size = 1") + jobs)
    given = flags(STEP_ERRORS | {"model": "m", "lenses": "entropy"})
    with slurm() as cluster:
        monkeypatch.setenv("SLURM_CONF", cluster.configuration)
        assert main(["run", "step_errors", *given, "--slurm", "--shards", "2"]) == 0
        chain = [line.split()[0] for line in capsys.readouterr().out.splitlines()[:4]]
        queue = lambda *more: cluster.ask("squeue", "--noheader", "--format=%i", *more).split()  # noqa: E731
        wait_for(lambda: stored(tmp_path) or not queue(), "a sample", 900)
        first, [running] = servers(), queue("--states=RUNNING")
        cluster.ask("scancel", "--signal=USR2", running)
        wait_for(lambda: not set(first) & set(servers()), "the first server to end", 60)
        wait_for(lambda: not queue(), "the queue to empty", 1800)
        tasks = [task for job in chain for task in cluster.job(job)]
    print(*(path.read_text()[-1500:] for path in Path("runs").rglob("*.out")))  # shown if the test fails
    assert len(first) >= 3 and no_server_is_left()
    assert {task["JobState"] for task in tasks} == {"COMPLETED"} and "1" in {task["Restarts"] for task in tasks}
    used = json.loads(Path("runs/step_errors/run.json").read_text())["models"]["m"]
    assert used["new"] == 0 < used["replayed"] and len(replies(Path("runs/step_errors"))) == 2
