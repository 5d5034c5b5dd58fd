"""`thinwire bench [steps|model|kernels|memory|loader|supervision|explain]`."""

import dataclasses
import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import psutil
import torch
from tyro.conf import Positional, arg

from thinwire.bench import links
from thinwire.bench.kernels import FUSED, WITH_KERNELS, time_kernels
from thinwire.bench.loading import time_loading
from thinwire.bench.logs import time_explain
from thinwire.bench.memory import measure_memory
from thinwire.bench.projection import project
from thinwire.bench.steps import time_steps
from thinwire.bench.supervision import time_supervision
from thinwire.bench.workload import ALONE, PEERS, STOCK, THROUGH_HOROVOD, Encoder
from thinwire.cli.parsing import choose_action, parse
from thinwire.errors import ThinwireError, UsageError
from thinwire.kernels import kernels_for
from thinwire.recipes.image.folders import every_image
from thinwire.recipes.options import require_positive
from thinwire.sync.auto.link import Link
from thinwire.sync.methods.spec import parse_method
from thinwire.terminal import in_bytes, say, table

_BYTES_A_PARAMETER = 24
"""Weights, gradients, buckets and momentum, and up to two tensors of a method's own."""

_MOST_PROJECTED = 4096

_COMMON = ("fp16", "bf16", "int8", "int4", "sign", "topk", "dgc", "powersgd")
_Specs = Annotated[tuple[str, ...], arg(metavar="SPEC ...", aliases=["--compress"])]


@dataclass(frozen=True, kw_only=True)
class _Training:
    methods: _Specs = _COMMON
    """The methods to measure."""
    ranks: Annotated[int, arg(aliases=["-n"])] = 2
    """Ranks, each on a host of its own."""
    encoder: Encoder = field(default_factory=Encoder)
    json: bool = False
    """Print JSON, and no table."""

    def check(self, models: int) -> None:
        if not 2 <= self.ranks <= links.MAX_HOSTS:
            raise UsageError(f"-n must be from 2 to {links.MAX_HOSTS}")
        self.encoder.check()
        for spec in self.methods:
            parse_method(spec)
        _require_memory(self.ranks * models * self.encoder.parameters * _BYTES_A_PARAMETER)

    def describe(self) -> str:
        size, tokens = self.encoder.parameters, self.encoder.tokens
        return f"{size:,} parameters, {tokens} tokens a rank, {self.ranks} ranks"


@dataclass(frozen=True, kw_only=True)
class Steps(_Training):
    """Time training steps beside no communication, stock DDP and torch's own hooks.

    See also `thinwire bench model`, `kernels`, `memory`, `loader`, `supervision` and `explain`.
    """

    link: Annotated[str | None, arg(metavar="SPEED")] = None
    """The speed of the link to emulate, such as 100mbit or 1gbit. By default it has no limit."""
    delay: Annotated[str | None, arg(metavar="TIME")] = None
    """Time to add to each round trip, such as 40ms."""
    rounds: int = 10
    """Timed turns of each contender."""
    consecutive: Annotated[int | None, arg(metavar="STEPS")] = None
    """Steps in a turn, timed in total: 1, or 10 beside auto or a method that acts on updates."""
    peers: Literal["all", "ddp", "none"] = "all"
    """Whether to time torch's hooks and stock DDP, only the latter, or neither."""
    horovod: bool = False
    """Also time each method through the Horovod adapter's DistributedOptimizer."""


@dataclass(frozen=True, kw_only=True)
class Model:
    """Project a rank's traffic on any number of ranks, by the cost model. It runs nothing."""

    methods: _Specs = ("dense", "int4", "dgc", "thin")
    """The methods to project."""
    ranks: Annotated[tuple[int, ...], arg(aliases=["-n"])] = (2, 4, 16, 64, 256)
    """Numbers of ranks, each with a link of its own."""
    link: Annotated[str, arg(metavar="SPEED")] = "1gbit"
    """The speed of each link."""
    delay: Annotated[str | None, arg(metavar="TIME")] = None
    """The time of a round trip, such as 40ms."""
    encoder: Encoder = field(default_factory=Encoder)
    json: bool = False
    """Print JSON, and no table."""


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """Time feedback, encoding and decoding on one thread or a GPU, beside a memory copy."""

    device: Literal["cpu", "cuda"] = "cpu"
    """A GPU implies --reference."""
    methods: _Specs = ()
    """The methods to measure: by default, all that have kernels for the device."""
    floats: int | None = None
    """Entries in the gradient: by default 25 million, or 100 million on a GPU."""
    reference: bool = False
    """Also time the kernels in plain PyTorch."""
    rounds: int = 15
    """Timed runs of each kernel."""
    json: bool = False
    """Print JSON, and no table."""


