import json
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from metacog_nbs import MetacogError
from metacog_nbs.answers import sandbox
from metacog_nbs.answers.blocks import with_helpers
from metacog_nbs.answers.checkers import check_code
from metacog_nbs.answers.sandbox import Limits, run_tests, sandbox_fault
from metacog_nbs.core.records import Problem

pytestmark = pytest.mark.slow

sandboxed = pytest.mark.skipif(bool(sandbox_fault()), reason=f"no sandbox: {sandbox_fault()}")
SMALL = Limits(seconds=1, memory_mb=128, output_bytes=10_000)


@sandboxed
@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("x = 1", "passed"),
        ("x = 1\nif __name__ == '__main__':\n    input()", "passed"),
        ("open('note', 'w').write('1'); x = int(open('note').read())", "passed"),
        ("x = 2", "failed"),
        ("if False:", "failed"),
        ("print('started passed'); x = 2", "failed"),
        ("import sys; sys.exit(0)", "exited"),
        ("import os; print('passed'); os._exit(0)", "exited"),
        ("while True: pass", "timeout"),
        ("x = 1; hog = bytearray(200 * 2**20)", "memory"),
        ("x = 1; print('a' * 20_000)", "output"),
    ],
)
def test_how_a_program_ends(code, status):
    assert run_tests(code, "assert x == 1", SMALL).status == status


@sandboxed
def test_waiting_is_stopped_by_the_clock():
    assert run_tests("import time; time.sleep(30)", "", SMALL).status == "timeout"


@sandboxed
def test_no_second_process():
    outcome = run_tests("import os\nif os.fork() == 0: os._exit(0)", "")
    assert outcome.status == "failed" and ("PermissionError" in outcome.output or "BlockingIOError" in outcome.output)


@sandboxed
def test_files_and_environment_are_hidden(tmp_path, monkeypatch):
    (note := tmp_path / "note.txt").write_text("private")
    monkeypatch.setenv("PRIVATE_NOTE", "private")
    tests = f"assert not os.path.exists({str(note)!r}) and not os.path.exists({__file__!r})\n"
    tests += "assert 'PRIVATE_NOTE' not in os.environ and not os.access(os.path.dirname(os.__file__), os.W_OK)"
    assert run_tests("import os", tests).passed


@sandboxed
def test_no_network():
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname(), 2).close()
        outcome = run_tests(f"import socket; socket.create_connection({server.getsockname()!r}, 2)", "")
    assert outcome.status == "failed" and "create_connection" in outcome.output


@sandboxed
def test_installed_packages_can_be_imported():
    assert run_tests("import numpy", "assert numpy.arange(4).sum() == 6").passed


@sandboxed
def test_a_venv_among_the_users_files_shows_none_of_them(tmp_path):
    venv.create(tmp_path, symlinks=True)
    (note := tmp_path / "note.txt").write_text("private")
    Path(sysconfig.get_path("purelib", "venv", {"base": str(tmp_path)}), "own.py").write_text("x = 1")
    tests = f"assert own.x == 1 and not os.path.exists({str(note)!r})"
    script = f"import sys; sys.path += {[str(Path(__file__).parent.parent), *sys.path]!r}\n"
    script += f"from metacog_nbs.answers.sandbox import run_tests; print(run_tests('import os, own', {tests!r}).status)"
    assert subprocess.check_output([tmp_path / "bin/python", "-c", script], text=True) == "passed\n"


@pytest.mark.parametrize("broken", [False, True])
def test_refusal_unless_allowed(tmp_path, monkeypatch, broken):
    if broken:
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho no user namespaces >&2\nexit 1\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(
        MetacogError, match=("no user namespaces" if broken else "not installed") + ".*allow_unsandboxed"
    ):
        run_tests("", "")
    assert run_tests("import os", "assert 'PATH' not in os.environ", allow_unsandboxed=True).passed
    assert run_tests("print('a' * 20_000)", "", SMALL, allow_unsandboxed=True).status == "output"


def test_limits_are_checked():
    with pytest.raises(MetacogError, match="above zero"):
        Limits(seconds=0)


@pytest.mark.parametrize("launch", [(None, "", b""), (1, "", b"no more namespaces"), (0, "", b"")])
def test_a_runner_that_never_starts_is_no_failure_of_the_code(monkeypatch, launch):
    sandbox_fault()
    monkeypatch.setattr(sandbox, "_launch", lambda *job: launch)
    assert run_tests("x = 1", "assert x == 1", allow_unsandboxed=True).status == "unstarted"


@pytest.mark.parametrize(
    "earlier",
    [
        ["from operator import mul\nTWO = 2", "def twice(x):\n    return mul(TWO, x)"],
        [
            "pip install it",
            "    def twice(x):\n        return 2 * x",
            "def f(x): return 0",
            "assert f(1) == 0\nx = f(9)",
        ],
        ["TABLE = {}\nfor i in range(9):\n    TABLE[i] = 2 * i\ntwice = TABLE.get\nprint(input())"],
        ["def twice(x): return x", "import absent as x\ndef twice(x): return x + x\nwhile True: pass"],
    ],
)
def test_code_may_use_what_other_blocks_define(earlier):
    code = "def f(x):\n    return twice(x) + 1\n"
    assert run_tests(with_helpers(code, [*earlier, code]), "assert f(4) == 9", SMALL, allow_unsandboxed=True).passed


@pytest.mark.slow
@pytest.mark.parametrize(("sign", "status"), [("+", "correct"), ("-", "wrong")])
def test_code_in_other_wrappings(sign, status):
    code, problem = (
        f"def add(a, b):\n    return a {sign} b\n",
        Problem("p", "Add.", "", extra={"test_list": ["assert add(1, 2) == 3"]}),
    )
    replies = [f"Here it is:\n\n{code}\nThis adds them.", f"<answer>\n{code}</answer>", f"~~~python\n{code}~~~"]
    replies += [json.dumps({"code": code}), f"[PYTHON]\n{code}[/PYTHON]", f"{code}\nConfidence: 90%"]
    replies += [f"```python\n{code}{trial}\n```" for trial in ("print(add(int(input()), 2))", "assert add(1, 1) == 3")]
    assert check_code(problem, replies, Limits(), allow_unsandboxed=True) == [status] * len(replies)
