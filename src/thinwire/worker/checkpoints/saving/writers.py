"""Store snapshots as a checkpoint. Each writer takes a `draft` that lacks only the files."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from thinwire.basics import tensor_files
from thinwire.errors import ThinwireError, UsageError
from thinwire.worker.checkpoints.directory import PARTIAL, CheckpointDirectory, Entry
from thinwire.worker.checkpoints.manifest import SHARED, Manifest, describe_file, rank_file
from thinwire.worker.checkpoints.saving.snapshot import Snapshot


def write_together(directory: CheckpointDirectory, snapshot: Snapshot, draft: Manifest) -> None:
    """On every rank. No machine calls it complete until every machine has its part."""
    entry, doing = Entry(draft.step, PARTIAL), f"save step {draft.step}"
    folder, (rank, size) = directory.path(entry), directory.members.place

    def begin() -> dict[str, str]:
        if directory.is_leader:
            directory.begin(draft.step)
        return snapshot.digests() if size > 1 else dict.fromkeys(snapshot.tensors, "")

    directory.on_leaders(directory.claim, doing)
    try:
        first, *others = directory.on_all(begin, doing)
        # What all ranks hold alike, as a rule the model and optimizer, is stored once a machine.
        shared = [name for name in first if all(o.get(name) == first[name] for o in others)]
        written = directory.on_all(
            lambda: write_files(snapshot, folder, rank, shared, directory.is_leader), doing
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
        directory.on_leaders(lambda: manifest.write(folder), doing)
    except ThinwireError:
        with suppress(OSError):
            if directory.is_leader:
                directory.discard(entry)
        raise
    directory.on_leaders(lambda: directory.commit(entry), doing)


def write_alone(directory: CheckpointDirectory, snapshot: Snapshot, draft: Manifest) -> None:
    """As the checkpoint of a job of one rank. It never communicates."""
    folder = directory.path(entry := Entry(draft.step, PARTIAL))
    try:
        directory.begin(draft.step)
        written = write_files(snapshot, folder, 0, snapshot.tensors, writes_shared=True)
        replace(draft, files=written, here=list(written)).write(folder)
    except OSError:
        directory.discard(entry)
        raise
    directory.commit(entry)


def write_files(
    snapshot: Snapshot, folder: Path, rank: int, shared: Collection[str], writes_shared: bool
) -> dict[str, Any]:
    """Leave the `shared` tensors out of this rank's file. Describe the files written."""
    common = {name: snapshot.tensors[name] for name in shared}
    own = {name: tensor for name, tensor in snapshot.tensors.items() if name not in common}
    tree = {tensor_files.TREE: tensor_files.tree_as_tensor(snapshot.tree)}
    contents = {rank_file(rank): own | tree} | ({SHARED: common} if writes_shared else {})
    for name, content in contents.items():
        tensor_files.write_tensors(folder / name, content)
    return {name: describe_file(folder / name) for name in contents}
