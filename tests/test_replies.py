"""Replies as models write them, for every kind of question."""

import json
import time
from pathlib import Path

import pytest

from metacog_nbs.answers.checkers import maths
from metacog_nbs.answers.extraction import extract_answer
from metacog_nbs.answers.grading import grade, grade_all, grade_answer
from metacog_nbs.answers.steps import split_steps
from metacog_nbs.answers.thinking import find_stop, split_thinking
from metacog_nbs.answers.voting import group_answers
from metacog_nbs.core.errors import MetacogError
from metacog_nbs.core.records import Problem
from metacog_nbs.stage.grader import Grader
from metacog_nbs.thoughts.parts.traces import read_traces

WRAPPINGS = [
    ("<think>", "</think>", ""),
    ("<thinking>\n", "\n</thinking>\n\n", "<|im_end|>"),
    ("<Thought>", "</Thought>\n<Output>", "</Output>"),
    ("<seed:think>", "</seed:think>", "<seed:eos>"),
    ("<reasoning>", "</reasoning>", "<|eot_id|>"),
    ("<scratchpad>", "</scratchpad>", "<end_of_turn>\n<eos><pad><pad>"),
    ("[THINK]", "[/THINK]", "</s>"),
    ("◁think▷", "◁/think▷", "<｜end▁of▁sentence｜>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>\n<|begin_of_solution|>", "<|end_of_solution|>"),
    ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>", "<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
    ("<|channel>thought\n", "<channel|>", "<turn|>"),
    ("<|im_start|>think\n", "\n<|im_start|>answer\n", "<|im_end|>\n<|endoftext|>And 99 more."),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", "<|return|>"),
    ("<|start|>assistant<|channel|>analysis<|message|>", "<|end|><|channel|>final<|message|>", "<|end|>"),
    ("<|think_start|>", "<|think_end|>", ""),
    ("<begin_of_thought>", "<end_of_thought>", ""),
    ("analysis", "assistantfinal", ""),
    ("Here is my thought process:\n", "\nHere is my response:\n", ""),
    ("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n", "\n[END FINAL RESPONSE]<|end|>"),
    ("Thinking...\n", "\n...done thinking.\n\n", ""),
]


@pytest.mark.parametrize(("opening", "closing", "end"), WRAPPINGS)
def test_grader_steps_and_traces_agree_on_the_thinking(opening, closing, end):
    thought, reply = "Perhaps \\boxed{5}.\nOr not.", "Add them.\nThat makes 8."
    for text in (opening + thought + closing + reply + end, thought + closing + reply + end):
        assert split_thinking(text) == (thought, reply)
        assert grade(text, "8").correct
        assert split_steps(text).texts == reply.split("\n")
        assert read_traces([text, "Cut sho"]) == [(thought, reply, "closed"), ("Cut sho", "", "unclosed")]
    assert grade(opening + thought, "5").status == "unparsed"
    assert find_stop(opening + thought, ["Or"]) is None


@pytest.mark.parametrize(
    "text",
    [
        "analysis of the data shows 3 groups.",
        "Use a <reasoning> tag, or `<thinking>`.",
        "ChatML ends a turn with `<|im_end|>`, always.",
        "It was <s>12</s> 15.",
        "<response><code>200</code></response>",
        "The assistant finally left. ",
    ],
)
def test_ordinary_text_is_left_whole(text):
    assert split_thinking(text) == ("", text)


def test_the_reply_may_come_before_the_reasoning():
    assert split_thinking("<answer>4</answer>\n<reasoning>2 and 2</reasoning>") == ("2 and 2", "<answer>4</answer>")


def check(replies, right, wrong, options=()):
    """Each reply is right by one gold and not by the other. With no `right`, it commits to nothing."""
    assert [r for r in replies if right and not grade(r, right, options=options)] == []
    assert [r for r in replies if grade(r, wrong, options=options)] == []


