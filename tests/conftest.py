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


def pytest_unconfigure(config):
    """End the output with one plain line, for scripts."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter and not hasattr(config, "workerinput"):
        passed, failed, errors, skipped = (
            len(reporter.stats.get(kind, [])) for kind in ("passed", "failed", "error", "skipped")
        )
        line = f"{passed} passed, {failed + errors} failed"
        reporter.write_line(f"{line}, {skipped} skipped" if skipped else line)
