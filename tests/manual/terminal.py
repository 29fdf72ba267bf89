"""Follow a page in a copy of the clone, as its reader would.

Importing torch costs more than most examples, so Python programs are forked from this process. The rest goes to bash.
"""

import argparse
import contextlib
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

from torch.distributed.run import parse_args as parse_torchrun

from codemods.cli import verify
from tests.manual.pages import ROOT, Command, Diff, File, Script
from tests.rewrite.support import rewritten
from tests.support.before_and_after import require_torch_for
from tests.support.ranks import on_ranks

_FOLDERS = ["benchmarks", "codemods", "docs", "fs_compat", "legacy_examples", "tests"]
_FILES = ["Makefile", "README.md", "pyproject.toml", "setup.py"]
_SHELL_SYNTAX = re.compile(r"[<>|&;$*]")


class Terminal:
    def __init__(self, scratch, environment):
        """`environment` is a running interpreter for `fs-migrate verify`."""
        self.scratch, self.environment = scratch, environment
        self.clone = self.folder = scratch / "clone"
        for name in _FOLDERS:
            shutil.copytree(ROOT / name, self.clone / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in _FILES:
            shutil.copy(ROOT / name, self.clone)
        self.printed = ""

    def follow(self, step):
        match step:
            case File(name, text):
                (self.folder / name).write_text(text, encoding="utf-8")
            case Script(text):
                self.follow(File("blocks_of_the_page.py", text))
                launcher = "torchrun --nproc-per-node 2" if "init_process_group" in text else "python"
                self.follow(Command(f"{launcher} blocks_of_the_page.py"))
            case Diff():
                self._check_diff(step)
            case Command():
                self._check_command(step)

    def _check_diff(self, diff):
        package = "import net.train\n# file: net/__init__.py\n# file: net/train.py\n"
        # The long comment tells the rewrite that this file's lines may be long.
        source = f"{package}import torch\nfrom torch import nn\n{diff.without('+')}\n# {'wide ' * 22}\n"
        assert diff.without("-") in rewritten(self.scratch / "diff", source).text

    def _check_command(self, command):
        exit_code, output = self._run(command.line)
        self.printed += output
        assert exit_code == command.exit_code, f"`{command.line}` exited with {exit_code}:\n{output}"
        unread = iter(output.splitlines())
        for line in command.shown:
            assert line in unread, f"`{command.line}` did not print {line!r}:\n{output}"

    def _run(self, line):
        words, variables = shlex.split(line, comments=True), {}
        while "=" in words[0]:
            name, _, value = words.pop(0).partition("=")
            variables[name] = value

        # These few cannot run in full inside the tests, and get the nearest check.
        match words:
            case ["make", "demo"]:  # It would download packages, so it gets this environment, as already set up.
                return self._bash(shlex.join([*words, f"VENV={sys.prefix}", f"--old-file={sys.prefix}/.tool"]))
            case ["make", *_]:  # It would download torch, and run these tests again.
                return self._bash(shlex.join([*words, "--dry-run"]))
            case ["pip", "install", "."]:  # It would download dependencies, and change this environment.
                offline = ["--no-index", "--no-deps", "--no-build-isolation", f"--target={self.scratch}/installed"]
                return self._bash(shlex.join([*words, *offline]))
            case ["pip", "install", *_]:  # A download. pip only parses the options.
                return self._bash(shlex.join([*words, "--help"]))
            case ["python", script, *arguments] if script.startswith("benchmarks/"):  # Minutes, or downloads.
                return self._fork(lambda: _load_benchmark(script, arguments), variables)

        if _SHELL_SYNTAX.search(" ".join(words)):
            return self._bash(line)
        if words[0] == "torchrun" or words[:2] == ["fs-migrate", "verify"]:
            require_torch_for("fsdp2", self.printed)
        match words:
            case ["cd", folder]:
                self.folder = (self.folder / folder).resolve(strict=True)
                return 0, ""
            case ["fs-migrate", *arguments]:
                return self._fork(lambda: _python("codemods", arguments, as_module=True), variables)
            case ["python", script, *arguments] if script.endswith(".py"):
                return self._fork(lambda: _python(script, arguments), variables)
            case ["torchrun", *arguments]:
                given = parse_torchrun(arguments)
                program = given.training_script, given.training_script_args, given.module
                return self._fork(lambda: _python(*program), variables, int(given.nproc_per_node))
        return self._bash(line)

    def _bash(self, line):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", line],
            cwd=self.folder,
            env={**os.environ, "PATH": path, "PYTHONPATH": str(self.clone), "MAKEFLAGS": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=180,
        )
        return done.returncode, done.stdout

    def _fork(self, program, variables, ranks=None):
        log = self.scratch / "output"
        log.write_text("")

        def job():
            os.chdir(self.folder)
            os.environ.update(variables)
            _start_afresh(under_torchrun=ranks is not None)
            verify.Environment = lambda *_: contextlib.nullcontext(self.environment)
            with log.open("a", encoding="utf-8") as sys.stdout, contextlib.redirect_stderr(sys.stdout):
                try:
                    program()
                except SystemExit as stop:
                    return stop.code or 0
            return 0

        exit_codes = on_ranks(job, ranks or 1, init_group=False)
        return next(filter(None, exit_codes), 0), log.read_text(encoding="utf-8")


def _start_afresh(under_torchrun):
    """Undo what a new interpreter would not have inherited from the tests."""
    warnings.resetwarnings()
    sys.dont_write_bytecode = True
    for name in list(sys.modules):
        if name.partition(".")[0] == "fairscale":
            del sys.modules[name]
    if not under_torchrun:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]


def _python(program, arguments, as_module=False, name="__main__"):
    sys.argv = [program, *arguments]
    if as_module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(program, run_name=name, alter_sys=True)
    else:
        sys.path.insert(0, str(Path(program).resolve().parent))
        runpy.run_path(os.path.abspath(program), run_name=name)


def _load_benchmark(script, arguments):
    """Run it until it has parsed its arguments. One that has no parser is only imported."""
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        parse(parser)
        sys.exit(0)

    argparse.ArgumentParser.parse_args = parse_and_stop
    sys.modules["transformers"] = mock.Mock()  # One benchmark imports it, and the tests do not install it.
    has_parser = "parse_args" in Path(script).read_text(encoding="utf-8")
    _python(script, arguments, name="__main__" if has_parser else "benchmark")
