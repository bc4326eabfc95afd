import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fake_server import failure, fake_server
from nbclient.exceptions import DeadKernelError

from metacog_nbs import MetacogError
from metacog_nbs.cli.command import main
from metacog_nbs.launch.stages import stage_notebook, stage_params
from metacog_nbs.skills import inference

pytestmark = pytest.mark.slow

BIN = Path(sys.executable).parent
PARAMETERS = {
    "model": "openai:toy",
    "methods": "cot,random",
    "limit": "5",
    "shots": "3",
    "offline": "false",
    "out": "here",
}


def call(command, folder, server, **changes):
    folder.mkdir(exist_ok=True)
    flags = [part for name, value in (PARAMETERS | changes).items() for part in ("-p", name, value)]
    start = ["run", "inference"] if command == "metacog" else [stage_notebook("inference"), "executed.ipynb"]
    environment = os.environ | {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "sk-very-secret"}
    return subprocess.run([BIN / command, *start, *flags], cwd=folder, env=environment, capture_output=True, text=True)


def test_metacog_papermill_and_the_library_agree(tmp_path, monkeypatch):
    with fake_server(lambda call: f"The answer is {len(call.text) % 40}.") as server:
        first = call("metacog", tmp_path / "a", server)
        assert first.returncode == 0, first.stderr
        assert "accuracy" in first.stdout and first.stdout.strip().endswith(str(tmp_path / "a/here/report.html"))
        assert call("papermill", tmp_path / "b", server).returncode == 0
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        inference.run(inference.Params(**PARAMETERS | {"out": tmp_path / "c/here"}))
    assert len(server.calls) == 10
    for name in ("results.csv", "items.jsonl"):
        assert len({(tmp_path / folder / "here" / name).read_bytes() for folder in "abc"}) == 1
    assert json.loads((tmp_path / "b/here/run.json").read_text())["models"]["openai:toy"]["new"] == 0
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"very-secret" in path.read_bytes()]


def test_plain_papermill_refuses_a_misspelt_parameter(tmp_path):
    with fake_server(lambda call: "4") as server:
        result = call("papermill", tmp_path, server, shotz="4")
    assert result.returncode and "Did you mean 'shots'?" in result.stderr and not server.calls


def test_an_error_inside_the_notebook_is_one_message(tmp_path):
    with fake_server(lambda call: failure(401, "Wrong key.")) as server:
        result = call("metacog", tmp_path, server)
    assert result.returncode == 2 and "Traceback" not in result.stderr and "needs a valid key" in result.stderr


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("inferrence", "Did you mean 'inference'?"),
        ("inference -p limit many", "Parameter limit"),
        ("inference -p limit 0", "greater than 0"),
        ("inference -p methods cot,skil", "Did you mean 'skill'?"),
        ("inference --preset papr", "Did you mean 'paper'?"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(["run", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_values_are_read_by_their_declared_type():
    params = stage_params("inference", given={"out": "007", "dataset": "3.10", "limit": "all", "offline": "false"})
    assert (params.out, params.dataset, params.limit, params.offline) == ("007", ["3.10"], None, False)
    with pytest.raises(MetacogError, match="pass it by -r"):
        inference.Params(dataset=3.1)


def test_a_killed_kernel_is_one_clear_message(monkeypatch, capsys):
    def die(*arguments, **options):
        raise DeadKernelError("Kernel died")

    monkeypatch.setattr("papermill.execute_notebook", die)
    assert main(["run", "emergence"]) == 2
    assert "perhaps for lack of memory" in capsys.readouterr().err


def test_a_closed_pipe_is_one_line_and_no_traceback(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "reports/labelling_gsm8k", tmp_path / "run")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        command = [BIN / "metacog", "rebuild", tmp_path / "run"]
        done = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (141, "metacog: stopped early, because a pipe was closed.\n")


def test_importing_and_help_load_nothing_heavy():
    code = "import sys, metacog_nbs.cli.command; print({'torch', 'pandas', 'numpy', 'openai'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
