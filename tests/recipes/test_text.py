import bz2
import gzip
import json
import os
import pty
import struct
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import safetensors.torch
import torch
from tensorboardX.proto.event_pb2 import Event

import thinwire as package
from support.commands import THINWIRE, in_process, thinwire
from thinwire.recipes import model_files
from thinwire.recipes.text import corpus
from thinwire.recipes.text.model import ByteTransformer, Shape
from thinwire.worker.metrics import latest_values

pytestmark = pytest.mark.usefixtures("workdir")

TEXT = "The café’s naïve robot counts: one, two, three.\n" * 60  # noqa: RUF001
TINY = ["--layers", "1", "--width", "32", "--context", "16"]


def train(*flags, launcher=in_process, status=0):
    Path("story.txt").write_text(TEXT, encoding="utf-8")
    return launcher("text", "train", "story.txt", *TINY, *flags, status=status)


def loaded(content):
    Path("file").write_bytes(content)
    text = corpus.load_corpus([Path("file")], 16)
    return bytes(torch.cat([text.train, text.validation]).tolist())


def test_train_then_sample():
    output = train("--steps", "300", "--lr", "0.01", "--compress", "int4").stdout
    assert "step 300/300  validation/loss 0.0" in output
    assert "\x1b" not in output
    greedy = in_process(
        "text", "sample", "--prompt", "The caf", "--length", "30", "--temperature", "0"
    )
    assert greedy.stdout == TEXT[:33] + "\n"


def test_metrics_are_json_lines_and_tensorboard_events():
    train("--steps", "10", "--log-every", "5")
    header, *records = map(json.loads, Path("runs/text/metrics.jsonl").read_text().splitlines())
    assert (header["format"], header["settings"]["compress"]) == (1, "dense")
    assert [record["step"] for record in records] == [5, 10, 10]

    (events,) = Path("runs/text/tensorboard").iterdir()
    data, losses = events.read_bytes(), {}
    while data:
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        if event.summary.value and event.summary.value[0].tag == "train/loss":
            losses[event.step] = event.summary.value[0].simple_value
    assert losses == pytest.approx({each["step"]: each["train/loss"] for each in records[:2]})


def test_under_thin_the_model_that_is_saved_is_the_shared_one_that_was_judged():
    train("--steps", "21", "--lr", "0.02", "--compress", "thin")
    saved = safetensors.torch.load_file("runs/text/model.safetensors")
    (folder,) = Path("runs/text").glob("step-*")
    state = safetensors.torch.load_file(folder / "shared.safetensors")
    for name, weights in saved.items():
        assert torch.equal(weights, state[f"wire/tensors/shared/{name}"])
    assert not torch.equal(saved["head.weight"], state["wire/tensors/local/head.weight"])

    model = ByteTransformer(Shape(layers=1, width=32, context=16))
    model.load_state_dict(saved)
    windows = corpus.load_corpus([Path("story.txt")], 16).validation.unfold(0, 17, 16).long()
    loss = torch.nn.functional.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:])
    assert loss.item() == pytest.approx(latest_values(Path("runs/text"))["validation/loss"], 1e-5)


def test_two_ranks_match_one_that_accumulates():
    flags = ["--steps", "20", "--optimizer", "sgd"]
    together = train(*flags, "-n", "2", "--run-dir", "two", launcher=thinwire).stdout
    alone = train(*flags, "--accumulate", "2", "--run-dir", "one").stdout
    for traffic in ("fewer bytes", "and sent"):
        assert traffic in together
        assert traffic not in alone
    one, two = (safetensors.torch.load_file(f"{name}/model.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(one, two, atol=1e-5, rtol=0)
    loss = latest_values(Path("one"))["validation/loss"]
    assert latest_values(Path("two"))["validation/loss"] == pytest.approx(loss, abs=1e-4)


@pytest.mark.parametrize(("precision", "spec"), [("bf16", "int8"), ("fp16", "dgc:density=0.1")])
def test_mixed_precision_stays_close(precision, spec):
    losses = []
    for choice in ("fp32", precision):
        train("--steps", "20", "--compress", spec, "--precision", choice, "--fresh")
        losses.append(latest_values(Path("runs/text"))["validation/loss"])
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], abs=0.1)


