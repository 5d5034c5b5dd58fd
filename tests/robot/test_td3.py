"""The networks and the update."""

import copy

import pytest
import torch
from torch import nn

from thinwire.recipes import fast_linear
from thinwire.recipes.robot.networks import Actor, Critics
from thinwire.recipes.robot.pooling import NormedPool
from thinwire.recipes.robot.settings import FOR_IMAGES, Layers, Settings
from thinwire.recipes.robot.spaces import Spaces
from thinwire.recipes.robot.td3 import TD3, Transitions

CAMERA = Spaces(vector=0, image=(1, 240, 320), actions=3)
STATE = Spaces(vector=4, image=(), actions=2)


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
