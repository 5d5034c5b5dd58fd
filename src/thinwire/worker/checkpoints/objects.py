"""Take state from the user's objects, check that it fits them, and give it back."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from thinwire.basics import randomness, trees
from thinwire.data.loader import DataLoader
from thinwire.errors import ThinwireError, UsageError
from thinwire.sync.torch_internals import uncompiled_name, without_compile_wrapper
from thinwire.sync.wire import Wire
from thinwire.worker.checkpoints.contents import Contents

_RANDOM, _KINDS, _STEPPED = ".random", ".kinds", ".stepped"
"""No keyword argument is spelled like these."""
_DEVICE_SETTINGS = ("fused", "foreach", "capturable")
_MOST_SHOWN = 4


def unwrapped(thing: Any) -> Any:
    """So that a checkpoint loads with or without DDP and `torch.compile`."""
    thing = without_compile_wrapper(thing) if isinstance(thing, nn.Module) else thing
    if isinstance(thing, DistributedDataParallel | nn.DataParallel):
        return unwrapped(thing.module)
    return thing


class Objects:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.named = {name: unwrapped(thing) for name, thing in given.items() if thing is not None}
        if not self.named:
            raise UsageError("Checkpoints has nothing to save; pass model=model, and so on")
        for name, thing in self.named.items():
            is_stateful = hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
            if not is_stateful and not isinstance(thing, torch.Generator):
                is_loader = isinstance(thing, torch.utils.data.DataLoader)
                raise UsageError(
                    f"{name}= is a {type(thing).__name__}, which has no state_dict() and "
                    "load_state_dict(). "
                    + (
                        "Use thinwire.DataLoader"
                        if is_loader
                        else "The options are every, keep and best"
                    )
                )

    def require_storable(self) -> None:
        """Refused now, and not at a save that is hours away."""
        for name, thing in self.named.items():
            if isinstance(thing, nn.Module) and any(map(nn.parameter.is_lazy, thing.parameters())):
                continue
            try:
                state = _state_of(thing)
            except Exception as error:
                is_sharded = hasattr(thing, "consolidate_state_dict")
                advice = f". Each rank saves its own share, so pass {name}.optim" * is_sharded
                raise UsageError(f"{name}.state_dict() fails with {error!r}{advice}") from error
            trees.flatten(state, name, {})

    def state(self) -> dict[str, Any]:
        random = randomness.get_state()
        if torch.cuda.is_initialized():
            random["cuda"] = torch.cuda.get_rng_state()
        states = {name: _state_of(thing) for name, thing in self.named.items()}
        kinds = {name: type(thing).__name__ for name, thing in self.named.items()}
        stepped = {name: _stepped_by(thing) for name, thing in self.named.items()}
        return states | {_RANDOM: random, _KINDS: kinds, _STEPPED: stepped}

    def read(self, contents: Contents) -> dict[str, Any]:
        """Everything is checked here, before anything is changed."""
        kinds, stepped = contents.state(_KINDS), contents.state(_STEPPED)
        if absent := [name for name in self.named if name not in kinds]:
            raise _misfit(contents, f"it has no {absent[0]}, only {', '.join(kinds)}")
        states = {}
        for name, thing in self.named.items():
            if isinstance(thing, Wire | DataLoader) and not contents.is_exact:
                states[name] = thing._resharded(contents.of_every_rank(name), contents.ranks)
                continue
            states[name] = contents.state(name)
            if isinstance(thing, nn.Module):
                states[name] = _named_as_in(thing, states[name])
                if problems := _differences(thing, states[name]):
                    more = len(problems) - _MOST_SHOWN
                    lines = [*problems[:_MOST_SHOWN], *[f"and {more} more"] * (more > 0)]
                    raise _misfit(contents, "\n  ".join([f"its {name} differs:", *lines]))
            elif isinstance(thing, torch.optim.Optimizer) and kinds[name] != type(thing).__name__:
                raise _misfit(contents, f"its {name} is {kinds[name]}, not {type(thing).__name__}")
            elif [shape for shape, _ in stepped[name]] != [s for s, _ in _stepped_by(thing)]:
                raise _misfit(contents, f"its {name} has other parameters, or another order")
        return states

    def load(self, states: Mapping[str, Any], contents: Contents, rank: int) -> None:
        stepped = contents.state(_STEPPED)
        # Where ranks train apart, a wire replaces the model's shared weights with its rank's own.
        for name, thing in sorted(self.named.items(), key=lambda item: isinstance(item[1], Wire)):
            try:
                _load(thing, states[name])
                if stepped[name] and stepped[name] == _stepped_by(thing):
                    _undo_casts(thing, states[name])
            except Warning:
                raise
            except Exception as error:  # The user's own classes may raise anything.
                said = error if isinstance(error, ThinwireError) else repr(error)
                raise _misfit(contents, f"its {name} differs: {said}") from error
        random = contents.state(_RANDOM)
        fresh = randomness.derive_seed(torch.initial_seed(), contents.step, rank)
        if contents.has_own:
            randomness.set_state(random)
        else:
            randomness.seed_all(fresh)
        if torch.cuda.is_initialized() and contents.has_own and "cuda" in random:
            torch.cuda.set_rng_state(random["cuda"])
        elif torch.cuda.is_initialized():
            torch.cuda.manual_seed(fresh)

    def left_out(self, contents: Contents) -> list[str]:
        return [name for name in contents.state(_KINDS) if name not in self.named]


def _state_of(thing: Any) -> Any:
    if isinstance(thing, torch.Generator):
        return {"device": thing.device.type, "state": thing.get_state()}
    return thing.state_dict()


def _load(thing: Any, state: Any) -> None:
    if isinstance(thing, torch.Generator):
        if state["device"] == thing.device.type:  # The CPU's and a GPU's have nothing in common.
            thing.set_state(state["state"])
        return
    if isinstance(thing, torch.amp.GradScaler) and not state:
        return  # It was disabled, as on a CPU.
    if isinstance(thing, torch.optim.Optimizer):
        # How it runs belongs to this machine, and not to the one that saved it.
        for saved, own in zip(state.get("param_groups", ()), thing.param_groups, strict=False):
            saved.update({key: own[key] for key in _DEVICE_SETTINGS if key in own})
    elif not isinstance(thing, nn.Module | Wire | DataLoader):
        state = _placed_like(state, thing.state_dict())
    thing.load_state_dict(state)


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _stepped_by(thing: Any) -> list[tuple[list[int], torch.dtype]]:
    params = _parameters_of(thing) if isinstance(thing, torch.optim.Optimizer) else []
    return [(list(param.shape), param.dtype) for param in params]


def _undo_casts(optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> None:
    """Torch loads state in its parameter's type, which rounds float32 kept for a bfloat16 one."""
    for number, param in enumerate(_parameters_of(optimizer)):
        for key, saved in state.get("state", {}).get(number, {}).items():
            loaded = optimizer.state.get(param, {}).get(key)
            if (
                isinstance(saved, Tensor)
                and isinstance(loaded, Tensor)
                and saved.dtype != loaded.dtype
            ):
                optimizer.state[param][key] = saved.to(loaded.device)


