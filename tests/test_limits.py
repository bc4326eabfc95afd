"""Every reader holds to the limits in the guide, in every format, and says which one a file broke."""

import gzip
import io
import json
import re
import tracemalloc
from itertools import cycle

import pyarrow
import pyarrow.parquet
import pytest
from files import DOCUMENTS, FORMATS, SMALL, TABLES, TEXTS, sound_files, table_bytes

from metacog_nbs.core import decoding
from metacog_nbs.core.decoding import MAX_BYTES, MAX_DEPTH, MAX_SMALL
from metacog_nbs.core.errors import MetacogError
from metacog_nbs.data.catalogue import locate
from metacog_nbs.data.parts import sheets
from metacog_nbs.data.tables import read_rows
from metacog_nbs.skillmix.parts.submissions import record_files

SOUND = sound_files()
LINE = 500
TOO_LONG, TOO_DEEP = f"limit of {LINE} characters", f"limit of {MAX_DEPTH} levels"


@pytest.fixture
def save(tmp_path):
    def write(name, content, size=None):
        with (path := tmp_path / name).open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.truncate(size)  # a sparse file takes no room
        return path

    return write


@pytest.fixture
def short_lines(monkeypatch):
    for module in (decoding, sheets):
        monkeypatch.setattr(module, "MAX_LINE", LINE)


def refused(read, path, limit):
    with pytest.raises(MetacogError, match=f"{re.escape(path.name)}.*{limit}"):
        read(path)


def crossed(forms):
    """The readers of tables share their decoding: one takes every format, and the others one each."""
    return [("problems", form) for form in forms] + list(zip(list(TABLES)[1:], cycle(forms)))


def nested(depth):
    return ["x"] if depth == 1 else [nested(depth - 1)]


@pytest.mark.parametrize("name", SOUND)
def test_a_file_is_read_until_it_is_too_large(save, name):
    (read, content), limit = SOUND[name], MAX_SMALL if name in SMALL else MAX_BYTES
    assert read(save(name, content))
    refused(read, save(name, content, size=limit + 1), f"limit of {limit:,} bytes")


def test_a_large_file_is_refused_before_a_run_takes_its_checksum(save):
    path = save("m_r1_answers.csv", "", size=MAX_BYTES + 1)
    refused(locate, path, "limit of")
    refused(lambda path: record_files([path.parent]), path, "limit of")


@pytest.mark.parametrize("form", ["jsonl.gz", "csv.gz", "xlsx", "parquet"])
def test_the_size_is_that_of_the_unpacked_file(save, monkeypatch, form):
    path = save(f"a.{form}", table_bytes([{"question": "x" * 1000, "answer": "1"}] * 100, form))
    monkeypatch.setattr(decoding, "MAX_BYTES", 200_000)
    assert len(read_rows(path)) == 100
    monkeypatch.setattr(decoding, "MAX_BYTES", 10_000)
    assert path.stat().st_size < 10_000
    refused(read_rows, path, "limit of 10,000 bytes")


