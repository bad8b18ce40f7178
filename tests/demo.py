# SPDX-License-Identifier: GPL-2.0-or-later
"""`make demo`: checkpoint Linux as it compiles, finish from the middle, simulate in parallel."""

import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from rig import end_to_end, guests
from rig.host import has_kvm, kvm_boots_linux
from rig.lab import best_accel, result
from rig.linux import JOB_UNITS, Linux, create_job_disk, drive_args, linux_args
from rig.oracle import Info, completed, load_args
from rig.paths import BUILD, QEMU_LAB, ROOT
from rig.vm import VM
from rig.workloads import WORKLOADS

FOLDER = BUILD / "demo"
STORE = FOLDER / "run.cp"
RAM_MIB = 512
MIB = 1 << 20
JOB = WORKLOADS["job"].sized(6 << 10)


def say(text: str = "") -> None:
    print(text, flush=True)


def machine(accel: str, disk: Path) -> list[str | Path]:
    return [*linux_args(accel, ram=RAM_MIB), *drive_args(disk), "-device", "vmgenid"]


def choose_accel() -> str:
    if kvm_boots_linux():
        say("Using KVM.")
        return "kvm"
    reason = "Linux does not boot on this KVM" if has_kvm() else "there is no access to /dev/kvm"
    say(f"Using TCG, because {reason}.")
    return "tcg"


def record(accel: str, disk: Path) -> tuple[str, list[Info]]:
    # KVM does the work so much faster that it needs a shorter interval.
    interval = 200 if accel == "kvm" else 2000
    with VM(machine(accel, disk)) as vm:
        guest = Linux(vm)
        guest.wait_boot()
        say(f"Linux is up, and compiles {JOB_UNITS} programs on its disk.")
        say(f"\n(qemu) start-cp {STORE.relative_to(ROOT)} interval={interval}\n")
        vm.qmp("start-cp", store=str(STORE), interval=interval)
        completed(vm)
        guest.start_job()
        checksum = guest.job_checksum()
        vm.qmp("stop-cp")
        checkpoints = [event["data"] for event in vm.events("CP_COMPLETED")]
        vm.quit()
    return checksum, checkpoints


def show(checkpoints: list[Info]) -> None:
    say("  id   pause ms   RAM pages   disk blocks   stored MiB")
    for c in checkpoints:
        say(
            f"{c['id']:4} {c['pause-us'] / 1000:10.2f} {c['dirty-pages']:11}"
            f" {c['dirty-blocks']:13} {c['stored-bytes'] / MIB:12.1f}"
        )
    pause = statistics.median(c["pause-us"] for c in checkpoints) / 1000
    stored = sum(c["stored-bytes"] for c in checkpoints) / MIB
    say(
        f"\n{len(checkpoints)} checkpoints of a {RAM_MIB} MiB guest and its disk take "
        f"{stored:.0f} MiB; the median pause is {pause:.2f} ms."
    )


def replay(disk: Path, id: int) -> str:
    say(f"\nqemu-system-x86_64 -accel tcg ... -load-cp store={STORE.relative_to(ROOT)},id={id}\n")
    started = time.monotonic()
    with VM([*machine("tcg", disk), *load_args(STORE, id)]) as vm:
        say(f"The new process runs the guest after {time.monotonic() - started:.2f} s.")
        guest = Linux(vm)
        done = guest.output("job").count("unit ")
        if done >= JOB_UNITS:
            sys.exit(f"Checkpoint {id} is from after the work, and so proves nothing.")
        say(f"It has compiled {done} of the {JOB_UNITS} programs, and goes on.")
        return guest.job_checksum()


def lab(*args: str | Path) -> None:
    words = [str(a.relative_to(ROOT)) if isinstance(a, Path) else a for a in args]
    say(f"\nqemu-lab {shlex.join(words)}\n")
    subprocess.run([QEMU_LAB, *words], cwd=ROOT, check=True)


def speed_up() -> None:
    out = FOLDER / "simulation"
    say(f"\nNow Linux boots and runs bzip2, awk and sort on {JOB.size >> 10} MiB of text, twice,")
    say("with a simulation of its caches.  First in one plain QEMU:")
    say("\nqemu-system-x86_64 -accel tcg -plugin build/plugins/cache.so ...\n")
    plain = end_to_end.plain(FOLDER, JOB)
    say(f"{plain.seconds:.1f} s for {plain.accesses:,} data accesses.")

    accel, cores = best_accel(), len(os.sched_getaffinity(0))
    how = "with its programs under KVM" if accel == "kvm" else "all under TCG, for want of KVM"
    say(f"\nThen recorded {how}, and simulated in parallel meanwhile:")
    command = f"run --out {out.relative_to(ROOT)} --plugin cache -j {cores} -- -accel {accel} ..."
    say(f"\nqemu-lab {command}\n")
    ours = end_to_end.parallel(out, JOB, accel, cores)
    intervals = len(result(out)["intervals"])
    say(f"{ours.seconds:.1f} s for {ours.accesses:,} data accesses in {intervals} exact intervals.")
    lab("report", out, "-o", FOLDER / "report.html")

    ratio = plain.seconds / ours.seconds
    verdict = f"{ratio:.2f} times as fast" if ratio > 1 else f"{1 / ratio:.2f} times as slow"
    say("\nBoth guests printed what the host does.  From boot to result:\n")
    say(f"  One plain QEMU  {plain.seconds:6.1f} s")
    say(f"  qemu-lab run    {ours.seconds:6.1f} s, {verdict} with -j {cores}")


def main() -> None:
    say("Preparing a Linux guest with gcc (about a minute, the first time).")
    for name in "linux", "disk":
        guests.built(name)
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    disk = create_job_disk(FOLDER / "disk.qcow2")

    first, checkpoints = record(choose_accel(), disk)
    show(checkpoints)
    middle = checkpoints[len(checkpoints) // 2]["id"]
    second = replay(disk, middle)

    say(f"\nResult of the original run:    {first}")
    say(f"Result from checkpoint {f'{middle}:':<7} {second}")
    if first != second:
        sys.exit("The results differ.")
    say("The results are the same.")
    speed_up()


if __name__ == "__main__":
    main()
