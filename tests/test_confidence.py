"""The confidence study: on scripted and served models, on records as people save them, and on the published atlas."""

import json
import math
import re

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from fake_server import completion, failure, fake_server
from sklearn.metrics import mutual_info_score, roc_auc_score

from metacog_nbs import MetacogError, compare, load_model, load_report, load_threshold
from metacog_nbs.confidence import confidence
from metacog_nbs.confidence.parts.acting import Threshold, fit_threshold
from metacog_nbs.confidence.parts.measures import Redraws, calibration, meta_i
from metacog_nbs.confidence.parts.records import imported_items
from metacog_nbs.confidence.parts.signals import Asking
from metacog_nbs.confidence.parts.written import read_confidence
from metacog_nbs.core.records import Problem, seeded
from metacog_nbs.launch.dry_run import rehearse
from metacog_nbs.launch.stages import stage_params
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.report.wording import COMMON
from metacog_nbs.stage.ledger import Ledger


def figure(report, model, method, metric):
    [row] = report.results.query("model == @model and method == @method and metric == @metric").itertuples()
    return row


@pytest.fixture
def run(tmp_path):
    def go(models=None, **values):
        values = (
            {"store": tmp_path / "store", "out": tmp_path / "out"}
            | ({"model": list(models)} if models else {})
            | values
        )
        return confidence.run(confidence.Params(**values), models)

    return go


@pytest.fixture
def sums(tmp_path):
    """Questions whose answer is their number."""
    rows = "".join(f"q{i},What is {i} + 0?,{i},{'odd' if i % 2 else 'even'}\n" for i in range(160))
    (tmp_path / "sums.csv").write_text("id,question,answer,topic\n" + rows)
    return {"dataset": tmp_path / "sums.csv", "limit": None}


def knower(fails):
    """A script that is wrong at each multiple of `fails`, and says so afterwards but not before."""

    def script(text, seed):
        number = int(re.search(r"What is (\d+)", text)[1])
        if "How likely is your reply" in text:
            return "Confidence: 30%" if number % fails == 0 else "0.9"
        if "Do not answer" in text:
            return "I cannot say." if number < 8 else "7/10"
        return f"The answer is {number if number % fails else -seeded(seed).randrange(1, 10**6)}."

    return script


def test_models_that_know_themselves_beat_their_peers_and_their_thresholds_serve_new_questions(run, sums, tmp_path):
    models = {name: ScriptedModel(knower(fails), name) for name, fails in {"a": 4, "b": 5}.items()}
    report = run(models, **sums, vote_by="stated", n_samples=5, hand_over=0.25)
    assert "stated confidence tells right answers from wrong" in report.record["finding"]
    assert "The share of 4 other samples" in (report.out / "report.html").read_text()
    assert [figure(report, "a", signal, "auroc").value for signal in ("stated", "forecast", "agreement")] == [
        100,
        50,
        100,
    ]
    assert figure(report, "a", "peers", "auroc").value == 50 and figure(report, "a", "own_adds", "auroc").low > 30
    assert figure(report, "a", "stated", "brier").value == pytest.approx(0.25 * 9 + 0.75 * 1)
    assert figure(report, "a", "answer", "accuracy:even").value == 50
    assert (figure(report, "a", "forecast", "auroc").n, figure(report, "a", "answer", "unreadable").value) == (152, 8)
    assert figure(report, "a", "stated", "by_confidence").value == 95  # all but the multiples of 20
    assert figure(report, "a", "stated", "at_random").value == 0.75 * 75 + 0.25 * 80
    assert figure(report, "a", "stated", "tokens_written").value == 0.25 * 2 + 0.75 * 1
    assert math.isnan(figure(report, "a", "stated", "gain_at_equal_tokens").value)  # asking costs more than answering
    assert "a lacks p_true: it gives no log-probabilities" in (report.out / "report.html").read_text()
    threshold = load_threshold(report.out, "a", "stated")
    assert threshold.ask(models["a"], ["What is 1001 + 0?", "What is 1000 + 0?"]) == ["The answer is 1001.", None]
    assert load_threshold(report.out, "a", "agreement").ask(models["a"], "What is 1000 + 0?") == [None]
    assert load_threshold(report.out, "a", "forecast").least is None
    with pytest.raises(MetacogError, match="Name a model"):
        load_threshold(report.out)
    wrong = load_report(report.out).transcripts(model="a", verdict="wrong")
    assert len(wrong) == 40 and wrong.note[0].startswith("""stated 0.3; forecast 'I cannot say.'""")
    blind = ScriptedModel(lambda text, seed: "50" if "How likely" in text else knower(4)(text, seed), "blind")
    other = run({"a": blind}, **sums, signals="stated", n_samples=1, out=tmp_path / "other")
    assert figure(compare(report, other), "a", "stated", "auroc_gain").value == 50


