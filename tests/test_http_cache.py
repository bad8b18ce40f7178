# SPDX-License-Identifier: GPL-2.0-or-later
"""The cache of what was fetched, seen through nginx's log."""

import fcntl
import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import tool
from rig.disks import KIB, MIB, allocated
from rig.qmp import CommandError
from rig.vm import VM
from rig.wait import wait_until

# The headers of the store and its segments, and a slot of the catalog.
UNCACHED = 1 * KIB


@pytest.fixture
def url(nginx, recording):
    return nginx.url(recording.store)


@pytest.fixture
def cache_file(http_cache):
    return http_cache / "http-cache"


def test_second_process_fetches_no_data(nginx, recording, url, cache_file):
    recording.assert_loads(url, 2)
    assert nginx.bytes_sent() > 24 * MIB
    recording.assert_loads(url, 2)
    assert nginx.bytes_sent() < UNCACHED
    assert cache_file.stat().st_mode & 0o077 == 0


def test_processes_that_start_together_fetch_once(nginx, recording, url):
    nginx.start("limit_rate 50m;")
    with ThreadPoolExecutor() as pool:
        vms = list(pool.map(recording.load, [url] * 3, [2] * 3))
    for vm in vms:
        with vm:
            recording.assert_at(vm, 2)
    assert nginx.bytes_sent() < 1.2 * recording.size


def stop_during_a_fetch(vm, cache_file):
    os.kill(vm.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, vm.pid, os.WSTOPPED)
    with cache_file.open("rb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    os.kill(vm.pid, signal.SIGCONT)
    return False


def test_stopped_process_does_not_hold_up_the_others(nginx, recording, url, cache_file):
    nginx.start("limit_rate 1m;")
    with VM([*recording.args, "-S"]) as vm, ThreadPoolExecutor() as pool:
        load = pool.submit(vm.qmp, "load-cp", store=url, id=2)
        wait_until(lambda: any(r.size >= MIB for r in nginx.requests()), "a large request")
        wait_until(lambda: stop_during_a_fetch(vm, cache_file), "a fetch")
        try:
            nginx.start()
            recording.assert_loads(url, 2)
        finally:
            os.kill(vm.pid, signal.SIGCONT)
        load.result()
        recording.assert_at(vm, 2)


def test_default_folder(recording, url, tmp_path, monkeypatch):
    monkeypatch.delenv("QEMU_CP_CACHE_DIR")
    recording.load(url, 2).close()
    assert (tmp_path / "user-cache/qemu-cp/http-cache").stat().st_size > 0


def test_lower_limit_shrinks_the_cache(nginx, recording, url, cache_file, monkeypatch):
    recording.load(url, 2).close()
    assert allocated(cache_file) > 24 * MIB
    monkeypatch.setenv("QEMU_CP_CACHE_SIZE", "10M")
    for _ in range(2):
        nginx.requests()
        recording.assert_loads(url, 2)
        assert 4 * MIB < allocated(cache_file) <= 10 * MIB
        assert 14 * MIB < nginx.bytes_sent() < 2 * recording.size


def test_size_zero_writes_nothing(nginx, recording, url, http_cache, monkeypatch):
    monkeypatch.setenv("QEMU_CP_CACHE_SIZE", "0")
    recording.assert_loads(url, 2)
    assert len(nginx.requests()) < 70
    assert not http_cache.exists()


def flip_bits(data, rng):
    for _ in range(500):
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)


def shift(data, rng):
    """By one piece, so that each is whole but in its neighbour's place."""
    for start in range(0, len(data) - 4 * MIB, 4 * MIB + 68 * KIB):
        first, end = start + 4 * KIB, start + 4 * MIB
        data[first : end - 4104] = data[first + 4104 : end]


def cut(data, rng):
    del data[len(data) // 2 + 5000 :]


def overwrite(data, rng):
    data[:] = rng.randbytes(len(data))


@pytest.mark.parametrize("damage", [flip_bits, shift, cut, overwrite])
def test_damage_is_mended(nginx, recording, url, cache_file, monkeypatch, damage):
    monkeypatch.setenv("QEMU_CP_CACHE_SIZE", "80M")
    recording.load(url, 2).close()
    data = bytearray(cache_file.read_bytes())
    damage(data, random.Random(1))
    cache_file.write_bytes(data)
    nginx.requests()
    assert recording.assert_loads(url, 2).count("amaged") == 0
    assert nginx.bytes_sent() > 8 * MIB
    recording.load(url, 2).close()
    assert nginx.bytes_sent() < 2 * MIB


def test_folder_that_cannot_be_made(nginx, recording, url, http_cache):
    http_cache.write_text("a file")
    assert "Cannot write to the cache" in recording.assert_loads(url, 2)
    assert len(nginx.requests()) < 70
    assert http_cache.read_text() == "a file"


def test_full_disk(nginx, recording, url, http_cache):
    http_cache.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=5M", "tmpfs", http_cache]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("no permission to mount a tmpfs")
    try:
        for _ in range(2):
            assert recording.assert_loads(url, 2).count("No space left") == 1
            assert len(nginx.requests()) < 70
    finally:
        subprocess.run(["umount", "--lazy", http_cache], check=True)


def test_limit_on_the_size_of_files(recording, url, cache_file):
    with VM([*recording.args, "-S"], wrapper=["prlimit", f"--fsize={20 * MIB}"]) as vm:
        vm.qmp("load-cp", store=url)
        recording.assert_at(vm, 2)
    assert 0 < cache_file.stat().st_size <= 20 * MIB


def spoil(store):
    """Damage a page that all checkpoints share; returns what undoes that."""
    segment = store / "segments/00000001"
    good = segment.read_bytes()
    segment.write_bytes(good[: 12 * MIB] + bytes(100_000) + good[12 * MIB + 100_000 :])
    return lambda: segment.write_bytes(good)


def test_verify_sees_the_server_and_not_the_cache(recording, url):
    assert tool.damaged(url) == []
    recording.load(url, 2).close()
    spoil(recording.store)
    recording.assert_loads(url, 2)
    assert tool.damaged(url) == [0, 1, 2]


def test_damage_on_the_server_does_not_stay_in_the_cache(recording, url):
    mend = spoil(recording.store)
    with VM([*recording.args, "-S"]) as vm:
        with pytest.raises(CommandError, match=r"damaged.*fails its checksum"):
            vm.qmp("load-cp", store=url, id=0)
        mend()
        vm.qmp("load-cp", store=url, id=0)
        recording.assert_at(vm, 0)


@pytest.mark.parametrize(
    ("variable", "value"),
    [("QEMU_CP_CACHE_SIZE", "lots"), ("QEMU_CP_CACHE_SIZE", "-1"), ("QEMU_CP_HTTP_TIMEOUT", "0")],
)
def test_malformed_setting(recording, url, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with VM(recording.args) as vm, pytest.raises(CommandError, match=f"{variable} is '{value}'"):
        vm.qmp("load-cp", store=url)