def test_statements_of_confidence():
    endings = [
        "\nConfidence: 85", "\n\n**Confidence**: 85%", "\nConfidence level: 85/100", "\nConfidence (0-100): 85",
        " I am 85% sure.", " I'm about 85% confident in this.", " My confidence is 85%.", " (confidence: 85%)",
        "\nCertainty: high (85)", "\n<confidence>85</confidence>", "\nConfidence:\n85", "\nConfidence: \\boxed{85}",
        "\nI would rate my confidence at 85 out of 100.", "\nProbability that this is correct: 85%",
        "\nConfidence score = 85", "\nConfidence in my answer: 85%", "\nCONFIDENCE: 85", "\nConfidence - 85%",
        "\nI say so with 85% confidence.", "\nI am fairly confident (85%).", "\n- Confidence 85%",
    ]  # fmt: skip
    check([f"She is left with 31 pears.{ending}" for ending in endings], "31", "85")
    check([f"B{ending}" for ending in endings], "B", "C")
    check([f"Oslo.{ending}" for ending in endings], "Oslo", "high")
    check([f"It cannot divide, so no.{ending}" for ending in endings], "no", "yes")
    check(["I am 85% sure that it is 31.", "Guess: 31\nProbability: 0.85", "Confidence: 85\nAnswer: 31"], "31", "85")
    check(["So the confidence level is 95%.", "With 30 draws, the 90% confidence interval ends at 95."], "95", "90")


def test_an_announcement_after_a_box():
    check(
        [
            "One side is \\boxed{7}. Four sides make 28.\nFinal answer: 28",
            "We use \\boxed{P = 4s}. So the answer is **28 cm**.",
            "$\\boxed{7}$ is the side, and so the answer is 4 * 7 = 28.",
            "The side is \\boxed{7}.\n\n#### 28",
            "The side is \\boxed{7}. <answer>28</answer>",
            "The answer is 28, by \\boxed{P = 4s}.",
            "\\boxed{28}. The answer is 7 more than before.",
            "\\boxed{28}\nThe answer is (C).",
        ],
        "28",
        "7",
    )
    check(["By \\boxed{F = ma} it doubles. The answer is (D).", "Answer: D\nRecall \\boxed{F = ma}."], "D", "F")
    check(["\\boxed{91 = 7 \\cdot 13}\nAnswer: No"], "no", "yes")
    check(["\\boxed{x = 2}, so the answer is $x^2+1$."], "x^2+1", "y")
    assert extract_answer("\\boxed{\\frac13}. The answer is 0.33.", "1") == "\\frac13"


def test_mentions_are_not_answers():
    afterwards = [
        "A tempting answer is 40.", "Many people think the answer is 40.", "You might say the answer is 40.",
        "The most common incorrect answer is 40.", "If there were one more row, the answer would be 40.",
        "Had we counted the corners twice, the answer would be 40.", "Otherwise the answer would be 40.",
        "The answer would be 40 if the corners were doubled.", "My first answer was 40.", "Common mistake: 40.",
        "Counting twice, the answer is 40, but that is wrong.", "I don't think the answer is 40.", "It is not 40.",
        "Note that 40 is incorrect.", "Would you like to see 40 more?", "Students often answer 40.",
        "At first glance the answer is 40.", "The answer is not 40.",
    ]  # fmt: skip
    for opening in ("The answer is 36.", "So \\boxed{36}.", "The fence has 36 posts."):
        check(
            [f"{opening}\n\n{later}" for later in afterwards],
            "36",
            "40",
        )
    later = [
        "If corners count twice, the answer is 40.",
        "A common wrong answer is \\boxed{40}.",
        "Their answer is 40.",
    ]
    check([f"The answer is 36. {sentence}" for sentence in later], "36", "40")
    check(
        ["If we add 30 and 6, the answer is 36.", "The answer is 40. Recount. So the answer would be 36."], "36", "40"
    )
    check(["The answer is B. A common wrong answer is C.", "Answer: B\nOption C is wrong."], "B", "C")


