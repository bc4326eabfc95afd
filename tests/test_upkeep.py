import numpy as np
import pytest
from conftest import ROOT

from metacog_nbs.cli.command import main
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.models.upkeep import merge_stores, take_stock
from metacog_nbs.store.shelves import Shelf, stored_models


def test_size_and_spend_by_model(tmp_path, settings_file, capsys):
    settings_file("[prices]\npaid = 1000, 5000")
    ScriptedModel(lambda text, seed: "two words", "openai:paid", tmp_path / "s").generate(["a b c", "d"], n=2)
    ScriptedModel(lambda text, seed: "x", "free", tmp_path / "s").generate("a")
    assert main(["store", "--store", str(tmp_path / "s")]) == 0
    rows = {line.split()[0]: line.split()[3:] for line in capsys.readouterr().out.splitlines() if line}
    assert rows["openai:paid"] == ["4", "8", "8", "0.0480", "0"] and rows["free"][3:5] == ["no", "price"]
    assert sum(stock.size for stock in take_stock(tmp_path / "s")) == sum(
        path.stat().st_size for path in tmp_path.glob("s/*/*")
    )


def test_merging_moves_arrays_leaves_damage_and_changes_no_source(tmp_path):
    for name, keys in [("a", "xy"), ("b", "yz"), ("c", "w")]:
        shelf = Shelf(tmp_path / name, name, {"same": "model"})
        for key in keys:
            shelf.put(key, {"text": name, "state": np.full(3, ord(key))})
    next(tmp_path.glob("c/*/*.bin")).write_bytes(b"lost")
    before = {path: path.read_bytes() for path in tmp_path.glob("[bc]/*/*")}
    assert main(["store", "verify", "--store", str(tmp_path / "c")]) == 2
    counts = merge_stores([tmp_path / "b", tmp_path / "c"], tmp_path / "a")
    assert +counts == {"copied": 1, "differing": 1, "damaged": 1} and len(list(tmp_path.glob("a/*/"))) == 1
    found = Shelf(tmp_path / "a", "a", {"same": "model"}).get("wxyz")
    assert {key: (value["text"], value["state"][0]) for key, value in found.items()} == {
        "x": ("a", 120),
        "y": ("a", 121),
        "z": ("b", 122),
    }
    assert main(["store", "verify", "--store", str(tmp_path / "a")]) == 0
    assert {path: path.read_bytes() for path in tmp_path.glob("[bc]/*/*")} == before


def test_a_store_of_the_first_format_merges_whole(tmp_path):
    [old] = take_stock(ROOT / "tests/fixtures/store_format_1", arrays=True)
    assert merge_stores([ROOT / "tests/fixtures/store_format_1"], tmp_path / "new")["copied"] == 5
    [new] = take_stock(tmp_path / "new", arrays=True)
    assert (new.name, new.counts, new.faults) == (old.name, old.counts, [])


def test_a_damaged_card_loses_no_record(tmp_path):
    ScriptedModel(lambda text, seed: "kept", store=tmp_path).generate("a")
    next(tmp_path.glob("*/model.json")).write_text("{")
    assert stored_models(tmp_path) == [] and take_stock(tmp_path)[0].faults[0][1].endswith("model.json")
    assert ScriptedModel(lambda text, seed: "anew", store=tmp_path).generate("a")[0][0].text == "kept"


@pytest.mark.parametrize(
    "words, message",
    [
        ("--store lost", "no store in"),
        ("merge", "takes the stores"),
        ("verify s", "use --store"),
        ("merge s --store s", "into itself"),
        ("merge lost --store new", "no store in"),
    ],
)
def test_misuse_is_named_and_makes_nothing(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["store", *words.split()]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())
