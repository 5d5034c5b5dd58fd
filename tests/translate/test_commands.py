"""Training and translating, by fairseq's command lines."""

import argparse
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
from sacrebleu.metrics import BLEU

from support.commands import THINWIRE, thinwire
from support.translation import (
    ADAM,
    BEST,
    TINY,
    fields,
    generate,
    interactive,
    preprocess,
    records,
    replace_line,
    train,
    translate,
    weights,
    write_texts,
)


@pytest.mark.usefixtures("model")
def test_it_learns_and_prints_fairseqs_lines():
    output = generate("--beam", "3")
    assert fields(output, "S") == Path("test.de").read_text(encoding="utf-8").splitlines()
    assert fields(output, "T") == Path("test.en").read_text().splitlines()
    *_, standard, closing = output.stdout.splitlines()
    assert standard.startswith("sacreBLEU|")
    form = r"BLEU4 = (\S+), [\d./]+ \(BP=\S+, ratio=\S+, syslen=\d+, reflen=\d+\)"
    bleu = float(re.fullmatch(f"Generate test with beam=3: {form}", closing)[1])
    exact = BLEU(tokenize="none").corpus_score(fields(output, "H"), [fields(output, "T")])
    assert bleu == pytest.approx(exact.score, abs=0.005)
    # The control is the same run after one epoch. Training must close most of its gap to 100.
    early = generate("--beam=3", "--quiet", path="checkpoints/checkpoint1.pt").stdout
    assert 100 - bleu < (100 - float(re.search(form, early)[1])) / 4
    for words, scores, places in zip(*(fields(output, kind) for kind in "HPA"), strict=True):
        assert len(words.split()) == len(scores.split()) - 1 == len(places.split())
    score, scores = re.search(r"H-0\t(\S+).*\n.*\nP-0\t(.*)", output.stdout).groups()
    in_bits = torch.tensor([*map(float, scores.split())])
    assert float(score) == pytest.approx(in_bits.mean().item(), abs=1e-4)

    for flags in (["--batch-size=1"], ["--max-tokens=20"], ["--path", f"{BEST}:checkpoints"]):
        assert fields(generate("--beam", "3", *flags), "H") == fields(output, "H")
    assert generate("--beam=3", "--quiet").stdout.splitlines() == [standard, closing]
    assert len(fields(generate("--nbest=2", path="checkpoints/checkpoint_last.pt"), "H")) == 60
    Path("data-bin/test.de-en.en.bin").unlink()
    assert not re.search("BLEU|T-", generate().stdout)


@pytest.mark.usefixtures("model")
def test_interactive_keeps_its_lines_and_their_order():
    text = "\ufeffeins zwei drei\r\n\nvier\u2028fünf\n\x1b[31m acht\n"
    output = interactive(text, "--buffer-size", "3", "--batch-size", "2")
    assert fields(output, "H")[:3] == ["three two one", "", "five four"]
    assert fields(output, "S")[3] == "<unk> acht"
    assert fields(interactive(text), "H") == fields(output, "H")
    assert (
        "input, line 2, has 1,023 tokens" in interactive("eins\n" + "eins " * 1022, status=1).stderr
    )

    Path("pairs").write_text("Köln Cologne\n", encoding="utf-8")
    unknowns = ["--unkpen=-99", "--max-len-b=1", "--replace-unk"]
    assert fields(interactive("Köln\n\x1b[31m\n", *unknowns, "pairs"), "H") == [
        "Cologne",
        r"\x1b[31m",
    ]


@pytest.mark.usefixtures("model")
def test_interactive_answers_before_its_input_ends():
    command = [*THINWIRE, "translate", "interactive", "data-bin", "--path", BEST]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        print("eins zwei", file=job.stdin, flush=True)
        assert job.stdout.readline() == "S-0\teins zwei\n"
        assert job.stdout.readline().endswith("\ttwo one\n")
        job.communicate()
    assert job.returncode == 0


@pytest.mark.usefixtures("model")
def test_another_dictionary_is_named_with_its_line():
    replace_line("data-bin/dict.en.txt", 3, b"nine 5")
    for output in (generate(status=1), train(*ADAM, status=1)):
        assert re.search(
            r"dict\.en\.txt, line 3, has 'nine', but .* with '\w+' there", output.stderr
        )


class Intruder:
    def __reduce__(self):
        return os.mkdir, ("intruded",)


def save_as_fairseq(path, **extras):
    state, own = {"decoder.version": torch.ones(1)}, safetensors.torch.load_file(BEST)
    if "decoder.vocabulary.gain" not in own:
        own["decoder.vocabulary.weight"] = own["decoder.embedding.words"]
    for name, tensor in own.items():
        if "convolution.direction" in name:
            tensor = tensor.T.unflatten(0, (-1, 32))
        for ours, theirs in {
            r"embedding\.words": "embed_tokens.weight",
            r"embedding\.positions": "embed_positions.weight",
            r"layers\.(\d)\.(convolution)": r"\2s.\1",
            r"layers\.(\d)\.shortcut": r"projections.\1",
            r"layers\.(\d)\.query": r"attention.\1.in_projection",
            r"layers\.(\d)\.answer": r"attention.\1.out_projection",
            "first": "fc1",
            "last": "fc2",
            "vocabulary": "fc3",
            "direction": "weight_v",
            "gain": "weight_g",
        }.items():
            name = re.sub(ours, theirs, name)
        state[name] = tensor[:, None] if name.endswith("_g") else tensor
    torch.save({"model": state, "args": argparse.Namespace(arch="fconv"), **extras}, path)


