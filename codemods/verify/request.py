"""What to verify."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

from codemods.migrate import Settings

_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed", "srun"}


class VerifyError(Exception):
    """The comparison could not be started. The message says why, and what to do."""


@dataclasses.dataclass(frozen=True)
class Request:
    path: Path
    command: Sequence[str]
    settings: Settings = dataclasses.field(default_factory=Settings)
    against: str | None = None
    ranks: int = 2
    steps: int = 5
    timeout: float = 600
    writable: Sequence[Path] = ()
    calls: int | None = None  # The default is USUAL_CALLS, or `steps` if that is more.
    alias: bool = False

    USUAL_CALLS = 20


def writable_folders(request: Request, project: Path) -> list[Path]:
    folders = []
    for given in request.writable:
        folder = given.expanduser().resolve()
        if not folder.is_dir():
            raise VerifyError(f"--writable takes a folder that exists, and {given} is none")
        if project.is_relative_to(folder):
            raise VerifyError(f"--writable {given} would open the whole project to the script; name a smaller folder")
        folders.append(folder)
    return folders


def locate(request: Request) -> tuple[Path, list[str]]:
    """The folder to copy, and the command with its script named from there."""
    if not request.path.exists():
        raise VerifyError(f"{request.path} does not exist")
    path, command = request.path.resolve(), list(request.command)
    folder = path if path.is_dir() else path.parent
    if command and re.fullmatch(r"python[\d.]*", os.path.basename(command[0])):
        del command[0]
    if command in ([], ["-m"]):
        raise VerifyError("name the training script after --, as in: fs-migrate verify . -- train.py")
    name = command[command[0] == "-m"]
    if name in _LAUNCHERS:
        raise VerifyError(f"leave out {name} and its options: verify starts the ranks itself, as many as --ranks says")
    if command[0] == "-m":
        return folder, command
    for project, base in [(folder, folder), (folder, Path.cwd()), (Path.cwd(), Path.cwd())]:
        script = (base / name).parent.resolve() / Path(name).name
        if script.is_file() and script.is_relative_to(project) and folder.is_relative_to(project):
            if script.suffix in (".sh", ".ipynb"):
                raise VerifyError(f"{name} is not a Python script; name the script that runs the model")
            return project, [str(script.relative_to(project)), *command[1:]]
    raise VerifyError(f"there is no script {name} in {request.path}")