def test_gzip_that_understates_its_size_is_refused_in_little_memory(save, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_BYTES", 2**25)
    path = save("parts.csv.gz", gzip.compress(b"a,b\n" * 2**18) * 40)
    tracemalloc.start()
    try:
        refused(read_rows, path, "limit of 33,554,432 bytes")
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv.gz"])
def test_a_long_line_is_refused_in_little_memory(save, monkeypatch, name):
    monkeypatch.setattr(decoding, "MAX_LINE", 2**21)
    content = b"a\n" + b"x" * 2**25
    path = save(name, gzip.compress(content, 1) if name.endswith(".gz") else content)
    tracemalloc.start()
    try:
        refused(read_rows, path, "line 2: longer than the limit")
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def parquet(column, **options):
    pyarrow.parquet.write_table(pyarrow.table({"a": column}), saved := io.BytesIO(), store_schema=False, **options)
    return saved.getvalue()


@pytest.mark.parametrize("shape", ["flat", "list", "struct"])
def test_parquet_that_repeats_a_text_is_refused_still_folded(save, shape):
    column = pyarrow.DictionaryArray.from_arrays([0] * 5000, ["x" * 500_000])
    if shape == "list":
        column = pyarrow.ListArray.from_arrays([0, 2500, 5000], column)
    if shape == "struct":
        column = pyarrow.StructArray.from_arrays([column], ["b"])
    refused(read_rows, save("a.parquet", parquet(column)), f"limit of {MAX_BYTES:,} bytes")


def test_parquet_counts_its_empty_cells(save, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_BYTES", 10_000)
    refused(read_rows, save("a.parquet", parquet(pyarrow.nulls(2000, "int64"))), "limit of 10,000 bytes")


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_parquet_is_measured_in_every_encoding(save, short_lines, encoding):
    options = {"use_dictionary": False, "column_encoding": encoding, "row_group_size": 1}
    assert len(read_rows(save("a.parquet", parquet(["é", "é" * LINE], **options)))) == 2
    refused(read_rows, save("a.parquet", parquet(["é", "é" * (LINE + 1)], **options)), TOO_LONG)


@pytest.mark.parametrize(("name", "form"), crossed(FORMATS))
def test_a_long_cell(save, short_lines, name, form):
    read, row = TABLES[name]
    assert read(save(f"a.{form}", table_bytes([row | {"note": "x" * (LINE - 150)}], form)))
    for long in ("x" * (LINE + 1), "x\n" * LINE):
        refused(read, save(f"a.{form}", table_bytes([row | {"note": long}], form)), TOO_LONG)


def test_a_long_line_of_short_cells_is_allowed_only_in_a_json_document(save, short_lines):
    row = {f"column {i}": "x" * 50 for i in range(20)}
    for form in ("csv", "jsonl"):
        refused(read_rows, save(f"a.{form}", table_bytes([row], form)), TOO_LONG)
    refused(read_rows, save("a.jsonl", table_bytes([{"a": "b"}, row], "jsonl")), f"line 2.*{TOO_LONG}")
    for name in ("a.json", "a.jsonl"):
        assert read_rows(save(name, json.dumps([row, row]))) == [row, row]


@pytest.mark.parametrize("name", TEXTS)
def test_a_long_line_of_text(save, short_lines, name):
    read, text = TEXTS[name]
    assert read(save(name, "x" * LINE + "\n" + text))
    refused(read, save(name, "y\n" + "x" * (LINE + 1) + "\n" + text), f"line 2.*{TOO_LONG}")


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_long_or_deep_document(save, short_lines, name):
    read, _ = DOCUMENTS[name]
    shape = '["a", %s]' if name == "list.json" else '{"a": %s}'
    refused(read, save(name, shape % json.dumps("x" * (LINE + 1))), TOO_LONG)
    for depth in (MAX_DEPTH, 100_000):
        refused(read, save(name, shape % ("[" * depth + "]" * depth)), TOO_DEEP)


@pytest.mark.parametrize(("name", "form"), crossed(["jsonl", "json", "line.json", "jsonl.gz", "parquet"]))
def test_a_deep_record(save, name, form):
    read, row = TABLES[name]
    assert read(save(f"a.{form}", table_bytes([row | {"note": nested(20 if form == "parquet" else 98)}], form)))
    refused(read, save(f"a.{form}", table_bytes([row | {"note": nested(MAX_DEPTH)}], form)), TOO_DEEP)


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 10_000])
@pytest.mark.parametrize("quote", "\"'")
@pytest.mark.parametrize("name", ["instructions", "responses", "solutions", "submissions"])
def test_a_deep_list_in_a_cell(save, name, quote, depth):
    read, row = TABLES[name]
    column = next(column for column, cell in row.items() if isinstance(cell, list))
    assert read(save("a.csv", table_bytes([row | {column: ["[" * 200 + "a", "b"]}], "csv")))
    for opening in ("[", '["a",'):
        cell = (opening + "[" * (depth - 1) + '"x"' + "]" * depth).replace('"', quote)
        for form in ("csv", "xlsx"):
            refused(read, save(f"a.{form}", table_bytes([row | {column: cell}], form)), f" 2.*{TOO_DEEP}")


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 100_000])
def test_deep_prompts(save, depth):
    read, lists, keys = SMALL["prompts.toml"][0], "[" * depth + "]" * depth, ".".join("a" * depth)
    refused(read, save("a.json", f'{{"solve": {lists}}}'), TOO_DEEP)
    for text in (f"solve = {lists}", f"{keys} = 1", f"[{keys}]", f"solve = {{{keys} = 1}}"):
        refused(read, save("a.toml", text), TOO_DEEP)
