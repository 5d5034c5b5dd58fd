"""The exchange that `auto` is: another one, which it replaces without losing what that holds."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from thinwire.errors import UsageError
from thinwire.sync.auto.chooser import Chooser
from thinwire.sync.auto.ladder import DENSE, RUNGS, Rung, sole_optimizer
from thinwire.sync.costs import Traffic
from thinwire.sync.exchange import Exchange, Site, Step
from thinwire.sync.pipeline import Pipeline, Stages
from thinwire.sync.sgd import is_sgd
from thinwire.sync.slots import Bucket
from thinwire.sync.stepping import WeakHook
from thinwire.sync.tamper import TamperCheck
from thinwire.sync.updates.apart import Apart
from thinwire.terminal import say

_BACKLOG = "backlog"
_STEPS_TO_CLEAR = 16
"""A sparse method's residual is worth hundreds of steps, and must not land in one."""


class Switching(Exchange):
    sets_results_aside = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.follows_steps = True
        self._chooser = Chooser(site) if site.slots and site.channel.size > 1 else None
        self._tamper = TamperCheck(site.slots, self._note_edits)
        self._watched: WeakSet[Optimizer] = WeakSet()
        self._backlog_steps = 0
        self._next: Rung | None = None
        self._install(DENSE, self._build(DENSE))
        site.cleanup.callback(lambda: self._inner.site.cleanup.close())

    def begin(self, step: Step) -> None:
        self._watch_optimizer()
        if self._chooser and (news := self._chooser.step(self._rung)):
            rung, reason = news
            if dist.get_rank() == 0:
                verb = "stays" if rung is self._rung else "switches to"
                say(f"auto {verb} {rung.name} at step {step.index}: {reason}")
            if isinstance(self._inner, Apart):
                self._next = rung  # These gradients belong to this rank's own weights.
            elif rung is not self._rung:
                self._switch(rung)
        self._inner.begin(step)
        self.collective = self._inner.collective

    def run(self, bucket: Bucket, step: Step) -> Stages:
        if self._chooser:
            self._chooser.laps.note_bucket()
            self._chooser.last_bucket = bucket.buffer.numel()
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
            for slot in self.site.slots:
                if not slot.idle:  # An unused parameter's waits for a step that uses it.
                    slot.state.pop(_BACKLOG, None)
        return self._inner.end(buckets, step)

    def deliver(self, bucket: Bucket, step: Step) -> None:
        for slot, grad in bucket.grads.items() if self._watched else ():
            self._tamper.record(slot, grad, step)
        self._inner.deliver(bucket, step)

    def traffic(self) -> Traffic:
        return self._inner.traffic()

    def synced(self) -> AbstractContextManager[None]:
        return self._inner.synced()

    def flush(self) -> None:
        self._inner.flush()

    def progress(self) -> dict[str, Any]:
        return {
            "chosen": self._rung.spec,
            "settled": bool(self._chooser and self._chooser.has_chosen),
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
        if self._chooser:
            self._chooser.start_over(has_chosen=progress["settled"])

    def _build(self, rung: Rung) -> Exchange:
        return rung.method._exchange(replace(self.site, cleanup=ExitStack()))

    def _install(self, rung: Rung, inner: Exchange) -> None:
        self._rung, self._inner, self.chosen = rung, inner, rung.spec
        self.collective = inner.collective
        self.keeps_gradients_local = inner.keeps_gradients_local
        self.keeps_weights_apart = inner.keeps_weights_apart
        if isinstance(inner, Apart):
            inner.after_each_step = WeakHook(self._reunite)

    def _switch(self, rung: Rung) -> None:
        owed = self._inner.retire()
        self._inner.site.cleanup.close()
        for slot in self.site.slots:
            slot.state = {key: kept for key, kept in slot.state.items() if key == _BACKLOG}
            if slot in owed:
                slot.keep(_BACKLOG)
                slot.flat(_BACKLOG).add_(owed.pop(slot))
        self._backlog_steps = _STEPS_TO_CLEAR
        self._install(rung, self._build(rung))

    def _reunite(self, optimizer: Optimizer) -> None:
        """Ranks that are to share gradients again need the same weights and the same moments."""
        if (rung := self._next) is None:
            return
        assert isinstance(self._inner, Apart)
        self._next = None
        self._inner.flush(exactly=True)
        for slot in self.site.slots:
            for _, moment in sorted(optimizer.state.get(slot.param, {}).items()):
                if torch.is_tensor(moment) and moment.is_floating_point() and moment.dim():
                    mean = moment.flatten().clone()
                    Pipeline.finish(self.site.channel.average(mean))
                    moment.copy_(mean.view(moment.shape))
        self._switch(rung)

    def _watch_optimizer(self) -> None:
        """A script that clips gradients would clip dgc's momentum."""
        if self._watched or self.site.ddp is None:
            return
        if (optimizer := sole_optimizer(self.site)) and is_sgd(optimizer):
            self._watched.add(optimizer)
            optimizer.register_step_pre_hook(WeakHook(self._look_for_edits))

    def _look_for_edits(self, *_: object) -> None:
        self._tamper.compare_all()

    def _note_edits(self) -> None:
        if self._chooser:
            self._chooser.edits_gradients = True
