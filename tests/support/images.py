"""A tiny data set, written in each format. Its classes differ in brightness."""

import gzip
import pickle
import struct

import numpy as np
from PIL import Image


def make(count, seed=0, classes=3):
    labels = np.arange(count) * classes // count
    noise = np.random.default_rng(seed).integers(60, size=(count, 32, 32, 3))
    return (noise + labels[:, None, None, None] * (190 // classes)).astype(np.uint8), labels


TRAIN, TEST = make(60), make(13, seed=1)


def planes(images):
    return images.transpose(0, 3, 1, 2).reshape(len(images), -1)


def cifar_10_batches():
    parts = zip(np.split(TRAIN[0], 5), np.split(TRAIN[1], 5), strict=True)
    return {f"data_batch_{n}": part for n, part in enumerate(parts, 1)} | {"test_batch": TEST}


def write_cifar_10_python(folder, protocol=2):
    for name, (images, labels) in cifar_10_batches().items():
        batch = {b"data": planes(images), b"labels": labels.tolist()}
        (folder / name).write_bytes(pickle.dumps(batch, protocol))


def write_cifar_10_python_2(folder):
    """The opcodes that Python 2 wrote for the published files, where strings are bytes."""

    def string(data):
        return b"T" + struct.pack("<I", len(data)) + data

    for name, (images, labels) in cifar_10_batches().items():
        array = (
            b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R(K\1K"
            + bytes([len(images)])
            + b"M\0\x0c\x86cnumpy\ndtype\nU\2u1K\0K\1\x87R(K\3U\1|NNNJ\xff\xff\xff\xff"
            + b"J\xff\xff\xff\xffK\0tb\x89"
            + string(planes(images).tobytes())
            + b"tb"
        )
        numbers = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
        fields = string(b"data") + array + string(b"labels") + numbers
        (folder / name).write_bytes(b"\x80\2}q\1(" + fields + b"u.")


def write_cifar_100_python(folder):
    for name, (images, labels) in {"train": TRAIN, "test": TEST}.items():
        batch = {"data": planes(images), "fine_labels": labels, "coarse_labels": [0] * len(labels)}
        (folder / name).write_bytes(pickle.dumps(batch, 5))


def write_cifar_10_binary(folder):
    for name, (images, labels) in cifar_10_batches().items():
        np.column_stack([labels, planes(images)]).astype(np.uint8).tofile(folder / f"{name}.bin")


def write_cifar_100_binary(folder):
    for name, (images, labels) in {"train": TRAIN, "test": TEST}.items():
        records = np.column_stack([0 * labels + 19, labels, planes(images)])
        records.astype(np.uint8).tofile(folder / f"{name}.bin")


def idx(array):
    header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_idx(folder):
    for name, (images, labels) in {"train": TRAIN, "t10k": TEST}.items():
        (folder / f"{name}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (folder / f"{name}-labels-idx1-ubyte").write_bytes(idx(labels))


def write_idx_with_other_names(folder):
    for name, array in zip("dcba", [*TRAIN, *TEST], strict=True):
        (folder / name).write_bytes(gzip.compress(idx(array)))


def write_folders(folder):
    for split, (images, labels) in {"train": TRAIN, "val": TEST}.items():
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            (folder / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / split / str(label) / f"{number:03}.PNG")
        (folder / split / ".DS_Store").write_bytes(b"\0")
        (folder / split / "0" / "._000.PNG").write_bytes(b"\0")
