"""Anchors, the windows that they lie in, and how they match a video's events. All is in rows."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import thinwire

Spans = NDArray[np.float64]
"""A start and an end on each line."""

PUBLISHED_KERNELS = {
    "anet": (1, 2, 3, 4, 5, 7, 9, 11, 15, 21, 29, 41, 57, 71, 111, 161, 211, 251),
    "yc2": (1, 3, 5, 7, 9, 11, 15, 21, 27, 33, 41, 49, 57, 71, 111, 161),
}


def stride_of(kernel: int, stride_factor: int) -> int:
    return math.ceil(kernel / stride_factor)


def anchor_spans(kernels: Sequence[int], window: int, stride_factor: int) -> Spans:
    """In the order of the proposal heads' outputs."""
    starts = [np.arange(0, window - k + 1, stride_of(k, stride_factor)) for k in kernels]
    spans = [np.stack([at, at + k], axis=1) for at, k in zip(starts, kernels, strict=True)]
    return np.concatenate(spans).astype(np.float64)


def window_starts(rows: int, window: int, stride: int) -> list[int]:
    """The last window ends with the video."""
    last = max(rows - window, 0)
    return [*range(0, last, stride), last]


def usable(anchors: Spans, rows: int) -> NDArray[np.bool_]:
    """Those that do not reach into a short video's padding, or else the one that reaches least."""
    return anchors[:, 1] <= max(rows, anchors[:, 1].min())


def iou(first: Spans, second: Spans) -> NDArray[np.float64]:
    """Of each of the first with each of the second. Spans that are empty or reversed get 0."""
    (starts, ends), (other_starts, other_ends) = first.T[:, :, None], second.T[:, None]
    common = np.maximum(np.minimum(ends, other_ends) - np.maximum(starts, other_starts), 0)
    union = np.maximum(ends, other_ends) - np.minimum(starts, other_starts)
    return common / (np.maximum(union, 0) + 1e-8)


class Rule(NamedTuple):
    window: int
    stride: int
    positive: float
    negative: float


def match_all(
    videos: Sequence[tuple[int, Sequence[tuple[float, float]]]],
    anchors: Spans,
    rule: Rule,
    cache: Path,
    workers: int | None = None,
) -> Sequence[dict[str, NDArray[Any]]]:
    matching = functools.partial(match_anchors, anchors=anchors, rule=rule)
    return thinwire.cached_map(matching, videos, cache, workers=workers)


def match_anchors(
    video: tuple[int, Sequence[tuple[float, float]]], anchors: Spans, rule: Rule
) -> dict[str, NDArray[Any]]:
    """For a video's rows and segments, the windows' `starts`, and these.

    `positives` has an event, a window and an anchor on each line. An event that no anchor fits well
    enough gets its best ones. `negatives` has a bit for each anchor of each window.
    """
    rows, segments = video[0], np.array(video[1], np.float64).reshape(-1, 2)
    starts, is_usable = window_starts(rows, rule.window, rule.stride), usable(anchors, rows)
    best, found, negatives = np.zeros(len(segments)), [], []
    for number, start in enumerate(starts):
        near = np.flatnonzero((segments[:, 1] > start) & (segments[:, 0] < start + rule.window))
        overlaps = iou(segments[near] - start, anchors) * is_usable
        negatives.append(is_usable & (overlaps < rule.negative - 1e-6).all(axis=0))
        best[near] = np.maximum(best[near], overlaps.max(axis=1))
        events, chosen = np.nonzero(overlaps >= _threshold(best[near], rule)[:, None])
        found.append([near[events], np.full(len(events), number), chosen, overlaps[events, chosen]])
    *places, overlaps = map(np.concatenate, zip(*found, strict=True))
    positives = np.stack(places, axis=1)[overlaps >= _threshold(best, rule)[places[0]]]
    is_negative = np.stack(negatives)
    is_negative[positives[:, 1], positives[:, 2]] = False
    return {
        "starts": np.array(starts),
        "positives": positives.astype(np.int32),
        "negatives": np.packbits(is_negative, axis=1),
    }


def _threshold(best: NDArray[np.float64], rule: Rule) -> NDArray[np.float64]:
    return np.minimum(best, rule.positive) - 1e-6
