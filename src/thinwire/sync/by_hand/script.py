"""What the running script looks like: where it made a call, and what it has named things."""

import ast
import itertools
import linecache
import re
import sys
import sysconfig
import traceback
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.optim import Optimizer

T = TypeVar("T")

_PLUMBING = re.compile(
    r"thinwire\.sync\.by_hand|contextlib|typing_extensions|_?(py_)?warnings|torch\.(_compile|_dynamo|"
    r"autograd\.function|distributed\.(distributed_c10d|c10d_logger|nn))"
)
"""Modules that only pass on their caller's all-reduce."""

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_TRAINING = re.compile(r"\b(backward|step|zero_grad|clip\w*|unscale_|print)\(")
_AVERAGING = re.compile(r"grad(\.data)?(\s*/=|\.div_\().*(world|size|ranks)", re.IGNORECASE)


class Line(NamedTuple):
    file: str
    number: int


Call = tuple[Line, ...]
"""The script's own frames, the innermost first."""


def call_in(frame: FrameType) -> Call:
    """It is empty if torch or thinwire made the all-reduce, for ends of their own."""
    frames = [each for each, _ in traceback.walk_stack(frame)]
    caller = next((each for each in frames if not _PLUMBING.match(_module_of(each))), None)
    if caller is None or _is_ours_or_torchs(caller):
        return ()
    own = [each for each in frames if _is_the_scripts(each)] or [caller]
    return tuple(Line(each.f_code.co_filename, each.f_lineno) for each in own)


def variables(kind: type[T]) -> dict[str, T]:
    """By name, from the outermost of the script's running frames that has any."""
    frames = [each for each, _ in traceback.walk_stack(sys._getframe()) if _is_the_scripts(each)]
    for frame in reversed(frames):
        named = dict(frame.f_locals)
        for name, value in list(named.items()):
            if isinstance(value, list | tuple):
                named |= {f"{name}[{place}]": each for place, each in enumerate(value[:8])}
            elif name == "self":
                named |= {
                    f"self.{key}": each for key, each in getattr(value, "__dict__", {}).items()
                }
        if found := {name: each for name, each in named.items() if issubclass(type(each), kind)}:
            return found
    return {}


def held_by(*optimizers: Optimizer) -> list[Tensor]:
    groups = [group for each in optimizers for group in getattr(each, "param_groups", ())]
    return [param for group in groups for param in group["params"]]


def lines_serving(call: Call) -> list[Line]:
    """Its statement or its loop over parameters, and those beside it that pack, wait or divide."""
    file, callers = call[0].file, call[1:]
    if len(path := _path_to(call[0])) < 2:
        return [call[0]]
    names = _buffers_and_handles(path[-1])
    loops = [place for place, each in enumerate(path) if isinstance(each, ast.For | ast.With)]
    if loops and not does_more(ast.unparse(path[loops[-1]])):
        del path[loops[-1] + 1 :]
    block = _statements(path[-2])
    assigned = [each.targets for each in block if isinstance(each, ast.Assign)]
    names &= _names(*itertools.chain(*assigned))
    serving = [each for each in block if each is path[-1] or _serves(each, names)]
    if serving == block and isinstance(path[-2], ast.If | ast.With):
        serving = [path[-2]]
    functions = [each for each in path if isinstance(each, ast.FunctionDef)]
    if functions and callers:
        helper = ast.unparse(functions[-1])
        # Its call goes instead if nothing would be left of it, or if metrics may share it.
        goes = serving == functions[-1].body or ".grad" not in helper
        if goes and not does_more(helper + linecache.getline(*callers[0])):
            return lines_serving(callers)
    return [Line(file, number) for each in serving for number in _numbers(each)]


def does_more(source: str) -> bool:
    """Whether it has a part in training beside the averaging of gradients."""
    return bool(_TRAINING.search(source))


def _path_to(line: Line) -> list[Any]:
    """From the file's tree down to the statement on that line."""
    try:
        path: list[ast.AST] = [ast.parse("".join(linecache.getlines(line.file)))]
    except SyntaxError:  # The file has been edited since it was loaded.
        return []
    while inner := [each for each in _statements(path[-1]) if line.number in _numbers(each)]:
        path.append(max(inner, key=lambda each: "reduce" in ast.unparse(each)))
    return path


def _serves(statement: ast.stmt, names: set[str]) -> bool:
    source = ast.unparse(statement)
    return bool(names & _names(statement) or _AVERAGING.search(source)) and not does_more(source)


def _buffers_and_handles(statement: ast.AST) -> set[str]:
    """The variables that it all-reduces, or keeps the result in."""
    parts: list[ast.AST] = [*getattr(statement, "targets", ())]
    for call in (each for each in ast.walk(statement) if isinstance(each, ast.Call)):
        if isinstance(call.func, ast.Attribute) and call.func.attr == "append":
            parts.append(call.func.value)
        elif call.args and isinstance(call.args[0], ast.Name):
            parts.append(call.args[0])
    return _names(*parts)


def _statements(node: ast.AST) -> list[ast.stmt]:
    return [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.stmt)]


def _numbers(statement: ast.stmt) -> range:
    return range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)


def _names(*nodes: ast.AST) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_ours_or_torchs(frame: FrameType) -> bool:
    return _module_of(frame).partition(".")[0] in ("torch", "thinwire")


def _is_the_scripts(frame: FrameType) -> bool:
    is_installed = frame.f_code.co_filename.startswith((*_LIBRARIES, "<frozen"))
    return not is_installed and not _is_ours_or_torchs(frame)
