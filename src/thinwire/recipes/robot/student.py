"""A student that sees only observations imitates a teacher that TD3 trains on privileged state.

The student plays every episode, so it is corrected where it goes itself, as in DAgger (Ross et al.,
2011). TD3 is off-policy, so the teacher learns from those same episodes.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from thinwire.recipes.memory import keep_freed_memory
from thinwire.recipes.robot.learner import Learner
from thinwire.recipes.robot.networks import Actor
from thinwire.recipes.robot.replay import Places, Replay
from thinwire.recipes.robot.settings import Settings
from thinwire.recipes.robot.spaces import Arrays, Spaces
from thinwire.recipes.robot.td3 import TD3, split_into


class TD3WithStudent(TD3):
    def __init__(self, spaces: Spaces, settings: Settings, device: torch.device) -> None:
        state = Spaces(vector=spaces.vector + spaces.privileged, image=(), actions=spaces.actions)
        teacher = dataclasses.replace(settings, history_len=1, actor_main=settings.critic_main)
        super().__init__(state, teacher, device)
        keep_freed_memory()
        self._history_len = history_len = settings.history_len
        student = Actor(spaces, settings.actor_image, settings.actor_main, history_len).to(device)
        self.student = Learner(student, settings.student_lr, settings.actor_tau, clip=0)
        self._learners["student"] = self.student
        self.bytes_per_update += settings.student_batch_size * history_len * spaces.frame_bytes

    @contextmanager
    def policy(self) -> Iterator[nn.Module]:
        """The average of the student's recent weights, without the noise of its small batches."""
        yield self.student.target

    def updates(
        self, replay: Replay, numbers: range, rng: np.random.Generator
    ) -> Iterator[dict[str, Tensor]]:
        size = self._settings.student_batch_size
        places = replay.draw(len(numbers) * size, rng)
        views = replay.observations(places, self._history_len), self._look(replay, places)
        lessons = zip(*(split_into(view, size, self._device) for view in views), strict=True)
        for losses, (seen, state) in zip(
            super().updates(replay, numbers, rng), lessons, strict=True
        ):
            loss = mse_loss(self.student.synchronised(seen), self.actor.target(state))
            loss.backward()
            self.student.step()
            self.student.update_target()
            yield losses | {"loss/student": loss.detach()}

    def _look(self, replay: Replay, places: Places) -> Arrays:
        return {"vector": replay.states(places)}
