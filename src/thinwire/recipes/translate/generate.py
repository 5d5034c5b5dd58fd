"""Translate a split, or standard input, and print fairseq's lines."""

import itertools
import math
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from tyro.conf import UseAppendAction, arg

from thinwire import ThinwireError, UsageError
from thinwire.console import say
from thinwire.recipes.devices import choose_device
from thinwire.recipes.extras import from_extra
from thinwire.recipes.options import MaybeInt, require_between, require_positive
from thinwire.recipes.reading import STANDARD_INPUT, shown
from thinwire.recipes.translate import bleu, saved
from thinwire.recipes.translate.binary import Ids, Side
from thinwire.recipes.translate.corpus import Corpus, DataOptions
from thinwire.recipes.translate.dictionary import LONGEST_SENTENCE, SPECIALS, UNKNOWN, too_long
from thinwire.recipes.translate.lines import read_lines
from thinwire.recipes.translate.search import Beam, Hypothesis, Search
from thinwire.recipes.translate.sentences import Sentences
from thinwire.recipes.translate.subwords import Splitter, joined

_USUAL_BATCH, _MOST_BUFFERED = 32, 1_000_000
_OTHER_JOININGS = ("wordpiece", "letter", "silence", "_EOW", "none")
_BITS = 1 / math.log(2)


@dataclass(frozen=True, kw_only=True)
class _Translating(DataOptions):
    path: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="FILE")] = ()
    """A model. Several, with colons between or by repeating the flag, make an ensemble."""
    batch_size: Annotated[int | None, arg(aliases=["--max-sentences"], metavar="INT")] = None
    """Sentences to translate at once: by default 32."""
    remove_bpe: Annotated[
        tuple[str, ...] | None, arg(aliases=["--post-process"], metavar="[MARKER]")
    ] = None
    """Join subwords: by deleting '@@ ' or this marker, or as `sentencepiece` does."""
    replace_unk: Annotated[tuple[Path, ...] | None, arg(metavar="[FILE]")] = None
    """Write the most attended source word for <unk>, or its partner in this file of pairs."""
    print_alignment: bool = False
    """Write the A lines as pairs of a source and a target position."""
    cpu: bool = False
    """Do not use a GPU."""
    search: Beam = field(default_factory=Beam)

    def check(self) -> None:
        self.search.check()
        require_positive(self, "batch_size")
        if not self.path:
            raise UsageError("--path is required, as in --path checkpoints/checkpoint_best.pt")
        if len(self.remove_bpe or ()) > 1 or len(self.replace_unk or ()) > 1:
            raise UsageError("--remove-bpe and --replace-unk take at most one value")
        if (mode := next(iter(self.remove_bpe or ()), "")) in _OTHER_JOININGS:
            raise UsageError(
                f"--remove-bpe {mode} is not supported; give a marker, or sentencepiece"
            )


@dataclass(frozen=True, kw_only=True)
class Generating(_Translating):
    """Translate a split of a data folder, and score it."""

    gen_subset: str = "test"
    """The split."""
    max_tokens: MaybeInt = None
    """Limit on a batch's sentences times its longest source, in place of the default size."""
    quiet: bool = False
    """Print only the scores."""
    sacrebleu: bool = False
    """fairseq's flag. sacreBLEU is printed either way."""


@dataclass(frozen=True, kw_only=True)
class Interactive(_Translating):
    """Translate lines as they come. They must be tokenised as the training text was."""

    input: Annotated[Path, arg(metavar="FILE")] = STANDARD_INPUT
    """By default, standard input."""
    buffer_size: int = 1
    """Lines to read before translating them. More are faster."""


class _Generator:
    """The models, and how their results are written."""

    def __init__(self, options: _Translating) -> None:
        options.check()
        self.corpus, self._options = Corpus(options), options
        self._device = torch.device("cpu") if options.cpu else choose_device()
        paths = [Path(each) for given in options.path for each in given.split(":")]
        models = [saved.load(path, self.corpus)[0].to(self._device) for path in paths]
        self._search = Search(models, options.search)
        self._marker = None
        if options.remove_bpe is not None:
            self._marker = next(iter(options.remove_bpe), "@@ ").replace("subword_nmt", "@@ ")
        self._detokenising = "sentencepiece" if self.corpus.subword_model else self._marker
        self._partners = dict(each for path in options.replace_unk or () for each in _pairs(path))

    def translate(self, ids: Ids, lengths: Ids) -> list[list[Hypothesis]]:
        return self._search(Sentences.of(ids, lengths).to(self._device))

    def as_tokens(self, words: Sequence[str]) -> str:
        return joined(words, self._marker)

    def as_text(self, words: Sequence[str]) -> str:
        return joined(words, self._detokenising)

    def words_of(self, hypothesis: Hypothesis, source: Sequence[str]) -> list[str]:
        words = [self.corpus.dictionaries[1].words[each] for each in hypothesis.tokens[:-1]]
        if self._options.replace_unk is not None:
            for place, (word, at) in enumerate(zip(words, hypothesis.attended, strict=False)):
                if word == SPECIALS[UNKNOWN] and at < len(source):
                    words[place] = self._partners.get(source[at], source[at])
        return words

    def lines(self, number: int, source: Sequence[str], found: list[Hypothesis]) -> Iterator[str]:
        for each in found[: self._options.search.nbest]:
            words, score = self.words_of(each, source), each.score * _BITS
            attended = each.attended[:-1]
            yield f"H-{number}\t{score}\t{self.as_tokens(words)}"
            yield f"D-{number}\t{score}\t{self.as_text(words)}"
            yield f"P-{number}\t{' '.join(f'{one * _BITS:.4f}' for one in each.token_scores)}"
            form = "{1}-{0}" if self._options.print_alignment else "{1}"
            yield f"A-{number}\t{' '.join(itertools.starmap(form.format, enumerate(attended)))}"


