"""Whatever befalls a run, finished samples stay, only calls in flight are repeated, and the table is the same."""

import errno
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from cluster import wait_for
from fake_server import HANG_UP, Response, failure, fake_server
from teaching import teach
from tiny import save_tiny

from metacog_nbs import MetacogError, load_model
from metacog_nbs.cli.command import main
from metacog_nbs.models.remote import transport
from metacog_nbs.models.upkeep import take_stock
from metacog_nbs.skills import inference
from metacog_nbs.store import shelves as store

pytestmark = pytest.mark.slow

IN_FLIGHT, CALLS = 3, 40 + 1 + 40 + 2 * 20 + 2 * 20
VALUES = {"model": "m", "train_limit": "40", "limit": "20", "methods": "random,skill"}
OUTPUTS = ("results.csv", "items.jsonl", "tables.tex")
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["metacog_nbs.skills.inference", "openai", "pytest"])


def run(folder, out="out"):
    os.environ["METACOG_SETTINGS"] = str(folder / "settings.ini")
    return inference.run(inference.Params(**VALUES, store=folder / "store", out=folder / out))


class Study:
    """One stage against a scripted server. `fault(call)` may answer in the teacher's place."""

    def __init__(self, folder):
        self.folder, self.fault, self.answered = folder, lambda call: None, []

    def __call__(self, call):
        if (response := self.fault(call)) is not None:
            return response
        self.answered.append(call.text)
        return teach(call.text, 0)

    def connect(self, server, timeout=600):
        (self.folder / "settings.ini").write_text(
            f"[model.m]\nspec = openai:toy\nbase_url = {server.url}\nconcurrency = {IN_FLIGHT}\n"
            f"max_retries = 20\ntimeout = {timeout}"
        )

    def outputs(self, out="out"):
        return [(self.folder / out / name).read_bytes() for name in OUTPUTS]

    def stored(self):
        found = (self.folder / "store/store.json").exists()
        return sum(stock.counts["records"] for stock in take_stock(self.folder / "store")) if found else 0

    def repeats(self):
        return len(self.answered) - len(set(self.answered))


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with fake_server(study := Study(tmp_path_factory.mktemp("calm"))) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("METACOG_SETTINGS", "")
        study.connect(server)
        run(study.folder)
    assert len(study.answered) == CALLS
    return study.outputs()


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setenv("METACOG_SETTINGS", str(tmp_path / "settings.ini"))
    with fake_server(study := Study(tmp_path)) as study.server:
        study.connect(study.server)
        yield study


def test_kill_9_at_twenty_seeded_moments(study, undisturbed):
    generator, stored = random.Random(0), 0
    for _ in range(20):
        due, reached = len(study.answered) + generator.randint(1, 5), threading.Event()
        study.fault = lambda call, due=due, reached=reached: (
            (len(study.answered) >= due and reached.set()) or time.sleep(0.01)
        )
        (process := PROCESSES.Process(target=run, args=[study.folder])).start()
        assert reached.wait(120)
        time.sleep(generator.uniform(0, 0.01))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        before, stored = stored, study.stored()
        assert before <= stored >= len(set(study.answered)) - IN_FLIGHT
    asked = len(study.server.calls)
    run(study.folder)
    assert study.outputs() == undisturbed and study.repeats() <= 20 * IN_FLIGHT
    assert len(study.server.calls) - asked <= CALLS - stored + IN_FLIGHT  # the last one's calls may arrive late


def opening(write):
    """A stand-in for `Path.open`, which passes whatever goes into a report's new files through `write`."""
    real = Path.open

    @contextmanager
    def watched(path):
        with real(path, "wb", buffering=0) as file:
            yield SimpleNamespace(write=lambda data: write(path, data, file.write))

    return lambda path, *more, **named: watched(path) if path.suffix == ".partial" else real(path, *more, **named)


