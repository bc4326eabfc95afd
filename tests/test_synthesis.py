"""The synthesis stage, with a scripted teacher and on the authors' lists."""

import json
import re
from collections import Counter

import pytest
from fake_server import completion, fake_server
from writing import teach

from metacog_nbs import MetacogError, load_model
from metacog_nbs.data.catalogue import locate
from metacog_nbs.data.instructions import load_instructions
from metacog_nbs.instruct import synthesis
from metacog_nbs.instruct.parts.conversation import read_example
from metacog_nbs.instruct.parts.lists import Entry, parse_list, read_list
from metacog_nbs.models.scripted import ScriptedModel


@pytest.fixture
def run(tmp_path):
    def go(script=teach, teacher=None, **values):
        teacher = teacher or ScriptedModel(script, store=tmp_path / "store")
        values = {"teacher": "t", "n_examples": 10, "n_heldout": 4, "out": tmp_path / "out"} | values
        return synthesis.run(synthesis.Params(**values), {"t": teacher}), teacher

    return go


def figure(report, metric, method="train"):
    return report.results.query("metric == @metric and method == @method")["value"].item()


def examples(report, split="train"):
    return [item for item in report.items if item.get("split") == split]


@pytest.mark.slow
def test_weights_lean_the_data_and_a_zero_leaves_a_skill_out(run, tmp_path):
    (path := tmp_path / "weights.csv").write_text("Skill;Weight\nangles;0,7\nsums;0,2\nmoney;10%\ntime;0\n")
    report, _ = run(skills=path, k=1, n_examples=300, n_heldout=0)
    drawn = Counter(item["skills"][0] for item in examples(report))
    assert set(drawn) == {"angles", "sums", "money"} and abs(drawn["angles"] - 210) < 25 and drawn["money"] < 45
    assert figure(report, "weight", "angles") == pytest.approx(70)
    assert figure(report, "share", "angles") == pytest.approx(70, abs=9)
    pairs = [item["skills"] for item in examples(run(skills=path, n_examples=30)[0])]
    assert all(len(set(pair)) == 2 for pair in pairs)
    assert [item["skills"] for item in examples(run(skills=path, n_examples=10)[0])] == pairs[:10]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        *((f"a,1\nb,{bad}", "line 3.*plain number") for bad in ["", "-1", "nan", "inf", "high", '"1,000"']),
        ("a,1\nb,2\nTotal,3", "sum of the weights"),
        ("a,1\nb,1\na,2", "second weight"),
        ("a,1\nb,0", "needs 2 skills, but there are 1"),
    ],
)
def test_bad_weights_are_refused(run, tmp_path, rows, message):
    (path := tmp_path / "weights.csv").write_text(f"skill,weight\n{rows}\n")
    with pytest.raises(MetacogError, match=message):
        run(skills=path)


def test_five_turns_make_data_sets_that_load_again(run):
    report, _ = run()
    assert [figure(report, name, "extraction") for name in ("topics", "skills", "query_types")] == [2, 6, 2]
    assert Counter(item["query_type"] for item in examples(report)) == {"Planning": 5, "Feedback": 5}
    assert all(item["turns"] == 5 and len(set(item["skills"])) == 2 for item in examples(report))
    for split, count in [("train", 10), ("test", 4)]:
        alpaca, chats = (load_instructions(report.out / form, split) for form in ("alpaca", "messages"))
        assert [(p.question, p.solution) for p in alpaca] == [(p.question, p.solution) for p in chats]
        assert len(alpaca) == count
        assert all(p.question.startswith("refine") and p.solution.startswith("repair") for p in alpaca)
    assert "10 for training and 4 held out" in (report.out / "DATA_CARD.md").read_text()
    used = {skill for item in examples(report) for skill in item["skills"]}
    assert figure(report, "skill_coverage") == pytest.approx(100 * len(used) / 6)


@pytest.mark.slow
def test_growing_pays_only_for_the_new_examples(run):
    small, _ = run()
    large, teacher = run(n_examples=40)
    assert teacher.usage["new"] == 30 * 5
    assert examples(large)[:10] == examples(small) and examples(large, "test") == examples(small, "test")
    assert figure(large, "kept") == 40 > figure(large, "skill_combinations")
    assert run(n_examples=40)[1].usage["new"] == 0


@pytest.mark.slow
def test_the_saved_lists_give_the_same_examples(run, tmp_path):
    first, _ = run()
    lists = {"skills": first.out / "skills.txt", "query_types": first.out / "query_types.json"}
    again, teacher = run(**lists, out=tmp_path / "again")
    assert examples(again) == examples(first) and teacher.usage["new"] == 0


