"""One finished run of the script, and what it has to tell."""

import dataclasses
import itertools
import linecache
import os
import re
import shutil
import signal
import statistics
from pathlib import Path

from codemods.verify.probe.journal import Journal
from codemods.verify.probe.protocol import PACKAGE, Exit, Job
from codemods.verify.result import Cost, Excerpt, count

ORIGINAL, REWRITE = "original", "rewrite"
_FULL_DISK_BYTES = 1 << 20
_OUTPUT_LINES = 25
_OUTPUT_BYTES = 16_000
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_REFUSAL = re.compile("read-?only (file system|database)|permission denied", re.IGNORECASE)


@dataclasses.dataclass
class Run:
    side: str
    job: Job
    exit: Exit
    journal: Journal

    @property
    def folder(self) -> Path:
        return self.journal.folder

    @property
    def failed(self) -> bool:
        return self.exit["ending"] in ("crashed", "hung")

    @property
    def lacked_room(self) -> bool:
        """The records may fill the disk, and leave it to a write of the script's to fail."""
        is_full = self.failed and shutil.disk_usage(self.folder).free < _FULL_DISK_BYTES
        return is_full or self.exit["ending"] == "no_room"

    @property
    def raised_after_loop(self) -> bool:
        """Whether it failed only once its loop was ended early, and not for a call that some ranks never make."""
        steps = [event["pid"] for event in self.journal.events("step")]
        has_trained = self.journal.events("left_loop") and all(steps.count(pid) >= self.job["steps"] for pid in steps)
        return bool(has_trained) and self.exit["status"] > 0 and not self._lost_peer(self.exit["pid"])

    @property
    def ranks(self) -> int:
        return max((event["size"] for event in self.journal.events("joined")), default=1)

    def values(self, kind: str, field: str) -> list[str]:
        return list(dict.fromkeys(event[field] for event in self.journal.events(kind)))

    def cost(self) -> Cost:
        """Of a step, or without any of a call. The first is left out, since it also warms up."""
        events = [event for event in self.journal.events("step") if not event["skipped"]] or self.journal.events("call")
        by_process: dict[int, list[float]] = {}
        for event in events:
            by_process.setdefault(event["pid"], []).append(event["seconds"])
        # The rank that is first to finish its record then waits for the others, so the shortest time is the true one.
        seconds = [min(times) for times in zip(*by_process.values(), strict=False)]
        peak = max((event["peak"] for event in self.journal.events("step", "call", "save")), default=0)
        return Cost(peak, statistics.median(seconds[1:] or seconds) if seconds else None)

    def failure(self) -> tuple[str, list[Excerpt]]:
        """A sentence on what went wrong, and the evidence."""
        if self.lacked_room:
            return (
                f"verify ran out of room for its own records in {self.folder.parents[2]}, which is no fault of the "
                "script. Set TMPDIR to a larger disk, or use a smaller model, fewer --steps or fewer --calls."
            ), []
        ranks = self.journal.ranks()
        if self.exit["ending"] == "hung":
            return f"The {self.side} did not end within {self.job['timeout']:g} seconds (--timeout).", self._stacks()
        pid, status = self.exit["pid"], self.exit["status"]
        for other in ranks:  # A rank that dies in compiled code cannot report it, and its peers fail next.
            if any(line.startswith("Fatal Python error") for line in self._output(other, 1000)):
                pid, status = other, status if other == pid else 1
        who = f"rank {ranks[pid]}" if pid in ranks else "the launching process"
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else "failed"
        sentence = f"The {self.side} {how} {'on' if pid in ranks else 'in'} {who}."
        done = sorted({ranks[e["pid"]] for e in self.journal.events("exit") if e["pid"] in ranks and not e["status"]})
        if done and self._lost_peer(pid):
            sentence += f" It waited for {_name_ranks(done)}, which had already finished."
        lines = self._output(pid, _OUTPUT_LINES) or [f"(no output; exit status {status})"]
        return sentence, [Excerpt(f"The end of the output of {who}", lines)]

    def last_words(self) -> str:
        return next(iter(self._output(self.exit["pid"], 1)), "no output")

    def complaint_of_refusal(self) -> str | None:
        """Only the output tells of a write that the kernel has stopped."""
        for file in sorted(self.folder.glob("*.output")):
            for line in self._output(int(file.stem), _OUTPUT_LINES):
                if _REFUSAL.search(line):
                    return line.strip()
        return None

    def unreached(self) -> list[str]:
        """The changed statements that never ran, as `file:line, first-last`."""
        loaded = {event["file"]: event["lines"] for event in self.journal.events("loaded")}
        ran = {(event["file"], event["line"]) for event in self.journal.events("ran")}
        places = []
        for file, lines in loaded.items():
            groups = itertools.groupby(sorted(set(lines)), key=lambda line: (file, line) in ran)
            spans = [list(span) for has_run, span in groups if not has_run]
            if spans:
                places.append(f"{file}:" + ", ".join(f"{s[0]}-{s[-1]}" if s[1:] else str(s[0]) for s in spans))
        if unused := [file for file in self.job["watched"] if file not in loaded]:
            named = ", ".join(unused[:3]) + (", ..." if len(unused) > 3 else "")
            places.append(f"{count(len(unused), 'file')} that the script does not import ({named})")
        return places

    def _lost_peer(self, pid: int) -> bool:
        return any("gloo" in line for line in self._output(pid, 3))

    def _output(self, pid: int, lines: int) -> list[str]:
        try:
            with self.journal.output_file(pid).open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _OUTPUT_BYTES))
                text = file.read().decode(errors="replace").replace(self.job["copy"] + os.sep, "")
        except OSError:
            return []
        return [line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip().split("\n") if line][-lines:]

    def _stacks(self) -> list[Excerpt]:
        """Ranks that stand at the same place are shown together."""
        states = {event["pid"]: ["had finished"] for event in self.journal.events("exit")}
        states |= {event["pid"]: ["had taken all its steps"] for event in self.journal.events("stopped")}
        ranks = self.journal.ranks()
        alike: dict[tuple[str, ...], list[int]] = {}
        for pid, rank in ranks.items():
            alike.setdefault(tuple(states.get(pid, []) + self._stack(pid)), []).append(rank)
        excerpts = [Excerpt(_name_ranks(sorted(group)).capitalize(), list(stack)) for stack, group in alike.items()]
        launchers = [] if ranks else [int(path.stem) for path in self.folder.glob("*.stack")]
        return sorted(excerpts, key=lambda e: e.title.split()[1]) + [
            Excerpt("The script", self._stack(pid)) for pid in launchers
        ]

    def _stack(self, pid: int) -> list[str]:
        """The project's own frames, outermost first, and the library call that they are in."""
        file = self.journal.stack_file(pid)
        found = _FRAME.findall(file.read_text(errors="replace")) if file.exists() else []
        frames = [(_unescaped(path), line, function) for path, line, function in reversed(found) if PACKAGE not in path]
        lines = []
        for index, (path, line, function) in enumerate(frames):
            if path.startswith(self.job["copy"] + os.sep):
                lines += [f"{os.path.relpath(path, self.job['copy'])}:{line} in {function}"]
                lines += [f"    {linecache.getline(path, int(line)).strip()}"]
            elif index == len(frames) - 1:
                lines.append(f"{path.rpartition('site-packages' + os.sep)[2]}:{line} in {function}")
        return lines


def _unescaped(path: str) -> str:
    """faulthandler writes only ASCII."""
    return re.sub(r"\\x\w{2}|\\u\w{4}|\\U\w{8}", lambda match: chr(int(match[0][2:], 16)), path)


def _name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
