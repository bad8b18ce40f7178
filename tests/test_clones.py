# SPDX-License-Identifier: GPL-2.0-or-later
"""With share-ram, processes share the pages that they do not write, and nobody can tell."""

import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from rig import oracle, port, tool
from rig.bare import MAILBOX_ADDRESS, MIB, PAGE, Bare, State, Workload
from rig.clones import clone_args, footprint_mib, mappings, private_mib, template, templates
from rig.deny import denying
from rig.linux import Linux, linux_args
from rig.oracle import advance, assert_state, each_dirty_log, needs_kvm, start, take
from rig.qmp import CommandError
from rig.vm import VM
from rig.wait import wait_until
from test_full_load import persist
from test_lazy import damage
from test_page_tables import remapper, run_loop, wait_rounds
from test_shared_ram import backed

WORKLOAD = Workload(mib=24, pages=300, cpus=2, ram_mib=64)
TCG = WORKLOAD.args("tcg")
# It may still reach the test's files.
AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
AS_NOBODY += ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
# Or access() would ignore that capability, and QEMU find no firmware in a private checkout.
AS_NOBODY += ["--securebits=+no_setuid_fixup"]
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to be another user")


def record(args, store, count=2):
    """Returns the state of each checkpoint."""
    states = []
    with VM(args) as vm:
        for id in range(count):
            Bare(vm).wait_rounds()
            vm.qmp("stop")
            take(vm) if id else start(vm, store)
            states.append(oracle.state(vm))
            vm.qmp("cont")
    return states


def loaded(vm):
    return vm.qmp("query-cp")["load"]


def run_a_while(vm):
    vm.qmp("cont")
    assert not Bare(vm).wait_rounds().mismatches
    vm.qmp("stop")


def addresses():
    """The abstract sockets at which clones meet, by their inodes."""
    rows = (line.split() for line in Path("/proc/net/unix").read_text().splitlines())
    return {row[6]: row[7] for row in rows if re.fullmatch(r"@\d+/qemu-cp/\w+", row[-1])}


def address_of(vm):
    known = {f"socket:[{inode}]": name for inode, name in addresses().items()}
    for fd in Path(f"/proc/{vm.pid}/fd").iterdir():
        with suppress(FileNotFoundError, KeyError):
            return known[os.readlink(fd)]


def ram_mappings(vm):
    """The entries of smaps that the template has."""
    return [entry for entry in mappings(vm) if "memfd:cp-template" in entry]


def copied_pages(vm):
    return private_mib(ram_mappings(vm)) * MIB // PAGE


@each_dirty_log
def test_clones_start_from_the_checkpoint_and_leave_each_other_alone(accel, store):
    (state,) = record(WORKLOAD.args(accel.split(",")[0]), store, 1)
    args = [*WORKLOAD.args(accel), "-S", *clone_args(store)]
    with VM(args) as first, VM(args, wrapper=denying("userfaultfd")) as second:
        assert template(first).st_ino == template(second).st_ino
        assert loaded(second)["shared"] and "RAM is shared" in second.hmp("info cp")
        run_a_while(first)
        assert_state(second, state)
        before = oracle.memory(first)
        run_a_while(second)
        assert oracle.memory(first) == before
        assert WORKLOAD.pages <= copied_pages(second) < WORKLOAD.pages + 200


@pytest.mark.measures_memory
def test_a_further_clone_takes_memory_only_for_what_it_writes(store):
    large = replace(WORKLOAD, mib=96, ram_mib=512)
    with VM(large.args("tcg")) as vm:
        advance(vm)
        start(vm, store)
    args = [*large.args("tcg"), *clone_args(store)]
    with VM(args) as first, VM(args) as second:
        run_a_while(first)
        run_a_while(second)
        size = template(first).st_blocks
        assert footprint_mib([second]) - size * 512 / MIB < large.mib / 2
        # Nor does a write to an empty page cost a huge one, or one in the template.
        before = second.memory_mib()
        for at in range(256, 512, 2):
            second.write_memory(at * MIB, b"x")
        assert second.memory_mib() - before < 16
        assert template(first).st_blocks == size


