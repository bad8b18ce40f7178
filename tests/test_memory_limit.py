# SPDX-License-Identifier: GPL-2.0-or-later
"""Where memory runs out, a command fails and the VM goes on."""

import resource

import pytest

from rig.bare import MIB, Bare, Workload
from rig.oracle import advance, start
from rig.qmp import CommandError
from rig.vm import VM
from rig.wait import wait_until

# A load into it has to keep more old pages than there is room for.
NOISY = Workload(mib=64, pages=16_000, churn=True, work_us=0)

pytestmark = pytest.mark.measures_memory


def leave(vm, mib):
    size = int(vm.memory_mib("VmSize") + mib) * MIB if mib else resource.RLIM_INFINITY
    resource.prlimit(vm.pid, resource.RLIMIT_AS, (size, resource.RLIM_INFINITY))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    store = tmp_path_factory.mktemp("noisy") / "run.cp"
    with VM(NOISY.args("tcg")) as vm:
        advance(vm)
        vm.qmp("stop")
        start(vm, store)
    return store


def load(vm, store):
    try:
        vm.qmp("load-cp", store=str(store))
    except CommandError as error:
        return str(error)
    return None


def checkpoint(vm, store):
    try:
        vm.qmp("start-cp", store=str(store), interval=0, count=1)
    except CommandError as error:
        return str(error)
    wait_until(lambda: vm.events("CP_COMPLETED") or vm.events("CP_FAILED"), "its end")
    return vm.qmp("query-cp").get("error")


@pytest.mark.parametrize("spare", [4, 48, 130, 240])
def test_start_cp_and_load_cp_never_end_qemu(spare, recorded, store):
    with VM([*NOISY.args("tcg"), "-S"]) as vm:
        leave(vm, spare)
        errors = [load(vm, recorded)]
        vm.qmp("cont")
        Bare(vm).wait_rounds()
        leave(vm, spare)
        errors += [load(vm, recorded), checkpoint(vm, store)]
        assert all("memory" in error for error in errors if error)
        assert all(errors) or spare > 48
        assert not Bare(vm).wait_rounds().mismatches
        leave(vm, None)
        assert not load(vm, recorded)
