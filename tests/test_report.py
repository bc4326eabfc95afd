import csv
import io
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from metacog_nbs.core.errors import MetacogError
from metacog_nbs.core.settings import user_path
from metacog_nbs.report.page import Findings, Section, render_page, write_report
from metacog_nbs.report.papers import paper_figures
from metacog_nbs.report.plots import interval_plot, names_in, new_figure, plain, png
from metacog_nbs.report.results import Results, latex_table, safe_csv
from metacog_nbs.report.wording import Glossary
from metacog_nbs.stage.params import StageParams
from metacog_nbs.stats.intervals import Estimate


@pytest.fixture
def results():
    results = Results()
    results.add("main", "m", "d", "skill", "accuracy", Estimate(12.0, -0.01, 19.84, 100))
    results.add("main", "m", "d", "skill", "truncated", np.int64(3))
    results.add("main", "m", "d", "cot", "accuracy", Estimate(math.nan, math.nan, math.nan, 0))
    results.add("main", "m", "d", "cot", "tokens", 50.0, n=7)
    return results


def plotted(title):
    return Section(title, figure=new_figure(width=1, height=1)[0])


def test_wide_keeps_order_counts_blanks_and_each_n(results):
    table = results.wide("main")
    assert list(table.index) == ["skill", "cot"] and list(table) == ["accuracy", "truncated", "tokens", "n"]
    assert list(table.loc["skill"]) == ["12.0 [0.0, 19.8]", "3", "", "100"]
    assert list(table.loc["cot"]) == ["undefined (n = 0)", "", "50.0 (n = 7)", ""]


def test_wide_never_merges_figures(results):
    results.add("main", "other", "d", "skill", "accuracy", 1.0)
    with pytest.raises(MetacogError, match="two figures"):
        results.wide("main")
    assert results.wide("main", index=["model", "method"]).loc[("other", "skill"), "accuracy"] == "1.0"
    assert results.wide("main", columns=["model", "metric"], digits=2).loc["skill", "other / accuracy"] == "1.00"
    with pytest.raises(MetacogError, match="Did you mean 'main'"):
        results.wide("mian")
    with pytest.raises(MetacogError, match="Did you mean 'method'"):
        results.wide("main", index="methods")


def test_csv_keeps_numbers_and_disarms_formulas(results):
    texts = ["=1+1", " @SUM(A1)", "-2+3", "+x", "\tx", "-2.5", "007", 'a,"b"\nc']
    rows = list(csv.reader(io.StringIO(safe_csv(pd.DataFrame({"=name": texts, "value": -1 / 3})))))
    assert [row[0] for row in rows] == ["'=name", *("'" + text for text in texts[:5]), *texts[5:]]
    assert {float(row[1]) for row in rows[1:]} == {-1 / 3}
    pd.testing.assert_frame_equal(
        pd.read_csv(io.StringIO(safe_csv(results.frame)), dtype={"n": "Int64"}), results.frame
    )
    assert safe_csv(Results().frame) == "table,model,dataset,method,metric,value,low,high,n\n"


def test_latex_escapes_cells_headings_index_and_caption():
    latex = latex_table(pd.DataFrame({"a_b": ["\\bf{x} & $5\n\n#1"], "n": [2]}, index=["[x]"]), "100%")
    assert r"{}[x] & \textbackslash{}bf\{x\} \& \$5 \#1 & 2 \\" in latex
    assert r"a\_b" in latex and r"\caption{100\%}" in latex and "{llr}" in latex


def test_labels_are_never_mathematics():
    results = Results()
    for name in [r"$\nonsense{$", r"\$a$ \\$b$", "x\x00\ud800y", "long " * 50 + "1", "long " * 50 + "2"]:
        results.add("t", "m", "d", plain(name, 300) if "\ud800" in name else name, "_gain $^$", 1.0)
    figure = interval_plot(results.frame, "$_$", group="metric")
    assert png(figure).startswith(b"\x89PNG") and len(figure.axes[0].get_yticks()) == 5
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [r"_gain \$^\$"]


def test_interval_plot_draws_the_given_figures(results):
    rows = results.frame.query("metric == 'accuracy'")
    axes = interval_plot(rows, "Accuracy", reference=50).axes[0]
    assert [list(line.get_xdata()) for line in axes.lines] == [[-0.01, 19.84], [12.0], [50, 50]]
    assert [text.get_text() for text in axes.texts] == ["undefined"]
    assert png(interval_plot(rows[:0], "Nothing", group="model")).startswith(b"\x89PNG")
    with pytest.raises(MetacogError, match="share one method"):
        interval_plot(results.frame, "Mixed")


