"""A run folder belongs to one user and one set of data, wherever that lies."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import captioning, images, translation
from support.commands import in_process
from thinwire.recipes import fingerprint

pytestmark = pytest.mark.usefixtures("workdir")

STORY = "One, two, three: the robot counts.\n" * 20
FORMAT_1 = Path(__file__).with_name("format-1")
"""From thinwire's first release, by `text("story.txt", 4)` on STORY."""


def text(place, length):
    shape = ["--layers", "1", "--width", "4", "--heads", "1", "--context", "4"]
    return ["text", "train", place, *shape, "--lr", "0.1", "--steps", length]


def image(place, length):
    return ["image", "train", place, "--batch-size", "30", "--image-size", "8", "--epochs", length]


def translate(place, length):
    return ["translate", "train", place, *translation.TINY, "--max-epoch", length]


def caption(place, length):
    flags = ["--cfgs-file", "yc2.yml", "--feature-root", place, "--max-epochs", length]
    return ["caption", "train", *captioning.TINY, *flags]


def rewrite(path, change):
    """With the size and the time that it had."""
    before = path.stat()
    path.write_bytes(change(path.read_bytes()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def write_text():
    Path("data").write_text(STORY)
    return lambda place: rewrite(place, lambda data: data.replace(b"One", b"Six", 1))


def write_image_folders():
    images.write_folders(Path("data"))
    Image.new("RGB", (8, 8)).save("data/train/1/flat.bmp")
    return lambda place: rewrite(place / "train/1/flat.bmp", lambda data: data[:-1] + b"\1")


def write_idx():
    Path("data").mkdir()
    images.write_idx(Path("data"))
    return lambda place: rewrite(place / "train-labels-idx1-ubyte", lambda d: d[:-1] + b"\0")


def write_sentences():
    translation.write_texts((40, 8, 8))
    translation.preprocess("--destdir", "data")

    def another_first_word(data):
        return bytes([4 + (data[0] == 4)]) + data[1:]

    return lambda place: rewrite(place / "train.de-en.en.bin", another_first_word)


def write_features():
    captioning.write_dataset()
    Path("features").rename("data")
    last = np.float32(9).tobytes()
    return lambda place: rewrite(place / "training/t1_bn.npy", lambda data: data[:-4] + last)


def run(command, *flags, status=0):
    return in_process(*command, "--run-dir", "run", *flags, status=status).stderr


def models(folder="run"):
    files = [*Path(folder).glob("*.safetensors"), *Path(folder).glob("*.pt")]
    assert files
    return {file.name: file.read_bytes() for file in files}


@pytest.mark.parametrize(
    ("recipe", "write"),
    [
        (text, write_text),
        (image, write_image_folders),
        (image, write_idx),
        (translate, write_sentences),
        (caption, write_features),
    ],
)
def test_data_may_move_but_not_change(recipe, write):
    change = write()
    run(recipe("data", 1))
    first = models()
    subprocess.run(["cp", "-r", "data", "moved"], check=True)
    assert "this run has finished" in run(recipe("moved", 1))

    change(Path("data"))
    for length, flags in ((1, []), (2, []), (1, ["--allow-new-data"])):
        assert "run holds a run on other data" in run(recipe("data", length), *flags, status=2)
    assert models() == first
    assert "the data has changed" in run(recipe("data", 2), "--allow-new-data")
    assert models("run/previous-1") == first
    assert [name for name in models() if "best" in name]
    assert "other data" in run(recipe("moved", 2), status=2)


def test_other_captions_are_other_data():
    write_features()
    run(caption("data", 1))
    content = captioning.read_json("annotations.json")
    content["database"]["v0"]["annotations"][0]["sentence"] += " Cook."
    captioning.write_json("annotations.json", content)
    assert "other data" in run(caption("data", 1), status=2)


def test_fresh_and_lost_checkpoints_keep_the_earlier_model():
    change = write_text()
    run(text("data", 2))
    first = models()
    change(Path("data"))
    run(text("data", 2), "--fresh")
    second = models()
    shutil.rmtree("run/step-00000002")
    run(text("data", 3))
    assert (models("run/previous-1"), models("run/previous-2")) == (first, second)


def test_files_are_read_again_only_if_they_have_been_touched(monkeypatch):
    Path("file").write_text("a")
    earlier = fingerprint.fingerprint_of([Path("file")])
    monkeypatch.delattr(fingerprint.hashlib, "file_digest")
    assert fingerprint.fingerprint_of([Path("file")], earlier) == earlier


def test_a_run_of_format_1_resumes_on_its_own_data_alone():
    shutil.copytree(FORMAT_1, "run")
    Path("story.txt").write_text(STORY[::-1])
    for length in (4, 6):
        assert "other data" in run(text("story.txt", length), status=2)
    assert models() == models(FORMAT_1)
    Path("moved.txt").write_text(STORY)
    assert "has finished, at step 4" in run(text("moved.txt", 4))
    assert "resuming from step 4" in run(text("moved.txt", 6))
    assert Path("run").stat().st_mode & 0o077 == 0
    Path("moved.txt").write_text(STORY.replace("One", "Six", 1))
    assert "other data" in run(text("moved.txt", 6), status=2)


@pytest.mark.parametrize(("recipe", "write"), [(text, write_text), (caption, write_features)])
def test_a_run_folder_is_private_ignored_by_git_and_free_of_secrets(recipe, write, monkeypatch):
    write()
    monkeypatch.setenv("BUCKET_TOKEN", "a1b2c3d4")
    Path("data").rename("data-a1b2c3d4")
    run(recipe("data-a1b2c3d4", 1))
    assert Path("run").stat().st_mode & 0o077 == 0
    subprocess.run(["git", "init", "-q"], check=True)
    assert not subprocess.check_output(["git", "status", "--short", "-uall", "run"])
    files = [file for file in Path("run").rglob("*") if file.is_file()]
    assert not [file for file in files if b"a1b2c3d4" in file.read_bytes()]
