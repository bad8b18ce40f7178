# SPDX-License-Identifier: GPL-2.0-or-later
"""QEMU's arguments for the machine that a checkpoint describes.

Someone else's store is data.  So only emulated hardware is taken from it, every back end is
an inert one of ours, and every file is a placeholder that the load fills.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from qemu_lab import arch, options
from qemu_lab.errors import LabError
from qemu_lab.key import secret_id
from qemu_lab.options import escape, given, has, join, split

Properties = dict[str, str]

_CPUS = r"[\w.-]+-(x86_64|arm|riscv)-cpu"
# The devices that we take from a store.  They can reach the host only through a back end.
_EMULATED = re.compile(
    r"virtio-(balloon|blk|gpu|iommu|keyboard|mouse|multitouch|net|rng|scsi|serial|tablet)"
    r"-(device|pci(-(non-)?transitional)?)|virtio-mem(-pci)?|virtio-vga|virtconsole|virtserialport"
    r"|e1000[\w-]*|igb|rtl8139|ne2k_(isa|pci)|pcnet|i82(55\w+|562|801)|vmxnet3|tulip"
    r"|ide-(cd|cf|hd)|isa-ide|piix\d-ide|(ich9-)?ahci|floppy|isa-fdc"
    r"|scsi-(cd|hd)|am53c974|dc390|lsi53c\w+|megasas(-gen2)?|mptsas1068|pvscsi"
    r"|VGA|(isa-)?cirrus-vga|isa-vga|bochs-display|secondary-vga|vmware-svga|ramfb"
    r"|isa-(debug-exit|debugcon|parallel|serial)|pci-serial(-[24]x)?|tpci200|ipoctal232"
    r"|pc-testdev|pci-testdev|edu|i8042|mc146818rtc|i2c-ddc|checkpoint-port"
    r"|pvpanic(-pci)?|i6300esb|ib700|vmclock|vmcoreinfo|vmgenid|pc-dimm|nvdimm"
    r"|pci-bridge(-seat)?|pcie-(pci-bridge|root-port)|ioh3420|i82801b11-bridge|pxb(-pcie)?"
    r"|x3130-upstream|xio3130-downstream|intel-iommu"
    r"|(nec-usb|qemu)-xhci|usb-ehci|(ich9|piix\d)-usb-[eu]hci\d?|pci-ohci"
    r"|usb-(bot|ccid|hub|kbd|mouse|storage|tablet)"
    rf"|(ich9-)?intel-hda|hda-(duplex|micro|output)|AC97|ES1370|cs4231a|gus|sb16|{_CPUS}"
)
# The drivers whose -global settings we take from a store.
_BOARD = re.compile(
    r"PIIX4_PM|ICH9-LPC|mch|(q35|i440FX)-pcihost|cfi\.pflash01|mc146818rtc|hpet|isa-fdc"
    rf"|(kvm-|isa-)pit|(kvm-)?(io)?apic(-common)?|kvmvapic|i8042|virtio-mmio|{_CPUS}"
    r"|(x86_64|aarch64|arm|riscv)-cpu"
)
# KVM turns these on by itself, and TCG would warn.
_KVM_DEFAULTS = re.compile(r"kvmclock(-stable-bit)?|kvm-(nopiodelay|asyncpf|steal-time|pv-eoi)")
_HOST_SIDE = {"pcap", "ebpf-rss-fds", "iothread", "iothread-vq-mapping", "ioeventfd"}
# Values that a device reports, but that must not be given to -device, as "DRIVER KEY=VALUE".
_NOT_SETTABLE = re.compile(
    r"virtio-mem(-pci)? size=.*|nvdimm label-size=0|usb-\w+ attached=.*|vmgenid guid=.*"
    # As a setting, this would shrink the CD's sectors from 2,048 bytes.
    r"|scsi-cd physical_block_size=512"
)
_INERT = {"chardev": "null", "audiodev": "none"}
_BACK_END_KEYS = {"drive", "blockdev", "netdev", "chardev", "audiodev", "romfile"}
# For each kind of component that becomes one option: that option, and the keys that we pass on.
# QEMU writes just these keys, but we need a list of our own, since a forged store may have others.
ALLOWED_OPTIONS = {
    "machine": (
        "-machine",
        r"acpi|default-bus-bypass-iommu|fd-bootchk|graphics|hmat|hpet|i8042|max-fw-size"
        r"|max-ram-below-4g|memory-backend|nvdimm|pic|pit|sata|smbus|smm|usb|vmport"
        r"|x-south-bridge|ioapic2|isa-serial|pcie|rtc|x-option-roms"
        r"|compact-highmem|dtb-randomness|gic-version|highmem|highmem-ecam|highmem-mmio"
        r"|highmem-mmio-size|highmem-redists|iommu|its|mte|ras|secure|virtualization"
        r"|aclint|aia|aia-guests",
    ),
    "smp": ("-smp", r"cpus|maxcpus|sockets|clusters|dies|modules|cores|threads"),
    "memory": ("-m", r"size|maxmem|slots"),
    "backend": ("-object", r"id|size|x-use-canonical-path-for-ramblock-id"),
    "numa": ("-numa", r"nodeid|memdev|cpus"),
    "rtc": ("-rtc", r"clock"),
    "action": ("-action", r"reboot"),
}
_TYPES = {"backend": "memory-backend-ram", "numa": "node"}
_FORMATS = re.compile(r"bochs|cloop|dmg|luks|parallels|qcow|qcow2|qed|vdi|vhdx|vmdk|vpc")
# The option that names an image's secret.  An image that is not encrypted ignores it.
_SECRET_KEYS = {"luks": "key-secret", "qcow2": "encrypt.key-secret"}
_PLACEHOLDER_MAX = 1 << 31


def generation_id_args(architecture: str, args: Sequence[str]) -> list[str]:
    """What gives the user's machine a VM generation id, if it has none and can have one."""
    machine = options.machine(args)
    firmware = [*given(args, "-bios"), machine.get("firmware", "")]
    # fw_cfg has DMA, which the device needs, from the machine types of QEMU 2.5 on.
    is_pc = re.fullmatch(r"pc|q35|pc-(i440fx|q35)-(?!2\.4$).*", machine.get("type", "pc"))
    if architecture == arch.X86:
        fits = is_pc and machine.get("acpi") not in ("off", "no", "false", "n")
    else:
        # QEMU does not describe the device in a tree that it is given.
        own_tree = has(args, "-dtb") or "dtb" in machine
        fits = machine.get("type", "").startswith("virt") and not own_tree
    if (
        not fits
        # qboot halts at the device's ACPI table.
        or any("qboot" in Path(file).name for file in firmware)
        or any(split(text, "driver").get("driver") == "vmgenid" for text in given(args, "-device"))
        # That file may have any of the above.
        or has(args, "-readconfig")
    ):
        return []
    return ["-device", "vmgenid"]


