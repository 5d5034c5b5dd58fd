"""A rank's own weights, beside the ones that all ranks share."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.errors import UsageError
from thinwire.sync.exchange import Site
from thinwire.sync.slots import LOCAL, RELAY, SHARED, Slot
from thinwire.sync.stepping import WeakHook


class Weights:
    """It writes through `.data`, since a graph that is kept for later must not see a change."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._has_started = self._is_just_restored = False
        self._restored: list[Tensor] = []
        self._before_load: Tensor | None = None
        self._is_showing_shared = False
        for slot in site.slots:
            slot.keep(SHARED)
            slot.state[LOCAL] = slot.param.data
            slot.state[SHARED].copy_(slot.param.data)
        assert site.ddp is not None
        for handle in (
            site.ddp.module.register_load_state_dict_pre_hook(WeakHook(self._before_loading)),
            site.ddp.module.register_load_state_dict_post_hook(WeakHook(self._after_loading)),
        ):
            site.cleanup.callback(handle.remove)

    def are_new(self) -> bool:
        """Whether training has yet to start from the model's weights, as after it loads some.

        A script that loads other weights for a while, and then the old ones, has changed nothing.
        """
        if self._before_load is None or not self._has_started:
            return not self._has_started
        return not torch.equal(self._before_load, self._checksum(LOCAL))

    def resume(self, *, has_started: bool) -> None:
        self._has_started = self._is_just_restored = has_started
        self._before_load = None

    def go_on(self) -> None:
        self._has_started, self._is_just_restored, self._before_load = True, False, None

    def start(self) -> None:
        """What was unsent belongs to other weights."""
        for slot in self._site.slots:
            slot.state[SHARED].copy_(slot.param.data)
            for key, tensor in slot.state.items():
                if key == "residual" or key.startswith(RELAY):
                    tensor.zero_()

    def line_up(self) -> None:
        """Ranks that loaded different files would never meet again, so rank 0's weights win."""
        group, checksum = self._site.channel.group, self._checksum(SHARED)
        extremes = torch.cat([checksum, -checksum])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        differ = (extremes.view(2, -1).sum(dim=0) != 0).tolist()
        for slot, differs in zip(self._site.slots, differ, strict=True):
            if differs:
                dist.broadcast(slot.flat(SHARED), group=group, group_src=0)
                slot.param.data.copy_(slot.state[SHARED])

    @contextmanager
    def shared(self) -> Iterator[None]:
        if self._is_showing_shared or self.are_new():
            yield
            return
        slots = self._site.slots
        own = [slot.param.data.clone() for slot in slots]
        self._is_showing_shared = True
        for slot, kept in zip(slots, own, strict=True):
            slot.state[LOCAL] = kept
            slot.param.data.copy_(slot.state[SHARED])
        try:
            yield
        finally:
            self._is_showing_shared = False
            for slot, kept in zip(slots, own, strict=True):
                slot.state[LOCAL] = slot.param.data.copy_(kept)

    def require_own(self, action: str) -> None:
        if self._is_showing_shared:
            raise UsageError(f"{action} cannot run within `with wire.synced():`; move it below")

    def _before_loading(self, *_: object) -> None:
        if self._before_load is None:
            self._before_load = self._checksum(LOCAL)
        if self._is_just_restored:
            self._restored = [slot.param.data.clone() for slot in self._site.slots]

    def _after_loading(self, *_: object) -> None:
        """A model that loads a checkpoint's shared weights after its wire keeps this rank's own."""
        restored, self._restored = self._restored, []
        pairs = list(zip(self._site.slots, restored, strict=False))
        if all(torch.equal(s.param, s.state[SHARED].to(s.param.dtype)) for s, _ in pairs):
            for slot, own in pairs:
                slot.param.data.copy_(own)

    def _checksum(self, key: str) -> Tensor:
        words = (slot.state[key].float().view(torch.int32) for slot in self._site.slots)
        # Widened only once summed, so that there is no copy twice the size.
        return torch.stack([each.sum(dtype=torch.int32) for each in words]).long()


@contextmanager
def editing(slot: Slot) -> Iterator[Tensor]:
    """The parameter as `read` gives it, to be changed in place."""
    flat = read(slot)
    yield flat
    if flat.data_ptr() != slot.param.data_ptr():
        slot.param.data.copy_(slot.shaped(flat))


def read(slot: Slot) -> Tensor:
    return slot.flatten(slot.param.data).float()
