"""An episode's way from a sampler to a batch."""

import contextlib
import dataclasses
import json
import os
import pickle
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.robots import RedisServer, episode, name, new_replay, reopened
from thinwire import ThinwireError, UsageError
from thinwire.recipes.robot.environment import Environment
from thinwire.recipes.robot.options import CommonOptions
from thinwire.recipes.robot.packets import pack
from thinwire.recipes.robot.protocol import Publisher
from thinwire.recipes.robot.receiver import Receiver
from thinwire.recipes.robot.replay import Index, Replay
from thinwire.recipes.robot.spaces import Spaces
from thinwire.recipes.robot.stores.address import PASSWORD_VARIABLE, without_password
from thinwire.recipes.robot.stores.opening import check_store, open_store
from thinwire.recipes.robot.stores.store import Unreachable

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.fixture(params=["sqlite", "redis"])
def store(request, workdir):
    with contextlib.ExitStack() as stack:
        server = request.param == "redis" and stack.enter_context(contextlib.closing(RedisServer()))
        yield stack.enter_context(
            contextlib.closing(open_store(CommonOptions(db=server.url if server else None)))
        )


def take(store, replay, wanted=1000, machine=0, machines=1):
    Receiver(store, replay, Path(), machine, machines).take(wanted, arrived := [])
    return [int(each.observations["vector"][0, 0]) for each in arrived]


def send(store, *numbers, sampler="a"):
    return [store.offer(str(name(n, sampler)), episode(n).pack("t"), 50) for n in numbers]


class Planted:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(st.integers(1, 30), st.booleans()), min_size=1, max_size=6),
    st.integers(1, 5),
)
def test_n_step_returns_stay_within_their_episode_as_the_ring_turns(episodes, n_step):
    replay, frames = new_replay(capacity=20), []
    for number, (steps, is_terminal) in enumerate(episodes):
        replay.add({name(number): episode(number, steps, is_terminal=is_terminal)})
        frames += [(number, step) for step in range(steps + 1)]
    batch = reopened().sample(400, n_step, 0.5, np.random.default_rng(0))
    starts = {(n, step) for n, step in frames[-20:] if step < episodes[n][0]}
    assert set(map(tuple, batch.before["vector"].tolist())) == starts
    for row, (number, step) in enumerate(batch.before["vector"].astype(int)):
        steps, is_terminal = episodes[number]
        end = min(step + n_step, steps)
        assert batch.after["vector"][row].tolist() == [number, end]
        assert batch.actions[row] == pytest.approx(step / steps)
        assert batch.returns[row] == sum(t * 0.5 ** (t - step) for t in range(step, end))
        assert batch.discounts[row] == (0 if is_terminal and end == steps else 0.5 ** (end - step))


def test_each_frame_is_stored_once():
    spaces = Spaces(vector=0, image=(1, 240, 320), actions=3)
    Replay.create(Path("replay"), Index(run="t", task="t", spaces=spaces, capacity=100))
    assert Path("replay/slots.bin").stat().st_size < 1.001 * 100 * 240 * 320


def test_a_failure_in_mid_write_leaves_only_whole_transitions(monkeypatch):
    (replay := new_replay(capacity=10)).add({name(0): episode(0, 4), name(1): episode(1, 4)})
    write = Replay._write

    def write_and_fail(*arguments):
        write(*arguments)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Replay, "_write", write_and_fail)
    with pytest.raises(ThinwireError, match="No space left on device"):
        replay.add({name(2): episode(2, 2)})
    batch = reopened().sample(100, 1, 0.9, np.random.default_rng(0))
    assert set(batch.before["vector"][:, 0]) == set(batch.after["vector"][:, 0]) == {0, 1}
    assert not reopened().has(name(2))


def test_the_queue_is_bounded_and_an_offer_may_be_repeated(store):
    assert [store.offer(key, b"x", 2) for key in ("a", "a", "b", "c", "b")] == [1, 1, 1, 0, 1]
    assert sorted(store.waiting()) == ["a", "b"]
    store.remove(["a"])
    assert store.offer("c", large := os.urandom(300_000), 2)
    assert (store.episode("c"), store.episode("a"), store.read("nothing")) == (large, None, None)


def test_an_episode_counts_once_however_often_it_comes(store):
    send(store, 10, 9, 2)
    assert take(store, new_replay(), wanted=4) == [2, 9]
    send(store, 2, 9)  # As when an answer, or the removal, was lost.
    send(store, 0, sampler="b")
    assert sorted(take(store, reopened())) == [0, 10]
    assert (reopened().index.episodes, store.waiting()) == (4, [])


def test_machines_share_the_episodes_out(store):
    send(store, *range(12))
    shares = [take(store, new_replay(folder=f"replay{n}"), machine=n, machines=2) for n in (0, 1)]
    assert all(shares)
    assert sorted(shares[0] + shares[1]) == list(range(12))


