"""Seeded properties of extraction, step splitting, the readers and the store.

METACOG_EXAMPLES=50 tries fifty times as many examples.
"""

import json
import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from files import DOCUMENTS, FORMATS, TABLES, sound_files, table_bytes
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from metacog_nbs.answers.extraction import Found, find_answer
from metacog_nbs.answers.steps import join_steps, split_steps
from metacog_nbs.core.errors import MetacogError
from metacog_nbs.data.gold import _ABSENT
from metacog_nbs.data.problems import load_problems
from metacog_nbs.store.shelves import Shelf

pytestmark = pytest.mark.slow


def seeded(examples):
    count = examples * int(os.environ.get("METACOG_EXAMPLES", 1))
    return settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def made_of(pieces, most=12):
    return st.lists(pieces if isinstance(pieces, st.SearchStrategy) else st.sampled_from(pieces), max_size=most).map(
        "".join
    )


# Extraction

GOLDS = [None, "7", "7 cm", "B", "east", "1, 2", "x+1", "4:30"]
PROSE = [
    "So ",
    "we add ",
    "12",
    "3.5",
    " apples",
    " and ",
    ". ",
    ", ",
    "\n",
    "\n\n",
    " = ",
    "$x$",
    "(A) ",
    "**9**",
    "é",
]
MARKS = ["\\boxed{", "\\boxed ", "\\fbox{", "{", "}", "\\", "$", "$$", "\\(", "\\)", "\\[", "\\]", "(", ")", "*", "**"]
MARKS += [
    "The answer is ",
    "Final answer: ",
    "#### ",
    "\nA:",
    "\nQuestion:",
    "答案是",
    "Antwort ist ",
    " ",
    "\t",
    "\r\n",
]
MARKS += [
    "\\frac",
    "\\text{",
    "/",
    "0",
    "9",
    "1,",
    "1 ",
    ".",
    "-",
    "e",
    "^",
    "%",
    "½",
    "²",
    "১",
    ":",
    " or ",
    " million",
    "<<",
]
TAGS = ["<think>", "</think>"]
anything = made_of(st.sampled_from(PROSE + MARKS + TAGS) | st.characters(), 25)
thinking = st.just("") | st.builds("{}{}</think>".format, st.sampled_from(["", "<think>"]), anything)
formulas = st.recursive(
    st.sampled_from(["x", "12", "-3", "\\pi", "\\{1\\}", "a \\\\ b"]),
    lambda inner: st.builds(str.format, st.sampled_from(["\\frac{{{}}}{{{}}}", "{}^{{{}}}", "({}, {})"]), inner, inner),
    max_leaves=4,
)
integers = st.integers(-(10**9), 10**9)
numbers = integers.map(str) | integers.map("{:,}".format) | integers.map(lambda n: f"{n / 100:.2f}")


@seeded(200)
@given(thinking, made_of(PROSE + MARKS), formulas, formulas, made_of(PROSE), st.sampled_from(GOLDS))
def test_the_last_box_is_the_answer(thought, before, withdrawn, answer, after, gold):
    before = before.replace("\nQuestion:", "")  # what follows is another problem
    response = f"{thought}{before} \\boxed{{{withdrawn}}}. No: \\boxed{{{answer}}}{after}"
    assert find_answer(response, gold) == Found(answer, False)


@seeded(200)
@given(
    thinking,
    made_of([*PROSE, "\\boxed{4}", "The answer is 5. ", "\n#### 6\n"]),
    st.sampled_from(
        ["The final answer is {}.", "**Final Answer:** {}", "#### {}", "Final answer: ${}$", "Final answer:\n{}"]
    ),
    numbers,
    made_of(PROSE),
)
def test_a_final_answer_overrides_all_that_came_before(thought, before, phrase, answer, after):
    response = f"{thought}{before}\n{phrase.format(answer)}\n{after}"
    assert find_answer(response, "7") == Found(answer, False)


