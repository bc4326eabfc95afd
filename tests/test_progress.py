import os
import pty
import re
import subprocess
import sys
import termios

import nbformat
import papermill
import pytest
from jupyter_client.manager import run_kernel

pytestmark = pytest.mark.slow

# One job that writes for a little longer than a bar waits before it appears.
WORK = """
import time
from metacog_nbs.models import progress
progress._LOG_SECONDS = 1
with progress.watching("solve", jobs=1, cap=100):
    progress.expect_tokens(10)
    for _ in range(12):
        time.sleep(0.2)
        progress.count_tokens(written=5)
"""
FIGURES = r"0/1 done, [\d.]+ tokens/s written, about \d\d:\d\d left"


def test_a_terminal_gets_a_bar():
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    subprocess.run([sys.executable, "-c", WORK], stderr=terminal, check=True)
    os.close(terminal)
    shown = os.read(screen, 10_000).decode()
    os.close(screen)
    assert re.search(rf"\rsolve +\d+%\|.*\| {FIGURES}", shown)


def test_a_kernel_that_somebody_watches_gets_a_bar():
    shown = []
    with run_kernel() as client:
        client.execute_interactive(WORK, allow_stdin=True, output_hook=lambda m: shown.append(m["content"].get("text")))
    assert re.search(rf"\rsolve +\d+%\|.*\| {FIGURES}", "".join(filter(None, shown)))


def test_papermills_log_gets_whole_lines(tmp_path, caplog):
    caplog.set_level("INFO", "papermill")  # a run of the command in this process turns it down
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(WORK)])
    nbformat.write(notebook, tmp_path / "in.ipynb")
    options = {"kernel_name": "python3", "language": "python", "progress_bar": False, "log_output": True}
    papermill.execute_notebook(tmp_path / "in.ipynb", tmp_path / "out.ipynb", **options)
    assert re.search(rf"solve \d+%: {FIGURES}\n", caplog.text) and "\r" not in caplog.text
