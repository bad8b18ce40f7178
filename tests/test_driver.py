# SPDX-License-Identifier: GPL-2.0-or-later
"""The block driver `checkpoint`, in qemu-img and qemu-nbd."""

import json
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from fixtures.guest import first_disk
from rig import driver, tool
from rig.disks import (
    KIB,
    MIB,
    SIZE,
    Drive,
    History,
    create,
    drive,
    flip,
    idle_args,
    overlay,
    qemu_img,
)
from rig.driver import assert_shows, name, query, refusal, served
from rig.oracle import load_args, start, take
from rig.paths import ROOT
from rig.reader import ORDINALS, Store
from rig.vm import VM
from test_tool_secrets import encrypt, secret
from test_tool_trust import never_opened


def record(store, image, *args):
    """Checkpoints 0 to 2, of which 1 is "middle".  Returns a copy of the disk in each."""
    with VM([*idle_args(), *args, *drive(image)]) as vm:
        history = History(vm, store.parent)
        history.start(store)
        history.drive.scribble(1)
        take(vm, label="middle")
        middle = history.drive.copy()
        history.step()
        return [history.copies[0]["disk"], middle, history.copies[2]["disk"]]


@pytest.fixture
def copies(tmp_path, store):
    return record(store, create(tmp_path / "disk.raw"))


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    return tmp_path / "images"


def read_fails(image, tmp_path, wrapper=()):
    return refusal("convert", image, tmp_path / "out", wrapper=wrapper)


@pytest.mark.parametrize("base", [None, "base.raw", "base.qcow2"])
def test_each_checkpoint_shows_its_disk(base, store, tmp_path):
    """The disk ends within a block, and so does its shorter backing image."""
    top, size = tmp_path / "top.qcow2", SIZE + 1536
    image = overlay(top, create(tmp_path / base, MIB - 512), size) if base else create(top, size)
    copies = record(store, image)
    top.unlink()
    for id, copy in enumerate(copies):
        assert_shows(name(store, checkpoint=id, drive="disk"), copy)
    assert_shows(name(store, checkpoint="middle"), copies[1])
    assert_shows(f"driver=checkpoint,store={store}", copies[2], "--image-opts")
    with served(name(store, checkpoint=1), "--read-only") as (url, _):
        assert_shows(url, copies[1], "-f", "raw")


def test_reads_need_no_alignment(store, tmp_path):
    whole = record(store, overlay(tmp_path / "top.qcow2", create(tmp_path / "base.raw")))[2]
    data, part = whole.read_bytes(), tmp_path / "part.raw"
    (noise := tmp_path / "noise.raw").write_bytes(random.Random(1).randbytes(SIZE))
    dense = record(tmp_path / "dense.cp", noise)[2].read_bytes()
    for source, contents in (store, data), (tmp_path / "dense.cp", dense):
        for offset, size in (1, 512), (4095, 3 * MIB), (MIB - 7, 8 * KIB), (SIZE - 513, 512):
            part.write_bytes(contents[offset : offset + size])
            view = {"driver": "raw", "offset": offset, "size": size, "file": driver.options(source)}
            assert_shows(f"json:{json.dumps(view)}", part)


def test_zeros_are_known_without_reading_them(store, tmp_path):
    qemu_img("create", "-f", "qcow2", image := tmp_path / "huge.qcow2", "1T")
    with VM(idle_args() + drive(image)) as vm:
        Drive(vm, tmp_path).write(7, 1 << 39, 64 * KIB)
        start(vm, store)
        vm.quit()
    extents = query("map", name(store))
    assert [(e["start"], e["length"]) for e in extents if not e["zero"]] == [(1 << 39, 64 * KIB)]
    qemu_img("map", name(store))
    qemu_img("convert", "-O", "qcow2", name(store), tmp_path / "out.qcow2")
    qemu_img("compare", tmp_path / "out.qcow2", image)


def test_what_the_guest_wrote_is_not_taken_for_an_image(store, tmp_path):
    inner = overlay(tmp_path / "inner.qcow2", private := create(tmp_path / "private.raw"))
    (disk := tmp_path / "disk.raw").write_bytes(inner.read_bytes().ljust(SIZE, b"\0"))
    copies = record(store, disk)
    with never_opened(private):
        assert_shows(name(store, checkpoint=0), copies[0])