def _named_as_in(model: nn.Module, saved: Any) -> Any:
    """Layers may be compiled on one side only."""
    own = {uncompiled_name(key): key for key in model.state_dict()}
    for key in list(saved) if isinstance(saved, dict) else ():
        saved[own.get(uncompiled_name(key), key)] = saved.pop(key)
    return saved


def _placed_like(state: Any, current: Any) -> Any:
    """A class of the user's, such as an average of weights, may keep tensors as it gets them."""
    if isinstance(state, Tensor) and isinstance(current, Tensor):
        return state.to(current.device)
    if isinstance(state, dict) and isinstance(current, Mapping):
        for key in state.keys() & current.keys():
            state[key] = _placed_like(state[key], current[key])
    elif isinstance(state, list) and isinstance(current, list) and len(state) == len(current):
        return list(map(_placed_like, state, current))
    return state


def _differences(model: nn.Module, saved: Any) -> list[str]:
    if not isinstance(saved, Mapping):
        return ["it was not a model"]
    own = model.state_dict(keep_vars=True)
    # Buffers are left to the module, which may resize them as it loads.
    resized = [
        f"{key} is {list(saved[key].shape)} there, but {list(value.shape)} here"
        for key, value in own.items()
        if type(value) is nn.Parameter and isinstance(saved.get(key), Tensor)
        if saved[key].shape != value.shape
    ]
    return [
        *resized,
        *(f"{key} is only here" for key in own if key not in saved),
        *(f"{key} is only there" for key in saved if key not in own),
    ]


def _misfit(contents: Contents, problem: str) -> UsageError:
    return UsageError(
        f"the checkpoint of step {contents.step} does not fit this job: {problem}\n"
        "Build everything as it was when saved, or choose another folder to start afresh."
    )
