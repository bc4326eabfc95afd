"""The diagnosis, on scripted models with planted faults, against plain reimplementations, and on published samples."""

import json
from collections import Counter
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import writing
from fake_server import completion, failure, fake_server
from scipy.special import betainc
from sklearn.metrics import roc_auc_score
from teaching import questions, teach
from tiny import save_tiny

from metacog_nbs import MetacogError, load_model
from metacog_nbs.confidence.parts.measures import Redraws, areas, calibrated, folds, risk_curve
from metacog_nbs.core.records import seeded
from metacog_nbs.diagnosis import diagnosis
from metacog_nbs.diagnosis.parts import knowing
from metacog_nbs.diagnosis.parts.pool import Pool
from metacog_nbs.diagnosis.parts.spending import spending_sections
from metacog_nbs.diagnosis.parts.strategies import SHARES, Gate, Replay, lead_over_vote
from metacog_nbs.instruct import synthesis
from metacog_nbs.launch.dry_run import rehearse
from metacog_nbs.launch.stages import stage_params
from metacog_nbs.models.scripted import ScriptedModel


def figure(report, table, method, metric):
    [row] = report.results.query("table == @table and method == @method and metric == @metric").itertuples()
    return row


@pytest.fixture
def run(tmp_path):
    def go(model=None, **values):
        model = ScriptedModel(model, store=tmp_path / "store") if callable(model) else model
        values = {"store": tmp_path / "store", "out": tmp_path / "out"} | ({"model": "m"} if model else {}) | values
        return diagnosis.run(diagnosis.Params(**values), {"m": model} if model else None)

    return go


def planted(text, seed):
    """Always the same wrong answer in geometry, a scatter of them in money, and otherwise right."""
    asked = questions(text)[-1]
    wrong = {"geometry": -1, "money": -seeded(text, seed).randrange(2, 10**6)}
    return f"The answer is {wrong.get(asked.topic, asked.answer)}."


def made_up(count, n, seed, signal=1.0):
    generator = np.random.default_rng(seed)
    right = (generator.random((count, n)) < generator.beta(1, 1, (count, 1))).astype(int)
    groups, tokens = np.where(right, 0, generator.integers(1, 4, right.shape)), generator.integers(5, 50, right.shape)
    return Pool(right, groups, tokens, np.full(count, 20), generator.normal(signal * right))


def test_it_names_the_skill_that_is_wrong_and_sure_and_not_the_one_that_is_wrong_and_unsure(run):
    report = run(planted, limit=None, min_questions=4, confidence="agreement")
    named = report.results.query("metric == 'named' and value == 1").method
    assert list(named) == ["geometry"]
    assert figure(report, "solving", "(all)", "accuracy").value == 80
    assert figure(report, "solving", "money", "pass@7").high > 45  # four questions prove little
    assert figure(report, "overconfidence", "geometry", "wrong_when_sure").value == 100
    assert figure(report, "separation", "(all)", "auroc").value == pytest.approx(75)  # half the wrong ones tie
    assert figure(report, "gate", "adaptive", "doubted").value <= 10
    assert (report.out / "summary.txt").read_text("utf-8").count("yes") == 1
    assert "confidently wrong in: geometry." in (report.out / "report.html").read_text("utf-8")


def test_small_skills_are_pooled_and_not_tested(run):
    report = run(planted, limit=12, min_questions=8, confidence="agreement")
    assert set(report.results.query("table == 'solving'").method) == {"(all)"}
    assert report.results.query("metric == 'named'").empty


def test_skill_exemplars_are_used_and_paid_for(run):
    report = run(teach, limit=None, teacher="m", train_limit=None, confidence="agreement", n_samples=5)
    assert figure(report, "strategies", "always_skill", "accuracy").value == 100
    assert figure(report, "strategies", "plain", "accuracy").value <= 10
    costs = [
        i["skilled"]["prompt_tokens"] + i["skilled"]["pick_tokens"] + i["skilled"]["tokens"][0] for i in report.items
    ]
    assert figure(report, "strategies", "always_skill", "tokens").value == pytest.approx(np.mean(costs))
    assert report.items[0]["skilled"]["pick_tokens"] > 0


def test_synthesis_leans_toward_the_weak_skills(run, tmp_path):
    path = run(planted, limit=None, confidence="agreement").out / "skill_weights.csv"
    weights = pd.read_csv(path).set_index("skill").weight
    assert set(weights.index[:2]) == {"geometry", "money"} and weights.sum() == pytest.approx(1)
    params = synthesis.Params(teacher="t", skills=path, k=1, n_examples=200, out=tmp_path / "data")
    report = synthesis.run(params, {"t": ScriptedModel(writing.teach)})
    drawn = Counter(item["skills"][0] for item in report.items[1:])
    assert (drawn["geometry"] + drawn["money"]) / 200 == pytest.approx(weights.iloc[:2].sum(), abs=0.1)
    assert weights.iloc[:2].sum() > 0.5