@dataclass(frozen=True, kw_only=True)
class Memory(_Training):
    """Measure each method's peak memory beyond stock DDP's."""


@dataclass(frozen=True, kw_only=True)
class Loader:
    """Time epochs of thinwire's DataLoader and of torch's, over a folder of images."""

    folder: Positional[Path]
    """Images, in any layout."""
    workers: tuple[int, ...] = (0, 1, 2)
    """The numbers of workers to try."""
    batch_size: int = 128
    """Images in a batch."""
    image_size: Annotated[int | None, arg(metavar="INT")] = None
    """The side to bring images to. By default they keep their size, and must share one."""
    rounds: int = 10
    """Timed epochs of each."""
    json: bool = False
    """Print JSON, and no table."""


@dataclass(frozen=True, kw_only=True)
class Supervision:
    """Time the start and the steps of one job, under torchrun and under `thinwire run`."""

    starts: int = 7
    """Timed starts of each."""
    rounds: int = 100
    """Turns that each job runs for, of a second each."""
    json: bool = False
    """Print JSON, and no table."""


@dataclass(frozen=True, kw_only=True)
class Explain:
    """Time `thinwire explain` on large logs, which are written to the temporary folder."""

    megabytes: float = 1000
    """The size of each log."""
    json: bool = False
    """Print JSON, and no table."""


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0].startswith("-"):
        return _steps(arguments)
    actions = {
        "steps": _steps,
        "model": _model,
        "kernels": _kernels,
        "memory": _memory,
        "loader": _loader,
        "supervision": _supervision,
        "explain": _explain,
    }
    return choose_action("bench", arguments, actions)


def _steps(arguments: list[str]) -> int:
    options = parse(Steps, "bench", arguments)
    routes = ("", THROUGH_HOROVOD) if options.horovod else ("",)
    contenders = [spec + route for spec in options.methods for route in routes]
    peers = {"all": PEERS, "ddp": (ALONE, STOCK), "none": (ALONE,)}[options.peers]
    options.check(len(peers) + len(contenders))
    require_positive(options, "rounds", "consecutive")
    has_rhythm = any(parse_method(spec).takes_whole_model for spec in options.methods)
    if has_rhythm and options.consecutive == 1:
        raise UsageError("single steps would misjudge these methods; raise --consecutive")
    consecutive = options.consecutive or (10 if has_rhythm else 1)
    rate = None if options.link is None else links.parse_rate(options.link)
    delay = links.parse_delay(options.delay)
    with ExitStack() as stack:
        try:
            hosts = stack.enter_context(links.emulated(options.ranks, rate, delay))
        except links.CannotEmulate as error:
            if rate or delay:
                advice = "Without --link and --delay, the benchmark runs on loopback"
                raise ThinwireError(f"links cannot be emulated here: {error}. {advice}") from None
            say(f"{error}; running on loopback, where bytes cannot be counted", "warning")
            hosts = links.on_loopback(options.ranks)
        title = f"{options.describe()}, over {links.describe(options.link, options.delay)}"
        say(f"timing {options.rounds} rounds: {title}")
        results = time_steps(
            hosts, [*peers, *contenders], options.encoder, options.rounds, consecutive
        )
    rows = [
        [
            f"{each.name}: {each.chosen} from step {each.settled}" if each.chosen else each.name,
            f"{each.seconds * 1000:,.0f} ms",
            f"{each.slowdown:.2f}×",
            in_bytes(each.bytes) if each.bytes else "",
            f"{each.fewer_bytes:.1f}×" if each.fewer_bytes else "",
        ]
        for each in results
    ]
    header = ["", "step", "over no communication", "bytes a step", "fewer than DDP"]
    return _show(options, results, table(header, rows))


def _model(arguments: list[str]) -> int:
    options = parse(Model, "bench model", arguments)
    options.encoder.check()
    if not all(2 <= ranks <= _MOST_PROJECTED for ranks in options.ranks):
        raise UsageError(f"-n must be from 2 to {_MOST_PROJECTED}")
    link = Link(links.parse_rate(options.link) / 8, links.parse_delay(options.delay))
    setting = links.describe(options.link, options.delay)
    say(f"projected, not measured: {options.encoder.parameters:,} parameters, over {setting}")
    results = project(options.methods, options.ranks, options.encoder, link)
    rows = [
        [r.name, str(r.ranks), in_bytes(r.bytes), f"{r.seconds * 1000:,.1f} ms"] for r in results
    ]
    return _show(options, results, table(["", "ranks", "bytes a step", "on the link"], rows))


