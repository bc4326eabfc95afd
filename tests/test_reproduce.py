"""The claims' verdicts, `metacog reproduce`, and the rebuilding of the reference runs."""

import csv
import io
import json
import math
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from metacog_nbs import MetacogError
from metacog_nbs.cli import command as cli
from metacog_nbs.evidence import rebuild, reproduce
from metacog_nbs.evidence.claims import Published, judge_claims, load_claims, read_run
from metacog_nbs.evidence.index import write_index
from metacog_nbs.evidence.reproduce import planned_runs
from metacog_nbs.launch.stages import STAGES, stage_params
from metacog_nbs.report.results import safe_csv

pytestmark = pytest.mark.slow

REPORTS = Path(__file__).parent.parent / "reports"
REFERENCE = sorted(path.parent.name for path in REPORTS.glob("*/run.json"))
HEADER = "table,model,dataset,method,metric,value,low,high,n\n"
GAIN = "differences,m,d,skill-random,accuracy_gain,{},{},{},{}\n"
ACCURACY = "accuracy,m,d,random,accuracy,{},,,100\naccuracy,m,d,skill,accuracy,{},,,100\n"


def command(*words):
    arguments = cli._parser().parse_args(map(str, words))
    arguments.command(arguments)


def save(folder, stage, rows="", models=None, **parameters):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.json").write_text(json.dumps({"stage": stage, "parameters": parameters, "models": models or {}}))
    (folder / "results.csv").write_text(HEADER + rows)
    return folder


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """No data set, weights, store or network."""

    def refuse(*_, **__):
        raise AssertionError("An analysis reached for a model, a data set or the network.")

    monkeypatch.delenv("METACOG_DATA", raising=False)
    for name in ("metacog_nbs.models.interface.Writer.__init__", "metacog_nbs.data.catalogue._fetch"):
        monkeypatch.setattr(name, refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not (tmp_path / "cache").exists()


SAID = {
    "synthesis_olmo": "worked examples show through in 9 of them",
    "step_errors_transfer": r"reads them, inverse entropy tells .* mr_math_shepherd 77.2 .* probe reaches 81.3",
    "thoughtology_episodes": "Over 13 traces",
    "thoughtology_r1": r"1,763\] on r1_gsm8k and 9,229 words on r1_math \(too few for an interval\)",
}


@pytest.mark.parametrize("name", REFERENCE)
def test_a_reference_run_gives_the_same_figures_again(bare, name):
    found = rebuild.reanalyse(REPORTS / name)
    if name in SAID:
        assert re.search(SAID[name], found.finding)
    fresh = safe_csv(found.results.frame)
    names = [tuple(row[:5]) for row in csv.reader(io.StringIO(fresh))]
    assert len(set(names)) == len(names) > 1
    assert rebuild.changed_figures((REPORTS / name / "results.csv").read_text("utf-8"), fresh) == []


def test_the_reference_items_are_small():
    assert 0 < sum((REPORTS / name / "items.jsonl").stat().st_size for name in REFERENCE) < 20e6


def test_the_reference_index_is_current(tmp_path):
    ignored = shutil.ignore_patterns("figures", "*.jsonl", "*.html", "claims.csv", "README.md")
    write_index(copy := shutil.copytree(REPORTS, tmp_path / "reports", ignore=ignored))
    for name in ("claims.csv", "index.html", "README.md"):
        assert (copy / name).read_text("utf-8") == (REPORTS / name).read_text("utf-8"), "run `make reports`"


def test_rebuilding_needs_two_files_keeps_them_and_repeats_itself(bare, tmp_path):
    (run := tmp_path / "runs" / "mine").mkdir(parents=True)
    for name in ("run.json", "items.jsonl"):
        shutil.copy(REPORTS / "inference_gsm8k" / name, run)
    given = files(run)
    command("rebuild", run.parent)
    first = files(run.parent)
    assert given.items() <= files(run).items()
    assert {"index.html", "claims.csv", "report.html", "accuracy.png", "accuracy.pdf"} <= {path.name for path in first}
    (run / "results.csv").write_text((run / "results.csv").read_text().replace("cot,accuracy,", "cot,accuracy,1"))
    assert files(run.parent) != first
    command("rebuild", run.parent)
    assert files(run.parent) == first


@pytest.mark.parametrize("other", ["1,,,9", "1.001,0,2,9", "1,0,2.001,9", "1,0,2,10", "1,0,2"])
def test_any_change_to_a_figure_is_seen(other):
    assert rebuild.changed_figures("t,m,d,a,b,1,0,2,9", f"t,m,d,a,b,{other}") == [("t", "m", "d", "a", "b")]
    assert len(rebuild.changed_figures(f"t,m,d,a,b,{other}", f"t,m,d,a,c,{other}")) == 2


def test_rebuilding_names_what_is_wrong(tmp_path):
    with pytest.raises(MetacogError, match="has a run.json"):
        command("rebuild", tmp_path)
    save(tmp_path, "emergence", graph=3)
    for items, message in [(None, "Cannot read"), ("{", "damaged"), ("", "needs some items"), ("{}", "'graphs'")]:
        if items is not None:
            (tmp_path / "items.jsonl").write_text(items)
        with pytest.raises(MetacogError, match=message):
            command("rebuild", tmp_path)


def judged(name, folder):
    return judge_claims({name: load_claims()[1][name]}, [read_run(folder)])


@pytest.mark.parametrize(
    ("rows", "verdict", "reason"),
    [
        (GAIN.format(3, 1, 5, 100), "supported", ""),
        (GAIN.format(-3, -5, -1, 100), "contradicted", ""),
        (GAIN.format(3, 0, 5, 100), "undecided", "Too small to tell"),
        (GAIN.format(3, 0, 5, 100), "undecided", "1.44 (GSM8K) would need about 620 questions"),
        (GAIN.format(0.7, -0.1, 1.5, 100), "undecided", "large enough"),
        (GAIN.format(0, -1, 1, 100), "ruled out", "excludes the paper's 1.44"),
        (GAIN.format(0.6, 0.2, 1, 100), "supported", "short of the paper's 1.44"),
        (GAIN.format(0, -1, 1, 100) + ACCURACY.format(4, 9), "undecided", "At the floor"),
        (GAIN.format(3, 1, 5, 100) + ACCURACY.format(4, 7), "undecided", "7,600 questions, supposing"),
        (GAIN.format(26, 20, 32, 100) + ACCURACY.format(4, 30), "supported", ""),
        (GAIN.format(3, "", "", 100), "undecided", "no interval"),
        (GAIN.format("", "", "", 0), "undecided", "undefined"),
        (GAIN.format(3, 1, 5, 9), "undecided", "Fewer than ten"),
        (GAIN.format(-3, -5, -1, 100) + "counts,m,d,skill,commonest_skill,95,,,100", "undecided", "collapsed"),
        (GAIN.format(3, 1, 5, 100) + "counts,m,d,skill,topped_up,60,,,100", "undecided", "largely random"),
        (GAIN.format(3, 1, 5, 100) + "counts,other,d,skill,commonest_skill,95,,,100", "supported", ""),
        (GAIN.format(3, 1, 5, 100) + "picks,teacher,d,pick,above_chance,2,-3,7,100", "undecided", "beat chance"),
        (GAIN.format(3, 1, 5, 100) + "picks,teacher,d,pick,above_chance,9,4,14,100", "supported", ""),
        ("", "not run", "No run"),
    ],
)
def test_verdicts(tmp_path, rows, verdict, reason):
    [row] = judged("skill_over_random", save(tmp_path, "inference", rows)).itertuples()
    assert row.verdict == verdict and reason in row.reason and bool(row.reason) == bool(reason)


@pytest.mark.parametrize(
    ("claim", "run", "reason"),
    [
        ("tuning_helps", "win_rate_lora", "two orders"),
        ("cycles_shorten", "thoughtology_r1", "not measured"),
    ],
)
def test_the_reference_runs_own_controls_void_their_figures(claim, run, reason):
    rows = judged(claim, REPORTS / run)
    assert set(rows.verdict) == {"undecided"} and rows.reason.str.contains(reason).all()


@pytest.mark.parametrize(("false_awards", "verdict"), [(5, "supported"), (92, "undecided")])
def test_a_lavish_grader_voids_skill_mix(tmp_path, false_awards, verdict):
    rows = f"comparisons,m,k=1 to 3,j,change,-40,-60,-20,40\ndecoys,m,all,j,other_skills,{false_awards},,,40"
    [row] = judged("more_skills_are_harder", save(tmp_path, "skillmix", rows)).itertuples()
    assert row.verdict == verdict and ("not asked for" in row.reason) == (verdict == "undecided")


def test_a_model_with_few_full_marks_does_not_rule_out_their_fall(tmp_path):
    rows = "comparisons,m,k=1 to 3,j,change,-15,-37,7,40\ndecoys,m,all,j,other_skills,5,,,40"
    assert list(judged("more_skills_are_harder", save(tmp_path, "skillmix", rows)).verdict) == ["undecided"]


@pytest.mark.parametrize(("first", "verdict"), [(40, "ruled out"), (96, "undecided")])
def test_a_gap_with_no_room_to_grow_rules_nothing_out(tmp_path, first, verdict):
    rows = f"growth,m,d,majority,gap_growth,0.3,-0.3,1.2,500\ncoverage,m,d,oracle,pass@1,{first},,,500"
    assert list(judged("selectors_fall_behind", save(tmp_path, "coverage", rows)).verdict) == [verdict]


def test_a_run_that_could_find_the_least_effect_is_not_called_too_small(tmp_path):
    rows = "peak,m,d,second-first_bin,accuracy_change,0.03,-0.64,0.72,495"
    [row] = judged("accuracy_rises", save(tmp_path, "thoughtology", rows)).itertuples()
    assert row.verdict == "undecided" and "large enough" in row.reason


@pytest.mark.parametrize(("cut", "verdict"), [(9, "supported"), (10, "undecided")])
@pytest.mark.parametrize("side", ["model", "baseline"])
def test_a_win_rate_is_void_if_either_side_was_mostly_cut_off(tmp_path, side, cut, verdict):
    names = 'm,d,"against runs/untuned, by j"'
    rows = f"main,{names},win_rate,80,60,90,20\nlengths,{names},{side}_truncated,{cut},,,20\n"
    assert list(judged("tuning_helps", save(tmp_path, "win_rate", rows)).verdict) == [verdict]


@pytest.mark.parametrize(
    ("check", "verdict"),
    [
        (["other_query,10,3,30", "score_lead,2,1,3"], "supported"),
        (["other_query,60,40,80", "score_lead,2,1,3"], "undecided"),
        (["other_query,10,3,30", "score_lead,0,-1,1"], "undecided"),
        ([], "undecided"),
    ],
)
def test_alignment_counts_only_under_a_checked_judge(tmp_path, check, verdict):
    rows = "differences,m,d,skill-random,depth,1,0.5,1.5,20\n" + "".join(f"decoys,m,d,random,{c},20\n" for c in check)
    assert list(judged("skill_alignment", save(tmp_path, "alignment", rows)).verdict) == [verdict]


def test_a_run_is_held_to_the_papers_effect_on_its_own_data_or_else_the_weakest(tmp_path):
    rows = "".join(f"differences,m,{data},skill-cot,accuracy_gain,0,-5,5,200\n" for data in ("math", "gsm8k", "mine"))
    verdicts = judged("skill_over_cot", save(tmp_path, "inference", rows)).verdict
    assert list(verdicts) == ["ruled out", "undecided", "undecided"]


def test_questions_are_counted_where_a_figure_counts_steps(tmp_path):
    rows = "lens_means,m,d,6_lenses,mean_auroc,55,45,65,900\ncounts,m,d,solutions,truncated,0,,,50"
    [reason] = judged("lenses_detect", save(tmp_path, "step_errors", rows)).reason
    assert "about 190 questions, to judge by these 50." in reason


def test_what_cannot_fail_is_never_supported_and_every_undecided_row_speaks_of_its_size():
    claims = load_claims()[1]
    rows = judge_claims(claims, [read_run(REPORTS / name) for name in REFERENCE])
    checks = {"coverage_grows", "bound_holds", "tuples_emerge", "scale_doubles", "beats_earlier_data"}
    checks.add("listed_above_official")
    assert set(rows[rows.verdict == "checked"].claim) == checks
    assert not checks & set(rows[rows.verdict == "supported"].claim)
    assert rows[rows.verdict == "undecided"].reason.str.contains(r"would need about \d|cannot be said: ").all()


def test_the_index_counts_a_claim_once_and_shows_alarms(tmp_path):
    for name in "abc":
        save(tmp_path / name, "inference", GAIN.format(3, 1, 5, 100))
    save(tmp_path / "d", "coverage", "growth,m,d,oracle,gain,3,1,5,100")

    def words():
        write_index(tmp_path)
        return " ".join(
            re.sub("<style.*?</style>|<.*?>", " ", (tmp_path / "index.html").read_text("utf-8"), flags=re.S).split()
        )

    assert "can test 1 supported" in words() and "no model 1 checked" in words() and "alarm" not in words()
    record = json.loads((save(tmp_path / "c", "inference", GAIN.format(0, -1, 1, 100)) / "run.json").read_text())
    (tmp_path / "c/run.json").write_text(json.dumps(record | {"alarms": [{"text": "Most replies <were> cut."}]}))
    assert "can test 1 mixed" in (page := words()) and page.count("alarm Most replies &lt;were&gt; cut.") == 3


def test_a_dry_run_sizes_a_run_by_a_pilot_on_the_same_data(tmp_path):
    params = stage_params("inference", given={"out": tmp_path, "dataset": "d", "methods": "random,skill"})
    assert "7,600 questions, supposing" in reproduce.outlook("inference", params)
    save(tmp_path, "inference", GAIN.format(3, 0, 5, 100))
    assert "620 questions, to judge by these 100" in reproduce.outlook("inference", params)
    assert "supposing" in reproduce.outlook("inference", params.model_copy(update={"dataset": "other"}))
    assert all(reproduce.outlook(run.stage, run.params) for run in planned_runs("paper", tmp_path))


def test_a_budget_that_was_not_spent_contradicts_nothing(tmp_path):
    rows = "equal_flops,m,d,oracle,gain,-20,-30,-10,30\nequal_flops,m,d,oracle,k,8,,,30\n"
    for bought, verdict in [(8, "contradicted"), (25, "undecided")]:
        save(tmp_path, "coverage", rows + f"costs,m,d,budget,samples_by_flops,{bought},,,")
        assert list(judged("small_beats_large", tmp_path).verdict) == [verdict]


def test_the_mean_over_lenses_is_the_mean_of_their_figures():
    rows = read_run(REPORTS / "step_errors_processbench").results
    aurocs, means = (rows[rows.metric.str.contains("auroc")].set_index(by).value for by in ("method", "metric"))
    lenses = ["maxprob", "ppl", "entropy", "delta_entropy", "coe_r", "coe_c"]
    assert math.isclose(means["mean_auroc"], aurocs[lenses].mean())
    assert math.isclose(means["mira_auroc_gain"], aurocs[[f"{n}+mira" for n in lenses]].mean() - aurocs[lenses].mean())


def test_the_papers_figures_are_looked_up():
    [gain] = load_claims()[1]["mira_detects"].published
    assert next(gain.figures("ma2025"))[0] == pytest.approx(64.60 - 57.30, abs=0.01)
    with pytest.raises(MetacogError, match="no figure"):
        list(Published(where={"method": "CoT"}, minus={"method": "none"}).figures("didolkar2024"))


def test_the_index_escapes_names_and_says_what_was_only_reanalysed(tmp_path):
    save(tmp_path / "a", "coverage", "growth,<b>m,d,oracle,gain,3,1,5,100", responses="samples_boinf")
    rows, page = write_index(tmp_path), (tmp_path / "index.html").read_text("utf-8")
    assert list(rows.query("run == 'a'").basis) == ["re-analysis of published records"]
    assert "&lt;b&gt;m" in page and "<b>m" not in page


@pytest.mark.parametrize("preset", ["laptop", "paper"])
def test_the_plan_has_every_stage_and_feeds_each_from_an_earlier_run(tmp_path, preset):
    plan, earlier = planned_runs(preset, tmp_path, given={"model": "other"}), set()
    assert {run.name for run in plan} >= set(STAGES)
    for run in plan:
        assert run.params.out == str(tmp_path / run.name) and "'runs/" not in repr(run.params)
        inputs = reproduce._links(run.params, tmp_path, [run.name for run in plan])
        assert {path.parts[0] for path in inputs.values()} <= earlier
        earlier.add(run.name)
    assert {run.name: run.params for run in plan}["win_rate"].model == [str(tmp_path / "finetuning" / "model")]


def test_overrides_reach_the_stages_that_have_them():
    given = {"coverage.limit": "7", "limit": "3", "win_rate.model": "mine", "graphs": "2"}
    plan = {run.name: run.params for run in planned_runs("laptop", given=given)}
    assert (plan["coverage"].limit, plan["inference_math"].limit, plan["emergence"].graphs) == (7, 3, 2)
    assert plan["win_rate"].model == planned_runs("paper", "x", ["win_rate"], {"model": "mine"})[0].params.model


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-p", "limt", "3"], "Did you mean 'limit'"),
        (["--stages", "emergence", "-p", "limit", "3"], "'limit'"),
        (["--stages", "emergence", "-p", "coverage.limit", "3"], "'coverage'"),
        (["--stages", "emergency"], "Did you mean 'emergence'"),
        (["-p", "out", "x"], "--out"),
        (["-p", "coverage.max_cost", "1"], "whole command"),
        (["-p", "limit", "all"], "skillmix: Parameter limit"),
        (["--preset", "paper", "-p", "max_cost", "5"], "needs the price of"),
        (["--shards", "0"], "at least 1"),
        (["--preset", "demo"], "preset of reproduce"),
    ],
)
def test_bad_arguments_stop_before_any_run(tmp_path, words, message):
    with pytest.raises(MetacogError, match=message):
        command("reproduce", "--preset", "laptop", "--out", tmp_path / "out", *words)
    assert not (tmp_path / "out").exists()


