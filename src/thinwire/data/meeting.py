"""Before a loader's first loop, its ranks find each other, or one finds that it is alone.

They speak through the store, so nothing here can pair with a collective of the script's.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.distributed import DistError

from thinwire.comm import membership
from thinwire.data import presence
from thinwire.errors import ThinwireError, UsageError

_held_at: Counter[str] = Counter()


class Meeting:
    def __init__(self, key: str) -> None:
        self.key, self._rounds = key, itertools.count()
        self.offers: list[dict[str, Any]] = []

    def gather(self, action: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If one rank fails, all raise, and so none is left waiting."""
        key, (rank, ranks) = f"{self.key}/round-{next(self._rounds)}", membership.current().place
        try:
            presence.write(f"{key}/{rank}", {"result": action()})
        except BaseException as error:
            said = str(error) if isinstance(error, ThinwireError) else repr(error)
            presence.write(f"{key}/{rank}", {"error": said, "usage": isinstance(error, UsageError)})
            raise
        heard: dict[int, Any] = {}

        def absent() -> list[int]:
            heard.update({r: presence.read(f"{key}/{r}") for r in range(ranks) if not heard.get(r)})
            return [other for other, outcome in heard.items() if not outcome]

        presence.wait_for(key, absent, priority=None)
        for other, outcome in heard.items():
            if "error" in outcome:
                kind = UsageError if outcome["usage"] else ThinwireError
                raise kind(f"rank {other}: {outcome['error']}")
        return [outcome["result"] for outcome in heard.values()]


def meet(site: str, offer: dict[str, Any], priority: int) -> Meeting | None:
    """None if the other ranks do not use this loader.

    `site` is where and how it was built, and `offer` has at least its `name` and its `samples`.
    """
    try:
        while meeting := _attend(site, offer, priority):
            names = [each["name"] for each in meeting.offers]
            if len(set(names)) == 1 or len({each["samples"] for each in meeting.offers}) == 1:
                return meeting
            # One line has built several loaders, and the ranks have come with different ones.
            if offer["name"] == min(names, key=names.count):
                break
    except DistError:  # The store has gone, and so has rank 0.
        pass
    return None


def _attend(site: str, offer: dict[str, Any], priority: int) -> Meeting | None:
    meeting, (rank, ranks) = Meeting(f"meeting/{site}/{_held_at[site]}"), membership.current().place
    key = meeting.key

    def change(edit: Callable[[set[int]], set[int]]) -> bool:
        """Whether all are present. From then on nobody can leave."""
        present = presence.read(key)
        while len(present or ()) < ranks:
            wanted = sorted(edit(set(present or ())))
            if (present := presence.swap(key, present, wanted)) == wanted:
                break
        return len(present) == ranks

    presence.write(f"{key}/{rank}", offer)
    try:
        change(lambda present: present | {rank})
        presence.wait_for(key, lambda: set(range(ranks)) - set(presence.read(key)), priority)
    finally:
        is_whole = change(lambda present: present - {rank})
    if not is_whole:
        return None
    _held_at[site] += 1
    presence.serve(key)
    meeting.offers = [presence.read(f"{key}/{other}") for other in range(ranks)]
    return meeting
