# SPDX-License-Identifier: GPL-2.0-or-later
"""Recording the program unless that has been done, and judging how it ended."""

import os
import shutil
import signal
import sys
from contextlib import closing
from dataclasses import dataclass

from qemu_lab import arch, progress
from qemu_lab.errors import LabError, UsageError, without_passwords
from qemu_lab.files import read_json, write_json
from qemu_lab.measure.channel import Channel, GuestGone
from qemu_lab.measure.guest import Guest
from qemu_lab.measure.payload import Payload
from qemu_lab.measure.session import OUTPUT, WRITTEN, Session
from qemu_lab.record import CONSOLE, Recorder, Recording
from qemu_lab.results import RECORDING, STORE, Results
from qemu_lab.selection import CLEARED, EXITED, STARTED

FILES = STORE, CONSOLE, WRITTEN, *OUTPUT.values()  # in the folder of the results
_BEGIN, _END = "begin", "end"
_KERNEL_BYTES = 128 << 20
_PROGRAM_BYTES = 3 << 29
_NOT_COPIED = (
    " If it missed a file, add that with --file: only its libraries and the paths among its "
    "arguments go into the guest by themselves."
)


class ProgramFailed(LabError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.exit_status = status


def pack(
    argv: list[str], files: list[str], env: list[str], memory: int | None, cpus: int
) -> tuple[Payload, Guest]:
    """By default the memory is a power of 2, so that few guests have to be booted."""
    if memory is not None and memory < _KERNEL_BYTES * 2:
        raise UsageError(f"--memory must be at least {_KERNEL_BYTES * 2 >> 20}M")
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    payload = Payload(argv, files, env, (memory or host // 2) * 9 // 10 - _KERNEL_BYTES)
    memory = memory or 1 << (payload.size + _PROGRAM_BYTES).bit_length()
    return payload, Guest(payload.arch, memory >> 20, cpus)


@dataclass(frozen=True)
class Measurement:
    payload: Payload
    guest: Guest
    interval_ms: int
    time_limit: float | None
    stdout_to_stderr: bool

    @property
    def about(self) -> dict[str, object]:
        return {
            "program": [without_passwords(word) for word in self.payload.argv],
            "arch": self.guest.arch,
            "kernel": self.guest.kernel,
            "memory-mib": self.guest.mib,
            "vcpus": self.guest.cpus,
        }

    def _judge(self, status: int, recorder: Recorder) -> None:
        name = self.payload.argv[0]
        if (code := os.waitstatus_to_exitcode(status)) > 0:
            message = f"'{name}' exited with status {code}, so nothing was measured."
            raise ProgramFailed(message + _NOT_COPIED, code)
        if code < 0:
            message = f"'{name}' was killed by {_signal_name(-code)}"
            if -code == signal.SIGILL:
                message += f"; the guest's CPU {self.guest.board.limit}"
            elif -code == signal.SIGKILL and any("Out of memory" in a for a in recorder.alarms):
                message += f", since the guest's {self.guest.mib:,} MiB ran out; give more --memory"
            raise ProgramFailed(message, 128 - code)

    def _record(self, results: Results) -> dict[str, object]:
        out = results.folder
        booted = self.guest.booted(results.work)
        native = self.guest.arch == arch.X86 and os.access("/dev/kvm", os.R_OK | os.W_OK)
        if self.guest.arch == arch.X86 and not native:
            progress.say("Without access to /dev/kvm, the program is recorded at TCG's speed.")
        stdout = sys.stderr if self.stdout_to_stderr else sys.stdout
        with closing(Channel()) as channel:
            args = self.guest.args(channel, booted)
            recording = Recording(
                str(out / STORE), args, self.interval_ms, exact=True, native=native,
                stdout_to_stderr=True, console_log=out / CONSOLE,
                unannounced=(STARTED, EXITED, CLEARED), arch=self.guest.arch,
            )  # fmt: skip
            session = Session(self.payload, channel, out, stdout.buffer)
            with (
                closing(Recorder(recording, [channel.theirs], waits=True)) as recorder,
                closing(channel),
            ):
                try:
                    recorder.resume()
                    session.send_files(recorder)
                    recorder.begin()
                    status = session.run(recorder, self.time_limit)
                    recorder.end_checkpoints()
                    written = session.fetch_files(recorder)
                except GuestGone:
                    recorder.check_guest()
                    raise
        recorder.check()
        if written:
            files = f"{written} files" if written > 1 else "file"
            progress.say(
                f"The {files} that it wrote {'are' if written > 1 else 'is'} in {out / WRITTEN}."
            )
        self._judge(status, recorder)
        labels = [checkpoint["label"] for checkpoint in recorder.completed if "label" in checkpoint]
        return {"finished": True, "piped": session.took_input, "labels": labels}

    def record(self, results: Results) -> list[str]:
        """Returns the labels that were given, in their order."""
        path = results.folder / RECORDING
        wanted = {"program": self.payload.digest, "mib": self.guest.mib, "cpus": self.guest.cpus}
        earlier = read_json(path) if path.exists() else None
        same = earlier and all(earlier.get(name) == value for name, value in wanted.items())
        if earlier and same and earlier.get("finished") and not earlier["piped"]:
            progress.say(f"The program has been recorded already, in {results.folder / STORE}.")
            return list(earlier["labels"])
        if earlier is None:
            results.require_absent(*FILES, "intervals")
        elif same and earlier.get("finished"):
            raise LabError(
                f"The recording in '{results.folder}' had input from a pipe, which may differ now; "
                "choose another --out, or give the input as a file"
            )
        elif earlier.get("finished") or "program" not in earlier:
            raise LabError(
                f"'{results.folder}' holds a recording of another program, or with other "
                "arguments, files or input; choose another --out, or delete that folder"
            )
        for name in STORE, WRITTEN:
            shutil.rmtree(results.folder / name, ignore_errors=True)
        results.remove(CONSOLE)
        write_json(path, wanted)
        done = self._record(results)
        write_json(path, wanted | done)
        return list(read_json(path)["labels"])


def _signal_name(number: int) -> str:
    known = number in set(signal.Signals)
    return (
        f"{signal.Signals(number).name} ({signal.strsignal(number)})"
        if known
        else f"signal {number}"
    )


def region(labels: list[str], first: str | None, last: str | None) -> tuple[str, str]:
    """Between which labels to measure: the user's, the program's own, or its start and its end."""
    for mark, given in (_BEGIN, first), (_END, last):
        if not given and (count := labels.count(mark)) > 1:
            raise LabError(
                f"The program took the checkpoint '{mark}' {count} times, but a label stays only "
                "on the last; give each its own label, and choose with --from and --to"
            )
    first = first or (_BEGIN if _BEGIN in labels else STARTED)
    return first, last or (_END if _END in labels else EXITED)
