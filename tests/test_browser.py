"""The pages and JupyterLab as a new user meets them, in Chromium. The server is the tests' own, on loopback."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from conftest import ROOT

pytestmark = pytest.mark.slow
PAGES = sorted(ROOT.glob("reports/*/report.html"))
STAGE = "nbs/skillmix/14_emergence.ipynb"  # the only one that needs no model
SMALL = {"n_pieces = 100000": "n_pieces = 5000", "n_skills = 1000": "n_skills = 100"}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    names = [os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome"]
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not on the PATH, nor named by CHROMIUM")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def phone(browser):
    return browser.new_page(viewport={"width": 390, "height": 844})


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy of the checkout with one reference run, and an index that today's code wrote."""
    root = tmp_path_factory.mktemp("project")
    for name in ("metacog_nbs", "nbs", "data", "reports/emergence"):
        shutil.copytree(ROOT / name, root / name)
    shutil.copy(ROOT / "settings.ini", root)
    code = "from pathlib import Path; from metacog_nbs.evidence.index import write_index; write_index(Path('reports'))"
    subprocess.run([sys.executable, "-c", code], cwd=root, check=True)
    shutil.copytree(root / "reports", root / "moved/reports")
    return root


@pytest.fixture(scope="module")
def server(browser, project, tmp_path_factory):
    """The address and token of a JupyterLab that serves `project`."""
    home, token = tmp_path_factory.mktemp("jupyter"), secrets.token_hex()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("METACOG_", "JUPYTER"))}
    environment |= {f"JUPYTER_{kind}_DIR": str(home) for kind in ("CONFIG", "DATA", "RUNTIME")}
    environment |= {"JUPYTER_TOKEN": token, "PYTHONPATH": str(project), "METACOG_CACHE": str(home / "cache")}
    environment |= {"IPYTHONDIR": str(home), "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    options = "--allow-root --no-browser --ip=127.0.0.1 --port=0 --expose-app-in-browser --LabApp.news_url="
    options += " --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate --LabApp.extension_manager=readonly"
    with (home / "log").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *options.split()]
        process = subprocess.Popen(command, cwd=project, env=environment, stdout=log, stderr=log)
    try:
        while "is running at" not in (home / "log").read_text():
            assert process.poll() is None, (home / "log").read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{json.loads(next(home.glob('jpserver-*.json')).read_text())['port']}", token
    finally:
        process.terminate()
        process.wait()


class Lab:
    def __init__(self, page, project):
        self.page, self.project = page, project

    def open(self, path):
        self.page.evaluate("async path => { await jupyterapp.commands.execute('docmanager:open', {path}) }", path)

    def run(self, path, cells):
        """Saves a notebook, runs all its cells, and returns the last one's output."""
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        cells = [nbformat.v4.new_code_cell(cell) for cell in cells]
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), self.project / path)
        self.open(path)
        self.page.evaluate("""async () => {
            const panel = jupyterapp.shell.currentWidget;
            await panel.context.ready; await panel.sessionContext.ready;
            await panel.sessionContext.session.kernel.info;
            await jupyterapp.commands.execute('notebook:run-all-cells');
            await panel.content.scrollToItem(panel.content.widgets.length - 1);
        }""")
        return self.page.locator(".jp-NotebookPanel:visible .jp-CodeCell").last.locator(".jp-OutputArea")

    @property
    def viewer(self):
        return self.page.frame_locator(".jp-HTMLViewer:visible iframe")


@pytest.fixture(scope="module")
def lab(browser, server, project):
    page = browser.new_context(viewport={"width": 1200, "height": 900}).new_page()
    page.set_default_timeout(180_000)
    page.goto("{}/lab?token={}".format(*server))
    page.wait_for_function("window.jupyterapp")
    page.evaluate("async () => { await jupyterapp.restored }")
    return Lab(page, project)


