"""Write the last checkpoint without communicating.

Ranks close at different times, or after the process group is gone, and some never do. So each
leaves its part and a note in one folder, and whichever finds all notes there completes it.
"""

import dataclasses
import json
import shutil
import time
from contextlib import suppress
from pathlib import Path

from thinwire.basics import files
from thinwire.basics.waiting import waiting_for_ranks
from thinwire.worker.checkpoints.directory import CLOSING, PARTIAL, CheckpointDirectory, Entry
from thinwire.worker.checkpoints.manifest import Manifest
from thinwire.worker.checkpoints.saving.snapshot import Snapshot
from thinwire.worker.checkpoints.saving.writers import write_files

_QUIET_SECONDS = 5
"""A rank that comes later still completes the checkpoint, but the others have gone on by then."""


class ClosingWriter:
    def __init__(self, directory: CheckpointDirectory, step: int) -> None:
        self._directory, self._entry = directory, Entry(step, PARTIAL)
        self._folder = directory.folder / f"{CLOSING}{directory.job}-{step}"
        self._notes = self._folder / "notes"
        self.is_on_one_disk = len(directory.local_ranks) == directory.members.size

    def write(self, snapshot: Snapshot, draft: Manifest) -> Manifest | None:
        """Returns the manifest on the rank that has completed the checkpoint in its folder."""
        directory, rank = self._directory, self._directory.members.rank
        directory.clear_unfinished_closes()
        try:
            self._notes.mkdir(parents=True, exist_ok=True)
            shared, writes_shared = self._divide(snapshot)
            written = write_files(snapshot, self._folder, rank, shared, writes_shared)
            note = dataclasses.replace(draft, files=written, here=list(written))
            with files.replacing(self._note(rank)) as partial:
                partial.write_text(json.dumps(dataclasses.asdict(note)))
            return self._complete()
        except FileNotFoundError:
            return None  # Another rank has failed, has cleared the folder, and says why.
        except OSError:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise

    @waiting_for_ranks("Checkpoints.close")
    def wait_for_others(self) -> None:
        """While other ranks write, so that a script finds the checkpoint when it has closed."""
        sizes, changed_at = None, time.monotonic()
        while time.monotonic() - changed_at < _QUIET_SECONDS:
            with suppress(FileNotFoundError):
                if (now := [path.stat().st_size for path in self._folder.iterdir()]) != sizes:
                    sizes, changed_at = now, time.monotonic()
            if not self._folder.exists() and not self._directory.path(self._entry).exists():
                return
            time.sleep(0.02)

    def _divide(self, snapshot: Snapshot) -> tuple[list[str], bool]:
        """The tensors for the shared file, and whether this rank writes that."""
        if self._directory.members.size == 1:
            return list(snapshot.tensors), True
        if not self.is_on_one_disk:  # The file must be the same on machines that cannot compare.
            return [], self._directory.is_leader
        own, first = snapshot.digests(), self._notes / "first"
        offer = self._notes / f"offer-{self._directory.members.rank}"
        offer.mkdir()
        (offer / "digests.json").write_text(json.dumps(own))
        try:
            offer.rename(first)  # Only one folder can take the name.
        except OSError:
            theirs = json.loads((first / "digests.json").read_text())
            return [name for name in own if theirs.get(name) == own[name]], False
        return list(own), True

    def _complete(self) -> Manifest | None:
        directory = self._directory
        try:
            notes = [json.loads(self._note(rank).read_text()) for rank in directory.local_ranks]
            (self._notes / "taken").mkdir()
        except (FileNotFoundError, FileExistsError):
            return None
        manifest, *others = map(Manifest.from_json, notes)
        for other in others:
            manifest = manifest.joined_with(other)
        manifest = dataclasses.replace(manifest, here=list(manifest.files))
        manifest.write(self._folder)
        directory.discard(entry := self._entry)
        self._folder.rename(directory.path(entry))
        shutil.rmtree(directory.path(entry) / self._notes.name, ignore_errors=True)
        directory.commit(entry)
        return manifest

    def _note(self, rank: int) -> Path:
        return self._notes / f"rank-{rank}.json"