@pytest.mark.parametrize(
    ("offered", "kind"), [("given", "logprob"), ("dropped", "agreement"), ("refused", "agreement")]
)
def test_an_api_model_is_scored_by_what_it_returns(run, tmp_path, offered, kind):
    def answer(call):
        if call.body.get("logprobs") and offered == "refused":
            return failure(400, "Unsupported parameter: 'logprobs'.", param="logprobs", code="unsupported_parameter")
        asked = questions(call.text)[-1]
        right = seeded(call.text, call.body.get("seed")).random() < 0.5
        logprobs = {"content": [{"token": "x", "logprob": -0.1 if right else -2.0}]} if offered == "given" else None
        return completion(f"The answer is {asked.answer if right else -1}.", logprobs=logprobs)

    with fake_server(answer) as server:
        model = load_model("openai:toy", tmp_path / "store", base_url=server.url)
        report, calls = run(model, limit=10), len(server.calls)
        assert {item["confidence"] for item in report.items} == {kind}
        assert (figure(report, "separation", "(all)", "auroc").value == 100) == (kind == "logprob")
        pd.testing.assert_frame_equal(run(model, limit=10, offline=True).results, report.results)
        assert len(server.calls) == calls


@pytest.mark.slow
def test_a_local_model_is_scored_by_its_lens(run, tmp_path):
    save_tiny(tmp_path / "tiny", max_position_embeddings=4096)
    model = load_model(tmp_path / "tiny", tmp_path / "store")
    report = run(model, limit=2, n_samples=3, max_tokens=8, shots=0, keep_text=False)
    assert all(item["confidence"] == "entropy" and max(item["scores"]) != min(item["scores"]) for item in report.items)
    assert "weighted_vote" in set(report.results.method) and "text" not in (report.out / "items.jsonl").read_text()


def test_a_runs_limits_bind_a_model_that_is_handed_in_for_that_run_alone(run):
    model = ScriptedModel(planted)
    with pytest.raises(MetacogError, match="offline"):
        run(model, offline=True)
    assert not model.usage["new"] and run(model, max_cost=1).items and model.budget is None


def test_a_dry_run_counts_every_sample(tmp_path):
    params = diagnosis.Params(model="m", limit=5, confidence="agreement", store=tmp_path)
    rehearsal = rehearse("diagnosis", params, {"m": ScriptedModel(planted, store=tmp_path)})
    assert {phase: line.calls for (phase, _), line in rehearsal.lines.items()} == {"sample": 35, "sample: skill": 20}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"confidence": "entrop"}, "Did you mean 'entropy'"),
        ({"confidence": "entropy"}, "no hidden states"),
        ({"confidence": "logprob"}, "log-probabilities"),
        ({"n_samples": 2}, "at least 3"),
        ({"limit": 1}, "at least 2"),
    ],
)
def test_bad_input_is_named(run, values, message):
    with pytest.raises(MetacogError, match=message):
        run(planted, **values)


def test_skipped_imports_are_counted_and_named(run, tmp_path):
    rows = [{"id": name, "gold": "1", "answers": ["1", "1", "2"]} for name in "abc"]
    (path := tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, rows)))
    said = (run(responses=path, skip="b,z").out / "run.json").read_text()
    assert "2 of the 3 problems" in said and "were skipped: b." in said and "no effect for z:" in said


