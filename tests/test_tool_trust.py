# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-cp parses no file as an image on a store's word alone."""

import ctypes
import os
import select
import shutil
from contextlib import contextmanager

import pytest

from rig import tool
from rig.disks import History, create, drive, idle_args, overlay, qemu_img
from rig.vm import VM

IN_OPEN = 0x20


@contextmanager
def never_opened(file):
    libc = ctypes.CDLL(None)
    watch = libc.inotify_init()
    assert libc.inotify_add_watch(watch, bytes(file), IN_OPEN) > 0
    yield
    opened = select.select([watch], [], [], 0)[0]
    os.close(watch)
    assert not opened, f"{file} was opened"


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "author"))
    (tmp_path / "images").mkdir()
    return tmp_path / "images"


@pytest.fixture(params=["with a key", "without"])
def stranger(request, tmp_path):
    """A wrapper that runs qemu-cp as someone else."""
    if request.param == "with a key":
        (tmp_path / "stranger/qemu-cp").mkdir(parents=True)
        (tmp_path / "stranger/qemu-cp/key").write_bytes(bytes(range(32)))
    return ["env", f"XDG_STATE_HOME={tmp_path / 'stranger'}"]


def record(store, base):
    """Returns a copy of the disk in checkpoint 1."""
    with VM(idle_args() + drive(overlay(store.with_name("top.qcow2"), base))) as vm:
        history = History(vm, store.parent)
        history.start(store)
        return history.copies[history.step()]["disk"]


def is_own(store, wrapper=()):
    return tool.query("info", store, wrapper=wrapper)["machine"]["drives"][0]["backing"]["own"]


def test_a_path_is_followed_only_for_the_user_who_gave_it(images, stranger, store, tmp_path):
    base, out = create(images / "base.qcow2"), tmp_path / "out.qcow2"
    expected = record(store, base)
    export = ["export", store, 1, "--disk", "disk", out]

    with never_opened(base):
        for call in export, ["diff", store, 0, 1], ["copy", store, tmp_path / "c", "--standalone"]:
            error = tool.run(*call, status=1, wrapper=stranger).stderr
            assert "not known to be yours" in error and "--backing-dir" in error
        out.touch()
        tool.run("export", store, 1, "--ram", out, wrapper=stranger)
        assert not is_own(store, stranger)
    tool.run(*export, "--backing-dir", images, wrapper=stranger)
    qemu_img("compare", out, expected)

    base.touch()
    tool.run("copy", store, copy := tmp_path / "copy.cp")
    assert is_own(copy)
    tool.run("export", copy, 1, "--disk", "disk", out)
    qemu_img("compare", out, expected)
    assert (tmp_path / "author/qemu-cp/key").stat().st_mode & 0o777 == 0o600


def test_a_raw_image_needs_no_trust(images, stranger, store, tmp_path):
    expected = record(store, create(images / "base.raw"))
    tool.run("export", store, 1, "--disk", "disk", tmp_path / "out", wrapper=stranger)
    qemu_img("compare", tmp_path / "out", expected)


def test_a_stranger_s_header_leads_to_no_other_folder(images, stranger, store, tmp_path):
    elsewhere, out = create(tmp_path / "elsewhere.qcow2"), tmp_path / "out"
    expected = record(store, overlay(images / "middle.qcow2", elsewhere))
    export = ["export", store, 1, "--disk", "disk", out, "--backing-dir", images]

    with never_opened(elsewhere):
        error = tool.run(*export, status=1, wrapper=stranger).stderr
    assert f"'{images}/elsewhere.qcow2' is missing" in error
    tool.run(*export)
    error = tool.run("export", store, 1, "--ram", elsewhere, status=1, wrapper=stranger).stderr
    assert "may lie under a backing image" in error
    shutil.copy(elsewhere, images)
    tool.run(*export, wrapper=stranger)
    qemu_img("compare", out, expected)


@pytest.mark.skipif(os.geteuid() != 0, reason="no permission to give a file away")
def test_another_user_s_file_in_the_place_of_an_image_is_not_parsed(images, store, tmp_path):
    base = create(images / "base.qcow2")
    record(store, base)
    os.chown(base, 12345, 12345)
    with never_opened(base):
        tool.run("export", store, 1, "--disk", "disk", tmp_path / "out", status=1)
