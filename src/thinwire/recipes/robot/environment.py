"""The name of a Gymnasium task with its options, and the flags that give them."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from tyro.conf import arg

from thinwire import UsageError
from thinwire.console import redact

PEG, PEG_CAMERA = "thinwire/PegInHole-v0", "thinwire/PegInHoleCamera-v0"


@dataclass(frozen=True)
class Environment:
    id: str
    options: dict[str, Any]

    def __str__(self) -> str:
        pairs = (f"{key}={json.dumps(value)}" for key, value in sorted(self.options.items()))
        return " ".join([self.id, *map(redact, pairs)])

    def without_secrets(self) -> "Environment":
        """For files and the database. Options that could hold one are never taken from those."""

        def shown(key: str, value: Any) -> Any:
            pair = f"{key}={json.dumps(value)}"
            return value if redact(pair) == pair else redact(pair).partition("=")[2]

        return Environment(self.id, {key: shown(key, value) for key, value in self.options.items()})

    @property
    def names_code(self) -> bool:
        """Gymnasium imports the module before a colon, and some tasks load a file that is named."""
        return ":" in self.id or (bool(self.options) and self.id not in (PEG, PEG_CAMERA))

    @classmethod
    def of(cls, data: Any) -> "Environment":
        if not (isinstance(data["id"], str) and isinstance(data["options"], dict)):
            raise TypeError("the environment is not an ID with options")
        return cls(data["id"], data["options"])


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    env: Annotated[str | None, arg(metavar="ID")] = None
    """A Gymnasium task, or module:ID for your own. A new run's default is thinwire/PegInHole-v0."""
    env_options: Annotated[tuple[str, ...], arg(metavar="KEY=VALUE ...")] = ()
    """Passed to the task, as in clearance=0.002."""

    def environment(self, default: str = PEG) -> Environment:
        options = {}
        for pair in self.env_options:
            key, equals, text = pair.partition("=")
            if not (equals and key.isidentifier()):
                raise UsageError(f"--env-options takes KEY=VALUE; got {pair!r}")
            try:
                options[key] = json.loads(text.lower() if text in ("True", "False") else text)
            except ValueError:
                options[key] = text
        return Environment(self.env or default, options)
