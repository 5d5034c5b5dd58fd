import itertools
import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from support import images as data
from support.commands import in_process, script, thinwire
from thinwire.recipes.image import cifar
from thinwire.recipes.image.models import build_model
from thinwire.recipes.image.presets import PRESETS
from thinwire.recipes.image.train import ImageTraining, make_optimizer, prepare
from thinwire.recipes.image.transforms import View
from thinwire.worker.metrics import latest_values

VIEW = View(style="cifar", channels=3, height=32, width=32)
QUICK = ["--epochs", "1", "--batch-size", "20", "--image-size", "8"]


@pytest.fixture(autouse=True)
def _data(workdir, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    data.write_folders(workdir / "data")


def evaluate(*flags):
    return json.loads(in_process("image", "evaluate", "data", "--json", *flags).stdout)


def test_two_ranks_learn_with_dgc_and_the_saved_model_scores_the_same():
    flags = "-n 2 --compress dgc:density=0.01 --epochs 20 --batch-size 6 --image-size 16 --lr 0.01"
    output = thinwire("image", "train", "data", *flags.split()).stdout
    assert "dgc:density=0.01,warmup_steps=10," in output
    trained, scores = latest_values(Path("runs/image")), evaluate()
    assert scores["acc/test_top1"] > 90
    assert scores == pytest.approx({name: trained[name] for name in scores}, abs=1e-4)

    shutil.rmtree("data/train")
    shutil.rmtree("data/val/0")
    assert evaluate()["acc/test_top1"] > 85  # Classes are matched by name, not by position.
    Path("data/val/2").rename("data/val/zebra")
    assert "'zebra'" in in_process("image", "evaluate", "data", status=2).stderr


def test_a_users_model_with_the_imagenet_preset():
    source = """
        from torch import nn
        def build(num_classes):
            model = nn.Sequential(nn.Flatten(), nn.Linear(192, num_classes))
            model[0].never_used = nn.Linear(2, 2)
            return model
        def narrow(): return build(2)
        def text(): return "model"
        """
    script(source, "mine.py")
    in_process("image", "train", "data", *QUICK, "--preset", "imagenet", "--model", "mine:build")
    assert "add --model mine:build" in in_process("image", "evaluate", "data", status=2).stderr
    trained = latest_values(Path("runs/image"))["loss/test"]
    assert evaluate("--model", "mine:build")["loss/test"] == pytest.approx(trained, abs=1e-5)
    for model, message in [
        ("mine:narrow", "logits of shape (2, 3), not (2, 2)"),
        ("mine:text", "returned a str"),
        ("mine:absent", "no attribute 'absent'"),
        ("yours:build", "No module named 'yours'"),
        ("resnet21", "choose from: resnet20, resnet110"),
    ]:
        assert (
            message
            in in_process("image", "train", "data", *QUICK, "--model", model, status=2).stderr
        )


def test_loader_workers_change_nothing_and_a_bad_file_is_named():
    losses = []
    for workers in "01":
        in_process("image", "train", "data", *QUICK, "--workers", workers, "--fresh")
        losses.append(latest_values(Path("runs/image"))["loss/test"])
    assert losses[0] == losses[1]
    Path("data/train/0/001.PNG").write_bytes(b"")
    done = in_process("image", "train", "data", *QUICK, "--workers", "1", "--fresh", status=1)
    assert "cannot read the image data/train/0/001.PNG: it is empty" in done.stderr
    assert "Traceback" not in done.stderr

    Path("data/train/0/000.PNG").write_text("version https://git-lfs.github.com/spec/v1")
    Path("data/val/1/005.PNG").write_text("<!DOCTYPE html>")
    done = in_process("image", "train", "data", *QUICK, "--max-bad", "2", "--fresh")
    assert "000.PNG: it is a Git LFS pointer" in done.stderr
    listed = Path("runs/image/bad-samples.jsonl").read_text().splitlines()
    files = sorted(json.loads(line)["file"] for line in listed)
    assert files == ["data/train/0/000.PNG", "data/train/0/001.PNG", "data/val/1/005.PNG"]
    assert "it is a web page" in in_process("image", "evaluate", "data", status=1).stderr
    assert evaluate("--max-bad", "1")["acc/test_top5"] == 100


def test_a_batch_larger_than_the_data():
    assert "only 60; lower --batch-size" in in_process("image", "train", "data", status=2).stderr


@pytest.mark.parametrize(("name", "size"), [("resnet20", 269_722), ("resnet110", 1_727_962)])
def test_the_resnets_have_the_published_sizes(name, size):
    model = build_model(name, 10, VIEW)
    assert sum(param.numel() for param in model.parameters()) == size
    assert model(torch.zeros(2, 3, 33, 28)).shape == (2, 10)


def test_the_presets_follow_the_published_schedules():
    def rate(preset, epoch):
        return PRESETS[preset].rate(round(epoch * 10), per_epoch=10, ranks=8, accumulate=1)

    cosine = 0.4 * (1 + math.cos(math.pi * 95 / 195))
    assert [rate("cifar", at) for at in (0, 2.5, 5, 100.9)] == pytest.approx(
        [0.1, 0.45, 0.8, cosine]
    )
    drops = [rate("imagenet", at) for at in (0, 29.9, 30, 60, 80)]
    assert drops == pytest.approx([0.0125, 0.1, 0.01, 0.001, 0.0001])

    model = build_model("resnet20", 10, VIEW)
    decayed, spared = make_optimizer(model, PRESETS["imagenet"]).param_groups
    assert (decayed["weight_decay"], decayed["nesterov"]) == (1e-4, True)
    assert (spared["weight_decay"], len(spared["params"])) == (0, 2 * 19)


def test_classes_that_differ_by_a_mirror_or_a_shift_stay_apart():
    wedge, dice = np.pad(np.tri(4), ((2, 2), (1, 3))), np.random.default_rng(0)
    shapes = {"wedge": wedge, "mirrored": wedge[:, ::-1], "shifted": np.roll(wedge, 2, axis=1)}
    for split, name, number in itertools.product(("train", "val"), shapes, range(16)):
        Path("signs", split, name).mkdir(parents=True, exist_ok=True)
        pixels = (200 * shapes[name] + dice.integers(50, size=(8, 8))).astype(np.uint8)
        Image.fromarray(pixels).save(f"signs/{split}/{name}/{number}.png")
    flags = ["signs", "--epochs", "10", "--batch-size", "12", "--lr", "0.02"]
    assert "not augmented" in in_process("image", "train", *flags).stderr
    assert latest_values(Path("runs/image"))["acc/test_top1"] == 100


def test_the_edges_of_wide_images_are_kept_and_a_run_keeps_its_view():
    for split, (name, column) in itertools.product(("train", "val"), [("left", 0), ("right", 70)]):
        Path("wide", split, name).mkdir(parents=True)
        image = Image.new("L", (80, 20))
        image.paste(255, (column, 0, column + 10, 20))
        for number in range(8):
            image.save(f"wide/{split}/{name}/{number}.png")
    flags = ["image", "train", "wide", "--image-size", "8", "--batch-size", "8", "--lr", "0.01"]
    in_process(*flags, "--epochs", "10")
    assert (
        json.loads(in_process("image", "evaluate", "wide", "--json").stdout)["acc/test_top1"] == 100
    )
    in_process(*flags, "--epochs", "1", "--fresh", "--preset", "cifar")
    in_process(*flags, "--epochs", "2")
    assert latest_values(Path("runs/image"))["acc/test_top1"] == 50


def test_augmentation_comes_from_a_named_preset_or_the_flag_or_cifar_itself(monkeypatch):
    def augment(folder="data", **flags):
        return prepare(ImageTraining(data=Path(folder), **flags)).augment

    Path("batches").mkdir()
    data.write_cifar_10_binary(Path("batches"))
    assert augment() == augment("batches") == augment(preset="cifar", augment=()) == ()
    assert augment(augment=("shift",)) == ("shift",)
    monkeypatch.setattr(cifar, "_PUBLISHED_SIZES", (60, 13))
    assert augment(preset="cifar") == augment("batches") == ("shift", "mirror")


def test_augmentation_shifts_by_up_to_four_and_mirrors():
    image, random = torch.zeros(3, 32, 32, dtype=torch.uint8), np.random.default_rng(0)
    image[:, 10, 8], augment = 1, PRESETS["cifar"].augment
    places = torch.cat([VIEW.for_training(image, augment, random)[0].nonzero() for _ in range(400)])
    assert set(places[:, 0].tolist()) == set(range(6, 15))
    assert set(places[:, 1].tolist()) == {*range(4, 13), *range(19, 28)}
