"""From video files to captions: `extract` and `describe`."""

import json
import runpy
import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from support.captioning import TINY, caption, read_json, write_json
from support.commands import ROOT
from thinwire import ThinwireError
from thinwire.recipes.caption.annotations import Event
from thinwire.recipes.caption.backbone import Backbone
from thinwire.recipes.caption.describe import as_webvtt, joined
from thinwire.recipes.caption.frames import FrameReader, RowFrames

pytestmark = pytest.mark.usefixtures("workdir")

COMPOSED = runpy.run_path(str(ROOT / "scripts/caption_composed.py"))
DESCRIBED = runpy.run_path(str(ROOT / "scripts/caption_described.py"))
COLOURS = {"rose": (230, 30, 30), "leaf": (30, 200, 30), "sky": (40, 40, 230)}


@pytest.fixture
def backbone():
    """A real architecture with random weights, which is enough to tell colours apart."""
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    transformers.ResNetModel(config).save_pretrained("backbone")
    Path("backbone/preprocessor_config.json").write_text('{"size": {"shortest_edge": 16}}')
    return ["--backbone", "backbone"]


def write_greys(name, times, codec="mpeg4", rotation=0, **options):
    """Frame N is shown from `times[N]`, in tenths of a second, and has the brightness 10 N."""
    Path(name).parent.mkdir(exist_ok=True)
    with av.open(name, "w", options=options) as container:
        stream = container.add_stream(codec, 10)
        stream.height, stream.width = 32, 48
        if rotation:
            stream.set_display_rotation(rotation)
        for number, time in enumerate(times):
            pixels = np.full((32, 48, 3), 10 * number % 250, np.uint8)
            pixels[:8] = 255
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(name)


def shown(picture):
    return round(picture[8:].mean() / 10)


@pytest.mark.parametrize(("name", "first"), [("a.mp4", 0), ("a.mkv", 0), ("late start.ts", 50)])
def test_rows_follow_the_timestamps(name, first):
    times = [first + each for each in (0, 1, 2, 3, 4, 11, 12, 14, 21)]
    moments = list(reader := FrameReader(write_greys(name, times, "libx264"), 16, motion=True))
    assert [shown(each.picture) for each in moments] == [2, 4, 6, 7, 8]
    assert [shown(each.later) for each in moments] == [4, 4, 7, 7, 8]
    assert reader.duration == pytest.approx(2.2, abs=0.21)


def test_joined_files_and_odd_tags():
    part = write_greys("a.ts", range(30), "libx264").read_bytes()
    Path("joined.ts").write_bytes(part + part)
    assert len(list(FrameReader(Path("joined.ts"), 16, motion=False))) == 12
    with_a_tag = write_greys("a.avi", range(10)).read_bytes()
    assert b"Lavf" in with_a_tag
    Path("a.avi").write_bytes(with_a_tag.replace(b"Lavf", b"caf\xe9"))
    assert len(list(FrameReader(Path("a.avi"), 16, motion=False))) == 2


def test_a_phones_video_is_turned_upright():
    (moment,) = FrameReader(write_greys("a.mp4", [0], rotation=90), 16, motion=False)
    assert moment.picture[:, :3].min() > 200
    assert moment.picture[:, 6:].max() < 50


def test_bad_videos_are_named_and_the_rest_is_done_once(backbone):
    for name in ("good.mp4", "half.mp4", "half too.mkv"):
        path = write_greys(
            f"videos/{name}", range(90), **{"movflags": "faststart"} if "mp4" in name else {}
        )
        if "half" in name:
            path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    write_greys("older.mp4", range(20))
    Path("videos/text.avi").write_text("not a video")
    Path("videos/list.mov").write_text("ffconcat version 1.0\nfile good.mp4\n")
    Path("videos/notes.txt").write_text("not counted")
    done = caption("extract", "videos", *backbone, status=1)
    assert "extracted 1 of 5 videos" in done.stdout
    assert all(f"video {name}: " in done.stderr for name in ("half", "half too", "text", "list"))
    assert np.load("features/good_resnet.npy").shape == (18, 16)
    assert (
        "where 1 were already" in caption("extract", "videos", *backbone, "--max-bad", "4").stdout
    )
    Path("older.mp4").replace("videos/good.mp4")
    caption("extract", "videos", *backbone, "--max-bad", "4")
    assert np.load("features/good_resnet.npy").shape == (4, 16)
    assert (
        "holds features from"
        in caption("extract", "videos", *backbone, "--motion", status=2).stderr
    )


