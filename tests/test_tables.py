import datetime
import gzip
import json
import pickle

import openpyxl
import pandas as pd
import pytest
from files import TABLES, table_bytes

from metacog_nbs.answers.steps import join_steps
from metacog_nbs.automeco.parts.score_files import read_scores
from metacog_nbs.automeco.parts.solutions import Solution
from metacog_nbs.core import decoding
from metacog_nbs.core.errors import MetacogError
from metacog_nbs.core.records import Problem
from metacog_nbs.data.problems import load_problems
from metacog_nbs.data.responses import read_responses
from metacog_nbs.data.tables import READERS, Row, find_column, read_json, read_rows
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.sampling import coverage

NAMES = ["question", "answer"]
ROWS = [{"question": "Zoë’s café, how many?", "answer": "007"}, {"question": 'Two\nlines; "half"?', "answer": "1/2"}]
CSV = 'question,answer\n"Zoë’s café, how many?",007\n"Two\nlines; ""half""?",1/2\n'
SEMI = 'question;answer\nZoë’s café, how many?;007\n"Two\nlines; ""half""?";1/2\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def save(folder, name, content):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def workbook(folder, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(folder / "a.xlsx")
    return book, folder / "a.xlsx"


SAVED = {
    "plain.csv": CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": SEMI,
    "declared.csv": "sep=;\n" + SEMI,
    "title.csv": "Question\nWeek 1, group 2\n\n" + CSV + ",\n\n",
    "padded_title.csv": "Quiz;\n;\n" + SEMI,
    "two_headers.csv": CSV + "question,answer\n",
    "tabs.txt": SEMI.replace("n;a", "n\ta").replace("?;", "?\t").replace('";1', '"\t1'),
    "packed.CSV.gz": gzip.compress(CSV.encode(), mtime=0),
    "plain.jsonl": JSONL,
    "gaps.jsonl": "\n" + JSONL.replace("}\n", "}\n\n") + "{}\n",
    "joined.jsonl": "\ufeff" + JSONL.replace("}\n{", "}\n\ufeff{"),
    "lines.json": JSONL,
    "list.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "by_column.json": pd.DataFrame(ROWS).to_json(),
    "lists.json": json.dumps(pd.DataFrame(ROWS).to_dict("list")),
    "a.parquet": pd.DataFrame(ROWS).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_saved_forms_give_the_same_rows(tmp_path, name):
    assert read_rows(save(tmp_path, name, SAVED[name]), NAMES) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings(tmp_path, encoding):
    assert read_rows(save(tmp_path, "a.csv", CSV.encode(encoding))) == ROWS
    assert read_json(save(tmp_path, "a.json", json.dumps(ROWS, ensure_ascii=False).encode(encoding))) == ROWS


WINDOWS = {
    "cp1250": "Małgosia miała pięć jabłek i zjadła dwa. Ile jabłek jej zostało?",
    "windows-1250": "Kolik měsíců má půl roku a čtyři týdny?",
    "iso8859-2": "Kolik je šest a čtyři? Řekněte to žákům.",
    "cp1251": "У Маши было пять яблок. Сколько яблок у неё осталось?",
    "cp1252": "What is ½ of £3 × 4?",
    "cp1254": "Üç kardeşin kaç ayakkabısı olduğunu bulun.",
    "cp932": "太郎はりんごを五つ持っています。そのうち二つを食べました。残りはいくつですか。",
    "gbk": "小明有五个苹果，他给了朋友两个。现在他还有多少个苹果？",
}
RARE = dict.fromkeys(["koi8-r", "cp866"], WINDOWS["cp1251"])
RARE |= dict.fromkeys(["cp850", "mac-roman"], "Wie viele Äpfel hat Jürgen übrig?")
OTHERS = {"mac-roman": "Zoë’s café sells crêpes.", "cp850": "Wie viele Äpfel hat Jürgen übrig?"}


@pytest.mark.parametrize("page", WINDOWS | RARE)
def test_a_guessed_code_page_comes_with_a_warning(tmp_path, caplog, page):
    path = save(tmp_path, "a.csv", f"question,answer\n{(WINDOWS | RARE)[page]},1\n".encode(page))
    assert read_rows(path)[0]["question"] == (WINDOWS | RARE)[page]
    assert "a.csv was read as" in caplog.text and "`encoding`" in caplog.text


@pytest.mark.parametrize("page", WINDOWS | OTHERS)
def test_a_named_code_page_is_used_unless_the_file_is_unicode(caplog, page):
    text = "Ann has three pens. How many has she?,3\n" * 9000 + (WINDOWS | OTHERS)[page]
    for saved_as in (page, "utf-8", "utf-8-sig", "utf-16"):
        assert decoding.decode(text.encode(saved_as), "a.csv", page) == text
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["", "cp1252"])
def test_a_last_letter_is_not_taken_for_cut_unicode(encoding):
    assert decoding.decode("topic\nThe café".encode("cp1252"), "a.csv", encoding) == "topic\nThe café"


