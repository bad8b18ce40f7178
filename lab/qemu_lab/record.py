# SPDX-License-Identifier: GPL-2.0-or-later
"""Running a VM with checkpoints."""

import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from qemu_lab import arch, interrupts, key, options, programs, progress, store
from qemu_lab.console import Console
from qemu_lab.errors import LabError, QemuDied, UsageError
from qemu_lab.qemu import Qemu

# 250 million instructions a second, at which TCG about keeps to real time.
_EXACT_SHIFT = 2
_DEFAULT_MS = 2000  # as in start-cp
_ALARMS_MAX = 10
CONSOLE = "console.log"


def exact_args(args: Sequence[str]) -> list[str]:
    return ["-icount", f"shift={_EXACT_SHIFT},rr=record", *args, "-rtc", "clock=vm"]


def _under_tcg(args: list[str]) -> list[str]:
    """The VM of a native recording is TCG's, even if KVM runs most of its instructions."""
    args = options.with_accel(args, "tcg" if options.use_kvm(args) else None)
    for at, (name, value) in enumerate(pairwise(args), 1):
        if options.has([name], "-cpu") and value.partition(",")[0] == "host":
            args[at] = "max" + value.removeprefix("host")
            print("Recording with -cpu max in place of host, which TCG lacks.", file=sys.stderr)
    return args


@dataclass(frozen=True)
class Recording:
    store: str
    qemu_args: Sequence[str]
    interval_ms: int | None = None
    count: int | None = None
    exact: bool = False
    native: bool = False
    resume_from: int | None = None
    stdout_to_stderr: bool = False  # QEMU's, so that stdout has only our JSON
    start_at: str | None = None  # the label before which there are no periodic checkpoints
    console_log: Path | None = None  # only for a store that is not encrypted, unless `insists`
    insists: bool = False
    unannounced: tuple[str, ...] = ()  # labels
    arch: str = arch.X86

    @property
    def own_terminal(self) -> bool:
        """Does QEMU leave the terminal to us?"""
        args = self.qemu_args
        return not options.has(args, "-nographic") and not any("stdio" in arg for arg in args)

    def args(self) -> list[str]:
        user = list(self.qemu_args)
        if store.is_url(self.store):
            raise UsageError("A store on a web server can only be read; record into a folder")
        options.require_utf8(self.store, "The store's path")
        if options.has(user, "-daemonize"):
            raise UsageError("qemu-lab has to stay with QEMU; leave out -daemonize")
        if self.resume_from is not None:
            user += options.load_cp(self.store, self.resume_from, None)
        else:
            user += options.key_object()
        if self.native and not self.exact:
            raise UsageError("--native is a way to record exactly; give --exact too")
        if self.arch != arch.X86 and (self.native or options.use_kvm(user)):
            raise UsageError(f"{self.arch} runs only under TCG; leave out KVM and --native")
        if self.native:
            user = _under_tcg(user)
        if self.exact:
            if options.use_kvm(user):
                raise UsageError(
                    "--exact records under TCG; leave out KVM, or give --native to have KVM run "
                    "the guest's user code"
                )
            user = exact_args(user)
        # QEMU must outlast a power-off, so that we can see the closing checkpoint succeed.
        return ["-S", "-no-shutdown", *options.headless(user), *user]


