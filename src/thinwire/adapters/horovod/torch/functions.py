"""Share parameters, optimizer state and Python objects between ranks."""

import itertools
import json
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from thinwire.adapters.horovod.collectives import gather_bytes, gather_objects, name_for
from thinwire.adapters.horovod.torch.basics import global_process_set as _ALL
from thinwire.adapters.horovod.torch.basics import rank, require_all_ranks
from thinwire.adapters.horovod.torch.mpi_ops import broadcast, broadcast_async_
from thinwire.adapters.packing import pack, tensor_of, unpack
from thinwire.comm.digests import digest_of, is_plain
from thinwire.comm.equalising import progress_of_weights
from thinwire.errors import UsageError

Named = list[tuple[str | None, Tensor]]


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[Any], root_rank: int, process_set: object = _ALL
) -> None:
    """Overwrite a `state_dict()`, `named_parameters()` or `parameters()` with the root's.

    Only the tensors that differ between ranks are sent.
    """
    require_all_ranks(process_set)
    if not isinstance(params, Iterable):
        raise UsageError(
            f"broadcast_parameters takes model.state_dict(), not a {type(params).__name__}"
        )
    entries = params.items() if isinstance(params, Mapping) else params
    pairs = [each if isinstance(each, tuple) else (None, each) for each in entries]
    # A state dict may also hold a module's extra state, which cannot be changed in place.
    tensors = [(name, value) for name, value in pairs if isinstance(value, Tensor)]
    if pairs and not tensors:
        raise UsageError("broadcast_parameters was given no tensors; pass model.state_dict()")
    differing, seeds_differ = _differing(tensors, root_rank)
    handles = [broadcast_async_(tensor, root_rank, name) for name, tensor in differing]
    sizes = [tensor.nbytes for _, tensor in differing]
    progress = progress_of_weights(root_rank, sum(sizes), seeds_differ=seeds_differ)
    for handle, size in zip(handles, sizes, strict=True):
        handle.wait()
        progress(size)


def broadcast_optimizer_state(
    optimizer: Optimizer, root_rank: int, model: object = None, process_set: object = _ALL
) -> None:
    """Give every rank the root's state and settings, also where it has none yet."""
    require_all_ranks(process_set)
    name, is_root = "optimizer state", rank() == root_rank
    failure = None
    try:
        own = pack(optimizer.state_dict(), name)
    except UsageError as error:
        failure, own = error, pack(str(error), name)  # None is left waiting.
    differs, _ = _differing([(name, tensor_of(own))], root_rank)
    data = _broadcast_bytes(own if is_root else b"", root_rank, name) if differs else own
    if is_root and failure:
        raise failure
    if not is_root and (differs or failure):
        if isinstance(state := unpack(data), str):
            raise UsageError(f"rank {root_rank}: {state}")
        optimizer.load_state_dict(state)


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: object = _ALL
) -> Any:
    """The root's object, by pickle."""
    require_all_ranks(process_set)
    is_root = rank() == root_rank
    data = _broadcast_bytes(pickle.dumps(obj) if is_root else b"", root_rank, name)
    return obj if is_root else pickle.loads(data)


def allgather_object(obj: Any, name: str | None = None, process_set: object = _ALL) -> list[Any]:
    """Every rank's object, by pickle."""
    require_all_ranks(process_set)
    return [pickle.loads(part) if part else None for part in gather_bytes(pickle.dumps(obj), name)]


def _differing(tensors: Named, root: int) -> tuple[Named, bool]:
    """Those that some rank has otherwise or not at all, and whether the ranks' seeds differ."""
    unnamed = itertools.count()
    keys = [str(next(unnamed) if name is None else name) for name, _ in tensors]
    # Any other is passed on, to be refused by name.
    own = [
        (key, digest_of(tensor) if is_plain(tensor) else str(rank()))
        for key, (_, tensor) in zip(keys, tensors, strict=True)
    ]
    told = json.dumps([torch.initial_seed(), own]).encode() if rank() == root else b""
    seed, roots = json.loads(_broadcast_bytes(told, root, "digests"))
    unlike = sorted({key for key, _ in {*own} ^ {*map(tuple, roots)}})
    reports = [*filter(None, gather_objects([seed != torch.initial_seed(), unlike], "differences"))]
    wanted = {key for _, theirs in reports for key in theirs}
    differing = [pair for key, pair in zip(keys, tensors, strict=True) if key in wanted]
    return differing, any(is_other_seed for is_other_seed, _ in reports)


def _broadcast_bytes(data: bytes, root: int, name: str | None) -> bytes:
    name = name_for("broadcast", name)
    length = broadcast(torch.tensor(len(data), device="cpu"), root, f"{name}.length")
    return broadcast(tensor_of(data.ljust(int(length))), root, name).numpy().tobytes()
