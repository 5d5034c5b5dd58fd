"""Write pictures to a video or a GIF."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from thinwire import ThinwireError, UsageError
from thinwire.files import replacing
from thinwire.recipes.extras import from_extra

_KINDS = {
    ".mp4": ("mp4", "libx264", "yuv420p"),
    ".webm": ("webm", "libvpx-vp9", "yuv420p"),
    ".gif": ("gif", "gif", "rgb8"),
}


def require_video_path(path: Path) -> None:
    if path.suffix.lower() not in _KINDS or not path.parent.is_dir():
        raise UsageError(f"--video takes a {', '.join(_KINDS)} file, in a folder that exists")


@contextmanager
def video_writer(path: Path, rate: int) -> Iterator[Callable[[Any], None]]:
    """Gives a function that takes each RGB picture."""
    av, (kind, codec, pixels) = from_extra("robot", "av"), _KINDS[path.suffix.lower()]
    try:
        with replacing(path) as partial, av.open(str(partial.absolute()), "w", kind) as container:
            stream = container.add_stream(codec, rate)

            def add(picture: Any) -> None:
                if np.ndim(picture) != 3:
                    raise ThinwireError("the task draws no pictures, so --video cannot be made")
                height, width = (side // 2 * 2 for side in picture.shape[:2])  # As codecs need.
                if not stream.codec_context.is_open:
                    stream.height, stream.width, stream.pix_fmt = height, width, pixels
                cropped = np.ascontiguousarray(picture[:height, :width, :3])
                container.mux(stream.encode(av.VideoFrame.from_ndarray(cropped, format="rgb24")))

            yield add
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise ThinwireError(f"cannot write {path}: {error.strerror}") from None
