"""The trainer's loop: take episodes, update, publish the actor, and save."""

import dataclasses
import functools
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

import thinwire
from thinwire import derive_seed
from thinwire.console import plain, redact, say
from thinwire.methods import family
from thinwire.recipes.files import MODEL, move_run_aside
from thinwire.recipes.model_files import save_model
from thinwire.recipes.resuming import RunState
from thinwire.recipes.robot import policy
from thinwire.recipes.robot.collector import Collector, Totals
from thinwire.recipes.robot.log import Log
from thinwire.recipes.robot.options import TrainerOptions
from thinwire.recipes.robot.settings import NETWORKS, settings_for
from thinwire.recipes.robot.student import TD3WithStudent
from thinwire.recipes.robot.task_files import task_files_of
from thinwire.recipes.robot.td3 import TD3
from thinwire.recipes.robot.waiting import PAUSE_SECONDS, WaitReporter

_ROUND_SECONDS = 0.25
"""Between two looks at the store, and at requests to stop."""
_ROUND_BYTES = 2**26
_SECONDS_BETWEEN_SAVES = 60
_NEVER = 2**62


class _Progress(RunState):
    updates = drawn = 0

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "updates": self.updates, "drawn": self.drawn}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        identity = {**state["identity"], "task": redact(state["identity"].get("task", ""))}
        if (teacher := identity.get("teacher", "False")) != self.identity["teacher"]:
            flag = f"--teacher {'on' if teacher == 'True' else 'off'}"
            raise thinwire.UsageError(f"it was trained with {flag}, so give that flag to resume it")
        super().load_state_dict({**state, "identity": identity})
        self.updates, self.drawn = state["updates"], state["drawn"]


