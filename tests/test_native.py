# SPDX-License-Identifier: GPL-2.0-or-later
"""Native stretches: what contains them, what they do without, and other KVMs."""

import os
import subprocess

import pytest

from rig import guests, lab, tool
from rig.deny import denying
from rig.linux import Linux, linux_args
from rig.nested import nested
from rig.oracle import load_args, needs_kvm, start, take
from rig.paths import BUILD, QEMU_LAB
from rig.qmp import CommandError
from rig.vm import VM
from rig.wait import wait_until

EXACT = "-icount", "shift=2,rr=record", "-rtc", "clock=vm"
WORK = "seq 5000 | gzip | gunzip | sort -r | sha256sum"

# They share one boot, and one outer guest.
pytestmark = pytest.mark.xdist_group("native")


def machine():
    initrd = guests.built("hostile") / "initrd.cpio"
    return [
        *linux_args(ram=160, nic=None, append="transparent_hugepage=madvise"),
        *("-initrd", initrd, "-bios", "qboot.rom", "-cpu", "max", *EXACT),
    ]


@pytest.fixture(scope="module")
def outer(tmp_path_factory):
    with nested(tmp_path_factory.mktemp("nested"), ram_mib=768) as place:
        yield place


@pytest.fixture(scope="module")
def booted(tmp_path_factory):
    store = tmp_path_factory.mktemp("booted") / "run.cp"
    with VM(machine()) as vm:
        Linux(vm).wait_boot()
        start(vm, store)
    return store


@pytest.fixture(scope="module")
def right():
    return subprocess.check_output(["busybox", "sh", "-c", WORK], text=True).strip()


@pytest.fixture
def guest(booted, store):
    with VM([*machine(), *load_args(booted)]) as vm:
        start(vm, store, 1000, native=True)
        yield Linux(vm)


def native(vm):
    return vm.qmp("query-cp")["native"]


def assert_all_exact(store, out):
    assert lab.simulate(store, out)["ends"] == {"exact": len(tool.ids(store)) - 1}


@needs_kvm
def test_hostile_code_reaches_only_what_the_guest_gives_it(guest, right):
    assert guest.run("hostile", 300) == "with keys, contained"
    assert guest.run(WORK) == right
    assert "error" not in native(guest.vm)


@needs_kvm
def test_a_replay_that_diverges_ends_and_says_what_to_do(guest, store, out):
    guest.run("hostile wait")
    guest.vm.quit()
    done = lab.run("simulate", store, "--out", out, "--retries", 0, status=1)
    assert "diverged" in done.stderr and "without --native" in done.stderr
    assert not lab.result(out)["complete"]


@needs_kvm
def test_checkpoints_have_what_a_stretch_wrote_across_rollbacks(guest, store, out, right):
    vm = guest.vm
    guest.start(f"for i in 1 2 3 4 5 6; do {WORK}; done")
    for _ in range(3):
        middle = take(vm)["id"]
        guest.run(WORK)
        vm.qmp("load-cp", id=middle)
    first = take(vm)["id"]
    assert guest.finish().splitlines() == [right] * 6
    assert "stretches in" in vm.hmp("info cp") and native(vm)["stretches"]
    vm.quit()
    assert set(lab.simulate(store, out, "--from", first)["ends"]) == {"exact"}


@needs_kvm
def test_only_a_replay_counts_an_interval_with_stretches(guest, store, out):
    guest.run(WORK)
    guest.vm.quit()
    rows = tool.query("list", store)[1:]
    intervals = lab.simulate(store, out)["intervals"]
    assert any("native" in row for row in rows)
    for row, interval in zip(rows, intervals, strict=True):
        assert row.get("instructions", 0) == (0 if "native" in row else interval["instructions"])


def test_without_kvm_it_says_so_and_records_under_tcg(booted, store, out, right):
    program = [*denying("kvm"), QEMU_LAB, "record", store, "--exact", "--native", "--"]
    with VM([*machine()[: -len(EXACT)], *load_args(booted)], program=program) as vm:
        assert Linux(vm).run(WORK) == right
        assert not native(vm)["stretches"] and "kvm" in native(vm)["error"].lower()
        vm.quit()
    assert "Recording under TCG alone" in vm.stderr
    assert_all_exact(store, out)


@pytest.mark.parametrize("npt", ["N", "Y"])
def test_hardware_kvm_records_what_this_host_replays(outer, booted, out, right, npt):
    start_from, store = outer.folder / "booted.cp", outer.folder / f"npt-{npt}.cp"
    if not start_from.exists():
        tool.run("copy", booted, start_from)
        outer.push(start_from)
    outer.outer.run(f"rmmod kvm_amd && insmod /lib/kvm-amd.ko npt={'NY'.index(npt)}")
    with VM([*machine(), *load_args(start_from)], place=outer) as vm:
        guest = Linux(vm)
        start(vm, store, 5000, native=True)
        assert guest.run(WORK, 600) == right
        assert native(vm)["stretches"] and "error" not in native(vm)
        last = take(vm)["id"]
        assert guest.run("hostile", 600) == "with keys, contained"
    outer.pull(store)
    assert lab.simulate(store, out, "--to", last)["ends"] == {"exact": last}


@pytest.mark.parametrize(
    ("more", "words"),
    [([], "rr=record"), ([*EXACT, "-plugin", BUILD / "plugins" / "insn.so"], "plugin")],
)
def test_a_vm_that_cannot_have_stretches_is_refused(more, words, store, tmp_path):
    with VM([*lab.ticks_args(), *more], wrapper=["env", "-C", os.fspath(tmp_path)]) as vm:
        with pytest.raises(CommandError, match=words):
            vm.qmp("start-cp", store=str(store), native=True)
        assert not store.exists()


@pytest.mark.parametrize(("accel", "interval"), [("kvm", 500), ("tcg", 2000)])
def test_run_takes_shorter_intervals_if_it_records_natively(accel, interval, out):
    program = [QEMU_LAB, "run", "--out", out, "--"]
    with VM(lab.ticks_args(accel=accel, length="long"), program=program) as vm:
        assert wait_until(lambda: vm.qmp("query-cp").get("interval"), "start-cp") == interval


def test_native_needs_exact(store):
    assert "--exact" in lab.run("record", store, "--native", "--", "-m", 16, status=2).stderr
