# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-lab group link, and a link's seed and pcap, with Linux guests."""

import re

import pytest

from rig import group, lab, manual, network
from rig.link import captured
from rig.linux import Linux
from rig.paths import BUILD, ROOT

pytestmark = pytest.mark.xdist_group("groups")

BARE = dict.fromkeys("ab", lab.TIMELESS.args("tcg"))


def boot(running):
    """Without ARP, whose frames come when the guests' timers say."""
    guests = network.boot(running.vms.values())
    for own, guest in enumerate(guests):
        for n in set(range(len(guests))) - {own}:
            guest.run(f"arp -s {network.address(n)} 52:54:01:00:01:{n + 1:02x}")
    return guests


def ping(count, to=1):
    return f"ping -c {count} -i 0.02 -W 2 {network.address(to)} || true"


def answered(output):
    return {int(seq) for seq in re.findall(r"seq=(\d+)", output)}


def icmp(pcap):
    """The last bytes of both addresses, the type and the sequence number of each."""
    frames = [data for _, data in captured(pcap) if data[12:14] == b"\x08\0"]
    return [(data[29], data[33], data[34], data[41]) for data in frames]


def test_the_guide(tmp_path):
    (link,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/links.md").read_text(), re.S)
    net = tmp_path, dict.fromkeys(["client", "server"], network.member_args()), link
    with group.started(*net, "run", tmp_path / "net.cp") as running:
        client, _ = network.boot(running.vms.values())
        client.run(f"ping -c 1 {network.address(1)}")
        client.start(f"ping -i 0.1 {network.address(1)}")
        output = manual.follow("docs/links.md", tmp_path, BUILD, ())
        running.result()
    assert "Link 1 (client, server) is down: delay 100ms, bandwidth unlimited, loss 5%." in output
    assert "ARP, Reply 10.9.0.2" in output and "ICMP echo reply" in output
    first = (tmp_path / "link.pcap").read_bytes()

    with group.started(*net, "load", tmp_path / "net.cp", "lossy") as running:
        output = Linux(running.vms["client"]).run(ping(10))
        times = [float(ms) for ms in re.findall(r"time=([\d.]+)", output)]
        assert times and min(times) > 150
        lab.ctrl_c(running.process)
        stderr = running.result()[1]
    assert "is up: delay 100ms" in stderr and "link.1.pcap" in stderr
    assert (tmp_path / "link.pcap").read_bytes() == first and icmp(tmp_path / "link.1.pcap")


def test_a_cut_link_stays_cut_after_a_load_until_it_is_mended(tmp_path, store):
    net = tmp_path, dict.fromkeys("ab", network.member_args()), group.link("ab")
    with group.started(*net, "run", store, "--interval", 200) as running:
        a, _ = boot(running)
        assert len(answered(a.run(ping(5)))) == 5
        lab.run("group", "link", store, 1, "--down")
        assert not answered(a.run(ping(5)))
        running.stop()
    with group.started(*net, "load", store) as running:
        a = Linux(running.vms["a"])
        assert not answered(a.run(ping(5)))
        lab.run("group", "link", store, 1, "--up")
        assert len(answered(a.run(ping(5)))) == 5
        lab.ctrl_c(running.process)
        assert "Link 1 (a, b) is down" in running.result()[1]


def test_a_lan_loses_the_same_frames_after_each_load(tmp_path, store):
    def experiment(running):
        """Two guests ping the third at once."""
        guests = [Linux(running.vms[name]) for name in "ac"]
        for guest in guests:
            guest.start(ping(60))
        return [answered(guest.finish()) for guest in guests]

    vms = dict.fromkeys("abc", network.member_args())
    link = group.link("abc", loss="20%", delay="2ms", seed="7")
    with group.started(tmp_path, vms, link, "run", store, "--interval", 300) as running:
        boot(running)
        before = experiment(running)
        lab.run("group", "take", store, "here")
        first = experiment(running)
    assert first != before and all(25 < len(each) < 52 for each in first)
    for _ in range(2):
        with group.started(tmp_path, vms, link, "load", store, "here") as running:
            assert experiment(running) == first


@pytest.mark.parametrize("remote", ["", "bc", "abc"])
def test_a_pcap_has_each_frame_of_a_lan_once(tmp_path, store, remote):
    name = "a, b's $(pcap)"
    more = {vm: 'address = "127.0.0.1"' + '\nshell = "sh -c"' * (vm in remote) for vm in "abc"}
    net = tmp_path, dict.fromkeys("abc", network.member_args()), group.link("abc", pcap=name)
    with group.started(*net, "run", store, "--interval", 300, more=more) as running:
        guests = boot(running)
        for n, guest in enumerate(guests):
            for _ in range(3):
                guest.run(f"ping -c 1 {network.address((n + 1) % 3)}")
        lab.run("group", "stop", store)
        found = icmp(tmp_path / name)
        running.result()
    pairs = [(1, 2), (2, 3), (3, 1)]
    assert found == [each for a, b in pairs for each in [(a, b, 8, 0), (b, a, 0, 0)] * 3]
    assert [path.name for path in tmp_path.glob("*pcap*")] == [name]
    assert (tmp_path / name).stat().st_mode & 0o777 == 0o600


def test_a_part_that_cannot_be_fetched_is_kept_and_named(tmp_path, store):
    (tmp_path / "ssh").write_text('[ -e "$0.down" ] && exit 255; exec sh -c "$1"')
    more = {"a": 'address = "127.0.0.1"', "b": f'shell = "sh {tmp_path}/ssh"'}
    net = tmp_path, BARE, group.link("ab", pcap="link.pcap")
    with group.started(*net, "run", store, more=more) as running:
        lab.run("group", "take", store)
        (tmp_path / "ssh.down").touch()
        lab.run("group", "stop", store)
        stderr = running.result(1)[1]
    (part,) = tmp_path.glob("link.pcap.b-*")
    assert str(part) in stderr and "status 255" in stderr
    assert captured(part) == captured(tmp_path / "link.pcap") == []


def test_only_the_chosen_link_changes_and_mistakes_change_nothing(tmp_path, store):
    def link(*args, status=0):
        return lab.query("group", "link", store, *args, status=status)

    assert "No group of yours" in link(1, "--down", status=1)["error"]
    vms = {**BARE, "c": BARE["a"]}
    links = group.link("ab", delay="1ms") + group.link("bc", loss="1%")
    with group.started(tmp_path, vms, links, "run", store, "--interval", 0) as running:
        link(2, "--bandwidth", "1.5 Mbit/s", "--delay", "0.25s")
        for args, status, message in [
            ([3, "--down"], 1, "no link 3; the group has 2 links"),
            ([0, "--down"], 2, "'0' is not"),
            ([2, "--down", "--delay", "20"], 2, "--delay is '20'; write it like"),
            ([2, "--loss", "5"], 2, "--loss is '5'"),
            ([2, "--down", "--up"], 2, "not allowed with"),
        ]:
            assert message in link(*args, status=status)["error"]
        second = {"delay-us": 250_000, "bandwidth": 1_500_000, "loss-ppm": 10_000, "down": False}
        assert link(2) == {"link": 2, "ends": ["b", "c"], "groups": 1, **second}
        assert second.items() <= group.counts(running.vms["c"]).items()
        first, other = running.vms["b"].qmp("query-cp")["links"]
        assert first["delay-us"] == 1000 and second.items() <= other.items()
        said = lab.run("group", "link", store, 2).stdout
        assert said == "Link 2 (b, c) is up: delay 250ms, bandwidth 1.5Mbit, loss 1%.\n"
        assert running.stop() == [0, 1]


def test_the_ends_that_are_left_can_be_changed(tmp_path, store):
    with group.started(tmp_path, BARE, group.link("ab"), "run", store) as running:
        lab.run("group", "take", store)
        running.vms["a"].kill()
        lab.run("group", "take", store, status=1)
        lab.run("group", "link", store, 1, "--down")
        assert group.counts(running.vms["b"])["down"]
