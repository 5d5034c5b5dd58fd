"""Refuse data that memory cannot hold, and spare a training step its page faults."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from thinwire import ThinwireError

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


@contextmanager
def must_fit_in_memory(subject: object) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ThinwireError(f"{subject} does not fit in the memory that is available") from None


def keep_freed_memory() -> None:
    """glibc would hand large tensors back after each step, and fault them in again in the next."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_TRIM_THRESHOLD, 2**30)
        mallopt(_MMAP_THRESHOLD, 2**30)
