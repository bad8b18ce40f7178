# SPDX-License-Identifier: GPL-2.0-or-later
"""Real KVM on any host: our QEMU inside a TCG guest that emulates AMD's SVM.

The outer guest mounts the host's root read-only over 9p, so it pages in just
what it needs of the current binary, its libraries, the firmware and the guests,
and every path means the same on both sides.  Only `folder` is writable there;
it is a separate copy, which push() and pull() bring up to date.
"""

import shlex
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rig.host import kvm_boots_linux
from rig.linux import Linux, drive_args, linux_args
from rig.paths import escape
from rig.place import Place, Process
from rig.vm import VM

# User networking shows the host's loopback interface at this address.
_HOST_ADDRESS = "10.0.2.2"


class _InnerProcess:
    def __init__(self, outer: Linux, command: str, log: Path) -> None:
        self._outer = outer
        self._status: int | None = None
        self._status_file = log.with_name("status")
        log_file, status_file = (shlex.quote(f"/mnt{path}") for path in (log, self._status_file))
        outer.run(
            f"({command} >>{log_file} 2>&1 & echo $! >/tmp/pid-{log.parent.name}; "
            f"wait $!; echo $? >{status_file}) >/dev/null 2>&1 &"
        )
        pid_file = f"/tmp/pid-{log.parent.name}"
        self.pid = int(outer.run(f"until [ -s {pid_file} ]; do sleep 0.05; done; cat {pid_file}"))

    def poll(self) -> int | None:
        if self._status is None:
            self._outer.vm.check_alive()
            if self._status_file.exists() and (text := self._status_file.read_text()):
                # The shell reports a signal as 128 plus its number.
                self._status = int(text) if int(text) <= 128 else 128 - int(text)
        return self._status

    def kill(self) -> None:
        if self.poll() is None:
            self._outer.run(f"kill -KILL {self.pid} || true")


class Nested(Place):
    """A VM's pid here is that in `outer`."""

    folder: Path
    exchange: Path

    def __init__(self, outer: Linux, folder: Path, exchange: Path) -> None:
        super().__init__(folder)
        self.outer = outer
        self.exchange = exchange

    def _in_chroot(self, argv: list[str | Path]) -> str:
        environment = ["/usr/bin/env", "-C", self.folder, "PATH=/usr/bin:/bin"]
        environment += [f"TMPDIR={self.exchange}/tmp"]
        # As in scripts/with-asan, whose folder for reports is read-only here.
        environment += ["ASAN_OPTIONS=detect_leaks=0"]
        return shlex.join(map(str, ["chroot", "/mnt", *environment, *argv]))

    def listen(self, path: Path) -> tuple[socket.socket, str]:
        listener = socket.create_server(("127.0.0.1", 0))
        return listener, f"host={_HOST_ADDRESS},port={listener.getsockname()[1]},nodelay=on"

    def spawn(self, argv: list[str], log: Path) -> Process:
        # Through a file, because a command line may be too long for the console.
        script = log.with_name("command")
        script.write_text(f"exec {self._in_chroot(list(argv))}\n")
        return _InnerProcess(self.outer, f"sh {shlex.quote(f'/mnt{script}')}", log)

    def _host_view(self, path: Path) -> Path:
        if path == self.folder or ".." in path.parts:
            raise ValueError(f"{path} is not inside {self.folder}")
        return self.exchange / "folder" / path.relative_to(self.folder)

    def _replace(self, source: Path, target: Path) -> None:
        steps: list[list[str | Path]] = [
            ["ls", "-d", source],
            ["rm", "-rf", target],
            ["mkdir", "-p", target.parent],
            ["cp", "-R", "--sparse=always", "--preserve=timestamps", source, target],
        ]
        self.outer.run(" && ".join(map(self._in_chroot, steps)), timeout=600)

    def push(self, path: Path) -> None:
        self._replace(self._host_view(path), path)

    def pull(self, path: Path) -> None:
        self._replace(path, self._host_view(path))


def _share_args(tag: str, path: Path, options: str = "") -> list[str]:
    return [
        "-fsdev",
        f"local,id={tag},path={escape(path)},security_model=none,multidevs=remap{options}",
        "-device",
        f"virtio-9p-pci,fsdev={tag},mount_tag={tag}",
    ]


@contextmanager
def nested(folder: Path, ram_mib: int = 2048) -> Iterator[Nested]:
    """Boot the outer guest.  It runs any number of VMs: VM(args, place=...)."""
    with tempfile.TemporaryDirectory(prefix="nested-") as temporary:
        exchange = Path(temporary)
        (exchange / "folder").mkdir()
        (exchange / "tmp").mkdir()
        scratch = exchange / "scratch.raw"
        subprocess.run(
            ["/sbin/mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", scratch, "16G"],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        args = [
            *linux_args(ram=ram_mib),
            *("-cpu", "max"),
            *drive_args(scratch, "raw", "if=virtio,cache=unsafe"),
            *_share_args("root", Path("/"), ",readonly=on"),
            *_share_args("exchange", exchange),
            *_share_args("folder", folder),
        ]
        with VM(args) as vm:
            outer = Linux(vm)
            outer.wait_boot()
            outer.run(shlex.join(["rig-nest", str(folder.resolve()), str(exchange.resolve())]))
            yield Nested(outer, folder, exchange)


@contextmanager
def linux_kvm(folder: Path) -> Iterator[Place]:
    """A place where Linux runs under KVM: the host if it can, else the nested rig."""
    if kvm_boots_linux():
        yield Place(folder)
    else:
        with nested(folder) as place:
            yield place
