# SPDX-License-Identifier: GPL-2.0-or-later
"""Wiring a group's members together, and taking their checkpoint in two phases."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any

from qemu_lab.errors import LabError
from qemu_lab.group.member import Member, link_id
from qemu_lab.group.topology import Topology

# How far ahead freeze-cp's instant is, so that each member can hear of it and finish copying.
_LEAD_S, _LEAD_EACH_S, _LEAD_REMOTE_S = 0.010, 0.003, 0.030
_LONGEST_TIMEOUT_S, _SHORTEST_TIMEOUT_S = 3600, 30


async def together(steps: Iterable[Awaitable[Any]]) -> list[Any]:
    """Let all end before the first error is raised."""
    results = await asyncio.gather(*steps, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


async def wire(topology: Topology, members: dict[str, Member], private: Path) -> None:
    if any(vm.shell for vm in topology.vms.values()):
        # QEMU is slow to make a server's Diffie-Hellman parameters, so make all in parallel.
        await together(m.credentials("server") for m in members.values() if m.vm.address)
    for number, link in enumerate(topology.links, 1):
        for index, pair in enumerate(combinations([members[end] for end in link.ends], 2)):
            listener, caller = sorted(pair, key=lambda member: not member.vm.address)
            address = {"type": "unix", "path": str(private / f"{number}-{index}")}
            server = client = None
            if listener.vm.shell or caller.vm.shell:
                address = {"type": "inet", "host": str(listener.vm.address), "port": "0"}
                server = await listener.credentials("server")
                client = await caller.credentials("client")
            end = {"id": link_id(number), "address": address}
            bound = await listener.command(
                "connect-cp-link", {**end, "listen": True, "tls-creds": server}
            )
            if "port" in address:
                address["port"] = bound["port"]
            await caller.command("connect-cp-link", {**end, "tls-creds": client})


class Coordinator:
    def __init__(self, members: list[Member], interval_s: float) -> None:
        self._members = members
        self._interval_s = interval_s
        self._in_turn = True
        self._took_s: float | None = None
        self._epoch = 0

    async def _each(self, step: Callable[[Member], Awaitable[Any]]) -> list[Any]:
        """In turn or at once.  In turn takes longer, but stores a common page only once."""
        if self._in_turn:
            return [await step(member) for member in self._members]
        return await together(map(step, self._members))

    async def _prepare(self, timeout_s: int) -> list[dict[str, Any]]:
        armed = await self._each(lambda member: member.command("arm-cp", {"timeout": timeout_s}))
        self._epoch = max(answer["epoch"] for answer in armed) + 1
        lead = _LEAD_S + _LEAD_EACH_S * len(self._members)
        if any(member.vm.shell for member in self._members):
            lead += _LEAD_REMOTE_S
        instant = {"epoch": self._epoch, "time-us": round((time.time() + lead) * 1e6)}
        await together(member.command("freeze-cp", {**instant}) for member in self._members)
        return await self._each(lambda member: member.command("prepare-cp"))

    async def checkpoint(self, label: str | None = None) -> int:
        began = time.monotonic()
        timeout_s = _LONGEST_TIMEOUT_S
        if self._took_s is not None:
            timeout_s = min(_SHORTEST_TIMEOUT_S + round(10 * self._took_s), timeout_s)
        leader, *others = self._members

        async def commit() -> Any:
            prepared = await self._prepare(timeout_s)
            return await leader.command("commit-cp", {"members": prepared, "label": label})

        try:
            done = await asyncio.wait_for(commit(), timeout_s * len(self._members))
        except (LabError, asyncio.TimeoutError) as error:
            aborts = [m.command("abort-cp", {"epoch": self._epoch}) for m in self._members]
            with suppress(LabError, asyncio.TimeoutError):
                await asyncio.wait_for(together(aborts), _SHORTEST_TIMEOUT_S)
            raise LabError(str(error) or "A member does not answer") from error
        # The checkpoint now exists.  A member that is not told only has more to write next time.
        with suppress(LabError, asyncio.TimeoutError):
            joins = together(member.command("commit-cp", done) for member in others)
            await asyncio.wait_for(joins, timeout_s)

        took = time.monotonic() - began
        if self._interval_s and self._took_s is not None:
            # Go in turn next time if that is likely to fit in the interval.
            fraction = 1 if self._in_turn else 1 / len(self._members)
            self._in_turn = took < fraction * self._interval_s
        self._took_s = took
        return int(done["id"])
