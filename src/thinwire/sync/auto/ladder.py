"""The methods that `auto` chooses from, the gentlest first, and which of them suit a job."""

import re
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from thinwire.sync.costs import Traffic
from thinwire.sync.exchange import Site, Training
from thinwire.sync.methods.core import BF16, DGC, Dense, Int4, Int8, TopK
from thinwire.sync.methods.updates import Thin
from thinwire.sync.options import Method
from thinwire.sync.sgd import is_sgd
from thinwire.sync.slots import Slot
from thinwire.sync.updates.local import obstacle

_ADAPTIVE = re.compile("adam|adafactor|adagrad|lamb|lion|rmsprop", re.IGNORECASE)


@dataclass(frozen=True)
class Rung:
    method: Method
    copies: float
    """What its fused kernels take, in copies of the model."""
    memory: int
    """Bytes of state for each parameter."""

    @property
    def spec(self) -> str:
        return str(self.method)

    @property
    def name(self) -> str:
        """Its spec without the defaults, for people."""
        return self.spec.partition(",")[0] if self is not THIN else self.method.name


DENSE = Rung(Dense(), 0, 0)
THIN = Rung(Thin(), 1.2, 4)
_QUANTISERS = (Rung(BF16(memory="none"), 3, 0), Rung(Int8(), 2.2, 4), Rung(Int4(), 2.2, 4))
_DGC = tuple(Rung(DGC(density=density), 2.2, 8) for density in (0.01, 0.001))
_TOPK = tuple(Rung(TopK(density=density), 2.2, 4) for density in (0.01, 0.001))
FOR_ANY = (DENSE, *_QUANTISERS)
RUNGS = {rung.spec: rung for rung in (*FOR_ANY, *_DGC, *_TOPK, THIN)}


def suitable(site: Site, *, edits_gradients: bool) -> list[Rung]:
    """Sparse gradients suit SGD and hurt Adam, and compressed updates suit Adam."""
    optimizer = sole_optimizer(site)
    harsher: tuple[Rung, ...] = ()
    if optimizer and is_sgd(optimizer):
        is_dampened = any(group["dampening"] for group in optimizer.param_groups)
        harsher = _TOPK if edits_gradients or is_dampened or site.ddp is None else _DGC
    elif optimizer and _ADAPTIVE.search(type(optimizer).__name__) and not obstacle(site):
        harsher = (THIN,)
    return [*FOR_ANY, *harsher]


def sole_optimizer(site: Site) -> Optimizer | None:
    """The one that holds every parameter."""
    if site.beside:  # The slots only stand for shards.
        return next(iter(site.training.optimizers)) if len(site.training.optimizers) == 1 else None
    owners = [optimizer for optimizer, _, _ in site.memberships()]
    return owners[0] if len(set(owners)) == 1 and len(owners) >= len(site.slots) else None


def planned_traffic(method: Method, site: Site) -> Traffic:
    """What `method` would send for this model. It allocates nothing."""
    slots = [Slot(slot.name, torch.empty_like(slot.param, device="meta")) for slot in site.slots]
    return method._traffic(Site(slots, site.channel, site.kernels, Training(discovered=True)))
