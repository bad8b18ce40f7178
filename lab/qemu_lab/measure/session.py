# SPDX-License-Identifier: GPL-2.0-or-later
"""One run of the program in the guest, from sending its files to fetching those that it wrote."""

import os
import select
import stat
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from qemu_lab import progress
from qemu_lab.errors import LabError
from qemu_lab.files import PRIVATE_FOLDER, private
from qemu_lab.measure import channel as messages
from qemu_lab.measure.channel import ENTRY, SIZE_MAX, Channel, Message
from qemu_lab.measure.payload import Payload
from qemu_lab.record import Recorder

OUTPUT = {messages.STDOUT: "stdout", messages.STDERR: "stderr"}  # the files that keep it
WRITTEN = "files"
_STDIN = b"/.stdin"
_POLL_SECONDS = 0.1


class TimeLimit(LabError):
    exit_status = 124


def _entry(kind: str, path: bytes, status: os.stat_result) -> Message:
    return kind, ENTRY.pack(max(status.st_mtime_ns, 0), status.st_mode & 0o1777) + path


def _contents(payload: Payload) -> Iterator[Message]:
    yield messages.TIME, struct.pack("<q", int(time.time()))
    for path, status in payload.entries.items():
        if stat.S_ISLNK(status.st_mode):
            yield messages.LINK, bytes(path) + b"\0" + os.readlink(bytes(path))
        elif stat.S_ISDIR(status.st_mode):
            yield _entry(messages.FOLDER, bytes(path), status)
        else:
            yield _entry(messages.FILE, bytes(path), status)
            with path.open("rb") as file:
                yield from messages.contents(file)
    if stat.S_ISREG(payload.stdin.st_mode):
        yield _entry(messages.FILE, _STDIN, payload.stdin)
        # Opened anew, so that a shell loop that reads the same file keeps its place.
        with open("/proc/self/fd/0", "rb") as file:
            file.seek(os.lseek(0, 0, os.SEEK_CUR))
            yield from messages.contents(file)
    env = [f"{name}={value}" for name, value in payload.env.items()]
    words = [*map(str, (payload.folder, payload.program, len(payload.argv))), *payload.argv, *env]
    data = b"".join(os.fsencode(word) + b"\0" for word in words)
    yield from ((messages.WORDS, data[at : at + SIZE_MAX]) for at in range(0, len(data), SIZE_MAX))


class Session:
    """The program's output goes to `stdout` and to our stderr, and into `out`."""

    def __init__(self, payload: Payload, channel: Channel, out: Path, stdout: BinaryIO) -> None:
        self._payload = payload
        self._channel = channel
        self._out = out
        self._shown = {messages.STDOUT: stdout, messages.STDERR: sys.stderr.buffer}
        self._reading = payload.streams_input
        self.took_input = False  # from a pipe

    def _until_idle(self, recorder: Recorder) -> Iterator[Message]:
        self._channel.send(messages.SYNC)
        while True:
            if not (received := self._channel.exchange(_POLL_SECONDS)) and self._channel.idle:
                recorder.check_guest()
            for message in received:
                if message[0] == messages.SYNC:
                    return
                yield message

    def send_files(self, recorder: Recorder) -> None:
        show, sent = progress.lines(), 0
        for size in self._channel.send_batches(_contents(self._payload)):
            list(self._until_idle(recorder))
            sent += size
            show("MiB of files are in the guest", (sent >> 20, self._payload.size >> 20))

    def _pass_input(self) -> list[int]:
        """Returns the descriptor to wait for, if more is wanted."""
        if self._reading and self._channel.idle and select.select([sys.stdin], [], [], 0)[0]:
            data = os.read(sys.stdin.fileno(), SIZE_MAX)
            self._channel.send(messages.INPUT, data)
            self._reading = bool(data)
            self.took_input |= bool(data)
        return [sys.stdin.fileno()] if self._reading and self._channel.idle else []

    def run(self, recorder: Recorder, time_limit: float | None) -> int:
        """Returns the program's status, as wait() gives it."""
        stdin = _STDIN if stat.S_ISREG(self._payload.stdin.st_mode) else b"/dev/null"
        self._channel.send(messages.RUN, b"" if self._reading else stdin)
        show, mid_line = progress.lines(), False
        began = polled = time.monotonic()
        with ExitStack() as stack:
            kept = {
                kind: stack.enter_context(open(self._out / name, "wb", opener=private))
                for kind, name in OUTPUT.items()
            }
            while True:
                for kind, data in self._channel.exchange(_POLL_SECONDS, self._pass_input()):
                    if kind == messages.EXIT:
                        return int.from_bytes(data, "little")
                    for file in (kept[kind], self._shown[kind]) if kind in kept else ():
                        file.write(data)
                        file.flush()
                    mid_line = not data.endswith(b"\n") and self._shown[kind].isatty()
                if (now := time.monotonic()) - polled < _POLL_SECONDS:
                    continue
                polled = now
                recorder.check_guest()
                if not mid_line:
                    show(f"Recording: {recorder.status}", None)
                if time_limit and now - began > time_limit:
                    raise TimeLimit(
                        f"'{self._payload.argv[0]}' had not ended after the --time-limit of "
                        f"{time_limit:g} s"
                    )

    def _place(self, path: Path) -> Path:
        """Those below the current folder keep their place relative to it."""
        if not path.is_absolute() or ".." in path.parts:
            raise LabError("The guest has sent a malformed message")
        folder = self._payload.folder
        inside = path.is_relative_to(folder)
        return self._out / WRITTEN / (path.relative_to(folder) if inside else f"_root{path}")

    def fetch_files(self, recorder: Recorder) -> int:
        """Returns how many the program has written."""
        self._channel.send(messages.COLLECT)
        count = 0
        with ExitStack() as stack:
            file = None
            for kind, data in self._until_idle(recorder):
                if kind == messages.FILE:
                    stack.close()
                    path = self._place(Path(os.fsdecode(data[ENTRY.size :])))
                    for folder in reversed(path.parents):
                        folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
                    file = stack.enter_context(open(path, "wb", opener=private))
                    count += 1
                elif file and kind == messages.CONTENTS:
                    file.write(data)
        return count
