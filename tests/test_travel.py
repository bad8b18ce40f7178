# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-lab replay on small guests, of which every instruction is known."""

import random
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing

import pytest

from rig import lab, tool
from rig.bare import Bare
from rig.linux import drive_args
from rig.paths import QEMU_LAB, ROOT
from rig.qmp import CommandError
from rig.terminal import Terminal
from rig.travel import NO_MORE, Replay, free_port, run_gdb
from rig.vm import VM
from rig.wait import wait_until

ROUNDS, SPINS = 200, 400_000
# From one `store` to the next: the spins, 10 more without the fault, and 3 in the handlers.
PER_ROUND = SPINS + 10 + 3
RBX, RIP = 1, 16
WORD = "*(int *)0x101000"

COUNTER = f"""
    lgdt gdtr; lidt idtr; ljmp $8, $1f
1:  mov $0x90000, %esp; xor %ebx, %ebx; xor %edi, %edi
    mov $divided, %eax; mov %ax, idt; mov $trapped, %eax; mov %ax, idt + 24
round: inc %ebx; mov ${SPINS}, %ecx
2:  loop 2b
store: mov %ebx, word
load: mov word, %esi
divide: div %edi
trap: int3
    mov $0x3f8, %dx; mov $'.', %al; out %al, %dx
    cmp ${ROUNDS}, %ebx; jne round
    {lab.POWER_OFF}
divided: addl $2, (%esp); iret
trapped: iret
    .balign 4096
word: .long 0
idt: .rept 4; .word 0, 8, 0x8e00, 0x10; .endr
gdt: .quad 0, 0x00cf9a000000ffff, 0x00cf92000000ffff
gdtr: .word 23; .long gdt
idtr: .word 31; .long idt
"""


def record(store, args, *options):
    lab.run("record", store, "--exact", *options, "--", *args, "-serial", "null")
    return store


class Counter:
    """Checkpoints 1 to 4 are in rounds 30, 60, 90 and 120, at `round` and `store` by turns."""

    def __init__(self, folder):
        self.args = lab.assembled(folder, COUNTER)
        self.store, self.program = folder / "run.cp", folder / "guest.elf"
        symbols = subprocess.check_output(["nm", self.program], text=True).splitlines()
        self.at = {name: int(address, 16) for address, _, name in map(str.split, symbols)}
        with VM([*self.args, "-S", "-icount", "shift=2,rr=record", "-rtc", "clock=vm"]) as vm:
            vm.qmp("start-cp", store=str(self.store), interval=0)
            with closing(vm.debugger()) as gdb:
                for number in range(1, 121):
                    for name in "round", "store":
                        lab.run_until(vm, gdb, self.at[name])
                        if number % 60 == (30 if name == "round" else 0):
                            vm.qmp("take-cp")
                gdb.resume()
                assert vm.wait() == 0
        self.last = 5
        assert tool.ids(self.store)[-1] == self.last


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    return Counter(tmp_path_factory.mktemp("counter"))


@pytest.fixture
def vm(counter):
    with Replay(counter.store) as vm:
        yield vm
        vm.quit()


def values(text):
    return re.findall(r"^\$\d+ = (.*)", text, re.M)


def go_to_round(vm, counter, number):
    """Up to its `store`.  Returns the count of instructions there."""
    with vm.stub() as gdb:
        gdb.set_breakpoint(counter.at["store"])
        gdb.move("c")
        first = vm.position()["instructions"] - (gdb.register(RBX) - 1) * PER_ROUND
        gdb.remove_breakpoint(counter.at["store"])
    vm.qmp("seek-cp", instructions=first + (number - 1) * PER_ROUND)
    return vm.position()["instructions"]


