# SPDX-License-Identifier: GPL-2.0-or-later
"""Build guests on demand and cache them under build/guests/."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from qemu_lab.arch import ARM, RISCV, X86
from rig.paths import BUILD, GUEST_SOURCES, ROOT

CACHE = BUILD / "guests"

# Each guest is a folder with a `build` script, which runs in an empty output
# folder and is given the outputs of the guests listed here.
NEEDS: dict[str, list[str]] = {
    "bare": [],
    "buggy": [],
    "kernel": [],
    "linux": ["kernel"],
    "disk": [],
    "firmware": [],
    "group": ["linux"],
    "hostile": ["linux"],
    "insns": ["linux", "scanner"],
    "mapper": ["linux"],
    "paged": [],
    "port": ["kernel", "linux"],
    "probe": [],
    "racer": ["linux"],
    "scanner": [],
    "sector": [],
    "ticks": [],
    "uefi": [],
    "virt": ["kernel", "linux"],
}
# These are built for the other architectures, whose name the script finds in $ARCH.
_VIRT = ["kernel", "linux", "uefi", "virt"]
EVERY = [(name, X86) for name in NEEDS if name not in ("uefi", "virt")]
CROSS = [arch for arch in (ARM, RISCV) if shutil.which(f"{arch}-linux-gnu-gcc")]
EVERY += [(name, arch) for arch in CROSS for name in _VIRT]
_MORE_SOURCES = {
    "kernel": [ROOT / "scripts/fetch-kernel", ROOT / "scripts/debian"],
    "virt": [*sorted((ROOT / "guest").rglob("*.[ch]")), *sorted(GUEST_SOURCES.glob("port/*.c"))],
    "port": sorted((ROOT / "guest").rglob("*.[ch]")),
    "scanner": sorted((ROOT / "target/i386/native").glob("*.[ch]")),
}


def _digest(name: str) -> str:
    digest = hashlib.sha256()
    for source in sorted((GUEST_SOURCES / name).iterdir()) + _MORE_SOURCES.get(name, []):
        digest.update(source.name.encode() + b"\0" + source.read_bytes())
    for need in NEEDS[name]:
        digest.update(_digest(need).encode())
    return digest.hexdigest()


def built(name: str, arch: str = X86) -> Path:
    """Return the folder of a built guest, building it if its sources changed."""
    inputs = [built(need, arch) for need in NEEDS[name]]
    folder = CACHE / (name if arch == X86 else f"{name}-{arch}")
    stamp = folder / "sources.sha256"
    digest = _digest(name)
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_text() == digest:
            return folder
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        result = subprocess.run(
            [GUEST_SOURCES / name / "build", *inputs],
            cwd=folder,
            # Debian keeps mke2fs and depmod off an ordinary user's path.
            env=os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin", "ARCH": arch},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if result.returncode:
            raise RuntimeError(f"Cannot build the guest '{folder.name}':\n{result.stdout}")
        stamp.write_text(digest)
    return folder
