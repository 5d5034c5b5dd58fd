"""What `generate` and `interactive` share: the models, and fairseq's lines for their results."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, get_args

import torch
from torch import Tensor
from tyro.conf import UseAppendAction, arg

from thinwire import UsageError
from thinwire.recipes.devices import choose_device
from thinwire.recipes.options import require_positive
from thinwire.recipes.translate import saved
from thinwire.recipes.translate.alignments import read_partners
from thinwire.recipes.translate.beam import Beam
from thinwire.recipes.translate.binary import Ids
from thinwire.recipes.translate.constraints import Constraints
from thinwire.recipes.translate.corpus import Corpus, DataOptions
from thinwire.recipes.translate.dictionary import SPECIALS, UNKNOWN
from thinwire.recipes.translate.raw_text import RawText, TextCoding, marker_of
from thinwire.recipes.translate.search import Hypothesis, Search
from thinwire.recipes.translate.sentences import Sentences
from thinwire.recipes.translate.subwords import joined

USUAL_BATCH = 32

_BITS = 1 / math.log(2)
_Side = Literal["FConvEncoder", "FConvDecoder"]


@dataclass(frozen=True, kw_only=True)
class Translating(DataOptions):
    path: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="FILE")] = ()
    """A model. Several, with colons between or by repeating the flag, make an ensemble."""
    batch_size: Annotated[int | None, arg(aliases=["--max-sentences"], metavar="INT")] = None
    """Sentences to translate at once: by default 32."""
    remove_bpe: Annotated[
        tuple[str, ...] | None, arg(aliases=["--post-process"], metavar="[MARKER]")
    ] = None
    """Join subwords: by deleting '@@ ' or this marker, or as `sentencepiece` does."""
    replace_unk: Annotated[
        tuple[Path, ...] | None, arg(aliases=["--unk-replace-dict"], metavar="[FILE]")
    ] = None
    """Write the most attended source word for <unk>, or its partner in this file of pairs."""
    print_alignment: Annotated[Literal["hard", "soft"] | None, arg(metavar="[hard|soft]")] = None
    """Write the A lines as pairs of a source and a target position, or as all the weights."""
    retain_dropout: bool = False
    """Drop activations as in training, so that each --seed gives other translations."""
    retain_dropout_modules: tuple[_Side, ...] = get_args(_Side)
    """Where."""
    cpu: bool = False
    """Do not use a GPU."""
    search: Beam = field(default_factory=Beam)
    raw: RawText = field(default_factory=RawText)

    def check(self) -> None:
        self.search.check()
        self.raw.check()
        require_positive(self, "batch_size")
        if not self.path:
            raise UsageError("--path is required, as in --path checkpoints/checkpoint_best.pt")
        if len(self.remove_bpe or ()) > 1 or len(self.replace_unk or ()) > 1:
            raise UsageError("--remove-bpe and --replace-unk take at most one value")


class Generator:
    def __init__(self, options: Translating) -> None:
        options.check()
        self._options, self._marker = options, None
        if options.remove_bpe is not None:
            self._marker = marker_of(next(iter(options.remove_bpe), "subword_nmt"))
        self._device = torch.device("cpu") if options.cpu else choose_device()
        files = [saved.read(Path(each)) for given in options.path for each in given.split(":")]
        self.corpus = Corpus(
            options, functools.partial(saved.languages_for, files[0], options.folders[0])
        )
        self.coding = TextCoding(options.raw, self.corpus)
        models = [saved.build(each, self.corpus)[0].to(self._device) for each in files]
        if options.retain_dropout:
            torch.manual_seed(options.search.seed)
            for model, file in zip(models, files, strict=True):
                for name in options.retain_dropout_modules:
                    side = model.encoder if name == "FConvEncoder" else model.decoder
                    side.dropout.train().p = saved.dropout_of(file)
        self._search = Search(models, options.search, options.print_alignment == "soft")
        self._partners = dict(read_partners(*options.replace_unk)) if options.replace_unk else {}

    def translate(
        self,
        ids: Ids,
        lengths: Ids,
        prefixes: Tensor | None = None,
        constraints: Constraints | None = None,
    ) -> list[list[Hypothesis]]:
        prefixes = None if prefixes is None else prefixes.to(self._device)
        return self._search(Sentences.of(ids, lengths).to(self._device), prefixes, constraints)

    def as_tokens(self, words: Sequence[str]) -> str:
        return joined(words, self._marker)

    def as_text(self, words: Sequence[str]) -> str:
        return self.coding.decode(words, self._marker)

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
            yield f"H-{number}\t{score}\t{self.as_tokens(words)}"
            yield f"D-{number}\t{score}\t{self.as_text(words)}"
            yield f"P-{number}\t{' '.join(f'{one * _BITS:.4f}' for one in each.token_scores)}"
            yield f"A-{number}\t{' '.join(self._alignment(each, len(source)))}"

    def _alignment(self, hypothesis: Hypothesis, words: int) -> list[str]:
        if self._options.print_alignment == "soft":
            rows = (row[: words + 1] for row in hypothesis.attention)
            return [",".join(f"{weight:.6f}" for weight in row) for row in rows]
        form = "{1}-{0}" if self._options.print_alignment else "{1}"
        return [form.format(*pair) for pair in enumerate(hypothesis.attended[:-1])]