def test_a_breakpoint_is_hit_once_in_each_round_in_either_direction(vm, counter):
    with vm.stub() as gdb:
        gdb.set_breakpoint(counter.at["store"])
        forwards, backwards = [], []
        while "replaylog:end" not in gdb.move("c"):
            forwards.append((gdb.register(RBX), vm.position()["instructions"]))
            gdb.move("s")
        while "replaylog:begin" not in gdb.move("bc"):
            backwards.append((gdb.register(RBX), vm.position()["instructions"]))
    first = forwards[0][1]
    assert forwards == [(n + 1, first + n * PER_ROUND) for n in range(ROUNDS)]
    assert backwards == forwards[::-1]
    assert vm.where() == (0, 0, 0)
    # What is replayed only to get somewhere prints nothing.
    assert vm.console.text().count(".") == ROUNDS


def test_either_end_stops_gdb(vm, counter, out):
    said = vm.gdb("reverse-stepi", "reverse-continue", "continue", "stepi", "print $ebx")
    assert said.count(NO_MORE) == 4
    assert values(said) == [str(ROUNDS)]
    total = lab.simulate(counter.store, out)["instructions"]
    assert vm.where() == (counter.last, 0, 0)
    assert vm.position()["instructions"] == vm.qmp("query-replay")["icount"] == total
    # It has powered off, and still goes back.
    assert "out " in vm.gdb("reverse-stepi", "x/i $pc")
    assert vm.position()["instructions"] == total - 1


def test_watchpoints_stop_after_the_access_and_backwards_before_it(vm, counter):
    go_to_round(vm, counter, 100)
    show = ["info symbol $pc", "print $ebx"]
    said = vm.gdb(
        *(f"watch {WORD}", "continue", *show, "reverse-continue", *show),
        *("condition 1 $ebx == 7", "reverse-continue", *show, f"print {WORD}", "delete"),
        *(f"rwatch {WORD}", "continue", *show, "reverse-continue", *show),
        program=counter.program,
    )
    stops = re.findall(r"^(\w+) in section", said, re.M)
    assert stops == ["load", "store", "store", "divide", "load"]
    assert values(said) == ["100", "100", "7", "6", "7", "7"]


@pytest.mark.parametrize("move", ["continue", "reverse-continue"])
def test_one_access_hits_each_watchpoint_that_it_covers(vm, counter, move):
    count = go_to_round(vm, counter, 100)
    vm.qmp("seek-cp", instructions=count - 5)
    points = ["awatch *(short *)0x101000", "awatch *(short *)0x101002"]
    said = vm.gdb(*points, *[move, "info symbol $pc"] * 4, program=counter.program)
    assert re.findall(r"^Hardware access .* (\d): ", said, re.M)[2:] == list("1212")
    first, second = ("load", "divide") if move == "continue" else ("load", "store")
    assert re.findall(r"^(\w+) in section", said, re.M) == [first, first, second, second]


def test_steps_back_are_the_steps_forwards_with_each_trap(vm, counter):
    count = go_to_round(vm, counter, 150)
    names = {address: name for name, address in counter.at.items()}
    with vm.stub() as gdb:

        def after(packet):
            gdb.move(packet)
            return vm.where(), gdb.register(RIP), vm.hmp("info registers")

        forwards = [after("s") for _ in range(12)]
        assert [after("bs") for _ in range(11)] == forwards[-2::-1]
    passed = [names.get(pc) for _, pc, _ in forwards[:7]]
    assert passed == ["load", "divide", "divided", None, "trap", "trapped", None]
    assert "At instruction" in vm.hmp(f"seek-cp {count + 2}.1") + vm.hmp("info cp-position")
    wait_until(lambda: vm.qmp("query-status")["status"] == "paused", "the seek")
    assert vm.where() == forwards[2][0]
    assert f"instruction {count + 2}.1, or " in vm.hmp("info cp-position")


def test_steps_cross_checkpoints(vm, counter):
    with vm.stub() as gdb:
        for id in 1, 2, counter.last:
            vm.seek(id)
            count, registers = vm.position()["instructions"], vm.hmp("info registers")
            gdb.move("bs")
            assert vm.where()[0] < id
            assert count - vm.position()["instructions"] in (0, 1)
            gdb.move("s")
            assert (vm.where(), vm.hmp("info registers")) == ((id, 0, 0), registers)


