import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pandas as pd
import pytest
from fake_server import failure, fake_server
from teaching import teach
from tiny import save_tiny

from metacog_nbs import MetacogError, load_problems
from metacog_nbs.automeco import step_errors
from metacog_nbs.cli.command import main
from metacog_nbs.launch import shards
from metacog_nbs.launch.dry_run import Step, rehearse
from metacog_nbs.launch.jobs import plan, visible_gpus
from metacog_nbs.launch.shards import Claims, work_shard
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.models.upkeep import take_stock
from metacog_nbs.sampling import coverage
from metacog_nbs.skills import inference

pytestmark = pytest.mark.slow

ALL = Step("all", None, once=False)


def stumbling(text, seed):
    """The teacher, whose first label for some questions does not parse."""
    time.sleep(0.002)
    return "?" if "Do not solve it" in text and seed % 3 == 0 else teach(text, seed)


def in_threads(count, work):
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(work, range(count)))


@pytest.mark.parametrize("counts", [[2] * 8, [5] * 8, [3, 1, 4, 2, 7, 1, 3, 2]])
def test_any_number_of_shards_gives_one_process_s_result(counts, tmp_path):
    params = inference.Params(model="m", train_limit=40, limit=10, out=tmp_path / "out")
    alone = inference.run(params, {"m": (reference := ScriptedModel(stumbling))})
    made = []

    def shard(step, count, rank):
        model = ScriptedModel(stumbling, store=tmp_path / "store")
        work_shard("inference", params, tmp_path, rank, count, step, {"m": model})
        made.append((step.name, model.usage["new"]))

    for count in counts:  # each is a new attempt, which does one step
        steps = rehearse("inference", params, {"m": ScriptedModel(stumbling, store=tmp_path / "store")}).steps
        in_threads(count, partial(shard, steps[0], count))
    shared = inference.run(params, {"m": (last := ScriptedModel(stumbling, store=tmp_path / "store"))})
    assert shared.items == alone.items and shared.results.equals(alone.results)
    assert last.usage["new"] == 0 and sum(new for _, new in made) == reference.usage["new"]
    assert sum(name == "label" and new > 0 for name, new in made) > 1


def test_the_samples_of_one_prompt_are_shared_out_and_an_absent_shard_holds_nobody_up(tmp_path):
    params = coverage.Params(model="m", limit=1, n_samples=30)
    models = [ScriptedModel(lambda text, seed: time.sleep(0.05) or "4", store=tmp_path / "store") for _ in range(2)]
    in_threads(2, lambda rank: work_shard("coverage", params, tmp_path, rank, 3, ALL, {"m": models[rank]}))
    assert sorted(model.usage["new"] for model in models) == [10, 20]


def test_a_claim_lapses_only_when_its_holder_is_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(shards, "LAPSE_SECONDS", 1.0)
    watcher = Claims(tmp_path, 1)
    (tmp_path / "silent").write_text("0 another-host 1")
    (tmp_path / "dead").write_text(f"0 {watcher.holder[1]} 99999999")
    (tmp_path / "own").write_text("1 another-host 1")
    with Claims(tmp_path, 0).claim("alive"):
        assert [watcher._take(tmp_path / name) for name in ("alive", "silent", "dead", "own")] == [0, 0, 1, 1]
        time.sleep(1.2)
        assert [watcher._take(tmp_path / name) for name in ("alive", "silent")] == [0, 1]


def test_the_error_names_the_refused_prompts_of_every_share(tmp_path, monkeypatch):
    bad, long = load_problems("bundled", "test")[:3], failure(400, code="context_length_exceeded")
    with fake_server(lambda call: long if any(p.question in call.text for p in bad) else "4") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        with pytest.raises(MetacogError, match=",".join(p.id for p in bad)):
            work_shard("coverage", coverage.Params(model="openai:toy", limit=None, n_samples=1), tmp_path, 0, 3, ALL)
    assert take_stock(tmp_path / "cache/store")[0].counts["records"] == 37


def test_local_processes_with_a_float32_model_equal_one_process(tmp_path):
    save_tiny(tmp_path / "tiny", max_position_embeddings=2048)
    values = {"model": str(tmp_path / "tiny"), "limit": "6", "max_tokens": "24", "lenses": "entropy,coe_c,p_true"}
    flags = [part for pair in (values | {"out": str(tmp_path / "shared")}).items() for part in ("-p", *pair)]
    assert main(["run", "step_errors", *flags, "--shards", "2"]) == 0
    alone = step_errors.run(step_errors.Params(**values, store=tmp_path / "other", out=tmp_path / "alone"))

    items = [json.loads(line) for line in (tmp_path / "shared/items.jsonl").open()]
    assert [item["text"] for item in items] == [item["text"] for item in alone.items]
    for item, other in zip(items, alone.items, strict=True):
        assert item["scores"] == {name: pytest.approx(own, rel=1e-4) for name, own in other["scores"].items()}
    pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / name / "results.csv") for name in ("shared", "alone")))
    [model] = json.loads((tmp_path / "shared/run.json").read_text())["models"].values()
    assert model["new"] == 0 and take_stock(tmp_path / "cache/store")[0].counts["repeats"] == 0


def test_max_cost_holds_for_all_shards_together(tmp_path, monkeypatch, settings_file, capsys):
    settings_file("[prices]\ntoy = 0, 1000000")
    monkeypatch.setattr(
        "metacog_nbs.launch.jobs.rehearse", lambda *given: type("Plan", (), {"steps": [ALL], "fault": ""})
    )
    values = {"model": "openai:toy", "limit": "all", "max_tokens": "10", "max_cost": "100", "out": str(tmp_path / "o")}
    with fake_server(lambda call: "word " * 4) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        flags = [part for pair in values.items() for part in ("-p", *pair)]
        assert main(["run", "coverage", *flags, "--shards", "2"]) == 2
    assert len(server.calls) == 23 and "Stopped by max_cost" in capsys.readouterr().err


def test_training_is_one_job(capsys):
    from metacog_nbs.instruct import finetuning

    rehearsal = rehearse("finetuning", finetuning.Params(judge="openai:toy", epochs=2))
    assert rehearsal.steps == [Step("train", None, once=True)]
    assert rehearsal.lines["judge", "openai:toy"].calls == 3 * 3 * 2  # epochs and the untuned, examples, orders
    plan("finetuning", finetuning.Params(), 8)
    assert "--shards has no effect" in (said := capsys.readouterr().err) and "`processes`" in said


@pytest.mark.parametrize("listed, gpus", [("2,5", ["2", "5"]), ("", []), ("-1", [])])
def test_gpus_follow_the_user_s_choice(listed, gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert visible_gpus() == gpus
