# SPDX-License-Identifier: GPL-2.0-or-later
"""record --exact: every interval replays, whatever came in."""

import functools
import hashlib
import http.server
import itertools
import random
import struct
import threading
from collections import Counter
from contextlib import contextmanager

import pytest

from rig import lab, tool
from rig.linux import Linux, create_job_disk, drive_args, linux_args
from rig.paths import QEMU_LAB
from rig.vm import VM
from rig.wait import wait_until


@contextmanager
def recorded(store, args, interval):
    program = [QEMU_LAB, "record", store, "--exact", "--interval", str(interval), "--"]
    with VM(args, program=program) as vm:
        wait_until(lambda: vm.qmp("query-cp")["completed"], "the first checkpoint")
        yield vm
        vm.quit()


@contextmanager
def web_file(folder):
    """Its URL in a guest, and its digest."""
    data = random.Random(1).randbytes(2 << 20)
    (folder / "file").write_bytes(data)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://10.0.2.2:{server.server_port}/file", hashlib.sha256(data).hexdigest()
        finally:
            server.shutdown()


def assert_exact(store, result):
    recorded = tool.query("list", store)[1:]
    assert result["ends"] == {"exact": len(recorded)}
    assert [i["instructions"] for i in result["intervals"]] == [
        c.get("instructions", 0) for c in recorded
    ]


def counts_by_address(out):
    """How often each instruction ran, from the bbv plugin's own files."""
    counts = Counter()
    for file in out.glob("intervals/*/bbv.counts"):
        for address, count, _ in struct.iter_unpack("<3Q", file.read_bytes()):
            counts[address] += count
    return +counts


def test_linux_compiling_c_adds_up_to_the_serial_run(store, tmp_path, out):
    args = [*linux_args(), *drive_args(create_job_disk(tmp_path / "disk.qcow2"))]
    with web_file(tmp_path) as (url, digest), recorded(store, args, 500) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        guest.start_job(3)
        assert guest.run(f"wget -qO- {url} | sha256sum", 300).split()[0] == digest
        guest.job_checksum()
        while len(vm.events("CP_COMPLETED")) < 21:
            guest.run("usleep 100000")
    plugins = "--plugin", "insn", "--plugin", "bbv"
    parallel = lab.simulate(store, out, *plugins)
    assert_exact(store, parallel)
    assert len(parallel["intervals"]) >= 20
    assert sum(parallel["metrics"].values()) == parallel["instructions"]
    assert min(parallel["metrics"].values()) > parallel["instructions"] / 10

    whole = tmp_path / "serial"
    serial = lab.simulate(store, whole, *plugins, "--checkpoints", f"0,{tool.ids(store)[-1]}")
    assert serial["ends"] == {"exact": 1}
    assert (serial["instructions"], serial["metrics"]) == (
        parallel["instructions"],
        parallel["metrics"],
    )
    assert (whole / "blocks.csv").read_text() == (out / "blocks.csv").read_text()
    assert counts_by_address(out) == counts_by_address(whole)
    # The serial run's one line has no room for its coldest blocks, which go to the last id.
    busy = [interval["instructions"] for interval in parallel["intervals"]]
    summed = Counter()
    for vector in itertools.compress(lab.vectors(out), busy):
        summed.update(vector)
    [line] = lab.vectors(whole)
    assert summed.total() == sum(line.values())
    rest = len((out / "blocks.csv").read_text().splitlines()) - 1
    missing = [count - summed[id] for id, count in line.items() if id != rest]
    assert min(missing) == 0 and sum(missing) <= summed[rest]


@pytest.mark.parametrize(
    ("machine", "more"),
    [("pc", ["-snapshot", "-vga", "std"]), ("q35", ["-bios", "qboot.rom"])],
    ids=["ide", "ahci"],
)
def test_default_devices_replay_through_a_power_off(machine, more, store, tmp_path, out):
    image = tmp_path / "disk.raw"
    image.write_bytes(bytes(8 << 20))
    args = [*linux_args("tcg", machine, nic="e1000"), *drive_args(image, "raw", "if=ide"), *more]
    program = [QEMU_LAB, "record", store, "--exact", "--interval", "400", "--"]
    with web_file(tmp_path) as (url, digest), VM(args, program=program) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        guest.run(
            "until grep -q 1 /sys/class/net/eth0/carrier && [ -b /dev/sda ]; do sleep 1; done"
        )
        guest.run(f"wget -qO /dev/sda {url} && sync && echo 3 >/proc/sys/vm/drop_caches", 300)
        assert guest.run("head -c 2097152 /dev/sda | sha256sum", 300).split()[0] == digest
        vm.console.send("poweroff -f\n")
        assert vm.wait() == 0
    assert_exact(store, lab.simulate(store, out))


def test_a_reset_and_a_stop_from_the_monitor_replay(store, out):
    with recorded(store, lab.ticks_args(length="endless"), 100) as vm:
        vm.wait_event("CP_COMPLETED", id=2)
        vm.qmp("system_reset")
        vm.wait_event("RESET")
        vm.wait_event("CP_COMPLETED", id=vm.qmp("take-cp")["id"] + 1)
        # The next checkpoint has just what the reset itself did to RAM.
        vm.qmp("stop")
        vm.qmp("system_reset")
        vm.wait_event("RESET")
        vm.qmp("take-cp")
        vm.qmp("cont")
        vm.wait_event("CP_COMPLETED", id=vm.qmp("take-cp")["id"] + 1)
    assert_exact(store, lab.simulate(store, out))


def test_a_diverged_interval_fails_and_is_not_merged(store, out):
    with recorded(store, lab.ticks_args(length="endless"), 100) as vm:
        vm.wait_event("CP_COMPLETED", id=2)
        vm.qmp("stop")
        last_good = vm.qmp("take-cp")["id"]
        # No log has this write.
        vm.write_memory(15 << 20, b"x")
        vm.qmp("cont")
        vm.wait_event("CP_COMPLETED", id=last_good + 2)
    done = lab.run("simulate", store, "--out", out, "--plugin", "bbv", "--retries", 0, status=1)
    result = lab.result(out)
    (failed,) = [i for i in result["intervals"] if i["end"] != "exact"]
    assert (failed["from"], failed["end"]) == (last_good, "failed")
    assert "diverged" in failed["error"] and "diverged" in done.stderr
    assert not result["complete"] and not (out / "vectors.bb").exists()


@pytest.mark.parametrize(
    ("args", "status", "word"),
    [
        (["-device", "pxb,bus_nr=4"], 1, "pxb"),
        (["-enable-kvm"], 2, "TCG"),
        (["-M", "pc,accel=kvm"], 2, "TCG"),
    ],
)
def test_what_cannot_be_exact_is_refused(store, args, status, word):
    done = lab.run("record", store, "--exact", "--", "-nodefaults", *args, status=status)
    assert word in done.stderr
    assert not store.exists()
