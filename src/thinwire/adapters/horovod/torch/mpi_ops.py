"""Horovod's collectives. The plain ones are differentiable, and `_` means in place."""

import enum
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch import Tensor

from thinwire.adapters.horovod import session
from thinwire.adapters.horovod.collectives import Handle, name_for, start
from thinwire.adapters.horovod.torch.basics import *  # noqa: F403  Scripts import these from here.
from thinwire.adapters.horovod.torch.basics import global_process_set as _ALL
from thinwire.adapters.horovod.torch.basics import rank, require_all_ranks, size
from thinwire.adapters.horovod.torch.compression import Compression, is_compressor
from thinwire.adapters.horovod.transfers import Outcome
from thinwire.adapters.import_paths import provide
from thinwire.errors import UsageError

T = TypeVar("T")
_GroupHandle = Handle[list[Tensor]]


class ReduceOp(enum.IntEnum):
    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5


Average, Sum, Adasum, Min, Max, Product = ReduceOp
provide("thinwire.adapters.horovod.named", ReduceOp=ReduceOp)  # For pickles of the first release.


def synchronize(handle: Handle[T]) -> T:
    """Wait for an `_async` call, and return its result."""
    return _checked(handle).wait()


def poll(handle: Handle[Any]) -> bool:
    """Whether `synchronize` would return at once."""
    return all(future.done() for future in _checked(handle).futures)


def barrier(process_set: object = _ALL) -> None:
    require_all_ranks(process_set)
    start("barrier", None, torch.empty(0, dtype=torch.uint8, device="cpu")).wait()


def join(device: int = -1) -> int:
    """Give zeros to the other ranks' collectives until all have joined. Return the last to."""
    return session.current().join()


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: object = _ALL,
) -> Handle[Tensor]:
    _require_supported("allreduce", tensor, process_set)
    op = _op_of(average, op)
    if tensor.is_complex() and op not in (Average, Sum):
        raise UsageError(f"complex tensors take op=hvd.Average or hvd.Sum, not hvd.{op.name}")
    handle = start("allreduce", name, _scaled(tensor.detach(), prescale_factor), op=op.name)
    return handle.then(lambda outcome: _scaled(outcome.tensor, postscale_factor))


def allreduce_async_(tensor: Tensor, *args: Any, **kwargs: Any) -> Handle[Tensor]:
    return allreduce_async(tensor, *args, **kwargs).then(partial(_overwrite, tensor))