def stage_cells(edits):
    """The stage's code, with `edits` made in its parameters cell."""
    cells = [cell for cell in nbformat.read(ROOT / STAGE, 4).cells if cell.cell_type == "code"]
    [parameters] = [cell for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    for old, new in edits.items():
        assert old in parameters.source
        parameters.source = parameters.source.replace(old, new)
    return [cell.source for cell in cells]


def check_width(phone, file):
    phone.goto(file.as_uri())
    phone.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
    assert phone.evaluate("document.documentElement.scrollWidth") <= 390


def check_order(phone, file):
    phone.goto(file.as_uri())
    finding = json.loads(file.with_name("run.json").read_text())["finding"]
    assert phone.locator("main > *").first.inner_text().split() == finding.split()
    tops = [phone.locator(part).first.bounding_box()["y"] for part in (".finding", "img", "table", "footer")]
    assert tops == sorted(tops) and tops[0] < 200


@pytest.mark.parametrize("file", [ROOT / "reports/index.html", *PAGES], ids=lambda file: file.parent.name)
def test_a_reference_page_fits_a_phone(phone, file):
    check_width(phone, file)


@pytest.mark.parametrize("file", PAGES, ids=lambda file: file.parent.name)
def test_a_reference_page_opens_with_its_finding(phone, file):
    check_order(phone, file)


def test_the_index_fits_a_phone_and_its_links_open_from_the_disk(phone, project):
    check_width(phone, project / "reports/index.html")
    assert phone.evaluate("[...document.querySelectorAll('.scroll')].every(box => box.scrollWidth <= box.clientWidth)")
    phone.get_by_role("link", name="emergence").first.click()
    phone.wait_for_url((project / "reports/emergence/report.html").as_uri())


def test_a_claims_run_opens_in_jupyterlab(lab):
    lab.open("reports/index.html")
    claim = lab.viewer.locator(".claim:has(a)").first
    claim.locator("summary").click()
    claim.get_by_role("link", name="emergence").first.click()
    assert "emergence" in lab.viewer.frame_locator("iframe").locator("h1").inner_text().lower()


def test_an_index_in_another_folder_opens_its_runs_once_trusted(lab):
    lab.open("moved/reports/index.html")
    lab.viewer.get_by_text("press Trust HTML").wait_for()
    lab.page.locator(".jp-ToolbarButtonComponent:visible", has_text="Trust HTML").click()
    lab.viewer.locator("a[href*=_xsrf]").last.click()
    lab.viewer.locator("h1", has_text="emergence").wait_for()


def test_an_index_in_a_tab_of_its_own_opens_its_runs(lab):
    tab = lab.page.context.new_page()
    tab.goto(lab.page.evaluate("jupyterapp.serviceManager.contents.getDownloadUrl('reports/index.html')"))
    tab.get_by_role("link", name="emergence").last.click()
    tab.locator("h1", has_text="emergence").wait_for()
    tab.close()


def test_the_pages_still_need_a_login(browser, server):
    visitor = browser.new_page()
    visitor.goto(f"{server[0]}/view/reports/emergence/report.html")
    assert "/login" in visitor.url
    visitor.close()


def test_a_mistyped_parameter_gets_its_message_alone(lab):
    output = lab.run("nbs/skillmix/slip.ipynb", stage_cells({"graphs =": "grahps ="}))
    [line] = output.locator(".jp-OutputArea-output").inner_text().strip().splitlines()
    assert line.startswith("MetacogError: Unknown parameter 'grahps'. Did you mean 'graphs'?")


def test_a_finished_stage_shows_its_finding_and_opens_its_page(lab, phone, project):
    *cells, last = stage_cells(SMALL)
    output = lab.run("nbs/skillmix/whole.ipynb", [*cells, "seeds = [1, 2]\nnotes = 'my own'", last])
    shown, file = output.locator(".finding").inner_text(), project / "runs/emergence/report.html"
    output.get_by_role("link", name="report.html").click()
    assert lab.viewer.locator(".finding").inner_text().split() == shown.split()
    check_order(phone, file)
    check_width(phone, file)


def test_a_file_beside_the_notebook_is_found_and_a_bar_leaves_no_pink(lab, project):
    (project / "nbs/skills/mine.csv").write_text("question,answer\nWhat is 6 * 7?,42\n")
    work = """
import time
from metacog_nbs import load_problems
from metacog_nbs.models.scripted import ScriptedModel
from tqdm import auto
slow = ScriptedModel(lambda text, seed: time.sleep(1.2) or text)
slow.generate([problem.question for problem in load_problems("mine.csv")], n=3)[0][0].text
"""
    output = lab.run("nbs/skills/mine.ipynb", [work])
    assert "What is 6 * 7?" in output.locator(".jp-OutputArea-executeResult").inner_text()
    streams = output.locator("[data-mime-type^='application/vnd.jupyter.std']")
    assert streams.evaluate_all("all => all.map(one => [one.dataset.mimeType, one.innerText.trim()])") == [
        ["application/vnd.jupyter.stdout", ""]  # a bar was drawn, and wiped
    ]
