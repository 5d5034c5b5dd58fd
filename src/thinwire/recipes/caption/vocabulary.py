"""Captions as numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

PAD, START, END, UNKNOWN = range(4)
_MARKERS = 4
_BETWEEN_WORDS = re.compile(r"[\s,;:!?()\[\]\"]+")


def words_of(sentence: str) -> list[str]:
    """In lower case, and without punctuation at their ends, which the scorer drops too."""
    text = unicodedata.normalize("NFC", sentence).lower().replace("\u2019", "'")
    marks = "".join(each for each in set(text) if unicodedata.category(each).startswith("P"))
    return [word for piece in _BETWEEN_WORDS.split(text) if (word := piece.strip(marks))]


def frequent_words(sentences: Iterable[str], least: int) -> list[str]:
    counts = Counter(word for sentence in sentences for word in words_of(sentence))
    return sorted(word for word, count in counts.items() if count >= least)


class Vocabulary:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self._ids = {word: number for number, word in enumerate(words, _MARKERS)}

    def __len__(self) -> int:
        return _MARKERS + len(self.words)

    def encode(self, sentence: str, length: int) -> list[int]:
        """Cut or padded to `length`, with both markers."""
        ids = [self._ids.get(word, UNKNOWN) for word in words_of(sentence)[: length - 2]]
        return [START, *ids, END] + [PAD] * (length - 2 - len(ids))

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(self.words[each - _MARKERS] for each in ids if each >= _MARKERS)
