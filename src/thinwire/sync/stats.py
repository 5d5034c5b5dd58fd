"""What a wire has sent."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Totals for this rank. Bytes are payloads as collectives move them, without headers."""

    method: str
    """The name of the method in use: under `auto` its choice, and under rules by name "mixed"."""
    spec: str
    """The method that was asked for, with all of its options."""
    chosen: str | None = None
    """Under `auto`, the spec of the method in use."""
    kernels: str
    """The kernel back end in use."""
    collective: str
    """How the latest step travelled: "all-gather", "all-reduce", "broadcast", "all-to-all",
    or "mixed" where that differs by parameter."""
    steps: int = 0
    """Backward passes that exchanged gradients."""
    all_reduce_steps: int = 0
    """Those that travelled by all-reduce, by design or because a gather would have cost more."""
    bytes_sent: int = 0
    """Payloads and buffer broadcasts. A lone rank counts as if it had one peer."""
    buffer_bytes: int = 0
    """The part of `bytes_sent` that keeps buffers equal: digests, and the buffers that differ."""
    dense_bytes: int = 0
    """What stock DDP would have sent, buffers included."""

    @property
    def ratio(self) -> float:
        """How many times fewer bytes than stock DDP."""
        return self.dense_bytes / self.bytes_sent if self.bytes_sent else 1.0
