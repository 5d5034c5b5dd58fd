"""Horovod's collectives, which match by name."""

import os
import pickle
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import thinwire.adapters.horovod.torch as hvd
from support.commands import eventually
from support.forked import Job
from support.horovod import in_horovod
from support.models import assert_ranks_agree, flat, loss_of, mlp, noise
from thinwire import UsageError
from thinwire.adapters.horovod import session
from thinwire.worker.collectives import counts


def own(dtype=torch.float32):
    return torch.tensor([1, 2], dtype=dtype) * (hvd.rank() + 1)


@in_horovod(3)
def test_reductions():
    assert (hvd.rank(), hvd.size(), hvd.local_size()) == (dist.get_rank(), 3, 3)
    expected = {
        hvd.Average: [2, 4],
        hvd.Sum: [6, 12],
        hvd.Min: [1, 2],
        hvd.Max: [3, 6],
        hvd.Product: [6, 48],
    }
    for dtype in (torch.float32, torch.bfloat16, torch.int16, torch.uint8):
        for op, values in expected.items():
            assert_close(hvd.allreduce(own(dtype), op=op), torch.tensor(values, dtype=dtype))
    tensor = own()
    assert hvd.allreduce(tensor, average=False).tolist() == [6, 12]
    assert hvd.allreduce(tensor, prescale_factor=0.5, postscale_factor=10).tolist() == [10, 20]
    assert_close(hvd.allreduce(tensor, compression=hvd.Compression.fp16), torch.tensor([2.0, 4]))
    assert torch.equal(tensor, own())
    assert hvd.allreduce_(tensor) is tensor
    assert tensor.tolist() == [2, 4]
    group = [own(), own(torch.int64)[0], torch.empty(0), own().expand(3, 2).T]
    totals = [each.tolist() for each in hvd.grouped_allreduce(group, op=hvd.Sum)]
    assert totals == [[6, 12], 6, [], [[6] * 3, [12] * 3]]
    with torch.inference_mode():
        assert hvd.allreduce_(own()).tolist() == [2, 4]
    assert hvd.reducescatter(own()).tolist() == [[2], [4], []][hvd.rank()]
    whole = torch.tensor([[-4, 0, 0][hvd.rank()], 100], dtype=torch.int8)
    assert hvd.allreduce(whole).tolist() == [-1, 100]  # Towards zero, and the sum does not wrap.


@in_horovod(2)
def test_grouped_and_sparse_calls():
    rank, pair = hvd.rank(), [own(), own(torch.int32).view(2, 1)]
    handles = [
        hvd.grouped_allgather_async(pair),
        hvd.grouped_reducescatter_async(pair, op=hvd.Sum, postscale_factor=2),
        hvd.grouped_allreduce_async(pair, op=hvd.Max),
    ]
    gathered, scattered, largest = ([t.tolist() for t in hvd.synchronize(h)] for h in handles)
    assert gathered == [[1, 2, 2, 4], [[1], [2], [2], [4]]]
    assert scattered == [[6 * (rank + 1)], [[6 * (rank + 1)]]]
    assert largest == [[2, 4], [[2], [4]]]
    rows = torch.tensor([[2.0], [4 * rank], [0]]).to_sparse(1)
    mean = hvd.sparse_allreduce_async(rows, "rows", hvd.Average)()
    assert mean.is_sparse
    assert mean.to_dense().tolist() == [[2], [2], [0]]


@in_horovod(3)
def test_gathers_broadcasts_and_objects():
    rank = hvd.rank()
    ragged = torch.full((rank, 2), rank, dtype=torch.int16)
    assert hvd.allgather(ragged).tolist() == [[1, 1], [2, 2], [2, 2]]
    assert hvd.allgather(torch.tensor(rank == 1)).tolist() == [False, True, False]
    assert hvd.allgather(torch.empty(0, 4)).shape == (0, 4)
    assert hvd.broadcast(own(), root_rank=2).tolist() == [3, 6]
    assert hvd.alltoall(torch.arange(3) + 10 * rank).tolist() == [rank, 10 + rank, 20 + rank]
    received, splits = hvd.alltoall(own(), splits=[0, 2, 0])
    assert received.tolist() == ([1, 2, 2, 4, 3, 6] if rank == 1 else [])
    assert splits.tolist() == [2 * (rank == 1)] * 3
    # Every rank hears of an object that cannot be pickled, and the next calls are in step.
    unfit = (each for each in ()) if rank == 1 else None
    kind, words = (TypeError, "generator") if unfit else (UsageError, "rank 1 cannot pickle.*gener")
    with pytest.raises(kind, match=words):
        hvd.broadcast_object(unfit, 1)
    with pytest.raises(kind, match=words):
        hvd.allgather_object(unfit)
    assert hvd.broadcast_object({"from": "x" * 999 * rank}, 1) == {"from": "x" * 999}
    assert hvd.allgather_object([rank] * rank) == [[], [1], [2, 2]]


