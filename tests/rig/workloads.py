# SPDX-License-Identifier: GPL-2.0-or-later
"""Ordinary programs and awkward ones, which run alike on the host and in the Linux guest.

Both run the files of the job disk, so the host gives the right result and the time to beat.

    python -m rig.workloads [NAME[=SIZE]]...    runs them on the host
"""

import dataclasses
import functools
import http.server
import random
import re
import secrets
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rig import guests
from rig.linux import GuestError, Linux, mount_job_disk
from rig.paths import BUILD
from rig.wait import wait_until


@dataclass(frozen=True)
class Workload:
    """`setup` and then `command` are run by sh in an empty folder; only the command is timed.

    They find the size in $N, the disk's files in $ROOT and our web server in $SERVER, and start
    a program that they have built with $RUN.  What the command prints depends only on the size.
    """

    name: str
    size: int  # small: a fraction of a second under TCG, where that is possible
    command: str
    setup: str = ""
    needs_avx: bool = False

    def sized(self, size: int) -> "Workload":
        return dataclasses.replace(self, size=size)

    def __str__(self) -> str:
        return f"{self.name}={self.size}"


class Outcome(NamedTuple):
    output: str
    seconds: float  # by the host's clock


_TEXT = 'head -c "$N"K "$ROOT/text" >input; sync input'  # at most 48 MiB

# As /job, which cannot run on the host, since it drops the whole machine's caches.
_COMPILES = """seed=1
for unit in $(seq $N); do
    { echo "#define SEED ${seed}u"; cat "$ROOT/unit.c"; } >$unit.c
    gcc -O2 -o $unit.bin $unit.c
    seed=$($RUN ./$unit.bin $unit.data)
    sync $unit.*
done
sha256sum *.c *.bin *.data | sha256sum"""

_SHELL = """i=0 sum=0
while [ $i -lt $((N * 1000)) ]; do i=$((i + 1)) sum=$(((sum * 31 + i) % 1000003)); done
echo $sum"""

_JOB = """bzip2 -c input >packed
bzip2 -dc packed >unpacked
awk '{ for (i = 1; i <= NF; i++) n[$i]++ } END { for (w in n) print n[w], w }' unpacked >counts
sort --parallel=1 -k 1,1nr -k 2 counts >ranked
sort --parallel=1 unpacked >sorted
cksum packed ranked sorted"""

_OPENSSL = """for digest in md5 sha1 sha256 sha512 sha3-256; do openssl dgst -$digest input; done
key="-K $(printf %064d 7) -iv $(printf %032d 9)"
for cipher in aes-256-cbc aes-256-ctr chacha20 camellia-256-cbc; do
    openssl enc -$cipher $key -in input -out $cipher
done
openssl enc -d -aes-256-cbc $key -in aes-256-cbc -out back
[ "$(cksum <back)" = "$(cksum <input)" ]
cksum aes-* chacha20 camellia-*"""

_DISK = """dd if=input of=direct bs=16K oflag=direct conv=fsync status=none
split -b 64K input piece.
sync piece.*
dd if=direct of=back bs=4K iflag=direct status=none
[ "$(cksum <back)" = "$(cat piece.* | cksum)" ]
cksum back"""

# Each comment gives the unit of the sizes below it.
_ALL = [
    # Millions of turns
    Workload("compute", 30, "compute $N"),
    Workload("compute-static", 30, "compute-static $N"),
    # KiB of text
    Workload("gzip", 1024, "gzip -nc <input >packed; cksum packed", _TEXT),
    Workload("xz", 128, "xz -T1 -c <input >packed; cksum packed", _TEXT),
    Workload("job", 256, _JOB, _TEXT),
    Workload("openssl", 256, _OPENSSL, _TEXT),
    Workload("disk", 1024, _DISK, _TEXT),
    # KiB of noise
    Workload("network", 1024, 'busybox wget -qO got "$SERVER/$N"; cksum got'),
    # MiB read.  Busybox reads 4 KiB at a time.
    Workload(
        "sha256sum",
        4,
        "busybox sha256sum $(for i in $(seq $N); do echo input; done) >sums; uniq -c sums",
        f"N=1024; {_TEXT}",
    ),
    # MiB of memory
    Workload("chase", 16, "chase $N"),
    Workload("memcpy", 4, "pages copy $N"),
    Workload("fork", 8, "pages fork $N"),
    Workload("reclaim", 8, "reclaim $N"),
    # Functions
    Workload(
        "compile",
        3,
        "gcc -O2 -c large.c; cksum large.o",
        'awk -v count=$N -f "$ROOT/functions.awk" >large.c',
    ),
    Workload("jit-dual", 300, "jit dual $N"),
    Workload("jit-rwx", 300, "jit rwx $N"),
    # Programs
    Workload("compiles", 1, _COMPILES),
    # Thousands of turns
    Workload("syscalls", 50, "syscalls $N"),
    Workload("python", 30, 'python3 -BIS "$ROOT/interpreter.py" $N'),
    Workload("shell", 5, _SHELL),
    Workload("race", 3000, "threads race $N"),
    Workload("incq", 15000, "threads incq $N"),
    Workload("lock", 300, "threads lock $N"),
    Workload("sse", 70, "float sse $N"),
    Workload("sse-corners", 70, "float sse-corners $N"),
    Workload("avx", 35, "float avx $N", needs_avx=True),
    Workload("avx-corners", 35, "float avx-corners $N", needs_avx=True),
    Workload("libm", 10, "libm $N"),
    Workload("own-code", 2000, "own-code read $N"),
    Workload("own-loop", 10000, "own-code-static loop $N"),
    Workload("hidden-x87", 2000, "own-code hidden $N"),
    # Turns of each thread
    Workload("spin", 10, "threads spin $N"),
    Workload("spin-pause", 10, "threads pause $N"),
    # Signals
    Workload("timer", 100, "faults timer $N"),
    Workload("segv", 500, "faults segv $N"),
    Workload("fpe", 500, "faults fpe $N"),
    Workload("ill", 500, "faults ill $N"),
    Workload("sse-signal", 500, "faults sse $N"),
    Workload("x87-signal", 500, "faults x87 $N"),
]
WORKLOADS = {workload.name: workload for workload in _ALL}


