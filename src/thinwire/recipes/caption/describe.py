"""Timed captions for one video file."""

import html
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from tyro.conf import Positional, arg

from thinwire import UsageError
from thinwire.files import replacing
from thinwire.recipes.caption import features, saved
from thinwire.recipes.caption.annotations import Event
from thinwire.recipes.caption.backbone import Backbone
from thinwire.recipes.caption.frames import FrameReader
from thinwire.recipes.caption.inference import Selection, find_events, read_windows, stride_for
from thinwire.recipes.devices import choose_device
from thinwire.recipes.files import writing_in
from thinwire.recipes.options import require_share


@dataclass(frozen=True, kw_only=True)
class Describing:
    """Find the events in a video, and caption them."""

    video: Positional[Path]
    """A video file."""
    start_from: Annotated[Path, arg(aliases=["--model"], metavar="MODEL")] = Path("runs/caption")
    """A model that was trained on features from `extract`, or a run folder for its best one."""
    vtt: Annotated[Path | None, arg(metavar="FILE")] = None
    """Also write the captions there, as WebVTT."""
    threshold: float = 0.7
    """Events must score more than this."""
    overlap: float = 0.1
    """An event with more IoU than this with a better one is dropped."""
    backbone: Annotated[str | None, arg(metavar="NAME")] = None
    """Where the model's backbone is now, if it was a folder that has moved."""
    json: bool = False
    """Print a JSON list of start, end, sentence and score."""


@dataclass(frozen=True)
class _Extracted:
    streams: list[NDArray[np.float32]]
    rows: int
    duration: float
    seconds_per_row: float = features.SECONDS_PER_ROW

    def window(self, start: int, length: int) -> Tensor:
        return features.window_of(self.streams, start, length)


def describe(options: Describing) -> list[Event]:
    """In order of time."""
    require_share(options, "threshold", "overlap", or_one=True)
    if not options.video.is_file():
        raise UsageError(f"there is no file {options.video}")
    if options.vtt and (options.vtt.suffix.lower() != ".vtt" or not options.vtt.parent.is_dir()):
        raise UsageError(f"--vtt must name a .vtt file in a folder that exists; got {options.vtt}")
    captioner, device = saved.load(options.start_from), choose_device()
    if not (extraction := captioner.extraction):
        raise UsageError(
            f"{options.start_from} was not trained on features from `thinwire caption extract`, so "
            "it is not known how to make them for this video"
        )
    shape = captioner.model.to(device).shape
    backbone = Backbone(options.backbone or extraction.backbone, extraction.image_size, device)
    streams = backbone.streams(
        reader := FrameReader(options.video, backbone.side, motion=extraction.motion)
    )
    if streams[0].shape[1] != shape.streams[0]:
        raise UsageError(f"the model was trained on another backbone: {extraction.backbone}")
    source = _Extracted(streams[: len(shape.streams)], len(streams[0]), reader.duration)
    windows = read_windows(source, shape, stride_for(shape, None))
    selection = Selection(
        threshold=options.threshold, at_least=0, overlap=options.overlap, at_most=source.rows
    )
    events = joined(find_events(captioner, [windows], selection)[0])
    if options.vtt:
        with writing_in(options.vtt.absolute().parent), replacing(options.vtt) as partial:
            partial.write_text(as_webvtt(events), encoding="utf-8", errors="replace")
    return events


def joined(events: list[Event]) -> list[Event]:
    """In order of time, with those that say the same and are under a row apart made one.

    Training never scores an anchor that covers half of an event, so its halves can outrank it.
    """
    whole: list[Event] = []
    latest: dict[str, int] = {}
    for event in sorted(events):
        place = latest.get(event.sentence)
        if place is None or event.start >= whole[place].end + features.SECONDS_PER_ROW:
            latest[event.sentence] = len(whole)
            whole.append(event)
        else:
            start, end, sentence, score = whole[place]
            whole[place] = Event(start, max(end, event.end), sentence, max(score, event.score))
    return whole


def times_of(event: Event) -> str:
    def clock(seconds: float) -> str:
        minutes, thousandths = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{thousandths / 1000:06.3f}"

    return f"{clock(event.start)} --> {clock(event.end)}"


def as_webvtt(events: list[Event]) -> str:
    cues = (f"{times_of(each)}\n{html.escape(each.sentence, quote=False)}\n" for each in events)
    return "\n".join(["WEBVTT\n", *cues])
