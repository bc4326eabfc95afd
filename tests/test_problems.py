import json

import pytest

from metacog_nbs.core.errors import MetacogError
from metacog_nbs.core.records import Problem
from metacog_nbs.data import catalogue
from metacog_nbs.data.problems import load_problems, splits
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.sampling import coverage


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setattr(catalogue, "_download", lambda entry, target: pytest.fail(f"{entry.path} is missing"))


@pytest.fixture
def load(tmp_path):
    def load(content, name="quiz.csv", **options):
        if not isinstance(content, str):
            content, name = "\n".join(map(json.dumps, content)), "quiz.jsonl"
        (tmp_path / name).write_text(content, encoding="utf-8")
        return load_problems(str(tmp_path / name), **options)

    return load


@pytest.mark.parametrize(
    "row, answer, solution",
    [
        ({"en": "Q?", "answer": 0}, "0", ""),
        ({" QUESTION ": " Q?\r\n", "Final Answer": "007"}, "007", ""),
        ({"question": "Q?", "prompt": "Solve: Q?", "answer": ["1/2"]}, "1/2", ""),
        ({"question": "Q?", "answer": "2 * 600 = <<2*600=1200>>1200\n#### 1,200"}, "1,200", "2 * 600 = 1200"),
        ({"problem": "Q?", "solution": "Add.\n#### 5"}, "5", "Add."),
        ({"problem": "Q?", "solution": r"\boxed{1}, no, \boxed{2^{3}}"}, "2^{3}", r"\boxed{1}, no, \boxed{2^{3}}"),
        ({"problem": "Q?", "answer": r"$\boxed{4}$"}, "4", ""),
        ({"problem": "Q?", "answer": "#### Step 1\nSo \\boxed{4}"}, "4", "#### Step 1\nSo \\boxed{4}"),
        ({"problem": "Q?", "solution": "42"}, "42", ""),
        ({"problem": "Q?", "answer": "8", "solution": "1 << 3 = 8 >> 0"}, "8", "1 << 3 = 8 >> 0"),
    ],
)
def test_usual_forms(load, row, answer, solution):
    assert load([{"id": 0, **row}]) == [Problem("0", "Q?", answer, solution)]


def test_named_columns(load):
    text = "Week 1\nid,Task,Result,answer\n1,Q?,4,x\n1,R?,5,y\n"
    problems = load(text, columns={"question": "task", "answer": "Result", "id": ""})
    assert [(p.question, p.answer) for p in problems] == [("Q?", "4"), ("R?", "5")]
    with pytest.raises(MetacogError, match="Did you mean 'answer'"):
        load(text, columns={"anser": "Result"})


@pytest.mark.parametrize(
    "content, cause",
    [
        ("question,answer\nQ?,1\nR?,\n", "line 3: no answer"),
        ("question,answer\nQ?,#DIV/0!\n", "line 2: no answer"),
        ("question,answer\n,1\n", "line 2: the question is missing"),
        ("question,solution\nQ?,Add them up.\n", "line 2: no answer in 'solution'"),
        ("question,problem,answer\nQ?,R?,1\n", "'question' or 'problem'"),
        ("Q?\t1\nR?\t2\n", "no question column"),
        ("id,question,answer\na,Q?,1\na,R?,2\n", "line 3: the id 'a' was already used at .*line 2"),
        ("question;answer\nQ?;1,250\n", "line 2: the mark in the answer '1,250'"),
        ("question;answer\nQ?;2,5\nR?;1.250\n", "line 3: the mark in the answer '1.250'"),
        ([{"question": "Q?", "answer": [1, 2]}], "line 1: 'answer' holds a list"),
        ([{"question": "Q?", "answer": float("nan")}], "line 1: no answer"),
    ],
)
def test_faults_name_their_line(load, content, cause):
    with pytest.raises(MetacogError, match=f"quiz.*{cause}"):
        load(content)


def test_other_answers_settle_the_decimal_mark(load):
    assert [p.answer for p in load("question;answer\nQ?;2,5\nR?;1,250\nS?;1.000,5\n")] == ["2.5", "1.250", "1000.5"]
    assert [p.answer for p in load("question;answer\nQ?;2.5\nR?;1,250\n")] == ["2.5", "1,250"]
    assert load('question,answer\nQ?,"2,5"\n')[0].answer == "2,5"


def test_made_ids_are_unique_and_survive_sorting(load):
    first, second, again = load("question,answer\nQ?,1\nR?,2\nQ?,1\n")
    assert len({first.id, second.id, again.id}) == 3
    assert load("question,answer\nR?,2\nQ?,1\n", name="other.csv") == [second, first]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "set").mkdir()
    for split in ("train", "test"):
        (folder / f"{split}.jsonl").write_text(json.dumps({"id": 0, "question": f"{split}?", "answer": "007"}) + "\n")
    return folder


def test_folders_have_splits_and_files_have_none(folder):
    assert sorted(splits(folder)) == ["test", "train"] and splits(folder / "test.jsonl") == []
    assert load_problems(folder, "train") == [Problem("train-0", "train?", "007")]
    assert load_problems(folder / "test.jsonl", "train") == [Problem("0", "test?", "007")]
    with pytest.raises(MetacogError, match="no 'dev' split"):
        load_problems(folder, "dev")


