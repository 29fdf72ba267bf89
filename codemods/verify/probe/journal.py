"""The events of one run, appended by all of its processes to one file."""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path
from typing import Any, Dict, NoReturn

Event = Dict[str, Any]


class Journal:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._path = self.folder / "journal"
        self._events: list[Event] = []
        self._offset = 0
        self._told: set[str] = set()

    def write(self, kind: str, **fields: Any) -> None:
        line = json.dumps({"kind": kind, "pid": os.getpid(), **fields}) + "\n"
        with self._path.open("ab", buffering=0) as file:
            file.write(line.encode())

    def write_once(self, kind: str, **fields: Any) -> None:
        if (key := repr((kind, fields))) not in self._told:
            self._told.add(key)
            self.write(kind, **fields)

    def halt(self, kind: str, **fields: Any) -> NoReturn:
        """Wait to be killed. Exiting would break the collectives that other ranks are still in."""
        flush_output()
        self.write(kind, **fields)
        while True:
            time.sleep(60)

    def events(self, *kinds: str) -> list[Event]:
        if self._path.exists():
            with self._path.open("rb") as file:
                file.seek(self._offset)
                whole_lines, newline, _ = file.read().rpartition(b"\n")
            self._offset += len(whole_lines) + len(newline)
            self._events += map(json.loads, whole_lines.splitlines())
        return [event for event in self._events if event["kind"] in kinds]

    def ranks(self) -> dict[int, int]:
        """Each process's rank. Launchers and data loaders have none."""
        return {event["pid"]: event["rank"] for event in self.events("rank", "joined")}

    def output_file(self, pid: int) -> Path:
        return self.folder / f"{pid}.output"

    def stack_file(self, pid: int) -> Path:
        return self.folder / f"{pid}.stack"


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (AttributeError, OSError, ValueError):  # Scripts close and replace these.
            continue
