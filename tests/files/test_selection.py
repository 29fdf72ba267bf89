import os
import random

import pytest

from codemods.files.selection import select
from tests.files.helpers import git, write_tree

VENDORED = "skipped: a vendored copy of fairscale, whose local changes the migrated code will not have"


@pytest.fixture
def tree(tmp_path):
    return lambda *names, **contents: write_tree(tmp_path, dict.fromkeys(names, "") | contents)


def relative(paths, root):
    return sorted(path.relative_to(root).as_posix() for path in paths)


def remarks(selection):
    return {os.path.relpath(f.location.path, selection.root): f.message for f in selection.findings}


def test_every_kind_of_python_file_is_requested(tree):
    scripts = {"bin/train": "#!/usr/bin/env python3\n", "bin/launch": "#!/bin/sh\n", "LICENSE": "python"}
    root = tree("a.py", "ü b/é.pyi", "c.ipynb", ".hidden/d.py", "e.txt", ".ipynb_checkpoints/c.ipynb", **scripts)
    selection = select([root], [])
    assert relative(selection.requested, root) == [".hidden/d.py", "a.py", "bin/train", "c.ipynb", "ü b/é.pyi"]
    assert relative(selection.other_files, root) == ["bin/launch"]
    assert (selection.context, selection.named, selection.findings) == ([], [], [])


def test_foreign_folders_are_skipped_with_a_reason_and_lookalikes_are_not(tree):
    own = ["pkg/build/__init__.py", "pkg/fairscale/__init__.py", "pkg/venv/__init__.py", "tools/build/make.py"]
    root = tree(
        *own,
        *("anyname/pyvenv.cfg", "anyname/a.py", "conda/conda-meta/history", "conda/a.py", "x/site-packages/a.py"),
        *("build/a.py", "tools/sub/build/lib/a.py", "third/fairscale/nn/wrap.py"),
        *("fairscale-0.4/setup.py", "fairscale-0.4/fairscale/optim/oss.py", "fairscale-0.4/tests/test.py"),
    )
    selection = select([root], [])
    assert (relative(selection.requested, root), selection.context) == (own, [])
    assert remarks(selection) == {
        **dict.fromkeys(
            ["anyname", "conda", "x/site-packages"], "skipped: a virtual environment or installed packages"
        ),
        **dict.fromkeys(["build", "tools/sub/build"], "skipped: build output"),
        **dict.fromkeys(["third/fairscale", "fairscale-0.4"], VENDORED),
    }


def test_given_files_bring_the_rest_of_the_project_as_context(tree):
    root = tree("pyproject.toml", "src/pkg/a.py", "src/pkg/b.py", "tests/c.py", ".venv/d.py")
    selection = select([root / "src/pkg/a.py", root / "tests", root / "src/pkg/../pkg/a.py"], [])
    assert selection.root == root
    assert relative(selection.requested, root) == ["src/pkg/a.py", "tests/c.py"]
    assert relative(selection.named, root) == ["src/pkg/a.py"]
    assert relative(selection.context, root) == ["src/pkg/b.py"]
    assert (selection.dependency_files, selection.findings) == ({root / "pyproject.toml": False}, [])


def test_without_a_marker_the_project_is_the_top_packages_parent(tree):
    root = tree(
        "top/__init__.py", "top/sub/__init__.py", "top/sub/setup.py", "train.py", "loose/a.py", "other/setup.py"
    )
    context = ["loose/a.py", "top/__init__.py", "train.py"]
    assert relative(select([root / "top/sub"], []).context, root) == context
    assert select([root / "loose"], []).context == []


def test_a_project_inside_a_given_one_changes_nothing(tree):
    root = tree("setup.cfg", "a.py", "inner/setup.cfg", "inner/b.py", "inner/c.py")
    selection = select([root, root / "inner/b.py"], [])
    assert (relative(selection.requested, root), selection.root) == (["a.py", "inner/b.py", "inner/c.py"], root)


def test_excluded_files_are_context_even_when_named(tree, monkeypatch):
    root = tree("setup.cfg", "a.py", "old/b.py", "src/old/c.py", "src/d_pb2.py", "src/e.py", "src/f.py", "src/g.py")
    monkeypatch.chdir(root / "src")
    patterns = ["old", "*_pb2.py", "./e.py", str(root / "src/f.py")]
    for paths in ([root], sorted(root.rglob("*.py"))):
        selection = select(paths, patterns)
        assert relative(selection.requested, root) == ["a.py", "src/g.py"]
        assert len(selection.context) == 5
        assert set(remarks(selection)) == {"old", "src/old", "src/d_pb2.py", "src/e.py", "src/f.py"}


