"""Horovod's collectives. The plain ones are differentiable, and `_` means in place."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from thinwire.adapters.horovod import named, session
from thinwire.adapters.horovod.named import Handle, ReduceOp
from thinwire.adapters.horovod.torch.basics import *  # noqa: F403  Scripts import these from here.
from thinwire.adapters.horovod.torch.basics import global_process_set as _ALL
from thinwire.adapters.horovod.torch.basics import rank, require_all_ranks, size
from thinwire.adapters.horovod.torch.compression import Compression, is_compressor
from thinwire.errors import UsageError

T = TypeVar("T")

Average, Sum, Adasum, Min, Max, Product = ReduceOp


def synchronize(handle: Handle[T]) -> T:
    """Wait for an `_async` call, and return its result."""
    return _checked(handle).wait()


def poll(handle: Handle[Any]) -> bool:
    """Whether `synchronize` would return at once."""
    return _checked(handle).is_done()


def barrier(process_set: object = _ALL) -> None:
    require_all_ranks(process_set)
    named.barrier()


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
    require_all_ranks(process_set)
    return named.allreduce(tensor, name, _op_of(average, op), prescale_factor, postscale_factor)


def allreduce_async_(tensor: Tensor, *args: Any, **kwargs: Any) -> Handle[Tensor]:
    return _into(tensor, allreduce_async(tensor, *args, **kwargs))


def allreduce_(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return allreduce_async_(tensor, *args, **kwargs).wait()


def allreduce(
    tensor: Tensor, average: bool | None = None, name: str | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """The mean over ranks, unless `op` says otherwise. The arguments are `grouped_allreduce`'s."""
    return _reduce_each([tensor], average, [named.name_for("allreduce", name)], *args, **kwargs)[0]


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> list[Tensor]:
    """Then come `compression`, `op`, `prescale_factor`, `postscale_factor` and `process_set`."""
    return _reduce_each(tensors, average, _names_in_group(tensors, name), *args, **kwargs)


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> Handle[list[Tensor]]:
    pairs = zip(tensors, _names_in_group(tensors, name), strict=True)
    return Handle.of_all([allreduce_async(t, average, n, *args, **kwargs) for t, n in pairs])


def grouped_allreduce_async_(
    tensors: Sequence[Tensor], *args: Any, **kwargs: Any
) -> Handle[list[Tensor]]:
    handle = grouped_allreduce_async(tensors, *args, **kwargs)
    return handle.then(lambda results: list(map(_overwrite, tensors, results)))


def grouped_allreduce_(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    return grouped_allreduce_async_(tensors, *args, **kwargs).wait()


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: object = _ALL
) -> Handle[Tensor]:
    require_all_ranks(process_set)
    return named.allgather(tensor, name).then(lambda outcome: outcome.tensor)


def allgather(tensor: Tensor, name: str | None = None, process_set: object = _ALL) -> Tensor:
    """Every rank's tensor, joined along the first dimension, whose length may differ."""
    require_all_ranks(process_set)
    name = named.name_for("allgather", name)
    gathered, rows = named.allgather(tensor, name).wait()
    shape = tensor.shape

    def backward(grad: Tensor) -> Tensor:
        return allreduce(grad, name=f"{name}.grad").split(rows)[rank()].reshape(shape)

    return _with_gradient(tensor, gathered, backward)


def broadcast_async(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: object = _ALL
) -> Handle[Tensor]:
    require_all_ranks(process_set)
    return named.broadcast(tensor, root_rank, name)


def broadcast_async_(tensor: Tensor, *args: Any, **kwargs: Any) -> Handle[Tensor]:
    return _into(tensor, broadcast_async(tensor, *args, **kwargs))


def broadcast_(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return broadcast_async_(tensor, *args, **kwargs).wait()


def broadcast(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: object = _ALL
) -> Tensor:
    name = named.name_for("broadcast", name)

    def backward(grad: Tensor) -> Tensor:
        mean = allreduce(grad, name=f"{name}.grad")
        return mean if rank() == root_rank else torch.zeros_like(mean)

    result = broadcast_async(tensor, root_rank, name, process_set).wait()
    return _with_gradient(tensor, result, backward)


def alltoall_async(
    tensor: Tensor, splits: Any = None, name: str | None = None, process_set: object = _ALL
) -> Handle[Any]:
    require_all_ranks(process_set)
    return named.alltoall(tensor, splits, name).then(lambda got: _with_splits(*got, splits))


def alltoall(
    tensor: Tensor, splits: Any = None, name: str | None = None, process_set: object = _ALL
) -> Any:
    """Deal rows out to the ranks. Given `splits`, also return how many came from each."""
    require_all_ranks(process_set)
    name = named.name_for("alltoall", name)
    received, rows = named.alltoall(tensor, splits, name).wait()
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


def _reduce_each(
    tensors: Sequence[Tensor],
    average: bool | None,
    names: Sequence[str],
    compression: Any = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: object = _ALL,
) -> list[Tensor]:
    require_all_ranks(process_set)
    if not is_compressor(compression):
        raise UsageError(
            "allreduce takes hvd.Compression.none or .fp16, or an object with compress() and "
            f"decompress(); got {compression!r}. Other methods go to DistributedOptimizer"
        )
    reduction = _op_of(average, op)
    factors = prescale_factor, postscale_factor

    def start(tensor: Tensor, name: str) -> Handle[Tensor]:
        payload, context = compression.compress(tensor)

        def backward(grad: Tensor) -> Tensor:
            if reduction not in (Average, Sum):
                raise UsageError(f"allreduce has no gradient with op=hvd.{reduction.name}")
            return allreduce(grad, None, f"{name}.grad", Compression.none, reduction, *factors)

        return named.allreduce(payload, name, reduction, *factors).then(
            lambda total: compression.decompress(_with_gradient(payload, total, backward), context)
        )

    return Handle.of_all(list(map(start, tensors, names))).wait()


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
    return named.require_op(op)


def _names_in_group(tensors: Sequence[Tensor], name: str | None) -> list[str]:
    group = named.name_for("allreduce", name)
    return [f"{group}.{number + 1}of{len(tensors)}" for number in range(len(tensors))]


def _into(tensor: Tensor, handle: Handle[Tensor]) -> Handle[Tensor]:
    return handle.then(lambda result: _overwrite(tensor, result))


def _overwrite(tensor: Tensor, result: Tensor) -> Tensor:
    tensor.data.copy_(result)  # Behind autograd's back, so that parameters can be broadcast.
    return tensor


def _checked(handle: Handle[T]) -> Handle[T]:
    if not isinstance(handle, Handle):
        raise UsageError(f"expected the handle that an _async call returned; got {handle!r}")
    return handle