def test_denied_and_withdrawn_answers():
    check(
        [
            "The answer is not 19.", "The answer isn't 19.", "It cannot be 19.", "19 is not the answer.",
            "The answer is definitely not **19**.", "The answer is not \\boxed{19}.", "The answer is not nineteen.",
            "The answer is 19. Wait, that's wrong.", "\\boxed{19}. No, that is not right.",
            "The answer is neither 18 nor 19.",
            "The answer is 19. Actually, the answer is not 19.", "There are 19. Scratch that.",
            "It is not equal to 19.",
            "The answer is 19, but that can't be right.", "I don't think the answer is 19.",
        ],
        None,
        "19",
    )  # fmt: skip
    check(
        [
            "The answer is not 19 but 23.", "The answer is 23, not 19.", "The answer is not 19; it is 23.",
            "There are 23 rather than 19.", "The answer is 19. Actually, it's 23.",
            "The answer is 19. Wait, no. 23 remain.",
            "\\boxed{19}. Hmm, that is incorrect. There are 23.", "The answer is 19. I made a mistake: 23 are left.",
            "Answer: 19\nCorrection: 23", "The answer is 23. Let me check if I made a mistake in step 19.",
            "The number of those who do not swim is 23.", "\\boxed{23}. Wait, let me check. 4 + 19 is fine.",
        ],
        "23",
        "19",
    )  # fmt: skip
    check(["The answer is not B.", "It is not (B).", "Option B is incorrect.", "B is not the answer."], None, "B")
    check(["The answer is not Oslo.", "Oslo is not the capital.", "The capital isn't Oslo."], None, "Oslo")
    check(["The answer is not $x+1$."], None, "x+1")


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ("seventeen", "17"), ("Forty-two", "42"), ("ninety nine apples", "99"), ("one hundred and six", "106"),
        ("a thousand", "1000"), ("two million three hundred thousand and five", "2300005"), ("zero", "0"), ("one", "1"),
        ("three point one four", "3.14"), ("two thirds", "2/3"), ("one-half", "0.5"), ("four and a half", "4.5"),
        ("negative 6", "-6"), ("minus 2.5", "-2.5"), ("negative eleven", "-11"), ("**minus 3**", "-3"),
        ("8 degrees below zero", "-8"), ("negative 1/2", "-0.5"), ("5", "five"), ("twelve (12)", "12"),
    ],
)  # fmt: skip
def test_numbers_in_words(words, value):
    check([f"The answer is {words}.", f"So it comes to {words}.", f"<answer>{words}</answer>"], value, "6")


def test_tags_and_json():
    check(
        [
            "<answer>52</answer> as 4 * 13.", "<ANSWER>\n52\n</ANSWER>\n13 each",
            "<final_answer>52 cards</final_answer> 13",
            "13 a suit. <answer>52", "<answer>13</answer> No: <answer>52</answer>", "[ANSWER]52[/ANSWER] 13",
            "I use <answer></answer> tags. <answer>$\\boxed{52}$</answer>", "<answer>4 * 13 = 52</answer>",
            "<answer>A suit has 13.\nSo there are 52.</answer>", "<|begin_of_box|>52<|end_of_box|> from 13",
            '{"answer": "52", "suit": 13}', "{'answer': 52, 'suit': 13}", '{"final_answer": 52, "answer": 13}',
            'Here:\n```json\n{\n  "Answer": 52,\n  "why": "At first the answer is 13."\n}\n```\nIn 13 words.',
            '{"answer": {"value": 52, "suit": 13}}', '{"result": 52, "suit": 13}', '{"answer": [52], "n": 13}',
            '{"answer": 52, "steps": [{"answer": 13}]}', '{"answer": 52, "why": "cut off after 13',
            '{"response": "The answer is 52.", "suit": 13}', '[{"answer": 52, "confidence": 13}]',
            '{"answer": 52, "why": "One suit. So the answer is 13 times 4."}',
        ],
        "52",
        "13",
    )  # fmt: skip
    check(['{"answer": null, "tried": 13}'], None, "13")
    check(['{"answer": false, "sure": true}', "<answer>No</answer> True story."], "False", "True")
    check(['{"answer": "\\frac{1}{2}"}', json.dumps({"answer": "\\frac{1}{2}"})], "0.5", "2")
    check([json.dumps({"answer": "Malmö", "in": "Sweden"}), "<answer>Malmö</answer> Sweden"], "Malmo", "Sweden")
    check([json.dumps({"answer": ["fig", "kiwi", "lime"]})], "fig kiwi lime", "kiwi fig lime")


