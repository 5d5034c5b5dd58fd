"""Each era's command gets its own schedule, and the run says what it does."""

import math
import re
import shutil
from pathlib import Path

import pytest
import torch

from support.translation import (
    fields,
    generate,
    preprocess,
    records,
    train,
    translate,
    weights,
    write_texts,
)

IWSLT = ["--lr", "0.25", "--clip-norm", "0.1", "--dropout", "0.2", "--max-tokens", "4000"]
QUICK = ["--no-epoch-checkpoints", "--log-interval", "1"]
FIRST_COMMAND = [
    *("train", "data-bin", "--encoder-layers", "[(4,3)]", "--decoder-layers", "[(4,3)]"),
    *("--encoder-embed-dim", "1", "--decoder-out-embed-dim", "2", "--optimizer=sgd", "--lr=0.5"),
]


@pytest.fixture(autouse=True)
def _data_that_overfits_at_once(workdir):
    write_texts((4, 20, 4))
    preprocess()


def stale_epochs():
    losses = records("validation/loss")
    return [loss >= min(losses[:epoch], default=99) for epoch, loss in enumerate(losses)]


def test_the_command_of_2017_shrinks_its_rate_and_ends_by_itself():
    output = train(*IWSLT, *QUICK).stdout
    stale, rates = stale_epochs(), records("train/lr")
    assert (sum(stale), stale[-1]) == (5, True)
    assert rates == pytest.approx([0.25 * 0.1 ** sum(stale[:n]) for n in range(len(stale))])
    assert "fairseq of 2017, since --optimizer is not given" in output
    assert re.search(r"schedule reduce_lr_on_plateau: .* ends at a rate of 1e-05", output)
    falls = re.findall(r"after epoch (\d+) the rate falls .* has not improved", output)
    assert [*map(int, falls)] == [epoch for epoch, each in enumerate(stale, 1) if each]
    reason = "the rate has fallen to 2.5e-06, and --min-lr is 1e-05"
    assert f"training ends: {reason}" in output
    assert len([*Path("checkpoints").glob("*.pt")]) == 2

    assert re.search(f"has finished.*{reason}", train(*IWSLT, *QUICK).stderr)
    assert reason in train(*IWSLT, *QUICK, "--max-epoch=999", status=2).stderr
    longer = ["--optimizer=nag", f"--max-epoch={len(stale) + 1}"]
    assert "since this run began with them" in train(*IWSLT, *QUICK, *longer, status=2).stdout
    train(*IWSLT, *QUICK, *longer, "--defaults=0.12")
    train(*IWSLT, *QUICK, "--lr-scheduler=fixed", f"--max-epoch={len(stale) + 2}")
    assert records("train/lr") == [*rates, 0.25, 0.25]


def test_the_current_command_holds_its_rate_until_its_patience_ends():
    command = ["--optimizer", "nag", *IWSLT, *QUICK]
    output = train(*command, "--max-epoch=1").stdout
    assert "fairseq 0.12, since --optimizer is given" in output
    assert "schedule fixed: the rate holds at 0.25" in output
    assert "training ends: it has reached --max-epoch 1" in output
    output = train(*command, "--patience=6").stdout
    assert "".join("x" if each else "." for each in stale_epochs()).split(".")[-1] == "x" * 6
    assert {*records("train/lr")} == {0.25}
    assert "the rate falls" not in output
    reason = f"has not improved on {min(records('validation/loss')):.4f} for --patience 6"
    assert reason in output
    assert reason in train(*command, "--patience=6").stderr


