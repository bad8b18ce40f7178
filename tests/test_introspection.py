# SPDX-License-Identifier: GPL-2.0-or-later
"""What libvirt and users ask any QEMU, with our types and commands among the answers."""

import contextlib
import re
import subprocess

import pytest

from rig import lab, oracle
from rig.paths import QEMU
from rig.qmp import CommandError
from rig.vm import VM


@pytest.mark.parametrize(
    ("option", "word"),
    [
        ("-chardev", "ringbuf"),
        ("-device", "checkpoint-port"),
        ("-netdev", "user"),
        ("-object", "filter-buffer"),
    ],
)
def test_help(option, word):
    assert word in subprocess.check_output([QEMU, option, "help"], text=True)


@pytest.mark.parametrize("more", [[], ["-icount", "shift=0,rr=record", "-rtc", "clock=vm"]])
def test_every_question_is_survived(store, more):
    with VM([*lab.ticks_args(), "-S", *more]) as vm:
        oracle.start(vm, store)
        names = [command["name"] for command in vm.qmp("query-commands")]
        assert "query-chardev-backends" in names
        for name in filter(re.compile("(x-)?query-").match, names):
            with contextlib.suppress(CommandError):
                vm.qmp(name)
        for name in re.findall(r"^info (\S+)", vm.hmp("help info"), re.M):
            assert "(null)" not in vm.hmp(f"info {name}"), name
        ours = [
            t["name"] for t in vm.qmp("qom-list-types") if re.search(r"\bcp-|checkp", t["name"])
        ]
        assert len(ours) >= 3
        for name in ours:
            assert vm.qmp("qom-list-properties", typename=name)
        oracle.take(vm)


def test_the_replay_filter_is_not_for_users():
    argv = [QEMU, "-M", "none", "-netdev", "hubport,id=n,hubid=0"]
    argv += ["-object", "cp-replay-filter,id=f,netdev=n"]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=30)
    assert done.returncode == 1 and "cp-replay-filter" in done.stderr
