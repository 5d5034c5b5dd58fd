"""A user's own codec as a method."""

import ast
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from thinwire import codecs
from thinwire.basics.factories import import_named
from thinwire.codecs.custom import Codec, UserCodec
from thinwire.errors import UsageError
from thinwire.sync.methods.codec_method import CodecMethod
from thinwire.sync.methods.options import spell


@dataclass(frozen=True, kw_only=True)
class Custom(CodecMethod):
    """A `thinwire.Codec`, with a memory and an exchange."""

    codec: Codec

    @property
    def name(self) -> str:  # type: ignore[override]
        kind = type(self.codec)
        # A process that multiprocessing spawns has its script under the second name.
        return f"{kind.__module__.replace('__mp_main__', '__main__')}:{kind.__qualname__}"

    def __post_init__(self) -> None:
        if not isinstance(self.codec, Codec):
            raise UsageError(f"codec= takes an instance of thinwire.Codec, not {self.codec!r}")
        super().__post_init__()

    def _settings(self) -> dict[str, str]:
        """Its constructor's plain arguments, where attributes hold them, for ranks to compare."""
        given = {key: getattr(self.codec, key, None) for key in parameters_of(type(self.codec))}
        plain = {key: v for key, v in given.items() if isinstance(v, int | float | str)}
        spelled = {key: v if isinstance(v, str) else spell(v) for key, v in plain.items()}
        return spelled | super()._settings()

    def _codec(self) -> codecs.KernelCodec:
        return UserCodec(codec=self.codec)

    def _users_classes(self) -> list[type]:
        return [type(self.codec)]

    def _needs_feedback(self) -> bool:
        return not self.codec.unbiased


def load_codec(name: str) -> type[Codec]:
    """The class that `package.module:Class` names."""
    try:
        found = import_named(name)
    except Exception as error:  # The user's module may raise anything.
        raise UsageError(
            f"cannot load the codec {name}: {type(error).__name__}: {error}"
        ) from error
    if not (isinstance(found, type) and issubclass(found, Codec)):
        raise UsageError(f"{name} is not a subclass of thinwire.Codec")
    return found


def build_codec(kind: type[Codec], settings: Mapping[str, str]) -> Codec:
    try:
        return kind(**{key: _literal(text) for key, text in settings.items()})
    except Exception as error:
        given = ", ".join(f"{key}={text}" for key, text in settings.items())
        raise UsageError(
            f"{kind.__name__}({given}) fails with {type(error).__name__}: {error}"
        ) from error


def parameters_of(kind: type[Codec]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(kind).parameters


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text
