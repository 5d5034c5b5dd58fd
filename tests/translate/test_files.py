"""Text as people save it, and data folders as fairseq writes them."""

import gzip
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest

from support.commands import ROOT
from support.translation import contents, preprocess, replace_line, translate, write_texts
from thinwire import ThinwireError
from thinwire.recipes.translate import lines
from thinwire.recipes.translate.corpus import Corpus, DataOptions

DATA = ROOT.parent / "shared/data"
needs_multi30k = pytest.mark.skipif(
    not (DATA / "multi30k-binarized").is_dir(), reason="Multi30k and fairseq's files are absent"
)


@pytest.fixture(autouse=True)
def _texts(workdir):
    write_texts()


def opened(folder="data-bin", **options):
    return Corpus(DataOptions(data=Path(folder), **options))


def sentences(side):
    return [side.gather(np.array([n]))[0].tolist() for n in range(len(side))]


@needs_multi30k
def test_multi30k_comes_out_as_fairseq_writes_it():
    with tarfile.open(DATA / "multi30k-binarized/fixtures.tar.gz") as fixtures:
        fixtures.extractall(filter="data")
    prefixes = [f"--{each}pref={DATA}/multi30k/{each}" for each in ("train", "valid", "test")]
    preprocess("--thresholdsrc=2", "--thresholdtgt=2", "--workers=2", prefixes=prefixes)
    assert contents("mmap").items() <= contents("data-bin").items()
    current, of_2017 = (opened(each).split("test") for each in ("mmap", "legacy"))
    assert [*map(sentences, current)] == [*map(sentences, of_2017)]
    assert sentences(of_2017.target)[0] == [4, 9, 6, 21, 85, 67, 2594, 20, 119, 5, 2]
    assert len(opened().batches(opened().split("train").sides, 4000, None)) == 117


def test_the_bytes_of_a_small_corpus():
    Path("train.de").write_text("b a c\n\nc <unk> b rare\n")
    Path("train.en").write_text("x\ny\nx\n")
    preprocess("--thresholdsrc", "2", "--nwordstgt", "5", prefixes=["--trainpref", "train"])
    files = contents("data-bin")
    assert files["dict.de.txt"] == b"b 2\nc 2\nmadeupword0000 0\nmadeupword0001 0\n"
    assert files["dict.en.txt"].startswith(b"x 2\nmadeupword0000 0\n")
    assert files["train.de-en.de.bin"] == struct.pack("<10H", 4, 3, 5, 2, 2, 5, 3, 4, 3, 2)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, 8, 3)
    assert files["train.de-en.de.idx"] == header + struct.pack("<3i3q", 4, 1, 5, 0, 8, 10)


def test_the_layout_of_2017_has_ids_that_are_one_too_high():
    preprocess()
    Path("data-bin/test.de-en.de.bin").write_bytes(struct.pack("<5i", 5, 6, 3, 7, 3))
    index = struct.pack("<5Q8q", 1, 4, 4, 2, 2, 0, 1, 2, 0, 3, 5, 3, 2)
    Path("data-bin/test.de-en.de.idx").write_bytes(b"TNTIDX\0\0" + index)
    Path("data-bin/test.de-en.en.bin").unlink()
    assert sentences(opened().split("test", needs_target=False).source) == [[4, 5, 2], [6, 2]]


@pytest.mark.parametrize(
    "saved",
    {
        "bom": lambda text: text.encode("utf-8-sig"),
        "a bom at each seam": lambda text: text.replace("\n", "\n\ufeff", 3).encode(),
        "crlf": lambda text: text.replace("\n", "\r\n").encode(),
        "cr": lambda text: text.replace("\n", "\r").encode(),
        "no last line end": lambda text: text.rstrip().encode(),
        "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        "gzip": lambda text: gzip.compress(text.encode()),
        **{
            f"U+{ord(each):04X}": lambda text, each=each: text.replace(" ", each).encode()
            for each in "\r\t\v\f\x1c\x85\xa0\u2028\u2029"
        },
    }.items(),
    ids=lambda each: each[0],
)
def test_however_one_side_is_saved_the_pairs_are_the_same(saved):
    preprocess("--destdir", "clean")
    for path in Path().glob("*.de"):
        path.write_bytes(saved[1](path.read_text(encoding="utf-8")))
    preprocess()
    assert contents("data-bin") == contents("clean")


