"""The client against a real OpenAI-compatible server."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from metacog_nbs.core.errors import CapabilityError
from metacog_nbs.models.loading import load_model

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fetch_weights():
    try:
        hf_hub_download(NAME, "model.safetensors", local_files_only=True)
    except FileNotFoundError:
        snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "*.safetensors"])


def wait_for(port, process, log):
    deadline = time.monotonic() + 180
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
            return
        time.sleep(0.2)
    pytest.fail(f"transformers serve did not start:\n{log.read_text()[-2000:]}")


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    fetch_weights()
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    log = tmp_path_factory.mktemp("serve") / "log.txt"
    command = [Path(sys.executable).with_name("transformers"), "serve", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--device", "cpu", "--dtype", "float32"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with (
        log.open("w") as output,
        psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment) as process,
    ):
        try:
            wait_for(port, process, log)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


@pytest.fixture
def model(address):
    # This server samples only if the checkpoint, or the request, says so.
    sampling = {"generation_config": '{"do_sample": true}'}
    model = load_model(f"openai:{NAME}", base_url=address, max_retries=1, extra_body=sampling)
    yield model
    model.release()


def test_samples_are_all_made_capped_and_replayed(model):
    [replies] = model.generate(["Tell me a long story."], n=3, temperature=1.5, max_tokens=4)
    assert [(reply.n_tokens, reply.truncated, reply.notes) for reply in replies] == [(4, True, ())] * 3
    assert len({reply.text for reply in replies}) > 1 and replies[0].prompt_tokens > 5
    assert model.generate(["Tell me a long story."], n=3, temperature=1.5, max_tokens=4) == [replies]
    assert model.usage["new"] == 3


def test_bare_text_is_continued_up_to_a_stop_string(model):
    [[reply]] = model.generate(["1, 2, 3, 4,"], max_tokens=12, chat=False, stop=["6"])
    assert (reply.text.strip(), reply.finish_reason) == ("5,", "stop")


def test_ignored_logprobs_are_a_capability_error(model):
    with pytest.raises(CapabilityError, match="log-probabilities"):
        model.generate(["Hi"], max_tokens=2, logprobs=True)