@pytest.mark.parametrize("text", ["\x1b[32mé\x1b[0m", "<meta charset='cp1251'> é", "BM é", "+AGE- ~{ab~}", ""])
def test_utf8_is_read_as_such_whatever_it_says(caplog, text):
    assert decoding.decode(text.encode(), "a.txt") == text and not caplog.text


@pytest.mark.parametrize("encoding, cause", [("utf-8", "a.csv, line 2: .* not utf-8"), ("cp125", "encoding 'cp125'")])
def test_an_encoding_that_does_not_fit_is_refused(encoding, cause):
    with pytest.raises(MetacogError, match=cause):
        decoding.decode(CSV.encode("cp1252"), "a.csv", encoding)


@pytest.mark.parametrize("name", TABLES)
def test_every_reader_of_tables_takes_an_encoding(tmp_path, name):
    read, row = TABLES[name]
    row = row | dict.fromkeys(row.keys() & {"id", "problem", "definition", "text", "topic", "instruction"}, "Olé")
    row |= {"messages": "Human: Olé"} if "messages" in row else {}
    path = save(tmp_path, "a.csv", table_bytes([row], "csv", "cp850"))
    if name == "scores":  # they hold no text, but are found by their id
        solution = Solution(Problem("Olé", "Q", ""), "", join_steps(["1", "2"]))
        assert read_scores(path, [solution], encoding="cp850") == [[0.5, 1]]
    else:
        assert "Olé" in repr(read(path, encoding="cp850"))


@pytest.mark.slow
@pytest.mark.parametrize("role", ["dataset", "responses"])
def test_a_stage_hands_its_encoding_to_its_readers(tmp_path, role):
    table = "id,question,gold,response\nJürgen,Wie viele Äpfel?,3,The answer is 3.\n"
    given = {role: save(tmp_path, "a.csv", table.encode("cp850")), "encoding": "cp850", "out": tmp_path / "out"}
    model = ScriptedModel(lambda text, seed: "The answer is 3.")
    report = coverage.run(coverage.Params(model="m", **given), {"m": model})
    assert [item["id"] for item in report.items] == ["Jürgen"]


BROKEN = [
    ("a.csv", "question,answer,topic\nq,1,\nq, with a comma,2,\n", "line 3: 4 cells under a header of 3"),
    ("a.csv", "question,answer\nq,1\nq, with a comma,2\n", "line 3: 3 cells under a header of 2"),
    ("a.csv", 'question,answer\n"open,1\nq,2\n', "line 2: a double quote"),
    ("a.csv", "question,answer,answer\nq,1,2\n", "line 1: two columns"),
    ("a.csv", "question,answer\n", "no rows"),
    ("a.csv", "", "no rows"),
    ("a.csv", "question,answer\nq,1\nq\0,2\n", "line 3: a zero byte"),
    ("a.jsonl", '{"a": 1}\n{"a": 2\n{"a": 3}\n', "line 2: broken JSON"),
    ("a.jsonl", '{"a": 1}\n[1]\n', "line 2: a record must be an object"),
    ("a.jsonl", '{"a": 1, "a": 2}\n', "line 1: .*the key 'a' appears twice"),
    ("a.jsonl", '{"a": ' + "[" * 101 + "]" * 101 + "}", "line 1: nested deeper"),
    ("a.json", "[" * 100_000, "line 1: nested deeper"),
    ("a.json", '[{"a": 1},\n{"a": 2}', "broken JSON.*line 2"),
    ("a.json", '[{"a": 1}]\n[{"a": 2}]', "line 1: a record must be an object"),
    ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists"),
    ("a.csv.gz", gzip.compress(CSV.encode())[:-12], "cut short"),
    ("a.parquet", SAVED["a.parquet"][:-9], "not a sound parquet"),
    ("a.xlsx", b"PK\x03\x04 and no more", "not a sound xlsx"),
    ("a.xls", b"\xd0\xcf\x11\xe0", "old or password-protected"),
]


@pytest.mark.parametrize("name, content, cause", BROKEN, ids=[case[2] for case in BROKEN])
def test_broken_files_name_the_place_and_cause(tmp_path, name, content, cause):
    with pytest.raises(MetacogError, match=f"{name}.*{cause}"):
        read_rows(save(tmp_path, name, content), NAMES)


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_LINE", 20)
    with pytest.raises(MetacogError, match="line 1: longer than the limit"):
        read_rows(save(tmp_path, "a.jsonl", JSONL))
    monkeypatch.setattr(decoding, "MAX_BYTES", 1000)
    with pytest.raises(MetacogError, match="limit of 1,000 bytes"):
        read_rows(save(tmp_path, "a.csv.gz", gzip.compress(b"a,b\n" * 1000)))


