# SPDX-License-Identifier: GPL-2.0-or-later
"""The devices that QEMU has, and machines to put them in.  No back end reaches the host."""

import re
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from rig import guests
from rig.paths import QEMU, escape
from rig.vm import VM
from rig.wait import wait_until

_MAILBOX = 0x200000

# What follows the driver's name, or else comes before it as "OPTION VALUE".  @ is a new name.
_DRIVE = "-drive if=none,id=d@,driver=null-co,read-zeroes=on,size=1M", "drive=d@"
_MEMORY = "-object memory-backend-ram,id=m@,size=2M", "memdev=m@"
_BMC = "-device ipmi-bmc-sim,id=b@", "bmc=b@"
_NEEDS: dict[str, tuple[str, ...]] = {
    r"virtio-blk.*|(ide|scsi)-(hd|cd|cf)|usb-storage|sd-card.*|nvme-ns|ufs-lu": _DRIVE,
    r"floppy": ("-drive if=none,id=d@,driver=null-co,read-zeroes=on,size=1440K", "drive=d@"),
    r"nvme": ("serial=@",),
    r"virtio-net.*|e1000.*|igb|i82(5..\w*|801)|ne2k.*|pcnet|rtl8139|tulip|vmxnet3|usb-net": (
        "-netdev hubport,id=n@,hubid=@",
        "netdev=n@",
    ),
    r"(isa|pci|usb)-serial|isa-(parallel|debugcon)|virtconsole|virtserialport|usb-braille": (
        "-chardev null,id=c@",
        "chardev=c@",
    ),
    r"pci-serial-.x|ipoctal232": ("-chardev null,id=c@", "chardev1=c@"),
    r"AC97|ES1370|adlib|cs4231a|gus|sb16|hda-.*|usb-audio|virtio-sound.*": (
        "-audiodev none,id=a@",
        "audiodev=a@",
    ),
    r"pc-dimm|nvdimm|virtio-p?mem.*|acpi-erst|ivshmem-plain": _MEMORY,
    r"virtio-crypto.*": ("-object cryptodev-backend-builtin,id=y@", "cryptodev=y@"),
    r"virtio-9p.*": ("-fsdev synth,id=f@", "fsdev=f@", "mount_tag=t"),
    r".*-ipmi(-bt|-kcs)?": _BMC,
    r"ipmi-bmc-extern": ("-chardev null,id=c@", "chardev=c@"),
    r"kvaser_pci": ("-object can-bus,id=k@", "canbus=k@"),
    r"(ctucan|mioe3680|pcm3680)_pci": ("-object can-bus,id=k@", "canbus0=k@", "canbus1=k@"),
    r"pci-bridge.*": ("chassis_nr=@",),
    r"pcie-root-port|ioh3420": ("chassis=@",),
    r"x3130-upstream": ("-device ioh3420,id=r@,chassis=@", "bus=r@"),
    r"xio3130-downstream": (
        *("-device ioh3420,id=r@,chassis=@", "-device x3130-upstream,id=u@,bus=r@"),
        *("bus=u@", "chassis=@", "slot=1"),
    ),
    r"pxb.*": ("bus_nr=2",),
    r"pxb-cxl|cxl-.*": ("-machine cxl=on",),
    r"cxl-(rp|upstream|downstream|type3|switch.*)": ("-device pxb-cxl,id=x,bus_nr=2",),
    r"cxl-(upstream|downstream|type3|switch.*)": ("-device cxl-rp,id=r,bus=x,chassis=1",),
    r"cxl-(downstream|switch.*)": ("-device cxl-upstream,id=u,bus=r",),
    r"cxl-rp": ("bus=x", "chassis=1"),
    r"cxl-(upstream|type3)": ("bus=r",),
    r"cxl-downstream": ("bus=u", "chassis=2"),
    r"cxl-switch.*": ("bus=pcie.0", "target=u"),
    r"cxl-type3": ("-object memory-backend-ram,id=m,size=256M", "volatile-memdev=m"),
    r"i8042": ("-machine i8042=off",),
    r"vmmouse": ("-machine vmport=on", "i8042=i8042"),
    r"isa-serial": ("index=1",),
    r"i2c-.*|smbus-ipmi": ("address=@",),
    r"loader": ("addr=0x300000", "data=1", "data-len=4"),
    r"usb-mtp": ("rootdir=FOLDER", "readonly=on"),
    r"qemu64-x86_64-cpu": ("-smp 1,maxcpus=2", "socket-id=0", "core-id=1", "thread-id=0"),
}
# By the bus that a device is on
_CONTROLLERS = {
    "usb-bus": "qemu-xhci",
    "SCSI": "virtio-scsi-pci",
    "HDA": "intel-hda",
    "sd-bus": "sdhci-pci",
    "nvme-bus": "nvme,serial=1",
    "ufs-bus": "ufs",
    "IndustryPack": "tpci200",
    "virtio-serial-bus": "virtio-serial-pci",
}
_ON_Q35 = r"cxl-.*|pxb-.*|pcie-.*|ioh3420|x.*3130-.*|.*-iommu(-pci)?|AMDVI-PCI|isa-(fdc|ide)"


