"""What users may rely on. A line of public_surface.txt may be added, and never changed or removed.

fairscale's own names are pinned against the installed fairscale, in tests/runtime. After adding something, run
`python -m tests.test_public_surface`, which appends it.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import tempfile
from pathlib import Path

from codemods import cli
from codemods.report.catalog import all_kinds
from fs_compat._tables import names

PINNED = Path(__file__).with_name("public_surface.txt")


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()):
        try:
            code = cli.main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
    return code, output.getvalue()


def own_api():
    for module in map(importlib.import_module, ["fs_compat", "fs_compat.convert", "fs_compat.policies"]):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path
            if inspect.isfunction(value):
                for index, each in enumerate(inspect.signature(value).parameters.values()):
                    place = "keyword" if each.kind is each.KEYWORD_ONLY else index
                    yield f"{path}({each.replace(annotation=each.empty)}) at {place}"
            elif dataclasses.is_dataclass(value):
                yield from (f"{path}.{each.name}" for each in dataclasses.fields(value) if each.name[0] != "_")


def flags():
    for command in [(), ("verify",), ("convert",), ("plan",), ("explain",)]:
        _, text = run(*command, "--help")
        for line in re.findall(r"(?m)^  (-.*?)(?:  |$)", text):
            yield from (
                " ".join(["fs-migrate", *command, flag]) for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", line)
            )


def shape(value, path):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from shape(item, f"{path}.{key}")
    elif isinstance(value, list):
        yield from shape(value[0], f"{path}[]")
    else:
        yield f"{path}: {type(value).__name__}"


def runs():
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text("from fairscale.nn import PipeRPCWrapper, wrap\n")
        yield from shape(json.loads(run("--check", "--output-format", "json", folder)[1]), "json")
        script.write_text("from fairscale.nn import wrap\n")
        yield f"exit {run('--check', '--target', 'compat', folder)[0]}: changes are pending"
        yield f"exit {run('--target', 'compat', folder)[0]}: done"
        yield f"exit {run(Path(folder, 'missing'))[0]}: error"


def surface():
    yield from own_api()
    yield from flags()
    yield from runs()
    yield from (f"{kind.code} {kind.name} {kind.severity.value}" for kind in all_kinds())
    for module in sorted(names.MODULES):
        path = names.join("fs_compat", module).rstrip(".")
        yield path
        yield from (f"{path} {name}" for name in sorted(names.names_in(module)))


def pinned():
    for line in PINNED.read_text().splitlines():
        if re.fullmatch(r"fs_compat[\w.]*( \w+)+", line):  # A module, and any number of its names.
            path, *listed = line.split()
            yield path
            yield from (f"{path} {name}" for name in listed)
        else:
            yield line


def test_the_public_surface_is_the_pinned_one():
    assert set(surface()) == set(pinned())


if __name__ == "__main__":
    known = set(pinned())
    added = [f"{line}\n" for line in dict.fromkeys(surface()) if line not in known]
    PINNED.write_text(PINNED.read_text() + "".join(added))
