"""Raw text, references, alignments and the kinds of search."""

import functools
import re
import shutil
from pathlib import Path

import pytest
import torch

from support.translation import (
    ADAM,
    BEST,
    fields,
    generate,
    interactive,
    preprocess,
    replace_line,
    train,
    translate,
    write_texts,
)
from thinwire.recipes.translate import choices
from thinwire.recipes.translate.bpe import Codes
from thinwire.recipes.translate.constraints import Unmet


def lines(name):
    return Path(name).read_text(encoding="utf-8").splitlines()


def test_raw_text_from_a_folder_with_only_a_model_and_its_dictionaries(workdir):
    for split in ("train", "valid", "test"):
        Path(f"{split}.de").write_text("ein h@@ und @-@ ei !\nein ei .\n" * 8)
        Path(f"{split}.en").write_text("a do@@ g &apos;s egg !\nan egg .\n" * 8)
    preprocess()
    train("--optimizer=adam", "--lr=0.02", "--dropout=0", "--batch-size=2", "--max-epoch=3")
    Path("shipped").mkdir()
    shutil.copy(BEST, "shipped/model.pt")
    for path in Path("data-bin").glob("dict.*"):
        shutil.copy(path, "shipped")
    Path("input").write_text("ein hund-ei!\nein ei.\n")
    command = ["--path", "shipped/model.pt", "shipped", "--input=input", "--tokenizer", "moses"]
    command += ["--bpe", "subword_nmt"]
    assert "needs --bpe-codes" in translate("interactive", *command, status=2).stderr
    Path("shipped/bpecodes").write_text(
        "#version: 0.2\ne i</w>\ne i\nei n</w>\nu n\nun d</w>\n@ -\n@- @</w>\n"
    )
    output = translate("interactive", *command, "--bpe-codes", "shipped/bpecodes")
    assert fields(output, "S") == ["ein h@@ und @-@ ei !", "ein ei ."]
    assert fields(output, "H") == ["a do@@ g &apos;s egg !", "an egg ."]
    assert fields(output, "D") == ["a dog's egg!", "an egg."]
    assert translate("generate", "-i", *command).stdout == output.stdout
    wrong = translate("interactive", *command, "--bpe-codes=shipped/dict.de.txt", status=1)
    assert "counts words" in wrong.stderr


@pytest.mark.parametrize(
    ("codes", "parts"),
    [
        ("#version: 0.2\na a\nb c</w>\naa a\n", "aaa@@ bc aa@@ a bc b@@ c@@ a"),
        ("a a 9\nb c</w> 5\naa a 2\n", "aaa@@ bc aa@@ a bc b@@ c@@ a"),
        ("a a\nb c\naa a\n", "aaa@@ bc aaa bc bc@@ a"),
        ("c </w>\nb c\n", "a@@ a@@ a@@ b@@ c a@@ a@@ a b@@ c bc@@ a"),
    ],
    ids=["0.2", "fastBPE", "0.1", "0.1 with an end"],
)
def test_each_kind_of_codes_marks_the_end_of_a_word_in_its_own_way(codes, parts, workdir):
    Path("codes").write_text(codes)
    split = Codes(Path("codes"), "@@").split
    assert [part for word in ("aaabc", "aaa", "bc", "bca") for part in split(word)] == parts.split()


def test_generate_scores_against_the_true_reference(workdir):
    write_texts((20, 4, 4))
    replace_line("test.en", 2, b"one qu@@ ix@@ ot@@ ic tw@@ o")
    Path("joined").write_text(Path("test.en").read_text().replace("@@ ", ""))
    preprocess()
    train("--max-update=1")
    output = generate(*(flags := ["--max-len-b=4", "--remove-bpe"]))
    assert fields(output, "T") == lines("joined")
    Path("ours").write_text("".join(f"{line}\n" for line in fields(output, "D")))
    on_tokens, standard = translate("score", "--sys=ours", "--ref=joined").stdout.splitlines()
    assert output.stdout.endswith(f"{standard}\nGenerate test with beam=5: {on_tokens}\n")

    Path("data-bin/test.de-en.en.txt").unlink()  # As in a folder that fairseq made.
    assert "6 of the reference's tokens are outside" in generate(*flags).stderr
    assert generate(*flags, "--ref=test.en").stdout == output.stdout
    assert "line 2 has other tokens" in generate(*flags, "--ref=joined", status=1).stderr


