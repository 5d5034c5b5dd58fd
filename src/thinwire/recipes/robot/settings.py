"""What TD3 is set to, and its presets."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from thinwire import UsageError
from thinwire.recipes.options import require_between
from thinwire.recipes.robot.spaces import Spaces

MAX_WIDTH, MAX_DEPTH = 8192, 16
ACTIVATIONS = ("ReLU", "ReLU6", "LeakyReLU", "ELU", "SELU", "CELU")
"""None of them ever falls, so each gives the same result after a max-pool as before it."""


def without_defaults(record: Any) -> dict[str, Any]:
    """A dataclass's fields that say something."""
    values = {field: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {field.name: value for field, value in values.items() if value != field.default}


@dataclass(frozen=True, kw_only=True)
class Layers:
    widths: tuple[int, ...] = ()
    bias: bool = True
    norm: bool = False
    dropout: bool = False
    groups: bool = False
    """Of convolutions: the first has a group for each frame of the history, and the rest four."""
    activation: str = "ReLU"

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"the activation is {self.activation!r}")
        widths = self.widths
        if len(widths) > MAX_DEPTH or not all(0 < width <= MAX_WIDTH for width in widths):
            raise UsageError(
                f"a network has up to {MAX_DEPTH} layers, of 1 to {MAX_WIDTH} units; got {widths}"
            )

    def __str__(self) -> str:
        """Checkpoints compare this text, so the rarer choices appear only where they are made."""
        common = {"widths": self.widths, "bias": self.bias, "norm": self.norm}
        shown = (f"{name}={value!r}" for name, value in (common | without_defaults(self)).items())
        return f"Layers({', '.join(shown)})"

    @classmethod
    def of(cls, data: Any) -> "Layers":
        return cls(**{**data, "widths": tuple(data.get("widths", ()))})


_CONVOLUTIONS = Layers(widths=(16, 32, 32, 32, 16), norm=True)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The defaults are for observations without images."""

    actor_image: Layers = _CONVOLUTIONS
    actor_main: Layers = Layers(widths=(256, 256))
    critic_image: Layers = _CONVOLUTIONS
    critic_action: Layers = Layers()
    critic_main: Layers = Layers(widths=(256, 256))
    critics: int = 2
    history_len: int = 1
    teacher: bool = False
    """Whether TD3 learns from privileged state, for a student to imitate."""
    student_batch_size: int = 16
    student_lr: float = 5e-4
    n_step: int = 3
    gamma: float = 0.98
    actor_tau: float = 0.01
    critic_tau: float = 0.01
    target_noise: float = 0.1
    target_noise_clip: float = 0.5
    huber_delta: float = math.inf
    actor_lr: float = 3e-4
    critic_lr: float = 1e-3
    actor_clip: float = 0.0
    critic_clip: float = 0.0
    """On each entry of the gradient, or 0 for none."""
    actor_delay: int = 1
    target_period: int = 1
    batch_size: int = 128
    buffer_size: int = 1_000_000
    min_transitions: int = 2000
    max_updates_per_sample: float = 32
    min_updates_per_sample: float = 8
    log_every: int = 250
    publish_every: int = 250
    save_every: int = 12_500
    fetch_every: int = 1
    exploration: tuple[tuple[float, float], ...] = ((0.1, 0.9), (0.0, 0.1))
    """Pairs of a noise, and the share of episodes that have it."""


FOR_IMAGES = Settings(
    actor_main=Layers(widths=(256, 256), bias=False),
    critic_action=Layers(widths=(64, 64), bias=False),
    critic_main=Layers(widths=(256, 256), bias=False),
    huber_delta=1.0,
    critic_lr=3e-4,
    actor_clip=1.0,
    batch_size=16,
    buffer_size=100_000,
    min_updates_per_sample=2,
)
WITH_A_TEACHER = Settings(teacher=True, buffer_size=FOR_IMAGES.buffer_size)
FOR_THE_PEG = {
    # Its reward is for progress, so under a gamma near 1 a slow way earns as much as a quick one.
    "gamma": 0.9,
    "exploration": ((0.2, 0.9), (0.0, 0.1)),
}
NETWORKS = (
    *("actor_image", "actor_main", "critic_image", "critic_action", "critic_main"),
    *("critics", "history_len", "teacher"),
)

_ANY_COUNT = (1, 10**12)
_RANGES = {
    **dict.fromkeys(("gamma", "actor_tau", "critic_tau", "actor_lr", "critic_lr"), (0, 1)),
    **dict.fromkeys(("batch_size", "student_batch_size"), (1, 2**16)),
    "student_lr": (0, 1),
    "history_len": (1, 64),
    **dict.fromkeys(("target_noise", "target_noise_clip", "actor_clip", "critic_clip"), (0, 1e9)),
    **dict.fromkeys(("actor_delay", "target_period", "min_transitions"), _ANY_COUNT),
    **dict.fromkeys(("log_every", "publish_every", "save_every", "fetch_every"), _ANY_COUNT),
    "critics": (1, 16),
    "n_step": (1, 1000),
    "huber_delta": (1e-9, math.inf),
    "buffer_size": (100, 10**9),
    "max_updates_per_sample": (1e-3, math.inf),
    "min_updates_per_sample": (0, 1e9),
}


def require_in_range(name: str, value: Any, label: str) -> None:
    if name in _RANGES:
        require_between(label, value, *_RANGES[name])


def settings_for(spaces: Spaces, given: Mapping[str, Any]) -> Settings:
    given = dict(given)
    hidden = given.pop("hidden", None)
    preset = FOR_IMAGES if spaces.image else Settings()
    if spaces.privileged and given.get("teacher", True):
        preset = WITH_A_TEACHER
    elif given.get("teacher"):
        raise UsageError("--teacher on needs a task with images and a privileged_state()")
    elif given.keys() & {"student_batch_size", "student_lr"}:
        raise UsageError("--student-batch-size and --student-lr need a run with a teacher")
    settings = dataclasses.replace(preset, **given)
    resized: dict[str, Any] = {
        name: dataclasses.replace(getattr(settings, name), widths=hidden)
        for name in ("actor_main", "critic_main") * bool(hidden)
    }
    return dataclasses.replace(settings, **resized)
