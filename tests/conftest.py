# SPDX-License-Identifier: GPL-2.0-or-later
"""Fixtures that most tests use."""

import subprocess

import pytest

from rig import lab
from rig.nginx import Nginx
from rig.oracle import needs_kvm
from rig.served import Recording
from rig.vm import VM


@pytest.fixture(params=["tcg", pytest.param("kvm", marks=needs_kvm)])
def accel(request):
    return request.param


@pytest.fixture(scope="session", autouse=True)
def state_home(tmp_path_factory):
    """Keys, overlays and booted guests stay out of the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def store(tmp_path):
    """The path of a store that does not exist yet."""
    return tmp_path / "run.cp"


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "small"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16M", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("no permission to mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def http_cache(tmp_path, monkeypatch):
    """The folder of an empty cache.  The user's settings for HTTP are set aside."""
    for name in ("QEMU_CP_CACHE_SIZE", "QEMU_CP_HTTP_TIMEOUT", "CURL_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    monkeypatch.setenv("QEMU_CP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def nginx(tmp_path, http_cache):
    """A web server for the test's folder."""
    with Nginx(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def first_recording(tmp_path_factory):
    recording = Recording.new(tmp_path_factory.mktemp("recording"))
    with VM(recording.args) as vm:
        for _ in range(3):
            recording.step(vm)
        vm.quit()
    return recording


@pytest.fixture
def recording(first_recording, tmp_path):
    """Checkpoints 0 to 2 of a VM with a disk, in the test's folder."""
    return first_recording.copy_to(tmp_path)


@pytest.fixture(scope="session")
def timeless(tmp_path_factory):
    """Checkpoints 0 to 6 of a guest that does the same every time.  Not to be changed."""
    return lab.record_bare(tmp_path_factory.mktemp("timeless") / "run.cp")


@pytest.fixture(scope="session")
def serial(timeless, tmp_path_factory):
    """The folder of one simulation of all that."""
    out = tmp_path_factory.mktemp("serial")
    lab.simulate(timeless, out, "--checkpoints", "0,6", "--plugin", "insn", "--plugin", "bbv")
    return out


@pytest.fixture
def out(tmp_path):
    """The path for a simulation's folder."""
    return tmp_path / "out"


def pytest_unconfigure(config):
    """End the output with one plain line, for scripts."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter and not hasattr(config, "workerinput"):
        passed, failed, errors = (
            len(reporter.stats.get(kind, [])) for kind in ("passed", "failed", "error")
        )
        reporter.write_line(f"{passed} passed, {failed + errors} failed")
