"""Every `paper` preset, at a small size: scripted models stand in for APIs, and tiny ones for the hub's.

The presets' own data sets are used where METACOG_DATA has them. Otherwise the bundled ones stand in.
"""

import json
import math
import os
import re
import shutil
from pathlib import Path

import pytest
import writing
from test_rewards import Tiny, edit_config
from tiny import save_tiny

from metacog_nbs import MetacogError, load_model
from metacog_nbs.core.records import digest
from metacog_nbs.core.settings import resource, settings
from metacog_nbs.data.catalogue import is_public
from metacog_nbs.evidence.claims import judge_claims, load_claims, read_runs
from metacog_nbs.evidence.reproduce import planned_runs, reproduce
from metacog_nbs.launch.stages import STAGES, stage_module, stage_params
from metacog_nbs.models.loading import resolve_spec
from metacog_nbs.models.rewards import load_reward_model
from metacog_nbs.models.scripted import ScriptedModel

PUBLIC = bool(os.environ.get("METACOG_DATA")) and Path(os.environ["METACOG_DATA"]).is_dir()
pytestmark = [pytest.mark.slow, *[pytest.mark.usefixtures("public_data")] * bool(PUBLIC)]
MOST = {"limit": 2, "train_limit": 16, "n_samples": 6, "max_tokens": 12, "label_tokens": 12, "judge_tokens": 12}
MOST |= {"n_topics": 2, "n_examples": 5, "n_heldout": 2, "epochs": 2, "processes": 1, "n_pieces": 10_000, "graphs": 2}
ROLES = ["model", "teacher", "judge", "against", "baseline", "reader", "embedder"]
SOURCES = ["dataset", "train_dataset", "pool", "eval_prompts"]
PLAN = [run for run in planned_runs("paper") if not getattr(run.params, "responses", None)]
VARIANTS = [
    ("inference" if study == "skills" else study, preset)
    for _, preset, study in (name.split(".") for name in settings() if name.startswith("preset.paper:"))
    if preset not in settings()["reproduce.paper"].values()
]


def reply(text, seed):
    """An answer in the form that each study's prompts ask for."""
    luck = int(digest(text, seed)[:6], 16)
    if "Merge them" in text:
        names = text.rpartition("\n\n")[2].split()
        return json.dumps({"first_half": names[::2], "second_half": names[1::2]})
    if "Do not solve it" in text or "Do not answer the request" in text:
        return json.dumps({"skill": f"method_{luck % 5}", "skills": [f"method_{luck % 5}"], "reason": "It is so."})
    if "Here is a list of" in text:
        return ["first_half", "second_half"][luck % 2]
    if "Python function" in text:
        return "```python\ndef solution():\n    return 4\n```"
    if "A or B" in text:
        return "AB"[luck % 2]
    if "Rate an assistant" in text:
        return str(1 + luck % 5)
    if "got this question wrong" in text:
        return json.dumps({"main_skill": True, "secondary_skill": False, "calculation": False})
    if "A solver's reasoning" in text:
        return '{"bloom": 2, "cycles": [3], "final": 4}'
    if skills := re.findall(r"^\d+\. Uses ", text, re.MULTILINE):
        return "| Criterion | Points |\n|---|---|\n" + "| Row | 1 |\n" * (len(skills) + 3)
    if "Skill: " in text:
        return "Answer: A short text.\nExplanation: It is all there."
    if "The answer is" in text:
        return f"<think>We need a sum. It is 3. Wait, add again. So it is 4.</think>The answer is {luck % 9}."
    return writing.teach(text, seed)


class Api(ScriptedModel):
    def _embed(self, jobs, keep):
        for job in jobs:
            keep(job, {"vector": [1.0 + int(digit, 16) for digit in digest(job.request)[:8]]})


def listed(params, name):
    value = getattr(params, name, None) or []
    return value if isinstance(value, list) else [value]


