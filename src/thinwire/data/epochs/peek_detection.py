"""Tell a peek at one batch from a loop, by the code that asks.

That must be known before the first batch is loaded. A peek may not use up a restore, and a run
that was saved at an epoch's last batch owes its loop an empty pass, but owes a peek a batch.
"""

import dis
import functools
import itertools
from types import CodeType, FrameType

_FILLERS = ("EXTENDED_ARG", "PUSH_NULL")
_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")


def is_a_peek(caller: FrameType) -> bool:
    """Whether it is at `next(iter(...))`, or at a `for` that never comes round again."""
    return _is_a_peek(caller.f_code, caller.f_lasti)


def is_a_progress_bar(caller: FrameType) -> bool:
    """It asks for a length only because a loop is about to begin."""
    return caller.f_globals.get("__name__", "").partition(".")[0] in ("tqdm", "rich")


def is_calling(caller: FrameType, name: str) -> bool:
    """Whether it is at a call of the function of that name."""
    return _is_calling(caller.f_code, caller.f_lasti, name)


def needs_a_batch(caller: FrameType) -> bool:
    """Whether it is at a `next(...)` without a default, and is not ready for StopIteration."""
    earlier, call, _ = _around(caller.f_code, caller.f_lasti)
    is_next = any(_calls(call, each, "next") for each in earlier)
    return is_next and call.arg == 1 and "StopIteration" not in caller.f_code.co_names


@functools.lru_cache(maxsize=256)
def _is_a_peek(code: CodeType, offset: int) -> bool:
    earlier, current, later = _around(code, offset)
    if current.opname == "GET_ITER" and later[0].opname == "FOR_ITER":
        targets = (each.argval for each in later if each.opcode in dis.hasjrel)
        return not any(current.offset < target <= later[0].offset for target in targets)
    following = next((each for each in later if each.positions != current.positions), current)
    is_kept = following.opname == "COPY"  # By `:=`.
    return not is_kept and any(
        _calls(current, inner, "iter") and any(_calls(each, outer, "next") for each in later)
        for outer, inner in itertools.pairwise(earlier)
    )


@functools.lru_cache(maxsize=256)
def _is_calling(code: CodeType, offset: int, name: str) -> bool:
    earlier, call, _ = _around(code, offset)
    return any(_calls(call, each, name) for each in earlier)


def _around(
    code: CodeType, offset: int
) -> tuple[list[dis.Instruction], dis.Instruction, list[dis.Instruction]]:
    """The instructions before the one under way, that one, and those after it."""
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]
    *earlier, current = (each for each in instructions if each.offset <= offset)
    return earlier, current, instructions[len(earlier) + 1 :]


def _calls(call: dis.Instruction, load: dis.Instruction, name: str) -> bool:
    """A call's text begins where that of its function does."""
    one, other = call.positions, load.positions
    if "CALL" not in call.opname or load.opname not in _LOADS or not one or not other:
        return False
    return (name, one.lineno, one.col_offset) == (load.argval, other.lineno, other.col_offset)