def test_workers_and_chunks_change_nothing(monkeypatch):
    preprocess("--destdir", "whole")
    monkeypatch.setattr(lines, "_CHUNK_CHARACTERS", 100)
    preprocess("--workers", "3")
    assert contents("data-bin") == contents("whole")
    replace_line("train.en", 333, b"one " * 1022)
    assert (
        "train.en, line 333, has 1,023 tokens"
        in preprocess("--workers", "3", "--destdir", "other", status=1).stderr
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"one\ntwo", "test.en has 31 lines, but test.de has 30, so line 31 has no partner"),
        (b"caf\xe9", "test.en, line 7, is not UTF-8: it has byte 0xe9"),
        ("one".encode("utf-16-le"), "test.en, line 7, has a zero byte"),
        (b"one " * 1022, "test.en, line 7, has 1,023 tokens with its end marker"),
        (b"x" * 2**21, "test.en, line 7, is over 1,048,576 characters long"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_bad_text_is_named_and_leaves_the_folder_as_it_was(line, message):
    preprocess()
    before = contents("data-bin")
    replace_line("test.en", 7, line)
    assert message in preprocess(status=1).stderr
    assert contents("data-bin") == before


def test_odd_words_survive_their_dictionary():
    Path("train.de").write_text("a \ufeff \ufeffa \ufeff\n", encoding="utf-8")
    Path("train.en").write_text("b\n")
    Path("words").write_text("  b 2\n<unk> 1 #fairseq:overwrite\n")
    for _ in range(2):
        preprocess("--tgtdict", "words", prefixes=["--trainpref", "train"])
    source, target = opened().dictionaries
    assert source.words[4:7] == ["\ufeff", "a", "\ufeffa"]
    assert target.words[4:] == ["b", "<unk>"]


def test_dictionaries_can_be_joined_and_reused_but_not_replaced():
    preprocess("--joined-dictionary")
    files = contents("data-bin")
    assert files["dict.de.txt"] == files["dict.en.txt"]
    assert len(opened().dictionaries[0]) == 24
    assert "dict.de.txt exists and differs" in preprocess(status=2).stderr
    Path("words").write_bytes(
        b"\xef\xbb\xbf" + files["dict.de.txt"].replace(b"\n", b"\r\n") + b"\n"
    )
    preprocess("--srcdict=words", "--tgtdict=words", prefixes=["--testpref", "test,valid"])
    assert contents("data-bin")["test1.de-en.de.bin"] == files["valid.de-en.de.bin"]
    for line, message in ((b"two", "is not `word count`"), (b"<pad> 3", "repeats the word")):
        replace_line("words", 3, line)
        assert f"words, line 3, {message}" in preprocess("--srcdict=words", status=1).stderr


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("bin", lambda data: data[:-3], r"en\.bin is cut short at line 30 of 30"),
        ("bin", lambda data: b"", r"en\.bin is cut short at line 1 of 30"),
        ("bin", lambda data: data * 2, r"en\.bin goes on after line 30"),
        ("bin", lambda data: data[:-2] + b"\xff\x00", r"line 30, has id 255, but .*ends at 15"),
        ("bin", lambda data: b"version https://git-lfs.github.com", "git lfs pull"),
        ("idx", lambda data: data[:-1], r"en\.idx is cut short"),
        ("idx", lambda data: data[:12], r"en\.idx is cut short"),
        ("idx", lambda data: data[:18] + b"\xff" * 8 + data[26:], r"en\.idx is cut short"),
        ("idx", lambda data: data[:26] + b"\xff" * 4 + data[30:], "is damaged at line 1"),
        ("idx", lambda data: b"hello", r"en\.idx is not an index"),
    ],
)
def test_damaged_data_is_named(suffix, damage, message):
    preprocess()
    path = Path(f"data-bin/test.de-en.en.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ThinwireError, match=message):
        sentences(opened().split("test").target)


def test_languages_come_from_the_names_and_either_direction_serves():
    preprocess()
    assert opened().languages == ("de", "en")
    backwards = opened(source_lang="en")
    assert sentences(backwards.split("test").source) == sentences(opened().split("test").target)
    preprocess("-s", "en", "-t", "de")
    with pytest.raises(ThinwireError, match=r"give --source-lang .* holds de-en, en-de"):
        opened()


@pytest.mark.parametrize(("tokens", "count"), [(7, None), (50, None), (200, 5), (10**6, None)])
def test_batches_hold_each_pair_once_and_keep_their_limits(tokens, count):
    preprocess()
    sides = opened().split("train").sides
    batches = opened().batches(sides, tokens, count)
    assert sorted(np.concatenate(batches)) == list(range(400))
    for batch in batches:
        assert len(batch) * max(side.lengths[batch].max() for side in sides) <= tokens
        assert len(batch) <= (count or 400)
    assert len(batches) <= 400 / min(tokens // 7, count or 400) + 1


def test_long_sentences_stop_training_unless_they_may_be_left_out():
    replace_line("train.en", 9, b"one " * 1500)
    preprocess("--keep-long")
    message = translate("train", "data-bin", status=1).stderr
    assert "train.de-en.en.bin, line 9, has 1,501 tokens" in message
    corpus = opened(skip_invalid_size_inputs_valid_test=True)
    assert 8 not in np.concatenate(corpus.batches(corpus.split("train").sides, 4000, None))
    assert corpus.remarks[0].endswith("line 9")
