"""Options and gold answers, which files of problems and of responses read by the same rules."""

import json

import pytest

from metacog_nbs import MetacogError, load_problems
from metacog_nbs.automeco.parts.solutions import read_solutions
from metacog_nbs.core.records import Problem
from metacog_nbs.data.instructions import load_instructions
from metacog_nbs.data.responses import match_problems, read_responses

TEXTS = ["tin", "neon", "rock salt"]
ASKED = "Which is a gas?\n(A) tin\n(B) neon\n(C) rock salt"


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / ("a.csv" if isinstance(content, str) else "a.jsonl")
        path.write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
        return path

    return save


@pytest.mark.parametrize(
    "fields",
    [
        dict(zip("ABC", TEXTS, strict=True)),
        dict(zip("abc", TEXTS, strict=True)) | {"d": None},
        {"Option C": "rock salt", "Option A": "tin", "Option B": "neon", "Option D": ""},
        {"choice_1": "tin", "choice_2": "neon", "choice_3": "rock salt"},
        {"choices": TEXTS},
        {"Options": ["A)tin", "B)neon", "C)rock salt"]},
        {"options": {"B": "neon", "A": "tin", "C": "rock salt"}},
        {"choices": {"text": TEXTS, "label": ["1", "2", "3"]}},
        {"choices": [{"label": label, "text": text} for label, text in zip("ABC", TEXTS, strict=True)]},
        {"question": {"stem": "Which is a gas?", "choices": TEXTS}},
        {"question": ASKED, "choices": TEXTS},
        *({"options": cell} for cell in [json.dumps(TEXTS), "['tin' 'neon'\n 'rock salt']", "tin | neon | rock salt"]),
        *({"options": cell} for cell in ["a ) tin , b ) neon , c ) rock salt", "A. tin\nB. neon\nC. rock salt"]),
    ],
)
@pytest.mark.parametrize("gold", ["B", "Neon"])
def test_every_form_is_shown_lettered(save, fields, gold):
    path = save([{"id": 1, "question": "Which is a gas?", "answer": gold, "response": "B"} | fields])
    right = Problem("1", ASKED, "B", options=tuple(TEXTS))
    assert load_problems(path) == [right] and read_responses([path])[0].problem == right


@pytest.mark.parametrize(
    "column, options, golds, letters",
    [
        ("answer", TEXTS, ["(c)", "A.", "Option B", "B) neon"], "CABB"),
        ("answer", TEXTS, ["C", "tin"], "CA"),
        ("label", TEXTS, [2, 0], "CA"),
        ("answer", TEXTS, ["3", 1.0], "CA"),
        ("answer_index", TEXTS, [2, 1], "CB"),
        ("answer", [0, 4, 2], [1, 0, 2], "BAC"),
        ("answer", [12, 15, 2], [15, 2], "BC"),
        ("answerKey", {"label": ["1", "2", "3"], "text": TEXTS}, ["2", "1"], "BA"),
        ("answer", ["O", "AB", "A"], ["A", "O"], "CA"),
    ],
)
def test_the_gold_becomes_a_letter(save, column, options, golds, letters):
    problems = load_problems(save([{"question": "Which?", "choices": options, column: gold} for gold in golds]))
    assert "".join(problem.answer for problem in problems) == letters


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"choices": TEXTS, "answer": 1}, "index from 0, or its index from 1"),
        ({"choices": [3, 0, 7], "answer": 0}, "index from 0, or its text"),
        ({"choices": ["O", "A", "B"], "answer": "A"}, "label, or its text"),
        ({"choices": TEXTS, "answer": "D"}, "'D' names no single option"),
        ({"choices": TEXTS, "answer": "AB"}, "names no single option"),
        ({"choices": "tin, neon", "answer": "A"}, "cannot read"),
        ({"A": "tin", "B": "", "C": "neon", "answer": "C"}, "none of them empty"),
        ({"A": "tin", "B": "neon", "D": "salt", "answer": "A"}, "gap"),
    ],
)
def test_doubt_is_refused(save, fields, cause):
    with pytest.raises(MetacogError, match=f"line 1: .*{cause}"):
        load_problems(save([{"question": "Which?"} | fields]))


def test_the_user_settles_doubt(save):
    path = save([{"question": "Which is a gas?", "picks": TEXTS, "choices": "x", "answer": 1}])
    assert load_problems(path, columns={"options": "picks", "index": "answer"})[0].answer == "B"
    assert load_problems(path, columns={"options": ""})[0].question == "Which is a gas?"


