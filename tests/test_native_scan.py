# SPDX-License-Identifier: GPL-2.0-or-later
"""The scanner finds the pages that a native recording must leave to TCG, and few others."""

import ctypes
import mmap
import os
import random
import signal
import struct
import subprocess
from pathlib import Path

import pytest

from rig.scan import EVERYTHING, PAGE, SSE2, Scan, compare, copy_loop, library, scan

LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
INSN = struct.Struct("8B3Hi")  # CpInsn
NOPS = b"\x90" * PAGE
ALLOWED, REFUSED = Scan(), Scan(refused=True)

FOR_TCG = """
    fnstcw (%rax); emms; paddb %mm0,%mm1; cvtpi2ps %mm0,%xmm0; movq2dq %mm0,%xmm0
    fnstsw %ax; fnstsw (%rax); fnstenv (%rax); fnsave (%rax); fnclex; fninit
    .byte 0xf3,0x41,0x90
    fxsave (%rax); fxrstor (%rax); xsave (%rax); xsavec (%rax); xsaveopt (%rax); xrstor (%rax)
    cpuid; xgetbv; rdtscp; rdpid %rax; rdrand %eax; rdseed %eax; rdpmc; rdpkru; wrpkru
    sldt %eax; sgdt (%rax); smsw %eax; lsl %eax,%eax; lar %eax,%eax; pushf; popf; lahf
    mov %ds,%eax; mov %eax,%fs; push %fs; pop %gs; lfs (%rax),%eax; lretq; ljmp *(%rax); iretq
    lcall *(%rax); int $0x80; int1; sysenter; rex64 syscall
    rdfsbase %rax; wrgsbase %rax; rcpss %xmm0,%xmm0; vrsqrtps %ymm0,%ymm0; dpps $1,%xmm0,%xmm0
    xbegin .; xend; xtest; xabort $1; xacquire lock incl (%rax); bndcl %rax,%bnd0; incsspq %rax
    vpaddd %zmm0,%zmm0,%zmm0; kmovw %k0,%eax; vprotd $1,%xmm0,%xmm0; extrq %xmm0,%xmm1
    vfmaddps %xmm0,%xmm0,%xmm0,%xmm0; vpclmulqdq $0,%ymm0,%ymm0,%ymm0; gf2p8mulb %xmm0,%xmm0
    retw; callw *%ax; .byte 0x66,0x0f,0xc8; shld $1,%ax,%bx; .byte 0x66,0x63,0xc0; addr32 movsb
    clflush (%rax); clwb (%rax); maskmovdqu %xmm0,%xmm1; vmaskmovps (%rax),%ymm0,%ymm1
    vpgatherdd %xmm0,(%rax,%xmm1),%xmm2; enter $8,$0; .byte 0x48,0x66,0x89,0xc0
"""
RUNS = """
    syscall; ud2; tzcnt %eax,%eax; lzcnt %rax,%rax; endbr64; rdsspq %rax; rep ret; bnd ret
    notrack jmp *%rax; addr32 call .; .byte 0x66,0x66,0x48,0xe8,0,0,0,0; mov %fs:0x28,%rax
    stmxcsr (%rax); ldmxcsr (%rax); mfence; prefetcht0 (%rax); rep movsb; repne scasb
    lock cmpxchg %eax,(%rbx); addsd %xmm0,%xmm1; cs nopw 0(%rax,%rax,1); movabs $1<<40,%rax
    pause; rdtsc; int3; in %dx,%al; outsb; hlt; cli
"""
NEWER = """
    pshufb %xmm0,%xmm1; popcnt %eax,%eax; vzeroupper; vpaddb %ymm0,%ymm1,%ymm2; sahf
    andn %eax,%ebx,%ecx; aesenc %xmm0,%xmm1; lock cmpxchg16b (%rax); movbe (%rax),%eax
    vfmadd132sd %xmm0,%xmm1,%xmm2; sha1msg1 %xmm0,%xmm1; adcx %eax,%eax; fld1; fwait; fldcw (%rax)
"""


def each(lines):
    return [text.strip() for text in lines.replace("\n", ";").split(";") if text.strip()]


@pytest.fixture
def assemble(tmp_path):
    """Three pages of code, with the text at the start of the second and no-ops around it."""

    def assemble(text, before=""):
        source = f".arch .mpx\n{before}\n.org {PAGE},0x90\n{text}\n.org {3 * PAGE},0x90\n"
        subprocess.run(["as", "-o", "code.o"], input=source.encode(), cwd=tmp_path, check=True)
        subprocess.run(["objcopy", "-Obinary", "-j.text", "code.o"], cwd=tmp_path, check=True)
        code = (tmp_path / "code.o").read_bytes()
        return code[:PAGE], code[PAGE : 2 * PAGE], code[2 * PAGE :]

    return assemble


