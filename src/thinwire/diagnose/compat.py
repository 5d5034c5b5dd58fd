"""Suggest `thinwire run --compat` where Horovod, GRACE or DGC is what is missing or broken."""

import dataclasses
import re
from collections.abc import Iterable

from thinwire.diagnose.causes import NO_KNOWN_CAUSE
from thinwire.diagnose.finding import Finding

_ADVICE = (
    "run it on thinwire's own Horovod, GRACE and DGC, which need no build, MPI or patch:\n"
    "  thinwire run -n RANKS --compat SCRIPT"
)
_CURABLE = (
    "missing-module",
    "extension-not-built",
    "torch-abi-mismatch",
    "missing-shared-library",
    "system-library-conflict",
    "package-version-mismatch",
    NO_KNOWN_CAUSE,
)
_BROKEN = re.compile(
    r"the module (horovod|grace_dl|dgc)(\.[\w.]{1,200})? is missing"
    r"|Extension horovod\.torch has not been built|horovod's torch extension"
    r"|horovod/torch/\S{0,80}mpi_lib\S{0,80}\.so"
    r"|horovod \S{1,40}, from \S{1,40} needs torch"
    r"|module 'horovod\.torch' has no attribute|cannot import name \S{1,80} from 'horovod\.torch"
    # What stock Horovod says to scripts that were written for a patched one.
    r"|'(Allgather|Allreduce|Broadcast|AllToAll)' object has no attribute 'compress'"
    r"|DistributedOptimizer\(\) got an unexpected keyword argument 'grace'"
)
_NOT_COVERED = re.compile(
    r"(horovod|grace_dl)([./]| import )(tensorflow|_?keras|mxnet|spark|ray)\b"
)
_ALREADY_OURS = "thinwire/adapters/"


def with_compat_advice(finding: Finding, context: Iterable[str] = ()) -> Finding:
    """`context` is lines of code or names of modules, which may show that it would not help."""
    seen = "\n".join([finding.headline, *finding.evidence])
    if finding.id not in _CURABLE or not _BROKEN.search(seen):
        return finding
    if any(_NOT_COVERED.search(text) or _ALREADY_OURS in text for text in (seen, *context)):
        return finding
    return dataclasses.replace(finding, fix=f"{_ADVICE}\nOr {finding.fix}")