class Stages:
    """Stands in for the notebooks, and notes each run's budget."""

    def __init__(self, dollars=0.0, **faults):
        self.dollars, self.faults, self.budgets = dollars, faults, {}

    def __call__(self, stage, params):
        self.budgets[name := Path(params.out).name] = params.max_cost
        if name in self.faults:
            raise self.faults[name]
        account = {"openai:gpt": {"new": 1, "dollars_spent": self.dollars}}
        save(Path(params.out), stage, GAIN.format(3, 1, 5, 100), account)


def test_a_failure_is_shown_hides_old_results_and_stops_only_what_reads_it(tmp_path):
    assert reproduce.reproduce("laptop", tmp_path, execute=Stages()) == {}
    stages = Stages(inference=KeyError("a bug"), finetuning=MetacogError("No memory."))
    failures = reproduce.reproduce("laptop", tmp_path, execute=stages)
    assert list(failures) == ["inference", "finetuning", "win_rate"] and "finetuning" in failures["win_rate"]
    assert "win_rate_published" in stages.budgets and "win_rate" not in stages.budgets
    assert "No memory." in (tmp_path / "index.html").read_text("utf-8")
    rows = write_index(tmp_path).query("claim == 'skill_over_random'").set_index("run").verdict
    assert (rows["inference"], rows["inference_math"]) == ("not run", "supported")
    assert list(reproduce.reproduce("laptop", tmp_path, ["win_rate"], execute=Stages())) == ["win_rate"]
    assert reproduce.reproduce("laptop", tmp_path, ["finetuning", "win_rate"], execute=Stages()) == {}


