"""Digests, and DDP's first broadcast by way of them."""

import contextlib
import io
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from support.models import mlp, noise
from support.ranks import on_ranks
from thinwire.basics import transfer_progress
from thinwire.comm.digests import PIECE_BYTES, as_bytes, digest_of, pieces_of
from thinwire.comm.equalising import UnlikeTensors, equalise
from thinwire.sync import first_broadcast
from thinwire.sync.frontends import buffers


def bits(tensors):
    return [as_bytes(tensor.detach()).tolist() for tensor in tensors]


def assortment(rank):
    """Of many kinds, in an order that leaves most of them unaligned in a batch."""
    values = noise((6, 4, 3, 5), rank=rank)
    return [
        values.flatten()[:7] > 0,
        values.double(),
        values.to(torch.bfloat16)[1:, 1, 1, 1],
        values.to(torch.bfloat16).flatten()[1:],
        values.clone(memory_format=torch.channels_last if rank else torch.contiguous_format),
        values.to(torch.float8_e4m3fn),
        torch.complex(values, values).conj(),
        torch.tensor(rank),
        torch.tensor(-0.0 if rank else 0.0),
        torch.tensor(0x7FC00000 + rank, dtype=torch.int32).view(torch.float32),
        torch.empty(0, 3),
    ]


@contextlib.contextmanager
def broadcasts():
    """The bytes of each of thinwire's own."""
    sizes, broadcast = [], dist.broadcast

    def counted(tensor, *args, **kwargs):
        sizes.append(tensor.nbytes)
        return broadcast(tensor, *args, **kwargs)

    with mock.patch.object(dist, "broadcast", counted):
        yield sizes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_no_rearrangement_sign_flip_or_single_bit_keeps_the_digest(dtype):
    base = noise((16, 16), rank=0).to(dtype)
    variants = [base, -base, base.T, base.flip(0), base.roll(1, 1), base.roll(2, 1), base * 0]
    for place in range(1, 256):
        variants.append(flipped := base.clone())
        flipped.view(-1)[[0, place]] *= -1
    for bit in range(128):
        variants.append(changed := base.clone())
        as_bytes(changed)[-1 - bit // 8] ^= 1 << bit % 8
    assert len({digest_of(each) for each in variants}) == len(variants)
    assert digest_of(base.T.contiguous().T) == digest_of(base)


@pytest.mark.parametrize("shape", [(600_000,), (700, 1000), (2, 1, 300_000)])
def test_pieces_are_small_views_that_cover_a_tensor_once(shape):
    tensor = torch.zeros(shape)
    for piece in pieces_of(tensor):
        assert piece.add_(1).nbytes <= PIECE_BYTES
    assert tensor.eq(1).all()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@on_ranks(3)
def test_every_rank_ends_with_the_sources_bits(mode):
    with mode():
        tensors = assortment(dist.get_rank())
        equalise(tensors, dist.group.WORLD, source=1)
        assert bits(tensors) == bits(assortment(1))
        assert equalise(tensors, dist.group.WORLD) == 2 * 32


@on_ranks(3)
def test_only_a_piece_that_differs_on_some_rank_is_sent():
    table, bias = noise((1000, 1024), rank=0), noise(10, rank=0)
    if dist.get_rank() == 2:
        table[-1, -1] *= -1
    with broadcasts() as sizes:
        sent = equalise([table, bias], dist.group.WORLD)
    assert torch.equal(table, noise((1000, 1024), rank=0))
    assert sizes == [(1000 - 3 * 256) * 4096]
    assert sizes[0] < sent < sizes[0] + 500


@on_ranks(2)
def test_unlike_tensors_are_refused_on_every_rank():
    tensor = noise((2, 3) if dist.get_rank() else (3, 2))
    before = tensor.clone()
    with pytest.raises(UnlikeTensors, match="of rank 1 differ"):
        equalise([tensor], dist.group.WORLD)
    assert torch.equal(tensor, before)


@pytest.mark.parametrize("seeds_differ", [False, True])
@on_ranks(2)
def test_a_long_transfer_shows_progress_and_how_to_avoid_it(seeds_differ):
    def said(seconds_before_saying):
        with (
            mock.patch.object(transfer_progress, "SECONDS_BEFORE_SAYING", seconds_before_saying),
            contextlib.redirect_stderr(io.StringIO()) as text,
        ):
            equalise([noise(2**20)], dist.group.WORLD)
        return text.getvalue()

    torch.manual_seed(dist.get_rank() * seeds_differ)
    short, long = said(1000), said(0)
    assert not short
    if dist.get_rank():
        assert not long
    else:
        assert re.search(r"rank 0's weights: 1.05 MB of 4.19 MB at .*B/s, 0:.* left", long)
        assert ("manual_seed" in long) == seeds_differ


def partly_shared():
    net = nn.Sequential(mlp().requires_grad_(False), nn.Linear(48, 2), nn.BatchNorm1d(2))
    net[1].weight.data = noise((2, 48))
    net[2].running_mean += dist.get_rank()
    net.register_buffer("own", noise(5))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["own"])
    return net


