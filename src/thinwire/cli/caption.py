"""`thinwire caption extract|train|test|score|describe`."""

import functools
import json
from typing import Any

from thinwire.cli.parsing import choose_action, parse
from thinwire.terminal import plain, say

_parse = functools.partial(parse, imitating="the original")


def main(arguments: list[str]) -> int:
    actions = {
        "extract": _extract,
        "train": _train,
        "test": _test,
        "score": _score,
        "describe": _describe,
    }
    return choose_action("caption", arguments, actions)


def _extract(arguments: list[str]) -> int:
    """Turn a folder of videos into features."""
    from thinwire.recipes.caption.extract import Extracting, extract

    extract(parse(Extracting, "caption extract", arguments))
    return 0


def _train(arguments: list[str]) -> int:
    """Train the Masked Transformer on features and annotations."""
    from thinwire.recipes.caption.options import CaptionTraining
    from thinwire.recipes.caption.original.commands import run_once
    from thinwire.recipes.caption.original.flags import without_empty_start
    from thinwire.recipes.caption.train import prepare, train
    from thinwire.recipes.start import start

    arguments = without_empty_start(arguments)
    options = _parse(CaptionTraining, "caption train", arguments)
    command = ["caption", "train", *arguments]
    return run_once(options, lambda: start(options, command, prepare, train))


def _test(arguments: list[str]) -> int:
    """Caption a subset's videos, and score them."""
    from thinwire.recipes.caption.testing import Testing, caption_subset

    options = _parse(Testing, "caption test", arguments)
    if scores := caption_subset(options):
        _show(scores, as_json=options.json)
    return 0


def _score(arguments: list[str]) -> int:
    """Score a file of captions or proposals."""
    from thinwire.recipes.caption.scoring import Scoring, score_files

    options = parse(Scoring, "caption score", arguments)
    _show(score_files(options), as_json=options.json)
    return 0


def _describe(arguments: list[str]) -> int:
    """Print timed captions for a video."""
    from thinwire.recipes.caption.describe import Describing, describe, times_of

    options = parse(Describing, "caption describe", arguments)
    if not (events := describe(options)):
        say(f"no event scores above --threshold {options.threshold}")
    lines = [plain(f"{times_of(event)}  {event.sentence}") for event in events]
    for line in [json.dumps([event._asdict() for event in events])] if options.json else lines:
        print(line)
    return 0


def _show(scores: dict[str, Any], *, as_json: bool) -> None:
    from thinwire.recipes.caption.scoring import as_text

    print(json.dumps(scores) if as_json else as_text(scores))
