import json
import sys
from pathlib import Path

import pytest
from PIL import Image

from support import images
from support.commands import in_process, script


@pytest.fixture(autouse=True)
def _own_modules(workdir, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


def problems(*arguments, status=1):
    report = json.loads(in_process("check-data", *arguments, "--json", status=status).stdout)
    return [(each["kind"], each["file"] or each["index"]) for each in report["problems"]]


def test_an_image_folder_as_people_have_it(workdir):
    images.write_folders(workdir / "data")
    for mode, name in [("L", "grey.JPG"), ("RGBA", "clear.png"), ("CMYK", "print.JPEG")]:
        Image.new(mode, (32, 32)).save(f"data/train/2/{name}")
    assert "checked 76 samples: no problems" in in_process("check-data", "data").stdout

    Path("data/train/0/000.PNG").write_bytes(b"")
    cut = Path("data/train/1/020.PNG")
    cut.write_bytes(cut.read_bytes()[:200])
    Image.new("RGB", (8, 32)).save("data/val/0/\x1b[2Jthin\n.png")
    Path("data/train/2/annexed.jpg").symlink_to("nowhere")
    assert problems("data") == [
        ("unreadable", "data/train/0/000.PNG"),
        ("unreadable", "data/train/1/020.PNG"),
        ("unreadable", "data/train/2/annexed.jpg"),
        ("odd-shape", "data/val/0/\x1b[2Jthin\n.png"),
    ]
    shown = in_process("check-data", "data/val", "--classes", "2", status=1).stdout
    assert (
        r"\x1b[2Jthin\n.png): sample[0] is uint8 [32, 8, 3], where most are uint8 [32, 32, 3]"
        in shown
    )
    assert (
        "label out of range: 4\n  sample 10 (data/val/2/009.PNG): sample[1] has the label 2"
        in shown
    )


SOURCE = """
    import numpy as np, torch
    from support.datasets import Numbers, Stream

    class Faulty(Numbers):
        def __init__(self):
            super().__init__(40, {3: "raise", 11: "segfault", 12: "block"})
        def __getitem__(self, index):
            super().__getitem__(index)
            image = torch.full((1 if index == 20 else 3, 4), torch.nan if index == 25 else 0.0)
            return {"image": image, "labels": torch.tensor([0, {30: 10, 31: -1}.get(index, -100)])}

    def sentences():
        return [(torch.zeros(n + 1, 7 if n == 9 else 8), n % 3) for n in range(30)]

    def stream():
        print("Files already downloaded")
        return Stream(Numbers(100)) + Stream(Numbers(100, {50: "raise"}))

    def arrays():
        return [[np.array([np.nan]), np.array(9), torch.eye(2).to_sparse_csr()]]

    def text():
        return "dataset"
    """


def test_a_factory():
    script(SOURCE, "mine.py")
    assert problems("mine:Faulty", "--classes", "10", "--timeout", "0.5") == [
        *(("unreadable", index) for index in (3, 11, 12)),
        ("odd-shape", 20),
        ("not-finite", 25),
        ("bad-label", 30),
        ("bad-label", 31),
    ]
    assert problems("mine:sentences", "--workers", "0", "--classes", "3") == [("odd-shape", 9)]
    assert problems("mine:arrays", "--classes", "3") == [("not-finite", 0), ("bad-label", 0)]
    assert problems("mine:stream") == [("unreadable", 150)]
    assert problems("mine:stream", "--limit", "100", status=0) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent", "absent does not exist"),
        ("mine.py", "is not a folder"),
        (".", "found no images"),
        ("yours:make", "No module named 'yours'"),
        ("mine:text", "gives a str"),
        ("mine:stream --classes 0", "--classes must be above 0"),
    ],
)
def test_wrong_calls(arguments, message):
    script(SOURCE, "mine.py")
    assert message in in_process("check-data", *arguments.split(), status=2).stderr
