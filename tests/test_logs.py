"""Other tools' logs, replies in chunks, and replies that never came."""

import json
import sys

import pytest
from files import table_bytes

from metacog_nbs import MetacogError, load_problems
from metacog_nbs.automeco.parts.solutions import read_solutions
from metacog_nbs.core import decoding
from metacog_nbs.data.logs import LOGS
from metacog_nbs.data.responses import read_responses
from metacog_nbs.sampling import coverage
from metacog_nbs.thoughts import thoughtology

if sys.version_info >= (3, 14):
    import zipfile
else:
    from backports.zstd import zipfile


@pytest.fixture
def save(tmp_path):
    def save(rows, name="log.jsonl"):
        (tmp_path / name).write_bytes(table_bytes(rows, name.partition(".")[2]))
        return tmp_path / name

    return save


@pytest.fixture
def read(save):
    return lambda rows, columns=None, name="log.jsonl": read_responses([save(rows, name)], columns)


def said(text):
    return {"type": "text", "text": text}


THOUGHT = {"type": "thinking", "thinking": "Hm, 5?"}


@pytest.mark.parametrize(
    "cell",
    [
        [THOUGHT, said("It is "), said("4.")],
        [{"type": "thinking", "thinking": [said("Hm, "), said("5?")]}, said("It is 4.")],
        [{"type": "reasoning", "text": "Hm, 5?"}, {"type": "tool_use", "input": {}}, "It is 4."],
        [{"type": "reasoning", "reasoning": "x9Zq", "redacted": True, "summary": "Hm, 5?"}, said("It is 4.")],
        [{"text": "Hm, 5?", "thought": True}, {"text": "It is 4."}],
        [{"type": "reasoning", "summary": [said("Hm, 5?")]}, {"type": "message", "content": [said("It is 4.")]}],
        [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": [THOUGHT, said("It is 4.")]}],
        {"role": "assistant", "content": "It is 4.", "reasoning_content": "Hm, 5?"},
        {"choices": [{"message": {"content": [THOUGHT, said("It is 4.")]}}]},
    ],
)
def test_chunks_are_one_reply(read, cell):
    (one,) = read([{"id": 1, "response": cell}])
    assert (one.texts, one.reasonings) == (["It is 4."], ["Hm, 5?"])
    assert read([{"id": 1, "responses": [cell, cell]}])[0].texts == ["It is 4."] * 2
    assert read([{"id": 1, "response": cell}], name="log.csv") == [one]


@pytest.mark.parametrize("column", ["prediction", "pred", "model_answer", "answer"])
def test_prose_is_a_reply_and_a_short_answer_is_not(read, column):
    def texts(gold, *cells):
        return read([{"id": 1, "target": gold, column: cell} for cell in cells])[0].texts

    assert texts("4", "4", "That makes 4.") == ["4", "That makes 4."] and texts("B", "Answer: B")
    assert not texts("4", "4 cats", r"\frac{\pi}{\sqrt{2}}") and not texts("ant bee cow dog", "ant cow bee dog")


@pytest.mark.parametrize(
    "failure",
    [
        {"response": None},
        {"response": float("nan")},
        {"response": None, "correct": False},
        {"response": "", "error": "timed out"},
        {"response": "", "finish_reason": "stop"},
        {"response": "Error code: 500 - {'error': {'message': 'busy'}}"},
        {"response": "openai.RateLimitError: slow down", "correct": False},
        {"response": "ERROR: Request timed out."},
        {"response": "$ERROR$"},
        {"response": "502 Bad Gateway"},
        {"response": "It is", "finish_reason": "content_filter"},
        {"response": {"error": {"message": "busy"}}},
        {"response": {"role": "assistant", "content": None, "refusal": "No."}},
    ],
)
def test_a_failure_is_missing(read, caplog, failure):
    good = {"id": "a", "response": "4", "correct": True}
    (found,) = read([good, {"id": "a"} | failure, {"id": "b"} | failure])
    assert (found.n, found.missing, found.texts, found.correct) == (1, 1, ["4"], [True])
    assert "2 of the 3 replies are missing" in caplog.text and "such as b" in caplog.text
    with pytest.raises(MetacogError, match="nothing to score"):
        read([{"id": "b"} | failure])


def test_what_is_not_missing(read):
    rows = [{"response": ""}, {"response": None, "finish_reason": "length"}, {"response": "5", "error": "off by one"}]
    (found,) = read([{"id": 1} | row for row in rows])
    assert (found.texts, found.missing, found.truncated) == (["", "", "5"], 0, 1)
    assert read([{"id": 1, "response": None, "correct": verdict} for verdict in (True, False)])[0].n == 2


def test_a_reply_about_an_error_is_a_reply(read):
    texts = ["TypeError: no length", "Error: step 2 adds 500.", "The error code: 500", "Error 3 comes first", "error"]
    assert read([{"id": 1, "responses": texts}])[0].texts == texts
    assert read([{"id": 1, "gold": "502 Bad Gateway", "response": "504 Gateway Timeout"}])[0].n == 1


def request(name, *texts, finish="stop"):
    choices = [{"message": {"role": "assistant", "content": text}, "finish_reason": finish} for text in texts]
    body = {"model": "small", "choices": choices, "usage": {"completion_tokens": 9}}
    return {"id": f"batch_{name}", "custom_id": name, "response": {"status_code": 200, "body": body}, "error": None}


def test_a_batch_is_joined_on_its_ids_and_its_failures_are_stated(save, tmp_path):
    rows = [
        request("b", "Answer: 1", "Answer: 2"),
        request("a", "Answer: 0", None),
        request("c", "", finish="content_filter"),
    ]
    rows += [request("d") | {"response": None, "error": {"code": "batch_expired"}}]
    rows += [request("e") | {"response": {"status_code": 500, "body": {"error": {"message": "busy"}}}}]
    problems = save(
        [{"id": name, "task": {"n": i}, "q": f"{i}?", "answer": i} for i, name in enumerate("abcdef")], "p.json"
    )
    report = coverage.run(coverage.Params(responses=save(rows), dataset=problems, out=tmp_path / "out"))
    assert report.results.query("table == 'coverage' and metric == 'pass@1'").value.iloc[0] == pytest.approx(75)
    record, page = json.loads((report.out / "run.json").read_text()), (report.out / "report.html").read_text()
    replies, asked = record["columns"].values()
    assert (replies["id"], replies["text"], asked["question"]) == ("custom_id", "response", "q")
    assert "custom_id" in page and "4 of the 7 replies are missing" in page
    assert [(gap["ids"], gap["of"]) for gap in record["missing"]] == [(list("acde"), 7), (list("cdef"), 6)]


def test_the_file_of_failed_requests_joins_the_replies(save):
    failed = [request(name) | {"response": None, "error": {"code": "batch_expired"}} for name in "ab"]
    (found,) = read_responses([save([request("a", "1")]), save(failed, "errors.jsonl")])
    assert (found.id, found.model, found.n, found.missing) == ("a", "small", 1, 1)


def test_the_trace_study_lets_a_data_set_overrule_a_bare_answer(save, tmp_path):
    log = save([{"id": name, "answer": "5", "response": "<think>Hm.</think>Answer: 5"} for name in "ab"])
    problems = save([{"id": "a", "q": "2 + 2?", "answer": 4}, {"id": "b", "q": "2 + 3?", "answer": 5}], "p.json")
    report = thoughtology.run(thoughtology.Params(responses=[str(log)], dataset=problems, out=tmp_path / "out"))
    assert [item["correct"] for item in report.items] == [[False], [True]]


def test_numbers_in_a_batch_however_they_are_written(read):
    row = request("a", "4")
    row["response"]["status_code"], row["response"]["body"]["usage"] = "200", {"completion_tokens": 9.0}
    assert read([row])[0].tokens == [9]


def test_tokens_are_kept_only_where_each_reply_has_a_count(read):
    assert read([request("a", "4"), request("b", None)])[0].tokens == [9]
    assert [s.tokens for s in read([request("a", "4"), request("b", "4", "5")])] == [None, None]


def harness(**fields):
    doc = {"doc_id": 0, "doc": {"Problem": "2 + 2?", "answer": "9"}, "target": "Add.\n#### 4", "resps": [["4", "5"]]}
    return [doc | {"filter": name, "filtered_resps": ["4"], "exact_match": 1.0} | fields for name in ("first", "vote")]


@pytest.mark.parametrize("columns", [None, {"id": "doc_id", "text": "resps"}, {"question": "doc.Problem"}])
def test_the_harness_counts_a_reply_once(read, columns):
    (found,) = read(harness(), columns)
    assert (found.id, found.question, found.gold, found.texts, found.correct) == ("0", "2 + 2?", "4", ["4", "5"], None)


def test_the_harness_on_other_tasks(read):
    (found,) = read(harness(doc={"question": "Which?", "choices": ["tin", "neon"]}, target="(B)"))
    assert (found.gold, found.options) == ("B", ("tin", "neon"))
    (found,) = read(harness(resps=[[["-1.5", "False"]], [["-0.2", "True"]]], target="1", acc=1.0))
    assert (found.n, found.correct, found.texts) == (1, [True], None)
    assert read(harness(resps=[["Rome"]], target="['Roma', 'Rome']"))[0].correct == [True]
    assert read(harness(doc={}, arguments={"gen_args_0": {"arg_0": "Q: 2 + 2?"}}))[0].question == "Q: 2 + 2?"


def sample(name, epoch, content, **fields):
    output = {"choices": [{"message": {"role": "assistant", "content": content}, "stop_reason": "stop"}]}
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [said(f"Which {name}?")]}]
    base = {"id": name, "epoch": epoch, "input": turns, "choices": ["tin", "neon"], "target": ["B"], "output": output}
    return base | {"scores": {"choice": {"value": "C"}}} | fields