def test_boot_files_are_shared_too_and_not_read_again(store, tmp_path):
    """The guest has not begun, so its firmware is yet to read them."""
    initrd, size = tmp_path / "initrd", 16 * MIB
    initrd.write_bytes(random.Random(0).randbytes(size))
    with VM([*TCG, "-m", "96", "-S", "-initrd", initrd]) as vm:
        start(vm, store)
    with (
        VM([*TCG, "-m", "96", "-S", *clone_args(store)]) as first,
        VM([*TCG, "-m", "96", "-S", *clone_args(store)]) as second,
    ):
        files = [{path.stat().st_ino for path in templates(vm.pid)} for vm in (first, second)]
        assert files[0] == files[1] and len(files[0]) == 2
        first.kill()
        second.qmp("load-cp")
        info = start(second, store)
        assert second.bytes_read() < size // 4
        second.qmp("cont")
        # At first, the initrd is where the mailbox will be.
        running = State.RUNNING.to_bytes(8, "little")
        wait_until(lambda: second.read_memory(MAILBOX_ADDRESS, 8) == running, "the guest to run")
        assert initrd.read_bytes()[:PAGE] in second.read_memory(MIB, 8 * MIB)
    assert tool.query("info", store, info["id"])["changed-bytes"] < size // 4


def test_the_pages_outlive_any_clone_and_go_with_the_last(store):
    record(TCG, store, 1)
    args = [*TCG, *clone_args(store)]
    with VM(args) as first, VM(args) as second:
        inode, address = template(first).st_ino, address_of(first)
        assert template(first).st_nlink == 0
        first.kill()
        with VM(args) as third:
            second.kill()
            with VM(args) as fourth:
                assert template(third).st_ino == template(fourth).st_ino == inode
                advance(fourth)
                assert address in addresses().values()
    assert address not in addresses().values()
    with VM(args) as later:
        assert template(later).st_ino != inode


def test_clones_that_start_at_once_make_one_template(store):
    (state,) = record(TCG, store, 1)
    with ExitStack() as stack, ThreadPoolExecutor(6) as pool:
        vms = [stack.enter_context(VM([*TCG, "-S"])) for _ in range(6)]
        list(pool.map(lambda vm: vm.qmp("load-cp", store=str(store), share_ram=True), vms))
        assert len({template(vm).st_ino for vm in vms}) == 1
        assert_state(vms[0], state)
        assert_state(vms[-1], state)


def test_other_checkpoints_and_copies_of_the_store_have_their_own(store, tmp_path):
    states = record(TCG, store)
    copy, link = shutil.copytree(store, tmp_path / "copy.cp"), tmp_path / "link"
    link.symlink_to(store)
    with ExitStack() as stack:
        loads = (store, 0), (link, 0), (store, 1), (copy, 0)
        vms = [stack.enter_context(VM([*TCG, "-S", *clone_args(*load)])) for load in loads]
        inodes = [template(vm).st_ino for vm in vms]
        assert inodes[0] == inodes[1] and len(set(inodes)) == 3
        assert_state(vms[2], states[1])


def test_not_even_its_maker_can_change_the_template(store):
    record(TCG, store, 1)
    with VM([*TCG, *clone_args(store)]) as vm:
        (path,) = templates(vm.pid)
        assert template(vm).st_mode & 0o777 == 0o400
        path.chmod(0o600)
        with path.open("r+b", buffering=0) as file:
            for change in lambda: file.write(b"x"), lambda: file.truncate(0):
                with pytest.raises(PermissionError):
                    change()


ASK = """
import socket, sys
with socket.socket(socket.AF_UNIX) as sock:
    sock.connect("\\0" + sys.argv[1][1:])
    print(len(socket.recv_fds(sock, 1, 2)[1]))
"""


