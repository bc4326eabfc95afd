"""A user's back end is one file, and serves wherever ours do."""

import json
import runpy
import subprocess
import sys

import papermill
import pytest
from conftest import ROOT

from metacog_nbs import MetacogError, load_model
from metacog_nbs.launch.dry_run import rehearse
from metacog_nbs.models.loading import BACK_ENDS
from metacog_nbs.sampling import coverage

PARROT = """
from metacog_nbs.models.interface import Model

class Parrot(Model):
    remote = True

    def __init__(self, name, store, offline, *, number: int = 0):
        super().__init__(name, store, offline)
        self.number = number

    @property
    def identity(self):
        return {"kind": "parrot", "name": self.name, "number": self.number}

    def _sample(self, jobs, keep):
        for job in jobs:
            keep(job, {"text": f"The answer is {self.number + 1}.", "finish_reason": "stop", "n_tokens": 4})
"""


@pytest.fixture
def parrot(tmp_path, settings_file):
    (path := tmp_path / "parrot.py").write_text(PARROT)
    settings_file(f"[model.mine]\nspec = polly\nback_end = {path}:Parrot\nnumber = 6\n[prices]\npolly = 0, 1000000")
    return path


def test_a_registered_prefix_takes_a_name_and_checked_options(parrot, request):
    BACK_ENDS.register("parrot")(runpy.run_path(str(parrot))["Parrot"])
    request.addfinalizer(lambda: BACK_ENDS.pop("parrot"))
    model = load_model("parrot:polly:8b", number="2")
    assert (model.name, model.generate("q")[0][0].text) == ("polly:8b", "The answer is 3.")
    with pytest.raises(MetacogError, match="Did you mean 'number'"):
        load_model("parrot:polly", numbr=2)


def test_a_dry_run_and_the_limit_ask_the_back_end_whether_it_is_remote(parrot, settings_file, tmp_path):
    params = coverage.Params(model="mine", limit=2, n_samples=3, max_tokens=10, max_cost=1, out=tmp_path)
    rehearsal = rehearse("coverage", params)
    assert [line.at_cap for line in rehearsal.lines.values()] == [60] and rehearsal.steps[0].remote
    settings_file(f"[model.mine]\nspec = polly\nback_end = {parrot}:Parrot")
    with pytest.raises(MetacogError, match="needs the price of polly"):
        coverage.run(params)


@pytest.mark.parametrize("name, message", [("opnai", "Did you mean 'openai'"), ("math:sqrt", "subclass of Model")])
def test_a_wrong_back_end_is_named(name, message):
    with pytest.raises(MetacogError, match=message):
        load_model("toy", back_end=name)


@pytest.mark.slow
def test_papermill_reaches_it_through_the_settings(parrot, tmp_path):
    values = {"model": "mine", "limit": 2, "n_samples": 2, "out": str(tmp_path / "out")}
    notebook = ROOT / "nbs/sampling/06_coverage.ipynb"
    papermill.execute_notebook(notebook, tmp_path / "out.ipynb", values, progress_bar=False)
    used = json.loads((tmp_path / "out/run.json").read_text())["models"]["mine"]
    assert (used["kind"], used["number"], used["new"]) == ("parrot", 6, 4)


@pytest.mark.slow
def test_loading_a_served_model_imports_no_heavy_library():
    code = "import sys, metacog_nbs; metacog_nbs.load_model('openai:toy'); print({'torch', 'openai'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