@pytest.mark.usefixtures("model")
def test_hard_alignments_are_the_peaks_of_the_soft_ones():
    hard, soft = (fields(generate("--print-alignment", kind), "A") for kind in ("hard", "soft"))
    assert fields(generate("--print-alignment"), "A") == hard
    for pairs, rows, source in zip(hard, soft, lines("test.de"), strict=True):
        weights = torch.tensor([[*map(float, row.split(","))] for row in rows.split()])
        assert weights.shape[1] == len(source.split()) + 1
        assert weights.sum(1).tolist() == pytest.approx([1] * len(weights), abs=1e-4)
        peaks = weights[:-1, :-1].argmax(1).tolist()
        assert pairs.split() == [f"{peak}-{place}" for place, peak in enumerate(peaks)]


@pytest.mark.usefixtures("model")
def test_alignments_give_unknown_words_their_partners():
    sizes = [len(line.split()) for line in lines("train.de")]
    links = (" ".join(f"{n}-{size - 1 - n}" for n in range(size)) for size in sizes)
    Path("links").write_text("".join(f"{line}\n" for line in links))
    replace_line("test.de", 1, "Köln".encode())
    preprocess("--alignfile=links")
    unknowns = ["--unkpen=-99", "--max-len-b=1", "--replace-unk", "data-bin/alignment.de-en.txt"]
    assert fields(interactive("fünf\n", *unknowns), "H") == ["five"]
    assert fields(generate(*unknowns), "H")[0] == "Köln"
    replace_line("links", 3, b"0-0 0-9")
    assert "links, line 3, has '0-9'" in preprocess("--alignfile=links", status=1).stderr


@pytest.mark.usefixtures("model")
def test_rules_for_lengths_repeats_and_prefixes():
    def words(*flags):
        return [line.split() for line in fields(generate("--max-len-b=8", *flags), "H")]

    references = [line.split() for line in lines("test.en")]
    assert min(map(len, words("--min-len=7"))) == 7
    assert [*map(len, words("--match-source-len", "--unkpen=-99"))] == [*map(len, references)]
    assert any(len({*each}) < len(each) for each in references)
    assert all(len({*each}) == len(each) for each in words("--no-repeat-ngram-size=1"))
    found = words("--prefix-size=2", "--unkpen=-99")
    assert [each[:2] for each in found] == [each[:2] for each in references]
    assert any("<unk>" in each for each in found)


@pytest.mark.usefixtures("model")
def test_sampling_and_diverse_beams():
    def best(*flags):
        return fields(interactive("eins zwei drei\n", "--beam=4", "--max-len-b=6", *flags), "H")

    hot = ["--sampling", "--nbest=4", "--temperature=9"]
    assert best(*hot) == best(*hot) != best(*hot, "--seed=2")
    assert best(*hot, "--sampling-topk=1") == best(*hot, "--sampling-topp=0.01") == best() * 4
    groups = ["--nbest=4", "--diverse-beam-groups=4", "--diverse-beam-strength"]
    assert best(*groups, "0") == best() * 4
    assert len({each.split()[0] for each in best(*groups, "99")}) > 1
    assert best("--diversity-rate=1e-9", "--nbest=4") == best("--nbest=4")
    assert best("--diversity-rate=50", "--nbest=4") != best("--nbest=4")


def test_the_nucleus_is_the_fewest_words_that_reach_its_mass():
    log_probs = torch.tensor([[0.1, 0.5, 0.15, 0.25]]).log()
    choices.keep_likeliest(log_probs, -1, 0.7)
    assert log_probs.isfinite().tolist() == [[False, True, False, True]]


