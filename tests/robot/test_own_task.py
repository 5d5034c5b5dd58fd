"""A run keeps to its task, keeps the task's secrets, and waits for it."""

import contextlib
import shutil
from pathlib import Path

import pytest

from support.commands import ROOT, eventually, script
from support.robots import QUICK, REACH, to_the_end
from thinwire.recipes.robot import protocol, sampler_pool
from thinwire.recipes.robot.environment import Environment
from thinwire.recipes.robot.options import SamplerOptions
from thinwire.recipes.robot.stores.opening import open_store
from thinwire.recipes.robot.task_files import task_files_of

pytestmark = pytest.mark.usefixtures("workdir")

TASK = """
    import gymnasium
    from support.robots import Reach
    gymnasium.register("Mine-v0", lambda api_key: Reach(), max_episode_steps=10)
    """


def test_an_edited_task_is_another_and_its_secret_is_stored_nowhere():
    flags = ["--env", "mine:Mine-v0", "--env-options", "api_key=a1b2c3d4", *QUICK]
    flags += ["--run-dir", "run", "--max-updates", "5"]
    script(TASK, "mine.py")
    assert "a1b2c3d4" not in to_the_end("train", *flags)
    model = Path("run/model.safetensors").read_bytes()
    assert Path("run").stat().st_mode & 0o077 == 0
    assert Path("run/.gitignore").exists()
    files = [file for file in Path("run").rglob("*") if file.is_file()]
    assert not [file for file in files if b"a1b2c3d4" in file.read_bytes()]

    script(TASK.replace("=10", "=20"), "mine.py")
    assert "run holds a run on other data" in to_the_end("trainer", *flags, status=2)
    shutil.rmtree("run/step-00000005")
    to_the_end("trainer", *flags)
    assert Path("run/previous-1/model.safetensors").read_bytes() == model


def test_a_tasks_sources_are_found_without_running_them():
    Path("arms").mkdir()
    for name in ("arms/__init__.py", "arms/grip.py", "scene.xml"):
        script("raise SystemExit", name)
    found = task_files_of(
        Environment("arms.grip:A-v0", {"scene": "scene.xml", "mode": "x", "n": 1})
    )
    assert [each.name for each in found] == ["grip.py", "scene.xml"]
    assert not task_files_of(Environment("absent.grip:A-v0", {}))


def test_a_slow_sampler_is_reported_and_left_to_finish(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "tests")
    for limit in ("_REPORT_SECONDS", "_START_SECONDS"):
        monkeypatch.setattr(sampler_pool, limit, 0.05)
    options = SamplerOptions(env=REACH, env_options=("fault=slow",))
    status = protocol.Status(run="r", trainer="t", environment=options.environment(), queue_size=4)
    with (
        contextlib.closing(open_store(options)) as store,
        contextlib.closing(sampler_pool.SamplerPool(options)) as samplers,
    ):
        protocol.write_status(store, status)
        eventually(lambda: samplers.poll() and len(store.waiting()) == 4)
        assert len({name.partition("-")[0] for name in store.waiting()}) == 1
    assert "sampler 1 has taken no step for 0.05 s" in capsys.readouterr().err
    assert "in _misbehave" in Path("runs/robot/samplers/sampler-1.log").read_text()
    assert len(Path("simulators").read_text().split()) == 1
