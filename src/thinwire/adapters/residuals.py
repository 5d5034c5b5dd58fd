"""Wire states in another library's checkpoint. No rank waits for another to save or load them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from thinwire.adapters.packing import as_tensors, from_tensors
from thinwire.basics.files import replacing
from thinwire.basics.tensor_files import write_tensors
from thinwire.errors import ThinwireError, UsageError, warn
from thinwire.sync.methods.spec import families, family
from thinwire.sync.state.resharding import stand_in
from thinwire.sync.wire import Wire

FORMAT = 1

_FOLDER = "thinwire"
"""Tools that serve a model read every safetensors file beside it, so ours keep apart."""

State = Mapping[str, Any]


def require_format(found: object, where: object) -> None:
    if str(found) != str(FORMAT):
        raise UsageError(
            f"the residuals in {where} have format {found}, and this thinwire reads format "
            f"{FORMAT}; upgrade thinwire"
        )


def save_in(checkpoint: Path, wire: Wire, model: int = 0) -> None:
    state = wire.state_dict()
    path = checkpoint / _FOLDER / f"model-{model}-rank-{state['rank']}.safetensors"
    saved_at = f"step {wire.stats().steps} on {state['world_size']} ranks"
    tensors = as_tensors(state, "wire")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            write_tensors(partial, tensors, {"format": str(FORMAT), "saved": saved_at})
    except OSError as error:
        raise ThinwireError(f"cannot write {path}: {error.strerror}") from None


def load_from(checkpoint: Path, wire: Wire, model: int = 0) -> None:
    found = (checkpoint / _FOLDER).glob(f"model-{model}-rank-*.safetensors")
    named = {path.stem.rpartition("-")[2]: path for path in found}
    paths = {int(rank): path for rank, path in named.items() if rank.isdecimal()}
    saved_at = {rank: _saved_at(path) for rank, path in paths.items()}
    # A folder that is saved into again keeps the files of ranks that took no part this time.
    current = [rank for rank in sorted(paths) if saved_at[rank] == saved_at[min(paths)]]
    restore(wire, current, lambda rank: _read(paths[rank]), checkpoint)


def restore(wire: Wire, saved: Sequence[int], read: Callable[[int], State], where: object) -> None:
    """Load what can be used of the states of the `saved` ranks, and warn of what cannot."""
    own = wire.state_dict()
    rank, method = own["rank"], family(own["method"])
    if not saved:
        if own["tensors"]:
            warn(f"{where} has no residuals for rank {rank}, which goes on without them")
        return
    try:
        first = read(rank if rank in saved else saved[0])
        ranks = first["world_size"]
        if families(str(first["method"])) != families(own["method"]):
            if rank == 0:
                warn(f"the residuals in {where} are from {first['method']}, so {method} drops them")
        elif ranks != own["world_size"]:
            if missing := [old for old in range(ranks) if old not in saved]:
                _warn_of_loss(missing, where)
            wire.load_state_dict(wire.resharded(map(read, saved), ranks))
        elif rank in saved:
            wire.load_state_dict(first)
        else:
            wire.load_state_dict(stand_in(first, rank))
            if first["tensors"]:
                _warn_of_loss([rank], where)
    except UsageError as error:
        raise UsageError(f"the residuals in {where} cannot be loaded: {error}") from None


def _warn_of_loss(ranks: list[int], where: object) -> None:
    warn(
        f"{where} lacks the residuals of rank {', '.join(map(str, ranks))}, so training goes on "
        "without them. They are kept only if every rank takes part in saving."
    )


def _saved_at(path: Path) -> str:
    with _opened(path) as file:
        metadata = file.metadata()
        require_format(metadata["format"], path)
        return metadata["saved"]


def _read(path: Path) -> State:
    with _opened(path) as file:
        return from_tensors(file.get_tensor)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except UsageError:
        raise
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ThinwireError(
            f"{path} is damaged or unreadable ({error}). Delete it to resume without that rank's "
            "residuals"
        ) from None
