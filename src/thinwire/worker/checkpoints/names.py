"""Names of weights, without what DDP, `torch.compile` and `AveragedModel` put in them."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from thinwire.sync.torch_internals import uncompiled_name, without_compile_wrapper

_AVERAGED_COUNT = "n_averaged"


def unwrapped(thing: Any) -> Any:
    """Without the outer wrappers that have no state of their own."""
    thing = without_compile_wrapper(thing) if isinstance(thing, nn.Module) else thing
    if isinstance(thing, DistributedDataParallel | nn.DataParallel):
        return unwrapped(thing.module)
    return thing


def plain_state(model: nn.Module) -> dict[str, Any]:
    """The state that the same model has without any wrapper, at any depth."""
    wrappers = {
        path
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, DistributedDataParallel | nn.DataParallel | AveragedModel)
    }
    plain = {}
    for key, value in model.state_dict().items():
        parts = key.split(".")
        if parts[-1] == _AVERAGED_COUNT and ".".join(parts[:-1]) in wrappers:
            continue
        kept = (
            part
            for at, part in enumerate(parts)
            if part != "module" or ".".join(parts[:at]) not in wrappers
        )
        plain[uncompiled_name(".".join(kept))] = value
    return plain


def bare(name: str) -> str:
    """A stored name does not say whether `module` was a wrapper's, so this drops every one."""
    return ".".join(
        part for part in uncompiled_name(f"{name}.").split(".")[:-1] if part != "module"
    )


def matched(saved: Iterable[str], own: Iterable[str]) -> dict[str, str]:
    """Own names by saved ones. Those that are alike when bare pair up in their order."""
    alike: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((saved, own)):
        for name in names:
            alike[bare(name)][side].append(name)
    return {
        theirs: ours
        for saved_names, own_names in alike.values()
        if len(saved_names) == len(own_names) and set(saved_names) != set(own_names)
        for theirs, ours in zip(saved_names, own_names, strict=True)
    }


def named_as_in(model: nn.Module, saved: Any) -> Any:
    """A saved state as this model would name it, however either is wrapped."""
    if not isinstance(saved, Mapping):
        return saved
    own = model.state_dict()
    names = matched(saved, own)
    state: Any = OrderedDict((names.get(key, key), value) for key, value in saved.items())
    for key in state.keys() ^ own.keys():
        if key.rpartition(".")[2] == _AVERAGED_COUNT:  # Only one side is an `AveragedModel`.
            if key in own:
                state[key] = own[key]
            else:
                del state[key]
    # Layers read their versions here. Each comes after its wrappers, and so wins.
    versions = getattr(saved, "_metadata", {})
    by_bare_name = {bare(path): version for path, version in versions.items()}
    state._metadata = versions | {
        path: by_bare_name[bare(path)]
        for path in getattr(own, "_metadata", {})
        if names and bare(path) in by_bare_name
    }
    return state
