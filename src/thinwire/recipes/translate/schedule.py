"""The learning rate and the end of training. Each change is told, with its reason."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from thinwire.recipes.loading import Epochs
from thinwire.recipes.translate.curves import curve_of
from thinwire.recipes.translate.options import TranslationTraining

_PLATEAUS = {"best": math.inf, "plateaus": 0, "waited": 0}
_PATIENCE = {"record": math.inf, "stale": 0}
_SAVED = {**_PLATEAUS, **_PATIENCE, "hours": 0, "updates": 0, "updates_before_epoch": 0}


class Annealing:
    """Scores are turned so that lower is better."""

    def __init__(
        self, options: TranslationTraining, epochs: Epochs, tell: Callable[[str], None]
    ) -> None:
        self._options, self._epochs, self._tell = options, epochs, tell
        self._rates, self._least = options.rates, options.stop_min_lr or 0.0
        self._kind, self._curve = options.scheduler, curve_of(options)
        self._sign = -1 if options.maximizes else 1
        self._is_first_step = True
        # The plateaus have their own best, since only a gain above --lr-threshold counts there.
        self._best, self._plateaus, self._waited = math.inf, 0, 0
        self._record, self._stale, self._hours = math.inf, 0, 0.0
        # Counted here, since earlier epochs may have had other ranks or another --update-freq.
        self._updates = self._updates_before_epoch = 0
        self._has_count = True
        self._reset: dict[str, float] = {}

    def reset(self, *, plateaus: bool) -> None:
        """Have --patience, and perhaps the plateaus, start again whatever a checkpoint says."""
        self._reset = _PATIENCE | (_PLATEAUS if plateaus else {})

    def rate(self, done: int) -> float:
        """Call it once for each update."""
        if not self._has_count:
            self._updates, self._has_count = done, True
        rate = self._with_warmup(math.floor(self._epochs.epochs_after(done)) + 1)
        if self._is_first_step and self._updates:
            self._tell(f"the rate is now {rate:.3g}")
        self._is_first_step = False
        self._updates += 1
        return rate

    def note(self, score: float) -> None:
        options, epoch, updates = self._options, self._epochs.finished, self._updates
        before, self._updates_before_epoch = self._after_warmup(epoch, updates), updates
        is_judged = updates > options.warmup and epoch % options.validate_interval == 0
        if self._curve:
            self._tell(f"after epoch {epoch} the rate is {self._with_warmup(epoch + 1):.3g}")
            return
        if self._kind == "reduce_lr_on_plateau" and is_judged:
            self._note_plateau(self._sign * score)
            why = f"{options.score_name} has not improved on {self._sign * self._best:.4f}"
        elif options.force_anneal and epoch + 1 >= options.force_anneal:
            why = f"--force-anneal shrinks it from epoch {options.force_anneal}"
        else:
            why = "--lr lists it"
        if (after := self._after_warmup(epoch + 1, updates)) != before:
            change = f"{'falls' if after < before else 'rises'} from {before:.3g} to {after:.3g}"
            self._tell(f"after epoch {epoch} the rate {change}, since {why}")

    def note_validation(self, step: int, epoch: int | None, score: float, seconds: float) -> None:
        """One that is there only because the run stops must not change what follows."""
        options, self._hours = self._options, seconds / 3600
        every = options.updates_between_validations
        is_planned = (epoch and epoch % options.validate_interval == 0) or (
            every and step % every == 0
        )
        if is_planned and step >= options.validate_after_updates:
            self._stale = 0 if self._sign * score < self._record else self._stale + 1
            self._record = min(self._record, self._sign * score)

    def is_over(self) -> bool:
        return bool(self._own_reasons())

    def why_over(self, step: int) -> str:
        options, reasons = self._options, self._own_reasons()
        if 0 < options.max_update <= step:
            reasons.append(f"it has reached --max-update {options.max_update}")
        if 0 < options.max_epoch <= self._epochs.finished:
            reasons.append(f"it has reached --max-epoch {options.max_epoch}")
        return ", and ".join(reasons)

    def describe(self) -> str:
        options, first = self._options, self._rates[0]
        if self._curve:
            course = self._curve.course
        elif self._kind == "reduce_lr_on_plateau":
            count = options.lr_patience + 1
            course = (
                f"the rate starts at {first:g}, and is multiplied by {options.lr_shrink:g} after "
                f"{f'{count} epochs in a row' if count > 1 else 'each epoch'} without a better "
                f"{options.score_name}"
            )
        else:
            course = f"the rate holds at {self._rates[-1]:g}"
            if earlier := ", ".join(f"{each:g}" for each in self._rates[:-1]):
                course += f" after an epoch at {'each of ' * (len(self._rates) > 2)}{earlier}"
            if options.force_anneal:
                course += (
                    f", and is multiplied by {options.lr_shrink:g} in each epoch from "
                    f"{options.force_anneal}"
                )
        warmup = f"after {options.warmup:,} updates of warm-up, " * bool(options.warmup)
        return f"schedule {self._kind}: {warmup}{course}. {self._limits()}"

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, f"_{name}") for name in _SAVED}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The first release saved only `best` and `plateaus`."""
        self._has_count = "updates" in state
        for name, value in {**_SAVED, "record": state["best"], **state, **self._reset}.items():
            setattr(self, f"_{name}", value)

    def _with_warmup(self, epoch: int) -> float:
        options, warmup, updates = self._options, self._options.warmup, self._updates
        peak = self._after_warmup(epoch, updates)
        if updates >= warmup:
            return peak
        if self._kind == "fixed":
            return peak * (updates + 1) / warmup
        if (first := options.warmup_init_lr) < 0:
            first = self._curve.start if self._curve else 0.0
        return first + (peak - first) * updates / warmup

    def _after_warmup(self, epoch: int, updates: int) -> float:
        options, rates = self._options, self._rates
        if self._curve:
            return self._curve.rate(max(updates, options.warmup))
        if self._kind == "reduce_lr_on_plateau":
            return rates[0] * options.lr_shrink**self._plateaus
        if options.force_anneal and epoch >= options.force_anneal:
            return rates[-1] * options.lr_shrink ** (epoch + 1 - options.force_anneal)
        return rates[min(epoch, len(rates)) - 1]

    def _note_plateau(self, score: float) -> None:
        margin = self._options.lr_threshold * abs(self._best) if self._best < math.inf else 0
        if score < self._best - margin:
            self._best, self._waited = score, 0
        elif self._waited < self._options.lr_patience:
            self._waited += 1
        else:
            self._plateaus, self._waited = self._plateaus + 1, 0

    def _own_reasons(self) -> list[str]:
        options, reasons = self._options, []
        # As in fairseq, an epoch is finished first.
        rate = self._after_warmup(self._epochs.finished + 1, self._updates_before_epoch)
        if self._least > 0 and rate <= self._least * (1 + 1e-9):
            flag = options.era.min_lr_flag
            reasons.append(f"the rate has fallen to {rate:.3g}, and {flag} is {self._least:g}")
        if 0 < options.patience <= self._stale:
            reasons.append(
                f"{options.score_name} has not improved on {self._sign * self._record:.4f} for "
                f"--patience {options.patience}"
            )
        if 0 < options.stop_time_hours <= self._hours:
            reasons.append(f"it has reached --stop-time-hours {options.stop_time_hours:g}")
        return reasons

    def _limits(self) -> str:
        if limits := self._options.limits():
            return f"Training ends at {' or '.join(limits)}"
        return "Training goes on until you stop it; --max-epoch or --patience would end it"
