import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from metacog_nbs.answers.extraction import extract_answer, last_boxed
from metacog_nbs.answers.grading import grade, grade_all, grade_answer
from metacog_nbs.core.errors import MetacogError

EQUAL = [
    (r"\left(4,\infty\right)", r"(4,\infty)"), (r"12.5\%", "12.5"), (r"40\%", "40"), (r"50\%", "0.5"),
    ("x>4", r"(4,\infty)"), (r"1\,250", "1250"), ("1 250", "1250"), ("10{,}000", "10000"), (r"\$1,250.00", "1250"),
    (r"12\text{ cm}", "12"), ("12 centimetres", r"12\text{ cm}"), (r"2\text{ million}", "2000000"),
    (r"\sqrt{12}", r"2\sqrt{3}"), (r"\sqrt{2}", "2^{1/2}"), ("x=5", "5"), ("2+3=5", "5"), ("y=3+2x", "y = 2x + 3"),
    (r"1\frac{1}{4}", "1.25"), ("1 1/4", "5/4"), ("1½", "1.5"), (r"\frac43", "4/3"), ("007", "7"), ("18", "18.0"),
    ("2/3", "0.6666666667"), ("0.666667", "0.6666666667"), ("0.3", "0.30000000000000004"), ("3.14159", r"\pi"),
    (r"4.5 \times 10^{33}", "4.5e33"), ("0.00001", "1e-5"), ("10^{-5}", "1e-5"), ("-1/3", "-1./3"),
    ("5, 3", "3 (ft); 5 (ft)"), ("4", "4 (DVDs)"), ("4 times", "4"), ("4", "4 (quarters)"),
    ("9", "9 (apples)"), ("9 apples", "9 (apples)"), ("6", "6th"), ("11, 9", "9; 11"), ("eight", "8"),
    (r"\text{East}", "east"), ("mrs hilt", "Mrs. Hilt"), (r"\textbf{(C)}", "C"), ("yx", "xy"),
    (r"4:30 \text{ PM}", r"\text{4:30 p.m.}"), ("16:30", "4:30 pm"), ("5/6", "5:6"), ("52_{8}", "52_8"),
    (r"90^\circ", "90"), (r"3\sqrt{2}\text{ cm}", r"\sqrt{18}"), ("(0.5, 2)", r"(\frac{1}{2},2)"), ("2π", r"2\pi"),
    ("-5i+6", "6 - 5i"), (r"1+\sqrt{19}, 1-\sqrt{19}", r"1 \pm \sqrt{19}"), ("[-2,7]", r"x \in [-2,7]"),
    (r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"), ("sqrt(8)", r"2\sqrt2"),
    (r"f(x)=2x", "x+x"), (r"\frac{1}{\sqrt2}", r"\frac{\sqrt2}{2}"), (r"\sqrt{3+2\sqrt2}", r"1+\sqrt2"),
]  # fmt: skip
UNEQUAL = [
    (r"\frac{2}{9}", r"\frac{2}{7}"), ("2x+y=5", "7x-y=5"), (r"2\sqrt{3}", "2"), (r"1\,250", "251"),
    (r"\frac{1}{2^{81}}", r"\frac{1}{2^{80}}"), ("0.0000004", "0.0000001"), ("(0.0000004, 1)", "(0.0000001, 1)"),
    ("4s", "4t"), ("2", "2h"), (r"12\text{ km}", r"12\text{ cm}"), (r"2\text{ million}", "2"), ("7x-y=5", "5"),
    ("x+y=5", "5"), ("eat", "tea"), ("101_3", "101_2"), ("2:15", "4:30"), ("4:30 am", "4:30 pm"), ("3 or 4", "4"),
    ("0.67", "2/3"), ("1.57", "1.6"), ("4.4e33", "4.5e33"), ("3.14", r"\pi"), ("-5", "5"), ("1/0", "1"),
    ("1000001", "1000000"), ("118558.04", "118558.0"), ("2^{200}+1", "2^{200}"), ("(1,2)", "(2,1)"), ("(1,2]", "(1,2)"),
    ("2 pi", "2"), ("2 ab", "2"), ("5!", "5"), ("3i", "3"), (r"5\text{ cm}^2", r"5\text{ cm}"), ("B", "C"),
    ("45, 90", "45; 45; 90"), ("2 (x+y)", "2"), ("2 (x/y)", "2"), ("2 times x", "2"), ("2 thirds", "2"),
    ("x=1", "y=1"), ("1, 250", "1250"), (r"\sqrt2\text{ km}", r"\sqrt2\text{ cm}"), ("x^2", "x"), ("5^2", "5"),
]  # fmt: skip


@pytest.mark.parametrize(("first", "second"), EQUAL)
def test_equal_answers(first, second):
    assert grade(rf"\boxed{{{first}}}", second).status == "correct"
    assert grade(rf"\boxed{{{second}}}", first).status == "correct"


@pytest.mark.parametrize(("first", "second"), UNEQUAL)
def test_unequal_answers(first, second):
    assert grade(rf"\boxed{{{first}}}", second).status == "wrong"
    assert grade(rf"\boxed{{{second}}}", first).status == "wrong"


def test_only_a_scientific_gold_forgives_finer_digits():
    assert grade_answer("4.47e33", "4.5e33").correct
    assert not grade_answer("4.5e33", "4.47e33").correct


@pytest.mark.parametrize(
    ("response", "kind", "answer"),
    [
        ("So she pays $1,250.00.", "0", "1,250.00"),
        ("14, in all, I think", "0", "14"),
        (r"\boxed{\frac{2}{9}}", "0", r"\frac{2}{9}"),
        (r"First \boxed{4}. No, that is wrong. It is \boxed{6}", "0", "6"),
        (r"\boxed{4}. That was wrong. The final answer is 6.", "0", "6"),
        (r"\boxed{4}. This answer is 2 more than before.", "0", "4"),
        (r"<think>maybe \boxed{9}</think> The answer is 8.", "0", "8"),
        (r"maybe \boxed{9}</think>I cannot say.", "0", None),
        (r"<think>maybe \boxed{9}", "0", None),
        (r"\fbox{6}", "0", "6"),
        (r"$\boxed 6$ of 7", "0", "6"),
        (r"Use \boxed{}. The answer is 5.", "0", "5"),
        ("#### 18\nThat took 3 steps.", "0", "18"),
        ("#### Step 1\nAdd 2 and 5 to get 7.", "0", "7"),
        ("A: 3 hens lay 2 each. That makes 6 eggs.", "0", "6"),
        ("**Answer:** $18 for 2 days", "0", "18"),
        ("**Final Answer**\n\n18\n\nI checked 2 times.", "0", "18"),
        ("The answer is 9 * 2 = 18.", "0", "18"),
        ("The answer is 18 (9 * 2 = 18, less 0).", "0", "18"),
        ("The answer is -1./3", "0", "-1./3"),
        ("The answer is -$5.", "0", "-5"),
        ("The answer is 2 million.", "0", "2 million"),
        ("The answer is 3 or 4.", "0", "3 or 4"),
        (r"The answer is $2\sqrt{3}$.", "0", r"2\sqrt{3}"),
        ("The answer is 12 km.", "0 cm", "12 km"),
        ("She earns **$18** in 7 days.", "0", "18"),
        ("She read pages 10-12", "0", "12"),
        ("The answer is 5.\n\nQuestion: And 2 more?\nThe answer is 7.", "0", "5"),
        ("Die Antwort lautet 70.000 Dollar.", "0", "70000"),
        ("La réponse est 2,5 pour 3 jours.", "0", "2.5"),
        ("Ответ: 1 250 рублей за 3 дня", "0", "1 250"),
        ("答案是18元，共3天。", "0", "18"),
        ("উত্তর: ১৮", "0", "18"),
        ("The answer is (B), as 3 is odd.", "E", "B"),
        ("Answer: C. A bank holds money.", "E", "C"),
        ("A bank holds money, so I pick **D**.", "E", "D"),
        ("B) a bank", "E", "B"),
        ("A bank is a place.", "E", None),
        ("The answer is a bank.", "E", None),
        ("The answer is A or B.", "E", None),
        ("The answer is **Paris**, of course.", "Rome", "Paris"),
        ("Yes, since 4 is even.", "no", "Yes"),
        ("They leave at 4:30 pm sharp.", "1:00", "4:30 pm"),
        (r"The answer is \(x^2 + 1\).", "x+y", "x^2 + 1"),
        (r"So $\boxed{1}$ and $\boxed{-2}$.", "0, 5", "1, -2"),
        ("The answer is 18 eggs.", None, "18"),
        ("The answer is (1, 2).", None, "(1, 2)"),
        ("The answer is B.", None, "B"),
        ("", None, None),
    ],
)
def test_extraction(response, kind, answer):
    assert extract_answer(response, kind) == answer


def test_fallback_is_flagged():
    grades = grade_all(["So she pays $1,250.00.", "Answer: 1250", "No idea."], [1250, "1250", "Add.\n#### 1,250"])
    assert [(each.status, each.fallback) for each in grades] == [
        ("correct", True),
        ("correct", False),
        ("unparsed", False),
    ]


@pytest.mark.parametrize("piece", ["\\boxed{", "{", "9", "1,", "1 ", " ", "\n", "$", "\\(", "*", "answer is ", "#### "])
@pytest.mark.slow
def test_long_repetition_is_read_quickly(piece):
    start = time.process_time()
    for gold in ("7", "B", "east"):
        assert not grade(piece * 20_000, gold).correct
        assert not grade("\\boxed{" + piece * 20_000 + "}", gold).correct
    assert time.process_time() - start < 3


@pytest.mark.parametrize(
    "call",
    [
        lambda: grade("7", ""),
        lambda: grade("7", None),
        lambda: grade("7", float("nan")),
        lambda: grade(None, "7"),
        lambda: grade("7", "7", seconds=0),
        lambda: grade_all(["7"], ["7", "8"]),
        lambda: grade_all("78", "78"),
    ],
)
def test_bad_input(call):
    with pytest.raises(MetacogError):
        call()


@pytest.mark.slow
def test_a_huge_power_times_out_and_the_next_answer_is_graded():
    assert grade(r"\boxed{7^{7^{7^{7}}}-1}", "3", seconds=0.5).status == "timeout"
    assert grade(r"\boxed{\sqrt{9}}", "3", seconds=0.5).status == "correct"


@pytest.mark.slow
def test_waiting_for_the_processor_does_not_count():
    assert grade_answer("z+z", "2z").correct
    workers = [child for child in psutil.Process().children() if "popen_loky" in " ".join(child.cmdline())]
    assert workers
    with ThreadPoolExecutor(1) as threads:
        for worker in workers:
            os.kill(worker.pid, signal.SIGSTOP)
        verdict = threads.submit(grade_answer, "z+z+z", "3z", seconds=0.5)
        time.sleep(0.8)
        for worker in workers:
            os.kill(worker.pid, signal.SIGCONT)
        assert verdict.result().correct


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a memory limit")
@pytest.mark.slow
def test_the_worker_has_a_memory_limit():
    assert grade_answer("w+w", "2w").correct
    (worker,) = (child for child in psutil.Process().children() if "popen_loky" in " ".join(child.cmdline()))
    assert 0 < worker.rlimit(psutil.RLIMIT_AS)[0] - worker.memory_info().vms < 3 * 1024**3


def test_threads():
    with ThreadPoolExecutor(4) as threads:
        grades = threads.map(grade, [r"\boxed{2}", *(rf"\boxed{{\sqrt{{{n}}}}}" for n in range(2, 7))], ["2"] * 6)
    assert [each.correct for each in grades] == [True, False, False, True, False, False]


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_plain_answers_no_worker(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, psutil\n"
        "from metacog_nbs import grade\n"
        "print(grade('A: 18', '18.0').correct, grade('Answer: tea', 'eat').correct, psutil.Process().children())\n"
        "print(grade('Answer: x+x', '2x').correct, 'sympy' in sys.modules)\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr, done.returncode) == ("True False []\nTrue False\n", "", 0)


def rows(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def test_agrees_with_every_gsm8k_verdict(public_data):
    agreed = [
        grade(sample["solution"], row["ground_truth"].rpartition("A:")[2]).correct == sample["is_correct"]
        for row in rows(public_data / "gsm8k/example_model_solutions.jsonl")
        for sample in row.values()
        if isinstance(sample, dict)
    ]
    assert (sum(agreed), len(agreed)) == (5276, 5276)


def test_agrees_with_all_but_one_qwen_verdict(public_data):
    verdicts = [
        (row["idx"], grade(response, row["gt"]).correct, score)
        for row in rows(public_data / "samples_qwen_math/math_cot_100.jsonl")
        for response, score in zip(row["code"], row["score"], strict=True)
    ]
    assert len(verdicts) == 800
    # The published verdict there rejects a right answer over a thousands separator.
    assert [verdict for verdict in verdicts if verdict[1] != verdict[2]] == [(72, True, False)]


def test_reference_solutions_are_correct(public_data):
    pairs = [(row["solution"], row["answer"]) for row in rows(public_data / "math500/test.jsonl")]
    pairs += [(row["solution"], last_boxed(row["solution"])) for row in rows(public_data / "minerva_math/test.jsonl")]
    assert [gold for solution, gold in pairs if not grade(solution, gold).correct] == []


@pytest.mark.parametrize(
    ("answer", "gold", "right"),
    [
        (r"12^{\mathrm{th}}", "12", True),
        (r"12^{th}", "12", True),
        (r"2^\text{nd}", "2", True),
        (r"3^{\text{rd}} \text{ grade}", "3", True),
        (r"11^{\text{th}}", "12", False),
        (r"2^{nd}", "2", False),
    ],
)
def test_raised_ordinals(answer, gold, right):
    assert grade(rf"\boxed{{{answer}}}", gold).correct == right
