"""Tables and figures as a paper takes them."""

import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.lines import Line2D
from matplotlib.text import Text

from metacog_nbs.evidence.claims import read_run
from metacog_nbs.evidence.rebuild import reanalyse
from metacog_nbs.report.latex import paper_tables
from metacog_nbs.report.page import Findings, Section, write_report
from metacog_nbs.report.plots import interval_plot
from metacog_nbs.report.printing import drawn_data, for_print
from metacog_nbs.report.results import Results, latex_table
from metacog_nbs.stats.intervals import Estimate

REPORTS = Path(__file__).parent.parent / "reports"
QUICK = ["coverage_mbpp", "diagnosis_asdiv", "emergence", "finetuning_lora", "inference_math", "skillmix_olmo"]
QUICK += ["step_errors_gsm8k", "thoughtology_r1"]


def results(table, metric, values, n=None, into=None, model="m", dataset="d"):
    into = into or Results()
    for method, value in values.items():
        into.add(table, model, dataset, method, metric, Estimate(value, value - 1, value + 1, (n or {}).get(method, 9)))
    return into


def bold(found):
    return [row for table in paper_tables(found.frame) for row in re.findall(r"^(\S+) & .*\\textbf", table, re.M)]


@pytest.mark.parametrize(
    ("table", "metric", "values", "best"),
    [
        ("detection", "auroc", {"a": 9, "b": 70}, ["b"]),
        ("detection", "fpr95", {"a": 9, "b": 70}, ["a"]),
        ("best_of_n", "accuracy", {"a": 30, "random": 40, "oracle": 70}, ["random"]),
        ("main", "heldout_loss", {"untuned": 2.6, "tuned": 2.4, "tuned-untuned": -0.2}, ["tuned"]),
        ("accuracy", "accuracy", {"a": 5, "my-own.py:f": 7}, ["my-own.py:f"]),
        ("accuracy", "accuracy", {"a": 7.01, "b": 7.04, "c": 2, "d": float("nan")}, ["a", "b"]),
        ("accuracy", "accuracy", {"a": 7, "b": 7}, []),
        ("selectors", "accuracy@4", {"majority": 7, "oracle": 9}, []),
        ("strategies", "tokens", {"a": 7, "b": 9}, []),
        ("differences", "accuracy_gain", {"b-a": 1, "c-a": 2}, []),
    ],
)
def test_the_best_is_bold(table, metric, values, best):
    assert bold(results(table, metric, values)) == best


def test_only_like_is_compared_with_like():
    uneven = results("accuracy", "accuracy", {"a": 5, "b": 7}, {"b": 3})
    assert bold(uneven) == [] and "n = 3" in paper_tables(uneven.frame)[0]
    small = results("accuracy", "accuracy", {"a": 5, "b": 4})
    assert bold(results("accuracy", "accuracy", {"a": 50, "b": 60}, into=small, model="large")) == ["a", "b"]


@pytest.fixture
def compiled(tmp_path):
    """Compiles tables at a text width of 5.5 inches, and returns LaTeX's complaints."""
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")

    def go(tables):
        opening = r"\documentclass{article}\usepackage{booktabs}\textwidth=5.5in\textheight=9in\begin{document}"
        pages = [table + r"\clearpage" for table in tables]  # LaTeX cannot queue a hundred floats
        (tmp_path / "paper.tex").write_text("\n".join([opening, *pages, r"\end{document}"]), encoding="utf-8")
        command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
        log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace").stdout
        assert "Output written" in log
        return re.findall(r"^(?:!|Overfull|LaTeX Warning: Float too large).*", log, re.M)

    return go


def test_the_reference_runs_tables_compile_and_fit(compiled):
    tables = [table for run in REPORTS.glob("*/run.json") for table in paper_tables(read_run(run.parent).results)]
    assert len(tables) > 15 and compiled(tables) == []
    assert compiled([r"\begin{tabular}{l}" + "x " * 200 + r"\end{tabular}"])  # so a table that is too wide is noticed


