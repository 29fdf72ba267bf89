"""Places outside Python code and dependency lists that install fairscale, use it, or pin torch. None is rewritten."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from codemods.files.dependencies.versions import stay_below
from codemods.files.selection import Selection
from codemods.files.source import Source, SourceError, mentions, read_source, read_text
from codemods.report.catalog import files as codes
from codemods.report.findings import Finding, Location

IGNORE_COMMENT = re.compile(r"#\s*fs-migrate:\s*ignore\b")

_MODULE = re.compile(
    r"(?<![\w./-])fairscale\.(nn|optim|experimental|internal|utils|fair_dev)\b[\w.]*(?![\w.]*[*\]])"
    r"|\b(import\s+fairscale\b|from\s+fairscale\s+import\b)"
)
_PACKAGE = re.compile(r"(?<![\w.-])fairscale(\.git)?(?![\w-]|\.\w|::|/(?!archive))", re.IGNORECASE)
_INSTALLS = re.compile(r"\b(install|add|clone|wheel)\b")
_TORCH_PIN = re.compile(r"(?<![\w./-])(?:py)?torch((?:[=<>~]=?\d[\w.*+]*,?)+)|pytorch/pytorch:(\d+\.\d+)")
_FROM_GIT = (
    r"""(git\+|git@|git\s*=\s*["']|git\s+clone\s.*?)\S*/fairscale\b(?!-)|/fairscale/(archive|tarball|zipball)/"""
)
_RELEASE_TAG = re.compile(r"""[@/"'= ]v0\.\d+\.\d+(?![\w-])""")
_COMMENT = re.compile(r"(^|\s)(#|//\s).*")


@dataclasses.dataclass
class Mentions:
    uses: list[Finding] = dataclasses.field(default_factory=list)
    installs: list[Location] = dataclasses.field(default_factory=list)
    locks: list[Path] = dataclasses.field(default_factory=list)
    old_torch: list[Location] = dataclasses.field(default_factory=list)


def find_mentions(selection: Selection, minimum_torch: tuple[int, int] | None) -> Mentions:
    found = Mentions()
    notebooks = [path for path in (*selection.requested, *selection.context) if path.suffix == ".ipynb"]
    words = [
        "fairscale",
        "FairScale",
        "Fairscale",
        *(["torch=", "torch<", "torch~", "pytorch:"] if minimum_torch else []),
    ]
    # env.yaml may be conda's, or any other tool's configuration.
    environments = [path for path in selection.dependency_files if path.suffix in (".yml", ".yaml")]
    for path in (*selection.other_files, *notebooks, *environments):
        if path.suffix == ".lock":
            found.locks += [path] if mentions(path, ['"fairscale"']) else []
        elif mentions(path, words) and (source := _read(path)):
            _scan(source, minimum_torch, Mentions(uses=found.uses) if path in environments else found)
    return found


def installs_from_git(selection: Selection) -> Iterator[Finding]:
    """A branch or a fork may have names and behaviour that no release has."""
    notebooks = [path for path in selection.requested if path.suffix == ".ipynb"]
    paths = [*selection.dependency_files, *selection.other_files, *selection.documents, *notebooks]
    for place, match in search(dict.fromkeys(paths), ["fairscale"], _FROM_GIT):
        if not _RELEASE_TAG.search(match.string):
            message = "fairscale comes from git here, and the rewrite follows its last release, 0.4.13"
            yield Finding(codes.INSTALLED_FROM_GIT, place, message)


def search(paths: Iterable[Path], words: Sequence[str], pattern: str) -> Iterator[tuple[Location, re.Match[str]]]:
    """The lines that match outside comments. Only those that hold one of the words are tried, which is faster."""
    has_word = re.compile("|".join(map(re.escape, words)))
    for path in paths:
        if mentions(path, words) and (source := _read(path)):
            for place, code in _lines(source, magics_only=False, holding=has_word):
                if match := re.search(pattern, code):
                    yield _at(place, match), match


def _scan(source: Source, minimum_torch: tuple[int, int] | None, found: Mentions) -> None:
    is_config = source.path.suffix in (".toml", ".cfg", ".ini")  # Linters' settings name modules, too.
    is_list = source.path.name.startswith(("Pipfile", "constraints")) or source.path.name == "tox.ini"
    is_list = is_list or bool(re.search(r"(?m)^(dependencies|requirements):", source.text))
    is_json = source.path.suffix == ".json"  # Often a log or a report, so only a value that is a module counts.
    command = ""
    for place, code in _lines(source, magics_only=True):
        command = f"{command} {code}" if command.rstrip().endswith("\\") else code
        module = _MODULE.search(code)
        if is_json and not (module and f'"{module[0]}"' in code):
            continue
        if module and not is_config:
            message = f"`{module[0]}` is outside Python code, so it was not rewritten"
            found.uses.append(Finding(codes.NAMED_OUTSIDE_PYTHON, _at(place, module), message))
        elif package := _PACKAGE.search(code):
            is_listed = is_list and not code[: package.start()].strip(" \t-\"'")
            is_pinned = re.match(r"\s*([=<>~]=|>)\s*\d", code[package.end() :])
            if is_listed or is_pinned or _INSTALLS.search(command):
                found.installs.append(_at(place, package))
        if minimum_torch and (pin := _TORCH_PIN.search(code)) and stay_below(pin[1] or pin[2], minimum_torch):
            found.old_torch.append(_at(place, pin))


def _read(path: Path) -> Source | None:
    try:
        return read_source(path) if path.suffix == ".ipynb" else read_text(path)
    except SourceError:  # Data under a configuration's suffix; or a broken notebook, which the analysis reports.
        return None


def _lines(
    source: Source, *, magics_only: bool, holding: re.Pattern[str] | None = None
) -> Iterator[tuple[Location, str]]:
    """Each line and its text without a comment."""
    parts: list[tuple[int | None, list[str], list[str]]] = []
    if notebook := source.notebook:
        for cell in notebook.cells:
            lines = cell.code.split("\n")
            parts.append((cell.number, lines, notebook.magics_of(cell) if magics_only else lines))
    else:
        lines = source.text.split("\n")
        parts.append((None, lines, lines))
    for number, lines, wanted in parts:
        for row, (line, text) in enumerate(zip(lines, wanted, strict=True), start=1):
            if text and (not holding or holding.search(text)) and not IGNORE_COMMENT.search(line):
                yield Location(source.path, row, 1, line, number), _COMMENT.sub("", text)


def _at(place: Location, match: re.Match[str]) -> Location:
    return dataclasses.replace(place, column=match.start() + 1)
