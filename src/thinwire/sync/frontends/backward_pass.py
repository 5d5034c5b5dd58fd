"""One backward pass, through all the plain modules that it reaches."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Protocol

from thinwire.sync.frontends.autograd_internals import at_end_of_outermost_pass
from thinwire.sync.torch_internals import uncompiled


class Sender(Protocol):
    def prepare(self) -> None:
        """A pass has reached it for the first time."""

    def send(self, *, is_over: bool) -> bool:
        """Launch what is ready, or everything once the pass is over. Return whether that is all."""

    def finish(self) -> None:
        """Wait for the other ranks, and leave the results in `.grad`."""


class BackwardPass:
    """A module sends only after those that the pass reached before it have sent everything.

    A rank that skips a layer holds its bucket until the pass is over. Another module's collectives
    would otherwise overtake it on that rank alone, and be paired with the wrong ones.
    """

    # Only autograd holds it, so a pass that fails is gone by the time of the next.
    _current: ClassVar[weakref.ref["BackwardPass"] | None] = None

    def __init__(self) -> None:
        self._senders: list[Sender] = []
        BackwardPass._current = weakref.ref(self)
        at_end_of_outermost_pass(self._finish)

    @classmethod
    @contextmanager
    def reaching(cls, sender: Sender) -> Iterator[None]:
        """Within it the sender takes note of a gradient. Whatever is then ready is sent."""
        running = (cls._current and cls._current()) or cls()
        if sender not in running._senders:
            running._senders.append(sender)
            sender.prepare()
        try:
            yield
            for each in running._senders:
                if not each.send(is_over=False):
                    break
        except BaseException:
            cls._current = None  # The traceback holds it too.
            raise

    @uncompiled
    def _finish(self) -> None:
        BackwardPass._current = None
        for sender in self._senders:
            sender.send(is_over=True)
        for sender in self._senders:
            sender.finish()