def test_a_terminal_gets_a_live_line():
    screen, terminal = pty.openpty()
    command = [*THINWIRE, "text", "train", *TINY, "--steps", "40"]
    with subprocess.Popen(
        command, stdout=terminal, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert process.returncode == 0
    assert b"\x1b[2K" in shown
    assert b"step 20/40" not in shown
    assert b"validation/loss" in shown


def test_divergence_stops_the_run():
    done = train("--optimizer", "sgd", "--lr", "1e9", "--clip", "0", status=1)
    assert "the loss is nan at step 20; lower --lr" in done.stderr


def test_the_model_cannot_see_ahead():
    model, text = ByteTransformer(Shape(context=8)), torch.arange(8)[None]
    changed = model(text.where(text < 5, 99)) - model(text)
    assert changed.abs().amax(dim=2)[0].gt(1e-6).tolist() == [False] * 5 + [True] * 3


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        b"\xfe\xff" + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        (TEXT + "\r\n" * 99).encode(),
        gzip.compress(TEXT.encode("utf-16")),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.rstrip().encode(),
        gzip.compress(TEXT.encode()),
        bz2.compress(TEXT.encode()),
    ],
    ids=range(11),
)
def test_text_is_the_same_however_it_was_saved(content, monkeypatch):
    monkeypatch.setattr(corpus, "_PIECE_CHARACTERS", 47)
    assert loaded(content) == TEXT.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has 0 bytes"),
        (b"short", "needs at least 340"),
        (TEXT.encode("utf-16-le"), "zero byte"),
        (TEXT.encode("utf-16")[:-1], "is damaged .*utf-16"),
        (gzip.compress(TEXT.encode())[:-9], "is damaged .*ended before"),
        (gzip.compress(b"a" * 20_000), "larger than"),
        (TEXT.encode() + "Привет".encode("cp1251"), "line 61, is not UTF-8"),
        (b"PK\3\4\x14\0", "unpack it"),
    ],
    ids=range(8),
)
def test_what_is_not_usable_text(content, message, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_BYTES", 10_000)
    with pytest.raises(package.ThinwireError, match=message):
        loaded(content)


@pytest.mark.parametrize("name", ["unpacked.txt.gz", "-"])
def test_a_name_does_not_decide_how_a_file_is_read(name):
    Path(name).write_text(TEXT, encoding="utf-8")
    text = corpus.load_corpus([Path(name)], 16)
    assert bytes(torch.cat([text.train, text.validation]).tolist()) == TEXT.encode()


def test_folders_and_the_built_in_data(workdir):
    (workdir / "book/part").mkdir(parents=True)
    (workdir / "book/part/loop").symlink_to(workdir / "book")
    (workdir / "book/part/one.txt").write_text(TEXT, encoding="utf-8")
    (workdir / "book/cover.png").write_bytes(b"\x89PNG\0")
    (workdir / "book/.DS_Store").write_bytes(b"junk")
    text = corpus.load_corpus([Path("book")], 16)
    assert len(text.train) + len(text.validation) == len(TEXT.encode())
    assert text.remarks == ["skipped 1 file(s) that are not text, such as book/cover.png"]
    assert b"class ArgumentParser" in corpus.load_corpus([], 64).train.numpy().tobytes()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("two", "version https://git-lfs.github.com/spec/v1\r\n".encode("utf-8-sig"), "lfs pull"),
        ("two", b"/annex/objects/SHA256E-s9--00.txt\n", "git annex get"),
        ("two", TEXT.encode("cp1252"), "line 1, is not UTF-8"),
        ("two.TXT", TEXT.encode("utf-16-le"), "zero byte"),
        ("two.gz", gzip.compress(gzip.compress(TEXT.encode())), "unpack it"),
        ("two.txt", None, "a link that leads nowhere"),
    ],
    ids=range(6),
)
def test_text_in_a_folder_is_never_misread_or_skipped(name, content, message):
    Path("one.txt").write_text(TEXT, encoding="utf-8")
    Path(name).write_bytes(content) if content else Path(name).symlink_to("gone")
    with pytest.raises(package.ThinwireError, match=message):
        corpus.load_corpus([Path()], 16)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 0", "--steps must be above 0"),
        ("--lr nan", "--lr must be above 0"),
        ("--heads 5", "does not divide"),
        ("--width 100000", "limits"),
        ("--seed -1", "--seed must be from 0"),
        ("--compress dgc --optimizer adamw", "with AdamW use auto"),
        ("--compress int3", "unknown method"),
        ("--run-dir story.txt", "is a file"),
    ],
)
def test_wrong_flags(flags, message):
    assert message in train(*flags.split(), status=2).stderr


def test_model_files_that_cannot_be_used():
    def refusal(status=1):
        return in_process("text", "sample", "model.safetensors", status=status).stderr

    assert "there is no model" in refusal(status=2)
    model, path = ByteTransformer(Shape(layers=1)), Path("model.safetensors")
    model_files.save_model(Path(), model, "text", {"layers": 2})
    assert "does not fit the model" in refusal()
    model_files.save_model(Path(), model, "text", {"colour": 2})
    assert "damaged description" in refusal()
    model_files.save_model(Path(), model, "image", {})
    assert "from the image recipe" in refusal(status=2)
    path.write_bytes(path.read_bytes()[:-10])
    assert "cut short" in refusal()
    safetensors.torch.save_file({}, path)
    assert "was not saved by" in refusal()
    safetensors.torch.save_file({}, path, {"thinwire": '{"format": 2}'})
    assert "upgrade" in refusal()


def test_model_format_1_opens_and_its_output_stays_text():
    shape = {"layers": 1, "width": 4, "heads": 1, "context": 2}
    sizes = {"bytes": (256, 4), "positions": (2, 4), "norm": (4,), "head": (256, 4)}
    block = {"attention_norm": (4,), "attention_in": (12, 4), "attention_out": (4, 4)}
    block |= {"mlp.0": (4,), "mlp.1": (16, 4), "mlp.3": (4, 16)}
    sizes |= {f"blocks.0.{name}": size for name, size in block.items()}
    weights = {f"{name}.weight": torch.zeros(size) for name, size in sizes.items()}
    weights |= {f"{name}.bias": torch.zeros(size[0]) for name, size in list(sizes.items())[2:]}
    weights["head.bias"][0x1B] = 100
    header = json.dumps({"format": 1, "recipe": "text", "details": shape})
    safetensors.torch.save_file(weights, "model.safetensors", {"thinwire": header})
    output = in_process("text", "sample", ".", "--prompt", "[red]", "--length", "2").stdout
    assert output == "[red]\\x1b\\x1b\n"
