# SPDX-License-Identifier: GPL-2.0-or-later
"""A synchronous QMP connection that any thread may use."""

import asyncio
import logging
import socket
import threading
from collections.abc import Callable, Coroutine, Mapping
from concurrent import futures
from contextlib import suppress
from typing import Any, TypeVar

from qemu.qmp import ExecuteError, Message, QMPClient, QMPError, Runstate

from qemu_lab.errors import CommandError, LabError, add_note

T = TypeVar("T")
Event = dict[str, Any]

TIMEOUT = 120.0
_END_SECONDS = 1

# Silence the library, which logs each lost connection.  We report how QEMU ended instead.
logging.getLogger("qemu.qmp").addHandler(logging.NullHandler())


def _dashed(args: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("_", "-"): value for key, value in args.items()}


class Monitor:
    """Takes over `connection`.  `explain` makes the exception to raise when that is lost.

    `timeout` is the seconds that a command may take, or None for no limit.
    """

    def __init__(
        self,
        connection: socket.socket,
        explain: Callable[[], Exception],
        timeout: float | None = TIMEOUT,
    ) -> None:
        self.timeout = timeout
        self.used: set[str] = set()  # the names of the commands so far, HMP's too
        self._connection = connection
        self._explain = explain

        self._news = threading.Condition()  # guards the next three
        self._events: list[Event] = []
        self._unclaimed: list[Event] = []
        self._connected = True

        self._client = QMPClient()
        self._client.events.event_filter = self._take_event
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="qmp", daemon=True)
        self._thread.start()
        try:
            self._call(self._connect(), "QEMU to start")
        except BaseException:
            self.close()
            raise

    async def _connect(self) -> None:
        await self._client.connect(self._connection)
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while self._client.runstate == Runstate.RUNNING:
            await self._client.runstate_changed()
        with self._news:
            self._connected = False
            self._news.notify_all()

    def _take_event(self, message: Message) -> bool:
        """Returns False, so that the client does not queue the event as well."""
        event = dict(message)
        with self._news:
            self._events.append(event)
            self._unclaimed.append(event)
            self._news.notify_all()
        return False

    def _call(self, coroutine: Coroutine[Any, Any, T], what: str) -> T:
        if self._loop.is_closed():
            coroutine.close()
            raise LabError(f"{what}: the connection to QEMU has been closed")
        try:
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(self.timeout)
        except futures.TimeoutError:
            raise TimeoutError(f"Waited {self.timeout} s for {what}") from None
        except ExecuteError as error:
            raise CommandError(what, str(error)) from None
        except (QMPError, EOFError, ConnectionError):
            raise self._explain() from None

    def execute(self, command: str, args: Mapping[str, Any] | None = None) -> Any:
        """Run a command with its arguments exactly as spelled."""
        if command == "human-monitor-command" and args:
            self.used.update(str(args.get("command-line")).split()[:1])
        else:
            self.used.add(command)
        return self._call(self._client.execute(command, args), command)

    def qmp(self, command: str, /, **args: Any) -> Any:
        """Run a command.  Underscores in the keywords become dashes."""
        return self.execute(command, _dashed(args))

    def hmp(self, line: str) -> str:
        return str(self.qmp("human-monitor-command", command_line=line)).replace("\r\n", "\n")

    def events(self, name: str | None = None) -> list[Event]:
        """Every event so far, or those of one name, whether waited for or not."""
        with self._news:
            return [event for event in self._events if name in (None, event["event"])]

    def read_to_end(self) -> None:
        """QEMU has exited, and its last events may still be on their way."""
        with self._news:
            # A program that QEMU has started may hold the connection open.
            self._news.wait_for(lambda: not self._connected, _END_SECONDS)

    def forget(self) -> None:
        """Drop the events and the commands so far."""
        with self._news:
            self._events.clear()
            self._unclaimed.clear()
        self.used.clear()

    def next_event(self, timeout: float) -> Event | None:
        """Take the oldest event, for a reader of all.  None if none comes, or QEMU is gone."""
        with self._news:
            self._news.wait_for(lambda: self._unclaimed or not self._connected, timeout)
            self._events.clear()
            return self._unclaimed.pop(0) if self._unclaimed else None

    def _wait(self, find: Callable[[], Event | None], what: str, timeout: float | None) -> Event:
        with self._news:
            found = self._news.wait_for(lambda: find() or not self._connected, timeout)
            if isinstance(found, dict):
                return found
            if self._connected:
                error = TimeoutError(f"Waited {timeout} s for {what}")
                add_note(error, f"The last events were {self._events[-3:]}")
                raise error
        raise self._explain()

    def wait_event(self, name: str, timeout: float = 60, **data: Any) -> Event:
        """Return the oldest event of this name and data that was not yet waited for."""
        wanted = _dashed(data)

        def claim() -> Event | None:
            for index, event in enumerate(self._unclaimed):
                if event["event"] == name and wanted.items() <= event.get("data", {}).items():
                    return self._unclaimed.pop(index)
            return None

        return self._wait(claim, f"the event {name} {wanted or ''}".rstrip(), timeout)

    @property
    def position(self) -> int:
        return len(self._events)

    def watch(self, since: int, wanted: Callable[[Event], bool], what: str) -> Event:
        """Wait for an event from an earlier `position` on, and leave it for wait_event()."""
        return self._wait(
            lambda: next(filter(wanted, self._events[since:]), None), what, self.timeout
        )

    async def _disconnect(self) -> None:
        # With the socket shut, all that waits for it ends, even if QEMU hangs.
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        await asyncio.gather(
            *asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True
        )
        # This raises whatever ended the connection, which is no news here.
        with suppress(QMPError, EOFError, OSError):
            await self._client.disconnect()

    def close(self) -> None:
        """Hang up.  The events stay."""
        if self._loop.is_closed():
            return
        asyncio.run_coroutine_threadsafe(self._disconnect(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._connection.close()
