# SPDX-License-Identifier: GPL-2.0-or-later
"""recover and hold-output."""

import hashlib
import random
import socket
from contextlib import closing

import pytest

from rig import faults, port, tool
from rig.bare import Bare, Workload
from rig.disks import create, drive
from rig.host import free_port
from rig.linux import Linux, linux_args
from rig.oracle import advance, completed, load_args, power_off, start, status, take
from rig.vm import VM
from rig.wait import wait_until

SMALL = Workload(mib=8, pages=100)
DEVICES = ["-device", "pvpanic", "-device", "ib700", "-no-reboot"]


def panic(vm):
    vm.hmp("o/b 0x505 1")


def triple_fault(vm):
    # The guest has no handler for the fault at that address.
    with closing(vm.debugger()) as gdb:
        gdb.flip_register(16, 40)
    vm.qmp("cont")


def watchdog(vm):
    vm.hmp("o/b 0x443 0xf")


def recovered(vm):
    return vm.wait_event("CP_RECOVERED")["data"]


@pytest.mark.parametrize(
    ("crash", "reason"), [(panic, "panic"), (triple_fault, "triple-fault"), (watchdog, "watchdog")]
)
def test_each_crash_goes_further_back_until_none_is_left(accel, crash, reason):
    with VM([*SMALL.args(accel), *DEVICES]) as vm:
        Bare(vm).wait_rounds()
        start(vm, None, recover=True)
        for _ in range(3):
            advance(vm)
            take(vm)
        for id in 2, 1, 0:
            crash(vm)
            event = recovered(vm)
            assert (event["id"], event["reason"]) == (id, reason)
            assert not Bare(vm).wait_rounds().mismatches
        crash(vm)
        assert vm.wait_event("CP_RECOVERY_FAILED")["data"] == {"reason": reason}
        assert status(vm) == "paused" and "no checkpoint is left" in vm.stderr
        assert vm.qmp("query-cp")["recoveries"] == 3
        assert not any(map(vm.events, ["GUEST_PANICKED", "WATCHDOG", "RESET", "SHUTDOWN"]))


@pytest.mark.parametrize("where", ["memory", "folder"])
def test_a_guest_that_got_past_its_crash_goes_back_only_a_little(accel, where, store):
    with VM([*SMALL.args(accel), *DEVICES]) as vm:
        Bare(vm).wait_rounds()
        start(vm, store if where == "folder" else None, 10, recover=True)
        for _ in range(20):
            last = vm.qmp("query-cp")["last"]["id"]
            completed(vm, id=last + 3)
            panic(vm)
            assert recovered(vm)["id"] > last
        assert not Bare(vm).wait_rounds().mismatches


def test_a_recovery_is_told_and_the_crashed_state_is_kept(accel, tmp_path, store):
    args = [*SMALL.args(accel), *DEVICES]
    with VM(args) as vm:
        Bare(vm).wait_rounds()
        start(vm, store, recover=True, keep=2)
        take(vm)
        for crashed in 2, 5:
            triple_fault(vm)
            event = recovered(vm)
            assert (event["id"], event["crashed"]) == (crashed - 2, crashed)
            assert f"from checkpoint {crashed - 2}; checkpoint {crashed} has the crash" in vm.stderr
            if crashed == 2:
                # The guest has to get past its crash.
                vm.qmp("load-cp", id=1)
                take(vm)
                take(vm)
    assert [(c["id"], c.get("crash")) for c in tool.query("list", store)] == [
        (3, None),
        (4, None),
        (5, "triple-fault"),
    ]
    tool.run("export", store, "crash", "--core", tmp_path / "core")
    with VM(args + load_args(store)) as vm:
        assert vm.qmp("query-cp")["parent"] == 4
        assert not Bare(vm).wait_rounds().mismatches


def test_a_crash_that_ends_the_run_is_not_resumed(store):
    args = [*SMALL.args("tcg"), *DEVICES]
    with VM(args) as vm:
        Bare(vm).wait_rounds()
        start(vm, store, recover=True)
        panic(vm)
        recovered(vm)
        panic(vm)
        vm.wait_event("CP_RECOVERY_FAILED")
        vm.quit()
    with VM(args + load_args(store)) as vm:
        assert vm.qmp("query-cp")["parent"] == 0


def test_a_crash_during_a_migration_takes_its_usual_course(accel):
    with VM([*SMALL.args(accel), *DEVICES, "-action", "panic=none"]) as vm:
        Bare(vm).wait_rounds()
        start(vm, None, recover=True)
        vm.qmp("migrate-set-parameters", max_bandwidth=1000)
        vm.qmp("migrate", uri="exec:cat >/dev/null")
        panic(vm)
        assert vm.wait_event("GUEST_PANICKED", 20)["data"]["action"] == "run"
        assert not vm.events("CP_RECOVERY_FAILED")


def test_a_reboot_and_a_power_off_are_no_crash(accel):
    with VM(SMALL.args(accel)) as vm:
        Bare(vm).wait_rounds()
        vm.hmp("start-cp interval=0 recover")
        completed(vm)
        vm.hmp("o/b 0xcf9 6")
        vm.wait_event("RESET")
        Bare(vm).wait_rounds()
        assert "Recoveries: 0" in vm.hmp("info cp")
        power_off(vm)
        assert vm.wait() == 0


def test_without_recover_a_crash_is_as_in_qemu(accel):
    with VM([*SMALL.args(accel), *DEVICES, "-action", "panic=pause"]) as vm:
        Bare(vm).wait_rounds()
        start(vm, None, recover=True)
        vm.qmp("stop-cp")
        start(vm, None)
        panic(vm)
        vm.wait_event("GUEST_PANICKED")


