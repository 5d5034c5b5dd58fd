"""A comparison keeps a run for as long as all that it read is the same, and no longer."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import THINWIRE, hosts_or_skip, in_process, run, script, small_disk_or_skip
from support.comparing import OUT, rows, runs_made
from thinwire.bench.compare.inputs.record import Inputs
from thinwire.bench.compare.workloads import Recipe, Script
from thinwire.launch.in_rank import bootstrap, measuring

pytestmark = pytest.mark.usefixtures("workdir")


def write(name, text):
    """With the size and the time that it had, where the text is as long."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    os.utime(name, (1, 1))


def opened(*arguments):
    (OUT / "runs").mkdir(parents=True, exist_ok=True)
    workload = Script([], arguments, Path())
    return Inputs(OUT, 0, workload)


def trace(inputs, source):
    """Run it as a rank would be, but without the seconds that torch takes."""
    path = os.pathsep.join([bootstrap.environment_for_ranks(None)["PYTHONPATH"], "site-packages"])
    variables = {"PYTHONPATH": path, measuring.TRACE_VARIABLE: str(inputs.trace.absolute())}
    if not Path("train.py").exists():
        script(f"import os, subprocess; from pathlib import Path\n{source}")
    run(sys.executable, "-B", "train.py", **variables)


def finish_run(inputs, source, name="first"):
    trace(inputs, source)
    (OUT / "runs" / name).mkdir()
    inputs.note_run(OUT / "runs" / name)


def change():
    return opened().changes["first"]


# The script, the file that changes, and the script's arguments.
READERS = {
    "module": ("import net.layers", "net/layers.py"),
    "optional module": ("try: import extra\nexcept ImportError: pass", "extra.py"),
    "library": ("import shout", "site-packages/shout/more.py"),
    "data": ("Path('D/X'.lower()).read_text()", "d/x"),
    "absent": ("os.path.exists('NEW'.lower())", "new"),
    "listing": ("list(Path('d').glob('*'))", "d/new"),
    "many files": ("[each.read_text() for each in Path('many').iterdir()]", "many/7"),
    "another Python": (
        "import sys; subprocess.run([sys.executable, '-Bc', 'import net.layers'])",
        "net/layers.py",
    ),
    "another program": ("os.system('cat < D/X'.lower())", "d/x"),
    "after moving": ("os.chdir('d'); open('X'.lower())", "d/x"),
    "compiled reader": ("def load(name): import av; av.open(f'd/{name}')", "d/x"),
    "named in a config": ("open('config.yaml')", "d/x"),
    "argument": ("", "d/x", "--weights=d/x"),
    "read and rewritten": ("Path('d/x').write_text(Path('d/x').read_text())", "d/x"),
    "made if absent": ("os.path.exists('d/y') or open('d/y', 'w')", "d/y"),
}


@pytest.mark.parametrize("case", READERS.values(), ids=READERS)
def test_whatever_a_script_reads_counts(case):
    source, file, *arguments = case
    many = [f"many/{number}" for number in range(250 * ("many" in source))]
    for name in ("net/layers.py", "site-packages/shout/__init__.py", "d/x", *many):
        write(name, "1")
    write("config.yaml", "weights: d/x")
    finish_run(opened(*arguments), source)
    write("notes.txt", "It never reads this.")
    assert change() is None
    write(file.lstrip(""), "2")
    assert change()


def test_only_variables_that_can_matter_count(monkeypatch):
    finish_run(opened(), "os.getenv('WIDTH')")
    for name, counts in [("EDITOR", False), ("WIDTH", True), ("MKL_CBWR", True)]:
        with monkeypatch.context() as patch:
            patch.setenv(name, "another")
            assert bool(change()) == counts


WRITER = """
os.listdir()
os.makedirs("out", exist_ok=True)
history = Path("history").read_text() if os.path.exists("history") else ""
Path("history").write_text(history + "x")
Path(f"result-{len(history)}").touch()
os.system("date +%N > out/unseen")
open("out/unseen").read()
"""


def test_what_runs_write_themselves_does_not_count_even_if_one_is_interrupted():
    inputs = opened()
    finish_run(inputs, WRITER)
    finish_run(inputs, WRITER, "second")
    assert inputs.edited() is None
    trace(inputs, WRITER)
    os.utime(inputs.trace)
    assert opened().changes == {"first": None, "second": None}
    trace(opened(), WRITER)
    os.utime(inputs.trace)
    while Path("history").stat().st_ctime_ns <= inputs.trace.stat().st_ctime_ns:
        write("history", "edited")
    assert change()


