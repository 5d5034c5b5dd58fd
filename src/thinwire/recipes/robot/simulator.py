"""Any Gymnasium task with continuous actions, in the one form that the learner knows."""

import dataclasses
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire import ThinwireError, UsageError
from thinwire.recipes.extras import from_extra, import_from_current_folder_too
from thinwire.recipes.robot.environment import PEG, PEG_CAMERA, Environment
from thinwire.recipes.robot.episodes import MAX_BYTES, Episode
from thinwire.recipes.robot.mujoco_warnings import show_mujoco_warnings
from thinwire.recipes.robot.spaces import Arrays, Spaces

FIRST_TRAINING_SEED = 2**20
"""Lower seeds are left for evaluation, which so never sees an episode that was trained on."""
_STEPS_WITHOUT_A_LIMIT = 10_000
_PRIVILEGED = "privileged_state"
"""The method by which a task with images offers a teacher its true state."""

Act = Callable[[Sequence[Arrays]], NDArray[np.float32]]
"""It is given the episode's observations so far."""


class Simulator:
    def __init__(
        self, environment: Environment, *, renders: bool = False, for_training: bool = False
    ) -> None:
        self._gym, name = from_extra("robot", "gymnasium"), environment.id
        self.env = self._make(environment, renders)
        show_mujoco_warnings()
        actions, box = self.env.action_space, self._gym.spaces.Box
        if not (isinstance(actions, box) and actions.dtype.kind == "f" and actions.is_bounded()):
            raise UsageError(f"TD3 needs continuous actions within bounds; {name} has {actions}")
        self._half_range = (actions.high.astype(float) - actions.low) / 2
        try:
            leaves = list(self._leaves(self.env.observation_space, ()))
            self._images = [(path, each) for path, each in leaves if _is_an_image(each)]
            self._vectors = [(path, each) for path, each in leaves if not _is_an_image(each)]
            example = self._parts_of(self.env.observation_space.sample())
            self.spaces = Spaces(
                vector=len(example.get("vector", ())),
                image=example["image"].shape if self._images else (),
                actions=actions.low.size,
            )
        except (ValueError, NotImplementedError) as error:
            raise UsageError(f"the observations of {name} cannot be used: {error}") from None
        if for_training and self._images and self._offers_its_state():
            self.env.reset(seed=FIRST_TRAINING_SEED)
            if not (len(state := self._privileged()) and np.isfinite(state).all()):
                raise UsageError(f"{_PRIVILEGED}() must return finite numbers; got {state}")
            self.spaces = dataclasses.replace(self.spaces, privileged=len(state))
        step_bytes = self.spaces.frame_bytes + 4 * (self.spaces.actions + 1)
        limit = self.env.spec.max_episode_steps or _STEPS_WITHOUT_A_LIMIT
        self._longest = min(limit, MAX_BYTES // step_bytes - 2)

    def play(self, act: Act, seed: int) -> Episode:
        space, observation = self.env.action_space, self.env.reset(seed=seed)[0]
        seen, actions, rewards = [self._parts_of(observation)], [], []
        states = [self._privileged()] if self.spaces.privileged else []
        while True:
            actions.append(act(seen))
            scaled = space.low + (actions[-1].reshape(space.shape) + 1) * self._half_range
            observation, reward, has_ended, is_cut, info = self.env.step(
                scaled.astype(space.dtype).clip(space.low, space.high)
            )
            seen.append(self._parts_of(observation))
            if states:
                states.append(self._privileged())
            rewards.append(np.asarray(reward, np.float32).reshape(()))
            if has_ended or is_cut or len(rewards) >= self._longest:
                break
        success = info.get("is_success", info.get("success"))
        parts = {name: np.stack([each[name] for each in seen]) for name in seen[0]}
        return Episode(
            observations=parts | ({"privileged": np.stack(states)} if states else {}),
            actions=np.stack(actions),
            rewards=np.stack(rewards),
            is_terminal=bool(has_ended),
            success=None if success is None else bool(success),
        )

    def picture(self) -> Any:
        try:
            return self.env.render()
        except self._gym.error.DependencyNotInstalled as error:
            raise ThinwireError(str(error)) from None

    def close(self) -> None:
        self.env.close()

    def _make(self, environment: Environment, renders: bool) -> Any:
        importlib.import_module("thinwire.recipes.robot.task")
        if environment.id in (PEG, PEG_CAMERA):
            from_extra("robot", "mujoco")
        if ":" in environment.id:
            import_from_current_folder_too()
        options = environment.options | ({"render_mode": "rgb_array"} if renders else {})
        try:
            return self._gym.make(environment.id, disable_env_checker=True, **options)
        except ThinwireError:
            raise
        except (self._gym.error.Error, ImportError, TypeError, ValueError) as error:
            raise UsageError(f"cannot make {environment}: {error}") from None

    def _offers_its_state(self) -> bool:
        env = self.env
        return env.has_wrapper_attr(_PRIVILEGED) and callable(env.get_wrapper_attr(_PRIVILEGED))

    def _privileged(self) -> NDArray[np.float32]:
        state = self.env.get_wrapper_attr(_PRIVILEGED)()
        try:
            return np.array(state, np.float32).reshape(self.spaces.privileged or -1)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{_PRIVILEGED}() must return an array of one size: {error}") from None

    def _leaves(self, space: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
        kinds = self._gym.spaces
        if isinstance(space, kinds.Dict | kinds.Tuple):
            for key in space.spaces if isinstance(space, kinds.Dict) else range(len(space)):
                yield from self._leaves(space[key], (*path, key))
        elif space.is_np_flattenable:
            yield path, space
        else:
            raise ValueError(f"{space} has no fixed size")

    def _parts_of(self, observation: Any) -> Arrays:
        """Copies, since a task may write its next observation over this one."""
        parts, flatten = {}, self._gym.spaces.flatten
        if self._vectors:
            pieces = [flatten(space, _at(observation, path)) for path, space in self._vectors]
            parts["vector"] = np.concatenate(pieces, dtype=np.float32)
        if self._images:
            planes = [_channels_first(_at(observation, path)) for path, _ in self._images]
            parts["image"] = np.concatenate(planes, dtype=np.uint8, casting="unsafe")
        return parts


def _is_an_image(space: Any) -> bool:
    return space.dtype == np.uint8 and len(space.shape) in (2, 3) and sorted(space.shape)[-2] >= 16


def _channels_first(image: Any) -> NDArray[np.uint8]:
    image = np.atleast_3d(image)
    return image if image.shape[0] < min(image.shape[1:]) else image.transpose(2, 0, 1)


def _at(observation: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        observation = observation[key]
    return observation
