# SPDX-License-Identifier: GPL-2.0-or-later
"""An encrypted store, from the VM that writes it through a web server to the one that loads it."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import xxhash

from rig import disks, group, oracle, reader, tool
from rig.bare import MIB, Workload
from rig.qmp import CommandError
from rig.vm import VM

GUEST = Workload(mib=2, pages=200, work_us=100, ram_mib=20)
PASSPHRASE = b"open sesame\n"
LABEL = "the-secret-plan"
# It does not compress, so a plain store has it as it is.
NOISE = random.Random(1).randbytes(64 * 1024)
KEY = {"key-secret": "key"}


@pytest.fixture
def key(tmp_path):
    (tmp_path / "key").write_bytes(PASSPHRASE)
    return tmp_path / "key"


@pytest.fixture
def args(tmp_path, key):
    image = disks.create(tmp_path / "disk.raw")
    secrets = "-object", f"secret,id=key,file={key}", "-object", "secret,id=wrong,data=guess"
    return [*GUEST.args("tcg"), *disks.drive(image), *secrets]


def record(args, store):
    """Checkpoints 0 and 1; returns the state and the disk of the second."""
    (store.parent / "noise").write_bytes(NOISE)
    with VM(args) as vm:
        drive = disks.Drive(vm, store.parent)
        oracle.advance(vm, 200)
        oracle.start(vm, store, **KEY)
        oracle.advance(vm, 200)
        vm.qmp("stop")
        drive.io(f"write -q -s {store.parent / 'noise'} 2M 64k")
        oracle.take(vm, label=LABEL)
        expected = oracle.state(vm), drive.copy()
        vm.quit()
    return expected


def telltales(folder):
    """What the files under a folder give away."""
    data = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    signs = {
        "block": NOISE[4096:4160],
        "label's hash": xxhash.xxh3_64_intdigest(LABEL.encode()).to_bytes(8, "little"),
        "label": LABEL.encode(),
        "passphrase": PASSPHRASE,
    }
    return {name for name, sign in signs.items() if sign in data}


def test_loads_over_http_and_is_never_in_the_clear(
    nginx, http_cache, args, key, store, tmp_path, monkeypatch
):
    monkeypatch.setenv("QEMU_CP_CACHE_SIZE", "20M")
    state, image = record(args, store)
    tool.run("prune", store, "--keep", "1", "--key-file", key)
    url = nginx.url(store)
    with VM([*args, "-S"]) as vm:
        with pytest.raises(CommandError, match="is encrypted; give its passphrase"):
            vm.qmp("load-cp", store=url)
        with pytest.raises(CommandError, match="Wrong key"):
            vm.qmp("load-cp", store=url, **{"key-secret": "wrong"})
        vm.qmp("load-cp", store=url, label=LABEL, **KEY)
        oracle.assert_state(vm, state)
        disks.Drive(vm, tmp_path).assert_equals(image)
    assert disks.usage(http_cache) > MIB
    assert not telltales(store) and not telltales(http_cache)

    tool.run("verify", url, "--key-file", key)
    tool.run("copy", url, tmp_path / "again.cp", "--key-file", key)
    tool.run("copy", url, tmp_path / "plain.cp", "--key-file", key, "--plain")
    assert not telltales(tmp_path / "again.cp")
    assert telltales(tmp_path / "plain.cp") >= {"block", "label's hash"}
    for copy in ("again.cp", "plain.cp"):
        assert reader.Store(tmp_path / copy, PASSPHRASE).read(1, "disk/disk") == image.read_bytes()


def test_swap_on_the_server_leaves_the_vm_as_it_was(nginx, args, store):
    record(args, store)
    read = reader.Store(store, PASSPHRASE)
    refs = sorted(set(read.refs(read.manifest(1).maps["ram/pc.ram"])) - {reader.ZEROS})
    segment = store / "segments/00000001"
    data = bytearray(segment.read_bytes())
    a, b = (slice(at, at + 32) for at in (64 + 32 * (ref % reader.ORDINALS) for ref in refs[-2:]))
    data[a], data[b] = data[b], data[a]
    segment.write_bytes(data)
    with VM([*args, "-S"]) as vm:
        before = oracle.state(vm)
        with pytest.raises(CommandError, match="is damaged"):
            vm.qmp("load-cp", store=nginx.url(store), id=1, **KEY)
        oracle.assert_state(vm, before)


def test_group_writes_one_encrypted_checkpoint(nginx, key, store):
    args = [*GUEST.args("tcg"), "-object", f"secret,id=key,file={key}"]
    with VM(args) as a, VM(args) as b:
        vms = {"a": a, "b": b}
        for name, vm in vms.items():
            oracle.advance(vm, 200)
            vm.qmp("stop")
            vm.write_memory(MIB // 2, name.encode())
            vm.qmp("start-cp", store=str(store), member=name, **KEY)
        id = group.checkpoint(vms.values())
        states = {name: oracle.state(vm) for name, vm in vms.items()}
    assert reader.Store(store, PASSPHRASE).encrypted
    with VM([*args, "-S"]) as vm:
        for name, state in states.items():
            vm.qmp("load-cp", store=nginx.url(store), id=id, member=name, **KEY)
            oracle.assert_state(vm, state)


def test_vms_that_start_together_share_one_key(key, store):
    idle = [*disks.idle_args(), "-object", f"secret,id=key,file={key}"]
    with VM(idle) as a, VM(idle) as b, ThreadPoolExecutor() as pool:
        ids = [info["id"] for info in pool.map(lambda vm: oracle.start(vm, store, **KEY), (a, b))]
    assert sorted(ids) == reader.Store(store, PASSPHRASE).ids() == [0, 1]
    tool.run("verify", store, "--key-file", key)
