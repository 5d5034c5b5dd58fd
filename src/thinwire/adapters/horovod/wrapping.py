"""Set up an optimizer's exchange, once every rank has been found to ask for the same."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from thinwire.adapters import imposed
from thinwire.adapters.horovod import session
from thinwire.adapters.horovod.buckets import name_parameters, params_for
from thinwire.adapters.horovod.collector import GradientCollector
from thinwire.adapters.horovod.exchange_thread import ExchangeThread
from thinwire.adapters.horovod.named import ReduceOp, gather_objects, require_op
from thinwire.adapters.horovod.requests import by_rank
from thinwire.errors import ThinwireError, UsageError
from thinwire.sync.context import Training
from thinwire.sync.frontends.base import Frontend
from thinwire.sync.methods.options import Method
from thinwire.sync.methods.spec import parse_method
from thinwire.sync.params import ParamState
from thinwire.sync.wire import Wire


@dataclass(frozen=True, kw_only=True)
class Settings:
    named_parameters: Iterable[tuple[str, Tensor]] | None
    method: Method | None
    """None if the script chooses no compression."""
    passes: int
    op: ReduceOp
    predivide: float
    sparse_as_dense: bool

    def __post_init__(self) -> None:
        require_passes(self.passes)
        if require_op(self.op) not in (ReduceOp.Average, ReduceOp.Sum):
            raise UsageError(f"gradients take op=hvd.Average or hvd.Sum, not hvd.{self.op.name}")
        if not isinstance(self.predivide, Real) or not 0 < self.predivide < float("inf"):
            raise UsageError(f"gradient_predivide_factor must be above 0; got {self.predivide!r}")
        if self.predivide != 1 and self.op is not ReduceOp.Average:
            raise UsageError("gradient_predivide_factor goes only with op=hvd.Average")


def require_passes(passes: object) -> None:
    if not isinstance(passes, Integral) or int(passes) < 1:
        raise UsageError(f"backward_passes_per_step must be 1 or more; got {passes!r}")


def attach(optimizer: Optimizer, read_settings: Callable[[], Settings]) -> GradientCollector:
    """Call it on every rank. A wrong call on one raises on all, so that none is left waiting."""
    job, launcher = session.current(), imposed.compression
    try:
        if not isinstance(optimizer, Optimizer):
            kind = type(optimizer).__name__
            raise UsageError(f"DistributedOptimizer wraps a torch optimizer, not a {kind}")
        settings = read_settings()
        method = settings.method or parse_method(launcher.spec if launcher else "dense")
        named = name_parameters(optimizer, settings.named_parameters)
        params = {param.name: param for param in params_for(named)}
    except ThinwireError as error:
        gather_objects({"error": str(error)}, "DistributedOptimizer")
        raise
    terms = {
        "the compression": str(method),
        "op": f"{settings.op.name}, predivided by {settings.predivide:g}",
        **{f"parameter {name}": _describe(param) for name, param in params.items()},
    }
    own = {"terms": terms, "order": list(params), "free": job.free_threads()}
    everyone = gather_objects(own, "DistributedOptimizer")
    _require_agreement(everyone)

    thread = job.take_thread(set.intersection(*(set(each["free"]) for each in everyone)))
    ordered = [params[name] for name in everyone[0]["order"]]
    frozen = {name: tensor for name, tensor in named.items() if not tensor.requires_grad}
    device = ordered[0].tensor.device if ordered else torch.device("cpu")
    # Held weakly, so that dropping the optimizer frees its buckets and hooks.
    training = Training(weakref.WeakSet([optimizer]))
    wire = Wire(Frontend(ordered, frozen, thread.group, device), method, training)
    name = f"optimizer {next(job.optimizer_numbers)}"
    collector = GradientCollector(
        name,
        wire,
        thread,
        job.coordinator,
        passes=settings.passes,
        sparse_as_dense=settings.sparse_as_dense,
        prescale=1 / settings.predivide,
        postscale=job.members.size if settings.op is ReduceOp.Sum else settings.predivide,
    )
    job.add_optimizer(name, collector)
    weakref.finalize(collector, _release, wire, thread).atexit = False
    wire.attach()
    if launcher:
        launcher.report(type(optimizer).__name__, wire, settings.method is not None)
    return collector


def _describe(param: ParamState) -> str:
    layout = "" if param.tensor.is_contiguous() else f" with strides {param.strides}"
    return f"{param.tensor.dtype} {list(param.tensor.shape)}{layout}"


def _require_agreement(everyone: list[Any]) -> None:
    for rank, each in enumerate(everyone):
        if each is None:
            raise UsageError(f"rank {rank} is in hvd.join(), and cannot wrap an optimizer")
        if "error" in each:
            raise UsageError(f"rank {rank}: {each['error']}")
    for subject in dict.fromkeys(subject for each in everyone for subject in each["terms"]):
        absent = "absent or frozen"
        values = {rank: each["terms"].get(subject, absent) for rank, each in enumerate(everyone)}
        if len(set(values.values())) > 1:
            raise UsageError(
                f"ranks disagree on {subject} in DistributedOptimizer:\n{by_rank(values)}\n"
                "Every rank must wrap the same model with the same arguments."
            )


def _release(wire: Wire, thread: ExchangeThread) -> None:
    wire.close()
    thread.is_free = not thread.is_mid_step
