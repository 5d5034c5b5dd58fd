"""Turn a folder of videos into feature files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from tyro.conf import Positional, arg

from thinwire import ThinwireError, UsageError
from thinwire.console import plain, progress_bar, say
from thinwire.files import replacing
from thinwire.recipes.caption import features
from thinwire.recipes.caption.backbone import Backbone
from thinwire.recipes.caption.bad_videos import BadVideos
from thinwire.recipes.caption.frames import SUFFIXES, FrameReader
from thinwire.recipes.devices import choose_device
from thinwire.recipes.files import visible_files, writing_in
from thinwire.recipes.memory import must_fit_in_memory
from thinwire.recipes.options import MaybeInt, require_positive


@dataclass(frozen=True, kw_only=True)
class Extracting:
    """Make a row of features for each half second of every video. Run it again to resume."""

    videos: Positional[Path]
    """A folder of ID.mp4 and the like, or of SUBSET/ID.mp4."""
    feature_root: Annotated[Path, arg(aliases=["--out"], metavar="DIR")] = Path("features")
    """Where the features go, in the same subfolders."""
    backbone: str = "facebook/dinov2-small"
    """An image model's name on Hugging Face, or its folder."""
    image_size: MaybeInt = None
    """The side that frames are brought to: by default, the backbone's own."""
    motion: bool = False
    """Add a second stream, from how each frame changes. It takes twice as long."""
    max_bad: int = 0
    """Unreadable videos to pass over. The others are extracted either way."""


def extract(options: Extracting) -> None:
    require_positive(options, "max_bad", or_zero=True)
    root, videos = options.feature_root, _videos_in(options.videos)
    name = options.backbone
    name = str(Path(name).resolve()) if Path(name).is_dir() else name
    backbone = Backbone(name, options.image_size, choose_device())
    _claim(
        root, features.Extraction(backbone=name, image_size=backbone.side, motion=options.motion)
    )

    bad_videos, made = BadVideos(options.max_bad), 0
    with progress_bar("extracting", len(videos)) as advance, writing_in(root):
        for stem, video in videos.items():
            files = [root / f"{stem}{ending}" for ending in features.ENDINGS[: 1 + options.motion]]
            # It says which file they are from, and is written last.
            record, streams = (root / stem).with_name(f".{stem.name}.source"), []
            with bad_videos.noting(f"video {stem.name}"):
                source = f"{video.stat().st_size} {video.stat().st_mtime_ns}\n".encode()
                if not (record.exists() and record.read_bytes() == source and _are_sound(files)):
                    with must_fit_in_memory(video):
                        streams = backbone.streams(
                            FrameReader(video, backbone.side, motion=options.motion)
                        )
            if streams:
                record.unlink(missing_ok=True)
                for file, stream in zip(files, streams, strict=True):
                    _write(file, stream)
                record.write_bytes(source)
                made += 1
            advance(1)
    kept = len(videos) - made - len(bad_videos.errors)
    summary = f"extracted {made:,} of {len(videos):,} videos into {root}"
    print(plain(summary + f", where {kept:,} were already" * bool(kept)), flush=True)
    for remark in bad_videos.check_limit():
        say(remark, "warning")


def _videos_in(folder: Path) -> dict[Path, Path]:
    """By their place in the folder, without the suffix."""
    if not folder.is_dir():
        raise UsageError(f"there is no folder {folder}")
    videos: dict[Path, Path] = {}
    for file in visible_files(folder):
        stem = file.relative_to(folder).with_suffix("")
        if file.suffix.lower() in SUFFIXES and (other := videos.setdefault(stem, file)) != file:
            raise UsageError(f"{other} and {file} would have the same ID; rename or remove one")
    if not videos:
        raise UsageError(f"{folder} has no videos, by their suffixes: {' '.join(sorted(SUFFIXES))}")
    return videos


def _claim(root: Path, extraction: features.Extraction) -> None:
    """A folder holds features of one kind."""
    if (earlier := features.Extraction.of(root)) not in (None, extraction):
        raise UsageError(f"{root} holds features from `{earlier}`; give those, or another --out")
    if not earlier:
        if foreign := next(root.rglob(f"*{features.ENDINGS[0]}"), None):
            raise UsageError(f"{foreign} is not from `extract`; choose another --out")
        root.mkdir(parents=True, exist_ok=True)
        extraction.write(root)


def _are_sound(files: list[Path]) -> bool:
    try:
        return bool(features.open_streams(files))
    except ThinwireError:
        return False


def _write(file: Path, stream: NDArray[np.float32]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    stream = np.ascontiguousarray(stream)
    with replacing(file, durable=True) as partial, partial.open("wb") as sink:
        # Not np.save, whose error on a full disk gives no cause.
        np.lib.format.write_array_header_1_0(sink, np.lib.format.header_data_from_array_1_0(stream))
        sink.write(stream.data)