def test_an_interrupted_run_is_not_taken_for_finished(tmp_path):
    save(tmp_path / "emergence", "emergence")
    with pytest.raises(KeyboardInterrupt):
        reproduce.reproduce("laptop", tmp_path, ["emergence"], execute=Stages(emergence=KeyboardInterrupt()))
    assert "It was stopped" in (tmp_path / "index.html").read_text("utf-8")


PAID = ["labelling", "clustering", "alignment", "emergence", "synthesis"]


@pytest.fixture
def priced(monkeypatch):
    monkeypatch.setattr("metacog_nbs.models.spending.price", lambda name: (1.0, 1.0))


def test_max_cost_bounds_the_whole_command(tmp_path, priced):
    reproduce.reproduce("paper", tmp_path, PAID, {"max_cost": "10"}, stages := Stages(dollars=4))
    assert list(stages.budgets.values()) == [10, 6, 2, 0, 0, 0]


def test_no_paid_run_follows_an_unknown_spend(tmp_path, priced):
    stages = Stages(labelling=MetacogError("The server went away."))
    failures = reproduce.reproduce("paper", tmp_path, PAID, {"max_cost": 10}, stages)
    assert list(stages.budgets) == ["labelling", "emergence"] and "unknown" in failures["synthesis"]


def test_a_failure_that_cost_nothing_keeps_the_budget(tmp_path, priced):
    stages = Stages(emergence=MetacogError("No memory."))
    reproduce.reproduce("paper", tmp_path, ["emergence", "synthesis"], {"max_cost": 10}, stages)
    assert stages.budgets["synthesis"] == 10


