"""`thinwire compare`."""

import dataclasses
import errno
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tyro.conf import Positional, arg

from thinwire.basics.factories import also_import_from
from thinwire.bench import links
from thinwire.bench.compare.recipes import RECIPES
from thinwire.cli.parsing import parse
from thinwire.diagnose.finding import Diagnosed
from thinwire.diagnose.render import render
from thinwire.errors import ThinwireError, UsageError
from thinwire.launch.config.options import Launch
from thinwire.launch.script import command_for
from thinwire.pages.markup import one_line
from thinwire.terminal import plain, say, table

if TYPE_CHECKING:
    from thinwire.bench.compare.plan import Plan
    from thinwire.bench.compare.report.summary import Summary
    from thinwire.bench.compare.workloads import Recipe, Script, Workload

_LISTS = ("--methods", "--seeds", "--lr")
_SWITCHES = ("--all-rates", "--maximize", "--unencrypted", "--module", "-m", "--help", "-h")
_ALSO_OURS = (
    *("seed", "learning-rate", "log-dir", "save-dir", "checkpoint-path"),
    *("world-size", "distributed-world-size", "nprocs-per-node"),
)
_MACHINE_FLAGS = (
    "master_addr",
    "master_port",
    "node_rank",
    "local_addr",
    "rdzv_endpoint",
    "key_file",
    "unencrypted",
)


@dataclass(frozen=True, kw_only=True)
class Compare(links.LinkFlags):
    """Train a recipe or your own DDP script with several methods, and report which is best.

    In a script's arguments, {seed}, {lr}, {method} and {dir} are filled in for each run.
    """

    workload: Annotated[Positional[str], arg(metavar="RECIPE|SCRIPT [ARGS]")]
    """A recipe, such as text or image, or a Python file. The arguments after it are its own."""
    methods: Annotated[tuple[str, ...], arg(metavar="SPEC ...")] = ("dense", "int4", "thin")
    """The methods to compare. Your own codec is package.module:Class."""
    seeds: Annotated[tuple[int, ...], arg(metavar="INT ...")] = (0,)
    """Each method runs once with each."""
    lr: Annotated[tuple[str, ...], arg(metavar="[METHOD=]RATE,... ...")] = ()
    """Learning rates, as in `2e-3 int4=2e-3,4e-3`. Of several, the first seed picks the best."""
    all_rates: bool = False
    """Run every rate on every seed, and pick the best mean."""
    nproc_per_node: Annotated[int | None, arg(aliases=["-n"], metavar="RANKS")] = None
    """Ranks, each on an emulated host: 2 by default. With --nnodes, ranks on each machine: 1."""
    out: Annotated[Path, arg(metavar="DIR")] = Path("runs/compare")
    """For the report and the runs. Those that have finished there are not made again."""
    timeout: Annotated[float | None, arg(metavar="SECONDS")] = None
    """Count a run as failed when it takes longer than this."""
    score: Annotated[str | None, arg(metavar="REGEX")] = None
    """Finds a script's result in its output, as in 'val loss (\\S+)'. By default, training loss."""
    maximize: bool = False
    """A higher --score is better."""
    module: Annotated[bool, arg(aliases=["-m"])] = False
    """SCRIPT is a module, as for `python -m`."""
    nnodes: int = 1
    """Machines, to compare over their real link. Give the same command on each."""
    master_addr: Annotated[str | None, arg(metavar="HOST")] = None
    """The machine where the others meet, which keeps the results."""
    master_port: Annotated[int | None, arg(metavar="PORT")] = None
    """Its port: by default 29500."""
    node_rank: Annotated[int | None, arg(metavar="INT")] = None
    """This machine's number. By default the master is 0, and the rest count on as they arrive."""
    local_addr: Annotated[str | None, arg(metavar="ADDRESS")] = None
    """This machine's address for gradients: by default, the one that routes to the others."""
    rdzv_endpoint: Annotated[str | None, arg(metavar="HOST[:PORT]")] = None
    """--master-addr and --master-port in one."""
    key_file: Annotated[Path | None, arg(metavar="FILE")] = None
    """Holds the secret that all machines share, as for `thinwire run`."""
    unencrypted: bool = False
    """With --nnodes, let ranks connect directly, with no key or encryption."""

    @property
    def ranks(self) -> int:
        default = 2 if self.nnodes == 1 else 1
        return default if self.nproc_per_node is None else self.nproc_per_node

    @property
    def launch(self) -> Launch:
        flags = {name: getattr(self, name) for name in _MACHINE_FLAGS}
        return Launch(nproc_per_node=str(self.ranks), nnodes=str(self.nnodes), **flags)

    def check(self) -> None:
        if self.nnodes == 1 and not 2 <= self.ranks <= links.MAX_HOSTS:
            raise UsageError(f"-n must be from 2 to {links.MAX_HOSTS}")
        self.launch.check()
        if self.nnodes == 1 and (self.master_addr or self.rdzv_endpoint):
            raise UsageError("to compare across machines, also give --nnodes")
        if self.nnodes > 1 and (self.link or self.delay):
            raise UsageError("--link and --delay emulate a link, and --nnodes uses a real one")
        if self.timeout is not None and not self.timeout > 0:
            raise UsageError(f"--timeout must be above 0; got {self.timeout}")
        if self.maximize and self.score is None:
            raise UsageError("--maximize goes with --score")
        if self.out.exists() and not self.out.is_dir():
            raise UsageError(f"--out {self.out} is a file, not a folder")


