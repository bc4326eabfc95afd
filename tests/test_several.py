"""`model` and `dataset` take a list in a stage that studies one at a time, and each gets figures of its own."""

import pandas as pd
import pytest
from teaching import teach

from metacog_nbs.core.errors import MetacogError
from metacog_nbs.evidence.rebuild import reanalyse
from metacog_nbs.evidence.reproduce import _paid
from metacog_nbs.instruct import finetuning
from metacog_nbs.launch.dry_run import rehearse
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.sampling import coverage
from metacog_nbs.skills import clustering, inference


@pytest.fixture
def sums(tmp_path):
    for name, answers in [("fours.csv", "4444"), ("mixed,set.csv", "4555")]:
        rows = "".join(f"Question {i} of {name[:5]}?,{answer}\n" for i, answer in enumerate(answers))
        (tmp_path / name).write_text(f"question,answer\n{rows}")
    return [str(tmp_path / "fours.csv"), str(tmp_path / "mixed,set.csv")]


def says(number):
    return ScriptedModel(lambda text, seed: f"The answer is {number}.", name=f"says-{number}")


def test_each_pair_of_model_and_data_set_has_its_own_figures(sums, tmp_path):
    params = coverage.Params(model="four,five", dataset=sums, n_samples=2, limit=None, out=tmp_path / "out")
    report = coverage.run(params, models={"four": says(4), "five": says(5)})
    rows = report.results[report.results.metric == "pass@1"].drop_duplicates(["model", "dataset"])
    assert list(rows.value[rows.model == "four"]) == [100, 25] and list(rows.value[rows.model == "five"]) == [0, 75]
    assert not report.results.duplicated(["table", "model", "dataset", "method", "metric"]).any()
    assert all(f"{name}, " in (report.out / "summary.txt").read_text() for name in ("four", "five"))
    pd.testing.assert_frame_equal(reanalyse(report.out).results.frame, report.results)


def test_each_models_files_have_a_folder(tmp_path):
    models = {name: ScriptedModel(teach, name=name) for name in ("a", "org/b")}
    report = clustering.run(clustering.Params(model=["a", "org/b"], out=tmp_path), models)
    assert sorted(path.parent.name for path in report.out.rglob("repository.json")) == ["a", "org%2Fb"]


def test_a_dry_run_counts_every_model():
    lines = rehearse("inference", inference.Params(model="openai:a, openai:b", methods="cot", shots=0)).lines
    assert [(model, line.calls) for (_, model), line in lines.items()] == [("openai:a", 3), ("openai:b", 3)]


def test_a_fine_tune_takes_one_model():
    with pytest.raises(MetacogError, match="Parameter model"):
        finetuning.Params(model=["a", "b"])


def test_an_api_model_in_a_list_makes_a_run_paid():
    assert _paid(inference.Params(model="smol-135m,openai:a,openai:b")) == ["openai:a", "openai:b"]
