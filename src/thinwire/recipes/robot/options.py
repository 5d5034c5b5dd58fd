"""The flags of `robot train`, `trainer` and `samplers`. Reading them does not import torch."""

import dataclasses
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, Self

from tyro.conf import arg

from thinwire import Launch, UsageError
from thinwire.recipes.options import (
    MaybeFloat,
    MaybeInt,
    require_between,
    require_positive,
    require_seed,
)
from thinwire.recipes.robot.environment import PEG, PEG_CAMERA, TaskOptions
from thinwire.recipes.robot.settings import FOR_THE_PEG, Layers, require_in_range
from thinwire.recipes.robot.tutorial import Tutorial, read_tutorial

RUN_DIR = Path("runs/robot")
MAX_SAMPLERS = 256


@dataclass(frozen=True, kw_only=True)
class CommonOptions(TaskOptions):
    config: Annotated[Path | None, arg(metavar="FILE")] = None
    """The catalyst-rl tutorial's config.yml. Flags override it."""
    run_dir: Annotated[Path | None, arg(aliases=["--logdir"], metavar="DIR")] = None
    """For the model, metrics, buffer and logs: by default runs/robot. A run there is resumed."""
    db: Annotated[str | None, arg(metavar="URL")] = None
    """redis://[USER:PASSWORD@]HOST[:PORT][/DB]. By default, SQLite in the run folder."""
    prefix: Annotated[str | None, arg(metavar="NAME")] = None
    """Keeps runs on one Redis apart: by default, robot."""
    seed: MaybeInt = None
    """Fixes the first weights and the batches' draws: by default 0. Episodes always differ."""

    @property
    def folder(self) -> Path:
        return (self.run_dir or RUN_DIR).expanduser()

    @property
    def tutorial(self) -> Tutorial:
        return read_tutorial(self.config)

    @property
    def learns_the_task(self) -> bool:
        """From the trainer, whose flags may have changed the task that --config stands for."""
        return False

    def completed(self) -> Self:
        """With what --config sets in place of the flags that were not given."""
        tutorial = self.tutorial
        defaults = {
            "env": None if self.learns_the_task else tutorial.environment_class and PEG_CAMERA,
            **{name: getattr(tutorial, name) for name in ("run_dir", "prefix", "seed", "samplers")},
        }
        absent = {name: value for name, value in defaults.items() if getattr(self, name, 0) is None}
        whole = dataclasses.replace(self, **absent)
        whole.check()
        return whole

    def replacements(self) -> list[str]:
        """A line for each thing in --config that is done in another way."""
        tutorial, whole = self.tutorial, self.completed()
        store = "the Redis of --db" if self.db else f"SQLite in {whole.folder}"
        task = "the trainer's task" if self.learns_the_task else whole.environment()
        pairs = [(tutorial.database, store), (tutorial.environment_class, task)]
        lines = [f"{theirs} is replaced by {ours}" for theirs, ours in pairs if theirs]
        return [f"{self.config}: {line}" for line in lines + tutorial.remarks]

    def check(self) -> None:
        self.environment()
        require_seed(self.seed)
        if self.prefix is not None and not re.fullmatch(r"[\w.:-]{1,100}", self.prefix):
            raise UsageError("--prefix takes up to 100 letters, digits and the marks _.:-")


@dataclass(frozen=True, kw_only=True)
class SamplerOptions(CommonOptions):
    samplers: Annotated[MaybeInt, arg(aliases=["--train"])] = None
    """Processes, each with a simulator: by default 1."""
    sampler_timeout: Annotated[float | None, arg(metavar="SECONDS")] = None
    """Start a sampler again when one step takes this long. By default it is only reported."""

    def check(self) -> None:
        super().check()
        if self.samplers == 0 == self.tutorial.samplers:
            raise UsageError(
                f"{self.config} has args.train: 0, so no sampler would collect episodes. For "
                f"inference, run `thinwire robot evaluate --config {self.config}`"
            )
        require_between("--samplers", self.samplers, 1, MAX_SAMPLERS)
        if self.sampler_timeout is not None and not self.sampler_timeout >= 1:
            raise UsageError("--sampler-timeout must be 1 second or more")


@dataclass(frozen=True, kw_only=True)
class SamplersCommand(SamplerOptions):
    """Play episodes for a trainer, until it has finished. The task is by default the trainer's."""

    infer: Annotated[MaybeInt, arg(aliases=["--valid", "--vis"])] = None
    """As in catalyst-rl: with --train 0, only evaluate a policy."""
    resume: Annotated[Path | None, arg(metavar="PATH")] = None
    """That policy, as for `thinwire robot evaluate`."""

    @property
    def learns_the_task(self) -> bool:
        return not (self.env or self.env_options)

    @property
    def only_evaluates(self) -> bool:
        tutorial = self.tutorial
        collecting = tutorial.samplers if self.samplers is None else self.samplers
        return not collecting and (tutorial.evaluators if self.infer is None else self.infer) > 0

    def replacements(self) -> list[str]:
        advice = "--infer and --resume need --train 0; or run `thinwire robot evaluate` beside this"
        return super().replacements() + [advice] * bool(self.infer or self.resume)