class Recorder:
    """The recording goes on for as long as poll() says so.

    It starts at once.  One that `waits` does so at begin(), and its VM may run before that.
    """

    def __init__(
        self, recording: Recording, fds: Sequence[socket.socket] = (), waits: bool = False
    ) -> None:
        self._recording = recording
        self._interval_ms = recording.interval_ms
        self._awaited = recording.start_at
        self.completed: list[dict[str, Any]] = []
        self.errors: list[str] = []
        self.alarms: list[str] = []  # the console's lines about crashes
        self.console: Console | None = None
        self.ended = False
        self.finished = False  # by the guest or the count, and not by a signal
        self._qemu = Qemu(
            recording.arch,
            recording.args(),
            stdout=sys.stderr if recording.stdout_to_stderr else None,
            orphaned=signal.SIGTERM,
            fds=fds,
        )
        try:
            if not waits:
                self.begin()
        except BaseException:
            self._qemu.close()
            raise

    def resume(self) -> None:
        self._qemu.command("cont")

    def begin(self) -> None:
        recording = self._recording
        self._qemu.command("stop")
        self._qemu.command(
            "start-cp",
            {
                "store": recording.store,
                "interval": 0 if self._awaited else self._interval_ms,
                "count": recording.count,
                "native": recording.native or None,
                "key-secret": key.secret_id(),
            },
        )
        path = recording.console_log
        if path and (recording.insists or not self._qemu.command("query-cp")["encrypted"]):
            # The machine may have no console, or one that is logged already.
            with suppress(*[] if recording.insists else [LabError]):
                self._qemu.command("log-cp-console", {"file": str(path)})
                self.console = Console(path)
        if not options.has(recording.qemu_args, "-S"):
            self.resume()

    def set_interval(self, ms: int) -> None:
        self._interval_ms = ms
        # The recording may just have ended.
        with suppress(LabError):
            if not self._awaited:
                self._qemu.command("set-cp", {"interval": ms})

    @property
    def status(self) -> str:
        size = sum(checkpoint["stored-bytes"] for checkpoint in self.completed) / 2**20
        text = f"{len(self.completed)} checkpoint{'s' * (len(self.completed) != 1)}, {size:.0f} MiB"
        if self._awaited:
            text += f", waiting for '{progress.printable(self._awaited)}'"
        return text + (
            f". Console: {self.console.last}" if self.console and self.console.last else ""
        )

    def _say(self, line: str) -> None:
        # A terminal that QEMU uses does not return to the line's start by itself.
        progress.say(line + "\r" * (sys.stderr.isatty() and not self._recording.own_terminal))

    def _note_label(self, id: int, label: str) -> None:
        if label not in self._recording.unannounced:
            self._say(f"Checkpoint {id} is labelled '{progress.printable(label)}'.")
        if label == self._awaited:
            self._awaited = None
            if not self.ended:
                self.set_interval(_DEFAULT_MS if self._interval_ms is None else self._interval_ms)

    def _note(self, event: dict[str, Any]) -> None:
        data = event.get("data", {})
        if event["event"] == "CP_COMPLETED":
            self.completed.append(data)
            self.finished |= len(self.completed) == self._recording.count
            if "label" in data:
                self._note_label(data["id"], data["label"])
        elif event["event"] == "CP_FAILED":
            self.errors.append(data["error"])
        elif event["event"] == "SHUTDOWN":
            self.finished |= data["guest"]

    def _read_console(self) -> None:
        for line in self.console.alarms() if self.console else []:
            self.alarms = [*self.alarms[-_ALARMS_MAX:], line]
            if len(self.alarms) <= _ALARMS_MAX and self._recording.own_terminal:
                self._say(f"Console: {line}")

    def poll(self, timeout: float) -> bool:
        while not self.finished and (event := self._qemu.event(timeout)):
            self._note(event)
            timeout = 0
        self._read_console()
        if self.finished or self._qemu.process.poll() is not None:
            self.stop()
        return not self.ended

    def check_guest(self) -> None:
        """For a guest that is to run until we stop it."""
        if not self.poll(0):
            log = f"; see '{self.console.path}'" if self.console else ""
            raise LabError(f"The guest has stopped before its time{log}")
        self.check()

    def end_checkpoints(self) -> None:
        """Take the closing checkpoint, and let the VM run on."""
        self._qemu.command("stop-cp")

    def stop(self) -> None:
        """Take the closing checkpoint and end QEMU."""
        if self.ended:
            return
        self.ended = True
        # If QEMU got the signal too, it takes the checkpoint and quits by itself.
        with suppress(QemuDied):
            self.end_checkpoints()
            self._qemu.command("quit")
        status = self._qemu.process.wait()
        while event := self._qemu.event(0):
            self._note(event)
        self._read_console()
        if status:
            raise LabError(f"QEMU {programs.describe_exit(status)}")

    def close(self) -> None:
        try:
            self.stop()
        finally:
            self._qemu.close()

    def check(self) -> None:
        if self.errors:
            raise LabError(f"{len(self.errors)} checkpoints failed; the last: {self.errors[-1]}")
        if self._awaited and self.finished:
            raise LabError(
                f"The recording ended before any checkpoint was labelled '{self._awaited}', which "
                "--start-at was waiting for"
            )


def record(recording: Recording) -> Recorder:
    """Ctrl-C is an ordinary end."""
    with (
        closing(Recorder(recording)) as recorder,
        interrupts.noted() as interrupted,
        progress.shown(recording.own_terminal, counting=False) as show,
    ):
        while not interrupted and recorder.poll(0.1):
            # Lines of ours would get in the way of a console on the terminal.
            if recording.own_terminal or not sys.stderr.isatty():
                show(f"Recording: {recorder.status}", None)
    recorder.check()
    return recorder