@pytest.mark.filterwarnings("ignore:`broadcast_buffers`")
@pytest.mark.parametrize("with_buffers", [True, False])
@on_ranks(3)
def test_ddp_starts_with_the_same_bits_for_fewer_bytes(with_buffers):
    first_broadcast.compare_before_broadcasting()
    stock, net = partly_shared(), partly_shared()
    with mock.patch.object(first_broadcast, "_all_compare", {dist.group.WORLD: False}):
        DistributedDataParallel(stock, broadcast_buffers=with_buffers)
    with broadcasts() as sizes, mock.patch.object(dist, "_broadcast_coalesced") as whole:
        DistributedDataParallel(net, broadcast_buffers=with_buffers)
    assert bits(net.state_dict().values()) == bits(stock.state_dict().values())
    assert (sizes, whole.called) == ([4 * (2 * 48 + 2 * with_buffers)], False)


@on_ranks(3)
def test_a_subgroup_starts_from_its_own_first_rank():
    first_broadcast.compare_before_broadcasting()
    group = dist.new_group([1, 2])
    if dist.get_rank():
        with broadcasts() as sizes:
            model = DistributedDataParallel(partly_shared(), process_group=group)
        assert sizes
        assert torch.equal(model.module[1].weight, noise((2, 48), rank=1))
        dist.destroy_process_group(group)


@on_ranks(2)
def test_frozen_tensors_of_unlike_shapes_are_left_to_ddp():
    first_broadcast.compare_before_broadcasting()
    net = mlp()
    net.register_buffer("table", noise((2, 3) if dist.get_rank() else (3, 2)))
    DistributedDataParallel(net)
    assert torch.equal(net.table.flatten(), noise((3, 2), rank=0).flatten())


@on_ranks(2)
def test_a_group_that_was_built_by_hand_is_left_to_ddp():
    first_broadcast.compare_before_broadcasting()
    store = dist.PrefixStore("by hand", dist.group.WORLD.get_group_store())
    place, gloo = (store, dist.get_rank(), 2), dist.ProcessGroup.BackendType.GLOO
    group = dist.ProcessGroup(*place)
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(*place))
    net = mlp()
    net.register_buffer("table", noise(1000))
    model = DistributedDataParallel(net, process_group=group)
    assert torch.equal(net.table, noise(1000, rank=0))
    buffers.sync_of(model).is_on = True
    net.table += dist.get_rank()
    model(noise(48))
    assert torch.equal(net.table, noise(1000, rank=0))


class Tagged(torch.Tensor):
    pass


@on_ranks(2)
def test_a_subclass_of_tensor_is_sent_as_ddp_sends_it():
    tensors = [noise(5).as_subclass(Tagged), noise(7)]
    equalise(tensors, dist.group.WORLD)
    assert bits(tensors) == bits([noise(5, rank=0), noise(7, rank=0)])


@on_ranks(2)
def test_a_model_can_be_freed_with_its_group_as_soon_as_it_is_built():
    first_broadcast.compare_before_broadcasting()
    for _ in range(20):
        group = dist.new_group([0, 1])
        model = DistributedDataParallel(partly_shared(), process_group=group)
        dist.destroy_process_group(group)
        del group, model
