"""Every private name that thinwire needs from FSDP2, which is slow to import.

FSDP's public all-reduce hook runs after the dense all-reduce, so it cannot save a byte. But FSDP
can stop after the reduce-scatter, as it does to accumulate gradients, and that is the way in.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from thinwire.errors import UsageError
from thinwire.sync.torch_internals import uncompiled_name

_PACKAGE = "torch.distributed.fsdp._fully_shard"
_END_OF_BACKWARD = "_root_post_backward_final_callback"
_RECEIVER = "_thinwire_receiver"
_REDUCE_ARGUMENTS = (
    *("fsdp_params", "reduce_scatter_group", "reduce_scatter_stream", "all_reduce_group"),
    *("all_reduce_grads", "gradient_divide_factor", "force_sum_reduction_for_comms"),
)


class Shard:
    """This rank's part of one parameter."""

    def __init__(self, group: Any, inner: Any) -> None:
        _require(group, "mp_policy", "device", "_all_reduce_hook")
        _require(inner, "sharded_param", "sharded_size", "padded_sharded_param_size")
        _require(inner, "to_sharded_dtensor", "is_dtensor", "offload_to_cpu")
        self._group, self._inner = group, inner
        self.shape: torch.Size = inner.sharded_size
        self.padded_shape: torch.Size = inner.padded_sharded_param_size
        """The same on every rank: FSDP fills a short shard up with rows of zeros."""
        self.device: torch.device = group.device
        self.is_tensor_parallel: bool = inner.is_dtensor
        self.is_offloaded: bool = inner.offload_to_cpu

    @property
    def param(self) -> DTensor:
        """Not to be kept: `to_empty()` and `load_state_dict(assign=True)` replace it."""
        return self._inner.sharded_param

    @property
    def reduce_dtype(self) -> torch.dtype:
        policy = self._group.mp_policy
        return policy.reduce_dtype or policy.param_dtype or self.param.dtype

    @property
    def has_all_reduce_hook(self) -> bool:
        return self._group._all_reduce_hook is not None

    @property
    def is_diverted(self) -> bool:
        return hasattr(self._inner, _RECEIVER)

    def accumulate(self, grad: Tensor) -> None:
        """Do with a finished gradient what FSDP would."""
        param: Any = self.param
        grad = grad.view(self.shape).to(param.dtype)
        if param.grad is None:
            param.grad = self._inner.to_sharded_dtensor(grad)
        else:
            param.grad.to_local().add_(grad)
        for hook in list((param._post_accumulate_grad_hooks or {}).values()):
            hook(param)


@dataclass(frozen=True)
class Scattered:
    """What one reduce-scatter leaves on this rank."""

    shards: list[Shard]
    buffer: Tensor
    """Their padded gradients, end to end."""
    factor: float
    """The mean over replicas, times this, is what FSDP would deliver."""
    stream: torch.Stream
    """Where the buffer is being written."""


class Sharding:
    """A model under `fully_shard`, with the sharded modules inside it."""

    def __init__(self, model: nn.Module) -> None:
        modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
        for module in modules:
            _require(module, "_get_fsdp_state")
            module.reshard()  # After a forward pass it may hold whole parameters.
        self._states: list[Any] = list(dict.fromkeys(each._get_fsdp_state() for each in modules))
        found = [
            Shard(group, inner)
            for state in self._states
            for group in _groups_of(state)
            for inner in group.fsdp_params
        ]
        by_param: dict[Tensor, Shard] = {shard.param: shard for shard in found}
        self.shards = {
            uncompiled_name(name).replace("_checkpoint_wrapped_module.", ""): by_param[param]
            for name, param in model.named_parameters()
            if param in by_param
        }
        _intercept_reductions()

    @property
    def is_nested(self) -> bool:
        """Whether it is a part of another sharded model. That shows in the first forward pass."""
        return self._states[0]._is_root is False

    def divert(
        self,
        receive: Callable[[Scattered], None],
        *,
        on_end: Callable[[], None],
        on_abort: Callable[[], None],
    ) -> None:
        """Give `receive` what FSDP would all-reduce, and say when each backward pass is over."""
        for shard in self.shards.values():
            setattr(shard._inner, _RECEIVER, (shard, receive))
        # Autograd's own callback would come too early, inside a reentrant checkpoint.
        for state in self._states:
            _follow(state, _END_OF_BACKWARD, on_end)
            if hasattr(state, "_reset_iter_state"):
                _follow(state, "_reset_iter_state", on_abort)


def _groups_of(state: Any) -> list[Any]:
    _require(state, _END_OF_BACKWARD, "_is_root")
    if not hasattr(state, "_fsdp_param_groups"):  # Older releases have one at most.
        _require(state, "_fsdp_param_group")
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for group in filter(None, groups):
        _require(group, "fsdp_params")
    return list(filter(None, groups))


def _follow(owner: object, name: str, callback: Callable[[], None]) -> None:
    original = getattr(owner, name)

    def method() -> None:
        original()
        callback()

    setattr(owner, name, method)


@functools.cache
def _intercept_reductions() -> None:
    """Only here does FSDP say which parameters a buffer holds. Other models pass through."""
    try:
        caller: Any = importlib.import_module(f"{_PACKAGE}._fsdp_param_group")
        collectives = importlib.import_module(f"{_PACKAGE}._fsdp_collectives")
    except ImportError as error:
        raise _lacking(error.name or _PACKAGE) from error
    _require(caller, "foreach_reduce")
    _require(collectives, "_get_gradient_divide_factors")
    original = caller.foreach_reduce
    signature = inspect.signature(original)
    if absent := [name for name in _REDUCE_ARGUMENTS if name not in signature.parameters]:
        raise _lacking(f"foreach_reduce({absent[0]}=)")

    @functools.wraps(original)
    def reduce(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        marks: list[Any] = [getattr(inner, _RECEIVER, None) for inner in given["fsdp_params"]]
        if not all(marks) or not given["all_reduce_grads"]:
            return original(*args, **kwargs)
        given["all_reduce_grads"] = False
        *handles, buffer = original(*call.args, **call.kwargs)
        shards, receive = [shard for shard, _ in marks], marks[0][1]
        size = sum(shard.padded_shape.numel() for shard in shards)
        if not isinstance(buffer, Tensor) or buffer.numel() != size:
            raise _lacking("the padded shards as the last result of foreach_reduce")
        _, divisor, _, operation = collectives._get_gradient_divide_factors(
            given["reduce_scatter_group"],
            given["all_reduce_group"],
            buffer.dtype,
            buffer.device.type,
            given["gradient_divide_factor"],
            given["force_sum_reduction_for_comms"],
        )
        summed = given["all_reduce_group"].size() if operation == dist.ReduceOp.SUM else 1
        receive(Scattered(shards, buffer, summed / (divisor or 1), given["reduce_scatter_stream"]))
        return *handles, None  # FSDP would add a buffer that it kept to the next pass's.

    caller.foreach_reduce = reduce


def _require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise _lacking(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")


def _lacking(what: str) -> UsageError:
    return UsageError(
        f"compressing a sharded model relies on {what}, which FSDP in torch {torch.__version__} "
        "does not have. Use torch 2.13, or upgrade thinwire"
    )
