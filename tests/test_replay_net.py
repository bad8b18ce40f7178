# SPDX-License-Identifier: GPL-2.0-or-later
"""The network of a VM that is being recorded."""

import socket
import struct

import pytest

from rig.bare import Workload
from rig.host import free_port
from rig.oracle import advance
from rig.qmp import CommandError
from rig.vm import VM

FRAME = struct.pack("!I", 1500) + b"\xff" * 1500


def recorded_args(number):
    return [
        *Workload(mib=2, pages=50).args("tcg"),
        *("-icount", "shift=0,rr=record", "-device", "virtio-net-pci,netdev=net,romfile="),
        *(
            "-netdev",
            f"socket,id=net,listen=127.0.0.1:{number}",
        ),
    ]


def test_a_netdev_that_the_log_refers_to_stays():
    with VM(recorded_args(free_port())) as vm:
        with pytest.raises(CommandError, match="'net' cannot be deleted"):
            vm.qmp("netdev_del", id="net")
        advance(vm)


@pytest.mark.measures_memory
def test_packets_do_not_pile_up_while_it_is_stopped():
    number = free_port()
    with VM(recorded_args(number)) as vm:
        advance(vm)
        vm.qmp("stop")
        before = vm.memory_mib()
        with socket.create_connection(("127.0.0.1", number), 60) as wire:
            wire.sendall(FRAME * 60_000)
        assert vm.memory_mib() < before + 20
        vm.qmp("cont")
        advance(vm)