def test_repeated_steps_load_nothing(vm, counter):
    vm.seek(2, SPINS)
    with vm.stub() as gdb:
        loads = vm.position()["loads"]
        for packet in ["bs"] * 30 + ["s"] * 60 + ["bs"] * 30:
            gdb.move(packet)
    position = vm.position()
    assert (vm.where(), position["loads"]) == ((2, SPINS, 0), loads)
    assert 0 < position["waypoints"] <= 64


def test_states_in_memory_are_thinned_out_and_stay_right(store):
    with VM(lab.TIMELESS.args("tcg"), program=[QEMU_LAB, "record", store, "--exact", "--"]) as vm:
        Bare(vm).wait_rounds()
        vm.qmp("set-cp", interval=0)
        first = vm.qmp("take-cp")["id"]
        wait_until(lambda: vm.qmp("query-replay")["icount"] > 60_000_000, "a long interval")
        vm.quit()
    with Replay(store, first) as vm:

        def ram(count):
            assert vm.seek(first, count) == (first, count, 0)
            return vm.memory_digest(1 << 20, 15 << 20)

        counts = [count * 600_003 for count in range(1, 99)]
        expected = {count: ram(count) for count in counts}
        loads = vm.position()["loads"]
        random.Random(1).shuffle(counts)
        assert {count: ram(count) for count in counts} == expected
        assert (vm.position()["waypoints"], vm.position()["loads"]) == (64, loads)
        assert len(set(expected.values())) == len(counts)


def test_positions_as_people_type_them(vm, counter):
    vm.seek(2, 77)
    count = vm.position()["instructions"]
    lines = ["1+5", str(count), "'2+78'", str(2**63), "0+0", "999+1", "nowhere", "1 2", "9" * 30]
    said = vm.gdb(*(f"monitor seek-cp {line}" for line in lines), "monitor replay_seek 12")
    assert re.findall(r", or (\S+), of", said) == (
        ["1+5", "2+77", "2+78", f"{counter.last}+0", "0+0", "0+12"]
    )
    for words in "999 is not part of", "'nowhere'", "Give one position", "9 is too large":
        assert words in said


def test_a_monitor_completes_a_label_and_waits_for_the_seek(store):
    with VM(lab.TIMELESS.args("tcg"), program=[QEMU_LAB, "record", store, "--exact", "--"]) as vm:
        Bare(vm).wait_rounds()
        id = vm.qmp("take-cp", label="a + b")["id"]
        Bare(vm).wait_rounds()
        vm.quit()
    with (
        tempfile.TemporaryDirectory() as folder,
        Replay(store, args=["-monitor", f"unix:{folder}/hmp,server=on,wait=off"]) as vm,
    ):
        terminal = Terminal(f"{folder}/hmp")
        assert f", or {id}+0, " in terminal.type("seek-cp a\t")
        assert f", or {id}+9, " in terminal.type("seek-cp 'a + b+9'")
        assert "Error: " in terminal.type("seek-cp other")
        assert terminal.type("leave-cp-replay") == ""
        assert not Bare(vm).wait_rounds().mismatches


def test_writes_are_refused_with_the_reason(vm, counter):
    go_to_round(vm, counter, 5)
    before = vm.hmp("info registers")
    commands = ["set $ebx = 9", f"set {WORD} = 9", "jump *round", "x/x 0xfee00030"]
    said = vm.gdb(*commands, f"print {WORD}", program=counter.program)
    assert said.count("A replay cannot be changed") == 2
    assert said.count("Cannot access memory") == 2
    assert "A replay cannot be changed" in vm.stderr
    assert (values(said), vm.hmp("info registers")) == (["4"], before)


