# SPDX-License-Identifier: GPL-2.0-or-later
"""SIGKILL at any moment loses no checkpoint that was announced."""

import random
import shutil
import subprocess
import time

import pytest

from rig import tool
from rig.bare import Bare, Workload
from rig.oracle import advance, assert_state, history, load_args, start, state, take
from rig.paths import QEMU_CP
from rig.vm import VM

CHURN = Workload(mib=4, pages=1000, churn=True, ram_mib=32)
ARGS = CHURN.args("tcg")


def take_known(vm):
    """The id of a new checkpoint, and what it must load as."""
    advance(vm, CHURN.pages)
    vm.qmp("stop")
    known = take(vm)["id"], state(vm)
    vm.qmp("cont")
    return known


def assert_whole(store, known, ids):
    tool.run("verify", store)
    assert set(ids) <= set(tool.ids(store))
    with VM([*ARGS, "-S"]) as vm:
        for id in ids:
            vm.qmp("load-cp", store=str(store), id=id)
            if id in known:
                assert_state(vm, known[id])
            vm.qmp("cont")
            assert Bare(vm).wait_rounds().mismatches == 0
            vm.qmp("stop")


def test_killed_writers_leave_every_announced_checkpoint(store):
    rng = random.Random(1)
    known, announced = {}, []
    for life in range(10):
        with VM([*ARGS, *(load_args(store) if life else ())]) as vm:
            advance(vm)
            start(vm, store, interval=1)
            known.update([take_known(vm)])
            time.sleep(rng.uniform(0, 0.05))
            vm.kill()
            announced += [info["id"] for info in history(vm)]
    assert announced == sorted(set(announced))
    assert_whole(store, known, announced)


def test_killed_writers_that_prune_leave_their_newest(store):
    rng = random.Random(2)
    for life in range(6):
        with VM([*ARGS, *(load_args(store) if life else ())]) as vm:
            advance(vm)
            start(vm, store, interval=1, keep=2)
            time.sleep(rng.uniform(0.1, 0.4))
            vm.kill()
            last = history(vm)[-1]["id"]
        newest = tool.ids(store)[-1]
        assert newest >= last
        assert_whole(store, {}, [newest])


@pytest.fixture
def known(store):
    with VM(ARGS) as vm:
        advance(vm)
        start(vm, store)
        return dict(take_known(vm) for _ in range(8))


def kill_ever_later(*args):
    """Yields each time that the tool was killed, until it once gets to its end."""
    delay = 0.002
    while True:
        with subprocess.Popen([QEMU_CP, *args], stdout=subprocess.DEVNULL) as process:
            time.sleep(delay)
            process.kill()
            if process.wait() == 0:
                return
            assert process.returncode == -9
        yield
        delay *= 1.3


def test_killed_prune_leaves_what_it_was_to_keep(known, store, tmp_path):
    original = shutil.copytree(store, tmp_path / "original")
    kills = 0
    for _ in kill_ever_later("prune", store, "--keep", "3,7"):
        kills += 1
        assert_whole(store, known, [3, 7])
        tool.run("prune", store, "--keep", "3,7")
        assert tool.ids(store) == [3, 7]
        shutil.rmtree(store)
        shutil.copytree(original, store)
    assert kills
    assert_whole(store, known, [3, 7])


def test_killed_copy_can_be_run_again(known, store, tmp_path):
    copy = tmp_path / "copy.cp"
    kills = 0
    for _ in kill_ever_later("copy", store, copy):
        kills += 1
        if (copy / "segments").exists():
            assert_whole(copy, known, tool.ids(copy)[-1:])
    assert kills
    assert_whole(copy, known, list(known))
