# SPDX-License-Identifier: GPL-2.0-or-later
"""The members of a group go back together, or not at all."""

from contextlib import ExitStack

import pytest

from rig import disks, group, tool
from rig.link import End, frame, read
from rig.qmp import CommandError
from rig.wait import wait_until


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def start(stack, store, name, *more, delay=""):
    end = End(stack, delay, more)
    end.vm.qmp("start-cp", store=str(store), member=name)
    return end


def each(vms, command, **args):
    for vm in vms:
        vm.qmp(command, **args)


def assert_no_checkpoint(vms, store):
    before = tool.ids(store)
    with pytest.raises(CommandError, match="'a' and 'b' are at different times"):
        group.checkpoint(vms)
    each(vms, "abort-cp")
    assert tool.ids(store) == before


@pytest.fixture
def pair(stack, store):
    """Linked and running, with checkpoints 0 and 1."""
    ends = [start(stack, store, name) for name in "ab"]
    vms = [end.vm for end in ends]
    group.wire(vms)
    assert [group.checkpoint(vms) for _ in range(2)] == [0, 1]
    return ends, vms


def test_no_member_loads_while_it_or_a_peer_runs(pair):
    a = pair[0][0]
    with pytest.raises(CommandError, match="it is running; stop all members"):
        a.vm.qmp("load-cp", id=0)
    a.vm.qmp("stop")
    with pytest.raises(CommandError, match="a peer on link 'link1' is running"):
        a.vm.qmp("load-cp", id=0)
    a.vm.qmp("stop-cp")
    with pytest.raises(CommandError, match="a peer on link 'link1' is running"):
        a.vm.qmp("load-cp", id=0, member="a")
    assert a.vm.qmp("query-cp")["parent"] == 1


def test_loadvm_is_refused_and_the_member_runs_on(stack, store, tmp_path):
    disks.qemu_img("create", "-f", "qcow2", image := tmp_path / "state.qcow2", "1M")
    vm = End(stack, "", ["-drive", f"if=none,node-name=state,file={image}"]).vm
    assert vm.hmp("savevm before") == vm.hmp("loadvm before") == ""
    vm.qmp("start-cp", store=str(store), member="a")
    assert "cannot go back without its group" in vm.hmp("loadvm before")
    with pytest.raises(CommandError, match="cannot go back without its group"):
        vm.qmp("snapshot-load", job_id="job", tag="before", vmstate="state", devices=["state"])
    assert vm.qmp("query-status")["running"]
    assert group.checkpoint([vm]) == 0


def test_a_paused_group_goes_back_without_the_frames_of_the_undone_run(pair, store):
    (a, b), vms = pair
    for id in 0, 0, 1:
        b.vm.qmp("stop")
        received = group.counts(b.vm)["received"]
        a.send(frame(666))
        b.wait_count("received", received + 1)
        a.vm.qmp("stop")
        # A slip that is mended before any guest runs does no harm.
        a.vm.qmp("load-cp", id=1 - id)
        each(vms, "load-cp", id=id)
        each(vms, "cont")
        for sender, receiver in (a, b), (b, a):
            sender.send(frame(id))
            assert read(receiver.nic) == frame(id)
        assert tool.query("info", store, group.checkpoint(vms))["parent"] == id


@pytest.mark.parametrize("loads", [(0, None), (0, 1)])
def test_members_at_two_times_share_no_frame_and_no_checkpoint(pair, store, loads):
    (a, b), vms = pair
    each(vms, "stop")
    for vm, id in zip(vms, loads, strict=True):
        if id is not None:
            vm.qmp("load-cp", id=id)
    each(vms, "cont")
    assert_no_checkpoint(vms, store)
    for sender, receiver in (a, b), (b, a):
        sender.send(frame(666))
        assert receiver.wait_count("mistimed", 1)["received"] == 0
    wait_until(lambda: "at another time" in b.vm.stderr, "a warning")

    each(vms, "stop")
    each(vms, "load-cp", id=1)
    each(vms, "cont")
    a.send(frame(1))
    assert read(b.nic) == frame(1) and group.checkpoint(vms) == 2


@pytest.mark.parametrize("linked", [True, False])
def test_loading_the_same_checkpoint_again_alone_is_another_time(stack, store, linked):
    vms = [start(stack, store, name).vm for name in "ab"]
    if linked:
        group.wire(vms)
    group.checkpoint(vms)
    for loading in vms, vms[:1]:
        each(vms, "stop")
        each(loading, "load-cp", id=0)
        each(vms, "cont")
    assert_no_checkpoint(vms, store)
    each(vms, "stop")
    each(vms, "load-cp", id=0)
    assert group.checkpoint(vms) == 1


def test_new_processes_must_load_one_checkpoint_and_stay_together(pair, stack, store):
    def load(name, id):
        more = "-S", "-load-cp", f"store={store},id={id},member={name}"
        return start(stack, store, name, *more).vm

    b = load("b", 1)
    assert_no_checkpoint([load("a", 0), b], store)
    assert group.checkpoint([load("a", 1), b]) == 2
    again = load("a", 1)
    for _ in range(3):
        assert_no_checkpoint([again, b], store)