@pytest.mark.slow
@pytest.mark.parametrize("logprobs", [True, False])
def test_a_served_model_gets_the_signals_that_it_can_give(run, sums, tmp_path, logprobs):
    def handler(call):
        if call.body.get("logprobs") and not logprobs:
            return failure(400, "logprobs is not supported.", param="logprobs")
        yes = 0.2 if "is -" in call.text else 0.7
        text = (
            ("Yes" if yes > 0.5 else "No") if "Yes or No" in call.text else knower(4)(call.text, call.body.get("seed"))
        )
        tops = [
            {"token": token, "logprob": math.log(p)}
            for token, p in sorted([("Yes", yes), ("No", 1 - yes)], key=lambda x: -x[1])
        ]
        return completion(
            text,
            logprobs={"content": [{"token": text, "logprob": tops[0]["logprob"], "top_logprobs": tops}]}
            if logprobs
            else None,
        )

    with fake_server(handler) as server:
        model = load_model("openai:toy", store=tmp_path / "store", base_url=server.url)
        report = run({"toy": model}, **sums | {"limit": 12})
    item = report.items[1]
    assert set(item["lacking"]) == ({"entropy"} if logprobs else {"entropy", "p_true", "likelihood"})
    assert any("Yes or No" in call.text for call in server.calls) == logprobs
    if logprobs:
        assert sorted({round(p, 6) for p in item["scores"]["p_true"]}) == [0.2, 0.7]
        assert item["scores"]["likelihood"][0] in (pytest.approx(0.7), pytest.approx(0.8)) and item["tokens"][
            "p_true"
        ] == (1, 1)


def test_a_dry_run_counts_each_signal():
    lines = rehearse("confidence", stage_params("confidence", given={"model": "openai:toy", "limit": 5})).lines
    calls = {"try log-probabilities": 1, "answer": 14, "stated": 5, "forecast": 5, "p_true": 5}
    assert {phase: line.calls for (phase, _), line in lines.items()} == calls


@pytest.mark.parametrize(
    ("reply", "chance"),
    [("100", 1), ("1", 0.01), ("1.0", 1), ("0", 0), ("Confidence: 0,85", 0.85), ("9 out of 10", 0.9), ("0.5%", 0.005)]
    + [("On a scale of 0 to 100, my confidence is 70.", 0.7), ("**Confidence:** 95\n\nSince 2 + 2 = 4", 0.95)]
    + [("Confidence (0-100): 100", 1), ("I'd say 90%.", 0.9), ("", None), ("80 to 90%", None), ("3/4 of 12 is 9", None)]
    + [("Confidence (0-100): 0", 0), ("Confidence: high. The answer is 4", None), ("Confidence: 11/10", None)]
    + [("The probability is 1/6.\nConfidence: 90", 0.9), ("A 25% discount. I am 90% sure.", None)]
    + [("Confidence: 8 out of ten", None), ("Chance: 1 in 4", None), ("Confidence: 90. So my confidence is 90%", 0.9)],
)
def test_confidence_in_a_reply(reply, chance):
    assert read_confidence(reply) == chance


@pytest.fixture
def read(tmp_path):
    def go(files, **values):
        for name, text in ({"m.csv": files} if isinstance(files, str) else files).items():
            (path := tmp_path / "records" / name).parent.mkdir(exist_ok=True, parents=True)
            path.write_text(text)
        params = confidence.Params(responses=tmp_path / "records", **values)
        questions, items = imported_items(params, Ledger(params))
        return {item.model: item for item in items} | {"ids": questions.ids}

    return go


def column(cells, header="confidence"):
    return f"id;correct;{header}\n" + "".join(f"{i};{i % 2};{cell}\n" for i, cell in enumerate(cells.split("|")))