def generate(options: Generating) -> Iterator[str]:
    require_positive(options, "max_tokens")
    generator, started = _Generator(options), time.perf_counter()
    source, target = generator.corpus.split(options.gen_subset, needs_target=False)
    if target:
        from_extra("translate", "sacrebleu")  # Before the work, and not after it.
    size = options.batch_size or (None if options.max_tokens else _USUAL_BATCH)
    batches = generator.corpus.batches([source], options.max_tokens, size)
    for remark in generator.corpus.remarks:
        say(remark, "warning")
    translations, references, tokens = [], [], 0
    for numbers in batches:
        results = generator.translate(*source.gather(numbers))
        sources, targets = _words(source, numbers), _words(target, numbers) if target else None
        for place, (number, found) in enumerate(zip(numbers.tolist(), results, strict=True)):
            tokens += len(found[0].tokens)
            translations.append(generator.as_text(generator.words_of(found[0], sources[place])))
            lines = [f"S-{number}\t{generator.as_tokens(sources[place])}"]
            if targets:
                words = bleu.as_reference(targets[place])
                references.append(generator.as_text(words))
                lines.append(f"T-{number}\t{generator.as_tokens(words)}")
            yield from (
                () if options.quiet else (*lines, *generator.lines(number, sources[place], found))
            )
    seconds, count = time.perf_counter() - started, len(translations)
    say(
        f"translated {count:,} sentences ({tokens:,} tokens) in {seconds:.1f} s "
        f"({count / seconds:.2f} sentences/s, {tokens / seconds:.2f} tokens/s)"
    )
    if references:
        yield bleu.by_sacrebleu(translations, references)
        result = bleu.on_tokens(translations, references)
        yield f"Generate {options.gen_subset} with beam={options.search.beam}: {result}"


def interactive(options: Interactive) -> Iterator[str]:
    require_between("--buffer-size", options.buffer_size, 1, _MOST_BUFFERED)
    generator, size = _Generator(options), options.batch_size or _USUAL_BATCH
    model, dictionary = generator.corpus.subword_model, generator.corpus.dictionaries[0]
    split = Splitter.read(model) if model else Splitter()
    if options.input == STANDARD_INPUT and os.isatty(0):
        say("type a sentence and press Enter; Ctrl-D ends")
    lines = enumerate(read_lines(options.input))
    while buffer := {n: split(line) for n, line in itertools.islice(lines, options.buffer_size)}:
        for number, words in buffer.items():
            if len(words) >= LONGEST_SENTENCE:
                place = f"{shown(options.input)}, line {number + 1:,},"
                if not options.skip_invalid_size_inputs_valid_test:
                    raise too_long(place, len(words) + 1, LONGEST_SENTENCE, "Split it")
                say(f"{place} is too long, and gets an empty translation", "warning")
                buffer[number] = []
        results: dict[int, list[Hypothesis]] = {}
        by_length = sorted(buffer, key=lambda number: len(buffer[number]))
        for numbers in (by_length[at : at + size] for at in range(0, len(buffer), size)):
            ids = [dictionary.encode(buffer[number]) for number in numbers]
            found = generator.translate(np.concatenate(ids), np.array([*map(len, ids)]))
            results |= dict(zip(numbers, found, strict=True))
        for number, words in buffer.items():
            yield f"S-{number}\t{generator.as_tokens(dictionary.decode(dictionary.encode(words)))}"
            yield from generator.lines(number, words, results[number])


def _words(side: Side, numbers: Ids) -> list[list[str]]:
    ids, lengths = side.gather(numbers)
    return [side.dictionary.decode(each.tolist()) for each in np.split(ids, lengths.cumsum()[:-1])]


def _pairs(path: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(read_lines(path), 1):
        if len(words := line.split()) == 1:
            raise ThinwireError(f"{path}, line {number:,}, is not `source target`: {line[:80]!r}")
        if words:
            yield words[0], words[1]
