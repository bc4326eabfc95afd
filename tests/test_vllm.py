"""The `vllm:` back end, with a stand-in for the executable. `test_real_vllm.py` has the tests of the real one."""

import gc
import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from cluster import wait_for
from tiny import TEMPLATE, byte_tokenizer, save_tiny

from metacog_nbs import MetacogError, load_model
from metacog_nbs.automeco import step_errors
from metacog_nbs.automeco.parts.probe import Probe
from metacog_nbs.bench import served
from metacog_nbs.core.records import short_name
from metacog_nbs.launch.dry_run import rehearse
from metacog_nbs.launch.stages import stage_params
from metacog_nbs.models.records import Refused
from metacog_nbs.models.remote import serving

pytestmark = pytest.mark.slow

TOKENIZER = byte_tokenizer()
TOKENIZER.add_tokens(["ab"])  # so that "ab" has two spellings


def spelt(*parts):
    return [token for part in parts for token in TOKENIZER(part, add_special_tokens=False).input_ids]


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class StandIn:
    def __init__(self, folder):
        self.folder, self.command = folder, folder / "vllm"
        script = Path(__file__).with_name("stand_in_vllm.py")
        self.command.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{script}" "{folder}" "$@"\n')
        self.command.chmod(0o755)
        (folder / "events.jsonl").touch()
        self.plan("4</s>")

    def plan(self, *parts, **more):
        tokens = [(token, TOKENIZER.decode([token])) for token in spelt(*parts)]
        (self.folder / "plan.json").write_text(json.dumps({"tokens": tokens, "context": 512, "logprobs": {}} | more))

    def events(self, name):
        return [event[name] for line in (self.folder / "events.jsonl").open() if name in (event := json.loads(line))]

    def running(self):
        return [pid for pids in self.events("pids") for pid in pids if alive(pid)]

    def is_gone(self):
        assert self.events("pids")
        wait_for(lambda: not self.running(), "the server's processes to end", 30)
        return True


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    network = save_tiny(folder, generation={"eos_token_id": [2, spelt("#")[0]]})
    network.resize_token_embeddings(260, mean_resizing=False)
    network.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder, network


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    stand_in = StandIn(tmp_path)
    monkeypatch.setenv("METACOG_VLLM", str(stand_in.command))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    yield stand_in
    for pid in stand_in.running():
        os.kill(pid, signal.SIGKILL)


@pytest.fixture
def load(checkpoint, vllm):
    models = []
    yield lambda **options: models.append(load_model(f"vllm:{checkpoint[0]}", **options)) or models[-1]
    for model in models:
        model.release()


