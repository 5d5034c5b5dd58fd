"""The flags of the search."""

import math
from dataclasses import dataclass
from typing import Annotated

from tyro.conf import arg

from thinwire import UsageError
from thinwire.recipes.options import require_between, require_seed
from thinwire.recipes.translate.dictionary import LONGEST_SENTENCE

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
    min_len: int = 1
    """A translation has at least so many tokens, unless its source is empty."""
    match_source_len: bool = False
    """A translation has as many tokens as its source."""
    unnormalized: bool = False
    """Rank by log-probability alone, as --lenpen 0 does."""
    no_early_stop: bool = False
    """Search on after --beam hypotheses have ended, while a better one may yet end."""
    temperature: Annotated[float, arg(aliases=["--sampling-temperature"])] = 1.0
    """The logits are divided by this."""
    no_repeat_ngram_size: int = 0
    """No run of so many tokens may come twice, if not 0."""
    diverse_beam_groups: int = -1
    """Divide the beam into so many groups that avoid each other's words, if above 0."""
    diverse_beam_strength: float = 0.5
    """What a group pays for a word that an earlier one has picked."""
    diversity_rate: float = -1.0
    """What a word pays for each likelier one after the same hypothesis, if above 0."""
    sampling: bool = False
    """Draw --beam translations at random, in place of the search."""
    sampling_topk: int = -1
    """Draw only among so many of the likeliest words, if above 0."""
    sampling_topp: float = -1.0
    """Draw only among the likeliest words that add up to this probability, if above 0."""
    seed: int = 1
    """For --sampling and --retain-dropout."""

    @property
    def power(self) -> float:
        """Of a hypothesis's length, by which its log-probability is divided."""
        return 0.0 if self.unnormalized else self.lenpen

    @property
    def variants(self) -> int:
        """How many flags are given that replace the plain search."""
        return self.sampling + (self.diverse_beam_groups > 0) + (self.diversity_rate > 0)

    def check(self) -> None:
        if not 1 <= self.nbest <= self.beam <= _WIDEST_BEAM:
            raise UsageError(f"--beam must be from 1 to {_WIDEST_BEAM}, and --nbest from 1 to that")
        if not (abs(self.lenpen) <= 10 and self.unkpen > -math.inf):
            raise UsageError("--lenpen must be from -10 to 10, and --unkpen a number")
        if not (0 <= self.max_len_a < math.inf and 0 <= self.max_len_b < 2**31):
            raise UsageError("--max-len-a and --max-len-b must be 0 or more")
        require_between("--min-len", self.min_len, 0, LONGEST_SENTENCE - 1)
        require_between("--no-repeat-ngram-size", self.no_repeat_ngram_size, 0, LONGEST_SENTENCE)
        require_between("--temperature", self.temperature, 1e-3, 1e3)
        require_between("--diverse-beam-strength", self.diverse_beam_strength, 0, 1e6)
        require_between("--diversity-rate", self.diversity_rate, -1, 1e6)
        require_seed(self.seed)
        if self.beam % max(self.diverse_beam_groups, 1):
            raise UsageError("--beam must be a multiple of --diverse-beam-groups")
        if self.variants > 1:
            raise UsageError("give one of --sampling, --diverse-beam-groups and --diversity-rate")
        if max(self.sampling_topk, self.sampling_topp) > 0 and not self.sampling:
            raise UsageError("--sampling-topk and --sampling-topp need --sampling")
