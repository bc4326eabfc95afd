import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
if os.environ.get("METACOG_DATA"):
    os.environ["METACOG_DATA"] = str(Path(os.environ["METACOG_DATA"]).resolve())


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """No test sees the user's store, downloads, settings or API account."""
    monkeypatch.setenv("METACOG_CACHE", str(tmp_path / "cache"))
    for name in ("METACOG_STORE", "METACOG_SETTINGS", "OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("METACOG_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("METACOG_DATA does not name a folder of public data sets")
    return Path(folder)
