"""How well proposals find events, whatever their captions say. Each result is a share of 1."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from thinwire.recipes.caption.anchors import iou
from thinwire.recipes.caption.annotations import Event

Overlaps = NDArray[np.float64]
"""For one video: a line for each proposal, and a column for each true event."""

BUDGET = 100
"""Proposals a video."""

_AREA_THRESHOLDS = np.linspace(0.5, 0.95, 10)


def overlaps_of(proposals: Sequence[Event], truths: Sequence[Event]) -> Overlaps:
    spans = (np.array([e[:2] for e in each], float).reshape(-1, 2) for each in (proposals, truths))
    return iou(*spans)


def precision_and_recall(overlaps: Overlaps, threshold: float) -> tuple[float, float]:
    if not len(matched := overlaps > threshold):
        return 0.0, 0.0
    return matched.any(axis=1).mean(), matched.any(axis=0).mean()


def recall_within_budget(ranked: Sequence[Overlaps], threshold: float) -> float:
    """The share of all events that one of their video's best proposals matches."""
    return float(np.concatenate([(each[:BUDGET] > threshold).any(0) for each in ranked]).mean())


def area_under_recall(ranked: Sequence[Overlaps]) -> float:
    """ActivityNet's: the budget is a mean, which videos share by how many proposals they have."""
    counts, budget = np.array([len(each) for each in ranked]), BUDGET * len(ranked)
    kept = np.minimum((counts * (budget / max(counts.sum(), 1))).astype(int), counts)
    shares = np.arange(1, BUDGET + 1) / BUDGET * (budget / max(kept.sum(), 1))
    found = np.zeros(BUDGET)
    for overlaps, count in zip(ranked, kept, strict=True):
        best = np.maximum.accumulate(np.pad(overlaps[:count], ((1, 0), (0, 0))))
        best = best[np.minimum((count * shares).astype(int), count)]
        found += (best[..., None] + 1e-7 >= _AREA_THRESHOLDS).mean(axis=2).sum(axis=1)
    recall = found / sum(each.shape[1] for each in ranked)
    return float((recall[1:] + recall[:-1]).sum() / 2 / BUDGET)
