# SPDX-License-Identifier: GPL-2.0-or-later
"""A VM runs before its RAM is all there, and nobody can tell."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from rig import oracle, port
from rig.bare import MIB, Bare, Workload
from rig.clones import mappings
from rig.deny import denying
from rig.disks import flip
from rig.host import can_move_huge_pages, has_userfaultfd
from rig.linux import Linux, linux_args
from rig.oracle import advance, assert_restores, assert_state, completed, load_args, start, status
from rig.paths import escape
from rig.preload import preload
from rig.qmp import CommandError
from rig.virtio import Block, Console, Request
from rig.vm import VM, QemuDied
from rig.wait import wait_until
from test_page_tables import remapper, wait_rounds

WORKLOAD = Workload(mib=24, pages=300, cpus=2, ram_mib=64)
UNIT = 2 * MIB
ON_ONE_CORE = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "hold-fillers.so"
    source = Path(__file__).with_name("hold-fillers.c")
    subprocess.run(
        ["cc", "-Wall", "-Werror", "-shared", "-fPIC", "-o", library, source], check=True
    )
    return library


class Held(VM):
    """Until release(), a page comes in only when something touches it."""

    def __init__(self, args, shim, folder, wrapper):
        self._gate = folder / "gate"
        self._gate.touch()
        wrapper = ["env", f"LD_PRELOAD={shim}", f"HOLD_FILLERS={self._gate}", *wrapper]
        super().__init__([*args, "-name", "held,debug-threads=on"], wrapper=wrapper)

    @property
    def pending(self):
        return self.qmp("query-cp")["load"]["pending"]

    def release(self):
        self._gate.unlink()

    def finish(self):
        assert self.pending
        self.release()
        wait_until(lambda: not self.pending, "the rest of RAM")


@pytest.fixture
def held(shim, tmp_path):
    if not has_userfaultfd():
        pytest.skip("userfaultfd is denied")
    return lambda *args, wrapper=(): Held(args, shim, tmp_path, wrapper)


def record(args, store):
    """Checkpoint 1 has neighbours to guess its working set from.  Return its state."""
    with VM(args) as vm:
        advance(vm)
        start(vm, store)
        advance(vm)
        vm.qmp("stop")
        oracle.take(vm)
        state = oracle.state(vm)
        vm.qmp("cont")
        advance(vm)
        oracle.take(vm)
    return state


@pytest.mark.parametrize("by", ["faults", "fillers"])
def test_a_lazy_load_gives_every_byte(accel, by, held, store):
    args = WORKLOAD.args(accel)
    state = record(args, store)
    for wrapper in [], denying("UFFDIO_MOVE"):
        with held(*args, "-S", *load_args(store, 1), wrapper=wrapper) as vm:
            assert "Load: lazy, through userfaultfd; RAM is still coming in" in vm.hmp("info cp")
            if by == "faults":
                assert_state(vm, state)
            vm.finish()
            assert_state(vm, state)


def test_a_fault_just_as_the_load_ends_does_not_wait_for_ever(store, tmp_path):
    if not has_userfaultfd():
        pytest.skip("userfaultfd is denied")
    args = WORKLOAD.args("tcg")
    state = record(args, store)
    wrapper, missed = preload("late-fault", tmp_path, 1)
    with VM([*args, "-S", *load_args(store, 1)], wrapper=wrapper) as vm:
        wait_until(lambda: not vm.qmp("query-cp")["load"]["pending"], "the rest of RAM")
        assert_state(vm, state)
    if not missed[0]:
        pytest.skip("this host has missed no fault")


def mib_brought_in(vm, addresses, key="Anonymous"):
    """Into the guest's RAM alone, since QEMU's heap may shrink at any time."""
    ram = int(vm.hmp(f"gpa2hva {WORKLOAD.base}").split()[-1], 16)

    def mib():
        for entry in mappings(vm):
            first, end = (int(address, 16) for address in entry.split()[0].split("-"))
            if first <= ram < end:
                assert end - first >= vm.qmp("query-memory-size-summary")["base-memory"]
                return int(re.search(rf"^{key}: +(\d+)", entry, re.MULTILINE)[1]) / 1024

    before = mib()
    for address in addresses:
        vm.read_memory(address, 1)
    return mib() - before


def test_in_little_ram_a_fault_brings_in_a_huge_page(held, store):
    if not can_move_huge_pages():
        pytest.skip("this needs Linux 6.8 and transparent huge pages")
    args = WORKLOAD.args("tcg")
    record(args, store)
    # One core means one filler, which is held before it gets to these units.
    with held(*args, "-S", *load_args(store, 1), wrapper=ON_ONE_CORE) as vm:
        units = range(WORKLOAD.base, WORKLOAD.end, UNIT)
        assert mib_brought_in(vm, units, "AnonHugePages") >= WORKLOAD.mib


def record_spread(ram_mib, store, look):
    """Give each unit above the guest's own some data.  Return what `look` sees at checkpoint 0."""
    args = replace(WORKLOAD, cpus=1, ram_mib=ram_mib).args("tcg")
    with VM(args) as vm:
        advance(vm)
        with closing(vm.debugger()) as gdb:
            for address in spread(ram_mib):
                gdb.write(address, address.to_bytes(8, "little"))
        vm.qmp("stop")
        start(vm, store)
        seen = look(vm)
        vm.qmp("cont")
        advance(vm, WORKLOAD.pages)
        oracle.take(vm)
    return [*args, "-S", *load_args(store, 0)], seen


