"""`bad-samples.jsonl`: the list of bad samples in a run's folder."""

import contextlib
import json
from pathlib import Path

from thinwire.data.bad_samples.faults import Fault
from thinwire.diagnose.secrets import redact
from thinwire.terminal import say

FORMAT = 1


class FaultList:
    """A file that several ranks and attempts add to. One that fails is no reason to stop."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._listed: set[tuple[object, object]] = set()
        self._read, self._has_failed = 0, False

    def add(self, fault: Fault, epoch: int) -> bool:
        try:
            self._append(fault, epoch)
        except OSError as error:
            if not self._has_failed:
                self._has_failed = True
                where = f"{self.path.name} in {self.path.parent}"
                say(f"cannot write {where} ({error.strerror}); loading goes on", "warning")
            return False
        return True

    def _append(self, fault: Fault, epoch: int) -> None:
        texts = {name: getattr(fault, name) for name in ("file", "error", "traceback")}
        facts = {"index": fault.index} | {key: text and redact(text) for key, text in texts.items()}
        self.path.touch(0o600)
        with self.path.open("a+b") as file:
            file.seek(self._read)
            news = file.read()
            self._read += news.rfind(b"\n") + 1
            for line in news.splitlines():
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    entry = json.loads(line)
                    self._listed.add((entry["index"], entry["file"]))
            if (fault.index, facts["file"]) not in self._listed:
                torn = b"" if news[-1:] in b"\n" else b"\n"
                entry = {"format": FORMAT, "epoch": epoch, **facts}
                file.write(torn + json.dumps(entry).encode() + b"\n")
