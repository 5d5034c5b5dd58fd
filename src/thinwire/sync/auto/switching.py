"""The exchange that `auto` is: another one, which it replaces without losing what that holds."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from thinwire.errors import UsageError
from thinwire.sync.auto.chooser import Chooser
from thinwire.sync.auto.ladder import DENSE, RUNGS, Rung
from thinwire.sync.channel import Channel
from thinwire.sync.costs import Traffic
from thinwire.sync.exchange import Exchange, Site, Step
from thinwire.sync.pipeline import Pipeline, Stages
from thinwire.sync.slots import Bucket
from thinwire.sync.stepping import StepListener, groups_in
from thinwire.sync.updates.apart import Apart
from thinwire.terminal import say

_BACKLOG = "backlog"
_STEPS_TO_CLEAR = 16
"""A sparse method's residual is worth hundreds of steps, and must not land in one."""


class Switching(Exchange, StepListener):
    sets_results_aside = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.follows_steps = True
        self._chooser = Chooser(site)
        self._is_restored = False
        self._backlog_steps = 0
        self._next: Rung | None = None
        """What follows a checkpoint's `thin`, once this pass is done with its own weights."""
        self._install(DENSE, self._build(DENSE))
        site.cleanup.callback(lambda: self._inner.site.cleanup.close())
        self.listen()

    def begin(self, step: Step) -> None:
        if self._is_restored and self.site.device.type == "cuda":
            # It was made on the script's stream, and a switch may free it while this one reads it.
            for tensor in (each for slot in self.site.slots for each in slot.state.values()):
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
        self._is_restored = False
        if news := self._chooser.step(self._rung):
            rung, reason = news
            if not any(
                group.rank() for group in (self.site.channel.group, self.site.beside) if group
            ):
                verb = "stays" if rung is self._rung else "switches to"
                say(f"auto {verb} {rung.spec} at step {step.index}: {reason}")
            if rung is not self._rung and isinstance(self._inner, Apart):
                self._next = rung
                return
            if rung is not self._rung:
                self._switch(rung)
        self._inner.begin(step)
        self.collective = self._inner.collective

    def run(self, bucket: Bucket, step: Step) -> Stages:
        self._chooser.note_bucket(bucket.buffer.numel())
        for slot, grad in bucket.grads.items():
            if _BACKLOG in slot.state and not slot.idle:
                share = slot.flat(_BACKLOG) / self._backlog_steps
                slot.flat(_BACKLOG).sub_(share)
                grad.add_(share.mul_(step.loss_scale))
        return self._inner.run(bucket, step)

    def end(self, buckets: list[Bucket], step: Step) -> Stages:
        if self._backlog_steps > 1:
            self._backlog_steps -= 1
        else:
            for slot in (slot for bucket in buckets for slot in bucket.grads):
                if not slot.idle:  # An unused parameter's waits for a step that uses it.
                    slot.state.pop(_BACKLOG, None)
        rung, self._next = self._next, None
        return self._reunite(buckets, rung) if rung else self._inner.end(buckets, step)

    def deliver(self, bucket: Bucket, step: Step) -> None:
        self._inner.deliver(bucket, step)

    def traffic(self) -> Traffic:
        return self._inner.traffic()

    def synced(self) -> AbstractContextManager[None]:
        return self._inner.synced()

    def flush(self) -> None:
        self._inner.flush()

    def retire(self) -> None:
        self._inner.retire()

    def progress(self) -> dict[str, Any]:
        return {
            "chosen": self._rung.spec,
            "settled": self._chooser.has_chosen,
            "backlog_steps": self._backlog_steps,
            "inner": self._inner.progress(),
        }

    @contextmanager
    def expecting(self, progress: Mapping[str, Any], keys: Collection[str]) -> Iterator[None]:
        if not (rung := RUNGS.get(str(progress.get("chosen")))):
            raise UsageError(
                f"in the state, auto has chosen {progress.get('chosen')!r}, which this thinwire "
                "does not offer; upgrade thinwire"
            )
        earlier = {slot: slot.state for slot in self.site.slots}
        for slot in earlier:
            slot.state = {}
            if f"{_BACKLOG}/{slot.name}" in keys:
                slot.keep(_BACKLOG)
        try:
            inner = self._build(rung)
            yield
        except BaseException:
            for slot, state in earlier.items():
                slot.state = state
            raise
        self._inner.retire()
        self._inner.site.cleanup.close()
        self._install(rung, inner)

    def resume(self, progress: Mapping[str, Any]) -> None:
        self._backlog_steps, self._next = progress["backlog_steps"], None
        self._inner.resume(progress["inner"])
        self._is_restored = bool(self.site.slots)
        self._chooser.start_over(has_chosen=progress["settled"])

    def _build(self, rung: Rung) -> Exchange:
        return rung.method._exchange(replace(self.site, cleanup=ExitStack()))

    def _install(self, rung: Rung, inner: Exchange) -> None:
        self._rung, self._inner, self.chosen = rung, inner, rung.spec
        self.collective = inner.collective
        self.keeps_gradients_local = inner.keeps_gradients_local
        self.keeps_weights_apart = inner.keeps_weights_apart

    def _switch(self, rung: Rung) -> None:
        owed = self._inner.owed()
        self._inner.retire()
        self._inner.site.cleanup.close()
        for slot in self.site.slots:
            slot.state = {key: kept for key, kept in slot.state.items() if key == _BACKLOG}
            if slot in owed:
                slot.keep(_BACKLOG)
                slot.flat(_BACKLOG).add_(owed.pop(slot))
        self._backlog_steps = _STEPS_TO_CLEAR
        self._install(rung, self._build(rung))

    def _reunite(self, buckets: list[Bucket], rung: Rung) -> Stages:
        """Ranks that are to share gradients again need the same weights and the same moments."""
        assert isinstance(self._inner, Apart)
        self._inner.flush(exactly=True)
        for optimizer, _, slot in self.site.memberships():
            _share_moments(optimizer.state.get(slot.param, {}), self.site.channel)
        self._switch(rung)
        for bucket in buckets:
            for slot, grad in bucket.grads.items():
                if slot.carried is not None:  # An earlier pass's, which is this rank's own too.
                    grad += slot.carried
                    slot.carried = None
            yield from self.site.channel.average(bucket.buffer)

    def after_step(self, optimizer: Optimizer) -> None:
        if groups_in(optimizer, self.site.slots):
            self._chooser.note_optimizer(optimizer)


def _share_moments(state: Mapping[str, Any], channel: Channel) -> None:
    moments = [each for _, each in sorted(state.items()) if torch.is_tensor(each) and each.dim()]
    for moment in moments:
        flat = moment.flatten().clone()
        if all(each.is_floating_point() for each in moments):
            Pipeline.finish(channel.average(flat))
        else:  # Codes, as in an 8-bit Adam, have no mean.
            dist.broadcast(flat, group=channel.group, group_src=0)
        moment.copy_(flat.view(moment.shape))
