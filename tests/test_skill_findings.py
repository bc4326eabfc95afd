"""What the skill study's stages and the diagnosis say that they found, from made-up items."""

import pytest

from metacog_nbs.diagnosis import diagnosis
from metacog_nbs.skills import alignment, clustering, inference, labelling


def found(stage, items, **values):
    findings = stage.analyse(items, stage.Params(model="m", **values))
    assert "nan" not in findings.finding and "imported" not in findings.finding
    assert findings.plot in [section.title for section in findings.sections if section.figure] or not findings.plot
    unshown = ["skills", "by_skill", "by_topic", "gate", "confidently_wrong", "skill_weights"]
    frame = findings.results.frame
    assert set(frame.metric[~frame.table.isin(unshown)]) <= findings.terms.keys()
    return findings.finding


def labelled(names, teacher="m"):
    return [
        {"id": str(i), "teacher": teacher, "fine_skill": name, "attempts": 1, "has_reason": True}
        for i, name in enumerate(names)
    ]


@pytest.mark.parametrize(
    ("items", "words"),
    [
        (labelled("abcd" * 10), "4 skill names for 40 questions, and gave the commonest, a, to 25.0% [14.2, 40.2]"),
        (labelled("a" * 40), "does little to tell questions apart"),
        (labelled(map(str, range(40))), "used only once"),
        (labelled("aab"), "too few questions"),
        (labelled(["a"] + [""] * 39), "For 39 questions it named none"),
        (labelled([""] * 4), "no usable skill"),
        (labelled("abcd" * 10) + labelled("wxyz" * 9 + "wwww", "n"), "m and n sort them alike"),
        (labelled("abcd" * 10) + labelled("z" * 40, "n"), "are not shown to sort them alike."),
    ],
)
def test_labelling(items, words):
    assert words in found(labelling, items)


@pytest.mark.parametrize(
    ("picks", "words"),
    [
        ("abcd" * 10, "100.0% [91.2, 100.0] of the time, which is above chance"),
        (sorted("abcd" * 10), "not shown to beat chance"),
        ("a" * 40, "collapsed"),
    ],
)
def test_clustering(picks, words):
    items = [
        {"id": str(i), "teacher": "m", "topic": "", "skill": pick, "fine_skill": own, "group": own, "picked": True}
        for i, (pick, own) in enumerate(zip(picks, "abcd" * 10, strict=True))
    ]
    assert words in found(clustering, items)


def solved(right, skills="abcd"):
    same = {"dataset": "d", "topic": "", "status": "wrong", "program": "", "choice": "", "topped_up": 0}
    same |= dict.fromkeys(["fallback", "truncated", "skill_repaired", "in_pool"], False)
    return [
        same
        | {"id": str(i), "method": name, "rule": name.partition("+")[0], "teacher": "m" * ("skill" in name)}
        | {"correct": i < count, "skills": [skills[i % len(skills)]]}
        for name, count in right.items()
        for i in range(40)
    ]


@pytest.mark.parametrize(
    ("items", "words"),
    [
        (solved({"cot": 0, "random": 10, "skill": 30}), "75.0% of 40 questions of d with skill examples, and 25.0%"),
        (solved({"random": 10, "skill": 30}), "is a gain beyond chance."),
        (solved({"random": 30, "skill": 10}), "is a loss"),
        (solved({"cot": 0, "random": 20, "skill": 21}), "cannot be told from none"),
        (solved({"random": 0, "skill": 1}), "at the floor"),
        (solved({"random": 40, "skill": 40}), "at the ceiling"),
        (solved({"cot": 10, "skill": 30}), "only a lead over random"),
        (solved({"random": 10, "skill": 30}, "a"), "poor test of matching"),
        (solved({"cot": 10, "skill+maj@5": 30}), "unequal numbers of samples"),
        (solved({"cot": 10}), "No other method"),
    ],
)
def test_inference(items, words):
    assert words in found(inference, items)


def test_compare_chooses_the_finding_in_either_order():
    items = solved({"cot": 4, "random": 10, "skill": 30})
    assert "with random examples, and 10.0% with fixed" in found(inference, items, compare="cot,random")


@pytest.mark.parametrize(
    ("random", "skill", "words"),
    [
        ([1, 2], [5, 4], "on 1 of 1 aspects, and trail on 0. In depth the difference is 3.00"),
        ([1, 2], [5, 4], "also longer"),
        ([2, 3], [3, 2], "not shown to differ"),
        ([3, 3], [3, 3], "same marks"),
        ([None, None], [3, 4], "too few scores"),
    ],
)
def test_alignment(random, skill, words):
    same = {"topped_up": 0, "skills": ["a"], "skill_repaired": False, "truncated": False}
    items = [
        same | {"id": str(i), "method": name, "rule": name, "tokens": tokens, "scores": {"depth": marks[i % 2]}}
        for name, marks, tokens in [("random", random, 5), ("skill", skill, 9)]
        for i in range(20)
    ]
    assert words in found(alignment, items)


@pytest.mark.parametrize(
    ("own", "decoys", "words"),
    [
        ([5, 4], [None, None], "The judge was not checked."),
        ([5, 4], [1, 3], "The judge calls 0.0% [0.0, 16.1] of answers to other queries helpful."),
        ([5, 4], [4, 1], "did not pass its check: it calls 50.0%"),
        ([2, 3], [3, 2], "leads by 0.00"),
    ],
)
def test_the_judge_of_alignment(own, decoys, words):
    same = {"topped_up": 0, "skills": ["a"], "skill_repaired": False, "truncated": False, "tokens": 5}
    same |= {"method": "random", "rule": "random"}
    items = [same | {"id": str(i), "scores": {"helpfulness": own[i % 2]}, "decoy": decoys[i % 2]} for i in range(20)]
    assert words in found(alignment, items)


@pytest.mark.parametrize(
    ("correct", "scores", "phrases"),
    [
        ([1, 0, 0], [2, 1, 0], ["(reward) tells right from wrong (AUROC 100.0", "does worse", "solving beats"]),
        ([1, 0, 0], [1, 2, 0], ["is not shown to tell right from wrong (AUROC 50.0", "does no different"]),
        ([0, 0, 0], None, ["no right and wrong answers to tell apart", "No skill could be tested"]),
    ],
)
def test_diagnosis_of_items_that_name_no_model(correct, scores, phrases):
    same = {"model": "imported", "skills": [], "confidence": "reward" if scores else "agreement"}
    same |= {"correct": correct, "groups": [0, 1, 2], "tokens": [10, 9, 11], "scores": scores}
    finding = found(diagnosis, [same | {"id": str(i)} for i in range(40)], responses="mine.csv")
    assert [phrase for phrase in ["samples of mine.csv", *phrases] if phrase not in finding] == [], finding


def test_a_skill_that_is_spelt_like_a_measure_keeps_its_name():
    terms = labelling.analyse(labelled(["calculation", "area"]), labelling.Params()).terms
    assert "calculation" not in terms and "used_once" in terms