@pytest.mark.slow
def test_only_truncated_replies_are_repaired_and_none_is_kept(run, tmp_path):
    def handler(call):
        text = "\n\n".join(turn["content"] for turn in call.body["messages"])
        reply = teach(text, call.body["seed"])
        cut = "request: Planning" in text and ("Feedback" in text or reply.count("refine"))
        hopeless = "request: Feedback" in text and len(call.body["messages"]) > 4 and "doomed" in text
        return completion(reply, "length" if cut or hopeless else "stop")

    (skills := tmp_path / "skills.txt").write_text("doomed\nb_one\nc_two\nd_three\n")
    with fake_server(handler) as server:
        teacher = load_model("openai:toy", base_url=server.url)
        report, _ = run(teacher=teacher, repair="truncated", skills=skills, n_examples=16)
    found = Counter()
    for item in examples(report):
        if item["query_type"] == "Planning":
            expected = "kept", ["draft", "critique", "refine", "repair again"]
        elif "doomed" in item["skills"]:
            expected = "truncated", ["draft", "critique", "refine", "repair again"]
        else:
            expected = "kept", ["draft", "critique", "refine"]
        assert (item["status"], list(item["text"]["turns"])) == expected
        found[expected[0], len(expected[1])] += 1
    assert len(found) == 3 and figure(report, "truncated") == found["truncated", 4]


def test_unreadable_replies_are_redone_and_counted(run):
    def mumble(text, seed):
        return "Hmm." if "Write one new example" in text and "request: Planning" in text else teach(text, seed)

    report, _ = run(mumble)
    assert [figure(report, name) for name in ("kept", "unparsed", "redone")] == [5, 5, 5]


@pytest.mark.slow
def test_duplicates_go_and_overlaps_are_flagged(run, tmp_path):
    def repeat(text, seed):
        asked = "How do I boil an egg?" if "request: Planning" in text else "Why is the sky so very blue today?"
        return f"### Instruction:\n{asked}\n### Response:\nLike so." if "new example" in text else teach(text, seed)

    (exam := tmp_path / "exam.jsonl").write_text(json.dumps({"id": "q7", "instruction": "how do I boil an egg"}))
    report, _ = run(repeat, n_heldout=0, eval_prompts=exam)
    assert [figure(report, name) for name in ("kept", "duplicate", "overlaps")] == [2, 8, 1]
    saved = json.loads((report.out / "alpaca/train.json").read_text())
    assert sorted(row["overlaps"][-2:] for row in saved) == ["", "q7"]
    report, _ = run(repeat)
    assert (figure(report, "kept"), figure(report, "kept", "heldout")) == (0, 2)
    assert (report.out / "alpaca/test.json").exists() and not (report.out / "alpaca/train.json").exists()


def test_ablations_replace_the_first_fifth_of_the_training_responses(run):
    report, _ = run(ablations="brevity,junk")
    good = load_instructions(report.out / "alpaca")
    for name, reply in [("brevity", "Briefly."), ("junk", "Well, it depends.")]:
        spoilt = load_instructions(report.out / f"alpaca_{name}")
        assert [p.question for p in spoilt] == [p.question for p in good]
        assert [p.solution for p in spoilt] == [reply] * 2 + [p.solution for p in good[2:]]
        assert load_instructions(report.out / f"alpaca_{name}", "test") == load_instructions(
            report.out / "alpaca", "test"
        )
        assert figure(report, "replaced", name) == 2


def test_skills_from_existing_instructions(run):
    def label(text, seed):
        if request := re.search(r"Request: (.*)", text):
            return json.dumps({"skill": "skill_" + "abcd"[len(request[1]) % 4] * 2, "reason": "It does."})
        if "Merge them" in text:
            return json.dumps({"early": ["skill_aa", "skill_bb"], "late": ["skill_cc", "skill_dd"]})
        return teach(text, seed)

    report, _ = run(label, dataset="bundled", grouping="model")
    assert report.items[0]["skills"] == ["early", "late"] and figure(report, "labelled", "extraction") == 40
    assert {item["query_type"] for item in examples(report)} == {""} and figure(report, "kept") == 10


@pytest.mark.slow
def test_no_text_is_left_without_keep_text(run):
    run(seed=1)
    report, _ = run(keep_text=False)
    assert not (report.out / "alpaca/train.json").exists() and list(report.out.glob("alpaca/train.earlier-*.json"))
    assert not any("refine of" in path.read_text() for path in report.out.glob("*.*"))


def test_the_card_lists_what_differs_from_the_paper(run):
    report, _ = run(repair="truncated", temperature=0.5)
    card = (report.out / "DATA_CARD.md").read_text()
    assert "- repair is truncated; the paper has always." in card and "- temperature is 0.5; the paper has 1." in card
    assert "a list of 6, and a turn had at most 1024 tokens" in card and "- k is" not in card
    assert "- Borrowing: 0 take wording" in card


def test_bad_input_is_named(run):
    with pytest.raises(MetacogError, match="needs 7 skills, but there are 6"):
        run(k=7)
    with pytest.raises(MetacogError, match="only one"):
        run(dataset="bundled", skills="x.txt")
    with pytest.raises(MetacogError, match="alpaca_eval"):
        run(eval_prompts="alpaca_evl")


