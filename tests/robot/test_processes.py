"""Whole runs, and what happens when a part of one fails."""

import contextlib
import json
import os
import socket
from pathlib import Path

import psutil
import pytest

from support.commands import eventually, in_process
from support.robots import QUICK, REACH, RedisServer, records, robot, to_the_end
from thinwire.bench.ranks import free_port
from thinwire.recipes.robot.replay import read_index

pytestmark = pytest.mark.usefixtures("workdir")

RUN = ["--env", REACH, "--run-dir", "run"]
LEARNING = [*RUN, *QUICK, "--gamma", "0", "--actor-lr", "3e-3", "--critic-lr", "1e-2"]


def evaluate(*flags):
    flags = ["run", "--env", REACH, "--episodes", "20", "--json", *flags]
    return json.loads(in_process("robot", "evaluate", *flags).stdout)


def buffer():
    return read_index(Path("run/replay/0"))


def trainer_under(process):
    return next(
        each for each in psutil.Process(process.pid).children() if "trainer" in each.cmdline()
    )


def restart(server, count, *outputs):
    """In mid-run, and once every process has named the outage."""
    earlier = len(records())
    eventually(lambda: len(records()) > earlier + 2)
    assert server.client.hlen("thinwire:robot:episodes") <= 6
    server.close()
    named = f"waiting for the database: Redis at 127.0.0.1:{server.port} is unreachable"
    eventually(lambda: all(output().count(named) >= count for output in outputs))
    server.start()
    episodes = buffer().episodes
    eventually(lambda: buffer().episodes > episodes + 20)


def test_it_learns_within_the_cap_and_only_samplers_simulate():
    flags = ["--samplers", "2", "--max-updates", "1000", "--max-updates-per-sample", "8"]
    with robot("train", *LEARNING, *flags) as (process, output):
        eventually(records)
        trainer, family = trainer_under(process), psutil.Process(process.pid).children()
        assert process.wait(200) == 0, output()
    simulating = set(map(int, Path("simulators").read_text().split()))
    assert len(simulating) == 2
    assert not simulating & {trainer.pid, process.pid}
    assert not psutil.wait_procs(family, 10)[1]
    assert all(each["step"] * 32 <= 8 * each["replay/transitions"] for each in records())
    assert {"trajectory/reward", "greedy/reward", "time/steps_per_second"} <= set().union(
        *records()
    )

    results = evaluate()
    assert results == evaluate()
    assert results["mean_return"] > -1.5
    assert results["success_rate"] > 0.7
    assert evaluate("--policy", "random")["mean_return"] < -5
    assert "is not trusted to name code" in in_process("robot", "evaluate", "run", status=2).stderr


@pytest.mark.parametrize(
    ("fault", "news", "logged"),
    [
        ("crash", "sampler 1 has died of SIGSEGV, and starts again", "in _misbehave"),
        ("hang", "sampler 1 has taken no step for 5 s, and starts again", "in _misbehave"),
        ("raise", "has raised AttributeError: 'NoneType' object has no", "in _misbehave"),
        ("nan", "is set aside (1 so far): its rewards at step 4 is not finite", ""),
    ],
)
def test_training_goes_on_past_a_samplers_fault(fault, news, logged):
    flags = ["--env-options", f"fault={fault}", "--sampler-timeout", "5", "--max-updates", "50"]
    assert news in to_the_end("train", *LEARNING, *flags)
    assert logged in Path("run/samplers/sampler-1.log").read_text()
    assert records()[-1]["step"] == 50


def test_a_sampler_that_always_fails_ends_the_run():
    output = to_the_end("train", *RUN, "--env-options", "fault=raise", "always=true", status=1)
    assert "It has failed 5 times without an episode; see run/samplers/sampler-1.log" in output


