"""Every reader of a user's file, a sound input for each, and the formats in which a table can be saved."""

import csv
import gzip
import io
import json
import os
import zipfile
from unittest import mock

import openpyxl
import pyarrow
import pyarrow.parquet

from metacog_nbs.answers.steps import join_steps
from metacog_nbs.automeco.parts.probe import _NUMBERS, Probe
from metacog_nbs.automeco.parts.score_files import read_scores
from metacog_nbs.automeco.parts.solutions import Solution, read_solutions
from metacog_nbs.core.prompts import load_prompts
from metacog_nbs.core.records import Problem
from metacog_nbs.core.settings import settings
from metacog_nbs.data.instructions import load_instructions
from metacog_nbs.data.problems import load_problems
from metacog_nbs.data.responses import read_responses
from metacog_nbs.instruct.parts.annotations import read_records
from metacog_nbs.instruct.parts.lists import read_list
from metacog_nbs.skillmix.parts.parrots import read_corpus
from metacog_nbs.skillmix.parts.submissions import read_submissions
from metacog_nbs.skillmix.parts.tasks import load_skills, load_topics
from metacog_nbs.skills.parts.repository import Repository, read_labels


def _settings(path):
    with mock.patch.dict(os.environ, METACOG_SETTINGS=str(path)):
        return settings()


def _prompts(path):
    return load_prompts({"solve": "{question}"}, path)


TABLES = {
    "problems": (load_problems, {"id": "a", "question": "How many?", "answer": "7"}),
    "instructions": (load_instructions, {"messages": ["Say it.", "It."]}),
    "responses": (
        lambda path, **how: read_responses([path], **how),
        {"id": "a", "responses": ["4", "5"], "verdicts": ["1", "0"]},
    ),
    "solutions": (read_solutions, {"problem": "How many?", "steps": ["One.", "Two."], "label": "1"}),
    "scores": (
        lambda path, **how: read_scores(path, [Solution(Problem("a", "Q", ""), "", join_steps(["1", "2"]))], **how),
        {"id": "a", "scores": ["0.5", "1"]},
    ),
    "list": (read_list, {"skill": "baking", "definition": "Bread.", "weight": "0.5"}),
    "skills": (
        lambda path, **how: load_skills(str(path), **how),
        {"skill": "pun", "definition": "A joke.", "example": "So."},
    ),
    "topics": (lambda path, **how: load_topics(str(path), **how), {"topic": "Sewing"}),
    "corpus": (read_corpus, {"text": "One. Two."}),
    "submissions": (
        lambda path, **how: read_submissions([path], **how),
        {"skills": ["pun"], "topic": "Sewing", "answer": "Sew."},
    ),
    "annotations": (
        lambda path, **how: read_records(path, "m", **how),
        {"instruction": "Say it.", "output_1": "It.", "output_2": "No.", "preference": "1.5"},
    ),
}
_PROBE = {"model": {}, "questions": [], "bias": 0.5, "numbers": dict.fromkeys(_NUMBERS, 1.5), "layers": {"1": [1, 2]}}
DOCUMENTS = {
    "repository.json": (Repository.load, {"format": 1, "skills": {"sums": [{"question": "1 + 1?", "answer": "2"}]}}),
    "labels.json": (lambda path: read_labels([path]), {"question2skill": {"1 + 1?": ["sums"]}}),
    "probe.json": (Probe.load, {"format": 1, **_PROBE}),
    "list.json": (read_list, ["baking", "sewing"]),
}
TEXTS = {
    "list.txt": (read_list, "1. baking\n2. sewing\n"),
    "topics.txt": (lambda path: load_topics(str(path)), "Sewing\nBaking\n"),
    "corpus.txt": (read_corpus, "One. Two.\n"),
}
SMALL = {
    "prompts.toml": (_prompts, "solve = 'Do: {question}'\n[gsm8k]\nsolve = '{question}'\n"),
    "prompts.json": (_prompts, '{"solve": "Do: {question}"}'),
    "settings.ini": (_settings, "[paths]\ncache = here\n"),
}
FORMATS = ["jsonl", "json", "line.json", "csv", "tsv", "xlsx", "parquet", "jsonl.gz", "csv.gz"]


def _grid(rows):
    return [list(rows[0]), *([v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in rows)]


def _workbook(rows):
    book, saved, fixed = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for number, cells in enumerate(_grid(rows), 1):
        for column, cell in enumerate(cells, 1):
            book.active.cell(number, column, cell).data_type = "s"
    book.save(saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(fixed, "w") as target:  # the same bytes at any time of day
        for name in source.namelist():
            if name != "docProps/core.xml":
                target.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)
    return fixed.getvalue()


def table_bytes(rows, form, encoding="utf-8", newline="\n"):
    """`rows` as the content of a file whose name ends in `form`."""
    if form.endswith(".gz"):
        return gzip.compress(table_bytes(rows, form.removesuffix(".gz"), encoding, newline), mtime=0)
    if form == "xlsx":
        return _workbook(rows)
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), saved := io.BytesIO())
        return saved.getvalue()
    if form in ("csv", "tsv"):
        csv.writer(lines := io.StringIO(), delimiter="," if form == "csv" else "\t", lineterminator="\n").writerows(
            _grid(rows)
        )
        text = lines.getvalue()
    elif form == "jsonl":
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    else:
        text = json.dumps(rows, indent=1 if form == "json" else None, ensure_ascii=form != "json")
    return text.replace("\n", newline).encode(encoding)


def sound_files():
    """For each reader in each format: a file's name, the reader, and content that it accepts."""
    files = {
        f"{name}.{form}": (read, table_bytes([row], form)) for name, (read, row) in TABLES.items() for form in FORMATS
    }
    files |= {f"whole-{name}": (read, json.dumps(value).encode()) for name, (read, value) in DOCUMENTS.items()}
    return files | {name: (read, text.encode()) for name, (read, text) in (TEXTS | SMALL).items()}
