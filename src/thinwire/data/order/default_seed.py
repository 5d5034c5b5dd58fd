"""A loader's seed, which follows `torch.manual_seed` unless it is given."""

import torch

from thinwire.basics.randomness import derive_seed
from thinwire.data.torch_internals import count_a_use, twister_of


class Seed:
    """It is made from a generator's state, which is marked so that the next loader's differs.

    Drawing it would move the script's own numbers, and a loader built after a restore would then
    change the run.
    """

    def __init__(self, given: int | None, generator: torch.Generator | None) -> None:
        self._generator, self._is_fixed = generator, given is not None
        self._value, self._initial = int(given or 0), 0
        if given is None:
            self._take()

    def get(self) -> int:
        """Until the first loop, it heeds a `manual_seed` that comes after the loader is built."""
        if not self._is_fixed and (self._source.initial_seed() != self._initial or self._is_new()):
            self._take()
        return self._value

    def fix(self, value: int) -> None:
        self._value, self._is_fixed = value, True

    @property
    def _source(self) -> torch.Generator:
        return self._generator or torch.default_generator

    def _is_new(self) -> bool:
        source = self._source
        if source.device.type != "cpu":
            return False
        return twister_of(source) == twister_of(torch.Generator().manual_seed(self._initial))

    def _take(self) -> None:
        source = self._source
        self._value = self._initial = source.initial_seed()
        if source.device.type == "cpu":
            self._value = self._initial if self._is_new() else derive_seed(twister_of(source))
            count_a_use(source)