def main(arguments: list[str]) -> int:
    ours, workload_words = _split(arguments)
    options = parse(Compare, "compare", [*workload_words[:1], *ours])
    options.check()
    from thinwire.bench.compare.comparison import Comparison
    from thinwire.bench.compare.plan import make_plan

    plan = make_plan(options.methods, options.seeds, options.lr, all_rates=options.all_rates)
    is_recipe = options.workload in RECIPES and not options.module
    workload: Workload = (_recipe if is_recipe else _script)(options, workload_words[1:], plan)
    comparison = Comparison(plan, workload, options.out, options.timeout)
    try:
        if options.nnodes > 1:
            result = comparison.across_machines(options.launch)
        else:
            result = comparison.on_this_machine(options.ranks, options)
        if result is None:
            say("done; node 0 has the report")
            return 0
        return _show(*result, workload, options.out)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ThinwireError(
            f"cannot write to the folder {options.out}: {error.strerror}. Finished runs are kept; "
            "make room, and give the same command again"
        ) from None
    except KeyboardInterrupt:
        say("stopped. Finished runs are kept, and the same command goes on from here")
        raise
    except Diagnosed as failure:
        raise ThinwireError(f"the machines did not meet\n{render(failure.diagnosis)}") from None


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Our flags, and the workload with its own. A recipe or a Python file also ends a list."""
    flag = ""
    for place, word in enumerate(arguments):
        if word == "--":
            return arguments[:place], arguments[place + 1 :]
        if re.match(r"--?[A-Za-z]", word):
            is_whole = word.replace("_", "-") in _SWITCHES or re.search(r"=|^-n\d", word)
            flag = "" if is_whole else word
        elif not flag or (flag in _LISTS and (word in RECIPES or re.fullmatch(r"[^=]*\.py", word))):
            return arguments[:place], arguments[place:]
        elif flag not in _LISTS:
            flag = ""
    if not {"-h", "--help"} & set(arguments):
        raise UsageError(
            f"end with what to train: a recipe ({', '.join(RECIPES)}) or a Python file, and then "
            "its own arguments. Put -- before any other name"
        )
    return arguments, []


def _recipe(options: Compare, arguments: list[str], plan: "Plan") -> "Recipe":
    from thinwire.bench.compare.workloads import Recipe

    name, kind = options.workload, RECIPES[options.workload]
    if options.score is not None:
        raise UsageError(f"--score is for scripts; {name} is judged by its {kind.score_name}")
    arguments = arguments[1:] if arguments[:1] == ["train"] else arguments
    launch = [field.name.replace("_", "-") for field in dataclasses.fields(Launch)]
    ours = [field.name.replace("_", "-") for field in dataclasses.fields(Compare)]
    for word in arguments:
        flag = word.partition("=")[0].replace("_", "-")
        if flag == "-n" or (flag[:2] == "--" and flag[2:] in (*launch, *ours, *_ALSO_OURS)):
            raise UsageError(
                f"{flag} cannot follow {name}: compare sets each run's method, seed, rate, ranks "
                f"and folder, and its own flags go before {name}"
            )
    arguments, notes = kind.respelled(arguments)
    flags = parse(kind.load_options(), f"{name} train", arguments, imitating=kind.imitating)
    for method in plan.rates:
        dataclasses.replace(flags, compress=method).check()
    flags.require_a_final_score()
    inputs = getattr(flags, kind.inputs)
    inputs = [inputs] if isinstance(inputs, Path) else inputs
    if missing := [path for path in inputs if not path.exists()]:
        raise UsageError(f"there is no file or folder {missing[0]}")
    if around := [path for path in inputs if options.out.resolve().is_relative_to(path.resolve())]:
        raise UsageError(
            f"--out {options.out} is inside {around[0]}, so the results would become part of the "
            "data; choose a folder outside it"
        )
    for note in notes:
        say(note, "note")
    return Recipe(name, arguments, inputs)


def _script(options: Compare, arguments: list[str], plan: "Plan") -> "Script":
    from thinwire.bench.compare.workloads import Script

    python = command_for(options.workload, module=options.module, no_python=False)
    try:
        pattern = None if options.score is None else re.compile(options.score, re.MULTILINE)
    except re.error as error:
        raise UsageError(f"--score is not a regular expression: {error}") from None
    if pattern and pattern.groups != 1:
        raise UsageError("--score needs one group around the number, as in 'val loss (\\S+)'")
    source = _source_of(options.workload) if options.module else Path(options.workload)
    script = Script(python, arguments, source, pattern, maximize=options.maximize)
    script.check(plan)
    return script


def _source_of(module: str) -> Path:
    also_import_from(Path.cwd())
    try:
        spec = importlib.util.find_spec(module)
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{module}.__main__")
    except Exception as error:  # The user's packages are imported, and may raise anything.
        raise UsageError(f"cannot load {module!r}: {type(error).__name__}: {error}") from None
    if not (spec and spec.origin):
        raise UsageError(f"there is no module {module!r} to run")
    return Path(spec.origin)


def _show(summary: "Summary", setting: str, workload: "Workload", out: Path) -> int:
    from thinwire.bench.compare.report import files, tables

    print(f"\n{plain(setting)}, without start-up:\n")
    print(table(*tables.overview(summary.chosen, workload.score_name)), end="\n\n")
    for remark in summary.remarks:
        print(f"- {one_line(remark)}")
    files.write_files(out, summary, workload, setting)
    print(plain(f"The report is {out / files.PAGE}, with CSV and plots beside it."))
    return int(any(outcome.status == "failed" for outcome in summary.outcomes.values()))