@needs_root
def test_each_user_has_a_template_that_no_other_gets(store):
    record(TCG, store, 1)
    args = [*TCG, *clone_args(store)]
    with VM(args) as ours, VM(args, wrapper=AS_NOBODY) as a, VM(args, wrapper=AS_NOBODY) as b:
        assert template(ours).st_ino != template(a).st_ino == template(b).st_ino
        advance(b)
        ask = [sys.executable, "-c", ASK, address_of(ours)]
        assert subprocess.check_output(ask) == b"2\n"
        assert subprocess.check_output([*AS_NOBODY, *ask]) == b"0\n"


def stand_in(store, wrapper=()):
    """Listen where the clones of the checkpoint would meet."""
    with VM([*TCG, *clone_args(store)], wrapper=wrapper) as vm:
        address = address_of(vm)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("\0" + address[1:])
    listener.listen()
    listener.settimeout(60)
    return listener


def load_beside(listener, store, meanwhile):
    with listener, ThreadPoolExecutor(1) as pool:
        starting = pool.submit(lambda: VM([*TCG, "-S", *clone_args(store)]))
        with listener.accept()[0] as connection:
            meanwhile(connection)
            listener.close()
        return starting.result()


def test_a_clone_takes_over_from_a_maker_that_dies(store):
    (state,) = record(TCG, store, 1)
    with load_beside(stand_in(store), store, lambda sock: sock.send(b".")) as vm:
        assert loaded(vm)["shared"]
        assert_state(vm, state)


def test_pages_that_could_still_change_are_not_taken(store):
    (state,) = record(TCG, store, 1)
    with open(os.memfd_create("unsealed"), "wb") as file, socket.socket(socket.AF_UNIX) as idle:
        file.truncate(WORKLOAD.ram_mib * MIB)
        fds = [file.fileno(), idle.fileno()]
        with load_beside(stand_in(store), store, lambda s: socket.send_fds(s, [b"."], fds)) as vm:
            assert "not sealed" in loaded(vm)["not-shared"]
            assert_state(vm, state)


@needs_root
def test_nor_are_those_of_another_user(store):
    (state,) = record(TCG, store, 1)
    with stand_in(store, AS_NOBODY), VM([*TCG, "-S", *clone_args(store)], wrapper=AS_NOBODY) as vm:
        assert "another user" in loaded(vm)["not-shared"]
        assert_state(vm, state)


def test_clones_that_are_stopped_do_not_hold_up_another_for_ever(store):
    record(TCG, store, 1)
    args = [*TCG, *clone_args(store)]
    with VM(args) as first, VM(args) as second:
        os.kill(first.pid, signal.SIGSTOP)
        with VM(args) as third:
            assert template(third).st_ino == template(first).st_ino
        os.kill(second.pid, signal.SIGSTOP)
        with VM(args) as alone:
            assert "do not answer" in loaded(alone)["not-shared"]
            advance(alone)


@pytest.mark.parametrize(
    "args, wrapper, cause",
    [
        ([*backed(WORKLOAD, "tcg", "memfd"), "-vga", "std"], [], "the memory 'ram' is"),
        (backed(WORKLOAD, "tcg", "ram,prealloc=on"), [], "the memory 'ram' is"),
        (TCG, ["prlimit", f"--fsize={32 * MIB}"], "ulimit -f"),
    ],
    ids=["memfd", "prealloc", "limit"],
)
def test_memory_that_cannot_be_shared_is_loaded_and_the_cause_named(args, wrapper, cause, store):
    (state,) = record(args, store, 1)
    with VM([*args, "-S", *clone_args(store)], wrapper=wrapper) as vm:
        assert not loaded(vm)["shared"] and not templates(vm.pid)
        assert all(cause in text for text in (loaded(vm)["not-shared"], vm.stderr))
        assert cause in vm.hmp("info cp")
        assert_state(vm, state)


def test_a_checkpoint_in_memory_is_still_rolled_back_to():
    with VM(TCG) as vm:
        advance(vm)
        start(vm, None)
        assert not vm.hmp("load-cp share-ram=on").startswith("Error")
        assert "in memory" in loaded(vm)["not-shared"] and "pages" in loaded(vm)


