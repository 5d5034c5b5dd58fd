"""The contract that a codec must keep, as checks that anyone can run on their own."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from thinwire.codecs import CodecCall, KernelCodec
from thinwire.errors import ThinwireError, UsageError
from thinwire.kernels import Feed, kernels_for
from thinwire.sync.methods.spec import Spec, parse_method

__all__ = ["Measures", "check_codec"]

_SHAPES = [(), (1,), (3,), (129,), (1, 1), (129, 3), (8, 4, 3, 3), (300, 240)]
_TYPICAL = (300, 240)
_LARGE = 1e4
_GRADIENTS: dict[str, Callable[[Tensor], Tensor]] = {
    "Gaussian": torch.clone,
    "all zero": torch.zeros_like,
    "constant": torch.ones_like,
    "all negative": lambda noise: -noise.abs(),
    "all positive": torch.abs,
    "tied": torch.sign,
    "mostly zero": lambda noise: noise * (noise > 2),
    "heavy-tailed": lambda noise: noise**5,
    "tiny": lambda noise: noise * 1e-12,
    "large": lambda noise: noise * _LARGE,
}
_DRAWS = 200
_STEPS = 20


@dataclass(frozen=True, kw_only=True)
class Measures:
    """Of a Gaussian matrix."""

    bits: float
    """Sent for each entry."""
    error: float
    """The squared error, over the gradient's squared norm."""


def check_codec(codec: Spec) -> Measures:
    """Check a `thinwire.Codec`, or a spec that names one, on the CPU and in this process.

    Raises:
        ThinwireError: With the first promise that it breaks, and the gradient that shows it.
    """
    method = parse_method(codec)
    if not (encoding := method._encoding()):
        raise UsageError(f"{method.name} is not a codec alone, so these checks do not apply to it")
    checker = _Checker(method.name, encoding.codec)
    for shape, (kind, make) in itertools.product(_SHAPES, _GRADIENTS.items()):
        checker.subject = f"a gradient of shape {list(shape)} that is {kind}"
        checker.check_round_trip(make(_noise(shape)))
    checker.subject = "Gaussian gradients"
    checker.check_overflow()
    if encoding.feeds_back:
        checker.check_feedback()
    if not encoding.is_biased and not encoding.codec.votes:
        checker.subject = "a uniform gradient"
        checker.check_unbiased()
    grad = _noise(_TYPICAL)
    payload, sent, _ = checker.send(grad)
    return Measures(
        bits=8 * len(payload) / grad.numel(), error=_energy(sent - grad) / _energy(grad)
    )


class _Checker:
    def __init__(self, name: str, codec: KernelCodec) -> None:
        self._name = name
        self._kernels = kernels_for(torch.device("cpu"))
        self._sender = self._peer = codec
        with contextlib.suppress(TypeError, copy.Error):  # Not everything can be copied.
            self._peer = copy.deepcopy(self._sender)
        self.subject = ""

    def send(self, grad: Tensor, step: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        """The payload, what another rank makes of it, and the residual."""
        call = CodecCall("the gradient", step, 1, grad.shape, grad.stride())
        residual, sent = grad.new_zeros(2, grad.numel())
        stage = "encoding"
        try:
            payload = self._encode(self._sender, call, grad, residual)
            # Before it decodes, that rank encodes other gradients.
            other = _noise((5, 7))
            elsewhere = CodecCall("another gradient", step, 0, other.shape, other.stride())
            self._encode(self._peer, elsewhere, other, other.new_zeros(other.numel()))
            stage = "decoding on another rank, which has only the message,"
            self._peer.on(call._replace(rank=0)).decode(self._kernels, payload[None], sent, 1.0)
        except Exception as error:
            said = error if isinstance(error, ThinwireError) else repr(error)
            raise self._failure(f"{stage} fails: {said}") from error
        return payload, sent.view(grad.shape), residual.view(grad.shape)

    def _encode(
        self, codec: KernelCodec, call: CodecCall, grad: Tensor, residual: Tensor
    ) -> Tensor:
        room = grad.new_zeros(codec.size(grad.numel()), dtype=torch.uint8)
        feed = Feed(grad=grad.flatten().clone(), residual=residual)
        used = codec.on(call).encode(self._kernels, feed, room)
        return room if used is None else used

    def check_round_trip(self, grad: Tensor) -> None:
        payload, sent, residual = self.send(grad)
        if not sent.isfinite().all():
            raise self._failure("it decodes to inf or NaN")
        slack = 2**-21 * torch.maximum(sent.abs(), grad.abs())
        if not self._sender.votes and ((sent.double() + residual - grad).abs() > slack).any():
            raise self._failure("ranks decode one message differently; a codec may keep no state")
        if not torch.equal(self.send(grad)[0], payload):
            raise self._failure(
                "the same step gives another message, so a resume would not be exact. Keep no "
                "state, and take random numbers from torch's global generator"
            )

    def check_overflow(self) -> None:
        for poison in (math.inf, math.nan):
            grad = _noise((40, 50))
            grad[7, 7] = poison
            _, sent, residual = self.send(grad)
            if sent.isfinite().all() or not residual.isfinite().all():
                raise self._failure(f"an entry of {poison} is hidden, or stays in the residual")

    def check_feedback(self) -> None:
        """A residual stays bounded if a step makes it smaller once it is large, of either sign."""
        for kind in ("Gaussian", "all negative", "all positive"):
            self.subject = f"a large gradient that is {kind}"
            grad = _GRADIENTS[kind](_noise((40, 50))) * _LARGE
            left = sum(_energy(self.send(grad, step)[2]) for step in range(_STEPS)) / _STEPS
            if left >= _energy(grad) * (1 - 1e-9):
                raise self._failure(
                    "the residual would grow without bound, because the error is as large as the "
                    "input. Send more, or scale the result down; or, if it is right on average, "
                    "set `unbiased = True`"
                )

    def check_unbiased(self) -> None:
        grad = (_noise((40, 50)) / math.sqrt(2)).erf()
        errors = torch.stack([self.send(grad, step)[1] - grad for step in range(_DRAWS)])
        # Errors that cancel leave a mean whose energy is 1 / _DRAWS of theirs.
        if _energy(errors.mean(dim=0)) > 2 * _energy(errors) / _DRAWS**2 + 1e-12 * _energy(grad):
            raise self._failure(f"it claims to be unbiased, but the mean of {_DRAWS} draws is off")

    def _failure(self, problem: str) -> ThinwireError:
        return ThinwireError(f"{self._name}, on {self.subject}: {problem}")


def _noise(shape: tuple[int, ...]) -> Tensor:
    random = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=random, dtype=torch.float32, device="cpu")


def _energy(tensor: Tensor) -> float:
    return float(tensor.double().square().sum())
