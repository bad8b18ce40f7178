# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-lab bisect."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from rig import group, lab, manual, tool
from rig.linux import Linux, drive_args, linux_args
from rig.paths import BUILD
from rig.vm import VM
from rig.wait import wait_until

MACHINE = lab.TIMELESS.args("tcg")


@pytest.fixture(scope="module")
def first_tree(tmp_path_factory):
    """0 to 31 in a line, and a branch from 9 that has 32 to 39."""
    store = tmp_path_factory.mktemp("bisect") / "tree.cp"
    labels = {31: "trunk", 39: "branch"}
    with VM(MACHINE) as vm:
        vm.qmp("start-cp", store=str(store), interval=0)
        vm.wait_event("CP_COMPLETED", id=0)
        for id in range(1, 40):
            if id == 32:
                vm.qmp("load-cp", id=9)
            vm.qmp("take-cp", **{"label": labels[id]} if id in labels else {})
            vm.wait_event("CP_COMPLETED", id=id)
        vm.quit()
    return store


@pytest.fixture
def tree(first_tree, tmp_path):
    return shutil.copytree(first_tree, tmp_path / "a tree's $HOME.cp")


def bisect(store, good, bad, script, *options, status=0):
    argv = "--", "sh", "-c", f"id=$QEMU_CP_ID; {script}"
    return lab.query("bisect", store, good, bad, *options, *argv, status=status)


def tried(answer):
    return [each["id"] for each in answer["tested"]]


def prune_all_but(keep):
    return f'qemu-cp prune "$QEMU_CP_STORE" --drop-labelled --keep {keep}'


def test_the_guide(tmp_path):
    (tmp_path / "root/etc").mkdir(parents=True)
    (tmp_path / "root/etc/passwd").write_text("root:x:0:0::/:/bin/sh\n")
    disk = tmp_path / "disk.raw"
    mke2fs = ["/usr/sbin/mke2fs", "-q", "-t", "ext4", "-d", tmp_path / "root", disk, "16M"]
    subprocess.run(mke2fs, check=True)
    with VM([*linux_args(nic=None), *drive_args(disk, "raw")]) as vm:
        (guest := Linux(vm)).wait_boot()
        guest.run("mount -t ext4 /dev/vda /disk")
        vm.qmp("start-cp", store=str(tmp_path / "run.cp"), interval=0)
        vm.wait_event("CP_COMPLETED", id=0)
        vm.qmp("take-cp", label="booted")
        for id in range(2, 10):
            guest.run(f"echo user{id}:x {'>' if id == 6 else '>>'}/disk/etc/passwd; sync")
            vm.qmp("take-cp", **{"label": "broken"} if id == 9 else {})
        vm.wait_event("CP_COMPLETED", id=9)
        vm.quit()
    output = manual.follow("docs/bisect.md", tmp_path, BUILD, ())
    assert output.endswith("The first bad checkpoint is 6; the last good one is 5.\n")


@pytest.mark.parametrize("first", [1, 2, 16, 17, 30, 31])
def test_it_halves(tree, first):
    answer = bisect(tree, 0, "trunk", f"echo '{{ noise'; [ $id -lt {first} ] || exit 124")
    assert (answer["first-bad"], answer["last-good"], answer["gap"]) == (first, first - 1, False)
    assert tried(answer)[:2] == [0, 31] and len(tried(answer)) <= 2 + 5


def test_only_ancestors_are_tested(tree):
    answer = bisect(tree, 2, "branch", "[ $id -lt 10 ]")
    assert (answer["first-bad"], answer["last-good"], answer["gap"]) == (32, 9, False)
    assert not set(tried(answer)) & set(range(10, 32))


def test_across_pruned_checkpoints(tree):
    tool.run("prune", tree, "--keep", "0-4,20-25,35-39")
    answer = bisect(tree, 0, "branch", "[ $id -lt 8 ]")
    assert (answer["first-bad"], answer["last-good"], answer["gap"]) == (35, 4, True)


