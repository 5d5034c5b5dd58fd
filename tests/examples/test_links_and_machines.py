"""Whole jobs on hosts in network namespaces."""

import json
import re
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.commands import THINWIRE, eventually, finish, hosts_or_skip, script, started
from thinwire.bench import links

pytestmark = pytest.mark.usefixtures("workdir")

PRELUDE = """
    import json, os, time, psutil, torch, thinwire
    from torch.nn.parallel import DistributedDataParallel

    job = thinwire.init()

    def start(*spec):
        model = DistributedDataParallel(torch.nn.Linear(512, 512))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        return model, optimizer, thinwire.compress(model, *spec, optimizer=optimizer)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.randn(8, 512)).square().mean().backward()
        optimizer.step()

    def require_one_model(model):
        mine = model.module.weight.detach()
        torch.distributed.broadcast(first := mine.clone(), 0)
        assert torch.equal(first, mine)
"""


def launch(stack, hosts, ranks, name):
    flags = ["--nnodes", len(hosts), "--master-addr", hosts[0].address, "-n", ranks]
    return [stack.enter_context(started(*h.prefix, *THINWIRE, "run", *flags, name)) for h in hosts]


def test_two_machines_of_two_ranks_send_one_ranks_payload_over_each_link():
    name = script(
        PRELUDE
        + """
    def sent():
        torch.distributed.barrier()
        return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent

    found = {}
    for spec in ("int4", "thin"):
        for hierarchy in "10":
            os.environ["THINWIRE_HIERARCHY"] = hierarchy
            model, optimizer, wire = start(spec)
            before = sent()
            for _ in range(10):
                step(model, optimizer)
            found[spec + hierarchy] = sent() - before, wire.stats().bytes_sent
            with wire.synced():
                require_one_model(model)
    if job.rank == 0:
        print(json.dumps(found))
    """
    )
    with hosts_or_skip(2) as hosts, ExitStack() as stack:
        master, _ = map(finish, launch(stack, hosts, 2, name))
    found = json.loads(master.stdout.splitlines()[-1])
    for spec in ("int4", "thin"):
        (crossed, counted), (flat, _) = found[f"{spec}1"], found[f"{spec}0"]
        assert counted < crossed < 1.2 * counted + 10_000
        assert crossed < 0.6 * flat
    assert found["int41"][1] == pytest.approx(10 * 512 * 512 * 4.125 / 8, rel=0.02)


def test_auto_follows_a_link_that_slows_down_and_recovers():
    name = script(
        PRELUDE
        + """
    model, optimizer, wire = start()
    for wanted, least in (("dense", 22), ("lockstep", 5), ("dense", 5)):
        steps = 0
        while steps < least or wire.stats().method != wanted:
            time.sleep(0.3)  # Its computing. A dense exchange takes 0.56 s at 15 Mbit/s.
            step(model, optimizer)
            steps += 1
            # The control: through three reviews, the same job needs no lockstep on the fast link.
            assert least == 5 or wire.stats().method != "lockstep"
        with open(f"reached-{job.rank}", "a") as file:
            print(wanted, file=file)
    require_one_model(model)
    """
    )

    def reached(count):
        return Path("reached-0").exists() and len(Path("reached-0").read_text().split()) == count

    with hosts_or_skip(2, 10**11) as hosts, ExitStack() as stack:
        agents = launch(stack, hosts, 1, name)
        for count, rate in enumerate((15 * 10**6, None), 1):
            eventually(lambda count=count: reached(count), 100)
            links.reshape(hosts, rate)
        master, other = map(finish, agents)
    assert re.search(r"auto switches to lockstep\S+ at step \d+: .* Mbit/s", master.stderr)
    assert "auto switches to dense" in master.stderr
    assert "auto" not in other.stderr
