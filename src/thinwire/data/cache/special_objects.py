"""What an object consists of, where pickle cannot say or gives only its name."""

import concurrent.futures
import contextvars
import functools
import io
import logging
import mmap
import multiprocessing.synchronize
import os
import queue
import random
import sys
import threading
import types
import weakref
from collections.abc import MappingView
from typing import Any

import numpy as np
import torch

from thinwire.data.cache.variables import is_the_users, module_of
from thinwire.data.digest import digest

_WITHOUT_EFFECT = (
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Thread,
    threading.Event,
    threading.Condition,
    threading.local,
    contextvars.ContextVar,
    multiprocessing.synchronize.SemLock,
    concurrent.futures.Executor,
    queue.SimpleQueue,
    logging.Logger,
    logging.Handler,
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    type(os.environ),  # The variables that are read are noted as that happens.
)
_SEEDED_FOR_EACH_ITEM = (
    random.random.__self__,  # type: ignore[attr-defined]
    np.random.rand.__self__,  # type: ignore[attr-defined]
    torch.default_generator,
)


def has_no_effect(value: Any) -> bool:
    streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    if any(value is each for each in (*_SEEDED_FOR_EACH_ITEM, *streams, sys.modules)):
        return True
    if isinstance(value, io.IOBase):
        return value.closed or not value.readable()
    return isinstance(value, _WITHOUT_EFFECT)


def file_behind(value: Any) -> tuple[str, list[Any]] | None:
    """For a handle or a memory map, its file and which part of that it stands for."""
    if isinstance(value, np.memmap) and value.filename and value.mode != "c":
        whole: Any = value
        while not isinstance(whole.base, mmap.mmap):
            whole = whole.base
        start = value.offset + value.ctypes.data - whole.ctypes.data
        return os.fspath(value.filename), [start, value.shape, value.strides, str(value.dtype)]
    if isinstance(value, io.IOBase) and isinstance(name := getattr(value, "name", 0), str):
        return (name, [value.tell()]) if value.seekable() else None
    return None


def parts_of(value: Any) -> list[Any] | None:
    """None for an ordinary object."""
    if isinstance(value, torch.Tensor):
        dense = value.dequantize() if value.is_quantized else value
        return [value.device.type, str(value.shape) if value.is_meta else digest(dense)]
    if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
        return [digest(value)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, *value.keywords.items()]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        is_bound = type(value.__self__).__name__ != "PyCapsule"
        is_bound &= "pybind11_detail" not in type(value.__self__).__name__
        module = sys.modules.get(module_of(value))
        return [value.__name__.encode(), module, value.__self__ if is_bound else None]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, MappingView):
        return [list(value)]  # type: ignore[call-overload]
    if isinstance(value, memoryview | mmap.mmap):
        return [digest(memoryview(value))]
    if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return [digest(value.save_to_buffer())]  # type: ignore[call-arg]
    if callable(value) and not is_the_users(module_of(type(value))):
        # The rest of a memoized or compiled function changes as it runs.
        for name in ("_orig_mod", "__wrapped__"):
            if name in dir(value) and not isinstance(value, np.vectorize):
                return [getattr(value, name)]
    return None
