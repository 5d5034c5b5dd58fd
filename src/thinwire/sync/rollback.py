"""Undo what a backward pass did to a method's state, if the script discards its gradients.

A GAN does that to its discriminator in every step, a script that meets a spike in the loss does it
once, and so does a dry run. What such a pass had not sent would otherwise leak into later steps.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from thinwire.sync.exchange import Site
from thinwire.sync.passes import Passes
from thinwire.sync.slots import Bucket, Slot
from thinwire.sync.stepping import Arguments, StepListener, closure_in, groups_in
from thinwire.sync.torch_internals import before_accumulation, for_each

Snapshot = dict[str, Tensor]


class Rollback(StepListener):
    """Holds a copy of each parameter's state from its exchange until an optimizer uses the result.

    On a GPU that is while the activations are gone. On the CPU the copies are kept for the next
    pass, since fresh memory costs more than the copying does.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._passes = Passes(site)
        self._snapshots: dict[Slot, Snapshot] = {}
        self._spares: dict[Slot, Snapshot] = {}
        self._delivered: list[Slot] = []
        """Those with a snapshot, once their pass is over."""
        self._has_looked = False
        """Whether this rank has begun a backward pass since the last exchange."""
        self._discards: bool | Tensor = False
        """Whether the script has discarded a pass. A GPU's answer is not read until a save."""
        for slot in site.slots:
            site.cleanup.callback(before_accumulation(slot.param, self.look_back).remove)
        self.listen()
        site.cleanup.callback(self.stop_listening)

    def remember(self, bucket: Bucket) -> None:
        """Passes that add up to one gradient share the snapshot from before the first."""
        # A rank that ran no pass has joined, and the others are using the results.
        if not self._has_looked or self._passes.accumulates_by_hand:
            self._release(bucket.grads)
            return
        copies, originals = list[Tensor](), list[Tensor]()
        for slot in bucket.grads:
            if slot.state and slot not in self._snapshots and slot not in self._passes.manual:
                spares = self._spares.pop(slot, {})
                self._snapshots[slot] = {
                    key: spares[key] if key in spares else torch.empty_like(tensor)
                    for key, tensor in slot.state.items()
                }
                copies += self._snapshots[slot].values()
                originals += slot.state.values()
        for_each("copy_", copies, originals)

    def note_exchange(self, buckets: Sequence[Bucket]) -> None:
        self._delivered, self._has_looked = list(self._snapshots), False
        results = {slot: grad for bucket in buckets for slot, grad in bucket.grads.items()}
        self._passes.note_results({s: results[s] for s in self._delivered if s in results})

    def look_back(self) -> None:
        """As the next backward pass begins, and before it adds to any gradient."""
        if self._has_looked:
            return
        self._has_looked = True
        if self._delivered:
            self._passes.note_unstepped(self._delivered)
            self._release(self._passes.manual)
            self._undo_if_cleared(self._delivered)

    def before_step(self, optimizer: Optimizer, arguments: Arguments) -> Arguments:
        if self._delivered and not closure_in(*arguments):
            held = groups_in(optimizer, self._delivered)
            self._passes.before_step(held)
            self._undo_if_cleared([slot for slot in held if slot.trained.grad is None])
            self._release(held)
        return arguments

    def after_step(self, optimizer: Optimizer) -> None:
        held = groups_in(optimizer, self._site.slots).keys()
        self._passes.note_step(held)
        self._release(held & self._delivered)

    def resume(self, state: Mapping[str, Any]) -> None:
        self._snapshots, self._spares, self._delivered = {}, {}, []
        self._discards = bool(state.get("discards_passes"))
        self._passes.accumulates_by_hand = bool(state.get("accumulates_by_hand"))

    def amend(self, state: dict[str, Any]) -> None:
        """Leave out of a saved state any pass that has been discarded, or that is likely to be.

        A GAN saves while its discriminator holds gradients that the next step will clear.
        """
        discards = bool(self._discards) or any(
            slot in self._passes.stepped and not slot.absent and _is_cleared(slot)
            for slot in self._delivered
        )
        state["discards_passes"] = discards
        state["accumulates_by_hand"] = self._passes.accumulates_by_hand
        for slot in self._delivered if discards else ():
            for key in slot.state.keys() & self._snapshots[slot].keys():
                state["tensors"][f"{key}/{slot.name}"] = self._snapshots[slot][key]

    @torch.no_grad()
    def _undo_if_cleared(self, slots: Sequence[Slot]) -> None:
        """Zeros are told from a gradient on the device, so that nothing waits for it."""
        grads = {slot: grad for slot in slots if (grad := slot.local_grad()) is not None}
        kept = self._passes.are_kept(grads)
        for slot in slots:
            is_kept = kept.get(slot)
            # `auto` may have switched methods since, and so hold other state.
            for key in slot.state.keys() & self._snapshots[slot].keys():
                tensor, earlier = slot.state[key], self._snapshots[slot][key]
                if is_kept is None:
                    tensor.copy_(earlier)
                else:
                    torch.where(is_kept, tensor, earlier, out=tensor)
            if not slot.absent:  # One that went unused has no gradient in a pass that counts.
                self._discards = True if is_kept is None else ~is_kept | self._discards
        self._release([slot for slot in slots if slot not in kept])

    def _release(self, slots: Iterable[Slot]) -> None:
        for slot in list(slots):
            snapshot = self._snapshots.pop(slot, None)
            if snapshot and slot.param.is_cpu and slot not in self._passes.manual:
                self._spares[slot] = snapshot
        self._delivered = [slot for slot in self._delivered if slot in self._snapshots]


def _is_cleared(slot: Slot) -> bool:
    return (grad := slot.local_grad()) is None or not grad.any()
