"""The win-rate stage, with scripted judges and on AlpacaEval's published annotations."""

import json
import math
import re

import numpy as np
import pandas as pd
import pytest
from fake_server import completion, fake_server

from metacog_nbs import MetacogError, load_model
from metacog_nbs.data.catalogue import locate
from metacog_nbs.evidence.rebuild import reanalyse
from metacog_nbs.instruct import win_rate
from metacog_nbs.instruct.parts.judging import is_swapped
from metacog_nbs.instruct.parts.length_control import listed_models
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.stage.sources import Sources


def likes_good(text, seed):
    return "A" if re.search(r"<answer A>\ngood", text) else "B"


@pytest.fixture
def run(tmp_path):
    def go(judge=likes_good, **values):
        models = {name: ScriptedModel(lambda text, seed, name=name: name, name) for name in ("good", "bad")}
        models["j"] = ScriptedModel(judge) if callable(judge) else judge
        usual = {"model": "good", "baseline": "bad", "judge": "j", "lc_files": "none", "out": tmp_path / "out"}
        return win_rate.run(win_rate.Params(**usual | values), models)

    return go


def figures(report, model=None):
    rows = report.results if model is None else report.results.query("model == @model")
    return dict(zip(rows["metric"], rows["value"], strict=True))


def saved(path, rows):
    path.write_text(json.dumps(rows))
    return path


def annotations(*preferences):
    return [
        {"instruction": f"q{i}", "output_1": "a", "output_2": "bb", "preference": p} for i, p in enumerate(preferences)
    ]


@pytest.mark.parametrize("both_orders", [True, False])
def test_the_better_answer_wins_in_either_position(run, both_orders):
    report = run(limit=20, both_orders=both_orders, model="good,bad")
    assert {item["swapped"] for item in report.items if item["kind"] == "pair"} == {True, False}
    good, bad = figures(report, "good"), figures(report, "bad")
    assert (good["win_rate"], good["discrete_verdicts"], good["comparable"]) == (100, 20, 0)
    assert good.get("position_consistency") == (100 if both_orders else None)
    assert (bad["win_rate"], bad["draws"]) == (50, 20)
    assert len(list(report.out.glob("*/model_outputs.json"))) == 2


def test_a_judge_that_always_picks_the_first(run):
    found = figures(run(lambda text, seed: "A"))
    assert (found["win_rate"], found["position_consistency"], found["first_position"]) == (50, 0, 100)


@pytest.mark.parametrize("form", ["**Answer {}**", "The better one is answer {}.", "Answer {} is better."])
def test_a_judge_may_name_the_answer_in_words(run, form):
    assert figures(run(lambda text, seed: form.format(likes_good(text, seed))))["win_rate"] == 100


@pytest.mark.slow
def test_outputs_match_with_their_input_and_a_null_one_is_unjudged(run, tmp_path):
    rows = [{"instruction": "Echo.", "input": str(i), "output": "good" if i else None} for i in range(30)]
    asked, outputs = saved(tmp_path / "asked.json", rows * 2), saved(tmp_path / "outputs.json", rows[:3])
    found = figures(run(dataset=asked, responses=outputs, limit=3))
    assert [found[name] for name in ("wins", "losses", "unjudged")] == [2, 0, 1]
    assert not (run(model="good,bad").out / "model_outputs.json").exists()


def test_the_verdict_is_weighted_by_the_two_labels_alone(run):
    def handler(call):
        better, worse = ("A", "B") if likes_good(call.text, 0) == "A" else ("B", "A")
        top = [{"token": word, "logprob": math.log(p)} for word, p in {better: 0.6, worse: 0.2, "The": 0.2}.items()]
        return completion(better, logprobs={"content": [top[0] | {"top_logprobs": top}]})

    with fake_server(handler) as server:
        found = figures(run(load_model("openai:toy", base_url=server.url)))
    assert found["win_rate"] == pytest.approx(75)
    assert (found["discrete_win_rate"], found["discrete_verdicts"]) == (100, 0)


@pytest.mark.slow
def test_unjudged_pairs_stay_in_sight(run, tmp_path):
    assert figures(run(responses=saved(tmp_path / "a.json", annotations(2, 0))))["win_rate"] == 75
    report = run(responses=saved(tmp_path / "a.json", annotations(2, 1, None, None)))
    found = figures(report)
    assert [found[name] for name in ("win_rate", "unjudged", "if_unjudged_lost", "if_unjudged_won")] == [50, 2, 25, 75]
    assert report.results.query("metric == 'win_rate'")["n"].item() == 2
    mute = figures(run(lambda text, seed: "Hmm."))
    assert math.isnan(mute["win_rate"]) and mute["unjudged"] == 4


