"""Corpus BLEU: on tokens, as fairseq reports it, and by sacreBLEU."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import arg

from thinwire import ThinwireError
from thinwire.recipes.extras import from_extra
from thinwire.recipes.reading import STANDARD_INPUT, shown
from thinwire.recipes.translate.dictionary import SPECIALS, UNKNOWN
from thinwire.recipes.translate.lines import read_lines, require_aligned

UNKNOWN_IN_REFERENCE = "<<unk>>"
"""It matches nothing that a model can write."""

_ORDERS = range(1, 5)


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """Print the BLEU of translations, which have a line for each of the reference's."""

    sys: Annotated[Path, arg(aliases=["-s"], metavar="FILE")] = STANDARD_INPUT
    """The translations: by default, standard input."""
    ref: Annotated[Path, arg(aliases=["-r"], metavar="FILE")]
    """The reference."""
    ignore_case: bool = False
    """Compare in lower case."""
    sacrebleu: bool = False
    """Print only sacreBLEU."""


def score(options: Scoring) -> list[str]:
    references, translations = list(read_lines(options.ref)), list(read_lines(options.sys))
    require_aligned({options.sys: len(translations), options.ref: len(references)})
    if not references:
        raise ThinwireError(f"{shown(options.ref)} is empty")
    standard = by_sacrebleu(translations, references, lowercase=options.ignore_case)
    if options.ignore_case:
        translations, references = ([*map(str.lower, each)] for each in (translations, references))
    return [standard] if options.sacrebleu else [on_tokens(translations, references), standard]


def as_reference(words: Sequence[str]) -> list[str]:
    return [UNKNOWN_IN_REFERENCE if word == SPECIALS[UNKNOWN] else word for word in words]


def on_tokens(translations: Sequence[str], references: Sequence[str]) -> str:
    matches, counts, reference_length = Counter[int](), Counter[int](), 0
    for translation, reference in zip(translations, references, strict=True):
        ours = translation.split()
        theirs = as_reference(reference.split())
        reference_length += len(theirs)
        for order in _ORDERS:
            matches[order] += (_grams(ours, order) & _grams(theirs, order)).total()
            counts[order] += max(len(ours) - order + 1, 0)
    length, precisions = counts[1], [matches[n] / max(counts[n], 1) for n in _ORDERS]
    brevity = math.exp(min(1 - reference_length / length, 0)) if length else 0.0
    bleu = 100 * brevity * math.prod(precisions) ** (1 / len(_ORDERS))
    return (
        f"BLEU4 = {bleu:.2f}, {'/'.join(f'{100 * each:.1f}' for each in precisions)} "
        f"(BP={brevity:.3f}, ratio={length / max(reference_length, 1):.3f}, "
        f"syslen={length}, reflen={reference_length})"
    )


def by_sacrebleu(
    translations: Sequence[str], references: Sequence[str], *, lowercase: bool = False
) -> str:
    """Its line, with its signature."""
    metric = from_extra("translate", "sacrebleu").BLEU(lowercase=lowercase, force=True)
    # Its tokeniser would cut the markers into pieces, which could match.
    result = metric.corpus_score(
        [line.replace(SPECIALS[UNKNOWN], "unknownword") for line in translations],
        [[line.replace(UNKNOWN_IN_REFERENCE, "unknownreference") for line in references]],
    )
    return f"sacre{result.format(signature=str(metric.get_signature()))}"


def _grams(words: list[str], order: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[start:] for start in range(order)), strict=False))
