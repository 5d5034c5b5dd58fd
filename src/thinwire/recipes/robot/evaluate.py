"""Run a trained actor without noise, on fixed seeds."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, pstdev
from typing import Annotated, Any, Literal

import numpy as np
import torch
from tyro.conf import Positional, arg

from thinwire import ThinwireError, UsageError
from thinwire.console import progress_bar, say
from thinwire.recipes.files import MODEL
from thinwire.recipes.model_files import load_model
from thinwire.recipes.options import MaybeInt, require_positive, require_seed
from thinwire.recipes.robot.environment import PEG, PEG_CAMERA, Environment, TaskOptions
from thinwire.recipes.robot.opengl import headless_back_end
from thinwire.recipes.robot.options import RUN_DIR
from thinwire.recipes.robot.policy import RECIPE, Policy
from thinwire.recipes.robot.simulator import Act, Simulator
from thinwire.recipes.robot.spaces import Arrays, Spaces
from thinwire.recipes.robot.tutorial import Tutorial, read_tutorial
from thinwire.recipes.robot.tutorial_weights import is_checkpoint, read_policy
from thinwire.recipes.robot.video import require_video_path, video_writer


@dataclass(frozen=True, kw_only=True)
class Evaluation(TaskOptions):
    """Run a policy without noise, on the task that it was trained on unless --env names another."""

    run: Annotated[Positional[Path | None], arg(metavar="DIR")] = None
    """A run folder, by default runs/robot, a model file, or a .pth of the tutorial."""
    config: Annotated[Path | None, arg(metavar="FILE")] = None
    """The tutorial's config_inference.yml. Its args.resume, or else its logdir, stands for DIR."""
    episodes: int = 50
    """How many to play."""
    seed: MaybeInt = None
    """The first episode's: by default 0. Training never uses seeds below 1,048,576."""
    policy: Literal["trained", "random", "scripted"] = "trained"
    """The others are for comparison, and need no run. Only peg-in-hole has a script."""
    video: Annotated[Path | None, arg(metavar="FILE")] = None
    """Film the first episodes, as .mp4, .webm or .gif."""
    video_episodes: int = 3
    """How many of them."""
    json: bool = False
    """Print one JSON object."""


def evaluate(options: Evaluation) -> dict[str, Any]:
    require_positive(options, "episodes", "video_episodes")
    torch.set_num_threads(1)
    tutorial = read_tutorial(options.config)
    seed = (tutorial.seed or 0) if options.seed is None else options.seed
    require_seed(seed)
    environment, policy_for = _task_and_policy(options, tutorial)
    if options.video:
        require_video_path(options.video)
        with suppress(ThinwireError):  # For MuJoCo's own tasks. Others draw without OpenGL.
            headless_back_end()
    with ExitStack() as stack:
        simulator = stack.enter_context(
            closing(Simulator(environment, renders=bool(options.video)))
        )
        trained = policy_for(simulator.spaces)
        if trained and trained.spaces != simulator.spaces:
            raise UsageError(
                f"the policy is for {trained.spaces}, but {environment} has {simulator.spaces}. "
                "Give the --env and --env-options that it was trained with"
            )
        is_trained = options.policy == "trained"
        act = trained if trained and is_trained else _baseline(options.policy, simulator, seed)
        rate = round(simulator.env.metadata.get("render_fps") or 30)
        add_frame = (
            stack.enter_context(video_writer(options.video, rate)) if options.video else None
        )

        def act_and_record(seen: Sequence[Arrays]) -> Any:
            assert add_frame
            add_frame(simulator.picture())
            return act(seen)

        advance, results = stack.enter_context(progress_bar("playing", options.episodes)), []
        for number in range(options.episodes):
            is_recorded = add_frame and number < options.video_episodes
            episode = simulator.play(act_and_record if is_recorded else act, seed + number)
            results.append((episode.total_reward, len(episode), episode.success))
            advance(1)
    returns, lengths, successes = zip(*results, strict=True)
    if not np.isfinite(returns).all():
        raise ThinwireError(f"{environment} has given a reward that is not finite")
    has_success = any(each is not None for each in successes)
    return {
        "env": str(environment),
        "episodes": options.episodes,
        "mean_return": fmean(returns),
        "std_return": pstdev(returns),
        "mean_length": fmean(lengths),
        **({"success_rate": fmean(map(bool, successes))} if has_success else {}),
    }


def _task_and_policy(
    options: Evaluation, tutorial: Tutorial
) -> tuple[Environment, Callable[[Spaces], Policy | None]]:
    """A model names its task, while a checkpoint of the tutorial needs its task's spaces."""
    place = _place_of_the_policy(options, tutorial)
    if not place:
        default = PEG_CAMERA if tutorial.environment_class else PEG
        return options.environment(default), lambda _: None
    if not is_checkpoint(place):
        environment, policy = _load(place, options)
        return environment, lambda _: policy
    environment = options.environment(PEG_CAMERA)
    if not options.env:
        say(f"{place} plays on {environment}, whose scene is not the tutorial's; see --env")
    return environment, lambda spaces: read_policy(place, environment, spaces, tutorial.settings)


def _place_of_the_policy(options: Evaluation, tutorial: Tutorial) -> Path | None:
    if options.run or options.policy != "trained":
        return options.run
    folder = tutorial.run_dir or RUN_DIR
    if options.config and not (tutorial.resume or (folder / MODEL).exists()):
        raise UsageError(
            f"{options.config} names no policy: args.resume is empty, and {folder} has no model. "
            "Set it to a run folder, a model file or a .pth checkpoint of the tutorial"
        )
    return tutorial.resume or folder


def _load(place: Path, options: Evaluation) -> tuple[Environment, Policy]:
    saved = load_model(place, RECIPE)
    with saved.reading_details() as details:
        own, policy = Environment.of(details["environment"]), Policy(details, saved.weights)
    if own.names_code and not options.env:
        raise UsageError(
            f"it was trained on {own}. Give that with --env and --env-options, since a model file "
            "is not trusted to name code or files"
        )
    given = options.environment(own.id)
    kept = own.options if given.id == own.id and not own.names_code else {}
    return Environment(given.id, kept | given.options), policy


def _baseline(policy: str, simulator: Simulator, seed: int) -> Act:
    if policy == "random":
        rng = np.random.default_rng(seed)
        return lambda _: rng.uniform(-1, 1, simulator.spaces.actions).astype(np.float32)
    if not (script := getattr(simulator.env.unwrapped, "scripted_action", None)):
        raise UsageError("only peg-in-hole has a scripted controller")
    return lambda _: script()
