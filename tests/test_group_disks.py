# SPDX-License-Identifier: GPL-2.0-or-later
"""What the members of a group write is neither lost nor left in the clear."""

import re

import pytest

from rig import disks, group, lab, tool
from rig.bare import Workload

IDLE = Workload(mib=1, pages=10)


@pytest.fixture
def saved(tmp_path, store):
    """Two VMs with a disk each, stopped into the store."""
    vms = {
        name: [*IDLE.args("tcg"), *disks.drive(disks.create(tmp_path / f"{name}.raw"))]
        for name in "ab"
    }
    topology = tmp_path, vms, group.link(vms)
    with group.started(*topology, "run", store, "--interval", 0) as running:
        running.stop()
    return topology


def write(running, folder, store):
    lab.run("group", "take", store)
    for name, vm in running.vms.items():
        disks.Drive(vm, folder).write(ord(name), 0)
        assert vm.hmp("qemu-io disk flush") == ""


def first_block(folder, *source):
    tool.run("export", *source, "--disk", "disk", folder / "out.qcow2")
    disks.qemu_img("convert", "-O", "raw", folder / "out.qcow2", folder / "out.raw")
    (folder / "out.qcow2").unlink()
    return (folder / "out.raw").read_bytes()[:4096]


@pytest.mark.parametrize("killed", ["member", "coordinator"])
def test_a_group_that_ends_unsaved_names_its_overlays(saved, tmp_path, store, killed):
    with group.started(*saved, "load", store, "--interval", 0) as running:
        write(running, tmp_path, store)
        if killed == "member":
            running.vms["b"].kill()
        else:
            running.process.kill()
            running.process.wait()
        said = [lab.run("group", "stop", store, status=int(killed == "member")).stderr]
        if killed == "member":
            said.append(running.result(1)[1])
    for text in said:
        kept = dict(re.findall(r"writes of '(.)' to drive 'disk' are kept in '(.*)';", text))
        assert kept.keys() == {"a", "b"}
    for name, file in kept.items():
        assert first_block(tmp_path, store, "--overlay", file) == name.encode() * 4096


@pytest.mark.parametrize(("verb", "more"), [("stop", []), ("take", ["--count", 2])])
def test_a_group_that_ends_saved_leaves_no_overlay(saved, tmp_path, store, verb, more):
    with group.started(*saved, "load", store, "--interval", 0, *more) as running:
        write(running, tmp_path, store)
        id = lab.query("group", verb, store)["id"]
        assert "kept" not in running.result()[1]
        assert running.vms["a"].events("STOP")
    assert not list(store.glob("overlays/*"))
    assert first_block(tmp_path, store, id, "--member", "b") == b"b" * 4096


def test_a_member_stays_off_until_all_are(tmp_path, store):
    vms = {"a": lab.ticks_args(), "b": IDLE.args("tcg")}
    with group.started(tmp_path, vms, "", "run", store, "--interval", 0) as running:
        running.vms["a"].wait_event("SHUTDOWN")
        running.stop()
    for _ in range(2):
        with group.started(tmp_path, vms, "", "load", store, "--interval", 0) as running:
            lab.run("group", "take", store)
            assert not running.vms["a"].events("RESUME")
            assert not running.vms["a"].qmp("query-status")["running"]
            running.stop()

    for verb in "run", "load":
        alone = tmp_path, {"a": vms["a"]}, ""
        with group.started(*alone, verb, tmp_path / "off.cp", "--interval", 0) as running:
            running.vms["a"].wait_event("SHUTDOWN")
            running.result()


def test_members_with_encrypted_drives_share_one_encrypted_store(tmp_path, store):
    """The first has none, and would make a plain store if left to itself."""
    vms = {name: IDLE.args("tcg") for name in "ab"}
    secret, image = "secret,id=luks,data=of-b", tmp_path / "b.luks"
    options = "key-secret=luks,iter-time=10"
    disks.qemu_img("create", "--object", secret, "-f", "luks", "-o", options, image, "1M")
    vms["b"] += ["-object", secret, "-device", "virtio-blk-pci,drive=disk"]
    vms["b"] += ["-drive", f"if=none,id=disk,format=luks,key-secret=luks,file={image}"]
    (file := tmp_path / "net.toml").write_text(
        "".join(f"[vm.{name}]\nargs = {list(map(str, args))}\n" for name, args in vms.items())
    )
    stderr = lab.run("group", "run", file, store, "--count", 1, status=1).stderr
    assert "'b' has an encrypted drive" in stderr and "--key-file" in stderr
    assert not store.exists()

    (key := tmp_path / "key").write_text("of the store")
    for verb in "run", "load":
        done = lab.query("group", verb, file, store, "--count", 1, "--key-file", key)
    assert done["ids"] == [1]
    assert "--key-file" in tool.run("list", store, status=1).stderr
    tool.run("verify", store, "--key-file", key)
