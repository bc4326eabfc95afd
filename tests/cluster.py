"""A real single-node Slurm with its own configuration, key and ports, on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

CONFIGURATION = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
JobCompType=jobcomp/filetxt
JobCompLoc={home}/completed.txt
MinJobAge=3600
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=1
ReturnToService=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=1000 Gres=gpu:2
PartitionName=main Nodes=node Default=YES State=UP
PartitionName=study Nodes=node State=UP
"""
# Slurm listens on the address of the host's name, so its daemons get a name that means loopback.
AS_LOCALHOST = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$0" "$@"']


def wait_for(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.1)


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Cluster:
    def __init__(self, home):
        self.home, self.configuration = home, str(home / "slurm.conf")

    def ask(self, *command):
        environment = os.environ | {"SLURM_CONF": self.configuration}
        return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

    def job(self, name):
        """What `scontrol` says of each task of a job."""
        lines = self.ask("scontrol", "--oneliner", "show", "job", name).splitlines()
        return [dict(field.split("=", 1) for field in line.split() if "=" in field) for line in lines]

    def drain(self):
        wait_for(lambda: not self.ask("squeue", "--noheader").strip(), "the queue to empty")


@contextmanager
def slurm():
    programs = {
        name: shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
        for name in ("munged", "slurmctld", "slurmd", "sbatch")
    }
    if missing := [name for name, path in programs.items() if not path]:
        pytest.skip(f"Slurm is not installed: there is no {', '.join(missing)}")
    if os.geteuid() or subprocess.run([*AS_LOCALHOST, "true"], capture_output=True).returncode:
        pytest.skip("Slurm's daemons need root, and the right to make a namespace")
    with tempfile.TemporaryDirectory(prefix="slurm") as folder, ExitStack() as stack:
        cluster, home = Cluster(Path(folder)), Path(folder)
        (home / "slurm.conf").write_text(CONFIGURATION.format(home=home, ports=free_ports(2)))
        # Slurm only counts these two devices and names them to the jobs.
        (home / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (home / "munge.key").write_bytes(os.urandom(64))
        (home / "munge.key").chmod(0o600)

        def start(name, *options):
            log = stack.enter_context((home / f"{name}.log").open("w"))
            environment = os.environ | {"SLURM_CONF": cluster.configuration}
            daemon = subprocess.Popen(
                [*AS_LOCALHOST, programs[name], *options], env=environment, stdout=log, stderr=log
            )
            stack.callback(daemon.wait)
            stack.callback(daemon.kill)

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", "--force", *(f"--{flag}={home}/munge.{name}" for flag, name in files.items()))
        wait_for((home / "munge.socket").exists, "munged", 20)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "node")
        try:
            wait_for(lambda: "idle" in cluster.ask("sinfo", "--noheader", "--format=%T").split(), "an idle node", 60)
            yield cluster
        finally:
            print(*(path.read_text()[-2000:] for path in home.glob("*.log")))  # shown if the test fails
            cluster.ask("scancel", "--user=root")
            cluster.drain()
