"""What the recipes are built from, as the writer of another trainer uses it."""

import ast
import copy
import importlib
import inspect
import os
import re
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

import thinwire
from support.commands import ROOT, run, script
from support.forked import Job, go_on_as
from thinwire import console, files

pytestmark = pytest.mark.usefixtures("workdir")

PUBLIC = {
    name: importlib.import_module(name)
    for name in ("thinwire", "thinwire.console", "thinwire.files", "thinwire.methods")
}


def unlisted_names(node):
    """lint-imports sees only modules, and not what is reached through a public one."""
    if isinstance(node, ast.ImportFrom) and node.module in PUBLIC:
        return {each.name for each in node.names} - {*PUBLIC[node.module].__all__}
    if isinstance(node, ast.Attribute):
        owner = ast.unparse(node.value)
        if module := PUBLIC.get(owner):
            return {node.attr} - {*module.__all__}
        is_private = re.fullmatch("_(?!_|replace|asdict|make|exit).*", node.attr)
        if is_private and owner != "self" and not owner.startswith("torch"):
            return {node.attr}
    return set()


def test_recipes_use_only_public_names():
    paths = [*(ROOT / "src/thinwire/recipes").rglob("*.py")]
    nodes = [(path.name, node) for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]
    assert len(paths) > 50
    assert not [(name, found) for name, node in nodes if (found := unlisted_names(node))]
    for line in ("thinwire.comm", "wire._engine", "from thinwire.files import locks"):
        assert unlisted_names(getattr(node := ast.parse(line).body[0], "value", node))


def test_public_names_have_docstrings():
    things = [getattr(module, name) for module in PUBLIC.values() for name in module.__all__]
    for kind in (thinwire.Job, thinwire.Metrics):
        things += [each for name, each in inspect.getmembers(kind) if not name.startswith("_")]
    assert not [each for each in things if not each.__doc__]


def test_what_comes_before_the_ranks_does_not_import_torch():
    names = "Launch, console, files, needs_launcher, relaunch, usable_cores"
    code = f"import sys; from thinwire import {names}; assert 'torch' not in sys.modules"
    run(sys.executable, "-c", code)


def test_the_guides_trainer_starts_its_ranks_and_resumes():
    guide = (ROOT / "docs/guides/own-trainer.md").read_text()
    command = [sys.executable, script(re.search("(?s)```python\n(.*?)```", guide)[1])]
    assert run(*command, "-n", "2", "--compress", "int8").stderr.count("from step 0 to") == 1
    assert "from step 100 to" in run(*command, "--compress", "int8", "--steps", "120").stderr
    header, *records = thinwire.Metrics.read("runs/line")
    assert header["settings"]["nproc_per_node"] == "2"
    assert [each["step"] for each in records] == [*range(10, 121, 10)]
    assert records[-1]["train/loss"] < records[0]["train/loss"] / 100


def test_a_trainers_own_flags_do_not_steer_the_launcher():
    trainer = script("""
        import dataclasses, sys, time, thinwire

        shadows = [name for name, each in vars(thinwire.Launch).items() if type(each) is property]
        flags = [(name, int, -1) for name in {"patience", *shadows}]
        kind = dataclasses.make_dataclass("Options", flags, bases=(thinwire.Launch,), frozen=True)
        (options := kind(nproc_per_node="2")).check()
        if thinwire.needs_launcher(options):
            sys.exit(thinwire.relaunch(options))
        time.sleep(1)
        print(options.patience)
    """)
    output = run(sys.executable, trainer)
    assert (output.stdout.split(), output.stderr) == (["-1", "-1"], "")


def exchange(rank):
    def fail():
        raise thinwire.UsageError("no room")

    job = thinwire.init()
    with pytest.raises(thinwire.UsageError, match="no room"):
        job.on_rank_0(fail)
    with pytest.raises(thinwire.UsageError, match="no room"):
        job.together(fail if rank else list)
    return job.gather({"rank": rank}), job.together(lambda: rank + 5), job.on_rank_0(Path)


def test_exchanges_between_ranks():
    everyone = [{"rank": 0}, {"rank": 1}], [5, 6]
    assert Job(2, exchange).results == [(*everyone, Path()), (*everyone, None)]


def trade_places(rank):
    job = thinwire.init()
    dist.barrier()
    go_on_as([1, 0])
    return job.rank, job.gather(rank), copy.deepcopy(job)


def test_a_job_follows_its_membership_and_can_be_pickled():
    for rank, (own, gathered, pickled) in enumerate(Job(2, trade_places).results):
        assert (own, gathered, pickled.rank, pickled.world_size) == (1 - rank, [1, 0], own, 2)


def map_with_a_job(_):
    job = thinwire.init()
    return list(thinwire.cached_map(lambda item: job.world_size + item, [0, 1], "cache"))


def test_a_cached_function_may_hold_the_job():
    assert Job(1, map_with_a_job).results == [[1, 2]]


def start_afresh(_, restarts):
    os.environ["SLURM_RESTART_COUNT"] = str(restarts)
    thinwire.start_afresh("run", ["*.pt", "own.pt"])
    return thinwire.init().restarts


def test_starting_afresh_moves_the_run_unless_it_is_a_restart():
    Path("run/step-00000007").mkdir(parents=True)
    for name in ("own.pt", "notes.txt"):
        Path("run", name).touch()
    for _ in range(2):
        thinwire.record_bad_samples("run", {"a.png": "it is empty"})
    assert len(Path("run/bad-samples.jsonl").read_text().splitlines()) == 1
    assert Job(2, start_afresh, 1).results == [1, 1]
    assert not Path("run/previous-1").exists()
    assert Job(2, start_afresh, 0).results == [0, 0]
    moved = {path.name for path in Path("run/previous-1").iterdir()}
    assert moved == {"step-00000007", "own.pt", "bad-samples.jsonl"}
    assert not Path("run/previous-2").exists()


def test_a_file_is_replaced_whole_or_not_at_all():
    with files.replacing("file", durable=True) as partial:
        partial.write_text("old")
    with pytest.raises(TypeError), files.replacing("file") as partial:
        partial.write_text(None)
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("file", "old")]


def test_progress_in_a_log_is_plain_lines(monkeypatch, capsys):
    monkeypatch.setattr("thinwire.basics.progress_bar._SECONDS_BETWEEN_PLAIN_LINES", -1)
    with console.progress_bar("reading", 2000, done=1000) as advance:
        advance(1)
        advance(2, "[b]\x1b")
    lines = ["thinwire: reading: 1,001 of 2,000", "thinwire: [b]\\x1b: 1,003 of 2,000"]
    assert capsys.readouterr().err.splitlines() == lines