def test_one_server_gets_tokens_and_is_stopped(load, vllm, tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    vllm.plan(" 猫#never")
    model = load(arguments="--max-num-seqs=8")
    [replies] = model.generate("?", n=3, temperature=0.7, top_p=0.9, prefill="A", logprobs=True)
    assert {(r.text, r.finish_reason, r.n_tokens, len(r.logprobs), r.notes) for r in replies} == {
        ("A 猫", "stop", 5, 5, ())
    }
    bodies = vllm.events("body")
    assert {TOKENIZER.decode(body["prompt"]) for body in bodies} == {"<s>[user]?\n[assistant]A"}
    assert len({body["seed"] for body in bodies}) == 3 and (bodies[0]["temperature"], bodies[0]["top_p"]) == (0.7, 0.9)
    assert model.generate("!", max_tokens=1)[0][0].truncated
    [arguments] = map(" ".join, vllm.events("arguments"))
    for part in ("--generation-config vllm", "--host 127.0.0.1", "--dtype float32", "--max-num-seqs 8"):
        assert part in arguments
    assert "--no-enable-chunked-prefill" in arguments and len(vllm.running()) == 3
    model.release()
    assert vllm.is_gone() and not list(tmp_path.glob("cache/vllm/*"))


@pytest.mark.parametrize(
    "gpus, options, size", [("0,1", {}, 2), ("0,1,2,3,4,5,6,7", {}, 4), ("0,1", {"tensor_parallel": 1}, 1)]
)
def test_it_takes_the_gpus_that_its_heads_allow(load, vllm, monkeypatch, recwarn, gpus, options, size):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    [[reply]] = load(**options).generate("?")
    assert f"--tensor-parallel-size {size}" in " ".join(vllm.events("arguments")[0])
    assert "depend on its batch" in reply.notes[0] and "--no-enable-chunked-prefill" not in vllm.events("arguments")[0]
    assert any("4 of 8 GPUs" in str(warning.message) for warning in recwarn) == (size == 4)


def test_the_key_holds_what_changes_a_reply_and_no_port(load, vllm, checkpoint, monkeypatch):
    first = load().generate("?")
    monkeypatch.setenv("METACOG_VLLM", "/nowhere")
    same = load(tensor_parallel=2, batch_size=3, arguments="--gpu_memory_utilization .5 --enforce-eager")
    assert same.generate("?") == load(offline=True).generate("?") == first and len(vllm.events("pids")) == 1
    others = [load(arguments="--quantization fp8"), load(dtype="float16"), load(thinking=False)]
    identities = [model.identity for model in [same, load_model(checkpoint[0]), *others]]
    assert len(set(map(json.dumps, identities))) == 5
    assert same.identity.keys() == {"files", "vllm"} and not same.identity["vllm"]


def test_a_probe_fits_the_same_weights_with_or_without_vllm(load, checkpoint):
    probe = object.__new__(Probe)
    object.__setattr__(probe, "model", load().identity)
    assert probe.fits(load_model(checkpoint[0]).identity) and not probe.fits({"files": "other", "vllm": {}})


def test_a_table_does_not_show_the_whole_path():
    assert short_name("vllm:/home/ann/runs/model") == "vllm:runs/model" and short_name("vllm:a/b") == "vllm:a/b"


def test_a_failed_start_shows_the_cause_and_the_end_of_the_log(load, vllm, tmp_path):
    vllm.plan(fails=True, log="ValueError: No memory for the cache.\n" + "a frame\n" * 99 + "See above.")
    with pytest.raises(MetacogError, match=r"(?s)did not start.*No memory for the cache.*See above.*status 1") as error:
        load().generate("?")
    [log] = tmp_path.glob("cache/vllm/*")
    assert str(log) in str(error.value) and str(error.value).count("a frame") < 20 and vllm.is_gone()


def test_a_start_that_takes_too_long_is_given_up(load, vllm):
    vllm.plan(loads=600)
    with pytest.raises(MetacogError, match="start_timeout"):
        load(start_timeout=1.5).generate("?")
    assert not [pid for pids in vllm.events("pids") for pid in pids[:2] if alive(pid)]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"arguments": "--generation_config=auto"}, "cannot set --generation-config"),
        ({"arguments": "--override-generation-config.top_k 5"}, "cannot set"),
        ({"arguments": "--seed 'one"}, "No closing quotation"),
        ({"arguments": "seed 1"}, "start with a flag"),
        ({"dtype": "int8"}, "Model option dtype"),
        ({"tensor_parallel": 0}, "Model option tensor_parallel"),
    ],
)
def test_bad_options_are_named(load, options, message):
    with pytest.raises(MetacogError, match=message):
        load(**options)


def test_a_missing_executable_is_named(load, monkeypatch, tmp_path):
    monkeypatch.setenv("METACOG_VLLM", str(tmp_path / "plan.json"))
    with pytest.raises(MetacogError, match="plan.json, which is not an executable"):
        load().generate("?")
    monkeypatch.delenv("METACOG_VLLM")
    monkeypatch.setattr("shutil.which", lambda name: None)
    with pytest.raises(MetacogError, match="no `vllm` command.*METACOG_VLLM"):
        load().generate("?")


@pytest.mark.parametrize(
    "plan, message",
    [
        ({"refuses": True}, "400.*Out of range"),
        ({"dies_after": 0}, "(?s)stopped answering.*The engine is dead"),
        ({"instead": {"finish_reason": "abort"}}, "ended a reply with 'abort'"),
        ({"instead": {"token_ids": None}}, "Upgrade"),
    ],
)
def test_an_error_stops_the_server_and_stores_nothing(load, vllm, plan, message):
    vllm.plan("4</s>", **plan)
    with pytest.raises(MetacogError, match=message):
        (model := load()).generate(["a", "b"])
    assert vllm.is_gone() and not model.usage["new"]


