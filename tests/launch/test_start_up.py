"""What DDP's first broadcast and its buffers cost a script that knows nothing of thinwire."""

import re
import sys
from contextlib import ExitStack

import pytest

from support.commands import THINWIRE, finish, hosts_or_skip, script, started, thinwire

pytestmark = pytest.mark.usefixtures("workdir")

FROZEN_BASE = """
    import os, psutil, torch, torch.distributed as dist

    def sent():
        dist.barrier()
        return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent

    dist.init_process_group("gloo")
    for with_thinwire in os.environ.get("WITH_THINWIRE", "0"):
        if with_thinwire == "1":
            import thinwire
            thinwire.init()
        torch.manual_seed(0)
        base = torch.nn.Linear(1024, 1024).requires_grad_(False)
        torch.manual_seed(dist.get_rank())
        net = torch.nn.Sequential(base, torch.nn.Linear(1024, 4))
        before = sent()
        model = torch.nn.parallel.DistributedDataParallel(net, process_group=dist.new_group())
        print(sent() - before, net[1].weight.sum().item())
    os._exit(0)
"""


def on_each(commands):
    """`commands` pairs each host with its arguments and its environment."""
    with ExitStack() as stack:
        processes = [
            stack.enter_context(
                started(*host.prefix, *arguments, PYTHONUNBUFFERED="1", **variables)
            )
            for host, arguments, variables in commands
        ]
        outputs = [finish(process).stdout.split() for process in processes]
    assert outputs[0][1::2] == outputs[1][1::2]
    return [int(sent) for sent in outputs[0][::2]]


def test_a_base_that_every_machine_has_is_not_sent():
    with hosts_or_skip(2) as hosts:
        flags = ["--nnodes", 2, "--master-addr", hosts[0].address, script(FROZEN_BASE)]
        [sent] = on_each((host, [*THINWIRE, "run", *flags], {}) for host in hosts)
    assert 16_400 < sent < 2**20  # The agents talk over the same link meanwhile.


def test_without_the_launcher_it_takes_init_on_every_rank():
    with hosts_or_skip(2) as hosts:
        common = {"WORLD_SIZE": "2", "MASTER_ADDR": hosts[0].address, "MASTER_PORT": "4000"}
        common["GLOO_SOCKET_IFNAME"] = "eth0"
        command = [sys.executable, script(FROZEN_BASE)]
        on_one, on_both = on_each(
            (host, command, common | {"RANK": str(rank), "WITH_THINWIRE": ("11", "01")[rank]})
            for rank, host in enumerate(hosts)
        )
    assert on_both < 50_000 < 4 * 2**20 < on_one


def test_a_mask_is_never_sent_though_one_rank_evaluates_first():
    source = """
        import torch, torch.distributed as dist

        dist.init_process_group("gloo")
        net = torch.nn.Linear(256, 256)
        net.register_buffer("mask", torch.ones(1024, 1024).tril())
        model = torch.nn.parallel.DistributedDataParallel(net)
        if dist.get_rank() == 0:
            with torch.no_grad():
                model(torch.randn(256))
        for _ in range(3):
            model(torch.randn(256)).sum().backward()
        dist.destroy_process_group()
    """
    shown = thinwire("run", "-n", 2, "--compress", "fp16", script(source)).stderr
    assert re.search(r"3 steps sent 395 kB a rank, 33\.9× fewer", shown), shown
    assert "warning" not in shown
