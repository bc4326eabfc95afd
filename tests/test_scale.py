"""Memory follows the batch. Speeds and gigabytes belong to the benchmark."""

import json
import shutil
import tracemalloc

import pytest

from metacog_nbs.automeco import step_errors
from metacog_nbs.bench.scale import _inputs, _Reader, _solution
from metacog_nbs.core.errors import MetacogError
from metacog_nbs.evidence.rebuild import rebuild_run
from metacog_nbs.models.interface import lazily
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.sampling import coverage
from metacog_nbs.stage.items import Spool
from metacog_nbs.stage.ledger import Ledger
from metacog_nbs.stage.running import gather


def peak(collect, params, models):
    tracemalloc.start()
    try:
        gather(collect, Ledger(params, models))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_coverage_holds_a_fraction_of_its_replies_fresh_or_replayed(tmp_path, monkeypatch):
    monkeypatch.setattr(Spool, "room", 0)
    monkeypatch.setattr("metacog_nbs.sampling.parts.collecting._LOT", 10)
    monkeypatch.setattr("metacog_nbs.store.shelves._BLOCK", 16)
    model = ScriptedModel(lambda text, seed: "o" * 20_000 + " The answer is 1.")
    params = coverage.Params(n_samples=20, checker="exact", **_inputs(tmp_path, 50))
    gather(coverage.collect, Ledger(params.model_copy(update={"limit": 1}), {"scripted": ScriptedModel(_solution)}))
    assert max(peak(coverage.collect, params, {"scripted": model}) for _ in range(2)) < 50 * 20 * 20_000 / 3
    assert model.usage["new"] == model.usage["replayed"] == 1000 and model.usage["tokens"] == 5000


@pytest.mark.slow
def test_step_errors_holds_a_fraction_of_its_readings(tmp_path):
    params = step_errors.Params(judge="judge", lenses="entropy", **_inputs(tmp_path, 100))
    models = {"scripted": _Reader(tmp_path / "store", 7, 1024), "judge": ScriptedModel(_solution)}
    gather(step_errors.collect, Ledger(params.model_copy(update={"seed": 1, "limit": 30}), models))  # the imports
    assert peak(step_errors.collect, params, models) < 100 * 8 * 2 * 8 * 1024 * 4 / 3


@pytest.mark.slow
def test_lots_and_wording_on_disk_change_no_file_nor_does_rebuilding(tmp_path, monkeypatch):
    def written():
        return [(tmp_path / "run" / name).read_text() for name in ("items.jsonl", "results.csv")]

    params, models = coverage.Params(n_samples=2, **_inputs(tmp_path, 5)), {"scripted": ScriptedModel(_solution)}
    whole, before = coverage.run(params, models), written()
    monkeypatch.setattr(Spool, "room", 0)
    monkeypatch.setattr("metacog_nbs.sampling.parts.collecting._LOT", 3)
    aside = coverage.run(params, models)
    assert not isinstance(aside.items[0]["text"], dict) and aside.items == whole.items and written() == before
    rebuild_run(aside.out)
    assert written() == before and len(json.loads(before[0].splitlines()[4])["text"]["replies"]) == 2


def test_a_store_that_is_emptied_in_mid_run_gives_an_error_and_no_short_list(tmp_path):
    model = ScriptedModel(_solution, store=tmp_path)
    replies = lazily(lambda: model.generate(["a", "b"], n=2))
    assert len(replies[0]) == 2
    shutil.rmtree(model._shelf.folder)
    with pytest.raises(MetacogError, match="vanished from the store"):
        replies[1]
