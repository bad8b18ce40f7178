# SPDX-License-Identifier: GPL-2.0-or-later
"""One end of a link.  The test plays both its peers and, through a hub, its NIC."""

import random
import struct
import time
from contextlib import ExitStack

import pytest

from rig import group
from rig.link import End, frame, read, record
from rig.qmp import CommandError
from rig.vm import QemuDied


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
