# SPDX-License-Identifier: GPL-2.0-or-later
"""Running a VM with checkpoints."""

import signal
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from qemu_lab import interrupts, key, options, programs, store
from qemu_lab.errors import LabError, UsageError
from qemu_lab.qemu import Qemu, QemuGone

# 250 million instructions a second, at which TCG about keeps to real time.
_EXACT_SHIFT = 2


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
        if self.native:
            user = _under_tcg(user)
        if self.exact:
            if options.use_kvm(user):
                raise UsageError(
                    "--exact records under TCG; leave out KVM, or give --native to have KVM run "
                    "the guest's user code"
                )
            user = ["-icount", f"shift={_EXACT_SHIFT},rr=record", *user, "-rtc", "clock=vm"]
        # QEMU must outlast a power-off, so that we can see the closing checkpoint succeed.
        return ["-S", "-no-shutdown", *options.headless(user), *user]


class Recorder:
    """Starts at once.  The recording goes on for as long as poll() says so."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.completed: list[dict[str, Any]] = []
        self.errors: list[str] = []
        self.ended = False
        self.finished = False  # by the guest or the count, and not by a signal
        self._qemu = Qemu(
            recording.args(),
            stdout=sys.stderr if recording.stdout_to_stderr else None,
            orphaned=signal.SIGTERM,
        )
        try:
            self._qemu.command(
                "start-cp",
                {
                    "store": recording.store,
                    "interval": recording.interval_ms,
                    "count": recording.count,
                    "native": recording.native or None,
                    "key-secret": key.secret_id(),
                },
            )
            if not options.has(recording.qemu_args, "-S"):
                self._qemu.command("cont")
        except BaseException:
            self._qemu.close()
            raise

    def set_interval(self, ms: int) -> None:
        # The recording may just have ended.
        with suppress(LabError):
            self._qemu.command("set-cp", {"interval": ms})

    def _note(self, event: dict[str, Any]) -> None:
        data = event.get("data", {})
        if event["event"] == "CP_COMPLETED":
            self.completed.append(data)
            self.finished |= len(self.completed) == self._recording.count
        elif event["event"] == "CP_FAILED":
            self.errors.append(data["error"])
        elif event["event"] == "SHUTDOWN":
            self.finished |= data["guest"]

    def poll(self, timeout: float) -> bool:
        while not self.finished and (event := self._qemu.event(timeout)):
            self._note(event)
            timeout = 0
        if self.finished or self._qemu.process.poll() is not None:
            self.stop()
        return not self.ended

    def stop(self) -> None:
        """Take the closing checkpoint and end QEMU."""
        if self.ended:
            return
        self.ended = True
        # If QEMU got the signal too, it takes the checkpoint and quits by itself.
        with suppress(QemuGone):
            self._qemu.command("stop-cp")
            self._qemu.command("quit")
        status = self._qemu.process.wait()
        while event := self._qemu.event(0):
            self._note(event)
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


def record(recording: Recording) -> list[dict[str, Any]]:
    """Returns the data of each CP_COMPLETED.  Ctrl-C is an ordinary end."""
    with closing(Recorder(recording)) as recorder, interrupts.noted() as interrupted:
        while not interrupted and recorder.poll(0.1):
            pass
    recorder.check()
    return recorder.completed
