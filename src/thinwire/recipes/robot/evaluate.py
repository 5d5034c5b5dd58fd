"""Run a trained actor without noise, on fixed seeds."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, pstdev
from typing import Annotated, Any, Literal

import numpy as np
import torch
from tyro.conf import Positional, arg

from thinwire import ThinwireError, UsageError
from thinwire.console import progress_bar
from thinwire.recipes.files import MODEL
from thinwire.recipes.model_files import load_model
from thinwire.recipes.options import require_positive, require_seed
from thinwire.recipes.robot.opengl import headless_back_end
from thinwire.recipes.robot.options import PEG, PEG_CAMERA, RUN_DIR, Environment, TaskOptions
from thinwire.recipes.robot.policy import RECIPE, Policy
from thinwire.recipes.robot.simulator import Act, Simulator
from thinwire.recipes.robot.spaces import Arrays
from thinwire.recipes.robot.tutorial import Tutorial, read_tutorial
from thinwire.recipes.robot.tutorial_weights import read_policy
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
    seed: int = 0
    """The first episode's. Training never uses seeds below 1,048,576."""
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
    require_seed(options.seed)
    torch.set_num_threads(1)
    tutorial = read_tutorial(options.config) if options.config else Tutorial()
    place = _place_of_the_policy(options, tutorial)
    if place and place.suffix != ".pth":
        environment, trained = _load(place, options)
    else:
        is_tutorials = place or tutorial.environment_class
        environment, trained = options.environment(PEG_CAMERA if is_tutorials else PEG), None
    if options.video:
        require_video_path(options.video)
        with suppress(ThinwireError):  # For MuJoCo's own tasks. Others draw without OpenGL.
            headless_back_end()
    with ExitStack() as stack:
        simulator = stack.enter_context(
            closing(Simulator(environment, renders=bool(options.video)))
        )
        if place and not trained:
            trained = read_policy(place, environment, simulator.spaces, tutorial.settings)
        if trained and trained.spaces != simulator.spaces:
            raise UsageError(f"the policy has {trained.spaces}, and the task {simulator.spaces}")
        act = trained if trained and options.policy == "trained" else _baseline(options, simulator)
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
            episode = simulator.play(act_and_record if is_recorded else act, options.seed + number)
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


def _place_of_the_policy(options: Evaluation, tutorial: Tutorial) -> Path | None:
    if options.run or options.policy != "trained":
        return options.run
    folder = (tutorial.run_dir or RUN_DIR).expanduser()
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


def _baseline(options: Evaluation, simulator: Simulator) -> Act:
    if options.policy == "random":
        rng = np.random.default_rng(options.seed)
        return lambda _: rng.uniform(-1, 1, simulator.spaces.actions).astype(np.float32)
    if not (script := getattr(simulator.env.unwrapped, "scripted_action", None)):
        raise UsageError("only peg-in-hole has a scripted controller")
    return lambda _: script()
