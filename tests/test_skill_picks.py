"""Calibrated picks, the warning of a collapse, and agreement with a question's own label."""

import math
import warnings

import pytest
from teaching import figure, questions, teach

from metacog_nbs.core.prompts import load_prompts
from metacog_nbs.core.settings import resource
from metacog_nbs.diagnosis.parts.skills import SkillParams, match_skills
from metacog_nbs.models.records import Choice
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.skills import clustering, inference
from metacog_nbs.skills.labelling import label_questions
from metacog_nbs.skills.parts.agreement import pick_agreement
from metacog_nbs.skills.parts.prompts import PROMPTS
from metacog_nbs.skills.parts.repository import calibrated
from metacog_nbs.stage.ledger import Ledger


class Fond(ScriptedModel):
    """Gives a question's topic three times its usual weight, and likes money twenty times as much as the rest."""

    can_read = True

    def _choose(self, asked):
        def weigh(jobs, keep):
            for job in jobs:
                [problem] = questions(job.request.messages[-1]["content"])
                weights = [(1 + 19 * (o == "money")) * (1 + 2 * (o == problem.topic)) for o in job.request.options]
                keep(job, {"probabilities": [weight / sum(weights) for weight in weights], "prompt_tokens": 10})

        values = self._fulfil("choose", asked, weigh)
        shares = [dict(zip(q.options, v["probabilities"], strict=True)) for q, v in zip(asked, values, strict=True)]
        return [Choice(max(each, key=each.get), each) for each in shares]


def picks(report):
    return {item["id"]: item["skills"] for item in report.items if item["method"] == "skill"}


def test_calibration_undoes_a_liking_and_a_collapse_is_told_first(run_skills):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*collapsed")
        report, _ = run_skills(models={"m": Fond(teach)}, methods="skill")
    assert figure(report, "skill", "accuracy").value == figure(report, "pick", "agreement").value == 100
    assert figure(report, "pick", "chance").value == pytest.approx(10)
    assert any("corrected for its liking" in note for note in report.record["deviations"])
    with pytest.warns(UserWarning, match="40 of 40 test questions got the skill money"):
        report, _ = run_skills(models={"m": Fond(teach)}, methods="skill", calibrate=False)
    repository, collapse, chance = report.record["deviations"][:3]
    assert repository.startswith("Warning: The repository") and chance.endswith("got that skill.")
    assert collapse.startswith("Warning: The picks of m have collapsed")
    assert "Warning: The picks of m have collapsed" in (report.out / "report.html").read_text()


@pytest.mark.slow
def test_a_pick_does_not_depend_on_other_test_questions_and_the_prior_is_free(run_skills):
    run_skills(stage=clustering, models={"m": (model := Fond(teach))})
    before = model.usage["new"]
    one = picks(run_skills(models={"m": model}, methods="skill", limit=1, check_picks=False)[0])
    assert model.usage["new"] - before == 2  # a pick and a solution
    assert one.items() <= picks(run_skills(models={"m": model}, methods="skill")[0]).items()


@pytest.mark.slow
def test_the_prior_is_no_part_of_a_picks_cost(run_skills):
    file = run_skills(stage=clustering)[0].out / "repository.json"
    ledger = Ledger(params := SkillParams(model="m", repository=file), {"m": Fond(teach)})
    problems = ledger.problems("bundled", limit=4)
    matched = match_skills(params, ledger, problems)
    assert matched.pick_tokens == 10 and matched.skills == [[problem.topic] for problem in problems]


def test_calibration_leaves_a_sure_model_alone():
    sure = [Choice("a", {"a": 1 - 1e-4, "b": 1e-4 - 1e-9, "c": 1e-9})] * 9 + [Choice("b", {"a": 0, "b": 1, "c": 0})]
    odd = Choice("a", {"a": 1 - 1e-6, "b": 0, "c": 1e-6})
    assert [choice.option for choice in calibrated([*sure, odd], sure)] == ["a"] * 9 + ["b", "a"]
    assert calibrated(sure, [Choice("a")]) == sure