def test_a_vm_that_has_run_goes_from_template_to_template(accel, store):
    args = WORKLOAD.args(accel)
    states = record(args, store)
    with VM(args) as vm, VM([*args, "-S", *clone_args(store, 1)]) as other:
        advance(vm)
        vm.qmp("stop")
        for id in 0, 1, 0, 1:
            vm.qmp("load-cp", store=str(store), id=id, share_ram=True)
            assert loaded(vm)["shared"] and copied_pages(vm) < 100
            assert_state(vm, states[id])
            run_a_while(vm)
        assert template(vm).st_ino == template(other).st_ino
        # A reset leaves it in prelaunch, where RAM is otherwise taken to be empty.
        vm.qmp("system_reset")
        vm.wait_event("RESET")
        vm.qmp("load-cp", id=0)
        assert not loaded(vm)["shared"]
        assert_state(vm, states[0])


def test_a_load_that_compares_all_pages_leaves_the_equal_ones_shared(store):
    record(TCG, store, 1)
    with VM([*TCG, "-S", *clone_args(store)]) as vm:
        start(vm, None, count=1)
        copied = copied_pages(vm)
        vm.qmp("load-cp", store=str(store))
        assert "pages" not in loaded(vm) and copied_pages(vm) == copied


def test_a_clone_from_a_url_loads_only_what_differs_while_it_can_tell(store, nginx):
    states, url = record(TCG, store, 3), nginx.url(store)
    with VM([*TCG, "-S", *clone_args(url)]) as vm:
        vm.qmp("load-cp", id=1)
        assert "pages" in loaded(vm)
        assert_state(vm, states[1])
        tool.run("prune", store, "--keep-last", 1)
        vm.qmp("load-cp", store=url, id=2)
        assert_state(vm, states[2])


@pytest.mark.parametrize("is_clone", [False, True])
@pytest.mark.parametrize("cause", ["damaged", "refused its saved state"])
def test_a_load_that_fails_leaves_the_vm_as_it_was(accel, is_clone, cause, store, tmp_path):
    args, bad = [*WORKLOAD.args(accel), "-device", "virtio-rng-pci"], tmp_path / "bad.cp"
    (state,) = record(args, store, 1)
    if cause == "damaged":
        damage(shutil.copytree(store, bad))
    else:
        record([*args, "-global", "virtio-rng-pci.disable-modern=on"], bad, 1)
    with VM([*args, *(clone_args(store) if is_clone else [])]) as vm:
        run_a_while(vm)
        before = oracle.memory(vm), address_of(vm)
        with pytest.raises(CommandError, match=cause):
            vm.qmp("load-cp", store=str(bad), share_ram=True)
        assert (oracle.memory(vm), address_of(vm)) == before
        assert len(templates(vm.pid)) == is_clone
        run_a_while(vm)
        vm.qmp("load-cp", store=str(store), share_ram=True)
        assert_state(vm, state)


@each_dirty_log
def test_a_clone_rolls_back_what_it_has_written_without_a_session(accel, store):
    states = record(WORKLOAD.args(accel.split(",")[0]), store)
    with VM([*WORKLOAD.args(accel), *clone_args(store)]) as vm:
        for id in 0, 0, 1, 1, 0:
            run_a_while(vm)
            vm.qmp("load-cp", id=id)
            assert WORKLOAD.pages <= loaded(vm)["pages"] < WORKLOAD.pages + 300
            assert loaded(vm)["shared"] == (id == 0)
            assert_state(vm, states[id])
        assert copied_pages(vm) < WORKLOAD.pages + 300


