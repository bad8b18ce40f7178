# SPDX-License-Identifier: GPL-2.0-or-later
"""What qemu-cp writes is private, and what was encrypted stays so."""

import json
import os
import shutil
import subprocess
from functools import cached_property
from pathlib import Path

import pytest

from rig import tool
from rig.disks import KIB, SIZE, Drive, create, digest, drive, idle_args, qemu_img
from rig.oracle import start, take
from rig.paths import QEMU_IMG
from rig.vm import VM

MARK = b"\xa7" * 512
UMASK = ["sh", "-c", 'umask 022; exec "$@"', "sh"]


def mode(path):
    return path.stat().st_mode & 0o777


def secret(key):
    return f"secret,id=key,file={key}"


def encrypt(source, image, key):
    """The same contents in raw LUKS, or in qcow2 with LUKS inside, as the suffix says."""
    format = image.suffix[1:]
    options = {
        "luks": "key-secret=key,iter-time=1",
        "qcow2": "encrypt.format=luks,encrypt.key-secret=key,encrypt.iter-time=1",
    }[format]
    qemu_img("convert", "--object", secret(key), "-O", format, "-o", options, source, image)
    return image


def assert_encrypted_disk(image, key, expected):
    info = json.loads(subprocess.check_output([QEMU_IMG, "info", "--output=json", image]))
    assert info["format-specific"]["data"]["encrypt"]["format"] == "luks"
    assert MARK in expected.read_bytes() and MARK not in image.read_bytes()
    qemu_img(
        *("compare", "--object", secret(key), "--image-opts"),
        f"driver=qcow2,encrypt.key-secret=key,file.filename={image}",
        f"driver=raw,file.filename={expected}",
    )


class Run:
    """Two checkpoints in a plain store, and an encrypted copy of that."""

    def __init__(self, folder):
        self.plain = folder / "plain.cp"
        self.key = folder / "key"
        self.key.write_text("a pass, phrasé\n")
        self.unlock = ["--key-file", self.key]
        with VM(idle_args() + drive(create(folder / "disk.raw"))) as vm:
            start(vm, self.plain)
            Drive(vm, folder).write(MARK[0], 64 * KIB)
            take(vm)
            self.disk = Drive(vm, folder).copy()
        self._images = {}

    @cached_property
    def encrypted(self):
        tool.run("copy", self.plain, copy := self.plain.with_name("encrypted.cp"), *self.unlock)
        return copy

    def encrypted_disk(self, path):
        """A copy of the disk under the key.  LUKS takes seconds to make one."""
        if path.suffix not in self._images:
            self._images[path.suffix] = encrypt(self.disk, self.key.with_name(path.name), self.key)
        return Path(shutil.copy(self._images[path.suffix], path))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("run"))


def test_exports_and_copies_are_private(run, tmp_path):
    ram, core, disk, copy = (tmp_path / name for name in ("ram", "core", "disk", "copy.cp"))
    files = ["--ram", ram, "--core", core, "--disk", "disk", disk]
    tool.run("export", run.plain, 1, *files, wrapper=UMASK)
    tool.run("copy", run.plain, copy, wrapper=UMASK)
    for path in tmp_path.rglob("*"):
        assert mode(path) == (0o700 if path.is_dir() else 0o600), path


def test_what_the_user_made_keeps_its_mode(run, tmp_path):
    file, folder = tmp_path / "file", tmp_path / "folder"
    file.touch()
    file.chmod(0o664)
    folder.mkdir()
    folder.chmod(0o750)
    tool.run("export", run.plain, 1, "--disk", "disk", file, wrapper=UMASK)
    tool.run("copy", run.plain, folder, wrapper=UMASK)
    assert (mode(file), mode(folder)) == (0o664, 0o750)


