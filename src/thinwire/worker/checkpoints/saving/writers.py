"""Store snapshots as a checkpoint. Each writer takes a `draft` that lacks only the files."""

from contextlib import suppress
from dataclasses import replace

from thinwire.errors import ThinwireError, UsageError
from thinwire.worker.checkpoints.directory import PARTIAL, CheckpointDirectory, Entry
from thinwire.worker.checkpoints.manifest import SHARED, Manifest
from thinwire.worker.checkpoints.saving.snapshot import Snapshot


def write_together(directory: CheckpointDirectory, snapshot: Snapshot, draft: Manifest) -> None:
    """On every rank. No machine calls it complete until every machine has its part."""
    entry, doing = Entry(draft.step, PARTIAL), f"save step {draft.step}"
    folder, (rank, size) = directory.path(entry), directory.members.place

    def begin() -> dict[str, str]:
        if directory.is_leader:
            directory.begin(draft.step)
        return snapshot.digests() if size > 1 else dict.fromkeys(snapshot.tensors, "")

    directory.as_keeper(directory.claim, doing)
    try:
        first, *others = directory.on_all(begin, doing)
        # What all ranks hold alike, as a rule the model and optimizer, is stored once a machine.
        shared = [name for name in first if all(o.get(name) == first[name] for o in others)]
        written = directory.on_all(
            lambda: snapshot.write(folder, rank, shared, writes_shared=directory.is_leader), doing
        )
        if any(each.get(SHARED, written[0][SHARED]) != written[0][SHARED] for each in written):
            raise UsageError(
                "machines write the same tensors differently; give all one safetensors"
            )
        manifest = replace(
            draft,
            files={name: facts for each in written for name, facts in each.items()},
            here=[name for each in directory.local_ranks for name in written[each]],
        )
        directory.as_keeper(lambda: manifest.write(folder), doing)
    except ThinwireError:
        with suppress(OSError):
            if directory.is_leader:
                directory.discard(entry)
        raise
    directory.as_keeper(lambda: directory.commit(entry), doing)


def write_alone(directory: CheckpointDirectory, snapshot: Snapshot, draft: Manifest) -> None:
    """As the checkpoint of a job of one rank. It never communicates."""
    entry = Entry(draft.step, PARTIAL)
    try:
        directory.begin(draft.step)
        written = snapshot.write(directory.path(entry), 0, snapshot.tensors, writes_shared=True)
        replace(draft, files=written, here=list(written)).write(directory.path(entry))
    except OSError:
        directory.discard(entry)
        raise
    directory.commit(entry)