HEADER = {"status": "error", "eval": {"model": "small", "dataset": {"sample_ids": [1, 2]}, "config": {"epochs": 2}}}
SAMPLES = [
    sample(1, 2, "attachment://f0", attachments={"f0": "ANSWER: A"}),
    sample(1, 1, [{"type": "reasoning", "reasoning": "Hm."}, said("ANSWER: B")]),
    sample(2, 1, "ANSWER: A", error={"message": "busy"}, scores=None),
]


def archive(path, method):
    with zipfile.ZipFile(path, "w", method) as file:
        file.writestr("_journal/start.json", json.dumps(HEADER))
        for each in SAMPLES:
            file.writestr(f"samples/{each['id']}_epoch_{each['epoch']}.json", json.dumps(each))
    return path


@pytest.mark.parametrize("method", [None, zipfile.ZIP_DEFLATED, zipfile.ZIP_ZSTANDARD])
def test_inspect(tmp_path, caplog, method):
    (path := tmp_path / "log.json").write_text(
        json.dumps(HEADER | {"samples": SAMPLES, "reductions": [{"samples": []}]})
    )
    (found,) = read_responses([archive(tmp_path / "log.eval", method) if method else path])
    assert (found.model, found.question, found.gold) == ("small", "Which 1?\n(A) tin\n(B) neon", "B")
    assert (found.texts, found.reasonings, found.correct) == (["ANSWER: B", "ANSWER: A"], ["Hm.", ""], None)
    assert "2 of the 4 replies are missing" in caplog.text


