# SPDX-License-Identifier: GPL-2.0-or-later
"""The programs that qemu-lab starts."""

import signal
import subprocess
import threading

import pytest

from qemu_lab import programs
from rig.wait import wait_until


def test_an_interrupt_during_the_start_lets_the_program_clean_up(tmp_path, monkeypatch):
    ready, popen = tmp_path / "ready", subprocess.Popen
    processes, raised = [], []

    def interrupted(*args, **kwargs):
        processes.append(popen(*args, **kwargs))
        wait_until(ready.exists, "the program")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        wait_until(lambda: raised, "the interrupt")
        return processes[0]

    def interrupt(*_):
        raised.append(True)
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess, "Popen", interrupted)
    script = "trap 'sleep 0.2; exit 7' TERM; : >\"$0\"; while :; do sleep 0.05; done"
    before = signal.signal(signal.SIGINT, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            programs.start(["sh", "-c", script, ready], signal.SIGTERM)
    finally:
        signal.signal(signal.SIGINT, before)
    assert processes[0].returncode == 7
