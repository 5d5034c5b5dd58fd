"""The commands in the original's README, and its other flags."""

import contextlib
import json
import shutil
import socket
from pathlib import Path

import pytest
import safetensors.torch
import torch

from support.captioning import TINY, caption, read_json, train, write_dataset
from support.commands import THINWIRE, finish, started
from thinwire.recipes.caption import saved
from thinwire.recipes.caption import train as training
from thinwire.recipes.caption.model import MaskedTransformer

pytestmark = pytest.mark.usefixtures("workdir")

STORED = Path(__file__).parent / "stored"
README = (
    "--dist_url file:///home/luozhou/nonexistent_file --cfgs_file yc2.yml "
    "--checkpoint_path ./checkpoint/e2e --batch_size 4 --world_size 2 --sent_weight 0.25 "
    "--mask_weight 1.0 --gated_mask"
)
SAMPLE_LISTS = (
    "--save_train_samplelist --train_samplelist_path /z/train.pkl --load_valid_samplelist "
    "--valid_samplelist_path /z/valid.pkl"
)


def test_a_command_for_each_rank_makes_one_job_whose_epochs_can_be_tested(monkeypatch):
    write_dataset()
    flags = [*TINY, *f"{README} {SAMPLE_LISTS} --enable_visdom --max_epochs 2".split()]
    with contextlib.ExitStack() as stack:
        commands = [
            stack.enter_context(
                started(*THINWIRE, "caption", "train", *flags, CUDA_VISIBLE_DEVICES=gpu)
            )
            for gpu in "01"
        ]
        follower, leader = sorted(map(finish, commands), key=lambda each: len(each.stdout))
    assert "on 2 ranks" in leader.stdout
    assert leader.stderr.count("no effect from --save_train_samplelist, --train_samplelist") == 1
    assert (follower.stdout, "this one waits for it" in follower.stderr) == ("", True)

    monkeypatch.setenv("PATH", "")  # Java takes seconds to start.
    test = "test --cfgs_file yc2.yml --densecap_eval_file ./tools/densevid_eval/evaluate.py "
    test += "--batch_size 1 --id e2e-1 --val_data_folder validation --learn_mask --gated_mask "
    test += "--max_prop_num 3 --start_from ./checkpoint/e2e/"
    done = caption(*f"{test}model_epoch_1.t7".split())
    assert "no effect from --densecap_eval_file" in done.stderr
    assert "cider" in done.stdout
    assert Path("results/densecap_validation_e2e-1.json").exists()
    caption(*f"{test}best_model.t7 --no_score".split())
    missing = caption(*f"{test}model_epoch_19.t7".split(), status=2).stderr
    assert "is missing; the last epoch's is checkpoint/e2e/model_epoch_1.t7" in missing


def test_a_command_that_waits_alone_says_what_it_lacks(monkeypatch):
    write_dataset()
    Path("checkpoint/e2e/.commands").mkdir(parents=True)
    Path(f"checkpoint/e2e/.commands/{socket.gethostname()}.1.gpus").write_text(
        "1\n"
    )  # A dead one's.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    done = train(*README.split(), "--rdzv-conf", "join_timeout=1", status=2)
    assert "only 1 of 2 commands" in done.stderr


def test_flags_without_effect_change_neither_the_model_nor_the_run():
    write_dataset()
    idle = f"{SAMPLE_LISTS} --dist_url x --dist_backend nccl --vis_emb_dropout 0.5 "
    idle += "--image_feat_size 9 --loss_alpha_r 2 --losses_log_every 0 --valid_batch_size 64"
    train("--max_epochs", "3", "--checkpoint_path", "plain")
    train("--max_epochs", "3", "--save_checkpoint_every", "2", *idle.split(), "--start_from", "")
    ours, plain = (
        safetensors.torch.load_file(f"{each}/model.safetensors")
        for each in ("runs/caption", "plain")
    )
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)
    kept = sorted(each.name for each in Path("runs/caption").glob("*.t7"))
    assert kept == ["model_epoch_0.t7", "model_epoch_2.t7"]
    assert "this run has finished" in train("--max_epochs", "3", "--start_from=").stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--optim sgd", {"momentum": 0.95, "lr": 0.1}),
        ("--optim sgd --alpha 0", {"momentum": 0}),
        ("--preset paper --optim adam", {"betas": (0.95, 0.999), "eps": 1e-8}),
        ("--alpha 0.8 --beta 0.9 --epsilon 1e-3", {"betas": (0.8, 0.9), "eps": 1e-3}),
    ],
)
def test_the_optimizers_flags(flags, expected, monkeypatch):
    write_dataset()
    tasks = []
    monkeypatch.setattr(training, "fit", lambda job, task, options: tasks.append(task))
    train(*flags.split())
    assert expected.items() <= tasks[0].optimizer.defaults.items()


def test_the_papers_scheduled_sampling_rises_every_five_epochs(monkeypatch):
    write_dataset((2, 1))
    seen, forward = [], MaskedTransformer.forward

    def noting(model, batch, sample_prob=0.0, reward=None):
        seen.extend([sample_prob] * model.training)
        return forward(model, batch, sample_prob, reward)

    monkeypatch.setattr(MaskedTransformer, "forward", noting)
    flags = "--preset paper --sample_prob 0.08 --max_epochs 11 --batch_size 4 --min_word_count 1"
    train(*flags.split())
    assert seen == [0] * 5 + [0.05] * 5 + [0.08]


def test_a_model_of_the_first_release_says_what_it_said():
    write_dataset()
    shutil.copy(STORED / "first_release.safetensors", "old.safetensors")
    flags = "--cfgs_file yc2.yml --start_from old.safetensors --no_score --max_prop_num 2"
    caption("test", *flags.split())
    then = json.loads((STORED / "first_release_results.json").read_text())["results"]
    for video, events in read_json("results/densecap_validation_.json")["results"].items():
        for now, old in zip(events, then[video], strict=True):
            assert now == old | {"timestamp": pytest.approx(old["timestamp"], abs=1e-3)}
    assert "is_original" not in saved.load(Path("old.safetensors")).details["shape"]
