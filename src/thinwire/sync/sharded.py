"""HSDP: each rank exchanges its shard of the gradient with that shard's other replicas."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from thinwire.errors import UsageError
from thinwire.sync import registry, sharded_limits
from thinwire.sync.exchange import Training
from thinwire.sync.fsdp_internals import Scattered, Shard, Sharding
from thinwire.sync.host import Host
from thinwire.sync.options import Method
from thinwire.sync.slots import Bucket, Slot, plain_arithmetic
from thinwire.sync.wire import Wire


class _ShardSlot(Slot):
    """It stands for a padded shard, so FSDP's buffer serves as a bucket, and none is empty."""

    def __init__(self, name: str, shard: Shard) -> None:
        entry = torch.zeros((), dtype=shard.reduce_dtype, device=shard.device)
        super().__init__(name, entry.expand(shard.padded_shape))
        self._shard = shard

    @property
    def trained(self) -> Tensor:
        return self._shard.param

    def flat_weights(self) -> Tensor:
        weights = self._shard.param.to_local().detach().flatten()
        return weights if len(weights) else weights.new_zeros(1)

    def local_grad(self) -> Tensor | None:
        grad: Any = self._shard.param.grad
        if grad is None:
            return None
        # A shard that is all padding has nothing to clear, and passes for one that is kept.
        return grad.to_local() if self._shard.shape.numel() else self.param.new_ones(1)


class ShardedHost(Host):
    wrapping = "compress() was called"
    after_unfreezing = "start again, and freeze it only after compress()"

    def __init__(self, sharding: Sharding, mesh: DeviceMesh) -> None:
        self.sharding = sharding
        self.beside = mesh.get_group(1)
        self.names = {shard: name for name, shard in sharding.shards.items()}
        self.slot_of: dict[Shard, Slot] = {}
        frozen: dict[str, Tensor] = {}
        device = next(iter(self.names)).device
        for shard, name in self.names.items():
            if not shard.param.requires_grad:
                frozen[name] = shard.param
            elif shard.padded_shape.numel():
                self.slot_of[shard] = _ShardSlot(name, shard)
        super().__init__(list(self.slot_of.values()), frozen, mesh.get_group(0), device)

    def check_step(self) -> None:
        sharded_limits.refuse_late_changes(self.sharding)


class ShardedWire(Wire):
    """Its state also says where on the mesh it belongs, since all shards have one shape."""

    def __init__(
        self, sharding: Sharding, mesh: DeviceMesh, method: Method, training: Training
    ) -> None:
        sharded_limits.require_supported_shards(sharding)
        sharded_limits.require_shardable(method)
        self._sharded = ShardedHost(sharding, mesh)
        super().__init__(self._sharded, method, training)
        self._seat = (
            f"replica {mesh.get_local_rank(0)}, shard {mesh.get_local_rank(1)} "
            f"of a {mesh.size(0)}×{mesh.size(1)} mesh"
        )

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"seat": self._seat}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if isinstance(state, Mapping) and "format" in state:
            self._require_own(state)
        super().load_state_dict(state)

    def _resharded(self, states: Iterator[Mapping[str, Any]], ranks: int) -> dict[str, Any]:
        raise UsageError(
            "the wire of a sharded model resumes only on the same mesh, with every rank's state. "
            "To go on without its unsent gradients, restore everything but the wire"
        )

    def _require_own(self, state: Mapping[str, Any]) -> None:
        if (seat := state.get("seat", "a model that was not sharded")) != self._seat:
            raise UsageError(
                f"the state is from {seat}, but this rank is {self._seat}. Save and load "
                "wire.state_dict() on every rank. On another mesh, go on without it"
            )

    def _divert(self) -> None:
        relay = _Relay(self, self._sharded)
        self._sharded.sharding.divert(relay.receive, on_end=relay.finish, on_abort=relay.forget)
        registry.register(self)


class _Relay:
    """Each reduce-scatter's result is a bucket. FSDP makes them in one order on every replica."""

    def __init__(self, wire: Wire, host: ShardedHost) -> None:
        self._wire, self._host = wire, host
        self._driver = wire._driver()
        self._streams = torch.get_device_module(host.device)
        # On the stream that computes, waiting for a reduce-scatter would stall the backward pass.
        self._stream = self._streams.Stream()
        self._pending: list[tuple[Shard, Tensor]] = []
        self._under_way: set[Slot] = set()

    def receive(self, scattered: Scattered) -> None:
        shards, buffer, slot_of = scattered.shards, scattered.buffer, self._host.slot_of
        self._refuse_thawed(shards)
        views = buffer.split([shard.padded_shape.numel() for shard in shards])
        arrived = list(zip(shards, views, strict=True))
        grads = {slot_of[shard]: view for shard, view in arrived if shard in slot_of}
        self._stream.wait_stream(scattered.stream)
        with self._aside():
            if not self._pending:
                if self._wire._rollback:  # No gradient has been added to yet.
                    self._wire._rollback.look_back()
                self._driver.begin(self._driver.loss_scale(self._host.device))
            if not self._under_way.isdisjoint(grads):
                # A module that ran twice is reduced twice, and both feed the same residual.
                self._drain()
            if scattered.factor != 1:
                buffer.mul_(scattered.factor)  # First, so that residuals outlast a new factor.
            self._driver.add(Bucket(buffer, grads))
        if not buffer.is_cpu:  # The backward pass has not waited, so `auto` must not count it.
            self._driver.site.channel.waiting.take()
        self._pending += arrived
        self._under_way |= grads.keys()

    def finish(self) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        # FSDP leaves out what was unused, so its cost differs from step to step.
        nbytes = sum(grad.nbytes for _, grad in pending)
        self._wire._dense_cost = int(self._driver.site.channel.average_cost(nbytes))
        with self._aside():
            self._drain()
            self._driver.deliver()
        self._streams.current_stream().wait_stream(self._stream)
        with torch.no_grad():
            for shard, grad in pending:
                shard.accumulate(grad[: shard.shape.numel()])

    def forget(self) -> None:
        """Drop a backward pass that failed."""
        self._streams.current_stream().wait_stream(self._stream)
        self._pending, self._under_way = [], set()

    def _drain(self) -> None:
        self._under_way = set()
        self._driver.drain()

    @contextmanager
    def _aside(self) -> Iterator[None]:
        with plain_arithmetic(self._host.device), self._streams.stream(self._stream):
            yield

    def _refuse_thawed(self, shards: list[Shard]) -> None:
        for name in (self._host.names[shard] for shard in shards):
            if name in self._host.frozen:
                raise UsageError(
                    f"{name} has a gradient, but was frozen when compress() was called. Freeze a "
                    "parameter that is to train later only after compress()"
                )
