# SPDX-License-Identifier: GPL-2.0-or-later
"""What the Linux guests of a group do."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from rig import guests
from rig.bare import tsc_hz
from rig.linux import Linux, linux_args
from rig.vm import VM
from rig.wait import wait_until


def member_args(accel: str = "tcg") -> list[str | Path]:
    initrd = guests.built("group") / "initrd.cpio"
    return [*linux_args(accel, ram=160, nic=None, append="ipv6.disable=1"), "-initrd", initrd]


def address(index: int) -> str:
    return f"10.9.0.{index + 1}"


def boot(vms: Iterable[VM]) -> list[Linux]:
    def one(index: int, vm: VM) -> Linux:
        guest = Linux(vm)
        guest.wait_boot(600)
        guest.run(f"ip address flush dev eth0; ip address add {address(index)}/24 dev eth0")
        return guest

    with ThreadPoolExecutor() as pool:
        return [f.result() for f in [pool.submit(one, *each) for each in enumerate(vms)]]


def start_tokens(ring: list[Linux]) -> None:
    for index, guest in reversed(list(enumerate(ring))):
        after = address((index + 1) % len(ring))
        guest.start(f"tokens {after} {'' if index else 'first'} >/dev/ttyS0")
        guest.run("until grep -q :1B58 /proc/net/udp; do sleep 0.1; done")


def check_tokens(vms: Iterable[VM]) -> None:
    """Every token goes round several more times, and none has come out of turn."""
    for vm, since in [(vm, vm.console.position) for vm in vms]:

        def reports(vm: VM = vm, since: int = since) -> list[str] | None:
            vm.check_alive()
            found = re.findall(r"<round \d+, (\d+) wrong>", vm.console.text(since))
            return found if len(found) >= 4 else None

        assert set(wait_until(reports, "all tokens to go round")) == {"0"}


def start_clocks(guest: Linux, seconds: int) -> None:
    guest.start(f"clocks {seconds * 100} >/dev/ttyS0")


@dataclass(frozen=True)
class Sleep:
    """In milliseconds.  `began` is by the TSC, which under TCG keeps step with `guest-ns`."""

    began: float
    monotonic: float
    real: float
    tsc: float

    @property
    def steps(self) -> tuple[float, float, float]:
        return self.monotonic, self.real, self.tsc


def sleeps(vm: VM) -> list[Sleep]:
    """Those that start_clocks() began, once they are over."""
    found = wait_until(
        lambda: re.search(r"<clocks>\n([^<]*)</clocks>", vm.console.text()),
        "the guest to end its sleeps",
        timeout=300,
        interval=0.5,
    )
    rows = [[int(word) for word in line.split()] for line in found[1].splitlines()]
    khz = tsc_hz() / 1000
    return [
        Sleep(a[2] / khz, (b[0] - a[0]) / 1000, (b[1] - a[1]) / 1000, (b[2] - a[2]) / khz)
        for a, b in pairwise(rows)
    ]


def tcp_counters(guest: Linux) -> dict[str, int]:
    names, values = guest.run("grep ^Tcp: /proc/net/snmp").splitlines()
    return dict(zip(names.split()[1:], map(int, values.split()[1:]), strict=True))
