"""The two versions of a project, as the files in which they differ."""

import dataclasses
import difflib
import os
import shutil
import subprocess
from pathlib import Path

from codemods.migrate import Settings, plan
from codemods.report.findings import Severity
from codemods.verify.request import Request, VerifyError
from codemods.verify.result import Doubt

_OVERRULED = " (rewritten anyway"
_FILE_MODES = ("100644", "100755", "000000")  # The last is a file that is absent.


@dataclasses.dataclass(frozen=True)
class Versions:
    """Contents are given by their path within the project. None is a file that this side lacks."""

    original: dict[str, bytes | None]
    rewritten: dict[str, bytes | None]
    needs_fairscale: bool
    notes: list[str]
    doubts: list[Doubt] = dataclasses.field(default_factory=list)

    def doubted_lines(self) -> dict[str, list[int]]:
        lines: dict[str, list[int]] = {}
        for doubt in self.doubts:
            lines.setdefault(doubt.file, []).append(doubt.line)
        return lines

    def changed_lines(self, script: str) -> dict[str, list[int]]:
        """The lines of the rewritten Python files that are new."""
        changed = {}
        for name, new in self.rewritten.items():
            if (name.endswith(".py") or name == script) and new is not None:
                matcher = difflib.SequenceMatcher(None, (self.original[name] or b"").splitlines(), new.splitlines())
                spans = [
                    range(first + 1, last + 1) for tag, _, _, first, last in matcher.get_opcodes() if tag != "equal"
                ]
                changed[name] = [line for span in spans for line in span]
        return changed


def by_rewriting(request: Request, project: Path) -> Versions:
    migration = plan([request.path], request.settings)
    changes = {
        str(change.path.relative_to(project)): change for change in migration.changes if project in change.path.parents
    }
    problems = [
        f"{os.path.relpath(finding.location.path, project)}: {finding.message}"
        for finding in migration.findings
        if finding.kind.severity is Severity.ERROR
    ]
    if not changes:
        advice = "; ".join(problems) or (
            "if it is migrated already, name the revision before that with --against REV; "
            "if a library imports fairscale for it, pass --alias"
        )
        raise VerifyError(f"fs-migrate would change nothing in {request.path}: {advice}")
    doubts = []
    for finding in migration.findings:
        message, overruled, _ = finding.message.partition(_OVERRULED)
        if overruled:
            file = os.path.relpath(finding.location.path, project)
            doubts.append(Doubt(finding.kind.code, file, finding.location.line, message))
    return Versions(
        original={name: change.old for name, change in changes.items()},
        rewritten={name: change.new for name, change in changes.items()},
        needs_fairscale=migration.needs_fairscale,
        notes=[f"The rewrite passed over {problem}" for problem in problems],
        doubts=doubts,
    )


def by_revision(revision: str, project: Path, scratch: Path) -> Versions:
    """Files that git does not track, data above all, are the same on both sides."""
    commit = _git(project, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
    index, own_index = (
        project / os.fsdecode(_git(project, "rev-parse", "--git-path", "index")).strip(),
        scratch / "index",
    )
    if index.exists():
        shutil.copy2(index, own_index)  # `git diff` writes to it.
    options = ["--raw", "-z", "--no-renames", "--relative"]
    fields = os.fsdecode(_git(project, "diff", *options, commit, "--", ".", GIT_INDEX_FILE=str(own_index))).split("\0")
    original: dict[str, bytes | None] = {}
    rewritten: dict[str, bytes | None] = {}
    notes = []
    for status, name in zip(fields[::2], fields[1::2], strict=False):
        old_mode, new_mode = status.lstrip(":").split()[:2]
        if old_mode not in _FILE_MODES or new_mode not in _FILE_MODES:
            notes.append(f"{name} is a link or a submodule that has changed; both sides used today's.")
            continue
        old = _git(project, "cat-file", "--filters", f"{commit}:./{name}") if int(old_mode) else None
        new = (project / name).read_bytes() if (project / name).is_file() else None
        if old != new:
            original[name], rewritten[name] = old, new
    if not original:
        raise VerifyError(
            f"the tracked files in {project} are the same as in {revision}, so there is nothing to compare"
        )
    left = plan([project], Settings())
    return Versions(original, rewritten, left.needs_fairscale or any(batch.changes for batch in left.batches), notes)


def _git(project: Path, *arguments: str, **variables: str) -> bytes:
    try:
        done = subprocess.run(["git", *arguments], cwd=project, env={**os.environ, **variables}, capture_output=True)
    except FileNotFoundError:
        raise VerifyError("--against needs git, which is not installed") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        if "single revision" in said:
            said = f"there is no revision {arguments[-1].removesuffix('^{commit}')}"
        raise VerifyError(f"--against, in {project}: {said}")
    return done.stdout