@pytest.mark.slow
def test_plots_leave_pyplot_alone():
    code = "import sys; from metacog_nbs.report.plots import new_figure, png; png(new_figure()[0]); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "matplotlib.figure" in modules and "matplotlib.pyplot" not in modules


def test_page_escapes_everything_but_html():
    text = '<i>"{{ 1 }}'
    table = pd.DataFrame({text: [text]}, index=pd.Index([text], name=text))
    section = Section(text, text, table, plotted("").figure, html="<b>trusted</b>")
    page = render_page(text, [section], {"deviations": [text], "parameters": {text: [text]}, "models": [{"id": text}]})
    assert "<i>" not in page and page.count("&lt;i&gt;&#34;{{ 1 }}") == 13
    assert "<b>trusted</b>" in page and "data:image/png" in page and page.startswith("<!doctype html>")


def test_report_is_strict_json_and_reproducible(tmp_path, results):
    items = [{"score": np.float32("nan"), "ok": np.True_, "steps": (1, math.inf), "text": "é\u2028\ud800"}]
    for out in tmp_path / "a", tmp_path / "b":
        sections = [Section("Main", table=results.wide("main")), plotted("../Gain"), plotted("gain")]
        write_report(out, "Title", Findings(results, sections), items, {"cost": math.nan, "out": Path("runs")})
    (line,) = (out / "items.jsonl").read_text().splitlines()
    assert json.loads(line) == {"score": None, "ok": True, "steps": [1, None], "text": "é\u2028\ud800"}
    assert json.loads((out / "run.json").read_text()) == {"cost": None, "out": "runs"}
    assert sorted(path.name for path in out.glob("figures/*.pdf")) == ["gain.pdf", "gain_2.pdf"]
    for path in out.rglob("*.*"):
        assert path.read_bytes() == (tmp_path / "a" / path.relative_to(out)).read_bytes()


def test_only_our_own_stale_figures_are_removed(tmp_path, results):
    write_report(tmp_path, "Title", Findings(results, [plotted("old")]), [], {})
    figures = tmp_path / "figures"
    (figures / "copy.png").write_bytes((figures / "old.png").read_bytes())
    (figures / "old.pdf").write_bytes(b"edited")
    write_report(tmp_path, "Title", Findings(results, [plotted("new")]), [], {})
    assert sorted(path.name for path in figures.glob("*.p*")) == ["copy.png", "new.pdf", "new.png", "old.pdf"]


def test_a_failed_plot_leaves_the_earlier_report(tmp_path, results):
    write_report(tmp_path, "First", Findings(results, [plotted("old")]), [{"id": 1}], {})
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    broken = plotted("new")
    broken.figure.suptitle(r"$\nonsense$")
    with pytest.raises(ValueError, match="nonsense"):
        write_report(tmp_path, "Second", Findings(Results(), [broken]), [], {})
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


@pytest.mark.parametrize(
    "paper", ["alpaca_eval", "arora2023", "brown2024", "didolkar2024", "kaur2024", "ma2025", "marjanovic2025", "yu2023"]
)
def test_every_published_figure_is_a_number_with_a_source(paper):
    figures = paper_figures(paper)
    assert (
        np.isfinite(figures["value"]).all()
        and figures["source"].isin(["paper", "second-hand", "authors' release"]).all()
    )


def test_misspelt_papers_and_columns_are_errors():
    with pytest.raises(MetacogError, match="Did you mean 'ma2025'"):
        paper_figures("ma2024")
    with pytest.raises(MetacogError, match="Did you mean 'dataset'"):
        paper_figures("ma2025", data_set="GSM8K")


TERMS = {"skill": ("skill examples", "Of the <same> skill."), "cot": ("no examples", ""), "mira": ("MIRA", "")}


def words(markup):
    return " ".join(re.sub(r"<style.*?</style>|<.*?>", " ", markup, flags=re.S).split())


def test_a_page_leads_with_its_finding_alarm_and_one_plot(tmp_path, results):
    sections = [Section("Table", table=results.wide("main")), plotted("Minor"), plotted("Major")]
    record = {"alarms": [{"text": "Cut off.", "examples": []}], "deviations": ["Fewer shots."], "finding": "Stale."}
    write_report(tmp_path, "Title", Findings(results, sections, "It <helps>.", "Major"), [], record)
    page = (tmp_path / "report.html").read_text()
    places = [page.index(part) for part in ["It &lt;helps", "Cut off.", "Plot: Major", "<table>", "Minor", "Fewer"]]
    assert places == sorted(places) and page.count("<img") == 2 and "Stale" not in page
    assert json.loads((tmp_path / "run.json").read_text())["finding"] == "It <helps>."
    write_report(tmp_path, "Title", Findings(results, sections), [], record)
    assert "finding" not in json.loads((tmp_path / "run.json").read_text())


