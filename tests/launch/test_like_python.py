"""Under supervision a script behaves as under `python`, and leaves nothing behind."""

import os
import pty
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from support.commands import THINWIRE, eventually, finish, started, thinwire
from support.jobs import PLAIN, diagnosis_in, job

pytestmark = pytest.mark.usefixtures("workdir")


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_launcher_and_it_listens_on_loopback_only(number):
    source = """
        import subprocess
        subprocess.Popen(["sh", "-c", "trap '' INT TERM; sleep 100"])
        subprocess.Popen(["sleep", "100"], start_new_session=True)
        for _ in range(30):
            print(time.sleep(0.05))
        open(f"ready-{rank}", "w")
        while True:
            print(time.sleep(0.05))
    """
    flags = ["-n", "2", "--run-dir", "run", "--hang-warning", "1"]
    with started(*THINWIRE, "run", *flags, job(source, PLAIN)) as launcher:
        eventually(lambda: len(list(Path().glob("ready-*"))) == 2)
        agent = psutil.Process(launcher.pid)
        children = agent.children(recursive=True)
        sockets = [each for process in (agent, *children) for each in process.net_connections()]
        folders = Path(
            next(p for p in children if "train.py" in p.cmdline()).environ()[
                "THINWIRE_RANK_FOLDERS"
            ]
        )
        launcher.send_signal(number)
        shown = launcher.communicate()[1]
    assert launcher.returncode == (-9 if number == signal.SIGKILL else 128 + number)
    assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]
    assert len(children) >= 7
    eventually(lambda: all(map(is_gone, children)) and not folders.exists())
    assert "Traceback" not in shown
    assert number == signal.SIGKILL or diagnosis_in()["cause"] == "killed-by-signal"


def test_spawn_threads_and_a_handled_exception():
    source = """
        import multiprocessing, threading

        def double(number):
            return 2 * number

        if __name__ == "__main__":
            assert threading.active_count() == 1
            sys.excepthook(ValueError, ValueError("survived"), None)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(double, [rank, 5]), __spec__, sys.stdin.read())
    """
    with open(os.devnull) as nothing:  # noqa: PTH123
        command = [*THINWIRE, "run", "-n", "2", job(source, PLAIN)]
        done = subprocess.run(command, stdin=nothing, capture_output=True, text=True, check=True)
    assert sorted(done.stdout.splitlines()) == ["[0, 10] None ", "[2, 10] None "]
    assert done.stderr == "ValueError: survived\n" * 2


def test_breakpoint_on_one_rank_at_a_terminal_is_not_a_hang():
    source = """
        answer = 6 * 7
        if rank == 1:
            breakpoint()
        dist.barrier()
        print("terminal:", sys.stdout.isatty(), sys.stderr.isatty())
    """
    screen, terminal = pty.openpty()
    command = [*THINWIRE, "run", "-n", "2", "--hang-timeout", "2", job(source)]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal) as launcher:
        os.close(terminal)

        def read_until(text):
            shown = b""
            while text not in shown:
                shown += os.read(screen, 4096)

        read_until(b"(Pdb) ")
        time.sleep(4)
        os.write(screen, b"p answer + 1000\n")
        read_until(b"1042")
        os.write(screen, b"c\n")
        read_until(b"terminal: True True")
    os.close(screen)
    assert launcher.returncode == 0


def test_output_is_whole_and_a_run_folder_is_never_written_over():
    # Rank 1 prints all its lines, and ends, while rank 0 is in the middle of one.
    source = """
        def await_file(name):
            while not os.path.exists(name):
                time.sleep(0.01)
            time.sleep(0.3)
        def touch(name):
            open(name, "w").close()

        if rank == 1:
            await_file("begun")
        for line in range(3000):
            print(rank, end=" ")
            if (rank, line) == (0, 5):
                touch("begun")
                await_file("printed")
            print(line, "x" * 50)
        touch("printed")
    """
    source = job(source, PLAIN)
    expected = [f"{rank} {line} {'x' * 50}" for rank in "01" for line in range(3000)]
    assert sorted(thinwire("run", "-n2", "--run-dir=run", source).stdout.splitlines()) == sorted(
        expected
    )
    assert (
        thinwire("run", "-n2", "--run-dir=run", "--redirects=0:1", source).stdout.splitlines()
        == expected[3000:]
    )
    for attempt in "01":
        assert Path(f"run/attempt-{attempt}/rank-0.log").read_text().splitlines() == expected[:3000]


def test_a_paused_reader_is_no_hang_and_a_background_child_lives_on():
    source = """
        import subprocess
        open("started", "w")
        for line in range(20_000):
            print("x" * 50)
        subprocess.Popen("sleep 1.5; echo uploaded", shell=True)
    """
    with started(*THINWIRE, "run", "--hang-timeout", "1.5", job(source, PLAIN)) as launcher:
        eventually(Path("started").exists)
        time.sleep(3.5)
        assert finish(launcher).stdout.splitlines() == ["x" * 50] * 20_000 + ["uploaded"]


def test_a_script_may_close_every_descriptor_and_open_its_own():
    source = """
        os.closerange(3, 256)
        files = [open(f"file-{number}", "w") for number in range(8)]
        started = time.monotonic()
        while time.monotonic() < started + 4:
            sum(range(1000))
        for file in files:
            file.write("kept")
        """
    thinwire("run", "--hang-timeout", 2, job(source, PLAIN))
    assert [path.read_text() for path in Path().glob("file-*")] == ["kept"] * 8


def test_a_rank_that_raises_just_after_a_long_wait_still_runs_its_exit_handlers():
    source = """
        import atexit, pathlib
        time.sleep(2.5 * rank)
        dist.barrier()
        if rank == 0:
            atexit.register(lambda: (time.sleep(1), pathlib.Path("saved").touch()))
            raise RuntimeError("no more data")
        time.sleep(99)
        """
    thinwire("run", "-n", 2, job(source), status=1)
    assert Path("saved").exists()