def runnable(avx: bool) -> list[Workload]:
    """Those that both this host and a guest with or without `avx` can run."""
    avx &= {"avx", "fma"} <= set(Path("/proc/cpuinfo").read_text().split())
    return [workload for workload in _ALL if avx or not workload.needs_avx]


class _Noise(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        data = random.Random(1).randbytes(int(self.path.removeprefix("/")) << 10)
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, format: str, *args: object) -> None:
        pass


@functools.cache
def _server_port() -> int:
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Noise)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


def _script(text: str, size: int, *, path: str, root: str, run: str, server: str) -> str:
    variables = {"PATH": path, "LC_ALL": "C", "OPENSSL_CONF": "/dev/null", "TMPDIR": "."}
    variables |= {"N": str(size), "ROOT": root, "RUN": run}
    variables["SERVER"] = f"http://{server}:{_server_port()}"
    exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    return f"set -e\nexport {exports}\n{text}\n"


def on_host(workload: Workload) -> Outcome:
    disk = guests.built("disk")

    def run(text: str) -> Outcome:
        script = _script(
            text,
            workload.size,
            path=str(disk / "bin"),
            root=str(disk / "root"),
            run="on-host",
            server="127.0.0.1",
        )
        started = time.monotonic()
        done = subprocess.run(
            [disk / "bin" / "sh", "-c", script],
            cwd=folder,
            env={},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"{workload} gave {done.returncode} on the host:\n{done.stdout}")
        return Outcome(done.stdout.rstrip("\n"), time.monotonic() - started)

    # Not under /tmp, which may be in memory.
    with tempfile.TemporaryDirectory(prefix="workload-", dir=BUILD) as folder:
        run(workload.setup)
        return run(workload.command)


@functools.cache
def expected(workload: Workload) -> str:
    return on_host(workload).output


class InGuest:
    """One run of a workload in a booted guest that has the job disk.  This does its setup."""

    def __init__(self, guest: Linux, workload: Workload, timeout: float = 600) -> None:
        self.workload = workload
        # By the clock that checkpoints have, to tell which intervals the run is in.
        self.created = time.time()
        self.removed: float | None = None
        self._guest, self._timeout = guest, timeout
        self._token = secrets.token_hex(4)
        self._folder = f"/scratch/{self._token}"
        self._since = guest.vm.console.position
        self._started = 0.0
        steps = [mount_job_disk(), f"mkdir -p /disk{self._folder}"]
        steps += [f"printf %s {self._quoted(workload.command)} >/disk{self._folder}/.run"]
        if workload.setup:
            steps += [f"chroot /disk /bin/sh -c {self._quoted(workload.setup)}"]
        guest.run(" && ".join(steps), timeout)

    def _quoted(self, text: str) -> str:
        return shlex.quote(
            _script(
                f"cd {self._folder}\n{text}",
                self.workload.size,
                path="/usr/bin:/bin",
                root="",
                run="",
                server="10.0.2.2",
            )
        )

    def start(self) -> None:
        # Not through Linux.run(), whose own half dozen processes would count in the time.
        command = f"chroot /disk /bin/sh {self._folder}/.run </dev/null >/tmp/{self._token} 2>&1"
        self._started = time.monotonic()
        self._guest.vm.console.send(f'({{ {command}; echo "<{self._token}:$?>"; }} &)\n')

    def _end(self) -> re.Match[str] | None:
        self._guest.vm.check_alive()
        return re.search(rf"<{self._token}:(\d+)>", self._guest.text(self._since))

    def has_ended(self) -> bool:
        return bool(self._end())

    def wait(self) -> float:
        """Return the seconds since start(), by the host's clock."""
        wait_until(self._end, f"{self.workload} to end", self._timeout, 0.005)
        return time.monotonic() - self._started

    def output(self) -> str:
        """Once it has ended: remove its files, and return or raise as Linux.run() does."""
        end = self._end()
        assert end
        file = f"/tmp/{self._token}"
        output = self._guest.run(f"cat {file}; rm -r {file} /disk{self._folder}", self._timeout)
        self.removed = time.time()
        if status := int(end[1]):
            raise GuestError(str(self.workload), status, output)
        return output

    def check(self) -> None:
        """As output(), but raise unless that is the host's."""
        if (got := self.output()) != (right := expected(self.workload)):
            raise AssertionError(f"{self.workload} printed\n{got}\nbut on the host\n{right}")


def in_guest(guest: Linux, workload: Workload) -> Outcome:
    run = InGuest(guest, workload)
    run.start()
    seconds = run.wait()
    return Outcome(run.output(), seconds)


def parse(word: str) -> Workload:
    """NAME or NAME=SIZE."""
    name, _, size = word.partition("=")
    if name not in WORKLOADS:
        sys.exit(f"There is no workload '{name}'; choose from {', '.join(WORKLOADS)}.")
    return WORKLOADS[name].sized(int(size)) if size else WORKLOADS[name]


if __name__ == "__main__":
    for chosen in [parse(word) for word in sys.argv[1:]] or runnable(avx=True):
        outcome = on_host(chosen)
        print(f"{chosen!s:<18}{outcome.seconds:7.3f} s  {outcome.output.splitlines()[-1]}")