@seeded(100)
@given(anything, st.sampled_from(GOLDS))
def test_unfinished_thinking_has_no_answer(thought, gold):
    assert find_answer("<think>" + thought.replace("</think>", " "), gold) == Found(None, False)


@seeded(300)
@given(anything, st.sampled_from(GOLDS) | anything)
def test_extraction_never_raises_and_never_gives_a_blank(response, gold):
    answer, fallback = find_answer(response, gold)
    assert answer.strip() if answer is not None else not fallback


def seconds(function, text):
    start = time.process_time()
    function(text)
    return time.process_time() - start


def assert_linear(function, opening, piece, closing):
    """Eight times the text may take 24 times as long, where a square law would take 64."""
    short, long = (opening + piece * (size // len(piece)) + closing for size in (4000, 32_000))
    assert any(seconds(function, long) < 0.03 + 24 * seconds(function, short) for _ in range(3))


@seeded(40)
@given(
    st.sampled_from(["", "\\boxed{", "The answer is ", "\\boxed{1} Final answer: "]),
    made_of(PROSE + MARKS + TAGS, 3).filter(bool),
    st.sampled_from(["", "}", "x}", " 1"]),
    st.sampled_from(GOLDS),
)
def test_extraction_takes_linear_time(opening, piece, closing, gold):
    assert_linear(lambda text: find_answer(text, gold), opening, piece, closing)


# Steps

STEP_MARKS = ["Step 1:", "**Step 2:**", "### Step 3.", "step 12)", "- STEP 4：", "Step 5\n"]
LAYOUT = ["\n", "\n\n", "\r\n", " ", "\t", "\xa0", "\u2028", "*", "#", "Step", "1", "so x"]
ENDINGS = ["Answer: 3", "**Final answer:** 3", "#### 3"]
line = st.builds(
    "{}{}".format, st.sampled_from("xÉ7$("), made_of(["a", " ", "step 2: ", "answer: ", "3.", "é"], 5)
).map(str.strip)
paragraph = st.lists(line, min_size=1, max_size=3).map("\n".join)


@seeded(300)
@given(made_of(st.sampled_from(STEP_MARKS + LAYOUT + ENDINGS) | st.characters(), 25))
def test_spans_are_ordered_and_lose_only_a_preamble_and_the_answer(text):
    steps = split_steps(text)
    edges = [0, *(edge for span in steps.spans for edge in span), len(text)]
    assert edges == sorted(edges) and all(step and step == step.strip() for step in steps.texts)
    assert (steps.kind == "empty") == (not steps.spans)
    *gaps, rest = (text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    assert not "".join(gaps[steps.kind == "markers" :]).strip()
    assert not rest.strip() or re.match(r"(?i)[\s>#*_-]*(final )?answer|\s*####", rest)


@seeded(200)
@given(st.data(), st.sampled_from(["markers", "paragraphs", "lines"]), st.sampled_from(["\n", "\r\n"]))
def test_planted_steps_come_back(data, kind, newline):
    marked = st.builds(
        "{} {}".format, st.sampled_from(STEP_MARKS), st.lists(paragraph, min_size=1, max_size=2).map("\n\n".join)
    )
    planted = data.draw(
        st.lists({"markers": marked, "paragraphs": paragraph, "lines": line}[kind], min_size=2, max_size=5)
    )
    gap = data.draw(
        st.sampled_from({"markers": ["\n", "\n\n  "], "paragraphs": ["\n\n", " \n \n\n"], "lines": ["\n"]}[kind])
    )
    preamble = data.draw(st.sampled_from(["", "Let us see.\n"])) if kind == "markers" else ""
    ending = data.draw(st.sampled_from(["", *(f"\n{ending}\n\nMore." for ending in ENDINGS)]))
    steps = split_steps((preamble + gap.join(planted) + ending).replace("\n", newline))
    assert (steps.texts, steps.kind) == ([step.replace("\n", newline) for step in planted], kind)


@seeded(50)
@given(st.lists(made_of(LAYOUT).filter(str.strip)))
def test_given_steps_stay_as_given(texts):
    assert join_steps(texts).texts == [text.strip() for text in texts]


@seeded(30)
@given(st.sampled_from(["", "Step 1:\n", "#### 1"]), made_of(STEP_MARKS + LAYOUT + ENDINGS, 3).filter(bool))
def test_splitting_takes_linear_time(opening, piece):
    assert_linear(split_steps, opening, piece, "x")


# Readers

AWKWARD = [
    ",",
    ";",
    "\t",
    "|",
    '"',
    "'",
    "\n",
    "\n\n",
    " ",
    "\\",
    "{",
    "[",
    "=",
    "007",
    "1/2",
    "NA",
    "null",
    "question",
    "```",
]
letters = st.characters(exclude_categories=["Cc", "Cs", "Cn"])
cells = made_of(st.sampled_from(AWKWARD) | letters, 6).map(str.strip).filter(bool)
SOUND = sound_files()


def read_saved(read, name, content):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / name).write_bytes(content)
        return read(path)


@seeded(150)
@given(
    st.lists(st.tuples(cells, cells.filter(lambda answer: answer not in _ABSENT)), min_size=1, max_size=4),
    st.sampled_from(FORMATS),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_problems_come_back_from_every_format(pairs, form, encoding, newline):
    rows = [{"id": f"p{i}", "question": question, "answer": answer} for i, (question, answer) in enumerate(pairs)]
    problems = read_saved(load_problems, f"a.{form}", table_bytes(rows, form, encoding, newline))
    assert [{"id": p.id, "question": p.question, "answer": p.answer} for p in problems] == rows


def mutated(content, edits):
    for place, dropped, added in edits:
        place %= len(content) + 1
        content = content[:place] + added + content[place + dropped :]
    return content


tokens = st.sampled_from([*(piece.encode() for piece in AWKWARD), b"]", b"}", b"\0", b"\xff\xfe", b"\xe9", b"1e999"])
edits = st.lists(
    st.tuples(st.integers(0, 5000), st.sampled_from([0, 1, 1, 5, 10**6]), tokens | st.binary(max_size=2)),
    min_size=1,
    max_size=3,
)


@seeded(400)
@example("solutions.parquet", [(SOUND["solutions.parquet"][1].index(b"%\x02\x18\x07prob"), 1, b"$")])  # could abort
@given(st.sampled_from(sorted(SOUND)), edits)
def test_damaged_bytes_give_records_or_a_message(name, edits):
    read, content = SOUND[name]
    with suppress(MetacogError):
        read_saved(read, name, mutated(content, edits))


odd = st.sampled_from(
    [None, True, 0, -1, 1.5, 10**400, float("inf"), float("nan"), "", " ", "x", "²", "[", "['", "\ud800", "9" * 5000]
)
odd_values = st.recursive(
    odd,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "role", "text"]), inner, max_size=2)
    ),
    max_leaves=3,
)
EXTRA = ["id", "answer", "n", "n_correct", "k", "tokens", "score", "responses", "answers", "model", "grading", "source"]
FIELDS = [(name, key) for name, (_, record) in (TABLES | DOCUMENTS).items() for key in [*record, *EXTRA]]