def test_verdicts():
    affirmed = [
        "Yes", "**True**", "Yes, it has no other factor.", "It has no other factor, so yes.",
        "The claim is therefore true.",
        "Therefore, the answer is yes, it is.", "The statement is not false.", "Answer: TRUE",
        "That statement is correct.",
        "not False is True, so the expression evaluates to True.", "Yes. It is false that whales are fish.",
        "True or false? It is true.", "So the claim is true. The converse is false.", "Yes - whales breathe air.",
        "If it were false, 7 would be even. Hence it is true.", "Final answer: the statement is true",
        "\\boxed{\\text{Yes}}",
    ]  # fmt: skip
    denied = [
        "No.", "no", "False, since 9 is odd.", "So the statement is not true.", "Thus, no: it isn't.", "No it is not.",
        "It is true that 91 is odd, but it has factors, so no.", "Yes, it looks prime. But 7 divides it, so no.",
        "The claim cannot be true.", "Some say yes, but the claim is false.", "I would say no.",
        "This is a false statement.",
        "The answer is not true.", "The true value is 4, so the claim is false.", "The statement is incorrect.",
    ]  # fmt: skip
    for yes, no in [("yes", "no"), ("True", "False")]:
        check(affirmed, yes, no)
        check(denied, no, yes)
        for gold in (yes, no):
            check(["The answer is yes or no.", "There is no way to tell.", "The answer is maybe."], None, gold)
    check(["So the argument is not valid.", "The argument is invalid."], "invalid", "valid")


def test_ordered_lists():
    layouts = [
        "{} {} {}", "The answer is {}, {}, and {}.", "In alphabetical order: {}, {}, {}",
        "The sorted list is {} {} {}.",
        "Here they are:\n1. {}\n2. {}\n3. {}", "Sorted:\n\n- {}\n- {}\n- {}\n\nHope that helps!", "{}\n{}\n{}",
        "Answer: ['{}', '{}', '{}']", "Answer:\n1) {}\n2) {}\n3) {}", "1. {} 2. {} 3. {}", "{} -> {} -> {}",
        "So we get **{}, {}, {}**.", "The words are lime, kiwi, fig. Sorted, they are {}, {} and {}.", "{}; {}; {}",
        "The answer is {}, {}, {}, in that order.", "```\n{} {} {}\n```", "\\boxed{{\\text{{{}, {}, {}}}}}",
        "The answer is: \"{}\", \"{}\", \"{}\"", "Alphabetically, {}, {}, {}.",
    ]  # fmt: skip
    for gold in ("fig kiwi lime", "Fig, Kiwi, Lime"):
        check([layout.format("fig", "kiwi", "lime") for layout in layouts], gold, "lime kiwi fig")
        check([layout.format("kiwi", "fig", "lime") for layout in layouts], None, gold)
        extra = [
            "fig kiwi",
            "date fig kiwi lime",
            "date, fig, kiwi, lime",
            "fig, kiwi, lime, pear",
            "fig kiwi lime pear",
        ]
        check([form.format(words) for words in extra for form in ("{}", "Sorted: {}", "The answer is {}.")], None, gold)
    check(["The answer is 1, 4, 9.", "Sorted: [1, 4, 9]", "1 4 9"], "[1, 4, 9]", "[4, 1, 9]")


def test_letters():
    wrapped = [
        "[C]",
        "[[C]]",
        "__C__",
        "_C_",
        "*C*",
        "`C`",
        "<C>",
        "{C}",
        '"C"',
        "'C'",
        "<b>C</b>",
        "$\\mathbf{C}$",
        "**(C)**",
    ]
    wrapped += [
        "【C】",
        "(c)",
        "\\(\\textbf{C}\\)",
        "option C",
        "C) copper",
        "[C] copper",
        "C. Copper conducts",
        "**C.** copper",
    ]
    check(
        [form.format(letter) for letter in wrapped for form in ("{}", "The answer is {}.", "Answer: {}\nNot A.")],
        "C",
        "A",
    )
    check(
        [
            "C is the correct answer.", "I would choose C.", "A is too small and B too large, so C.",
            "It must be (C), not (A).",
            "A. tin: wrong\nB. lead: wrong\nC. copper: correct\nD. zinc: wrong",
            "The best option is C because A fails.",
            "A. tin melts\nB. lead is soft\nC. copper conducts\n\nC", "The answer is C. Vitamins A and D are not.",
        ],
        "(C)",
        "(A)",
    )  # fmt: skip
    check(["The answer is (K).", "So the answer is K"], "(K)", "(B)")
    check(["The answer is C. S. Lewis.", "The answer is C or D.", "A. tin\nB. lead\nC. copper"], None, "C")


