# SPDX-License-Identifier: GPL-2.0-or-later
"""Stores that the release of format 1 wrote are whole, and their guests go on."""

import json
import re
import shutil
import subprocess

import pytest

from fixtures.guest import (
    FIRMWARE_SIZE,
    LINK,
    PAGES_ADDRESS,
    Model,
    first_disk,
    machine_args,
    observe,
)
from rig import group, lab, tool
from rig.disks import Drive, overlay, qemu_img
from rig.oracle import load_args, start, take
from rig.paths import ROOT
from rig.reader import Store
from rig.vm import VM

FOLDER = ROOT / "tests/fixtures/format-1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
IDS = {"plain": [1, 3, 6], "exact": [0, 1, 2, 3, 4], "group": [0, 1, 2]}
IDS |= {"sse": [0, 1, 2], "traps": [0, 1, 2]}


@pytest.fixture
def unpack(tmp_path, store):
    (tmp_path / "base.raw").write_bytes(first_disk())

    def unpack(name):
        subprocess.run(["tar", "-xf", FOLDER / f"{name}.tar.xz", "-C", tmp_path], check=True)
        return store

    return unpack


def machine(folder, name="disk", accel="tcg"):
    """Its firmware is blank, so whatever runs has come from the store."""
    (folder / "blank").write_bytes(bytes(FIRMWARE_SIZE))
    image = overlay(folder / f"{name}.qcow2", folder / "base.raw")
    return machine_args(folder / "blank", image, accel)


def assert_is(vm, model, folder):
    assert vm.read_memory(PAGES_ADDRESS, 4 * len(model.pages)) == model.pages.tobytes()
    assert Drive(vm, folder).copy().read_bytes() == model.disk.tobytes()


@pytest.mark.parametrize("name", IDS)
def test_they_verify_and_hold_no_other_program_and_no_path(unpack, name):
    store = unpack(name)
    assert tool.ids(store) == IDS[name]
    assert tool.damaged(store) == []
    reader = Store(store)
    known = (
        r"group|(vm/[ab]/)?(machine|devices|registers|vcpus|replay|links|disk/disk"
        r"|boot/(files|menu|uuid)|ram/(pc\.(ram|bios|rom)|/rom@etc/(acpi/\w+|table-loader)))"
    )
    for id in IDS[name]:
        for map in reader.manifest(id).maps:
            assert re.fullmatch(known, map)
            if map.endswith("pc.rom"):
                assert not any(reader.read(id, map))
            elif map.endswith("machine"):
                assert not re.search(rb'["=]/', reader.read(id, map))


@pytest.mark.parametrize(
    ("name", "id"), [(name, id) for name in ("plain", "exact") for id in EXPECTED[name]]
)
def test_a_checkpoint_loads_as_it_was_and_the_guest_goes_on(unpack, tmp_path, name, id):
    expected = EXPECTED[name][id]
    model = Model(expected["typed"])
    with VM([*machine(tmp_path), "-S", *load_args(unpack(name), id)]) as vm:
        assert observe(vm) == expected["state"]
        assert_is(vm, model, tmp_path)
        vm.qmp("cont")
        model.type(vm, "words that it has never seen before")
        assert_is(vm, model, tmp_path)


def test_labels_and_branches_are_as_they_were(unpack):
    listed = tool.query("list", unpack("plain"))
    assert [(c["id"], c.get("ancestor"), c.get("label")) for c in listed] == [
        (1, None, "first"),
        (3, 1, None),
        (6, 1, "branch"),
    ]


def test_a_disk_is_exported(unpack, tmp_path):
    image, raw = tmp_path / "out.qcow2", tmp_path / "out.raw"
    tool.run("export", unpack("plain"), 3, "--backing-dir", tmp_path, "--disk", "disk", image)
    qemu_img("convert", image, raw)
    assert raw.read_bytes() == Model(EXPECTED["plain"]["3"]["typed"]).disk.tobytes()


def test_a_store_is_continued_rolled_back_in_pruned_and_copied(unpack, tmp_path):
    store = unpack("plain")
    old = EXPECTED["plain"]
    model = Model(old["3"]["typed"])
    with VM([*machine(tmp_path), *load_args(store, 3)]) as vm:
        assert start(vm, store)["parent"] == 3
        model.type(vm, "years later")
        new = take(vm)["id"]
        vm.qmp("load-cp", label="branch")
        Model(old["6"]["typed"]).type(vm, "back on the old branch")
        vm.quit()
    # Ids 0 to 7 were given before, also those that were pruned.
    assert new > 7

    tool.run("prune", store, "--keep", f"1,6,{new}")
    tool.run("copy", store, copy := tmp_path / "copy.cp")
    assert tool.damaged(store) == []
    shutil.rmtree(store)
    assert tool.ids(copy) == [1, 6, new]
    for id, typed in {1: old["1"]["typed"], new: model.typed}.items():
        with VM([*machine(tmp_path), *load_args(copy, id)]) as vm:
            assert_is(vm, again := Model(typed), tmp_path)
            again.type(vm, "on")


def test_the_exact_recording_replays(unpack, out):
    store = unpack("exact")
    result = lab.simulate(store, out, "--plugin", "insn", "-j", 1)
    assert result["ends"] == {"exact": 4}
    counts = [interval["instructions"] for interval in result["intervals"]]
    assert counts == [c.get("instructions", 0) for c in tool.query("list", store)[1:]]
    assert min(counts[:3]) > 10_000


def test_a_replay_loses_sse_flags_where_the_recording_did(unpack, out):
    assert EXPECTED["sse"]["1"]["answer"] == "0"
    result = lab.simulate(unpack("sse"), out, "--plugin", "insn", "--checkpoints", "0,2")
    assert result["ends"] == {"exact": 1}


def test_a_replay_counts_past_a_trap_where_the_recording_did(unpack, out):
    assert EXPECTED["traps"]["1"]["answer"] == "!"
    assert lab.simulate(unpack("traps"), out, "--plugin", "insn")["ends"] == {"exact": 2}


def test_the_group_goes_on_and_gets_the_frames_that_were_in_flight(unpack, tmp_path):
    store = unpack("group")
    typed = EXPECTED["group"]["1"]["typed"]
    a = Model(typed["a"])
    b = Model(typed["b"], tuple(a.sent))
    a.received, a.sent = b.sent, b.received
    assert (len(a.received), len(b.received)) == (1, 2)

    vms = {name: machine(tmp_path, name) for name in "ab"}
    with group.started(tmp_path, vms, LINK, "load", store, "in-flight") as run:
        assert_is(run.vms["a"], a, tmp_path)
        assert_is(run.vms["b"], b, tmp_path)
        a.type(run.vms["a"], "RS")
        b.type(run.vms["b"], "RRRS")
        a.type(run.vms["a"], "R")
        assert run.stop()[-1] > 2
    assert tool.damaged(store) == []
