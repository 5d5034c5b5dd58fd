"""The flags of `translate train`, under fairseq's names."""

import dataclasses
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from tyro.conf import Suppress, arg

from thinwire import UsageError
from thinwire.recipes.options import (
    MaybeFloat,
    MaybeInt,
    Training,
    require_between,
    require_positive,
    require_share,
)
from thinwire.recipes.translate import saved
from thinwire.recipes.translate.architectures import Architecture
from thinwire.recipes.translate.corpus import DataOptions
from thinwire.recipes.translate.curves import curve_of
from thinwire.recipes.translate.eras import ERAS, Era, Version
from thinwire.recipes.translate.optimizers import Optimizing
from thinwire.recipes.translate.rates import Rates, Scheduler
from thinwire.recipes.translate.reports import Reporting
from thinwire.recipes.translate.saving import Saving
from thinwire.recipes.translate.validation import Validating

_USUAL_TOKENS = 6000
# The shape is part of the run's identity, and the others have been put in their synonyms' place.
_UNNOTED = {"architecture", "defaults", "lrshrink", "stop_min_lr", "began_with"}
_UNNOTED |= {each.name for each in dataclasses.fields(Reporting)}
_File = Annotated[Path | None, arg(metavar="FILE")]


@dataclass(frozen=True, kw_only=True)
class TranslationTraining(Reporting, Saving, Validating, Optimizing, Rates, DataOptions, Training):
    """Train a convolutional translation model. It says which schedule it follows, and why."""

    run_dir: Annotated[Path, arg(aliases=["--save-dir"], metavar="DIR")] = Path("checkpoints")
    """Where the models, metrics and checkpoints go. A run that is there is resumed."""
    restore_file: Annotated[Path, arg(aliases=["--finetune-from-model"], metavar="FILE")] = Path(
        saved.LAST
    )
    """Any other name is a model, ours or fairseq's, whose weights a new run starts from."""
    reset_optimizer: bool = False
    """Begin a new run from the weights of the one in --save-dir, and in its epoch."""
    reset_lr_scheduler: bool = False
    """Forget that run's plateaus, so that the rate is --lr again."""
    reset_dataloader: bool = False
    """Count that run's epochs from 1 again."""
    encoder_embed_path: _File = None
    """Source embeddings to start from, in word2vec's text format."""
    decoder_embed_path: _File = None
    """Likewise for the target."""
    train_subset: str = "train"
    """The split to train on. Those named train1, train2 and so on are added to it."""
    upsample_primary: int = 1
    """Take the first of those so many times."""
    curriculum: int = 0
    """For so many epochs, take the batches from the shortest to the longest."""
    skip_remainder_batch: bool = False
    """Leave out an epoch's last update, if it is short."""
    max_tokens: MaybeInt = None
    """Limit on a batch's sentences times its longest one: by default 6,000."""
    max_sentences: Annotated[MaybeInt, arg(aliases=["--batch-size"])] = None
    """Limit on a batch's sentences."""
    update_freq: Annotated[str | None, arg(metavar="COUNT,...")] = None
    """As --accumulate, or one for each of the first epochs, of which the last then holds."""
    clip_norm: MaybeFloat = None
    """Limit on the gradient's norm: by default 25, or 0 (none) for 0.12. dgc clips each rank's."""
    dropout: float = 0.1
    """The share of activations to drop."""
    criterion: Literal["cross_entropy", "label_smoothed_cross_entropy"] | None = None
    """It follows from --label-smoothing, and need not be given."""
    label_smoothing: float = 0.0
    """The probability that is spread over the other words."""
    sentence_avg: bool = False
    """Divide the gradient by the number of sentences, and not of tokens."""
    cpu: bool = False
    """Do not use a GPU."""
    seed: int = 1
    """Fixes the initial weights, the order of the data and the dropout."""
    log_every: Annotated[int, arg(aliases=["--log-interval"])] = 20
    """Updates between records of the training metrics."""
    tee: Annotated[str, arg(metavar="0..3")] = "0"
    """Put the rank before each line of 1 stdout, 2 stderr or 3 both."""
    architecture: Architecture = field(default_factory=Architecture)
    began_with: Suppress[Version | None] = None
    """The defaults of the run that is resumed."""

    @property
    def model_file(self) -> Path:
        return self.run_dir / self.suffixed(saved.LAST if self.disable_validation else saved.BEST)

    @property
    def last_file(self) -> Path:
        return self.run_dir / self.suffixed(saved.LAST)

    @property
    def first_weights(self) -> Path | None:
        is_own = self.restore_file.resolve() == self.last_file.resolve()
        return None if is_own or self.restore_file == Path(saved.LAST) else self.restore_file

    @property
    def era(self) -> Era:
        return ERAS[self._choice_of_era()[0]]

    @property
    def batches_per_update(self) -> list[int]:
        given = self.accumulate if self.update_freq is None else self.update_freq
        counts = [each.strip() for each in str(given).strip("[]() ,").split(",")]
        if not all(re.fullmatch(r"[1-9][0-9]{0,8}", each) for each in counts):
            raise UsageError(f"--update-freq must be above 0, as in 4 or 1,2,4; got {given}")
        return [*map(int, counts)]

    @property
    def updates_between_validations(self) -> int | None:
        intervals = self.validate_interval_updates, self.save_interval_updates
        return min(filter(None, intervals), default=None)

    @property
    def scheduler(self) -> Scheduler | None:
        """Once resolved. Flags that plan each epoch's rate leave none to be chosen by plateaus."""
        is_planned = self.force_anneal or len(self.rates) > 1 or self.disable_validation
        return "fixed" if is_planned and not curve_of(self) else self.lr_scheduler

    def limits(self) -> list[str]:
        """Once resolved: what can end training."""
        names, least = ("max_epoch", "max_update", "patience", "stop_time_hours"), self.stop_min_lr
        given = {name.replace("_", "-"): getattr(self, name) for name in names}
        limits = [f"--{flag} {value:.12g}" for flag, value in given.items() if value > 0]
        falls = self.scheduler != "fixed" or self.force_anneal
        if least and least > 0 and (falls or min(self.rates) <= least):
            limits.append(f"a rate of {least:g} ({self.era.min_lr_flag})")
        return limits

    def require_a_final_score(self) -> None:
        if self.disable_validation:
            raise UsageError(
                "runs are compared by their validation; leave out --disable-validation"
            )
        if not self.resolved().limits():
            raise UsageError("these runs would never end; give --max-epoch or --max-update")

    def why_these_defaults(self) -> str:
        name, why = self._choice_of_era()
        others = " or ".join(each for each in ERAS if each != name)
        return f"the defaults are those of {self.era.name}, since {why}" + (
            "" if self.defaults else f"; --defaults {others} chooses others"
        )

    def resolved(self) -> Self:
        """With a value for each flag whose default depends on the era."""
        era, rates, counts = self.era, self.rates, self.batches_per_update
        floors = self.stop_min_lr, self._min_lr_to_stop, era.min_lr
        least = next(each for each in floors if each is not None)
        # A guess at the era is not enough to move the epoch that the flag names.
        delay = era.anneal_delay if self.defaults else 0
        is_limited = era.always_limits_tokens or self.max_sentences is None
        usual_tokens = _USUAL_TOKENS if is_limited else None
        changes: dict[str, Any] = {
            "defaults": self._choice_of_era()[0],
            "optimizer": self.optimizer or "nag",
            "lr": rates[0] if len(rates) == 1 else ",".join(map(str, rates)),
            "accumulate": counts[-1],
            "update_freq": ",".join(map(str, counts)) if counts[1:] else None,
            "lr_scheduler": self.lr_scheduler or era.lr_scheduler,
            "lr_shrink": self.lr_shrink if self.lrshrink is None else self.lrshrink,
            "force_anneal": self.force_anneal and self.force_anneal + delay,
            "stop_min_lr": least,
            "min_lr": self.min_lr if self.lr_scheduler == "cosine" else least,
            "clip_norm": era.clip_norm if self.clip_norm is None else self.clip_norm,
            "max_tokens": usual_tokens if self.max_tokens is None else self.max_tokens,
        }
        return dataclasses.replace(self, **changes)

    def noted_settings(self) -> dict[str, Any]:
        return {k: v for k, v in super().noted_settings().items() if k not in _UNNOTED}

    def check(self) -> None:
        super().check()
        self.architecture.shape()
        if self.balance:
            raise UsageError(
                "--balance does not work with translation, whose batches are made by their "
                "tokens and cannot be split"
            )
        require_positive(self, "max_tokens", "max_sentences")
        require_positive(self, "clip_norm", "curriculum", "force_anneal", or_zero=True)
        require_between("--upsample-primary", self.upsample_primary, 1, 1000)
        require_share(self, "dropout", "label_smoothing")
        (resolved := self.resolved()).check_rates()
        curve_of(resolved)
        resolved.check_optimizer(self.uses_dgc)
        self.check_saving()
        self.check_validation()
        self._check_combinations()

    def _check_combinations(self) -> None:
        if self.criterion == "cross_entropy" and self.label_smoothing:
            raise UsageError("--label-smoothing needs --criterion label_smoothed_cross_entropy")
        if self.lr_scheduler == "reduce_lr_on_plateau" and len(self.rates) > 1:
            raise UsageError("a list for --lr needs --lr-scheduler fixed")
        if self.disable_validation and (
            self.lr_scheduler == "reduce_lr_on_plateau"
            or max(self.patience, self.keep_best_checkpoints) > 0
        ):
            raise UsageError(
                "reduce_lr_on_plateau, --patience and --keep-best-checkpoints need validation"
            )
        every = self.updates_between_validations or 1
        if self.validate_interval_updates % every or self.save_interval_updates % every:
            raise UsageError(
                "one of --validate-interval-updates and --save-interval-updates must be a "
                "multiple of the other"
            )
        if (path := self.first_weights) and path.resolve().parent == self.run_dir.resolve():
            raise UsageError(f"the run would write over {path}; choose another --save-dir")

    @property
    def _min_lr_to_stop(self) -> float | None:
        return None if self.lr_scheduler == "cosine" and not self.max_lr else self.min_lr

    def _choice_of_era(self) -> tuple[Version, str]:
        """Later releases require --optimizer, which no earlier command for fconv has."""
        if self.defaults:
            return self.defaults, "--defaults says so"
        if self.began_with:
            return self.began_with, "this run began with them"
        signs: tuple[tuple[str, object, Version], ...] = (
            ("--lrshrink", self.lrshrink, "2017"),
            ("--min-lr", self._min_lr_to_stop, "2017"),
            ("--optimizer", self.optimizer, "0.12"),
        )
        for flag, value, era in signs:
            if value is not None:
                return era, f"{flag} is given"
        return "2017", "--optimizer is not given"
