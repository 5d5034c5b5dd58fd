"""A rank's own weights, beside the ones that all ranks share."""

import json
from collections.abc import Collection, Container, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from thinwire.errors import UsageError
from thinwire.sync.agreement import ask_everyone
from thinwire.sync.exchange import Site
from thinwire.sync.slots import RELAY, SHARED, Slot
from thinwire.sync.stepping import WeakHook
from thinwire.sync.updates.edits import Edits


class Weights:
    """It writes through `.data`, since a graph that is kept for later must not see a change."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._slots = {slot.param: slot for slot in site.slots}
        self.edits = Edits(site)
        self.are_apart = False
        """If not, as at first and after a flush, the model holds the only weights that count."""
        self._is_restored = False
        """Whether the wire has loaded its state since the last step."""
        self._before_loads: dict[Slot, list[int]] = {}
        """A checksum from before each `load_state_dict` since the last step."""
        self._restored: dict[Slot, Tensor] = {}
        self._edited_while_shown: set[Slot] = set()
        for slot in site.slots:
            slot.keep(SHARED)
            slot.state[SHARED].copy_(slot.param.data)
        assert site.ddp is not None
        for module in site.ddp.module.modules():
            if self._slots_of(module):
                for handle in (
                    module.register_load_state_dict_pre_hook(WeakHook(self._before_loading)),
                    module.register_load_state_dict_post_hook(WeakHook(self._after_loading)),
                ):
                    site.cleanup.callback(handle.remove)

    def are_new(self) -> bool:
        """Whether training has yet to start from the model's weights, as after it loads some.

        A script that loads other weights for a while, and then the old ones, has changed nothing.
        """
        return not self.are_apart or any(
            (len(earlier) == 1 and not self._is_restored) or earlier[0] != _checksum(slot.param)
            for slot, earlier in self._before_loads.items()
        )

    def edited(self) -> set[Slot]:
        """Those whose own weights count, and not the shared ones."""
        return self._edited_while_shown if self._are_showing_shared() else self.edits.present()

    def resume(self, *, are_apart: bool, edited: Collection[str]) -> None:
        self.edits.start_over(edited)
        self.are_apart, self._is_restored, self._before_loads = are_apart, True, {}

    def line_up(self) -> bool:
        """See that all ranks share the same weights. Return whether those are new."""
        are_new = self.are_new()
        must_ask = are_new or self._is_restored
        self.are_apart, self._is_restored, self._before_loads = True, False, {}
        if not must_ask:
            return False
        slots = self._site.slots
        sums = [[_checksum(slot.param), _checksum(slot.state[SHARED])] for slot in slots]
        answers = self._ask([are_new, sums])
        are_new = any(new for new, _ in answers)
        for number, slot in enumerate(slots):
            if are_new:
                _start_from_own(slot)
            # Ranks that loaded different files would never meet again, so rank 0's weights win.
            if len({theirs[number][not are_new] for _, theirs in answers}) > 1:
                dist.broadcast(slot.flat(SHARED), group=self._site.channel.group, group_src=0)
                slot.param.data.copy_(slot.state[SHARED])
        if are_new:
            self.edits.start_over()
        return are_new

    @contextmanager
    def shared(self) -> Iterator[None]:
        if self._are_showing_shared() or self.are_new():
            yield
            return
        own = {slot: slot.param.data.clone() for slot in self._site.slots}
        self._edited_while_shown = self.edits.present()
        for slot, kept in own.items():
            slot.set_aside = kept
            if slot not in self._edited_while_shown:
                slot.param.data.copy_(slot.state[SHARED])
        try:
            yield
        finally:
            for slot, kept in own.items():
                slot.set_aside = None
                slot.param.data.copy_(kept)

    def require_own(self, action: str) -> None:
        if self._are_showing_shared():
            raise UsageError(f"{action} cannot run within `with wire.synced():`; move it below")

    def _are_showing_shared(self) -> bool:
        return any(slot.set_aside is not None for slot in self._site.slots[:1])

    def _ask(self, own: object) -> list[tuple[bool, list[list[int]]]]:
        """Through the store, since only this rank may have loaded, and a collective would abort."""
        answers = ask_everyone(
            self._site.channel.group,
            json.dumps(own),
            "the weights to go on from",
            remedy="Call load_state_dict() on every rank or on none.",
        )
        return [json.loads(answer) for answer in answers]

    def _slots_of(self, module: nn.Module) -> list[Slot]:
        return [self._slots[p] for p in module.parameters(recurse=False) if p in self._slots]

    def _before_loading(self, module: nn.Module, *_: object) -> None:
        for slot in self._slots_of(module) if not self._are_showing_shared() else ():
            self._before_loads.setdefault(slot, []).append(_checksum(slot.param))
            if self._is_restored:
                self._restored[slot] = slot.param.data.clone()

    def _after_loading(self, module: nn.Module, *_: object) -> None:
        """A model that loads a checkpoint's shared weights after its wire keeps this rank's own."""
        for slot in self._slots_of(module):
            own = self._restored.pop(slot, None)
            if own is not None and (
                slot in self.edits.found()  # A checkpoint has one rank's own weights for these.
                or matches_shared(slot)
            ):
                slot.param.data.copy_(own)


def matches_shared(slot: Slot) -> bool:
    """As far as the parameter's own type can show."""
    return torch.equal(slot.param, slot.state[SHARED].to(slot.param.dtype))


def _start_from_own(slot: Slot) -> None:
    if not matches_shared(slot):
        for key, tensor in slot.state.items():
            if key == "residual" or key.startswith(RELAY):  # They belong to other weights.
                tensor.zero_()
    slot.state[SHARED].copy_(slot.param.data)


def _checksum(tensor: Tensor) -> int:
    return int(tensor.detach().float().view(torch.int32).sum(dtype=torch.int32))


@contextmanager
def editing(slot: Slot, floats: Container[torch.dtype] = ()) -> Iterator[Tensor]:
    """The parameter as `read` gives it, to be changed in place."""
    flat = read(slot, floats)
    yield flat
    if flat.data_ptr() != slot.param.data_ptr():
        slot.param.data.copy_(slot.shaped(flat))


def read(slot: Slot, floats: Container[torch.dtype] = ()) -> Tensor:
    """Flat, and in float32 unless it has one of these types."""
    flat = slot.flatten(slot.param.data)
    return flat if flat.dtype in floats else flat.float()
