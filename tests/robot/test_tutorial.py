"""The catalyst-rl tutorial's files: its two configurations and its checkpoints."""

import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn

from support.commands import in_process
from support.robots import QUICK, RECALL, to_the_end
from thinwire import UsageError
from thinwire.recipes.robot.environment import PEG_CAMERA, Environment
from thinwire.recipes.robot.options import SamplersCommand, TrainOptions
from thinwire.recipes.robot.settings import FOR_IMAGES, settings_for
from thinwire.recipes.robot.spaces import Spaces
from thinwire.recipes.robot.td3 import TD3
from thinwire.recipes.robot.tutorial import read_tutorial
from thinwire.recipes.robot.tutorial_weights import read_policy

pytestmark = pytest.mark.usefixtures("workdir")

CAMERA = Spaces(vector=0, image=(1, 240, 320), actions=3, privileged=6)


def tutorial_config():
    """The tutorial's keys and values."""
    block = {
        "use_normalization": False,
        "use_dropout": False,
        "activation": "ReLU",
        "use_bias": False,
    }
    image = {**block, "channels": [16, 32, 32, 32, 16], "history_len": 1, "use_groups": False}
    image |= {"use_bias": True, "use_normalization": True}
    nets = {"image_net_params": image, "main_net_params": {**block, "features": [256, 256]}}
    head = {"in_features": 256}
    adam = {"optimizer": "Adam", "lr": "3e-4"}
    return {
        "args": {"logdir": "./logs/td3", "expdir": "src", "train": 2, "vis": 0, "infer": 0},
        "db": {"db": "MongoDB", "port": 12000, "prefix": "td3"},
        "environment": {"environment": "CoppeliaSimEnvWrapper"},
        "agents": {
            "actor": {
                "agent": "UR5Actor",
                "state_net_params": nets,
                "policy_head_params": {**head, "policy_type": None, "out_activation": "Tanh"},
            },
            "critic": {
                "agent": "UR5StateActionCritic",
                "state_action_net_params": {
                    **nets,
                    "action_net_params": {**block, "features": [64, 64]},
                },
                "value_head_params": {**head, "out_features": 1},
            },
        },
        "algorithm": {
            **{"algorithm": "TD3", "n_step": 1, "gamma": 0.99, "num_critics": 2},
            **{"actor_tau": 0.01, "critic_tau": 0.01},
            **{"action_noise_std": 0.1, "action_noise_clip": 0.5},
            **{"actor_optimizer_params": adam, "critic_optimizer_params": adam},
            "critic_loss_params": {"criterion": "HuberLoss", "clip_delta": 1.0},
            "actor_grad_clip_params": {"func": "clip_grad_value_", "clip_value": 1.0},
        },
        "trainer": {
            **{"batch_size": 16, "num_workers": 4, "epoch_len": 250, "save_period": 50},
            **{"replay_buffer_size": 10**6, "replay_buffer_mode": "memmap"},
            **{"min_num_transitions": 2000, "max_updates_per_sample": 32},
            **{"weights_sync_period": 1, "target_update_period": 1},
        },
        "sampler": {
            "weights_sync_period": 1,
            "exploration_params": [
                {"exploration": "GaussNoise", "probability": 0.9, "sigma": 0.1},
                {"exploration": "NoExploration", "probability": 0.1},
            ],
        },
    }


