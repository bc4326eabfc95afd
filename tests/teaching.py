"""A scripted teacher for the skill study, whose skills are the bundled problems' topics."""

import json
import re

from metacog_nbs import load_problems

PROBLEMS = {p.question: p for split in ("train", "test") for p in load_problems("bundled", split)}


def questions(text):
    return [PROBLEMS[q] for q in re.findall(r"^Question: (.*)$", text, re.MULTILINE) if q in PROBLEMS]


def teach(text, seed):
    """Knows each question's topic. Solves only when every exemplar shares it."""
    if "Merge them" in text:
        names = text.rpartition("\n\n")[2].split()
        return json.dumps({name[:-2]: [other for other in names if other[:-2] == name[:-2]] for name in names})
    *exemplars, asked = questions(text)
    if "Do not solve it" in text:
        return json.dumps({"skill": f"{asked.topic}_{int(asked.id[-2]) % 3}", "reason": "It is so."})
    if "matters most" in text:
        return asked.topic
    return f"The answer is {asked.answer if all(e.topic == asked.topic for e in exemplars) else -1}."


def figure(report, method, metric):
    return report.results.query("method == @method and metric == @metric").iloc[0]
