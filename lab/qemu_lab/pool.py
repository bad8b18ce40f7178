# SPDX-License-Identifier: GPL-2.0-or-later
"""Clones that are used again, by a rollback, in place of starting a QEMU for each use."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from qemu_lab import vm as api
from qemu_lab.errors import LabError
from qemu_lab.qmp import TIMEOUT

_IDLE_MAX = 4
_STOP_SECONDS = 10
# The commands whose effects a rollback undoes.  Any other may have changed a back end or a setting.
_UNDONE = re.compile(
    r"query-.*|info|qom-(get|list)|xp?(/.*)?|p?memsave|screendump|stop|cont|load-cp"
    r"|system_(reset|powerdown)|send-?key|input-send-event|inject-nmi"
)


@dataclass
class _Clone:
    request: object  # the arguments of load()
    vm: api.VM
    runs: bool  # from the start, as it does without -S


def _put_aside(vm: api.VM) -> bool:
    """Stop it, so that it takes no CPU.  False if it is not fit for another use."""
    vm.monitor.timeout = _STOP_SECONDS
    with suppress(LabError, TimeoutError):
        if all(map(_UNDONE.fullmatch, vm.monitor.used)):
            vm.qmp("stop")
            return True
    return False


def _renew(clone: _Clone) -> bool:
    """False if it takes a new QEMU, which will also tell best what is wrong."""
    vm = clone.vm
    vm.monitor.timeout = TIMEOUT
    with suppress(LabError, TimeoutError):
        vm.qmp("stop")
        vm.rollback(vm.origin)
        vm.console.forget()
        vm.monitor.forget()
        if clone.runs:
            vm.qmp("cont")
        return True
    return False


class Pool:
    def __init__(self) -> None:
        self._idle: list[_Clone] = []  # the last used is last

    def _take(self, request: object) -> _Clone | None:
        for clone in [each for each in self._idle if each.request == request]:
            self._idle.remove(clone)
            with ExitStack() as unless_renewed:
                unless_renewed.enter_context(clone.vm)
                if _renew(clone):
                    unless_renewed.pop_all()
                    return clone
        return None

    @contextmanager
    def lend(self, *args: Any, **options: Any) -> Iterator[api.VM]:
        """A VM that is as if load() had just started it.  Its clones end with the block."""
        request = args, options
        if not (clone := self._take(request)):
            vm = api.load(*args, **options)
            clone = _Clone(request, vm, vm.qmp("query-status")["running"])
        try:
            yield clone.vm
        finally:
            _close_clones(clone.vm)
            if _put_aside(clone.vm):
                self._idle.append(clone)
            else:
                clone.vm.close()
            if len(self._idle) > _IDLE_MAX:
                self._idle.pop(0).vm.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().vm.close()


def _close_clones(vm: api.VM) -> None:
    for clone in list(vm.clones):
        _close_clones(clone)
        clone.close()