@pytest.mark.parametrize("topics, warned", [(5, False), (6, True)])
@pytest.mark.slow
def test_the_warning_starts_above_half(run_skills, topics, warned):
    file = run_skills(stage=clustering)[0].out / "repository.json"
    lumped = sorted({item["topic"] for item in run_skills(methods="cot")[0].items})[:topics]

    def lumper(text, seed):
        return lumped[0] if (reply := teach(text, seed)) in lumped else reply

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run_skills(lumper, name="lumper", repository=file, methods="skill")
    assert any("collapsed" in str(warning.message) for warning in caught) == warned


def test_agreement_and_its_baselines_by_hand():
    found = pick_agreement(["a", "a", "b", "", "b"], ["a", "b", "b", "b", "c"])
    expected = {"agreement": 0.4, "chance": 0.32, "above_chance": 0.08, "always_commonest": 0.6}
    assert {name: estimate.value for name, estimate in found.items()} == pytest.approx(expected)
    within = pick_agreement(list("aabb"), list("aabb"), list("xxyy"))
    assert (within["chance"].value, within["above_chance"].value, within["always_commonest"].value) == (1, 0, 1)
    assert all(math.isnan(estimate.value) for estimate in pick_agreement([], []).values())


@pytest.mark.slow
def test_own_labels_serve_the_measure_alone(run_skills):
    def stranger(text, seed):
        new = "Do not solve it" in text and "test" in (asked := questions(text)[-1]).id and asked.topic == "money"
        return "Skill: unheard of" if new else teach(text, seed)

    report, _ = run_skills(stranger, methods="wrong_skill,skill")
    assert figure(report, "pick", "no_own_label")[["value", "n"]].tolist() == [4, 40]
    assert figure(report, "pick", "agreement")[["value", "n"]].tolist() == [100, 36]
    assert "Picks and own labels" in (report.out / "report.html").read_text()
    bare, _ = run_skills(stranger, methods="wrong_skill,skill", check_picks=False)
    assert bare.items == [{key: value for key, value in item.items() if key != "own_skill"} for item in report.items]
    assert "picks" not in set(bare.results.table)


@pytest.mark.parametrize("stage, values, n", [(clustering, {}, 110), (inference, {"methods": "skill"}, 40)])
@pytest.mark.slow
def test_a_failed_pick_is_no_agreement(run_skills, stage, values, n):
    def mute(text, seed):
        return "Hmm" if (reply := teach(text, seed)) == "money" else reply

    report, _ = run_skills(mute, stage, **values)
    assert figure(report, "pick", "agreement")[["value", "n"]].tolist() == [90, n]


@pytest.mark.parametrize("by_topic", [False, True])
@pytest.mark.slow
def test_picks_that_only_follow_the_topic_are_no_better_than_chance_within_it(run_skills, by_topic):
    def by_topic_alone(text, seed):
        return f"Skill: {questions(text)[-1].topic}" if "Do not solve it" in text else teach(text, seed)

    with warnings.catch_warnings(record=True, action="always") as heard:
        report, _ = run_skills(by_topic_alone, methods="skill", by_topic=by_topic, skill_level="fine")
    assert figure(report, "pick", "above_chance").value == pytest.approx(0 if by_topic else 90)
    assert any("not shown to beat chance" in str(warning.message) for warning in heard) == by_topic


class Started(ScriptedModel):
    can_prefill = True


@pytest.mark.parametrize(
    "rest, label",
    [
        ('Long Division." It is shared.', ("long_division", "It is shared.")),
        ("ratios”", ("ratios", "")),
        ("ratios.", ("ratios", "")),
        ('ratios". _', ("ratios", "")),
        ('12 + 30"', ("", "")),
    ],
)
def test_a_label_that_was_started_as_a_sentence(rest, label):
    assert label_questions(Started(lambda text, seed: rest), ["q"])[0][:2] == label


def test_the_released_wording_still_starts_a_label_as_json():
    prompts = load_prompts(PROMPTS, str(resource("data/prompts_0.1.toml")))
    model = Started(lambda text, seed: 'ratios", "reason": "It is so.' * ("Name the method, not the story" in text))
    assert label_questions(model, ["q"], prompts) == [("ratios", "It is so.", 1)]
