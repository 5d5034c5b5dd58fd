"""What `thinwire compare` sets up in a rank, to note its steps and its inputs. No torch here."""

import json
import os
from collections.abc import Callable
from pathlib import Path

TRACE_VARIABLE = "THINWIRE_TRACE"
"""The file in which every process under a rank notes what it reads."""

_METER_VARIABLE = "THINWIRE_METER"


def environment_for_metering(samples: Path, interface: str | None, seed: int) -> dict[str, str]:
    """For a rank that is to note its steps in `samples`."""
    return {_METER_VARIABLE: json.dumps([str(samples.absolute()), interface, seed])}


def prepare(*, is_compressed: bool) -> Callable[[], None] | None:
    """Runs in every Python under a rank. Returns what to call once torch has been imported."""
    order = os.environ.pop(_METER_VARIABLE, None)
    if os.environ.get(TRACE_VARIABLE):
        from thinwire.launch.in_rank import tracing

        tracing.start()
    if not order:
        return None
    samples, interface, seed = json.loads(order)

    def start_metering() -> None:
        from thinwire.launch.in_rank.meter import Meter, seed_generators

        Meter(Path(samples), interface, must_compress=is_compressed).install()
        seed_generators(seed)

    return start_metering
