"""Write one checkpoint. No machine calls it complete until every machine has its part."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor

from thinwire.basics import tensor_files, trees
from thinwire.data.digest import digest
from thinwire.errors import ThinwireError, UsageError
from thinwire.worker.checkpoints.manifest import SHARED, Manifest, describe_file, rank_file
from thinwire.worker.checkpoints.shelf import PARTIAL, Entry, Shelf


def save(
    shelf: Shelf, state: Callable[[], dict[str, Any]], step: int, serial: int, best: Any
) -> None:
    entry, doing = Entry(step, PARTIAL), f"save step {step}"
    folder = shelf.path(entry)
    tensors: dict[str, Tensor] = {}
    tree: dict[str, Any] = {}

    def take_stock() -> dict[str, str]:
        tree.update({name: trees.flatten(part, name, tensors) for name, part in state().items()})
        tensors.update({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
        if shelf.is_keeper:
            shelf.begin(step)
        return {name: digest(tensor) if shelf.ranks > 1 else "" for name, tensor in tensors.items()}

    def write(shared: list[str]) -> dict[str, Any]:
        common = {name: tensors.pop(name) for name in shared}
        contents = {
            rank_file(shelf.rank): tensors | {tensor_files.TREE: tensor_files.tree_as_tensor(tree)}
        }
        contents |= {SHARED: common} if shelf.is_keeper else {}
        for name, content in contents.items():
            tensor_files.write_tensors(folder / name, content)
        return {name: describe_file(folder / name) for name in contents}

    shelf.as_keeper(shelf.claim, doing)
    try:
        first, *others = shelf.on_all(take_stock, doing)
        # What all ranks hold alike, as a rule the model and optimizer, is stored once a machine.
        shared = [name for name in first if all(o.get(name) == first[name] for o in others)]
        written = shelf.on_all(lambda: write(shared), doing)
        if any(each.get(SHARED, written[0][SHARED]) != written[0][SHARED] for each in written):
            raise UsageError(
                "machines write the same tensors differently; give all one safetensors"
            )
        manifest = Manifest(
            step=step,
            serial=serial,
            ranks=shelf.ranks,
            best=best,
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
