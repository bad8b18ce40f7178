# SPDX-License-Identifier: GPL-2.0-or-later
"""Writable flash is both memory and a drive, and a load restores both."""

from contextlib import ExitStack, closing
from pathlib import Path

from rig.disks import KIB, Drive, digest
from rig.oracle import load_args, start, take
from rig.paths import escape
from rig.qtest import Qtest, qtest_args
from rig.vm import VM


class Flash:
    """A VM with a writable flash chip, programmed through its registers."""

    SIZE = 64 * KIB
    ADDRESS = (1 << 32) - 2 * SIZE

    def __init__(self, stack: ExitStack, folder: Path, *args: str):
        code, self.image = folder / "code.raw", folder / "vars.raw"
        if not code.exists():
            code.write_bytes(b"\xf4" * self.SIZE)  # hlt
            self.image.write_bytes(b"\xff" * self.SIZE)
        machine = [
            *("-nodefaults", "-accel", "tcg", "-m", "16", *qtest_args(folder / "qtest")),
            *("-drive", f"if=pflash,format=raw,readonly=on,file={escape(code)}"),
            *("-drive", f"if=pflash,format=raw,id=vars,file={escape(self.image)}"),
        ]
        self.vm = stack.enter_context(VM([*machine, *args]))
        self.drive = Drive(self.vm, folder, "vars")
        self.qtest = stack.enter_context(closing(Qtest(folder / "qtest")))

    def command(self, offset, *values):
        for value in (*values, 0xFF):  # the last returns to reading
            self.qtest.ask(f"writeb {self.ADDRESS + offset} {value}")

    def program(self, offset, byte):
        self.command(offset, 0x10, byte)

    def erase(self, offset):
        self.command(offset, 0x20, 0xD0)

    def assert_holds(self, programmed):
        expected = bytes(programmed.get(i, 0xFF) for i in range(self.SIZE))
        assert self.vm.read_memory(self.ADDRESS, self.SIZE) == expected
        assert self.drive.copy().read_bytes() == expected


def test_programmed_flash_loads_in_memory_and_in_its_drive(tmp_path, store):
    states = [{0: 1}, {0: 1, 9000: 2}, {9000: 2}]
    with ExitStack() as stack:
        flash = Flash(stack, tmp_path)
        flash.program(0, 1)
        start(flash.vm, store)
        flash.program(9000, 2)
        take(flash.vm)
        flash.erase(0)
        take(flash.vm)
        flash.program(20000, 3)
        for id in (1, 0, 2):
            flash.vm.qmp("load-cp", id=id)
            flash.assert_holds(states[id])
            assert flash.image.read_bytes() == flash.drive.copy().read_bytes()
            flash.program(30000, 4)
        before = digest(flash.image)
        other = Flash(stack, tmp_path, *load_args(store, 1))
        other.assert_holds(states[1])
        assert digest(flash.image) == before


def test_flash_survives_two_loads_without_a_resume(tmp_path, store):
    with ExitStack() as stack:
        flash = Flash(stack, tmp_path)
        start(flash.vm, store)
        flash.program(0, 1)
        take(flash.vm)
        flash.program(9000, 2)
        flash.vm.qmp("stop")
        flash.vm.qmp("load-cp", id=0)
        flash.vm.qmp("load-cp", id=1)
        flash.assert_holds({0: 1})
        flash.vm.qmp("cont")
        flash.assert_holds({0: 1})
        flash.vm.quit()
