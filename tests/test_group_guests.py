# SPDX-License-Identifier: GPL-2.0-or-later
"""Linux guests do not notice their group's checkpoints."""

import hashlib
from contextlib import ExitStack

import pytest

from rig import group, lab, network, tool
from rig.linux import Linux
from rig.nested import linux_kvm
from rig.vm import VM
from rig.wait import wait_until

pytestmark = pytest.mark.xdist_group("groups")


def members(names):
    return {name: network.member_args() for name in names}


def test_tcp_never_retransmits_live_or_after_a_load(tmp_path, store):
    least_pieces, lines = 40, 10_000
    piece = "".join(f"{n}\n" for n in range(1, lines + 1)).encode()
    topology = tmp_path, members("ab"), group.link("ab", delay="20ms")

    def end_and_check(running):
        sender, receiver = map(Linux, running.vms.values())
        sender.run("touch /tmp/enough")
        wait_until(lambda: "<received>" in receiver.vm.console.text(), "the stream to end", 300)
        data = piece * int(sender.run("cat /tmp/sent"))
        assert receiver.run("sha256sum /tmp/got").split()[0] == hashlib.sha256(data).hexdigest()
        for guest in sender, receiver:
            counters = network.tcp_counters(guest)
            assert counters["InSegs"] > 100
            assert [counters[key] for key in ("RetransSegs", "OutRsts", "EstabResets")] == [0] * 3

    with group.started(*topology, "run", store, "--interval", 1000) as running:
        sender, receiver = network.boot(running.vms.values())
        receiver.start("nc -l -p 7000 -e sh -c 'cat >/tmp/got'; echo '<received>' >/dev/ttyS0")
        receiver.run("until grep -q :1B58 /proc/net/tcp; do sleep 0.1; done")
        sender.run(f"seq {lines} >/tmp/piece")
        # When told to stop, as after a load, it still sends some pieces.
        sender.start(
            f"i=0; until [ -e /tmp/enough ] && [ $((more += 1)) -gt 5 -a $i -ge {least_pieces} ]; "
            "do cat /tmp/piece; echo $((i += 1)) >/tmp/sent; sleep 0.1; done | "
            f"nc {network.address(1)} 7000"
        )
        # The next one may have had its instant already.
        first = tool.ids(store)[-1] + 2
        wait_until(lambda: tool.ids(store)[-1] >= first + 3, "some checkpoints", 300, 0.5)
        last = tool.ids(store)[-1]
        end_and_check(running)
        running.stop()

    for id in range(first, last + 1):
        with group.started(*topology, "load", store, id, "--interval", 1000) as running:
            end_and_check(running)


def test_no_token_is_lost_or_doubled_by_any_checkpoint(tmp_path, store):
    topology = tmp_path, members("abcd"), group.link("abcd", delay="10ms")
    with group.started(*topology, "run", store, "--interval", 0) as running:
        vms = list(running.vms.values())
        network.start_tokens(network.boot(vms))
        network.check_tokens(vms)
        ids = [lab.query("group", "take", store)["id"] for _ in range(30)]
        ids += [group.checkpoint(vms, late=vms[n % 4]) for n in range(20)]
        network.check_tokens(vms)
        running.stop()

    for id in ids[30:]:
        instants = [member["time-us"] for member in tool.query("info", store, id)["members"]]
        assert max(instants) - min(instants) > 100_000
    for id in ids:
        with group.started(*topology, "load", store, id, "--interval", 0) as running:
            network.check_tokens(running.vms.values())


def test_a_group_from_kvm_goes_on_under_kvm_and_tcg(tmp_path, store):
    def start(stack, *more):
        vms = []
        for index, name in enumerate("ab"):
            args = [*network.member_args("kvm"), *group.link_args(index, ",delay-us=10000")]
            args += [word.format(name) for word in more]
            vms.append(stack.enter_context(VM(args, place=place)))
            vms[-1].qmp("start-cp", store=str(store), member=name)
        group.wire(vms)
        return vms

    with linux_kvm(tmp_path) as place:
        with ExitStack() as stack:
            vms = start(stack)
            guests = network.boot(vms)
            network.start_tokens(guests)
            for _ in range(3):
                id = group.checkpoint(vms)
            network.check_tokens(vms)
        with ExitStack() as stack:
            vms = start(stack, "-S", "-load-cp", f"store={store},member={{}}")
            for vm in vms:
                vm.qmp("cont")
            network.check_tokens(vms)
        place.pull(store)

    topology = tmp_path, dict.fromkeys("ab", network.member_args("kvm")), group.link("ab")
    with group.started(*topology, "load", store, id, "--accel", "tcg") as running:
        assert not running.vms["a"].qmp("query-kvm")["enabled"]
        network.check_tokens(running.vms.values())
