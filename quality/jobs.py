"""The jobs. A timid rate is several times below the best, and a brisk one is at it or past it."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import SGD, Adagrad, AdamW, Muon, Optimizer, RMSprop

from quality import data, models
from quality.training import CONTROL, Adversarial, Optimizers, Run, Supervised
from thinwire.recipes.text.model import ByteTransformer, Shape


class Job(NamedTuple):
    family: str
    """Of its optimizer, as `auto` names them."""
    held_out_loss: Callable[[Run], float]
    has_momentum: bool = True


def _one(kind: Callable[..., Optimizer], rate: float, **settings: object) -> Optimizers:
    return lambda net: [kind([p for p in net.parameters() if p.requires_grad], rate, **settings)]


def _sgd(rate: float, **settings: object) -> Optimizers:
    return _one(SGD, rate, momentum=0.9, **settings)


def _muon(rate: float) -> Optimizers:
    """Muon for the hidden layers' matrices, beside AdamW for the rest."""

    def build(net: nn.Module) -> list[Optimizer]:
        hidden = [layer.weight for layer in net.modules() if isinstance(layer, nn.Linear)][:-1]
        rest = [param for param in net.parameters() if not any(param is each for each in hidden)]
        return [Muon(hidden, rate), AdamW(rest, rate / 5)]

    return build


_text = functools.partial(
    Supervised, data=data.code, model=models.Transformer, steps=300, batch_size=16
)
_cnn = functools.partial(
    Supervised, data=data.images, model=models.convolutional, steps=300, batch_size=64
)
_mlp = functools.partial(
    Supervised, data=data.images, model=models.classifier, steps=400, batch_size=256
)
_table = functools.partial(
    Supervised, data=data.lines, model=models.BagOfWords, steps=150, batch_size=1024
)


@functools.cache
def _pretrained() -> nn.Module:
    with torch.random.fork_rng():
        return _text(optimizers=_one(AdamW, 3e-3), steps=600, clip=1).train(Run(CONTROL, seed=0))


def _lora() -> nn.Module:
    return models.with_adapters(copy.deepcopy(_pretrained()))


_LARGE = functools.partial(ByteTransformer, Shape(layers=3, width=160, context=data.CONTEXT))
"""It has 1M parameters, from where a step's fixed costs hardly count among its bytes."""
_LLM_ADAM = _one(AdamW, 2e-3, betas=(0.9, 0.95), fused=True)
_GAN_ADAM = _one(AdamW, 1e-3, betas=(0.5, 0.999))
_GAN_SGD = _one(SGD, 0.05, momentum=0.5)
_SHALLOW = functools.partial(models.Transformer, blocks=1)
"""Muon multiplies in bfloat16, which is slow on most processors."""

JOBS = {
    "text-adamw-timid": Job("adam", _text(optimizers=_one(AdamW, 5e-4))),
    "text-adamw-brisk-clipped": Job("adam", _text(optimizers=_one(AdamW, 5e-3), clip=1)),
    "text-large-adamw": Job("adam", _text(optimizers=_LLM_ADAM, model=_LARGE, steps=500, clip=1)),
    "text-lora-adamw": Job(
        "adam", _text(optimizers=_one(AdamW, 1e-2), data=data.prose, model=_lora)
    ),
    "images-adamw-accumulated": Job("adam", _cnn(optimizers=_one(AdamW, 3e-3), passes=2)),
    "unlike-images-adamw": Job("adam", _mlp(optimizers=_one(AdamW, 1e-3), has_unlike_data=True)),
    "table-adamw": Job("adam", _table(optimizers=_one(AdamW, 1e-2))),
    "table-adagrad": Job("adam", _table(optimizers=_one(Adagrad, 0.1)), has_momentum=False),
    "images-rmsprop": Job("adam", _mlp(optimizers=_one(RMSprop, 1e-3)), has_momentum=False),
    "gan-adamw": Job(
        "adam", Adversarial(optimizers=_GAN_ADAM, steps=400, batch_size=64), has_momentum=False
    ),
    "text-muon-brisk": Job("muon", _text(optimizers=_muon(3e-2), model=_SHALLOW, steps=200)),
    "images-muon-timid": Job(
        "muon", _mlp(optimizers=_muon(3e-3), model=models.pooling_classifier, steps=200)
    ),
    "text-sgd-clipped": Job("sgd", _text(optimizers=_sgd(0.3), clip=0.5)),
    "images-sgd-timid": Job("sgd", _cnn(optimizers=_sgd(5e-3, weight_decay=5e-4))),
    "images-sgd-brisk": Job("sgd", _mlp(optimizers=_sgd(0.15))),
    "unlike-images-sgd": Job("sgd", _mlp(optimizers=_sgd(0.05), has_unlike_data=True)),
    "table-sgd": Job("sgd", _table(optimizers=_sgd(4.0))),
    "gan-sgd": Job("sgd", Adversarial(optimizers=_GAN_SGD, steps=400, batch_size=64)),
}
