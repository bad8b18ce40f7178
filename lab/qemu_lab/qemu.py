# SPDX-License-Identifier: GPL-2.0-or-later
"""A QEMU process and its QMP connection."""

import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Protocol

from qemu_lab import programs
from qemu_lab.errors import CommandError, LabError, QemuDied, add_note
from qemu_lab.qmp import TIMEOUT, Event, Monitor

if TYPE_CHECKING:
    from typing_extensions import Self

_POLL_SECONDS = 0.0005, 0.005  # at first, and at most


def without_none(arguments: dict[str, object] | None) -> dict[str, object]:
    return {key: value for key, value in (arguments or {}).items() if value is not None}


class Process(Protocol):
    """As much of subprocess.Popen as a QEMU on another machine can offer too."""

    pid: int

    def poll(self) -> int | None: ...

    def kill(self) -> None: ...


class Instance:
    """A QEMU that a subclass starts.  It is killed by close(), or at the end of a `with` block."""

    monitor: Monitor
    exit_timeout: float = 10  # for QEMU to end in, once the connection is lost

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._final_stderr: str | None = None

    def _adopt(self, process: Process, read_stderr: Callable[[], str]) -> None:
        self._process = process
        self._read_stderr = read_stderr
        self._cleanup.callback(self._end)

    def _end(self) -> None:
        self.kill()
        self._final_stderr = self.stderr

    def _connect(self, connection: socket.socket, timeout: float | None = TIMEOUT) -> Monitor:
        monitor = Monitor(connection, self._explain, timeout)
        self._cleanup.callback(monitor.close)
        return monitor

    def _explain(self) -> QemuDied:
        try:
            return self._died(self.wait(self.exit_timeout))
        except TimeoutError:
            self.kill()
            how = "ran on after its QMP connection was lost, so it was killed"
            return QemuDied(how, self.wait(), self.stderr)

    def _died(self, status: int) -> QemuDied:
        return QemuDied(programs.describe_exit(status), status, self.stderr)

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        if error and self.stderr and not isinstance(error, QemuDied):
            add_note(error, f"QEMU's stderr:\n{self.stderr}")

    def close(self) -> None:
        """Kill QEMU if it still runs, and free all that belongs to it."""
        self._cleanup.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def stderr(self) -> str:
        """All that QEMU has printed, on stdout too."""
        return self._read_stderr() if self._final_stderr is None else self._final_stderr

    def check_alive(self) -> None:
        """Raise QemuDied if QEMU has ended."""
        if (status := self._process.poll()) is not None:
            raise self._died(status)

    def wait(self, timeout: float | None = 60) -> int:
        """Wait for QEMU to exit, and return its status."""
        began = time.monotonic()
        pause, longest = _POLL_SECONDS
        while (status := self._process.poll()) is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"Waited {timeout} s for QEMU to exit")
            time.sleep(pause)
            pause = min(pause * 2, longest)
        return status

    def kill(self) -> None:
        self._process.kill()
        self.wait()

    def quit(self) -> None:
        """End QEMU in the orderly way, in which it writes out its disks, and check its status."""
        self.check_alive()
        # QEMU may exit before it has answered.
        with suppress(QemuDied):
            self.qmp("quit")
        if status := self.wait(self.monitor.timeout):
            raise self._died(status)

    def qmp(self, command: str, /, **args: Any) -> Any:
        """Run a QMP command, and return its result.  Underscores in the keywords become dashes."""
        return self.monitor.qmp(command, **args)

    def hmp(self, line: str) -> str:
        """Run a command of the human monitor, and return what it prints, errors too."""
        return self.monitor.hmp(line)

    def _read_last_events(self) -> None:
        if self._process.poll() is not None:
            self.monitor.read_to_end()

    def events(self, name: str | None = None) -> list[Event]:
        """Every event so far, or those of one name, whether waited for or not."""
        self._read_last_events()
        return self.monitor.events(name)

    def wait_event(self, name: str, timeout: float = 60, **data: Any) -> Event:
        """Return the oldest event of this name and data that was not yet waited for."""
        return self.monitor.wait_event(name, timeout, **data)

    def _start(
        self,
        arch: str,
        args: Sequence[str],
        read_stderr: Callable[[], str],
        fds: Sequence[socket.socket],
        orphaned: signal.Signals,
        timeout: float | None,
        **popen: Any,
    ) -> subprocess.Popen[bytes]:
        """Start QEMU on this machine, and connect to it."""
        ours, theirs = socket.socketpair()
        self._cleanup.enter_context(ours)
        with theirs:
            monitor = ["-chardev", f"socket,id=qemu-lab,fd={theirs.fileno()}"]
            monitor += ["-mon", "qemu-lab,mode=control"]
            passed = [each.fileno() for each in (theirs, *fds)]
            argv = [str(programs.qemu(arch)), *monitor, *args]
            process = programs.start(argv, orphaned, pass_fds=passed, **popen)
            self._adopt(process, read_stderr)
        try:
            self.monitor = self._connect(ours, timeout)
        except BaseException:
            # After a SIGTERM, QEMU gives the terminal back as it was.
            process.send_signal(orphaned)
            with suppress(TimeoutError):
                self.wait(self.exit_timeout)
            raise
        return process


class Qemu(Instance):
    """The QEMU of one of qemu-lab's commands, which waits for it without a limit.

    With a `log`, QEMU's output goes there, and its last lines into our error messages.  If we die,
    QEMU gets the signal `orphaned`.  It takes over `fds`.
    """

    def __init__(
        self,
        arch: str,
        args: Sequence[str],
        *,
        cwd: Path | None = None,
        log: Path | None = None,
        stdout: IO[str] | None = None,
        orphaned: signal.Signals = signal.SIGKILL,
        fds: Sequence[socket.socket] = (),
    ) -> None:
        super().__init__()

        def read_stderr() -> str:
            return log.read_text(errors="replace") if log and log.exists() else ""

        try:
            with open(log or "/dev/null", "w") as output:
                self.process = self._start(
                    arch,
                    args,
                    read_stderr,
                    fds,
                    orphaned,
                    timeout=None,
                    cwd=cwd,
                    stdin=subprocess.DEVNULL if log else None,
                    stdout=output if log else stdout,
                    stderr=output if log else None,
                )
        except BaseException:
            self.close()
            raise
        finally:
            for each in fds:
                each.close()

    def command(self, name: str, arguments: dict[str, object] | None = None) -> Any:
        """Its errors do not name the command, which the user has not typed."""
        try:
            return self.monitor.execute(name, without_none(arguments))
        except CommandError as error:
            raise LabError(error.desc) from error

    def event(self, timeout: float) -> Event | None:
        """The next event; None if none comes in time, or if QEMU is gone."""
        self._read_last_events()
        return self.monitor.next_event(timeout)
