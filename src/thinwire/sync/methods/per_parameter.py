"""Different methods for different parameters."""

import dataclasses
from dataclasses import dataclass
from fnmatch import fnmatchcase

from thinwire.errors import UsageError, warn
from thinwire.sync.context import Context
from thinwire.sync.methods.options import Method
from thinwire.sync.params import ParamState
from thinwire.sync.reducers.routed import RoutedReducer
from thinwire.sync.strategy import Strategy
from thinwire.sync.torch_internals import uncompiled_name

OTHERWISE = "*"


@dataclass(frozen=True, kw_only=True)
class PerParameter(Method):
    """Each parameter follows the first pattern that matches its name, and `*` comes last."""

    name = "mixed"
    rules: tuple[tuple[str, Method], ...]

    def __post_init__(self) -> None:
        patterns = [pattern for pattern, _ in self.rules]
        for pattern in patterns:
            if patterns.count(pattern) > 1:
                subject = "all other parameters" if pattern == OTHERWISE else repr(pattern)
                raise UsageError(f"two methods are given for {subject}")
        for _, method in self.rules if patterns != [OTHERWISE] else ():
            if method.takes_whole_model:
                raise UsageError(
                    f"{method.name} takes the whole model, and cannot be one of several rules"
                )
        ordered = sorted(self.rules, key=lambda rule: rule[0] == OTHERWISE)
        object.__setattr__(self, "rules", tuple(ordered))

    def __str__(self) -> str:
        return ";".join(f"{pattern}={method}" for pattern, method in self.rules)

    def _users_classes(self) -> list[type]:
        return [kind for _, method in self.rules for kind in method._users_classes()]

    def _strategy(self, context: Context) -> Strategy:
        left, parts = context.params, []
        for pattern, method in self.rules:
            taken = [param for param in left if _matches(param, pattern)]
            if taken:
                parts.append(method._strategy(dataclasses.replace(context, params=taken)))
            elif pattern != OTHERWISE:
                # Under --compress it may be meant for another of the script's models.
                warn(f"no trainable parameter is left for {pattern!r}; {_examples(context.params)}")
            left = [param for param in left if not _matches(param, pattern)]
        if left:
            raise UsageError(
                f"no pattern matches {left[0].name}; add a method for all other parameters, as "
                "in 'int4;*.bias=dense'"
            )
        routed = RoutedReducer(context, [part.reducer for part in parts if part.reducer])
        return Strategy(routed, *(rule for part in parts for rule in part.rules))


def _matches(param: ParamState, pattern: str) -> bool:
    return fnmatchcase(uncompiled_name(param.name), pattern)


def _examples(params: list[ParamState]) -> str:
    names = dict.fromkeys(uncompiled_name(param.name) for param in params[:2] + params[-1:])
    return f"names look like {', '.join(names)}"