@pytest.mark.parametrize(
    ("good", "bad", "script", "words"),
    [
        (20, 39, "true", "20 is not an ancestor of 39; see"),
        (20, 3, "true", "give the earlier one first"),
        (31, "trunk", "true", "both checkpoint 31"),
        (0, 99, "true", "no checkpoint 99"),
        ("typo", 9, "true", "no checkpoint labelled 'typo'"),
        (0, 31, "false", "fails for GOOD, checkpoint 0"),
        (0, 31, "true", "succeeds for BAD, checkpoint 31"),
        (0, 31, "exit 125", "skips GOOD"),
        (0, 31, "[ $id = 0 ] || no-such-program", "status 127 for checkpoint 31"),
        (0, 31, "[ $id = 15 ] && exit 139; [ $id = 0 ]", "So far, 0 is good and 31 is bad"),
        (0, 31, "[ $id = 7 ] && kill -9 $$; [ $id = 0 ]", "signal 9 (Killed) for checkpoint 7"),
        (0, 31, f"[ $id = 0 ] || ! {prune_all_but('0-30')}", "BAD, checkpoint 31, has been pruned"),
    ],
)
def test_no_answer_is_better_than_a_false_one(tree, good, bad, script, words):
    answer = bisect(tree, good, bad, script, status=1)
    assert list(answer) == ["error"] and words in answer["error"]


def test_a_command_that_cannot_be_run(tree):
    assert "after --" in lab.run("bisect", tree, 0, 9, status=2).stderr
    assert "sh -c" in lab.run("bisect", tree, 0, 9, "--", "exit 1", status=1).stderr
    assert "Permission denied" in lab.run("bisect", tree, 0, 9, "--", tree, status=1).stderr


def test_skipped_checkpoints(tree):
    skip = "[ $id -ge 10 -a $id -le 20 ] && exit 125"
    answer = bisect(tree, 0, 31, f"{skip}; [ $id -lt 27 ]")
    assert answer["first-bad"] == 27 and len(tried(answer)) <= 8
    answer = bisect(tree, 0, 31, f"{skip}; [ $id -lt 13 ]", status=1)
    assert (answer["first-bad"], answer["candidates"]) == (None, list(range(10, 22)))


def test_a_prune_under_the_command_is_no_failure(tree):
    prune = f"[ $id = 15 ] && {prune_all_but('0-9,24-31')}"
    answer = bisect(tree, 0, 31, f'{prune}; qemu-cp info "$QEMU_CP_STORE" $id && [ $id -lt 27 ]')
    assert answer["first-bad"] == 27
    assert answer["tested"][2] == {"id": 15, "verdict": "pruned"}
    assert not set(tried(answer)[3:]) & set(range(10, 24))


@pytest.mark.parametrize("interrupt", [lab.ctrl_c, lambda lab: lab.send_signal(signal.SIGTERM)])
def test_an_interrupt_is_no_failure(tree, tmp_path, interrupt):
    pid = tmp_path / "pid"
    hang = "trap 'exit 1' INT TERM; echo $$ >\"$0\"; while :; do sleep 0.1; done"
    script = f"[ $QEMU_CP_ID = 23 ] && {{ {hang}; }}; [ $QEMU_CP_ID -lt 27 ]"
    with lab.started("--json", "bisect", tree, 0, 31, "--", "sh", "-c", script, pid) as process:
        wait_until(lambda: pid.exists() and pid.read_text(), "the command")
        interrupt(process)
        answer = json.loads(process.communicate(timeout=60)[0])
    assert process.returncode == 130 and not Path("/proc", pid.read_text().strip()).exists()
    assert answer == {"error": "Interrupted. So far, 15 is good and 31 is bad"}


def test_an_encrypted_store_on_a_web_server(tree, tmp_path, nginx, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("key").write_text("passphrase")
    tool.run("copy", tree, "sealed.cp", "--new-key-file", "key")
    script = f'cd /; [ "$QEMU_CP_BACKING_DIR" = {tmp_path}/images ] && [ $id -lt 5 ] && '
    script += 'qemu-cp info --key-file "$QEMU_CP_KEY_FILE" "$QEMU_CP_STORE" $id'
    for where in "sealed.cp", nginx.url(tmp_path / "sealed.cp"):
        answer = bisect(where, 0, "trunk", script, "--key-file", "key", "--backing-dir", "images")
        assert answer["first-bad"] == 5


def test_a_group(tmp_path, store):
    vms, args = {"a": MACHINE, "b": MACHINE}, [store, "--interval", 20, "--count", 5]
    with group.started(tmp_path, vms, group.link(vms), "run", *args) as running:
        running.result()
    script = 'qemu-cp info --member b "$QEMU_CP_STORE" $id && [ $id -lt 3 ]'
    assert bisect(store, 0, 4, script)["first-bad"] == 3
