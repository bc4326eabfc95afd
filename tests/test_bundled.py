import ast
import json
import operator
import re
from fractions import Fraction
from itertools import combinations

import pytest

from metacog_nbs.core.settings import resource

TRAIN, TEST = (
    [json.loads(line) for line in resource(f"data/problems_{split}.jsonl").read_text("utf-8").splitlines()]
    for split in ("train", "test")
)
PROBLEMS = TRAIN + TEST
EQUATION = re.compile(r"([\d(][\d.+\-*/() ]*) = (\d+(?:[./]\d+)?)")
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def exactly(expression):
    def value(node):
        if isinstance(node, ast.BinOp):
            return OPERATORS[type(node.op)](value(node.left), value(node.right))
        return Fraction(ast.get_source_segment(expression, node))

    return value(ast.parse(expression, mode="eval").body)


def test_the_arithmetic_is_exact():
    assert exactly("0.1 + 0.2") == Fraction(3, 10) and exactly("(1 + 1) / 3 - 1/3") == Fraction(1, 3)


@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem["id"])
def test_every_equation_holds_and_the_last_gives_the_answer(problem):
    lines = problem["solution"].splitlines()
    assert 1 <= len(lines) <= 4
    for line in lines:
        equations = EQUATION.findall(line)
        assert len(equations) == line.count("=") > 0, line
        for expression, result in equations:
            assert exactly(expression) == Fraction(result), line
    assert result == problem["answer"]


def test_records_are_complete_and_marked():
    assert (len(TRAIN), len(TEST)) == (110, 40)
    assert len({problem["id"] for problem in PROBLEMS}) == len(PROBLEMS)
    assert {problem["topic"] for problem in TRAIN} == {problem["topic"] for problem in TEST}
    for problem in PROBLEMS:
        assert list(problem) == ["id", "question", "answer", "solution", "topic", "source"]
        assert all(isinstance(text, str) and text for text in problem.values())
        assert problem["source"] == "model-written"


def test_no_question_repeats_even_with_other_numbers():
    words = {problem["id"]: set(re.findall("[a-z]+", problem["question"].lower())) for problem in PROBLEMS}
    alike = [(a, b) for a, b in combinations(words, 2) if len(words[a] & words[b]) > 0.7 * len(words[a] | words[b])]
    assert not alike