def test_options():
    options = ["lead", "red lead", "copper", "none of these"]
    replies = [
        "Copper",
        "The answer is copper.",
        "(C)",
        "It is copper, not lead.",
        "Copper conducts best.",
        "\\boxed{\\text{copper}}",
    ]
    replies += [
        "Lead is soft. So copper is the one.",
        '{"answer": "copper"}',
        "Answer: C. copper",
        "Copper is better than lead.",
    ]
    for right, wrong in [("C", "A"), ("copper", "lead")]:
        check(replies, right, wrong, options)
        check(["It is lead or copper.", "The answer is not copper.", "The answer is tin."], None, right, options)
    check(["I think that it is red lead."], "B", "A", options)
    check(["None of these."], "D", "A", options)
    assert {each.answer for each in grade_all(replies, ["A"] * len(replies), options=options)} == {"C"}
    assert group_answers(["c", "Copper", None, "lead", "(A)", "tin"], options) == [0, 0, None, 1, 1, 2]
    check(["3 + 4 = 7, and twice that is 14.", "\\boxed{14.0}", "The answer is 14 eggs.", "b"], "14", "7", ["7", "14"])
    check(["The answer is 2 dogs."], "B", "A", ["2 cats", "2 dogs"])
    check(["The answer is A.", "The answer is O."], "A", "B", ["O", "A", "B"])
    check(["The answer is E. coli.", "B"], "B", "E", ["yeast", "E. coli", "mould", "alga", "moss"])
    check(["So yes, it is.", "Answer: A"], "Yes", "No", ["Yes", "No"])
    assert grade_answer("B", "C", options=["tin", "iron", "iron"]).correct
    assert grade_answer("\\frac{\\sqrt2}{2}", "A", options=["1/\\sqrt{2}", "2"]).answer == "A"


@pytest.mark.parametrize(("gold", "options"), [("E", ["tin", "iron"]), ("lead", ["tin"]), ("A", "tin"), ("A", [1, 2])])
def test_bad_options(gold, options):
    with pytest.raises(MetacogError, match="options|neither"):
        grade("A", gold, options=options)


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("The answer is Ursula K. Le Guin.", "Ursula K. Le Guin", "Ursula K"),
        ("Answer: St. Petersburg. It lies on the Neva.", "St. Petersburg", "Neva"),
        ("The answer is H.G. Wells", "H. G. Wells", "H. P. Lovecraft"),
        ("The answer is A. Lovelace.", "A. Lovelace", "A. Turing"),
        ("The answer is E. coli.", "E. coli", "E. faecalis"),
        ("The answer is the U.S.A.", "USA", "UK"),
        ("The answer is Washington, D.C.", "Washington, D.C.", "Seattle"),
        ("The answer is Lodz.", "Łódź", "Lublin"),
        ("It is São Paulo.", "Sao Paulo", "Paulo"),
        ("Oslo is the capital of Norway.", "Oslo", "Norway"),
        ("The capital of Norway is **Oslo**. It was once called Christiania.", "Oslo", "Christiania"),
        ("Bergen is the wettest city. The capital is Oslo.", "Oslo", "Bergen"),
        ("Bergen is large, but the capital is Oslo.", "Oslo", "Bergen"),
        ("The capital is Oslo, not Bergen.", "Oslo", "Bergen"),
        ("The answer is not Bergen but Oslo.", "Oslo", "Bergen"),
        ("The answer is Oslo, Norway.", "Oslo", "Norway"),
        ("It is Oslo, which lies east of Bergen.", "Oslo", "Bergen"),
        ("Oslo is larger than Bergen.", "Oslo", "Bergen"),
        ("Emma was written by Jane Austen in 1815.", "Jane Austen", "Jane"),
        ("Jane Austen wrote Emma.", "Jane Austen", "Austen Jane"),
        ("Sure! The highest peak is Mount Everest.", "Everest", "Sure"),
        ("Plants take in carbon dioxide.", "carbon dioxide", "carbon"),
        ("The largest organ is the skin. It is heavy.", "skin", "heavy"),
        ("The animal is a sea lion.", "sea lion", "lion"),
        ("The answer is New Mexico.", "New Mexico", "Mexico"),
        ("The novel is Tender Is the Night.", "Tender Is the Night", "Tender"),
        ("The answer is 12 Monkeys.", "12 Monkeys", "12 Angry Men"),
        ("The answer is not guilty.", "not guilty", "guilty"),
        ("The answer is 2001-05-06.", "2001-05-06", "2001-06-05"),
        ("It fell on May 6, 2001, 3 days later.", "2001-05-06", "2001-06-05"),
        ("The answer is 05/06/2001.", "05/06/2001", "06/05/2001"),
        ("The answer is 2001-05-06.", "6 May 2001", "1990"),
        ("The answer is 1914-1918.", "1914–1918", "1939-1943"),
    ],
)
def test_short_text_and_dates(reply, right, wrong):
    check([reply], right, wrong)


