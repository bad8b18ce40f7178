# SPDX-License-Identifier: GPL-2.0-or-later
"""The VMs of the Python API; docs/python.md is its guide."""

import os
import shlex
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakSet

from qemu_lab import key, options, shell
from qemu_lab import store as stores
from qemu_lab.arch import choose
from qemu_lab.errors import CommandError, LabError, UsageError, add_note
from qemu_lab.machine import Machine, generation_id_args
from qemu_lab.qemu import Instance, without_none
from qemu_lab.qmp import TIMEOUT, Event
from qemu_lab.serial import Console
from qemu_lab.shell import Result
from qemu_lab.temporary import TemporaryStore

StrPath = str | os.PathLike[str]
Args = str | Sequence[StrPath]

_CONSOLE = "qemu-lab-console"
_SERIAL = ["-serial", f"chardev:{_CONSOLE}"]
_LISTED_AT_ONCE = 1000


@dataclass(frozen=True)
class Checkpoint:
    """`store` is an absolute path or a URL, or None for a checkpoint in a VM's memory."""

    store: str | None
    id: int
    _temporary: TemporaryStore | None = field(default=None, repr=False, compare=False)


def words(args: Args) -> list[str]:
    """QEMU's arguments.  One string is split as by a shell."""
    found = shlex.split(args) if isinstance(args, str) else [str(arg) for arg in args]
    if options.has(found, "-daemonize"):
        raise UsageError("A VM has to stay with its Python process; leave out -daemonize")
    return found


def _absolute(path: StrPath | None) -> str | None:
    return None if path is None else os.path.abspath(path)


def _locate(store: StrPath) -> str:
    where = stores.locate(os.fspath(store))
    options.require_utf8(where, "The store's path")
    return where