def test_a_hang_goes_back_to_before_the_last_beat(tmp_path):
    registers = port.Registers(tmp_path / "qtest")
    with VM([*SMALL.args("tcg"), *port.device_args(), *registers.args]) as vm:
        Bare(vm).wait_rounds()
        registers.connect(vm)
        start(vm, None, recover=True, keep=2)
        take(vm)
        take(vm)
        registers.write(port.HEARTBEAT, 3000)
        for _ in range(5):
            take(vm)
        event = recovered(vm)
        assert (event["id"], event["reason"]) == (1, "heartbeat")


def test_a_short_campaign_ends_right(tmp_path):
    chance = random.Random(6)
    with faults.campaign(tmp_path) as campaign:
        trials = [campaign.trial(kind, chance) for kind in ["rip"] * 4 + ["driver"] * 2]
    assert {"crash", "hang"} <= {trial.failure for trial in trials}
    assert all(trial.right for trial in trials if trial.failure)


def test_a_download_survives_crashes_on_its_connection():
    number = free_port()
    with VM([*port.linux_with_port(), "-device", "pvpanic"]) as vm:
        guest = port.boot(vm)
        vm.hmp(f"hostfwd_add net tcp:127.0.0.1:{number}-:80")
        # Bytes that a second attempt would not repeat.
        guest.start("nc -l -p 80 -e sh -c 'head -c 1500000 /dev/urandom | tee /tmp/sent'")
        guest.run("until netstat -ltn | grep -q :80; do sleep 0.1; done")
        start(vm, None, 30, recover=True, hold_output=True)
        received = b""
        with socket.create_connection(("127.0.0.1", number), 120) as client:
            for part in 300_000, 700_000, 1_100_000, 1_500_000:
                while len(received) < part:
                    received += (more := client.recv(65536))
                    assert more
                if part < 1_500_000:
                    # A crash that is typed could itself get into the checkpoints.
                    panic(vm)
                    assert recovered(vm)["reason"] == "panic"
            assert client.recv(1) == b""
        assert guest.run("md5sum /tmp/sent").split()[0] == hashlib.md5(received).hexdigest()


def test_a_packet_waits_for_two_checkpoints_and_bars_the_way_back():
    with (
        socket.socket(type=socket.SOCK_DGRAM) as peer,
        VM([*port.linux_with_port(), "-device", "pvpanic"]) as vm,
    ):
        peer.bind(("127.0.0.1", 0))
        peer.settimeout(60)
        guest = port.boot(vm)
        guest.run("echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6; ping -c 1 10.0.2.2")
        guest.run("arp -s 10.0.2.2 52:55:0a:00:02:02")

        def send(name):
            before = vm.qmp("query-cp")["held"]["packets"]
            guest.run(f"timeout 0.3 tftp -g -l /tmp/x -r {name} 10.0.2.2 {address} || true")
            wait_until(lambda: vm.qmp("query-cp")["held"]["packets"] > before, "a packet")

        address = peer.getsockname()[1]
        start(vm, None, recover=True, hold_output=True)
        send("first")
        take(vm)
        send("undone")
        held = vm.qmp("query-cp")["held"]["packets"]
        take(vm)
        assert 0 < vm.qmp("query-cp")["held"]["packets"] < held
        assert b"first" in peer.recv(100)
        panic(vm)
        assert recovered(vm)["id"] == 1
        send("last")
        vm.qmp("stop-cp")
        while b"last" not in (packet := peer.recv(100)):
            assert b"first" in packet

        start(vm, None, recover=True, hold_output=True)
        send("left")
        take(vm)
        take(vm)
        panic(vm)
        assert recovered(vm)["id"] == 1
        panic(vm)
        vm.wait_event("CP_RECOVERY_FAILED")


def test_held_packets_of_a_run_that_loadvm_undoes_never_leave(tmp_path):
    args = [*linux_args(), *drive(create(tmp_path / "disk.qcow2"))]
    with socket.socket(type=socket.SOCK_DGRAM) as peer, VM(args) as vm:
        peer.bind(("127.0.0.1", 0))
        peer.settimeout(60)
        guest = Linux(vm)
        guest.wait_boot()
        guest.run("echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6")
        guest.run("arp -s 10.0.2.2 52:55:0a:00:02:02")
        send = f"timeout 0.3 tftp -g -l /tmp/x -r %s 10.0.2.2 {peer.getsockname()[1]} || true"
        assert vm.hmp("savevm before") == ""
        start(vm, None, hold_output=True)
        guest.run(send % "undone")
        wait_until(lambda: vm.qmp("query-cp")["held"]["packets"], "a packet")
        assert vm.hmp("loadvm before") == ""
        vm.qmp("stop-cp")
        guest.run(send % "right")
        assert b"right" in peer.recv(100)


@pytest.mark.parametrize(
    "network", ["-netdev user,id=net", "-netdev hubport,id=net,hubid=0 -net user"]
)
def test_held_packets_leave_when_the_guest_powers_off(network):
    args = [
        *linux_args(nic=None),
        *network.split(),
        "-device",
        "virtio-net-pci,netdev=net,romfile=",
    ]
    with socket.socket(type=socket.SOCK_DGRAM) as peer, VM(args) as vm:
        peer.bind(("127.0.0.1", 0))
        peer.settimeout(60)
        guest = Linux(vm)
        guest.wait_boot()
        guest.run("echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6")
        guest.run("arp -s 10.0.2.2 52:55:0a:00:02:02")
        start(vm, None, recover=True, hold_output=True)
        guest.run(
            f"timeout 0.3 tftp -g -l /tmp/x -r result 10.0.2.2 {peer.getsockname()[1]} || true"
        )
        wait_until(lambda: vm.qmp("query-cp")["held"]["packets"], "a packet")
        power_off(vm)
        assert vm.wait() == 0
        assert b"result" in peer.recv(100)
