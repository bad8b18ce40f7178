# SPDX-License-Identifier: GPL-2.0-or-later
"""A group from its start to its end."""

import asyncio
import json
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qemu_lab import interrupts, key, options, store
from qemu_lab.errors import LabError
from qemu_lab.files import write_json
from qemu_lab.group import control, link_change, link_key
from qemu_lab.group.coordinator import Coordinator, together, wire
from qemu_lab.group.member import Member, link_args
from qemu_lab.group.pcap import Pcap
from qemu_lab.group.topology import Topology

_POLL_S = 0.05

# What is asked, and where the answer goes; a signal wants none.
Request = tuple[dict[str, Any], asyncio.StreamWriter | None]


def _say(message: str) -> None:
    # The terminal, or the reader of a pipe, may have gone with the signal.
    with suppress(OSError):
        print(f"qemu-lab: {message}", file=sys.stderr)


async def _refuse_encrypted_drives(member: Member) -> None:
    """Each member would choose its own drive's secret for the store that they share, or none."""
    for node in await member.command("query-named-block-nodes", {"flat": True}):
        if node["encrypted"]:
            raise LabError(
                f"'{member.vm.name}' has an encrypted drive, so the group's store has to be "
                "encrypted too; give --key-file a file with a passphrase for it"
            )


@dataclass(frozen=True)
class Settings:
    store: str
    interval_ms: int
    count: int | None
    accel: str | None
    checkpoint: int | None  # to load
    backing_dir: str | None


