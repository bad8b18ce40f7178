# SPDX-License-Identifier: GPL-2.0-or-later
"""Loading from nginx, while the store and the server change."""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import oracle, tool
from rig.disks import MIB, Drive, qemu_img
from rig.qmp import CommandError
from rig.served import Recording
from rig.vm import VM
from rig.wait import wait_until

SEGMENT_HEADER = 64


def test_loaded_guest_runs_on_and_can_be_checkpointed(nginx, recording, tmp_path):
    with recording.load(nginx.url(recording.store), 2) as vm:
        recording.assert_at(vm, 2)
        vm.qmp("load-cp", id=0)
        recording.assert_at(vm, 0)
        vm.qmp("cont")
        oracle.advance(vm, 600)
        vm.qmp("stop")
        id = oracle.start(vm, tmp_path / "own.cp")["id"]
        expected = oracle.state(vm)
        nginx.kill()
        vm.qmp("load-cp", id=id)
        oracle.assert_state(vm, expected)
        Drive(vm, tmp_path).assert_equals(recording.images[0])


def test_hmp_takes_a_url_with_spaces_and_accents(nginx, recording):
    recording.store.rename(recording.folder / "un été.cp")
    with VM([*recording.args, "-S"]) as vm:
        assert "Loaded checkpoint 2" in vm.hmp(
            f'load-cp "HTTP://127.0.0.1:{nginx.port}/un été.cp/"'
        )
        recording.assert_at(vm, 2)
        vm.hmp(f"load-cp {nginx.url(recording.folder / 'un été.cp')} 1")
        recording.assert_at(vm, 1)


@pytest.mark.parametrize("variable", ["CURL_CA_BUNDLE", "SSL_CERT_FILE"])
def test_https_with_a_private_certificate(nginx, recording, monkeypatch, variable):
    monkeypatch.setenv(variable, str(nginx.start_tls()))
    recording.assert_loads(nginx.url(recording.store, tls=True), 1)


def test_load_takes_few_requests_and_connections(nginx, recording):
    with recording.load(nginx.url(recording.store), 2):
        requests = nginx.requests()
    assert recording.size > 24 * MIB
    assert len(requests) < 50
    assert sum(request.size for request in requests) < 1.01 * recording.size
    assert len({request.connection for request in requests}) <= min(os.cpu_count(), 16)


@pytest.fixture
def noisy_drive(nginx, tmp_path):
    """48 MiB of noise on a web server, none of which has been fetched."""
    recording = Recording.new(tmp_path, 48 * MIB)
    (tmp_path / "disk.raw").write_bytes(random.Random(1).randbytes(48 * MIB))
    with VM(recording.args) as writer:
        oracle.start(writer, recording.store)
    with recording.load(nginx.url(recording.store), 0) as vm:
        nginx.requests()
        yield Drive(vm, tmp_path)


def test_reads_that_overtake_each_other_make_large_requests(nginx, noisy_drive):
    for mib in range(48):
        noisy_drive.io(f"read -q {mib ^ 1}M 1M")
    requests = nginx.requests()
    assert sum(request.size for request in requests) > 40 * MIB
    assert len(requests) < 30


