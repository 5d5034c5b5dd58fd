"""The CSV of durations and frame counts, which gives the seconds in a row of features."""

import csv
import math
import re
from pathlib import Path
from typing import Literal, NamedTuple

from thinwire.errors import ThinwireError
from thinwire.recipes.documents import brief, read_text

_GROUPED = re.compile(r"\d{1,3}([.,'\s]\d{3})+")
_PLAUSIBLE_SECONDS = (0.2, 2.0)
_MOST_FRAMES_A_SECOND = 250
_HEADINGS = {
    "ID": re.compile(r".*(id|name|video|key|file)"),
    "duration": re.compile(
        r"(video|clip|total)*(dur(ation)?|len(gth)?|time|secs?|seconds)(in)?(s|secs?|seconds)?"
    ),
    "frame count": re.compile(
        r"(video|clip|total|n|nb|no|num|number|of)*frames?(count|cnt|num|number|total)?"
    ),
}
"""Whole headings, in lower case and without marks: `frame_width` is no frame count."""


class _Row(NamedTuple):
    line: int
    cells: list[str]
    numbers: tuple[float, float] | None
    doubt: str
    """Why it is unclear which of its cells are the duration and the frames."""


class Durations:
    """A header or a title is a row that no video asks for, so only rows in use can be wrong."""

    def __init__(self, path: Path, dataset: Literal["anet", "yc2"]) -> None:
        self.path, self._dataset = path, dataset
        lines = re.split(r"\r\n?|\n", read_text(path))
        try:
            readings = [_rows_of(lines, delimiter) for delimiter in ",;\t|"]
        except csv.Error as error:
            raise ThinwireError(f"{path} is not a CSV file: {error}") from None
        self._rows = max(readings, key=_usable)
        if not _usable(self._rows):
            raise ThinwireError(f"{path} has no line with an ID, a duration and a frame count")

    def seconds_per_row(self, video: str) -> float:
        if not (rows := self._rows.get(video) or self._rows.get(f"v_{video}")):
            raise ThinwireError(f"{self.path} has no line for it")
        first = rows[0]
        if other := next((row for row in rows if row.numbers != first.numbers), None):
            raise ThinwireError(f"{self.path} differs on it in lines {first.line} and {other.line}")
        if first.doubt:
            raise ThinwireError(
                f"{self.path}, line {first.line:,}: {first.doubt}. Give it a header with the names "
                "video_id, duration and frame_count, once each"
            )
        seconds = self._rule(*first.numbers) if first.numbers else 0
        if not _PLAUSIBLE_SECONDS[0] <= seconds <= _PLAUSIBLE_SECONDS[1]:
            raise ThinwireError(
                f"{self.path}, line {first.line:,}, should have its duration in seconds and then "
                f"its frames, but has {brief(first.cells)}"
            )
        return seconds

    def _rule(self, duration: float, frames: float) -> float:
        """The published features took every Nth frame, and the two datasets rounded N apart."""
        if frames % 1 or frames > _MOST_FRAMES_A_SECOND * duration:
            return 0
        if self._dataset == "yc2":
            return duration * math.ceil(frames / duration / 2) / frames
        return duration * math.floor(frames / max(math.floor(duration), 1) / 2) / frames


def _usable(rows: dict[str, list[_Row]]) -> int:
    return sum(each[0].numbers is not None for each in rows.values())


def _rows_of(lines: list[str], delimiter: str) -> dict[str, list[_Row]]:
    rows: dict[str, list[_Row]] = {}
    columns, width, header_doubt, has_begun = None, 0, "", False
    for number, line in enumerate(lines, 1):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        cells = [cell.strip() for cell in cells]
        if not (columns or has_begun) and (named := _columns_named_in(cells)):
            (columns, header_doubt), width = _chosen(named), len(cells)
            continue
        if (
            columns
        ):  # Cells beyond the header may come of a decimal comma that has shifted the rest.
            cells = [cells[column] for column in columns if column < len(cells)] + cells[width:]
        if cells := cells[next((at for at, cell in enumerate(cells) if cell), len(cells)) :]:
            has_more = any(map(_is_a_number, cells[3:]))
            doubt = header_doubt or "it has more numbers than are expected" * has_more
            row = _Row(number, cells[1:3], _numbers(cells[1:3]), doubt)
            # A spreadsheet keeps an ID that starts with "-" from being a formula with a "'".
            rows.setdefault(cells[0].removeprefix("'"), []).append(row)
            has_begun |= row.numbers is not None
    return rows


def _columns_named_in(cells: list[str]) -> dict[str, list[int]] | None:
    """None unless it is a header, and in English."""
    words = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
    named = {
        name: [at for at, word in enumerate(words) if pattern.fullmatch(word)]
        for name, pattern in _HEADINGS.items()
    }
    is_a_header = sum(map(bool, words)) > 1 and not any(map(_is_a_number, cells))
    return named if is_a_header and (named["duration"] or named["frame count"]) else None


def _chosen(named: dict[str, list[int]]) -> tuple[list[int] | None, str]:
    """The three columns, or else why the header does not settle them."""
    for name in ("duration", "frame count"):
        if len(named[name]) != 1:
            return None, f"its header has {len(named[name]) or 'no'} columns for the {name}"
    numbers = named["duration"] + named["frame count"]
    return [(named["ID"] or sorted({0, 1, 2} - {*numbers}))[0], *numbers], ""


def _is_a_number(cell: str) -> bool:
    return _numbers([cell, "1"]) is not None


def _numbers(cells: list[str]) -> tuple[float, float] | None:
    try:
        duration, frames = cells
        mark = re.sub(r"[^.,]", "", duration)[-1:]
        is_grouped = _GROUPED.fullmatch(frames) and not frames.endswith(f"{mark or '?'}000")
        whole_frames = re.sub(r"\D", "", frames) if is_grouped else frames
        numbers = _decimal(duration), _decimal(whole_frames)
    except ValueError:
        return None
    return numbers if all(1e-3 < number < 1e9 for number in numbers) else None


def _decimal(text: str) -> float:
    """The last point or comma is the decimal mark."""
    *whole, fraction = re.split("[.,]", re.sub(r"['\s]", "", text))
    return float(f"{''.join(whole)}.{fraction}" if whole else fraction)