def test_a_server_that_dies_at_work_is_replaced(load, vllm):
    vllm.plan("4</s>", dies_after=2)
    with pytest.warns(UserWarning, match="Starting it again"):
        assert [reply.text for [reply] in load(batch_size=1).generate(list("abcde"))] == ["4"] * 5
    assert (len(vllm.events("pids")), len(vllm.events("body")), len(vllm.running())) == (3, 5, 3)


def test_ctrl_c_in_a_notebook_stops_the_server(load, vllm, monkeypatch):
    def interrupt(*counts):
        raise KeyboardInterrupt

    monkeypatch.setattr("metacog_nbs.models.interface.count_job", interrupt)
    with pytest.raises(KeyboardInterrupt):
        load().generate("?")
    assert vllm.is_gone()


def test_a_forgotten_model_stops_its_server(checkpoint, vllm):
    load_model(f"vllm:{checkpoint[0]}").generate("?")
    gc.collect()
    assert vllm.is_gone()


OWNER = """
import os, signal, sys, time
from metacog_nbs.models.remote.serving import Server
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGUSR2, lambda *_: sys.exit(server.call("/version")["version"]))  # as a Slurm job ends
server = Server(os.environ["METACOG_VLLM"], ["model"], 600)
print(flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize(
    "blow, loading", [("SIGINT", 0), ("SIGTERM", 0), ("SIGKILL", 0), ("SIGUSR2", 0), ("SIGINT", 1), ("SIGKILL", 1)]
)
def test_no_signal_leaves_an_orphan(vllm, blow, loading):
    vllm.plan(loads=600 * loading)
    with subprocess.Popen([sys.executable, "-c", OWNER], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as owner:
        try:
            wait_for(lambda: vllm.running() if loading else owner.stdout.readline(), "the server", 60)
            for pid in [*vllm.running() * (blow == "SIGUSR2"), owner.pid]:  # Slurm signals all of a job's processes
                os.kill(pid, getattr(signal, blow))
            said = owner.communicate(timeout=60)[1]
        finally:
            owner.kill()
    assert vllm.is_gone() and (blow != "SIGUSR2" or said == b"0\n")


def test_a_server_that_will_not_end_or_has_lost_its_keeper_is_killed(vllm, monkeypatch):
    monkeypatch.setattr(serving, "_GRACE_SECONDS", 0.1)
    for victim, blow in [(1, signal.SIGSTOP), (0, signal.SIGKILL)]:
        server = serving.Server(str(vllm.command), ["model"], 60)
        os.kill(vllm.events("pids")[-1][victim], blow)
        server.stop()
        assert vllm.is_gone()


def test_a_long_prompt_is_named_and_a_full_context_noted(load, vllm):
    vllm.plan("x" * 50, context=40)
    with pytest.raises(Refused, match="40 tokens.*prompt 2 needs 60"):
        (model := load()).generate(["?", "?" * 40])
    [[reply]] = model.generate("?")
    assert (reply.n_tokens, reply.truncated, len(vllm.events("body"))) == (20, True, 1) and "filled" in reply.notes[0]


@pytest.mark.parametrize(
    "opening, start, calls", [("", "", 1), ("", "<think>a\nQ:</think>", 2), ("<think>\n", "a\nQ:</think>", 1)]
)
def test_a_stop_string_ends_the_answer_and_not_the_trace(load, vllm, opening, start, calls):
    vllm.plan(start + "4\nQ: next</s>")
    (model := load()).tokenizer.chat_template = TEMPLATE + opening
    [[reply]] = model.generate("?", stop=["\nQ:"], logprobs=True)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("a\nQ:" * bool(start), "4", "stop")
    assert reply.n_tokens == len(reply.logprobs) == len(start) + 4 and len(vllm.events("body")) == calls


def test_a_fifth_stop_string_counts_too(load, vllm):
    vllm.plan("4\nQ: next</s>")
    [[reply]] = load().generate("?", stop=["A", "B", "C", "D", "Q"])
    assert (reply.text, reply.finish_reason, reply.n_tokens) == ("4\n", "stop", 3)


def test_choose_shares_out_the_probability_at_each_fork(load, vllm):
    vllm.plan("x", logprobs={spelt(c)[0]: math.log(p) for c, p in {"x": 0.3, "y": 0.1, "z": 0.2}.items()})
    [choice] = (model := load()).choose("?", ["x", "xz", "yy"])
    assert choice.probabilities == pytest.approx({"x": 0.75 * 0.8, "xz": 0.75 * 0.2, "yy": 0.25})
    many = [chr(code) for code in [*range(1, 128), *range(128, 2048, 64)]]  # 157 different first bytes
    assert model.choose("?", many)[0].probabilities["x"] == pytest.approx(0.5)
    vllm.plan("x", instead={"logprobs": {"top_logprobs": [{"x": -1}]}})
    with pytest.raises(MetacogError, match="logprob_token_ids.*Upgrade"):
        model.choose("!", ["x", "y"])


def test_it_stops_the_server_and_reads_the_very_tokens(load, vllm, checkpoint):
    vllm.plan(" a", "b\n猫", "<pad>", "ab\nQ: more")
    [[reply]] = load().generate("?", prefill="S", stop=["\nQ:"])
    assert reply.text == "S ab\n猫ab"
    later = load()  # as the next job of a chain, which finds the sample in the store
    later.generate("?", prefill="S", stop=["\nQ:"])
    [reading] = later.read("?", reply.text, [[(0, 4), (5, 8)]])
    assert vllm.is_gone() and len(vllm.events("pids")) == 1
    prompt, written = spelt("<s>[user]?\n[assistant]"), spelt("S a", "b\n猫", "<pad>", "ab")
    logprobs = checkpoint[1](torch.tensor([prompt + written])).logits[0, len(prompt) - 1 :].log_softmax(1).detach()
    assert np.allclose(reading.logprob, logprobs[range(len(written)), written], atol=1e-4)
    assert reading.step.tolist() == [0, 0, 0, 0, -1, 1, 1, 1, 1, 1]
    [other] = later.read("!", reply.text)
    assert len(other.step) == len(spelt(reply.text)) == 8
    assert len(load().read("?", reply.text, [[(0, 4), (5, 8)]])[0].step) == 8  # as mere text, it has another key


def test_a_server_has_the_gpus_to_itself(load, vllm, checkpoint):
    local, first, second = load_model(checkpoint[0]), load(), load()
    local.read("?", "4")
    first.generate("a")
    second.generate("b")
    wait_for(lambda: vllm.running() == vllm.events("pids")[1], "the first server to end", 30)
    assert "network" not in vars(local)
    local.read("?", "5")
    assert vllm.is_gone()


def test_a_stage_starts_no_server_in_a_dry_run_or_a_rerun(vllm, checkpoint, tmp_path):
    vllm.plan(" a", "b\nStep 2: 4</s>")
    given = {"model": f"vllm:{checkpoint[0]}", "limit": 2, "rollouts": 1, "lenses": "entropy", "out": tmp_path / "out"}
    params = stage_params("step_errors", given=given)
    steps = rehearse("step_errors", params).steps
    assert [(step.name, step.remote) for step in steps][:2] == [("solve", False), ("read", False)]
    assert not vllm.events("pids")
    first = step_errors.run(params)
    assert [item["lengths"] for item in first.items] == [[10, 9]] * 2  # "a" and "b" are two tokens
    assert vllm.is_gone() and len(vllm.events("pids")) == 2  # to solve, and after the reading to roll out
    assert not rehearse("step_errors", params).steps
    assert step_errors.run(params).items == first.items and len(vllm.events("pids")) == 2


def test_the_benchmark_gives_one_server_the_same_work_twice(vllm, checkpoint):
    vllm.plan("123</s>")
    client, peer = served._race(str(checkpoint[0]), questions=2, n=3, tokens=5, rounds=2)
    assert "got 48 tokens" in peer.note and client.note.count("got 48 tokens") == 2 and client.baseline == peer.baseline
    assert len(vllm.events("pids")) == 1 and vllm.is_gone()
    ours = {tuple(body["prompt"]) for body in vllm.events("body") if "seed" in body}
    assert ours == {tuple(prompt) for body in vllm.events("body") if "n" in body for prompt in body["prompt"]}