def die_while_writing(folder, name):
    def fatal(path, data, put):
        put(data[: len(data) // 2] if name in path.name else data)
        if name in path.name:
            os.kill(os.getpid(), signal.SIGKILL)

    Path.open, VALUES["limit"] = opening(fatal), "10"
    run(folder)


def test_a_half_written_report_never_replaces_a_whole_one(study):
    run(study.folder)
    whole = {path: path.read_bytes() for path in (study.folder / "out").rglob("*.*")}
    for name in ("results.csv", "run.json"):  # the last is written last
        (process := PROCESSES.Process(target=die_while_writing, args=[study.folder, name])).start()
        process.join()
        assert process.exitcode == -signal.SIGKILL and {path: path.read_bytes() for path in whole} == whole
    run(study.folder)
    assert set((study.folder / "out").rglob("*.*")) == set(whole)


def test_torn_and_corrupt_records_are_made_again(study, undisturbed, capsys):
    run(study.folder)
    [path] = study.folder.glob("store/*/*.jsonl")
    data = bytearray(path.read_bytes()[:-20])
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    assert main(["store", "verify", "--store", str(study.folder / "store")]) == 2
    assert "1 damaged record" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="1 damaged record"):
        run(study.folder)
    assert study.outputs() == undisturbed and study.repeats() == 2


@pytest.mark.parametrize("place", ["store", "report"])
def test_a_full_disk(place, study, undisturbed, monkeypatch):
    append, room = store._Writer.append, [9000]

    def fill(data, put):
        """Write what fits, as a real disk does."""
        fits, room[0] = data[: max(room[0], 0)], room[0] - len(data)
        result = put(fits)
        if len(fits) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return result

    (study.folder / "out").mkdir()
    (study.folder / "out/results.csv").write_text("an earlier run's")
    with monkeypatch.context() as patch, pytest.raises(MetacogError, match="No space left"):
        if place == "store":
            patch.setattr(
                store._Writer, "append", lambda own, end, data: fill(data, lambda fits: append(own, end, fits))
            )
        else:
            patch.setattr(Path, "open", opening(lambda path, data, put: fill(data, put)))
        run(study.folder)
    assert study.stored() >= max(len(study.answered) - IN_FLIGHT, 30)
    left = [path for path in (study.folder / "out").rglob("*.*") if path.name != ".lock"]
    assert [path.read_text() for path in left] == ["an earlier run's"]
    run(study.folder)
    assert study.outputs() == undisturbed and study.repeats() <= IN_FLIGHT


def test_eight_writers_in_one_store(study, undisturbed):
    study.fault = lambda call: wait_for(lambda: len(study.server.calls) >= 8 * IN_FLIGHT, "all eight to be at work")
    processes = [PROCESSES.Process(target=run, args=[study.folder, f"out{i}"]) for i in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert all(study.outputs(f"out{i}") == undisturbed for i in range(8))
    [stock] = take_stock(study.folder / "store")
    assert not stock.faults and stock.counts["records"] == CALLS and len(list(stock.folder.glob("*.jsonl"))) == 8
    assert stock.counts["records"] + stock.counts["repeats"] == len(study.answered)


def test_a_server_that_fails_three_calls_in_ten(study, undisturbed, monkeypatch):
    generator, dealt, pause = random.Random(0), Counter(), transport._pause
    faults = {"429": failure(429), "500": failure(500), "reset": HANG_UP, "json": Response(b'{"choices": [{"mess')}

    def fault(call):
        if generator.random() < 0.3:
            dealt[kind := generator.choice([*faults, "hang"])] += 1
            return faults.get(kind) or time.sleep(3) or "The answer is too late."

    monkeypatch.setattr(transport, "_pause", lambda *arguments: pause(*arguments) / 1000)
    study.fault = fault
    study.connect(study.server, timeout=1)
    run(study.folder)
    assert len(dealt) == 5 and dealt.total() > 0.2 * len(study.server.calls)
    assert study.outputs() == undisturbed and study.stored() == CALLS


def test_exhausted_credit(study, undisturbed):
    study.fault = lambda call: failure(429, type="insufficient_quota") if len(study.answered) >= 110 else None
    with pytest.raises(MetacogError, match="out of credit"):
        run(study.folder)
    assert study.stored() == len(study.answered) and len(study.server.calls) <= len(study.answered) + IN_FLIGHT
    assert not (study.folder / "out/results.csv").exists()
    study.fault = lambda call: None
    run(study.folder)
    assert study.outputs() == undisturbed and not study.repeats()


@pytest.mark.parametrize("shards, blow", [(1, signal.SIGINT), (2, signal.SIGINT), (2, signal.SIGKILL)])
def test_ctrl_c_or_a_kill_ends_the_command_and_all_that_it_started(shards, blow, study, undisturbed):
    ended = threading.Event()
    study.fault = lambda call: HANG_UP if len(study.answered) >= 10 and not ended.is_set() and ended.wait(100) else None
    places = {"store": study.folder / "store", "out": study.folder / "out"}
    flags = [part for pair in (VALUES | places).items() for part in ("-p", *pair)]
    code = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += "from metacog_nbs.cli.command import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "run", "inference", *flags, "--shards", str(shards)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            wait_for(lambda: len(study.server.calls) >= len(study.answered) + IN_FLIGHT * shards >= 10, "stuck calls")
            wait_for(lambda: len(study.answered) >= 10 and study.stored() == len(study.answered), "the store")
            family = psutil.Process(process.pid).children(recursive=True)
            (os.killpg if blow == signal.SIGINT else os.kill)(process.pid, blow)
            said = process.communicate(timeout=60)[1]
        finally:
            ended.set()
            process.kill()
    if blow == signal.SIGINT:
        assert process.returncode == 130 and "run the same command" in said and "Traceback" not in said
    wait_for(lambda: not any(map(alive, family)), "the command's processes to end", 20)
    run(study.folder)
    assert study.outputs() == undisturbed and not study.repeats()


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_a_store_of_a_newer_format_is_refused_untouched(study, capsys):
    newer, other = study.folder / "store", study.folder / "other"
    for folder, version in [(newer, 2), (other, 1)]:
        folder.mkdir()
        (folder / "store.json").write_text(json.dumps({"format": version}))
    with pytest.raises(MetacogError, match="Upgrade"):
        run(study.folder)
    for words in ([], ["verify"], ["merge", str(other)]):
        assert main(["store", *words, "--store", str(newer)]) == 2
    assert main(["store", "merge", str(newer), "--store", str(other)]) == 2
    assert capsys.readouterr().err.count("Upgrade") == 4 and not study.server.calls
    assert [path.name for folder in (newer, other) for path in folder.iterdir()] == ["store.json"] * 2


def test_an_embedder_that_runs_out_of_memory_goes_on_with_smaller_batches(tmp_path):
    save_tiny(tmp_path / "tiny")
    texts, sizes, room = ["x" * i for i in range(1, 41)], [], {"tokens": 300}
    expected = load_model(tmp_path / "tiny", tmp_path / "other", dtype="float32").embed(texts)

    def allocate(_, inputs):
        sizes.append(len(inputs[0]))
        if inputs[0].numel() > room["tokens"]:
            raise RuntimeError("CUDA out of memory")

    model = load_model(tmp_path / "tiny", dtype="float32")
    model._encoder.get_input_embeddings().register_forward_pre_hook(allocate)
    assert model.embed(texts) == pytest.approx(expected, abs=1e-5)
    assert sizes == [32, 16, 16, 8, 8, 8, 4, 4] and model.usage["new"] == 40
    with pytest.raises(MetacogError, match="out of memory on one prompt"):
        model.embed(["short", "y" * 400])
    assert model.usage["new"] == 41


def test_an_embedding_is_noted_only_if_its_text_was_cut_or_its_numbers_are_rough(tmp_path):
    save_tiny(tmp_path / "tiny")
    model = load_model(tmp_path / "tiny", dtype="float32")
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.embed("x" * 511)  # with the start token, just the 512 that it can see
    assert not model.notes
    with pytest.warns(UserWarning, match="Text 2 .* first 512 tokens") as warned:
        model.embed(["a", "x" * 512, "y" * 600])
    assert len(warned) == 1 and list(model.notes.values()) == [2]
    (rough := load_model(tmp_path / "tiny", dtype="bfloat16")).embed("a")
    assert list(rough.notes) == ["Computed in bfloat16, where a result can depend on its batch."]
