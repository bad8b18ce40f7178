# SPDX-License-Identifier: GPL-2.0-or-later
"""Debian's Slurm with two nodes, in namespaces of its own."""

import ctypes
import os
import secrets
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qemu_lab.errors import add_note
from rig.place import Place
from rig.wait import wait_until

NODES = ("one", "two")

_CLONE_NEWNET = 0x40000000
_CONFIG = """
ClusterName=rig
SlurmctldHost={host}(127.0.0.1)
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SchedulerParameters=batch_sched_delay=0,sched_interval=1,max_array_tasks=3
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=2
MaxArraySize=4
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=1
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=1
PartitionName=all Nodes=one,two Default=YES
PartitionName=second Nodes=two
"""
# Without a second address, glibc finds no IPv4 configured and resolves nothing.
_START = """
set -e
PATH=$PATH:/usr/sbin
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mount -t tmpfs tmpfs unshared
munged --foreground --force --socket "$PWD/munge.socket" --key-file "$PWD/munge.key" \
    --pid-file "$PWD/munge.pid" --seed-file "$PWD/munge.seed" &
until [ -S munge.socket ]; do sleep 0.05; done
slurmctld -D &
slurmd -D -N one &
slurmd -D -N two &
touch started
wait
"""


def can_unshare() -> bool:
    return not subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode


class Cluster:
    """Its commands work only inside().  The nodes do not see what is put in `unshared`."""

    def __init__(self, folder: Path) -> None:
        self.unshared = folder / "unshared"
        self.unshared.mkdir()
        self._config = folder / "slurm.conf"
        host = socket.gethostname().partition(".")[0]
        self._config.write_text(_CONFIG.format(host=host, folder=folder))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        # The end of the first process in a pid namespace is the end of all.
        argv = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        argv += ["env", f"SLURM_CONF={self._config}", "sh", "-c", _START]
        log = folder / "log"
        self._process = Place(folder).spawn(argv, log)
        self._network = f"/proc/{self._process.pid}/ns/net"
        self.wrapper = ["nsenter", f"--net={self._network}"]
        try:
            wait_until((folder / "started").exists, "Slurm to start")
            with self.inside():
                wait_until(self.idle, "Slurm's nodes", interval=0.2)
        except BaseException as error:
            add_note(error, log.read_text())
            self.close()
            raise

    def close(self) -> None:
        self._process.kill()
        wait_until(lambda: self._process.poll() is not None, "Slurm to end")

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Move this thread to the cluster's network."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as home, open(self._network) as away:
            assert setns(away.fileno(), _CLONE_NEWNET) == 0
            os.environ["SLURM_CONF"] = str(self._config)
            try:
                yield
            finally:
                del os.environ["SLURM_CONF"]
                assert setns(home.fileno(), _CLONE_NEWNET) == 0

    def idle(self) -> bool:
        states = subprocess.run(["sinfo", "-hN", "-p", "all", "-o", "%t"], capture_output=True)
        return states.stdout.split() == [b"idle"] * len(NODES)

    def jobs(self, states: str = "PD,R") -> list[str]:
        command = ["squeue", "-hr", "-t", states, "-o", "%i"]
        return subprocess.check_output(command, text=True).split()