@pytest.mark.slow
def test_datasets_library_offline(folder, tmp_path, monkeypatch):
    import datasets
    import huggingface_hub

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    assert splits(f"hf:{folder}") == ["train", "test"]
    assert load_problems(f"hf:{folder}") == [Problem("test-0", "test?", "007")]
    with pytest.raises(MetacogError, match="dev"):
        load_problems(f"hf:{folder}", "dev")
    configs = "- {config_name: a, data_files: test.jsonl}\n- {config_name: b, data_files: train.jsonl}\n"
    (folder / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    assert load_problems(f"hf:{folder}:a", "train")[0].question == "test?"
    with pytest.raises(MetacogError, match="hf:NAME:CONFIG"):
        load_problems(f"hf:{folder}", "train")


def test_catalogue_misuse():
    with pytest.raises(MetacogError, match="no 'train' split"):
        load_problems("svamp", "train")
    with pytest.raises(MetacogError, match="not a set of problems"):
        load_problems("processbench")


SIZES = {
    "gsm8k": [7473, 1319],
    "math": [7500, 5000],
    "math500": [500],
    "minerva_math": [272],
    "svamp": [1000],
    "asdiv": [2305],
    "addsub": [395],
    "multiarith": [600],
    "singleeq": [508],
    "singleop": [562],
    "commonsenseqa": [1221],
}


@pytest.mark.parametrize("name", SIZES)
def test_public_sets(public_data, name):
    parts = [load_problems(name, split) for split in splits(name)]
    problems = [problem for part in parts for problem in part]
    assert list(map(len, parts)) == SIZES[name] and len({p.id for p in problems}) == len(problems)
    assert all(p.question and p.answer and "####" not in p.answer + p.solution for p in problems)
    if name == "gsm8k":
        assert all(p.answer.replace(",", "").lstrip("-").isdigit() and "<<" not in p.solution for p in problems)
    if name == "math":
        assert len({p.topic for p in problems}) == 7
    if name in ("svamp", "addsub", "multiarith", "singleeq", "singleop"):
        assert not any(p.answer.endswith(".0") for p in problems)
    if name == "asdiv":
        assert [p.answer for p in problems if "(" in p.answer or p.answer == "-"] == ["-(1/3)"]


def test_mgsm_languages(public_data):
    assert load_problems("mgsm") == load_problems("mgsm:en")
    assert len({load_problems(f"mgsm:{code}")[0].question for code in catalogue.MGSM_LANGUAGES}) == 11
    lines = (public_data / "mgsm/mgsm_de.tsv").read_text(encoding="utf-8").splitlines()
    assert [p.answer for p in load_problems("mgsm:de")] == [line.split("\t")[1] for line in lines]


def test_coding_tasks(public_data):
    humaneval, mbpp = load_problems("humaneval"), load_problems("mbpp")
    assert (len(humaneval), len(mbpp)) == (164, 427)
    for task in humaneval:
        assert task.extra["entry_point"] in compile(task.question + task.solution, task.id, "exec").co_names
    assert all(task.extra["test_list"] and "def " in task.solution for task in mbpp)


@pytest.mark.parametrize(
    "content",
    [
        [{"text": "Write f.", "test_list": ["assert f() == 1"], "code": "def f(): return 1"}],
        [{"question": "Write f.", "tests": "assert f() == 1"}],
        "prompt,tests\nWrite f.,['assert f() == 1']\n",
    ],
)
def test_a_coding_task_keeps_its_tests(load, content):
    (task,) = load(content)
    assert (task.question, task.answer, task.extra["test_list"]) == ("Write f.", "", ["assert f() == 1"])


def test_a_check_function_needs_its_entry_point(load):
    row = {"prompt": "def f():\n", "test": "def check(g):\n    assert g() == 1"}
    (task,) = load([row | {"entry_point": "f"}])
    assert (task.question, task.extra) == ("def f():\n", {"test": row["test"], "entry_point": "f"})
    with pytest.raises(MetacogError, match="need an `entry_point`"):
        load([row])
    assert load([{"question": "Q?", "answer": 1, "test": True}])[0].answer == "1"


def test_a_checker_of_ones_own_needs_no_gold(tmp_path):
    (quiz := tmp_path / "quiz.csv").write_text("question\nName a tree.\nName a bird.\n")
    (tmp_path / "mine.py").write_text("def tree(problem, reply):\n    return 'tree' in problem.question\n")
    given, models = {"model": "m", "dataset": quiz, "out": tmp_path / "out"}, {"m": ScriptedModel(lambda *_: "Oak")}
    report = coverage.run(coverage.Params(checker=f"{tmp_path}/mine.py:tree", **given), models)
    assert report.results.query("table == 'coverage' and metric == 'pass@1'").value.iloc[0] == pytest.approx(50)
    with pytest.raises(MetacogError, match="no answer column.*`checker`"):
        coverage.run(coverage.Params(**given), models)
