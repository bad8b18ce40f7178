# SPDX-License-Identifier: GPL-2.0-or-later
"""Set-up: which packages each goal gets on each host, and the way to Debian's archive."""

import os
import re
import subprocess

import pytest

from rig.paths import ROOT

HOSTS = {
    "debian": "ID=debian",
    "ubuntu": "ID=ubuntu\nID_LIKE=debian",
    "mint": 'ID=linuxmint\nID_LIKE="ubuntu debian"',
    "fedora": "ID=fedora",
    "arch": "ID=arch",
    "rocky": 'ID="rocky"\nID_LIKE="rhel centos fedora"',
}


@pytest.fixture
def on(tmp_path):
    def run(host, *argv):
        (tmp_path / "os-release").write_text(HOSTS[host])
        env = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "MFLAGS"))}
        env["OS_RELEASE"] = str(tmp_path / "os-release")
        return subprocess.run(argv, cwd=ROOT, env=env, capture_output=True, text=True)

    return run


def packages(on, host, goal):
    """What make would install for that goal."""
    script = on(host, "make", "--dry-run", "MAKE=:", goal).stdout
    (groups,) = re.findall(r"^scripts/install-packages (.*)", script, re.M)
    return set(on(host, "scripts/install-packages", "--list", *groups.split()).stdout.split())


@pytest.mark.parametrize("host", ["debian", "ubuntu", "fedora"])
def test_only_the_tests_bring_servers_and_a_browser(on, host):
    demo, install, check = (packages(on, host, goal) for goal in ("demo", "install", "check"))
    assert "ninja-build" in demo and demo < install < check
    for word in "slurm", "nginx", "chromium":
        assert any(word in name for name in check) and not any(word in name for name in install)
    assert not any("aarch64" in name for name in demo)


def test_the_demo_builds_only_x86(on):
    script = on("debian", "make", "--dry-run", "demo").stdout
    assert set(re.findall(r"qemu-system-(\w+)", script)) == {"x86_64"}


def test_each_distribution_gets_its_own_names(on):
    assert {"glib2-devel", "debootstrap", "dpkg"} <= packages(on, "fedora", "demo")
    assert "debootstrap" in packages(on, "ubuntu", "demo") - packages(on, "debian", "demo")
    assert packages(on, "mint", "check") == packages(on, "ubuntu", "check")
    lines = (ROOT / "scripts/packages.txt").read_text().splitlines()
    assert {len(line.split()) for line in lines if line and line[0] not in "#["} == {3}


@pytest.mark.parametrize("host", ["arch", "rocky"])
def test_elsewhere_it_stops_before_the_build_and_lists_what_is_needed(on, host):
    done = on(host, "make", "MAKE=echo building", "demo")
    assert done.returncode and "building" not in done.stdout
    assert "libglib2.0-dev" in done.stderr and "SETUP=no" in done.stderr
    assert "install-packages" not in on(host, "make", "--dry-run", "SETUP=no", "demo").stdout