@pytest.mark.parametrize(
    ("flags", "rates", "said"),
    [
        (
            "--lr 0.5 --lrshrink 0.1 --force-anneal 3 --min-lr 0.001",
            [0.5, 0.5, 0.05, 0.005],
            "after epoch 2 the rate falls from 0.5 to 0.05, since --force-anneal",
        ),
        (
            "--lr 0.5 --force-anneal 2 --defaults 0.9 --max-epoch 3",
            [0.5, 0.5, 0.05],
            "by 0.1 in each epoch from 3",
        ),
        (
            "--optimizer nag --lr 0.1,0.4,0.2 --force-anneal 5 --stop-min-lr 0.01",
            [0.1, 0.4, 0.2, 0.2, 0.02],
            "training ends: the rate has fallen to 0.002, and --stop-min-lr is 0.01",
        ),
        ("--lr 0.4,0.2 --max-update 3", [0.4, 0.2, 0.2], "0.4 to 0.2, since --lr lists it"),
        (
            "--optimizer sgd --lr 0.3 --warmup-updates 3 --max-update 4",
            [0.1, 0.2, 0.3, 0.3],
            "after 3 updates of warm-up, the rate holds",
        ),
        (
            "--lr 0.4 --lr-scheduler inverse_sqrt --warmup-updates 2 --warmup-init-lr 0.2 --mu 4",
            [0.2, 0.3, 0.4, 0.4 * math.sqrt(2 / 3)],
            "after epoch 3 the rate is 0.327",
        ),
        (
            "--lr 0.3 --lr-scheduler cosine --min-lr 0.1 --lr-period-updates 2 --t-mult 2 "
            "--lr-shrink 0.5 --mu 5",
            [0.3, 0.2, 0.15, 0.1 + 0.05 * math.sqrt(0.5), 0.1],
            "schedule cosine: the rate falls from 0.3 to 0.1 over 2 updates",
        ),
        (
            "--lr 0.5 --lr-scheduler polynomial_decay --total-num-update 2 --power 2 "
            "--end-learning-rate 0.1 --mu 4",
            [0.5, 0.2, 0.1, 0.1],
            "is 0.1 from update 2",
        ),
        (
            "--lr 0.1 --lr-scheduler triangular --max-lr 0.4 --lr-period-updates 2 "
            "--lr-shrink 0.5 --mu 4",
            [0.1, 0.4, 0.1, 0.2],
            "goes from 0.1 to 0.4 and back",
        ),
        ("--stop-time-hours 1e-12", [0.25], "training ends: it has reached --stop-time-hours"),
    ],
)
def test_rates_by_plan(flags, rates, said):
    assert said in train(*flags.split(), "--clip-norm=0.1", *QUICK).stdout
    assert records("train/lr") == pytest.approx(rates)


@pytest.mark.parametrize("counts", [(4, 1), (1, 4)], ids=str)
def test_a_curve_follows_the_updates_when_their_size_changes(counts):
    flags = ["--lr=0.08", "--lr-scheduler=polynomial_decay", "--total-num-update=8", *QUICK]
    for count, updates in zip(counts, (4, 8), strict=True):
        train(*flags, "--batch-size=1", f"--update-freq={count}", f"--max-update={updates}")
    assert records("train/lr") == pytest.approx([0.01 * left for left in range(8, 0, -1)])


@pytest.mark.parametrize("optimizer", ["nag", "adam", "sgd"])
def test_weight_decay_shrinks_by_the_rate_and_stays_out_of_the_momentum(optimizer):
    flags = ["--optimizer", optimizer, "--lr", "0.01", "--max-update", "3"]
    train(*flags, "--save-dir", "plain")
    train(*flags, "--save-dir", "decayed", "--weight-decay", "2")
    # No sentence reaches these positions, so they have no gradient.
    plain, decayed = (weights(n)["encoder.embedding.positions"][99:] for n in ("plain", "decayed"))
    torch.testing.assert_close(decayed, plain * 0.98**3)


def copy_the_first_releases_run():
    shutil.rmtree("data-bin")
    shutil.copytree(Path(__file__).parent / "stored", ".", dirs_exist_ok=True)


def test_a_run_of_the_first_release_goes_on_as_it_began():
    copy_the_first_releases_run()
    assert len(fields(generate("--max-len-b=3"), "H")) == 4
    assert "has finished, at step 2" in translate(*FIRST_COMMAND, "--max-epoch=2").stderr
    output = translate(*FIRST_COMMAND, "--max-epoch=3")
    assert "schedule reduce_lr_on_plateau" in output.stdout
    assert re.search(r"from step 2 in checkpoints; max epoch was 2, and is now 3$", output.stderr)
    assert records("validation/loss")[2] < records("validation/loss")[1]


def test_a_run_of_the_first_release_can_be_reset():
    copy_the_first_releases_run()
    assert "does not say what its dropout was" in generate("--retain-dropout", status=2).stderr
    output = translate(*FIRST_COMMAND, "--max-epoch=3", "--reset-optimizer")
    assert "with the weights of step 2" in output.stderr
    (loss,) = records("validation/loss")
    assert loss < min(records("validation/loss", "checkpoints/previous-1"))
