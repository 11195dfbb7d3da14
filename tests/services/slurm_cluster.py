"""A real one-node Slurm on loopback, private to the tests."""

import os
import shlex
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from ipaddress import ip_address
from pathlib import Path

from shell_tools import background, eventually
from skipping import require

CONFIGURATION = """\
ClusterName=dkm
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
DefMemPerCPU=500
SlurmdParameters=config_overrides
ReturnToService=2
MailProg=/bin/true
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 RealMemory=32000
PartitionName=debug Nodes=ALL Default=YES State=UP
PartitionName=closed Nodes=ALL State=DOWN
"""


def slurm_command(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def queued_jobs(*filters):
    return slurm_command("squeue", "--noheader", "--format=%i", *filters).split()


def job_state(job):
    return slurm_command("squeue", "--noheader", "--states=all", "--format=%T", "--jobs", job)


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return {"controller_port": a.getsockname()[1], "node_port": b.getsockname()[1]}


def _node_is_idle():
    return subprocess.run(["sinfo", "-h", "-o", "%T"], capture_output=True).stdout == b"idle\n"


@contextmanager
def running_slurm(monkeypatch):
    """Start the daemons, and point Slurm's commands at them through the environment."""
    programs = ("munged", "mungekey", "slurmctld", "slurmd", "sbatch")
    require(all(map(shutil.which, programs)), "needs slurmctld, slurmd, slurm-client and munge")
    require(os.geteuid() == 0, "Slurm's daemons need root")
    host = socket.gethostname().partition(".")[0]
    require(ip_address(socket.gethostbyname(host)).is_loopback, "the host name must be loopback")
    with ExitStack() as stack:
        # Not under pytest's folder: munged wants a short socket path that everyone may enter.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        for name in ("state", "spool", "bin"):
            (folder / name).mkdir()
        conf = folder / "slurm.conf"
        conf.write_text(CONFIGURATION.format(host=host, folder=folder, **_free_ports()))
        monkeypatch.setenv("SLURM_CONF", str(conf))
        # Snakemake drops SLURM_CONF inside a job, where these would then look for Slurm in DNS.
        for name in ("srun", "scontrol"):
            words = shlex.join(["exec", "env", f"SLURM_CONF={conf}", shutil.which(name)])
            (folder / "bin" / name).write_text(f'#!/bin/sh\n{words} "$@"\n')
            (folder / "bin" / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)

        slurm_command("mungekey", "--create", "--keyfile", folder / "munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        log = folder / "daemons.log"
        stack.enter_context(background(["munged", "-F", f"-S{folder}/munge.sock", *files], log))
        eventually((folder / "munge.sock").exists)
        stack.enter_context(background(["slurmctld", "-D"], log))
        stack.enter_context(background(["slurmd", "-D"], log))
        eventually(_node_is_idle, log=log)
        stack.callback(cancel_every_job)
        yield


def cancel_every_job():
    if jobs := queued_jobs():
        slurm_command("scancel", *jobs)
        eventually(lambda: not queued_jobs())