def test_a_drive_must_be_named_if_there_are_several(store, tmp_path):
    a, b, cd = (create(tmp_path / f"{n}.raw", seed=ord(n)) for n in "abc")
    empty = ["-drive", "if=ide,index=3,media=cdrom,id=empty"]
    with VM(idle_args() + drive(a, name="a") + empty) as vm:
        start(vm, store)
    assert_shows(name(store), a)
    more = drive(b, name="b") + drive(cd, "media=cdrom", name="cd", device="ide-cd")
    with VM(idle_args() + drive(a, name="a") + more + empty) as vm:
        start(vm, store)
    error = refusal("info", name(store))
    assert all(word in error for word in ("'a'", "'b'", "'cd'", "drive=")) and "empty" not in error
    assert_shows(name(store, drive="b"), b)
    assert_shows(name(store, drive="cd"), cd)
    assert "is empty" in refusal("info", name(store, drive="empty"))
    with VM(idle_args() + empty) as vm:
        start(vm, store)
    assert "has no disk" in refusal("info", name(store))


def test_a_group_s_member_is_chosen(store, tmp_path):
    archive = ROOT / "tests/fixtures/format-1/group.tar.xz"
    subprocess.run(["tar", "-xf", archive, "-C", tmp_path], check=True)
    (tmp_path / "base.raw").write_bytes(first_disk())
    assert "member=" in refusal("info", name(store))
    for member in "ab":
        expected = tmp_path / f"{member}.raw"
        expected.write_bytes(Store(store).read(2, f"vm/{member}/disk/disk", first_disk()))
        assert_shows(name(store, member=member, backing_dir=tmp_path), expected)


def test_bad_options_are_refused_with_the_cause(copies, store, tmp_path):
    for wrong, cause in [
        ({"store": ""}, "'store' is missing"),
        ({"store": tmp_path}, "not a checkpoint store"),
        ({"store": "ftp://127.0.0.1/x"}, "ftp://"),
        ({"checkpoint": 7}, "no checkpoint 7"),
        ({"checkpoint": 10**30}, "no checkpoint"),
        ({"checkpoint": "later"}, "'later'"),
        ({"checkpoint": ""}, "label"),
        ({"drive": "other"}, "no drive 'other'; it has 'disk'"),
        ({"member": "a"}, "no member 'a'"),
        ({"uid": 0}, "another uid"),
        ({"uid": "x"}, "'uid' expects a number"),
        ({"key_secret": "key"}, "No secret with id 'key'"),
        ({"backing.file.filename": copies[0]}, "backing-dir"),
        ({"colour": "red"}, "'colour'"),
    ]:
        assert cause in refusal("info", name(**{"store": store} | wrong))


def test_it_cannot_be_written(copies, store):
    before = {file: file.read_bytes() for file in store.rglob("*") if file.is_file()}
    for command in (
        ["resize", name(store), "+1M"],
        ["convert", "-n", "-O", "checkpoint", copies[0], name(store)],
        ["snapshot", "-c", "s", name(store)],
    ):
        assert "A checkpoint cannot be written" in refusal(*command)
    with served(name(store), "--snapshot") as (url, _):
        qemu_img("convert", "-n", "-O", "raw", copies[0], url)
        assert_shows(url, copies[0], "-f", "raw")
    assert before == {file: file.read_bytes() for file in store.rglob("*") if file.is_file()}


def test_a_prune_takes_nothing_while_it_is_open(store, tmp_path):
    with VM(idle_args() + drive(create(tmp_path / "disk.raw"))) as vm:
        history = History(vm, tmp_path)
        history.start(store)
        history.drive.write(1, 0, SIZE)
        history.take()
    with served(name(store, checkpoint=0), "--read-only") as (url, _):
        held = tool.query("prune", store, "--keep", 1)["freed-bytes"]
        assert_shows(url, history.copies[0]["disk"], "-f", "raw")
    assert held < MIB / 2 < tool.query("prune", store, "--keep", 1)["freed-bytes"]
    assert "pruned" in refusal("info", name(store, checkpoint=0))


