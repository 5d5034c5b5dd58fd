"""The default method."""

from dataclasses import dataclass

from thinwire.sync.exchange import Exchange, Site
from thinwire.sync.options import Method


@dataclass(frozen=True, kw_only=True)
class Auto(Method):
    """Measure the job and the link, and use the gentlest method that hides the link."""

    name = "auto"
    takes_whole_model = True

    def _exchange(self, site: Site) -> Exchange:
        from thinwire.sync.auto.switching import Switching  # It builds on the other methods.

        return Switching(site)
