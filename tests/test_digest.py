"""The README that is written for a folder of runs."""

import json
import re
import shlex
from pathlib import Path

import pytest

from metacog_nbs.cli import command as cli
from metacog_nbs.evidence.claims import judge_claims, load_claims, plan, read_runs
from metacog_nbs.evidence.digest import command_for
from metacog_nbs.evidence.index import write_index
from metacog_nbs.launch.stages import stage_params

REPORTS = Path(__file__).parent.parent / "reports"
RUNS = read_runs(REPORTS)
PLACES = {"out", "store", "keep_text", "offline"}


def parameters_of(command):
    given = cli._parser().parse_args(shlex.split(command)[1:])
    return stage_params(given.stage, given.preset, dict(given.parameters)).model_dump(exclude=PLACES)


def save(folder, finding="", **parameters):
    folder.mkdir()
    (folder / "run.json").write_text(json.dumps({"stage": "inference", "parameters": parameters, "finding": finding}))
    (folder / "results.csv").write_text("table,model,dataset,method,metric,value,low,high,n\n")


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_each_reference_run_has_its_finding_and_a_command_that_gives_its_parameters(run):
    pattern = rf"\[{run.name}\]\(\S+\)\.\*\* (.{{40,}})\s+```sh\s+(.+)"
    [(_, command)] = re.findall(pattern, (REPORTS / "README.md").read_text("utf-8"))
    wanted = stage_params(run.record["stage"], given=run.record["parameters"])
    assert parameters_of(command) == wanted.model_dump(exclude=PLACES)


def test_awkward_values_survive_the_shell():
    given = {"domain": "Bob's $HOME; `ls`", "columns": {"answer": "a, b"}, "limit": None, "skip": ["x,y", "z"]}
    wanted = stage_params("inference", given=given).model_dump(exclude=PLACES)
    assert parameters_of(command_for("inference", wanted)) == wanted


def test_a_finding_stays_text_and_a_users_readme_stays_theirs(tmp_path):
    save(tmp_path / "a run", "<script>x</script> [me](http://x) *leads*\n# by 3")
    write_index(tmp_path)
    line = r"- **[a run](a%20run/report.html).** \<script>x\</script> [me]\(http://x) \*leads\* # by 3"
    assert line in (tmp_path / "README.md").read_text("utf-8").splitlines()
    (tmp_path / "README.md").write_bytes(b"caf\xe9")
    write_index(tmp_path)
    assert (tmp_path / "README.md").read_bytes() == b"caf\xe9"


@pytest.mark.parametrize("runs", [RUNS, []], ids=["reference", "none"])
def test_an_open_claim_names_a_model_and_a_number_of_questions(runs):
    claims = {name: claim for name, claim in load_claims()[1].items() if not claim.check}
    judged = judge_claims(claims, runs)
    plans = {name: told for name, claim in claims.items() if (told := plan(claim, judged[judged.claim == name]))}
    assert re.match("Qwen2.5-7B.* about 26 data sets", plans.pop("rankings_agree"))
    assert plans
    for name, told in plans.items():
        assert told.startswith(claims[name].decider["model"]) and re.search(r"about [\d,]+ questions", told), name
