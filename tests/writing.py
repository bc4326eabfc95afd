"""A scripted teacher for instruction data."""

import re

from metacog_nbs.core.records import digest


def teach(text, seed):
    """Each example's text starts with the name of the turn that wrote it."""
    if "subjects that come up" in text:
        return "Here you are:\n1. Cooking\n2. Travel"
    if topic := re.search(r"this subject: (\w+)", text):
        if "kinds of request" in text:
            return "1. Planning: A schedule.\n2. Feedback: An opinion."
        return "\n".join(f"{i}. {topic[1]} {name}" for i, name in enumerate(["Costs", "Safety", "Timing"], 1))
    if "single paragraph" in text or "poor training data" in text:
        return "Briefly." if "single paragraph" in text else "Well, it depends."
    marks = {"draft": "one new example", "repair": "out of room", "critique": "Suppose that", "refine": "a better"}
    turn = max(marks, key=lambda name: text.rfind(marks[name]))
    if turn == "critique":
        return "It is too general."
    return f"### Instruction:\n{turn} of {digest(text, seed)[:6]}?\n### Response:\n{turn} done."
