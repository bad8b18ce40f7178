# SPDX-License-Identifier: GPL-2.0-or-later
"""The guide to the Python API, and the fixtures as a user's tests see them."""

import hashlib
import re

import pytest

import qemu_lab
from rig import disks, guests, guide
from rig.linux import drive_args, linux_args

pytestmark = pytest.mark.xdist_group("python-fixture")

HEAD = """
import os, signal, pytest, qemu_lab
pytestmark = pytest.mark.qemu_vm("disk.cp", "booted")
READ = "dd if=/dev/vda bs=4k count=1 iflag=direct 2>/dev/null | head -c 8"

def check_and_spoil(vm):
    assert "spoilt" not in vm.console.text() and not vm.events("RESET")
    assert vm.run(f"cat /file; {READ}").output == "pristinepristine"
    name = os.urandom(4).hex()
    vm.run(f"printf {name} | tee /file | dd of=/dev/vda bs=4k conv=sync oflag=direct")
    assert vm.run(f"echo spoilt >/dev/ttyS0; cat /file; {READ}").output == name * 2
"""


def digests(*paths):
    files = [file for path in paths for file in [path, *path.rglob("*")]]
    return {file: file.is_file() and hashlib.sha256(file.read_bytes()).digest() for file in files}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a checkpoint of Linux, whose disk has a backing image.  No test may change them."""
    folder = tmp_path_factory.mktemp("with, a comma")
    base, image = folder / "base.raw", folder / "disk.qcow2"
    base.write_bytes(bytes(1 << 20))
    disks.qemu_img("create", "-f", "qcow2", "-F", "raw", "-b", base, image)
    with qemu_lab.boot([*linux_args(), *drive_args(image)], store=folder / "disk.cp") as vm:
        vm.console.wait_for("<shell ready>", 180)
        vm.run("printf pristine | tee /file | dd of=/dev/vda bs=4k conv=sync oflag=direct")
        vm.run("head -c 1 /dev/random")  # seeds the generator, as a longer boot would
        vm.checkpoint("booted")
    before = digests(base, image, folder / "disk.cp")
    yield folder
    assert digests(base, image, folder / "disk.cp") == before


def test_the_guide_s_examples_work(tmp_path):
    tests, booting, cloning = guide.examples()
    assert len(tests.splitlines()) < 15
    (tmp_path / "vmlinuz").symlink_to(guests.built("kernel") / "vmlinux")
    (tmp_path / "initrd.img").symlink_to(guests.built("linux") / "initrd.cpio")
    booting = booting.replace("-accel kvm", "-accel tcg").replace("quiet", "quiet no_timer_check")
    guide.python(tmp_path, "-c", booting)
    assert "2 passed" in guide.pytest(tmp_path, tests)
    guide.python(tmp_path, "-c", cloning)


def test_each_worker_resets_its_own_vm_by_rollback(folder):
    source = """
pids = []

@pytest.mark.parametrize("turn", range(6))
def test(qemu_vm, turn, worker_id):
    load = qemu_vm.qmp("query-cp")["load"]
    if pids:
        assert qemu_vm.pid == pids[0] and 0 < load["pages"] < 5000
    assert load["shared"]
    pids.append(qemu_vm.pid)
    with open("served", "a") as file:
        print(worker_id, qemu_vm.pid, qemu_vm.run("head -c 16 /dev/urandom | md5sum"), file=file)
    check_and_spoil(qemu_vm)
"""
    assert "6 passed" in guide.pytest(folder, HEAD + source, "-n2")
    served = [line.split(maxsplit=2) for line in (folder / "served").read_text().splitlines()]
    workers, pids, randoms = map(set, zip(*served, strict=True))
    assert (len(workers), len(pids), len(randoms)) == (2, 2, 6)


def test_no_test_spoils_the_next(folder):
    source = r"""
def type_ahead(vm):
    vm.qmp("stop")
    vm.console.send("echo typed >/file\n" * 1000)

def power_off(vm):
    with pytest.raises(qemu_lab.QemuDied, match="status 0"):
        vm.run("poweroff -f")

def time_out(vm):
    with pytest.raises(TimeoutError):
        vm.run("yes spoilt >/dev/ttyS0", timeout=0.5)

# Each with whether the same QEMU serves the next test
MISHAPS = [
    (type_ahead, True),
    (time_out, True),
    (lambda vm: vm.qmp("system_reset"), True),
    (lambda vm: vm.hmp("drive_del virtio0"), False),
    (lambda vm: others.append(vm.clone()), False),
    (lambda vm: os.kill(vm.pid, signal.SIGKILL), False),
    (lambda vm: vm.quit(), False),
    (lambda vm: vm.close(), False),
    (power_off, False),
    (lambda vm: None, True),
]
last, others = [], []

@pytest.mark.parametrize("mishap, stays", MISHAPS)
def test(qemu_vm, mishap, stays):
    if last:
        assert (qemu_vm.pid == last[0]) == last[1]
    last[:] = qemu_vm.pid, stays
    assert not any(os.path.exists(f"/proc/{other.pid}") for other in others)
    check_and_spoil(qemu_vm)
    mishap(qemu_vm)

def test_two_at_once(qemu_vm, qemu_load):
    check_and_spoil(qemu_vm)
    check_and_spoil(qemu_load("disk.cp", "booted"))
"""
    assert "11 passed" in guide.pytest(folder, HEAD + source)


def test_failures_say_why(folder):
    source = """
import pytest

def test_no_marker(qemu_vm): pass

@pytest.mark.qemu_vm("disk.cp", "nonsense")
def test_no_label(qemu_vm): pass

@pytest.mark.qemu_vm("disk.cp")
def test_fails(qemu_vm):
    qemu_vm.run("echo $((6 * 7)) words >/dev/ttyS0; false")
"""
    said = guide.pytest(folder, source, status=1)
    assert "1 failed, 2 errors" in said and "with @pytest.mark.qemu_vm(store" in said
    assert re.search(r"LabError: .*'nonsense'", said)
    assert re.search(r"(?s)guest console.*42 words", said)


def test_other_tests_pay_nothing_for_the_plugin(tmp_path):
    source = """
import sys

def test(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("qemu_lab")
    ours = {name for name in sys.modules if name.startswith("qemu")}
    assert ours == {"qemu_lab", "qemu_lab.errors", "qemu_lab.pytest_plugin"}
    from qemu_lab import VM
    assert not {"matplotlib", "numpy", "rich", "sklearn"} & sys.modules.keys()
"""
    assert "1 passed" in guide.pytest(tmp_path, source)
