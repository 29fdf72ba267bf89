import io
import json
import re
import sys
from pathlib import Path

import pytest

from codemods.cli.rewrite import build_parser
from codemods.cli.terminal import ProgressBar
from codemods.report.catalog import all_kinds
from tests.cli.samples import IMPORT
from tests.files.helpers import git, notebook, read_tree

COMPAT = ("--target", "compat")
DOCS = Path(__file__).parents[2] / "docs"
PIPE = "from fairscale.nn import PipeRPCWrapper\n"
HOSTILE = "\x1b]0;title\x07\x9b\u202e ##[error]x"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_summary_says_what_changed_and_ends_with_the_next_step(project, run):
    project({"a.py": IMPORT, ".venv/b.py": IMPORT})
    lines = run(*COMPAT, "--check", ".").out.splitlines()
    assert ".venv: FS020 note: skipped: a virtual environment or installed packages" in lines
    assert lines[-5:] == [
        "Would rewrite 1 file (1 Python file checked):",
        "  a.py",
        "Features:",
        "  checkpointing      fs_compat (1 file)",
        "Next: write the changes with: fs-migrate --target compat .",
    ]
    assert "fs-migrate verify" in run(*COMPAT, ".").out.splitlines()[-1]


def test_a_finding_shows_its_place_its_line_and_what_to_do(project, run):
    project({"a.py": "import fairscale\nif x:\n\té = (1 2)\n"})
    assert run(".").err.splitlines()[1:] == [
        "    | é = (1 2)",
        "    |      ^",
        "    help: Fix the syntax. If it is valid in a newer Python, run fs-migrate on that Python.",
    ]


def test_quiet_prints_only_what_needs_a_person(project, run):
    project({"a.py": IMPORT, ".venv/b.py": IMPORT})
    assert run(*COMPAT, "-q", ".") == (0, "", "")
    project({"b.py": PIPE})
    assert [line.partition(":")[0] for line in run(*COMPAT, "-q", ".").out.splitlines()] == ["b.py"]


def test_colour_is_for_terminals_and_no_color_wins(project, run, monkeypatch):
    project({"a.py": PIPE})
    monkeypatch.setenv("TERM", "xterm")

    def in_terminal():
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", terminal := Terminal())
            run(".")
        return terminal.getvalue()

    plain, coloured = run(".").out, in_terminal()
    assert "\x1b" not in plain
    assert coloured != plain == re.sub(r"\x1b\[[\d;]+m", "", coloured)
    monkeypatch.setenv("NO_COLOR", "1")
    assert in_terminal() == plain


def test_the_progress_bar_draws_only_on_long_runs_in_a_terminal_and_clears_itself(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")

    def drawn(stream, delay):
        with ProgressBar("Reading", stream, delay=delay) as progress:
            progress(1, 2)
        return stream.getvalue()

    _, bar, _, blank, _ = drawn(Terminal(), 0).split("\r")
    assert (bar, blank) == (f"Reading [{'#' * 15}{'-' * 15}] 1/2", " " * len(bar))
    assert drawn(Terminal(), 3600) == drawn(io.StringIO(), 0) == ""


def test_the_shape_of_the_json(project, run):
    project({"a.py": IMPORT, "b.ipynb": notebook("import fairscale", "x\nx x")})
    result = run(*COMPAT, "--check", "--output-format", "json", ".")
    report = json.loads(result.out)
    (error,) = [finding for finding in report.pop("findings") if finding["severity"] == "error"]
    assert report == {
        "format": 1,
        "target": "compat",
        "written": False,
        "exit_code": result.code,
        "changed": ["a.py"],
        "features": [{"feature": "checkpointing", "destination": "fs_compat", "paths": ["a.py"]}],
    }
    assert error.pop("message")
    assert error.pop("advice")
    place = {"path": "b.ipynb", "cell": 3, "line": 2, "column": 3, "source": "x x"}
    assert error == {"code": "FS006", "name": "syntax-error", "severity": "error", **place}


def test_github_annotations(project, run):
    project({"a,%.py": f"\n{IMPORT}", "b.py": "import fairscale\nx x\n"})
    lines = run(*COMPAT, "--check", "--output-format", "github", ".").out.splitlines()
    assert lines[0] == "::warning title=fs-migrate,file=a%2C%25.py,line=2,col=1::fs-migrate would rewrite this file."
    assert lines[-1].startswith("::error title=FS006 syntax-error,file=b.py,line=2,col=3::syntax error")


@pytest.mark.parametrize("flag", ["--check", "--diff", "--output-format=json", "--output-format=github", "--wrong\x1b"])
def test_paths_and_source_text_stay_text(project, run, flag):
    code = f"{IMPORT}'''\n::error::planted\n{HOSTILE}'''\n"
    project({f"{HOSTILE}\n::error::planted.py": code, "::error::planted.py": f"{PIPE[:-1]}  # {HOSTILE}\n"})
    result = run(*COMPAT, flag, ".", f"missing{HOSTILE}")
    printed = result.out + result.err
    assert "planted" in printed or flag.startswith("--wrong")
    assert not re.search(r"[\x1b\x07\x9b\u202e]|##\[|^\s*::error::", printed, re.MULTILINE)


@pytest.mark.parametrize("folder", [".", "sub"])
def test_git_applies_the_diff_to_the_same_bytes(project, run, monkeypatch, folder):
    files = {
        "crlf.py": f"{IMPORT}x = 1\n".replace("\n", "\r\n"),
        "cr.py": f"{IMPORT}x = 1\n".replace("\n", "\r"),
        "no newline.py": f"\ufeff\x0c\n{IMPORT[:-1]}",
        'é "q"\t.py': f"# coding: latin-1\n{IMPORT}# é\n".encode("latin-1"),
        "wide é.py": IMPORT.encode("utf-16"),
        "escape.py": f"{IMPORT}# {HOSTILE}\n",
        "book.ipynb": notebook(IMPORT),
    }
    root = project({f"sub/{name}": content for name, content in files.items()})
    (root / "sub/escape.py").chmod(0o755)
    git(root, "init", "-q")
    old = read_tree(root)
    monkeypatch.chdir(root / folder)
    git(root / folder, "apply", input=run(*COMPAT, "--diff", ".").out.encode(errors="surrogateescape"))
    patched = read_tree(root)
    assert all(patched[name] != old[name] for name in old)
    project(old)
    run(*COMPAT, ".")
    assert read_tree(root) == patched


def test_explain_gives_every_codes_reason_and_example(run):
    kinds = all_kinds()
    assert len({kind.code for kind in kinds}) == len({kind.name for kind in kinds}) == len(kinds)
    assert len(run("explain").out.splitlines()) == len(kinds)
    for kind in kinds:
        result = run("explain", kind.code.lower())
        assert result == run("explain", kind.name)
        for text in (kind.reason, kind.advice, kind.before, kind.after):
            assert " ".join(text.split()) in " ".join(result.out.split())


def test_explain_refuses_an_unknown_code(run):
    result = run("explain", "sintax-error")
    assert result.code == 2
    assert "did you mean syntax-error?" in result.err


def test_the_page_of_findings_is_current(run):
    page = (DOCS / "findings.md").read_text(encoding="utf-8")
    assert page == run("explain", "--markdown").out, "run: fs-migrate explain --markdown > docs/findings.md"


def test_the_reference_has_every_flag():
    page = (DOCS / "command.md").read_text(encoding="utf-8")
    flags = set(re.findall(r"--[a-z-]+", build_parser().format_help()))
    assert {flag for flag in flags if f"`{flag}" not in page} == set()
