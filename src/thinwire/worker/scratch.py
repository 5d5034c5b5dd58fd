"""The files through which a rank speaks to its agent. No socket is opened for that."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

FOLDER_VARIABLE = "THINWIRE_SCRATCH"
PULSE_VARIABLE = "THINWIRE_PULSE_SECONDS"

STACK_SIGNAL = signal.SIGURG
"""Asks for a stack dump. A process that knows nothing of that ignores it."""


@dataclass(frozen=True)
class Scratch:
    folder: Path

    @staticmethod
    def of_this_rank() -> "Scratch | None":
        folder, rank = os.environ.get(FOLDER_VARIABLE), os.environ.get("LOCAL_RANK")
        return (
            Scratch(Path(folder, rank)) if folder and rank and Path(folder, rank).is_dir() else None
        )

    @property
    def heartbeat(self) -> Path:
        return self.folder / "heartbeat.json"

    @property
    def stacks(self) -> Path:
        """Shared by all the rank's processes, which the agent asks one at a time."""
        return self.folder / "stacks.txt"

    @property
    def traceback(self) -> Path:
        return self.folder / "traceback.txt"

    @property
    def receipt(self) -> Path:
        """Made when --compress finds a model."""
        return self.folder / "found-ddp"

    @property
    def saver(self) -> Path:
        """Holds the id of a process that saves a checkpoint when it is asked to stop."""
        return self.folder / "saves-on-signal"

    @property
    def preempted(self) -> Path:
        """Says what it saved, once it has."""
        return self.folder / "preempted.txt"

    def crash(self, worker: int | None = None) -> Path:
        return self.folder / ("crash.txt" if worker is None else f"crash-{worker}.txt")

    def worker_pid(self, worker: int) -> Path:
        return self.folder / f"pid-{worker}"

    def workers(self) -> dict[int, int]:
        """Each loader worker's number, by its process id."""
        pids = {
            path.name.removeprefix("pid-"): read(path).split() for path in self.folder.glob("pid-*")
        }
        return {int(pid): int(worker) for worker, each in pids.items() for pid in each}


def read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
