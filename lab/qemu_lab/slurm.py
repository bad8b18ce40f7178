# SPDX-License-Identifier: GPL-2.0-or-later
"""Running jobs as Slurm's job arrays."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path

from qemu_lab.errors import LabError
from qemu_lab.job import LOG, OUTCOME
from qemu_lab.runner import WORKER, Runner

_ARRAY_SIZE = 1000  # Slurm's default limit
_POLL_SECONDS = 0.2
_SQUEUE_SECONDS = 2
# A busy controller times out now and then.
_UNANSWERED_SECONDS = 600
# A shared file system may show a job's last file late.
_GRACE_SECONDS = 3


def _call(*argv: str, script: str = "") -> str:
    # Variables such as SQUEUE_STATES would change what the tools show.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    done = subprocess.run(
        argv,
        input=os.fsencode(script),
        capture_output=True,
        env=environment,
        # Ctrl-C must not come between a submission and our learning of it.
        start_new_session=True,
    )
    if done.returncode:
        raise LabError(f"{argv[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode(errors="replace")


def _script(folders: list[Path]) -> str:
    """The shell does the redirection, because sbatch reads % in a path as a pattern."""
    cases = "".join(f"{i}) job={shlex.quote(str(path))} ;;\n" for i, path in enumerate(folders))
    return (
        f"#!/bin/sh\ncase $SLURM_ARRAY_TASK_ID in\n{cases}esac\n"
        f'exec {shlex.join(WORKER)} "$job" >"$job/{LOG}" 2>&1\n'
    )


class Slurm(Runner):
    """All jobs for `out` have one name, so that those of a killed qemu-lab can be found."""

    def __init__(self, out: Path, jobs: int | None, sbatch_options: list[str]) -> None:
        if not shutil.which("sbatch"):
            raise LabError("Cannot find sbatch; run this where Slurm's commands are installed")
        limit = re.search(r"^MaxArraySize\s*=\s*(\d+)", _call("scontrol", "show", "config"), re.M)
        self._array_size = min(int(limit[1]) if limit else _ARRAY_SIZE, _ARRAY_SIZE)
        if not self._array_size:
            raise LabError("This cluster has no job arrays: its MaxArraySize is 0")
        self.capacity = jobs or _ARRAY_SIZE
        self._name = f"qemu-lab-{hashlib.sha256(bytes(out.resolve())).hexdigest()[:12]}"
        self._options = sbatch_options
        self._ids: dict[Path, str] = {}
        self._pending: set[str] = set()
        self._missed_since: dict[str, float] = {}
        self._asked = 0.0
        self._failing_since: float | None = None
        self.close()

    def submit(self, folders: list[Path]) -> None:
        for at in range(0, len(folders), self._array_size):
            array = folders[at : at + self._array_size]
            answer = _call(
                *("sbatch", "--output=/dev/null", "--no-requeue", *self._options),
                *("--parsable", f"--job-name={self._name}", f"--array=0-{len(array) - 1}"),
                script=_script(array),
            )
            number = answer.split()[-1].partition(";")[0]
            for index, folder in enumerate(array):
                self._ids[folder] = f"{number}_{index}"
                self._pending.add(self._ids[folder])

    def _ask(self) -> None:
        self._asked = time.monotonic()
        try:
            lines = _call(*("squeue", "--me", "--all", "-hr", "-o", "%i %t", "-n", self._name))
        except LabError:
            self._failing_since = self._failing_since or self._asked
            if self._asked - self._failing_since > _UNANSWERED_SECONDS:
                raise
            return
        self._failing_since = None
        states = dict(line.split() for line in lines.splitlines())
        self._pending = {id for id, state in states.items() if state in ("PD", "CF")}
        self._missed_since = {
            id: self._missed_since.get(id, self._asked)
            for id in self._ids.values()
            if id not in states
        }

    def wait(self) -> dict[Path, str]:
        time.sleep(_POLL_SECONDS)
        if time.monotonic() - self._asked > _SQUEUE_SECONDS:
            self._ask()
        long_ago = time.monotonic() - _GRACE_SECONDS
        ended = {
            folder: f"ended as Slurm's job {id}"
            for folder, id in self._ids.items()
            # Listing a folder makes NFS look again.
            if self._missed_since.get(id, long_ago) < long_ago or OUTCOME in os.listdir(folder)
        }
        for folder in ended:
            del self._ids[folder]
        return ended

    def waiting(self, folder: Path) -> bool:
        return self._ids[folder] in self._pending

    def cancel(self, folder: Path) -> None:
        _call("scancel", "--quiet", self._ids.pop(folder))

    def close(self) -> None:
        self._ids.clear()
        _call("scancel", "--quiet", f"--user={os.getuid()}", f"--name={self._name}")