@seeded(250)
@example(("solutions", "label"), "9" * 5000, 0)
@example(("submissions", "k"), "9" * 5000, 0)
@example(("repository.json", "format"), "9" * 5000, 0)
@example(("repository.json", "format"), "²", 0)
@example(("probe.json", "bias"), 10**400, 0)
@given(st.sampled_from(FIELDS), odd_values, st.integers(0, 2))
def test_a_field_of_the_wrong_kind_gives_records_or_a_message(field, value, order):
    name, key = field
    read, record = (TABLES | DOCUMENTS)[name]
    if isinstance(record, list):
        content = [*record, value]
    else:
        changed = record | {key: value}
        content = changed if name in DOCUMENTS else [[changed], [record, changed], [changed, record]][order]
    with suppress(MetacogError):
        read_saved(read, "a.json", json.dumps(content).encode())


def test_a_list_in_a_workbook_is_several_samples():
    read, row = TABLES["responses"]
    assert read_saved(read, "a.xlsx", table_bytes([row], "xlsx"))[0].texts == ["4", "5"]


def test_blank_lines_in_a_transcript_take_linear_time():
    def read(text):
        return read_saved(TABLES["instructions"][0], "a.jsonl", table_bytes([{"messages": text}], "jsonl"))

    assert_linear(read, "Human: a", "\n", "b")


