import ast
import os
import random
import sys
import warnings
from pathlib import Path

import pytest

from codemods.files.source import Edit, load_source, mentions, read_source
from codemods.files.syntax import MAX_DEPTH
from codemods.files.text import MAX_FILE_BYTES, MEBIBYTE
from tests.files.helpers import refusal, replacing

PATH = Path("/project/train.py")
CODE = "import fairscale\n\x0c\nif True:\n\tname = 'café'  # é\n"
SAVERS = {
    "plain": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "coding line": lambda text: f"# -*- coding: latin-1-dos -*-\n{text}".encode("latin-1"),
    "second line": lambda text: f"#!/bin/python\r\n# vim: set fileencoding=cp1252 :\n{text}".encode("cp1252"),
    "no final newline": lambda text: text.rstrip("\n").encode(),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_any_way_of_saving_reads_alike_and_is_kept(save):
    source = load_source(PATH, save(CODE))
    assert ast.dump(source.parse()) == ast.dump(ast.parse(CODE))
    assert source.render([]) == save(CODE)
    edits = [replacing(source, "'café'", "'thé'"), replacing(source, "import fairscale\n", "import a\nimport b\n")]
    assert source.render(edits) == save(CODE.replace("café", "thé").replace("fairscale", "a\nimport b"))


def test_a_coding_line_after_code_is_only_a_comment():
    assert "é" in load_source(PATH, "x = 'é'\n# coding: latin-1\n".encode()).text


def test_stray_bytes_in_a_comment_are_kept_where_python_accepts_them():
    data = b"import fairscale  # caf\xe9\n"
    try:
        compile(data, "", "exec")
    except SyntaxError:
        assert refusal(lambda: load_source(PATH, data)).kind.name == "wrong-encoding"
    else:
        source = load_source(PATH, data)
        assert source.render([replacing(source, "fairscale", "torch")]) == b"import torch  # caf\xe9\n"


def test_mixed_line_ends_stay_with_their_lines():
    source = load_source(PATH, b"a\r\nb\nc\r\nd\ne\r\n")
    assert source.render([replacing(source, "a\nb\nc\nd\n", "a\nnew\nb\nC\nd\nlast\n")]) == (
        b"a\r\nnew\r\nb\nC\r\nd\nlast\ne\r\n"
    )


def test_random_edits_of_mixed_line_ends_change_nothing_else():
    generator = random.Random(0)
    for _ in range(300):
        data = "".join(f"é{n}" + generator.choice(["\n", "\r\n", "\r"]) for n in range(8)).encode()
        source = load_source(PATH, data)
        start, end = sorted(generator.choices(range(len(source.text) + 1), k=2))
        assert source.render([Edit(start, end, source.text[start:end])]) == data
        edited = load_source(PATH, source.render([Edit(start, end, "x\ny")]))
        assert edited.text == f"{source.text[:start]}x\ny{source.text[end:]}"


def test_insertions_keep_their_order_and_overlaps_are_refused():
    source = load_source(PATH, b"abc")
    assert source.render([Edit(1, 2, "B"), Edit(1, 1, "2"), Edit(1, 1, "1")]) == b"a21Bc"
    with pytest.raises(ValueError, match="overlaps"):
        source.render([Edit(0, 2, ""), Edit(1, 3, "")])


def test_text_that_the_encoding_lacks_is_refused():
    source = load_source(PATH, b"# coding: ascii\n")
    assert refusal(lambda: source.render([Edit(0, 0, "é")])).kind.name == "edit-does-not-fit"


def test_locate_counts_characters_and_ignores_form_feeds():
    place = load_source(PATH, CODE.replace("\n", "\r\n").encode()).locate(4, 8)
    assert (place.line, place.column, place.source_line) == (4, 9, "\tname = 'café'  # é")


def test_parsing_gives_no_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load_source(PATH, b"x = '\\d'; y = 1if x else 2\n").parse()
    assert caught == []


@pytest.mark.parametrize(
    ("data", "name", "line"),
    [
        (b"x = 1\ndef f(:\n", "syntax-error", 2),
        (b"x = 1\nprint 'hello'\n", "python-2", 2),
        (b"raise ValueError, 'no'\n", "python-2", 1),
        (b"x = 0777\n", "python-2", 1),
        (b"x = 1\ny = '\xe9'\n", "wrong-encoding", 2),
        (b"# coding: klingon\n", "wrong-encoding", 1),
        (b"# coding: hex\n", "wrong-encoding", 1),
        (b"\x7fELF\0\0", "binary-file", 0),
    ],
)
def test_bad_files_are_refused_with_their_cause(data, name, line):
    finding = refusal(lambda: load_source(PATH, data).parse())
    assert (finding.kind.name, finding.location.path, finding.location.line) == (name, PATH, line)


@pytest.mark.parametrize(
    ("version", "code"),
    [
        ((3, 11), "try: pass\nexcept* OSError: pass"),
        ((3, 12), "type Pair = tuple"),
        ((3, 12), "def first[T](items): pass"),
        ((3, 12), 'f"{row["name"]}"'),
        ((3, 14), 'x = t"{y}"'),
    ],
)
def test_newer_syntax_names_the_python_that_it_needs(version, code):
    source = load_source(PATH, code.encode())
    if sys.version_info >= version:
        assert source.parse().body
    else:
        assert "needs Python {}.{}".format(*version) in refusal(source.parse).message


CHAINS = {
    "sum": lambda n: "x = " + " + ".join(["1"] * n),
    "or": lambda n: "x = " + " or ".join(["a"] * n),
    "strings": lambda n: "é = (\n" + "    'é'\n" * n + ")",
    "f-strings": lambda n: "x = (" + " f'a{b}'" * n + ")",
    "attributes": lambda n: "x" + ".a" * n,
    "signs": lambda n: "-" * n + "1",
    "elif": lambda n: "if a: pass\n" + "elif a: pass\n" * n,
    "decorator": lambda n: "@a" + ".a" * n + "\ndef f(): pass",
    "import": lambda n: "import a" + ".a" * n,
}


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_what_parses_is_safe_for_libcst_and_the_rest_is_refused(chain):
    import libcst

    code = chain(MAX_DEPTH - 10) + "\n"
    ast.NodeVisitor().visit(load_source(PATH, code.encode()).parse())
    assert libcst.parse_module(code).visit(libcst.CSTTransformer()).code == code
    for length in (MAX_DEPTH + 10, 20_000):
        assert refusal(load_source(PATH, chain(length).encode()).parse).kind.name == "nested-too-deeply"


def test_a_chain_that_would_overflow_the_c_stack_is_refused():
    assert refusal(load_source(PATH, CHAINS["attributes"](300_000).encode()).parse).kind.name == "nested-too-deeply"


def test_brackets_past_pythons_own_limit_are_refused():
    assert refusal(load_source(PATH, b"(" * 5000 + b")" * 5000).parse).kind.name == "nested-too-deeply"


def test_long_but_flat_code_is_accepted():
    code = "x = [" + "'a', " * 2000 + "]\n" + '"""' + "it's 'quoted' \n" * 2000 + '"""\n'
    assert len(load_source(PATH, code.encode()).parse().body) == 2


def test_a_file_past_the_size_limit_is_refused_but_can_be_searched(tmp_path):
    path = tmp_path / "big.py"
    path.write_bytes(b"#" * (MAX_FILE_BYTES + MEBIBYTE - 4) + b"fairscale")  # The word straddles two blocks.
    assert refusal(lambda: read_source(path)).kind.name == "file-too-large"
    assert mentions(path, ["fairscale"])
    assert not mentions(path, ["fs_compat"])


def test_what_is_not_a_file_is_refused_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe.py")
    (tmp_path / "loop.py").symlink_to("loop.py")
    causes = [refusal(lambda n=name: read_source(tmp_path / n)).kind.name for name in ("pipe.py", "loop.py", "no.py")]
    assert causes == ["unreadable-file", "link-loop", "missing-path"]
    assert not mentions(tmp_path / "pipe.py", ["fairscale"])
