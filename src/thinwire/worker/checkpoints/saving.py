"""Write one checkpoint. No machine calls it complete until every machine has its part."""

from contextlib import suppress
from dataclasses import replace

from thinwire.errors import ThinwireError, UsageError
from thinwire.worker.checkpoints.manifest import SHARED, Manifest
from thinwire.worker.checkpoints.part import Part
from thinwire.worker.checkpoints.shelf import PARTIAL, Entry, Shelf


def save(shelf: Shelf, part: Part, draft: Manifest) -> None:
    """Call it on every rank. `draft` lacks only the files."""
    entry, doing = Entry(draft.step, PARTIAL), f"save step {draft.step}"
    folder = shelf.path(entry)

    def begin() -> dict[str, str]:
        if shelf.is_keeper:
            shelf.begin(draft.step)
        return part.digests() if shelf.ranks > 1 else dict.fromkeys(part.tensors, "")

    shelf.as_keeper(shelf.claim, doing)
    try:
        first, *others = shelf.on_all(begin, doing)
        # What all ranks hold alike, as a rule the model and optimizer, is stored once a machine.
        shared = [name for name in first if all(o.get(name) == first[name] for o in others)]
        written = shelf.on_all(
            lambda: part.write(folder, shelf.rank, shared, writes_shared=shelf.is_keeper), doing
        )
        if any(each.get(SHARED, written[0][SHARED]) != written[0][SHARED] for each in written):
            raise UsageError(
                "machines write the same tensors differently; give all one safetensors"
            )
        manifest = replace(
            draft,
            files={name: facts for each in written for name, facts in each.items()},
            here=[name for mate in shelf.mates for name in written[mate]],
        )
        shelf.as_keeper(lambda: manifest.write(folder), doing)
    except ThinwireError:
        with suppress(OSError):
            if shelf.is_keeper:
                shelf.discard(entry)
        raise
    shelf.as_keeper(lambda: shelf.commit(entry), doing)
