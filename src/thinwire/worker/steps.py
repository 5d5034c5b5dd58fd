"""Count a rank's steps, and the time that it waits for other ranks, for its heartbeat."""

from collections import deque
from weakref import WeakSet

from torch.optim import Optimizer

from thinwire.comm.channel import Channel
from thinwire.comm.timing import Lap, has_passed
from thinwire.sync.events import Listener


class StepCounter(Listener):
    """Its figures are of this process, so they start from 0 after a restart."""

    is_optional = True

    def __init__(self) -> None:
        self.steps = 0
        """Several optimizers that step in turn make one step."""
        self.waited = 0.0
        """Seconds, in compressed exchanges."""
        self._stepped: WeakSet[Optimizer] = WeakSet()
        self._laps: deque[Lap] = deque()
        self.listen()

    def after_lap(self, channel: Channel, lap: Lap) -> None:
        self._laps.append(lap)
        while self._laps and has_passed(self._laps[0].end):  # A GPU must not be waited for.
            self.waited += self._laps.popleft().seconds()[2]

    def step_ended(self, optimizer: Optimizer) -> None:
        if not self.steps or optimizer in self._stepped:
            self.steps, self._stepped = self.steps + 1, WeakSet()
        self._stepped.add(optimizer)
