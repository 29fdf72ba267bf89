import ast
import json
from pathlib import Path

import pytest

from codemods.files.source import Edit, load_source
from tests.files.helpers import code_cells, notebook, refusal, replacing

PATH = Path("/project/train.ipynb")


def load(*cells):
    return load_source(PATH, notebook(*cells).encode())


def names_in(source):
    names = {node.id for node in ast.walk(source.parse()) if isinstance(node, ast.Name)}
    return {name for name in names if not name.startswith("_ipython_")}


@pytest.mark.parametrize(
    ("cell", "visible"),
    [
        ("!pip install fairscale \\\n  torch\nx", {"x"}),
        ("%load_ext autoreload\n%autoreload 2", set()),
        ("pip install fairscale", set()),
        ("%%bash\necho 'it\nimport fairscale", set()),
        ("%%time\nx = wrap(y)", {"x", "wrap", "y"}),
        ("%time x = wrap(y)", {"x", "wrap", "y"}),
        ("%timeit -n 10 -r2 wrap(y)", {"wrap", "y"}),
        ("files = !ls 'a\nout = %timeit -o f()", {"files", "out", "f"}),
        ("if x:\n    !echo (\n    %cd ..\ny", {"x", "y"}),
        ("wrap?\n??wrap\ntorch.*wrap*?", set()),
        ("x = (a\n  % b\n  != c)", {"x", "a", "b", "c"}),
        ("x = a \\\n  % b", {"x", "a", "b"}),
        ("x = '''\n%d (\n!'''  # (\n!ls", {"x"}),
        ("cat = run if ls else cd\nenv , x = 1, 2", {"cat", "run", "ls", "cd", "env", "x"}),
        ("await x", {"x"}),
        ("  x = 1\n  if x:\n      y = 2", {"x", "y"}),
    ],
)
def test_magics_are_masked_and_come_back(cell, visible):
    source = load(cell, "0")
    assert names_in(source) == visible
    assert code_cells(source.render([Edit(0, 0, "# new\n")])) == [f"# new\n{cell}", "0"]


LAYOUTS = {
    "jupyter": lambda *cells: notebook(*cells).encode(),
    "escaped": lambda *cells: notebook(*cells, indent=4, ensure_ascii=True).encode(),
    "one line": lambda *cells: notebook(*cells, indent=None).encode(),
    "tabs, crlf and a bom": lambda *cells: notebook(*cells, indent="\t").replace("\n", "\r\n").encode("utf-8-sig"),
    "crlf in cells": lambda *cells: notebook(*(cell.replace("\n", "\r\n") for cell in cells)).encode(),
}


@pytest.mark.parametrize("save", LAYOUTS.values(), ids=LAYOUTS)
def test_an_edit_keeps_outputs_and_layout(save):
    source = load_source(PATH, save("import fairscale\n!ls", "%time wrap('é')\nx", "import gone", "keep"))
    edits = [
        replacing(source, "import fairscale\n", "import a\nimport b\n"),
        replacing(source, "wrap", "shard"),
        replacing(source, "import gone\n", ""),
    ]
    assert source.render(edits) == save("import a\nimport b\n!ls", "%time shard('é')\nx", "", "keep")


@pytest.mark.parametrize("indent", [1, None])
def test_a_cell_of_one_line_grows_in_the_same_layout(indent):
    source = load_source(PATH, notebook("import a", indent=indent).encode())
    assert source.render([Edit(0, 0, "import b\n")]) == notebook("import b\nimport a", indent=indent).encode()


def test_format_3_and_sources_that_are_one_string():
    def save(code):
        return json.dumps({"worksheets": [{"cells": [{"cell_type": "code", "input": code}]}], "nbformat": 3}).encode()

    source = load_source(PATH, save("import a\nb"))
    assert source.render([replacing(source, "import a", "import c")]) == save("import c\nb")


def test_places_count_within_the_cell():
    source = load("a\n!b \\\n c", "d\n%time wrap(e)")
    call = next(node for node in ast.walk(source.parse()) if getattr(node, "id", "") == "wrap")
    place = source.locate(call.lineno, call.col_offset)
    assert (place.cell, place.line, place.column, place.source_line) == (3, 2, 7, "%time wrap(e)")
    place = refusal(load("a", "b\nc d").parse).location
    assert (place.cell, place.line) == (3, 2)


def test_edits_that_would_lose_a_magic_or_merge_cells_are_refused():
    source = load("a\n!ls", "b")
    first_cell_end = source.text.index("#")
    for edit in (Edit(0, first_cell_end, "a\n"), Edit(first_cell_end, len(source.text), "b\n")):
        assert refusal(lambda edit=edit: source.render([edit])).kind.name == "edit-does-not-fit"


def test_code_that_looks_like_a_mask_is_left_alone():
    cell = "_ipython_0()\n# _ipython_cell\n!ls"
    assert code_cells(load(cell).render([Edit(0, 0, "x\n")])) == [f"x\n{cell}"]


def test_another_languages_notebook_has_no_code():
    document = json.loads(notebook("library(fairscale)")) | {"metadata": {"kernelspec": {"language": "R"}}}
    assert load_source(PATH, json.dumps(document).encode()).text == ""


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b'{"cells": [\n<<<<<<< HEAD',
        b"[]",
        b"{}",
        b'{"cells": 1}',
        b'{"cells": [1]}',
        b'{"cells": [{"cell_type": "Code"}]}',
        b"[" * 100_000,
    ]
    + [b'{"cells": [{"cell_type": "code", "source": %s}]}' % source for source in (b"null", b"[1]", b"{}")],
    ids=lambda data: repr(data[-20:]),
)
def test_broken_notebooks_are_named(data):
    assert refusal(lambda: load_source(PATH, data)).kind.name == "broken-notebook"
