"""Migrate real projects with every target, check the results, and print the table of docs/corpus.md.

    python benchmarks/corpus.py WHEELS

Wheels that the folder WHEELS lacks are downloaded into it. Their code is never run. Exits 1 if any check fails.
"""

import argparse
import ast
import collections
import json
import pkgutil
import re
import resource
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PROJECTS = {
    "ai2-tango": "1.3.2",
    "allennlp": "2.10.1",
    "fairseq": "0.12.2",
    "image-reward": "1.5",
    "imaginAIry": "13.2.1",
    "llama-models": "0.2.0",
    "perceiver-io": "0.11.0",
    "pytorch-lightning": "1.9.5",
    "salesforce-lavis": "1.0.2",
    "torchscale": "0.3.0",
    "transformers": "4.30.2",
}
TARGETS = ["compat", "fsdp1", "fsdp2"]
PATIENCE_SECONDS = 300

Tree = dict[str, bytes]


def wheel_of(project: str, folder: Path) -> Path:
    pattern = f"{project.replace('-', '_')}-{PROJECTS[project]}-*.whl"
    if not any(folder.glob(pattern)):
        # fairseq has wheels only for old Pythons, and some others refuse new ones.
        platform = ["--python-version=3.8", "--platform=manylinux1_x86_64", "--ignore-requires-python"]
        download = ["download", "-q", "--no-deps", "--only-binary=:all:", *platform, "--dest", str(folder)]
        subprocess.run([sys.executable, "-m", "pip", *download, f"{project}=={PROJECTS[project]}"], check=True)
    return next(folder.glob(pattern))


def unpack(wheel: Path, folder: Path) -> Path:
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


def read_tree(root: Path) -> Tree:
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def migrate(root: Path, target: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "codemods", "--target", target, "--output-format", "json", "."]
    start = children_cpu_seconds()
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    if done.stderr or done.returncode not in (0, 1, 2):
        raise RuntimeError(f"fs-migrate crashed with exit code {done.returncode}:\n{done.stderr}")
    report: dict[str, Any] = json.loads(done.stdout)
    return report | {"seconds": children_cpu_seconds() - start}


def lint(name: str, data: bytes) -> collections.Counter[str]:
    """ruff's undefined names and unused imports, told apart by the last part of the name, which a move keeps."""
    options = ["--isolated", "--no-cache", "--exit-zero", "--select=F401,F811,F821,F822", "--output-format=json"]
    command = [sys.executable, "-m", "ruff", "check", *options, "--stdin-filename", name, "-"]
    found = json.loads(subprocess.run(command, input=data, capture_output=True, check=True).stdout)
    names = [(item["code"], "".join(re.findall(r"(\w+)`", item["message"])[:1])) for item in found]
    return collections.Counter(f"{code} {name.replace('fairscale', 'fs_compat')}" for code, name in names)


def is_formatted(data: bytes) -> bool:
    command = [sys.executable, "-m", "ruff", "format", "--isolated", "--no-cache", "--check", "-"]
    return subprocess.run(command, input=data, capture_output=True).returncode == 0


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def library_paths(data: bytes) -> set[str]:
    """The dotted paths into torch and fs_compat that a file imports or follows from an import."""
    nodes = list(ast.walk(ast.parse(data)))
    paths, bound = set(), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                paths.add(f"{prefix}{alias.name}".removesuffix(".*"))
                top = alias.name.partition(".")[0]
                bound[alias.asname or top] = prefix + (alias.name if alias.asname else top)
    for node in nodes:
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", chain := ast.unparse(node)):
            head, _, rest = chain.partition(".")
            paths |= {f"{bound[head]}.{rest}"} if head in bound else set()
    return {path for path in paths if path.partition(".")[0] in ("torch", "fs_compat")}


def exists(path: str) -> bool:
    """Any split into a module and its attributes will do, since a name may hide the submodule that shares it."""
    parts = path.split(".")
    for split in range(len(parts), 0, -1):
        try:
            pkgutil.resolve_name(f"{'.'.join(parts[:split])}:{'.'.join(parts[split:])}")
        except (ImportError, AttributeError):
            continue
        return True
    return False


def faults_in(before: Tree, after: Tree, reported: list[str]) -> Iterator[str]:
    differing = {name for name in before | after if before.get(name) != after.get(name)}
    yield from (f"{name}: differs, or is reported to, but not both" for name in differing ^ set(reported))
    for name in sorted(differing & set(after)):
        if not name.endswith((".py", ".pyi")):
            continue
        try:
            compile(after[name], name, "exec")
        except SyntaxError as error:
            yield f"{name}: does not compile: {error}"
            continue
        yield from (f"{name}: ruff finds {new}" for new in lint(name, after[name]) - lint(name, before.get(name, b"")))
        if is_formatted(before.get(name, b"")) and not is_formatted(after[name]):
            yield f"{name}: no longer passes ruff format"
        introduced = library_paths(after[name]) - library_paths(before.get(name, b""))
        yield from (f"{name}: {path} does not exist" for path in sorted(introduced) if not exists(path))


def check(root: Path, target: str) -> tuple[dict[str, Any], list[str]]:
    """The report of migrating `root` in place, and what is wrong with the result."""
    before = read_tree(root)
    report = migrate(root, target)
    after = read_tree(root)
    faults = [f"{f['path']}: {f['code']} {f['message']}" for f in report["findings"] if f["severity"] == "error"]
    faults += faults_in(before, after, report["changed"])
    if (again := migrate(root, target)["changed"]) or read_tree(root) != after:
        faults.append(f"a second run changes {again}")
    return report, faults


def row(project: str, target: str, report: dict[str, Any], faults: list[str]) -> str:
    def features(destination: str) -> str:
        return ", ".join(sorted({each["feature"] for each in report["features"] if each["destination"] == destination}))

    actions = sum(finding["severity"] == "action" for finding in report["findings"])
    cells = [f"{project} {PROJECTS[project]}", target, len(report["changed"])]
    cells += [*map(features, ["torch", "fs_compat", "fairscale"]), actions, f"{report['seconds']:.2f}"]
    cells.append("FAIL" if faults else "pass")
    return f"| {' | '.join(map(str, cells))} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheels", type=Path, metavar="WHEELS")
    parser.add_argument("--project", action="append", choices=PROJECTS, help="only this one; may be repeated")
    parser.add_argument("--target", action="append", choices=TARGETS, help="only this one; may be repeated")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # About the projects' own code.

    print("| Project | Target | Files changed | To torch | To fs_compat | On fairscale | Actions | CPU s | Checks |")
    print("|---|---|--:|---|---|---|--:|--:|---|")
    failures = []
    for project in arguments.project or PROJECTS:
        for target in arguments.target or TARGETS:
            with tempfile.TemporaryDirectory() as scratch:
                report, faults = check(unpack(wheel_of(project, arguments.wheels), Path(scratch)), target)
            print(row(project, target, report, faults), flush=True)
            failures += [f"{project}, {target}: {fault}" for fault in faults]
    print(*failures, sep="\n", file=sys.stderr, end="\n" if failures else "")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
