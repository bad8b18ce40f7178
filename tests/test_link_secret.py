# SPDX-License-Identifier: GPL-2.0-or-later
"""Only the peer gets to use a link."""

import os
import secrets
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from rig import group, lab
from rig.bare import Workload
from rig.link import End, frame, read, record
from rig.qmp import CommandError
from rig.wait import wait_until

LOOPBACK = {"type": "inet", "host": "127.0.0.1", "port": "0"}
NOBODY = 65534


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def add_key(vm, id, endpoint, folder):
    if not folder.exists():
        folder.mkdir()
        (folder / "keys.psk").write_text(f"qemu:{secrets.token_hex(32)}\n")
    vm.qmp("object-add", qom_type="tls-creds-psk", id=id, endpoint=endpoint, dir=str(folder))


def call(end, port, creds="key"):
    end.vm.qmp("connect-cp-link", id="link1", address=LOOPBACK | {"port": port}, tls_creds=creds)


@pytest.fixture
def ends(stack, tmp_path):
    """One that listens, one that has its key, and the port."""
    a, b = End(stack), End(stack)
    add_key(a.vm, "key", "server", tmp_path / "key")
    add_key(b.vm, "key", "client", tmp_path / "key")
    bound = a.vm.qmp("connect-cp-link", id="link1", address=LOOPBACK, listen=True, tls_creds="key")
    return a, b, bound["port"]


def test_tcp_needs_a_key(stack):
    vm = End(stack).vm
    server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    taken = LOOPBACK | {"port": str(server.getsockname()[1])}
    for args in {"address": LOOPBACK, "listen": True}, {"address": taken}:
        with pytest.raises(CommandError, match="give both ends tls-creds"):
            vm.qmp("connect-cp-link", id="link1", **args)
    vm.qmp("object-add", qom_type="tls-creds-anon", id="anon", endpoint="client")
    with pytest.raises(CommandError, match="no tls-creds-psk object with the id 'anon'"):
        vm.qmp("connect-cp-link", id="link1", address=taken, tls_creds="anon")
    assert group.counts(vm)["peers"] == 0


def test_those_who_call_first_without_the_key_get_nothing(ends, stack, tmp_path):
    a, b, port = ends
    a.send(frame(1))
    callers = [
        stack.enter_context(socket.create_connection(("127.0.0.1", int(port)), 60))
        for _ in range(200)
    ]
    callers[-1].sendall(record(0, frame(666)))
    add_key(b.vm, "other", "client", tmp_path / "other")
    with pytest.raises(CommandError, match="both ends need the same"):
        call(b, port, "other")

    call(b, port)
    b.send(frame(2))
    assert (read(b.nic), read(a.nic)) == (frame(1), frame(2))
    assert group.counts(a.vm)["received"] == group.counts(b.vm)["peers"] == 1
    for caller in callers:
        with suppress(ConnectionResetError):
            assert caller.recv(1) == b""


def test_frames_of_any_size_cross_whole_and_unreadable(ends, stack):
    a, b, port = ends
    relay, seen = stack.enter_context(socket.create_server(("127.0.0.1", 0))), []
    (flowing := threading.Event()).set()

    def forward(source, sink):
        with suppress(OSError):
            while flowing.wait() and (data := source.recv(10_000)):
                seen.append(data)
                sink.sendall(data)

    def serve():
        with relay.accept()[0] as near, socket.create_connection(("127.0.0.1", int(port))) as far:
            threading.Thread(target=forward, args=(far, near), daemon=True).start()
            forward(near, far)

    threading.Thread(target=serve, daemon=True).start()
    call(b, str(relay.getsockname()[1]))
    frames = [frame(n, 0).ljust(n, b"s") for n in (60, 1514, 16372, 16373, 65536)]
    for sender, receiver in (a, b), (b, a):
        for data in frames:
            sender.send(data)
            assert read(receiver.nic) == data

    # More than the sockets hold, so that writes block in the middle of a TLS record.
    a.vm.qmp("stop")
    flowing.clear()
    for data in frames * 150:
        b.send(data)
    b.wait_count("sent", 755)
    flowing.set()
    assert a.wait_count("queued", 750)["malformed"] == 0
    assert sum(map(len, seen)) > 15e6 and b"s" * 16 not in b"".join(seen)


def test_a_link_may_be_deleted_while_callers_wait(ends):
    a, b, port = ends
    a.vm.qmp("netdev_add", type="cp-link", id="spare")
    bound = a.vm.qmp("connect-cp-link", id="spare", address=LOOPBACK, listen=True, tls_creds="key")
    with socket.create_connection(("127.0.0.1", int(bound["port"])), 60) as caller:
        call(b, port)
        a.vm.qmp("netdev_del", id="spare")
        with suppress(ConnectionResetError):
            assert caller.recv(1) == b""
    b.send(frame(1))
    assert read(a.nic) == frame(1)


@pytest.mark.skipif(os.geteuid() != 0, reason="no permission to be another user")
def test_a_unix_socket_takes_no_other_user(stack):
    a, b, address = End(stack), End(stack), group.new_address()
    a.vm.qmp("connect-cp-link", id="link1", address=address, listen=True)
    script = (
        f"import os, socket; os.setuid({NOBODY}); s = socket.socket(socket.AF_UNIX); "
        f"s.connect('\\0{address['path']}'); print(len(s.recv(99)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"0\n"
    b.vm.qmp("connect-cp-link", id="link1", address=address)
    b.send(frame(1))
    assert read(a.nic) == frame(1)


def test_each_run_has_a_secret_that_only_its_user_can_read(tmp_path, store):
    vms = dict.fromkeys("abc", Workload(mib=1, pages=10).args("tcg"))
    more = {"a": 'address = "127.0.0.1"', "b": 'shell = "sh -c"\naddress = "127.0.0.1"'}
    more["c"] = 'shell = "sh -c"'
    found = []
    for verb in "run", "load":
        with group.started(tmp_path, vms, group.link(vms), verb, store, more=more) as running:
            lab.run("group", "take", store)
            files = []
            for name, vm in running.vms.items():
                creds = f"/objects/qemu-lab-{'client' if name == 'c' else 'server'}"
                folder = vm.qmp("qom-get", path=creds, property="dir").replace("self", str(vm.pid))
                files.append(Path(folder, "keys.psk").resolve())
                assert group.counts(vm)["peers"] == 2
            (line,) = {file.read_text() for file in files}
            found.append(secret := line.strip().partition(":")[2].encode())
            assert not any(p.stat().st_mode & 0o077 for f in files for p in (f, f.parent))
            for vm in running.vms.values():
                for shown in "cmdline", "environ":
                    assert secret not in Path(f"/proc/{vm.pid}/{shown}").read_bytes()
            running.stop()
        wait_until(lambda files=files: not any(f.parent.exists() for f in files), "keys to go")
    assert found[0] != found[1] and len(found[0]) == 64