@pytest.mark.slow
def test_written_outputs_are_read_back(run, tmp_path):
    asked = saved(tmp_path / "asked.json", [{"instruction": f"Say {i}. ", "dataset": "part"} for i in range(3)])
    rows = json.loads((run(dataset=asked).out / "model_outputs.json").read_text())
    assert rows[0] == {"dataset": "part", "instruction": "Say 0. ", "output": "good", "generator": "good"}
    found = figures(run(dataset=asked, responses=saved(tmp_path / "two.json", rows[:2])))
    assert (found["win_rate"], found["unjudged"]) == (100, 1)
    with pytest.raises(MetacogError, match="answer none of the instructions"):
        run(responses=tmp_path / "two.json")
    with pytest.raises(MetacogError, match="Name a model as `baseline`"):
        run(dataset=asked, baseline="")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (annotations(0.3), "runs from 1 to 2"),
        (annotations("win"), "runs from 1 to 2"),
        (annotations(1) * 2, "twice"),
        (annotations(1, 1, 0), "0 and 1 only"),
        ([{"instruction": "q", "output_2": "b", "preference": 1}], "output_1"),
    ],
)
def test_bad_annotations_are_named(run, tmp_path, rows, cause):
    with pytest.raises(MetacogError, match=cause):
        run(responses=saved(tmp_path / "a.json", rows))


def test_the_published_annotations_give_the_leaderboard(run, public_data):
    report = run(responses="alpaca_eval_alpaca_7b,alpaca_eval_vicuna_13b", keep_text=False)
    expected = {"alpaca-7b": (2.591451, 0.487086, 5.875, 6.6), "vicuna-13b-v1.5": (6.722122, 0.767417, 10.484, 8.6)}
    for model, (rate, error, published, refit) in expected.items():
        found = figures(report, model)
        assert (round(found["win_rate"], 6), round(found["standard_error"], 6)) == (rate, error)
        assert round(found["lc_win_rate_published"], 3) == published
        assert found["lc_win_rate_refit"] == pytest.approx(refit, abs=0.3)
        assert found["comparable"] == 1 and "lc_win_rate" not in found
    assert [figures(report, "alpaca-7b")[name] for name in ("wins", "losses", "draws")] == [17, 785, 3]
    assert "Broadway" not in (report.out / "items.jsonl").read_text()


def test_an_undefined_controlled_rate_is_read_back(run, public_data):
    report = run(responses="alpaca_eval_alpaca_7b", limit=10)
    assert math.isnan(figures(report)["lc_win_rate_refit"])
    pd.testing.assert_frame_equal(reanalyse(report.out).results.frame, report.results)


def test_a_damaged_item_is_refused(run):
    first, *rest = run().items
    with pytest.raises(MetacogError, match="Item 1, preferences"):
        win_rate.analyse([first | {"preferences": "won"}, *rest], win_rate.Params())


def test_the_swaps_are_the_published_ones(public_data):
    rows = [row for row in json.loads(locate("alpaca_eval_alpaca_7b")[0].read_text()) if row["raw_completion"]]
    said = [row["raw_completion"]["logprobs"]["content"][0]["token"] for row in rows]
    clear = [(row, token) for row, token in zip(rows, said, strict=True) if abs(row["preference"] - 1.5) > 0.45]
    assert len(clear) > 700
    assert all(((token == "m") == is_swapped(row["instruction"])) == (row["preference"] > 1.5) for row, token in clear)


def test_other_answers_or_a_subset_do_not_get_the_published_figure(run, public_data, tmp_path):
    rows = json.loads(locate("alpaca_eval_alpaca_7b")[0].read_text())
    rows[0]["preference"] = 2
    assert "lc_win_rate_published" not in figures(run(responses=saved(tmp_path / "a.json", rows)))
    part = figures(run(responses="alpaca_eval_alpaca_7b", limit=100))
    assert part["comparable"] == 0 and "lc_win_rate_published" not in part


def test_gamed_rows_restrain_the_length_term(run, public_data, tmp_path, monkeypatch):
    """The two files are stand-ins, in which length makes no difference."""
    difficulties = pd.read_csv(public_data / "alpaca_eval/instruction_difficulty.csv")
    difficulties.to_csv(tmp_path / "instruction_difficulty.csv", index=False)
    gamed = difficulties.assign(std_delta_len=np.linspace(-3, 3, 805), preference=0.5)
    gamed.to_csv(tmp_path / "df_gamed.csv", index=False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, name, **_: tmp_path / name)
    found = figures(run(responses="alpaca_eval_alpaca_7b", lc_files="hub"))
    assert 2.6 < found["lc_win_rate"] < 5 and "lc_win_rate_refit" not in found
    gamed.drop(columns="preference").to_csv(tmp_path / "df_gamed.csv", index=False)
    with pytest.raises(MetacogError, match="no column 'preference'"):
        run(responses="alpaca_eval_alpaca_7b", lc_files=tmp_path)
    report = run(responses="alpaca_eval_alpaca_7b", lc_files="hub", limit=10)
    assert "lc_win_rate_refit" in figures(report) and "no column" in " ".join(report.record["deviations"])


def test_the_leaderboards_figures_follow_from_its_weights(public_data):
    names = ["Llama-3-8B-Instruct-SkillMix", "Meta-Llama-3-8B-Instruct"]
    sources = Sources(win_rate.Params(), print)
    listed = listed_models(sources, names)
    assert [item.lc_published for item in listed] == pytest.approx([42.762, 22.919], abs=0.01)
    assert [item.lc_listed for item in listed] == pytest.approx([42.762, 22.919], abs=0.001)
    with pytest.raises(MetacogError, match=f"Did you mean '{names[0]}'"):
        listed_models(sources, ["Llama-3-8B-Instruct-Skillmix"])