@pytest.mark.skipif(os.geteuid() != 0, reason="no permission to give a file away")
def test_a_replaced_file_lets_in_only_those_whom_the_user_chose(run, tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    for file, owner in (ours, 0), (theirs, 12345):
        file.touch()
        file.chmod(0o660)
        os.chown(file, owner, 12345)
    tool.run("export", run.plain, 1, "--ram", ours, "--core", theirs)
    assert (mode(ours), ours.stat().st_gid) == (0o660, 12345)
    assert (mode(theirs), theirs.stat().st_uid) == (0o600, 0)


def test_each_command_takes_the_key_and_refuses_without_it(run, tmp_path):
    (tmp_path / "wrong").write_text("a pass, phrasé")
    calls = [["list"], ["info"], ["stats"], ["verify"], ["diff", 0, 1], ["prune", "--keep-last=2"]]
    for command, *args in calls:
        assert tool.run(command, run.encrypted, *args, *run.unlock).stdout
        assert "--key-file" in tool.run(command, run.encrypted, *args, status=1).stderr

    def refusal(key):
        return tool.run("list", run.encrypted, "--key-file", tmp_path / key, status=1).stderr

    (tmp_path / "empty").touch()
    assert "passphrase" in refusal("wrong")
    assert "is empty" in refusal("empty")
    assert "No such file" in refusal("missing")
    piped = ["sh", "-c", 'cat "$0" | "$@"', run.key]
    tool.run("list", run.encrypted, "--key-file", "/dev/stdin", wrapper=piped)


def test_a_copy_is_encrypted_unless_a_plain_one_is_asked_for(run, tmp_path):
    same, plain = tmp_path / "same.cp", tmp_path / "plain.cp"
    tool.run("copy", run.encrypted, same, *run.unlock)
    assert "--key-file" in tool.run("list", same, status=1).stderr
    assert tool.query("verify", same, *run.unlock)["checkpoints"] == 2

    tool.run("copy", run.encrypted, plain, *run.unlock, "--plain", "--checkpoints", 0)
    assert "--plain" in tool.run("copy", run.encrypted, plain, *run.unlock, status=1).stderr
    assert tool.ids(plain) == [0]


def test_memory_and_plain_disks_are_exported_only_when_asked_for(run, tmp_path):
    ours, expected = tmp_path / "ours", tmp_path / "expected"
    for option in "--ram", "--core":
        export = ["export", run.encrypted, 1, *run.unlock, option, ours]
        assert "--plain" in tool.run(*export, status=1).stderr
        assert not list(tmp_path.iterdir())
        tool.run(*export, "--plain")
        tool.run("export", run.plain, 1, option, expected)
        assert digest(ours) == digest(expected)
        ours.unlink()
        expected.unlink()
    tool.run("export", run.encrypted, 1, *run.unlock, "--disk", "disk", ours, "--plain")
    qemu_img("compare", ours, run.disk)


def test_an_exported_disk_is_encrypted_under_the_store_s_passphrase(run, tmp_path):
    image = run.encrypted_disk(tmp_path / "image.luks")
    tool.run("export", run.encrypted, 1, *run.unlock, "--disk", "disk", image)
    assert_encrypted_disk(image, run.key, run.disk)


def test_a_copy_can_have_another_passphrase(run, store, tmp_path):
    (new := tmp_path / "new").write_text("new")
    tool.run("copy", run.encrypted, store, *run.unlock, "--new-key-file", new)
    tool.run("list", store, *run.unlock, status=1)
    assert tool.query("verify", store, "--key-file", new)["checkpoints"] == 2


@pytest.mark.parametrize("name", ["image.luks", "image.qcow2"])
def test_a_plain_store_leaves_no_encrypted_image_in_the_clear(name, run, tmp_path):
    image = run.encrypted_disk(tmp_path / name)
    before = digest(image)
    export = ["export", run.plain, 1, "--disk", "disk", image]
    assert "--key-file, or add --plain" in tool.run(*export, status=1).stderr
    assert "--plain" in tool.run("export", run.plain, 1, "--ram", image, status=1).stderr
    assert digest(image) == before
    tool.run(*export, "--plain")
    qemu_img("compare", image, run.disk)


@pytest.mark.parametrize("name", ["base.luks", "base.qcow2"])
def test_an_encrypted_backing_image_is_read_with_its_key(name, run, store, tmp_path):
    base, top = run.encrypted_disk(tmp_path / name), tmp_path / "top.qcow2"
    qemu_img("create", "-f", "qcow2", "-u", "-b", base, "-F", base.suffix[1:], top, str(SIZE))
    option = "backing.key-secret" if name == "base.luks" else "backing.encrypt.key-secret"
    (other := tmp_path / "other").write_text("another")
    secrets = ["-object", secret(run.key), "-object", f"secret,id=other,file={other}"]
    with VM([*idle_args(), *secrets, *drive(top, f"{option}=key")]) as vm:
        start(vm, store, **({"key-secret": "other"} if name == "base.luks" else {}))
        Drive(vm, tmp_path).write(1, 8 * KIB)
        take(vm)
        expected = Drive(vm, tmp_path).copy()

    out, copy = tmp_path / "out", tmp_path / "copy.cp"
    store_key = keys = run.unlock
    if name == "base.luks":
        store_key = ["--key-file", other]
        assert "--backing-key-file" in tool.run("diff", store, 0, 1, *store_key, status=1).stderr
        keys = [*store_key, "--backing-key-file", run.key]
    (change,) = tool.query("diff", store, 0, 1, *keys)["disks"]
    assert (change["offset"], change["length"]) == (8 * KIB, 4 * KIB)
    tool.run("export", store, 1, "--disk", "disk", out, "--plain", *keys)
    qemu_img("compare", out, expected)

    tool.run("copy", store, copy, "--standalone", *keys)
    base.unlink()
    tool.run("list", copy, status=1)
    tool.run("export", copy, 1, "--disk", "disk", out, "--plain", *store_key)
    qemu_img("compare", out, expected)
