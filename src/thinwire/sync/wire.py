"""`Wire`: the handle on one compressed model."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from thinwire.errors import warn
from thinwire.kernels import kernels_for
from thinwire.sync import limits, registry, torch_internals
from thinwire.sync.agreement import require_agreement
from thinwire.sync.carryover import Carryover
from thinwire.sync.channel import average_cost
from thinwire.sync.driver import Driver
from thinwire.sync.exchange import Site, Training
from thinwire.sync.hook import Hook
from thinwire.sync.host import DdpHost, Host
from thinwire.sync.machines import channel_for
from thinwire.sync.options import Method
from thinwire.sync.overwrites import Overwrites
from thinwire.sync.rollback import Rollback
from thinwire.sync.scalers import follow_scalers, scaler_in_use
from thinwire.sync.spec import family
from thinwire.sync.state import export_state, import_state, remove_loss_scale, reshard_state
from thinwire.sync.stats import Stats
from thinwire.sync.updates.apart import Apart
from thinwire.sync.updates.bypass import Bypass
from thinwire.sync.updates.local import Local


class Wire:
    """The compressed exchange of one model, as returned by `thinwire.compress()`."""

    def __init__(
        self, host: DistributedDataParallel | Host, method: Method, training: Training
    ) -> None:
        self._host = host = host if isinstance(host, Host) else DdpHost(host)
        slots = host.slots
        channel, kernels = channel_for(host.group), kernels_for(host.device)
        self._site = Site(slots, channel, kernels, training, ddp=host.ddp, beside=host.beside)
        self._exchange = method._exchange(self._site)
        self._rollback: Rollback | None = None
        self._overwrites: Overwrites | None = None
        self._stats = Stats(
            method=method.name,
            spec=str(method),
            kernels=self._site.kernels.NAME,
            collective=self._exchange.collective,
        )
        self._dense_cost = int(average_cost(sum(s.param.nbytes for s in slots), host.group.size()))
        self._has_stepped = self._is_restored = self._may_hold_scaled_state = False
        self._warned: set[str] = set()
        self._on_step: Callable[[Stats], None] = lambda _: None

    def stats(self) -> Stats:
        """What this rank has sent so far."""
        # Methods that act on updates send after the backward pass, which has been counted.
        sent = self._stats.bytes_sent + int(self._site.channel.bytes_sent)
        chosen = self._exchange.chosen
        method = family(chosen) if chosen else self._stats.method
        return dataclasses.replace(self._stats, method=method, chosen=chosen, bytes_sent=sent)

    def state_dict(self) -> dict[str, Any]:
        """This rank's unsent gradients and counters. As in torch, the tensors are not copies."""
        state = export_state(self._exchange, self.stats())
        if self._rollback:
            self._rollback.amend(state)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict()` returned on this rank. A refused state changes nothing."""
        self._stats = import_state(self._exchange, self._stats, state, self._host.frozen)
        self._site.channel.take_count()
        self._is_restored = True
        if self._rollback:
            self._rollback.resume(state)
            self._may_hold_scaled_state = state["format"] == 1
        if self._overwrites:
            self._overwrites.forget()

    @contextmanager
    def synced(self) -> Iterator[None]:
        """Hold the weights that all ranks share, to evaluate or export. Never communicates.

        Methods that exchange gradients keep those weights in the model at all times.
        """
        with self._exchange.synced():
            yield

    def flush(self) -> None:
        """Exchange now, and leave every rank with the same weights. Call it on every rank.

        Methods that exchange gradients do so in each backward pass, so they have nothing to do.
        """
        self._exchange.flush()

    def _install(self, ddp: DistributedDataParallel) -> None:
        partial = ddp.find_unused_parameters or ddp.static_graph
        driver = self._driver(may_leave_parameters_out=partial)
        hook = Hook(driver, may_leave_parameters_out=partial)
        if ddp.static_graph:
            ddp.register_forward_pre_hook(limits.refuse_early_no_sync)
        shares_machine = self._site.channel.size < self._site.channel.group.size()
        if isinstance(self._exchange, Apart) and self._site.slots:
            self._bypass = None if ddp.static_graph or shares_machine else Bypass(ddp, driver)
        torch_internals.register_hook(ddp, hook.compress_bucket)
        weakref.finalize(ddp, self._close)
        registry.register(self)

    def _driver(self, *, may_leave_parameters_out: bool = False, **scales: float) -> Driver:
        site, exchange = self._site, self._exchange
        follow_scalers()
        has_state = any(slot.state for slot in site.slots)
        feeds_back = exchange.sets_results_aside or (has_state and not isinstance(exchange, Local))
        # DDP keeps an unused parameter's `.grad` whole, so none of it may enter a residual.
        sets_aside = exchange.sets_results_aside or (feeds_back and may_leave_parameters_out)
        if feeds_back:
            self._rollback = Rollback(site)
        if has_state and not exchange.sends_every_entry and not exchange.keeps_weights_apart:
            self._overwrites = Overwrites(site)
        return Driver(
            exchange,
            self._begin_step,
            self._end_step,
            carryover=Carryover(site) if sets_aside else None,
            rollback=self._rollback,
            overwrites=self._overwrites,
            **scales,
        )

    def _inherit(self, earlier: "Wire") -> None:
        """Take over the counters, and the state of the parameters that both wires have."""
        states = {slot.param: slot.state for slot in earlier._site.slots}
        saved = earlier.state_dict()
        with self._exchange.expecting(saved["progress"], saved["tensors"].keys()):
            self._stats = earlier.stats()
        for slot in self._site.slots:
            for key, tensor in states.get(slot.param, {}).items():
                if key in slot.state and slot.state[key].shape == tensor.shape:
                    slot.state[key].copy_(tensor)
        self._exchange.resume(saved["progress"])
        earlier._exchange.retire()
        self._is_restored = earlier._is_restored

    def _resharded(self, states: Iterator[Mapping[str, Any]], ranks: int) -> dict[str, Any]:
        return reshard_state(self._site, self._stats, states, ranks)

    def _close(self) -> None:
        self._site.cleanup.close()

    def _begin_step(self) -> int:
        limits.refuse_graph_capture(self._host.device)
        self._host.check_step()
        if self._exchange.follows_steps and not self._has_stepped:
            require_agreement(
                self._site.channel.group,
                "the step, which the method follows",
                f"at step {self._stats.steps}",
                remedy="Call wire.load_state_dict() on every rank or on none.",
            )
        training, scaler = self._site.training, scaler_in_use()
        if self._may_hold_scaled_state and scaler and not (training.scaler or training.discovered):
            remove_loss_scale(self._site, scaler.get_scale())
        self._has_stepped, self._may_hold_scaled_state = True, False
        return self._stats.steps

    def _end_step(self) -> None:
        stats, payload = self._stats, self._site.channel.take_count()
        buffers = self._host.buffer_bytes()
        self._stats = dataclasses.replace(
            stats,
            collective=self._exchange.collective,
            steps=stats.steps + 1,
            all_reduce_steps=stats.all_reduce_steps + (self._exchange.collective == "all-reduce"),
            bytes_sent=stats.bytes_sent + payload + buffers,
            buffer_bytes=stats.buffer_bytes + buffers,
            dense_bytes=stats.dense_bytes + self._dense_cost + buffers,
        )
        self._on_step(self.stats())
        if buffers and self._exchange.keeps_gradients_local:
            payload = int(self._exchange.traffic().payload)
        if 2 * buffers > payload:
            self._warn_once(
                "buffers",
                f"DDP broadcasts {buffers:,} bytes of buffers every step, uncompressed, beside "
                f"{payload:,} bytes of payloads. If they are constants or batch-norm statistics, "
                f"wrap the model with {torch_internals.BUFFER_SYNC_ARGUMENT}=False.",
            )
        if thawed := [name for name, param in self._host.frozen.items() if param.requires_grad]:
            self._warn_once(
                "thawed",
                f"{thawed[0]} was frozen when {self._host.wrapping}, so its gradient is never "
                "exchanged and ranks will drift apart. After unfreezing, "
                f"{self._host.after_unfreezing}.",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)
