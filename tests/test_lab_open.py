# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-lab record, and open, which rebuilds a machine from its store alone."""

import os
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from qemu_lab import programs, qemu
from qemu_lab.errors import LabError, QemuDied
from qemu_lab.machine import Machine
from rig import lab, tool
from rig.linux import Linux, create_job_disk, drive_args, linux_args
from rig.nginx import reserve_port
from rig.oracle import assert_state, start, state
from rig.paths import QEMU_IMG, QEMU_LAB
from rig.vm import VM
from rig.wait import wait_until

MACHINES = {
    "default": "",
    # e1000e, its default, works out some unset fields on any load.
    "q35": "-M q35 -smp 2,maxcpus=4 -cpu Nehalem,-popcnt -vga cirrus -nic user,model=e1000",
    "older": "-M pc-i440fx-7.2,hpet=off -m 96 -nic user,model=rtl8139 -usb -device usb-tablet",
    "drives": "-hda a.qcow2 -cdrom cd.raw -drive if=floppy,format=raw,file=flash.raw "
    "-drive if=virtio,file=b.qcow2",
    "blockdev": "-nodefaults -blockdev qcow2,node-name=n,file.driver=file,file.filename=a.qcow2 "
    "-device virtio-blk,drive=n,id=disk,num-queues=2 -device virtio-scsi -device scsi-cd",
    "flash": "-M q35 -nic none -drive if=pflash,format=raw,file=flash.raw -snapshot -hda a.qcow2",
    "sound": "-audiodev none,id=unused -audiodev none,id=a -device AC97,audiodev=a",
    "libvirt": "-nodefaults -M q35,usb=off,memory-backend=pc.ram -m 64 -boot strict=on "
    "-object memory-backend-ram,id=pc.ram,size=64M -uuid 563a813c-6b28-4a67-a327-1b11b0c51d4c "
    "-audiodev none,id=audio1 -device pcie-root-port,id=pci.1,chassis=1,multifunction=on "
    "-device qemu-xhci,bus=pci.1 -device VGA,vgamem_mb=16",
    "numa": "-m 128,slots=2,maxmem=1G -smp 2 -object memory-backend-ram,id=a,size=64M "
    "-object memory-backend-file,id=b,size=64M,mem-path=. -numa node,memdev=a,cpus=0 "
    "-numa node,memdev=b,cpus=1 -object memory-backend-ram,id=c,size=128M -device pc-dimm,memdev=c",
    "virtio": "-nodefaults -device pci-bridge,id=b,chassis_nr=1 -device virtio-rng,bus=b,addr=3 "
    "-device virtio-balloon -device virtio-serial -chardev null,id=c -device virtconsole,chardev=c "
    "-netdev user,id=n -device virtio-net,netdev=n,mrg_rxbuf=off -global PIIX4_PM.disable_s3=1",
}


def opened(store, *args):
    return VM(["-S"], program=[QEMU_LAB, "open", store, *args, "--"])


