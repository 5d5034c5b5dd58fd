"""A script's own save gets the time that it needs, until the user insists."""

import signal
import time
from pathlib import Path

import pytest

from support.commands import THINWIRE, eventually, finish, script, started
from support.jobs import PLAIN, job
from thinwire.bench.ranks import free_port
from thinwire.launch.monitoring.rank_monitor import RankMonitor
from thinwire.launch.processes.rank_links import RankLink
from thinwire.launch.supervision.shutdown import RemainingProcesses
from thinwire.worker.rank_folder import RankFolder

pytestmark = pytest.mark.usefixtures("workdir")

SAVES_UNTIL_TOLD = """
    def save(number, _):
        with open(f"signals-{rank}", "a") as file:
            print(signal.Signals(number).name, file=file)
        while rank == 0 and not os.path.exists("enough"):
            with open("last.pt", "a") as file:
                file.write("x")
            time.sleep(0.05)
        open(f"saved-{rank}", "w")
        sys.exit(1)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, save)
    open(f"ready-{rank}", "w")
    time.sleep(100)
"""


def await_writes(count):
    """Each takes 0.05 s or more."""
    eventually(lambda: Path("last.pt").exists() and Path("last.pt").stat().st_size >= count)


def test_ctrl_c_on_each_machine_lets_a_rank_on_one_finish_its_save():
    flags = ["--nnodes=2", f"--rdzv-endpoint=localhost:{free_port()}"]
    source = job(SAVES_UNTIL_TOLD, PLAIN)
    with (
        started(*THINWIRE, "run", *flags, "--node-rank=0", source) as first,
        started(*THINWIRE, "run", *flags, "--node-rank=1", source) as second,
    ):
        eventually(lambda: len(list(Path().glob("ready-*"))) == 2)
        second.send_signal(signal.SIGINT)
        await_writes(20)
        first.send_signal(signal.SIGINT)
        await_writes(110)
        Path("enough").touch()
        assert "waiting for rank 0 to finish after SIGINT" in finish(first, 130).stderr
        assert "waiting for the other machines" in finish(second, 130).stderr
    assert Path("saved-0").exists()
    assert Path("signals-0").read_text() == "SIGINT\n"


def test_a_save_outlives_its_shell_an_echo_and_a_closed_pipe_but_not_a_later_ctrl_c():
    shell = script(f"{THINWIRE[0]} {job(SAVES_UNTIL_TOLD, PLAIN)}; true", "train.sh")
    with started(*THINWIRE, "run", "--no-python", "sh", shell) as launcher:
        eventually(Path("ready-0").exists)
        launcher.stderr.close()
        launcher.send_signal(signal.SIGTERM)
        await_writes(2)
        launcher.send_signal(signal.SIGTERM)
        await_writes(40)
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(60) == 143
    assert Path("signals-0").read_text() == "SIGTERM\n"
    assert not Path("saved-0").exists()


def test_patience_runs_out_only_for_a_rank_that_does_no_work(workdir):
    class Silent:
        size = 0

    writer = "import time\nwhile True: open('file', 'w').write('x'); time.sleep(0.01)"
    with started("sleep", 100) as idle, started(THINWIRE[0], "-c", writer) as busy:
        eventually(Path("file").exists)
        monitors = [
            RankMonitor(rank, process, RankLink(RankFolder(workdir)), Silent, 1.0)
            for rank, process in enumerate([idle, busy])
        ]
        remaining = RemainingProcesses(monitors, 0.5, 0.5)
        assert remaining.at_work(afresh=False) == "ranks 0, 1"
        eventually(lambda: time.sleep(0.2) or remaining.at_work(afresh=False) == "rank 1")
