# SPDX-License-Identifier: GPL-2.0-or-later
"""The changes that qemu-lab makes to the user's arguments for QEMU."""

import pytest

from qemu_lab import options


@pytest.mark.parametrize(
    ("given", "left"),
    [
        ("-enable-kvm -accel kvm -m 16", "-m 16"),
        ("-M accel=kvm -m 16", "-m 16"),
        ("--machine q35,accel=kvm,smm=off", "--machine q35,smm=off"),
        ("-machine append=a,,accel=1,smm=off", "-machine append=a,,accel=1,smm=off"),
        ("-machine append=a,,,accel=kvm", "-machine append=a,,"),
    ],
)
def test_only_the_accelerator_is_replaced(given, left):
    assert options.with_accel(given.split(), "tcg") == [*left.split(), "-accel", "tcg"]
