"""Name an optimizer's parameters, and pack them into buckets that all ranks agree on."""

from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from thinwire.errors import UsageError
from thinwire.sync.limits import require_supported_parameters
from thinwire.sync.slots import Bucket, Slot

FIRST_BUCKET_BYTES, BUCKET_BYTES = 2**20, 25 * 2**20
"""As in DDP: a small one to start the link early, then large ones to use it well."""


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def name_parameters(
    optimizer: Optimizer, named: Iterable[tuple[str, Tensor]] | None
) -> dict[str, Tensor]:
    """The optimizer's parameters, in the model's order where that is known."""
    own = dict.fromkeys(parameters_of(optimizer))
    listed = named.items() if isinstance(named, Mapping) else () if named is None else named
    pairs = list(listed) if isinstance(listed, Iterable) else [listed]
    if not pairs:
        return {f"parameter.{number}": param for number, param in enumerate(own)}
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise UsageError("named_parameters takes pairs, as from model.named_parameters()")
    names = {param: str(name) for name, param in pairs if param in own}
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
    return {name: param for param, name in names.items()}


def slots_for(named: Mapping[str, Tensor]) -> list[Slot]:
    if lazy := [name for name, param in named.items() if nn.parameter.is_lazy(param)]:
        raise UsageError(f"{lazy[0]} has no shape yet; run the model once before wrapping")
    require_supported_parameters(_Named(named))
    return [Slot(name, p) for name, p in named.items() if p.requires_grad and p.numel()]


def pack(slots: list[Slot]) -> list[Bucket]:
    """In the order of launch: the last parameters first, as a backward pass tends to reach them."""
    full: list[list[Slot]] = []
    filling: dict[torch.dtype, list[Slot]] = {}
    sizes: Counter[torch.dtype] = Counter()
    for slot in reversed(slots):
        dtype = slot.param.dtype
        filling.setdefault(dtype, []).append(slot)
        sizes[dtype] += slot.param.nbytes
        if sizes[dtype] >= (BUCKET_BYTES if full else FIRST_BUCKET_BYTES):
            full.append(filling.pop(dtype))
            del sizes[dtype]
    return [_bucket_of(members) for members in (*full, *filling.values())]


def shaped(slot: Slot, flat: Tensor) -> Tensor:
    """A slot's part of a bucket, viewed as its parameter."""
    return flat.as_strided(slot.param.shape, slot.strides)


def _bucket_of(members: list[Slot]) -> Bucket:
    sizes = [slot.numel for slot in members]
    buffer = members[0].param.new_zeros(sum(sizes))
    return Bucket(buffer, dict(zip(members, buffer.split(sizes), strict=True)))


class _Named(nn.Module):
    """Loose parameters as a model, for the checks that `compress()` makes."""

    def __init__(self, named: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._parameters.update(named)  # type: ignore[arg-type]
