"""Notice that weights have changed, from a few entries of each tensor."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

_ENTRIES = 16

Fingerprint = list[Tensor]


class Sampler:
    """Cheap enough for every step: it reads through views that it keeps, and waits for no GPU."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._views: list[list[Tensor]] = []

    def __call__(self, params: Sequence[Tensor]) -> Fingerprint:
        params = [param for param in params if not nn.parameter.is_lazy(param)]
        if (addresses := [param.data_ptr() for param in params]) != self._addresses:
            by_kind = defaultdict(list)
            for param in params:
                by_kind[param.device, param.dtype].append(_spread(param))
            self._addresses, self._views = addresses, list(by_kind.values())
        return [torch.cat(views) for views in self._views]


def fingerprint(params: Iterable[Tensor]) -> Fingerprint:
    return Sampler()(list(params))


def are_alike(first: Fingerprint, second: Fingerprint) -> bool:
    return len(first) == len(second) and all(
        torch.equal(ours.cpu().view(torch.uint8), theirs.cpu().view(torch.uint8))
        for ours, theirs in zip(first, second, strict=True)
    )


def _spread(param: Tensor) -> Tensor:
    in_memory_order = param.detach().permute(param.dim_order()).reshape(-1)
    # An even stride could stay within one column.
    return in_memory_order[:: param.numel() // _ENTRIES | 1]
