"""A crash gets one diagnosis, of the rank and worker that failed first."""

import json
import re
from pathlib import Path

import pytest

from support.commands import in_process, script, thinwire
from support.jobs import PLAIN, diagnosis_in, fails
from thinwire.diagnose.doctor.machine import oom_kills
from thinwire.launch.monitoring.exit_cause import cause_of_exit
from thinwire.launch.monitoring.status import Status
from thinwire.launch.processes.rank_links import RankLink
from thinwire.worker.rank_folder import RankFolder

pytestmark = pytest.mark.usefixtures("workdir")

LOADER = """
    class Clips(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            if rank == 1 and index == 3:
                {fault}
            return index

    for _ in torch.utils.data.DataLoader(Clips(), num_workers=2):
        dist.barrier()
"""


def test_the_root_cause_is_shown_once_and_victims_get_a_line():
    source = """
        def step(labels):
            return torch.nn.functional.cross_entropy(torch.ones(1, 10), labels)

        for number in range(100):
            print("step", number)
            step(torch.tensor([12 if (rank, number) == (2, 5) else 0]))
            dist.all_reduce(torch.ones(1))
    """
    verdict, shown = fails(source, ranks=3)
    assert verdict == ("index-out-of-range", 2)
    assert "train.py:7 in step\n      return torch.nn.functional.cross_entropy" in shown
    diagnosis = shown.partition("error[")[2].splitlines()
    assert len([line for line in diagnosis if re.search("ranks? [01]", line)]) == 1
    assert len(shown.splitlines()) <= 22
    assert "Traceback" not in shown

    log = Path("run/attempt-0/rank-2.log").read_text()
    assert log.startswith(("step 0", "[Gloo]"))
    assert log.endswith("IndexError: Target 12 is out of bounds.\n")
    assert "step 5" in Path("run/attempt-0/rank-0.log").read_text()
    stored = diagnosis_in()
    assert set(stored["findings"][0]) == {"id", "severity", "summary", "evidence", "fix"}
    assert json.loads(in_process("explain", "run", "--json").stdout) == stored
    Path("run/diagnosis.json").unlink()
    from_logs = json.loads(in_process("explain", "run", "--json").stdout)
    assert (from_logs["cause"], from_logs["rank"]) == verdict


@pytest.mark.parametrize(
    ("fault", "cause", "seen"),
    [
        (
            "import io, PIL.Image; PIL.Image.open(io.BytesIO(b'junk'))",
            "corrupt-sample",
            "train.py:12 in __getitem__",
        ),
        ("import ctypes; ctypes.string_at(0)", "native-crash", "train.py:12 in __getitem__"),
        (
            "os.kill(os.getpid(), signal.SIGKILL)",
            "killed-by-signal" if oom_kills() is not None else "host-oom",
            "signal 9",
        ),
    ],
    ids=["story 6: a corrupt file", "segfault", "killed"],
)
def test_a_loader_worker_is_named(fault, cause, seen):
    verdict, shown = fails(LOADER.format(fault=fault))
    assert verdict == (cause, 1)
    assert "loader worker 1 of rank 1" in shown
    assert seen in shown


def test_a_native_crash_shows_its_python_line():
    source = "import ctypes\nctypes.string_at(0) if rank else time.sleep(100)"
    verdict, shown = fails(source, prelude=PLAIN, status=139)
    assert verdict == ("native-crash", 1)
    assert "crashed: Segmentation fault" in shown
    assert "ctypes.string_at(0) if rank" in shown
    assert "rank 0 stopped by thinwire" in shown


@pytest.mark.parametrize(
    ("kills", "cause"), [(1, "host-oom"), (None, "host-oom"), (0, "killed-by-signal")]
)
def test_a_kill_is_put_down_to_memory_unless_the_kernel_denies_it(workdir, kills, cause):
    status = Status(rank=3, host="b", pid=7, exit_code=-9)
    assert (
        cause_of_exit(status, RankLink(RankFolder(workdir)), b"step 5\n", kills).finding.id == cause
    )


def test_a_rank_that_finishes_early_is_blamed_and_not_its_victim():
    verdict, shown = fails("for _ in range(3 + 2 * rank):\n    dist.all_reduce(torch.ones(1))")
    assert verdict == ("collective-mismatch", 0)
    assert "rank 0 finished while rank 1 was still in a collective" in shown


def test_a_timeout_names_the_rank_that_was_still_working():
    source = """
        import datetime
        group = dist.new_group(timeout=datetime.timedelta(seconds=2))
        while rank == 0:
            torch.ones(300, 300) @ torch.ones(300, 300)
        dist.barrier(group)
    """
    assert fails(source)[0] == ("slow-rank-timeout", 0)


def test_a_rank_that_hangs_after_its_exception_and_secrets_stay_out():
    source = """
        import threading
        threading.Thread(target=time.sleep, args=[100]).start()
        open(f"started-{rank}", "w")
        while not os.path.exists(f"started-{1 - rank}"):
            time.sleep(0.01)
        raise ValueError(f"\\x1b[2J[red] no luck with {os.environ['WANDB_API_KEY']} at db://me:opensesame@db")
    """
    verdict, shown = fails(source, prelude=PLAIN, WANDB_API_KEY="0123456789abcdef")
    assert verdict[0] == "no-known-cause"
    assert "[red] no luck with [redacted] at db://me:[redacted]@db" in shown
    assert "failed the same way" in shown
    assert "\x1b" not in shown
    assert "0123456789abcdef" not in Path("run/diagnosis.json").read_text()


def test_any_programs_status_is_passed_on():
    command = 'if [ "$RANK" = 1 ]; then echo bad config >&2; exit 7; fi; exec sleep 100'
    shown = thinwire("run", "-n", "3", "--no-python", "sh", "-c", command, status=7).stderr
    assert "rank 1 exited with status 7" in shown
    assert "its last output was:\n    bad config" in shown
    assert len(list(Path("thinwire-runs").glob("sh-*/diagnosis.json"))) == 1


def test_a_torch_that_the_launcher_cannot_import(workdir):
    (workdir / "broken").mkdir()
    script("raise OSError('libcudnn.so.9: cannot open shared object file')", "broken/torch.py")
    verdict, shown = fails("", PYTHONPATH="broken")
    assert verdict[0] == "missing-shared-library"
    assert "Traceback" not in shown


def test_a_rank_that_is_slow_to_clean_up_is_blamed_and_left_to_finish():
    source = """
        import atexit
        atexit.register(lambda: rank and (time.sleep(1.5), open("saved", "w")))
        try:
            if rank:
                raise ValueError("the real bug")
            dist.barrier()
        finally:
            dist.destroy_process_group()
            time.sleep(6 * rank)
    """
    verdict, shown = fails(source)
    assert verdict == ("no-known-cause", 1)
    assert "ValueError: the real bug" in shown
    assert Path("saved").exists()


def test_an_error_that_was_survived_is_not_blamed_for_a_later_exit(workdir):
    output = b"RuntimeError: CUDA out of memory.\n" + b"step\n" * 50 + b"val_dir is unset\n"
    status = Status(rank=0, host="a", pid=7, exit_code=1)
    finding = cause_of_exit(status, RankLink(RankFolder(workdir)), output, 0).finding
    assert (finding.id, finding.evidence[-1]) == ("no-known-cause", "  val_dir is unset")