class VM(Instance):
    """A QEMU of ours, from boot() or load().  Any thread may use it.

    It is killed by close(), at the end of a `with` block, or when this process ends.
    """

    console: Console
    origin: Checkpoint | None  # the checkpoint that it was started from

    def __init__(
        self,
        arch: str,
        args: Sequence[str],
        *,
        timeout: float,
        key_file: str | None,
        store: str | None = None,
        origin: Checkpoint | None = None,
        backing_dir: str | None = None,
    ) -> None:
        super().__init__()
        self.origin = origin
        self._key_file = key_file
        self._backing_dir = backing_dir
        self._store = store
        self._latest = origin  # taken or loaded
        self.clones: WeakSet[VM] = WeakSet()
        self._shell_lock = threading.Lock()
        self._checkpoint_lock = threading.Lock()
        # Entered first, so that the stores go only once QEMU has ended.
        self._holds = self._cleanup.enter_context(ExitStack())
        self._held: set[TemporaryStore] = set()
        try:
            self._hold(origin._temporary if origin else None)
            self._launch(arch, args, timeout)
        except TimeoutError as error:
            self.__exit__(TimeoutError, error, None)
            raise
        except BaseException:
            self.close()
            raise

    def _hold(self, store: TemporaryStore | None) -> None:
        if store and store not in self._held:
            self._holds.enter_context(store.held())
            self._held.add(store)

    def _launch(self, arch: str, args: Sequence[str], timeout: float) -> None:
        log = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

        def read_stderr() -> str:
            size = os.fstat(log.fileno()).st_size
            return os.pread(log.fileno(), size, 0).decode(errors="replace")

        # We keep QEMU's end too, for a rollback to take back what the guest has not read.
        ours, self._guest_end = socket.socketpair()
        self._cleanup.enter_context(self._guest_end)
        self.console = Console(ours, self.check_alive, shell.readable)
        self._cleanup.callback(self.console.close)

        chardev = ["-chardev", f"socket,id={_CONSOLE},fd={self._guest_end.fileno()}"]
        self._start(
            arch,
            [*chardev, *options.headless(args), *args],
            read_stderr,
            [self._guest_end],
            signal.SIGKILL,
            timeout,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            # Or a Ctrl-C at Python's prompt would end every VM.
            start_new_session=True,
        )
        # QEMU answers only once the machine is complete, so a bad device or a failed load is
        # reported here and not by some later command.
        self.qmp("query-status")
        self.monitor.timeout = TIMEOUT

    def _execute(self, command: str, arguments: dict[str, object]) -> Any:
        with key.using(self._key_file):
            arguments = {**arguments, "key-secret": key.secret_id()}
        return self.monitor.execute(command, without_none(arguments))

    def run(self, command: str, *, check: bool = True, timeout: float = 60) -> Result:
        """Run a command in a new `sh`, through the shell that waits on the console.

        With `check`, a status other than 0 raises GuestError.
        """
        with self._shell_lock:
            try:
                return shell.run(self.console, command, check, timeout)
            except TimeoutError as error:
                with suppress(LabError, TimeoutError):
                    if (status := self.qmp("query-status")["status"]) != "running":
                        add_note(error, f"The guest is not running; its status is '{status}'")
                raise

    def wait_event(self, name: str, timeout: float = 60, **data: Any) -> Event:
        try:
            return super().wait_event(name, timeout, **data)
        except TimeoutError as error:
            add_note(error, self.console.describe())
            raise

    def wait(self, timeout: float | None = 60) -> int:
        try:
            return super().wait(timeout)
        except TimeoutError as error:
            add_note(error, self.console.describe())
            raise

    def _begin_checkpoints(self) -> None:
        if not self._store:
            temporary = TemporaryStore()
            self._hold(temporary)
            self._store = temporary.path
        self._execute("start-cp", {"store": self._store, "interval": 0})

    def checkpoint(self, label: str | None = None) -> Checkpoint:
        """Take a checkpoint, and return once it is durable.  The guest runs on."""
        with self._checkpoint_lock:
            since = self.monitor.position
            if not self.qmp("query-cp")["active"]:
                self._begin_checkpoints()
            id = self.monitor.execute("take-cp", without_none({"label": label}))["id"]

            def decides(event: Event) -> bool:
                name, data = event["event"], event.get("data", {})
                return bool(name == "CP_FAILED" or (name == "CP_COMPLETED" and data["id"] == id))

            outcome = self.monitor.watch(since, decides, f"checkpoint {id} to be written")
            if outcome["event"] == "CP_FAILED":
                raise CommandError("take-cp", outcome["data"]["error"])
            self._latest = self._in_current_store(id)
            return self._latest

    def _in_current_store(self, id: int) -> Checkpoint:
        store = self.qmp("query-cp").get("store")
        temporary = next((each for each in self._held if each.path == store), None)
        return Checkpoint(store, id, temporary)

    def _listed(self) -> Iterator[dict[str, Any]]:
        before: dict[str, int] = {}
        while page := self.qmp("query-cp-list", limit=_LISTED_AT_ONCE, **before):
            yield from page
            before = {"before": page[0]["id"]}

    def _find(self, name: Checkpoint | str | int) -> Checkpoint:
        """A label means one of the VM's own checkpoints, or else one beside its origin."""
        if isinstance(name, Checkpoint):
            return name
        origin, store = self.origin, self.qmp("query-cp").get("store", "")
        if not origin or not (store == origin.store or stores.is_url(store)):
            if origin and not isinstance(name, str):
                raise UsageError(
                    f"The id {name} could be of the VM's own store or of the one that it came "
                    "from; give a Checkpoint, such as `origin`, or a label"
                )
            for each in self._listed():
                if name in (each["id"], each.get("label")):
                    return self._in_current_store(each["id"])
        if not origin or not origin.store:
            raise LabError(f"The VM has no checkpoint {name!r}")
        with key.using(self._key_file):
            return replace(origin, id=stores.info(origin.store, name)["id"])

    def _drop_input(self) -> None:
        with suppress(BlockingIOError):
            while self._guest_end.recv(1 << 16, socket.MSG_DONTWAIT):
                pass

    def rollback(self, to: Checkpoint | str | int | None = None) -> None:
        """Go back to a checkpoint, by default the one last taken or loaded."""
        with self._checkpoint_lock:
            target = self._latest if to is None else self._find(to)
            if target is None:
                raise LabError("The VM has no checkpoint to go back to; call checkpoint() first")
            self._hold(target._temporary)
            load: dict[str, object] = {"store": target.store, "id": target.id}
            load["backing-dir"] = self._backing_dir
            if self.origin:
                load["disks"] = "scratch"

            # The guest stands still meanwhile, so that the console has a clean cut.
            status = self.qmp("query-status")["status"]
            self.qmp("stop")
            try:
                self._drop_input()
                self._execute("load-cp", load)
            except CommandError:
                if status == "running":
                    with suppress(CommandError):
                        self.qmp("cont")
                raise
            self.console.skip()
            if status not in ("paused", "prelaunch"):
                self.qmp("cont")
            self._latest = target

    def clone(self, checkpoint: Checkpoint | str | int | None = None, args: Args = ()) -> "VM":
        """Start another VM from a checkpoint, by default a new one.  It is as by load()."""
        clone = load(
            self.checkpoint() if checkpoint is None else self._find(checkpoint),
            args=args,
            backing_dir=self._backing_dir,
            key_file=self._key_file,
        )
        self.clones.add(clone)
        return clone


