# SPDX-License-Identifier: GPL-2.0-or-later
"""checkpoint-port, libqemucp and qemu-cp-guest."""

import random
import re
import subprocess

import pytest

from rig import lab, port, tool
from rig.bare import MIB, Bare, Workload
from rig.linux import GuestError, Linux, linux_args
from rig.nested import linux_kvm
from rig.oracle import completed, history, load_args, start, take
from rig.paths import BUILD, QEMU_LAB
from rig.vm import VM, QemuDied
from rig.wait import wait_until

SMALL = Workload(mib=8, pages=100)


def test_a_threaded_program_sees_callbacks_and_zeros(store):
    args = port.linux_with_port(ram=512, cpus=2)
    with VM(args) as vm:
        port.boot(vm)
        start(vm, store)
        vm.console.send("story\n")
        wait_until(lambda: "2 rollbacks" in vm.console.text(), "the story", 300)
        stored = history(vm)[1]["stored-bytes"]
        told = re.findall(r"before .* zeros", vm.console.text())
    resumed = "before b, before a, restored a, restored b, returned 1, {} rollbacks, {} zeros"
    assert told == [
        "before b, before a, after a, after b, returned 0, 0 rollbacks, 0 zeros",
        resumed.format(1, 256 * MIB // 8),
        resumed.format(2, 256 * MIB // 8),
    ]
    assert stored < 8 * MIB
    with VM([*args, *load_args(store, 1)]) as vm:
        wait_until(lambda: told[1].replace("1 roll", "0 roll") in vm.console.text(), "it to resume")


def test_regions_follow_their_memory():
    with VM(port.linux_with_port(ram=384)) as vm:
        guest = port.boot(vm)
        start(vm, None)
        lines = guest.run("regions", 300).splitlines()
    assert [line.split(": ")[1] for line in lines] == ["ok"] * 7, lines


def test_the_example_fuzzer_finds_the_crash():
    with VM(port.linux_with_port()) as vm:
        guest = port.boot(vm)
        start(vm, None)
        output = guest.run("fuzzer", 300)
    found = re.fullmatch(r"Run (\d+) crashed on 'BUG.?'", output)
    assert found and int(found[1]) > 100, output


@pytest.mark.xdist_group("nested")
def test_linux_under_kvm_rolls_itself_back(tmp_path):
    with linux_kvm(tmp_path) as place, VM(port.linux_with_port("kvm"), place=place) as vm:
        guest = port.boot(vm)
        start(vm, None, recover=True)
        script = (
            "[ $(qemu-cp-guest checkpoint a) = resumed ] || { >/mark; qemu-cp-guest rollback; }"
        )
        assert guest.run(f"{script}; ls /mark 2>&1 || true", 300).endswith(
            "No such file or directory"
        )
        take(vm)
        take(vm)
        vm.console.send("echo c >/proc/sysrq-trigger\n")
        assert vm.wait_event("CP_RECOVERED", 300)["data"]["id"] == 2
        guest.run("ping -c 1 10.0.2.2")


def test_the_command_and_the_preload(tmp_path):
    shared = tmp_path / "shared"
    shared.write_bytes(b"from the host".ljust(MIB, b"\0"))
    with VM(port.linux_with_port(shared=shared)) as vm:
        guest = port.boot(vm)

        def refused(words, status=1):
            with pytest.raises(GuestError) as error:
                guest.run(f"qemu-cp-guest {words}")
            assert error.value.status == status
            return error.value.output

        assert "start-cp" in refused("checkpoint")
        start(vm, None)
        assert "not all digits" in refused("checkpoint 12")
        assert "255 bytes" in refused("checkpoint " + "x" * 256)
        assert "no such checkpoint" in refused("rollback ../nowhere")
        assert "'1s'" in refused("heartbeat 1s", 2)
        assert guest.run("qemu-cp-guest checkpoint 'é ../x'") == "taken"
        assert completed(vm)["label"] == "é ../x"

        with shared.open("r+b") as file:
            file.write(b"FROM")
        vm.qmp("load-cp", id=0)
        assert guest.run("qemu-cp-guest shared | head -c 13") == "FROM the host"

        preload = "LD_PRELOAD=/lib/libqemucp.so QEMUCP_PERIOD"
        assert "'soon'" in guest.run(f"{preload}=soon plain-sleep 0")
        guest.start(f"{preload}=50 plain-sleep 999")
        completed(vm, id=6)


def test_without_the_device_a_program_runs_on():
    with VM([*linux_args(), "-initrd", port.initrd()]) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        assert "-device checkpoint-port" in guest.run("qemu-cp-guest checkpoint || true")
        preloaded = "LD_PRELOAD=/lib/libqemucp.so QEMUCP_PERIOD=10 plain-sleep 0.5"
        assert guest.run(preloaded) == "libqemucp: no checkpoint was taken: No such device"


def test_the_command_is_static():
    kind = subprocess.run(["ldd", BUILD / "guest" / "qemu-cp-guest"], capture_output=True)
    assert b"not a dynamic executable" in kind.stdout + kind.stderr


def test_labels_bound_a_simulation(store, tmp_path, out):
    program = [QEMU_LAB, "record", store, "--exact", "--interval", "200", "--"]
    with VM(port.linux_with_port(shared=tmp_path / "shared"), program=program) as vm:
        port.boot(vm).run(
            "qemu-cp-guest checkpoint begin && md5sum /bin/busybox /bin/story && "
            "qemu-cp-guest checkpoint middle && qemu-cp-guest checkpoint end"
        )
        vm.quit()
    ids = {c["label"]: c["id"] for c in tool.query("list", store) if "label" in c}
    result = lab.simulate(store, out, "--from", "begin", "--to", "end")
    assert lab.spans(result) == [(id, id + 1) for id in range(ids["begin"], ids["end"])]
    assert list(result["ends"]) == ["exact"]
    whole = lab.simulate(store, tmp_path / "serial", "--checkpoints", "begin,end")
    assert whole["instructions"] == result["instructions"]


@pytest.fixture
def registers(accel, tmp_path):
    registers = port.Registers(tmp_path / "qtest")
    with VM([*SMALL.args(accel), *port.device_args(tmp_path / "shared"), *registers.args]) as vm:
        Bare(vm).wait_rounds()
        registers.connect(vm)
        start(vm, None)
        registers.vm = vm
        yield registers
        vm.quit()


def test_wild_requests_get_an_error(registers):
    for label in b"x" * 256, b"\xff", b"7":
        assert registers.command(port.CHECKPOINT, label) == port.INVALID
    assert registers.command(99) == port.INVALID
    for page, count in (1 << 39, 1), (port.SHARED_ADDRESS >> 12, 1), (256, 1 << 23), (256, 0):
        registers.write(port.KEY, 1)
        registers.write(port.PAGES, page << 24 | count)
        assert registers.command(port.EXCLUDE) == port.NOT_RAM
    for _ in range(10):
        registers.write(port.PAGES, 256 << 24 | 8000)
    assert registers.command(port.PERSIST) == port.TOO_MANY
    assert [registers.command(port.PERSIST) for _ in range(257)][-2:] == [port.DONE, port.TOO_MANY]


@pytest.mark.parametrize("label", [b"", b"mine"])
def test_a_checkpoint_that_was_not_written_is_not_replaced_by_an_older(
    label, registers, small_disk
):
    vm = registers.vm
    vm.qmp("stop")
    vm.qmp("stop-cp")
    start(vm, small_disk / "run.cp")
    assert registers.command(port.CHECKPOINT, label) == port.DONE
    completed(vm, id=1)
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(16 * MIB))
    registers.ask(f"write {MIB // 2} 65536 0x{random.Random(1).randbytes(65536).hex()}")
    assert registers.command(port.CHECKPOINT, label) == port.DONE
    vm.wait_event("CP_FAILED")
    assert registers.command(port.ROLLBACK, label) == port.NOT_FOUND

    (small_disk / "filler").unlink()
    assert registers.command(port.CHECKPOINT, label) == port.DONE
    assert registers.command(port.ROLLBACK, label) == port.RESUMED


def test_a_flood_of_labels_is_bounded(registers):
    answers = [registers.command(port.CHECKPOINT, b"l%d" % i) for i in range(300)]
    assert answers == [port.DONE] * 256 + [port.TOO_MANY] * 44
    assert registers.command(port.CHECKPOINT, b"l0") == port.DONE


@pytest.mark.parametrize("seed", [1, 2])
def test_random_accesses_do_no_harm(registers, seed):
    chance, vm = random.Random(seed), registers.vm
    vm.qmp("stop")
    before = vm.memory_mib()
    for step in range(15_000):
        offset = chance.choice([*range(0, 0x48, 8), port.LABEL, chance.randrange(4096)])
        value = chance.choice(
            [
                chance.randrange(6),
                chance.getrandbits(64),
                chance.randrange(9000) << 24 | chance.randrange(40),
                chance.randrange(32 * MIB) << 12 | chance.randrange(4096),
                chance.randrange(3) << 32 | chance.randrange(3),
            ]
        )
        size, bits = chance.choice([("q", 64)] * 8 + [("b", 8), ("w", 16), ("l", 32)])
        if chance.random() < 0.8:
            registers.ask(f"write{size} {port.ADDRESS + offset} {value % (1 << bits)}")
        else:
            registers.ask(f"read{size} {port.ADDRESS + offset}")
        if step % 500 == 0:
            vm.qmp(chance.choice(["take-cp", "load-cp"]))
            port.map_port(vm)
    assert vm.memory_mib() < before + 100
    assert not vm.events("CP_FAILED")


@pytest.mark.parametrize(
    ("args", "word"),
    [
        (["-device", "checkpoint-port"] * 2, "only one"),
        (
            ["-object", "memory-backend-ram,id=m,size=3M", "-device", "checkpoint-port,memdev=m"],
            "power of 2",
        ),
    ],
)
def test_a_wrong_device_is_refused(args, word):
    with pytest.raises(QemuDied, match=word):
        VM(["-nodefaults", *args])