def test_a_machine_that_goes_on_alone_takes_what_the_other_left(store):
    send(store, *range(12))
    own = take(store, new_replay(), machine=0, machines=2)
    assert sorted(own + take(store, reopened())) == list(range(12))


def test_an_earlier_runs_episodes_are_dropped(store):
    store.offer(str(name(0)), episode(0).pack("earlier"), 50)
    assert (take(store, new_replay()), store.waiting()) == ([], [])
    assert not Path("set-aside").exists()


def test_malformed_episodes_are_set_aside_with_their_reasons(store, capsys):
    def changed(**changes):
        return dataclasses.replace(episode(0), **changes).pack("t")

    bad = {
        "is not safetensors": pickle.dumps(Planted()),
        "it is cut short": changed()[:-3],
        "its run is None": pack({}),
        "it has format 3": pack({"format": 3}),
        "it has no vector": changed(observations={}),
        "its rewards at step 1 is not finite": changed(rewards=np.float32([0, np.inf, 0])),
        "its actions should be float32 of shape (3, 1)": changed(actions=np.zeros((2, 1), "f4")),
        "its actions are not from -1 to 1": changed(actions=np.full((3, 1), 2, "f4")),
        "its rewards should be float32 of shape (1,)": changed(rewards=np.zeros(0, "f4")),
    }
    for number, packet in enumerate(bad.values()):
        store.offer(str(name(number)), packet, 50)
    store.offer("../\x1b[2J", changed(), 50)
    send(store, 20)
    assert (take(store, new_replay()), store.waiting()) == ([20], [])
    listed = {
        e["name"]: e
        for e in map(json.loads, Path("set-aside/reasons.jsonl").read_text().splitlines())
    }
    for number, (reason, packet) in enumerate(bad.items()):
        assert reason in (entry := listed[str(name(number))])["reason"]
        assert Path("set-aside", entry["file"]).read_bytes() == packet
    assert len(listed) == len(bad) + 1
    assert "\x1b" not in capsys.readouterr().err
    assert not Path("unpickled").exists()


def test_the_newer_of_two_trainers_keeps_the_store(store):
    first, second = (Publisher(store, "t", Environment("t", {}), 4) for _ in range(2))
    first.post()
    second.post()
    with pytest.raises(ThinwireError, match="another trainer has started"):
        first.post()


def test_a_locked_or_damaged_sqlite_file():
    check_store(CommonOptions())
    with contextlib.closing(sqlite3.connect("runs/robot/store/store.sqlite")) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(Unreachable, match="is locked by another process"):
            open_store(CommonOptions()).write("a", b"")
    Path("other/store").mkdir(parents=True)
    Path("other/store/store.sqlite").write_text("x" * 999)
    with pytest.raises(ThinwireError, match="holds only episodes on their way"):
        check_store(CommonOptions(run_dir=Path("other")))


def test_a_redis_that_is_full_can_still_be_drained():
    with contextlib.closing(RedisServer()) as server:
        send(store := open_store(CommonOptions(db=server.url)), 0)
        server.client.config_set("maxmemory", 1)
        with pytest.raises(Unreachable, match="is full; raise its maxmemory"):
            send(store, 1)
        assert (take(store, new_replay()), store.waiting()) == ([0], [])


def test_a_redis_that_wants_a_password_or_forgets(monkeypatch):
    with contextlib.closing(RedisServer("sesame", is_durable=False)) as server:
        for password in ("", "wrong"):
            monkeypatch.setenv(PASSWORD_VARIABLE, password)
            with pytest.raises(UsageError, match="refuses the password, or wants one"):
                check_store(CommonOptions(db=server.url))
        monkeypatch.setenv(PASSWORD_VARIABLE, "sesame")
        assert "--appendonly yes" in check_store(CommonOptions(db=server.url))[0]


@pytest.mark.parametrize(
    ("given", "kept", "password"),
    [
        ("redis://:p%40ss@host:1/2", "redis://host:1/2", "p@ss"),
        ("--db=rediss://me:a@b/c#d@host", "--db=rediss://me@host", "a@b/c#d"),
        ("redis://secret@host", "redis://host", "secret"),
        ("redis://host:1?db=2&password=x", "redis://host:1?db=2", "x"),
        ("redis://host:1?password=p@ss", "redis://host:1", "p@ss"),
        ("url=http://bob:pw@camera", "url=http://bob:pw@camera", ""),
        ("redis://host:6379", "redis://host:6379", ""),
    ],
)
def test_a_password_leaves_the_arguments(given, kept, password, monkeypatch):
    monkeypatch.setenv(PASSWORD_VARIABLE, "")
    assert (without_password(given), os.environ[PASSWORD_VARIABLE]) == (kept, password)
