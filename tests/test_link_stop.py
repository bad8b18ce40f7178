# SPDX-License-Identifier: GPL-2.0-or-later
"""A frame that waits for room in the NIC outlasts a stop."""

from fixtures.guest import LINK, Model, first_disk, machine_args
from fixtures.make import build_firmware
from rig import group


def test_frames_that_wait_for_the_nic_outlast_group_stop(tmp_path, store):
    firmware = build_firmware(tmp_path, "start.S", "firmware.c")
    vms = {}
    for name in "ab":
        (image := tmp_path / f"{name}.raw").write_bytes(first_disk())
        vms[name] = machine_args(firmware, image)
    a, b = Model(), Model()
    b.received = a.sent
    with group.started(tmp_path, vms, LINK, "run", store) as run:
        a.expect(run.vms["a"])
        b.expect(run.vms["b"])
        a.type(run.vms["a"], "SSS")
        b.type(run.vms["b"], "Rwait")
        run.stop()
    with group.started(tmp_path, vms, LINK, "load", store) as run:
        b.type(run.vms["b"], "RR")
        run.stop()
