# SPDX-License-Identifier: GPL-2.0-or-later
"""Changing a link of a running group.  Its settings go by the names that set-cp-link has."""

from typing import Any

from qemu_lab.errors import LabError, UsageError
from qemu_lab.group import control
from qemu_lab.group.coordinator import together
from qemu_lab.group.member import Member, link_id
from qemu_lab.group.topology import Topology, quantity

Settings = dict[str, Any]


def ask(where: str, number: int, given: dict[str, str | None], down: bool | None) -> Settings:
    """From another process.  `given` has the topology's keys.  Returns what the link then has."""

    def parse(key: str, scale: float = 1) -> int | None:
        return None if given[key] is None else round(quantity(key, given[key], f"--{key}") * scale)

    try:
        changes = {"delay-us": parse("delay"), "bandwidth": parse("bandwidth")}
        changes |= {"loss-ppm": parse("loss", 1e6), "down": down}
    except ValueError as error:
        raise UsageError(str(error)) from error
    answers, _ = control.ask_each(where, {"link": number, "changes": changes})
    return {**answers[0], "groups": len(answers)}


async def apply(
    topology: Topology, members: list[Member], number: int, changes: Settings
) -> Settings:
    """In the coordinator: changes each end that is left, and returns what the link then has."""
    if not 1 <= number <= (count := len(topology.links)):
        raise LabError(f"There is no link {number}; the group has {count} link{'s' * (count != 1)}")
    names = topology.links[number - 1].ends
    if not (ends := [each for each in members if each.vm.name in names and not each.dead]):
        raise LabError(f"All VMs of link {number} have ended")
    request = {"id": link_id(number), **changes}
    settings = await together(end.command("set-cp-link", request) for end in ends)
    return {"link": number, "ends": names, **settings[0]}


def _amount(value: int, units: list[str]) -> str:
    power = max(n for n in range(len(units)) if value >= 1000**n or n == 0)
    return f"{value / 1000**power:.15g}{units[power]}"


def describe(link: Settings) -> str:
    bandwidth = _amount(link["bandwidth"], ["bit", "kbit", "Mbit", "Gbit"])
    return (
        f"Link {link['link']} ({', '.join(link['ends'])}) is {'down' if link['down'] else 'up'}: "
        f"delay {_amount(link['delay-us'], ['us', 'ms', 's'])}, "
        f"bandwidth {bandwidth if link['bandwidth'] else 'unlimited'}, "
        f"loss {link['loss-ppm'] / 1e4:g}%."
    )