@pytest.mark.parametrize(
    "command",
    ["nmi", "system_reset", "o /b 0x21 0", "sendkey a", "stop", "savevm x", "replay_break 9"],
)
def test_the_monitor_cannot_lead_it_astray(vm, counter, command):
    vm.seek(1, 1000)
    vm.hmp(command)
    assert values(vm.gdb("stepi", "reverse-stepi", "continue", "print $ebx")) == [str(ROUNDS)]
    assert vm.where() == (counter.last, 0, 0)


def test_the_guest_does_not_see_a_button_that_the_monitor_has_pressed(tmp_path, store):
    code = f"""mov $0x602, %dx; mov $0x100, %ax; out %ax, %dx; mov $5000, %ecx; 1: loop 1b
        mov $0x600, %dx; in %dx, %ax; and $0x100, %eax; mov %eax, %ebx; {lab.POWER_OFF}"""
    record(store, lab.assembled(tmp_path, code), "--interval", 0)
    with Replay(store) as vm:
        vm.seek(0, tool.query("list", store)[-1]["instructions"] - 1000)
        vm.qmp("system_powerdown")
        vm.wait_event("POWERDOWN")
        said = vm.gdb("continue", "print $ebx")
        assert values(said) == ["0"] and NO_MORE in said


def test_the_guest_finds_its_tlb_as_it_was(tmp_path, store):
    """It clears an accessed bit without a flush, and adds up how often that comes back."""
    code = f"""mov $0x200000, %edi; mov $3, %eax
        1: stosl; add $4096, %eax; cmp $0x400000, %eax; jb 1b
        movl $0x200003, 0x201000; mov $0x201000, %eax; mov %eax, %cr3
        mov %cr0, %eax; or $0x80000000, %eax; mov %eax, %cr0
        xor %ebx, %ebx; mov 0x300000, %eax; mov $2000, %edx
        2: andl $~0x20, 0x200c00; mov $1000, %ecx; 3: loop 3b
        mov 0x300000, %eax; btl $5, 0x200c00; adc $0, %ebx; dec %edx; jnz 2b
        {lab.POWER_OFF}"""
    record(store, lab.assembled(tmp_path, code), "--interval", 0)
    with Replay(store, "--end") as vm:
        there_and_back = ["reverse-continue"] * 3 + ["continue"] * 2 + ["print $ebx"]
        said = vm.gdb("rwatch *(int *)0x300000", *there_and_back, "delete", "continue")
        assert values(said) == ["0"] and NO_MORE in said


def test_other_loads_and_checkpoints_are_refused(vm, counter):
    for command, arguments in ("load-cp", {"id": 1}), ("start-cp", {}), ("run-to-cp", {"id": 1}):
        with pytest.raises(CommandError, match="is in a replay"):
            vm.qmp(command, **arguments)
    with pytest.raises(CommandError, match="is in a replay"):
        vm.qmp("migrate", uri="exec:cat >/dev/null")
    with pytest.raises(CommandError, match="in a replay already"):
        vm.qmp("replay-cp")


@pytest.mark.parametrize("packet", ["c", "bc"])
def test_ctrl_c_stops_at_a_moment_of_the_recording(vm, counter, packet):
    vm.seek(counter.last if packet == "bc" else 0)
    with vm.stub() as gdb:
        assert gdb.interrupt(packet).startswith("T02")
    place, registers = vm.where(), vm.hmp("info registers")
    vm.seek(counter.last if packet == "c" else 0)
    assert (vm.seek(*place), vm.hmp("info registers")) == (place, registers)


def test_a_ctrl_c_between_two_moves_stops_the_next(vm, counter):
    """gdb thinks that the guest runs for as long as a breakpoint's condition is false."""
    with vm.stub() as gdb:
        assert gdb.interrupt("c", before=True).startswith("T02")
        assert gdb.move("s").startswith("T05")
    assert vm.position()["instructions"] == 1


def test_cont_runs_to_the_end_and_quit_does_not_wait_for_it(vm, counter):
    vm.qmp("cont")
    wait_until(lambda: vm.qmp("query-status")["status"] == "paused", "the end")
    assert vm.where() == (counter.last, 0, 0)
    vm.seek(0)
    vm.qmp("cont")