def test_the_command_ends_in_an_error_after_writing_the_index(tmp_path, monkeypatch):
    monkeypatch.setattr("papermill.execute_notebook", lambda *_, **__: 1 / 0)
    with pytest.raises(MetacogError, match="runs failed.*emergence"):
        command("reproduce", "--preset", "laptop", "--out", tmp_path, "--stages", "emergence")
    assert "ZeroDivisionError" in (tmp_path / "index.html").read_text("utf-8")


def test_a_dry_run_prices_what_it_can_and_writes_nothing(tmp_path, capsys):
    words = ["--stages", "synthesis,win_rate", "-p", "n_examples", "2", "-p", "n_heldout", "0", "-p", "n_topics", "2"]
    words += ["-p", "eval_prompts", "bundled", "-p", "responses", tmp_path / "absent.json"]
    command("reproduce", "--preset", "paper", "--out", tmp_path / "out", *words, "--dry-run")
    quotes = dict(part.split("\n", 1) for part in capsys.readouterr().out.split("== ")[1:])
    assert "dollars" in quotes["synthesis"] and "finetuning, which has not run" in quotes["win_rate"]
    assert quotes["win_rate_published"].startswith("Not priced") and "absent.json" in quotes["win_rate_published"]
    assert not (tmp_path / "out").exists()


def test_the_commands_import_nothing_heavy():
    code = "import sys, metacog_nbs.cli.command; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "pandas", "torch"} & set(loaded)
