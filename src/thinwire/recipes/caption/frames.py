"""Decode a video into two pictures a second, by its timestamps."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinwire import ThinwireError
from thinwire.recipes.caption.features import SECONDS_PER_ROW
from thinwire.recipes.extras import from_extra

SUFFIXES = frozenset(
    ".3gp .avi .flv .gif .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv".split()  # noqa: SIM905
)
MAX_HOURS = 24

_NOTHING_ELSE = {"protocol_whitelist": "none"}
_MOTION_SECONDS = 0.2
_JUMP_SECONDS = 1.0
_MAY_LACK_SECONDS, _MAY_LACK_SHARE = 1.0, 0.05


class RowFrames(NamedTuple):
    """Upright RGB pictures, as bytes."""

    picture: NDArray[np.uint8]
    later: NDArray[np.uint8] | None


class FrameReader:
    """It gives the frames of each row, and after those knows the video's `duration`."""

    def __init__(self, path: Path, side: int, *, motion: bool) -> None:
        self._path, self._side, self._motion = path, side, motion
        self.duration = 0.0

    def __iter__(self) -> Iterator[RowFrames]:
        pictures = self._pictures()
        for picture in pictures:
            yield RowFrames(picture, next(pictures, picture) if self._motion else None)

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
        try:
            # As a file, so that neither its name nor a playlist within it can lead elsewhere.
            with (
                path.open("rb") as file,
                av.open(file, options=_NOTHING_ELSE, metadata_errors="replace") as container,
            ):
                yield from self._decoded(container)
        except (av.FFmpegError, OSError) as error:
            state = f"is damaged at {self.duration:.1f} s" if self.duration else "cannot be read"
            raise ThinwireError(f"{path} {state} ({error.strerror})") from None

    def _decoded(self, container: Any) -> Iterator[tuple[float, Any]]:
        """Times count from the start of the file, as a player's do, even if sound comes first."""
        if (stream := container.streams.best("video")) is None:
            raise ThinwireError(f"{self._path} has no pictures")
        self._require_within_limit(stated := _stated_seconds(container, stream))
        stream.thread_type = "AUTO"
        step = 1 / float(stream.average_rate or stream.guessed_rate or 25)
        start = origin = (container.start_time or 0) / 1e6
        seconds = 0.0
        for frame in container.decode(stream):
            time = origin + self.duration if frame.time is None else frame.time
            if time - origin < seconds - _JUMP_SECONDS:  # Files that were joined start again.
                origin = time - self.duration
            seconds = max(time - origin, seconds)
            self.duration = seconds + (
                float((frame.duration or 0) * (frame.time_base or 0)) or step
            )
            self._require_within_limit(self.duration)
            yield seconds, frame
        if not self.duration:
            raise ThinwireError(f"{self._path} has no pictures")
        if stated - self.duration - max(start, 0) > max(
            _MAY_LACK_SECONDS, _MAY_LACK_SHARE * stated
        ):
            raise ThinwireError(
                f"{self._path} is cut short: it has {seconds:.1f} s of {stated:.1f}"
            )

    def _require_within_limit(self, seconds: float) -> None:
        if seconds > MAX_HOURS * 3600:
            raise ThinwireError(f"{self._path} is over the limit of {MAX_HOURS} hours")

    def _picture(self, frame: Any) -> NDArray[np.uint8]:
        """The whole frame, squeezed into a square, since events happen at the edges too."""
        shrinks = min(frame.width, frame.height) > self._side
        try:
            picture = frame.to_ndarray(
                width=self._side,
                height=self._side,
                format="rgb24",
                interpolation="AREA" if shrinks else "BICUBIC",
            )
        except (OSError, ValueError) as error:
            raise ThinwireError(f"{self._path} has colours that cannot be read ({error})") from None
        return np.rot90(picture, round(frame.rotation / 90))


def _stated_seconds(container: Any, stream: Any) -> float:
    """A container's own duration may be that of its sound."""
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if tag := re.fullmatch(r"(\d+):(\d+):(\d+)(\.\d+)?", stream.metadata.get("DURATION", "")):
        return 3600 * int(tag[1]) + 60 * int(tag[2]) + int(tag[3])  # Matroska's.
    return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0.0