@in_horovod(3)
def test_names_match_in_any_order():
    order = torch.randperm(40, generator=torch.Generator().manual_seed(hvd.rank())).tolist()
    handles = {}
    for number in order:
        start = hvd.allreduce_async if number % 2 else hvd.allgather_async
        handles[number] = start(own() * number, name=f"tensor {number}")
        time.sleep(0.001 * (number % 3))  # So that the requests spread over many rounds.
    eventually(lambda: hvd.poll(handles[order[0]]))
    for number, handle in handles.items():
        expected = [2, 4] if number % 2 else [1, 2, 2, 4, 3, 6]
        assert hvd.synchronize(handle).tolist() == [value * number for value in expected]


@in_horovod(2)
def test_waiting_starts_no_collectives():
    """Supervision counts them as work."""
    first, second = ("a", "b") if hvd.rank() else ("b", "a")
    handle = hvd.allreduce_async(own(), name=first)
    hvd.barrier()
    before = counts()["started"]
    time.sleep(0.3)
    assert counts()["started"] == before != {}
    dist.barrier()
    assert hvd.allreduce(own(), name=second).tolist() == hvd.synchronize(handle).tolist()


@in_horovod(3)
def test_mismatches_raise_on_every_rank_and_the_job_goes_on():
    odd = hvd.rank() == 1
    calls = {
        r"shape of 'x':\n  ranks 0, 2: \[2\]\n  rank 1: \[3\]": lambda: hvd.allreduce(
            torch.ones(2 + odd), name="x"
        ),
        "dtype": lambda: hvd.allreduce(own(torch.int32 if odd else torch.float32)),
        "rank 1: Sum": lambda: hvd.allreduce(own(), average=not odd),
        "after the first": lambda: hvd.allgather(torch.ones(1, 2 + odd)),
        "root_rank": lambda: hvd.broadcast(own(), int(odd)),
        "operation": lambda: (hvd.allgather if odd else hvd.allreduce)(own(), name="y"),
    }
    for words, call in calls.items():
        with pytest.raises(UsageError, match=words) as raised:
            call()
        assert isinstance(raised.value, hvd.HorovodInternalError)
    assert issubclass(hvd.HorovodInternalError, RuntimeError)
    assert hvd.allreduce(own()).tolist() == [2, 4]


@in_horovod(2)
def test_ranks_that_wait_for_different_names_are_told_so():
    with pytest.raises(UsageError, match="rank 0: allreduce 'loss'\n  rank 1: allreduce 'top1'"):
        hvd.allreduce(own(), name=["loss", "top1"][hvd.rank()])
    with pytest.raises(hvd.HorovodInternalError, match="rank 1: barrier"):
        hvd.barrier() if hvd.rank() else hvd.allreduce(own())
    first = hvd.allreduce_async(own(), name="twice")
    with pytest.raises(UsageError, match="'twice' is under way already"):
        hvd.allreduce_async(own(), name="twice")
    assert hvd.allreduce(own()).tolist() == hvd.synchronize(first).tolist() == [1.5, 3]


@in_horovod(3)
def test_join_gives_zeros_and_returns_the_last_rank():
    rounds = [1, 3, 2][hvd.rank()]
    for active in [[0, 1, 2], [1, 2], [1]][:rounds]:
        assert hvd.allreduce(torch.tensor(3.0)).item() == len(active)
        assert hvd.allgather(torch.tensor([hvd.rank()])).tolist() == active
        assert hvd.broadcast_object(hvd.rank(), root_rank=1) == 1
    if hvd.rank() == 1:
        with pytest.raises(UsageError, match="rank 0 cannot broadcast"):
            hvd.broadcast(own(), 0)
    assert hvd.join() == 1
    assert hvd.allreduce(own()).tolist() == [2, 4]  # Unnamed calls are in step again.
    if hvd.rank() == 0:  # Last, though no collective shows it.
        store = session.current().world.group.get_group_store()
        eventually(lambda: store.add("thinwire/joins", 0) == 5)
    assert hvd.join() == 0


@in_horovod(2)
def test_gradients_flow_through_collectives():
    rank = hvd.rank()

    def gradient(collective, tensor):
        result = collective(tensor.requires_grad_()).mul_(rank + 1)
        (result * torch.arange(1, len(result) + 1)).sum().backward()
        return tensor.grad.tolist()

    assert gradient(hvd.allreduce, own()) == [1.5, 3]
    assert gradient(lambda x: hvd.allreduce(x, op=hvd.Sum), own()) == [3, 6]
    assert gradient(hvd.allgather, torch.ones(rank + 1)) == [[1.5], [3, 4.5]][rank]
    assert gradient(lambda x: hvd.broadcast(x, 1), own()) == [[0, 0], [1.5, 3]][rank]
    assert gradient(hvd.alltoall, own()) == [[1, 2], [2, 4]][rank]
    assert gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum), own()) == [2, 4]
    assert gradient(lambda x: hvd.grouped_allgather([x])[0], torch.ones(1)) == [[1.5], [3]][rank]


