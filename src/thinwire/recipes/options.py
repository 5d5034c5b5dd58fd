"""The flags that every recipe's `train` takes."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from tyro.conf import arg

from thinwire import Launch, UsageError
from thinwire.recipes.files import MODEL

T = TypeVar("T")
MaybeInt = Annotated[int | None, arg(metavar="INT")]
MaybeFloat = Annotated[float | None, arg(metavar="FLOAT")]


@dataclass(frozen=True, kw_only=True)
class Training(Launch):
    run_dir: Path
    """Where the model, metrics and checkpoints go. A run that is there is resumed."""
    fresh: bool = False
    """Start from step 0, and move any earlier run to previous-N/."""
    allow_new_data: bool = False
    """Resume although the data has changed, and move the earlier models to previous-N/."""
    save_every: Annotated[int | None, arg(metavar="STEPS")] = None
    """Steps between checkpoints: by default 10 minutes' worth. Each evaluation saves one too."""
    background_saves: bool = False
    """Write checkpoints while training goes on, from a copy of the state in CPU memory."""
    keep: int = 3
    """How many of the newest checkpoints to keep, beside the best."""
    accumulate: int = 1
    """Batches that each rank adds up for one step."""
    balance: bool = False
    """Give faster ranks more of each step's samples."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """Mixed precision for the forward pass. Weights stay in float32."""
    compile: bool = False
    """Train under torch.compile. On a CPU that needs a C++ compiler."""
    seed: int = 42
    """Fixes the initial weights and the order of the data."""
    log_every: int = 20
    """Steps between records of the training metrics."""

    def check(self) -> None:
        super().check()
        require_positive(self, "accumulate", "log_every", "save_every", "keep")
        require_seed(self.seed)

    def require_a_final_score(self) -> None:
        """Refuse flags with which a run never ends, or is not scored, and so cannot be compared."""

    def noted_settings(self) -> dict[str, Any]:
        """A run that resumes says which of these have changed."""
        return dataclasses.asdict(self)

    @property
    def model_file(self) -> Path:
        return self.run_dir / MODEL

    @property
    def uses_dgc(self) -> bool:
        return uses_dgc(self.spec)

    @property
    def spec(self) -> str:
        return "dense" if self.compress is None else self.compress

    def spec_with_dgc_defaults(self, **defaults: float) -> str:
        """The spec, with these options added to each `dgc` that does not set them itself."""
        from thinwire.methods import family, rules_in

        def completed(spec: str) -> str:
            given = [setting for setting in spec.partition(":")[2].split(",") if setting.strip()]
            keys = {setting.partition("=")[0].strip() for setting in given}
            added = [f"{key}={v}" for key, v in defaults.items() if v and key not in keys]
            return f"dgc:{','.join(given + added)}" if family(spec) == "dgc" else spec

        return ";".join(f"{pattern}={completed(spec)}" for pattern, spec in rules_in(self.spec))


def overridden(defaults: T, flags: object) -> T:
    """`defaults`, with each field for which a flag of its name was given."""
    whole: Any = defaults
    given = {field.name: getattr(flags, field.name, None) for field in dataclasses.fields(whole)}
    return dataclasses.replace(whole, **{k: v for k, v in given.items() if v is not None})


def uses_dgc(spec: str) -> bool:
    from thinwire.methods import family, rules_in  # With torch, which `robot --help` does without.

    return any(family(each) == "dgc" for _, each in rules_in(spec))


def require_positive(options: object, *names: str, or_zero: bool = False) -> None:
    """Flags that are None have not been given, and pass."""
    for name in names:
        value = getattr(options, name)
        if value is not None and not (0 < value < math.inf or (or_zero and value == 0)):
            bound = "0 or more" if or_zero else "above 0"
            raise UsageError(f"--{name.replace('_', '-')} must be {bound}; got {value}")


def require_share(options: object, *names: str, or_one: bool = False) -> None:
    for name in names:
        value = getattr(options, name)
        if value is not None and not (0 <= value < 1 or (or_one and value == 1)):
            bound = "1" if or_one else "below 1"
            raise UsageError(f"--{name.replace('_', '-')} must be from 0 to {bound}; got {value}")


def require_between(flag: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise UsageError(f"{flag} must be from {least:,.12g} to {most:,.12g}; got {value}")


def require_seed(seed: int | None) -> None:
    require_between("--seed", seed, 0, 2**32 - 1)
