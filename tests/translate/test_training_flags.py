"""fairseq's flags for saving, logging, validating and choosing the data."""

import itertools
import json
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch

from support.translation import (
    ADAM,
    BEST,
    TINY,
    fields,
    generate,
    preprocess,
    records,
    replace_line,
    train,
    translate,
    weights,
)
from thinwire.recipes.translate.model import Translator

pytestmark = pytest.mark.usefixtures("data")


def models(folder="checkpoints"):
    return {path.stem.removeprefix("checkpoint") for path in Path(folder).glob("*.pt")}


def test_which_models_are_saved_and_kept():
    flags = ["--batch-size=34", "--max-epoch=6", "--clip-norm=0.1", "--save-interval=2"]
    keeps = ["--keep-last-epochs=2", "--keep-interval-updates=1", "--keep-best-checkpoints=2"]
    train(*flags, *keeps, "--save-interval-updates=4", "--keep-interval-updates-pattern=8")
    best = {f".best_loss_{loss:.6f}" for loss in sorted(records("validation/loss"))[:2]}
    assert models() == {"4", "6", "_2_4", "_3_8", "_6_16", "_best", "_last", *best}

    flags = ["--save-dir=other", "--checkpoint-suffix=-a", "--keep-last-epochs=1", "--max-epoch=2"]
    assert "other/checkpoint_best-a.pt" in train(*flags, "--no-last-checkpoints").stdout
    assert models("other") == {"2-a", "_best-a"}


def test_logs_and_flags_without_effect():
    idle = ["--ddp-backend", "no_c10d", "--num-workers=4", "--no-progress-bar"]
    logs = ["--log-format=json", "--log-file=logs/run", "--tensorboard-logdir=board"]
    output = train(*idle, *logs, "--max-epoch=2", "--valid-subset=valid,test")
    assert "--ddp-backend, --num-workers, --no-progress-bar have no effect" in output.stderr
    printed = re.findall(r"(?m)^\{.*", output.stdout)
    valid = [each for each in map(json.loads, printed) if "valid_loss" in each]
    assert [each["epoch"] for each in valid] == [1, 2]
    assert [each["valid_loss"] for each in valid] == records("validation/loss")
    assert records("validation/test_loss") != records("validation/loss")
    log = Path("logs/run").read_text().splitlines()
    assert [line for line in log if line.startswith("{")] == printed
    assert log[-1] == "training ends: it has reached --max-epoch 2"
    for part in ("train", "valid"):
        (events,) = Path("board", part).rglob("events.out.tfevents.*")
        assert events.read_bytes().count(b"loss") >= 2


def test_bleu_can_choose_the_best_model():
    search = json.dumps({"beam": 2, "max_len_b": 7})
    bleu = ["--eval-bleu", "--eval-bleu-args", search, "--best-checkpoint-metric", "bleu"]
    train(*ADAM, *bleu, "--maximize-best-checkpoint-metric", "--max-epoch=5")
    scores = records("validation/bleu")
    output = generate("--beam=2", "--max-len-b=7", "--gen-subset=valid", "--quiet").stdout
    assert float(re.search(r" = (\S+)", output)[1]) == pytest.approx(max(scores), abs=0.006)
    assert max(scores) > min(scores)


def test_without_validation_the_last_model_is_the_result():
    Path("data-bin/valid.de-en.de.idx").unlink()
    output = train("--disable-validation", "--max-epoch=2").stdout
    assert "the model is in checkpoints/checkpoint_last.pt" in output
    assert records("validation/loss") == []


