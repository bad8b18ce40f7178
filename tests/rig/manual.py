# SPDX-License-Identifier: GPL-2.0-or-later
"""Typing the commands of a page of the manual."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from rig import disks, guests, lab
from rig.paths import BUILD, ROOT
from rig.place import Place
from rig.vm import VM

MACHINE = "-m 1024 -drive file=disk.qcow2"
_COMMAND = re.compile(
    r"^    (?:\$ )?(?:build/)?(\(qemu\) .*|printf .*|qemu-(?:cp|lab|system-x86_64) .*)", re.M
)


def commands(page: str) -> list[str]:
    text = (ROOT / page).read_text().replace("\\\n", "").replace("SAME-OPTIONS", MACHINE)
    return _COMMAND.findall(text.replace("-accel kvm", f"-accel {lab.best_accel()}"))


def make_disk(image: Path, name: str) -> None:
    """A guest that is "brief" or runs "long"."""
    disks.qemu_img("convert", "-O", "qcow2", guests.built("sector") / f"{name}.raw", image)


def type_in(
    lines: Sequence[str], folder: Path, programs: Path = BUILD, wrapper: Sequence[str] = ()
) -> str:
    """All must succeed.  A QEMU lasts until the next program starts.  Returns their output."""
    output = ""
    env = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
    with ExitStack() as running:
        vm = None
        for line in lines:
            if not line.startswith("(qemu)"):
                running.close()
                vm = None
                make_disk(folder / "disk.qcow2", "long" if "qemu-system" in line else "brief")
                (folder / "disk.qcow2").chmod(0o666)
            if line.startswith("qemu-system"):
                name, *args = shlex.split(line.replace("-monitor stdio", ""))
                vm = VM(args, place=Place(folder), program=[programs / name], wrapper=wrapper)
                running.enter_context(vm)
                running.callback(vm.quit)
            elif line.startswith("(qemu)"):
                assert vm, f"No QEMU runs for {line}"
                answer = vm.hmp(line.removeprefix("(qemu) "))
                assert not re.search("Error|unknown command|Try ", answer), f"{line}: {answer}"
                output += answer
            else:
                argv = [*wrapper, "sh", "-c", line]
                done = subprocess.run(
                    argv,
                    cwd=folder,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                )
                assert not done.returncode, f"{line}: {done.stdout}{done.stderr}"
                output += done.stdout
    return output


def follow(page: str, folder: Path, programs: Path, wrapper: Sequence[str]) -> str:
    """Runs the page's blocks of shell commands as one script, and returns its output."""
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    env = os.environ | {"PATH": f"{programs}:{os.defpath}"}
    argv = [*wrapper, "sh", "-ec", "".join(blocks)]
    done = subprocess.run(
        argv, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout
