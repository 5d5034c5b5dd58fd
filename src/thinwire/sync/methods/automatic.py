"""The default method."""

from dataclasses import dataclass

from thinwire.sync.context import Context
from thinwire.sync.methods.options import Method
from thinwire.sync.strategy import Strategy


@dataclass(frozen=True, kw_only=True)
class Auto(Method):
    """Measure the job and the link, and use the gentlest method that hides the link."""

    name = "auto"
    takes_whole_model = True

    def _strategy(self, context: Context) -> Strategy:
        from thinwire.sync.auto.strategy import AutoStrategy  # It builds on the other methods.

        return AutoStrategy(context)
