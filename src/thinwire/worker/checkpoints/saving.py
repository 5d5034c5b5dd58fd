"""Write one checkpoint. No machine calls it complete until every machine has its part."""

from contextlib import suppress
from dataclasses import replace

from thinwire.errors import ThinwireError, UsageError
from thinwire.worker.checkpoints.directory import PARTIAL, CheckpointDirectory, Entry
from thinwire.worker.checkpoints.manifest import SHARED, Manifest
from thinwire.worker.checkpoints.part import Part


def save(directory: CheckpointDirectory, part: Part, draft: Manifest) -> None:
    """Call it on every rank. `draft` lacks only the files."""
    entry, doing = Entry(draft.step, PARTIAL), f"save step {draft.step}"
    folder = directory.path(entry)

    def begin() -> dict[str, str]:
        if directory.is_keeper:
            directory.begin(draft.step)
        return part.digests() if directory.ranks > 1 else dict.fromkeys(part.tensors, "")

    directory.as_keeper(directory.claim, doing)
    try:
        first, *others = directory.on_all(begin, doing)
        # What all ranks hold alike, as a rule the model and optimizer, is stored once a machine.
        shared = [name for name in first if all(o.get(name) == first[name] for o in others)]
        written = directory.on_all(
            lambda: part.write(folder, directory.rank, shared, writes_shared=directory.is_keeper),
            doing,
        )
        if any(each.get(SHARED, written[0][SHARED]) != written[0][SHARED] for each in written):
            raise UsageError(
                "machines write the same tensors differently; give all one safetensors"
            )
        manifest = replace(
            draft,
            files={name: facts for each in written for name, facts in each.items()},
            here=[name for mate in directory.mates for name in written[mate]],
        )
        directory.as_keeper(lambda: manifest.write(folder), doing)
    except ThinwireError:
        with suppress(OSError):
            if directory.is_keeper:
                directory.discard(entry)
        raise
    directory.as_keeper(lambda: directory.commit(entry), doing)
