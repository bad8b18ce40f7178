# SPDX-License-Identifier: GPL-2.0-or-later
"""Running jobs as Slurm's job arrays."""

import hashlib
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from qemu_lab.errors import LabError
from qemu_lab.job import LOG, NOTICES, OUTCOME
from qemu_lab.runner import POLL_SECONDS, WORKER, Runner

_ARRAY_SIZE = 1000  # Slurm's default limit
_SQUEUE_SECONDS = 2
# A busy controller times out now and then.
_UNANSWERED_SECONDS = 600
_LONGEST_RETRY_SECONDS = 60
# A shared file system may show a job's last file late.
_GRACE_SECONDS = 3

# Why sbatch refuses.  Its exit status does not tell, and Slurm's messages are not translated.
_TOO_LARGE = re.compile("Invalid job array specification")
_FULL = re.compile("SubmitJob|MaxJobCount|queue full|temporarily unable")
_BUSY = re.compile(
    "timed out|Unable to contact|Zero Bytes|Rate limit|standby mode|temporarily unavailable"
)

_RUNNING, _COMPLETING = "R", "CG"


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


def _on(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _script(folders: list[Path]) -> str:
    """A requeued job starts again in the same folder."""
    cases = "".join(f"{i}) job={shlex.quote(str(path))} ;;\n" for i, path in enumerate(folders))
    return (
        f"#!/bin/sh\ncase $SLURM_ARRAY_TASK_ID in\n{cases}esac\n"
        f'exec {shlex.join(WORKER)} "$job" >"$job/{LOG}" 2>&1\n'
    )


def _outputs(folders: list[Path]) -> tuple[str, list[Path]]:
    """The pattern for --output, where Slurm says why it has ended a job, and each job's file."""
    stem = f"{folders[0]}-slurm-"
    # Slurm expands no %a in a name with a backslash, so then our arrays have only one job.
    if "\\" in stem:
        return stem.replace("\\", "\\\\"), [Path(stem)]
    return f"{stem.replace('%', '%%')}%a", [Path(f"{stem}{i}") for i in range(len(folders))]


@dataclass
class _Job:
    cluster: str  # empty for the default one
    id: str
    output: Path
    state: str | None = "PD"  # as squeue last gave it, or None once it is not listed
    left_at: float = math.inf


class Slurm(Runner):
    """All jobs for `out` have one name, so that stray ones can be found and cancelled.

    They come from a qemu-lab that was killed, or an sbatch whose answer was lost.
    """

    def __init__(self, out: Path, jobs: int | None, sbatch_options: list[str]) -> None:
        if not shutil.which("sbatch"):
            raise LabError("Cannot find sbatch; run this where Slurm's commands are installed")
        self._capacity = jobs or _ARRAY_SIZE
        self._name = f"qemu-lab-{hashlib.sha256(bytes(out.resolve())).hexdigest()[:12]}"
        self._options = sbatch_options
        self._jobs: dict[Path, _Job] = {}
        self._clusters = {""}
        self._asked = -math.inf
        self._failing_since: float | None = None

        # The limits depend on the cluster, the account and the QOS, so we learn them by trying.
        self._largest_array = 1 if "\\" in str(out.absolute()) else _ARRAY_SIZE
        self._next_array = self._largest_array
        self._accepted = False
        self._refused_since: float | None = None
        self._retry_seconds = 0
        self._retry_at = -math.inf
        self._said: set[str] = set()

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            print(f"qemu-lab: {message}", file=sys.stderr)

    def room(self) -> int:
        if time.monotonic() < self._retry_at:
            return 0
        return min(self._capacity - len(self._jobs), self._next_array)

    def _refused(self, size: int, error: LabError) -> None:
        """Prepare another try, unless that is hopeless."""
        now, text = time.monotonic(), str(error)
        if _TOO_LARGE.search(text):
            if size == 1:
                raise LabError(f"{text}; does the cluster allow job arrays (MaxArraySize)?")
            self._largest_array = self._next_array = (size + 1) // 2
            return
        full, busy = _FULL.search(text), _BUSY.search(text)
        if not (full or busy or self._accepted):
            raise error
        if size > 1 and (full or not busy):
            self._next_array = size // 2
            return
        # Do not time out while the queue is full or has jobs of ours, since it will drain.
        if full or self._jobs or self._refused_since is None:
            self._refused_since = now
        elif now - self._refused_since > _UNANSWERED_SECONDS:
            raise error
        self._say(f"Waiting to submit more jobs, since {text}")
        self._retry_seconds = min(2 * self._retry_seconds or 1, _LONGEST_RETRY_SECONDS)
        self._retry_at = now + self._retry_seconds

    def submit(self, folders: list[Path]) -> bool:
        pattern, outputs = _outputs(folders)
        try:
            answer = _call(
                *("sbatch", f"--output={pattern}", "--no-requeue", *self._options),
                *("--parsable", f"--job-name={self._name}", f"--array=0-{len(folders) - 1}"),
                script=_script(folders),
            )
        except LabError as error:
            self._refused(len(folders), error)
            return False
        number, _, cluster = answer.split()[-1].partition(";")
        # Stop asking the default cluster.  If it is `cluster`, we would cancel our jobs as strays.
        self._clusters = (self._clusters if self._accepted else set()) | {cluster}
        for index, (folder, output) in enumerate(zip(folders, outputs, strict=True)):
            self._jobs[folder] = _Job(cluster, f"{number}_{index}", output)
        self._accepted, self._refused_since, self._retry_seconds = True, None, 0
        self._next_array = min(max(self._next_array, 2 * len(folders)), self._largest_array)
        return True

    def _states(self, cluster: str) -> dict[str, str]:
        options = "--me", "--all", "-hr", "-o", "%i %t", "-n", self._name
        lines = _call("squeue", *_on(cluster), *options)
        return dict(re.findall(r"^(\d+_\d+) (\w+)$", lines, re.M))

    def _cancel(self, cluster: str, ids: list[str]) -> None:
        """If this fails, the next squeue shows them again."""
        with suppress(LabError):
            _call("scancel", "--quiet", *_on(cluster), *ids)

    def refresh(self) -> None:
        self._asked = time.monotonic()
        try:
            listed = {cluster: self._states(cluster) for cluster in self._clusters}
        except LabError:
            self._failing_since = self._failing_since or self._asked
            if self._asked - self._failing_since > _UNANSWERED_SECONDS:
                raise
            return
        self._failing_since = None
        for job in self._jobs.values():
            job.state = listed[job.cluster].pop(job.id, None)
            job.left_at = math.inf if job.state else min(job.left_at, self._asked)
        for cluster, rest in listed.items():
            if unwanted := [id for id, state in rest.items() if state != _COMPLETING]:
                self._cancel(cluster, unwanted)

    def _has_ended(self, folder: Path, job: _Job) -> bool:
        if job.state not in (None, _COMPLETING):
            return False
        # Unlike a stat(), listing the folder makes NFS refresh its cache.
        return OUTCOME in os.listdir(folder) or self._asked - job.left_at > _GRACE_SECONDS

    def _forget(self, folder: Path) -> _Job:
        job = self._jobs.pop(folder)
        with suppress(FileNotFoundError):
            job.output.replace(folder / NOTICES)
        # The queue now has room for a job, so the next sbatch need not wait.
        self._retry_at = -math.inf
        return job

    def wait(self) -> dict[Path, str]:
        """The file system is asked only about jobs that squeue shows to be at their end."""
        time.sleep(POLL_SECONDS)
        if time.monotonic() - self._asked < _SQUEUE_SECONDS:
            return {}
        self.refresh()
        ended = [folder for folder, job in self._jobs.items() if self._has_ended(folder, job)]
        return {folder: f"ended as Slurm's job {self._forget(folder).id}" for folder in ended}

    def waiting(self, folder: Path) -> bool:
        # Slurm has a dozen states in which a job is held up, and may get more.
        return bool(self._failing_since) or self._jobs[folder].state not in (_RUNNING, _COMPLETING)

    def cancel(self, folder: Path) -> None:
        job = self._forget(folder)
        self._cancel(job.cluster, [job.id])

    def close(self) -> None:
        """Only warns if scancel fails: an error would lose the results, or hide an earlier one."""
        for cluster in self._clusters:
            options = [*_on(cluster), f"--user={os.getuid()}", f"--name={self._name}"]
            try:
                _call("scancel", "--quiet", *options)
            except LabError as error:
                self._say(f"{error}; end any jobs that are left with scancel {' '.join(options)}")
