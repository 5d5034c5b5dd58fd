"""`--compress` on a script that has no DDP."""

import re

import pytest

from support.commands import script, thinwire

pytestmark = pytest.mark.usefixtures("workdir")

SOURCE = """\
import torch, torch.distributed as dist
from torch import nn
def average(module):
    for p in module.parameters(): dist.all_reduce(p.grad); p.grad /= dist.get_world_size()
def main():
    torch.manual_seed(0)
    body, head = nn.Linear(64, 64), nn.Linear(64, 4)
    opts = [torch.optim.SGD(body.parameters(), lr=0.1), torch.optim.SGD(head.parameters(), lr=0.1)]
    torch.manual_seed(dist.get_rank())
    # setup ends
    for step in range(12):
        loss = head(body(torch.randn(8, 64))).square().mean()
        loss.backward()
        dist.all_reduce(loss.detach())
        average(body), average(head)
        for each in opts: each.step(); each.zero_grad()
    print("weights", body.weight.abs().sum().item(), head.weight.abs().sum().item())
dist.init_process_group("gloo"); main(); dist.destroy_process_group()
"""


def test_it_is_told_what_to_change_and_then_trains_the_same_model():
    told = thinwire("run", "-n", "2", "--compress", "dense", script(SOURCE))
    assert told.stderr.count("NO EFFECT") == 1, told.stderr
    assert "all-reduces by hand, at train.py:4 from train.py:15." in told.stderr
    (addition,) = re.findall(r"import thinwire; .*", told.stderr)
    assert "thinwire.compress(body, 'dense', optimizer=opts[0])" in addition
    removed = [int(number) for number in re.findall(r" train\.py:(\d+): ", told.stderr)]
    assert removed == [15]

    lines = SOURCE.replace("# setup ends", addition).splitlines()
    edited = "\n".join(line for number, line in enumerate(lines, 1) if number not in removed)
    done = thinwire("run", "-n", "2", "--compress", "int4", script(edited))
    assert "NO EFFECT" not in done.stderr
    assert "by hand" not in done.stderr
    assert "the script chooses dense for Linear, and that wins over --compress int4" in done.stderr
    assert done.stderr.count("Linear: 12 steps sent") == 2
    before, after = (re.findall(r"weights (.*)", each.stdout) for each in (told, done))
    assert before == after == [before[0]] * 2
