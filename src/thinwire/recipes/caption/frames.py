"""Decode a video into two pictures a second, by its timestamps."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinwire.errors import ThinwireError
from thinwire.recipes.caption.features import SECONDS_PER_ROW
from thinwire.recipes.extras import from_extra

SUFFIXES = frozenset(
    ".3gp .avi .flv .gif .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv".split()  # noqa: SIM905
)
MAX_HOURS = 24

_NOTHING_ELSE = {"protocol_whitelist": "none"}
_MOTION_SECONDS = 0.2
_MAY_LACK_SECONDS, _MAY_LACK_SHARE = 1.0, 0.05


class Moment(NamedTuple):
    """Upright RGB pictures, as bytes."""

    picture: NDArray[np.uint8]
    later: NDArray[np.uint8] | None


class Reel:
    """A `Moment` for each row, and after those its `duration`."""

    def __init__(self, path: Path, side: int, *, motion: bool) -> None:
        self._path, self._side, self._motion = path, side, motion
        self.duration = 0.0

    def __iter__(self) -> Iterator[Moment]:
        pictures = self._pictures()
        for picture in pictures:
            yield Moment(picture, next(pictures, picture) if self._motion else None)

    def _pictures(self) -> Iterator[NDArray[np.uint8]]:
        """What shows in the middle of each row, and for motion a little later too."""
        delays = [0.0, _MOTION_SECONDS] if self._motion else [0.0]
        taken, shown = 0, None

        def is_due(before: float) -> bool:
            row, which = divmod(taken, len(delays))
            return (row + 0.5) * SECONDS_PER_ROW + delays[which] < before

        for seconds, frame in self._frames():
            while shown is not None and is_due(seconds):
                yield self._picture(shown)
                taken += 1
            shown = frame
        rows = max(math.ceil(self.duration / SECONDS_PER_ROW - 1e-3), 1)
        yield from [self._picture(shown)] * (rows * len(delays) - taken)

    def _frames(self) -> Iterator[tuple[float, Any]]:
        av, path = from_extra("caption", "av"), self._path
        if not path.is_file():
            raise ThinwireError(f"there is no file {path}")
        first, seconds = None, 0.0
        try:
            # As a file, so that neither its name nor a playlist within it can lead elsewhere.
            with path.open("rb") as file, av.open(file, options=_NOTHING_ELSE) as container:
                if (stream := container.streams.best("video")) is None:
                    raise ThinwireError(f"{path} has no pictures")
                stream.thread_type = "AUTO"
                step = 1 / float(stream.average_rate or stream.guessed_rate or 25)
                for frame in container.decode(stream):
                    time = self.duration if frame.time is None else frame.time
                    first = time if first is None else first
                    seconds = max(time - first, seconds)
                    lasts = float((frame.duration or 0) * (frame.time_base or 0)) or step
                    self.duration = seconds + lasts
                    if self.duration > MAX_HOURS * 3600:
                        raise ThinwireError(f"{path} is over the limit of {MAX_HOURS} hours")
                    yield seconds, frame
                stated = _stated_seconds(container, stream)
        except av.FFmpegError as error:
            state = "is not a video that can be read" if first is None else "is damaged"
            place = "" if first is None else f" at {seconds:.1f} s"
            raise ThinwireError(f"{path} {state}{place} ({error.strerror})") from None
        if first is None:
            raise ThinwireError(f"{path} has no pictures")
        lacking = stated - self.duration - max(first, 0)
        if lacking > max(_MAY_LACK_SECONDS, _MAY_LACK_SHARE * stated):
            raise ThinwireError(f"{path} is cut short: it has {seconds:.1f} s of {stated:.1f}")

    def _picture(self, frame: Any) -> NDArray[np.uint8]:
        """The whole frame, squeezed into a square, since events happen at the edges too."""
        shrinks = min(frame.width, frame.height) > self._side
        picture = frame.to_ndarray(
            width=self._side,
            height=self._side,
            format="rgb24",
            interpolation="AREA" if shrinks else "BICUBIC",
        )
        return np.rot90(picture, round(frame.rotation / 90))


def _stated_seconds(container: Any, stream: Any) -> float:
    """A container's own duration may be that of its sound."""
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0.0