@in_horovod(2)
def test_sync_batch_norm_is_batch_norm_of_all_batches():
    batches = [noise((3 + rank, 4, 5), rank=rank) + 100 for rank in range(2)]
    weights = noise((7, 4, 5), step=1, rank=0)
    rows = slice(3, None) if hvd.rank() else slice(3)
    whole, part = torch.cat(batches).requires_grad_(), batches[hvd.rank()].requires_grad_()
    plain, synced = nn.BatchNorm1d(4), hvd.SyncBatchNorm(4)
    expected, output = plain(whole), synced(part)
    (expected * weights).sum().backward()
    (output * weights[rows]).sum().backward()
    close = {"atol": 1e-4, "rtol": 1e-4}
    assert_close(output, expected[rows], **close)
    assert_close(part.grad, whole.grad[rows], **close)
    assert_close(hvd.allreduce(synced.weight.grad, op=hvd.Sum), plain.weight.grad, **close)
    assert_close(synced.state_dict(), plain.state_dict(), **close)


@in_horovod(2)
def test_parameters_and_optimizer_state_come_from_the_root():
    net = nn.Sequential(mlp(), nn.BatchNorm1d(48))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.1 * (hvd.rank() + 1))
    if hvd.rank() == 1:  # As if it alone had loaded a checkpoint.
        loss_of(net, 0).backward()
        optimizer.step()
    hvd.broadcast_parameters(net.state_dict(), root_rank=1)
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    assert net[1].num_batches_tracked == 1
    assert optimizer.param_groups[0]["lr"] == 0.2
    moments = [value for state in optimizer.state.values() for value in state.values()]
    assert_ranks_agree(flat([*net.state_dict().values(), *moments]))


@in_horovod(2)
def test_only_what_differs_from_the_root_is_sent():
    net = mlp()
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(48)).sum().backward()
    optimizer.step()
    net[2].weight.data[0, 0] += hvd.rank()
    named = [*net.named_parameters()][:: -1 if hvd.rank() else 1]
    with mock.patch("torch.distributed.broadcast", wraps=torch.distributed.broadcast) as sending:
        hvd.broadcast_parameters(named, root_rank=1)
        hvd.broadcast_parameters(net.parameters(), root_rank=1)
        hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    sent = sum(call.args[0].nbytes for call in sending.call_args_list)
    assert net[2].weight.nbytes < sent < net[2].weight.nbytes + 1000
    assert_ranks_agree(flat(net.parameters()))
    with pytest.raises(UsageError, match="shape"):
        hvd.broadcast_parameters({"table": torch.zeros(2 + hvd.rank())}, root_rank=0)


@in_horovod(2)
def test_only_the_scripts_own_objects_travel_by_pickle():
    net = mlp()
    optimizer = torch.optim.Adam(net.parameters(), betas=(0.5, 0.6 + 0.1 * hvd.rank()))
    with (
        mock.patch("pickle.loads", wraps=pickle.loads) as unpickle,
        mock.patch("torch.load", wraps=torch.load) as load,
    ):
        hvd.DistributedOptimizer(optimizer, net.named_parameters())
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    assert (unpickle.call_count, load.call_count) == (0, 0)
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.6)
    optimizer.param_groups[0]["span"] = range(3)
    with pytest.raises(UsageError, match="span is a range, which cannot be stored"):
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    assert hvd.allgather_object(range(3)) == [range(3)] * 2


@in_horovod(2)
def test_what_is_left_out_or_wrong_is_refused_by_name():
    refusals = {
        "floating-point tensors": lambda: hvd.allreduce(own(torch.int32), op=hvd.Adasum),
        "a scalar has none": lambda: hvd.reducescatter(torch.tensor(1.0)),
        "must be integers": lambda: hvd.alltoall(own(), splits=torch.ones(2)),
        "sparse COO": lambda: hvd.sparse_allreduce_async(own()),
        "first argument must be a state": lambda: hvd.elastic.run(print)(mlp()),
        "process sets": lambda: hvd.allgather(own(), process_set=[0]),
        "not a float": lambda: hvd.allreduce(1.0),
        "from 0 to 1": lambda: hvd.broadcast(own(), 2),
        "add up": lambda: hvd.alltoall(torch.ones(3)),
        "not both": lambda: hvd.allreduce(own(), average=True, op=hvd.Sum),
        "handle": lambda: hvd.synchronize(own()),
    }
    for words, call in refusals.items():
        with pytest.raises(UsageError, match=words):
            call()
    hvd.shutdown()
    assert not hvd.is_initialized()
    with pytest.raises(UsageError, match=r"hvd\.init\(\)"):
        hvd.rank()


def lose_a_peer(rank):
    hvd.init()
    hvd.barrier()
    if rank == 1:
        os._exit(3)
    hvd.allreduce(own())


def test_a_dead_peer_raises_in_the_script():
    job = Job(2, lose_a_peer, grace=60)
    assert job.own_statuses == [1, 3]
    assert "hvd.allreduce(own())" in job.output
    assert "by peer" in job.output


def test_an_op_that_the_first_release_pickled():
    assert pickle.loads(b"cthinwire.adapters.horovod.named\nReduceOp\n(I1\ntR.") is hvd.Sum