class Bench:
    """Runs a stage with a preset's parameters, cut down, and with stand-ins for what is not at hand."""

    def __init__(self, root):
        self.root, self.store = root, root / "store"
        save_tiny(root / "tiny", max_position_embeddings=32768)
        self.rewards = {format: Tiny(root / format, format).folder for format in ("qwen", "skywork")}
        for folder in self.rewards.values():
            edit_config(folder, max_position_embeddings=32768)

    def model(self, spec, role):
        name, options = resolve_spec(spec, {})
        if name.startswith("prm:"):
            return load_reward_model(self.rewards["skywork" if "Skywork" in name else "qwen"], self.store)
        if name.startswith("openai:") or role in ("teacher", "embedder"):
            model = Api(reply, name, self.store)
            model.can_prefill = options.get("prefill") == "true"
            return model
        return load_model(name if Path(name).is_absolute() else self.root / "tiny", self.store)

    def source(self, stage, name):
        if Path(name).is_absolute() or PUBLIC and is_public(name):
            return name
        kind = "instructions" if stage == "alignment" or STAGES[stage] == "instruct" else "problems"
        folder = self.root / kind / re.sub(r"\W", "_", name)
        folder.mkdir(parents=True, exist_ok=True)
        for split in ("train", "test"):
            shutil.copy(resource(f"data/{kind}_{split}.jsonl"), folder / f"{split}.jsonl")
        return str(folder)

    def __call__(self, stage, params):
        values = params.model_dump() | {"store": self.store}
        for name in values.keys() & MOST.keys():
            values[name] = min(values[name], MOST[name]) if isinstance(values[name], int) else MOST[name]
        for name in filter(values.get, SOURCES):
            sources = [self.source(stage, source) for source in listed(params, name)]
            values[name] = sources if isinstance(values[name], list) else sources[0]
        if values.get("by_topic"):
            values["train_limit"] = 60  # enough for every topic to have exemplars
        if "allow_unsandboxed" in values:
            values["allow_unsandboxed"] = True  # the only program is the script's own
        specs = {spec: role for role in ROLES for spec in listed(params, role) if spec not in ("people", "rollouts")}
        models = {spec: self.model(spec, role) for spec, role in specs.items()}
        return stage_module(stage).run(type(params)(**values), models)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    root = tmp_path_factory.mktemp("paper")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("METACOG_CACHE", str(root / "cache"))
        patch.delenv("METACOG_SETTINGS", raising=False)
        # Drawing would take most of the time, and the rebuilding of the reference runs tests it.
        patch.setattr("metacog_nbs.report.page.png", lambda figure: b"")
        patch.setattr("metacog_nbs.report.page._figure_files", lambda *arguments: {})
        yield Bench(root)


@pytest.fixture(scope="module")
def reproduced(bench):
    """The runs of `metacog reproduce --preset paper`, but for those that only read published records."""
    names, out = {run.name for run in PLAN}, bench.root / "out"

    def execute(stage, params):
        if Path(params.out).name not in names:
            raise MetacogError("Left out.")
        bench(stage, params)

    reproduce("paper", out, given={"lc_files": "none"}, execute=execute)
    return {run.name: run for run in read_runs(out) if run.name in names}


@pytest.mark.parametrize("name", [run.name for run in PLAN])
def test_a_paper_run_gives_figures(reproduced, name):
    assert reproduced[name].failure == ""
    assert reproduced[name].results.value.notna().any()


@pytest.mark.parametrize(("stage", "preset"), VARIANTS)
def test_a_variant_that_no_claim_needs_gives_figures(bench, tmp_path, stage, preset):
    assert bench(stage, stage_params(stage, preset, {"out": tmp_path})).results.value.notna().any()


def test_every_stage_is_planned():
    assert {run.stage for run in PLAN} == set(STAGES)


def test_the_presets_name_data_that_can_be_found():
    for run in planned_runs("paper") + planned_runs("laptop"):
        for source in (source for name in [*SOURCES, "responses"] for source in listed(run.params, name)):
            own = source.startswith("hf:") or Path(source).is_absolute() or source == "red_team_attempts.jsonl.gz"
            assert own or source == "bundled" or is_public(source), run.name


def test_every_claim_and_control_finds_its_figures(reproduced):
    runs, claims = [*reproduced.values(), *read_runs(resource("reports"))], load_claims()[1]
    judged = judge_claims(claims, runs)
    needs_data = set() if PUBLIC else {"beats_official_tuning"}
    assert set(claims) - set(judged[judged.verdict != "not run"].claim) == needs_data
    found = {}
    for name, claim in claims.items():
        for control in claim.controls:
            shown = control.model_copy(update={"above": -math.inf, "below": math.inf, "required": False})
            one = judge_claims({name: claim.model_copy(update={"controls": [shown]})}, runs)
            found[control.says] = found.get(control.says) or one.beside.any()
    assert [says for says in found if not found[says]] == []
