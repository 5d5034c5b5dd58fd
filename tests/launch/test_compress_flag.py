"""`--compress` on scripts that know nothing of it."""

import re
import textwrap
from pathlib import Path

import pytest

from support.commands import script, thinwire

pytestmark = pytest.mark.usefixtures("workdir")

PRELUDE = """
import os, sys, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
class First(torch.nn.Linear): pass
class Second(torch.nn.Linear): pass

def train(model, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 64)).square().mean().backward()
        optimizer.step()
"""


def launch(spec, source, *flags, status=0):
    name = script(PRELUDE + textwrap.dedent(source) + "\ndist.destroy_process_group()")
    return thinwire("run", "-n", "2", "--compress", spec, *flags, name, status=status)


def test_it_finds_models_optimizers_and_scalers_built_at_any_time():
    done = launch(
        "dgc:density=0.01",
        """
        import copy, thinwire

        def result(wrap):
            torch.manual_seed(dist.get_rank())
            net = First(64, 64)
            model = DDP(net)
            loss = model(torch.randn(4, 64)).sum() if not wrap else None
            optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
            scaler = torch.amp.GradScaler("cpu", growth_interval=1)
            if wrap:
                thinwire.compress(model, "dgc:density=0.01", optimizer=optimizer, scaler=scaler)
                loss = model(torch.randn(4, 64)).sum()
            for _ in range(5):
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                loss = model(torch.randn(4, 64)).sum()
            return net.weight

        assert torch.equal(result(wrap=False), result(wrap=True))

        net = Second(64, 64)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        net.bias.requires_grad_(False)
        train(DDP(net), optimizer)
        model = torch.compile(DDP(net.requires_grad_()), backend="eager")
        with model.join():
            train(model, optimizer, steps=4 * (1 - dist.get_rank()))
        """,
    )
    assert re.findall(r"(\w+): (\d+) steps sent", done.stderr) == [("First", "5"), ("Second", "7")]
    assert "NO EFFECT on First: it already has a communication hook" in done.stderr


def test_a_refusal_keeps_its_status_if_the_ranks_cannot_finish_exiting():
    source = """
        import time
        class Stuck:
            __del__ = staticmethod(lambda sleep=time.sleep: sleep(999))
        model, stuck = DDP(First(64, 64)), Stuck()
        model(torch.ones(1, 64))
        model.register_comm_hook(None, print)
        """
    assert "adds a communication hook" in launch("int8", source, status=2).stderr


def test_closures_lone_passes_new_heads_and_a_model_outside_the_scaler():
    source = """
        def result(closure=False, scaler=None):
            torch.manual_seed(dist.get_rank())
            model = DDP(First(64, 64))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

            def backward():
                optimizer.zero_grad()
                model(torch.ones(4, 64)).square().mean().backward()

            for _ in range(5):
                if scaler:
                    scaler.scale(torch.ones((), requires_grad=True)).backward()
                optimizer.step(backward) if closure else (backward(), optimizer.step())
            return model.module.weight

        assert torch.equal(result(closure=True), plain := result())
        assert torch.equal(result(scaler=torch.amp.GradScaler("cpu", 3.0)), plain)

        net = torch.nn.Sequential(First(64, 64), Second(64, 10))
        for classes in (10, 5):
            net[1] = Second(64, classes)
            model = DDP(net)
            train(model, torch.optim.SGD(net.parameters(), lr=0.1), steps=2)

        model = DDP(Second(64, 64))
        if dist.get_rank() == 0:
            model(torch.ones(1, 64))
        dist.barrier()
        print("all is well", flush=True)
        model(torch.ones(1, 64))
        model.register_comm_hook(None, print)
        """
    done = launch("dgc:density=0.1", source, status=2)
    assert "all is well" in done.stdout
    assert "NO EFFECT" not in done.stderr
    assert "adds a communication hook to a model that --compress has taken over" in done.stderr


def test_a_restart_says_that_it_dropped_residuals():
    source = """
        model = DDP(First(64, 64))
        train(model, torch.optim.AdamW(model.parameters()))
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os._exit(3) if dist.get_rank() else __import__("time").sleep(100)
        """
    errors = launch("sign", source, "--max-restarts", "1").stderr
    assert "rank 1 exited with status 3" in errors
    assert "Starting again (restart 1 of 1)" in errors
    assert not list(Path().rglob("thinwire-runs/*/diagnosis.json"))
    assert len(list(Path().rglob("thinwire-runs/*/attempt-0/diagnosis.json"))) == 1
    assert errors.count("the restart DROPPED the residuals of First") == 1


def test_training_without_ddp_and_dgc_with_adam_are_both_reported():
    source = """
        net = First(64, 64)
        train(net, optimizer := torch.optim.Adam(net.parameters()))
        train(DDP(net), optimizer)
        """
    errors = launch("dgc", source, status=2).stderr
    assert errors.count("no DistributedDataParallel model has run") == 1
    assert errors.count("dgc works only with torch.optim.SGD, not Adam") == 1
    assert "Traceback" not in errors


def test_a_method_that_lets_weights_differ_warns_about_saving():
    done = launch(
        "thin",
        """
        model = DDP(First(64, 64))
        train(model, torch.optim.AdamW(model.parameters()), steps=6)
        """,
    )
    assert done.stderr.count("will evaluate and SAVE one rank's own weights") == 1
    assert float(re.search(r"([\d.]+)× fewer bytes", done.stderr)[1]) > 80


def test_an_optional_import_that_fails_does_not_turn_compression_off():
    source = """
        import sys
        sys.modules["lightning"] = sys.modules["pytorch_lightning"] = None
        try:
            import thinwire.adapters.lightning
        except Exception:
            assert "torch" in sys.modules
        import torch
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        model(torch.ones(1, 4)).sum().backward()
        torch.distributed.destroy_process_group()
        """
    assert "compressing Linear" in thinwire("run", "--compress", "fp16", script(source)).stderr
