# SPDX-License-Identifier: GPL-2.0-or-later
"""`make soak`: Linux under load and checkpoints, while all that a user may do is done at random."""

import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from qemu_lab.errors import add_note
from rig import disks, guests, oracle, tool
from rig.host import kvm_boots_linux
from rig.linux import Linux, create_job_disk, linux_args
from rig.nginx import Nginx
from rig.paths import BUILD
from rig.vm import VM
from rig.wait import wait_until

INTERVAL_MS = 100
KEEP = 30
LABELS = ("a", "b", "c")
# A load breaks connections to the outside, so only a whole download is judged.
DOWNLOAD = """while true; do
    timeout 5 wget -qO /tmp/got http://10.0.2.2:{port}/noise 2>/dev/null || continue
    sha256sum /tmp/got | grep -q {digest} && echo '<downloaded>' || echo '<wrong>'
done >/dev/ttyS0"""
COMPILE = """while true; do
    [ "$(/job 1 2>/dev/null)" = {checksum} ] && echo '<compiled>' || echo '<wrong>'
done >/dev/ttyS0"""


@dataclass
class Known:
    state: dict[str, str]
    disk: Path


class Soak:
    def __init__(self, folder: Path, nginx: Nginx, seed: int) -> None:
        self.folder, self.store = folder, folder / "run.cp"
        self.rng = random.Random(seed)
        self.known: dict[str, Known] = {}
        self.counts: Counter[str] = Counter()
        (folder / "noise").write_bytes(self.rng.randbytes(1 << 20))
        self.download = DOWNLOAD.format(port=nginx.port, digest=disks.digest(folder / "noise"))

        self.vm = self.new_vm(create_job_disk(folder / "disk.qcow2"))
        guest = Linux(self.vm)
        guest.wait_boot()
        guest.start_job(1)
        self.compile = COMPILE.format(checksum=guest.job_checksum())
        self.start_work()
        self.start()

    def new_vm(self, disk: Path, *more: str) -> VM:
        args = linux_args("kvm" if kvm_boots_linux() else "tcg", ram=384, cpus=2)
        return VM([*args, *disks.drive(disk), *more])

    @property
    def drive(self) -> disks.Drive:
        return disks.Drive(self.vm, self.folder)

    def start(self) -> None:
        self.vm.qmp("start-cp", store=str(self.store), interval=INTERVAL_MS, keep=KEEP)

    def start_work(self) -> None:
        Linux(self.vm).start_on_disk(self.compile)
        Linux(self.vm).start(self.download, "net")

    def check(self) -> None:
        self.vm.check_alive()
        assert "<wrong>" not in self.vm.console.text(), "the guest has got a wrong result"
        assert not self.vm.events("CP_FAILED"), self.vm.events("CP_FAILED")
        Linux(self.vm).run("! dmesg | grep -E 'BUG:|Oops|EXT4-fs error|I/O error|segfault'", 300)

    def retire(self) -> None:
        for what in "<compiled>", "<downloaded>", "<wrong>":
            self.counts[what.strip("<>")] += self.vm.console.text().count(what)
        self.counts["checkpoints"] += len(oracle.history(self.vm))
        self.vm.quit()
        self.vm.close()

    def assert_is(self, known: Known) -> None:
        oracle.assert_state(self.vm, known.state, back_ends=False)
        self.drive.assert_equals(known.disk)

    def remember(self) -> None:
        """It builds on all the periodic ones, so it lacks whatever they missed."""
        label = self.rng.choice(LABELS)
        self.vm.qmp("stop")
        oracle.take(self.vm, label=label)
        if label in self.known:
            self.known[label].disk.unlink()
        self.known[label] = Known(oracle.state(self.vm), self.drive.copy())
        self.vm.qmp("cont")

    def load_known(self) -> None:
        label = self.rng.choice(sorted(self.known))
        self.vm.qmp("stop")
        self.vm.qmp("load-cp", label=label, backing_dir=str(guests.built("disk")))
        self.assert_is(self.known[label])
        self.vm.qmp("cont")

    def load_recent(self) -> None:
        seen = len(oracle.history(self.vm))
        recent = wait_until(lambda: oracle.history(self.vm)[seen + 5 :], "checkpoints", 300)
        self.vm.qmp("load-cp", id=recent[0]["id"] - self.rng.randrange(5))

    def savevm(self) -> None:
        assert not (error := self.vm.hmp("savevm soak")), error
        if self.rng.random() < 0.5:
            time.sleep(1)
            assert not (error := self.vm.hmp("loadvm soak")), error

    def migrate(self) -> None:
        """Live, to a new process that goes on with the same store."""

        def finish(vm: VM) -> None:
            def status() -> str:
                return str(vm.qmp("query-migrate").get("status"))

            wait_until(lambda: status() in ("completed", "failed"), "the migration", 600)
            assert status() == "completed", vm.qmp("query-migrate")

        if "overlays" in self.vm.qmp("query-cp"):
            # A drive that runs on a checkpoint migrates only through a mirror.
            target = str(self.folder / f"mirror-{self.rng.random()}.qcow2")
            self.vm.qmp(
                "drive-mirror", job_id="move", device=self.drive.node, target=target,
                format="qcow2", sync="full",
            )  # fmt: skip
            self.vm.wait_event("BLOCK_JOB_READY", 600, device="move")
            self.vm.qmp("job-complete", id="move")
            self.vm.wait_event("JOB_STATUS_CHANGE", 600, id="move", status="null")
        stream = f"file:{self.folder}/stream"
        self.vm.qmp("migrate-set-parameters", max_bandwidth=1 << 32, downtime_limit=1000)
        self.vm.qmp("migrate", uri=stream)
        finish(self.vm)
        wait_until(lambda: oracle.status(self.vm) == "postmigrate", "the VM to have left")
        self.vm.qmp("blockdev-set-active", active=True)
        memory, copy = oracle.memory(self.vm), self.drive.copy()
        self.retire()

        (disk := self.folder / "disk.qcow2").unlink()
        disks.overlay(disk, copy)
        disks.qemu_img("rebase", "-F", "raw", "-b", guests.built("disk") / "disk.raw", disk)
        copy.unlink()
        self.vm = self.new_vm(disk, "-S", "-incoming", stream)
        finish(self.vm)
        assert oracle.memory(self.vm) == memory, "the migration has lost a page"
        self.vm.qmp("cont")
        self.start()

    def reset(self) -> None:
        since = self.vm.console.position
        self.vm.qmp("system_reset")
        Linux(self.vm).wait_boot(600, since)
        self.start_work()

    def restart(self) -> None:
        self.vm.qmp("stop-cp")
        time.sleep(self.rng.random())
        self.start()

    def run(self, minutes: float) -> None:
        actions = [self.remember, self.load_known, self.load_recent] * 3
        actions += [self.savevm, self.restart] * 2 + [self.migrate, self.reset]
        began = time.monotonic()
        action = self.remember
        while (now := time.monotonic() - began) < minutes * 60:
            descriptors = self.vm.descriptors()
            print(
                f"{now:5.0f} s  {self.vm.memory_mib('VmRSS'):4.0f} MiB  {descriptors} files  "
                f"store {disks.usage(self.store) >> 20} MiB  {action.__name__}",
                flush=True,
            )
            action()
            self.counts[action.__name__] += 1
            time.sleep(self.rng.uniform(0, 6))
            self.check()
            action = self.rng.choice(actions)
        self.retire()
        assert not tool.damaged(self.store)
        assert self.counts["compiled"] and self.counts["downloaded"] and not self.counts["wrong"]


def main() -> None:
    minutes = float(sys.argv[1])
    seed = int(sys.argv[2]) if sys.argv[2:] else random.randrange(1 << 16)
    print(f"make soak MINUTES={minutes:g} SEED={seed}", flush=True)
    with tempfile.TemporaryDirectory(prefix="soak-", dir=BUILD) as name, Nginx(Path(name)) as nginx:
        soak = Soak(Path(name), nginx, seed)
        try:
            soak.run(minutes)
        except Exception as error:
            add_note(error, f"QEMU's stderr:\n{soak.vm.stderr}\n{soak.vm.console.text()[-2000:]}")
            raise
    print("All was right:", ", ".join(f"{n} {what}" for what, n in sorted(soak.counts.items())))


if __name__ == "__main__":
    main()
