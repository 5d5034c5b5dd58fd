"""What a function's code takes from outside itself."""

import dis
import functools
import types
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_READS_A_NAME = {code for code in dis.hasname if not dis.opname[code].startswith("STORE")}


class Step(NamedTuple):
    key: str
    is_attribute: bool
    """Or else a subscript."""


class Use(NamedTuple):
    """Such as `args.length`, which leaves the other flags free to change."""

    name: str
    is_global: bool
    """Or else a variable of an enclosing function."""
    steps: tuple[Step, ...]


class Import(NamedTuple):
    module: str
    level: int
    members: tuple[str, ...]


class Needs(NamedTuple):
    uses: list[Use]
    imports: list[Import]
    words: set[str]
    """Every name that it reads, and every string."""


@functools.lru_cache(4096)
def needs_of(code: types.CodeType) -> Needs:
    """With those of the functions inside it. At an unknown instruction, a whole value counts."""
    lines = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    names = (each.argval for each in lines if each.opcode in _READS_A_NAME)
    needs = Needs([], [], {*names, *_strings(code.co_consts)})
    for at, line in enumerate(lines):
        is_global = line.opname.endswith(("LOAD_GLOBAL", "LOAD_NAME", "OR_GLOBALS"))
        if is_global or (line.opname.startswith("LOAD") and line.opname.endswith("DEREF")):
            if not _only_counts(lines[at : at + 4]):
                needs.uses.append(Use(line.argval, is_global, tuple(_steps(lines, at + 1))))
        elif line.opname == "IMPORT_NAME":
            level, members = lines[at - 2].argval, lines[at - 1].argval
            needs.imports.append(Import(line.argval, level, members or ()))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            uses, imports, words = needs_of(inner)
            needs.uses.extend(uses)
            needs.imports.extend(imports)
            needs.words.update(words)
    return needs


def _steps(lines: Sequence[dis.Instruction], at: int) -> Iterator[Step]:
    while True:
        line = lines[at]
        if line.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield Step(line.argval, is_attribute=True)
            at += 1
        elif line.opname == "LOAD_CONST" and isinstance(line.argval, str):
            if lines[at + 1].opname != "BINARY_SUBSCR" and lines[at + 1].argrepr != "[]":
                return
            yield Step(line.argval, is_attribute=False)
            at += 2
        else:
            return


def _only_counts(lines: Sequence[dis.Instruction]) -> bool:
    """As `calls += 1` does."""
    return (
        len(lines) == 4
        and lines[1].opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        and lines[2].argrepr == "+="
        and lines[3].opname in ("STORE_GLOBAL", "STORE_DEREF")
        and lines[3].argval == lines[0].argval
    )


def _strings(constants: tuple[object, ...] | frozenset[object]) -> Iterator[str]:
    for each in constants:
        if isinstance(each, str):
            yield each
        elif isinstance(each, tuple | frozenset):
            yield from _strings(each)
