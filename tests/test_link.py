# SPDX-License-Identifier: GPL-2.0-or-later
"""One end of a link.  The test plays both its peers and, through a hub, its NIC."""

import random
import resource
import struct
import time
from contextlib import ExitStack

import pytest

from rig import group, manual
from rig.link import End, captured, frame, read, record
from rig.qmp import CommandError
from rig.vm import QemuDied
from rig.wait import wait_until

HOUR_US = 3600_000_000
SEEDED = ",loss-ppm=300000,seed=7"


@pytest.fixture
def new_end():
    with ExitStack() as stack:
        yield lambda options="", *more: End(stack, options, more)


def test_a_lan_floods_until_it_knows_where_a_station_is(new_end):
    end = new_end()
    one, two = end.peer(), end.peer()
    to_one, last = frame(0, source=9, to=frame(0)[6:12]), frame(1, source=9)
    end.send(to_one)
    assert read(one)[8:] == read(two)[8:] == to_one

    one.sendall(record(0, frame(7)))
    assert read(end.nic) == frame(7)
    end.send(to_one)
    end.send(last)
    assert [read(one)[8:], read(one)[8:], read(two)[8:]] == [to_one, last, last]


@pytest.mark.parametrize("options", [",delay-us=400000", ",bandwidth=200000"])
def test_frames_come_in_order_and_never_early(new_end, options):
    end = new_end(options)
    peer, frames = end.peer(), [frame(n, 1000) for n in range(10)]
    sent = time.monotonic()
    peer.sendall(b"".join(record(0, data) for data in frames))
    assert [read(end.nic) for _ in frames] == frames
    assert time.monotonic() - sent >= 0.4


def test_loss_takes_its_share_and_is_counted(new_end):
    end = new_end(",loss-ppm=250000", "-seed", "1")
    end.peer().sendall(b"".join(record(0, frame(n)) for n in range(2000)))
    lost = end.wait_count("received", 2000)["lost"]
    assert 380 < lost < 620
    assert len({read(end.nic) for _ in range(2000 - lost)}) == 2000 - lost


def test_a_malformed_record_is_dropped_and_counted(new_end, store):
    end = new_end()
    end.vm.qmp("start-cp", store=str(store), member="a")
    end.vm.qmp("abort-cp", epoch=5)
    bad = [
        record(5, b"short"),
        record(5, bytes(200_000)),
        struct.pack(">I", 3) + b"abc",
        struct.pack(">I", 0),
        record(2**63, frame(0)),
        record(2**53, frame(0)),
        record(4, frame(0)),
    ]
    peer = end.peer()
    for number, data in enumerate(bad, 1):
        peer.sendall(record(5) + data + record(5, frame(number)))
        assert read(end.nic) == frame(number)
        assert group.counts(end.vm)["malformed"] == number


def test_noise_from_a_peer_does_no_harm(new_end):
    end, noise = new_end(), random.Random(7)
    for _ in range(20):
        with end.peer() as peer:
            for _ in range(200):
                size = noise.choice(
                    [0, 7, 8, 21, 22, 100, 2**32 - 1 if noise.random() < 0.02 else 9]
                )
                peer.sendall(struct.pack(">I", size) + noise.randbytes(min(size, 100)))
    assert end.wait_count("peers", 0)["malformed"] > 100
    end.peer().sendall(record(0, frame(1)))
    assert read(end.nic) == frame(1)


def test_held_frames_are_bounded(new_end):
    end = new_end(",delay-us=3600000000")
    end.peer().sendall(record(0, frame(0, 65536)) * 400)
    counts = end.wait_count("received", 400)
    assert (counts["queued"], counts["overflowed"]) == (255, 145)


def test_what_waits_for_a_peer_is_bounded(new_end):
    end = new_end()
    end.peer()
    for _ in range(1000):
        end.send(frame(0, 65536))
    assert 500 < end.wait_count("sent", 1000)["overflowed"] <= 1000 - 256


