"""Stop one machine's ranks, without cutting short a save on any machine."""

import math
import signal
import time
from collections.abc import Callable, Sequence

from thinwire.launch.options import Launch
from thinwire.launch.supervision.board import Board
from thinwire.launch.supervision.family import Family
from thinwire.launch.supervision.notices import tell
from thinwire.launch.supervision.stopping import StopRequests, Stragglers
from thinwire.launch.supervision.watch import Watch

_ANNOUNCE_SECONDS = 1.0
_LOOK_SECONDS = 0.5

# Once the job is to end, a rank is killed when it has done no work for this many seconds.
LEAST_PATIENCE = 30.0
"""As torchrun gives a rank in all."""
_PATIENCE_IN_COLLECTIVES = {signal.SIGINT: 10.0}
_PATIENCE_TO_SAVE = 120.0
"""For ranks that are known to save a checkpoint."""
_PATIENCE_AFTER_FAILURE = 2.0


class Ending:
    def __init__(
        self,
        launch: Launch,
        watches: Sequence[Watch],
        family: Family,
        board: Board,
        requests: StopRequests,
        is_output_blocked: Callable[[], bool],
    ) -> None:
        self._launch, self._watches, self._family, self._board = launch, watches, family, board
        self._requests, self._is_output_blocked = requests, is_output_blocked
        self._has_announced = False

    @property
    def _patience(self) -> float:
        return max(self._launch.hang_timeout or self._launch.hang_warning, LEAST_PATIENCE)

    @property
    def _savers(self) -> list[int]:
        return [pid for watch in self._watches if (pid := watch.saver_pid)]

    def let_ranks_save(self, number: signal.Signals) -> None:
        savers = self._savers if number == signal.SIGTERM else []
        patience = self._patience, _PATIENCE_IN_COLLECTIVES.get(number, LEAST_PATIENCE)
        if savers:
            patience = (max(self._patience, _PATIENCE_TO_SAVE),) * 2
        for watch in self._watches:  # To learn the script's id, while a shell above it lives.
            watch.observe(afresh=False)
        self._family.ask_to_stop(number, savers)
        self._wait_for(Stragglers(self._watches, self._family, *patience), f"after {number.name}")

    def let_ranks_clean_up(self, passed_on_at: float) -> None:
        """An exit handler may be saving a checkpoint, and `python` would wait for it."""
        if time.monotonic() - passed_on_at < self._patience:  # So may a signal's handler.
            self._wait_for(Stragglers(self._watches, None, LEAST_PATIENCE, 0), "after SIGUSR1")
        watches = [watch for watch in self._watches if watch.status.idle < self._launch.patience]
        deadline = time.monotonic() + LEAST_PATIENCE

        def cleans_up(watch: Watch) -> bool:
            # Python also waits for child processes, which may never have been told to end.
            is_held_up = watch.awaits_children and time.monotonic() > deadline
            return watch.is_cleaning_up and not is_held_up

        stragglers = Stragglers(watches, None, LEAST_PATIENCE, 0, only=cleans_up)
        self._wait_for(stragglers, "since the job has failed")

    def stop_the_healthy(self) -> None:
        """One that ignores the signal and works on must not keep a failed job from ending."""
        self._family.ask_to_stop(signal.SIGTERM)
        # Checkpoints notes the signal, but cannot save without the rank that has failed.
        limit = _PATIENCE_AFTER_FAILURE if self._savers else LEAST_PATIENCE
        patience = _PATIENCE_AFTER_FAILURE
        stragglers = Stragglers(self._watches, None, patience, patience)
        self._wait_for(stragglers, "since the job has failed", limit, quietly=patience + 1)

    def _wait_for(
        self,
        stragglers: Stragglers,
        reason: str,
        limit: float = math.inf,
        quietly: float = _ANNOUNCE_SECONDS,
    ) -> None:
        """Also for other machines, whose ranks may need ours, or this machine's store."""
        started, looked_at, here = time.monotonic(), -math.inf, ""
        while not self._requests.insists:
            now = time.monotonic()
            if now - started > limit or stragglers.have_ended:
                here = ""
            elif now - looked_at > (_LOOK_SECONDS if now - started > _LOOK_SECONDS else 0.1):
                here, looked_at = stragglers.at_work(afresh=self._is_output_blocked()), now
            elsewhere = self._board.saving
            self._board.post_saving(bool(here))
            if not (here or elsewhere):
                return
            if now - started > quietly and not self._has_announced:
                self._has_announced = True
                tell(
                    f"waiting for {here or 'the other machines'} to finish {reason}, in case of a "
                    f"save. Press Ctrl-C {'again' if self._requests.first else 'twice'} to end "
                    "the job at once"
                )
            time.sleep(0.02)
