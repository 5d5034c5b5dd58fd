"""Run a recipe here, or start it again as every rank of a job."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import thinwire
from thinwire.launch.agent import run_ranks
from thinwire.launch.options import Launch, inside_a_job
from thinwire.launch.supervision.folder import RunFolder
from thinwire.recipes.files import open_run_folder
from thinwire.recipes.options import Training
from thinwire.sync.methods.spec import parse_method
from thinwire.terminal import plain, say

_FOR_RANKS = ("compress", "run_dir")
"""The launcher's flags that do not need a launcher."""


class Loaded(Protocol):
    @property
    def remarks(self) -> Sequence[str]:
        """What the user should know about how their files were read."""


Data = TypeVar("Data", bound=Loaded)
Options = TypeVar("Options", bound=Training)


def needs_a_launcher(options: Launch) -> bool:
    flags = [field for field in dataclasses.fields(Launch) if field.name not in _FOR_RANKS]
    alone = all(getattr(options, flag.name) == flag.default for flag in flags)
    return not (alone or inside_a_job(options))


def launch_again(options: Launch, arguments: Sequence[str]) -> int:
    # -P keeps a user's own `random.py` in this folder from standing in for Python's.
    command = [sys.executable, "-P", "-u", "-m", "thinwire", *arguments]
    return run_ranks(options, command, RunFolder(options.run_dir, arguments[0]))


def start(
    options: Options,
    arguments: Sequence[str],
    load: Callable[[], Data],
    train: Callable[[thinwire.Job, Data, Options], None],
) -> int:
    """`arguments` are thinwire's own. Data is loaded first, so that bad data makes one error."""
    options.check()
    parse_method(options.spec)
    data = load()
    open_run_folder(options.run_dir)
    if needs_a_launcher(options):
        del data
        return launch_again(options, arguments)
    job = thinwire.init()
    for remark in data.remarks if job.rank == 0 else ():
        say(remark, "warning")
    train(job, data, options)
    if job.rank == 0:
        print(plain(f"the model is in {options.model_file}"))
    return 0