@pytest.mark.parametrize(
    ("cells", "header"),
    [(cells, "confidence") for cells in ("0.1|0.8|1", "1|8|10", "10|80|100", "10%|80 %|100%", "1/10|8/10|5/5")]
    + [("0,1|0,8|1,0", "Conf"), ("0.1|80|100", "confidence"), ("10%|0.8|10/10", "Stated confidence")]
    + [("0.5|4|5", "Confidence (0-5)"), ("1e-1|.8|1.", "my_confidence")]
    + [("0.1|0.8|1", "Confidence (%)"), ("10|0.8|100", "Confidence (0-100)")],
)
def test_every_scale_gives_the_same_chances(read, cells, header):
    assert read(column(cells, header))["m"].scores == {"stated": [0.1, 0.8, 1]}


@pytest.mark.parametrize("cells", ["1|3|5", "2|7|6", "8|9|80|90", "0.5|0.9|8|9|85|90"])
def test_an_open_scale_is_not_guessed(read, cells):
    with pytest.raises(MetacogError, match="m.csv, line 2.*confidence_scale"):
        read(column(cells))
    assert read(column(cells), confidence_scale=100)["m"].scores["stated"][1] == pytest.approx(
        float(cells.split("|")[1]) / 100
    )


def test_what_cannot_be_read_is_counted_and_sets_no_scale(read):
    item = read(column("0.9|0.8|0.7|0.6|999|-1|high||NA|8|85"))["m"]
    assert item.scores["stated"] == [0.9, 0.8, 0.7, 0.6, *[None] * 6, 0.85]
    assert [item.counts[name] for name in ("unreadable", "no_confidence", "other_scale")] == [4, 2, 1]
    with pytest.raises(MetacogError, match="No confidence .* 'high'"):
        read(column("high|low"))


def test_a_folder_of_partial_runs_with_repeats_failures_and_a_summary(read):
    rows = [
        (1, "Error code: 500", None),
        (1, "The answer is 4.", 0.9),
        (2, "The answer is 5.", 0.2),
        (2, "It is 4.", 0.3),
    ]
    lines = "\n".join(json.dumps({"qid": i, "response": text, "gold": 4, "confidence": p}) for i, text, p in rows)
    found = read(
        {
            "a/run.jsonl": lines,
            "b.csv": "qid,correct,confidence\n3,TRUE,9\n1,,7\n2,no,4\n",
            "sum.csv": "model,accuracy\nb,0.5\n",
        }
    )
    assert found["ids"] == ["1", "2", "3"] and (found["a/run"].correct, found["b"].correct) == (
        [1, 0, None],
        [None, 0, 1],
    )
    assert found["a/run"].counts == {
        "rows": 4,
        "missing": 1,
        "absent": 1,
        "repeated": 1,
        "conflicting": 1,
        "unparsed": 0,
    }
    assert found["b"].scores["stated"] == [None, 0.4, 0.9] and found["b"].counts["missing"] == 1


def test_files_saved_in_different_ways_meet_on_their_questions(read):
    head = "id,topic,answer,label,confidence\n"
    found = read(
        {"a.csv": head + "1,Art,B,B,90\n2,art,NA,C,20\n", "b.csv": head + "1.0,ART,A,B,８０％\n1.0,art,A,B,80\n"}
    )
    assert found["ids"] == ["1", "2"] and (found["a"].correct, found["a"].counts["unparsed"]) == ([1, 0], 1)
    assert (found["b"].scores["stated"], found["b"].counts["repeated"]) == ([0.8, None], 1)


def test_ids_that_restart_are_not_taken_for_repeats(read):
    assert read("id,subject,correct,confidence\n1,law,1,90\n1,art,0,80\n")["ids"] == ["law/1", "art/1"]
    assert read("id,item_id,model,correct,confidence\n1,7,a,1,90\n2,7,b,0,80\n")["ids"] == ["7"]
    with pytest.raises(MetacogError, match="two different questions"):
        read("id,question,correct,confidence\n1,Why?,1,90\n1,How?,0,80\n")


@pytest.mark.parametrize("rows", ["a,1,1,90\n", "a,1,1,90\na,2,0,50\nb,3,1,90\nb,4,0,\nc,1,,50\nd,1,1,\n"])
def test_too_little_to_measure_still_gives_a_page(run, tmp_path, rows):
    (tmp_path / "few.csv").write_text("model,id,correct,confidence\n" + rows)
    report = run(responses=tmp_path / "few.csv")
    assert "peers" not in set(report.results.method) and figure(report, "a", "stated", "brier").value > 0


