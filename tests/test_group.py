# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-lab group, and a group's checkpoints in a store."""

import resource
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from rig import disks, group, lab, network, tool
from rig.bare import MIB, Bare, Workload
from rig.place import Place
from rig.qmp import CommandError
from rig.slurm import can_unshare
from rig.vm import VM, QemuDied
from rig.wait import wait_until

WORK = Workload(mib=8, pages=200, work_us=200)


def topology(folder, accel="tcg", names="ab"):
    vms = {name: replace(WORK, pages=200 + n).args(accel) for n, name in enumerate(names)}
    return folder, vms, group.link(names)


def all_run(vms):
    return not any(Bare(vm).wait_rounds().mismatches for vm in vms)


def memories(vms):
    return [vm.memory_digest(MIB, WORK.end - MIB) for vm in vms]


def test_it_stops_into_the_store_and_goes_on_from_the_same_bytes(tmp_path, store, accel):
    with group.started(*topology(tmp_path, accel), "run", store, "--interval", 100) as running:
        assert all_run(running.vms.values())
        wait_until(lambda: len(tool.ids(store)) > 3, "some checkpoints")
        for vm in running.vms.values():
            vm.qmp("stop")
        before = memories(running.vms.values())
        ids = running.stop()
        assert not lab.processes_in(tmp_path)
    assert ids == tool.ids(store) == list(range(len(ids)))

    for index, (name, args) in enumerate(topology(tmp_path)[1].items()):
        load = ["-S", "-load-cp", f"store={store},member={name}"]
        with VM([*args, *group.link_args(index), *load]) as vm:
            assert memories([vm]) == [before[index]]
    for other in {"tcg", accel}:
        with group.started(*topology(tmp_path), "load", store, "--accel", other) as running:
            assert all_run(running.vms.values())
            assert running.vms["b"].qmp("query-kvm")["enabled"] == (other == "kvm")


def test_labels_requests_and_branches(tmp_path, store):
    label = "a b,c=$(d) é"
    with group.started(*topology(tmp_path), "run", store, "--interval", 0) as running:
        assert all_run(running.vms.values())
        assert lab.query("group", "take", store, label)["id"] == 1
        assert lab.query("group", "stop", store, "end")["id"] == 2
        assert not lab.processes_in(tmp_path)
        assert running.result()[0] == {"ids": [0, 1, 2]}
    assert "No group of yours" in lab.run("group", "take", store, status=1).stderr

    with group.started(*topology(tmp_path), "load", store, label, "--interval", 0) as running:
        assert all_run(running.vms.values())
        assert running.stop() == [3]
    listed = tool.query("list", store)
    assert [row.get("parent") for row in listed] == [None, 0, 1, 1]
    assert [row.get("label") for row in listed] == [None, label, "end", None]
    assert all([member["name"] for member in row["members"]] == ["a", "b"] for row in listed)


def test_it_ends_when_all_have_powered_off(tmp_path, store):
    vms = {"a": lab.ticks_args(), "b": WORK.args("tcg")}
    with group.started(tmp_path, vms, "", "run", store, "--interval", 100) as running:
        running.vms["a"].wait_event("SHUTDOWN")
        count = len(tool.ids(store))
        wait_until(lambda: len(tool.ids(store)) > count + 1, "checkpoints to go on")
        running.stop()
    with group.started(tmp_path, vms, "", "load", store) as running:
        assert all_run([running.vms["b"]])
        assert not running.vms["a"].qmp("query-status")["running"]

    vms = dict.fromkeys("ab", lab.ticks_args())
    with group.started(tmp_path, vms, "", "run", tmp_path / "off.cp", "--interval", 0) as running:
        assert running.result()[0] == {"ids": [0, 1]}
        assert not lab.processes_in(tmp_path)


@pytest.fixture
def recorded(tmp_path, store):
    """Checkpoints 0 to 4 of two VMs.  In N, the Nth block of each disk is written."""
    folder, vms, links = topology(tmp_path)
    for seed, name in enumerate(vms):
        vms[name] += disks.drive(disks.create(tmp_path / f"{name}.raw", seed=seed))
        (tmp_path / f"{name}.first").write_bytes((tmp_path / f"{name}.raw").read_bytes())
    with group.started(folder, vms, links, "run", store, "--interval", 0) as running:
        for id in range(1, 5):
            assert all_run(running.vms.values())
            for name, vm in running.vms.items():
                disks.Drive(vm, tmp_path).write(ord(name), id * 4096)
            lab.run("group", "take", store)
    return folder, vms, links


