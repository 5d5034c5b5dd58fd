"""Different methods for different parameters."""

import dataclasses
from dataclasses import dataclass
from fnmatch import fnmatchcase

from thinwire.errors import UsageError, warn
from thinwire.sync.exchange import Exchange, Site
from thinwire.sync.options import Method
from thinwire.sync.routed import Routed
from thinwire.sync.slots import Slot
from thinwire.sync.torch_internals import uncompiled_name

OTHERWISE = "*"


@dataclass(frozen=True, kw_only=True)
class ByName(Method):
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

    def _exchange(self, site: Site) -> Exchange:
        left, routes = site.slots, []
        for pattern, method in self.rules:
            taken = [slot for slot in left if _matches(slot, pattern)]
            if taken:
                routes.append(method._exchange(dataclasses.replace(site, slots=taken)))
            elif pattern != OTHERWISE:
                # Under --compress it may be meant for another of the script's models.
                warn(f"no trainable parameter is left for {pattern!r}; {_examples(site.slots)}")
            left = [slot for slot in left if not _matches(slot, pattern)]
        if left:
            raise UsageError(
                f"no pattern matches {left[0].name}; add a method for all other parameters, as "
                "in 'int4;*.bias=dense'"
            )
        return Routed(site, routes)


def _matches(slot: Slot, pattern: str) -> bool:
    return fnmatchcase(uncompiled_name(slot.name), pattern)


def _examples(slots: list[Slot]) -> str:
    names = dict.fromkeys(uncompiled_name(slot.name) for slot in slots[:2] + slots[-1:])
    return f"names look like {', '.join(names)}"