def spread(ram_mib):
    return range(WORKLOAD.ram_mib * MIB, (ram_mib - 16) * MIB, UNIT)


def test_in_more_ram_guessed_pages_and_whole_units_give_every_byte(held, store):
    args, state = record_spread(640, store, oracle.state)
    with held(*args, wrapper=ON_ONE_CORE) as vm:
        assert mib_brought_in(vm, [WORKLOAD.base]) >= 2
        vm.finish()
        assert_state(vm, state)


@pytest.mark.measures_memory
def test_in_much_ram_a_fault_brings_in_only_its_page(held, store):
    def data(vm):
        """The oracle would take too long over the zeros."""
        words = [vm.read_memory(address, 8) for address in spread(2300)]
        return words, vm.memory_digest(0, WORKLOAD.ram_mib * MIB)

    args, expected = record_spread(2300, store, data)
    with held(*args, wrapper=ON_ONE_CORE) as vm:
        assert mib_brought_in(vm, spread(2300)[:-50]) < 20
        # Faults that come in order lead to whole units again.
        vm.read_memory(WORKLOAD.base, WORKLOAD.mib * MIB // 2)
        vm.finish()
        assert data(vm) == expected


def test_the_rest_of_ram_does_not_overwrite_what_the_guest_wrote(accel, held, store):
    args = WORKLOAD.args(accel)
    record(args, store)
    with held(*args, *load_args(store, 1)) as vm:
        assert Bare(vm).wait_rounds().mismatches == 0
        vm.finish()
        assert Bare(vm).wait_rounds().mismatches == 0


def test_page_tables_lead_to_the_right_pages_while_they_come_in(accel, held, store, tmp_path):
    shared = tmp_path / "shared"
    args = remapper(accel, shared)
    with VM(args) as vm:
        start(vm, store)
        wait_until(lambda: "CPL=3" in vm.hmp("info registers"), "the guest to boot")
        port.map_port(vm)
        id = completed(vm)["id"]
    with held(*args, "-S", *load_args(store, id)) as vm:
        rounds = port.shared_words(shared)[0]
        vm.qmp("cont")
        wait_rounds(vm, shared, rounds + 1)
        vm.finish()


@pytest.mark.parametrize("same_store", [True, False])
def test_a_vm_is_checkpointed_right_while_its_load_goes_on(accel, same_store, held, store):
    args = WORKLOAD.args(accel)
    record(args, store)
    target = store if same_store else store.with_name("other.cp")
    with held(*args, *load_args(store, 1)) as vm:
        vm.qmp("start-cp", store=str(target), interval=0)
        advance(vm, 600)
        vm.finish()
        first = completed(vm)["id"]
        assert_restores(vm, args, target, detour=first)
    with VM([*args, *load_args(target, first)]) as vm:
        assert Bare(vm).wait_rounds().mismatches == 0


def test_a_second_load_may_come_while_the_first_goes_on(accel, held, store):
    args = WORKLOAD.args(accel)
    state = record(args, store)
    with held(*args, "-S", *load_args(store, 2)) as vm, ThreadPoolExecutor(1) as pool:
        assert vm.pending
        second = pool.submit(vm.qmp, "load-cp", id=1)
        vm.release()
        second.result()
        assert_state(vm, state)


def test_a_migration_carries_the_pages_that_had_not_come_in(accel, held, store, tmp_path):
    args = WORKLOAD.args(accel)
    state = record(args, store)
    uri = f"file:{tmp_path / 'stream'}"
    with held(*args, "-S", *load_args(store, 1)) as vm:
        vm.qmp("migrate", uri=uri)
        vm.release()
        wait_until(lambda: vm.qmp("query-migrate")["status"] == "completed", "the migration")
    with VM([*args, "-S", "-incoming", uri]) as vm:
        wait_until(lambda: status(vm) != "inmigrate", "the migration")
        assert oracle.memory(vm).items() <= state.items()


def test_pages_that_the_balloon_takes_meanwhile_stay_empty(held, store):
    def zero_bytes(vm):
        return sum(vm.read_memory(at * MIB, 8 * MIB).count(0) for at in range(0, 192, 8))

    args = [*linux_args(ram=192, nic=None), "-device", "virtio-balloon-pci"]
    with VM(args) as vm:
        Linux(vm).wait_boot()
        Linux(vm).run("for i in $(seq 20); do cat /bin/busybox; done >/tmp/fill; rm /tmp/fill")
        start(vm, store)
        full = zero_bytes(vm)
    with held(*args, *load_args(store)) as vm:
        vm.qmp("balloon", value=144 * MIB)
        wait_until(lambda: vm.qmp("query-balloon")["actual"] == 144 * MIB, "the balloon")
        vm.finish()
        assert zero_bytes(vm) > full + 10 * MIB
        assert Linux(vm).run("echo alive") == "alive"


def damage(store):
    """The guest's area is most of the file."""
    (segment,) = (store / "segments").iterdir()
    flip(segment, segment.stat().st_size // 2)


def test_damage_that_is_found_late_stops_the_vm_for_good(accel, held, store, tmp_path):
    args = WORKLOAD.args(accel)
    good = tmp_path / "good.cp"
    state = record(args, good)
    record(args, store)
    damage(store)
    with held(*args, "-S", *load_args(store, 0)) as vm:
        vm.release()
        wait_until(lambda: status(vm) == "internal-error", "the VM to stop")
        assert "part of its memory cannot be loaded" in vm.stderr and "damaged" in vm.stderr
        with pytest.raises(CommandError):
            vm.qmp("cont")
        with pytest.raises(CommandError, match="could not be loaded"):
            vm.qmp("start-cp", store=str(good))
        vm.qmp("load-cp", store=str(good), id=1)
        assert_state(vm, state)
        start(vm, good)


def test_with_lazy_off_damage_fails_the_load_and_the_vm_can_boot(accel, store):
    args = WORKLOAD.args(accel)
    record(args, store)
    damage(store)
    with pytest.raises(QemuDied, match="damaged"):
        VM([*args, "-load-cp", f"{escape(store)},lazy=off"])
    with VM([*args, "-S"]) as vm:
        # KVM's clock and PIT run until the first stop, so the devices differ anyway.
        before = oracle.memory(vm)
        with pytest.raises(CommandError, match="damaged"):
            vm.qmp("load-cp", store=str(store), lazy=False)
        assert oracle.memory(vm) == before
        vm.qmp("cont")
        advance(vm)


def test_a_lazy_load_that_a_device_refuses_leaves_a_vm_that_boots(accel, store):
    args = WORKLOAD.args(accel)
    record([*args, "-device", "virtio-rng-pci,disable-modern=on"], store)
    with VM([*args, "-S", "-device", "virtio-rng-pci"]) as vm:
        before = oracle.memory(vm)
        with pytest.raises(CommandError, match="refused its saved state"):
            vm.qmp("load-cp", store=str(store))
        assert oracle.memory(vm) == before
        vm.qmp("cont")
        advance(vm)


def test_everything_works_with_userfaultfd_and_io_uring_denied(accel, store):
    args = WORKLOAD.args(accel)
    state = record(args, store)
    with VM([*args, "-S", *load_args(store, 1)], wrapper=denying("userfaultfd", "io_uring")) as vm:
        assert_state(vm, state)
        vm.qmp("cont")
        start(vm, store, interval=10)
        report = vm.qmp("query-cp")
        assert (report["io-uring"], report["load"]["lazy"]) == (False, False)
        assert "all at once, since the host denies userfaultfd" in vm.hmp("info cp")
        assert "(plain writes)" in vm.hmp("info cp")
        advance(vm)
        assert_restores(vm, args, store)


@pytest.mark.parametrize("backend", ["ram,prealloc=on", "memfd"])
def test_ram_that_cannot_be_loaded_lazily_is_loaded_at_once(backend, store):
    args = [*WORKLOAD.args("tcg"), "-machine", "memory-backend=ram"]
    args += ["-object", f"memory-backend-{backend},id=ram,size={WORKLOAD.ram_mib}M"]
    state = record(args, store)
    with VM([*args, "-S", *load_args(store, 1)]) as vm:
        assert "all at once, since its RAM is shared, pinned or" in vm.hmp("info cp")
        assert_state(vm, state)


def test_a_device_writes_no_zeros_for_a_damaged_page(held, store, tmp_path):
    image = tmp_path / "disk.raw"
    image.write_bytes(bytes(WORKLOAD.mib * MIB))
    # It has ended, so only the disk comes upon the damage.
    ended = replace(WORKLOAD, cpus=1, rounds=1)
    args = [*ended.args("tcg"), "-device", f"{Block.DEVICE},drive=disk,ioeventfd=off"]
    args += ["-drive", f"if=none,id=disk,format=raw,file={escape(image)}"]
    with VM(args) as vm:
        Bare(vm).wait_done()
        start(vm, store)
    damage(store)
    with held(*args, *Block.args(tmp_path), *load_args(store)) as vm:
        with closing(Block(vm, tmp_path)) as disk:
            disk.send([Request(True, 0, ended.base, ended.mib * MIB)])
        vm.release()
        wait_until(lambda: status(vm) == "internal-error", "the VM to stop")
        (stats,) = (row["stats"] for row in vm.qmp("query-blockstats"))
        assert (stats["wr_bytes"], stats["failed_wr_operations"]) == (0, 1)


def test_a_console_prints_no_zeros_for_a_damaged_page(held, store, tmp_path):
    printed = tmp_path / "printed"
    ended = replace(WORKLOAD, cpus=1, rounds=1)
    size = ended.mib * MIB
    args = [*ended.args("tcg"), "-chardev", f"file,id=out,path={escape(printed)}"]
    args += ["-device", Console.BUS, "-device", "virtconsole,chardev=out"]
    with VM(args) as vm:
        Bare(vm).wait_done()
        start(vm, store)
        area = vm.read_memory(ended.base, size)
    args += [*Block.args(tmp_path), *load_args(store, 0)]
    with held(*args) as vm:
        Console.send(vm, tmp_path, ended.base, size)
        vm.finish()
        assert printed.read_bytes() == area
    damage(store)
    with held(*args) as vm:
        Console.send(vm, tmp_path, ended.base, size)
        vm.release()
        wait_until(lambda: status(vm) == "internal-error", "the VM to stop")
        assert printed.stat().st_size == 0