def test_gdb_can_kill_it(counter):
    with Replay(counter.store) as vm:
        vm.gdb("kill")
        assert vm.wait() == 0


def test_a_move_that_meets_a_pruned_checkpoint_is_undone(counter, store):
    shutil.copytree(counter.store, store)
    with Replay(store, 3) as vm:
        place, registers = vm.seek(3, 500), vm.hmp("info registers")
        tool.run("prune", store, "--keep", f"0,2-{counter.last}")
        assert re.search(r"heckpoint 1\b", vm.gdb("reverse-continue"))
        assert (vm.where(), vm.hmp("info registers")) == (place, registers)
    with Replay(store) as vm:
        assert (vm.position()["first"], vm.position()["last"]) == (2, counter.last)
    assert "to or from checkpoint 0" in lab.run("replay", store, 0, status=1).stderr


def test_an_interval_that_diverges_is_reported(counter, store):
    with VM([*counter.args, "-S"], program=[QEMU_LAB, "record", store, "--exact", "--"]) as vm:
        wait_until(lambda: vm.qmp("query-cp")["active"], "the recording")
        vm.qmp("stop")
        vm.qmp("take-cp")
        vm.write_memory(0x200000, b"in no log")
        vm.qmp("cont")
        vm.wait()
    with Replay(store) as vm:
        assert "the replay diverged" in vm.gdb("continue")
        assert vm.position()["instructions"] == 0


def test_after_leaving_the_guest_is_live(vm, counter):
    go_to_round(vm, counter, 120)
    since = vm.console.position
    said = vm.gdb(
        *("monitor leave-cp-replay", "print $ebx", f"set $ebx = {ROUNDS - 9}", "reverse-stepi"),
        *("break *trapped", "continue", "delete"),
        *(f"print {WORD}", f"set $ebx = {ROUNDS - 3}", "disconnect"),
        program=counter.program,
    )
    assert values(said) == ["120", str(ROUNDS - 9)]
    assert "runs live" in said
    with pytest.raises(CommandError, match="not in a replay"):
        vm.position()
    vm.qmp("set-action", shutdown="pause")
    vm.qmp("cont")
    vm.wait_event("SHUTDOWN")
    assert vm.console.text(since) == "." * 4


def test_a_store_that_is_not_exact_is_refused_with_the_reason(timeless):
    for checkpoint in [], [3]:
        assert "with --exact" in lab.run("replay", timeless, *checkpoint, status=1).stderr
    port = free_port()
    with VM([], program=[QEMU_LAB, "open", timeless, "--gdb-port", str(port), "--"]) as vm:
        assert "record with --exact, and use qemu-lab replay" in vm.stderr
        assert run_gdb(port, ["reverse-stepi", "reverse-continue"]).count("with --exact") == 2
        with pytest.raises(CommandError, match="rr=replay"):
            vm.qmp("replay-cp")


def test_open_points_to_replay(counter):
    with VM(
        [], program=[QEMU_LAB, "open", counter.store, "2", f"--gdb-port={free_port()}", "--"]
    ) as vm:
        assert f"use qemu-lab replay {counter.store} 2" in vm.stderr


def test_a_port_in_use_is_an_error(counter):
    with closing(socket.create_server(("127.0.0.1", 0))) as other:
        port = other.getsockname()[1]
        assert "in use" in lab.run("replay", counter.store, "--gdb-port", port, status=1).stderr


def test_a_recording_of_the_first_release_is_refused(tmp_path, store):
    archive = ROOT / "tests/fixtures/format-1/sse.tar.xz"
    subprocess.run(["tar", "-xf", archive, "-C", tmp_path], check=True)
    assert "record it again" in lab.run("replay", store, status=1).stderr