def _name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]*", text, re.ASCII):
        raise LabError(f"The checkpoint's description has a malformed name: {text!r}")
    return text


def _pairs(component: dict[str, Any]) -> list[tuple[str, str]]:
    return [(_name(p.partition("=")[0]), p.partition("=")[2]) for p in component["properties"]]


class Machine:
    """`description` is from qemu-cp info.  Back ends in `user_args` take the place of ours."""

    def __init__(
        self,
        description: dict[str, Any],
        scratch: Path,
        user_args: Sequence[str] = (),
        find_images: bool = True,
    ) -> None:
        self._description = description
        self._scratch = scratch
        self._user_args = user_args
        self._find_images = find_images
        self._drives = {drive["name"]: drive for drive in description["drives"]}
        self._back_ends: dict[str, list[str]] = {}
        self._netdevs: dict[str, str] = {}
        self.unplugged: list[str] = []  # the netdevs that lead nowhere

    def _all(self, kind: str) -> list[Properties]:
        return [dict(_pairs(c)) for c in self._description["hardware"] if c["kind"] == kind]

    @property
    def arch(self) -> str:
        if (name := str(self._description["arch"])) not in arch.ALL:
            raise LabError(f"The checkpoint's architecture, {name!r}, is unknown to this version")
        return name

    @property
    def icount_shift(self) -> str | None:
        return next((_name(icount.get("shift", "")) for icount in self._all("icount")), None)

    @property
    def has_serial(self) -> bool:
        return bool(self._all("serial"))

    def args(self, console: str) -> list[str]:
        """QEMU's arguments, with the user's.  `console` is the first serial port's back end."""
        try:
            hardware = [*self._board(), *self._firmware(), *self._devices()]
        except (KeyError, ValueError) as error:
            raise LabError(f"The checkpoint's description is malformed: {error}") from error
        back_ends = [arg for args in self._back_ends.values() for arg in args]
        return ["-nodefaults", *back_ends, *hardware, *self._user_args, *self._ports(console)]

    def _given(self, option: str, key: str, value: str) -> bool:
        pattern = rf"(^|,)({key}=)?{re.escape(value)}(,|$)"
        return any(re.search(pattern, text) for text in given(self._user_args, option))

    def _board(self) -> Iterator[str]:
        yield from ("-machine", _name(self._description["type"]))
        for component in self._description["hardware"]:
            if component["kind"] not in ALLOWED_OPTIONS:
                continue
            option, keys = ALLOWED_OPTIONS[component["kind"]]
            pairs = [(key, value) for key, value in _pairs(component) if re.fullmatch(keys, key)]
            if component["kind"] == "backend" and self._given(option, "id", dict(pairs)["id"]):
                continue
            yield from (option, join(pairs, _TYPES.get(component["kind"])))
        features = [pair for cpu in self._all("cpu") for pair in cpu.items()]
        features = [(f, on) for f, on in features if on == "off" or not _KVM_DEFAULTS.fullmatch(f)]
        yield from ("-cpu", join(features, _name(self._description["cpu"])))
        for setting in self._all("global"):
            if _BOARD.fullmatch(setting["driver"]) and setting["property"] not in _BACK_END_KEYS:
                yield from ("-global", join(setting.items()))

    def _placeholder(self, name: str, size: str) -> str:
        """A file of zeros.  Its name matters to fw_cfg, and its size sets that of a RAM block."""
        folder = self._scratch / str(len(list(self._scratch.iterdir())))
        folder.mkdir()
        with open(folder / Path(name).name, "xb") as file:
            file.truncate(min(int(size), _PLACEHOLDER_MAX))
        return file.name

    def _firmware(self) -> Iterator[str]:
        # Its firmware is in RAM, and so comes from the checkpoint.
        if self.arch == arch.RISCV:
            yield from ("-bios", "none")
        for bios in self._all("firmware"):
            yield from ("-bios", self._placeholder("bios", bios["size"]))
        for rom in self._all("rom"):
            rom = {"romfile": self._placeholder(rom["name"], "512"), "bootindex": rom["bootindex"]}
            yield from ("-option-rom", join(rom.items()))
        for index, flash in enumerate(self._all("flash")):
            if drive := self._attach(flash).get("drive"):
                yield from ("-machine", f"pflash{index}={drive}")

    def _ports(self, console: str) -> Iterator[str]:
        for kind in "serial", "parallel":
            for index in range(len(given(self._user_args, f"-{kind}")), len(self._all(kind))):
                yield from (f"-{kind}", console if (kind, index) == ("serial", 0) else "null")

    def _devices(self) -> Iterator[str]:
        for index, netdev in enumerate(self._all("netdev")):
            self._add_netdev(netdev, index)
        for device in self._all("device"):
            driver = device["driver"]
            if _EMULATED.fullmatch(driver):
                yield from ("-device", join(self._attach(device).items()))
            elif not self._given("-device", "driver", driver):
                raise LabError(
                    f"Device {driver!r} may reach the host, so it is not taken from a store; "
                    "give its -device option after -- to qemu-lab open or simulate "
                    "(in place of run, use record and then simulate)"
                )

    def _attach(self, stored: Properties) -> Properties:
        """Give a device back ends in place of those that it had."""
        driver = stored.get("driver")
        device = {
            key: value
            for key, value in stored.items()
            if key not in _HOST_SIDE and not _NOT_SETTABLE.fullmatch(f"{driver} {key}={value}")
        }
        if device.get("romfile"):
            device["romfile"] = self._placeholder(device["romfile"], device.get("romsize", "512"))
        if "netdev" in device:
            device["netdev"] = self._netdevs[device["netdev"]]
        for key, id in device.items():
            # A device with several ports numbers them.
            kind = key.rstrip("0123456789")
            if kind in _INERT and not self._given(f"-{kind}", "id", id):
                self._back_ends[f"{kind} {id}"] = [f"-{kind}", f"{_INERT[kind]},id={_name(id)}"]
        if "drive" in device:
            self._add_drive(device["drive"], ["-drive", f"if=none,id={_name(device['drive'])}"])
        elif name := device.pop("blockdev", None):
            device["drive"] = f"stored{len(self._back_ends)}"
            self._add_drive(name, ["-blockdev", f"node-name={device['drive']}"])
        return device

    def _add_netdev(self, netdev: Properties, index: int) -> None:
        # The ids that QEMU makes up for -nic are not valid in -netdev.
        name = netdev["id"] if netdev["id"][:1].isalpha() else f"nic{index}"
        self._netdevs[netdev["id"]] = _name(name)
        if not self._given("-netdev", "id", name):
            options = f"cp-sink,id={name},vnet-hdr={_name(netdev['vnet-hdr'])}"
            self._back_ends[f"netdev {name}"] = ["-netdev", options]
            self.unplugged.append(name)

    def _add_drive(self, name: str, option: list[str]) -> None:
        drive = self._drives[name]
        backing = drive.get("backing", {})
        # A forged image could attack its parser, so it must be raw or known to this user's QEMU.
        # If we open it, the load checks its contents; if not, the load asks for its folder.
        trusted = backing.get("own") or backing.get("format") == "raw"
        if self._find_images and trusted and os.path.isfile(backing.get("path", "")):
            format = backing["format"] if _FORMATS.fullmatch(backing["format"]) else "raw"
            option[1] += f",driver={format},file.driver=file,file.filename="
            option[1] += escape(backing["path"])
            if format in _SECRET_KEYS and (secret := secret_id()):
                option[1] += f",{_SECRET_KEYS[format]}={secret}"
        elif drive["size"] or drive["writable"]:
            option[1] += f",driver=null-co,read-zeroes=on,size={drive['size']}"
        if not drive["writable"]:
            option[1] += ",read-only=on"
        self._back_ends[f"drive {name}"] = option
