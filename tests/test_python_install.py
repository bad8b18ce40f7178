# SPDX-License-Identifier: GPL-2.0-or-later
"""What pip installs of qemu_lab works by itself, and finds our QEMU."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rig import guide
from rig.paths import PROGRAMS, QEMU, QEMU_CP, ROOT

pytestmark = pytest.mark.xdist_group("python-install")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """From a git URL, of a repository with the files as they are now."""
    repository, site = tmp_path_factory.mktemp("repository"), tmp_path_factory.mktemp("site")
    for name in "pyproject.toml", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, repository)
    shutil.copytree(ROOT / "lab", repository / "lab")
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in "init -q", "add .", "commit -q -m all":
        subprocess.run([*git, *words.split()], check=True)
    options = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", f"--target={site}"
    guide.python(site, "-m", "pip", "install", *options, f"git+{repository.as_uri()}")
    return site


def which_qemu(site, **env):
    script = """if True:
        import os, qemu_lab.programs
        assert qemu_lab.__file__.startswith(os.getcwd())
        qemu_lab.programs._INSTALLED = None
        with qemu_lab.boot("-machine none") as vm:
            print(os.readlink(f"/proc/{vm.pid}/exe"))"""
    env = {"ASAN_OPTIONS": "detect_leaks=0", "PATH": "/nowhere", **env}
    argv = [sys.executable, "-c", script]
    done = subprocess.run(argv, cwd=site, env=env, capture_output=True, text=True)
    return (done.stdout + done.stderr).splitlines()[-1]


def test_the_package_is_whole(site):
    def files(folder):
        return {path.relative_to(folder) for path in folder.glob("qemu_lab/**/*.py")}

    assert files(site) == files(ROOT / "lab")
    assert (site / "qemu_lab/py.typed").exists()
    assert "pytest_plugin" in next(site.glob("*.dist-info/entry_points.txt")).read_text()


def test_it_finds_qemu_or_says_how(site, tmp_path):
    assert "in PATH or in QEMU_CP_PROGRAMS" in which_qemu(site)
    assert "qemu-cp is not there" in which_qemu(site, QEMU_CP_PROGRAMS=str(tmp_path))
    # As in /usr/bin, beside the distribution's QEMU
    (tmp_path / QEMU_CP.name).symlink_to(QEMU_CP)
    (tmp_path / QEMU.name).symlink_to("/bin/false")
    for env in {"QEMU_CP_PROGRAMS": PROGRAMS}, {"PATH": PROGRAMS}, {"PATH": tmp_path}:
        assert Path(which_qemu(site, **env)) == QEMU.resolve()
