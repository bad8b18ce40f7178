# SPDX-License-Identifier: GPL-2.0-or-later
"""What `make install` and `make deb` give works by itself."""

import lzma
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from rig import manual, virt
from rig.paths import ROOT
from rig.slurm import can_unshare

pytestmark = pytest.mark.xdist_group("install")


@pytest.fixture(autouse=True)
def own_programs(monkeypatch):
    """`make check-asan` names others, which are in the checkout."""
    monkeypatch.delenv("QEMU_CP_PROGRAMS", raising=False)


@pytest.fixture(scope="module")
def unpacked():
    """Not in pytest's folder, which only its owner may enter."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        package = subprocess.check_output([ROOT / "packaging/deb", folder], text=True).strip()
        subprocess.run(["dpkg-deb", "--raw-extract", package, folder / "root"], check=True)
        yield folder / "root"


@pytest.fixture(scope="module")
def prefix(unpacked):
    return (unpacked / "opt/qemu-cp").rename(unpacked.parent / "moved, é")


def test_the_package_stays_clear_of_the_distribution_s_qemu(unpacked):
    names = {path.name for path in (unpacked / "usr").rglob("*") if path.is_symlink()}
    assert names == {"qemu-cp", "qemu-cp.1", "qemu-lab", "qemu-lab.1"}
    control = (unpacked / "DEBIAN/control").read_text()
    assert "libcapstone" in control and "libslirp" in control


@pytest.mark.skipif(not can_unshare(), reason="no permission to make a mount namespace")
def test_the_readme_works_without_the_checkout_or_the_host_s_firmware(prefix):
    hide = 'for d in "$0" /usr/share/qemu /usr/share/seabios /usr/lib/ipxe; do '
    hide += '[ ! -d "$d" ] || mount -t tmpfs none "$d" || exit; done; exec "$@"'
    (work := prefix.parent / "work").mkdir()
    wrapper = ["unshare", "--mount", "sh", "-c", hide, str(ROOT)]
    output = manual.type_in(manual.commands("README.md"), work, prefix / "bin", wrapper)
    assert "Loaded checkpoint" in output and "l1d" in (work / "report.html").read_text()


def test_a_user_who_is_not_root_can_simulate(prefix):
    (work := prefix.parent / "user").mkdir()
    work.chmod(0o777)
    user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] * (os.getuid() == 0)
    lines = [line for line in manual.commands("README.md") if line.startswith("qemu-lab")]
    lines = [line.replace("-accel kvm", "-accel tcg") for line in lines]
    manual.type_in(lines, work, prefix / "bin", [*user, "env", f"HOME={work}"])
    assert "l1d" in (work / "report.html").read_text()


def test_a_user_who_is_not_root_can_follow_the_guide_to_measuring(prefix):
    (work := prefix.parent / "researcher").mkdir()
    work.chmod(0o777)
    user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] * (os.getuid() == 0)
    wrapper = [*user, "env", "-u", "XDG_CACHE_HOME", f"HOME={work}"]
    output = manual.follow("docs/measure.md", work, prefix / "bin", wrapper)
    assert "SimPoint's estimates" in output
    assert "l1d-misses" in (work / "sim/report.html").read_text()
    original = (work / "FILE").read_bytes()
    assert lzma.decompress((work / "xz/files/FILE.xz").read_bytes()) == original
    assert not (work / "FILE.xz").exists()
    assert len(list(work.glob(".cache/qemu-lab/*"))) == 1


@virt.needed
def test_a_user_who_is_not_root_can_measure_on_arm_and_risc_v(prefix):
    (work := prefix.parent / "architect").mkdir()
    work.chmod(0o777)
    user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] * (os.getuid() == 0)
    wrapper = [*user, "env", "-u", "XDG_CACHE_HOME", f"HOME={work}"]
    manual.follow("docs/arm-riscv.md", work, prefix / "bin", wrapper)
    assert "aarch64" in (work / "loop-on-arm/report.html").read_text()
    subprocess.run(
        ["riscv64-linux-gnu-gcc", "-static", "-o", "other", "loop.c"], cwd=work, check=True
    )
    manual.type_in(["qemu-lab measure --out risc-v -- ./other"], work, prefix / "bin", wrapper)
    assert "riscv64" in (work / "risc-v/report.html").read_text()


@pytest.mark.parametrize("tool", ["qemu-cp", "qemu-lab"])
def test_a_tool_tells_its_version(prefix, tool):
    said = subprocess.check_output([prefix / "bin" / tool, "--version"], text=True)
    assert re.fullmatch(rf"{tool} version [\d.]+\n", said)


def test_qemu_nbd_has_the_block_driver(prefix, tmp_path):
    argv = [prefix / "bin/qemu-nbd", "-r", f"--socket={tmp_path}/s", "--image-opts"]
    argv += [f"driver=checkpoint,store={tmp_path}"]
    assert "not a checkpoint store" in subprocess.run(argv, capture_output=True, text=True).stderr


def test_a_program_links_with_the_guest_library(prefix, tmp_path):
    source = "#include <qemucp.h>\nint main(void) { return qemucp_checkpoint(0) == -1 ? 7 : 0; }"
    command = ["cc", "-static", "-xc", "-", "-o", tmp_path / "program", "-lqemucp"]
    command += ["-I", prefix / "include", "-L", prefix / "lib"]
    subprocess.run(command, input=source, text=True, check=True)
    assert subprocess.run([tmp_path / "program"]).returncode == 7


@pytest.mark.parametrize(
    ("tool", "words"),
    [
        ("qemu-cp", ["--keep-labelled", "--standalone"]),
        ("qemu-lab", ["--simpoints", "group take", "--risk"]),
        ("qemu-cp-guest", ["heartbeat MS"]),
    ],
)
def test_a_man_page_has_every_command(prefix, tool, words):
    argv = [shutil.which("man"), "--warnings", "-l", prefix / f"share/man/man1/{tool}.1"]
    shown = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert not shown.stderr and all(word in shown.stdout for word in words)


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("qemu-cp ", "list info stats verify diff export prune copy"),
        ("qemu-cp --json prune run.cp --keep-l", "--keep-labelled --keep-last"),
        ("qemu-cp list r", ""),
        ("qemu-lab s", "simulate"),
        ("qemu-lab group ", "run load take stop link"),
        ("qemu-lab group load --b", "--backing-dir"),
        ("qemu-lab record run.cp -- -", ""),
    ],
)
def test_completion(prefix, line, offers):
    script = 'source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); '
    script += '_qemu_cp_complete "$1" "${!#}"; echo "${COMPREPLY[*]}"'
    tool, *words = line.split(" ")
    argv = ["bash", "-c", script, prefix / "share/bash-completion/completions" / tool]
    assert (
        subprocess.check_output([*argv, prefix / "bin" / tool, *words], text=True).strip() == offers
    )
