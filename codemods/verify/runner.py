"""Run one side of a verification, in a fresh copy of the project."""

from pathlib import Path

from codemods.verify.copying import copy_project, copy_without_links, twins
from codemods.verify.environment import Environment
from codemods.verify.probe.journal import Journal
from codemods.verify.probe.protocol import Fairscale, Job
from codemods.verify.request import Request
from codemods.verify.runs import ORIGINAL, REWRITE, Run
from codemods.verify.versions import Versions


class Runner:
    """Only running a script shows how it starts its ranks and whether it trains. Later runs profit from that."""

    def __init__(
        self, request: Request, project: Path, command: list[str], writable: list[Path], both: Versions, scratch: Path
    ) -> None:
        self.seeds: list[int] = []
        self._request = request
        self._project = project
        self._command = command
        self._writable = writable
        self._versions = both
        self._scratch = scratch
        self._uses_torchrun = {ORIGINAL: True, REWRITE: True}
        self._ends_at_calls = True
        self._spare_packages = ""
        self._runs = 0

    def lend_fairscale(self, lender: Environment) -> None:
        """From now on an environment that has no fairscale gets this one's."""
        folder = self._scratch / "spare"
        folder.mkdir()
        for path in map(Path, lender.installed["fairscale_files"]):
            (folder / path.name).symlink_to(path)
        self._spare_packages = str(folder)

    def run(self, side: str, environment: Environment, must_finish: bool = False) -> Run:
        job = self._prepare(side, environment, must_finish)
        run = Run(side, job, environment.run(job), Journal(job["folder"]))
        # An evaluation before training looks like inference, and what follows may fail if it is cut short.
        failed_for_want_of_calls = side == ORIGINAL and run.raised_after_loop and run.journal.events("enough_calls")
        if run.exit["ending"] == "starts_own_ranks":
            self._uses_torchrun[side] = False
            if self._request.against is None:  # No rule changes how ranks are started.
                self._uses_torchrun[REWRITE] = False
        elif run.exit["ending"] == "trains_later" or failed_for_want_of_calls:
            self._ends_at_calls = False
        else:
            return run
        return self.run(side, environment, must_finish)

    def _prepare(self, side: str, environment: Environment, must_finish: bool) -> Job:
        self._runs += 1
        request, folder = self._request, self._scratch / str(self._runs)
        contents = self._versions.original if side == ORIGINAL else self._versions.rewritten
        if environment.isolation == "none":
            copy = copy_without_links(self._project, folder / "tree", contents, self._writable, self._command)
            twin_paths = {}
        else:
            copy = copy_project(self._project, folder / "tree", contents, self._writable)
            twin_paths = twins(self._project, copy, root=folder / "root")
        return Job(
            folder=str(folder),
            copy=str(copy),
            project=str(self._project),
            isolation=environment.isolation,
            writable=[str(path) for path in self._writable],
            twins=twin_paths,
            command=[_in_copy(argument, self._project, copy) for argument in self._command],
            device=environment.device,
            ranks=request.ranks,
            steps=request.steps,
            calls=request.calls or max(request.steps, Request.USUAL_CALLS),
            ends_at_calls=self._ends_at_calls,
            timeout=request.timeout,
            torchrun=self._uses_torchrun[side],
            fairscale=self._fairscale_for(side),
            spare_packages=self._spare_packages,
            must_finish=must_finish,
            watched=self._versions.changed_lines(self._command[0]) if side == REWRITE else {},
            doubted=self._versions.doubted_lines() if side == ORIGINAL else {},
            seeds=self.seeds,
        )

    def _fairscale_for(self, side: str) -> Fairscale:
        if self._request.alias:
            return "real" if side == ORIGINAL else "alias"
        return "installed" if side == ORIGINAL or self._versions.needs_fairscale else "hidden"


def _in_copy(argument: str, project: Path, copy: Path) -> str:
    """An absolute path into the project, alone or after `=`, becomes the same path in the copy."""
    option, equals, value = ("", "", argument) if argument.startswith("/") else argument.partition("=")
    if value.startswith("/"):
        path = Path(value)
        for folder in reversed([path, *path.parents]):
            if folder.resolve() == project:
                return f"{option}{equals}{copy / path.relative_to(folder)}{'/' * value.endswith('/')}"
    return argument