def test_a_checkpoint_keeps_just_the_frames_sent_before_it(new_end, store):
    end = new_end()
    end.vm.qmp("start-cp", store=str(store), member="a")
    early, late = end.peer(), end.peer()
    late.sendall(record(0, frame(0)))
    assert read(end.nic) == frame(0)

    epoch = group.arm([end.vm])
    early.sendall(record(epoch, frame(1)))
    end.wait_count("queued", 1)
    group.freeze([end.vm], epoch)
    assert read(late) == record(epoch)[4:]
    assert read(end.nic) == frame(1)
    late.sendall(record(0, frame(2)) + record(epoch, frame(3)))
    assert [read(end.nic), read(end.nic)] == [frame(2), frame(3)]
    end.vm.qmp("commit-cp", members=[end.vm.qmp("prepare-cp")])

    loaded = new_end("", "-S", "-load-cp", f"store={store},member=a")
    assert group.counts(loaded.vm)["queued"] == 1
    loaded.vm.qmp("cont")
    assert read(loaded.nic) == frame(2)


def test_a_frame_does_not_wait_for_ever_for_a_checkpoint(new_end, store):
    end = new_end()
    end.vm.qmp("start-cp", store=str(store), member="a")
    epoch = group.arm([end.vm])
    end.peer().sendall(record(epoch, frame(1)))
    assert read(end.nic) == frame(1)
    group.freeze([end.vm], epoch)
    with pytest.raises(CommandError, match="too late for epoch"):
        end.vm.qmp("prepare-cp")


def test_wrong_options_are_named(new_end):
    with pytest.raises(QemuDied, match="loss-ppm at most 1000000"):
        new_end(",loss-ppm=1000001")
    with pytest.raises(CommandError, match="no -netdev cp-link with the id 'nic'"):
        new_end().vm.qmp("connect-cp-link", id="nic", address={"type": "unix", "path": "none"})


def change(end, **settings):
    return end.vm.qmp("set-cp-link", id="link1", **settings)


def settings(end):
    counts = group.counts(end.vm)
    return [counts[key] for key in ("delay-us", "bandwidth", "loss-ppm", "down")]


def offer(end, peer, frames, epoch=0):
    received = group.counts(end.vm)["received"]
    peer.sendall(b"".join(record(epoch, data) for data in frames))
    end.wait_count("received", received + len(frames))


@pytest.mark.parametrize("slow", [{"delay_us": HOUR_US}, {"bandwidth": 1}])
def test_frames_in_flight_go_on_in_order_with_the_new_settings(new_end, slow):
    end = new_end()
    peer, frames = end.peer(), [frame(n, 1000) for n in range(20)]
    change(end, **slow)
    offer(end, peer, frames[:10])
    change(end, loss_ppm=0)
    assert group.counts(end.vm)["queued"] == 10
    changed = time.monotonic()
    change(end, delay_us=0, bandwidth=10**6)
    offer(end, peer, frames[10:])
    assert [read(end.nic) for _ in frames] == frames
    assert time.monotonic() - changed >= 0.08


def test_a_longer_delay_holds_the_frames_in_flight(new_end):
    end = new_end(",delay-us=1000", "-S")
    offer(end, end.peer(), [frame(0)])
    change(end, delay_us=400_000)
    started = time.monotonic()
    end.vm.qmp("cont")
    assert read(end.nic) == frame(0) and time.monotonic() - started >= 0.4


@pytest.mark.parametrize("held", [[f",delay-us={HOUR_US}"], ["", "-S"]])
def test_a_link_that_is_down_loses_all(new_end, held):
    end = new_end(*held)
    offer(end, peer := end.peer(), [frame(0), frame(1)])
    assert change(end, down=True)["down"]
    offer(end, peer, [frame(2)])
    change(end, down=False, delay_us=0)
    end.vm.qmp("cont")
    offer(end, peer, [frame(3)])
    assert read(end.nic) == frame(3) and group.counts(end.vm)["lost"] == 3