def test_a_prompt_that_inspect_found_too_long_is_missing_and_a_long_reply_is_cut(read):
    refused, cut = sample(1, 1, "This model's context holds 2048 tokens."), sample(1, 2, "First, tin is")
    for each in (refused, cut):
        each["output"]["choices"][0]["stop_reason"] = "model_length"
    cut["output"]["usage"] = {"output_tokens": 4}
    (found,) = read([HEADER | {"samples": [refused, cut]}])
    assert (found.texts, found.missing, found.truncated) == (["First, tin is"], 1, 1)


def test_inspect_keeps_a_judges_verdicts(read):
    samples = [sample(1, i, "Neon.", scores={"model_graded_qa": {"value": value}}) for i, value in enumerate("CI", 1)]
    assert read([HEADER | {"samples": samples}])[0].correct == [True, False]


def test_an_archive_that_is_damaged_or_too_large(tmp_path, monkeypatch):
    path = archive(tmp_path / "log.eval", zipfile.ZIP_ZSTANDARD)
    (cut := tmp_path / "cut.eval").write_bytes(path.read_bytes()[:-30])
    with pytest.raises(MetacogError, match="not a sound eval file"):
        read_responses([cut])
    monkeypatch.setitem(SAMPLES[0], "events", ["x" * 10_000])
    monkeypatch.setattr(decoding, "MAX_BYTES", 5000)
    with pytest.raises(MetacogError, match="unpacked, holds more than the limit"):
        read_responses([archive(path, zipfile.ZIP_ZSTANDARD)])


