"""The networks, the update, and the tutorial's configuration."""

import copy
import dataclasses
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

from thinwire import UsageError
from thinwire.recipes import fast_linear
from thinwire.recipes.robot.networks import Actor, Critics
from thinwire.recipes.robot.options import PEG_CAMERA, TrainOptions
from thinwire.recipes.robot.pooling import NormedPool
from thinwire.recipes.robot.settings import FOR_IMAGES, Layers, Settings, settings_for
from thinwire.recipes.robot.spaces import Spaces
from thinwire.recipes.robot.td3 import TD3, Transitions
from thinwire.recipes.robot.tutorial import read_tutorial

CAMERA = Spaces(vector=0, image=(1, 240, 320), actions=3)
STATE = Spaces(vector=4, image=(), actions=2)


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


def transitions():
    before, after = ({"vector": torch.randn(8, 4)} for _ in range(2))
    return Transitions(before, torch.rand(8, 2), 3 * torch.randn(8), torch.rand(8), after)


def test_the_tutorials_networks():
    actor = Actor(CAMERA, FOR_IMAGES.actor_image, FOR_IMAGES.actor_main)
    first, second = Critics(CAMERA, FOR_IMAGES).each
    assert [tuple(each.shape) for each in actor.main.parameters()] == [
        *((256, 1120), (256, 256), (3, 256), (3,))
    ]
    assert first.main.layers[0].weight.shape == (256, 1120 + 64)
    assert actor.main.layers[-1].weight.abs().max() <= 0.003
    assert not set(first.parameters()) & set(second.parameters())

    x = image = torch.randint(256, (2, 1, 240, 320), dtype=torch.uint8)
    x = x / 255
    for layer in actor.senses.convolutions[::3]:
        x = nn.functional.max_pool2d(nn.functional.instance_norm(layer(x)).relu(), 2)
    torch.testing.assert_close(actor.senses({"image": image}), x.flatten(1), atol=5e-3, rtol=0)


def test_the_pool_that_normalises_has_the_gradient_of_its_parts():
    x = (torch.randn(2, 3, 5, 7, dtype=torch.float64) + 4).requires_grad_()
    ours, collected = (
        NormedPool()(x * 1),
        nn.functional.max_pool2d(nn.functional.instance_norm(x), 2),
    )
    grad = torch.randn_like(collected)
    torch.testing.assert_close(ours, collected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (ours, collected)))


def test_an_update_is_the_textbooks():
    torch.manual_seed(0)
    small = Layers(widths=(8,))
    settings = Settings(
        actor_main=small, critic_main=small, target_noise=0, huber_delta=1.0, actor_tau=0.3
    )
    td3, batch = TD3(STATE, settings, torch.device("cpu")), transitions()
    for weight in (*td3.actor.target.parameters(), *td3.critics.target.parameters()):
        weight += torch.randn_like(weight)
    actor, critics, later_actor, later_critics = copy.deepcopy(
        [td3.actor.net, td3.critics.net, td3.actor.target, td3.critics.target]
    )
    td3.update(batch, 1)

    later = later_critics(batch.after, later_actor(batch.after))[0].min(dim=1).values
    values = critics(batch.before, batch.actions)[0]
    wanted = batch.returns + batch.discounts * later
    sum(nn.functional.huber_loss(each, wanted) for each in values.T).div(2).backward()
    torch.optim.Adam(critics.parameters(), settings.critic_lr).step()
    critics(batch.before, actor(batch.before))[0].min(dim=1).values.mean().neg().backward()
    torch.optim.Adam(actor.parameters(), settings.actor_lr).step()
    torch.testing.assert_close(td3.critics.net.state_dict(), critics.state_dict())
    torch.testing.assert_close(td3.actor.net.state_dict(), actor.state_dict())
    for name, old in later_actor.state_dict().items():
        expected = 0.7 * old + 0.3 * actor.state_dict()[name]
        torch.testing.assert_close(td3.actor.target.state_dict()[name], expected)


def test_the_actor_and_the_targets_wait_for_the_delay():
    td3 = TD3(STATE, Settings(actor_delay=2), torch.device("cpu"))
    watched = [
        td3.critics.weights[-1],
        td3.actor.weights[-1],
        [*td3.critics.target.parameters()][-1],
    ]
    for number, expected in ((1, [False, True, True]), (2, [False] * 3)):
        before = [each.clone() for each in watched]
        td3.update(transitions(), number)
        assert list(map(torch.equal, before, watched)) == expected


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.parametrize("bias", [True, False])
def test_onednn_gives_the_same_values_and_gradients(bias, monkeypatch):
    def results(is_faster):
        monkeypatch.setattr(fast_linear, "onednn_is_faster", lambda: is_faster)
        output = layer(x)
        assert ("OneDNN" in type(output.grad_fn).__name__) == is_faster
        return output, torch.autograd.grad(output.square().mean(), [x, *layer.parameters()])

    layer, x = fast_linear.Linear(200, 256, bias), torch.randn(64, 200, requires_grad=True)
    torch.testing.assert_close(results(True), results(False))


@pytest.mark.usefixtures("workdir")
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
    ]


@pytest.mark.usefixtures("workdir")
@pytest.mark.parametrize(
    ("section", "key", "value", "message"),
    [
        ("algorithm", "algorithm", "SAC", "algorithm.algorithm is 'SAC', and only TD3 is"),
        ("algorithm", "gamma", 99, "algorithm.gamma must be from 0 to 1; got 99"),
        ("algorithm", "gamma", "0,99", "algorithm.gamma must be a number; got '0,99'"),
        ("trainer", "batch_size", 1.5, "must be a whole number"),
        ("trainer", "batchsize", 16, "keys that are not known: trainer.batchsize"),
        ("sampler", "exploration_params", [{"exploration": "Greedy"}], "must be a list of Gauss"),
    ],
)
def test_a_wrong_config(section, key, value, message):
    (config := tutorial_config())[section][key] = value
    with pytest.raises(UsageError, match=message):
        read_tutorial(written(config))