def test_rows_know_their_lines(tmp_path):
    for name, lines in [("title.csv", [5, 6]), ("gaps.jsonl", [2, 4])]:
        path = save(tmp_path, name, SAVED[name])
        assert [row.where for row in read_rows(path, NAMES)] == [f"{path}, line {line}" for line in lines]
    assert read_rows(save(tmp_path, "a.json", SAVED["indented.json"]))[1].where.endswith("a.json, record 2")


def test_json_numbers_keep_their_text(tmp_path):
    texts = ["2.50", "43.0", "1e3", "0.1234567890123456789012", "123456789012345678901234567890", "0", "0.5"]
    rows = read_rows(save(tmp_path, "a.jsonl", "".join(f'{{"a": {text}}}\n' for text in texts)))
    assert [row.text("a") for row in pickle.loads(pickle.dumps(rows))] == texts
    assert rows[0]["a"] + 1 == 3.5


def test_half_an_emoji_becomes_a_replacement_character(tmp_path):
    path = save(tmp_path, "a.json", json.dumps(["cut \ud83d", "\ude00 😀", r"\ud83d", "\\\ud83d"]))
    assert read_json(path) == ["cut \ufffd", "\ufffd 😀", r"\ud83d", "\\\ufffd"]


def test_long_cells_and_unusual_line_separators(tmp_path):
    text = "a\u2028b\x85c" * 50_000
    assert read_rows(save(tmp_path, "a.csv", f"question,answer\n{text},1\n"))[0]["question"] == text


def test_tsv_without_quoting(tmp_path):
    rows = read_rows(save(tmp_path, "a.tsv", 'question\tanswer\n"Ten," she said. Double it.\t20\n'))
    assert rows == [{"question": '"Ten," she said. Double it.', "answer": "20"}]


def test_float32_keeps_its_short_form(tmp_path):
    path = save(tmp_path, "a.parquet", pd.DataFrame({"a": [0.1, 3]}, dtype="float32").to_parquet())
    assert [row.text("a") for row in read_rows(path)] == ["0.1", "3"]


def test_workbook_gives_what_was_typed(tmp_path):
    values = [7, 0.25, 1 / 3, 0.1 + 0.2, datetime.date(2024, 1, 2)]
    book, path = workbook(tmp_path, notes=[["Read"], ["me"]], quiz=[["Quiz"], [], NAMES, *(["q", v] for v in values)])
    for cell, form in [("B4", "000"), ("B5", "0%"), ("B6", "# ?/?")]:
        book["quiz"][cell].number_format = form
    book.save(path)
    *rows, dated = read_rows(path, NAMES)
    assert [row.text("answer") for row in rows] == ["007", "25%", "1/3", "0.3"]
    with pytest.raises(MetacogError, match="sheet 'quiz', row 8.*format the column as text"):
        dated.text("answer")


def test_two_likely_sheets_are_refused(tmp_path):
    with pytest.raises(MetacogError, match="'one', 'two'"):
        read_rows(workbook(tmp_path, one=[NAMES, ["q", 1]], two=[NAMES, ["r", 2]])[1], NAMES)


def test_find_column():
    rows = [Row({"Gold Answer": 1, "target": 2, "copy": 2}, "a.csv, line 2")]
    assert find_column(rows, "answer", ["gold_answer"]) == "Gold Answer"
    assert find_column(rows, "answer", ["target", "copy"]) == "target"
    assert find_column(rows, "answer", ["gold_answer"], named="TARGET") == "target"
    for usual, named, cause in [
        (["gold_answer", "target"], None, "could be in"),
        (["result"], None, "no answer column"),
        ([], "targte", "Did you mean 'target'"),
    ]:
        with pytest.raises(MetacogError, match=f"a.csv, line 2: .*{cause}"):
            find_column(rows, "answer", usual, named)


def test_a_registered_format_serves_files_and_folders(tmp_path, monkeypatch):
    monkeypatch.setitem(READERS, ".pack", lambda file: [{"question": file.data[4:].decode(), "gold": 4, "pred": 5}])
    path = save(tmp_path, "test.pack", b"PK\x03\x042 + 2?")  # it starts as a workbook does
    assert [(p.question, p.answer) for p in load_problems(tmp_path)] == [("2 + 2?", "4")]
    assert read_responses([path])[0].answers == ["5"]
    with pytest.raises(MetacogError, match="test.pack is not a sound pack file"):
        read_rows(save(tmp_path, "test.pack", b"\xff" * 9))


def test_a_reader_is_named_among_the_columns(tmp_path):
    code = save(tmp_path, "own.py", "def cards(file):\n    yield dict(zip(['q', 'answer'], file.text.split('=')))\n")
    (problem,) = load_problems(save(tmp_path, "a.csv", "2 + 2=4"), columns={"reader": f"{code}:cards"})
    assert (problem.question, problem.answer) == ("2 + 2", "4")