@pytest.mark.usefixtures("model")
def test_fairseqs_own_checkpoints_are_read_and_never_run_or_replaced():
    Path("theirs").mkdir()
    save_as_fairseq(path := "theirs/checkpoint_last.pt")
    assert generate(path=path).stdout == generate().stdout
    assert "give it as --restore-file" in train("--save-dir", "theirs", status=2).stderr
    train("--save-dir", "tuned", "--restore-file", path, "--max-update", "1", "--lr", "1e-4")
    assert records("validation/loss", "tuned")[0] < 0.3
    train("--save-dir", "theirs", "--fresh", "--max-update", "1")
    assert generate(path="theirs/previous-1/checkpoint_last.pt").stdout == generate().stdout

    save_as_fairseq("bad.pt", extra=Intruder())
    assert "bad.pt cannot be read: it would run" in generate(path="bad.pt", status=1).stderr
    assert not Path("intruded").exists()
    for source in ("bad.pt", BEST):
        Path("cut.pt").write_bytes(Path(source).read_bytes()[:3000])
        assert "is cut short" in generate(path="cut.pt", status=1).stderr


@pytest.mark.usefixtures("data")
def test_shared_embeddings_and_layers_without_attention():
    flags = ["--share-input-output-embed", "--decoder-out-embed-dim=32", "--max-epoch=3"]
    train(*ADAM, *flags, "--decoder-attention", "[False, True]")
    first, last = safetensors.torch.load_file("checkpoints/checkpoint1.pt"), weights("checkpoints")
    assert [name for name in last if "vocabulary" in name] == ["decoder.vocabulary.bias"]
    assert {name.split(".")[2] for name in last if "query" in name} == {"1"}
    # The padding is never an input, so only the output layer can have moved its embedding.
    assert not torch.equal(*(each["decoder.embedding.words"][1] for each in (first, last)))
    scores = fields(generate("--score-reference", "--gen-subset=valid"), "P")
    bits = torch.tensor([float(each) for line in scores for each in line.split()])
    assert -bits.mean().item() == pytest.approx(min(records("validation/loss")), abs=1e-3)
    save_as_fairseq("theirs.pt")
    assert generate("--max-len-b=5", path="theirs.pt").stdout == generate("--max-len-b=5").stdout


@pytest.mark.usefixtures("data")
@pytest.mark.parametrize("flags", [[], ["--sentence-avg", "--label-smoothing", "0.1"]], ids=len)
def test_two_ranks_match_one_that_adds_up_two_batches(flags):
    flags = [*flags, "--max-sentences", "15", "--max-epoch", "2", "--clip-norm", "0.1"]
    output = train(*flags, "--update-freq", "2", "--save-dir", "one").stdout
    assert int(re.search(r"in (\d+) batches", output)[1]) % 2, "one rank must lack a last batch"
    on_two = thinwire("translate", "train", "data-bin", *TINY, *flags, "-n=2", "--save-dir=two")
    assert on_two.stderr == ""
    torch.testing.assert_close(weights("one"), weights("two"), atol=1e-6, rtol=1e-5)
    for name in ("train/loss", "validation/loss"):
        assert records(name, "one") == pytest.approx(records(name, "two"), rel=1e-5)


@pytest.mark.usefixtures("data")
def test_batches_add_up_to_one_update_by_their_tokens():
    flags = ["--max-update", "1", "--dropout", "0"]
    train(*flags, "--save-dir", "whole")
    train(*flags, "--save-dir", "parts", "--max-sentences", "30", "--update-freq", "5")
    torch.testing.assert_close(weights("whole"), weights("parts"))
    assert records("train/loss", "parts") == pytest.approx([4], abs=0.2), "16 words are 4 bits"


@pytest.mark.usefixtures("data")
@pytest.mark.parametrize("spec", ["dense", "dgc:density=0.1"])
def test_a_run_that_stops_within_an_epoch_resumes_exactly(spec):
    flags = ["--max-tokens", "90", "--clip-norm", "0.1", "--compress", spec]
    output = train(*flags, "--max-epoch", "2", "--save-dir", "whole").stdout
    assert ("clip=0.1" in output) == (spec != "dense")
    train(*flags, "--max-update", "3")
    assert "resuming from step 3" in train(*flags, "--max-epoch", "2").stderr
    torch.testing.assert_close(weights("checkpoints"), weights("whole"), atol=0, rtol=0)
    names = {path.name.removeprefix("checkpoint") for path in Path("checkpoints").glob("*.pt")}
    assert names == {"1.pt", "2.pt", "_best.pt", "_last.pt"}


