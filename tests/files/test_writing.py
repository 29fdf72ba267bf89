import errno
import itertools
import json
import os

import pytest

from codemods.files import writing
from codemods.files.selection import select
from codemods.files.writing import Change, recover, write_together
from tests.files.helpers import killed, read_tree, refusal, write_tree

NAMES = ["a.py", "pkg/b.py", "pkg/c.py"]
OLD, NEW = ({name: b"%s %s" % (side, name.encode()) for name in NAMES} for side in (b"old", b"new"))


def group(root):
    write_tree(root, OLD)
    return [Change(root / name, OLD[name], NEW[name]) for name in NAMES]


def recovered(root):
    return recover(select([root], []).leftovers, root)


def failing(monkeypatch, function, count, fault):
    real, calls = getattr(os, function), itertools.count(1)

    def replacement(*arguments):
        if next(calls) == count:
            fault()
        return real(*arguments)

    monkeypatch.setattr(writing.os, function, replacement)


def half_written(root):
    changes = group(root)
    assert killed(lambda: write_together(changes), "replace", 2)
    assert [(root / name).read_bytes()[:3] for name in NAMES] == [b"new", b"old", b"old"]


def test_mode_survives_and_cached_bytecode_goes_stale(tmp_path):
    changes = group(tmp_path)
    changes[0].path.chmod(0o751)
    before = changes[0].path.stat()
    write_together(changes)
    assert read_tree(tmp_path) == NEW
    after = changes[0].path.stat()
    assert after.st_mode == before.st_mode
    assert int(after.st_mtime) != int(before.st_mtime)


@pytest.mark.parametrize(("function", "count"), list(itertools.product(["fsync", "replace"], [1, 2, 3, 4])))
def test_after_a_kill_at_any_step_the_next_run_evens_out_the_group(tmp_path, function, count):
    changes = group(tmp_path)
    assert killed(lambda: write_together(changes), function, count)
    assert all((tmp_path / name).read_bytes() in (OLD[name], NEW[name]) for name in NAMES)
    has_begun = (tmp_path / NAMES[0]).read_bytes() == NEW[NAMES[0]]
    assert recovered(tmp_path) == []
    assert read_tree(tmp_path) == (NEW if has_begun else OLD)


@pytest.mark.parametrize(("edited", "side"), [("a.py", NEW), ("pkg/c.py", OLD)])
@pytest.mark.parametrize("killed_again", [False, True])
def test_an_edit_after_a_kill_survives_and_decides_the_side(tmp_path, edited, side, killed_again):
    half_written(tmp_path)
    write_tree(tmp_path, {edited: b"mine"})
    if killed_again:
        assert killed(lambda: recovered(tmp_path), "replace", 1)
    assert recovered(tmp_path) == []
    assert read_tree(tmp_path) == side | {edited: b"mine"}


def test_edits_on_both_sides_are_left_for_a_person(tmp_path):
    half_written(tmp_path)
    write_tree(tmp_path, {"a.py": b"mine", "pkg/c.py": b"mine too"})
    before = read_tree(tmp_path)
    for _ in range(2):
        assert [finding.kind.name for finding in recovered(tmp_path)] == ["interrupted-run"]
    assert read_tree(tmp_path) == before


def test_a_group_restored_from_version_control_stays_restored(tmp_path):
    half_written(tmp_path)
    write_tree(tmp_path, OLD)
    assert recovered(tmp_path) == []
    assert read_tree(tmp_path) == OLD


@pytest.mark.parametrize(("function", "count"), list(itertools.product(["fsync", "replace"], [1, 2, 3, 4])))
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_full_disk_or_ctrl_c_leaves_everything_old(tmp_path, monkeypatch, function, count, error):
    def fault():
        raise error

    changes = group(tmp_path)
    failing(monkeypatch, function, count, fault)
    if isinstance(error, OSError):
        assert "No space left" in refusal(lambda: write_together(changes)).message
    else:
        with pytest.raises(KeyboardInterrupt):
            write_together(changes)
    assert read_tree(tmp_path) == OLD


@pytest.mark.parametrize(("function", "count"), [("fsync", 1), ("fsync", 3), ("replace", 3)])
def test_an_edit_during_the_run_survives(tmp_path, monkeypatch, function, count):
    changes = group(tmp_path)
    failing(monkeypatch, function, count, lambda: write_tree(tmp_path, {"pkg/c.py": b"mine"}))
    assert refusal(lambda: write_together(changes)).kind.name == "edited-during-run"
    assert read_tree(tmp_path) == OLD | {"pkg/c.py": b"mine"}


def test_a_read_only_file_holds_its_group(tmp_path):
    changes = group(tmp_path)
    changes[1].path.chmod(0o444)
    finding = refusal(lambda: write_together(changes))
    assert (finding.location.path, finding.message) == (changes[1].path, "cannot be written: it is read-only")
    assert read_tree(tmp_path) == OLD


@pytest.mark.parametrize("damage", ["outside", "truncated"])
def test_a_bad_journal_is_not_obeyed(tmp_path, damage):
    root = tmp_path / "project"
    half_written(root)
    write_tree(tmp_path, {"b.py": OLD["pkg/b.py"]})
    (journal,) = root.glob("*.journal")
    document = json.loads(journal.read_text())
    document["files"][1]["path"] = "../b.py"
    journal.write_text(json.dumps(document)[: None if damage == "outside" else 20])
    before = read_tree(tmp_path)
    assert [finding.kind.name for finding in recovered(root)] == ["interrupted-run"]
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("edit_of_an_old_file", [{}, {"z.py": b"mine"}])
def test_a_new_file_comes_and_goes_with_its_group(tmp_path, count, edit_of_an_old_file):
    old = {"a.py": b"old", "z.py": b"old"}
    new = {"_torch_helpers.py": b"new", "a.py": b"new", "z.py": b"new"}
    write_tree(tmp_path, old)
    changes = [Change(tmp_path / name, old.get(name), data) for name, data in new.items()]
    assert killed(lambda: write_together(changes), "replace", count)
    write_tree(tmp_path, edit_of_an_old_file)
    assert recovered(tmp_path) == []
    goes_on = count == 4 or (count > 1 and not edit_of_an_old_file)
    assert read_tree(tmp_path) == (new if goes_on else old) | edit_of_an_old_file


def test_a_new_file_never_replaces_one_that_appeared_meanwhile(tmp_path):
    write_tree(tmp_path, {"_torch_helpers.py": b"mine"})
    with pytest.raises(writing.SourceError):
        write_together([Change(tmp_path / "_torch_helpers.py", None, b"new")])
    assert read_tree(tmp_path) == {"_torch_helpers.py": b"mine"}
