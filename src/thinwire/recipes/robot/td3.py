"""One update of TD3 (Fujimoto et al., 2018), with n-step returns."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import huber_loss

from thinwire.recipes.memory import keep_freed_memory
from thinwire.recipes.robot.learner import Learner
from thinwire.recipes.robot.networks import Actor, Critics, Observations
from thinwire.recipes.robot.replay import Places, Replay
from thinwire.recipes.robot.settings import Settings
from thinwire.recipes.robot.spaces import Arrays, Spaces


class Transitions(NamedTuple):
    before: Observations
    actions: Tensor
    returns: Tensor
    discounts: Tensor
    after: Observations


def split_into(drawn: Any, size: int, device: torch.device) -> Any:
    """Many updates' rows are drawn and moved at once, which costs little more than one's."""
    if isinstance(drawn, dict):
        pieces = zip(*(split_into(part, size, device) for part in drawn.values()), strict=True)
        return [dict(zip(drawn, each, strict=True)) for each in pieces]
    values = torch.from_numpy(drawn)
    values = values.pin_memory() if device.type == "cuda" else values
    return values.to(device, non_blocking=True).split(size)


class TD3:
    def __init__(self, spaces: Spaces, settings: Settings, device: torch.device) -> None:
        self._settings = s = settings
        self._device = device
        if spaces.image:
            keep_freed_memory()
        self._critics = Critics(spaces, s).to(device)
        actor = Actor(spaces, s.actor_image, s.actor_main, s.history_len).to(device)
        self.actor = Learner(actor, s.actor_lr, s.actor_tau, s.actor_clip)
        self.critics = Learner(self._critics, s.critic_lr, s.critic_tau, s.critic_clip)
        self._learners = {"actor": self.actor, "critics": self.critics}
        self.bytes_per_update = 2 * s.batch_size * s.history_len * spaces.frame_bytes

    def share(self, spec: str) -> None:
        """Train together with the other ranks."""
        for learner in self._learners.values():
            learner.share(spec)

    def set_rates(self) -> None:
        """A checkpoint brings back the rates that it was saved with."""
        for learner in self._learners.values():
            learner.optimizer.param_groups[0]["lr"] = learner.lr

    @contextmanager
    def policy(self) -> Iterator[nn.Module]:
        """The network that samplers play with, and that is saved as the model."""
        with self.actor.wire.synced() if self.actor.wire else nullcontext():
            yield self.actor.net

    def is_finite(self) -> bool:
        weights = [each for learner in self._learners.values() for each in learner.weights]
        return bool(torch.stack([each.detach().sum() for each in weights]).isfinite().all())

    def traffic(self) -> dict[str, float]:
        stats = [each.wire.stats() for each in self._learners.values() if each.wire]
        sent, dense = sum(s.bytes_sent for s in stats), sum(s.dense_bytes for s in stats)
        return {"wire/bytes_sent": sent, "wire/ratio": dense / sent} if sent else {}

    def stateful(self) -> dict[str, Any]:
        """For `Checkpoints`."""
        return {
            f"{name}_{part}": getattr(learner, part)
            for name, learner in self._learners.items()
            for part in ("net", "target", "optimizer", "wire")
        }

    def updates(
        self, replay: Replay, numbers: range, rng: np.random.Generator
    ) -> Iterator[dict[str, Tensor]]:
        """Make an update for each number, and give its losses."""
        s = self._settings
        look = functools.partial(self._look, replay)
        drawn = replay.sample(len(numbers) * s.batch_size, s.n_step, s.gamma, rng, look)
        columns = (split_into(part, s.batch_size, self._device) for part in drawn)
        for number, *parts in zip(numbers, *columns, strict=True):
            yield self.update(Transitions(*parts), number)

    def update(self, batch: Transitions, number: int) -> dict[str, Tensor]:
        settings, actor, critics = self._settings, self.actor, self.critics
        values, features = critics.synchronised(batch.before, batch.actions)
        targets = self._target_values(batch)[:, None].expand_as(values)
        loss = huber_loss(values, targets, delta=settings.huber_delta)
        loss.backward()
        critics.step()
        losses = {"loss/critic": loss.detach()}

        if number % settings.actor_delay == 0:
            # The images' features are one step old here, which saves looking at them again.
            with critics.frozen():
                values = self._critics.values(features, actor.synchronised(batch.before))
            loss = -values.amin(dim=1).mean()
            loss.backward()
            actor.step()
            losses["loss/actor"] = loss.detach()
            if number // settings.actor_delay % settings.target_period == 0:
                actor.update_target()
                critics.update_target()
        return losses

    def _look(self, replay: Replay, places: Places) -> Arrays:
        """What the actor and the critics see there."""
        return replay.observations(places, self._settings.history_len)

    @torch.no_grad()
    def _target_values(self, batch: Transitions) -> Tensor:
        limit = self._settings.target_noise_clip
        noise = torch.empty_like(batch.actions).normal_(0, self._settings.target_noise)
        actions = self.actor.target(batch.after).add_(noise.clamp_(-limit, limit)).clamp_(-1, 1)
        values, _ = self.critics.target(batch.after, actions)
        return batch.returns.addcmul(batch.discounts, values.amin(dim=1))
