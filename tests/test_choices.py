"""A model that always answers with the right option's text is right in every stage that grades."""

import pytest

from metacog_nbs.diagnosis import diagnosis
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.sampling import coverage
from metacog_nbs.skills import inference
from metacog_nbs.stage.ledger import Ledger
from metacog_nbs.stage.running import gather
from metacog_nbs.thoughts import thoughtology

YOUNG = {"cat": "kitten", "dog": "puppy", "sheep": "lamb", "horse": "foal"}


def knows(text, seed):
    animal = max(YOUNG, key=lambda animal: text.rfind(f"young {animal}"))
    return f"<think>Let me recall.</think>The answer is {YOUNG[animal]}."


@pytest.mark.parametrize(
    "stage, values, verdicts",
    [
        (inference, {"methods": "cot", "shots": 0}, lambda item: [item["correct"]]),
        (coverage, {"n_samples": 2}, lambda item: item["correct"]),
        (thoughtology, {"n_samples": 2}, lambda item: item["correct"] + item["budgets"][0]["correct"]),
        (diagnosis, {"confidence": "agreement", "shots": 0}, lambda item: item["correct"]),
    ],
)
def test_an_options_text_counts_as_its_letter(tmp_path, stage, values, verdicts):
    rows = [
        f"What is a young {animal} called?,{','.join(YOUNG.values())},{'ABCD'[i]},young"
        for i, animal in enumerate(YOUNG)
    ]
    (quiz := tmp_path / "quiz.csv").write_text("\n".join(["question,A,B,C,D,answer,topic", *rows]))
    budgets = {"budgets": 50} if stage is thoughtology else {}
    params = stage.Params(model="m", dataset=quiz, limit=None, **values | budgets)
    model = ScriptedModel(knows)
    model.can_prefill = stage is thoughtology
    items = gather(stage.collect, Ledger(params, {"m": model}))
    assert len(items) == 4 and all(verdicts(item) and all(verdicts(item)) for item in items)
