# SPDX-License-Identifier: GPL-2.0-or-later
"""docs/store-format.md is right: a reader written from it agrees with qemu-cp and the VM."""

import hashlib
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from rig import disks, oracle, reader, tool
from rig.bare import MIB, Workload
from rig.reader import Store
from rig.vm import VM

GUEST = Workload(mib=2, pages=200, work_us=100, ram_mib=20)
PASSPHRASE = b"open sesame\n"
LABEL = 'été, "1"'
# What pmemsave reads, around the hole for VGA and the firmware.
RANGES = ((0, 0xA0000), (MIB, 20 * MIB))


@dataclass
class Run:
    """What a VM had at each checkpoint, by stock means."""

    store: Path
    base: Path
    events: dict[int, dict] = field(default_factory=dict)
    memory: dict[int, list[str]] = field(default_factory=dict)
    disk: dict[int, Path] = field(default_factory=dict)
    key: tuple = ()  # qemu-cp's options

    def note(self, vm, event):
        id = event["id"]
        self.events[id] = event
        self.memory[id] = [vm.memory_digest(start, end - start) for start, end in RANGES]
        self.disk[id] = disks.Drive(vm, self.store.parent).copy()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """0 <- 1 <- 2 <- 3 <- 4, and 1 <- 5 <- 6 by a later writer."""
    folder = tmp_path_factory.mktemp("format")
    run = Run(folder / "run.cp", disks.create(folder / "base.raw"))
    # Longer than its backing image, and no whole number of blocks.
    top = disks.overlay(folder / "top.qcow2", run.base, disks.SIZE + MIB + 512)

    def change(vm, step):
        vm.qmp("cont")
        oracle.advance(vm, 200)
        vm.qmp("stop")
        drive = disks.Drive(vm, folder)
        drive.scribble(step)
        # A little more of one block of noise each time, which makes deltas.
        drive.write(step + 1, 512 * step, 512)
        drive.io(f"write -q -z {64 * step + 64}k 64k")

    with VM([*GUEST.args("tcg"), *disks.drive(top)]) as vm:
        change(vm, 0)
        run.note(vm, oracle.start(vm, run.store))
        for step, args in enumerate([{"label": LABEL}, {"label": "old"}, {"label": LABEL}, {}], 1):
            change(vm, step)
            run.note(vm, oracle.take(vm, **args))
        vm.qmp("stop-cp")
        vm.qmp("load-cp", id=1)
        change(vm, 5)
        run.note(vm, oracle.start(vm, run.store, interval=1))
        # More than zstd can do within that interval, which makes LZ4 blocks.
        (folder / "text").write_text(" ".join(map(str, range(400_000))))
        disks.Drive(vm, folder).io(f"write -q -s {folder / 'text'} 2M 2M")
        run.note(vm, oracle.take(vm))
        vm.quit()
    return run


def pruned(run, folder):
    store = shutil.copytree(run.store, folder / "pruned.cp")
    tool.run("prune", store, "--keep", "3,6", "--drop-labelled")
    return replace(run, store=store, events={id: run.events[id] for id in (3, 6)})


def copied(run, folder, *options):
    store = folder / "copy.cp"
    tool.run("copy", run.store, store, "--checkpoints", "1,4-5", *options)
    return replace(run, store=store, events={id: run.events[id] for id in (1, 4, 5)})


def encrypted(run, folder):
    (folder / "key").write_bytes(PASSPHRASE)
    key = "--key-file", folder / "key"
    tool.run("copy", run.store, folder / "copy.cp", *key)
    return replace(run, store=folder / "copy.cp", key=key)


VARIANTS = {
    "encrypted": encrypted,
    "original": lambda run, folder: run,
    "pruned": pruned,
    "copied": copied,
    "standalone": lambda run, folder: replace(copied(run, folder, "--standalone"), base=None),
}


@pytest.fixture(scope="module", params=VARIANTS)
def run(request, original, tmp_path_factory):
    return VARIANTS[request.param](original, tmp_path_factory.mktemp(request.param))


def plain(run):
    """The options for an export in the clear."""
    return (*run.key, "--plain") if run.key else ()


def block_refs(store):
    return {
        ref
        for id in store.ids()
        for map in store.manifest(id).maps.values()
        for ref in store.refs(map)
    } - {reader.ZEROS, reader.BACKING}


def describe(store, id):
    """A checkpoint, in the terms of `qemu-cp list --json`."""
    slots, manifest = store.slots(), store.manifest(id)
    assert slots[id].parent == manifest.parent
    about = {
        "id": id,
        "pause-us": manifest.pause_us,
        "dirty-pages": manifest.dirty_pages,
        "dirty-blocks": manifest.dirty_blocks,
        "stored-bytes": slots[id].stored_bytes,
        "write-us": slots[id].write_us,
        "time-us": manifest.time_us,
        "guest-ns": manifest.guest_ns,
        "standalone": bool(slots[id].flags & 1),
        "exact": "replay" in manifest.maps,
    }
    if manifest.label:
        about["label" if store.find(manifest.label) == id else "former-label"] = manifest.label
    if manifest.parent != -1:
        about["parent"] = manifest.parent
    ancestor = manifest.parent
    while ancestor in slots and slots[ancestor].type == reader.DROPPED:
        ancestor = slots[ancestor].parent
    if ancestor in slots:
        about["ancestor"] = ancestor
    return about


