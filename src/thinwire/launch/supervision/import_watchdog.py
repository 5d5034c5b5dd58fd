"""RankMonitor the launcher's own import of torch, which a broken installation can crash or hang."""

import faulthandler
import gc
import os
import select
import signal
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from thinwire.diagnose.explain import scan_text
from thinwire.diagnose.finding import Diagnosis, Finding
from thinwire.diagnose.frames import Frame, describe_stack, main_thread_of_dump
from thinwire.diagnose.logs.root_cause import diagnose
from thinwire.errors import ThinwireError
from thinwire.launch.config.options import Launch
from thinwire.launch.supervision.folder import RunFolder
from thinwire.worker.rank_folder import STACK_SIGNAL

_LEAST_PATIENCE = 5
_STILL_SECONDS = 4


@contextmanager
def watched_import(launch: Launch, folder: RunFolder) -> Iterator[None]:
    """The watcher is a process, since a stuck import may hold the GIL."""
    done, tell_done = os.pipe()
    with tempfile.TemporaryFile("a+") as dumps:
        faulthandler.register(STACK_SIGNAL, dumps)
        launcher = os.getpid()
        if not (watcher := os.fork()):
            try:
                os.close(tell_done)
                _watch(launcher, done, dumps, launch, folder)
            finally:
                os._exit(0)
        gc.disable()  # Collecting among torch's lasting objects takes a third of the import.
        try:
            yield
        except ThinwireError:
            raise
        except Exception:
            diagnosis = diagnose(scan_text(traceback.format_exc().encode()))
            folder.report(diagnosis, "The launcher could not import torch.")
            raise SystemExit(1) from None
        finally:
            gc.freeze()
            gc.enable()
            os.close(tell_done)
            os.close(done)
            os.kill(watcher, signal.SIGKILL)
            os.waitpid(watcher, 0)
            faulthandler.unregister(STACK_SIGNAL)


def _watch(launcher: int, done: int, dumps: IO[str], launch: Launch, folder: RunFolder) -> None:
    def is_over_within(seconds: float) -> bool:
        return bool(select.select([done], [], [], max(seconds, 0))[0])

    def stack() -> list[Frame]:
        dumps.truncate(0)
        os.kill(launcher, STACK_SIGNAL)
        time.sleep(0.3)
        dumps.seek(0)
        return main_thread_of_dump(dumps.read())

    started, latest = time.monotonic(), None
    if is_over_within(max(launch.hang_patience, _LEAST_PATIENCE)):
        return
    while (current := stack()) != latest:
        latest = current
        if is_over_within(_STILL_SECONDS):
            return
    waited = time.monotonic() - started
    seen = [f"after {waited:.0f} s the launcher is still at", *describe_stack(current)]
    finding = Finding.of("import-hang", seen, headline="torch does not finish loading")
    folder.report(Diagnosis.of([finding]))
    if launch.hang_timeout and not is_over_within(launch.hang_timeout - waited):
        os.kill(launcher, signal.SIGKILL)
