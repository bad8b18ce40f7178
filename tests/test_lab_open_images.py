# SPDX-License-Identifier: GPL-2.0-or-later
"""Which backing images `open` and `simulate` take from a store, and encrypted ones."""

import pytest

from rig import lab
from rig.disks import History, create, drive, idle_args, qemu_img
from rig.paths import QEMU_LAB
from rig.vm import VM


def opened(store, *args):
    return VM([], program=[QEMU_LAB, "open", store, *args, "--"])


def test_a_stranger_s_store_has_no_image_opened(store, out, tmp_path, monkeypatch):
    image = create(tmp_path / "base.qcow2")
    with VM([*idle_args(), *drive(image, "snapshot=on")]) as vm:
        history = History(vm, tmp_path)
        history.start(store)
        history.step()
    with opened(store) as vm:
        history.assert_at(1, vm)

    # Another user has another key.
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
    with opened(store, "--backing-dir", tmp_path) as vm:
        history.assert_at(1, vm)
    # Whatever parsed the image would now complain of its version.
    with image.open("r+b") as file:
        file.write(b"QFI\xfb\0\0\0\x63")
    for command in ["open", store], ["simulate", store, "--out", out, "--estimate"]:
        said = lab.run(*command, status=1).stderr
        assert "needs image 'base.qcow2'" in said and "backing-dir" in said


@pytest.mark.parametrize("format", ["luks", "qcow2"])
def test_open_takes_the_key_for_an_encrypted_backing_image(format, store, tmp_path):
    key = tmp_path / "key"
    key.write_text("sesame")
    secret = f"secret,id=key,file={key}"
    prefix = "encrypt." if format == "qcow2" else ""
    options = f"{prefix}key-secret=key,{prefix}iter-time=10" + ",encrypt.format=luks" * bool(prefix)
    image = tmp_path / "image"
    source = create(tmp_path / "plain.raw")
    qemu_img("convert", "--object", secret, "-O", format, "-o", options, source, image)
    args = ["-object", secret, "-device", "virtio-blk,drive=disk", "-drive"]
    args += [f"if=none,id=disk,format={format},file={image},{prefix}key-secret=key,snapshot=on"]
    with VM([*idle_args(), *args]) as vm:
        history = History(vm, tmp_path)
        history.start(store)
        history.step()
    assert "--key-file" in lab.run("open", store, status=1).stderr
    for more in [], ["--backing-dir", tmp_path]:
        with opened(store, "--key-file", key, *more) as vm:
            history.assert_at(1, vm)
