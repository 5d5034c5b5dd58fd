"""Scripted readings of the clock and the link, for `auto`."""

import contextlib
import io
import math
from unittest import mock

import torch.distributed as dist

from thinwire.sync.auto import chooser
from thinwire.sync.auto.link import Link


class Network:
    """A step computes for two seconds, and the dense gradients take `seconds` to cross.

    Unless `auto` may guess, it starts dense however slow the link is.
    """

    def __init__(self, seconds, hop=0.0, free=2**40, *, may_guess=False):
        self.seconds, self.hop, self.free = seconds, hop, free
        self._slow_exchange = chooser._SLOW_EXCHANGE if may_guess else math.inf

    def __enter__(self):
        def measured(context):
            return Link(
                sum(param.tensor.nbytes for param in context.params) / self.seconds, self.hop
            ), 0.0

        def laps(_, waiting):
            # Ranks never read quite the same.
            return 2.0 - 0.3 * (dist.get_rank() > 0), 0.0, self.seconds

        self._stack = contextlib.ExitStack()
        for patch in (
            mock.patch.object(chooser, "probe", measured),
            mock.patch.object(chooser, "_SLOW_EXCHANGE", self._slow_exchange),
            mock.patch.object(chooser, "typical_seconds", laps),
            mock.patch.object(chooser, "free_memory", return_value=self.free),
        ):
            self._stack.enter_context(patch)
        self._said = self._stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        return self

    def __exit__(self, *_):
        self._stack.close()

    @property
    def lines(self):
        said = [self._said.getvalue()]
        dist.broadcast_object_list(said)
        return said[0].splitlines()
