"""Name an optimizer's parameters, so that all ranks agree on what their buckets hold."""

from collections import Counter
from collections.abc import Iterable, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from thinwire.errors import UsageError
from thinwire.sync.frontends.limits import require_supported_tensors
from thinwire.sync.params import ParamState


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def name_parameters(
    optimizer: Optimizer, named: Iterable[tuple[str, Tensor]] | None
) -> dict[str, Tensor]:
    """The optimizer's parameters, in the model's order where that is known."""
    own = dict.fromkeys(parameters_of(optimizer))
    listed = named.items() if isinstance(named, Mapping) else () if named is None else named
    pairs = list(listed) if isinstance(listed, Iterable) else [listed]
    if not pairs:
        return {f"parameter.{number}": tensor for number, tensor in enumerate(own)}
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise UsageError("named_parameters takes pairs, as from model.named_parameters()")
    names = {tensor: str(name) for name, tensor in pairs if tensor in own}
    if repeated := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise UsageError(
            f"named_parameters has {repeated[0]!r} twice; give each model's names a prefix, as "
            "with model.named_parameters(prefix='encoder')"
        )
    if len(names) < len(own):
        raise UsageError(
            f"named_parameters lacks {len(own) - len(names)} of the optimizer's {len(own)} "
            "parameters; name all of them, or leave the argument out"
        )
    return {name: tensor for tensor, name in names.items()}


def params_for(named: dict[str, Tensor]) -> list[ParamState]:
    if lazy := [name for name, tensor in named.items() if nn.parameter.is_lazy(tensor)]:
        raise UsageError(f"{lazy[0]} has no shape yet; run the model once before wrapping")
    require_supported_tensors(named)
    return [ParamState(name, p) for name, p in named.items() if p.requires_grad and p.numel()]
