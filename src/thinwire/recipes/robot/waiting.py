"""Say what a process waits for: soon, but not for every short pause."""

import enum
import math
import time
from collections import defaultdict

from thinwire.console import say

PAUSE_SECONDS = 0.05

_PATIENCE_SECONDS = 5
_SECONDS_BETWEEN_REMINDERS = 60


class Phase(enum.IntEnum):
    """What a sampler is doing, as it tells its supervisor."""

    SPAWNED = 0
    STARTING = enum.auto()
    PLAYING = enum.auto()
    AT_THE_STORE = enum.auto()
    """It is never timed, since an episode may take minutes over a slow link."""
    FINISHED = enum.auto()


class WaitReporter:
    def __init__(self, who: str) -> None:
        self._who, self._since = who, math.inf
        self._said_at: dict[str, float] = {}
        self._patience: dict[str, float] = defaultdict(lambda: _PATIENCE_SECONDS)

    def pause(self, what: str, detail: str = "", *, is_trouble: bool = False) -> None:
        self.mention(what, detail, is_trouble=is_trouble)
        time.sleep(PAUSE_SECONDS)

    def mention(self, what: str, detail: str = "", *, is_trouble: bool = False) -> None:
        """Trouble is reported at once. `detail` may change without making it news."""
        now = time.monotonic()
        self._since = min(self._since, now)
        is_due = now - self._said_at.get(what, -math.inf) > _SECONDS_BETWEEN_REMINDERS
        if is_due and (is_trouble or now - self._since > self._patience[what]):
            self._said_at[what] = now
            say(f"{self._who} is waiting for {what}{detail}", "warning" * is_trouble)

    def end(self) -> None:
        if self._said_at:
            seconds = time.monotonic() - self._since
            say(f"{self._who} goes on, after {seconds:.0f} s")
            # A wait that is routine, as for a slow trainer, is news again only if it grows.
            longer = min(2 * seconds, _SECONDS_BETWEEN_REMINDERS)
            self._patience |= {what: max(longer, self._patience[what]) for what in self._said_at}
        self._since, self._said_at = math.inf, {}