class Group:
    def __init__(self, topology: Topology, settings: Settings, private: Path) -> None:
        self._topology = topology
        self._settings = settings
        self._private = private
        self._members: list[Member] = []
        self._interval_s = settings.interval_ms / 1000
        self._coordinator = Coordinator(self._members, self._interval_s)
        self._requests: asyncio.Queue[Request] = asyncio.Queue()
        self._answers: list[tuple[asyncio.StreamWriter, dict[str, object]]] = []
        # Why there can be no checkpoints
        self._obstacle = "A store at a URL can only be read" if store.is_url(settings.store) else ""
        # Whether a stop has failed since the last checkpoint
        self._stop_failed = False
        self._pcaps: dict[int, Pcap] = {}  # by their link's number
        self._started = False
        self._ended = False
        self.ids: list[int] = []
        self.last_error = ""
        self.overlay_note = ""  # names the overlays that are left in the end

    @property
    def _overlays(self) -> list[dict[str, str]]:
        return [overlay for member in self._members for overlay in member.overlays]

    def _create_pcaps(self) -> None:
        for number, link in enumerate(self._topology.links, 1):
            if link.pcap:
                ends = [self._topology.vms[name] for name in link.ends]
                self._pcaps[number] = pcap = Pcap(link.pcap, ends)
                if pcap.path != link.pcap:
                    _say(f"'{link.pcap}' exists, so link {number} is captured in '{pcap.path}'")

    def _finish_pcaps(self) -> None:
        for pcap in self._pcaps.values():
            try:
                if self._started:
                    pcap.collect()
                else:
                    pcap.discard()
            except LabError as error:
                self._complain(str(error))

    async def _name_changed_links(self) -> None:
        for number, link in enumerate(self._topology.links, 1):
            now = await link_change.apply(self._topology, self._members, number, {})
            if now["down"] or not link.settings.items() <= now.items():
                _say(f"The checkpoint has a changed link. {link_change.describe(now)}")

    async def _start(self) -> None:
        settings = self._settings
        self._create_pcaps()
        secret = link_key.create(self._private)
        for vm in self._topology.vms.values():
            more = options.key_object()
            if settings.checkpoint is not None:
                more = options.load_cp(settings.store, settings.checkpoint, settings.backing_dir)
                # Not lazily, since a guest would see time pass while it waited for its pages.
                more[-1] += f",member={vm.name},lazy=off"
            more = [*link_args(self._topology, vm, self._pcaps), *more]
            member = Member(self._topology, vm, self._private, secret, settings.accel, more)
            self._members.append(member)
        await together(member.connect() for member in self._members)
        if settings.checkpoint is None and not key.file():
            await together(map(_refuse_encrypted_drives, self._members))
        await wire(self._topology, {m.vm.name: m for m in self._members}, self._private)
        for member in self._members:
            name = member.vm.name
            if not self._obstacle:
                start = {"store": settings.store, "key-secret": key.secret_id()}
                await member.command("start-cp", {**start, "member": name})
            if settings.checkpoint is not None:
                info = store.info(settings.store, settings.checkpoint, name)
                member.off = info["machine"]["powered-off"]
                await member.note_overlays()
        write_json(self._private / control.OVERLAYS, self._overlays)
        # A group that had ended by itself boots again.
        if all(member.off for member in self._members):
            for member in self._members:
                member.off = False
        if settings.checkpoint is None:
            self.ids.append(await self._coordinator.checkpoint())
        else:
            await self._name_changed_links()
        self._started = True
        if len(self.ids) != settings.count:
            await together(member.command("cont") for member in self._members if not member.off)

    def _complain(self, error: str) -> None:
        if error != self.last_error:
            _say(error)
        self.last_error = error

    async def _take(self, label: str | None = None) -> dict[str, object]:
        if self._obstacle:
            return {"error": self._obstacle}
        try:
            self.ids.append(await self._coordinator.checkpoint(label))
        except LabError as error:
            self._complain(f"A checkpoint failed: {error}")
            return {"error": str(error)}
        self._stop_failed = False
        return {"id": self.ids[-1]}

    async def _anyone_runs(self) -> bool:
        for member in self._members:
            member.read_events()
            if member.dead and not self._obstacle:
                self._obstacle = f"{await member.death()}, so the group takes no more checkpoints"
                self._complain(self._obstacle)
        return not all(member.off or member.dead for member in self._members)

    async def _pause(self) -> list[Member]:
        """Returns those that were running."""
        paused = []

        async def pause(member: Member) -> None:
            if (await member.command("query-status"))["status"] in ("running", "suspended"):
                paused.append(member)
            await member.command("stop")

        with suppress(LabError):
            await together(map(pause, self._members))
        return paused

    async def _resume(self, paused: list[Member]) -> None:
        with suppress(LabError):
            await together(member.command("cont") for member in paused)

    async def _take_while_running(self, label: str | None = None) -> dict[str, object]:
        """Pauses the guests for the last checkpoint of --count, so that nothing follows it."""
        last = len(self.ids) + 1 == self._settings.count and not self._obstacle
        paused = await self._pause() if last else []
        answer = await self._take(label)
        if "error" in answer:
            await self._resume(paused)
        return answer

    async def _stop(self, label: str | None) -> dict[str, object]:
        """Takes a checkpoint and ends the group.  If that fails once, the guests may run on."""
        paused = await self._pause()
        answer = await self._take(label)
        if "error" not in answer or self._obstacle:
            self._ended = True
            return answer
        if self._stop_failed or any(member.dead for member in self._members):
            self._ended = True
            outcome = "The group has ended unsaved"
        else:
            self._stop_failed = True
            await self._resume(paused)
            outcome = "The guests run on. A second stop tries again, and else ends them unsaved"
        _say(outcome)
        return {"error": f"{answer['error']}. {outcome}"}

    async def _do(self, request: dict[str, Any]) -> dict[str, object]:
        if "link" in request:
            number, changes = request["link"], request["changes"]
            try:
                return await link_change.apply(self._topology, self._members, number, changes)
            except LabError as error:
                return {"error": str(error)}
        step = self._stop if request.get("stop") else self._take_while_running
        return await step(request.get("label"))

    async def _serve(self) -> None:
        due = time.monotonic() + self._interval_s
        while len(self.ids) != self._settings.count:
            if not await self._anyone_runs():
                await self._take()
                return
            wait = min(due - time.monotonic(), _POLL_S) if self._interval_s else _POLL_S
            if self._requests.empty() and wait <= 0:
                due = max(due, time.monotonic() - self._interval_s) + self._interval_s
                await self._take_while_running()
                continue
            with suppress(asyncio.TimeoutError):
                request, client = await asyncio.wait_for(self._requests.get(), max(wait, 1e-3))
                answer = await self._do(request)
                if client:
                    self._answers.append((client, answer))
                if self._ended:
                    return
                self._send_answers()

    def _send_answers(self) -> None:
        for client, answer in self._answers:
            if "error" in answer:
                answer["error"] = f"{answer['error']}{self.overlay_note}"
            client.write(json.dumps(answer).encode())
            client.close()
        self._answers.clear()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._requests.put_nowait((json.loads(await reader.readline()), writer))

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in interrupts.not_ignored():
            loop.add_signal_handler(number, self._requests.put_nowait, ({"stop": True}, None))
        server = await asyncio.start_unix_server(self._accept, self._private / control.SOCKET)
        try:
            await self._start()
            await self._serve()
        finally:
            await together(member.close() for member in self._members)
            self._finish_pcaps()
            self.overlay_note = control.describe_overlays(self._overlays)
            self._send_answers()
            server.close()
        for member in self._members:
            if member.failed and not self.last_error:
                self.last_error = str(await member.death())


def check_members(topology: Topology, where: str, checkpoint: str | None) -> int:
    """Returns the checkpoint's id."""
    info = store.describe(where, checkpoint)
    stored = [member["name"] for member in info.get("members", [])]
    if not stored:
        raise LabError(f"Checkpoint {info['id']} is of a single VM; use qemu-lab open")
    if set(stored) != set(topology.vms):
        raise LabError(
            f"Checkpoint {info['id']} has the VMs {', '.join(stored)}, "
            f"and the topology {', '.join(topology.vms)}"
        )
    return int(info["id"])


def run(topology: Topology, settings: Settings) -> list[int]:
    """Returns the ids of the new checkpoints."""
    if any(vm.shell for vm in topology.vms.values()):
        key.require_file("Some members run on other hosts")
    with control.private_folder(settings.store) as private:
        group = Group(topology, settings, Path(private))
        asyncio.run(group.run())
    if group.last_error:
        last = f"checkpoint {group.ids[-1]} is the last" if group.ids else "it took no checkpoint"
        raise LabError(f"Not all went well, and {last}: {group.last_error}{group.overlay_note}")
    return group.ids
