"""Score predictions as the corrected scorer of ActivityNet's 2018 challenge does."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from tyro.conf import Positional, arg

from thinwire import ThinwireError, UsageError
from thinwire.console import progress_bar, say, table
from thinwire.recipes.caption import language_metrics, recall
from thinwire.recipes.caption.annotations import Event
from thinwire.recipes.caption.results import Events, Predictions, read_predictions, read_references

THRESHOLDS = (0.3, 0.5, 0.7, 0.9)
MOST_PREDICTIONS = 1000
SCORER = "ActivityNet 2018"

_Totals = dict[float, Counter[str]]


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """Score captions or proposals, as the corrected scorer of 2018 does."""

    predictions: Positional[Path]
    """A densecap_*.json or prop_*.json file."""
    references: Annotated[tuple[Path, ...], arg(aliases=["-r"], metavar="FILE ...")]
    """Files of true events. Annotations will do."""
    subset: str = "validation"
    """Which videos of an annotation file count."""
    json: bool = False
    """Print one JSON object."""


def score_files(options: Scoring) -> dict[str, Any]:
    if not options.references:
        raise UsageError("--references needs a file")
    predictions = read_predictions(options.predictions)
    references = [read_references(path, options.subset) for path in options.references]
    if not any(references):
        raise ThinwireError(f"{options.references[0]} has no events")
    return score(predictions, references)


def score(predictions: Predictions, references: Sequence[Events]) -> dict[str, Any]:
    """Percentages. Those of `by_threshold` also stand at the top, as their means."""
    videos = list(dict.fromkeys(video for each in references for video in each))
    found = {video: _for(video, predictions.events) for video in videos}
    truths = {video: [each[video] for each in references if video in each] for video in videos}
    if missing := sum(not events for events in found.values()):
        say(f"{missing:,} of {len(videos):,} videos have no prediction, and score 0", "warning")

    totals: _Totals = {threshold: Counter() for threshold in THRESHOLDS}
    ranked = []
    for video, events in found.items():
        overlaps = [recall.overlaps_of(events[:MOST_PREDICTIONS], each) for each in truths[video]]
        for threshold, total in totals.items():
            best = np.max([recall.precision_and_recall(each, threshold) for each in overlaps], 0)
            total.update({"precision": best[0], "recall": best[1]})
        best_first = sorted(events, key=lambda event: -event.score)
        ranked.append(recall.overlaps_of(best_first, _pooled(truths[video])))
    names = _score_captions(found, truths, totals) if predictions.has_sentences else []

    by_threshold = {
        str(threshold): {
            **{name: 100 * total[name] / len(videos) for name in ("precision", "recall", *names)},
            "recall_at_100": 100 * recall.recall_within_budget(ranked, threshold),
        }
        for threshold, total in totals.items()
    }
    rows = list(by_threshold.values())
    return {
        "scorer": SCORER,
        "videos": len(videos),
        **{name: float(np.mean([row[name] for row in rows])) for name in rows[0]},
        "proposal_auc": 100 * recall.area_under_recall(ranked),
        "by_threshold": by_threshold,
        "skipped": [name for name in language_metrics.METRICS if name not in names],
    }


def as_text(scores: dict[str, Any]) -> str:
    columns = [*scores["by_threshold"].values(), scores]
    rows = [[name, *(f"{column[name]:.2f}" for column in columns)] for name in columns[0]]
    return "\n".join(
        [
            f"{scores['videos']:,} videos, by the scorer of {scores['scorer']}, in percent:",
            table(["IoU above", *scores["by_threshold"], "mean"], rows),
            f"area under the proposals' average recall: {scores['proposal_auc']:.2f}",
        ]
    )


def _for(video: str, predictions: Events) -> list[Event]:
    names = (video, video.removeprefix("v_"), f"v_{video}")
    return next((predictions[name] for name in names if name in predictions), [])


def _pooled(truths: list[list[Event]]) -> list[Event]:
    return [event for each in truths for event in each]


def _score_captions(
    found: Events, truths: dict[str, list[list[Event]]], totals: _Totals
) -> list[str]:
    """Add each video's scores to `totals`, and return their names."""
    found = {video: events[:MOST_PREDICTIONS] for video, events in found.items() if events}
    sentences = {e.sentence for v, events in found.items() for e in events + _pooled(truths[v])}
    scorer = language_metrics.CaptionScorer(sorted(sentences))
    if lost := [
        each for each in sentences if not each.isascii() and not re.search("[a-zA-Z]", each)
    ]:
        say(
            f"{len(lost):,} captions have no Latin letters, and this scorer reads no others",
            "warning",
        )
    if not scorer.has_java:
        say(
            "there is no Java, so METEOR is skipped, and a simpler tokenizer may move the other "
            "caption scores a little. Debian's package is default-jre-headless",
            "warning",
        )
    with closing(scorer), progress_bar("scoring", len(found)) as advance:
        for video, events in found.items():
            overlaps = recall.overlaps_of(events, true := _pooled(truths[video]))
            for threshold, total in totals.items():
                pairs = []
                for event, matched in zip(events, overlaps > threshold, strict=True):
                    partners = [true[at].sentence for at in np.flatnonzero(matched)]
                    pairs += [
                        (event.sentence, each) for each in partners or [language_metrics.NONSENSE]
                    ]
                total.update(scorer.scores(pairs))
            advance(1)
    return [name for name in language_metrics.METRICS if scorer.has_java or name != "meteor"]