def test_the_tools_take_a_group_as_one_thing(recorded, tmp_path, store):
    def assert_disks(source, id):
        for name in "ab":
            want = bytearray((tmp_path / f"{name}.first").read_bytes())
            want[4096 : 4096 * (id + 1)] = name.encode() * 4096 * id
            (tmp_path / "want.raw").write_bytes(want)
            tool.run("export", source, id, "--member", name, "--disk", "disk", tmp_path / "got")
            disks.qemu_img("compare", tmp_path / "got", tmp_path / "want.raw")

    assert tool.query("info", store, 2, "--member", "b")["machine"]
    assert "--member" in tool.run("export", store, 2, "--ram", tmp_path / "ram", status=1).stderr
    tool.run("prune", store, "--keep", "2,4")
    tool.run("copy", store, copy := tmp_path / "copy.cp", "--standalone")
    for source in store, copy:
        assert tool.ids(source) == [2, 4] and not tool.damaged(source)
        for id in 2, 4:
            assert_disks(source, id)
    with group.started(*recorded, "load", copy, 2) as running:
        assert all_run(running.vms.values())


def test_damage_to_one_member_is_damage_to_the_checkpoint(recorded, store):
    for segment in sorted(filter(Path.is_file, store.rglob("*")), key=disks.allocated)[-2:]:
        whole = segment.read_bytes()
        segment.write_bytes(whole[: len(whole) // 2])
        assert 4 in tool.damaged(store)
        segment.write_bytes(whole)


def test_pruning_beside_a_running_group(tmp_path, store):
    with group.started(*topology(tmp_path), "run", store, "--interval", 20) as running:
        for _ in range(10):
            assert all_run(running.vms.values())
            tool.run("prune", store, "--keep-last", 2)
        running.stop()
    assert not tool.damaged(store)
    with group.started(*topology(tmp_path), "load", store) as running:
        assert all_run(running.vms.values())


def test_a_store_over_http_loads(recorded, store, nginx):
    with group.started(*recorded, "load", nginx.url(store), 3) as running:
        assert all_run(running.vms.values())
        assert running.stop() == []


def test_what_does_not_fit_a_group_is_refused(recorded, tmp_path, store, timeless):
    folder, vms, _ = recorded
    (file := folder / "one.toml").write_text('[vm.a]\nargs = ""')
    stderr = lab.run("group", "load", file, store, status=1).stderr
    assert "has the VMs a, b, and the topology a" in stderr
    assert "of a single VM" in lab.run("group", "load", file, timeless, status=1).stderr
    for verb in ["open"], ["simulate", "--out", tmp_path / "out"]:
        assert "is of a group" in lab.run(*verb, store, status=1).stderr
    for options, message in [("", "member"), (",member=c", "has no member 'c'")]:
        with pytest.raises(QemuDied, match=message):
            VM([*vms["a"], "-load-cp", f"store={store}{options}"])


def test_like_members_share_their_pages(tmp_path):
    sizes = []
    for names in "a", "abcd":
        vms, store = dict.fromkeys(names, WORK.args("tcg")), tmp_path / names
        with group.started(tmp_path, vms, "", "run", store, "--interval", 0) as running:
            assert all_run(running.vms.values())
            running.stop()
        sizes.append(disks.usage(store))
    assert sizes[1] < 1.5 * sizes[0]


def test_a_vm_that_cannot_start_leaves_no_other_behind(tmp_path, store):
    (tmp_path / "net.toml").write_text('[vm.a]\nargs = "-m 16"\n[vm.b]\nargs = "-device nonesuch"')
    stderr = lab.run("group", "run", tmp_path / "net.toml", store, status=1).stderr
    assert "nonesuch" in stderr and "'b' exited" in stderr
    assert not lab.processes_in(tmp_path)


def test_when_a_member_dies_the_others_run_on(tmp_path, store):
    with group.started(*topology(tmp_path, names="abc"), "run", store, "--interval", 1) as running:
        wait_until((store / "segments").exists, "the store")
        wait_until(lambda: len(tool.ids(store)) > 5, "some checkpoints")
        running.vms.pop("b").kill()
        assert all_run(running.vms.values())
        lab.ctrl_c(running.process)
        stderr = running.result(1)[1]
        assert f"checkpoint {tool.ids(store)[-1]} is the last" in stderr
        assert not lab.processes_in(tmp_path)
    assert not tool.damaged(store)
    with group.started(*topology(tmp_path, names="abc"), "load", store) as running:
        assert all_run(running.vms.values())


@contextmanager
def unable_to_write(vm):
    """Reading its memory needs a file too, so that has to wait."""
    limits = resource.prlimit(vm.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(vm.pid, resource.RLIMIT_FSIZE, (1, limits[1]))
    yield
    with suppress(ProcessLookupError):
        resource.prlimit(vm.pid, resource.RLIMIT_FSIZE, limits)


def test_a_stop_that_cannot_save_leaves_the_guests_as_they_were(tmp_path, store):
    with group.started(*topology(tmp_path), "run", store, "--interval", 0) as running:
        a, b = running.vms.values()
        assert all_run([a, b])
        b.qmp("stop")
        # A checkpoint in between makes the next stop a first one again.
        for id, verb in enumerate(["take", "stop"], 1):
            with unable_to_write(a):
                stderr = lab.run("group", "stop", store, status=1).stderr
            assert "File too large" in stderr and "run on" in stderr and "unsaved" in stderr
            assert all_run([a]) and not b.qmp("query-status")["running"]
            assert lab.query("group", verb, store)["id"] == id
        assert "checkpoint 2 is the last" in running.result(1)[1]
    with group.started(*topology(tmp_path), "load", store) as running:
        assert all_run(running.vms.values())


@pytest.mark.parametrize("heard", [True, False])
def test_a_second_stop_that_cannot_save_ends_the_group(tmp_path, store, heard):
    with group.started(*topology(tmp_path), "run", store, "--interval", 0) as running:
        assert all_run(running.vms.values())
        if not heard:
            # Ctrl-C also ends the reader of a pipe.
            running.process.stderr.close()
        with unable_to_write(running.vms["a"]):
            lab.ctrl_c(running.process)
            if heard:
                assert any("run on" in line for line in running.process.stderr)
            assert "File too large" in lab.run("group", "take", store, status=1).stderr
        assert all_run(running.vms.values())
        with unable_to_write(running.vms["a"]):
            assert "has ended unsaved" in lab.run("group", "stop", store, status=1).stderr
        assert running.process.wait(60) and not lab.processes_in(tmp_path)
    assert tool.ids(store) == [0]


def test_when_the_coordinator_dies_the_guests_run_on(tmp_path, store):
    with group.started(*topology(tmp_path), "run", store, "--interval", 1) as running:
        assert all_run(running.vms.values())
        wait_until(lambda: len(tool.ids(store)) > 5, "some checkpoints")
        running.process.kill()
        running.process.wait()
        assert all_run(running.vms.values())
        assert lab.query("group", "stop", store)["orphans"] == 2
        wait_until(lambda: not lab.processes_in(tmp_path), "the VMs to end")
    assert not tool.damaged(store)
    with group.started(*topology(tmp_path), "load", store) as running:
        assert all_run(running.vms.values())


@pytest.fixture
def pair(tmp_path, store, accel):
    """Members with one checkpoint, and no coordinator."""
    with ExitStack() as stack:
        vms = []
        for index, (name, args) in enumerate(topology(tmp_path, accel)[1].items()):
            vms.append(stack.enter_context(VM([*args, *group.link_args(index)])))
            vms[-1].qmp("start-cp", store=str(store), member=name)
        group.wire(vms)
        assert all_run(vms) and group.checkpoint(vms) == 0
        yield vms


def test_a_checkpoint_given_up_at_any_step_loses_nothing(pair, tmp_path, store):
    for steps in range(4):
        assert all_run(pair)
        for vm in pair:
            vm.qmp("stop")
        epoch = group.arm(pair, timeout=10)
        group.freeze(pair[:steps], epoch)
        for vm in pair if steps == 3 else []:
            vm.qmp("prepare-cp")
        for vm in pair:
            assert "given up" in vm.wait_event("CP_FAILED")["data"]["error"]
        assert len(tool.ids(store)) == steps + 1

        id = group.checkpoint(pair)
        for index, (name, args) in enumerate(topology(tmp_path)[1].items()):
            load = ["-S", "-load-cp", f"store={store},id={id},member={name}"]
            with VM([*args, *group.link_args(index), *load]) as loaded:
                assert memories([loaded]) == memories([pair[index]])
        for vm in pair:
            vm.qmp("cont")
    assert not tool.damaged(store)


def test_a_member_that_dies_before_its_instant_fails_the_checkpoint(pair, store):
    epoch = group.arm(pair)
    pair[1].kill()
    group.freeze(pair[:1], epoch)
    with pytest.raises(CommandError, match="A peer on link 'link1' has gone"):
        pair[0].qmp("prepare-cp")
    assert all_run(pair[:1]) and tool.ids(store) == [0] and not tool.damaged(store)


def test_wrong_commands_are_refused(pair, store):
    a, b = pair
    for command, args, message in [
        ("take-cp", {}, "ask its coordinator"),
        ("prepare-cp", {}, "no checkpoint at that step"),
        ("commit-cp", {"id": 0}, "no checkpoint at that step"),
    ]:
        with pytest.raises(CommandError, match=message):
            a.qmp(command, **args)
    for commit, message in [
        (lambda parts: {}, "Give either"),
        (lambda parts: {"id": 0}, "does not have the part"),
        (lambda parts: {"members": [parts[0], parts[0]]}, "given twice"),
        (lambda parts: {"members": [parts[0], parts[1] | {"part": 2**64 - 1}]}, "."),
        (lambda parts: {"members": [parts[0], parts[1] | {"name": "../b"}]}, "name has"),
        (lambda parts: {"members": parts[1:]}, "member 'a'"),
    ]:
        group.freeze(pair, group.arm(pair))
        with pytest.raises(CommandError, match=message):
            a.qmp("commit-cp", **commit([vm.qmp("prepare-cp") for vm in pair]))
        b.qmp("abort-cp")
        assert tool.ids(store) == [0]
    group.checkpoint(pair)
    assert not tool.damaged(store)


def listeners(pid, wrapper=()):
    """Its TCP sockets that are listening or connected, by their local address."""
    lines = subprocess.check_output([*wrapper, "ss", "-Htanp"], text=True)
    return [
        line.split()[3].rpartition(":")[0] for line in lines.splitlines() if f"pid={pid}," in line
    ]


def test_members_on_one_host_use_no_network(tmp_path, store):
    with group.started(*topology(tmp_path), "run", store) as running:
        assert all_run(running.vms.values())
        for vm in running.vms.values():
            assert group.counts(vm)["peers"] == 1
            assert listeners(vm.pid) == []


@pytest.mark.skipif(not can_unshare(), reason="no permission to make a network namespace")
def test_members_on_two_hosts(tmp_path, store):
    hosts = [
        Place().spawn(["unshare", "--net", "sleep", "infinity"], tmp_path / "log") for _ in "ab"
    ]
    try:
        for host in hosts:
            wait_until(
                lambda h=host: Path(f"/proc/{h.pid}/comm").read_text() == "sleep\n", "a host"
            )
        shells = [f"nsenter -t {host.pid} -n sh -c" for host in hosts]
        setup = [(0, f"ip link add wire type veth peer name wire netns {hosts[1].pid}")]
        for n in 0, 1:
            setup += [(n, f"ip address add 192.0.2.{n + 1}/24 dev wire && ip link set wire up")]
        for n, command in setup:
            subprocess.run([*shells[n].split(), command], check=True)

        more = {"a": f'shell = "{shells[0]}"\naddress = "192.0.2.1"', "b": f'shell = "{shells[1]}"'}
        net = tmp_path, dict.fromkeys("ab", network.member_args()), group.link("ab", delay="5ms")
        with group.started(*net, "run", store, more=more) as running:
            network.start_tokens(network.boot(running.vms.values()))
            pids = [vm.pid for vm in running.vms.values()]
            assert [listeners(pid, ["nsenter", "-t", str(pid), "-n"]) for pid in pids] == [
                ["192.0.2.1"],
                ["192.0.2.2"],
            ]
            id = lab.query("group", "take", store)["id"]
            running.stop()
            assert not lab.processes_in(tmp_path)
        for where in more, None:
            with group.started(*net, "load", store, id, more=where) as running:
                network.check_tokens(running.vms.values())
    finally:
        for host in hosts:
            host.kill()