@pytest.mark.parametrize("name", MACHINES)
def test_open_gives_the_same_state_without_the_files(name, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for image in "a.qcow2", "b.qcow2":
        subprocess.run([QEMU_IMG, "create", "-qf", "qcow2", image, "8M"], check=True)
    Path("cd.raw").write_bytes(b"c" * 65536)
    Path("flash.raw").write_bytes(b"\xf4" * 131072)
    with VM(MACHINES[name].split()) as vm:
        vm.qmp("stop")
        start(vm, store)
        expected = state(vm)
    Path("b.qcow2").unlink()
    with opened(store) as vm:
        assert_state(vm, expected, back_ends=False)


def test_linux_goes_on_with_a_plugged_device_and_its_disk(store, tmp_path):
    disk = create_job_disk(tmp_path / "disk.qcow2")
    with VM([*linux_args(), *drive_args(disk)]) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        vm.qmp("device_add", driver="virtio-rng-pci")
        guest.start_job(2)
        start(vm, store)
        checksum = guest.job_checksum()
    disk.unlink()
    with VM(["-netdev", "user,id=net"], program=[QEMU_LAB, "open", store, "--"]) as vm:
        assert Linux(vm).job_checksum() == checksum
        Linux(vm).run("ping -c 1 10.0.2.2")


def test_an_elf_kernel_boots_again_also_from_a_second_store(store, tmp_path):
    with VM([*linux_args(nic=None), "-S"]) as vm:
        start(vm, store)
    with opened(store) as vm:
        start(vm, tmp_path / "second.cp")
    with VM([], program=[QEMU_LAB, "open", tmp_path / "second.cp", "--"]) as vm:
        Linux(vm).wait_boot()
        since = vm.console.position
        vm.qmp("system_reset")
        Linux(vm).wait_boot(since=since)


def test_gdb_finds_the_checkpoint_s_registers(timeless):
    with opened(timeless, "3") as vm:
        rip = vm.hmp("info registers").split("RIP=")[1][:16]
    with reserve_port() as holder:
        port = holder.getsockname()[1]
        with lab.started("open", timeless, 3, "--accel", "tcg", "--gdb-port", port):
            commands = "-ex", f"target remote 127.0.0.1:{port}", "-ex", "p/z $rip"
            assert f"0x{rip}" in subprocess.check_output(["gdb", "-batch", *commands], text=True)


def test_a_device_that_reaches_the_host_is_left_to_the_user(store, tmp_path):
    share = "-fsdev", f"local,id=f,path={tmp_path},security_model=none"
    share += "-device", "virtio-9p-pci,fsdev=f,mount_tag=t"
    lab.run("record", store, "--count", 1, "--", *share)
    assert "'virtio-9p-pci'" in lab.run("open", store, status=1).stderr
    with VM(["-S", *share], program=[QEMU_LAB, "open", store, "--"]) as vm:
        assert vm.qmp("query-cp")["parent"] == 0
    # Its arguments go only to the recording.
    done = lab.run("run", "--out", tmp_path / "out", "--interval", 50, "--", *share, status=1)
    assert "use record and then simulate" in done.stderr


@pytest.mark.parametrize(
    ("kind", "properties"),
    [
        ("machine", ["dumpdtb=/victim", "kernel=/victim", "firmware=/victim"]),
        ("machine", ["usb=on,dumpdtb=/victim"]),
        ("backend", ["id=a", "size=1", "mem-path=/victim", "qom-type=memory-backend-file"]),
        ("global", ["driver=e1000", "property=romfile", "value=/victim"]),
        ("device", ["driver=loader", "file=/victim"]),
        ("device", ["driver=e1000", "romfile=/victim"]),
        ("device", ["driver=usb-kbd", "pcap=/victim"]),
        ("device", ["driver=isa-serial", "chardev=a,path=/victim"]),
        ("device", ["driver=e1000", "a,romfile=/victim"]),
        ("netdev", ["id=a,script=/victim", "vnet-hdr=on"]),
        ("rom", ["name=/victim", "bootindex=0"]),
    ],
)
def test_a_store_cannot_name_a_host_file(timeless, tmp_path, kind, properties):
    description = tool.query("info", timeless, 0)["machine"]
    description["hardware"].append({"kind": kind, "properties": properties})
    try:
        args = Machine(description, tmp_path).args("null")
    except LabError as error:
        assert "malformed" in str(error) or "may reach the host" in str(error)
    else:
        values = [word for arg in args for word in arg.replace(",,", ";").split(",")]
        assert not [value for value in values if value.partition("=")[2] == "/victim"]


def test_record_ends_at_the_power_off_with_a_closing_checkpoint(accel, store):
    answer = lab.query("record", store, "--interval", 0, "--", *lab.ticks_args(accel))
    assert [checkpoint["id"] for checkpoint in answer["checkpoints"]] == tool.ids(store) == [0, 1]
    assert tool.query("info", store, 1)["machine"]["powered-off"]


def test_record_ends_at_the_count(store):
    lab.run("record", store, "--interval", 20, "--count", 3, "--", *lab.TIMELESS.args("tcg"))
    assert tool.ids(store) == [0, 1, 2]


def test_ctrl_c_is_an_ordinary_end_of_a_recording(store):
    with lab.started("record", store, "--interval", 50, "--", *lab.TIMELESS.args("tcg")) as process:
        wait_until(lambda: len(tool.query("list", store, status=None)) > 1, "two checkpoints")
        lab.ctrl_c(process)
        said = process.communicate(timeout=60)[0]
    assert process.returncode == 0
    assert f"Recorded {len(tool.ids(store))} checkpoints" in said


@pytest.mark.parametrize(
    ("args", "status", "word"),
    [
        (["record", "run.cp"], 2, "after --"),
        (["record", "run.cp", "--", "-nonsense"], 1, "-nonsense"),
        (["record", "http://127.0.0.1/a", "--", "-nodefaults"], 2, "folder"),
        (["record", "run.cp", "--interval", "auto", "--", "-nodefaults"], 2, "'auto'"),
        (["open", "run.cp"], 1, "run.cp"),
        (["simulate", "run.cp", "--out", "out"], 1, "run.cp"),
        (["report", "run.cp", "-o", "a.html"], 1, "run.cp"),
        (["nonsense"], 2, "'nonsense'"),
    ],
)
def test_a_wrong_call_is_named(tmp_path, monkeypatch, args, status, word):
    monkeypatch.chdir(tmp_path)
    assert word in lab.run(*args, status=status).stderr


@pytest.mark.parametrize(
    "text",
    [
        "record BAD -- -nodefaults",
        "run --out BAD -- -nodefaults",
        "simulate run.cp --out out --plugin insn --warmup 1 --backing-dir BAD",
        "group run net.toml BAD",
        "group take run.cp BAD",
        "group stop run.cp BAD",
    ],
)
def test_text_that_qmp_cannot_carry_is_refused(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    Path("net.toml").write_text('[vm.a]\nargs = "-nodefaults"\n')
    args = text.replace("BAD", os.fsdecode(b"caf\xe9")).split()
    said = lab.run(*args, status=2, timeout=60).stderr
    assert r"caf\xe9" in said and "is not UTF-8" in said


def test_a_qemu_that_outlives_its_connection_is_killed(monkeypatch):
    monkeypatch.setattr(programs, "folder", lambda: QEMU_LAB.parent)
    monkeypatch.setattr(qemu.Qemu, "exit_timeout", 0.1)
    with closing(qemu.Qemu("x86_64", ["-M", "none", "-display", "none"])) as vm:
        # QEMU cannot parse this, and the client hangs up at an answer without an id.
        with pytest.raises(QemuDied, match="connection was lost"):
            vm.command("qom-list", {"path": os.fsdecode(b"\xe9")})
        assert vm.process.poll() is not None
