"""Beam search for a batch of sentences, with one model or an ensemble."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from thinwire import ThinwireError
from thinwire.recipes.translate import choices
from thinwire.recipes.translate.beam import Beam
from thinwire.recipes.translate.constraints import Constraints
from thinwire.recipes.translate.dictionary import END, LONGEST_SENTENCE, PAD, UNKNOWN
from thinwire.recipes.translate.incremental import IncrementalDecoder
from thinwire.recipes.translate.model import Translator
from thinwire.recipes.translate.sentences import Sentences


class Hypothesis(NamedTuple):
    score: float
    tokens: list[int]
    """The last is the end marker."""
    token_scores: list[float]
    """Natural logarithms."""
    attended: list[int]
    """For each token, a position in the source."""
    attention: list[list[float]]
    """For each token, its weights over the batch's longest source, if they are kept."""


class Search:
    def __init__(
        self, models: Sequence[Translator], options: Beam, keeps_attention: bool = False
    ) -> None:
        self._decoders, self._options = [IncrementalDecoder(model) for model in models], options
        self._keeps_attention = keeps_attention
        self._chance = torch.Generator().manual_seed(options.seed)

    @torch.inference_mode()
    def __call__(
        self,
        source: Sentences,
        prefixes: Tensor | None = None,
        constraints: Constraints | None = None,
    ) -> list[list[Hypothesis]]:
        """For each sentence, the best first. Only sampling depends on the others in the batch.

        `prefixes` has a row for each sentence, of the tokens that it must begin with and then -1.
        A sentence whose `constraints` cannot be met gets no hypothesis.
        """
        beam, count, device = self._options.beam, len(source.lengths), source.tokens.device
        for decoder in self._decoders:
            decoder.start(source)
        finished: list[list[Hypothesis]] = [[] for _ in range(count)]
        live, lengths = list(range(count)), source.lengths
        limits = self._limits(lengths)
        if constraints:
            limits[:, 1].clamp_(min=limits.new_tensor([each.tokens for each in constraints.rows]))
        tokens, scores = torch.full_like(lengths, END), torch.zeros(count, 1, device=device)
        # For each row and step: its token, its score so far, where it attended, and perhaps how.
        fields = 3 + source.longest * self._keeps_attention
        history = torch.zeros(count, 0, fields, dtype=torch.float64, device=device)
        while True:
            step, width = history.shape[1], scores.shape[1]
            log_probs, attention = self._next(tokens)
            forced = None
            if prefixes is not None and step < prefixes.shape[1]:
                forced = prefixes[live, step].repeat_interleave(width)
            self._forbid(log_probs, history[..., 0], limits.repeat_interleave(width, 0), forced)
            attended = _most_attended(attention, lengths.repeat_interleave(width))
            scores, origins, words = self._candidates(log_probs, scores, step, constraints)
            rows = origins + width * torch.arange(len(live), device=device)[:, None]
            news = torch.stack([each.double() for each in (words, scores, attended[rows])], dim=2)
            if self._keeps_attention:
                news = torch.cat([news, attention[rows].double()], dim=2)

            ending = ((words == END) & (scores > -math.inf))[:, :beam].nonzero(as_tuple=True)
            ended = torch.cat([history[rows[ending]], news[ending][:, None]], dim=1)
            for place, steps in zip(ending[0].tolist(), ended.tolist(), strict=True):
                if len(found := finished[live[place]]) < beam or self._options.no_early_stop:
                    found.append(self._hypothesis(steps))
                    found.sort(key=lambda each: -each.score)
                    del found[beam:]

            # In the candidates' own order, by which a diverse beam knows its groups.
            scores = scores.masked_fill(words == END, -math.inf)
            going = (~(scores > -math.inf)).byte().argsort(dim=1, stable=True)[:, :beam]
            scores = scores.gather(1, going)
            if not (left := self._unsettled([finished[n] for n in live], scores, limits, step)):
                break
            kept = torch.tensor(left, device=device)
            live, is_smaller = [live[n] for n in left], len(left) < len(live)
            scores, lengths, limits = scores[kept], lengths[kept], limits[kept]
            chosen = kept[:, None], going[kept]
            rows, tokens = rows[chosen].flatten(), words[chosen].flatten()
            history = torch.cat([history[rows], news[chosen].view(-1, 1, fields)], dim=1)
            for decoder in self._decoders:
                decoder.reorder(rows, kept if is_smaller else None)
            if constraints:
                constraints.reorder(rows, tokens)
        if not (all(finished) or constraints):
            raise ThinwireError(
                "the model's output is not finite: its weights are damaged, or the flags for "
                "lengths and repeats leave no word to choose"
            )
        return finished

    def _unsettled(
        self, finished: list[list[Hypothesis]], scores: Tensor, limits: Tensor, step: int
    ) -> list[int]:
        """The places of the sentences whose search goes on."""
        options, best = self._options, scores.amax(1)
        if options.no_early_stop:  # The most that a hypothesis may score, were the rest certain.
            best = best / (limits[:, 1] + 1 if options.power > 0 else step + 2) ** options.power
        return [
            place
            for place, (found, bound) in enumerate(zip(finished, best.tolist(), strict=True))
            if bound > -math.inf
            if len(found) < options.beam or (options.no_early_stop and bound > found[-1].score)
        ]

    def _limits(self, lengths: Tensor) -> Tensor:
        """For each sentence, the fewest tokens and the most, without the end marker."""
        options = self._options
        most = (lengths * options.max_len_a + options.max_len_b).clamp(1, LONGEST_SENTENCE - 1)
        most = lengths - 1 if options.match_source_len else most.long().where(lengths > 1, 0)
        fewest = most if options.match_source_len else most.clamp(max=options.min_len)
        return torch.stack([fewest, most], dim=1)

    def _next(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities of the words that may come next, and the attention."""
        logits, attentions = zip(*(each.step(tokens) for each in self._decoders), strict=True)
        if (temperature := self._options.temperature) != 1:
            logits = tuple(each.div_(temperature) for each in logits)
        log_probs, *others = (each.log_softmax(1) for each in logits)
        if others:
            log_probs = torch.stack([log_probs, *others]).logsumexp(0) - math.log(len(logits))
        log_probs[:, UNKNOWN] -= self._options.unkpen
        return log_probs, torch.stack(attentions).mean(0)

    def _forbid(
        self, log_probs: Tensor, earlier: Tensor, limits: Tensor, forced: Tensor | None
    ) -> None:
        """A forced token goes before all other rules."""
        step = earlier.shape[1]
        if forced is not None:
            rows = (forced >= 0).nonzero().flatten()
            kept = log_probs[rows, forced[rows]]
        log_probs[:, PAD] = -math.inf
        if size := self._options.no_repeat_ngram_size:
            choices.forbid_repeats(log_probs, earlier.long(), size)
        log_probs[:, END].masked_fill_(limits[:, 0] > step, -math.inf)
        if len(at_limit := (limits[:, 1] <= step).nonzero().flatten()):
            log_probs[at_limit, :END] = log_probs[at_limit, END + 1 :] = -math.inf
            if self._options.match_source_len:
                log_probs[at_limit, END] = 0  # As in fairseq, that end costs nothing.
        if forced is not None:
            log_probs[rows] = -math.inf
            log_probs[rows, forced[rows]] = kept

    def _candidates(
        self, log_probs: Tensor, scores: Tensor, step: int, constraints: Constraints | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        options = self._options
        if options.sampling:
            choices.keep_likeliest(log_probs, options.sampling_topk, options.sampling_topp)
            return choices.drawn(log_probs, scores, options.beam, self._chance)
        count = 2 * options.beam  # Each row can end only once, so a full beam is left to go on.
        if constraints:
            return constraints.candidates(log_probs, scores, count)
        if (groups := options.diverse_beam_groups) > 0:
            return choices.diverse(log_probs, scores, count, groups, options.diverse_beam_strength)
        if options.diversity_rate > 0 and step:
            choices.penalise_siblings(log_probs, count, options.diversity_rate)
        return choices.best(log_probs, scores, count)

    def _hypothesis(self, steps: list[list[float]]) -> Hypothesis:
        tokens, totals, attended = zip(*(each[:3] for each in steps), strict=True)
        return Hypothesis(
            totals[-1] / len(steps) ** self._options.power,
            [*map(int, tokens)],
            [after - before for before, after in zip((0.0, *totals), totals, strict=False)],
            [*map(int, attended)],
            [each[3:] for each in steps],
        )


def _most_attended(attention: Tensor, lengths: Tensor) -> Tensor:
    """A word, if the source has any, and not its end marker."""
    return attention.scatter(1, lengths[:, None] - 1, -1.0).argmax(1).minimum(lengths - 1)
