"""Note a request to stop, so that the job can save first."""

import os
import signal
import threading
import time
import weakref
from types import FrameType
from typing import Any, NoReturn

from thinwire.worker.agent_link import tell_agent

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_ECHO_SECONDS = 5
"""A scheduler and a launcher may each pass on one request. A later one insists."""

_listeners: "weakref.WeakSet[SignalListener]" = weakref.WeakSet()
_earlier_handlers: dict[int, Any] = {}


class SignalListener:
    def __init__(self) -> None:
        self.received = 0
        self.received_at = 0.0
        self.pid = os.getpid()
        if threading.current_thread() is not threading.main_thread():
            return  # Python lets no other thread handle signals.
        for number in _SIGNALS:
            if (earlier := signal.signal(number, _handle)) is not _handle:
                _earlier_handlers[number] = earlier or signal.SIG_DFL
        _listeners.add(self)
        tell_agent("saves-on-signal")

    def close(self) -> None:
        """A request that came too late for a step takes its usual course now."""
        was_listening = self in _listeners
        _listeners.discard(self)
        if was_listening and not _listeners:
            for number in _SIGNALS:
                if signal.getsignal(number) is _handle:
                    signal.signal(number, _earlier_handlers[number])
        request, self.received = self.received, 0
        if request:
            signal.raise_signal(request)

    def leave(self, number: int, account: str) -> NoReturn:
        """The script's own handler gets its turn, now that nothing can be lost."""
        tell_agent("saved", account=account)
        was_here, self.received = self.received, 0
        _listeners.discard(self)
        for each in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            signal.signal(each, lambda *_: None)  # A late echo must not cut `finally` short.
        if was_here and callable(earlier := _earlier_handlers.get(was_here)):
            earlier(was_here, None)
        raise SystemExit(128 + number)


def _handle(number: int, frame: FrameType | None) -> None:
    now = time.monotonic()
    own = [each for each in _listeners if each.pid == os.getpid()]  # None, in a forked child.
    if _listeners and not own and number == signal.SIGUSR1:
        return  # It is meant for the parent, which may need this worker until it has saved.
    if own and getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch."):
        # Torch's handler raises when SIGTERM ends its workers.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not own or any(e.received == number and now - e.received_at > _ECHO_SECONDS for e in own):
        signal.signal(number, _earlier_handlers[number])
        signal.raise_signal(number)
    for each in own:
        if not each.received:
            each.received, each.received_at = number, now
