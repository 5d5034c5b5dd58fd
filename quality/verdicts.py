"""Whether a method passes a job, and the table that shows it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from quality.results import Outcome

TOLERANCE = 0.01


@dataclass(frozen=True)
class Verdict:
    """On one job and one number of ranks, with an outcome for each seed."""

    control: Sequence[Outcome]
    method: Sequence[Outcome]

    @property
    def excess(self) -> float:
        """The method's mean loss over the control's, as a share of the control's."""
        return mean_loss(self.method) / mean_loss(self.control) - 1

    @property
    def passes(self) -> bool:
        """A loss that is not finite never does, on either side."""
        is_finite = all(math.isfinite(each.loss) for each in (*self.control, *self.method))
        return is_finite and self.excess <= max(TOLERANCE, spread(self.control))

    @property
    def has_same_weights(self) -> bool:
        return all(each.has_same_weights for each in self.method)

    def __str__(self) -> str:
        if any(each.refusal for each in self.method):
            return "refused"
        ratio = statistics.fmean(each.fewer_bytes for each in self.method)
        marks = " FAILS" * (not self.passes) + " (ranks differ)" * (not self.has_same_weights)
        return f"{self.excess:+.1%} at {ratio:.1f}×{marks}"


def mean_loss(outcomes: Sequence[Outcome]) -> float:
    return sum(each.loss for each in outcomes) / len(outcomes)


def spread(outcomes: Sequence[Outcome]) -> float:
    """From the best seed's loss to the worst's, as a share of the mean."""
    losses = [each.loss for each in outcomes]
    return (max(losses) - min(losses)) / mean_loss(outcomes)
