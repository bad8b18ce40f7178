# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-cp prune and copy: what is left must load, byte for byte."""

import os
import shutil
import subprocess

import pytest

from rig import tool
from rig.bare import MIB, Workload
from rig.disks import (
    KIB,
    Drive,
    History,
    create,
    digest,
    drive,
    flip,
    idle_args,
    overlay,
    qemu_img,
    usage,
)
from rig.host import fill
from rig.oracle import advance, assert_state, completed, load_args, start, state, take
from rig.qmp import CommandError
from rig.vm import VM
from rig.wait import wait_until

GUEST = Workload(mib=2, pages=50, ram_mib=24)
LABELS = {2: "booted", 4: "1-3", 5: "two words"}
ALL = list(range(8))


class Run:
    """Eight checkpoints, each with 256 KiB of its own on the disk; 6 branches off 2."""

    def __init__(self, folder):
        self.folder = folder
        self.store = folder / "run.cp"
        self.args = [*GUEST.args("tcg"), "-snapshot", *drive(create(folder / "base.raw"))]
        self.states = {}
        with VM(self.args) as vm:
            self.history = History(vm, folder)
            for id in ALL:
                if id == 6:
                    vm.qmp("load-cp", id=2)
                self._step(vm, id)

    def _step(self, vm, id):
        vm.qmp("cont")
        advance(vm, 100)
        vm.qmp("stop")
        noise = create(self.folder / "noise.raw", 256 * KIB, seed=id + 1)
        self.history.drive.io(f"write -q -s {noise} {512 * KIB} {256 * KIB}")
        if id == 0:
            start(vm, self.store)
        else:
            take(vm, **({"label": LABELS[id]} if id in LABELS else {}))
        self.states[id] = state(vm)
        self.history.copies[id] = {"disk": self.history.drive.copy()}

    def assert_holds(self, store, ids, args=None):
        """The store has just these, and they are what the VM had."""
        assert tool.ids(store) == ids
        tool.run("verify", store)
        with VM([*(args or self.args), "-S"]) as vm:
            for id in ids:
                vm.qmp("load-cp", store=str(store), id=id)
                assert_state(vm, self.states[id])
                self.history.assert_at(id, vm)
            vm.qmp("cont")
            advance(vm, 100)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("run"))


@pytest.fixture
def spare(run, store):
    """A copy of the run's store, to change."""
    subprocess.run(["cp", "-r", "--sparse=always", run.store, store], check=True)
    return store


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "copy, é.cp"


def files(store):
    return {file: digest(file) for file in store.rglob("*") if file.is_file()}


def prune(store, *options):
    """Prune with no regard for labels."""
    return tool.query("prune", store, "--drop-labelled", *options)


def damage_entry(store, id):
    with (store / "catalog").open("r+b") as file:
        os.pwrite(file.fileno(), b"rot", 64 * id + 20)


def test_prune_gives_space_back_and_the_rest_loads(run, spare):
    before = usage(spare)
    result = prune(spare, "--keep", "3,5-6")
    assert (result["kept"], result["dropped"]) == ([3, 5, 6], [0, 1, 2, 4, 7])
    assert before - usage(spare) > 5 * 240 * KIB
    assert result["freed-bytes"] == pytest.approx(before - usage(spare), abs=16 * KIB)
    run.assert_holds(spare, [3, 5, 6])
    assert [c.get("ancestor") for c in tool.query("list", spare)] == [None, 3, None]
    assert "it was pruned" in tool.run("info", spare, 4, status=1).stderr

    assert "Dropped: 3,5" in tool.run("prune", spare, "--keep-last", 1, "--drop-labelled").stdout
    run.assert_holds(spare, [6])
    with VM(run.args + load_args(spare)) as vm:
        assert start(vm, spare)["id"] == 8


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (["--keep", "0,5"], [0, 5]),
        (["--keep", " 1 , 3 - 5,4,007"], [1, 3, 4, 5, 7]),
        (["--keep", "6-" + "9" * 40], [6, 7]),
        (["--keep", "0-9223372036854775807"], ALL),
        (["--keep", "booted,two words"], [2, 5]),
        (["--keep", "01-3"], [1, 2, 3]),
        (["--keep=0", "--keep", "1", "--keep-last", "2"], [0, 1, 6, 7]),
        (["--keep-last", "100"], ALL),
    ],
    ids=str,
)
def test_a_dry_run_says_what_a_list_means(options, kept, run):
    assert prune(run.store, *options, "--dry-run")["kept"] == kept
    assert tool.ids(run.store) == ALL


