"""Supervised jobs that go wrong."""

import json
import textwrap
from pathlib import Path

from support.commands import script, thinwire

PLAIN = "import os, signal, sys, time\nrank = int(os.environ['RANK'])\n"
_IMPORT = "import gc; gc.disable(); import torch, torch.distributed as dist; gc.freeze()\n"
TORCH = PLAIN + _IMPORT + "dist.init_process_group('gloo')\n"


def job(source, prelude=TORCH):
    return script(prelude + textwrap.dedent(source))


def diagnosis_in(folder="run"):
    return json.loads(Path(folder, "diagnosis.json").read_text())


def fails(source, *flags, ranks=2, status=1, prelude=TORCH, **environment):
    """Return the cause with its rank, and what was shown."""
    arguments = ["run", "-n", ranks, "--run-dir", "run", *flags, job(source, prelude)]
    shown = thinwire(*arguments, status=status, **environment).stderr
    diagnosis = diagnosis_in()
    assert shown.count(f"error[{diagnosis['cause']}]") == 1, shown
    return (diagnosis["cause"], diagnosis["rank"]), shown