def test_an_encrypted_store_behind_a_url(counter, tmp_path, nginx):
    key = ["--key-file", tmp_path / "key"]
    key[1].write_text("secret")
    tool.run("copy", counter.store, tmp_path / "far.cp", *key)
    with Replay(f"http://127.0.0.1:{nginx.port}/far.cp", "--end", *key) as vm:
        said = vm.gdb(f"break *{counter.at['store']} if $ebx == 150", "reverse-continue", "p $ebx")
        assert values(said) == ["150"]


def test_a_reset_is_passed_in_both_directions(tmp_path, store):
    # The CMOS keeps its count through a reset.
    code = f"""mov $0x50, %al; out %al, $0x70; in $0x71, %al; inc %al; movzx %al, %ebx
        out %al, $0x71; mov $3000000, %ecx; 1: loop 1b; jmp booted; .org 0x100; booted:
        cmp $3, %bl; je 2f; mov $0xcf9, %dx; mov $6, %al; out %al, %dx; 3: jmp 3b
        2: {lab.POWER_OFF}"""
    record(store, lab.assembled(tmp_path, code), "--interval", 0)
    with Replay(store) as vm:
        moves = ["continue"] * 3 + ["reverse-continue"] * 2 + ["continue"]
        commands = [command for move in moves for command in (move, "print $ebx")]
        assert values(vm.gdb("break *0x100100", *commands)) == list("123212")


def test_no_hit_of_two_vcpus_is_missed_or_counted_twice(tmp_path, store):
    """Each PAUSE may end a slice, so many begin at a breakpoint that gdb has to step from."""
    hits = 150
    code = f"""mov $ap, %esi; mov $0x8000, %edi; mov $64, %ecx; rep movsb
        movl $0xc4500, 0xfee00300; movl $0xc4608, 0xfee00300
        mov ${hits}, %ecx; jmp 1f; .org 0x100; 1: pause; nop; loop 1b
        2: pause; cmpb $1, 0x9000; jne 2b; {lab.POWER_OFF}
        .code16; ap: mov ${hits}, %cx; ljmp $0, $0x8010; .org ap + 16
        3: pause; nop; loop 3b; movb $1, 0x9000; 4: hlt; jmp 4b"""
    record(store, [*lab.assembled(tmp_path, code), "-smp", "2"], "--interval", 0)
    with Replay(store) as vm:
        for move in "continue", "reverse-continue":
            points = ["break *0x100102", "break *0x8012", "ignore 1 9999", "ignore 2 9999"]
            said = vm.gdb(*points, move, "info breakpoints")
            assert NO_MORE in said
            assert re.findall(r"already hit (\d+)", said) == [str(hits)] * 2, move


def test_a_stop_within_a_disk_command_leaves_no_trace(tmp_path, store):
    """Saving IDE before the transfer has started makes it retry that, at any later resume."""
    (tmp_path / "disk").write_bytes(b"data" + bytes(1 << 20))
    code = f"""{lab.IDE_SET_UP}; mov $3, %esi
        1: {lab.IDE_READ}; jmp 2f; .org 0x200; 2: nop
        mov $0xc000, %dx; mov $9, %al; out %al, %dx
        mov $0x1f7, %dx; 3: in %dx, %al; test $0x88, %al; jnz 3b
        mov $0xc000, %dx; mov $0, %al; out %al, %dx
        mov $500000, %ecx; 4: loop 4b; dec %esi; jnz 1b
        mov 0x200000, %ebx; {lab.POWER_OFF}"""
    args = [*lab.assembled(tmp_path, code), *drive_args(tmp_path / "disk", "raw", "if=ide")]
    record(store, args, "--interval", 0)
    with Replay(store) as vm:
        vm.gdb("break *0x100200", "continue")
        vm.seek(0, vm.where()[1] + 400_000)
        moves = ["break *0x100200", *["continue", "reverse-stepi"] * 2, "delete", "continue"]
        said = vm.gdb("reverse-stepi", *moves, "print/x $ebx")
        assert values(said) == [hex(int.from_bytes(b"data", "little"))] and NO_MORE in said
