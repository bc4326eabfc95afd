"""How to describe the package's surface, and to read what it stores. `fixtures/released` holds release 0.1.0's answers.

That folder was written by running this file in it, with commit 2c17fea on the path. Users' programs and files look like
that, so never write it again from later code.
"""

import argparse
import ast
import dataclasses
import inspect
import json
import pkgutil
import shutil
import tempfile
import textwrap
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np

import metacog_nbs


def find(path):
    """What `from MODULE import NAME` gives, for a path such as `core.tables.Row`."""
    module, _, name = f"metacog_nbs.{path}".rpartition(".")
    return getattr(import_module(module), name)


def signature(function):
    """The parameters as a `def` would list them, with `...` for any default."""
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=...")


def _assigned(kind):
    """The attributes that a class's own methods set."""
    for method in vars(kind).values():
        if inspect.isfunction(method) and "metacog_nbs" in inspect.unwrap(method).__code__.co_filename:
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    yield from [node.attr] if ast.unparse(node.value) == "self" else []


def members(kind):
    """A class's public methods, each with its signature, and its attributes and fields, each with None."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("metacog_nbs")]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base), *_assigned(base)]}
    found = {}
    for name in sorted(names - {"model_config"}):
        if not name.startswith("_") or name in ("__call__", "__iter__", "__len__", "__getitem__", "__enter__"):
            value = inspect.getattr_static(kind, name, None)
            method = inspect.isfunction(value) or isinstance(value, staticmethod | classmethod)
            found[name] = signature(getattr(kind, name)) if method else None
    return found


def describe(value):
    """What a program may rely on in an exported value."""
    if inspect.isclass(value) and value.__module__.startswith("metacog_nbs"):
        errors = [base.__name__ for base in value.__mro__[1:] if issubclass(base, Exception)]
        built_in = not inspect.isfunction(value.__init__) and not inspect.isfunction(value.__new__)
        call = {} if built_in else {"call": signature(value)}
        return call | {"members": members(value)} | ({"caught_as": errors} if errors else {})
    if inspect.isfunction(inspect.unwrap(value)):
        return {"call": signature(value)}
    return {"keys": list(value)} if isinstance(value, dict) and all(isinstance(key, str) for key in value) else {}


def cell_parameters(notebook):
    """The values in a notebook's parameters cell."""
    [cell] = [c for c in json.loads(notebook.read_bytes())["cells"] if "parameters" in c["metadata"].get("tags", [])]
    return {node.targets[0].id: ast.literal_eval(node.value) for node in ast.parse("".join(cell["source"])).body}


def command_parser():
    """The parser that the command builds."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=EOFError) as parse:
        try:
            find("launch.cli.main")([])
        except EOFError:
            return parse.call_args.args[0]


def _command_lines():
    """Each verb alone, and with each flag and each choice."""

    def words(action, value):
        count = action.nargs if isinstance(action.nargs, int) else 1
        return [*action.option_strings[-1:], *[value or ("2" if action.type is int else "inference")] * count]

    [verbs] = [action.choices for action in command_parser()._actions if action.choices]
    for verb, parser in verbs.items():
        actions = [action for action in parser._actions if action.dest != "help"]
        needed = [action for action in actions if action.required and action.nargs not in ("?", "*")]
        least = [verb, *(word for action in needed for word in words(action, None))]
        yield " ".join(least)
        for action in (action for action in actions if action not in needed):
            before = ["merge"] if action.dest == "others" else []
            yield from (" ".join([*least, *before, *words(action, value)]) for value in action.choices or [None])


def _plain(value):
    if dataclasses.is_dataclass(value):
        return vars(value)
    return sorted(value) if isinstance(value, frozenset) else value.tolist()


def stored_values(folder, offline=True):
    """All that the store, the repository and the probe in `folder` hold, as JSON values."""
    scripted = find("models.scripted.ScriptedModel")(
        lambda text, seed: f"<think>{seed}</think>sums", store=folder / "store"
    )
    scripted.offline = offline
    local = metacog_nbs.load_model(folder / "checkpoint", folder / "store", offline=offline)
    asked = "What is 3 + 4?"
    talk = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Half of £1?"}]
    options = {"top_p": 0.9, "stop": ["\n\n"], "prefill": "So", "logprobs": True}
    [reading] = local.read([asked], ["3 + 4. So 7."], [[(0, 6), (7, 12)]])
    probe = find("automeco.probe.Probe").load(folder / "probe.json")
    values = {
        "scripted replies": scripted.generate([asked, talk], n=2),
        "scripted choice": scripted.choose([asked], ["shapes", "sums"]),
        "greedy replies": local.generate([asked], max_tokens=4),
        "sampled replies": local.generate([talk], 2, 0.7, 4, 3, **options),
        "plain replies": local.generate([asked], max_tokens=4, chat=False),
        "choice": local.choose([asked], ["shapes", "sums"], prefill="It is "),
        "reading": reading,
        "hosted identity": metacog_nbs.load_model("openai:gpt-4o", folder / "store", offline=True).identity,
        "repository": find("skills.repository.Repository").load(folder / "run/repository.json"),
        "probe": probe,
        "probe's scores": [probe.fits(local.identity), probe(reading)],
    }
    return json.loads(json.dumps(values, default=_plain))


def _write_files(scratch):
    from teaching import teach
    from tiny import save_tiny

    shape = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "num_key_value_heads": 1}
    save_tiny("checkpoint", tie_word_embeddings=True, **shape)
    reader, rng = metacog_nbs.load_model("checkpoint", scratch), np.random.default_rng(0)
    problems = metacog_nbs.load_problems("bundled", "train")[:12]
    readings = reader.read([p.id for p in problems], [p.solution[:20] for p in problems], [[(0, 9), (9, 20)]] * 12)
    labels = [rng.permutation(2).tolist() for _ in problems]
    find("automeco.probe.train_probe")(readings, labels, [p.id for p in problems], reader.identity).save("probe.json")
    params = find("skills.inference.Params")(model="teacher", train_limit=12, limit=4, shots=1, out="run")
    find("skills.inference.run")(params, {"teacher": find("models.scripted.ScriptedModel")(teach, store=scratch)})
    shutil.rmtree("run/figures", ignore_errors=True)
    Path("run/report.html").unlink()


def _write(name, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    Path(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    root = Path(metacog_nbs.__file__).parent.parent
    modules = ["metacog_nbs", *(found.name for found in pkgutil.walk_packages(metacog_nbs.__path__, "metacog_nbs."))]
    paths = [f"{m}.{name}".partition(".")[2] for m in modules for name in getattr(import_module(m), "__all__", [])]
    _write("names.json", {path: describe(find(path)) for path in paths})
    notebooks = {stage: find("launch.stages.stage_notebook")(stage) for stage in find("launch.stages.STAGES")}
    _write(
        "stages.json",
        {
            s: {"path": str(path.relative_to(root)), "parameters": cell_parameters(path)}
            for s, path in notebooks.items()
        },
    )
    Path("commands.txt").write_text("\n".join(_command_lines()) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        _write_files(scratch)
    _write("values.json", stored_values(Path(), offline=False))
