"""Phrases that a translation must hold, by dynamic beam allocation (Post and Vilar, 2018)."""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from thinwire.recipes.translate import choices
from thinwire.recipes.translate.dictionary import END

Phrase = tuple[int, ...]


class Unmet(NamedTuple):
    """What a hypothesis has yet to write."""

    phrases: tuple[Phrase, ...]
    is_ordered: bool
    begun: Phrase = ()
    """Its last tokens, if a phrase starts with them."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.phrases)) - len(self.begun)

    def wanted(self) -> set[int]:
        """The words that go on with a phrase, or start one."""
        return {
            phrase[len(start)] for start in {self.begun, ()} for phrase in self._starting(start)
        }

    def after(self, word: int) -> "Unmet":
        latest = (*self.begun, word)
        ends = [latest[cut:] for cut in range(len(latest))]
        if met := next((end for end in ends if end in self._starting(end)), None):
            place = self.phrases.index(met)
            return Unmet(self.phrases[:place] + self.phrases[place + 1 :], self.is_ordered)
        return self._replace(begun=next(filter(self._starting, ends), ()))

    def _starting(self, start: Phrase) -> list[Phrase]:
        allowed = self.phrases[:1] if self.is_ordered else self.phrases
        return [phrase for phrase in allowed if phrase[: len(start)] == start]


class Constraints:
    """Follows the rows of a search, of which each sentence has one at first."""

    def __init__(self, phrases: Sequence[Sequence[Phrase]], *, is_ordered: bool) -> None:
        self.rows = [Unmet(tuple(each), is_ordered) for each in phrases]

    def reorder(self, rows: Tensor, words: Tensor) -> None:
        pairs = zip(rows.tolist(), words.tolist(), strict=True)
        self.rows = [self.rows[row].after(word) for row, word in pairs]

    def candidates(
        self, log_probs: Tensor, scores: Tensor, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `choices.best`, but hypotheses compete only with those that have met as much."""
        log_probs[[row for row, unmet in enumerate(self.rows) if unmet.phrases], END] = -math.inf
        width, likeliest = scores.shape[1], log_probs.argmax(1).tolist()
        _, origins, words = choices.best(log_probs, scores, count)
        totals, chosen = log_probs.unflatten(0, scores.shape).cpu(), []  # `best` added the scores.
        for number, best in enumerate(torch.stack([origins, words], 2).tolist()):
            rows = self.rows[number * width : (number + 1) * width]
            pairs = {(row, word) for row, word in best}
            for row, unmet in enumerate(rows):
                pairs |= {
                    (row, word) for word in (likeliest[number * width + row], *unmet.wanted())
                }
            chosen.append(_in_turns(sorted(pairs), totals[number], rows, count))
        table = torch.tensor(chosen, dtype=torch.float64, device=scores.device)
        return table[..., 0].to(scores.dtype), table[..., 1].long(), table[..., 2].long()


def _in_turns(
    pairs: list[tuple[int, int]], totals: Tensor, rows: list[Unmet], count: int
) -> list[tuple[float, int, int]]:
    """The best of each bank, then the second best of each. The most advanced bank goes first."""
    scored = zip(totals[torch.tensor(pairs).unbind(1)].tolist(), pairs, strict=True)
    banks = collections.defaultdict(list)
    for total, (row, word) in sorted(scored, key=lambda each: -each[0]):
        if total > -math.inf:
            banks[rows[row].after(word).tokens].append((total, row, word))
    turns = itertools.zip_longest(*(banks[left] for left in sorted(banks)))
    ranked = [each for turn in turns for each in turn if each]
    return [*ranked, *[(-math.inf, 0, END)] * count][:count]