def test_list(run):
    store = Store(run.store, PASSPHRASE)
    listed = tool.query("list", run.store, *run.key)
    for checkpoint in listed:
        del checkpoint["time"]
    assert [describe(store, id) for id in store.ids()] == listed
    assert store.ids() == list(run.events)


def test_history_is_what_was_announced(original):
    store = Store(original.store)
    assert [store.manifest(id).parent for id in store.ids()] == [-1, 0, 1, 2, 3, 1, 5]
    assert store.find(LABEL) == 3
    for id, event in original.events.items():
        about = describe(store, id)
        assert event.items() <= (about | {"label": store.manifest(id).label}).items()


def test_memory(run, tmp_path):
    store = Store(run.store, PASSPHRASE)
    for id in run.events:
        parts = store.memory(id)
        low = bytearray(RANGES[-1][1])
        tool.run("export", run.store, id, "--ram", tmp_path / f"{id}.ram", *plain(run))
        with (tmp_path / f"{id}.ram").open("rb") as exported:
            for address, data in parts.items():
                if address < len(low):
                    low[address : address + len(data)] = data
                    exported.seek(address)
                    assert exported.read(len(data)) == data
        assert [hashlib.sha256(low[a:b]).hexdigest() for a, b in RANGES] == run.memory[id]


def test_disk(run, tmp_path):
    store = Store(run.store, PASSPHRASE)
    for id in run.events:
        data = store.read(id, "disk/disk", run.base and run.base.read_bytes())
        assert data == run.disk[id].read_bytes()
        (tmp_path / "read.raw").write_bytes(data)
        exported = tmp_path / f"{id}.qcow2"
        tool.run("export", run.store, id, "--disk", "disk", exported, *plain(run))
        disks.qemu_img("compare", "-f", "raw", "-F", "qcow2", tmp_path / "read.raw", exported)


def test_every_encoding_occurs(original):
    store = Store(original.store)
    entries = map(store.entry, block_refs(store))
    assert {(entry.encoding, entry.depth) for entry in entries} == {
        (reader.RAW, 0),
        (reader.LZ4, 0),
        (reader.ZSTD, 0),
        (reader.DELTA, 1),
        (reader.DELTA, 2),
    }
    assert {reader.ZEROS, reader.BACKING} < set(store.refs(store.manifest(4).maps["disk/disk"]))


def test_no_block_takes_more_than_three_chunks(run):
    store = Store(run.store, PASSPHRASE)
    reads = set()
    for ref in block_refs(store):
        store.touched.clear()
        store.chunk(ref)
        reads.add(len(store.touched))
    assert 1 < max(reads) <= 3


def test_stored_bytes_are_those_of_the_new_chunks(original):
    store = Store(original.store)
    seen = set()
    for id in store.ids():
        store.touched.clear()
        for name in store.manifest(id).maps:
            store.read(id, name, b"")
        new = set(store.touched) - seen
        seen |= new
        added = 64 + sum(32 + store.entry(ref).size for ref in new)
        assert added == store.slots()[id].stored_bytes


def test_prune_keeps_and_lists_just_what_is_needed(original, tmp_path):
    before, store = Store(original.store), Store(pruned(original, tmp_path).store)
    for id in store.ids():
        for name in store.manifest(id).maps:
            store.read(id, name, b"")
    limit, live = store.live()
    assert live == set(store.touched) and limit > max(live) // reader.ORDINALS
    assert all(store.entry(ref).hash == before.entry(ref).hash for ref in live)
    assert store.find("old") is None

    header = store.segment_header(1)
    assert header.nonce != before.segment_header(1).nonce
    assert header.entries == 1 + max(
        n for n in range(reader.ORDINALS) if reader.ORDINALS + n in live
    )
    assert header.durable == header.entries and header.slots >= 5


def test_other_maps(original):
    store = Store(original.store)
    machine = store.machine(4)
    (drive,) = machine["drives"]
    assert drive["backing"]["digest"] == reader.backing_digest(original.base.read_bytes())
    assert store.read(4, "registers")[12:16] == b"CORE"
    devices, end = store.read(4, "devices"), 0
    for section in machine["sections"]:
        end += section["size"]
        assert devices[end - 1] == 0x7E
    assert end == len(devices)


def test_reader_notices_damage(original, tmp_path):
    folder = shutil.copytree(original.store, tmp_path / "run.cp")
    store = Store(original.store)
    ref = min(ref for ref in block_refs(store) if store.entry(ref).encoding == reader.RAW)
    with (folder / f"segments/{ref // reader.ORDINALS:08x}").open("r+b") as file:
        file.seek(store.entry(ref).offset)
        file.write(bytes(16))
    with pytest.raises(reader.Damaged):
        Store(folder).chunk(ref)
    assert tool.damaged(folder)