@pytest.mark.parametrize("part", ["block", "map"])
def test_damage_is_an_error(part, copies, store, tmp_path):
    reader = Store(store)
    map = reader.manifest(2).maps["disk/disk"]
    ref = map.root if part == "map" else list(reader.refs(map))[100]
    entry = reader.entry(ref)
    flip(store / f"segments/{ref // ORDINALS:08x}", entry.offset + entry.size // 2)
    error = read_fails(name(store), tmp_path)
    assert "is damaged" in error and "Input/output error" in error
    with served(name(store), "--read-only") as (url, _):
        assert "Input/output error" in read_fails(url, tmp_path)


def test_a_store_at_a_url_keeps_its_password_out_of_the_name(copies, store, nginx):
    (nginx.folder / "users").write_text("me:{PLAIN}sesame\n")
    nginx.start("location /run.cp { auth_basic store; auth_basic_user_file users; }")
    url = nginx.url(store).replace("//", "//me:sesame@") + "?token=sesame"
    assert_shows(name(url, checkpoint="middle"), copies[1])
    shown = json.dumps(query("info", name(url)))
    assert nginx.url(store) in shown and "sesame" not in shown


def test_an_overlay_stays_on_its_checkpoint(copies, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lasting = query("info", name(store.name, checkpoint="middle"))["filename"]
    qemu_img("create", "-f", "qcow2", "-F", "checkpoint", "-b", lasting, top := tmp_path / "top")
    monkeypatch.chdir("/")
    with VM(idle_args() + drive(create(tmp_path / "other.raw", seed=1))) as vm:
        start(vm, store)
        take(vm, label="middle")
    assert_shows(top, copies[1])
    assert "A checkpoint cannot be written" in refusal("commit", top)

    shutil.rmtree(store)
    record(store, tmp_path / "other.raw")
    assert "not the store that is meant" in read_fails(top, tmp_path)
    for moving in name(store), name(store, checkpoint="middle"):
        qemu_img("rebase", "-u", "-F", "checkpoint", "-b", moving, top)
        assert "must be an id" in read_fails(top, tmp_path)


def test_a_kept_overlay_opens_only_with_its_store(copies, store, tmp_path):
    with VM(idle_args() + drive(tmp_path / "disk.raw") + load_args(store, 1)) as vm:
        disk = Drive(vm, tmp_path)
        disk.scribble(9)
        expected, file = disk.copy(), vm.qmp("query-cp")["overlays"][0]["file"]
        vm.quit()
    assert "qemu-cp export --overlay" in read_fails(file, tmp_path)
    assert_shows(f"file.filename={file},backing.store={store}", expected, "--image-opts")


@pytest.mark.parametrize("base", ["base.raw", "base.qcow2"])
def test_a_backing_image_is_checked_and_kept_from_writers(base, images, store, tmp_path):
    base = create(images / base)
    copies = record(store, overlay(tmp_path / "top.qcow2", base))
    with served(name(store), "--read-only"):
        assert '"write" lock' in refusal("convert", "-n", copies[1], "-O", base.suffix[1:], base)
    moved = images.rename(tmp_path / "moved")
    assert "as backing-dir" in read_fails(name(store), tmp_path)
    assert_shows(name(store, backing_dir=moved), copies[2])
    tool.run("copy", store, tmp_path / "alone.cp", "--standalone", "--backing-dir", moved)

    moved.rename(images)
    qemu_img("convert", "-n", copies[1], "-O", base.suffix[1:], base)
    assert "has changed since the checkpoint" in read_fails(name(store), tmp_path)
    assert_shows(name(tmp_path / "alone.cp"), copies[2])


def test_only_one_s_own_untouched_image_is_not_read_in_full(store, tmp_path):
    (base := tmp_path / "base.raw").write_bytes(b"x" * 32 * MIB)
    record(store, overlay(tmp_path / "top.qcow2", base))

    def bytes_read(*wrapper):
        with served(name(store), "--read-only", wrapper=wrapper) as (_, pid):
            return int(Path(f"/proc/{pid}/io").read_text().split()[1])

    assert bytes_read() < 8 * MIB
    assert bytes_read("env", f"XDG_STATE_HOME={tmp_path}") > 32 * MIB


def test_a_stranger_s_store_gets_no_file_parsed(images, store, tmp_path, monkeypatch):
    elsewhere = create(tmp_path / "elsewhere.qcow2")
    middle = overlay(images / "middle.qcow2", elsewhere)
    copies = record(store, overlay(tmp_path / "top.qcow2", middle))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "stranger"))
    with never_opened(middle):
        assert "not known to be yours" in read_fails(name(store), tmp_path)
    with never_opened(elsewhere):
        assert "is missing" in read_fails(name(store, backing_dir=images), tmp_path)
    shutil.copy(elsewhere, images)
    assert_shows(name(store, backing_dir=images), copies[2])


