import random
import re
import sys
from pathlib import Path

import pytest
from sacrebleu.metrics import BLEU

from support.commands import THINWIRE, run
from support.translation import translate
from thinwire.recipes.translate.bleu import by_sacrebleu, on_tokens

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.mark.parametrize("seed", range(8))
def test_bleu_on_tokens_is_sacrebleus_without_its_tokeniser(seed):
    chance = random.Random(seed)
    ours, theirs = (
        [" ".join(chance.choices("ab.", k=chance.randint(0, most))) for _ in range(30)]
        for most in (4 + 2 * seed, 12)
    )
    expected = BLEU(tokenize="none", smooth_method="none").corpus_score(ours, [theirs])
    numbers = re.findall(r"(?<!BLEU)\d[\d.]*", on_tokens(ours, theirs))
    lengths = expected.sys_len, expected.ref_len
    figures = [*expected.precisions, expected.bp, lengths[0] / lengths[1], *lengths]
    assert numbers[0] == f"{expected.score:.2f}"
    assert [*map(float, numbers[1:])] == pytest.approx(figures, abs=0.051)


def test_an_unknown_reference_word_matches_nothing():
    assert "BLEU4 = 0.00, 75.0/" in on_tokens(["a b <unk> d"], ["a b <unk> d"])
    line = by_sacrebleu(["a b <unk> d"], ["a b <<unk>> d"])
    assert " 75.0/" in line
    assert on_tokens([""], [""]).startswith("BLEU4 = 0.00")


def test_a_missing_extra_is_one_clear_error(monkeypatch):
    Path("ref").write_text("a b\n")
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    done = translate("score", "-s", "ref", "-r", "ref", status=1)
    assert 'run `pip install "thinwire[translate]"`' in done.stderr
    assert not done.stdout


def test_the_command():
    Path("ref").write_bytes("\ufeffThe cat sat on the mat.\r\n\r\nHello\u2028there\r\n".encode())
    Path("sys").write_text("the cat sat on the mat.\n\nHello there")
    tokens, standard = translate(
        "score", "-s", "sys", "-r", "ref", "--ignore-case"
    ).stdout.splitlines()
    assert (
        tokens
        == "BLEU4 = 100.00, 100.0/100.0/100.0/100.0 (BP=1.000, ratio=1.000, syslen=8, reflen=8)"
    )
    assert re.match(r"sacreBLEU\|nrefs:1\|case:lc\|.*tok:13a.*version:\S+ = 100.00 ", standard)
    piped = run(
        "sh",
        "-c",
        'head -2 sys | "$@"',
        "-",
        *THINWIRE,
        "translate",
        "score",
        "-r",
        "ref",
        status=1,
    )
    assert "ref has 3 lines, but standard input has 2" in piped.stderr