@pytest.mark.parametrize(
    ("typo", "status", "cause"),
    [
        ("", 2, "empty item"),
        ("0,,5", 2, "empty item"),
        ("0,5,", 2, "empty item"),
        ("5-3", 2, "runs backwards"),
        ("3-", 2, "no id, range or label"),
        ("-3", 2, "no id, range or label"),
        ("0 5", 2, "no id, range or label"),
        ("0.5", 2, "no id, range or label"),
        ("1-2-3", 2, "no id, range or label"),
        ("1-3", 2, "both a range and the label of checkpoint 4"),
        ("0,55", 1, "no checkpoint 55"),
        ("0,10-20", 1, "no checkpoint in the range 10-20"),
        ("0,boted", 1, "labelled 'boted'"),
        ("0x5", 1, "labelled '0x5'"),
        (str(2**64 + 1), 1, f"no checkpoint {2**64 + 1}"),
    ],
)
def test_a_typo_in_a_list_changes_nothing(typo, status, cause, spare, dest):
    before = files(spare)
    assert cause in tool.run("prune", spare, "--keep", typo, "--keep-last", 1, status=status).stderr
    assert cause in tool.run("copy", spare, dest, "--checkpoints", typo, status=status).stderr
    assert files(spare) == before
    assert not dest.exists()


def test_prune_spares_labels_unless_told_and_names_those_that_it_drops(run, spare):
    for options in [], ["--keep-labelled"]:
        result = tool.query("prune", spare, "--keep-last", 2, *options)
        assert (result["kept"], result["dropped-labels"]) == ([2, 4, 5, 6, 7], [])

    options = ["--keep", "4,7", "--drop-labelled"]
    text = tool.run("prune", spare, *options, "--dry-run").stdout
    assert "2 has the label booted\n  5 has the label two words\n" in text
    assert tool.query("prune", spare, *options)["dropped-labels"] == [
        {"id": 2, "label": "booted"},
        {"id": 5, "label": "two words"},
    ]
    run.assert_holds(spare, [4, 7])


def test_prune_drops_damage_but_nothing_for_its_sake(run, spare):
    damage_entry(spare, 7)
    assert "nothing was dropped" in tool.run("prune", spare, "--keep-last", 1, status=1).stderr
    assert tool.ids(spare) == ALL
    prune(spare, "--keep", "5-6")
    run.assert_holds(spare, [5, 6])


def test_prune_spares_the_disk_of_a_loaded_vm(run, spare):
    with VM([*run.args, "-S", *load_args(spare, 3)]) as vm:
        assert tool.query("prune", spare, "--keep-last", 1)["in-use"] == 1
        run.history.assert_at(3, vm)
    result = tool.query("prune", spare, "--keep-last", 1)
    assert result["in-use"] == 0
    assert result["freed-bytes"] > 240 * KIB


def test_prune_list_and_copy_work_beside_a_writer(run, store, dest):
    with VM(run.args) as vm:
        advance(vm)
        start(vm, store, interval=10)
        for _ in range(5):
            wait_until(lambda: len(tool.ids(store)) > 3, "more checkpoints")
            assert tool.query("prune", store, "--keep-last", 2)["dropped"]
            tool.run("copy", store, dest)
            tool.run("verify", store)
        vm.qmp("stop")
        id = take(vm)["id"]
        expected = state(vm)
        assert not vm.events("CP_FAILED")
        tool.run("copy", store, dest)
        for older in tool.ids(dest):
            vm.qmp("load-cp", store=str(dest), id=older)
            vm.qmp("cont")
            advance(vm, 50)
            vm.qmp("stop")
        for source in store, dest:
            vm.qmp("load-cp", store=str(source), id=id)
            assert_state(vm, expected)