def test_a_store_s_backing_image_cannot_name_a_store(images, store, tmp_path):
    base = create(images / "base.raw")
    record(other := tmp_path / "other.cp", shutil.copy(base, tmp_path / "disk.raw"))
    middle = overlay(images / "middle.qcow2", base)
    record(store, overlay(tmp_path / "top.qcow2", middle))
    qemu_img("rebase", "-u", "-F", "checkpoint", "-b", name(other, checkpoint=0), middle)
    assert_shows(middle, base)
    with never_opened(other / "header"):
        assert "no plain file" in read_fails(name(store), tmp_path)
        tool.run("export", store, 2, "--disk", "disk", tmp_path / "out", status=1)


def test_passphrases(store, tmp_path):
    (key := tmp_path / "key").write_text("the image's")
    (other := tmp_path / "other").write_text("the store's")
    base = encrypt(create(tmp_path / "base.raw"), tmp_path / "base.qcow2", key)
    qemu_img("create", "-f", "qcow2", "-u", "-F", "qcow2", "-b", base, tmp_path / "top", str(SIZE))
    top = f"file={tmp_path}/top,format=qcow2,backing.encrypt.key-secret=key,if=virtio,id=disk"
    with VM([*idle_args(), "-object", secret(key), "-drive", top]) as vm:
        history = History(vm, tmp_path)
        history.start(store)
        expected = history.copies[history.step()]["disk"]
    tool.run(
        "copy", store, copy := tmp_path / "copy.cp", "--key-file", key, "--new-key-file", other
    )

    keys = ["--object", secret(key), "--object", f"secret,id=other,file={other}"]
    assert "key-secret" in refusal("info", name(store))
    assert "passphrase" in refusal("info", *keys, name(store, key_secret="other"))
    assert_shows(name(store, key_secret="key"), expected, *keys)
    error = refusal("convert", *keys, name(copy, key_secret="other"), tmp_path / "out")
    assert "backing-key-secret" in error
    assert_shows(name(copy, key_secret="other", backing_key_secret="key"), expected, *keys)


@pytest.mark.parametrize("offset", [0, MIB])
@pytest.mark.parametrize("encrypted", [False, True])
def test_a_temporary_overlay_is_as_secret_as_the_store(encrypted, offset, copies, store, tmp_path):
    (key := tmp_path / "key").write_text("sesame")
    if encrypted:
        tool.run("copy", store, store := tmp_path / "secret.cp", "--new-key-file", key)
    (marked := tmp_path / "marked.raw").write_bytes(b"\xa7" * (SIZE - offset))
    args = ["--snapshot", f"--offset={offset}", "--object", secret(key)]
    wrapper = ["env", f"TMPDIR={tmp_path}"]
    with served(name(store, key_secret="key"), *args, wrapper=wrapper) as (url, pid):
        qemu_img("convert", "-n", "-O", "raw", marked, url)
        assert_shows(url, marked, "-f", "raw")
        files = Path(f"/proc/{pid}/fd").iterdir()
        overlays = [f.read_bytes() for f in files if str(f.resolve()).startswith(f"{tmp_path}/vl.")]
        assert sum(map(len, overlays)) > SIZE - offset
        assert any(b"\xa7" * 512 in data for data in overlays) != encrypted
