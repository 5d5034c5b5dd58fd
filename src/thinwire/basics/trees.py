"""Nested state as JSON and named tensors. Reading it back builds only the types listed here."""

import collections
import math
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire.errors import UsageError

_COLLECTIONS: dict[str, Any] = {
    "tuple": tuple,
    "size": torch.Size,
    "set": set,
    "frozenset": frozenset,
}
_MAPPINGS: dict[str, Any] = {"counter": collections.Counter, "ordered": collections.OrderedDict}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float)}
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": bytes.fromhex,
    "path": Path,
    "device": torch.device,
    "dtype": _DTYPES.__getitem__,
}


def flatten(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """The JSON for `value`. Its tensors are added to `tensors`, named by their place in it."""
    if isinstance(value, np.ndarray | np.generic):
        return _flatten_array(value, name, tensors)
    if isinstance(value, Tensor):
        return _flatten_tensor(value, name, tensors)
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return _flatten_mapping(value, name, tensors)
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        items = [flatten(item, f"{name}/{at}", tensors) for at, item in enumerate(value)]
        if isinstance(value, collections.deque):
            return {"deque": items, "limit": value.maxlen}
        kinds = [kind for kind, class_ in _COLLECTIONS.items() if isinstance(value, class_)]
        return {kinds[-1]: items} if kinds else items
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    texts = {complex: "complex", PurePath: "path", torch.device: "device", torch.dtype: "dtype"}
    for class_, kind in texts.items():
        if isinstance(value, class_):
            return {kind: str(value)}
    raise _unstorable(name, f"a {type(value).__name__}")


def rebuild(tree: Any, tensor: Callable[[str], Tensor]) -> Any:
    """`tensor` reads one by name."""
    if isinstance(tree, list):
        return [rebuild(item, tensor) for item in tree]
    if not isinstance(tree, dict):
        return tree
    kind, content = next(iter(tree.items()))
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](content)
    if kind == "tensor":
        value = torch.view_as_complex(tensor(content)) if "complex" in tree else tensor(content)
        if "strides" in tree:
            return value.new_empty_strided(value.shape, tree["strides"]).copy_(value)
        return value
    if kind == "array":
        array = np.frombuffer(tensor(content).numpy(), tree["dtype"]).reshape(tree["shape"])
        return array[()] if tree["scalar"] else array
    items = rebuild(content, tensor)
    if kind == "sparse":
        return torch.sparse_coo_tensor(*items, check_invariants=True)
    if kind == "deque":
        return collections.deque(items, tree["limit"])
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](items)
    if "default" in tree:
        return collections.defaultdict(_FACTORIES[tree["default"]], items)
    mapping: Any = _MAPPINGS[kind](dict(items)) if kind != "dict" else dict(items)
    if "metadata" in tree:
        mapping._metadata = rebuild(tree["metadata"], tensor)
    return mapping


def _flatten_mapping(value: Mapping[Any, Any], name: str, tensors: dict[str, Tensor]) -> Any:
    kind = next((kind for kind, class_ in _MAPPINGS.items() if isinstance(value, class_)), "dict")
    pairs = [
        [flatten(key, f"{name}/key", tensors), flatten(item, f"{name}/{key}", tensors)]
        for key, item in value.items()
    ]
    tree: dict[str, Any] = {kind: pairs}
    if kind == "ordered" and hasattr(value, "_metadata"):  # The versions of a model's layers.
        tree["metadata"] = flatten(value._metadata, f"{name}/metadata", tensors)
    factory: Any = getattr(value, "default_factory", None)
    if factory in _FACTORIES.values():
        tree["default"] = factory.__name__
    return tree


def _flatten_tensor(value: Tensor, name: str, tensors: dict[str, Tensor]) -> Any:
    if value.is_sparse:
        return {"sparse": flatten([value._indices(), value._values(), value.shape], name, tensors)}
    if type(value).__name__ == "DTensor":  # By name, since the class is slow to import.
        raise UsageError(
            f"{name} is a DTensor, as under fully_shard(), and sharded state cannot be stored "
            "here. Save the model and optimizer with torch.distributed.checkpoint, and "
            "wire.state_dict() on every rank"
        )
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    if not is_plain or value.is_quantized or value.is_meta or value.is_nested:
        raise _unstorable(name, f"a {type(value).__name__} that is not a dense block of numbers")
    value = value.detach().resolve_conj().resolve_neg()
    tree: dict[str, Any] = {
        "tensor": _add(torch.view_as_real(value) if value.is_complex() else value, name, tensors)
    }
    if value.is_complex():
        tree["complex"] = True
    if not value.is_contiguous():  # A fused optimizer needs state laid out like its parameter.
        tree["strides"] = torch.empty_like(value, device="meta").stride()
    return tree


def _flatten_array(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    if value.dtype.hasobject or value.dtype.names:
        raise _unstorable(name, "an array of objects or records")
    array = np.array(value, order="C")
    return {
        "array": _add(torch.from_numpy(array.reshape(-1).view(np.uint8)), name, tensors),
        "dtype": array.dtype.str,
        "shape": array.shape,
        "scalar": isinstance(value, np.generic),
    }


def _add(tensor: Tensor, name: str, tensors: dict[str, Tensor]) -> str:
    name = name.encode(errors="backslashreplace").decode()
    while name in tensors:  # The keys 1 and "1" give one name.
        name += "'"
    tensors[name] = tensor
    return name


def _unstorable(name: str, what: str) -> UsageError:
    return UsageError(
        f"{name} is {what}, which cannot be stored without pickle. Use tensors, arrays, numbers, "
        "text, and lists, tuples, sets or dicts of those"
    )