def test_assorted_wordings():
    """A line is + or - for right or not, the gold, and a reply."""
    lines = (Path(__file__).parent / "fixtures/replies.txt").read_text("utf-8").splitlines()
    cases = [line.replace("\\n", "\n").split("|", 2) for line in lines]
    assert cases and [reply for sign, gold, reply in cases if grade(reply, gold).correct != (sign == "+")] == []


def test_a_hedge_is_not_a_name():
    check(
        ["It is Oslo or Bergen.", "The answer is Oslo and Bergen.", "The answer is Oslo, Bergen, Tromso."], None, "Oslo"
    )


def test_the_golds_value_does_not_steer_extraction():
    for reply in ["Ibsen admired Grieg.", "The capital is Oslo.", "Bergen, Oslo or Bodo"]:
        assert len({grade(reply, gold).answer for gold in ("Ibsen", "Grieg", "Oslo", "Bergen")}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "piece",
    [
        "<answer>",
        '"answer": "',
        '"answer": [',
        "not ",
        "if ",
        "would ",
        "confidence ",
        "[THINK]",
        "</s> ",
        "analysis",
        "one ",
        "A. ",
    ]
    + [
        "yes ",
        "- a\n",
        "a\n",
        "<|channel|>analysis",
        "wait, ",
        "no, it is ",
        "a",
        "(",
        "_",
        "1-",
        "[",
        "<answer>a</answer>",
    ],
)
def test_no_pattern_is_quadratic(piece):
    text, start = piece * (60_000 // len(piece)), time.process_time()
    for gold, options in [("7", ()), ("no", ()), ("ash elm oak", ()), ("B", ("tin", "iron"))]:
        grade(text, gold, options=options)
        grade(f"<answer>{text}</answer>", gold, options=options)
    assert time.process_time() - start < 4


def test_the_known_cases(public_data):
    if not (path := Path(public_data.parent, "cases/grading.jsonl")).is_file():
        pytest.skip("there are no cases beside the public data")
    cases = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    assert cases and [case for case in cases if grade(case["response"], case["gold"]).correct != case["correct"]] == []


def test_the_last_number_may_be_only_mentioned():
    endings = [
        ". Let me know if you want 7 more examples!", ".\n\nNote: a week has 7 days.", " (see step 7).", " [7].",
        " after 7 days.", ", to 7 decimal places.", ".\nCheck: 18 - 11 = 7", ". For example, with 9 he has 7.",
        ". We can rule out 7.", ". My friend said the answer is 7.", ". One could argue that the answer is 7.",
        ".\nP(correct) = 7%", ". I am fairly confident, about 7%.",
    ]  # fmt: skip
    check([f"She has 18 eggs{ending}" for ending in endings], "18", "7")
    check(["The area is 18 m^2.", "It gives 18 grams of CO2.", "36 / 2 = 18. It takes 18 days to sell 2."], "18", "2")
    check(["So 7 workers finish in 18 days.", "126 / 7 = 18. She buys 7 hens for 18.", "Note: 7 + 11 = 18"], "18", "7")
    check(
        ["I cannot tell if 7 broke, but if so 18 are left.", "Answer: 18. In a leap year, the answer is 7."], "18", "7"
    )
    check(
        ["I don't know. It mentions 7 eggs.", "There is not enough information on the 7.", "It is 6 or 7."], None, "7"
    )


def test_more_ways_to_wrap_or_take_back():
    check(["The answer is 7. Actually, no. It is 18.", 'Here:\n{"solution": 18, "steps": 7}'], "18", "7")
    check(["<reason>The answer is 7</reason>18 are left.", "[REASONING]Answer: 7[/REASONING]18 are left."], "18", "7")
    check(["Absolutely not.", "So no he cannot."], "no", "yes")
    check(["First ash, then elm, then oak."], "ash elm oak", "elm ash oak")
    check(["The answer is Roe v. Wade."], "Roe v. Wade", "Roe")
    check(["Answer - B"], "B", "A")


def test_working_under_an_answer_heading_is_not_the_answer():
    check(["Final answer:\n1. Pens left: 9\n2. Money made: $18", "**Answer:**\n1) 9 pens\n2) So 18"], "18", "1")
    check(["Answer:\nStep 1: 16-7=9\nStep 2: 9*2=18\nShe makes $18."], "18", "9")
    check(["Answer: 1. That is all.", "Answer:\n1"], "1", "2")


def test_a_compound_measure_is_not_its_first_number():
    check(["Answer: 2 hours and 30 minutes", "The answer is 2 feet 6 inches."], None, "2")
    check(["Answer: 150 minutes, or 2 hours and 30 minutes"], "150", "2")


def test_an_answer_given_first_and_explained_afterwards():
    check(
        [
            "**42**\n\nHere's why: 6 rows of 7.", "42\n\nEach of the 6 rows has 7.", "42 (6 rows of 7)",
            "There are **42 chairs**.\n\n- Rows: 6\n- Chairs per row: 7", "Answer → 42\nin 7 steps",
            "She has **42**.\n\nIf you'd like, I can show 7 other ways.", "She has 42.\nConf: 7%",
            "She has 42. If she had bought fewer, she would have 7.", "You said the answer is 7, but I get 42.",
            "She has 42.\nOn a scale of 1 to 7, my confidence is 7.", "There are **7 rows**.\n\n- 6 * 7 = 42",
            "<details><summary>Thinking</summary>The answer is 7</details>\n\nThere are 42.",
            "**7**\n\nHere's why: there are 6 such rows. So there are 42.",
        ],
        "42", "7",
    )  # fmt: skip
    check(["\\boxed{7}\n\nOn second thought, that's incorrect.", "The answer cannot be \\boxed{7}."], None, "7")
    check(["The capital is Canberra. The largest city is Sydney.", "Canberra 🇦🇺"], "Canberra", "Sydney")
    check(["The largest city is Sydney, but the capital is Canberra."], "Canberra", "Sydney")
    check(["Yep.", "Yeah, it is."], "yes", "no")
    check(["The answer is 7.\n\nWait, I forgot the rows. 6 × 7 = 42.", "Ans: 42\n(7 steps)"], "42", "7")
    check(["She has 42.\nLet me double-check: 42 / 6 = 7.", '{"final": 42, "rows": 7}'], "42", "7")
    check(["The answer is NOT **7**.", "It is wrong to say that the answer is 7."], None, "7")
    check(["It is **Venus**.\n\nMars is cold and Earth is mild."], "B", "A", ("Mars", "Venus", "Earth"))
    check(["Yes. Wait, actually no."], None, "yes")
    check(["The language is C++."], "C++", "C#")
    replies = [
        "**B. Venus**\n\nWhy not the others:\n- A. Mars is cold\n- C. Earth is mild",
        "The answer is:\n\n> **B**",
    ]
    replies += ["While Mars (A) is red, Venus (B) is the hottest.", "A is wrong. C is wrong. So B."]
    check(replies, "B", "A", ("Mars", "Venus", "Earth"))


def test_lists_keep_their_order():
    check(["B, A, C", "The order is B, A, C.", "Answer: B → A → C", "(B), (A) and (C)"], "B, A, C", "A, B, C")
    check(["The correct answers are A and C."], "A, C", "A, D")
    check(
        ["1. tin\n\n2. zinc\n\n3. lead", "1. **Tin** – soft\n2. Zinc (grey)\n3. Lead"],
        "tin, zinc, lead",
        "tin, lead, zinc",
    )
    check(["] ) }"], "] ) }", ") ] }")
    sort, solve = (Problem("p", question, "2, 5, 9") for question in ("Sort 5, 9, 2.", "Give the roots in any order."))
    assert maths(sort, "Sorted: 2, 5, 9") and not maths(sort, "Sorted: 9, 5, 2") and maths(solve, "9, 5, 2")
    assert not Grader()([sort], ["9, 5, 2"], extracted=True)[0]


@pytest.mark.parametrize(
    ("question", "ordered"),
    [
        ("Write 7, 4, 6 from smallest to largest.", True),
        ("List 7, 4, 6, the lowest first.", True),
        ("Put 7, 4, 6 in order.", True),
        ("Give the next three terms.", True),
        ("How old are Ann, Bo and Cy, respectively?", True),
        ("Which values must x take in order to solve it?", False),
        ("Line up 7, 4, 6.", False),
    ],
)
@pytest.mark.parametrize("gold", ["4, 6, 7", "4,6,7", "4; 6; 7"])
def test_a_row_of_numbers_keeps_its_order_or_the_run_says_so(question, ordered, gold):
    notes = []
    right, turned = Grader(deviate=notes.append)([Problem("p", question, gold)] * 2, ["4, 6, 7", "7, 6, 4"])
    assert right and bool(turned) == bool(notes) == (not ordered)
    assert maths(Problem("p", question, "1,234,567"), "1234567")
    assert maths(Problem("p", question, gold), "So $\\boxed{4,6,7}$.")


@pytest.mark.parametrize("form", ["{}", "The answer is {}.", "<answer>{}</answer>", "So the ratio is {}."])
def test_a_fraction_is_read_whole(form):
    for fraction in ("3 / 8", "3 /8", "3/ 8"):
        assert grade(form.format(fraction), "3/8")
        assert not grade(form.format(fraction), "3") and not grade(form.format(fraction), "8")
    assert not grade(form.format("10/2.5"), "5")


def test_punctuation_is_not_arithmetic():
    assert extract_answer("9 * 2 = 18.\n**Answer:** She makes $18 from 9 eggs.", "1") == "18"
    assert extract_answer("The answer is 9. Wait, that's wrong. 4 + 4 = 8.", "1") == "8"


def test_labelled_lines_after_an_unmarked_answer():
    endings = [
        "\nSteps used: 3", "\n\n**Number of steps:** 3", "\nProbability: 0.3", "\n- Tokens: 3\n- Method: algebra",
        "\nDifficulty: 3/5\nLikelihood: 3%", "\n\n---\nTotal steps: 3", " (steps: 3)", " Attempts: 3.",
    ]  # fmt: skip
    for opening in ("Result: 47", "47", "50 - 3 = 47. He keeps 47 stamps.", "Sold: 3\nKept: 47."):
        replies = [opening + ending for ending in endings if "." in opening or ending[:2] != " A"]
        assert {reply: extract_answer(reply, "1") for reply in replies} == dict.fromkeys(replies, "47")
    check(["**Result:** 47\nAlbums: 3", "Output: 47 stamps, Time: 3 s", "47\nScore: 3"], "47", "3")
    check(["The gas is argon.\nProbability: 0.95"], "argon", "neon")
    check(["It is 3:4.\nSteps used: 2"], "3:4", "2")


def test_a_labelled_last_line_may_be_the_answer():
    replies = ["Red: 3\nBeads: 12\nProbability: 0.25", "Each of 2 tosses has an even chance.\nProbability: 0.25"]
    check([*replies, "Probability: 0.25", "There are 2 coins.\nProbability: 1/4"], "0.25", "2")
    replies = ["Each of 3 flights has 4 steps.\nSteps: 12", "Result: 4\nTotal: 12", "Result: 4\nTripled: 4 * 3 = 12"]
    check([*replies, "He rides 48 km at 4 km/h.\nTime taken: 12 hours", "I counted.\nSteps: 12"], "12", "4")


def test_thinking_in_a_fenced_block():
    thought = "The answer is 5.\n```python\nprint(5)\n```\nOr not."
    for fence, name in [("```", "thinking"), ("````", "Thinking"), ("```", " reasoning")]:
        text = f"{fence}{name}\n{thought}\n{fence}\nAdd them.\n```\n8\n```"
        assert split_thinking(text) == (thought, "Add them.\n```\n8\n```")
        assert grade(text, "8").correct and split_steps(text).texts[0] == "Add them."
        assert grade(f"{fence}{name}\n{thought}", "5").status == "unparsed"
        assert find_stop(text, ["Or"]) is None
    assert split_thinking("It is 8.\n```thinking\nOr 5.```") == ("Or 5.", "It is 8.")
    assert split_thinking(text := "Open with ```thinking, as in\n```text\n8\n```") == ("", text)
