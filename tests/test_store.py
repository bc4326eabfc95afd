import json
import shutil
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from metacog_nbs.core.errors import MetacogError
from metacog_nbs.models.interface import Model
from metacog_nbs.models.records import Reply, Request
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.store import shelves
from metacog_nbs.store.shelves import FORMAT, Shelf, stored_models


def shelf(store):
    return Shelf(store, "toy", {"revision": "1"})


def counting(store, name="counting"):
    numbers = count()
    model = ScriptedModel(lambda text, seed: str(next(numbers)), name, store)
    model.can_prefill = True
    return model


def texts(replies):
    return [reply.text for group in replies for reply in group]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


HALF_A_RECORD = """
import sys
from pathlib import Path
from metacog_nbs.store.shelves import Shelf, _line

shelf = Shelf(Path(sys.argv[1]), "toy", {"revision": "1"})
for i in range(20):
    shelf.put(f"killed:{i}", {"text": str(i)})
shelf._writer.append(".jsonl", _line("killed:20", {"text": "20"})[:50])
print("half-way", flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_whole_records_of_two_writers_survive_when_one_is_killed_mid_record(tmp_path):
    survivor = shelf(tmp_path)
    command = [sys.executable, "-c", HALF_A_RECORD, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as killed:
        survivor.put("kept:0", {"text": "0"})
        assert killed.stdout.readline() == "half-way\n"
        survivor.put("kept:1", {"text": "1"})
        killed.kill()
    survivor.put("kept:2", {"text": "2"})
    whole = [f"killed:{i}" for i in range(20)] + [f"kept:{i}" for i in range(3)]
    for reader in (survivor, shelf(tmp_path)):
        assert reader.get([*whole, "killed:20"]) == {key: {"text": key.partition(":")[2]} for key in whole}
    survivor.put("killed:20", {"text": "again"})
    assert shelf(tmp_path).get(["killed:20"]) == {"killed:20": {"text": "again"}}


def test_threads_share_a_shelf(tmp_path):
    shared, values = shelf(tmp_path), {f"a:{i}": {"text": f"é\n\u2028{i}" * 500} for i in range(50)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(shared.put, values, values.values()))
    assert shelf(tmp_path).get(values) == values


@pytest.mark.parametrize(
    "damage",
    [lambda line: line.replace(b'"text":"1"', b'"text":"7"'), lambda line: b"\x00\xff" * 9, lambda line: line[:40]],
)
def test_a_corrupt_line_is_made_again_and_its_neighbours_are_kept(tmp_path, damage):
    counting(tmp_path).generate("q", n=3)
    [path] = tmp_path.glob("*/*.jsonl")
    first, second, third = path.read_bytes().splitlines()
    path.write_bytes(b"\n".join([first, damage(second), third, b""]))
    with pytest.warns(UserWarning, match="1 damaged"):
        assert texts(ScriptedModel(lambda *_: "new", "counting", tmp_path).generate("q", n=3)) == ["0", "new", "2"]


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes()[::-1]),
    ],
)
def test_damaged_arrays_are_a_miss_and_their_replacement_is_found(tmp_path, damage):
    shelf(tmp_path).put("a:0", {"state": np.zeros(3)})
    damage(*tmp_path.glob("*/*.bin"))
    assert shelf(tmp_path).get(["a:0"]) == {}
    shelf(tmp_path).put("a:0", {"state": np.ones(3, dtype=np.float32)})
    state = shelf(tmp_path).get(["a:0"])["a:0"]["state"]
    assert (state.tolist(), state.dtype) == ([1, 1, 1], np.float32)


@pytest.mark.parametrize("where", ["marker", "record"])
def test_a_newer_format_is_refused_untouched(tmp_path, where):
    counting(tmp_path).generate("q")
    if where == "marker":
        (tmp_path / "store.json").write_text(json.dumps({"format": FORMAT + 1}))
    else:
        body = b'"format":%d,"key":"a:0","value":{}}' % (FORMAT + 1)
        next(tmp_path.glob("*/model.json")).with_name("later.jsonl").write_bytes(
            b'{"crc":"%08x",%s\n' % (zlib.crc32(body), body)
        )
    before = contents(tmp_path)
    with pytest.raises(MetacogError, match=f"format {FORMAT + 1}.*Upgrade"):
        counting(tmp_path).generate("another")
    assert contents(tmp_path) == before


def test_a_store_that_is_a_file_or_has_a_damaged_marker_is_named(tmp_path):
    (tmp_path / "store.json").write_text("{")
    for store, cause in [(tmp_path, "damaged"), (tmp_path / "store.json", "is a file")]:
        with pytest.raises(MetacogError, match=cause):
            counting(store).generate("q")


OPTIONS = {
    "temperature": 0.8,
    "max_tokens": 5,
    "seed": 1,
    "top_p": 0.9,
    "stop": ["x"],
    "prefill": " ",
    "logprobs": True,
    "chat": False,
}


def test_the_key_holds_the_model_the_messages_and_every_decoding_option(tmp_path):
    assert {"messages", *OPTIONS} == {field.name for field in fields(Request)}
    for new in (len(OPTIONS) + 2, 0):
        model = counting(tmp_path)
        model.generate(["q", [{"role": "system", "content": "q"}]])
        for name, value in OPTIONS.items():
            model.generate("q", **{name: value})
        assert model.usage["new"] == new
    other = counting(tmp_path, "other")
    other.generate("q")
    assert other.usage["new"] == 1


def test_other_spellings_of_a_request_share_its_key(tmp_path):
    model = counting(tmp_path)
    model.generate(["q", "q"], temperature=1, stop="x")
    model.generate([[{"content": "q", "role": "user"}]], temperature=1.0, max_tokens=np.int64(256), stop=("x",))
    assert model.usage["new"] == 1


def test_five_samples_after_three_cost_two(tmp_path):
    model = counting(tmp_path)
    assert texts(model.generate("q", n=3)) == list("012")
    assert texts(model.generate("q", n=5)) == list("01234")
    assert (model.usage["new"], model.usage["replayed"]) == (5, 3)


def test_an_offline_miss_is_an_error_and_writes_nothing(tmp_path):
    model = counting(tmp_path)
    model.generate("q", n=2)
    model.offline, before = True, contents(tmp_path)
    assert texts(model.generate("q", n=2)) == ["0", "1"]
    with pytest.raises(MetacogError, match="lacks 1 of the 3"):
        model.generate("q", n=3)
    assert contents(tmp_path) == before


class Archived(Model):
    """The model whose results are in fixtures/store_format_1. Users' stores look like that: never regenerate it."""

    identity = {"kind": "fixture", "revision": "1"}
    can_prefill = True