def test_list_and_prune_work_on_a_full_disk(run, small_disk):
    store = small_disk / "run.cp"
    tool.run("copy", run.store, store)
    fill(small_disk)
    assert tool.ids(store) == ALL
    prune(store, "--keep", "1,7")
    assert shutil.disk_usage(small_disk).free > MIB
    run.assert_holds(store, [1, 7])


def test_a_copy_that_fills_the_disk_goes_on_when_there_is_room(run, small_disk):
    store = small_disk / "run.cp"
    tool.run("copy", run.store, store, "--checkpoints", "0")
    filler = fill(small_disk)
    os.truncate(filler, filler.stat().st_size - MIB)
    assert "No space left" in tool.run("copy", run.store, store, status=1).stderr
    tool.run("verify", store)
    so_far = len(tool.ids(store))
    assert 1 < so_far < len(ALL)
    filler.unlink()
    assert tool.query("copy", run.store, store)["skipped"] == so_far
    run.assert_holds(store, ALL)


def test_copy_takes_only_what_the_destination_lacks(run, dest):
    first = tool.query("copy", run.store, dest, "--checkpoints", "booted,7")
    assert (first["copied"], first["skipped"]) == (2, 0)
    run.assert_holds(dest, [2, 7])

    rest = tool.query("copy", run.store, dest)
    assert (rest["copied"], rest["skipped"]) == (6, 2)
    assert rest["stored-bytes"] < 6 * 300 * KIB
    run.assert_holds(dest, ALL)
    for ours, theirs in zip(tool.query("list", dest), tool.query("list", run.store), strict=True):
        assert ours | {"stored-bytes": 0} == theirs | {"stored-bytes": 0}

    before = files(dest)
    assert "Copied 0 checkpoints" in tool.run("copy", run.store, dest).stdout
    assert tool.query("copy", dest, dest)["copied"] == 0
    assert files(dest) == before


def test_copy_brings_back_what_was_pruned_or_damaged(run, spare):
    tool.run("prune", spare, "--keep", "2-7")
    damage_entry(spare, 4)
    assert tool.query("copy", run.store, spare)["copied"] == 3
    run.assert_holds(spare, ALL)


def test_copy_mends_damaged_data_once_it_is_pruned(run, spare):
    segment = max((spare / "segments").iterdir(), key=lambda file: file.stat().st_size)
    flip(segment, segment.stat().st_size - 100 * KIB)
    assert "Prune the damaged ones" in tool.run("verify", spare, status=1).stderr
    sound = sorted(set(ALL) - set(tool.damaged(spare)))
    prune(spare, "--keep", ",".join(map(str, sound)))
    tool.run("copy", run.store, spare)
    run.assert_holds(spare, ALL)


def test_copy_passes_over_what_a_running_vm_drops(store, dest):
    with VM(Workload(mib=32, pages=300, churn=True).args("tcg")) as vm:
        advance(vm)
        start(vm, store, 1, keep=30)
        completed(vm, id=40)
        copied = tool.query("copy", store, dest)["copied"]
    assert copied == len(tool.ids(dest))
    tool.run("verify", dest)


def test_copy_refuses_the_children_of_another_run(run, spare, dest):
    with VM([*idle_args(), "-S"]) as vm:
        start(vm, dest)
        vm.kill()
    tool.run("prune", spare, "--keep", "1-7")
    assert "another run" in tool.run("copy", spare, dest, status=1).stderr
    assert tool.ids(dest) == [0]


def test_copy_names_a_damaged_checkpoint_and_takes_the_others_on_request(run, spare, dest):
    damage_entry(spare, 3)
    assert "checkpoint 3" in tool.run("copy", spare, dest, status=1).stderr
    tool.run("copy", spare, dest, "--checkpoints", "0-2,4-7")
    run.assert_holds(dest, [0, 1, 2, 4, 5, 6, 7])


def test_copy_refuses_another_run_s_store_and_a_folder_of_other_files(run, dest, tmp_path):
    with VM([*idle_args(), "-S"]) as vm:
        start(vm, dest)
    (tmp_path / "notes").write_text("mine")
    before = files(tmp_path)
    assert "id 0 to another checkpoint" in tool.run("copy", run.store, dest, status=1).stderr
    assert "not a checkpoint store" in tool.run("copy", run.store, tmp_path, status=1).stderr
    assert files(tmp_path) == before