def test_a_split_may_lie_in_several_files_and_folders():
    for language in ("de", "en"):
        lines = Path(f"train.{language}").read_bytes().splitlines(keepends=True)
        for name, part in {"a": lines[:20], "b": lines[20:50], "c": lines[50:]}.items():
            Path(f"{name}.{language}").write_bytes(b"".join(part))
    same = ["--srcdict=data-bin/dict.de.txt", "--tgtdict=data-bin/dict.en.txt"]
    preprocess(*same, "--destdir=x", prefixes=["--trainpref=a", "--validpref=valid,b"])
    preprocess(*same, "--destdir=y", prefixes=["--trainpref=c"])
    for path in Path("x").glob("valid1.*"):
        path.with_name(path.name.replace("valid", "train")).write_bytes(path.read_bytes())
    flags = ["--max-tokens=200", "--max-epoch=1", "--clip-norm=0.1"]
    train(*flags)
    assert (
        "covers all the folders" in translate("train", "x:y", *TINY, *flags, "--save-dir=2").stderr
    )
    torch.testing.assert_close(weights("2"), weights("checkpoints"), atol=0, rtol=0)
    more = ["--upsample-primary=2", "--combine-valid-subsets", "--max-update=1", "--save-dir=3"]
    assert "70 pairs" in translate("train", "x", *TINY, *more).stdout
    replace_line("y/dict.en.txt", 1, b"nine 9")
    assert "y/dict.en.txt differs" in translate("train", "x:y", status=1).stderr


def test_a_curriculum_goes_from_short_sources_to_long_ones():
    seen = []

    def note(module, inputs):
        if isinstance(module, Translator) and module.training:
            seen.append(len(inputs[0].tokens))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        train("--batch-size=20", "--curriculum=2", "--max-epoch=3", "--clip-norm=0.1")
    assert seen[:5] == seen[5:10] == sorted(seen[10:]) != seen[10:]
    flags = ["--batch-size=20", "--update-freq=2", "--skip-remainder-batch", "--max-epoch=1"]
    assert "step 2/2  validation" in train(*flags, "--fresh").stdout


def test_long_sources_can_be_cut():
    flags = ["--max-source-positions=4", "--truncate-source"]
    assert "100 pairs" in train(*flags, "--max-update=1").stdout
    sources = [" ".join(line.split()[:3]) for line in Path("test.de").read_text().splitlines()]
    assert fields(generate(*flags, "--max-len-b=2"), "S") == sources


def test_pretrained_vectors_start_the_embeddings():
    Path("vectors").write_text(f"2 32\nzwei{' 0.5' * 32} \nneun{' 1' * 32}\n")
    train("--encoder-embed-path=vectors", "--max-update=1", "--lr=2e-5")
    number = 4 + Path("data-bin/dict.de.txt").read_text().split()[::2].index("zwei")
    words = safetensors.torch.load_file(BEST)["encoder.embedding.words"]
    assert ((words - 0.5).abs().amax(1) < 1e-3).nonzero().tolist() == [[number]]
    assert "a vector for no word" in train("--decoder-embed-path=vectors", status=1).stderr
    replace_line("vectors", 2, b"zwei 1 2")
    assert "line 2, is not a word and 32" in train("--encoder-embed-path=vectors", status=1).stderr


@pytest.mark.parametrize(
    ("flags", "updates"),
    [([], [7, 4, 3, 3]), (["--skip-remainder-batch"], [7, 3, 2, 2])],
    ids=["whole", "without remainders"],
)
def test_each_of_the_first_epochs_may_have_its_own_update_freq(flags, updates):
    flags = [*flags, "--batch-size=15", "--clip-norm=0.1", "--optimizer=nag"]
    output = train(*flags, "--update-freq=1,2,3", "--max-epoch=4").stdout
    ends = [*map(int, re.findall(r"step (\d+)/\d+  validation", output))]
    assert ends == [*itertools.accumulate(updates)]
    for epoch, count in enumerate((1, 2, 3, 3), 1):
        train(*flags, f"--update-freq={count}", f"--max-epoch={epoch}", "--save-dir=control")
    torch.testing.assert_close(weights("checkpoints"), weights("control"), atol=0, rtol=0)
    for limit in (f"--max-update={ends[0] + 1}", f"--max-update={ends[1] + 1}", "--max-epoch=4"):
        train(*flags, "--update-freq", "[1, 2, 3]", limit, "--save-dir=resumed")
    torch.testing.assert_close(weights("resumed"), weights("control"), atol=0, rtol=0)
    assert "as in 4 or 1,2,4" in train("--update-freq=1,0", status=2).stderr