def test_what_only_looks_like_options(save):
    assert load_problems(save("question,a,b,answer\nAdd 3 and 4.,3,4,7\n"))[0].options == ()
    assert load_problems(save("A,B\nAdd 3 and 4.,7\n"), columns={"question": "A", "answer": "B"})[0].options == ()
    mixed = load_problems(save("question,A,B,answer\nWhich?,tin,neon,B\nAdd 3 and 4.,,,7\n"))
    assert [(p.answer, p.options) for p in mixed] == [("B", ("tin", "neon")), ("7", ())]


def test_options_in_the_question_are_known_and_left_as_written(save):
    (problem,) = load_problems(save([{"question": "Which?\nA. tin\nB. neon\nAnswer:", "target": "(B)"}]))
    assert (problem.question, problem.options) == ("Which?\nA. tin\nB. neon\nAnswer:", ("tin", "neon"))


def test_predictions_written_as_the_gold_is_stay_right(save):
    rows = [{"id": i, "choices": TEXTS, "gold": gold, "pred": 0} for i, gold in enumerate([0, 2])]
    assert [s.answers == [s.gold] for s in read_responses([save(rows)])] == [True, False]


def test_a_data_set_lends_its_options(save):
    problems = load_problems(save([{"id": "p", "question": "Which is a gas?", "choices": TEXTS, "answer": "B"}]))
    found = read_responses([save([{"question": "Which is a gas?", "gold": 1, "response": "neon"}])])
    ((_, samples),) = match_problems(found, problems, "quiz")
    assert (samples.gold, samples.options) == ("B", tuple(TEXTS))
    shuffled = {"id": "p", "question": "Which is a gas?", "choices": ["neon", "tin"], "gold": "A", "response": "A"}
    ((problem, samples),) = match_problems(read_responses([save([shuffled])]), problems, "quiz")
    assert (problem.answer, problem.options) == (samples.gold, samples.options) == ("A", ("neon", "tin"))


@pytest.mark.parametrize("column", ["target", "Gold", "expected_answer", "ground_truth"])
def test_every_reader_prefers_the_target_to_an_answer(save, column):
    path = save([{"question": "3 + 4?", "answer": "8", column: "7", "steps": ["So 8."], "pred": "8"}])
    golds = [load_problems(path)[0].answer, read_responses([path])[0].gold, read_solutions(path)[0].problem.answer]
    assert [*golds, load_instructions(path)[0].solution] == ["7"] * 4


def test_the_working_under_answer_survives_a_target(save):
    (problem,) = load_problems(save([{"question": "3 + 4?", "answer": "Add them.\n#### 7", "target": "7"}]))
    assert (problem.answer, problem.solution) == ("7", "Add them.")


def test_a_data_set_overrules_a_bare_answer(save):
    path, problems = save([{"id": "p", "answer": "8", "response": "It is 8."}]), [Problem("p", "3 + 4?", "7")]
    assert match_problems(read_responses([path]), problems, "sums")[0][1].gold == "7"
    assert match_problems(read_responses([path], {"gold": "answer"}), problems, "sums")[0][1].gold == "8"


@pytest.mark.parametrize("word", ["NaN", "nan", "NA", "<NA>", "N/A", "NULL", "None", "#N/A"])
def test_a_missing_gold_among_numbers(save, word):
    path = save(f"question,answer,response\nP?,4,x\nQ?,{word},x\n")
    with pytest.raises(MetacogError, match="line 3: no answer"):
        load_problems(path)
    assert [samples.gold for samples in read_responses([path])] == ["4", ""]


def test_among_words_it_is_an_answer(save, caplog):
    assert [p.answer for p in load_problems(save("question,answer\nNorway?,NO\nNamibia?,NA\n"))] == ["NO", "NA"]
    assert "line 3: 'NA' is taken for a gold answer" in caplog.text


def test_decimal_commas_in_responses(save):
    found = read_responses([save("id;gold;pred\na;1.200,5;1.200,5\nb;-0,5;-0,50\nc;3;3,5\n")])
    assert [(s.gold, *s.answers) for s in found] == [("1200.5", "1200.5"), ("-0.5", "-0.50"), ("3", "3.5")]
    with pytest.raises(MetacogError, match="may or may not be a decimal"):
        read_responses([save("id;gold;pred\na;1,250;1\n")])


