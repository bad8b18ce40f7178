# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-cp export and diff, against what stock commands read from the VM."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import termios

import pytest

from rig import guests, reader, tool
from rig.bare import GIB, MAILBOX_ADDRESS, MIB, PAGE, Workload
from rig.disks import (
    KIB,
    SIZE,
    Drive,
    History,
    allocated,
    create,
    digest,
    drive,
    format_of,
    idle_args,
    overlay,
    qemu_img,
)
from rig.linux import Linux, linux_args
from rig.oracle import advance, start, take
from rig.paths import QEMU_CP, QEMU_IMG
from rig.vm import VM
from rig.wait import wait_until

RAM = 24 * MIB
GUEST = Workload(mib=2, pages=50, cpus=2, ram_mib=RAM // MIB)
REGISTERS_32 = [f"e{name}" for name in ("ax", "bx", "cx", "dx", "si", "di", "bp", "sp", "ip")]
REGISTERS_64 = [f"r{name[1:]}" for name in REGISTERS_32] + [f"r{n}" for n in range(8, 16)]


def gdb(core, *commands):
    argv = ["gdb", "-nx", "-batch", "-iex", "set debuginfod enabled off", "-c", core]
    for command in commands:
        argv += ["-ex", command]
    result = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def core_memory(core, address, size):
    file = core.with_suffix(".bin")
    gdb(core, f"dump binary memory {file} {address:#x} {address + size:#x}")
    return file.read_bytes()


def virtual_memory(vm, address, size, folder):
    vm.qmp("memsave", val=address, size=size, filename=str(folder / "memsave"))
    return (folder / "memsave").read_bytes()


def registers(vm, cpu=0):
    text = vm.hmp(f"info registers {cpu}")
    return {name.lower(): int(value, 16) for name, value in re.findall(r"(\w+) ?=(\w{8,})", text)}


def assert_registers(core, vm, names, cpu=0):
    shown = gdb(core, f"thread {cpu + 1}", f"info registers eflags {' '.join(names)}")
    found = {name: int(value, 16) for name, value in re.findall(r"(?m)^(\w+) +0x(\w+)", shown)}
    expected = registers(vm, cpu)
    flags = expected[f"{names[0][0]}fl"]
    assert found == {"eflags": flags} | {name: expected[name] for name in names}


def assert_same_disk(image, expected):
    qemu_img("check", "-f", "qcow2", image)
    qemu_img("compare", "-f", "qcow2", "-F", format_of(expected), image, expected)
    info = json.loads(subprocess.check_output([QEMU_IMG, "info", "--output=json", image]))
    assert info["virtual-size"] == expected.stat().st_size
    assert "backing-filename" not in info


def differing(a, b):
    """The offsets of the 4 KiB blocks that differ."""
    return [at for at in range(0, max(len(a), len(b)), PAGE) if a[at:][:PAGE] != b[at:][:PAGE]]


def blocks(ranges, key):
    return [at for r in ranges for at in range(r[key], r[key] + r["length"], PAGE)]


def assert_disk_diff(history, store, a, b, *options):
    old, new = (memoryview(history.copies[id]["disk"].read_bytes()) for id in (a, b))
    ranges = tool.query("diff", store, a, b, *options)["disks"]
    assert blocks(ranges, "offset") == differing(old, new)
    assert {r["name"] for r in ranges} <= {"disk"}


@pytest.mark.parametrize("machine", ["pc", "q35"])
def test_ram_and_core_are_those_of_the_checkpoint(accel, machine, store, tmp_path):
    ram, core = tmp_path / "ram", tmp_path / "core"
    with VM(GUEST.args(accel, machine)) as vm:
        advance(vm)
        start(vm, store)
        advance(vm, 100)
        vm.qmp("stop")
        take(vm, label="here")
        result = tool.query("export", store, "here", "--ram", ram, "--core", core)
        assert result["id"] == 1
        assert [file["file"] for file in result["files"]] == [str(ram), str(core)]

        expected = vm.read_memory(0, RAM)
        assert ram.read_bytes() == expected
        assert core_memory(core, 0, RAM) == expected
        assert core_memory(core, 4 * GIB - PAGE, PAGE - 1) == vm.read_memory(
            4 * GIB - PAGE, PAGE - 1
        )
        for cpu in 0, 1:
            assert_registers(core, vm, REGISTERS_64, cpu)
    assert max(allocated(ram), allocated(core)) < 4 * MIB


def test_a_running_guest_has_the_registers_and_memory_that_a_load_gives(accel, store, tmp_path):
    ram, core = tmp_path / "ram", tmp_path / "core"
    with VM(GUEST.args(accel)) as vm:
        advance(vm)
        start(vm, store)
        advance(vm, 100)
        take(vm)
        vm.qmp("stop")
        vm.qmp("load-cp", id=1)
        tool.run("export", store, 1, "--ram", ram, "--core", core)
        assert ram.read_bytes() == vm.read_memory(0, RAM)
        for cpu in 0, 1:
            assert_registers(core, vm, REGISTERS_64, cpu)


def test_the_notes_are_those_of_dump_guest_memory(store, tmp_path):
    def notes(core):
        text = subprocess.check_output(["readelf", "-lW", core], text=True)
        offset, size = (int(n, 16) for n in re.search(r"NOTE +(\w+) \w+ \w+ (\w+)", text).groups())
        return core.read_bytes()[offset : offset + size]

    with VM(GUEST.args("tcg")) as vm:
        advance(vm)
        vm.qmp("stop")
        start(vm, store)
        vm.qmp("dump-guest-memory", paging=False, protocol=f"file:{tmp_path}/stock")
    tool.run("export", store, 0, "--core", tmp_path / "core")
    assert notes(tmp_path / "core") == notes(tmp_path / "stock")


@pytest.mark.measures_memory
def test_ram_above_4_gib_is_at_its_address(store, tmp_path):
    guest = Workload(mib=2, pages=50, base=4 * GIB, ram_mib=64)
    ram, core = tmp_path / "ram", tmp_path / "core"
    with VM(guest.args("tcg", "pc,max-ram-below-4g=32M")) as vm:
        advance(vm)
        vm.qmp("stop")
        start(vm, store)
        before = vm.read_memory(4 * GIB, 2 * MIB)
        vm.qmp("cont")
        advance(vm, 20)
        vm.qmp("stop")
        take(vm)
        # Far too little address space to hold the file in memory.
        limit = ["prlimit", f"--as={512 * MIB}"]
        tool.run("export", store, 1, "--ram", ram, "--core", core, wrapper=limit)

        assert ram.stat().st_size == 4 * GIB + 32 * MIB
        assert allocated(ram) < 4 * MIB
        with ram.open("rb") as file:
            for address, size in (0, 33 * MIB), (4 * GIB - MIB, 33 * MIB):
                assert os.pread(file.fileno(), size, address) == vm.read_memory(address, size)
        after = vm.read_memory(4 * GIB, 2 * MIB)
    assert core_memory(core, 4 * GIB, 2 * MIB) == after
    high = [at - 4 * GIB for at in blocks(tool.query("diff", store, 0, 1)["ram"], "address")]
    assert [at for at in high if at >= 0] == differing(before, after) != []


def test_ram_takes_in_numa_nodes_and_dimms_but_not_a_frame_buffer(store, tmp_path):
    args = [*idle_args(), "-S", "-m", "16,slots=1,maxmem=1G", "-device", "VGA"]
    for name in "a", "b", "dimm":
        args += ["-object", f"memory-backend-ram,id={name},size=8M"]
    args += ["-numa", "node,memdev=a", "-numa", "node,memdev=b", "-device", "pc-dimm,memdev=dimm"]
    places = [7 * MIB, 9 * MIB, 4 * GIB + MIB]
    for address in places:
        args += ["-device", f"loader,addr={address},data={address},data-len=8"]
    with VM(args) as vm:
        start(vm, store)
    tool.run("export", store, 0, "--ram", tmp_path / "ram")
    assert (tmp_path / "ram").stat().st_size == 4 * GIB + 8 * MIB
    with (tmp_path / "ram").open("rb") as file:
        assert [int.from_bytes(os.pread(file.fileno(), 8, at), "little") for at in places] == places


@pytest.mark.parametrize("levels", [2, 3, 5])
def test_gdb_reads_the_core_of_a_guest_in_another_paging_mode(levels, store, tmp_path):
    core = tmp_path / "core"
    kernel = guests.built("paged") / f"{levels}-levels.elf"
    with VM([*idle_args(), "-cpu", "max", "-kernel", kernel]) as vm:
        wait_until(lambda: "600df00d" in vm.hmp("info registers"), "the guest to halt")
        vm.qmp("stop")
        start(vm, store)

        tool.run("export", store, 0, "--core", core)
        assert core_memory(core, 0, 16 * MIB) == vm.read_memory(0, 16 * MIB)
        if levels < 5:
            assert_registers(core, vm, REGISTERS_32)

        tool.run("export", store, 0, "--core", core, "--paging")
        assert core_memory(core, 0xC000_0000, 2 * PAGE) == b"\x22" * PAGE + b"\x11" * PAGE
        large = 0xC040_0000, 2 * MIB
        assert core_memory(core, *large) == virtual_memory(vm, *large, tmp_path)


def test_gdb_reads_linux_by_its_virtual_addresses(store, tmp_path):
    core = tmp_path / "core"
    with VM(linux_args(ram=128, nic=None)) as vm:
        Linux(vm).wait_boot()
        wait_until(lambda: "HLT=1" in vm.hmp("info registers"), "Linux to idle")
        vm.qmp("stop")
        start(vm, store)
        tool.run("export", store, 0, "--core", core, "--paging")
        assert_registers(core, vm, REGISTERS_64)
        for name in "rip", "rsp":
            page = registers(vm)[name] // PAGE * PAGE
            assert core_memory(core, page, PAGE) == virtual_memory(vm, page, PAGE, tmp_path)


def test_diff_gives_the_pages_that_differ_and_no_others(store):
    dumps = {}
    with VM(GUEST.args("tcg")) as vm:
        advance(vm)
        start(vm, store)
        for detour in None, None, 1:
            if detour:
                vm.qmp("load-cp", id=detour)
            vm.qmp("cont")
            advance(vm, 10)
            vm.qmp("stop")
            dumps[take(vm)["id"]] = memoryview(vm.read_memory(0, RAM))

    for a, b in (1, 2), (2, 1), (2, 3):
        ranges = tool.query("diff", store, a, b)["ram"]
        assert blocks(ranges, "address") == differing(dumps[a], dumps[b])
    assert re.search(rf"ram +pc\.ram +{MAILBOX_ADDRESS:#x} ", tool.run("diff", store, 1, 2).stdout)
    assert "the same" in tool.run("diff", store, 2, 2).stdout


def test_diff_names_memory_that_has_no_address(store):
    with VM([*idle_args(), "-S"]) as vm:
        start(vm, store)
    with VM([*idle_args(), "-S", "-device", "VGA"]) as vm:
        start(vm, store)
    for a, b in (0, 1), (1, 0):
        unmapped = tool.query("diff", store, a, b)["unmapped"]
        assert [r["length"] for r in unmapped if r["name"].endswith("vga.vram")] == [16 * MIB]


def chain(folder):
    base = create(folder / "base.qcow2")
    return drive(overlay(folder / "top.qcow2", overlay(folder / "middle.qcow2", base)))


DRIVES = {
    "raw": lambda folder: drive(create(folder / "disk.raw", SIZE + 512)),
    "overlay": lambda folder: drive(overlay(folder / "top.qcow2", create(folder / "base.raw"))),
    "chain": chain,
    "snapshot": lambda folder: ["-snapshot", *drive(create(folder / "base.raw", MIB - 512))],
    "grown": lambda folder: drive(
        overlay(folder / "top.qcow2", create(folder / "base.raw", MIB - 1024), SIZE)
    ),
    "shrunk": lambda folder: drive(
        overlay(folder / "top.qcow2", create(folder / "base.raw"), MIB - 1024)
    ),
}


@pytest.mark.parametrize("kind", DRIVES)
def test_an_exported_disk_and_a_diff_are_what_the_vm_had(kind, store, tmp_path):
    with VM(idle_args() + DRIVES[kind](tmp_path)) as vm:
        history = History(vm, tmp_path)
        history.start(store)
        history.step()
        history.drive.io(f"write -q -z {64 * KIB} {128 * KIB}")
        history.drive.write(0, history.drive.size // 2 // PAGE * PAGE)
        history.step()
    for id, copies in history.copies.items():
        image = tmp_path / f"nbd:{id}, é.qcow2"
        tool.run("export", store, id, "--disk", "disk", image)
        assert_same_disk(image, copies["disk"])
    for a, b in (0, 1), (0, 2), (2, 0), (1, 2):
        assert_disk_diff(history, store, a, b)


def test_diff_compares_disks_of_other_sizes_and_on_other_images(store, tmp_path):
    one = create(tmp_path / "one.raw")
    two = shutil.copy(one, tmp_path / "two.raw")
    with two.open("r+b") as file:
        os.pwrite(file.fileno(), b"other", 100 * KIB)
        os.pwrite(file.fileno(), b"other", 3 * MIB)
        file.truncate(SIZE + MIB)
    copies = {}
    for base in one, two:
        with VM([*idle_args(), "-snapshot", *drive(base)]) as vm:
            history = History(vm, tmp_path)
            history.copies = copies
            history.start(store)
            history.step()
    for a, b in (0, 2), (1, 3), (3, 0):
        assert_disk_diff(history, store, a, b)


def test_a_huge_disk_is_exported_sparse(store, tmp_path):
    base = tmp_path / "base.qcow2"
    qemu_img("create", "-f", "qcow2", base, "1T")
    top = overlay(tmp_path / "top.qcow2", base)
    with VM(idle_args() + drive(top)) as vm:
        Drive(vm, tmp_path).write(7, 900 * GIB)
        start(vm, store)
        vm.quit()
    tool.run("export", store, 0, "--disk", "disk", tmp_path / "out.qcow2")
    qemu_img("compare", tmp_path / "out.qcow2", top)
    assert allocated(tmp_path / "out.qcow2") < MIB


def test_several_drives_and_a_cd_are_exported_at_once(store, tmp_path):
    cd = create(tmp_path / "cd.iso", seed=1)
    args = [
        *(*idle_args(), *drive(create(tmp_path / "disk.raw"))),
        *drive(cd, "media=cdrom", name="cd", device="ide-cd"),
        *("-drive", "if=none,id=empty", "-device", "ide-cd,drive=empty"),
    ]
    with VM(args) as vm:
        start(vm, store)
    one, two = tmp_path / "one", tmp_path / "two"
    tool.run("export", store, 0, "--disk", "disk", one, "--disk", "cd", two)
    assert_same_disk(one, tmp_path / "disk.raw")
    assert_same_disk(two, cd)

    def refusal(name):
        return tool.run("export", store, 0, "--disk", name, one, status=1).stderr

    assert "no drive 'dsk'; it has 'disk', 'cd', 'empty'" in refusal("dsk")
    assert "'empty' is empty" in refusal("empty")


@pytest.fixture
def images(tmp_path):
    folder = tmp_path / "images"
    folder.mkdir()
    return folder


@pytest.fixture
def history(images, tmp_path, store):
    """Two checkpoints on top.qcow2, middle.qcow2 and base.qcow2."""
    with VM(idle_args() + chain(images)) as vm:
        history = History(vm, tmp_path)
        history.start(store)
        history.step()
    return history


@pytest.fixture
def out(tmp_path):
    """The only file in its folder, which a failed export must leave so."""
    folder = tmp_path / "out"
    folder.mkdir()
    (folder / "file").write_text("earlier")
    return folder / "file"


def refused(store, out, *args, status=1, wrapper=()):
    error = tool.run("export", store, 1, *args, status=status, wrapper=wrapper).stderr
    assert list(out.parent.iterdir()) == [out]
    assert out.read_text() == "earlier"
    return error


def test_backing_dir_says_where_the_images_are_now(history, images, store, out):
    moved = images.rename(images.with_name("moved"))
    error = refused(store, out, "--disk", "disk", out)
    assert re.search(r"'middle\.qcow2' is needed.*--backing-dir", error)
    assert "--backing-dir" in tool.run("diff", store, 0, 1, status=1).stderr
    tool.run("export", store, 1, "--disk", "disk", out, "--backing-dir", moved)
    assert_same_disk(out, history.copies[1]["disk"])
    assert_disk_diff(history, store, 0, 1, "--backing-dir", moved)


def test_a_changed_backing_image_is_refused_and_no_file_appears(history, images, store, out):
    create(images / "base.qcow2", seed=1)
    error = refused(store, out, "--ram", out.with_name("ram"), "--disk", "disk", out)
    assert "has changed since the checkpoint" in error


def test_an_image_cannot_lead_to_a_server_or_round_in_circles(history, images, store, out):
    middle = images / "middle.qcow2"
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"nbd://127.0.0.1:{server.getsockname()[1]}"
        for name, format in (url, "raw"), (middle, "qcow2"):
            qemu_img("rebase", "-u", "-b", name, "-F", format, middle)
            assert "will not do" in refused(store, out, "--disk", "disk", out)

        qemu_img("create", "-f", "qcow2", "-o", f"data_file={images}/data", middle, str(SIZE))
        qemu_img("amend", "-o", f"data_file={url}", middle)
        assert "data in another file" in refused(store, out, "--disk", "disk", out)

        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_an_export_replaces_nothing_that_is_needed(history, images, store, tmp_path, out):
    link = tmp_path / "link"
    link.symlink_to(images / "base.qcow2")
    moved = shutil.copy(images / "middle.qcow2", tmp_path)
    segment = next((store / "segments").iterdir())
    files = [*images.iterdir(), store / "catalog", segment]
    before = [digest(file) for file in files]

    for path in images / "middle.qcow2", images / "base.qcow2", link, moved:
        assert "backing image of checkpoint" in refused(store, out, "--ram", path)
    for path in store / "catalog", segment, store / "new":
        assert "inside a store" in refused(store, out, "--core", path)
    for path in images, "/dev/null":
        assert "not a plain file" in refused(store, out, "--ram", path)
    assert "No such file" in refused(store, out, "--ram", tmp_path / "missing" / "ram")
    assert "named twice" in refused(store, out, "--ram", out, "--core", out, status=2)
    assert [digest(file) for file in files] == before

    with VM(idle_args() + drive(images / "top.qcow2")):
        assert "in use" in refused(store, out, "--disk", "disk", images / "top.qcow2")


def test_a_folder_named_header_makes_no_store(history, store, tmp_path):
    (tmp_path / "header").mkdir()
    tool.run("export", store, 0, "--ram", tmp_path / "ram")
    assert (tmp_path / "ram").stat().st_size


def test_an_export_gives_the_vm_its_image_back(history, images, store):
    top = images / "top.qcow2"
    top.chmod(0o600)
    tool.run("export", store, 0, "--disk", "disk", top)
    assert top.stat().st_mode & 0o777 == 0o600
    with VM(idle_args() + drive(top)) as vm:
        history.assert_at(0, vm)


@pytest.mark.parametrize("what", [["--ram"], ["--core"], ["--disk", "disk"]], ids=" ".join)
def test_an_export_that_cannot_be_written_leaves_nothing(what, history, store, out):
    error = refused(store, out, *what, out, wrapper=["prlimit", f"--fsize={512 * KIB}"])
    assert re.search(f"Cannot write '{out}'.*too large", error)


def test_an_export_of_damaged_memory_leaves_nothing(history, store, out):
    files = reader.Store(store)
    ref = max(files.refs(files.manifest(1).maps["ram/pc.ram"]))
    (segment,) = (store / "segments").iterdir()
    with segment.open("r+b") as file:
        os.pwrite(file.fileno(), bytes(16), files.entry(ref).offset)
    assert "damaged" in refused(store, out, "--core", out, "--disk", "disk", out.with_name("d"))


def test_an_export_that_is_interrupted_leaves_nothing(history, store, out):
    ours, theirs = os.openpty()
    # A terminal whose output is stopped holds it at its first progress line.
    termios.tcflow(theirs, termios.TCOOFF)
    with subprocess.Popen([QEMU_CP, "export", store, "1", "--ram", out], stderr=theirs) as process:
        try:
            wait_until(lambda: list(out.parent.glob("*.partial")), "the export to begin")
        finally:
            process.terminate()
    os.close(ours)
    os.close(theirs)
    assert process.returncode == -signal.SIGTERM
    assert list(out.parent.iterdir()) == [out]
    assert out.read_text() == "earlier"
