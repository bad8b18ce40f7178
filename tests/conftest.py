# SPDX-License-Identifier: GPL-2.0-or-later
"""Fixtures that most tests use."""

import pytest

from rig.host import has_kvm

needs_kvm = pytest.mark.skipif(not has_kvm(), reason="no access to /dev/kvm")


@pytest.fixture(params=["tcg", pytest.param("kvm", marks=needs_kvm)])
def accel(request):
    return request.param


@pytest.fixture
def store(tmp_path):
    """The path of a store that does not exist yet."""
    return tmp_path / "run.cp"