def written(config, encoding="utf-8"):
    Path("config.yml").write_text(yaml.safe_dump(config), encoding=encoding, newline="\r\n")
    return Path("config.yml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_tutorials_config(encoding):
    options = TrainOptions(config=written(tutorial_config(), encoding), batch_size=8)
    settings = settings_for(CAMERA, options.given())
    assert settings == dataclasses.replace(
        FOR_IMAGES,
        n_step=1,
        gamma=0.99,
        actor_lr=3e-4,
        critic_lr=3e-4,
        buffer_size=10**6,
        batch_size=8,
        exploration=((0.1, 0.9), (0.0, 0.1)),
    )
    whole = options.completed()
    assert (whole.env, whole.folder, whole.samplers) == (PEG_CAMERA, Path("logs/td3"), 2)
    assert options.replacements() == [
        "config.yml: MongoDB on port 12000 is replaced by SQLite in logs/td3",
        f"config.yml: CoppeliaSimEnvWrapper is replaced by {PEG_CAMERA}",
        "config.yml: its critics see only pixels. --teacher on is far quicker",
    ]


def test_its_config_leaves_samplers_to_learn_the_task_from_the_trainer():
    options = SamplersCommand(config=written(tutorial_config()))
    assert options.completed().env is None
    assert "CoppeliaSimEnvWrapper is replaced by the trainer's task" in options.replacements()[1]
    sized = dataclasses.replace(options, env_options=("height=48",)).completed()
    assert sized.environment() == Environment(PEG_CAMERA, {"height": 48})


@pytest.mark.parametrize(
    ("section", "key", "value", "message"),
    [
        ("algorithm", "algorithm", "SAC", "algorithm.algorithm is 'SAC', and only TD3 and DDPG"),
        ("algorithm", "gamma", 99, "algorithm.gamma must be from 0 to 1; got 99"),
        ("algorithm", "gamma", "0,99", "algorithm.gamma must be a number; got '0,99'"),
        ("environment", "history_len", 3, "history_len is 3, .* is 1. They must be the same"),
        ("environment", "history_len", 0, "environment.history_len must be from 1 to 64"),
        ("trainer", "batch_size", 1.5, "must be a whole number"),
        ("trainer", "batchsize", 16, "keys that are not known: trainer.batchsize"),
        ("sampler", "exploration_params", [{"exploration": "Greedy"}], "must be a list of Gauss"),
    ],
)
def test_a_wrong_config(section, key, value, message):
    (config := tutorial_config())[section][key] = value
    with pytest.raises(UsageError, match=message):
        read_tutorial(written(config))


def test_with_a_teacher_its_config_gives_the_policys_layers_and_not_td3s_settings():
    taught = settings_for(CAMERA, TrainOptions(env=PEG_CAMERA).given())
    options = TrainOptions(config=written(tutorial_config()), teacher="on").completed()
    assert settings_for(CAMERA, options.given()) == dataclasses.replace(
        taught, actor_main=FOR_IMAGES.actor_main, buffer_size=10**6
    )


@pytest.mark.parametrize("block", ["image_net_params", "main_net_params"])
def test_dropout_acts_only_in_training(block):
    config = tutorial_config()
    config["agents"]["actor"]["state_net_params"][block]["use_dropout"] = True
    settings = settings_for(CAMERA, TrainOptions(config=written(config)).given())
    actor = TD3(CAMERA.observed, settings, torch.device("cpu")).actor
    seen = {"image": torch.randint(256, (1, 1, 240, 320), dtype=torch.uint8)}
    assert not torch.equal(actor.net(seen), actor.net(seen))
    assert torch.equal(actor.target(seen), actor.target(seen))


def test_ddpg_has_one_critic_and_no_smoothing():
    (config := tutorial_config())["algorithm"]["algorithm"] = "DDPG"
    settings = settings_for(CAMERA, read_tutorial(written(config)).settings)
    assert (settings.critics, settings.target_noise) == (1, 0)


def inference_config(resume=None, **image):
    config = tutorial_config()
    config["args"] |= {"train": 0, "infer": 1, "resume": resume}
    config["agents"]["actor"]["state_net_params"]["image_net_params"] |= image
    main = config["agents"]["actor"]["state_net_params"]["main_net_params"]
    main["activation"] = image.get("activation", "ReLU")
    del config["db"], config["trainer"]
    return written(config)


def their_actor(history_len=1, groups=False, activation=nn.ReLU, dropout=0, side=64, actions=3):
    """In the tutorial's order of layers, and with its names."""
    channels, image_net, main_net = history_len, nn.Sequential(), nn.Sequential()
    for more in (16, 32, 32, 32, 16):
        count = (4 if image_net else history_len) if groups else 1
        image_net.extend(
            [nn.Conv2d(channels, more, 3, 1, 1, groups=count), nn.InstanceNorm2d(more)]
        )
        image_net.extend([*[nn.Dropout2d(0.1)] * dropout, activation(), nn.MaxPool2d(2)])
        channels = more
    for inputs in (16 * (side // 32) ** 2, 256):
        main_net.extend([nn.Linear(inputs, 256, bias=False), activation()])
    state_net = nn.ModuleDict({"main_net": main_net, "image_net": image_net})
    actor = nn.ModuleDict({"state_net": state_net, "head_net": nn.Linear(256, actions)}).eval()
    return actor, lambda frames: actor.head_net(main_net(image_net(frames).flatten(1))).tanh()


@pytest.mark.parametrize(
    ("length", "groups", "activation", "dropout"),
    [(1, False, "ReLU", False), (3, False, "ELU", True), (2, True, "LeakyReLU", False)],
)
def test_its_checkpoint_acts_as_it_did(length, groups, activation, dropout):
    torch.manual_seed(0)
    changes = {"history_len": length, "use_groups": groups, "use_dropout": dropout}
    changes["activation"] = activation
    actor, act = their_actor(length, groups, getattr(nn, activation), dropout)
    arrays = {name: each.numpy() for name, each in actor.state_dict().items()}  # As in best.pth.
    checkpoint = {"actor_state_dict": arrays, "epoch": 7, "reward": [np.float64(1)]}
    torch.save(checkpoint, "7.pth", _use_new_zipfile_serialization=False)
    spaces = Spaces(vector=0, image=(1, 64, 64), actions=3)
    given = read_tutorial(inference_config(**changes)).settings
    policy = read_policy(Path("7.pth"), Environment("", {}), spaces, given)

    frames = torch.randint(256, (3, 1, 64, 64), dtype=torch.uint8)
    padded = torch.cat([torch.zeros(length - 1, 64, 64), frames[:, 0]])
    for step in range(length - 1 if groups else 0, 3):  # A blank group only magnifies rounding.
        ours = policy([{"image": each.numpy()} for each in frames[: step + 1]])
        theirs = act(padded[None, step : step + length])[0].detach()
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_its_inference_command_plays_a_run_or_a_checkpoint():
    def played(action, *flags):
        flags = ["--config", "config.yml", "--env", RECALL, "--seed", "42", *flags]
        return in_process("robot", action, *flags).stdout

    inference_config()
    refused = in_process("robot", "samplers", "--config", "config.yml", status=2).stderr
    assert "args.resume is empty, and logs/td3 has no model" in refused
    refused = in_process("robot", "train", "--config", "config.yml", status=2).stderr
    assert "For inference, run `thinwire robot evaluate --config config.yml`" in refused

    to_the_end("train", "--env", RECALL, *QUICK, "--max-updates", "2", "--run-dir", "logs/td3")
    ours = played("samplers")
    assert ours == played("evaluate")
    torch.save(
        {"actor_state_dict": (actor := their_actor(side=32, actions=1)[0]).state_dict()}, "1.pth"
    )
    assert ours != played("samplers", "--resume", "1.pth")
    nn.init.zeros_(actor.head_net.weight)
    nn.init.zeros_(actor.head_net.bias)
    torch.save({"actor_state_dict": actor.state_dict()}, "still.pth")
    inference_config("best.pth")
    refused = in_process("robot", "evaluate", "--config", "config.yml", status=2).stderr
    assert "there is no model at best.pth; check the path" in refused
    inference_config("still.pth")
    assert json.loads(played("evaluate", "--json"))["mean_return"] == pytest.approx(-9 * 0.6)


class Planted:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def saved(poison=0.0, **layers):
    weights = their_actor(**{"side": 32, "actions": 1, **layers})[0].state_dict()
    return {"actor_state_dict": {name: each + poison for name, each in weights.items()}}


@pytest.mark.parametrize(
    ("content", "status", "message"),
    [
        (lambda: {"actor_state_dict": Planted()}, 1, "mkdir, and may hold only tensors"),
        (lambda: [1], 1, "has no actor_state_dict"),
        (lambda: saved(side=64), 2, "main_net.0.weight is (256, 64), and not (256, 16)"),
        (lambda: saved(dropout=1), 2, "it has no state_net.image_net.4.weight"),
        (lambda: saved(np.nan), 1, "the weights are not finite"),
    ],
)
def test_a_wrong_checkpoint(content, status, message):
    torch.save(content(), "bad.pt")
    flags = ["bad.pt", "--env", RECALL, "--config", str(inference_config())]
    assert message in in_process("robot", "evaluate", *flags, status=status).stderr
    assert not Path("unpickled").exists()
