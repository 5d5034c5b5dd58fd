"""A data folder: its languages, dictionaries and splits, and their batches."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from tyro.conf import Positional, arg

from thinwire import ThinwireError, UsageError
from thinwire.recipes.translate import subwords
from thinwire.recipes.translate.binary import Ids, Side
from thinwire.recipes.translate.dictionary import LONGEST_SENTENCE, Dictionary, too_long
from thinwire.recipes.translate.lines import require_aligned

_BATCH_MULTIPLE = 8


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    data: Annotated[Positional[Path], arg(metavar="DATA")]
    """A folder from `preprocess`, or from fairseq."""
    source_lang: Annotated[str | None, arg(aliases=["-s"], metavar="LANG")] = None
    """By default, as the folder's file names say."""
    target_lang: Annotated[str | None, arg(aliases=["-t"], metavar="LANG")] = None
    """Likewise."""
    skip_invalid_size_inputs_valid_test: bool = False
    """Leave out sentences that are too long, in any split. Without it they are an error."""


class Split(NamedTuple):
    source: Side
    target: Side | None
    """A test set may have none."""

    @property
    def sides(self) -> list[Side]:
        return [side for side in self if side is not None]


class Corpus:
    def __init__(self, options: DataOptions) -> None:
        self.folder, self._skips = options.data, options.skip_invalid_size_inputs_valid_test
        if not self.folder.is_dir():
            raise UsageError(
                f"there is no folder {self.folder}; `thinwire translate preprocess` makes one"
            )
        self.languages = _languages(self.folder, options.source_lang, options.target_lang)
        self.dictionaries = [Dictionary.read(self.folder / f"dict.{n}.txt") for n in self.languages]
        self.remarks: list[str] = []

    @property
    def subword_model(self) -> Path | None:
        return path if (path := self.folder / subwords.MODEL).exists() else None

    def split(self, name: str, *, needs_target: bool = True) -> Split:
        """Files that were made for the other direction serve too."""
        for pair in ("-".join(self.languages), "-".join(reversed(self.languages))):
            source, target = (self.folder / f"{name}.{pair}.{each}" for each in self.languages)
            if not any(Path(f"{source}{suffix}").exists() for suffix in (".idx", ".bin")):
                continue
            has_target = needs_target or Path(f"{target}.bin").exists()
            split = Split(
                Side(source, self.dictionaries[0]),
                Side(target, self.dictionaries[1]) if has_target else None,
            )
            require_aligned({side.path: len(side) for side in split.sides})
            return split
        wanted = f"{name}.{'-'.join(self.languages)}.{self.languages[0]}.idx"
        raise UsageError(f"{self.folder} has no {name} split: it lacks {wanted}")

    def batches(
        self, sides: list[Side], most_tokens: int | None, most_sentences: int | None, seed: int = 0
    ) -> list[Ids]:
        """The sentences' numbers, in groups of like length. The seed breaks ties."""
        longest = np.maximum.reduce([side.lengths for side in sides])
        limit = min(LONGEST_SENTENCE, most_tokens or LONGEST_SENTENCE)
        order = np.random.RandomState(seed).permutation(len(longest))
        if len(long := np.flatnonzero(longest > limit)):
            side = max(sides, key=lambda side: side.lengths[long[0]])
            place = f"{side.path}, line {long[0] + 1:,},"
            if not self._skips:
                remedy = (
                    "Raise --max-tokens, or pass"
                    if longest[long[0]] <= LONGEST_SENTENCE
                    else "Pass"
                )
                remedy += " --skip-invalid-size-inputs-valid-test to leave such sentences out"
                raise too_long(place, longest[long[0]], limit, remedy)
            self.remarks.append(f"{len(long):,} too long, and left out. The first is {place[:-1]}")
            order = order[longest[order] <= limit]
        if not len(order):
            raise ThinwireError(f"{sides[0].path} has no sentence of at most {limit:,} tokens")
        order = order[np.lexsort([side.lengths[order] for side in reversed(sides)])]
        return _cut(order, longest[order], most_tokens or 2**62, most_sentences or len(order))


def _cut(order: Ids, lengths: Ids, most_tokens: int, most_sentences: int) -> list[Ids]:
    batches, start = [], 0
    while start < len(order):
        ahead = lengths[start : start + min(most_sentences, most_tokens // int(lengths[start]))]
        tokens = np.maximum.accumulate(ahead) * np.arange(1, len(ahead) + 1)
        count = int(tokens.searchsorted(most_tokens, "right"))
        if count > _BATCH_MULTIPLE and start + count < len(order) and count < most_sentences:
            count -= count % _BATCH_MULTIPLE
        batches.append(order[start : start + count])
        start += count
    return batches


def _languages(folder: Path, source: str | None, target: str | None) -> tuple[str, str]:
    if source and target:
        return source, target
    known = [path.name[5:-4] for path in folder.glob("dict.*.txt")]
    names = "\n".join(path.name for path in folder.glob("*.idx"))
    pairs = [(a, b) for a in known for b in known if re.search(re.escape(f".{a}-{b}."), names)]
    for choices in (pairs, [(b, a) for a, b in pairs]):
        fitting = [(a, b) for a, b in choices if source in (None, a) and target in (None, b)]
        if len(fitting) == 1:
            return fitting[0]
    found = (
        ", ".join(sorted(map("-".join, pairs)))
        or "no dictionaries with files such as train.de-en.de.idx"
    )
    raise UsageError(f"give --source-lang and --target-lang: {folder} holds {found}")