def test_the_monitor_commands_of_the_guide(new_end):
    end = new_end()
    output = [
        end.vm.hmp(line.removeprefix("(qemu) "))
        for line in manual.commands("docs/links.md")
        if line.startswith("(qemu)")
    ]
    assert "delay-us=100000 bandwidth=1000000 loss-ppm=50000 down=on" in output[-1]
    for words, message in [
        ("", "'id' is missing"),
        ("nic down=off", "no -netdev cp-link with the id 'nic'"),
        ("link1 down=off loss-ppm=1000001", "at most 1000000"),
        (f"link1 down=off delay-us={HOUR_US + 1}", "at most an hour"),
        ("link1 bandwidth=fast", "bandwidth"),
        ("link1 jitter=1", "Unknown argument 'jitter'"),
    ]:
        assert message in end.vm.hmp(f"set-cp-link {words}")
    assert settings(end) == [100_000, 1_000_000, 50_000, True]


def test_a_load_brings_back_the_settings_unless_an_option_is_new(new_end, store):
    end = new_end(",delay-us=5,loss-ppm=6")
    end.vm.qmp("start-cp", store=str(store), member="a")
    group.checkpoint([end.vm])
    change(end, delay_us=7, bandwidth=8, loss_ppm=9, down=True)
    group.checkpoint([end.vm])
    end.vm.qmp("stop")
    for id, expected in enumerate([[5, 0, 6, False], [7, 8, 9, True]]):
        end.vm.qmp("load-cp", id=id, member="a")
        assert settings(end) == expected
    for options, expected in [
        (",delay-us=5,loss-ppm=6", [7, 8, 9, True]),
        (",delay-us=1,loss-ppm=6", [1, 8, 9, True]),
        (",delay-us=5,bandwidth=2", [7, 2, 0, True]),
    ]:
        assert settings(new_end(options, "-load-cp", f"store={store},member=a")) == expected


@pytest.mark.parametrize("slow", [f",delay-us={HOUR_US}", ",bandwidth=1"])
def test_new_options_apply_to_the_frames_of_a_checkpoint(new_end, store, slow):
    end, frames = new_end(slow), [frame(n) for n in range(3)]
    end.vm.qmp("start-cp", store=str(store), member="a")
    offer(end, peer := end.peer(), frames)
    peer.sendall(record(1))
    group.checkpoint([end.vm])
    load = "-load-cp", f"store={store},member=a"
    assert group.counts(new_end(slow, *load).vm)["queued"] == 3
    faster = new_end(",bandwidth=1000000", *load)
    assert [read(faster.nic) for _ in frames] == frames


def survivors(end, batches, epoch=0):
    """Offers each (peer, frames), and returns those that reach the NIC."""
    lost = group.counts(end.vm)["lost"]
    for peer, frames in batches:
        offer(end, peer, frames, epoch)
    lost = group.counts(end.vm)["lost"] - lost
    return {read(end.nic) for _ in range(sum(len(frames) for _, frames in batches) - lost)}


def stream(source, first=0, count=200, to=b"\2\0\0\0\0\11"):
    return [frame(n, source=source, to=to) for n in range(first, first + count)]


def test_seeded_loss_depends_on_nothing_but_a_senders_own_frames(new_end):
    end = new_end(SEEDED)
    first = survivors(end, [(end.peer(), stream(1)), (end.peer(), stream(2))])
    assert 240 < len(first) < 320
    assert len({frozenset(f[14:] for f in first if f[11] == source) for source in (1, 2)}) == 2

    end, flooded = new_end(SEEDED), stream(1, to=b"\2\0\0\0\0\5")
    two, one = end.peer(), end.peer()
    batches = [
        (peer, frames[at : at + 10])
        for at in range(0, 200, 10)
        for peer, frames in [(two, stream(2)), (one, flooded), (one, stream(1))]
    ]
    assert survivors(end, batches) - set(flooded) == first

    end = new_end(SEEDED + "8")
    assert survivors(end, [(end.peer(), stream(1) + stream(2))]) != first


