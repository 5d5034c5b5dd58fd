"""Long cables: pairs of TAP devices, between which each frame is held for a while.

Many kernels lack netem, which would do this. Run as `delay.py SECONDS END END [END END ...]`,
it creates the devices, says "ready", and ends when its standard input closes.
"""

import contextlib
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

_SET_INTERFACE, _SET_OFFLOAD = 0x400454CA, 0x400454D0
_TAP_WITH_OFFLOAD_HEADER = 0x0002 | 0x1000 | 0x4000
_CHECKSUMS_AND_SEGMENTS = 0x01 | 0x02
"""As on a veth pair, large TCP segments pass whole, which saves most of the work."""
_LARGEST_FRAME = 2**16 + 128
_FRAMES_A_TURN = 256
_PAUSE_SECONDS = 0.0005
"""Lets frames gather on a busy link. Waking for each one would take much of a core."""


def _open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(
        tap, _SET_INTERFACE, struct.pack("16sH22x", name.encode(), _TAP_WITH_OFFLOAD_HEADER)
    )
    fcntl.ioctl(tap, _SET_OFFLOAD, _CHECKSUMS_AND_SEGMENTS)
    return tap


def _relay(taps: list[int], seconds: float) -> None:
    other_end = {tap: taps[place ^ 1] for place, tap in enumerate(taps)}
    parent = sys.stdin.fileno()
    held: deque[tuple[float, int, bytes]] = deque()
    while True:
        patience = max(held[0][0] - time.monotonic(), 0) if held else None
        ready = select.select([parent, *taps], [], [], patience)[0]
        if parent in ready:
            return
        now = time.monotonic()
        for tap in ready:
            with contextlib.suppress(BlockingIOError):
                for _ in range(_FRAMES_A_TURN):
                    held.append((now + seconds, other_end[tap], os.read(tap, _LARGEST_FRAME)))
        while held and held[0][0] <= now:
            _, tap, frame = held.popleft()
            with contextlib.suppress(OSError):  # That end is not up yet.
                os.write(tap, frame)
        time.sleep(_PAUSE_SECONDS)


if __name__ == "__main__":
    try:
        ends = [_open_tap(name) for name in sys.argv[2:]]
    except OSError as error:
        sys.exit(f"/dev/net/tun: {error.strerror}")
    print("ready", flush=True)
    _relay(ends, float(sys.argv[1]))
