# SPDX-License-Identifier: GPL-2.0-or-later
"""The data of an encrypted drive is never in the clear at rest, unless asked for."""

import json
import random
import shutil
from pathlib import Path

import pytest

from rig import tool
from rig.disks import KIB, MIB, Drive, create, drive, idle_args, qemu_img
from rig.oracle import load_args, start, take
from rig.paths import escape
from rig.qmp import CommandError
from rig.vm import VM, QemuDied

# Compression would hide a pattern, but not noise.
SECRETS = [random.Random(seed).randbytes(64 * KIB) for seed in (501, 502)]
KEY = ["-object", "secret,id=key,data=open sesame"]
OTHER_KEY = ["-object", "secret,id=other,data=another"]


@pytest.fixture(scope="session")
def luks_image(tmp_path_factory):
    image = tmp_path_factory.mktemp("luks") / "disk.luks"
    options = ["--object", KEY[1], "-o", "key-secret=key,iter-time=1"]
    qemu_img("create", "-f", "luks", *options, image, "4M")
    return image


@pytest.fixture
def folder(tmp_path):
    """All that QEMU writes goes here."""
    (tmp_path / "rest").mkdir()
    return tmp_path / "rest"


@pytest.fixture
def store(folder):
    return folder / "run.cp"


def luks_drive(image):
    spec = f"if=none,id=disk,format=luks,key-secret=key,file={escape(image)}"
    return ["-drive", spec, "-device", "virtio-blk-pci,drive=disk,id=disk-dev"]


@pytest.fixture
def args(luks_image, folder):
    return [*idle_args(), *KEY, *luks_drive(shutil.copy(luks_image, folder))]


def write_secret(vm, tmp_path, number):
    (tmp_path / "plain").write_bytes(SECRETS[number])
    disk = Drive(vm, tmp_path)
    disk.io(f"write -q -s {tmp_path / 'plain'} {number * MIB} 64k")
    disk.io("flush")


def held(vm, tmp_path):
    """The numbers of the secrets that are on the drive."""
    contents = Drive(vm, tmp_path).copy().read_bytes()
    return [number for number, secret in enumerate(SECRETS) if secret in contents]


def open_files(vm):
    return [f for f in Path(f"/proc/{vm.pid}/fd").iterdir() if "memfd" not in str(f.resolve())]


def in_the_clear(files):
    contents = [file.read_bytes() for file in files if file.is_file()]
    return any(secret[5000:5032] in data for secret in SECRETS for data in contents)


def test_an_encrypted_drive_encrypts_the_store_and_its_overlays(args, folder, tmp_path, store):
    with VM(args) as vm:
        write_secret(vm, tmp_path, 0)
        start(vm, store)
        write_secret(vm, tmp_path, 1)
        take(vm)
        assert not in_the_clear(folder.rglob("*"))
        assert "encrypted" in vm.hmp("info cp")
        vm.qmp("load-cp", id=0)
        assert held(vm, tmp_path) == [0]
    with VM(args + load_args(store, 0)) as vm:
        write_secret(vm, tmp_path, 1)
        assert held(vm, tmp_path) == [0, 1]
        # The drive is off its encrypted image by now.
        start(vm, folder / "next.cp")
        [overlay] = vm.qmp("query-cp")["overlays"]
    assert not in_the_clear(folder.rglob("*"))

    (tmp_path / "key").write_text("open sesame")
    out = tmp_path / "out.qcow2"
    options = ["--overlay", overlay["file"], "--disk", "disk", out]
    tool.run("export", store, *options, "--key-file", tmp_path / "key", "--plain")
    with VM(idle_args() + drive(out)) as vm:
        assert held(vm, tmp_path) == [0, 1]


@pytest.mark.parametrize("disks", ["scratch", "overlay"])
@pytest.mark.parametrize("encrypt", [True, False])
def test_no_open_file_has_later_writes_in_the_clear(disks, encrypt, args, tmp_path, store):
    with VM(args) as vm:
        start(vm, store, encrypt=encrypt)
        vm.qmp("load-cp", disks=disks)
        write_secret(vm, tmp_path, 0)
        assert not in_the_clear(open_files(vm))
        assert held(vm, tmp_path) == [0]


