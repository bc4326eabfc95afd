"""The notebooks are the source: the package, the parameters cells and the presets must agree with them."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from conftest import ROOT
from fastcore.nbio import read_nb
from nbdev.processors import FilterDefaults

from metacog_nbs.launch.stages import STAGES, stage_notebook, stage_params


def modules(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.py")}


def test_the_package_is_what_the_notebooks_export(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs", ignore=shutil.ignore_patterns(".ipynb_checkpoints"))
    (tmp_path / "metacog_nbs").mkdir()
    for name in ("pyproject.toml", "metacog_nbs/__init__.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    environment = {name: value for name, value in os.environ.items() if name != "IN_TEST"}
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, env=environment, check=True)
    fresh, kept = modules(tmp_path / "metacog_nbs"), modules(ROOT / "metacog_nbs")
    assert [name for name in fresh | kept if fresh.get(name) != kept.get(name)] == [], "run `make export`"


@pytest.mark.parametrize("stage", STAGES)
def test_the_parameters_cell_holds_the_defaults_of_params(stage):
    cells = json.loads(stage_notebook(stage).read_text())["cells"]
    [cell] = [cell for cell in cells if "parameters" in cell["metadata"].get("tags", [])]
    values = {node.targets[0].id: ast.literal_eval(node.value) for node in ast.parse("".join(cell["source"])).body}
    module = import_module(f"metacog_nbs.{STAGES[stage]}.{stage}")
    assert values == module.Params().model_dump() | {"preset": ""}
    assert not values.keys() & vars(module).keys(), "in the notebook, a parameter would hide this name"
    assert cells[-1]["outputs"]


@pytest.mark.parametrize("preset", ["laptop", "paper"])
@pytest.mark.parametrize("stage", STAGES)
def test_presets_are_valid(stage, preset):
    assert stage_params(stage, preset) != stage_params(stage)


def test_every_link_in_a_notebook_leads_to_a_file():
    links = [
        (path, target)
        for path in (ROOT / "nbs").rglob("[!.]*.ipynb")
        if ".ipynb_checkpoints" not in path.parts
        for cell in json.loads(path.read_text())["cells"]
        if cell["cell_type"] == "markdown"
        for target in re.findall(r"\]\((?!https?:)([^)#\s]+)", "".join(cell["source"]))
    ]
    assert links and [(path.name, target) for path, target in links if not (path.parent / target).is_file()] == []


def test_the_tour_links_every_stage_and_guide_page():
    tour = (ROOT / "nbs/index.ipynb").read_text()
    pages = [*map(stage_notebook, STAGES), *(ROOT / "nbs/guide").glob("*.ipynb")]
    assert [page.name for page in pages if f"]({page.parent.name}/{page.name})" not in tour] == []


@pytest.mark.slow
def test_a_page_of_the_site_keeps_its_introduction_and_code(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "nbs/_site")
    monkeypatch.chdir(ROOT)
    pages = {path: read_nb(path) for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts}
    for page in pages.values():
        FilterDefaults()(page)
    matter, introduction, *rest = (cell.source for cell in pages[stage_notebook("clustering")].cells)
    assert "output-file: clustering.html" in matter
    assert "](../reports/clustering_gsm8k/report.html)" in introduction
    assert any("def analyse(" in source for source in rest)


@pytest.mark.slow
def test_walkthroughs_run_without_weights_or_hub(tmp_path):
    studies = {path.parent.name for path in ROOT.glob("nbs/*/00_walkthrough.ipynb")}
    assert studies == set(STAGES.values())
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "METACOG_"))}
    environment |= {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1", "METACOG_CACHE": str(tmp_path / "cache")}
    command = [Path(sys.executable).with_name("nbdev-test"), "--file-glob", "*walkthrough*", "--n-workers", "0"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert "Success." in done.stdout, done.stderr
