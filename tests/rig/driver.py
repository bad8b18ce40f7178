# SPDX-License-Identifier: GPL-2.0-or-later
"""Opening a checkpoint's disk with the block driver."""

import json
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rig.disks import qemu_img
from rig.paths import BUILD, QEMU_IMG
from rig.wait import wait_until

QEMU_NBD = BUILD / "qemu-nbd"


def options(store: str | Path, **more: object) -> dict[str, str]:
    pairs = {"driver": "checkpoint", "store": store} | more
    return {key.replace("_", "-"): str(value) for key, value in pairs.items()}


def name(store: str | Path, **more: object) -> str:
    return f"json:{json.dumps(options(store, **more))}"


def query(*args: str | Path) -> Any:
    """What a command of qemu-img prints as JSON."""
    return json.loads(subprocess.check_output([QEMU_IMG, *args, "--output=json"]))


def refusal(*args: str | Path, wrapper: Iterable[str] = ()) -> str:
    """The error of a command of qemu-img."""
    done = subprocess.run([*wrapper, QEMU_IMG, *args], capture_output=True, text=True)
    assert done.returncode > 0, done
    return done.stderr


def assert_shows(image: str | Path, raw: Path, *args: str) -> None:
    out = raw.with_suffix(".shown")
    qemu_img("convert", *args, "-O", "raw", image, out)
    assert out.read_bytes() == raw.read_bytes()


@contextmanager
def served(image: str, *args: str, wrapper: Iterable[str] = ()) -> Iterator[tuple[str, int]]:
    """Runs qemu-nbd, and gives its URL and its pid."""
    with TemporaryDirectory() as folder:
        socket, ready = Path(folder, "socket"), Path(folder, "pid")
        argv = [*wrapper, str(QEMU_NBD), "-t", f"--socket={socket}", f"--pid-file={ready}"]
        with subprocess.Popen([*argv, *args, image]) as server:
            try:
                wait_until(lambda: ready.exists() or server.poll() is not None, "qemu-nbd")
                assert server.poll() is None
                yield f"nbd+unix:///?socket={socket}", server.pid
            finally:
                server.terminate()
