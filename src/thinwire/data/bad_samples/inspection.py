"""From the notes of a scan to a list of problems. A shape is odd only beside the usual one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from thinwire.data.bad_samples.faults import file_of
from thinwire.data.bad_samples.scanning import Forms, Scanned
from thinwire.data.bad_samples.structure import describe_form

_USUAL = 2 / 3
"""The share of samples that makes one shape the usual one."""
_FIXED = 0.9
"""Where shapes vary, the share that makes one dimension's size the rule, as for channels."""

_Form = tuple[str, tuple[int, ...] | None]
_MISSING: _Form = ("missing", None)


@dataclass(frozen=True)
class Problem:
    kind: str
    index: int
    file: str | None
    detail: str


@dataclass(frozen=True)
class Inspection:
    samples: int
    fields: dict[str, str]
    """What each usually is."""
    problems: list[Problem]


def inspect(dataset: Any, notes: Iterable[Scanned]) -> Inspection:
    samples, problems = 0, []
    holders: dict[Forms, list[int]] = defaultdict(list)
    for note in notes:
        samples += 1
        if note.forms is not None:
            holders[note.forms].append(note.number)
        for kind, detail in note.problems:
            file = note.file or file_of(dataset, note.number)
            problems.append(Problem(kind, note.number, file, detail))

    fields: dict[str, str] = {}
    odd: dict[int, str] = {}
    for name, groups in _by_field(holders):
        usual, unusual = _usual_and_odd({form: len(indices) for form, indices in groups.items()})
        if usual != describe_form(*_MISSING):
            fields[name] = usual
        for form in unusual:
            detail = f"{name} is {describe_form(*form)}, where most are {usual}"
            for index in groups[form]:
                odd.setdefault(index, detail)
    problems += [Problem("odd-shape", at, file_of(dataset, at), text) for at, text in odd.items()]
    return Inspection(samples, fields, sorted(problems, key=lambda problem: problem.index))


def _by_field(holders: dict[Forms, list[int]]) -> Iterator[tuple[str, dict[_Form, list[int]]]]:
    tables = [({name: (kind, shape) for name, kind, shape in f}, at) for f, at in holders.items()]
    for name in dict.fromkeys(name for table, _ in tables for name in table):
        groups: dict[_Form, list[int]] = defaultdict(list)
        for table, indices in tables:
            groups[table.get(name, _MISSING)] += indices
        yield name, groups


def _usual_and_odd(counts: dict[_Form, int]) -> tuple[str, list[_Form]]:
    total, commonest = sum(counts.values()), max(counts, key=counts.__getitem__)
    if counts[commonest] >= _USUAL * total:
        return describe_form(*commonest), [form for form in counts if form != commonest]
    families: Counter[tuple[str, int]] = Counter()
    sizes: Counter[tuple[int, int]] = Counter()
    for (kind, shape), count in counts.items():
        families[kind, len(shape or ())] += count
        sizes.update(dict.fromkeys(enumerate(shape or ()), count))
    kind, dimensions = families.most_common(1)[0][0]
    rule = {axis: size for (axis, size), count in sizes.items() if count >= _FIXED * total}

    def fits(form: _Form) -> bool:
        shape = form[1] or ()
        is_family = (form[0], len(shape)) == (kind, dimensions)
        return is_family and all(rule.get(axis, size) == size for axis, size in enumerate(shape))

    pattern = ", ".join(str(rule.get(axis, "any")) for axis in range(dimensions))
    return f"{kind} [{pattern}]" if dimensions else kind, [f for f in counts if not fits(f)]
