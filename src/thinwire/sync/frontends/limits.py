"""What compression cannot work with, refused before the first step where that is possible."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from thinwire.errors import UsageError
from thinwire.kernels.layout import MAX_NUMEL
from thinwire.sync import torch_internals
from thinwire.sync.context import Training

SPARSE_GRADIENTS = "sparse gradients cannot be compressed; remove sparse=True"


def require_supported_training(training: Training) -> None:
    for optimizer in training.optimizers:
        if not isinstance(optimizer, torch.optim.Optimizer):
            kind = type(optimizer).__name__
            raise UsageError(f"optimizer= takes a torch optimizer or several, not a {kind}")
    if not isinstance(training.scaler, torch.amp.GradScaler | None):
        raise UsageError(f"scaler= takes a GradScaler, not a {type(training.scaler).__name__}")


def require_supported(ddp: DistributedDataParallel, training: Training) -> None:
    require_supported_training(training)
    if torch_internals.uses_python_reducer(ddp):
        raise UsageError(
            "DDP's Python reducer has no buckets to compress; leave "
            "torch._dynamo.config.optimize_ddp at its default"
        )
    if hook := torch_internals.existing_hook(ddp):
        raise UsageError(
            f"this model already has a communication hook ({hook}), and DDP allows only one. "
            "Remove it, or call compress() only once"
        )
    if getattr(ddp, "skip_all_reduce_unused_params", False):
        raise UsageError(
            "skip_all_reduce_unused_params=True hides buckets from compression; remove it, and "
            "keep find_unused_parameters=True"
        )
    require_supported_parameters(ddp.module)


def require_supported_module(module: nn.Module) -> None:
    """For one that nothing wraps, so that DDP has not checked it."""
    if any(isinstance(part, nn.DataParallel) for part in module.modules()):
        raise UsageError(
            "DataParallel keeps its replicas in one process, where there is nothing to compress. "
            "Remove it, and start a rank for each GPU with `thinwire run`"
        )
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise UsageError(f"{name} has no shape yet; run the model once before compress()")
        if tensor.is_meta:
            raise UsageError(f"{name} is on the meta device; load the model before compress()")
        if hasattr(tensor, "device_mesh"):
            raise UsageError(
                f"{name} is a DTensor. Of models that are split among ranks, only those under "
                "fully_shard() with replicas (HSDP) can be compressed"
            )
    if not any(param.requires_grad and param.numel() for param in module.parameters()):
        raise UsageError(f"this {type(module).__name__} has no parameter that requires a gradient")
    require_supported_parameters(module)


def require_supported_parameters(model: nn.Module) -> None:
    for name, module in model.named_modules():
        is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if is_table and module.sparse and module.weight.requires_grad:
            raise UsageError(f"{name or 'the model'}: {SPARSE_GRADIENTS}")
    require_supported_tensors(dict(model.named_parameters()))


def require_supported_tensors(named: dict[str, torch.Tensor]) -> None:
    trainable = {name: param for name, param in named.items() if param.requires_grad}
    for name, param in trainable.items():
        if param.is_complex():
            raise UsageError(f"{name} is complex; store it as real, with torch.view_as_real")
        if param.numel() > MAX_NUMEL:
            raise UsageError(
                f"{name} has {param.numel():,} entries, and the limit for one tensor is "
                f"{MAX_NUMEL:,}; split it into several parameters"
            )
    if len(devices := {str(param.device) for param in trainable.values()}) > 1:
        raise UsageError(f"the model must be on one device, not on {', '.join(sorted(devices))}")


def refuse_early_no_sync(ddp: DistributedDataParallel, _: object) -> None:
    """A forward hook for static graphs, where torch would fail an internal assertion."""
    recorded = torch_internals.static_graph_is_recorded(ddp)
    if torch.is_grad_enabled() and not ddp.require_backward_grad_sync and not recorded:
        raise UsageError(
            "with static_graph=True, DDP's first iteration cannot run under no_sync(); "
            "synchronise the first backward pass, or remove static_graph"
        )


def refuse_shrinking_join(ddp: DistributedDataParallel) -> None:
    if torch_internals.join_shrinks_divisor(ddp):
        raise UsageError(
            "join(divide_by_initial_world_size=False) has no effect on a communication hook, "
            "which always divides by the full number of ranks; remove that argument"
        )


def refuse_graph_capture(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise UsageError(
            "a compressed exchange cannot be captured in a CUDA graph, whose replays would skip "
            "its bookkeeping. Capture only the model, with torch.cuda.make_graphed_callables()"
        )