def test_an_edit_during_a_later_run_is_noticed():
    write("data", "1")
    inputs = opened()
    source = "open('data').read()"
    finish_run(inputs, source)
    write("data", "2")
    finish_run(inputs, source, "second")
    assert inputs.edited() == "the file data"


def test_a_recipes_data_counts_where_it_is_too_large_to_hash():
    write("clips/deep/a.mp4", "1")
    (OUT / "runs").mkdir(parents=True)
    finish_run(Inputs(OUT, 0, Recipe("caption", ["clips"])), "")
    assert change() is None
    write("clips/deep/a.mp4", "2")
    assert "clips" in change()


TRAIN = """
import time, torch, thinwire, model

thinwire.init()
ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(ddp.parameters(), 0.1)
for _ in range(2):
    (0 * ddp(torch.ones(1)).sum() + model.LOSS).backward()
    time.sleep(1)
    optimizer.step()
"""


def test_an_edited_model_is_trained_again_and_no_earlier_run_is_lost(monkeypatch):
    stored = Path(__file__).with_name("stored")
    shutil.copytree(stored, OUT / "runs")  # Of format 1, when the loss was 7.
    monkeypatch.setenv("HUB_TOKEN", secret := "correct-horse")
    script(TRAIN.lstrip())
    command = ["compare", "--methods", "dense", "train.py"]
    for loss, made in [(3, 1), (4.5, 1), (3, 0)]:
        script(f"LOSS = {loss}; import os; print(os.environ['HUB_TOKEN'])", "model.py")
        with hosts_or_skip(2):
            assert len(runs_made(in_process(*command))) == made
        assert float(rows("runs.csv")[0]["score"]) == loss
    (old,) = stored.glob("*/result.json")
    assert (OUT / "runs" / old.relative_to(stored)).read_bytes() == old.read_bytes()
    # That run had no launcher. The agents' messages would add several times its bytes.
    unsupervised = json.loads(old.read_text())["outcome"]["curve"][-1][2]
    assert float(rows("runs.csv")[0]["bytes"]) < 2 * unsupervised
    assert not any(secret in path.read_text() for path in OUT.rglob("*") if path.is_file())
    assert stat.S_IMODE(OUT.stat().st_mode) == 0o700
    subprocess.run(["git", "init", "-q"], check=True)
    assert "runs" not in subprocess.check_output(["git", "status", "-suall"], text=True)


ON_LOOPBACK = """
import os, psutil, torch

torch.distributed.init_process_group("gloo")
ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
if os.path.exists("last.pt"):
    ddp.load_state_dict(torch.load("last.pt"))
ddp(torch.ones(1)).sum().backward()
torch.optim.SGD(ddp.parameters(), 0.1).step()
if torch.distributed.get_rank() == 0:
    torch.save(ddp.state_dict(), "last.pt")
for process in psutil.Process(), psutil.Process().parent().parent():
    for each in process.net_connections():
        if each.status == "LISTEN":
            print("listens on", each.laddr.ip)
"""


def test_ranks_stay_on_loopback_and_none_starts_from_an_earlier_runs_model(workdir, monkeypatch):
    Path(script("#!/bin/sh\nexit 1", "unshare")).chmod(0o755)
    monkeypatch.setenv("PATH", str(workdir), prepend=":")
    in_process("compare", "--methods", "dense", "bf16", script(ON_LOOPBACK), status=1)
    first, second = rows("runs.csv")
    assert (first["status"], second["status"]) == ("finished", "failed")
    assert "it loaded last.pt, in which an earlier run saved" in second["reason"]
    (log,) = OUT.glob("runs/dense-*/attempt-0/rank-0.log")
    lines = {line for line in log.read_text().splitlines() if line.startswith("listens")}
    assert lines == {"listens on 127.0.0.1"}


@pytest.mark.parametrize(
    "source",
    [
        "while True: print('x' * 999)",
        "import sys; open(sys.argv[1] + '/a', 'w').write('x' * 10**7)",
    ],
    ids=["log", "script"],
)
def test_a_full_disk_stops_it_and_is_named(source):
    Path("small").mkdir()
    command = ["compare", "--out", "small/out", script(source), "{dir}"]
    done = run(*small_disk_or_skip("small", "1m"), *THINWIRE, *command, status=1)
    assert "cannot write to the folder small/out: No space left on device" in done.stderr
    assert len(runs_made(done)) == 1