# The store

plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)
array = arrays.arrays(
    st.sampled_from(["float16", "float32", "int64", "bool"]), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
)
values = st.dictionaries(st.sampled_from(["text", "states", "key", "value", "crc", "é\n"]), plain | array, max_size=3)
keys = st.integers(0, 5).map("{:032x}".format)


def exact(value):
    """A form in which NaN equals itself, and 1 differs from 1.0 and True."""
    return {
        name: (part.dtype, part.shape, part.tobytes()) if isinstance(part, np.ndarray) else repr(part)
        for name, part in value.items()
    }


@seeded(60)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from(["put", "put", "get", "reopen"]), keys, values), max_size=12)
)
def test_shelves_that_share_a_folder_act_as_one_dictionary(actions):
    """A key put twice may give either value."""
    with tempfile.TemporaryDirectory() as folder:
        shelves, model = [Shelf(Path(folder), f"name {i}", {"model": 1}) for i in range(3)], {}
        for who, action, key, value in [*actions, *((who, "get", "absent", {}) for who in range(3))]:
            if action == "put":
                shelves[who].put(key, value)
                model.setdefault(key, []).append(exact(value))
            elif action == "reopen":
                shelves[who] = Shelf(Path(folder), "another name", {"model": 1})
            else:
                found = shelves[who].get([key, *model])
                assert found.keys() == model.keys() and all(exact(found[key]) in model[key] for key in model)
        assert not Shelf(Path(folder), "name 0", {"model": 2}).get(model)


def sizes(folder):
    return {path: path.stat().st_size for path in folder.rglob("*") if path.suffix in (".jsonl", ".bin")}


@pytest.mark.filterwarnings("ignore:.*damaged record")
@seeded(120)
@given(
    st.lists(st.tuples(st.integers(0, 1), values), min_size=1, max_size=5),
    st.integers(0, 3),
    st.integers(-2000, 2000),
    st.none() | st.integers(1, 255),
)
def test_damage_costs_only_the_records_that_it_touches(records, which, place, flip):
    """With no `flip`, the file is cut short at `place`."""
    with tempfile.TemporaryDirectory() as name:
        folder, model, extents = Path(name), {}, {}
        writers = [Shelf(folder, "m", {}) for _ in range(2)]
        for number, (who, value) in enumerate(records):
            before = sizes(folder)
            writers[who].put(key := f"{number:032x}", value)
            model[key] = exact(value)
            extents[key] = {
                path: range(before.get(path, 0), size)
                for path, size in sorted(sizes(folder).items())
                if size != before.get(path)
            }
        paths = list(dict.fromkeys(path for extent in extents.values() for path in extent))
        content = bytearray((path := paths[which % len(paths)]).read_bytes())
        place %= len(content)
        touched = {place} if flip else set(range(place, len(content)))
        content[place:] = bytes([content[place] ^ flip]) + content[place + 1 :] if flip else b""
        path.write_bytes(content)
        found = (shelf := Shelf(folder, "m", {})).get(model)
        assert all(exact(value) == model[key] for key, value in found.items())
        assert found.keys() >= {key for key in model if touched.isdisjoint(extents[key].get(path, ()))}
        for key, (_, value) in zip(model, records, strict=True):
            if key not in found:
                shelf.put(key, value)
        assert {key: exact(value) for key, value in Shelf(folder, "m", {}).get(model).items()} == model
