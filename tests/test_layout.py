"""Imports run downward through the folders, as the architecture page draws them."""

import ast
import re
from collections import Counter
from importlib.util import resolve_name

from conftest import ROOT

from metacog_nbs.launch.stages import STAGES

FLOORS = [
    "core",
    "store answers stats",
    "models report data",
    "stage",
    "skills automeco sampling thoughts skillmix",
    "instruct confidence",  # one names skills as the skill study does; the other uses the lenses and the votes
    "diagnosis",
    "launch",
    "evidence",
    "bench",  # which times rebuilding
    "cli",
]
FLOOR = {folder: height for height, folders in enumerate(FLOORS) for folder in folders.split()}


def imports():
    """Each module, with every module of ours that it imports, inside functions too."""
    for path in ROOT.glob("metacog_nbs/*/**/*.py"):
        package = ".".join(path.relative_to(ROOT).parts[:-1])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                target = resolve_name("." * node.level + (node.module or ""), package)
                if target.startswith("metacog_nbs."):
                    yield f"{package}.{path.stem}".split(".")[1:], target.split(".")[1:]


def test_imports_run_downward():
    edges = [(source, target) for source, target in imports() if source[0] != target[0]]
    assert len(edges) > 100
    assert [(source, target) for source, target in edges if FLOOR[target[0]] >= FLOOR[source[0]]] == []


def test_launch_imports_no_study():
    assert [source for source, target in imports() if source[0] == "launch" and target[0] in STAGES.values()] == []


def test_our_own_code_uses_no_old_path():
    paths = {ROOT.joinpath("metacog_nbs", *target) for _, target in imports()}
    assert [path for path in paths if not path.is_dir() and not path.with_suffix(".py").is_file()] == []


def test_a_study_shows_its_stages_and_no_number_repeats():
    notebooks = list(ROOT.glob("nbs/**/[0-9][0-9]_*.ipynb"))
    numbers = Counter((path.parent, path.name[:2]) for path in notebooks if ".ipynb_checkpoints" not in path.parts)
    assert [place for place, count in numbers.items() if count > 1] == []
    shown = {re.sub(r"^\d+_", "", path.stem) for path in notebooks if path.parent.name in STAGES.values()}
    assert shown - {"walkthrough"} == set(STAGES)