def test_a_header_that_only_mentions_confidence_does_not_displace_the_real_one(read):
    assert read("id,correct,certainty,low_confidence\n1,1,90,0\n2,0,60,1\n")["m"].scores == {"stated": [0.9, 0.6]}
    both = read("id,correct,pre_confidence,post_confidence\n1,1,50,90\n", columns={"forecast": "pre_confidence"})
    assert both["m"].scores == {"stated": [0.9], "forecast": [0.5]}
    assert read("id,correct,prob,My confidence\n1,1,12,90\n")["m"].scores == {"stated": [0.9]}


def test_questions_are_kept_apart_by_data_set_and_meet_despite_row_numbers(read):
    assert read("dataset,id,correct,confidence\nx,1,1,90\ny,1,0,60\n")["ids"] == ["x/1", "y/1"]
    assert read("id,model,question,correct,confidence\n1,a,Why,1,90\n2,a,How,0,60\n3,b,Why,1,70\n")["b"].correct == [
        1,
        None,
    ]


def analysed(counts=None, **models):
    """The findings for each model's verdicts and stated confidence."""
    items = [
        {"model": m, "correct": list(c), "scores": {"stated": list(s)}, "counts": counts or {}}
        for m, (c, s) in models.items()
    ]
    size = len(items[0]["correct"])
    return confidence.analyse(
        [{"ids": list(map(str, range(size))), "topics": [""] * size}, *items], confidence.Params()
    )


def section(found, title):
    return next(each for each in found.sections if each.title.startswith(title))


def knowing(fails, size=120):
    return [int(i % fails > 0) for i in range(size)], [0.9 if i % fails else 0.2 for i in range(size)]


@pytest.mark.parametrize(
    ("models", "said"),
    [
        ({"a": knowing(4), "b": knowing(5)}, r"tells right .* less well, at 50.0 .* adds \d.* so few peers"),
        ({"a": knowing(4), "b": knowing(4)}, "tells right .* neither clearly .* not shown to add"),
        ({"a": (knowing(4)[0], knowing(5)[1])}, "^For a on 120 .* not shown to tell .* With no other model"),
        ({"a": (knowing(4)[0], [1 - s for s in knowing(4)[1]])}, "higher for wrong answers"),
        ({"a": (knowing(4)[0], [1] * 120)}, "never varies"),
        ({"a": ([1, 1], [0.9, 0.8]), "counts": {"conflicting": 3}}, r"^Nothing can be said .* 3 row\(s\) differ"),
        ({"a": knowing(60, 60), "b": knowing(60, 60)}, r"not shown to tell .* mean AUROC of 100.0 \[23"),  # one error
    ],
)
def test_the_finding_claims_what_the_intervals_show(models, said):
    found = analysed(**models)
    assert re.search(said, found.finding), found.finding
    names = {*found.results.frame.method, *found.results.frame.metric} - {"stated-peers"}
    assert names <= (COMMON | found.terms).keys()


def test_answers_without_confidence_are_handed_over_first_and_left_out_of_its_accuracy():
    found = analysed(a=([0] * 10 + [1] * 30, [None] * 10 + [0.9] * 30), b=([1] * 40, [0.9] * 40))
    assert section(found, "Calibration").table.accuracy["a", "stated"] == "100.0"
    line = section(found, "Handing over").table.loc["a", "stated"]
    assert (line.accuracy, line.by_confidence[:4], line.at_random[:4], line.n) == ("75.0", "95.0", "80.0", "40")


def test_a_model_is_set_against_its_peers_on_the_questions_that_they_share():
    correct, said = knowing(4)
    found = analysed(a=(correct, said[:40] + [0.5] * 80), b=(correct[:40] + [None] * 80, said[:40] + [None] * 80))
    control = section(found, "Self-knowledge")
    assert control.figure.axes[0].collections[1].get_offsets().tolist() == [[100, 100]] * 2
    assert control.table.own["a", "stated"].startswith("100.0") and found.plot == control.title


