"""Translate standard input."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
from tyro.conf import arg

from thinwire import ThinwireError, UsageError
from thinwire.console import say
from thinwire.recipes.options import require_between
from thinwire.recipes.reading import STANDARD_INPUT, shown
from thinwire.recipes.translate.constraints import Constraints, Phrase
from thinwire.recipes.translate.dictionary import LONGEST_SENTENCE, UNKNOWN, too_long
from thinwire.recipes.translate.generator import USUAL_BATCH, Generator, Translating
from thinwire.recipes.translate.lines import read_lines
from thinwire.recipes.translate.search import Hypothesis

_MOST_BUFFERED = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Interactive(Translating):
    """Translate lines as they come. DATA needs only the dictionaries."""

    input: Annotated[Path, arg(metavar="FILE")] = STANDARD_INPUT
    """By default, standard input."""
    buffer_size: int = 1
    """Lines to read before translating them. More are faster."""
    constraints: Annotated[
        Literal["ordered", "unordered"] | None, arg(metavar="[ordered|unordered]")
    ] = None
    """Each tab in a line is followed by a phrase that the translation must hold."""

    def check(self) -> None:
        super().check()
        require_between("--buffer-size", self.buffer_size, 0, _MOST_BUFFERED)
        if self.constraints and (self.search.variants or self.search.match_source_len):
            raise UsageError("--constraints needs the plain beam search")


class _Request(NamedTuple):
    place: str
    words: list[str]
    phrases: list[Phrase]


def interactive(options: Interactive) -> Iterator[str]:
    generator, size = Generator(options), options.batch_size or USUAL_BATCH
    source, target = generator.corpus.dictionaries
    generator.coding.encode("")  # Bad codes should not wait for the first line to be found.
    if options.input == STANDARD_INPUT and os.isatty(0):
        say("type a sentence and press Enter; Ctrl-D ends")
    lines, count = enumerate(read_lines(options.input)), max(options.buffer_size, 1)
    while buffer := {
        number: _request(line, f"{shown(options.input)}, line {number + 1:,},", generator, options)
        for number, line in itertools.islice(lines, count)
    }:
        results: dict[int, list[Hypothesis]] = {}
        by_length = sorted(buffer, key=lambda number: len(buffer[number].words))
        for numbers in (by_length[at : at + size] for at in range(0, len(buffer), size)):
            found = _translate([buffer[number] for number in numbers], generator, options)
            results |= dict(zip(numbers, found, strict=True))
        for number, request in buffer.items():
            if not results[number]:
                (results[number],) = _translate([request._replace(phrases=[])], generator, options)
                say(
                    f"{request.place} is translated without its constraints, which cannot be met",
                    "warning",
                )
            yield f"S-{number}\t{generator.as_tokens(source.decode(source.encode(request.words)))}"
            for phrase in request.phrases:
                yield f"C-{number}\t{generator.as_tokens([target.words[n] for n in phrase])}"
            yield from generator.lines(number, request.words, results[number])


def _translate(
    requests: list[_Request], generator: Generator, options: Interactive
) -> list[list[Hypothesis]]:
    ids, constraints = [generator.corpus.dictionaries[0].encode(r.words) for r in requests], None
    if any(phrases := [request.phrases for request in requests]):
        constraints = Constraints(phrases, is_ordered=options.constraints == "ordered")
    lengths = np.array([*map(len, ids)])
    return generator.translate(np.concatenate(ids), lengths, constraints=constraints)


def _request(line: str, place: str, generator: Generator, options: Interactive) -> _Request:
    sentence, *texts = line.split("\t") if options.constraints else [line]
    words, limit = generator.coding.encode(sentence), generator.corpus.longest_source
    if len(words) >= limit and not options.truncate_source:
        if not options.skip_invalid_size_inputs_valid_test:
            raise too_long(place, len(words) + 1, limit, "Split it")
        say(f"{place} is too long, and gets an empty translation", "warning")
        return _Request(place, [], [])
    phrases, target = [], generator.corpus.dictionaries[1]
    for text in texts:
        if phrase := tuple(target.encode(generator.coding.encode(text))[:-1]):
            phrases.append(phrase)
        if UNKNOWN in phrase:
            say(f"{place} asks for {text!r}, part of which the dictionary lacks", "warning")
    if (tokens := sum(map(len, phrases))) >= LONGEST_SENTENCE:
        raise ThinwireError(
            f"{place} has {tokens:,} tokens of constraints; the limit is {LONGEST_SENTENCE - 1:,}"
        )
    return _Request(place, words[: limit - 1], phrases)
