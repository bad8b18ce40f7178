# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-cp export --format raw."""

import pytest

from rig import driver, tool
from rig.disks import MIB, SIZE, Drive, History, allocated, create, drive, idle_args, overlay
from rig.oracle import load_args
from rig.vm import VM
from test_tool_secrets import UMASK, mode

LARGE = 16 * SIZE + 512


@pytest.fixture
def args(tmp_path):
    return idle_args() + drive(overlay(tmp_path / "top.qcow2", create(tmp_path / "b.qcow2"), LARGE))


@pytest.fixture
def expected(args, tmp_path, store):
    with VM(args) as vm:
        history = History(vm, tmp_path)
        history.start(store)
        return history.copies[history.step()]["disk"].read_bytes()


def export(store, out, *options, status=0, wrapper=UMASK):
    call = ["export", store, *options, "--disk", "disk", out, "--format", "raw"]
    return tool.run(*call, status=status, wrapper=wrapper).stderr


def test_it_is_the_disk_sparse_and_private(expected, store, out):
    export(store, out, 1)
    assert out.read_bytes() == expected
    assert allocated(out) < 2 * MIB and mode(out) == 0o600


@pytest.mark.parametrize("options", [[], ["--format", "qcow2"]])
def test_a_file_s_name_does_not_choose_the_format(options, expected, store, tmp_path):
    tool.run("export", store, 1, "--disk", "disk", tmp_path / "out.raw", *options)
    assert driver.query("info", tmp_path / "out.raw")["format"] == "qcow2"


def test_a_failure_leaves_the_earlier_file(expected, store, out, tmp_path):
    out.write_text("earlier")
    assert "too large" in export(store, out, 1, status=1, wrapper=["prlimit", f"--fsize={MIB}"])
    create(tmp_path / "b.qcow2", seed=1)
    assert "has changed" in export(store, out, 1, status=1)
    assert out.read_text() == "earlier" and not list(tmp_path.glob("*.partial"))


def test_wrong_calls(expected, store, out):
    call = ["export", store, 1, "--format"]
    assert "qcow2 or raw" in tool.run(*call, "vmdk", "--disk", "disk", out, status=2).stderr
    assert "goes with --disk" in tool.run(*call, "raw", "--ram", out, status=2).stderr
    assert not out.exists()


def test_what_was_encrypted_needs_plain(expected, store, out, tmp_path):
    (key := tmp_path / "key").write_text("sesame")
    tool.run("copy", store, secret := tmp_path / "secret.cp", "--new-key-file", key)
    assert "--plain" in export(secret, out, 1, "--key-file", key, status=1)
    assert "--plain" in export(store, out, 1, "--new-key-file", key, status=1)
    assert not out.exists()
    tool.run("export", secret, 1, "--key-file", key, "--disk", "disk", out)
    assert "is an encrypted image" in export(store, out, 1, status=1)
    export(secret, out, 1, "--key-file", key, "--plain")
    assert out.read_bytes() == expected


@pytest.mark.parametrize("size", [LARGE, SIZE // 8, 2 * LARGE])
def test_an_overlay(size, args, expected, store, out, tmp_path):
    with VM(args + load_args(store, 1)) as vm:
        vm.qmp("block_resize", device="disk", size=size)
        disk = Drive(vm, tmp_path)
        disk.scribble(9)
        disk.io("write -q -z 65536 131072")
        copy, file = disk.copy(), vm.qmp("query-cp")["overlays"][0]["file"]
        vm.quit()
    export(store, out, "--overlay", file)
    assert out.read_bytes() == copy.read_bytes()
    assert allocated(out) < 3 * MIB and mode(out) == 0o600


def test_an_overlay_with_snapshots_is_refused(args, expected, store, out):
    with VM(args + load_args(store, 1)) as vm:
        assert not vm.hmp("savevm here")
        file = vm.qmp("query-cp")["overlays"][0]["file"]
        vm.quit()
    assert "has snapshots" in export(store, out, "--overlay", file, status=1)
    assert not out.exists()
