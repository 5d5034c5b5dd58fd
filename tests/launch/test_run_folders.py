"""Run folders keep what was only logged, keep secrets out, and cope with a full disk."""

import os
import subprocess
from pathlib import Path

import pytest

from support.commands import THINWIRE, in_process, run, small_disk_or_skip, thinwire
from support.jobs import PLAIN, job
from thinwire.basics.run_folders import make_run_folder
from thinwire.launch.processes.logs import Log
from thinwire.launch.supervision.folder import RunFolder

pytestmark = pytest.mark.usefixtures("workdir")


def seen_by_git():
    subprocess.run(["git", "init", "-q"], check=True)
    return run("git", "ls-files", "--others", "--exclude-standard").stdout.split()


def is_private(path):
    return not Path(path).stat().st_mode & 0o077


def test_output_that_was_not_shown_is_kept_privately_and_without_secrets():
    source = """
        print("score", rank, "with", os.environ["STORE_PASSWORD"], end="")
    """
    flags = ["-n2", "--local-ranks-filter=0"]
    done = thinwire("run", *flags, job(source, PLAIN), STORE_PASSWORD="swordfish")
    (folder,) = Path("thinwire-runs").iterdir()
    assert done.stdout == "score 0 with swordfish"
    assert f"not shown is in {folder}" in done.stderr
    assert (folder / "attempt-0/rank-1.log").read_text() == "score 1 with [redacted]"
    assert all(map(is_private, [folder, *folder.rglob("*")]))
    assert seen_by_git() == ["train.py"]


def test_a_log_hides_a_secret_however_it_is_cut(workdir, monkeypatch):
    monkeypatch.setenv("SIGNING_KEY", "first-half\nsecond-half")
    text = b"\xff a first-half\nsecond-half, api_key=opensesame ms_per_token=12.3456\r"
    log = Log(workdir / "log", pytest.fail)
    for byte in text:
        log.add(bytes([byte]), 1)
        log.add(b".", 2)
    for part in (b"x" * 2**20 + b"first", b"-half"):
        log.add(part)
    log.close()
    hidden = b"\xff a [redacted]\n[redacted], api_key=[redacted] ms_per_token=12.3456\r"
    assert Path("log").read_bytes() == hidden + b"x" * 2**20 + b"[redacted]"


@pytest.mark.parametrize("name", [".", "mine"])
def test_a_folder_of_the_users_own_is_not_harmed(name):
    own = Path(name)
    own.mkdir(exist_ok=True)
    own.chmod(0o755)
    (own / "notes.txt").touch()
    attempt = RunFolder(own, "train").begin_attempt(0)
    (attempt / "rank-0.log").touch()
    assert is_private(attempt)
    assert own.stat().st_mode & 0o777 == 0o755
    assert seen_by_git() == [str(own / "notes.txt"), str(own / "run.json")]

    (own / "run.json").write_text('{"lr": 0.1}')
    refusal = in_process("run", "--run-dir", own, job("", PLAIN), status=2).stderr
    assert "run.json, which is not its own" in refusal


def test_an_empty_folder_and_an_earlier_runs_are_taken_over_but_not_the_working_one():
    make_run_folder(Path())
    assert not os.listdir()  # noqa: PTH208
    for name in ("empty", "earlier/attempt-0"):
        Path(name).mkdir(0o755, parents=True)
    Path("earlier/attempt-0/rank-0.log").touch()
    for name in ("empty", "earlier"):
        RunFolder(Path(name), "train").check()
        assert is_private(name)
    assert seen_by_git() == []


def test_a_disk_that_is_full_from_the_start(workdir):
    Path("disk").mkdir()
    code = """
import os, pathlib
from thinwire.errors import ThinwireError
from thinwire.launch.supervision.folder import RunFolder
os.chdir("disk")
os.system("cat /dev/zero > filler 2> /dev/null")
try:
    RunFolder(pathlib.Path("chosen"), "train").check()
except ThinwireError as error:
    print(error)
print(RunFolder(None, "train").begin_attempt(0).parents[1])
"""
    done = run(*small_disk_or_skip("disk", "64k"), THINWIRE[0], "-c", code, TMPDIR=str(workdir))
    refusal = "cannot write to the folder chosen: No space left on device"
    assert done.stdout.splitlines() == [refusal, str(workdir)]
    assert "cannot write to the folder thinwire-runs/train-" in done.stderr


def test_a_disk_that_fills_midway_costs_neither_the_output_nor_the_job(workdir):
    Path("disk").mkdir()
    source = """
        os.system("while :; do cat /dev/zero >> disk/filler; sleep 0.05; done 2> /dev/null &")
        started = time.process_time()
        while time.process_time() < started + 3:
            pass
        print("the result")
        raise ValueError("the real bug")
    """
    flags = ["--run-dir=disk/run", "--redirects=3", "--hang-timeout=2"]
    command = [*small_disk_or_skip("disk", "256k"), *THINWIRE, "run", *flags, job(source, PLAIN)]
    done = run(*command, status=1, TMPDIR=str(workdir / "disk"))
    assert done.stdout == "the result\n"
    assert done.stderr.count("cannot write to the folder disk/run: No space") == 1
    assert "ValueError: the real bug" in done.stderr
