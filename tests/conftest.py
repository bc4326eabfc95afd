import os
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

import pytest
from teaching import teach

from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.skills import inference

ROOT = Path(__file__).parent.parent
if os.environ.get("METACOG_DATA"):
    os.environ["METACOG_DATA"] = str(Path(os.environ["METACOG_DATA"]).resolve())


def pytest_collection_modifyitems(items):
    for item in items:
        if "public_data" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """No test sees the user's store, downloads, settings or API account."""
    monkeypatch.setenv("METACOG_CACHE", str(tmp_path / "cache"))
    for name in ("METACOG_STORE", "METACOG_SETTINGS", "METACOG_ACCOUNT", "OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def no_public_data_unasked(request, monkeypatch):
    """A test sees public data only through `public_data`, and downloads data only from its own server."""

    def open_loopback(url, **options):
        if urlsplit(url).hostname != "127.0.0.1":
            pytest.fail(f"The test would download {url}. Use bundled data, or the `public_data` fixture.")
        return urlopen(url, **options)

    monkeypatch.setattr("metacog_nbs.data.catalogue.urlopen", open_loopback)
    if "public_data" not in request.fixturenames:
        monkeypatch.delenv("METACOG_DATA", raising=False)


UNDRAWN = {
    "faults",
    "finetuning",
    "coverage",
    "diagnosis",
    "plug_ins",
    "workbench",
    "sweep",
    "alarms",
    "objects",
    "costs",
    "checked_stages",
    "several",
    "skip",
    "failures",
    "automeco",
    "skill_experiments",
    "skill_methods",
    "skill_picks",
    "logs",
    "shards",
    "step_scores",
    "power",
}


@pytest.fixture(autouse=True)
def undrawn(request, monkeypatch):
    """Drawing is most of a scripted run's time. These files never look at a picture, and the notebooks draw each."""
    if request.path.stem.removeprefix("test_") in UNDRAWN:
        for name in ("png", "pdf"):
            monkeypatch.setattr(f"metacog_nbs.report.page.{name}", lambda figure: b"")


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("METACOG_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("METACOG_DATA does not name a folder of public data sets")
    return Path(folder)


@pytest.fixture
def run_skills(tmp_path):
    """Runs a stage of the skill study with a scripted model, and returns the report and the model."""

    def go(script=teach, stage=inference, name="scripted", models=None, **values):
        model = ScriptedModel(script, name, store=tmp_path / "store")
        size = {"limit": None, "shots": 3} if stage is inference else {}
        params = stage.Params(**{"model": "m", "train_limit": None, "out": tmp_path / "out"} | size | values)
        return stage.run(params, {"m": model} | (models or {})), model

    return go


@pytest.fixture
def settings_file(tmp_path, monkeypatch):
    """Writes the user's settings."""

    def write(text):
        (tmp_path / "settings.ini").write_text(text)
        monkeypatch.setenv("METACOG_SETTINGS", str(tmp_path / "settings.ini"))

    return write
