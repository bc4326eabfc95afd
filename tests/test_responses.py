import json

import pytest

from metacog_nbs import MetacogError
from metacog_nbs.data.catalogue import locate
from metacog_nbs.data.responses import Samples, read_responses


@pytest.fixture
def read(tmp_path):
    def read(content, columns=None):
        path = tmp_path / ("r.csv" if isinstance(content, str) else "r.jsonl")
        path.write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
        return read_responses([path], columns)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "id,gold,pred,correct\na,0,0,TRUE\na,0,,FALSE\n",
        'id,gold,answers,verdicts\na,0,"[0, null]","[1, 0]"\n',
        'id,tags,gold,preds,verdicts\na,[easy],0,"[\'0\', None]","[True, False]"\n',
        [{"id": "a", "answer": 0, "preds": [0, None], "score": [True, False]}],
        [{"id": "a", "gt": 0, "samples": [{"pred": 0, "correct": True}, {"correct": False}]}],
        [{"id": "a", "gt": 0, "answer": [0], "passed": [1]}, {"id": "a", "gt": 0, "answer": [""], "passed": [0]}],
    ],
)
def test_shapes_agree(read, content):
    assert read(content) == [Samples("a", gold="0", n=2, answers=["0", ""], correct=[True, False])]


def test_models_are_kept_apart(read):
    found = read("question,model,response,tokens\nq,small,x,3\nq,large,y,4\nq,small,z,5\n")
    assert [(s.model, s.texts, s.tokens) for s in found] == [("small", ["x", "z"], [3, 5]), ("large", ["y"], [4])]
    assert found[0].id == found[1].id


def test_ids_that_number_the_samples(read):
    assert [s.n for s in read("id,question,response\n1,p,a\n2,p,b\n3,q,c\n4,q,d\n")] == [2, 2]


def test_reasoning_and_indentation_survive(read):
    (found,) = read([{"id": 1, "content": None, "reasoning_content": "hm"}, {"id": 1, "content": "  return 1"}])
    assert (found.texts, found.reasonings) == (["", "  return 1"], ["hm", ""])


def test_cells_as_spreadsheets_write_them(read):
    assert read("id;pred;reward\na;1;0,25\na;2;\N{MINUS SIGN}1,5\n")[0].rewards == [0.25, -1.5]
    assert read('id,pred\na,"[1, 2]"\n')[0].answers == ["[1, 2]"]
    assert read("id,pred\na,['x']\n", {"answer": "pred"})[0].answers == ["['x']"]


def test_counts_and_named_columns(read):
    found = read("tries,wins\n10,2\n10,0\n", {"n": "tries", "n_correct": "wins"})
    assert [(s.n, s.n_correct) for s in found] == [(10, 2), (10, 0)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,n,c\na,2,3\n", "3 samples cannot be right out of 2"),
        ("id,n,c\na,2.5,1\n", "whole number"),
        ("id,n,c\na,0,0\n", "no samples"),
        ("id,correct\na,perhaps\n", "line 2: 'correct' must hold true or false"),
        ("id,pred,reward\na,1,nan\n", "finite"),
        ("id,pred,correct\na,1,1\na,2,\n", "2 samples, but correct for only 1"),
        ("id,gold,pred\na,1,1\na,2,1\n", "gold answers"),
        ("id,question,correct\n1,p,1\n1,q,0\n", "two different questions"),
        ("id,n,correct\na,4,1\nb,4,2\nTotal,8,3\n", "line 4: 'Total' is a summary"),
        ("id,pred\na,\"['4', '5']\"\n", "plural name"),
        ("id,preds\na,[4]\nb,5\n", "line 3: 'preds' must hold a list"),
        ("id;pred;tokens\na;1;2.000\n", "whole number"),
        ("gold,pred\n1,1\n", "id or a question"),
        ("id,gold\na,1\n", "no samples among"),
    ],
)
def test_faults_are_named(read, content, message):
    with pytest.raises(MetacogError, match=message):
        read(content)


def test_public_files(public_data):
    boinf, qwen = (read_responses(locate(name)) for name in ("samples_boinf", "samples_qwen_math"))
    assert {(len(s.answers), len(s.tokens)) for s in boinf} == {(80, 80)} and len(boinf) == 500
    assert sum(sum(s.correct) for s in qwen) == 728 and {len(s.rewards) for s in qwen} == {8}
    ordinary, cut = (read_responses(locate(name)) for name in ("r1_math", "r1_math_mip"))
    assert all(a.texts and b.texts and a.question != b.question for a, b in zip(ordinary, cut, strict=True))