def test_a_standalone_copy_of_a_guest_loads_on_a_blank_disk(run, dest, tmp_path):
    tool.run("copy", run.store, dest, "--standalone", "--checkpoints", "4-5")
    result = tool.query("copy", run.store, dest, "--standalone")
    assert result["stored-bytes"] < 6 * 300 * KIB
    assert "backing" not in tool.query("info", dest)["machine"]["drives"][0]
    run.assert_holds(dest, ALL, GUEST.args("tcg") + drive(create(tmp_path / "blank.raw", seed=9)))


def test_a_plain_copy_is_not_taken_for_a_standalone_one(run, dest):
    tool.run("copy", run.store, dest, "--checkpoints", "0")
    error = tool.run("copy", run.store, dest, "--standalone", status=1).stderr
    assert "without its backing images" in error


class Media:
    """A disk on a chain of images, and a CD that is changed before checkpoint 2."""

    def __init__(self, folder, store):
        self.folder = folder
        self.images = folder / "images"
        self.images.mkdir()
        middle = overlay(self.images / "middle.qcow2", create(self.images / "base.raw"))
        top = overlay(self.images / "top.qcow2", middle)
        with VM(self.args(top, create(self.images / "one.iso", seed=1))) as vm:
            self.history = History(vm, folder, "disk", "cd")
            self.history.start(store)
            self.step(self.history)
            two = create(self.images / "two.iso", MIB + 2048, seed=2)
            vm.qmp("blockdev-change-medium", id="cd-dev", filename=str(two), format="raw")
            self.step(self.history)

    @staticmethod
    def args(disk, cd):
        return idle_args() + drive(disk) + drive(cd, "media=cdrom", name="cd", device="ide-cd")

    @staticmethod
    def step(history):
        history.drive.scribble(len(history.copies))
        return history.take()

    def blank_args(self):
        return self.args(
            create(self.folder / "blank.qcow2", seed=8), create(self.folder / "blank.iso", seed=9)
        )


def test_a_standalone_copy_needs_no_image_and_no_cd(store, dest, tmp_path):
    media = Media(tmp_path, store)
    moved = media.images.rename(tmp_path / "moved")
    assert "--backing-dir" in tool.run("copy", store, dest, "--standalone", status=1).stderr
    tool.run("copy", store, dest, "--standalone", "--backing-dir", moved)
    shutil.rmtree(moved)
    again = tmp_path / "again.cp"
    tool.run("copy", dest, again)

    with VM(media.blank_args()) as vm:
        with pytest.raises(CommandError, match="needs image"):
            vm.qmp("load-cp", store=str(store))
        for copy in dest, again:
            media.history.assert_loads(copy, vm)
    with VM(media.blank_args() + load_args(dest, 1)) as vm:
        media.history.assert_at(1, vm)
        vm.qmp("eject", id="cd-dev")
        with pytest.raises(CommandError, match=r"one\.iso.*any medium"):
            vm.qmp("load-cp", id=0)
    for name, expected in media.history.copies[2].items():
        tool.run("export", dest, 2, "--disk", name, tmp_path / "out.qcow2")
        qemu_img("compare", "-F", "raw", tmp_path / "out.qcow2", expected)


@pytest.mark.parametrize("same_store", [True, False])
def test_checkpoints_of_a_vm_from_a_standalone_copy_stand_alone(same_store, store, dest, tmp_path):
    media = Media(tmp_path, store)
    tool.run("copy", store, dest, "--standalone")
    shutil.rmtree(media.images)
    later = dest if same_store else tmp_path / "later.cp"
    with VM(media.blank_args() + load_args(dest, 1)) as vm:
        history = History(vm, tmp_path, "disk", "cd")
        history.start(later)
        media.step(history)
        Drive(vm, tmp_path, "cd").assert_equals(media.history.copies[1]["cd"])
    with VM(media.blank_args()) as vm:
        history.assert_loads(later, vm)