def test_a_store_of_the_first_format_still_replays(tmp_path):
    store = shutil.copytree(Path(__file__).parent / "fixtures" / "store_format_1", tmp_path / "store")
    model = Archived("archived", store, offline=True)
    assert stored_models(store) == [{"name": "archived", "identity": model.identity}]
    assert texts(model.generate(["What is 2 + 2?"], n=2)) == ["4", "Four."]
    talk = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Half of £1?"}]
    assert model.generate([talk], **OPTIONS) == [
        [Reply(" 50p", "length", 2, 9, "Halve it.", [-0.5, -0.25], ("A note.",))]
    ]
    assert model.embed(["sums"]).tolist() == [[0, 1]]
    [reading] = model.read(["What is 2 + 2?"], ["4"])
    assert (reading.logprob.tolist(), reading.states.shape, reading.vocabulary) == ([-0.5], (1, 2, 3), 7)


def test_a_record_that_changes_after_it_was_read_is_a_miss(tmp_path):
    shelf = Shelf(tmp_path, "m", {})
    shelf.put("a:0", {"text": "17"})
    assert shelf.get(["a:0"])
    [path] = tmp_path.glob("*/*.jsonl")
    path.write_bytes(path.read_bytes().replace(b'"17"', b'"18"'))
    with pytest.warns(UserWarning, match="1 damaged"):
        assert shelf.get(["a:0"]) == {}


def test_a_record_written_after_a_cut_is_found(tmp_path):
    shelf = Shelf(tmp_path, "m", {})
    shelf.put("a:0", {"text": "cut"})
    [path] = tmp_path.glob("*/*.jsonl")
    path.write_bytes(path.read_bytes()[:30])
    shelf.put("b:0", {"text": "whole"})
    with pytest.warns(UserWarning, match="damaged"):
        assert Shelf(tmp_path, "m", {}).get(["a:0", "b:0"]) == {"b:0": {"text": "whole"}}


@pytest.fixture
def indexed(tmp_path, monkeypatch):
    """Eleven records, of which the first eight are in the index. Gives their file and values."""
    monkeypatch.setattr(shelves, "_BLOCK", 4)
    writer, values = shelf(tmp_path), {f"a:{i:02}": {"text": f"reply {i:02}"} for i in range(11)}
    for key, value in values.items():
        writer.put(key, value)
    return next(tmp_path.glob("*/*.jsonl")), values


def test_opening_a_shelf_reads_only_what_its_index_lacks(tmp_path, indexed, monkeypatch):
    sound, read = shelves._sound, []
    monkeypatch.setattr(shelves, "_sound", lambda line, path: read.append(json.loads(line)["key"]) or sound(line, path))
    assert shelf(tmp_path).get(["a:02", "absent"]) == {"a:02": {"text": "reply 02"}}
    assert read == ["a:07", "a:08", "a:09", "a:10", "a:02"]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-5], lambda data: data[:9] + b"?" + data[10:], lambda data: b"\0" * 99],
)
def test_a_damaged_index_costs_no_record(tmp_path, indexed, damage):
    path, values = indexed[0].with_suffix(".idx"), indexed[1]
    path.write_bytes(damage(path.read_bytes()))
    assert shelf(tmp_path).get(values) == values


@pytest.mark.parametrize("order", [[1, 0, *range(2, 11)], range(1, 11), range(3), [*range(6), 8, 7, 6, 9, 10]])
def test_records_that_have_moved_since_they_were_indexed_are_found(tmp_path, indexed, order):
    path, values = indexed
    lines, keys = path.read_bytes().splitlines(keepends=True), list(values)
    path.write_bytes(b"".join(lines[i] for i in order))
    assert shelf(tmp_path).get(values) == {keys[i]: values[keys[i]] for i in order}


def test_the_first_record_of_a_key_is_preferred_however_the_index_grows(tmp_path, indexed):
    both = shelf(tmp_path)
    for number in range(9):
        both.put("b:0", {"number": number})
        assert both.get(["b:0"]) == {"b:0": {"number": 0}}
    assert shelf(tmp_path).get(["b:0"], lambda key, value: value["number"] > 5) == {"b:0": {"number": 6}}
