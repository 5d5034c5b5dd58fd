"""Share parameters, optimizer state and Python objects between ranks."""

import itertools
import json
import pickle
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, SparseAdam

from thinwire.adapters.horovod import session
from thinwire.adapters.horovod.buckets import parameters_of
from thinwire.adapters.horovod.collectives import broadcast_bytes, gather_bytes, gather_objects
from thinwire.adapters.horovod.communicator import Communicator
from thinwire.adapters.horovod.process_sets import communicator_of
from thinwire.adapters.horovod.process_sets import global_process_set as _ALL
from thinwire.adapters.horovod.torch.basics import rank
from thinwire.adapters.horovod.torch.gathers import broadcast_async_, require_root
from thinwire.adapters.packing import pack, tensor_of, unpack
from thinwire.comm.digests import digest_of, is_plain
from thinwire.comm.equalising import progress_of_weights
from thinwire.errors import UsageError

Named = list[tuple[str | None, Tensor]]

_FAILED = b"!"
"""No pickle starts with this."""


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[Any], root_rank: int, process_set: object = _ALL
) -> None:
    """Overwrite a `state_dict()`, `named_parameters()` or `parameters()` with the root's.

    Only the tensors that differ between ranks are sent.
    """
    among, root_rank = communicator_of(process_set), require_root(root_rank, process_set)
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
    differing, seeds_differ = _differing(tensors, root_rank, among)
    uses: Counter[str | None] = Counter()  # Several models' parameters may come in one list.
    handles = []
    for name, tensor in differing:
        unique = f"{name} ({uses[name] + 1})" if name is not None and uses[name] else name
        uses[name] += 1
        handles.append(broadcast_async_(tensor, root_rank, unique, process_set))
    sizes = [tensor.nbytes for _, tensor in differing]
    progress = progress_of_weights(root_rank, sum(sizes), seeds_differ=seeds_differ)
    for handle, size in zip(handles, sizes, strict=True):
        handle.wait()
        progress(size)


def broadcast_optimizer_state(
    optimizer: Optimizer, root_rank: int, model: object = None, process_set: object = _ALL
) -> None:
    """Give every rank the root's state and settings, also where it has none yet."""
    among, root_rank = communicator_of(process_set), require_root(root_rank, process_set)
    name, is_root = "optimizer state", _is_root(root_rank)
    failure = None
    try:
        own = pack(optimizer.state_dict(), name)
    except UsageError as error:
        failure, own = error, pack(str(error), name)  # None is left waiting.
    differs, _ = _differing([(name, tensor_of(own))], root_rank, among)
    data = broadcast_bytes(own if is_root else b"", root_rank, name, among) if differs else own
    if is_root and failure:
        raise failure
    if not is_root and (differs or failure):
        if isinstance(state := unpack(data), str):
            raise UsageError(f"rank {root_rank}: {state}")
        optimizer.load_state_dict(state)
    if hasattr(optimizer, "wire") and not optimizer.state:
        _zero_missing_gradients(optimizer)


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: object = _ALL
) -> Any:
    """The root's object, by pickle."""
    among, root_rank = communicator_of(process_set), require_root(root_rank, process_set)
    is_root = _is_root(root_rank)
    own, failure = _pickled(obj) if is_root else (b"", None)
    data = broadcast_bytes(own, root_rank, name, among)
    _require_pickles([data], failure)
    return obj if is_root else pickle.loads(data)


def allgather_object(obj: Any, name: str | None = None, process_set: object = _ALL) -> list[Any]:
    """Every rank's object, by pickle."""
    own, failure = _pickled(obj)
    parts = gather_bytes(own, name, communicator_of(process_set))
    _require_pickles(parts, failure)
    return [pickle.loads(part) if part else None for part in parts]


def _pickled(obj: Any) -> tuple[bytes, Exception | None]:
    """A failure is sent in the object's place, so that the ranks stay in step."""
    try:
        return pickle.dumps(obj), None
    except Exception as error:  # An object's own __reduce__ may raise anything.
        news = f"rank {rank()} cannot pickle its object: {type(error).__name__}: {error}"
        return _FAILED + news.encode(errors="replace"), error


def _require_pickles(parts: list[bytes], own_failure: Exception | None) -> None:
    if own_failure is not None:
        raise own_failure
    for part in parts:
        if part.startswith(_FAILED):
            raise UsageError(part.removeprefix(_FAILED).decode())


def _is_root(root_rank: int) -> bool:
    """A machine that has yet to join hears only itself."""
    return rank() == root_rank or session.current().is_newcomer


def _zero_missing_gradients(optimizer: Optimizer) -> None:
    """Horovod leaves them so, and scripts from before `set_to_none` read `.grad` at once."""
    for param in parameters_of(optimizer):
        if param.requires_grad and param.grad is None:
            zeros = torch.zeros_like(param)
            param.grad = zeros.to_sparse(1) if isinstance(optimizer, SparseAdam) else zeros


def _differing(tensors: Named, root: int, among: Communicator) -> tuple[Named, bool]:
    """Those that some rank has otherwise or not at all, and whether the ranks' seeds differ."""
    unnamed = itertools.count()
    keys = [str(next(unnamed) if name is None else name) for name, _ in tensors]
    # Any other is passed on, to be refused by name.
    own = [
        (key, digest_of(tensor) if is_plain(tensor) else str(rank()))
        for key, (_, tensor) in zip(keys, tensors, strict=True)
    ]
    told = json.dumps([torch.initial_seed(), own]).encode() if _is_root(root) else b""
    seed, roots = json.loads(broadcast_bytes(told, root, "digests", among))
    unlike = sorted({key for key, _ in {*own} ^ {*map(tuple, roots)}})
    report = [seed != torch.initial_seed(), unlike]
    reports = [*filter(None, gather_objects(report, "differences", among))]
    wanted = {key for _, theirs in reports for key in theirs}
    differing = [pair for key, pair in zip(keys, tensors, strict=True) if key in wanted]
    return differing, any(is_other_seed for is_other_seed, _ in reports)
