"""How the agents of several machines share their ranks' status, and node 0's verdict.

It goes through the rendezvous store, so it needs no port of its own. Over a cut link the store
blocks, so only a side thread ever touches it.
"""

import json
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch.distributed as dist

from thinwire.launch.monitoring.status import Status
from thinwire.launch.supervision.verdicts import LOST_SECONDS, Verdict

_PAUSE_SECONDS = 0.25
CLOSING_SECONDS = 3.0
_ANSWER_SECONDS = 15


@dataclass(frozen=True)
class NodeReport:
    statuses: Sequence[Status] = ()
    verdict: Verdict | None = None
    is_saving: bool = False
    """Whether ranks are still at work after the verdict. Node 0 answers for all machines."""

    @property
    def is_final(self) -> bool:
        return bool(self.verdict and self.verdict.is_final)


class StatusExchange:
    """Node 0 reads every report, and the others read only its."""

    def __init__(
        self, store: dist.Store, node: int, nodes: int, has_newcomers: Callable[[], bool] | None
    ) -> None:
        self._store = dist.PrefixStore("statuses", store)
        self._node, self._has_newcomers = node, has_newcomers
        self.own = NodeReport()
        self.others = {each: NodeReport() for each in (range(1, nodes) if node == 0 else [0])}
        self.newcomers = False
        self.is_broken = False
        """Whether the store has closed the connection, which means that its machine has gone."""
        self._heard = dict.fromkeys(self.others, (b"", time.monotonic()))
        self._sent = self.own
        self._closed = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        if self.others or has_newcomers:
            self._thread.start()

    def silence(self, node: int) -> float:
        return math.inf if self.is_broken else time.monotonic() - self._heard[node][1]

    @property
    def saving(self) -> list[int]:
        """The other machines whose ranks are still at work, or may not have heard of the end."""
        return [
            node
            for node, report in self.others.items()
            if (report.is_saving or not report.is_final)
            and self.silence(node) < (_ANSWER_SECONDS if report.is_saving else LOST_SECONDS)
        ]

    def publish_saving(self, is_here: bool) -> None:
        is_saving = is_here or (self._node == 0 and bool(self.saving))
        self.own = replace(self.own, is_saving=is_saving)

    def close(self, patience: float, given_up: Callable[[], bool]) -> bool:
        """Wait for the others to learn the verdict. Return whether the store still answers."""
        deadline = time.monotonic() + patience
        while self._thread.is_alive() and time.monotonic() < deadline and not given_up():
            if self._sent is self.own and all(report.is_final for report in self.others.values()):
                break
            time.sleep(0.02)
        self._closed = True
        if self._thread.is_alive():
            is_cut = given_up() or min(map(self.silence, self.others), default=0) > LOST_SECONDS
            self._thread.join(1 if is_cut else _ANSWER_SECONDS)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            while not self._closed:
                self._exchange()
                time.sleep(_PAUSE_SECONDS)
        except Exception:  # The store and c10d's handler each fail in their own ways.
            self.is_broken = True

    def _exchange(self) -> None:
        own = self.own
        # Node 0's statuses interest nobody else.
        statuses = [status.to_data() for status in own.statuses if self._node]
        data = own.verdict and own.verdict.to_data()
        self._store.set(str(self._node), json.dumps([time.time(), statuses, data, own.is_saving]))
        self._sent = own
        for node, (last, _) in self._heard.items():
            if self._store.check([str(node)]) and (text := self._store.get(str(node))) != last:
                _, rows, data, is_saving = json.loads(text)
                verdict = data and Verdict.from_data(data)
                self.others[node] = NodeReport([*map(Status.from_data, rows)], verdict, is_saving)
                self._heard[node] = text, time.monotonic()
        self.newcomers = bool(self._node == 0 and self._has_newcomers and self._has_newcomers())