def boot(
    args: Args,
    *,
    arch: str | None = None,
    store: StrPath | None = None,
    key_file: StrPath | None = None,
    vmgenid: bool = True,
    timeout: float = TIMEOUT,
) -> VM:
    """Start QEMU with these arguments, and the console on the first serial port.

    `arch` is "x86_64", which is the default, "aarch64" or "riscv64".
    Its checkpoints go to `store`, or else to a temporary one, encrypted with the passphrase in
    `key_file`.  With `vmgenid`, the machine gets that device if it can have one, so that its clones
    draw different random numbers.  `timeout` is for QEMU to start, not the guest.
    """
    given = words(args)
    arch = choose(arch, given, "arch=")
    # A machine that loads a state must be just the one that saved it.
    if vmgenid and not options.has(given, "-load-cp", "-loadvm", "-incoming"):
        given += generation_id_args(arch, given)
    with key.using(_absolute(key_file)):
        return VM(
            arch,
            [*options.key_object(), *_SERIAL, *given],
            timeout=timeout,
            key_file=key.file(),
            store=None if store is None else _locate(store),
        )


def _names_accel(args: Sequence[str]) -> bool:
    return "accel" in options.machine(args) or options.has(args, "-accel", "-enable-kvm")


def load(
    store: StrPath | Checkpoint,
    checkpoint: str | int | None = None,
    args: Args = (),
    *,
    new_store: StrPath | None = None,
    backing_dir: StrPath | None = None,
    key_file: StrPath | None = None,
    timeout: float = TIMEOUT,
) -> VM:
    """Start a clone from a checkpoint: a label, an id, or else the store's newest.

    The machine is the one that the checkpoint describes, and `args` may give it back ends or an
    accelerator.  It shares the pages that it does not write with other clones, and its writes to
    disks are dropped at the end.  Its own checkpoints go to `new_store`, or to a temporary one.
    """
    given = words(args)
    with ExitStack() as stack:
        temporary = None
        if isinstance(store, Checkpoint):
            if checkpoint is not None:
                raise UsageError("Give a Checkpoint, or a store and a label or id, but not both")
            if store.store is None:
                raise UsageError("A checkpoint in a VM's memory cannot be cloned; use a store")
            if temporary := store._temporary:
                stack.enter_context(temporary.held())
            checkpoint, store = store.id, store.store
        where, backing_dir = _locate(store), _absolute(backing_dir)
        stack.enter_context(key.using(_absolute(key_file)))
        info = stores.info(where, checkpoint)

        # QEMU has read the placeholders by the time it answers.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="qemu-lab-")))
        serial = _SERIAL * Machine(info["machine"], scratch).has_serial
        machine = Machine(info["machine"], scratch, [*serial, *given], not backing_dir)
        accel = []
        if info["machine"]["accel"] == "kvm" and not _names_accel(given):
            accel = ["-accel", "kvm", "-accel", "tcg"]
        *loading, value = options.load_cp(where, info["id"], backing_dir, "scratch")
        return VM(
            machine.arch,
            [*accel, *machine.args("null"), *loading, f"{value},share-ram=on"],
            timeout=timeout,
            key_file=key.file(),
            store=None if new_store is None else _locate(new_store),
            origin=Checkpoint(where, info["id"], temporary),
            backing_dir=backing_dir,
        )
