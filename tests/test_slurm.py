import json
import os
import threading
from collections import Counter

import pytest
from cluster import slurm, wait_for
from fake_server import failure, fake_server
from teaching import teach

from metacog_nbs import MetacogError
from metacog_nbs.cli.command import main
from metacog_nbs.launch.slurm import resources, submit
from metacog_nbs.launch.stages import stage_params
from metacog_nbs.skills import clustering, labelling

pytestmark = pytest.mark.slow

KEY = "sk-very-secret"
SLURM = "[slurm]\npartition = study\ngpus = 1\ncpus = 1\nmem = 10M\ntime = 1:30:00\n"


@pytest.fixture(scope="module")
def running():
    with slurm() as cluster:
        yield cluster


@pytest.fixture
def cluster(running, tmp_path, monkeypatch, settings_file):
    monkeypatch.setenv("SLURM_CONF", running.configuration)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.chdir(tmp_path)
    settings_file(SLURM)
    return running


def test_a_chain_survives_pre_emption_and_equals_one_process(cluster, tmp_path, monkeypatch, settings_file, capsys):
    held, release = [], threading.Event()

    def handler(call):
        if len(server.calls) >= 5 and not release.is_set():
            held.append(call)
            release.wait(200)
        return teach(call.text, 0)

    with fake_server(handler) as server:
        settings_file(f"{SLURM}[model.m]\nspec = openai:toy\nbase_url = {server.url}\nconcurrency = 1")
        command = ["run", "clustering", "-p", "model", "m", "-p", "train_limit", "30", "--slurm", "--shards", "2"]
        assert main(command) == 0
        chain = [line.split(None, 1) for line in capsys.readouterr().out.splitlines()[:4]]
        assert [name for _, name in chain] == ["label (2 shards)", "cluster", "relabel (2 shards)", "report"]
        for (before, _), (name, _) in zip(chain, chain[1:], strict=False):
            [job] = cluster.job(name)
            assert job["Dependency"].startswith(f"afterok:{before}")
            assert (job["Partition"], job["TimeLimit"], job["TresPerNode"][-5:]) == ("study", "01:30:00", "gpu:1")
        assert main(command) == 2 and "still queued" in capsys.readouterr().err

        first = chain[0][0]
        wait_for(lambda: len(held) == 2, "both shards to be in the midst of a call")
        cluster.ask("scancel", "--signal=USR2", f"{first}_0")  # Slurm's warning, on which the job queues itself again
        cluster.ask("scontrol", "requeue", f"{first}_1")  # pre-emption with no warning
        wait_for(lambda: len(held) == 4, "both to start again")
        assert [job["Restarts"] for job in cluster.job(first)] == ["1", "1"]
        assert {call.text for call in held[:2]} == {call.text for call in held[2:]}  # just where they stopped
        release.set()
        cluster.drain()
        assert all(job["JobState"] == "COMPLETED" for name, _ in chain for job in cluster.job(name))
        asked = Counter(call.text for call in server.calls)
        assert len(asked) == 30 + 1 + 30 and asked.total() <= len(asked) + 2
        clustering.run(clustering.Params(model="m", train_limit=30, store="other", out="alone"))

    for name in ("results.csv", "items.jsonl", "repository.json"):
        assert (tmp_path / "runs/clustering" / name).read_bytes() == (tmp_path / "alone" / name).read_bytes()
    assert json.loads((tmp_path / "runs/clustering/run.json").read_text())["models"]["m"]["new"] == 0
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_failed_job_leaves_its_reason_and_cancels_the_rest(cluster, monkeypatch):
    with fake_server(lambda call: failure(429, type="insufficient_quota")) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        folder, chain = submit("clustering", clustering.Params(model="openai:toy"), 1)
        cluster.drain()
    assert [cluster.job(job.id)[0]["JobState"] for job in chain] == ["FAILED", *["CANCELLED"] * 3]
    assert "out of credit" in (folder / "failed.txt").read_text()


def test_a_refused_submission_is_one_message(cluster, settings_file):
    settings_file("[slurm]\npartition = elsewhere")
    with pytest.raises(MetacogError, match="Slurm refused a job.*nvalid partition"):
        submit("clustering", clustering.Params(model="openai:toy"), 2)
    assert not list(clustering.Params().folder("clustering").glob("launches/*/"))


def test_jobs_do_not_inherit_the_job_that_submits_them(cluster, tmp_path, monkeypatch, settings_file):
    settings_file(f"{SLURM}setup = env > seen.txt; exit")
    monkeypatch.setenv("SLURM_JOB_ID", "999")
    monkeypatch.setenv("SLURM_CPU_BIND", "mask_cpu:0x8")
    submit("labelling", labelling.Params(model="openai:toy"), 1)
    cluster.drain()
    seen = {line.partition("=")[0] for line in (tmp_path / "seen.txt").open()}
    assert "OPENAI_API_KEY" in seen and "SLURM_CPU_BIND" not in seen and os.environ["SLURM_JOB_ID"] == "999"


def test_training_with_too_few_gpus_is_refused_before_the_queue(cluster):
    with pytest.raises(MetacogError, match=r"a job gets 1.*`gpus = 2` under \[slurm.finetuning\]"):
        submit("finetuning", stage_params("finetuning", given={"processes": 2}), 1)


@pytest.mark.parametrize(
    "line, message",
    [("partion = a", "Did you mean 'partition'"), ("gpus = a100:2", "whole number"), ("time = 4:00", "five minutes")],
)
def test_bad_settings_are_named(line, message, settings_file):
    settings_file(f"[slurm]\n{line}")
    with pytest.raises(MetacogError, match=message):
        resources("inference")


def test_a_stage_and_api_jobs_may_have_resources_of_their_own(settings_file):
    settings_file("[slurm]\ngpus = 2\n[slurm.finetuning]\ngpus = 8\n[slurm.api]\ngpus = 0")
    assert [resources(stage)["gpus_per_node"] for stage in ("inference", "finetuning")] == [2, 8]
    assert "gpus_per_node" not in resources("inference", remote=True)


def test_a_sweep_is_summarised_though_a_cell_fails(cluster, tmp_path, settings_file, capsys):
    with fake_server(lambda call: failure(401) if call.body["model"] == "bad" else "42") as server:
        models = [f"[model.{name}]\nspec = openai:{name}\nbase_url = {server.url}\n" for name in ("good", "bad")]
        settings_file(SLURM + "".join(models))
        command = ["sweep", "inference", "--over", "model=good,bad", "-p", "methods", "cot", "--out", "out", "--slurm"]
        assert main(command) == 0
        assert main(command) == 2 and "still queued" in capsys.readouterr().err
        cluster.drain()
        failures = json.loads((tmp_path / "out/run.json").read_text())["failures"]
        assert list(failures) == ["model=bad"] and "answered 401" in failures["model=bad"]
        assert "accuracy,good,bundled,cot" in (tmp_path / "out/results.csv").read_text()
        assert main([*command, "--dry-run"]) == 0 and "model=good: finished" in capsys.readouterr().out
