"""Compress an unedited script: notice its DDP models, optimizers and scaler as it makes them."""

import atexit
import functools
import multiprocessing.util
import os
import sys
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Adam, Optimizer

from thinwire.adapters import launcher_compression
from thinwire.basics.factories import also_import_from
from thinwire.basics.patching import call_after
from thinwire.errors import ThinwireError, UsageError
from thinwire.sync import torch_internals
from thinwire.sync.by_hand import advice
from thinwire.sync.by_hand.script import Call, held_by
from thinwire.sync.by_hand.watch import watch
from thinwire.sync.compress import attach_alone
from thinwire.sync.context import Training
from thinwire.sync.events import Arguments, Listener
from thinwire.sync.frontends.module import ModuleFrontend
from thinwire.sync.frontends.scalers import follow_scalers
from thinwire.sync.methods import METHODS
from thinwire.sync.methods.spec import families, parse_method
from thinwire.sync.optimizers import run_closure
from thinwire.sync.stats import Stats
from thinwire.sync.updates.dgc import is_sgd
from thinwire.sync.wire import Wire
from thinwire.terminal import in_bytes, report, say, show_warnings_as_messages
from thinwire.worker.agent_link import tell_agent
from thinwire.worker.job import ATTEMPT_VARIABLE
from thinwire.worker.keep_going.participant import Participant


