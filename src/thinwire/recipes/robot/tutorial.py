"""Read the `config.yml` and `config_inference.yml` of the catalyst-rl tutorial."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from thinwire import UsageError
from thinwire.recipes.documents import brief
from thinwire.recipes.robot.settings import ACTIVATIONS, Layers, Settings, require_in_range
from thinwire.recipes.yaml_files import YamlValues, as_number, as_whole

_ACTOR, _CRITIC = "agents.actor.state_net_params", "agents.critic.state_action_net_params"
_NUMBERS = {
    "algorithm.n_step": "n_step",
    "algorithm.gamma": "gamma",
    "algorithm.actor_tau": "actor_tau",
    "algorithm.critic_tau": "critic_tau",
    "algorithm.num_critics": "critics",
    "algorithm.action_noise_std": "target_noise",
    "algorithm.action_noise_clip": "target_noise_clip",
    "algorithm.critic_loss_params.clip_delta": "huber_delta",
    "algorithm.actor_optimizer_params.lr": "actor_lr",
    "algorithm.critic_optimizer_params.lr": "critic_lr",
    "algorithm.actor_grad_clip_params.clip_value": "actor_clip",
    "algorithm.critic_grad_clip_params.clip_value": "critic_clip",
    "trainer.batch_size": "batch_size",
    "trainer.epoch_len": "log_every",
    "trainer.replay_buffer_size": "buffer_size",
    "trainer.min_num_transitions": "min_transitions",
    "trainer.target_update_period": "target_period",
    "trainer.max_updates_per_sample": "max_updates_per_sample",
    "trainer.save_period": "save_every",
    "trainer.weights_sync_period": "publish_every",
    "sampler.weights_sync_period": "fetch_every",
}
_IN_EPOCHS = ("save_every", "publish_every")
_BLOCKS = {
    f"{_ACTOR}.image_net_params": "actor_image",
    f"{_ACTOR}.main_net_params": "actor_main",
    f"{_CRITIC}.image_net_params": "critic_image",
    f"{_CRITIC}.action_net_params": "critic_action",
    f"{_CRITIC}.main_net_params": "critic_main",
}
_HISTORIES = ("environment", f"{_ACTOR}.image_net_params", f"{_CRITIC}.image_net_params")
_ALGORITHMS: dict[str, dict[str, Any]] = {"TD3": {}, "DDPG": {"critics": 1, "target_noise": 0.0}}
_FIXED = {
    "algorithm.actor_optimizer_params.optimizer": "Adam",
    "algorithm.critic_optimizer_params.optimizer": "Adam",
    "algorithm.actor_grad_clip_params.func": "clip_grad_value_",
    "algorithm.critic_grad_clip_params.func": "clip_grad_value_",
    "agents.actor.agent": "UR5Actor",
    "agents.actor.policy_head_params.out_activation": "Tanh",
    "agents.critic.agent": "UR5StateActionCritic",
    "agents.critic.value_head_params.out_features": 1,
    **{f"{block}.history_len": 1 for block in _BLOCKS if block not in _HISTORIES},
}
_FOR_A_STUDENT = (
    *("actor_image", "actor_main", "history_len", "buffer_size"),
    *("log_every", "save_every", "publish_every", "fetch_every"),
)
_WITHOUT_EFFECT = (
    "args.expdir",
    "agents.actor.policy_head_params.in_features",
    "agents.critic.value_head_params.in_features",
    "trainer.num_workers",
    "trainer.replay_buffer_mode",
)


@dataclass
class Tutorial:
    settings: dict[str, Any] = field(default_factory=dict)
    run_dir: Path | None = None
    samplers: int | None = None
    evaluators: int = 0
    """Samplers that would play without noise."""
    resume: Path | None = None
    prefix: str | None = None
    seed: int | None = None
    environment_class: str | None = None
    database: str | None = None
    """This and the class are replaced by ours."""
    remarks: list[str] = field(default_factory=list)

    @property
    def has_critics_on_pixels(self) -> bool:
        return "critic_image" in self.settings

    @property
    def for_a_student(self) -> dict[str, Any]:
        """The settings, without those that tune TD3 for pixels."""
        return {name: value for name, value in self.settings.items() if name in _FOR_A_STUDENT}


def read_tutorial(path: Path | None) -> Tutorial:
    if not path:
        return Tutorial()
    values = YamlValues(path, "robot")
    for key, only in _FIXED.items():
        if (value := values.take(key, _text, str(only))) and value.lower() != str(only).lower():
            raise UsageError(f"{path}: {key} is {brief(value)}, and only {only} is supported")
    for key in _WITHOUT_EFFECT:
        values.take(key, lambda each: each, "")
    database, port = (
        values.take("db.db", _text, "a name"),
        values.take("db.port", as_whole, "a port"),
    )
    tutorial = Tutorial(
        settings=_settings(values),
        run_dir=values.take("args.logdir", _path, "a folder"),
        samplers=values.take("args.train", as_whole, "a whole number"),
        resume=values.take("args.resume", _path, "a path"),
        prefix=values.take("db.prefix", _text, "a name"),
        seed=values.take("args.seed", as_whole, "a whole number"),
        environment_class=values.take("environment.environment", _text, "a name"),
        database=database and f"{database}{f' on port {port}' * bool(port)}",
    )
    for kind in ("valid", "infer", "vis"):
        if count := values.take(f"args.{kind}", as_whole, "a whole number"):
            tutorial.evaluators += count
            tutorial.remarks.append(f"args.{kind} is replaced by `thinwire robot evaluate`")
    if tutorial.resume:
        tutorial.remarks.append("args.resume is for inference: a run resumes from its own folder")
    if values.left:
        raise UsageError(f"{path} has keys that are not known: {', '.join(values.left)}")
    return tutorial


def _settings(values: YamlValues) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, name in _NUMBERS.items():
        is_whole = Settings.__annotations__[name] is int
        read, expected = (as_whole, "a whole number") if is_whole else (as_number, "a number")
        if (value := values.take(key, read, expected)) is not None:
            require_in_range(name, value, f"{values.path}: {key}")
            settings[name] = value
    for name in settings.keys() & _IN_EPOCHS:
        settings[name] *= settings.get("log_every", Settings.log_every)

    criteria = {"HuberLoss": settings.get("huber_delta", 1.0), "MSELoss": math.inf}
    key = "algorithm.critic_loss_params.criterion"
    others = {
        "history_len": _history_len(values),
        "huber_delta": values.take(key, criteria.__getitem__, " or ".join(criteria)),
        "exploration": values.take(
            "sampler.exploration_params",
            _exploration,
            "a list of GaussNoise with a sigma, and NoExploration, whose probabilities add up to 1",
        ),
        **{name: _layers(values, block) for block, name in _BLOCKS.items()},
    }
    algorithm = values.take("algorithm.algorithm", _text, "a name") or "TD3"
    if algorithm.upper() not in _ALGORITHMS:
        raise UsageError(
            f"{values.path}: algorithm.algorithm is {brief(algorithm)}, and only TD3 and DDPG are "
            "supported"
        )
    settings |= {name: value for name, value in others.items() if value is not None}
    return settings | _ALGORITHMS[algorithm.upper()]


def _history_len(values: YamlValues) -> int | None:
    keys = [f"{section}.history_len" for section in _HISTORIES]
    lengths = {key: values.take(key, as_whole, "a whole number") for key in keys}
    given = {key: length for key, length in lengths.items() if length is not None}
    for key, length in given.items():
        require_in_range("history_len", length, f"{values.path}: {key}")
    if len(set(given.values())) > 1:
        listed = ", ".join(f"{key} is {length}" for key, length in given.items())
        raise UsageError(f"{values.path}: {listed}. They must be the same")
    return max(given.values(), default=None)


def _layers(values: YamlValues, block: str) -> Layers | None:
    def widths_in(listed: Any) -> tuple[int, ...]:
        if not isinstance(listed, list):
            raise TypeError(listed)
        return Layers(widths=tuple(map(as_whole, listed))).widths

    key = f"{block}.{'channels' if 'image' in block else 'features'}"
    widths = values.take(key, widths_in, "a list of layers' sizes")
    switches = {"bias": "bias", "norm": "normalization", "dropout": "dropout", "groups": "groups"}
    choices = {
        ours: values.take(f"{block}.use_{theirs}", _truth, "True or False")
        for ours, theirs in switches.items()
    }
    choices["activation"] = values.take(
        f"{block}.activation", _activation, " or ".join(ACTIVATIONS)
    )
    given = {name: choice for name, choice in choices.items() if choice is not None}
    if widths is None and given:
        raise UsageError(f"{values.path} lacks {key}")
    return None if widths is None else Layers(widths=widths, **{"bias": False, **given})


def _exploration(entries: list[Any]) -> tuple[tuple[float, float], ...]:
    keys = {"GaussNoise": {"sigma"}, "NoExploration": set[str]()}
    pairs = []
    for entry in entries:
        if entry.keys() - {"exploration", "probability"} != keys[entry["exploration"]]:
            raise KeyError(entry)
        pairs.append((as_number(entry.get("sigma", 0)), as_number(entry["probability"])))
    if min(map(min, pairs)) < 0 or not math.isclose(sum(p for _, p in pairs), 1, rel_tol=0.02):
        raise ValueError(pairs)
    return tuple(pairs)


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise TypeError(value)
    return str(value)


def _path(value: Any) -> Path:
    return Path(_text(value)).expanduser()


def _activation(value: Any) -> str:
    return Layers(activation=value).activation


def _truth(value: Any) -> bool:
    return {"true": True, "false": False}[_text(value).lower()]