def test_imported_samples_need_enough_of_each(run, tmp_path):
    rows = [{"id": name, "gold": "1", "answers": ["1"] * n} for name, n in [("a", 5), ("b", 2)]]
    (path := tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(MetacogError, match="'b' has 2"):
        run(responses=path)


@pytest.mark.parametrize(
    ("key", "header", "columns"), [("id", "Topic", {}), ("question", "unit", {"topic": "unit", "answer": "pred"})]
)
def test_imported_samples_bring_their_own_topics(run, tmp_path, key, header, columns):
    rows = [f"q{i},1,{1 + i % 2},{['sums', 'angles'][i % 2]}" for i in range(4) for _ in range(3)]
    (path := tmp_path / "mine.csv").write_text("\n".join([f"{key},gold,pred,{header}", *rows]))
    report = run(responses=path, columns=columns)
    weights = pd.read_csv(report.out / "skill_weights.csv")
    assert weights[["skill", "questions", "accuracy"]].to_numpy().tolist() == [["angles", 2, 0], ["sums", 2, 100]]
    page = (report.out / "report.html").read_text("utf-8")
    assert "mine.csv, so picking" in page and "garbled" in page


def test_topics_stay_with_their_problems_across_files_without_ids(run, tmp_path):
    (folder := tmp_path / "mine").mkdir()
    for part, topic in enumerate(["angles", "sums"]):
        row = {"gold": "1", "answers": [str(part)] * 3, "skill": ["not", "text"], "subject": topic}
        (folder / f"test-0000{part}-of-00002.jsonl").write_text(json.dumps(row))
    found = {item["skills"][0]: item["correct"] for item in run(responses=folder).items}
    assert found == {"angles": [0] * 3, "sums": [1] * 3}


@pytest.mark.parametrize(
    ("groups", "skills", "words"),
    [
        ([0, 0, 0], "ab", "stands out from the rest. 100.0% of all samples count as sure"),
        ([0, 0, 0], "aa", "could be tested against the rest. 100.0% of all samples count as sure"),
        ([0, 0, 1], "ab", "at least 0.5, and 100.0% of those are wrong."),
        ([0, 1, -1], "ab", "none counts as sure"),
    ],
)
def test_a_model_that_is_always_wrong_gets_no_clean_bill(groups, skills, words):
    pool = Pool.of([{"correct": [0, 0, 0], "groups": groups}] * 16)
    sheet = knowing.Sheet(pool, knowing.skill_rows([[name] for name in skills * 8], 8), "m", "d", "agreement")
    assert words in knowing.verdict_section(sheet, calibrated(pool.confidence, pool.correct), 8).text


@pytest.mark.parametrize("scores", [{}, {"scores": [-1.0, -1.0, -2.0, None]}])
def test_empty_replies_give_confidence_no_lead_over_shortness(scores):
    pool = Pool.of([{"correct": [1, 1, 0, 0], "groups": [0, 0, 1, -1], "tokens": [5, 5, 9, 0]} | scores] * 2)
    sheet = knowing.Sheet(pool, knowing.skill_rows([[], []], 8), "m", "d", "some")
    knowing.separation_sections(sheet)
    assert list(sheet.results.frame.query("table == 'separation'").value) == [100, 100, 0]


@pytest.mark.parametrize("seed", range(3))
def test_the_areas_equal_plain_ones(seed):
    pool = made_up(40, 5, seed)
    scores = pool.scores.round(seed)  # with ties
    auroc, aurc = (draws[0] for draws in areas(scores, pool.correct, Redraws(40)))
    assert auroc == pytest.approx(roc_auc_score(pool.correct.ravel(), scores.ravel()))
    assert aurc == pytest.approx(risk_curve(scores, pool.correct, np.linspace(1e-6, 1, 100_000)).mean(), abs=1e-4)
    kept = scores >= np.median(scores)
    assert risk_curve(scores, pool.correct, np.array([kept.mean()])) == pytest.approx(1 - pool.correct[kept].mean())


def test_replayed_votes_equal_votes_over_every_order():
    pool = made_up(60, 5, 0)

    def vote(question, k):
        hits = []
        for order in permutations(range(5), k):
            tally = Counter(pool.groups[question, list(order)])
            best = [group for group, votes in tally.items() if votes == max(tally.values())]
            hits.append((0 in best) / len(best))
        return np.mean(hits)

    replay = Replay(pool)
    for k, outcome in replay.votes.items():
        assert outcome.accuracy.mean() == pytest.approx(np.mean([vote(i, k) for i in range(60)]), abs=0.01)
        assert outcome.tokens == pytest.approx(20 + k * pool.tokens.mean(1))
    stopped = replay.early_stop(settled=1)[5]
    assert np.array_equal(stopped.accuracy, replay.votes[5].accuracy)
    assert stopped.tokens.mean() < replay.votes[5].tokens.mean()


def test_nothing_is_fitted_on_the_questions_that_it_scores():
    pool, (fit, score) = made_up(50, 5, 0), next(folds(50))
    other = Pool(
        np.where(score[:, None], 1 - pool.correct, pool.correct), pool.groups, pool.tokens, pool.prompt, pool.scores
    )
    chances = [calibrated(each.scores, each.correct) for each in (pool, other)]
    gates = [Gate(Replay(each), each.scores, 2).goes(SHARES) for each in (pool, other)]
    assert np.array_equal(chances[0][score], chances[1][score]) and np.array_equal(gates[0][score], gates[1][score])
    assert not np.array_equal(chances[0][fit], chances[1][fit])


@pytest.mark.slow
def test_noise_seldom_shows_a_lead_or_names_a_skill():
    leads = names = 0
    for seed in range(40):
        pool, redraws = made_up(80, 5, seed, signal=0), Redraws(80)
        gate = Gate(replay := Replay(pool), pool.scores, 2)
        leads += (
            redraws.estimate(lead_over_vote(gate.outcome(gate.goes(SHARES)), replay.votes, redraws.weights)).low > 0
        )
        sheet = knowing.Sheet(pool, knowing.skill_rows([[str(i % 5)] for i in range(80)], 8), "m", "d", "noise")
        names += "confidently wrong in" in knowing.verdict_section(sheet, calibrated(pool.scores, pool.correct), 8).text
    assert leads <= 3 and names <= 2


def test_published_samples_give_their_own_accuracy_and_tokens(public_data, tmp_path):
    [path] = (public_data / "samples_boinf").glob("*Nemotron*.jsonl")
    rows = {str(row["problem_num"]): row for row in map(json.loads, path.read_text().splitlines())}
    report = diagnosis.run(stage_params("diagnosis", "published:boinf", {"limit": 30, "out": tmp_path}))
    own = [rows[item["id"]] for item in report.items]
    tokens = np.mean([[count for _, count in row["all_answers"]] for row in own])
    exact = 100 * np.mean([[answer == row["gold_answer"] for answer, _ in row["all_answers"]] for row in own])
    assert figure(report, "strategies", "plain", "tokens").value == pytest.approx(tokens)
    assert figure(report, "strategies", "vote", "tokens").value == pytest.approx(80 * tokens)
    assert exact <= figure(report, "strategies", "plain", "accuracy").value + 1e-9 < exact + 8


def test_the_published_run_leaves_no_problem_out():
    assert not stage_params("diagnosis", "published:boinf", {}).skip


@pytest.mark.parametrize("settled", [0.85, 0.95])
def test_the_early_stop_equals_a_plain_one(settled):
    def stop(groups, k):
        for drawn in range(1, k + 1):
            first, second, *_ = [*sorted(Counter(groups[:drawn]).values(), reverse=True), 0]
            if first - second >= k - drawn or betainc(second + 1, first + 1, 0.5) >= settled:
                return drawn - 1

    replay = Replay(made_up(3, 8, 1))
    for k, outcome in replay.early_stop(settled).items():
        ends = np.array([[stop(groups, k) for groups in orders] for orders in replay.groups.tolist()])
        costs = np.take_along_axis(replay.spent, ends[..., None], 2)[..., 0]
        assert outcome.tokens == pytest.approx(np.mean(costs, axis=1))


def test_what_stopping_early_gives_is_no_lead_of_adaptive_solving():
    generator = np.random.default_rng(0)
    right = (generator.random((300, 15)) < generator.choice([0.5, 1, 1], (300, 1))).astype(int)
    groups = np.where(right, 0, generator.integers(1, 9, right.shape))
    sheet = knowing.Sheet(Pool(right, groups, np.ones(right.shape), np.zeros(300)), {}, "m", "d", "agreement")
    spending_sections(sheet, 4, 0.95)
    leads = sheet.results.frame.query("method == 'adaptive'").set_index("metric").value
    assert leads["lead_over_vote"] > leads["lead_over_early_stop"] > 1 > leads["lead_over_tuned_stop"]


def test_agreement_meets_a_control_with_as_many_samples():
    """A question's difficulty shows in its answers and, through noise, in its lengths."""
    generator = np.random.default_rng(0)
    ease = generator.random((300, 1))
    right = (generator.random((300, 20)) < ease).astype(int)
    tokens = generator.normal(1000 - 100 * ease, 60, right.shape)
    pool = Pool(right, np.where(right, 0, generator.integers(1, 3, right.shape)), tokens, np.zeros(300))
    sheet = knowing.Sheet(pool, knowing.skill_rows([[]] * 300, 8), "m", "d", "agreement")
    knowing.separation_sections(sheet)
    found = sheet.results.frame.set_index(["table", "metric"]).value
    alone = 100 * roc_auc_score(right.ravel(), -tokens.ravel())
    assert alone + 2 < found["one_other", "auroc_of_shortness"] < found["separation", "auroc_of_shortness"]
    gap = pool.confidence[right == 1].mean() - pool.confidence[right == 0].mean()  # over every possible other
    assert found["one_other", "auroc"] == pytest.approx(50 + 50 * gap, abs=1.5)


def test_a_large_pool_is_replayed_in_few_orders_and_one_sample_is_still_exact():
    replay = Replay(pool := made_up(2, 300, 0))
    assert replay.order.shape[1] <= 128 and replay.votes[1].accuracy == pytest.approx(pool.correct.mean(1))