def allreduce_(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return allreduce_async_(tensor, *args, **kwargs).wait()


def allreduce(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The mean over ranks, unless `op` says otherwise. It takes `compression` after `name`."""
    return _differentiable_allreduce(tensor, *args, **kwargs).wait()


def grouped_allreduce(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    return _grouped(_differentiable_allreduce, tensors, *args, **kwargs).wait()


def grouped_allreduce_async(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> _GroupHandle:
    return _grouped(allreduce_async, tensors, *args, **kwargs)


def grouped_allreduce_async_(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> _GroupHandle:
    return _grouped(allreduce_async_, tensors, *args, **kwargs)


def grouped_allreduce_(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    return grouped_allreduce_async_(tensors, *args, **kwargs).wait()


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: object = _ALL
) -> Handle[Tensor]:
    return _start_allgather(tensor, name, process_set).then(lambda outcome: outcome.tensor)


def allgather(tensor: Tensor, name: str | None = None, process_set: object = _ALL) -> Tensor:
    """Every rank's tensor, joined along the first dimension, whose length may differ."""
    name = name_for("allgather", name)
    gathered, rows = _start_allgather(tensor, name, process_set).wait()
    shape = tensor.shape

    def backward(grad: Tensor) -> Tensor:
        return allreduce(grad, name=f"{name}.grad").split(rows)[rank()].reshape(shape)

    return _with_gradient(tensor, gathered, backward)


def broadcast_async(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: object = _ALL
) -> Handle[Tensor]:
    _require_supported("broadcast", tensor, process_set)
    if not isinstance(root_rank, Integral) or not 0 <= root_rank < size():
        raise UsageError(f"root_rank must be from 0 to {size() - 1}; got {root_rank!r}")
    return start("broadcast", name, tensor, root=int(root_rank)).then(lambda got: got.tensor)


def broadcast_async_(tensor: Tensor, *args: Any, **kwargs: Any) -> Handle[Tensor]:
    return broadcast_async(tensor, *args, **kwargs).then(partial(_overwrite, tensor))


def broadcast_(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return broadcast_async_(tensor, *args, **kwargs).wait()


def broadcast(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: object = _ALL
) -> Tensor:
    name = name_for("broadcast", name)

    def backward(grad: Tensor) -> Tensor:
        mean = allreduce(grad, name=f"{name}.grad")
        return mean if rank() == root_rank else torch.zeros_like(mean)

    result = broadcast_async(tensor, root_rank, name, process_set).wait()
    return _with_gradient(tensor, result, backward)


def alltoall_async(
    tensor: Tensor, splits: Any = None, name: str | None = None, process_set: object = _ALL
) -> Handle[Any]:
    handle = _start_alltoall(tensor, splits, name, process_set)
    return handle.then(lambda got: _with_splits(*got, splits))


def alltoall(
    tensor: Tensor, splits: Any = None, name: str | None = None, process_set: object = _ALL
) -> Any:
    """Deal rows out to the ranks. Given `splits`, also return how many came from each."""
    name = name_for("alltoall", name)
    received, rows = _start_alltoall(tensor, splits, name, process_set).wait()
    result = _with_gradient(tensor, received, lambda grad: alltoall(grad, rows, f"{name}.grad")[0])
    return _with_splits(result, rows, splits)


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: ReduceOp = Average,
    process_set: object = _ALL,
    **factors: float,
) -> Tensor:
    """This rank's rows of an allreduce, for an allreduce's bytes."""
    whole = allreduce(tensor, None, name, compression, op, process_set=process_set, **factors)
    return whole.tensor_split(size())[rank()].clone()


def require_op(op: object) -> ReduceOp:
    if not isinstance(op, ReduceOp):
        raise UsageError(f"op must be hvd.Average, Sum, Min, Max or Product; got {op!r}")
    if op is ReduceOp.Adasum:
        raise UsageError(
            "hvd.Adasum is not supported; use op=hvd.Average, and scale the learning rate by "
            "hvd.size()"
        )
    return op


def _start_allgather(tensor: Tensor, name: str | None, process_set: object) -> Handle[Outcome]:
    _require_supported("allgather", tensor, process_set)
    return start("allgather", name, torch.atleast_1d(tensor))


def _start_alltoall(
    tensor: Tensor, splits: Any, name: str | None, process_set: object
) -> Handle[Outcome]:
    _require_supported("alltoall", tensor, process_set)
    ranks, rows = size(), len(tensor) if tensor.dim() else -1
    counts = [rows // ranks] * ranks if splits is None else [int(count) for count in splits]
    if len(counts) != ranks or min(counts) < 0 or sum(counts) != rows:
        raise UsageError(
            f"alltoall cannot cut a tensor of shape {list(tensor.shape)} into {counts}; splits "
            f"must be {ranks} row counts that add up to its first dimension"
        )
    return start("alltoall", name, tensor, splits=counts)


def _differentiable_allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: object = _ALL,
) -> Handle[Tensor]:
    if not is_compressor(compression):
        raise UsageError(
            "allreduce takes hvd.Compression.none or .fp16, or an object with compress() and "
            f"decompress(); got {compression!r}. Other methods go to DistributedOptimizer"
        )
    name, op = name_for("allreduce", name), _op_of(average, op)
    factors = prescale_factor, postscale_factor
    payload, context = compression.compress(tensor)

    def backward(grad: Tensor) -> Tensor:
        if op not in (Average, Sum):
            raise UsageError(f"allreduce has no gradient with op=hvd.{op.name}")
        return allreduce(grad, None, f"{name}.grad", Compression.none, op, *factors)

    return allreduce_async(payload, None, name, op, *factors, process_set).then(
        lambda total: compression.decompress(_with_gradient(payload, total, backward), context)
    )


def _grouped(
    start_one: Callable[..., Handle[Tensor]],
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> _GroupHandle:
    group = name_for("allreduce", name)
    named = {f"{group}.{at + 1}of{len(tensors)}": each for at, each in enumerate(tensors)}
    return Handle.of_all([start_one(t, average, n, *args, **kwargs) for n, t in named.items()])


class _Collective(torch.autograd.Function):
    """Attaches a result that has been computed already to the tensor that it came from."""

    @staticmethod
    def forward(
        ctx: Any, _: Tensor, result: Callable[[], Tensor], backward: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.gradient_of = backward
        return result()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradient_of(grads[0]), None, None


def _with_gradient(source: Tensor, result: Tensor, backward: Callable[[Tensor], Tensor]) -> Tensor:
    # As an argument, the result would come back as a view that may not be changed in place.
    return _Collective.apply(source, lambda: result, backward) if source.requires_grad else result


def _with_splits(received: Tensor, rows: list[int], splits: object) -> Any:
    return received if splits is None else (received, torch.tensor(rows, dtype=torch.int32))


def _op_of(average: bool | None, op: ReduceOp | None) -> ReduceOp:
    if op is None:
        return Average if average is None or average else Sum
    if average is not None:
        raise UsageError("give either op= or the older average=, and not both")
    return require_op(op)


def _require_supported(call: str, tensor: object, process_set: object) -> None:
    require_all_ranks(process_set)
    if not isinstance(tensor, Tensor):
        raise UsageError(
            f"{call} takes a tensor, not a {type(tensor).__name__}; wrap a number in "
            "torch.tensor(), or use hvd.allgather_object or hvd.broadcast_object"
        )
    if tensor.layout is not torch.strided:
        raise UsageError(f"{call} takes a dense tensor; call .to_dense() first")


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else (tensor * factor).to(tensor.dtype)


def _overwrite(tensor: Tensor, result: Tensor) -> Tensor:
    tensor.data.copy_(result)  # Behind autograd's back, so that parameters can be broadcast.
    return tensor


def _checked(handle: Handle[T]) -> Handle[T]:
    if not isinstance(handle, Handle):
        raise UsageError(f"expected the handle that an _async call returned; got {handle!r}")
    return handle
