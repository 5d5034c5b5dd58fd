"""Beam search for a batch of sentences, with one model or an ensemble."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from thinwire import ThinwireError, UsageError
from thinwire.recipes.translate.dictionary import END, LONGEST_SENTENCE, PAD, UNKNOWN
from thinwire.recipes.translate.incremental import IncrementalDecoder
from thinwire.recipes.translate.model import Translator
from thinwire.recipes.translate.sentences import Sentences

_WIDEST_BEAM = 1000


@dataclass(frozen=True, kw_only=True)
class Beam:
    """The search."""

    beam: int = 5
    """Hypotheses to keep for each sentence."""
    nbest: int = 1
    """Of those, how many to print."""
    lenpen: float = 1.0
    """Hypotheses rank by log-probability over length to this power."""
    unkpen: float = 0.0
    """Subtracted from the log-probability of <unk>."""
    max_len_a: float = 0.0
    """A translation has at most this times the source's length, plus --max-len-b, tokens."""
    max_len_b: int = 200
    """See --max-len-a."""

    def check(self) -> None:
        if not 1 <= self.nbest <= self.beam <= _WIDEST_BEAM:
            raise UsageError(f"--beam must be from 1 to {_WIDEST_BEAM}, and --nbest from 1 to that")
        if not (abs(self.lenpen) <= 10 and self.unkpen > -math.inf):
            raise UsageError("--lenpen must be from -10 to 10, and --unkpen a number")
        if not (0 <= self.max_len_a < math.inf and 0 <= self.max_len_b < 2**31):
            raise UsageError("--max-len-a and --max-len-b must be 0 or more")


class Hypothesis(NamedTuple):
    score: float
    tokens: list[int]
    """The last is the end marker."""
    token_scores: list[float]
    """Natural logarithms."""
    attended: list[int]
    """For each token, a position in the source."""


class Search:
    def __init__(self, models: Sequence[Translator], options: Beam) -> None:
        self._decoders, self._options = [IncrementalDecoder(model) for model in models], options

    @torch.inference_mode()
    def __call__(self, source: Sentences) -> list[list[Hypothesis]]:
        """For each sentence, the best first. No result depends on the others in the batch."""
        beam, count, device = self._options.beam, len(source.lengths), source.tokens.device
        for decoder in self._decoders:
            decoder.start(source)
        finished: list[list[Hypothesis]] = [[] for _ in range(count)]
        live, lengths = list(range(count)), source.lengths
        limits = (lengths * self._options.max_len_a + self._options.max_len_b).long()
        limits = limits.clamp(1, LONGEST_SENTENCE - 1).where(lengths > 1, 0)
        tokens, scores = torch.full_like(lengths, END), torch.zeros(count, 1, device=device)
        # For each row and step: its token, its score so far, and where it attended.
        history = torch.zeros(count, 0, 3, dtype=torch.float64, device=device)
        while True:
            step, width = history.shape[1], scores.shape[1]
            log_probs, attention = self._next(tokens, step, limits.repeat_interleave(width))
            attended = _most_attended(attention, lengths.repeat_interleave(width))
            # Each row can end only once, so twice the beam leaves a full one that goes on.
            scores, origins, words = _best(log_probs, scores, 2 * beam)
            rows = origins + width * torch.arange(len(live), device=device)[:, None]
            news = torch.stack([each.double() for each in (words, scores, attended[rows])], dim=2)

            ending = ((words == END) & (scores > -math.inf))[:, :beam].nonzero(as_tuple=True)
            ended = torch.cat([history[rows[ending]], news[ending][:, None]], dim=1)
            for place, steps in zip(ending[0].tolist(), ended.tolist(), strict=True):
                if len(found := finished[live[place]]) < beam:
                    found.append(self._hypothesis(steps))

            scores, going = scores.masked_fill(words == END, -math.inf).topk(
                min(beam, scores.shape[1])
            )
            is_open = (scores[:, 0] > -math.inf).tolist()
            left = [n for n, each in enumerate(live) if is_open[n] and len(finished[each]) < beam]
            if not left:
                break
            kept = torch.tensor(left, device=device)
            live, is_smaller = [live[n] for n in left], len(left) < len(live)
            scores, lengths, limits = scores[kept], lengths[kept], limits[kept]
            chosen = kept[:, None], going[kept]
            rows, tokens = rows[chosen].flatten(), words[chosen].flatten()
            history = torch.cat([history[rows], news[chosen].view(-1, 1, 3)], dim=1)
            for decoder in self._decoders:
                decoder.reorder(rows, kept if is_smaller else None)
        if not all(finished):
            raise ThinwireError("the model's output is not finite: its weights are damaged")
        return [sorted(each, key=lambda found: -found.score) for each in finished]

    def _next(self, tokens: Tensor, step: int, limits: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities of the words that may come next, and the attention."""
        logits, attentions = zip(*(each.step(tokens) for each in self._decoders), strict=True)
        log_probs, *others = (each.log_softmax(1) for each in logits)
        if others:
            log_probs = torch.stack([log_probs, *others]).logsumexp(0) - math.log(len(logits))
        log_probs[:, PAD] = -math.inf
        log_probs[:, UNKNOWN] -= self._options.unkpen
        if not step:  # Only an empty line has an empty translation.
            log_probs[:, END].masked_fill_(limits > 0, -math.inf)
        if len(at_limit := (limits <= step).nonzero().flatten()):
            log_probs[at_limit, :END] = log_probs[at_limit, END + 1 :] = -math.inf
        return log_probs, torch.stack(attentions).sum(0)

    def _hypothesis(self, steps: list[list[float]]) -> Hypothesis:
        tokens, totals, attended = zip(*steps, strict=True)
        return Hypothesis(
            totals[-1] / len(steps) ** self._options.lenpen,
            [*map(int, tokens)],
            [after - before for before, after in zip((0.0, *totals), totals, strict=False)],
            [*map(int, attended)],
        )


def _most_attended(attention: Tensor, lengths: Tensor) -> Tensor:
    """A word, if the source has any, and not its end marker."""
    return attention.scatter(1, lengths[:, None] - 1, -1.0).argmax(1).minimum(lengths - 1)


def _best(log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each sentence, its best continuations: their scores, their rows, and their words."""
    sentences, width = scores.shape
    words = log_probs.shape[1]
    totals = log_probs.view(sentences, width, words).add_(scores[..., None]).flatten(1)
    best, places = totals.topk(min(count, width * words))
    return best, places // words, places % words
