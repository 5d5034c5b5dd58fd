"""Make runs across real machines. Node 0 decides and keeps the results, and the others follow."""

import contextlib
import dataclasses
import json
import os
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist

from thinwire.bench.compare.crew import Crew, Seat
from thinwire.bench.compare.outcome import Outcome, RankReport
from thinwire.bench.compare.plan import Trial
from thinwire.bench.compare.site import place_of, scratch_in
from thinwire.bench.ranks import free_port
from thinwire.data.cache.fingerprints import hashed
from thinwire.errors import ThinwireError
from thinwire.launch.options import Launch
from thinwire.launch.rendezvous.meeting import Meeting
from thinwire.terminal import say

_SILENCE_SECONDS = 30
_PIECE_BYTES = 2**22
"""The store takes values of up to 8 MB."""
_POLL_SECONDS = 1.0
"""Seldom, since asking crosses the link whose bytes are being counted."""


class Machines:
    def __init__(self, launch: Launch, settings: Mapping[str, Any]) -> None:
        """A machine whose `settings` differ from node 0's is turned away."""
        identity = {
            f"the {key}": [hashed(json.dumps(value, sort_keys=True))]
            for key, value in settings.items()
        }
        self._meeting = Meeting(launch, lambda: 0, identity)
        met = self._meeting.next_rendezvous()
        self._store = dist.PrefixStore("compare", met.store)
        self.node, self._count, self._each = met.rank, met.world_size, int(launch.nproc_per_node)
        self._others = [node for node in range(self._count) if node != self.node]
        self._turn, self._polled_at = 0, 0.0
        self._pulses: dict[int, tuple[int, float]] = {}
        for finding in self._meeting.warnings:
            say(f"{finding.headline}: {'; '.join(finding.evidence)}", "warning")

    @property
    def names(self) -> list[str]:
        """They tell one real link from another."""
        return sorted(node.route for node in self._meeting.nodes)

    def seats(self) -> list[Seat]:
        master = self._meeting.nodes[0].address or self._meeting.nodes[0].route
        chosen = {name: os.environ.get(f"{name}_SOCKET_IFNAME", "") for name in ("GLOO", "NCCL")}
        interface = chosen["GLOO"].split(",")[0] or self._meeting.interface
        kept = {f"{name}_SOCKET_IFNAME": value for name, value in chosen.items() if value}
        return [
            Seat(
                rank=rank,
                environment=place_of(rank, self._count, self._each, master, interface) | kept,
                counted=interface,
            )
            for rank in range(self.node * self._each, (self.node + 1) * self._each)
        ]

    def gather(self, changes: dict[str, str | None]) -> list[dict[str, str | None]]:
        """What has changed on each of the other machines, for each run that it took part in."""
        if self.node:
            self._put(f"changes/{self.node}", changes)
            return []
        return [self._get(f"changes/{node}", node) for node in self._others]

    def lead(self, crew: Crew, trial: Trial, folder: Path) -> Outcome:
        self._turn, port = self._turn + 1, free_port()
        self._put(f"order/{self._turn}", [dataclasses.astuple(trial), port, folder.name])
        with scratch_in(folder) as name:
            reports = self._run(crew, trial, port, folder, Path(name))
            for node in self._others:
                reports += self._get(f"reports/{self._turn}/{node}", node)
            return crew.workload.read(reports, folder, Path(name))

    def dismiss(self) -> None:
        self._put(f"order/{self._turn + 1}", None)
        self._part("dismissed")

    def follow(self, crew: Crew, runs: Path, review: Callable[[Path], str | None]) -> None:
        """`review` gives the reason, if there is one, not to trust the run that has just ended."""
        while order := self._get(f"order/{self._turn + 1}", 0):
            self._turn += 1
            trial, port, folder = Trial(*order[0]), order[1], runs / Path(order[2]).name
            say(f"running {trial}")
            folder.mkdir(parents=True, exist_ok=True)
            with scratch_in(folder) as name:
                reports = self._run(crew, trial, port, folder, Path(name))
            reports[0]["error"] = review(folder) or reports[0]["error"]
            self._put(f"reports/{self._turn}/{self.node}", reports)
        self._part("dismissed")

    def _run(
        self, crew: Crew, trial: Trial, port: int, folder: Path, scratch: Path
    ) -> list[RankReport]:
        failure = f"failed/{self._turn}"

        def has_failed_elsewhere() -> bool:
            if time.monotonic() - self._polled_at < _POLL_SECONDS:
                return False
            self._polled_at = time.monotonic()
            self._check_pulse(*([0] if self.node else self._others))
            return self._store.check([failure])

        reports = crew.run(trial, port, folder, scratch, has_failed_elsewhere)
        if any(report["error"] for report in reports):
            self._store.set(failure, "")
        return reports

    def _part(self, occasion: str) -> None:
        """The store goes with node 0, which must therefore leave last."""
        if self.node:
            with contextlib.suppress(dist.DistError):  # It may not stay to answer.
                self._put(f"{occasion}/{self.node}", None)
        else:
            for node in self._others:
                self._get(f"{occasion}/{node}", node)

    def _put(self, key: str, value: object) -> None:
        data = zlib.compress(json.dumps(value).encode())
        starts = range(0, len(data), _PIECE_BYTES)
        for number, start in enumerate(starts):
            self._store.set(f"{key}/{number}", data[start : start + _PIECE_BYTES])  # type: ignore[arg-type]
        self._store.set(key, str(len(starts)))

    def _get(self, key: str, sender: int) -> Any:
        while not self._store.check([key]):
            self._check_pulse(sender)
            time.sleep(0.2)
        pieces = (self._store.get(f"{key}/{number}") for number in range(int(self._store.get(key))))
        return json.loads(zlib.decompress(b"".join(pieces)))

    def _check_pulse(self, *nodes: int) -> None:
        self._store.add(f"pulse/{self.node}", 1)
        for node in filter(None, nodes):  # Without node 0, the store itself fails.
            beats, now = self._store.add(f"pulse/{node}", 0), time.monotonic()
            if self._pulses.get(node, (None,))[0] != beats:
                self._pulses[node] = beats, now
            if now - self._pulses[node][1] > _SILENCE_SECONDS:
                raise _lost(node)


@contextmanager
def joined(launch: Launch, settings: Mapping[str, Any]) -> Iterator[Machines]:
    try:
        yield Machines(launch, settings)
    except dist.DistError:
        raise _lost(0) from None


def _lost(node: int) -> ThinwireError:
    return ThinwireError(
        f"node {node} has left the comparison. Finished runs are kept; to go on, give the same "
        "command again on every machine"
    )