def test_a_term_is_explained_once_and_the_files_keep_its_name(tmp_path, results):
    figure = interval_plot(results.frame.query("metric == 'accuracy'"), "Accuracy")
    sections = [
        Section("First", table=results.wide("main"), figure=figure),
        Section("Then", table=results.wide("main")),
    ]
    write_report(tmp_path, "Title", Findings(results, sections, terms=TERMS), [], {})
    first, then = words((tmp_path / "report.html").read_text()).split("Then")
    assert "skill examples ( skill ): Of the &lt;same&gt; skill." in first and "cut off ( truncated )" in first
    assert "skill examples 12.0" in then and "same" not in then
    assert all("examples" not in (tmp_path / name).read_text() for name in ("results.csv", "figures/first.csv"))


@pytest.mark.parametrize(
    "name, shown",
    [
        ("skill-cot", "skill examples minus no examples"),
        ("auroc +mira", "AUROC + MIRA"),
        ("accuracy@8", "accuracy, k = 8"),
        ("accuracy:long_division", "accuracy: long_division"),
        ("used_once", "used once"),
        ("skill-based", "skill-based"),
        ("maj@5", "maj@5"),
        ("mine.py:my_pick", "mine.py:my_pick"),
    ],
)
def test_names_are_translated_piece_by_piece(name, shown):
    assert Glossary(TERMS).word(name).text == shown


def test_data_is_never_translated(results):
    results.add("main", "my_model", "my_set", "skill", "accuracy", 1.0)
    frame = pd.DataFrame({"answer": ["cot", "undefined"], "my_model": ["1.0", ""]})
    rows = Glossary(TERMS, results.frame).table(frame.set_axis(pd.Index(["oracle", "a_b"], name="skill"))).rows
    assert rows == [["skill", "answer", "my_model"], ["oracle", "cot", "1.0"], ["a_b", "undefined", ""]]


def test_only_what_is_wholly_undefined_is_left_out():
    cells = {"auroc": ["70.0", "undefined", "undefined"], "gain": ["", "1.0", "undefined (n = 3)"], "ece": "undefined"}
    frame = pd.DataFrame(cells | {"n": 9}, index=pd.Index(["a", "b", "cot"], name="method"))
    table = Glossary(TERMS).table(frame)
    assert table.rows == [["method", "AUROC", "gain", "n"], ["a", "70.0", "", "9"], ["b", "undefined", "1.0", "9"]]
    assert table.left_out.endswith(": no examples; calibration error.")
    page = Section("Empty", table=frame[["ece", "n"]])._repr_html_()
    assert "<table>" not in page and "undefined: a; b; cot." in page


def test_a_plot_for_the_page_is_narrow_and_keeps_its_numbers_and_white():
    original, (axes,) = new_figure()
    axes.plot(["cot", "other"], [3, 4], label="skill")
    original.legend()
    figure, terms = Glossary(TERMS).figure(original)
    assert names_in(figure) == ["no examples", "other", "skill examples"] and terms == ["cot", "skill"]
    assert figure.get_figwidth() < 5 and list(figure.axes[0].lines[0].get_ydata()) == [3, 4]
    assert names_in(original) == ["cot", "other", "skill"]
    image = Image.open(io.BytesIO(png(figure)))
    assert image.mode == "P" and image.convert("RGB").getpixel((0, 0)) == (255, 255, 255)


def test_a_file_beside_a_notebook_is_found_unless_the_root_has_another(tmp_path, monkeypatch):
    (here := tmp_path / "nbs/study").mkdir(parents=True)
    monkeypatch.setattr("metacog_nbs.core.settings.resource", lambda name: tmp_path / name)
    monkeypatch.chdir(here)
    assert user_path("mine.csv") == tmp_path / "mine.csv" and user_path("") == tmp_path
    (here / "mine.csv").touch()
    assert user_path("mine.csv") == here / "mine.csv"
    (tmp_path / "mine.csv").touch()
    with pytest.raises(MetacogError, match="mine.csv could be .*study/mine.csv or "):
        user_path("mine.csv")


def test_a_slip_in_a_shortened_parameters_cell_is_refused_but_other_cells_are_free():
    values = {"preset": "", "seeed": 1, "seed": 2, "notes": "", "stores": []}
    with pytest.raises(MetacogError, match="'seeed'. Did you mean 'seed'"):
        StageParams.from_notebook(values | {"In": ["preset = ''\nseeed = 1"]}, {})
    history = ["preset = ''\nseed = 2\nnotes = ''", "stores = []"]
    assert StageParams.from_notebook(values | {"In": history}, {}) == StageParams(seed=2)
