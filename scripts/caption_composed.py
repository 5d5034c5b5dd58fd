"""Stand-in videos, composed from folders of images, with their annotations.

An event is a run of one class's images, a new one each second, and its caption names the class.
Between events there is grey noise. IMAGES has train/CLASS/FILE and test/CLASS/FILE, and only the
validation videos show the test images.

    python scripts/caption_composed.py IMAGES OUT [--videos 150 40]
"""

import argparse
import json
from pathlib import Path

import av
import numpy as np
from PIL import Image

SIDE, FRAMES_A_SECOND, EVENTS = 64, 4, 4


def caption_of(name):
    return f"{'an' if name[0] in 'aeiou' else 'a'} {name} is on the screen"


def write_video(path, pictures, rate=FRAMES_A_SECOND):
    """`pictures` has one for each second."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate, options={"crf": "18"})
        stream.height, stream.width = pictures[0].shape[:2]
        for picture in pictures:
            for _ in range(rate):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())


def compose(classes, rng):
    pictures, events = [], []
    for name in rng.choice(sorted(classes), min(EVENTS, len(classes)), replace=False):
        # Half of the events follow another at once, so that only their class tells them apart.
        for _ in range(rng.integers(2) * rng.integers(1, 5)):
            pictures.append(rng.integers(96, 160, (SIDE, SIDE, 1), np.uint8).repeat(3, axis=2))
        start = len(pictures)
        for number in rng.integers(len(classes[name]), size=rng.integers(3, 11)):
            with Image.open(classes[name][number]) as image:
                pictures.append(np.asarray(image.convert("RGB").resize((SIDE, SIDE))))
        events.append({"segment": [start, len(pictures)], "sentence": caption_of(name)})
    return pictures, events


def write_dataset(images, out, videos):
    database, rng = {}, np.random.default_rng(0)
    for subset, split, count in zip(
        ("training", "validation"), ("train", "test"), videos, strict=True
    ):
        classes = {each.name: sorted(each.iterdir()) for each in (images / split).iterdir()}
        (folder := out / "videos" / subset).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pictures, events = compose(classes, rng)
            write_video(folder / f"{split}{number}.mp4", pictures)
            entry = {"subset": subset, "duration": len(pictures), "annotations": events}
            database[f"{split}{number}"] = entry
    (out / "annotations.json").write_text(json.dumps({"database": database}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--videos", type=int, nargs=2, default=[150, 40], help="in each subset")
    write_dataset(**vars(parser.parse_args()))
