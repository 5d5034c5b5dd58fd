"""Share parameters, optimizer state and Python objects between ranks."""

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from thinwire.adapters.horovod.collectives import Handle, gather_bytes, name_for
from thinwire.adapters.horovod.torch.basics import global_process_set as _ALL
from thinwire.adapters.horovod.torch.basics import rank, require_all_ranks
from thinwire.adapters.horovod.torch.mpi_ops import broadcast, broadcast_async_
from thinwire.adapters.packing import pack, tensor_of, unpack
from thinwire.errors import UsageError


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[Any], root_rank: int, process_set: object = _ALL
) -> None:
    """Overwrite a `state_dict()`, `named_parameters()` or `parameters()` with the root's."""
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
    Handle.of_all([broadcast_async_(tensor, root_rank, name) for name, tensor in tensors]).wait()


def broadcast_optimizer_state(
    optimizer: Optimizer, root_rank: int, model: object = None, process_set: object = _ALL
) -> None:
    """Give every rank the root's state and settings, also where it has none yet."""
    require_all_ranks(process_set)
    name, is_root = "optimizer state", rank() == root_rank
    try:
        own = pack(optimizer.state_dict(), name) if is_root else b""
    except UsageError as error:
        _broadcast_bytes(pack(str(error), name), root_rank, name)  # None is left waiting.
        raise
    data = _broadcast_bytes(own, root_rank, name)
    if not is_root:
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


def _broadcast_bytes(data: bytes, root: int, name: str | None) -> bytes:
    name = name_for("broadcast", name)
    length = broadcast(torch.tensor(len(data), device="cpu"), root, f"{name}.length")
    return broadcast(tensor_of(data.ljust(int(length))), root, name).numpy().tobytes()
