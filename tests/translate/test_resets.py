"""fairseq's flags for resetting parts of the run in --save-dir."""

import shutil
from pathlib import Path

import pytest
import torch

from support.commands import thinwire
from support.translation import TINY, records, train, weights

pytestmark = pytest.mark.usefixtures("data")

THREE_UPDATES_AN_EPOCH = ["--batch-size=34", "--log-interval=1", "--clip-norm=0.1"]
ADAM = [*THREE_UPDATES_AN_EPOCH, "--optimizer=adam", "--lr=0.01,0.02,0.03", "--warmup-updates=2"]


def epochs(folder="checkpoints"):
    return sorted(int(path.stem[10:]) for path in Path(folder).glob("checkpoint[0-9]*.pt"))


def test_another_optimizer_goes_on_in_the_same_epoch_and_warms_up_again():
    train(*THREE_UPDATES_AN_EPOCH, "--max-epoch=2")
    before = weights("checkpoints")
    assert "is SGD, not Adam" in train(*ADAM, "--max-epoch=3", status=2).stderr
    too_soon = train(*ADAM, "--reset-optimizer", "--max-epoch=2", status=2).stderr
    assert "goes on from epoch 3" in too_soon
    assert epochs() == [1, 2]

    command = [*ADAM, "--reset-optimizer", "--max-epoch=3"]
    output = train(*command)
    assert "with the weights of step 6" in output.stderr
    assert "fairseq 0.12, since --optimizer is given" in output.stdout
    assert records("train/lr") == pytest.approx([0.015, 0.03, 0.03])
    assert (epochs(), epochs("checkpoints/previous-1")) == ([3], [1, 2])
    torch.testing.assert_close(weights("checkpoints/previous-1"), before, atol=0, rtol=0)
    assert "has finished, at step 3" in train(*command).stderr
    assert "resuming from step 3" in train(*command, "--max-epoch=4", "--keep-last-epochs=2").stderr


def test_all_three_resets_are_the_same_as_restoring_the_file():
    train(*ADAM, "--max-epoch=2")
    shutil.copy("checkpoints/checkpoint_last.pt", "first.pt")
    train(*ADAM, "--max-epoch=2", "--restore-file=first.pt", "--save-dir=control")
    resets = ["--reset-optimizer", "--reset-lr-scheduler", "--reset-dataloader", "--reset-meters"]
    train(*ADAM, "--max-epoch=2", *resets)
    torch.testing.assert_close(weights("checkpoints"), weights("control"), atol=0, rtol=0)

    for path in Path("checkpoints").glob("step-*"):  # As if it had died before its first save.
        shutil.rmtree(path)
    train(*ADAM, "--max-epoch=2", *resets)
    torch.testing.assert_close(weights("checkpoints"), weights("control"), atol=0, rtol=0)


def test_the_epochs_start_again_while_the_count_of_updates_goes_on():
    flags = [*THREE_UPDATES_AN_EPOCH, "--lr-scheduler=inverse_sqrt", "--warmup-updates=2"]
    train(*flags, "--max-epoch=4", "--save-dir=control")
    train(*flags, "--max-epoch=2")
    command = [*flags, "--max-epoch=1", "--reset-dataloader"]
    train(*command, "--max-update=5", status=2)
    assert epochs() == [1, 2]
    train(*command)
    assert (epochs(), epochs("checkpoints/previous-1")) == ([1], [1, 2])
    assert "has finished, at step 9" in train(*command).stderr
    train(*flags, "--max-epoch=2")
    assert records("train/lr") == pytest.approx(records("train/lr", "control"))


def test_forgetting_the_plateaus_revives_a_rate_that_ran_down():
    flags = [*THREE_UPDATES_AN_EPOCH, "--lr=0.1", "--lr-threshold=0.9", "--min-lr=0.005"]
    assert "the rate has fallen to 0.001" in train(*flags).stdout
    rates = records("train/lr")
    train(*flags, "--reset-lr-scheduler")
    assert records("train/lr") == pytest.approx(rates * 2)
    assert "has finished" in train(*flags, "--reset-lr-scheduler").stderr


def test_a_reset_renews_the_patience():
    flags = [*THREE_UPDATES_AN_EPOCH, "--optimizer=sgd", "--lr=1e-20", "--patience=2"]
    train(*flags)
    assert epochs() == [1, 2, 3]
    train(*flags, "--reset-lr-scheduler")
    assert epochs() == [1, 2, 3, 4, 5, 6]


def test_models_without_their_checkpoints_are_not_passed_over():
    train(*ADAM, "--max-epoch=1")
    shutil.rmtree("checkpoints/step-00000003")
    refusal = train(*ADAM, "--max-epoch=2", "--reset-optimizer", status=2).stderr
    assert "--restore-file checkpoints/checkpoint_last.pt" in refusal
    assert epochs() == [1]


def test_a_first_command_with_resets_resumes_whole():
    command = [*ADAM, "--max-epoch=2", "--reset-optimizer", "--reset-dataloader"]
    assert "holds no run to reset" in train(*command).stderr
    whole = weights("checkpoints")
    shutil.rmtree("checkpoints/step-00000006")
    assert "resuming from step 3" in train(*command).stderr
    torch.testing.assert_close(weights("checkpoints"), whole, atol=0, rtol=0)


def test_two_ranks_reset_as_one_does():
    flags = ["--batch-size=15", "--clip-norm=0.1", "--optimizer=nag"]
    train(*flags, "--max-epoch=1")
    shutil.copytree("checkpoints", "two")
    flags += ["--reset-optimizer", "--max-epoch=3"]
    train(*flags, "--update-freq=6,2,4")
    on_two = ["-n=2", "--update-freq=3,1,2", "--save-dir=two"]
    thinwire("translate", "train", "data-bin", *TINY, *flags, *on_two)
    torch.testing.assert_close(weights("two"), weights("checkpoints"))
    assert [path.name for path in Path("two").glob("previous-*")] == ["previous-1"]
