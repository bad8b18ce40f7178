# SPDX-License-Identifier: GPL-2.0-or-later
"""Linux with any of its kernel's modules, for devices that the usual guest has no driver for."""

import subprocess
from collections.abc import Iterable
from pathlib import Path

from rig import guests


def initrd_with(modules: Iterable[str], folder: Path) -> Path:
    """The usual initrd, in which `sh /drivers/MODULE` loads one of `modules`."""
    kernel = guests.built("kernel")
    version = (kernel / "version").read_text().strip()
    root = folder / "drivers"
    root.mkdir()
    for module in modules:
        modprobe = ["/sbin/modprobe", "--config", "/dev/null", "--dirname", str(kernel)]
        modprobe += ["--set-version", version, "--show-depends", module]
        lines = []
        for words in map(str.split, subprocess.check_output(modprobe, text=True).splitlines()):
            if words[0] == "insmod" and "x86/crypto" not in words[1]:
                name = Path(words[1]).name.partition(".")[0]
                file = root / f"{name}.ko"
                if not file.exists():
                    file.write_bytes(subprocess.check_output(["zstd", "-dcf", words[1]]))
                    # Checking type information and signatures is slow under TCG.
                    subprocess.run(["objcopy", "--remove-section=.BTF", file], check=True)
                loaded = f"/sys/module/{name.replace('-', '_')}"
                lines.append(f"[ -e {loaded} ] || insmod /drivers/{file.name}\n")
        (root / module).write_text("".join(lines))
    names = "\n".join(str(path.relative_to(folder)) for path in [root, *root.iterdir()])
    cpio = ["cpio", "--quiet", "-o", "-H", "newc"]
    archive = subprocess.check_output(cpio, input=names.encode(), cwd=folder)
    initrd = folder / "initrd.cpio"
    initrd.write_bytes((guests.built("linux") / "initrd.cpio").read_bytes() + archive)
    return initrd
