# SPDX-License-Identifier: GPL-2.0-or-later
"""QEMU, linked again without one feature's files, checkpoints and says what it lacks."""

import json
import shlex
import subprocess

import pytest

from rig.bare import Bare, Workload
from rig.oracle import load_args, start
from rig.paths import BUILD
from rig.qmp import CommandError
from rig.vm import VM, QemuDied

OUT = BUILD / "out"
FOLDERS = {
    "group": ["checkpoint_group"],
    "recovery": ["checkpoint_recovery"],
    "replay": ["checkpoint_replay", "checkpoint_sim", "checkpoint_travel", "target_i386_native"],
    "native": ["target_i386_native"],
    "sim": ["checkpoint_sim"],
    "travel": ["checkpoint_travel"],
    "port": ["hw_port"],
}
COMMANDS = {
    "group": [("start-cp", {"store": "unused", "member": "a"}), ("arm-cp", {})],
    "recovery": [("start-cp", {"recover": True}), ("start-cp", {"hold-output": True})],
    "native": [("start-cp", {"native": True})],
    "sim": [("run-to-cp", {"id": 1}), ("cancel-run-to-cp", {})],
    "travel": [("replay-cp", {}), ("seek-cp", {}), ("query-cp-position", {})],
}
OPTIONS = {
    "group": (["-netdev", "cp-link,id=n"], "built without groups"),
    "replay": (["-icount", "shift=0,rr=record"], "File name not specified"),
    "port": (["-device", "checkpoint-port"], "not a valid device"),
}


def link_without(feature, folder):
    # Not "ninja -t commands", which leaves long lists of objects to a file that it deletes.
    steps = json.loads(subprocess.check_output(["ninja", "-t", "compdb", "-x"], cwd=OUT))
    argv = shlex.split(next(s["command"] for s in steps if s["output"] == "qemu-system-x86_64"))
    left = [word for word in argv if not any(f"/cp_{name}_" in word for name in FOLDERS[feature])]
    assert len(left) < len(argv)
    left[left.index("-o") + 1] = program = folder / "qemu"
    subprocess.run([*left, "-s"], cwd=OUT, check=True)
    (folder / "qemu-bundle").symlink_to(OUT / "qemu-bundle")
    return [program]


@pytest.mark.parametrize("feature", FOLDERS)
def test_the_rest_works(feature, store, tmp_path):
    program = link_without(feature, tmp_path)
    args = Workload(mib=8, pages=100).args("tcg")
    with VM(args, program=program) as vm:
        for command, options in COMMANDS.get(feature, []):
            with pytest.raises(CommandError, match="built without"):
                vm.qmp(command, **options)
        Bare(vm).wait_rounds()
        start(vm, store)
        Bare(vm).wait_rounds()
        taken = vm.qmp("take-cp")["id"]
        vm.qmp("load-cp", id=0)
        assert not Bare(vm).wait_rounds().mismatches
        vm.quit()
    with VM([*args, *load_args(store)], program=program) as vm:
        assert vm.qmp("query-cp")["parent"] > taken
        assert not Bare(vm).wait_rounds().mismatches
    if feature in OPTIONS:
        options, message = OPTIONS[feature]
        with pytest.raises(QemuDied, match=message):
            VM([*args, *options], program=program)