def test_naming_overrides_gitignore_but_not_a_vendored_library(tree):
    root = tree("setup.cfg", "out/a.py", "out/deep/b.py", "fairscale/nn/c.py", **{".gitignore": "out/"})
    assert relative(select([root / "out"], []).requested, root) == ["out/a.py", "out/deep/b.py"]
    assert relative(select([root / "out/a.py", root / "fairscale/nn/c.py"], []).requested, root) == ["out/a.py"]


@pytest.mark.parametrize("folder", ["out", "build"])
def test_a_file_named_in_a_skipped_folder_brings_its_neighbours_as_context(tree, folder):
    root = tree("setup.cfg", f"{folder}/a.py", f"{folder}/b.py", **{".gitignore": "out/"})
    assert select([root / folder / "a.py"], []).context == [root / folder / "b.py"]


def test_patterns_do_not_reach_into_a_named_ignored_folder_or_an_inner_repository(tree):
    root = tree(".git/HEAD", "all/in/a.py", "inner/.git/HEAD", "inner/b.py", **{".gitignore": "b.py\nall/**"})
    assert relative(select([root, root / "all/in"], []).requested, root) == ["all/in/a.py", "inner/b.py"]


def test_ignored_code_that_could_be_imported_is_context(tree):
    root = tree("local.py", "gen/__init__.py", "wandb/run/code/train.py", **{".gitignore": "local.py\ngen\nwandb\n"})
    selection = select([root], [])
    assert (selection.requested, relative(selection.context, root)) == ([], ["gen/__init__.py", "local.py"])
    assert remarks(selection) == dict.fromkeys(["local.py", "gen", "wandb"], "skipped: ignored by git")


def test_gitignore_is_read_as_git_reads_it(tmp_path):
    generator = random.Random(0)
    folders = ["", "a/", "b/", "a/b/", "a/b/c/", "a b/", "[a]/"]
    names = ["x.py", "y.py", "xy.py", "#x.py", "!y.py", "é.py"]
    patterns = [
        *("x.py", "/x.py", "a", "a/", "/b/", "b/c", "a/**", "**/b", "a/**/y.py", "*.py", "?.py", "[xz]*", "[!x].py"),
        *("x.py/", "x.py  ", "\\#x.py", "#x.py", "\\!y.py", "a\\ b", "*/x.py", "x**", "**", "*", "*/", "[a-c]", "["),
        *("\\[a]", "[[:alpha:]].py", "**y.py", "a/*", "é.py", "/**/c/", "a/**/", "**/", "**/*", "/*", "/", "a/*/"),
    ]
    root = write_tree(tmp_path, {folder + name: "" for folder in folders for name in names})
    git(root, "init", "-q")
    git(root, "add", "a/b/x.py")
    for _ in range(60):
        for path in (".gitignore", "a/.gitignore", ".git/info/exclude"):
            lines = [
                generator.choice(["", "", "!"]) + generator.choice(patterns) for _ in range(generator.randrange(4))
            ]
            write_tree(root, {path: generator.choice(["\n", "\r\n"]).join([*lines, ""])})
        listed = git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard", "*.py").decode()
        assert relative(select([root], []).requested, root) == sorted(listed.split("\0")[:-1])


def test_ignore_files_above_the_project_apply_within_its_repository(tree):
    root = tree(".git/HEAD", "inner/setup.cfg", "inner/a.py", "inner/b.py", **{".gitignore": "/inner/b.py"})
    assert relative(select([root / "inner"], []).requested, root) == ["inner/a.py"]


def test_links_are_never_written_through(tree):
    root = tree("project/setup.cfg", "project/pkg/a.py", "outside/b.py") / "project"
    targets = {"alias.py": "pkg/a.py", "folder": "pkg", "b.py": "../outside/b.py", "far": "../outside", "pkg/up": ".."}
    for name, target in (targets | {"loop.py": "loop.py", "gone.py": "nowhere"}).items():
        (root / name).symlink_to(target)
    selection = select([root], [])
    assert (selection.requested, selection.context) == ([root / "pkg/a.py"], [root / "b.py"])
    assert selection.links == {root / "alias.py": root / "pkg/a.py", root / "folder": root / "pkg"}
    assert {(finding.location.path.name, finding.kind.name) for finding in selection.findings} == {
        *((name, "skipped") for name in ("b.py", "far", "up", "gone.py")),
        ("loop.py", "link-loop"),
    }
    assert select([root / "alias.py"], []).named == [root / "pkg/a.py"]


def test_bad_paths_are_named_and_the_others_go_on(tree):
    root = tree("a.py", "notes.md")
    os.mkfifo(root / "pipe.py")
    selection = select([root / name for name in ("missing", "a.py/x", "pipe.py", "notes.md", "a.py")], [])
    assert selection.requested == [root / "a.py"]
    assert [finding.kind.name for finding in selection.findings] == [
        *["missing-path"] * 2,
        "unreadable-file",
        "skipped",
    ]