@pytest.mark.parametrize("below", ["luks", "qcow2 on luks"])
def test_the_overlay_of_snapshot_is_encrypted_if_the_image_is(
    below, luks_image, folder, tmp_path, store
):
    image = Path(shutil.copy(luks_image, folder))
    args = [*idle_args(), *KEY, *luks_drive(image)]
    if below != "luks":
        file = {"driver": "file", "filename": str(image)}
        backing = "json:" + json.dumps({"driver": "luks", "key-secret": "key", "file": file})
        top = folder / "top.qcow2"
        qemu_img("create", "-f", "qcow2", "-u", "-F", "luks", "-b", backing, top, "4M")
        args = [*idle_args(), *KEY, *drive(top)]
    with VM([*args, "-snapshot"]) as vm:
        write_secret(vm, tmp_path, 0)
        assert not in_the_clear(open_files(vm))
        assert vm.hmp("savevm first") == ""
        start(vm, store)
        write_secret(vm, tmp_path, 1)
        assert vm.hmp("loadvm first") == ""
        assert held(vm, tmp_path) == [0]
        write_secret(vm, tmp_path, 1)
        vm.qmp("load-cp", id=0)
        assert held(vm, tmp_path) == [0]
    assert image.read_bytes() == luks_image.read_bytes()
    assert not in_the_clear(folder.rglob("*"))


def test_commit_empties_an_encrypted_snapshot_overlay_into_the_image(args, tmp_path):
    with VM([*args, "-snapshot"]) as vm:
        write_secret(vm, tmp_path, 0)
        assert vm.hmp("commit disk") == ""
        write_secret(vm, tmp_path, 1)
        assert held(vm, tmp_path) == [0, 1]
    with VM(args) as vm:
        assert held(vm, tmp_path) == [0]


def test_a_plain_store_has_to_be_asked_for(args, folder, tmp_path, store):
    with VM(args) as vm:
        write_secret(vm, tmp_path, 0)
        assert vm.hmp(f"start-cp {store} encrypt=off") + vm.hmp("stop-cp") == ""
        assert in_the_clear(store.rglob("*"))
        with pytest.raises(CommandError, match="not encrypted"):
            vm.qmp("start-cp", store=str(store))


def test_a_plain_drive_gets_an_encrypted_store_on_request(folder, tmp_path, store):
    args = [*idle_args(), *KEY, *OTHER_KEY, *drive(create(tmp_path / "disk.raw"))]
    with VM([*args, "-start-cp", f"{escape(store)},key-secret=key"]) as vm:
        write_secret(vm, tmp_path, 0)
        vm.quit()
    for option in "", ",key-secret=other":
        with pytest.raises(QemuDied, match="passphrase"):
            VM([*args, "-load-cp", escape(store) + option])
    with VM([*args, "-load-cp", f"{escape(store)},key-secret=key"]) as vm:
        assert held(vm, tmp_path) == [0]
        write_secret(vm, tmp_path, 1)
        start(vm, folder / "next.cp")
    assert not in_the_clear(folder.rglob("*"))


def test_a_plain_store_takes_no_secrets_that_come_later(luks_image, folder, tmp_path, store):
    with VM(idle_args() + KEY) as vm:
        start(vm, store)
        file = {"driver": "file", "filename": shutil.copy(luks_image, folder)}
        vm.qmp("blockdev-add", driver="luks", node_name="disk", key_secret="key", file=file)
        vm.qmp("device_add", driver="virtio-blk-pci", drive="disk", id="disk-dev")
        write_secret(vm, tmp_path, 0)
        with pytest.raises(CommandError, match=r"encrypted drive.*encrypt=off"):
            take(vm)
    assert not in_the_clear(folder.rglob("*"))


def test_an_encrypted_disk_is_not_loaded_into_a_plain_image(args, tmp_path, store):
    with VM(args) as vm:
        start(vm, store)
    plain = [*idle_args(), *KEY, *drive(create(tmp_path / "disk.raw"))]
    with pytest.raises(QemuDied, match="was encrypted, and this image is not"):
        VM([*plain, "-load-cp", f"{escape(store)},key-secret=key,disks=image"])


def test_a_secret_that_is_gone_is_asked_for(args, tmp_path, store):
    with VM(args + OTHER_KEY) as vm:
        vm.qmp("object-del", id="key")
        start(vm, None)
        vm.qmp("load-cp", disks="scratch")
        vm.qmp("stop-cp")
        write_secret(vm, tmp_path, 0)
        assert not in_the_clear(open_files(vm))
        with pytest.raises(CommandError, match="key-secret"):
            vm.qmp("start-cp", store=str(store))
        start(vm, store, key_secret="other")
        assert vm.qmp("query-cp")["encrypted"]
