"""A hang names who waits for whom, and work is never taken for one."""

import re
from pathlib import Path

import pytest

from support.commands import THINWIRE, eventually, finish, script, started, thinwire
from support.jobs import PLAIN, diagnosis_in, fails, job

pytestmark = pytest.mark.usefixtures("workdir")

SOON = ("--hang-timeout", "2")


def test_a_blocked_loader_worker():
    source = """
        class Clips(torch.utils.data.Dataset):
            def __len__(self):
                return 8

            def __getitem__(self, index):
                if rank == 2 and index == 3:
                    os.mkfifo("clip")
                    open("clip").read()
                return index

        for _ in torch.utils.data.DataLoader(Clips(), num_workers=2):
            dist.all_reduce(torch.ones(5))
    """
    verdict, shown = fails(source, *SOON, ranks=3)
    assert verdict == ("rank-stalled", 2)
    assert "ranks 0, 1  waiting in all_reduce #4 (5), at train.py:17" in shown
    assert "rank 2      finished #3, never entered #4" in shown
    assert "its loader worker 1 (pid" in shown
    assert 'train.py:13 in __getitem__\n      open("clip").read()' in shown
    assert "loader worker 0" not in shown
    assert len(shown.splitlines()) <= 24
    assert Path("run/attempt-0/stacks.txt").read_text().count("== rank") == 9


@pytest.mark.parametrize(
    ("stall", "condition"),
    [
        ("ctypes.PyDLL(None).sleep(99)", "it holds the GIL"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "it is stopped"),
        ("while True: pass", "it spins in a loop that changes nothing"),
    ],
    ids=["GIL", "stopped", "spinning"],
)
def test_a_rank_that_cannot_answer(stall, condition):
    # A process that is not dumpable cannot be traced by its own user.
    forbid_ptrace = "import ctypes; getattr(ctypes.CDLL(None), 'prctl', max)(4, 0, 0, 0, 0)"
    verdict, shown = fails(f"{forbid_ptrace}\nif rank == 1:\n    {stall}\ndist.barrier()", *SOON)
    assert verdict == ("rank-stalled", 1)
    assert condition in shown
    assert "rank 0  waiting in barrier #1" in shown
    assert condition == "it is stopped" or f"train.py:7 in <module>\n      {stall}" in shown


@pytest.mark.parametrize(
    ("stall", "report"),
    [
        ("time.sleep(99)", "0, 2  waiting in all_to_all .*\n  rank 1 +is in no collective\n"),
        ("dist.isend = lambda *_, **__: time.sleep(99)", "0, 2  waiting in thinwire's exchange"),
    ],
    ids=["before", "within"],
)
def test_a_rank_that_stalls_at_a_large_exchange(stall, report):
    source = f"""
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(400, 400))
        for step in range(9):
            if (rank, step) == (1, 5):
                {stall}
            model(torch.ones(400)).sum().backward()
    """
    verdict, shown = fails(source, *SOON, "--compress", "dense", ranks=3)
    assert verdict == ("rank-stalled", 1)
    assert re.search(report, shown), shown


def test_a_rank_that_polls_the_store_for_another_is_not_blamed_and_steps_are_named():
    source = """
        import thinwire
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3 + 2 * rank):
            optimizer.step()
        time.sleep(99 * rank)
        thinwire.compress(model, "int8", optimizer=optimizer)
    """
    verdict, shown = fails(source, *SOON)
    assert verdict == ("rank-stalled", 1)
    assert "rank 0  waiting in thinwire.compress, at train.py:12, after step 3\n" in shown
    assert re.search(r"rank 1  finished #.*, after step 5\n", shown), shown


def test_ranks_in_different_collectives():
    source = "dist.barrier() if rank == 1 else dist.broadcast(torch.ones(3), src=1)"
    verdict, shown = fails(source, *SOON, ranks=3)
    assert verdict == ("collective-mismatch", 1)
    assert "ranks 0, 2  waiting in broadcast #1 (3)" in shown
    assert "rank 1      waiting in barrier #1" in shown


def test_a_barrier_in_finally_and_a_chatty_thread_hide_nothing():
    source = """
        import threading
        def chatter():
            while True:
                print("monitor", time.sleep(0.5))
        threading.Thread(target=chatter, daemon=True).start()
        try:
            torch.nn.Embedding(2, 2)(torch.tensor(5 * rank))
            dist.broadcast(torch.ones(3), src=1)
        finally:
            dist.barrier()
    """
    assert fails(source, *SOON)[0] == ("index-out-of-range", 1)


def test_story_1_an_import_that_spins_in_native_code():
    script("import re\nre.match('(a*)*b', 'a' * 99)", "runtime.py")
    verdict, shown = fails("import runtime", *SOON, prelude=PLAIN, ranks=1)
    assert verdict == ("import-hang", 0)
    assert "runtime.py:2 in <module>" in shown


def test_a_torch_that_hangs_the_launcher_itself(workdir):
    (workdir / "broken").mkdir()
    script("import re\nre.match('(a*)*b', 'a' * 99)", "broken/torch.py")
    verdict, shown = fails("", *SOON, status=-9, PYTHONPATH="broken")
    assert verdict[0] == "import-hang"
    assert "torch.py:2 in <module>" in shown


def test_by_default_a_hang_is_reported_and_the_job_goes_on():
    source = job(
        (
            "while not os.path.exists('go'):\n    time.sleep(0.1)\n"
            "for _ in range(20): print(time.sleep(0.05))"
        ),
        PLAIN,
    )
    with started(*THINWIRE, "run", "--run-dir", "run", "--hang-warning", "1", source) as launcher:
        eventually(Path("run/diagnosis.json").exists)
        assert diagnosis_in()["cause"] == "rank-stalled"
        Path("go").touch()
        shown = finish(launcher).stderr
    assert shown.count("The job goes on. --hang-timeout SECONDS would end it.") == 1
    assert "making progress again" in shown
    assert not Path("run/diagnosis.json").exists()


def test_slow_starts_long_evaluation_and_slow_helpers_are_not_hangs():
    source = """
        import subprocess
        def for_a_while(work):
            until = time.monotonic() + 3.5
            while rank == 0 and time.monotonic() < until:
                work()
            dist.barrier()

        matrix = torch.ones(500, 500)
        for_a_while(lambda: matrix @ matrix)
        for_a_while(lambda: print("loading", time.sleep(0.5)))
        spin = "import time\\nwhile time.process_time() < 3: time.time()"
        for_a_while(lambda: subprocess.run([sys.executable, "-c", spin]) and time.sleep(0.5))
    """
    assert "no progress" not in thinwire("run", "-n", "2", *SOON, job(source)).stderr


def test_a_long_wait_that_ends_as_a_rank_exits_is_no_failure():
    source = """
        until = time.monotonic() + 5
        while rank == 0 and time.monotonic() < until:
            print("saving", time.sleep(0.5))
        dist.barrier()
        time.sleep(rank)
        os._exit(0)  # Before the other rank's next heartbeat says that it waits no longer.
    """
    assert thinwire("run", "-n", "2", "--hang-timeout", "4", job(source)).stderr == ""