def _kernels(arguments: list[str]) -> int:
    options = parse(Kernels, "bench kernels", arguments)
    require_positive(options, "floats", "rounds")
    is_gpu = options.device == "cuda"
    if is_gpu and not torch.cuda.is_available():
        raise UsageError("--device cuda, but torch sees no GPU; `thinwire doctor` says why")
    methods = options.methods or (FUSED if is_gpu else WITH_KERNELS)
    floats = options.floats or (100_000_000 if is_gpu else 25_000_000)
    both = options.reference or is_gpu
    options = dataclasses.replace(options, methods=methods, floats=floats, reference=both)
    device = torch.device("cuda", torch.cuda.current_device()) if is_gpu else torch.device("cpu")
    _require_memory(floats * (24 + 8 * len(methods)) * (1 + both), device)
    kernels = kernels_for(device)
    place = f" on {torch.cuda.get_device_name(device)}" if is_gpu else ""
    say(f"timing {options.rounds} rounds: {floats:,} floats, {kernels.NAME} kernels{place}")
    results = time_kernels(kernels, methods, floats, options.rounds, device, beside_reference=both)
    rows = [
        [
            r.name,
            f"{r.seconds * 1000:,.{2 if is_gpu else 1}f} ms",
            f"{r.copies:.2f}×",
            f"{r.bits:.3g}",
        ]
        for r in results
    ]
    return _show(options, results, table(["", "time", "memory copies", "bits an entry"], rows))


def _memory(arguments: list[str]) -> int:
    options = parse(Memory, "bench memory", arguments)
    options.check(1)
    say(f"measuring: {options.describe()}")
    results = measure_memory(options.ranks, options.methods, options.encoder)
    rows = [
        [each.name, *map(in_bytes, (each.beyond_ddp, each.state, each.gathered, each.allowance))]
        for each in results
    ]
    header = ["", "peak beyond DDP", "state", "gathered payloads", "those and two buckets"]
    return _show(options, results, table(header, rows))


def _loader(arguments: list[str]) -> int:
    options = parse(Loader, "bench loader", arguments)
    require_positive(options, "batch_size", "image_size", "rounds")
    files = every_image(options.folder)[0].files
    say(f"timing {options.rounds} epochs of {len(files):,} images")
    torch.set_num_threads(1)  # As in a worker, and in a rank that shares its machine.
    results = [
        time_loading(files, workers, options.batch_size, options.image_size, options.rounds)
        for workers in options.workers
    ]
    rows = [
        [str(r.workers), f"{r.torch_rate:,.0f}", f"{r.thinwire_rate:,.0f}", f"{r.ratio:.1%}"]
        for r in results
    ]
    header = ["workers", "torch's images a second", "thinwire's", "ratio"]
    return _show(options, results, table(header, rows))


def _supervision(arguments: list[str]) -> int:
    options = parse(Supervision, "bench supervision", arguments)
    require_positive(options, "starts", "rounds")
    say(f"timing {options.starts} starts and {options.rounds} turns of 2 ranks")
    results = time_supervision(options.starts, options.rounds)
    rows = [
        [
            each.name,
            f"{each.start_seconds:.2f} s",
            f"{each.step_seconds * 1000:.2f} ms",
            f"{each.extra_step_time:+.1%} ± {each.standard_error:.1%}"
            if each.standard_error
            else "",
            f"{each.launcher_cpu:.2%}",
        ]
        for each in results
    ]
    header = ["", "start", "step", "over torchrun", "launcher's share of a core"]
    return _show(options, results, table(header, rows))


def _explain(arguments: list[str]) -> int:
    options = parse(Explain, "bench explain", arguments)
    require_positive(options, "megabytes")
    results = time_explain(round(options.megabytes * 10**6))
    rows = [[r.name, f"{r.seconds:.1f} s", in_bytes(r.peak_bytes), r.cause] for r in results]
    return _show(options, results, table(["", "time", "peak memory", "cause found"], rows))


def _show(options: Any, results: Sequence[Any], text: str) -> int:
    rows = [dataclasses.asdict(result) for result in results]
    report = {"settings": dataclasses.asdict(options), "results": rows}
    print(json.dumps(report, indent=2, default=str) if options.json else text)
    return 0


def _require_memory(needed: int, device: torch.device | None = None) -> None:
    is_gpu = device is not None and device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if is_gpu else psutil.virtual_memory().available
    if needed > free:
        raise UsageError(
            f"that needs about {in_bytes(needed)} of memory, and {in_bytes(free)} is free; "
            "choose smaller sizes, or fewer --methods"
        )
