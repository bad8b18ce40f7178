# SPDX-License-Identifier: GPL-2.0-or-later
"""Fixtures that give each test a fresh VM from a checkpoint; see docs/python.md.

pytest loads this wherever the package is installed, so it imports and does nothing until a test
asks for a VM.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from qemu_lab.pool import Pool
    from qemu_lab.vm import VM

_MARKER = "qemu_vm(store, checkpoint=None, args=(), ...)"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_MARKER}: what the fixture qemu_vm loads")


@pytest.fixture(scope="session")
def _qemu_pool() -> Iterator[Pool]:
    """Under xdist, each worker has its own."""
    from qemu_lab.pool import Pool

    with closing(Pool()) as pool:
        yield pool


@pytest.fixture
def qemu_load(request: pytest.FixtureRequest, _qemu_pool: Pool) -> Iterator[Callable[..., VM]]:
    """Like qemu_lab.load(), but each VM lasts for this test, and comes by rollback if it can."""
    from qemu_lab.store import is_url

    def beside_test(path: Any) -> Any:
        if isinstance(path, str | os.PathLike) and not is_url(os.fspath(path)):
            return request.path.parent / path
        return path

    def report(vm: VM) -> None:
        """pytest shows it if the test has failed."""
        if vm.console.position:
            request.node.add_report_section("teardown", "guest console", vm.console.describe())

    def load(store: Any, *args: Any, **options: Any) -> VM:
        for name in options.keys() & {"new_store", "backing_dir", "key_file"}:
            options[name] = beside_test(options[name])
        vm = lent.enter_context(_qemu_pool.lend(beside_test(store), *args, **options))
        lent.callback(report, vm)
        return vm

    with ExitStack() as lent:
        yield load


@pytest.fixture
def qemu_vm(request: pytest.FixtureRequest, qemu_load: Callable[..., VM]) -> VM:
    """A fresh VM from the checkpoint that the test's marker qemu_vm names."""
    if not (marker := request.node.get_closest_marker("qemu_vm")):
        pytest.fail(f"Name this test's checkpoint with @pytest.mark.{_MARKER}", pytrace=False)
    return qemu_load(*marker.args, **marker.kwargs)
