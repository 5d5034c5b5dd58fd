"""Let a script with `Launch`'s flags start its own ranks."""

import dataclasses
import sys
from collections.abc import Sequence

from thinwire.launch.config.options import Launch, inside_a_job, launch_flags

_FOR_RANKS = ("compress", "run_dir")
"""The flags that do not need a launcher."""


def needs_launcher(options: Launch) -> bool:
    """Whether this process should call `relaunch`, and leave the training to the ranks.

    It should if the flags ask for more than one plain process, unless a launcher or a scheduler
    has started this process as a rank already.
    """
    flags = [field for field in dataclasses.fields(Launch) if field.name not in _FOR_RANKS]
    is_alone = all(getattr(options, flag.name) == flag.default for flag in flags)
    return not (is_alone or inside_a_job(launch_flags(options)))


def relaunch(options: Launch, command: Sequence[str] = (), *, name: str = "job") -> int:
    """Run a command once for each rank, supervised as under `thinwire run`.

    Exit with the result, as in `sys.exit(relaunch(options))`. This process has become the launcher,
    and its environment and signal handlers stay changed.

    Args:
        options: The flags. The ranks must pass its `compress` to `thinwire.compress` themselves.
        command: What each rank runs. By default, the command that started this process.
        name: How the name of the folder for logs begins, if `options` has no `run_dir`.

    Returns:
        The job's exit status.

    Raises:
        UsageError: If a flag is wrong, or `keep_going` does not work with the method.
    """
    from thinwire.launch.agent import run_ranks  # It imports torch.
    from thinwire.launch.supervision.folder import RunFolder
    from thinwire.worker.keep_going.requirements import check_method

    options.check()
    if options.keep_going and options.compress is not None:
        check_method(options.compress)
    command = command or [sys.executable, "-u", *sys.orig_argv[1:]]
    return run_ranks(launch_flags(options), command, RunFolder(options.run_dir, name))