def test_seeded_loss_goes_on_from_what_was_sent_before_the_checkpoint(new_end, store):
    """One sender reaches its instant before we do, and the other after."""
    end = new_end(SEEDED)
    end.vm.qmp("start-cp", store=str(store), member="a")
    early, late = end.peer(), end.peer()
    survivors(end, [(early, stream(1, count=30)), (late, stream(2, count=30))])
    epoch = group.arm([end.vm])
    lost = group.counts(end.vm)["lost"]
    offer(end, early, stream(1, 30), epoch)
    group.freeze([end.vm], epoch)
    assert read(late) == record(epoch)[4:]
    offer(end, late, stream(2, 30, count=20))
    offer(end, late, stream(2, 50), epoch)
    end.vm.qmp("commit-cp", members=[end.vm.qmp("prepare-cp")])
    first = {read(end.nic) for _ in range(420 - group.counts(end.vm)["lost"] + lost)}
    first -= set(stream(2, count=50))

    for options, same in [(SEEDED, True), (SEEDED, True), (SEEDED + "8", False)]:
        loaded = new_end(options, "-S", "-load-cp", f"store={store},member=a")
        in_flight = group.counts(loaded.vm)["queued"]
        peer = loaded.peer()
        # Its timeline becomes ours too.
        state = read(peer)
        peer.sendall(struct.pack(">I", len(state)) + state)
        loaded.vm.qmp("cont")
        assert {read(loaded.nic) for _ in range(in_flight)} < set(stream(2, 30, count=20))
        again = survivors(loaded, [(peer, stream(2, 50)), (peer, stream(1, 30))])
        assert (again == first) == same


def test_a_guest_with_ever_new_addresses_takes_bounded_room(new_end):
    end = new_end(",loss-ppm=1000000,seed=1")
    offer(end, end.peer(), [frame(0, to=n.to_bytes(6, "big")) for n in range(66_000)])
    assert end.vm.stderr.count("seed does not apply") == 1


def test_ends_share_a_pcap_that_has_what_each_has_sent(new_end, tmp_path):
    pcap, began = tmp_path / "link.pcap", time.time()
    ends = [new_end(f",pcap={pcap}") for _ in range(2)]
    peers = [(end.peer(), end.peer()) for end in ends]
    frames = [frame(n, size) for n, size in enumerate([18, 60, 1514, 9000, 65536, 61])]
    for n, data in enumerate(frames):
        ends[n % 2].send(data)
        assert read(peers[n % 2][0])[8:] == data
        offer(ends[1 - n % 2], peers[1 - n % 2][0], [data])
    times, found = zip(*captured(pcap), strict=True)
    assert list(found) == frames
    assert [began, *times] == sorted([began, *times]) and times[-1] <= time.time()
    assert pcap.stat().st_mode & 0o777 == 0o600


def test_another_file_is_not_taken_for_a_pcap(new_end, tmp_path):
    (notes := tmp_path / "notes").write_text("precious")
    for path, message in [
        (notes, "is not a link's pcap"),
        ("/dev/null", "not a regular file"),
        (tmp_path / "none/pcap", "No such file"),
    ]:
        with pytest.raises(QemuDied, match=message):
            new_end(f",pcap={path}")
    assert notes.read_text() == "precious"


@pytest.mark.parametrize("room", [0, 500])
def test_a_pcap_without_room_stays_readable_and_the_link_works(new_end, tmp_path, room):
    end = new_end(f",pcap={tmp_path}/link.pcap")
    peer, frames = end.peer(), [frame(n, 9000) for n in range(4)]
    resource.prlimit(end.vm.pid, resource.RLIMIT_FSIZE, (24 + 2 * 9016 + room,) * 2)
    for data in frames:
        end.send(data)
        assert read(peer)[8:] == data
    assert [data for _, data in captured(tmp_path / "link.pcap")] == frames[:2]
    wait_until(lambda: "it lacks all that this VM sends" in end.vm.stderr, "a warning")