@cache
def buses() -> dict[str, str]:
    """The bus of each device that -device takes.  One CPU model stands for them all."""
    text = subprocess.check_output([QEMU, "-device", "help"], text=True)
    found = dict(re.findall(r'^name "([^"]+)"(?:, bus ([\w-]+))?', text, re.MULTILINE))
    return {
        driver: bus
        for driver, bus in found.items()
        if not driver.endswith("-x86_64-cpu") or driver == "qemu64-x86_64-cpu"
    }


def board(driver: str) -> str:
    if buses()[driver] == "virtio-bus" or driver == "mc146818rtc":
        return "microvm,rtc=off"
    return "q35" if re.fullmatch(_ON_Q35, driver) else "pc,nvdimm=on"


def device_args(driver: str, number: int, folder: Path) -> list[str]:
    """With the back ends that it needs, but without its controller."""
    args, properties = [], [driver, f"id=dev{number}"]
    for pattern, needs in _NEEDS.items():
        for need in needs if re.fullmatch(pattern, driver) else ():
            need = need.replace("@", str(number)).replace("FOLDER", escape(folder))
            if need.startswith("-"):
                args += need.split(" ", 1)
            else:
                properties.append(need)
    if buses()[driver] == "PCI" and any(p.startswith("netdev=") for p in properties):
        # iPXE takes longer to start than all the rest.
        properties.append("romfile=")
    args += ["-device", ",".join(properties)]
    if driver.startswith("ipmi-bmc-"):
        args += ["-device", f"isa-ipmi-kcs,bmc=dev{number}"]
    return args


def probe_args(machine: str) -> list[str]:
    """A guest that keeps reading the registers of all devices."""
    kernel = guests.built("probe") / "probe.elf"
    return ["-nodefaults", "-accel", "tcg", "-machine", machine, "-m", "32", "-kernel", str(kernel)]


def machine_args(drivers: Sequence[str], folder: Path) -> list[str]:
    """All of them must have the same board()."""
    args = probe_args(board(drivers[0]))
    if not board(drivers[0]).startswith("microvm"):
        args += ["-m", "slots=4,maxmem=1G"]
    for bus in sorted({buses()[driver] for driver in drivers} & _CONTROLLERS.keys()):
        args += ["-device", _CONTROLLERS[bus]]
    for number, driver in enumerate(drivers, 1):
        args += device_args(driver, number, folder)
    return args


def wait_rounds(vm: VM, rounds: int = 2) -> None:
    """Until the probe has been through all devices so many more times."""

    def done() -> int:
        return int(vm.hmp(f"xp /1wu {_MAILBOX}").split()[-1])

    goal = done() + rounds
    wait_until(lambda: done() >= goal, "the guest to read its devices", 120, 0.01)