def test_awkward_names_and_large_tables_compile_and_fit(compiled, tmp_path):
    names = ["[x]", "*a_b & 5% #1", r"\bad{$^~", "θ ≤ k′ × π", "/a/very/long/path/to/some/file_of_mine.py:selector_one"]
    found = Results()
    for dataset in [*(f"set_{i} (shots={i}, temperature=0.5)" for i in range(9)), names[2]]:
        values = {name: -i for i, name in enumerate([*names, *map(str, range(60))])}
        results("accuracy", "accuracy", values, into=found, model=names[1], dataset=dataset)
    sections = [
        Section(names[3], table=found.wide("accuracy", columns="dataset")),
        Section("None", table=pd.DataFrame()),
    ]
    write_report(tmp_path, "", Findings(found, sections), [], {"alarms": [{"text": "All wrong.", "examples": []}]})
    text = (tmp_path / "tables.tex").read_text()
    assert compiled([text]) == [] and text.count("raised an alarm") == text.count(r"\caption")
    assert text.count("$-$64.0 ") == 20  # no cell is lost where a table is cut


def test_a_figure_is_saved_at_column_width_with_its_numbers(tmp_path):
    found = results("accuracy", "accuracy", {"a": 100 / 3, "b": 7})
    figure = interval_plot(found.frame, "Accuracy", group="model")
    write_report(tmp_path, "", Findings(found, [Section("Main", figure=figure)]), [], {})
    assert re.search(rb"/MediaBox \[ 0 0 234 ", (tmp_path / "figures/main.pdf").read_bytes())
    assert (tmp_path / "figures/main.csv").read_text() == (tmp_path / "results.csv").read_text()
    assert figure.get_figwidth() == 4.8 and figure.legends[0].get_visible()
    write_report(tmp_path, "", Findings(found, []), [], {})
    assert not list(tmp_path.glob("figures/main.*"))


def in_grey(handle):
    if isinstance(handle, Line2D):
        return (
            handle.get_marker(),
            handle._unscaled_dash_pattern[1] or handle.get_linestyle(),
            handle.get_mfc() == "white",
        )
    *colour, alpha = handle.get_facecolor()
    return handle.get_hatch(), round(3 * alpha * (1 - sum(colour) / 3)), handle.get_fill()


@pytest.mark.slow
@pytest.mark.parametrize("run", QUICK)
def test_a_stages_page_is_fit_to_print(run, compiled):
    found = reanalyse(REPORTS / run)
    assert compiled([latex_table(s.table, s.title) for s in found.sections if s.table is not None]) == []
    for original in (section.figure for section in found.sections if section.figure):
        (figure := for_print(original)).draw_without_rendering()
        assert min(text.get_fontsize() for text in figure.findobj(Text) if text.get_text()) >= 7
        drawn = figure.get_tightbbox()
        assert drawn.x0 > -0.02 and drawn.x1 < figure.get_figwidth() + 0.02 and len(drawn_data(original))
        for legend in filter(None, [*figure.legends, *(axes.get_legend() for axes in figure.axes)]):
            looks = [str(in_grey(handle)) for handle in legend.legend_handles]
            assert len(set(looks)) == len(looks), [text.get_text() for text in legend.get_texts()]


def test_a_curves_numbers_are_those_of_the_results():
    found = reanalyse(REPORTS / "skillmix_olmo")
    [figure] = [section.figure for section in found.sections if section.figure]
    drawn = drawn_data(figure).query("panel == 'Skill fraction (%)' and series == 'olmo-1b-int8'").groupby("x").first()
    own = found.results.frame.query("table == 'skillmix' and metric == 'skill_fraction'")
    own = own[~own.method.str.endswith("decoy")]
    assert list(drawn.index) == [1, 2, 3]
    assert drawn[["y", "low", "high"]].to_numpy().tolist() == own[["value", "low", "high"]].to_numpy().tolist()