@pytest.mark.usefixtures("data")
def test_epochs_stay_whole_when_the_ranks_or_the_batches_change():
    train("--max-sentences", "15", "--max-update", "4")
    Path("checkpoints/checkpoint_last.pt").write_text("cut short")
    thinwire("translate", "train", "data-bin", *TINY, "--max-sentences=15", "--max-epoch=2", "-n=2")
    second = Path("checkpoints/checkpoint2.pt").read_bytes()
    train("--max-sentences", "10", "--max-epoch", "3")
    lines = map(json.loads, Path("checkpoints/metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in lines if "validation/loss" in line] == [4, 6, 10, 20]
    assert Path("checkpoints/checkpoint2.pt").read_bytes() == second
    assert "label smoothing was 0.0" in train("--label-smoothing", "0.1", status=2).stderr


@pytest.mark.usefixtures("data")
@pytest.mark.parametrize("flags", ["--bf16", "--fp16", "--optimizer=adagrad", "--optimizer=sgd"])
def test_other_precisions_and_optimizers_learn(flags):
    train(flags, "--max-epoch", "2", "--max-tokens", "90", "--lr", "0.05", "--clip-norm", "1")
    first, second = records("validation/loss")
    assert second < first < 4


def test_raw_text_goes_through_sentencepiece(workdir):
    write_texts((100, 20, 10))
    replace_line("test.en", 1, b"Two, one.")
    replace_line("train.en", 1, b"Two, one.")
    preprocess("--sentencepiece", "40", "--joined-dictionary")
    train("--max-update", "1")
    output = generate("--remove-bpe", "sentencepiece", "--max-len-b", "5")
    assert fields(output, "T") == Path("test.en").read_text().splitlines()
    assert fields(output, "H") == fields(output, "D")
    assert "▁" in fields(interactive("eins zwei\n", "--max-len-b", "5"), "S")[0]
    preprocess("--sentencepiece", "data-bin/sentencepiece.model", "--joined-dictionary")
    assert "cannot learn 5 pieces" in preprocess("--sentencepiece", "5", status=2).stderr
    assert "not a SentencePiece model" in preprocess("--sentencepiece", "test.en", status=1).stderr


def test_remove_bpe_joins_subwords(workdir):
    write_texts((100, 20, 10))
    for name in ("train.en", "test.en"):
        replace_line(name, 1, b"se@@ ven on@@ e")
    preprocess()
    train("--max-update", "1")
    assert fields(generate("--max-len-b=3", "--remove-bpe"), "T")[0] == "seven one"


@pytest.mark.usefixtures("data")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train data-bin --user-dir x --tpu", "does not support --user-dir, --tpu."),
        ("train data-bin --task language_modeling", "it takes only translation"),
        ("train data-bin --distributed-rank 1", "give --nnodes"),
        ("train data-bin --lr 0.5,fast", "--lr must be above 0"),
        ("train data-bin --lr 1,2 --lr-scheduler cosine", "need --lr-scheduler fixed"),
        ("train data-bin --lr-scheduler cosine", "needs --lr-period-updates"),
        ("train data-bin --share-input-output-embed", "needs --decoder-out-embed-dim 512"),
        ("train data-bin --decoder-attention False", "needs attention"),
        ("train data-bin --patience 2 --disable-validation", "need validation"),
        ("train data-bin --checkpoint-suffix /../x", "takes only letters"),
        ("train data-bin --eval-bleu --eval-bleu-args [1]", "takes generate's settings"),
        ("train data-bin --save-dir train --tensorboard-logdir .", "train holds a run"),
        ("interactive data-bin --path a --lm-path b", "does not support --lm-path"),
        ("interactive data-bin --path a --bpe-codes c", "needs --bpe subword_nmt"),
        ("generate data-bin --path a --sampling-topk 3", "need --sampling"),
        ("generate data-bin --path a --diverse-beam-groups 2", "must be a multiple"),
        ("score -r a --order 0", "--order must be from 1"),
        ("train data-bin --arch transformer", "--arch transformer is not supported"),
        ("train data-bin --encoder-layers exit(1)", "layers are written as"),
        ("train data-bin --encoder-layers [(9,3)]*999", "from 1 to 200 layers"),
        ("train data-bin --dropout 1", "--dropout must be"),
        ("train data-bin --optimizer adam --compress dgc", "need --optimizer nag"),
        ("train data-bin --restore-file checkpoints/checkpoint3.pt", "would write over"),
        ("train nowhere", "there is no folder nowhere"),
        ("train data-bin --valid-subset dev", "has no dev split"),
        ("generate data-bin", "--path is required"),
        ("generate data-bin --path a.pt", "there is no model at a.pt"),
        ("generate data-bin --path a.pt --nbest 6", "--nbest from 1"),
        ("preprocess -s de -t fr --trainpref train", "there is no file train.fr"),
    ],
)
def test_wrong_calls(command, message):
    assert message in translate(*command.split(), status=2).stderr