@dataclass(frozen=True, kw_only=True)
class TrainerOptions(CommonOptions, Launch):
    """Train with TD3 on what samplers send. Flags left at None follow --config, or the task."""

    max_updates: MaybeInt = None
    """Stop after so many updates in all."""
    max_minutes: MaybeFloat = None
    """Stop after so long in all."""
    fresh: bool = False
    """Start again, and move any earlier run to previous-N/."""
    allow_new_data: bool = False
    """Resume although the task's files have changed, and move the earlier model to previous-N/."""
    keep: int = 3
    """How many of the newest checkpoints to keep."""
    queue_size: int = 16
    """Episodes that may wait in the database. Samplers pause while it is full."""
    hidden: Annotated[tuple[int, ...] | None, arg(metavar="UNITS ...")] = None
    """The layers of the actor, and of each critic."""
    history_len: MaybeInt = None
    """How many of the latest observations the policy sees: by default 1."""
    teacher: Literal["on", "off"] | None = None
    """Learn from the task's privileged state. By default on, if a task with images has one."""
    student_batch_size: MaybeInt = None
    """Images on which the policy imitates its teacher, in each update of each rank."""
    student_lr: MaybeFloat = None
    """Adam's rate for that."""
    batch_size: MaybeInt = None
    """Transitions in each rank's batch."""
    n_step: MaybeInt = None
    """Rewards that are added up before a critic's value takes over."""
    gamma: MaybeFloat = None
    """The discount."""
    actor_lr: MaybeFloat = None
    """Adam's rate for the actor."""
    critic_lr: MaybeFloat = None
    """And for the critics."""
    actor_delay: MaybeInt = None
    """Updates of the critics for each of the actor and the targets."""
    noise: MaybeFloat = None
    """Exploration in nine episodes of ten, for actions from -1 to 1."""
    buffer_size: MaybeInt = None
    """Frames that each machine's replay buffer holds."""
    min_transitions: MaybeInt = None
    """Collected with random actions, before the first update."""
    max_updates_per_sample: MaybeFloat = None
    """The trainer waits rather than draw more transitions than this for each one collected."""
    min_updates_per_sample: MaybeFloat = None
    """The samplers wait rather than let it draw fewer."""
    log_every: MaybeInt = None
    """Updates between records of the metrics."""
    save_every: MaybeInt = None
    """Updates between checkpoints. One is also saved each minute."""

    def given(self) -> dict[str, Any]:
        """The settings that the flags, --config and our own task make."""
        flags = {name: getattr(self, name) for name in _SETTINGS}
        if self.noise is not None:
            flags["exploration"] = ((self.noise, 0.9), (0.0, 0.1))
        tutorial = self.tutorial
        if self.teacher or tutorial.has_critics_on_pixels:
            flags["teacher"] = self.teacher == "on"
        own = FOR_THE_PEG if self.environment().id in (PEG, PEG_CAMERA) else {}
        configured = tutorial.for_a_student if self.teacher == "on" else tutorial.settings
        return own | configured | {k: v for k, v in flags.items() if v is not None}

    def replacements(self) -> list[str]:
        lines = super().replacements()
        if self.config and self.teacher == "on":
            lines.append(f"{self.config}: TD3's settings are replaced by the teacher's")
        elif self.tutorial.has_critics_on_pixels and not self.teacher:
            lines.append(f"{self.config}: its critics see only pixels. --teacher on is far quicker")
        return lines

    def check(self) -> None:
        super().check()
        if self.keep_going:
            refuse_keep_going()
        Launch.check(self)
        Layers(widths=self.hidden or ())
        for name, value in self.given().items():
            require_in_range(name, value, f"--{name.replace('_', '-')}")
        require_positive(self, "max_updates", "keep", "queue_size")
        if self.max_minutes != math.inf:
            require_positive(self, "max_minutes")
        require_between("--noise", self.noise, 0, 10)
        if self.machines[1] > 1 and not self.db:
            raise UsageError("a trainer on several machines needs --db redis://HOST")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(TrainerOptions, SamplerOptions):
    """Start a trainer and its samplers, and keep them going. Flags left at None follow the task."""


def refuse_keep_going() -> NoReturn:
    raise UsageError(
        "--keep-going does not work with the robot recipe, since each machine has a replay buffer "
        "of its own. Leave it out: samplers may come and go anyway, and trainers restart"
    )


_SETTINGS = (
    *("hidden", "batch_size", "n_step", "gamma", "actor_lr", "critic_lr", "actor_delay"),
    *("buffer_size", "min_transitions", "max_updates_per_sample", "min_updates_per_sample"),
    *("log_every", "save_every", "history_len", "student_batch_size", "student_lr"),
)
