"""A private Slurm of one node, with its own key, in a network namespace of its own."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from support.commands import eventually, run

_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
_CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=ordinary Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm:
    def __init__(self, prefix, configuration):
        self.prefix = [*prefix, "env", f"SLURM_CONF={configuration}"]

    def __call__(self, *command):
        return run(*self.prefix, *command).stdout.strip()

    def field(self, job, name):
        return self("scontrol", "show", "job", job).partition(f"{name}=")[2].split()[0]


def _private_network(stack):
    """Not an emulated host, whose user namespace would keep the daemons from setting groups."""
    # Slurm resolves no name while 127.0.0.1 is the only address.
    setup = "ip link set lo up && ip address add 10.77.0.1/32 dev lo && echo ready && exec cat"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = ["unshare", "--net", "sh", "-c", setup]
    holder = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
    if not holder.stdout.readline():
        pytest.skip(f"Slurm needs root and a network namespace: {holder.stderr.read()}")
    return ["nsenter", "--target", str(holder.pid), "--net", "--"]


@contextlib.contextmanager
def slurm_or_skip():
    programs = {name: shutil.which(name, path=_PATH) for name in ("munged", "slurmctld", "slurmd")}
    if not all(programs.values()) or not shutil.which("sbatch"):
        pytest.skip("Slurm is not installed; Debian has munge, slurm-client, slurmctld and slurmd")
    with contextlib.ExitStack() as stack:
        prefix = _private_network(stack)
        # A socket's path must be short, which pytest's are not.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        name = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(host=name, folder=folder))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(64))
        slurm = Slurm(prefix, folder / "slurm.conf")
        log = stack.enter_context((folder / "log").open("a"))

        def start(program, *arguments, ready):
            command = [*slurm.prefix, programs[program], *arguments]
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
            deadline = time.monotonic() + 30
            while not ready():
                if daemon.poll() is not None or time.monotonic() > deadline:
                    pytest.skip(f"{program} cannot start here: {Path(log.name).read_text()[-500:]}")
                time.sleep(0.2)

        def answers(text, *command):
            done = subprocess.run([*slurm.prefix, *command], capture_output=True, text=True)
            return text in done.stdout

        folder.chmod(0o755)  # Munge insists that clients can reach its socket.
        files = [f"--{each}-file={folder}/munge.{each}" for each in ("key", "pid", "seed")]
        socket_file = folder / "munge.socket"
        start("munged", "--foreground", f"--socket={socket_file}", *files, ready=socket_file.exists)
        start("slurmctld", "-D", ready=lambda: answers("is UP", "scontrol", "ping"))
        start("slurmd", "-D", ready=lambda: answers("idle\n", "sinfo", "-h", "-o", "%T"))
        try:
            yield slurm
        finally:
            slurm("scancel", "--me")
            eventually(lambda: not slurm("squeue", "-h"))