def test_a_killed_trainer_resumes_with_its_buffer_and_so_does_a_stopped_run():
    flags = [*LEARNING, "--save-every", "100"]
    with robot("train", *flags, "--fresh") as (process, output):
        eventually(Path("run/model.safetensors").exists)
        trainer_under(process).kill()
        held = buffer()
        eventually(lambda: "resuming from update" in output())
        assert buffer().transitions >= held.transitions
        assert "the trainer has died of SIGKILL (restart 1 of 3)" in output()
        process.terminate()
        assert process.wait(60) == 143
    done = max(int(each.name[5:]) for each in Path("run").glob("step-*"))
    assert f"saved step {done}" in output()
    again = to_the_end("train", *flags, "--max-updates", str(done + 60))
    assert f"resuming from update {done:,}" in again
    steps = [each["step"] for each in records()]
    assert steps == sorted(set(steps))
    assert not Path("run/previous-1").exists()

    assert "holds a run on" in to_the_end("train", "--run-dir", "run", status=2)
    to_the_end("train", *QUICK, "--run-dir", "run", "--max-updates", "5", "--fresh")
    assert read_index(Path("run/previous-1/replay/0")).task == REACH != buffer().task


def test_nothing_outlives_a_killed_supervisor():
    with robot("train", *LEARNING) as (process, _):
        eventually(records)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    eventually(lambda: not [p for p in family if p.is_running() and p.status() != "zombie"])
    assert int(max(Path("run").glob("step-*")).name[5:]) >= 50
    assert Path("run/model.safetensors").exists()


@pytest.mark.parametrize("method", ["int4", "thin"])
def test_two_ranks_with_compression(method):
    flags = ["-n", "2", "--compress", method, "--max-updates", "700", "--actor-delay", "2"]
    to_the_end("train", *LEARNING, *flags)
    assert records()[-1]["wire/ratio"] > 2
    assert evaluate()["mean_return"] > -2.5


def test_no_episode_is_lost_or_doubled_when_redis_restarts_and_no_log_has_the_password():
    with contextlib.closing(RedisServer("hunter2")) as server:
        meeting = ["--db", server.url.replace("://", "://:hunter2@")]
        samplers = ["--env", REACH, "--run-dir", "elsewhere", "--samplers", "2", *meeting]
        with robot("samplers", *samplers) as (pool, pools_output):
            eventually(lambda: "is waiting for a trainer to start on Redis" in pools_output())
            flags = [*LEARNING, *meeting, "--max-restarts", "1", "--queue-size", "6"]
            with robot("trainer", *flags) as (trainer, output):
                for outage in (1, 2):
                    restart(server, outage, output, pools_output)
                trainer.terminate()
                trainer.wait(60)
            eventually(lambda: "waiting for the trainer to take episodes" in pools_output())
            done = str(records()[-1]["step"] + 200)
            to_the_end("trainer", *LEARNING, *meeting, "--max-updates", done)
            assert pool.wait(60) == 0

    # A sampler goes on only once it is acknowledged, so a gap in its numbers would be a loss.
    assert len(buffer().latest) == 2
    assert buffer().episodes == sum(number + 1 for number in buffer().latest.values())
    assert buffer().end == 11 * buffer().episodes
    files = [file for file in Path().rglob("*") if file.is_file()]
    assert not [file for file in files if b"hunter2" in file.read_bytes()]


def test_samplers_take_the_trainers_task_unless_it_names_code():
    with robot("trainer", "--env", "Pendulum-v1", *QUICK, "--max-updates", "10") as (
        trainer,
        output,
    ):
        eventually(lambda: "waiting for a sampler to make Pendulum-v1" in output())
        to_the_end("samplers")
        assert trainer.wait(60) == 0
    with robot("trainer", *RUN):
        assert "is not trusted to name code" in to_the_end("samplers", "--run-dir", "run", status=2)
    assert not Path("simulators").exists()


@pytest.mark.parametrize("action", ["train", "trainer", "samplers"])
def test_a_database_that_is_down_or_silent_is_named(action, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if action == "trainer" else free_port()
        done = in_process("robot", action, "--db", f"redis://:hunter2@127.0.0.1:{port}", status=1)
    assert f"Redis at 127.0.0.1:{port} is unreachable" in done.stderr
    assert "hunter2" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--db mongodb://localhost", "--db takes redis://"),
        ("--gamma 2", "--gamma must be from 0 to 1"),
        ("--samplers 0", "--samplers must be from 1"),
        ("--nnodes 2 --master-addr localhost", "needs --db redis://"),
        ("--env-options x", "takes KEY=VALUE"),
    ],
)
def test_wrong_calls(flags, message):
    assert message in in_process("robot", "train", *flags.split(), status=2).stderr
