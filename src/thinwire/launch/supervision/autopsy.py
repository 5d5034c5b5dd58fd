"""Why one rank died, from its traceback, its crash dump, its output and its exit code."""

import re
import signal
import time

from thinwire.diagnose.causes import CAUSES, NO_KNOWN_CAUSE, Strength
from thinwire.diagnose.doctor.machine import memory_limit
from thinwire.diagnose.explain import scan_text
from thinwire.diagnose.finding import Finding
from thinwire.diagnose.frames import Frame, describe_stack, main_thread_of_dump
from thinwire.diagnose.logs.clues import Clue
from thinwire.diagnose.logs.lines import clean
from thinwire.diagnose.logs.verdict import finding_for, root_clue, with_sequel
from thinwire.diagnose.secrets import shortened
from thinwire.launch.supervision.stacks import with_source
from thinwire.launch.supervision.status import Casualty, Status
from thinwire.terminal import in_bytes
from thinwire.worker.scratch import Scratch, read

_FAULTS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_DEAD_WORKER = re.compile(
    r"DataLoader worker \(pid(?:\(s\))? (\d+)[^)]*\) (?:is killed by signal: (\w+))?"
)


def perform_autopsy(
    status: Status, scratch: Scratch, output: bytes, memory_kills: int | None
) -> Casualty:
    """`memory_kills` is how many processes the kernel has killed for memory, if it will say."""
    traceback, code = read(scratch.traceback), status.exit_code or 0
    ended_at = scratch.traceback.stat().st_mtime if traceback else time.time()
    who = f"rank {status.rank}"
    place = f"{status.host}, pid {status.pid}"
    clue, finding = _read_messages(status, traceback, output, place)

    if (match := _DEAD_WORKER.search(traceback)) and not (
        clue and clue.strength == Strength.SIGN and clue.cause != "host-oom"
    ):
        worker = scratch.workers().get(int(match[1]))
        who = (
            f"loader worker {worker} of {who}"
            if worker is not None
            else f"a loader worker of {who}"
        )
        who += f" ({status.host}, pid {match[1]})"
        if worker is not None and (dump := read(scratch.crash(worker))):
            return Casualty(_native_crash(who, dump, 0), Strength.SIGN, ended_at)
        if match[2] == "Killed":
            return Casualty(_killed(who, signal.SIGKILL, [], memory_kills), Strength.SIGN, ended_at)
        seen = [
            f"{who} ended without an exception:",
            f"  {shortened(traceback[match.start() :].splitlines()[0], 200)}",
        ]
        fix = "run with `num_workers=0`, where the same fault shows its own error"
        return Casualty(
            Finding.of(NO_KNOWN_CAUSE, seen, headline="a loader worker died", fix=fix),
            Strength.UNEXPLAINED,
            ended_at,
        )

    who += f" ({place})"
    # An abort is how native code raises, so its message may say more than the signal does.
    explained = clue and (
        traceback
        or code > 0
        or (
            -code in (signal.SIGABRT, signal.SIGBUS)
            and clue.cause not in ("native-crash", NO_KNOWN_CAUSE)
        )
    )
    if clue and finding and explained:
        return Casualty(
            finding, Strength.HINT if clue.strength == Strength.ECHO else clue.strength, ended_at
        )
    if -code in _FAULTS:
        finding = _native_crash(
            who,
            read(scratch.crash()),
            -code,
            _last_lines(output, 2) if -code == signal.SIGABRT else [],
        )
    elif code < 0:
        finding = _killed(who, -code, status.stack, memory_kills)
    else:
        last = _last_lines(output, 4)
        seen = [
            f"{who} exited with status {code}",
            *(["its last output was:", *last] if last else []),
        ]
        headline, fix = (
            f"rank {status.rank} exited with status {code}, and no exception",
            "look for a call to exit() with that status",
        )
        return Casualty(
            Finding.of(NO_KNOWN_CAUSE, seen, headline=headline, fix=fix),
            Strength.UNEXPLAINED,
            ended_at,
        )
    return Casualty(finding, Strength.SIGN, ended_at)


def _read_messages(
    status: Status, traceback: str, output: bytes, place: str
) -> tuple[Clue | None, Finding | None]:
    """The exception that ended the rank counts most. Earlier output counts if it explains that."""
    fatal = scan_text(traceback.encode(), status.rank)
    everything = scan_text(output + b"\n" + traceback.encode(), status.rank)
    clue, wider = root_clue(fatal), root_clue(everything)
    if wider and wider.event.kind == "warning" and not clue:
        wider = None
    if wider and (
        not clue
        or clue.strength < Strength.UNEXPLAINED
        or clue.cause in CAUSES[wider.cause].explains
    ):
        clue, fatal = wider, everything
    if not clue:
        return None, None
    clue.event.rank = status.rank
    clue.event.stack = clue.event.stack or with_source(status.stack) * (
        not traceback and clue.event.kind == "exception"
    )
    return clue, with_sequel(finding_for(clue, "error", where=place), clue, fatal)


def _native_crash(who: str, dump: str, number: int, said: list[str] | None = None) -> Finding:
    crashed = re.split(r"\n\n", dump.partition("Current thread")[2])[0]
    stack = with_source(main_thread_of_dump(crashed) or main_thread_of_dump(dump))
    starts = [at for at, frame in enumerate(stack) if frame.function == "_worker_loop"]
    kind = (
        re.findall(r"Fatal Python error: (.*)", dump)
        or [signal.strsignal(number or signal.SIGSEGV)]
    )[0]
    at = describe_stack(stack[starts[-1] :] if starts else stack)
    seen = [f"{who} crashed: {kind}", *(said or []), *(["at", *at] if at else [])]
    if kind == "Bus error":
        return Finding.of(
            "shm-exhausted",
            seen,
            inference="a full /dev/shm, or a memory-mapped file that was cut short",
        )
    fix = (
        "check what that line passes to native code, then the builds, with `thinwire doctor SCRIPT`"
    )
    return Finding.of("native-crash", seen, fix=fix)


def _killed(who: str, number: int, stack: list[Frame], memory_kills: int | None) -> Finding:
    at = describe_stack(with_source(stack))
    seen = [
        f"{who} was killed by signal {number} ({signal.strsignal(number)})",
        *(["shortly before, it was at", *at] if at else []),
    ]
    if number != signal.SIGKILL:
        return Finding.of("killed-by-signal", seen, headline="a rank was stopped from outside")
    if memory_kills == 0:
        return Finding.of(
            "killed-by-signal",
            [*seen, "the kernel counted no out-of-memory kill"],
            headline="a process was killed from outside",
            inference="`kill -9`, a scheduler, or an out-of-memory daemon such as systemd-oomd or "
            "earlyoom",
            fix="ask `journalctl -e`, or the scheduler's log, who sent it. If memory was short, "
            "use fewer workers",
        )
    if memory_kills:
        seen.append(f"the kernel counted {memory_kills} out-of-memory kill(s) during this attempt")
    if limit := memory_limit():
        seen.append(f"this cgroup may use {in_bytes(limit)}")
    return Finding.of("host-oom", seen)


def _last_lines(output: bytes, count: int) -> list[str]:
    lines = (clean(line)[0] for line in output[-4000:].decode(errors="replace").split("\n"))
    return [f"  {shortened(line, 200)}" for line in lines if line][-count:]