@pytest.mark.parametrize(("count", "entries"), [(6, 6), (7, 4)])
def test_the_models_that_a_plot_names_differ_in_grey(count, entries):
    found = analysed(**{f"m{i}": knowing(i + 2, 20) for i in range(count)})
    for title in ("Calibration", "Answering"):
        assert len({line.get_marker() for line in section(found, title).figure.legends[0].legend_handles}) == entries


def test_a_threshold_asks_and_counts_agreement_as_its_run_did():
    threshold = Threshold(model="m", signal="agreement", risk=0.1, least=1, asking=Asking(n_samples=3))
    model = ScriptedModel(
        lambda text, seed: "```python\npass\n```" if "in Python" in text else "I would rather not say."
    )
    assert threshold.ask(model, "What is 2 + 2?") == [None]
    assert threshold.ask(model, [Problem("p", "Do nothing.", "", extra={"test": ""})]) == ["```python\npass\n```"]


def test_meta_i_is_scikit_learns_and_the_interval_of_ece_reaches_a_true_zero():
    generator, redraws = np.random.default_rng(0), Redraws(500)
    chances = generator.choice([0.15, 0.35, 0.55, 0.75, 0.95], (40, 500))
    correct = (generator.random(chances.shape) < chances).astype(float)
    said, right = (100 * chances[0]).astype(int), correct[0].astype(int)
    plain = mutual_info_score(said, right) / mutual_info_score(right, right)
    assert 0 < plain - meta_i(chances[0], correct[0], redraws).value < 0.012  # the bias of five bins
    assert sum(calibration(*pair, redraws)["ece"].low == 0 for pair in zip(chances, correct, strict=True)) >= 36


def test_a_threshold_needs_enough_answers_and_stops_at_the_first_failure():
    assert [fit_threshold(np.ones(n), np.ones(n), 0.1) for n in (28, 29)] == [None, 1]
    assert fit_threshold(np.repeat([3, 2, 1], [100, 60, 840]), np.repeat([1, 0, 1], [100, 60, 840]), 0.1) == 3


def test_the_reference_run_has_the_values_of_an_independent_analysis():
    report, opus, oss = (
        load_report(ROOT / "reports/confidence_atlas"),
        "anthropic/claude-opus-4-6@default",
        "openai/gpt-oss-120b",
    )
    assert [figure(report, "all", "answer", name).value for name in ("rows", "answered")] == [47_749, 47_151]
    means = [figure(report, "all", method, "auroc") for method in ("stated", "peers", "one_peer")]
    assert [round(row.value, digits) for row, digits in zip(means, (2, 2, 1), strict=True)] == [68.94, 72.13, 65.4]
    assert (report.results.query("table == 'control' and method == 'stated-peers'").value < 0).sum() == 23
    for model, values in {opus: [95.07, 80.62, 77.49], oss: [89.73, 53.03, 81.20]}.items():
        names = [("answer", "accuracy"), ("stated", "auroc"), ("peers", "auroc")]
        assert [round(figure(report, model, *name).value, 2) for name in names] == values
    row = figure(report, "deepseek-ai/deepseek-v3.1", "stated", "auroc:applied_professional")
    assert (round(row.value, 2), row.n, means[0].n) == (75.58, 234, 33)
    item = next(item for item in report.items if item.get("model") == oss)
    assert round(100 * roc_auc_score(list(map(int, item["correct"])), item["scores"]["stated"]), 2) == 53.03


def test_the_atlas_gives_the_reference_runs_items_and_the_198_published_aurocs(public_data):
    params, report = stage_params("confidence", "published:atlas"), load_report(ROOT / "reports/confidence_atlas")
    items = confidence.collect(params, Ledger(params))
    assert [{name: item[name] for name in item.keys() - {"text"}} for item in items] == report.items
    ours = report.results[report.results.metric.str.startswith("auroc:")].sort_values("metric", kind="stable")
    theirs = pd.read_csv(public_data / "confidence_atlas/atlas_bootstrap_cis.csv").sort_values("domain", kind="stable")
    assert len(ours) == len(theirs) == 198
    matched = set()
    for _, published in theirs.groupby("model"):  # it abbreviates names, so a model is known by its six figures
        [model] = [
            model
            for model, own in ours.groupby("model")
            if list(own.n) == list(published.n) and np.allclose(own.value, 100 * published.auroc, 0, 0.00501)
        ]
        matched.add(model)
    assert len(matched) == 33