def test_a_registered_log_format(read, monkeypatch):
    monkeypatch.setitem(LOGS, "trial said", lambda rows: (rows, {"id": "trial.key", "text": "spoken said"}))
    assert [(s.id, s.texts) for s in read([{"trial": {"key": "a"}, "said": "4"}])] == [("a", ["4"])]


@pytest.mark.parametrize("cell, texts", [("['4' '5']", ["4", "5"]), (r"['cut \ud83d']", ["cut \ufffd"])])
def test_lists_as_python_prints_them(read, cell, texts):
    assert read([{"id": "a", "responses": cell}], name="log.csv")[0].texts == texts


@pytest.mark.slow
def test_the_collected_cases(public_data, tmp_path):
    """A folder `cases` beside the public data may hold files that were once misread, with their right values."""
    if not (listing := public_data.parent / "cases/files.json").is_file():
        pytest.skip("there is no folder of cases")
    folder = listing.parent / "files"
    for case in json.loads(listing.read_text()):
        path, check, expect = folder / case["file"], case["check"], case["expect"]
        params = {
            key: folder / name if (folder / name).exists() else name for key, name in case.get("params", {}).items()
        }
        if check == "pass@1":
            report = coverage.run(coverage.Params(responses=path, out=tmp_path, **params))
            row = next(report.results.query("table == 'coverage' and metric == 'pass@1'").itertuples())
            found = (round(row.value, 6), row.n, sum(item["n"] for item in report.items))
            assert found == (expect, case["n"], case["samples"]), case
        elif check == "thoughtology":
            items = thoughtology.run(thoughtology.Params(responses=[str(path)], out=tmp_path)).items
            assert (100 * sum(item["correct"][0] for item in items) / len(items), len(items)) == (expect, case["n"])
        elif check == "steps_load":
            labels = [solution.labels for solution in read_solutions(path)]
            assert {"solutions": len(labels), "wrong_steps": sum(own.count(0) for own in labels)} == expect
        elif check == "question_contains":
            assert all(text in load_problems(path)[0].question for text in expect), case
        else:
            try:
                assert load_problems(path)[0].question == expect
            except MetacogError as error:
                assert path.name in str(error)


def test_failures_that_look_like_text(read):
    texts = ["5", "nan", "LMEVAL_MODEL_NONE_ANSWER_PLACEHOLDER"]
    [found] = read([{"id": 1, "response": text} for text in texts])
    assert (found.texts, found.missing) == (["5"], 2)
    ends = [{"message": {"content": "5"}, "finish_reason": finish} for finish in ("stop", "content_filter")]
    [found] = read([{"id": 1, "out": {"choices": [end]}} for end in ends], {"text": "out.choices.0.message.content"})
    assert (found.texts, found.missing) == (["5"], 1)


def test_a_harness_log_by_its_own_paths_and_with_a_list_of_one_answer(read):
    rows = [{"doc_id": 0, "target": "['Paris']", "resps": [["Paris", "Rome"]], "exact_match": 1.0}]
    [found] = read(rows, {"text": "resps.0.0"})
    assert (found.texts, found.gold, found.correct) == (["Paris"], "", [True])


def test_a_label_beside_the_answer_is_pointed_out(read, caplog):
    read([{"id": 1, "label": 5, "answer": 6, "response": "It is 6."}])
    assert "gold=label" in caplog.text
