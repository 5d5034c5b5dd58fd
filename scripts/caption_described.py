"""How many of the validation videos' events `describe` finds, and how many it names exactly.

An event is found if a caption has an IoU above 0.5 with it.

    python scripts/caption_described.py ANNOTATIONS VIDEOS MODEL
"""

import argparse
from pathlib import Path
from typing import NamedTuple

from thinwire.recipes.caption.describe import Describing, describe
from thinwire.recipes.caption.recall import overlaps_of
from thinwire.recipes.caption.results import read_references


class Tally(NamedTuple):
    events: int
    captions: int
    found: int
    named: int


def count(annotations, videos, model):
    events = captions = found = named = 0
    for video, truths in read_references(annotations, "validation").items():
        file = next(videos.rglob(f"{video.removeprefix('v_')}.*"))
        said = describe(Describing(video=file, start_from=model))
        events, captions = events + len(truths), captions + len(said)
        for truth, matches in zip(truths, overlaps_of(said, truths).T > 0.5, strict=True):
            sentences = [each.sentence for each, match in zip(said, matches, strict=True) if match]
            found, named = found + bool(sentences), named + (truth.sentence in sentences)
    return Tally(events, captions, found, named)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("annotations", "videos", "model"):
        parser.add_argument(name, type=Path)
    events, captions, found, named = count(**vars(parser.parse_args()))
    print(f"{captions} captions find {found} of {events} events, and name {named} of them")