class Discovery(Listener):
    """A model is compressed as it first trains, which leaves the script time to add a hook."""

    def __init__(self, spec: str) -> None:
        self._spec = spec
        # Ordered, so that of two optimizers for one parameter the newer counts.
        self._optimizers: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()
        self._training = Training(self._optimizers, discovered=True)
        self._seen: WeakSet[DistributedDataParallel] = WeakSet()
        self._compressed: WeakSet[DistributedDataParallel] = WeakSet()
        self._wires: WeakKeyDictionary[nn.Module, Wire] = WeakKeyDictionary()
        self._totals: list[tuple[str, Stats]] = []
        self._places: WeakKeyDictionary[Wire, int] = WeakKeyDictionary()
        """In `_totals`, which only rank 0 keeps."""
        self._has_spoken = False
        self._takes_steps_over = bool(families(spec) & {"dgc", "demo", "onebit-adam"})

    def install(self, started_in: Path) -> None:
        show_warnings_as_messages()
        if families(self._spec) - METHODS.keys():
            also_import_from(started_in)  # The script may have left it when its codec is needed.
        call_after(Optimizer, "__init__", self._optimizers.__setitem__)
        call_after(Optimizer, "__setstate__", self._optimizers.__setitem__)
        follow_scalers()
        # A rank with no batches joins the others' exchanges without ever running forward.
        call_after(DistributedDataParallel, "join_hook", lambda ddp, _: self._compress(ddp))
        watch.optimizers, watch.on_uncompressed = self._optimizers, self._advise
        watch.start()  # First, so that it speaks before `step_ended`.
        self.listen()
        self._refuse_later_hooks()
        if participant := Participant.current:
            participant.script.compress_wrapper = self._compress
        launcher_compression.compression = launcher_compression.Compression(
            self._spec, self._note_optimizer
        )
        atexit.register(self._summarise)
        os.register_at_fork(after_in_child=self._forget_totals)

    def _refuse_later_hooks(self) -> None:
        register = DistributedDataParallel.register_comm_hook

        @functools.wraps(register)
        def checked(ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
            if ddp in self._compressed:
                problem = "the script adds a communication hook to a model that --compress has"
                sys.exit(report(UsageError(f"{problem} taken over; drop one of the two")))
            register(ddp, *args, **kwargs)

        DistributedDataParallel.register_comm_hook = checked  # type: ignore[method-assign,assignment]

    def before_forward(self, ddp: DistributedDataParallel) -> None:
        if torch.is_grad_enabled():
            self._compress(ddp)

    def _compress(self, ddp: DistributedDataParallel) -> None:
        if ddp in self._seen:
            return
        self._seen.add(ddp)
        self._acknowledge()
        name, leads = type(ddp.module).__name__, ddp.process_group.rank() == 0
        if hook := torch_internals.existing_hook(ddp):
            watch.overlook(ddp.parameters())  # That hook may well all-reduce.
            say(
                f"--compress has NO EFFECT on {name}: it already has a communication hook "
                f"({hook}), and DDP allows only one. Remove that hook, or the flag.",
                "warning",
            )
            return
        try:
            wire = attach_alone(ddp, self._spec, self._training)
        except ThinwireError as error:
            sys.exit(report(error))
        self._compressed.add(ddp)
        earlier, self._wires[ddp.module] = self._wires.get(ddp.module), wire
        if earlier:  # Wrapped again, as after unfreezing layers.
            wire.inherit(earlier)
            if earlier in self._places:
                self._places[wire] = self._places[earlier]
        elif leads:
            keep = "give the model to thinwire.Checkpoints, or save wire.state_dict() on each rank"
            _announce(name, wire, keep=keep)
            self._add_total(name, wire)

    def after_attach(self, wire: Wire) -> None:
        """A script that compresses a plain module itself needs no flag."""
        if isinstance(wire.frontend, ModuleFrontend):
            self._acknowledge()
            if wire.frontend.members.rank == 0:
                name = type(wire.frontend.ddp.module).__name__
                if wire.stats().spec != str(parse_method(self._spec)):
                    self._give_way(name, wire)
                self._add_total(name, wire)

    def _advise(self, calls: list[Call], reduced: set[torch.Tensor]) -> None:
        self._acknowledge()
        if os.environ.get("LOCAL_RANK", "0") == "0":  # A spawned rank has learnt its own by now.
            held = held_by(*self._optimizers)
            say(advice.to_compress(calls, reduced, held, self._spec), "warning")

    def _give_way(self, name: str, wire: Wire) -> None:
        say(
            f"the script chooses {wire.stats().spec} for {name}, and that wins over "
            f"--compress {self._spec}",
            "warning",
        )

    def _note_optimizer(self, name: str, wire: Wire, is_scripts_choice: bool) -> None:
        """A front end has wrapped an optimizer."""
        self._acknowledge()
        if wire.frontend.members.rank:
            return
        if is_scripts_choice:
            self._give_way(name, wire)
        else:
            _announce(name, wire, keep="save optimizer.wire.state_dict() on each rank")
        self._add_total(name, wire)

    def _add_total(self, name: str, wire: Wire) -> None:
        self._places[wire] = len(self._totals)
        self._totals.append((name, wire.stats()))
        if multiprocessing.parent_process():  # One that was forked runs no exit handlers.
            multiprocessing.util.Finalize(None, self._summarise, exitpriority=0)

    def _forget_totals(self) -> None:
        self._totals.clear()
        self._places.clear()

    def _acknowledge(self) -> None:
        self._has_spoken = True
        tell_agent("found-ddp")

    def after_exchange(self, wire: Wire) -> None:
        if (place := self._places.get(wire)) is not None:
            self._totals[place] = self._totals[place][0], wire.stats()

    def before_step(self, optimizer: Optimizer, arguments: Arguments) -> Arguments:
        """A first forward pass inside a closure would otherwise hook the optimizer a step late."""
        is_taken = self._takes_steps_over and (is_sgd(optimizer) or isinstance(optimizer, Adam))
        return run_closure(*arguments) if is_taken else arguments

    def step_ended(self, optimizer: Optimizer) -> None:
        if not self._has_spoken and os.environ.get("LOCAL_RANK", "0") == "0":
            say(
                "an optimizer is stepping, but no DistributedDataParallel model has run, so "
                "--compress has NO EFFECT so far. For a plain module or HSDP, add "
                f"`thinwire.compress(model, {self._spec!r}, optimizer=optimizer)` before the "
                "training loop, in place of any averaging that the script does itself.",
                "warning",
            )
        self._has_spoken = True

    def _summarise(self) -> None:
        for name, stats in self._totals:
            if stats.steps:
                say(
                    f"{name}: {stats.steps:,} steps sent {in_bytes(stats.bytes_sent)} a rank, "
                    f"{stats.ratio:.1f}× fewer bytes than stock DDP"
                )
        self._forget_totals()


def _announce(name: str, wire: Wire, *, keep: str) -> None:
    stats = wire.stats()
    say(f"compressing {name} with {stats.spec}, on {stats.kernels} kernels")
    if wire.traits.keeps_weights_apart:
        say(
            f"under {stats.method}, ranks hold different weights between exchanges, so this script "
            "will evaluate and SAVE one rank's own weights, and not the shared ones. For those, "
            "save with thinwire.Checkpoints, or within `with wire.synced():`.",
            "warning",
        )
    # A quantiser's residual is one step's rounding error, and lockstep's is like a momentum.
    holds_backlog = wire.traits.holds_backlog or wire.traits.keeps_weights_apart
    if os.environ.get(ATTEMPT_VARIABLE, "0") != "0" and holds_backlog and not wire.is_restored:
        say(
            f"the restart DROPPED the residuals of {name}: gradients that had not been sent yet. "
            f"To keep them, {keep}.",
            "warning",
        )
