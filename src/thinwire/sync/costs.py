"""What each way of exchanging puts on one rank's link."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from thinwire.sync.channel import average_cost, gather_cost

Collective = Literal["all-gather", "all-reduce", "broadcast", "all-to-all", "mixed"]

_WORTH_A_TRIP = 2048
"""Bytes for each peer that a second stage must save, to pay for its headers and its wait."""


class Traffic(NamedTuple):
    """Of one step."""

    bytes: float
    trips: int
    """Times that a rank waits for a message to cross the network, one after another."""


def traffic_of(collective: Collective, nbytes: int, ranks: int) -> Traffic:
    """`nbytes` is one rank's payload."""
    if collective in ("all-reduce", "all-to-all"):
        return Traffic(float(average_cost(nbytes, ranks)), 2)
    # Two ranks gather through an all-reduce, and more of them around a ring.
    return Traffic(gather_cost(nbytes, ranks), max(ranks - 1, 2))


def cheapest(payloads: Mapping[Collective, int], ranks: int) -> Collective:
    """Of these ways, given what a rank's payload would be in each. The first wins a tie."""

    def cost(way: Collective) -> float:
        surcharge = _WORTH_A_TRIP * ranks if way == "all-to-all" else 0
        return traffic_of(way, payloads[way], ranks).bytes + surcharge

    return min(payloads, key=cost)