@pytest.mark.parametrize(
    "reply",
    [
        "### Instruction:\nAsk.\n### Response:\nSay.",
        'Sure!\n\n**Instruction:** "Ask."\n\n---\n\n**Response**:\nSay.',
        "## Refined Query\nAsk.\n## Refined Response\nSay.",
        "```markdown\n### Instruction:\nAsk.\n### Response:\nSay.\n```",
        "### Instruction:\nAsk.\n### Response:\nSay.\n### Instruction:\nMore.",
        "### Instruction:\nAsk.\n### Response:\nSay.\n\nKind of request: x\nSkills: a, b",
        "**### Instruction:**\nAsk.\n### Response (revised):\nSay.\n\n---\n\nThis revised version fits the limit.",
        "Here it is:\n```\n### Instruction:\nAsk.\n### Response:\nSay.\n```\nEnjoy.",
    ],
)
def test_headings(reply):
    assert read_example(reply) == ("Ask.", "Say.")


@pytest.mark.parametrize(
    "response",
    [
        "Good: The response is clear.\nWeak: It is generic.",
        "Say.\n\n**Good:**\n- Clear.\n\n**Weak:** \n- Generic.",
        "Say.\n\n**### Good Points:**\nClear.\n**### Weak Points:**\nGeneric.",
        "**### Instruction:**\nAsk again.\n**### Response:**\nSay.",
        "**A plan**\n\n**### Instruction:**\nAsk again.",
        "Say.\n### Response:\nSay again.",
    ],
)
def test_a_response_that_holds_our_headings_or_the_critique_is_not_trained_on(run, response):
    def muddle(text, seed):
        muddled = "Write one new example" in text and "request: Planning" in text
        return f"### Instruction:\nAsk.\n### Response:\n{response}" if muddled else teach(text, seed)

    report, _ = run(muddle, n_examples=2, n_heldout=0)
    assert [figure(report, name) for name in ("kept", "unparsed", "redone")] == [1, 1, 1]


def test_feedback_may_say_what_is_good_and_weak():
    response = "Good: your opening.\nWeak verbs slow the middle.\n### Response times:\nKeep them short."
    assert read_example(f"### Instruction:\nAsk.\n### Response:\n{response}") == ("Ask.", response)


def test_headings_inside_an_example_do_not_split_it():
    parts = (
        "Why this?\nResponse: 404",
        "Do so.\n### Instructions:\n```\n### Instruction:\n```\nThis revised version is short.",
    )
    assert read_example("### Instruction\n{}\n### Response\n{}".format(*parts)) == parts
    assert read_example("### Instruction:\n{}\n### Response:\n{}".format(*parts)) == parts


@pytest.mark.parametrize(
    "text",
    [
        "1. One\n2. Two",
        "Here:\n\n- One\n- Two\n\nEnjoy it.",
        "One\nTwo\n",
        "# Skills\n\n- One\n- Two",
        "## A\n- One\n## B\n- Two",
        "**1. One**\n  1. deep\n**2. Two**: more",
    ],
)
def test_lists(text):
    assert [entry.name for entry in parse_list(text)] == ["One", "Two"]


def test_a_file_of_plain_lines_loses_none(tmp_path):
    (path := tmp_path / "skills.txt").write_text("Skill\nOne\n- Two\nThree: a third\n", encoding="utf-16")
    assert read_list(path) == [Entry("One"), Entry("Two"), Entry("Three: a third")]
    assert read_list(path, described=True)[1:] == [Entry("One"), Entry("Two"), Entry("Three", "a third")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.md", "# Mine\n\n## Code\n- .NET\n## Other\n1. 1.5x reading\n"),
        ("a.txt", "# exported\nSkills:\n.NET\n1.5x reading"),
        ("a.json", '[".NET", "1.5x reading"]'),
        ("a.csv", "```csv\nskill,type\n.NET,code\n1.5x reading,other\n```\n"),
    ],
)
def test_skills_are_read_as_written(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_list(tmp_path / name) == [Entry(".NET"), Entry("1.5x reading")]


def test_query_types_may_have_a_heading_each():
    text = "# Types\n## One\nThe first.\n- Say it\n## Two\nThe second."
    assert parse_list(text, described=True) == [Entry("One", "The first. - Say it"), Entry("Two", "The second.")]


def test_remarks_and_refusals_do_not_become_data(run):
    def grudging(text, seed):
        if text.count("out of room") == 2:
            return "My last reply was complete, so there is no need to write it again."
        refused = "poor training data" in text or ("subject: Travel" in text and "distinct skills" in text)
        return "I'm sorry, but I can't help with that." if refused else teach(text, seed)

    report, _ = run(grudging, ablations="junk")
    assert (figure(report, "skills", "extraction"), figure(report, "failed_lists", "extraction")) == (3, 1)
    assert {p.solution for p in load_instructions(report.out / "alpaca_junk")} == {"refine done."}
    assert figure(report, "replaced", "junk") == 0


def test_the_authors_lists(public_data):
    skills, types = (
        read_list(locate(f"instruct_skillmix_{name}")[0], name == "queries") for name in ("skills", "queries")
    )
    assert (len(skills), len(set(skills)), len(types)) == (1143, 1132, 16)
    assert all(len(kind.name) < 50 < len(kind.definition) for kind in types)