def test_what_is_refused(assemble):
    for text in each(FOR_TCG):
        assert scan(*assemble(f"push %rax; {text}"), entry=0) == REFUSED, text


def test_what_runs_or_traps_by_itself(assemble):
    for text in each(RUNS):
        assert scan(*assemble(text), isa=SSE2) == ALLOWED, text


def test_what_needs_a_feature(assemble):
    for text in each(NEWER):
        assert scan(*assemble(text), entry=0, isa=EVERYTHING) == ALLOWED, text
        assert scan(*assemble(text), entry=0, isa=SSE2) == REFUSED, text


@pytest.mark.parametrize(
    ("text", "refused"),
    [
        ("imul %ebx,%eax; jo .", False),
        ("imul %ebx,%eax; jz .", True),
        ("imul %ebx,%eax; test %eax,%eax; jz .", False),
        ("imul %ebx,%eax; jmp 1f; test %eax,%eax; 1: sets %al", True),
        ("imul %ebx,%eax; jo 1f; ret; 1: sets %al", True),
        ("imul %ebx,%eax; jo 1f; sets %al; 1: ret", True),
        ("imul %ebx,%eax; shl %cl,%ebx; jz .", True),
        ("imul %ebx,%eax; repe cmpsb; jz .", True),
        ("imul %ebx,%eax; 1: jmp 1b", False),
        ("div %ebx; inc %eax; adc %eax,%eax", True),
        ("bsf %ebx,%eax; cmovz %ecx,%eax", False),
        ("bsf %ebx,%eax; jc .", True),
        ("bt $1,%eax; jbe .", True),
        ("shl %eax; jo .", False),
        ("shl $2,%eax; jo .", True),
        ("shr %cl,%eax; jc .", False),
        ("shr %cl,%al; jc .", True),
        ("rol $2,%eax; jl .", True),
    ],
)
def test_undefined_flags_matter_only_if_read(assemble, text, refused):
    assert scan(*assemble(text)) == Scan(refused)


def traps_on_the_host(instruction):
    """With an x87 exception pending, as the sandbox has it."""
    if not (child := os.fork()):
        for number in signal.SIGFPE, signal.SIGILL:
            ctypes.CDLL(None).signal(number, ctypes.CDLL(None)._exit)
        page = mmap.mmap(-1, PAGE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        page.write(b"\xd9\x27" + instruction + b"\xdb\xe3\xc3")  # fldenv (%rdi) ... fninit; ret
        environment = ctypes.create_string_buffer(struct.pack("3I", 0x37E, 0x8081, 0xFFFF), 108)
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address)(environment)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (signal.SIGFPE, signal.SIGILL)


def test_all_x87_that_is_let_through_traps_on_the_host():
    operands = [*range(7, 64, 8), *range(0xC0, 0x100)]  # (%rdi), and registers
    codes = [b"\x9b", *(bytes([op, modrm]) for op in range(0xD8, 0xE0) for modrm in operands)]
    allowed = [code for code in codes if scan(NOPS, (code + NOPS)[:PAGE], NOPS) == ALLOWED]
    assert len(allowed) > 500 and not traps_on_the_host(b"\xdf\xe0")
    assert [code.hex() for code in allowed if not traps_on_the_host(code)] == []


def test_padding_does_not_put_the_sweep_out_of_step(assemble):
    text = "ret; .balign 16,0xcc; call .; .balign 16,0xcc; ret; .balign 16,0; {}; ret"
    assert scan(*assemble(text.format("mov $0xa20fa20f,%eax"))) == ALLOWED
    assert scan(*assemble(text.format("cpuid"))) == REFUSED


def test_an_instruction_may_begin_on_the_page_before():
    page = bytes.fromhex("0fa20fa2") + NOPS[4:]
    assert scan(NOPS[:-1] + b"\xb8", page, NOPS) == ALLOWED
    assert scan(NOPS, page, NOPS) == REFUSED
    assert scan(None, page, NOPS) == Scan(refused=True, guessed_start=True)


def test_an_instruction_may_end_on_the_page_after():
    page = NOPS[:-1] + b"\x0f"
    assert scan(NOPS, page, b"\xa2" + NOPS[1:]) == REFUSED
    assert scan(NOPS, page, b"\x05" + NOPS[1:]) == ALLOWED
    assert scan(NOPS, page, None) == Scan(open_end=True)
    assert scan(NOPS, NOPS[:-2] + b"\xb8\x01", None) == ALLOWED


