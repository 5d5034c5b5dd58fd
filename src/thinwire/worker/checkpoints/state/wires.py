"""Save the wires of the models, whether or not the script names them.

A wire may be made after the restore, as under `thinwire run --compress`. Its state then waits with
the parameters that it belongs to.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from thinwire.comm import membership
from thinwire.errors import UsageError, warn
from thinwire.sync.events import Listener
from thinwire.sync.params import Key
from thinwire.sync.wire import Wire, wires_of
from thinwire.worker.checkpoints.names import bare, matched
from thinwire.worker.checkpoints.restoring.contents import Contents
from thinwire.worker.checkpoints.state.fingerprints import are_alike, fingerprint

_INDEX = ".wires"
"""For each stored wire, its `parameters`, and `resized_from` if it has all old ranks' states."""


@dataclass(eq=False)
class _Stored:
    states: Callable[[], Iterator[Any]]
    """This rank's, or those of all ranks of a job of another size."""
    resized_from: int | None
    has_missed_steps: bool = False
    is_delivered: bool = False

    def state_for(self, wire: Wire) -> Any:
        states = (_named_as_in(wire, state) for state in self.states())
        return wire.resharded(states, self.resized_from) if self.resized_from else next(states)


_waiting: WeakIdKeyDictionary = WeakIdKeyDictionary()
"""By parameter: the stored state, and the parameter's fingerprint when that was restored."""


class Wires:
    def __init__(self, given: Mapping[str, Wire], models: Mapping[str, nn.Module]) -> None:
        self._given, self._models = given, models
        self._left_waiting: list[_Stored] = []

    def live(self) -> list[Wire]:
        found = (wire for model in self._models.values() for wire in wires_of(model))
        return list(dict.fromkeys([*self._given.values(), *found]))

    def note_step(self) -> None:
        while self._left_waiting:
            self._left_waiting.pop().has_missed_steps = True

    def state(self) -> dict[str, Any]:
        """The index, and the states that no keyword covers."""
        params = self._parameters()
        states: dict[str, Any] = {}
        index: dict[str, Any] = {}
        keywords = {wire: name for name, wire in self._given.items()}
        for wire in self.live():
            key = keywords.get(wire, f".wire-{len(index)}")
            index[key] = {"parameters": _labels(params, _parameters_of(wire)), "resized_from": None}
            if wire not in keywords:
                states[key] = wire.state_dict()
        for stored, own in _waiting_for(params.values()).items():
            key, kept = f".wire-{len(index)}", list(stored.states())
            stored.states = functools.partial(iter, kept)  # Its files may be deleted next.
            index[key] = {"parameters": _labels(params, own), "resized_from": stored.resized_from}
            states[key] = kept if stored.resized_from else kept[0]
        return states | {_INDEX: index}

    def read(self, name: str, contents: Contents) -> Any:
        return _stored(contents, name, None).state_for(self._given[name])

    def not_given(self, contents: Contents, kinds: Mapping[str, str]) -> dict[str, Any]:
        """The index of the stored wires that belong to these models, and to no keyword."""
        if contents.has(_INDEX):
            index = contents.state(_INDEX)
        else:
            names = (k for k, kind in kinds.items() if kind == "Wire" and k not in self._given)
            index = {name: self._indexed(contents.state(name)) for name in names}
        labels = self._parameters().keys()
        return {
            key: entry
            for key, entry in index.items()
            if key not in self._given and not labels.isdisjoint(entry["parameters"])
        }

    def load_others(self, contents: Contents, kinds: Mapping[str, str]) -> None:
        """Call it once the models have their weights."""
        params = self._parameters()
        for param in params.values():
            _waiting.pop(param, None)
        for key, entry in self.not_given(contents, kinds).items():
            self._left_waiting.append(stored := _stored(contents, key, entry["resized_from"]))
            for label in params.keys() & entry["parameters"]:
                _waiting[params[label]] = stored, fingerprint([params[label]])
        for wire in self.live():
            _deliver(wire)

    def _parameters(self) -> dict[str, Tensor]:
        return {
            f"{keyword}/{bare(name)}": param
            for keyword, model in self._models.items()
            for name, param in model.named_parameters()
        }

    def _indexed(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Format 1 has no index, so the names and shapes of the wire's tensors must tell."""
        held = {(bare(k.partition("/")[2]), each.shape) for k, each in state["tensors"].items()}
        params = self._parameters().items()
        labels = [k for k, param in params if (k.partition("/")[2], param.shape) in held]
        return {"parameters": labels, "resized_from": None}


def _stored(contents: Contents, key: str, resized_from: int | None) -> _Stored:
    """It reads nothing yet: a script that only evaluates never makes the wire."""
    if resized_from:
        return _Stored(lambda: iter(contents.state(key)), resized_from)
    if contents.is_exact:
        return _Stored(lambda: iter([contents.state(key)]), None)
    return _Stored(lambda: contents.of_every_rank(key), contents.ranks)


def _waiting_for(params: Iterable[Tensor]) -> dict[_Stored, list[Tensor]]:
    """Without states that the weights have left behind, as by training with no wire."""
    found: dict[_Stored, list[Tensor]] = {}
    changed = set()
    for param in params:
        stored, restored = _waiting.get(param, (None, None))
        if stored and not stored.is_delivered:
            found.setdefault(stored, []).append(param)
            if not are_alike(restored, fingerprint([param])):
                changed.add(stored)
    for stored in changed:
        keys = next(stored.states())["tensors"]
        # A rank's own weights would undo the change, whereas unsent gradients outlast an edit.
        if stored.has_missed_steps or any(Key.of(key) is Key.OWN for key in keys):
            _warn_of_loss(stored, "the weights have changed since, with no wire to take them")
            _forget(stored, found.pop(stored))
    return found


def _deliver(wire: Wire) -> None:
    for stored, params in _waiting_for(_parameters_of(wire)).items():
        try:
            wire.load_state_dict(stored.state_for(wire))
        except UsageError as mismatch:
            _warn_of_loss(stored, str(mismatch))
        _forget(stored, params)


def _warn_of_loss(stored: _Stored, reason: str) -> None:
    if membership.current().rank == 0 and next(stored.states())["tensors"]:
        warn(f"training goes on without the unsent gradients that were restored: {reason}.")


def _forget(stored: _Stored, params: Iterable[Tensor]) -> None:
    stored.is_delivered, stored.states = True, functools.partial(iter, ())
    for param in params:
        _waiting.pop(param, None)


def _parameters_of(wire: Wire) -> list[Tensor]:
    return [each.trained for each in wire.params]


def _labels(params: Mapping[str, Tensor], chosen: Iterable[Tensor]) -> list[str]:
    identities = set(map(id, chosen))
    return [label for label, param in params.items() if id(param) in identities]


def _named_as_in(wire: Wire, state: Any) -> Any:
    """The model within DDP may be compiled or wrapped on one side only."""
    if not isinstance(state, Mapping) or not isinstance(state.get("tensors"), Mapping):
        return state
    keys = [key.partition("/") for key in state["tensors"]]
    own = (each.name for each in wire.params)
    names = matched(dict.fromkeys(name for _, _, name in keys), own)
    renamed = (f"{kind}/{names.get(name, name)}" for kind, _, name in keys)
    return {**state, "tensors": dict(zip(renamed, state["tensors"].values(), strict=True))}


class _Delivery(Listener):
    def after_attach(self, wire: Wire) -> None:
        _deliver(wire)


_delivery = _Delivery()
_delivery.listen()