def test_extract_never_writes_over_other_features(backbone):
    write_greys("videos/a.mp4", range(5))
    Path("features").mkdir()
    np.save("features/a_resnet.npy", np.ones((3, 3)))
    assert "is not from `extract`" in caption("extract", "videos", *backbone, status=2).stderr
    shutil.copy("videos/a.mp4", "videos/a.mov")
    assert "would have the same ID" in caption("extract", "videos", status=2).stderr


def test_from_videos_to_captions_of_unseen_ones(backbone):
    for split in ("train", "test"):
        for name, colour in COLOURS.items():
            Path("images", split, name).mkdir(parents=True)
            Image.new("RGB", (8, 8), colour).save(f"images/{split}/{name}/0.png")
    COMPOSED["write_dataset"](Path("images"), Path(), [120, 8])
    caption("extract", "videos", *backbone, "--motion")
    caption(
        *("train", "--dataset_file", "annotations.json", "--feature_root", "features", *TINY),
        *("--max_sentence_len", "8", "--batch_size", "16", "--max_epochs", "30"),
        *("--patience_epoch", "4", "--sent_weight", "2", "--learning_rate", "4e-3"),
    )
    tally = DESCRIBED["count"](Path("annotations.json"), Path("videos"), Path("runs/caption"))
    assert tally.events == 24
    # The control gives each video the annotations of the next, which only luck can match.
    database = read_json("annotations.json")["database"]
    names = [name for name in database if database[name]["subset"] == "validation"]
    shifted = {
        name: database[other] for name, other in zip(names, names[1:] + names[:1], strict=True)
    }
    write_json("shifted.json", {"database": shifted})
    control = DESCRIBED["count"](Path("shifted.json"), Path("videos"), Path("runs/caption"))
    assert tally.named >= 15 > control.named
    assert tally.captions <= 30

    video = "videos/validation/test0.mp4"
    events = json.loads(caption("describe", video, "--json", "--vtt", "out.vtt").stdout)
    with av.open("out.vtt") as subtitles:
        cues = [packet for packet in subtitles.demux() if packet.size]
        assert [bytes(cue).decode() for cue in cues] == [each["sentence"] for each in events] != []
        starts = [float(cue.pts * cue.time_base) for cue in cues]
    assert starts == pytest.approx([each["start"] for each in events], abs=1e-3)
    assert "no event scores above" in caption("describe", video, "--threshold", "1").stderr


def test_the_pieces_of_an_event_are_joined():
    pieces = [Event(4, 9, "a", 0.9), Event(0, 5, "a", 0.8), Event(5, 6, "a", 0.7)]
    between, touching, later = Event(3, 3.5, "b"), Event(9.4, 12, "a"), Event(12.5, 14, "a")
    assert joined([later, *pieces, touching, between]) == [Event(0, 12, "a", 0.9), between, later]


def test_captions_stay_text_in_webvtt():
    assert as_webvtt([Event(3599.9996, 3661.5, "<b> --> r&b")]) == (
        "WEBVTT\n\n01:00:00.000 --> 01:01:01.500\n&lt;b&gt; --&gt; r&amp;b\n"
    )


def test_a_pretrained_backbone_by_name():
    try:
        backbone = Backbone("facebook/dinov2-small", None, torch.device("cpu"))
    except ThinwireError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    stripes = np.zeros((224, 224, 3), np.uint8)
    stripes[::8] = 255
    pictures = [stripes, np.roll(stripes, 3, axis=0), np.full_like(stripes, 32)]
    (rows,) = backbone.streams(RowFrames(each, None) for each in pictures)
    assert (backbone.side, rows.shape) == (224, (3, 384))
    assert np.linalg.norm(rows[0] - rows[1]) < np.linalg.norm(rows[0] - rows[2])