def test_an_instruction_inside_another_is_found_if_it_is_a_target(assemble):
    hidden = "1: mov $0x9090a20f,%eax; ret"
    assert scan(*assemble(hidden)) == ALLOWED
    assert scan(*assemble(hidden), entry=1) == REFUSED
    assert scan(*assemble(f"jz 1f+1; {hidden}")) == REFUSED


def test_code_right_after_data_is_not_overlooked(assemble):
    """The sweep takes the cpuid for an operand."""
    text = "ret; .fill {},1,0x06; .byte 0xb8; 1: cpuid; nop; nop; ret"
    assert scan(*assemble(text.format(14))) == REFUSED
    assert scan(*assemble(text.format(9), before="call 1f")) == REFUSED


@pytest.mark.parametrize("program", ["libc.so.6", "libm.so.6", "ld-linux-x86-64.so.2"])
def test_objdump_agrees(program):
    found = compare(LIBRARIES / program)
    assert found.for_tcg and found.refused == found.for_tcg


def test_few_pages_are_misjudged_without_neighbours():
    found = compare(LIBRARIES / "libc.so.6", neighbours=False)
    assert found.for_tcg and len(found.refused ^ found.for_tcg) <= 3


@pytest.mark.parametrize(
    ("text", "shift", "copy"),
    [
        ("jz 1f; ret; 1: cpuid", 0, "jz 1f; .byte 6; 1: .byte 6,0xa2"),
        ("nop; call *%rax; cpuid", 0, "nop; .byte 6,0xd0; cpuid"),
        ("nop; syscall", 0, "nop; .byte 6,5"),
        ("1: addl $1,8(%rip); jmp 1b", 0x5000, "1: addl $1,0x5008(%rip); jmp 1b"),
        ("nop; lea 8(%rip),%eax", 1 << 31, "nop; .byte 6,5,8,0,0,0"),
        ("1: jz .+5000; jmp 1b", 0, "1: jz .-4096; jmp 1b"),
        ("nop; jz .-9", 0, "nop; .byte 6,-11"),
        ("nop; imul %ebx,%eax; jz .", 0, "nop; .byte 6,0xaf,0xc3; jz ."),
        ("nop; lea (%rax),%eax; mov (%rax),%eax", 0, "nop; lea (%rax),%eax; .byte 6,0"),
        ("nop; pop %rax", 0, "nop; .byte 6"),
        ("nop; lodsb", 0, "nop; .byte 6"),
        ("nop; bt %eax,0(%rip)", 0x5000, "nop; .byte 6,0xa3,5,0,0,0,0"),
        ("nop; mov %fs:0(%rip),%eax", 0x5000, "nop; .byte 6,0x8b,5,0,0,0,0"),
        ("nop; mov -0x5000(%rip),%eax", 0x5000, "nop; .byte 6,5,0,0xb0,0xff,0xff"),
        ("ret", 0, None),
        ("jz 1f+1; 1: mov $0xc3,%al; ret", 0, None),
    ],
)
def test_the_copy_of_a_loop(assemble, text, shift, copy):
    assert copy_loop(assemble(text)[1], 0, shift) == (copy and assemble(copy)[1])


def test_any_bytes_may_be_scanned():
    """The library stops at an access out of bounds."""
    chance = random.Random(1)
    telling = b"\x00\x0f\x48\x66\x74\x90\xaf\xc4\xd9\xe8\xeb\xf0\xfe\xff"

    def page():
        pattern = bytes(chance.choices(telling, k=chance.choice([1, 2, 3, 5, PAGE])))
        return chance.choice([chance.randbytes(PAGE), (pattern * PAGE)[:PAGE]])

    for _ in range(600):
        before, after = (chance.choice([None, page()]) for _ in range(2))
        entry = chance.choice([-1, 0, PAGE - 1, chance.randrange(PAGE)])
        found = scan(before, page(), after, entry)
        original, start = page(), max(entry, 0)
        assert (copy_loop(original, start, 0) or b"\0" * PAGE)[start] != 6
        assert not (before and found.guessed_start) and not (after and found.open_end)


def test_the_decoder_s_shortcuts_change_nothing():
    chance = random.Random(1)
    for start in b"", b"\x0f", b"\x41", b"\x48", b"\x4c\x0f":
        for opcode in range(256):
            for _ in range(64):
                code = start + bytes([opcode]) + chance.randbytes(32)
                short, full = ctypes.create_string_buffer(64), ctypes.create_string_buffer(64)
                library().cp_insn_decode(-1, code, short)
                library().cp_insn_decode_any(-1, code, full)
                assert INSN.unpack_from(short) == INSN.unpack_from(full), code.hex()
