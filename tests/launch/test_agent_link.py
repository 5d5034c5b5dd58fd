"""The link between a rank and its agent, with no launcher around it."""

import socket
import sys
import tempfile
from pathlib import Path

import pytest

from support.commands import eventually, finish, script
from support.jobs import PLAIN, job, linked_ranks
from thinwire.errors import ThinwireError
from thinwire.launch.processes.rank_links import RankLinks
from thinwire.worker.agent_link import at_address

pytestmark = pytest.mark.usefixtures("workdir")


def test_a_deep_folder_a_shell_a_forked_child_and_a_secret(workdir, monkeypatch):
    (deep := workdir / ("deep" * 40)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    monkeypatch.setenv("STORE_PASSWORD", "swordfish")
    source = """
        from thinwire.worker.agent_link import tell_agent
        if not (child := os.fork()):
            tell_agent("saves-on-signal")
            sys.exit()
        os.wait()
        try:
            raise OSError(os.environ["STORE_PASSWORD"])
        except OSError:
            while not os.path.exists("seen"):
                time.sleep(0.05)
        print(os.getpid(), child, "torch" in sys.modules)
    """
    shell = script(f"{sys.executable} -W error {job(source, PLAIN)}; true", "train.sh")
    with linked_ranks(1, "sh", shell) as ([link], [process]):
        eventually(lambda: link.heartbeat.get("handling"))
        assert "OSError: [redacted]" in link.heartbeat["handling"]
        assert not link.folder.path.parent.stat().st_mode & 0o077
        Path("seen").touch()
        done = finish(process)
    assert done.stdout == f"{link.heartbeat['pid']} {link.saver_pid} False\n"
    assert (done.stderr, link.heartbeat["exiting"]) == ("", True)
    assert not list(deep.iterdir())


def test_steps_are_counted_when_thinwire_imports_torch_and_compiled_ones_still_run():
    source = """
        import thinwire.sync.events, torch
        class Own(torch.optim.Optimizer):
            def step(self):
                weight.sub_(weight.grad)

        weight = torch.ones(1)
        weight.grad = torch.ones(1)
        optimizer = torch.optim.SGD([weight], lr=1)
        for _ in range(3):
            optimizer.step()
        while not os.path.exists("seen"):
            time.sleep(0.05)
        torch.compile(optimizer.step, backend="eager")()
        torch.compile(Own([weight], {}).step, backend="eager", fullgraph=True)()
        print(weight.item())
    """
    with linked_ranks(1, sys.executable, job(source, PLAIN)) as ([link], [process]):
        eventually(lambda: link.heartbeat.get("steps") == 3 or process.poll(), 150)
        Path("seen").touch()
        assert finish(process).stdout == "-4.0\n"


def test_another_version_is_named_once_and_half_a_message_is_dropped(capsys):
    links = RankLinks(1, 1.0)
    message = b'{"version": %d, "kind": "found-ddp", "folder": "0"}\n'
    with socket.socket(socket.AF_UNIX) as connection:
        at_address(links.folder, connection.connect)
        connection.sendall(2 * (message % 99) + (message % 1)[:-5])
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1) == b""
    links.close()
    assert not links.ranks[0].found_ddp
    (warning,) = capsys.readouterr().err.splitlines()
    assert "a rank runs another thinwire" in warning


def test_a_temporary_folder_that_cannot_be_used_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "absent")
    with pytest.raises(ThinwireError, match=r"absent.*TMPDIR chooses"):
        RankLinks(1, 1.0)