@pytest.mark.usefixtures("model")
def test_shards_write_their_own_sentences_to_files():
    found = []
    for shard in "01":
        flags = ["--batch-size=4", "--num-shards=2", "--shard-id", shard, "--results-path", shard]
        assert generate(*flags).stdout == ""
        found += re.findall(r"(?m)^H-(\d+)", Path(shard, "generate-test.txt").read_text())
    assert sorted(map(int, found)) == [*range(30)]


@pytest.mark.usefixtures("model")
def test_constraints_are_in_every_translation():
    def found(text, *flags):
        return fields(interactive(text, "--constraints", *flags), "H")

    text = "eins zwei drei\tone\teight seven\nvier fünf\nvier fünf\tfive\n"
    output = interactive(text, "--constraints")
    assert fields(output, "C") == ["one", "eight seven", "five"]
    first, *others = fields(output, "H")
    assert re.search("one.* eight seven", first)
    assert others == fields(interactive("vier fünf\n"), "H") * 2 == ["five four"] * 2
    assert found(text, "--buffer-size=3") == [first, *others]
    assert found("eins zwei\tone\ttwo\n", "unordered") == ["two one"]
    assert all(re.search("one.* two", each) for each in found("eins zwei\tone\ttwo\n", "--nbest=5"))
    assert found("eins\tsix six six\tsix\n", "--max-len-b=2") == ["six six six six"]
    hard = "eins\t</s>\neins\tsix six\nvier\tfive\n"
    output = interactive(hard, "--constraints", "--buffer-size=3", "--no-repeat-ngram-size=1")
    assert re.findall(r"line (\d), is translated without", output.stderr) == ["1", "2"]
    assert (
        fields(output, "H")[:2]
        == fields(interactive("eins\n", "--no-repeat-ngram-size=1"), "H") * 2
    )
    assert "five" in fields(output, "H")[2]
    assert "the dictionary lacks" in interactive("eins\tnine\n", "--constraints").stderr
    assert "plain beam" in interactive("eins\n", "--constraints", "--sampling", status=2).stderr


@pytest.mark.parametrize(
    ("phrases", "words", "left"),
    [
        ([(1, 1, 2)], [1, 1, 1, 2], 0),
        ([(1, 2), (1, 3)], [1, 3, 1], 1),
        ([(1, 2), (2, 3)], [1, 2, 3], 2),
        ([(1, 2, 3)], [1, 2, 4], 3),
    ],
    ids=["a false start", "a shared start", "no word counts twice", "abandoned"],
)
def test_what_is_left_of_the_constraints(phrases, words, left):
    unmet = functools.reduce(Unmet.after, words, Unmet(tuple(phrases), is_ordered=False))
    assert unmet.tokens == left


@pytest.mark.usefixtures("data")
def test_searching_on_finds_better_scores_and_never_worse_ones():
    def scores(*flags):
        output = generate("--beam=2", "--max-len-b=12", "--lenpen=2", *flags).stdout
        return torch.tensor([*map(float, re.findall(r"(?m)^H-\d+\t(\S+)", output))])

    train(*ADAM, "--max-epoch=2")
    gains = scores("--no-early-stop") - scores()
    assert gains.min() >= 0
    assert gains.max() > 0


@pytest.mark.usefixtures("data")
def test_retained_dropout_follows_the_seed():
    def scores(*flags):
        return fields(generate("--max-len-b=3", *flags), "P")

    train("--max-update=1", "--dropout=0.3")
    kept = scores("--retain-dropout")
    assert scores() == scores("--seed=2") != kept
    assert scores("--retain-dropout") == kept != scores("--retain-dropout", "--seed=2")
    for side in ("FConvEncoder", "FConvDecoder"):
        assert scores("--retain-dropout", "--retain-dropout-modules", side) not in (scores(), kept)