def test_dotted_paths_in_every_reader(save):
    path = save([{"item": {"ask": ["3 + 4?"], "key": {"value": 7}}, "outputs": [{"say": "7"}, {"say": "8"}]}])
    named = {"question": "item.ask[0]", "answer": "item.key.value"}
    assert load_problems(path, columns=named)[0].answer == "7"
    assert load_instructions(path, columns={"question": "item.ask.0"})[0].question == "3 + 4?"
    assert read_responses([path], {"text": "outputs.say"})[0].texts == ["7", "8"]
    assert read_solutions(path, columns=named | {"steps": "outputs.say"})[0].steps.texts == ["7", "8"]
    with pytest.raises(MetacogError, match="Unknown answer column 'item.key.valeu'"):
        load_problems(path, columns=named | {"answer": "item.key.valeu"})


@pytest.mark.parametrize(
    "column, cells, labels",
    [
        ("label", [None, 1], [[1, 1, 1], [1, 0, None]]),
        ("mistake_index", ["N/A", 0], [[1, 1, 1], [0, None, None]]),
        ("labels", [[True, False, True], [1, 1, 0]], [[1, 0, 1], [1, 1, 0]]),
        ("label", [[1, 0], "[ True  True False]"], [[1, 0, None], [1, 1, 0]]),
        ("step_labels", [["+", "-", None]], [[1, 0, None]]),
        ("labels", [[1, 0, 1], [1, -1, -1]], [[1, None, 1], [1, 0, 0]]),
    ],
)
def test_step_labels(save, column, cells, labels):
    path = save([{"problem": "Q?", "steps": ["One.", "Two.", "Three."], column: cell} for cell in cells])
    assert [solution.labels for solution in read_solutions(path)] == labels


@pytest.mark.parametrize("cells", [[None, -1], [None, [1, 0]], [[1, 1, 1]], [[1]], [[0.9, 0.2]]])
def test_step_labels_in_doubt(save, cells):
    with pytest.raises(MetacogError, match="line 1: label must"):
        read_solutions(save([{"problem": "Q?", "steps": ["One.", "Two."], "label": cell} for cell in cells]))


def test_solutions_pose_their_problems_as_other_files_do(save):
    row = {"task": {"text": "Which is a gas?"}, "steps": ["Not tin.", "So neon."], "label": -1}
    path = save([row | {"choices": ["tin", "neon"], "answer": "neon"}])
    (solution,) = read_solutions(path, columns={"question": "task.text"})
    assert (solution.problem.answer, solution.problem.options, solution.labels) == ("B", ("tin", "neon"), [1, 1])
    assert "(B) neon" in solution.prompt
    path = save([{"problem": "Q?", "steps": ["One."], "label": "junk", "answer": gold} for gold in ("NaN", "4")])
    assert [(s.problem.answer, s.labels) for s in read_solutions(path, columns={"label": ""})] == [
        ("", None),
        ("4", None),
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Which is a gas? A) tin B) neon C) rock salt", "answer": "B"},
        {"question": ASKED, "answer": "neon"},
        {"question": "Which is a gas?", "candidates": TEXTS, "answer": "B"},
        {"question": "Which is a gas?", "mc_options": TEXTS, "reference_answer": "B", "answer": "A"},
    ],
)
def test_options_and_golds_in_other_places(save, row):
    [problem] = load_problems(save([row]))
    assert (problem.options, problem.answer) == (tuple(TEXTS), "B")


def test_a_passage_is_shown_and_replies_without_it_still_match(save):
    path = save([{"passage": "Neon glows.", "question": "Does it glow?", "answer": "yes"}])
    assert load_problems(path, columns={"passage": ""})[0].question == "Does it glow?"
    [problem] = load_problems(path)
    assert problem.question == "Neon glows.\n\nDoes it glow?"
    found = read_responses([save([{"question": "Does it glow?", "response": "Yes"}])])
    assert match_problems(found, [problem], "mine")[0][1].gold == "yes"


@pytest.mark.parametrize("gold", ["(7)", "7-"])
def test_an_accountants_negative_is_refused(save, gold):
    with pytest.raises(MetacogError, match="line 4.*negative"):
        load_problems(save(f"question,answer\na,1\nb,2\nc,{gold}\n"))


def test_a_path_may_be_text(save):
    assert len(read_solutions(str(save([{"problem": "Why?", "steps": ["So."]}])))) == 1