class Trainer:
    def __init__(self, job: thinwire.Job, options: TrainerOptions) -> None:
        self._job, self._options, self._seed = job, options, options.seed or 0
        self._collector, environment = Collector(job, options), options.environment()
        self._spaces = spaces = self._collector.spaces()
        self._settings = settings = settings_for(spaces, options.given())
        torch.manual_seed(self._seed)
        algorithm = TD3WithStudent if settings.teacher else TD3
        self._td3, spec = algorithm(spaces, settings, job.device), options.compress or "dense"
        if job.world_size > 1 or options.compress:
            self._td3.share(spec)
        torch.manual_seed(derive_seed(self._seed, job.rank))
        self._replay = self._collector.open(spaces, settings.buffer_size)
        self._details = policy.details_of(environment, spaces, settings)
        networks = {name: str(getattr(settings, name)) for name in NETWORKS}
        identity = {"task": str(environment), "method": family(spec), **networks}
        files = task_files_of(environment)
        self._progress = _Progress(identity, files, options.folder, options.allow_new_data)
        self._losses: dict[str, list[Tensor]] = defaultdict(list)
        self._per_update = settings.batch_size * job.world_size

    def run(self) -> None:
        options, progress, td3 = self._options, self._progress, self._td3
        with ExitStack() as stack:
            saved = self._restore(stack)
            reached = self._limit_reached()
            progress.begin(self._job, is_over=bool(reached))
            td3.set_rates()
            log = self._job.on_rank_0(lambda: self._begin(stack))
            if progress.updates:
                self._publish()
            try:
                self._train(saved, log)
            except SystemExit:  # A request to stop, which has saved a checkpoint.
                self._save_model()
                raise
            self._job.on_rank_0(self._save_model)
        self._collector.finish()
        if self._job.rank == 0:
            model = options.folder / MODEL
            news = f"trained for {progress.seconds:.1f} s"
            if reached:
                news = f"this run had already reached {reached}, so raise that to train on"
            print(plain(f"{news}; the model is in {model}"))

    def _restore(self, stack: ExitStack) -> thinwire.Checkpoints:
        options, progress = self._options, self._progress
        checkpoints = functools.partial(
            thinwire.Checkpoints, options.folder, every=_NEVER, keep=options.keep, run=progress
        )
        saved = stack.enter_context(checkpoints(**self._td3.stateful()))
        try:
            progress.restore(saved)
        except thinwire.UsageError:
            # Tensors' shapes are compared first. The run's own record can name the setting.
            stack.close()
            with checkpoints() as record_alone:
                progress.restore(record_alone)
            raise
        return saved

    def _begin(self, stack: ExitStack) -> Log:
        options, done, ranks = self._options, self._progress.updates, self._job.world_size
        if done:
            kept = self._replay.index.transitions
            say(f"resuming from update {done:,} in {options.folder}, with {kept:,} transitions")
        elif (options.folder / MODEL).exists():  # Its checkpoints are gone.
            move_run_aside(options.folder)
        task = self._progress.identity["task"]
        place = f"{ranks} rank{'s' * (ranks > 1)} ({self._job.device.type})"
        print(plain(f"training on {task} with {place}, through {self._collector}"), flush=True)
        if self._settings.teacher:
            say(
                f"a teacher learns from privileged state of size {self._spaces.privileged}. The "
                "policy imitates it, and sees only the task's observations"
            )
        facts = {"task": task, "ranks": ranks, "seed": self._seed}
        learning = {
            k: None if v == math.inf else v for k, v in dataclasses.asdict(self._settings).items()
        }
        settings = facts | learning | {"compress": options.compress}
        return Log(stack.enter_context(thinwire.Metrics(options.folder, settings, done)), done)

    def _train(self, saved: thinwire.Checkpoints, log: Log | None) -> None:
        progress, settings, options = self._progress, self._settings, self._options
        waiting, totals = WaitReporter("the trainer"), self._collector.exchange(0)
        began, pace = time.monotonic() - progress.seconds, 1
        saved_at, saved_update, recorded = progress.seconds, progress.updates, progress.updates
        last, is_over = options.max_updates or _NEVER, self._is_over()
        while not is_over:
            # Ranks go by rank 0's clock, so that they decide alike.
            totals = self._collector.exchange(
                self._wanted(totals), [time.monotonic() - began, pace]
            )
            progress.seconds, pace = totals.from_rank_0
            if log:
                log.note(totals.outcomes)
            periods = (settings.log_every, settings.publish_every, settings.save_every)
            ends = (last - progress.updates, *(each - progress.updates % each for each in periods))
            if count := min(self._allowed(totals), pace, *ends):
                waiting.end()
                pace = self._update(count)
            elif log:
                waiting.pause("episodes", self._shortage(totals))
            else:
                time.sleep(PAUSE_SECONDS)

            done, is_over = progress.updates, self._is_over()
            if done > recorded and (done % settings.log_every == 0 or is_over):
                self._record(totals, log, is_last=is_over)
                recorded = done
            if count and done % settings.publish_every == 0:
                self._publish()
            is_late = progress.seconds - saved_at > _SECONDS_BETWEEN_SAVES
            if is_over or (done > saved_update and (is_late or done % settings.save_every == 0)):
                self._save(saved)
                saved_at, saved_update = progress.seconds, done
            saved.step(done)

    def _is_over(self) -> bool:
        return bool(self._limit_reached())

    def _limit_reached(self) -> str:
        progress, options = self._progress, self._options
        if progress.seconds >= (options.max_minutes or math.inf) * 60:
            return f"--max-minutes {options.max_minutes:g}"
        if progress.updates >= (options.max_updates or _NEVER):
            return f"--max-updates {options.max_updates}"
        return ""

    def _wanted(self, totals: Totals) -> float:
        """Transitions to take now. The rest stay in the queue, which holds the samplers back."""
        if totals.is_anywhere_empty:  # The others' episodes must not block that machine's.
            return max(self._settings.min_transitions - totals.transitions, 1)
        settings, drawn = self._settings, self._progress.drawn + self._per_update
        ratio = min(settings.min_updates_per_sample, settings.max_updates_per_sample)
        needed = settings.min_transitions + (drawn / ratio if ratio else math.inf)
        return needed - totals.transitions

    def _allowed(self, totals: Totals) -> int:
        if totals.is_anywhere_empty or totals.transitions < self._settings.min_transitions:
            return 0
        spare = self._settings.max_updates_per_sample * totals.transitions - self._progress.drawn
        return int(min(max(spare, 0), _NEVER) // self._per_update)

    def _shortage(self, totals: Totals) -> str:
        first = self._settings.min_transitions
        have = f" on {self._collector}: it has {totals.transitions:,} transitions"
        if totals.is_anywhere_empty or totals.transitions < first:
            return f"{have}, and starts at {first:,}. Are samplers running?"
        return f"{have}, and may draw each only {self._settings.max_updates_per_sample:g} times"

    def _update(self, count: int) -> int:
        """It returns how many updates would make a good round."""
        progress, started = self._progress, time.monotonic()
        rng = np.random.default_rng(derive_seed(self._seed, self._job.rank, progress.updates))
        numbers = range(progress.updates + 1, progress.updates + count + 1)
        for losses in self._td3.updates(self._replay, numbers, rng):
            progress.updates += 1
            for name, loss in losses.items():
                self._losses[name].append(loss)
        progress.drawn += count * self._per_update
        in_time = count * _ROUND_SECONDS / (time.monotonic() - started)
        return max(int(min(in_time, _ROUND_BYTES / self._td3.bytes_per_update)), 1)

    def _record(self, totals: Totals, log: Log | None, *, is_last: bool) -> None:
        own = {name: torch.stack(each).mean().item() for name, each in self._losses.items()}
        self._losses.clear()
        everyone = self._job.gather(own)
        values = {name: sum(each[name] for each in everyone) / len(everyone) for name in own}
        if log:
            values |= {"replay/episodes": totals.episodes, "replay/transitions": totals.transitions}
            values |= {"time/training": self._progress.seconds, **self._td3.traffic()}
            log.record(self._progress.updates, values, is_last=is_last)

    def _require_finite(self) -> None:
        if not all(self._job.gather(self._td3.is_finite())):
            raise thinwire.ThinwireError(
                f"the weights are not finite at update {self._progress.updates:,}; lower "
                "the learning rates, such as --critic-lr, or scale the task's rewards down"
            )

    def _publish(self) -> None:
        self._require_finite()
        if publisher := self._collector.publisher:
            settings = self._settings
            sampling = {"exploration": settings.exploration, "fetch_every": settings.fetch_every}
            with self._td3.policy() as actor:
                weights = {name: each.cpu().numpy() for name, each in actor.state_dict().items()}
                publisher.offer(weights, self._progress.updates, self._details | sampling)

    def _save(self, saved: thinwire.Checkpoints) -> None:
        self._require_finite()
        saved.save(self._progress.updates)
        self._job.on_rank_0(self._save_model)

    def _save_model(self) -> None:
        if self._job.rank == 0:
            with self._td3.policy() as actor:
                save_model(self._options.folder, actor, policy.RECIPE, self._details)
