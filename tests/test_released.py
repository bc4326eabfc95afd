"""Programs written for release 0.1.0 still run, and what it stored still opens.

Everything is reached by the import path that it had then. Mend a failure in the package, never in `fixtures/released`.
"""

import csv
import inspect
import json
import pkgutil
import shutil
import tomllib

import pytest
from conftest import ROOT
from released import cell_parameters, command_parser, describe, find, signature, stored_values

RELEASED = ROOT / "tests/fixtures/released"
NAMES, STAGES, VALUES = (json.loads((RELEASED / f"{name}.json").read_bytes()) for name in ("names", "stages", "values"))


def parsed(signature):
    return inspect.signature(eval(f"lambda {signature[1:-1]}: None"))


def refused_call(old, new):
    """A call that the signature `old` took, and that `new` refuses or takes to mean something else."""
    old, new = parsed(old).parameters.values(), parsed(new)
    placed = [p for p in old if p.kind <= p.POSITIONAL_OR_KEYWORD]
    named = [p for p in old if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    least = sum(p.kind == p.POSITIONAL_ONLY and p.default is p.empty for p in old)
    calls = [
        (placed[:count], [p.name for p in named if p not in placed[:count] and (every or p.default is p.empty)])
        for count in range(least, len(placed) + 1)
        for every in (False, True)
    ]
    for given, keywords in calls:
        call = ", ".join([*(p.name for p in given), *(f"{name}=" for name in keywords)])
        try:
            bound = new.bind(*(p.name for p in given), **{name: name for name in keywords}).arguments
        except TypeError as error:
            return f"({call}): {error}"
        if any(p in named and p.name in new.parameters and bound.get(p.name) != p.name for p in given):
            return f"({call}): the order has changed"
    lost = {p.kind for p in old if p not in placed + named} - {p.kind for p in new.parameters.values()}
    return f"({lost.pop().description} arguments): no longer taken" if lost else None


def breaches(path, old):
    try:
        new = describe(value := find(path))
    except (ImportError, AttributeError):
        yield f"{path} is gone"
        return
    methods = new.get("members", {})
    if path == "report.stage.Ledger":  # it answers for its parts, which only an instance has
        ledger = value(find("report.params.StageParams")())
        found = {name: getattr(ledger, name) for name in old["members"] if hasattr(ledger, name)}
        methods = {name: signature(part.__func__) if inspect.ismethod(part) else None for name, part in found.items()}
    yield from (f"{path}.{name} is gone" for name in old.get("members", {}) if name not in methods)
    yield from (f"{path}[{key!r}] is gone" for key in old.get("keys", []) if key not in value)
    yield from (f"{path} is no {name}" for name in old.get("caught_as", []) if name not in new.get("caught_as", []))
    calls = {f"{path}.{name}": (was, methods[name]) for name, was in old.get("members", {}).items() if name in methods}
    for name, (was, now) in (calls | {path: (old.get("call"), new.get("call"))}).items():
        if was and now:
            yield from [f"{name}{call}"] if (call := refused_call(was, now)) else []
        elif was or now and name != path:
            yield f"{name} {'cannot' if was else 'must now'} be called"


def unchanged(old, new):
    """Whether `new` holds all of `old`. It may have more fields."""
    if isinstance(old, dict):
        return all(key in new and unchanged(part, new[key]) for key, part in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(unchanged, old, new))
    return new == (pytest.approx(old) if isinstance(old, float) else old)


def test_every_exported_name_takes_the_calls_that_it_took():
    assert not (found := [breach for path, old in NAMES.items() for breach in breaches(path, old)]), "\n".join(found)


@pytest.mark.parametrize(
    "new, kept",
    [
        ("(a, b=..., *, c=..., **more)", True),
        ("(a=..., b=..., c=..., d=..., **more)", True),
        ("(a, *, c=..., **more)", False),
        ("(a, b, *, c=..., **more)", False),
        ("(z, b=..., *, c=..., **more)", False),
        ("(a, d=..., b=..., *, c=..., **more)", False),
        ("(a, /, b=..., *, c=..., **more)", False),
        ("(a, b=..., *, c=..., d, **more)", False),
        ("(a, b=..., *, c=...)", False),
    ],
)
def test_a_signature_may_only_grow(new, kept):
    assert (refused_call("(a, b=..., *, c=..., **more)", new) is None) == kept


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_keeps_its_path_and_parameters(stage):
    notebook, old = ROOT / STAGES[stage]["path"], STAGES[stage]["parameters"]
    assert find("launch.stages.stage_notebook")(stage).samefile(notebook)
    assert old.keys() <= cell_parameters(notebook).keys()
    assert find("launch.stages.stage_params")(stage, "", old).model_dump().keys() >= old.keys()


def test_the_command_takes_its_verbs_and_flags(capsys):
    parser = command_parser()
    for line in (RELEASED / "commands.txt").read_text().splitlines():
        parser.parse_args(line.split())
    script = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["metacog"]
    with pytest.raises(SystemExit, match="0"):
        pkgutil.resolve_name(script)(["--version"])
    assert capsys.readouterr().out.strip() == find("__version__")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "released")


def test_the_store_repository_and_probe_give_the_same_values(folder):
    values = stored_values(folder)
    assert [name for name in VALUES if not unchanged(VALUES[name], values[name])] == []
    assert find("launch.cli.main")(["store", "verify", "--store", str(folder / "store")]) == 0


def test_the_run_folder_is_rebuilt_with_the_same_items_and_figures(folder):
    def contents(run):
        rows = csv.DictReader((run / "results.csv").read_text().splitlines())
        figures = {tuple(row.values())[:5]: [float(row["value"]), row["n"]] for row in rows}
        items = [json.loads(line) for line in (run / "items.jsonl").read_text().splitlines()]
        return [figures, items, json.loads((run / "run.json").read_text())]

    (folder / "run/results.csv").unlink()
    assert find("launch.cli.main")(["rebuild", str(folder / "run")]) == 0
    assert unchanged(contents(RELEASED / "run"), contents(folder / "run"))


def test_a_ledger_passes_assignments_on_to_its_parts():
    ledger = find("report.stage.Ledger")(find("report.params.StageParams")())
    ledger.data, ledger.handed = {"own.csv": "1f"}, ["a problem"]
    assert (ledger.sources.data, ledger.sources.skips.seen) == ({"own.csv": "1f"}, ["a problem"])
    assert not hasattr(ledger, "nothing")
