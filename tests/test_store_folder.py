# SPDX-License-Identifier: GPL-2.0-or-later
"""A store's folder among other users and hosts: its modes, its mount, and its removal."""

import os
import shutil
import stat
import subprocess

import pytest

from rig import oracle, tool
from rig.disks import idle_args
from rig.qmp import CommandError
from rig.vm import VM


@pytest.fixture(autouse=True)
def usual_umask():
    old = os.umask(0o022)
    yield
    os.umask(old)


def modes(store):
    """Those of the folders and of the files that are in it."""
    found = {True: set(), False: set()}
    for path in store.rglob("*"):
        found[path.is_dir()].add(stat.S_IMODE(path.stat().st_mode))
    return found[True], found[False]


def write_and_prune(store):
    with VM(idle_args()) as vm:
        oracle.start(vm, store)
        oracle.take(vm)
        vm.quit()
    tool.run("prune", store, "--keep", "1")


def test_new_store_and_its_copy_are_private(store, tmp_path):
    write_and_prune(store)
    tool.run("copy", store, tmp_path / "copy.cp")
    for folder in (store, tmp_path / "copy.cp"):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert modes(folder) == ({0o700}, {0o600})


@pytest.mark.parametrize(
    ("mode", "folders", "files"),
    [(0o755, 0o700, 0o600), (0o2755, 0o2750, 0o640), (0o2770, 0o2770, 0o660)],
    ids=oct,
)
def test_users_folder_keeps_its_mode_and_shares_if_setgid(store, mode, folders, files):
    store.mkdir()
    store.chmod(mode)
    write_and_prune(store)
    assert stat.S_IMODE(store.stat().st_mode) == mode
    assert modes(store) == ({folders}, {files})


def test_store_inside_a_groups_folder_is_private(store):
    store.parent.chmod(0o2775)
    write_and_prune(store)
    assert modes(store)[1] == {0o600}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder to another group")
def test_folder_of_a_group_that_its_owner_is_not_in(store, tmp_path):
    write_and_prune(store)
    served, server = tmp_path / "served.cp", 4321
    served.mkdir()
    os.chown(served, -1, server)
    served.chmod(0o2750)
    tool.run("copy", store, served, wrapper=["setpriv", "--bounding-set", "-fsetid"])
    assert {path.stat().st_gid for path in served.rglob("*")} == {server}
    assert modes(served) == ({0o2750}, {0o640})


def empty(store):
    for path in store.iterdir():
        (shutil.rmtree if path.is_dir() else os.remove)(path)


def move_away(store):
    store.rename(store.with_name("moved.cp"))


def assert_next_ones_fail(vm):
    for _ in range(2):
        try:
            vm.qmp("take-cp")
            error = vm.wait_event("CP_FAILED", 30)["data"]["error"]
        except CommandError as refusal:
            error = str(refusal)
        assert "deleted or replaced" in error
    assert len(oracle.history(vm)) == 1


@pytest.mark.parametrize("remove", [shutil.rmtree, empty, move_away])
def test_writer_fails_and_spares_a_new_store_in_its_place(store, remove):
    with VM(idle_args()) as vm:
        oracle.start(vm, store)
        remove(store)
        write_and_prune(store)
        before = {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}
        assert_next_ones_fail(vm)
    assert before == {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["header", "segments/00000001"])
def test_writer_fails_without_a_file_that_it_builds_on(store, name):
    with VM(idle_args()) as vm:
        oracle.start(vm, store)
        (store / name).unlink()
        assert_next_ones_fail(vm)


def test_store_that_is_only_moved_goes_on(store):
    with VM(idle_args()) as vm:
        oracle.start(vm, store)
        move_away(store)
        oracle.take(vm)
    assert tool.ids(store.with_name("moved.cp")) == [0, 1]


def mounted_with(options, store):
    """A wrapper under which the kernel seems to list the store's mount with these options."""
    device = store.stat().st_dev
    line = f"9 1 {os.major(device)}:{os.minor(device)} / /mnt rw - nfs4 host:/ rw,{options},hard"
    script = (
        'mount -t tmpfs none /proc && mkdir /proc/self && echo "$0" >/proc/self/mountinfo && '
        'env -0 >/proc/self/environ && exec "$@"'  # ASan reads its options there
    )
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, line]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("no permission to make a mount namespace")
    return wrapper


def test_mount_whose_locks_stay_on_this_host_is_only_read(store, tmp_path):
    write_and_prune(store)
    prune, copy = ("prune", store, "--keep", "1"), ("copy", store, tmp_path / "copy.cp")
    for option in ("nolock", "local_lock=all", "local_lock=posix", "localflock"):
        wrapper = mounted_with(option, store)
        for args in (prune, copy):
            error = tool.run(*args, wrapper=wrapper, status=1).stderr
            assert f"'{option}'" in error and "QEMU_CP_ONE_HOST=1" in error
    tool.run("verify", store, wrapper=wrapper)
    tool.run(*prune, wrapper=[*wrapper, "env", "QEMU_CP_ONE_HOST=1"])
    for option in ("local_lock=none", "local_lock=flock"):
        tool.run(*prune, wrapper=mounted_with(option, store))