def test_its_addresses_then_lead_where_the_checkpoints_tables_say(accel, store, tmp_path):
    shared = tmp_path / "shared"
    with VM(remapper(accel, shared)) as vm:
        run_loop(vm, shared, 1)
        vm.qmp("stop")
        vm.qmp("stop-cp")
        vm.qmp("load-cp", id=vm.qmp("query-cp")["parent"])
        start(vm, store, count=1)
        for again in range(20):
            rounds = port.shared_words(shared)[0]
            vm.qmp("load-cp", id=0, share_ram=True)
            assert ("pages" in loaded(vm)) == bool(again)
            vm.qmp("cont")
            wait_rounds(vm, shared, rounds + 1)


def test_persistent_memory_is_left_alone(store, tmp_path):
    registers = port.Registers(tmp_path / "qtest")
    address = WORKLOAD.end + MIB
    with VM([*TCG, *port.device_args(), *registers.args]) as vm:
        Bare(vm).wait_running()
        registers.connect(vm)
        assert persist(registers, address) == port.DONE
        start(vm, store, count=1)
        registers.ask(f"writeq {address} 0x600d0")
        vm.qmp("load-cp", share_ram=True)
        assert loaded(vm)["shared"] and registers.ask(f"readq {address}") == 0x600D0


@pytest.mark.parametrize("dump", [False, True])
def test_a_core_dump_has_the_guests_ram_only_if_it_had_before(dump, store):
    args = WORKLOAD.args("tcg", f"pc,dump-guest-core={'on' if dump else 'off'}")
    record(args, store, 1)
    with VM([*args, *clone_args(store)]) as vm:
        flags = re.findall(r"VmFlags:.*", "".join(ram_mappings(vm)))
        assert {"dd" in each.split() for each in flags} == {not dump}


def test_the_balloon_does_not_bring_back_the_checkpoints_bytes(store):
    """A guest that clears the pages that it frees counts on their staying so."""
    args = linux_args(ram=192, nic=None, append="init_on_free=1")
    args += ["-device", "virtio-balloon-pci"]

    def markers(vm):
        return sum(vm.read_memory(at * MIB, 8 * MIB).count(b"marker\n") for at in range(0, 192, 8))

    with VM(args) as vm:
        Linux(vm).wait_boot()
        Linux(vm).run(
            "yes marker | head -c 2000000 >/tmp/a; for i in $(seq 20); do cat /tmp/a; done >/tmp/b"
        )
        start(vm, store)
    with VM([*args, *clone_args(store)]) as vm:
        assert markers(vm) > 32 * MIB // 8
        Linux(vm).run("rm /tmp/a /tmp/b")
        cleared = markers(vm)
        vm.qmp("balloon", value=96 * MIB)
        wait_until(lambda: vm.qmp("query-balloon")["actual"] == 96 * MIB, "the balloon")
        assert markers(vm) <= cleared < MIB // 8


@pytest.mark.parametrize(
    "accel, more, written, ahead",
    [
        pytest.param("kvm", [], 3000, 1024, marks=needs_kvm),
        ("tcg", [], 3000, 1024),
        ("tcg", [], 0, 64),
        ("tcg", ["-icount", "0"], 3000, 0),
    ],
)
def test_a_clone_copies_ahead_what_others_wrote_but_only_a_little(
    accel, more, written, ahead, store
):
    busy = replace(WORKLOAD, cpus=1, pages=4000)
    record(busy.args(accel), store, 1)
    args = [*busy.args(accel), "-S", *clone_args(store)]
    with VM(args) as first, VM([*args, *more]) as spinning:
        run_a_while(first)
        with closing(spinning.debugger()) as gdb:
            gdb.write(gdb.register(16), b"\xeb\xfe")
            for page in range(written):
                gdb.write(busy.end + 4 * MIB + page * PAGE, b"x")
        before, copied = oracle.memory(spinning), copied_pages(spinning)
        spinning.qmp("cont")
        wait_until(lambda: copied_pages(spinning) >= copied + ahead - 16, "pages to be copied")
        first.qmp("cont")
        Bare(first).wait_rounds(20)
        spinning.qmp("stop")
        assert copied_pages(spinning) <= copied + ahead + 16
        assert oracle.memory(spinning) == before
