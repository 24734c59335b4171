"""A private one-node Slurm cluster on loopback, from Debian's packages."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

from tests.support.waiting import wait_for

_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=10
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 State=UNKNOWN
PartitionName=main Nodes=ALL Default=YES State=UP
"""
_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin"


def is_available():
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    return os.geteuid() == 0 and all(shutil.which(each, path=_PATH) for each in programs)


class Cluster:
    """Use it in a `with`. `environment` points Slurm's commands at it."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._host = socket.gethostname().split(".")[0]
        self._daemons = []
        self.environment = {"SLURM_CONF": str(self._folder / "slurm.conf")}

    def __enter__(self):
        folder = self._folder
        for name in ("state", "spool"):
            (folder / name).mkdir(parents=True)
        config = _CONFIG.format(host=self._host, folder=folder, ports=_free_ports())
        (folder / "slurm.conf").write_text(config)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        try:
            self._start("munged", "-F", "--force", f"--socket={folder}/munge.socket", *files)
            wait_for((folder / "munge.socket").exists)
            self._start("slurmctld", "-D")
            self._start("slurmd", "-D", "-N", self._host)
            wait_for(lambda: self.run("sinfo", "-h", "-o", "%T", check=False) == "idle")
        except BaseException:
            self._stop_daemons()
            raise
        return self

    def __exit__(self, *_):
        try:
            self.run("scancel", "--user=root")
            wait_for(lambda: not self.run("squeue", "-h"))
        finally:
            self._stop_daemons()

    def run(self, *command, check=True, **options):
        done = subprocess.run(
            list(map(str, command)),
            env=os.environ | self.environment,
            capture_output=True,
            text=True,
            check=check,
            **options,
        )
        return done.stdout.strip()

    def submit(self, script, folder, *options):
        """Returns the job's id."""
        return self.run(
            "sbatch", "--parsable", *options, input=f"#!/bin/sh\n{script}\n", cwd=folder
        )

    def state(self, job):
        return self.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%T")

    def _start(self, program, *arguments):
        self._daemons.append(
            subprocess.Popen(
                [shutil.which(program, path=_PATH), *arguments],
                env=os.environ | self.environment,
                stderr=subprocess.DEVNULL,
            )
        )

    def _stop_daemons(self):
        for daemon in reversed(self._daemons):
            daemon.terminate()
            daemon.wait()


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return a.getsockname()[1], b.getsockname()[1]