def test_random_reads_make_small_requests(nginx, noisy_drive):
    for block in random.Random(2).sample(range(48 * MIB // 4096), 24):
        noisy_drive.io(f"read -q {block * 4096} 4k")
    assert 4 * MIB < nginx.bytes_sent() < 9 * MIB


def test_segments_that_take_turns_are_not_opened_each_time(nginx, tmp_path):
    recording = Recording.new(tmp_path)
    with VM(recording.args) as writer:
        recording.step(writer)
        writer.qmp("stop-cp")
        # Segments 1 and 128 compete for one place among those that stay open.
        (recording.store / "segments/0000007f").touch()
        drive = Drive(writer, tmp_path)
        for block in range(100):
            drive.write(block + 1, block * 8192)
        oracle.start(writer, recording.store)
        image = drive.copy()
    assert (recording.store / "segments/00000080").exists()
    with recording.load(nginx.url(recording.store), 1) as vm:
        Drive(vm, tmp_path).assert_equals(image)
    sizes = [request.size for request in nginx.requests() if "segments" in request.uri]
    assert sizes.count(SEGMENT_HEADER) == 2


def test_tool_reads_a_url_and_hides_its_password(nginx, recording, tmp_path):
    url = nginx.url(recording.store).replace("//", "//me:secret@")
    assert tool.query("list", url) == tool.query("list", recording.store)
    for status, *args in [
        (0, "copy", url, tmp_path / "here.cp", "--checkpoints", "1"),
        (0, "info", url),
        (0, "--json", "info", url, "1"),
        (0, "stats", url),
        (0, "verify", url),
        (0, "diff", url, "0", "2"),
        (0, "export", url, "2", "--disk", "disk", tmp_path / "2.qcow2"),
        (1, "prune", url, "--keep", "1"),
        (1, "copy", recording.store, url),
    ]:
        result = tool.run(*args, status=status)
        assert "secret" not in result.stdout + result.stderr
        assert not status or "can only be read" in result.stderr
    recording.assert_loads(str(tmp_path / "here.cp"), 1)
    qemu_img("compare", "-f", "qcow2", "-F", "raw", tmp_path / "2.qcow2", recording.images[2])


def test_redirect_is_followed(nginx, recording):
    nginx.start("rewrite ^/old.cp/(.*) /run.cp/$1 redirect;")
    recording.assert_loads(nginx.url(recording.folder / "old.cp"), 2)


def test_store_that_grows(nginx, tmp_path):
    recording = Recording.new(tmp_path)
    url = nginx.url(recording.store)
    with VM(recording.args) as writer:
        recording.step(writer)
        with recording.load(url, 0) as reader:
            for _ in range(3):
                id = recording.step(writer)
                reader.qmp("load-cp")
                recording.assert_at(reader, id)
        # This one finds the cache stale.
        recording.assert_loads(url, recording.step(writer))


def test_newest_loads_while_the_writer_runs_and_prunes(nginx, tmp_path):
    recording = Recording.new(tmp_path)
    with VM(recording.args) as writer:
        oracle.advance(writer)
        oracle.start(writer, recording.store, interval=50, keep=4)
        with recording.load(nginx.url(recording.store), None) as reader:
            loads = 0
            while loads < 8:
                oracle.completed(writer)
                try:
                    reader.qmp("load-cp")
                except CommandError as error:
                    assert "pruned" in str(error)
                    continue
                loads += 1
                reader.qmp("cont")
                oracle.advance(reader, 600)
                reader.qmp("stop")


@pytest.mark.parametrize("cache_size", ["1G", "0"])
def test_prune_beside_readers(nginx, tmp_path, monkeypatch, cache_size):
    monkeypatch.setenv("QEMU_CP_CACHE_SIZE", cache_size)
    recording = Recording.new(tmp_path, disk_size=12 * MIB)
    url = nginx.url(recording.store)
    with VM(recording.args) as writer:
        for seed in range(2):
            (tmp_path / "noise").write_bytes(random.Random(seed).randbytes(12 * MIB))
            Drive(writer, tmp_path).io(f"write -q -s {tmp_path / 'noise'} 0 12M")
            recording.step(writer)
        writer.quit()

    # Neither has read its disk yet, and the prune moves every chunk.
    with recording.load(url, 0) as dropped, recording.load(url, 1) as kept:
        tool.run("prune", recording.store, "--keep", "1")
        nginx.requests()
        recording.assert_at(kept, 1)
        assert any(r.size == SEGMENT_HEADER and "segments" in r.uri for r in nginx.requests())

        Drive(dropped, tmp_path).start_copy()
        assert "error" in dropped.wait_event("BLOCK_JOB_COMPLETED")["data"]
        assert "pruned" in dropped.stderr
        with pytest.raises(CommandError, match="no checkpoint 0 any more"):
            kept.qmp("load-cp", id=0)
    recording.assert_loads(url, 1)


def test_another_store_at_the_same_url(nginx, recording, tmp_path):
    url = nginx.url(recording.store)
    recording.assert_loads(url, 0)
    recording.store.rename(tmp_path / "old.cp")
    other = Recording.new(tmp_path)
    with VM(other.args) as writer:
        other.step(writer)
    other.assert_loads(url, 0)


def test_fork_of_the_store_at_the_same_url(nginx, tmp_path):
    recording = Recording.new(tmp_path, disk_size=12 * MIB)
    fork, url = tmp_path / "fork.cp", nginx.url(recording.store)
    with VM(recording.args) as writer:
        recording.step(writer)
        writer.quit()
    shutil.copytree(recording.store, fork)
    # Each gets a checkpoint 1 with the same references, to other bytes.
    images = []
    for seed, store in enumerate([recording.store, fork]):
        with recording.load(str(store), 0) as writer:
            (tmp_path / "noise").write_bytes(random.Random(seed).randbytes(12 * MIB))
            Drive(writer, tmp_path).io(f"write -q -s {tmp_path / 'noise'} 0 12M")
            oracle.start(writer, store)
            images.append(Drive(writer, tmp_path).copy())
            writer.quit()

    with recording.load(url, 1) as vm:
        shutil.rmtree(recording.store)
        fork.rename(recording.store)
        Drive(vm, tmp_path).start_copy()
        assert "error" in vm.wait_event("BLOCK_JOB_COMPLETED")["data"]
        assert "has been replaced" in vm.stderr
        vm.qmp("blockdev-del", node_name="copy")
        vm.qmp("load-cp", store=url, id=1)
        Drive(vm, tmp_path).assert_equals(images[1])


def start_slow_load(nginx, vm, url, pool):
    """Returns once the load is in the middle of RAM, which will take it many seconds."""
    nginx.start("limit_rate 1m;")
    load = pool.submit(vm.qmp, "load-cp", store=url, id=2)
    wait_until(lambda: any(request.size >= MIB for request in nginx.requests()), "a large request")
    assert not load.done()
    return load


def test_server_killed_and_restarted_during_a_load(nginx, recording):
    with VM([*recording.args, "-S"]) as vm, ThreadPoolExecutor() as pool:
        load = start_slow_load(nginx, vm, nginx.url(recording.store), pool)
        nginx.start()
        load.result()
        recording.assert_at(vm, 2)


def test_server_that_stays_away_leaves_the_vm_as_it_was(nginx, recording, monkeypatch):
    monkeypatch.setenv("QEMU_CP_HTTP_TIMEOUT", "3")
    with recording.load(str(recording.store), 0) as vm, ThreadPoolExecutor() as pool:
        load = start_slow_load(nginx, vm, nginx.url(recording.store), pool)
        nginx.kill()
        with pytest.raises(CommandError, match=r"segments/00000001.*cannot connect to the server"):
            load.result()
        recording.assert_at(vm, 0)
