# SPDX-License-Identifier: GPL-2.0-or-later
"""A synchronous QMP connection that any thread may use."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from qemu.qmp import ExecuteError, QMPClient, QMPError, Runstate

from rig.wait import wait_until

T = TypeVar("T")
Event = dict[str, Any]


def _dashed(args: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("_", "-"): value for key, value in args.items()}


class CommandError(Exception):
    """QEMU refused a command."""

    def __init__(self, command: str, desc: str) -> None:
        super().__init__(f"{command}: {desc}")
        self.desc = desc


class Monitor:
    """`explain` makes the exception to raise when the connection is lost."""

    def __init__(self, connection: socket.socket, explain: Callable[[], Exception]) -> None:
        self.timeout = 120.0
        self._explain = explain
        self._events: list[Event] = []
        self._awaited: set[int] = set()
        self._client = QMPClient()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            self._call(self._client.connect(connection), "the QMP greeting")
        except BaseException:
            self.close()
            raise

    def _call(self, coroutine: Coroutine[Any, Any, T], what: str) -> T:
        try:
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(self.timeout)
        except TimeoutError:
            raise TimeoutError(f"Waited {self.timeout} s for {what}") from None
        except ExecuteError as error:
            raise CommandError(what, str(error)) from None
        except (QMPError, EOFError, ConnectionError):
            raise self._explain() from None

    def qmp(self, command: str, /, **args: Any) -> Any:
        """Run a command.  Underscores in the keywords become dashes."""
        return self.execute(command, _dashed(args))

    def execute(self, command: str, args: dict[str, Any] | None = None) -> Any:
        """Run a command with its arguments exactly as spelled."""
        return self._call(self._client.execute(command, args), command)

    def hmp(self, line: str) -> str:
        return str(self.qmp("human-monitor-command", command_line=line)).replace("\r\n", "\n")

    async def _collect(self) -> None:
        self._events += [dict(event) for event in self._client.events.clear()]

    def events(self, name: str | None = None) -> list[Event]:
        """Every event so far, or those of one name, whether waited for or not."""
        if not self._loop.is_closed():
            self._call(self._collect(), "events")
        return [event for event in self._events if name in (None, event["event"])]

    def wait_event(self, name: str, timeout: float = 60, **data: Any) -> Event:
        """Return the oldest event of this name and data that was not yet waited for."""
        wanted = _dashed(data)

        def find() -> Event | None:
            connected = self._client.runstate == Runstate.RUNNING
            for index, event in enumerate(self.events()):
                if index in self._awaited or event["event"] != name:
                    continue
                if wanted.items() <= event.get("data", {}).items():
                    self._awaited.add(index)
                    return event
            if not connected:
                raise self._explain()
            return None

        try:
            return wait_until(find, f"the event {name} {wanted or ''}", timeout, interval=0.002)
        except TimeoutError as error:
            error.add_note(f"The last events were {self._events[-3:]}")
            raise

    async def _disconnect(self) -> None:
        # This raises whatever ended the connection, which is no news here.
        with contextlib.suppress(QMPError, EOFError, OSError):
            await self._client.disconnect()
        await self._collect()

    def close(self) -> None:
        self._call(self._disconnect(), "QMP to disconnect")
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
