import itertools
import json
import os
import signal
import subprocess

import pytest

from codemods.files.source import Edit, SourceError


def write_tree(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def read_tree(root):
    paths = [path for path in root.rglob("*") if path.is_file() and ".git" not in path.relative_to(root).parts]
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def replacing(source, old, new):
    start = source.text.index(old)
    return Edit(start, start + len(old), new)


def refusal(action):
    with pytest.raises(SourceError) as caught:
        action()
    return caught.value.finding


def killed(action, function, count):
    """Run `action` in a child that is killed after its `count`th call of `os.function`. False if it finished first."""
    if (child := os.fork()) == 0:
        real, calls = getattr(os, function), itertools.count(1)

        def dying(*arguments):
            real(*arguments)
            if next(calls) == count:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            setattr(os, function, dying)
            action()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


def git(folder, *arguments, input=None):
    command = ["git", "-c", "core.autocrlf=false", "-c", "core.excludesFile=", *arguments]
    return subprocess.run(command, cwd=folder, input=input, capture_output=True, check=True).stdout


def notebook(*cells, indent=1, ensure_ascii=False):
    """A notebook as Jupyter saves it: a Markdown cell, then these code cells, each with an output."""
    output = {"name": "stdout", "output_type": "stream", "text": ["import fairscale é\n"]}
    code = [
        {"cell_type": "code", "metadata": {}, "outputs": [output], "source": cell.splitlines(keepends=True)}
        for cell in cells
    ]
    title = {"cell_type": "markdown", "metadata": {}, "source": ["import fairscale"]}
    document = {"cells": [title, *code], "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
    return json.dumps(document, indent=indent, ensure_ascii=ensure_ascii) + "\n"


def code_cells(data):
    return ["".join(cell["source"]) for cell in json.loads(data)["cells"] if cell["cell_type"] == "code"]
