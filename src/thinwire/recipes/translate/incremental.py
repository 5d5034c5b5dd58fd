"""The decoder, a token at a time. Each convolution remembers its last inputs."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import glu, linear

from thinwire.recipes.translate.model import (
    HALF,
    AttendingLayer,
    NormedLinear,
    TiedLinear,
    Translator,
)
from thinwire.recipes.translate.sentences import Sentences


class _Affine(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        return linear(rows, self.weight, self.bias)


class IncrementalDecoder:
    """Rows are hypotheses: the same number for each sentence, one sentence after another."""

    def __init__(self, model: Translator) -> None:
        self._model, self._decoder = model, model.decoder
        self._fixed = functools.cache(_fixed)

    def start(self, source: Sentences) -> None:
        """With one row for each sentence."""
        self._memory, self._position = self._model.encoder(source), source.lengths.new_zeros(())
        self._recent: list[Tensor] = []
        for layer in self._decoder.layers:
            inputs = layer.convolution.direction.shape[1] // layer.width
            self._recent.append(
                self._memory.keys.new_zeros(len(source.lengths), (layer.width - 1) * inputs)
            )

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Logits of what follows these, and the layers' mean attention."""
        decoder, fixed, (keys, values, hidden) = self._decoder, self._fixed, self._memory
        embedded = decoder.dropout(decoder.embedding(tokens, self._position))
        state, attentions = fixed(decoder.first)(embedded), []
        for number, layer in enumerate(decoder.layers):
            window = torch.cat([self._recent[number], decoder.dropout(state)], dim=1)
            self._recent[number] = window[:, state.shape[1] :]
            gated = glu(fixed(layer.convolution)(window))
            if isinstance(layer, AttendingLayer):
                # A sentence's hypotheses attend together, so its keys are never copied for each.
                queries = fixed(layer.query)(gated).add_(embedded).unflatten(0, (len(keys), -1))
                attentions.append(torch.baddbmm(hidden, queries, keys.mT, alpha=HALF).softmax(2))
                gated.add_(fixed(layer.answer)((attentions[-1] @ values).flatten(0, 1))).mul_(HALF)
            state = gated.add_(fixed(layer.shortcut)(state)).mul_(HALF)
        self._position += 1
        logits = fixed(decoder.vocabulary)(decoder.dropout(fixed(decoder.last)(state)))
        return logits, torch.stack(attentions).mean(0).flatten(0, 1)

    def reorder(self, rows: Tensor, sentences: Tensor | None) -> None:
        """`sentences` are those that are left, if some have finished."""
        self._recent = [each.index_select(0, rows) for each in self._recent]
        if sentences is not None:
            self._memory = self._memory._make(each[sentences] for each in self._memory)


def _fixed(module: nn.Module) -> _Affine | nn.Module:
    """Normalised once, and not in every step."""
    if isinstance(module, NormedLinear | TiedLinear):
        return _Affine(module.weight(), module.bias)
    return module
