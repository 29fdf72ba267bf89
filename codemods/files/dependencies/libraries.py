"""Libraries that import fairscale on the project's behalf, and leave it to the project to install it."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from codemods.files.dependencies.manifest import Manifest
from codemods.files.dependencies.mentions import search
from codemods.files.dependencies.versions import start_from
from codemods.files.selection import Selection
from codemods.report.catalog import files as codes
from codemods.report.findings import Finding, Location

_OPTIONS = {
    "lightning": r"(?<![\w-])(ddp_(fully_)?sharded\w*|DDP(Spawn|Fully)?Sharded(Strategy|Plugin))\b",
    "transformers": r"""--sharded_ddp\b|(?<![\w.])sharded_ddp["']?\s*[=:]\s*(["'\[ ]*(?i:true|simple|zero_dp)|\[$)""",
    "fairseq": r"""ddp[-_]backend["']?[ =:,]+["']?fully_sharded""",
}
# Before Lightning 2, this meant fairscale's FSDP. Many projects have an option of their own that is spelled alike.
_LIGHTNING_FSDP = r"""(strategy|plugins)\b.*["'=: ]fsdp(?![\w(./-])"""
_WITHOUT_FAIRSCALE_FROM = {"lightning": (2, 0), "transformers": (4, 35)}
_LIBRARIES = [
    *_OPTIONS,
    *("classy_vision", "detectron2", "detrex", "espnet", "mmdet", "mmengine", "mmf", "mmpretrain", "parlai", "vissl"),
    *("allennlp", "catalyst", "lavis", "llama", "torchscale", "xformers"),
]
_NAMED = rf"(?<![\w.])(?:pytorch[-_]|salesforce-)?({'|'.join(_LIBRARIES)})2?(?![a-z_])"
_IMPORTED = rf"^\s*(?:from|import(?:.*,)?)\s+{_NAMED}"
_FROM_A_REPOSITORY = r"\bgit\+\w+://(?!\S*(?:fairscale|fs[-_]compat))|^\s*-e\s+(?!\S*(?:fairscale|fs[-_]compat))\S\S+/"
_INSTALL_CALL = r"(^|[;:])\s*fs_compat\.install\(\)|^\s*from\s+fs_compat\s+import\b.*\binstall\b"


def calls_install(selection: Selection) -> bool:
    """Whether the project's code, tests aside, makes `import fairscale` give fs_compat."""
    for place, _ in search([*selection.requested, *selection.context], ["fs_compat"], _INSTALL_CALL):
        if not re.search(r"/(tests?/|test_|conftest)", place.path.as_posix().removeprefix(selection.root.as_posix())):
            return True
    return False


def launches_with_alias(selection: Selection) -> bool:
    return any(search(selection.other_files, ["fs_compat"], r"-m\s+fs_compat\s"))


def library_uses(selection: Selection, manifests: Sequence[Manifest], *, has_own_use: bool) -> list[Finding]:
    """Why fairscale must stay. Without a use of the project's own, a library that may need it is reason enough."""
    python = [*selection.requested, *selection.context]
    unaffected = {path.parent.name.removeprefix("pytorch_") for path in python if path.name == "__init__.py"}
    for library, release in _WITHOUT_FAIRSCALE_FROM.items():
        entries = [entry for manifest in manifests for entry in manifest.named(library, f"pytorch-{library}")]
        if entries and all(start_from(entry.versions, release) for entry in entries):
            unaffected.add(library)
    # With a use of the project's own, only the options matter.
    wanted = [library for library in (_OPTIONS if has_own_use else _LIBRARIES) if library not in unaffected]
    present: dict[str, Location] = {}
    for library, place in _libraries(selection, python, wanted):
        if library not in unaffected:
            present.setdefault(library, place)

    findings = []
    for library, option in _OPTIONS.items():
        if library in unaffected:
            continue
        # In Python these words may as well be the project's own, so the library must be in sight too.
        paths = [*selection.other_files, *(python if library in present else [])]
        if library == "lightning" and library in present:
            option += f"|{_LIGHTNING_FSDP}"
        for place, _ in search(paths, ["sharded", "Sharded", "fsdp"], option):
            findings.append(Finding(codes.USED_BY_LIBRARY, place, f"this option makes {library} import fairscale"))
    if findings or has_own_use or not present:
        return findings
    library, place = next(iter(present.items()))
    message = f"fairscale stays: the project never imports it, so it may be there for {library}"
    return [Finding(codes.USED_BY_LIBRARY, place, message)]


def _libraries(selection: Selection, python: Sequence[Path], names: Sequence[str]) -> Iterator[tuple[str, Location]]:
    for place, match in search(python, names, _IMPORTED):
        yield match[1], place
    for place, match in search(selection.dependency_files, names, _NAMED):
        yield match[1], place
    # Models and folders are named after libraries too, so a script must install the library or run its command.
    for place, match in search(selection.other_files, names, rf"(?:^\s*(?=\w+-\w+ )|\binstall\b.*\s){_NAMED}"):
        yield match[1], place
    for place, _ in search(selection.dependency_files, ["git+", "-e "], _FROM_A_REPOSITORY):
        yield "this package", place  # Research code often leaves out what it requires.
