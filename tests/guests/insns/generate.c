/*
 * Random instructions, and the states that they run in
 *
 * This tries any opcode, and keeps what the decoder allows.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "insns.h"

enum { REX_B = 1, REX_X = 2 };

/* Mostly well inside the writable page, or else near an edge of either. */
static uint64_t choose_address(void)
{
    uint64_t address = below(5) ? WRITABLE + 256 + below(PAGE - 512)
                                : WRITABLE + below(3) * PAGE - 36 + below(44);

    return below(3) ? address & -32 : address;
}

static uint8_t *put_prefixes(uint8_t *p)
{
    /* GS stands for FS too, whose base belongs to the C library. */
    static const uint8_t prefixes[] = {
        0x26, 0x2e, 0x36, 0x3e, 0x65, 0x65, 0x66, 0x66, 0x67, 0x67, 0xf0,
        0xf0, 0xf0, 0xf2, 0xf3, 0x48,
    };

    for (int n = 0; n < CP_INSN_MAX && !below(4); n++) {
        *p++ = prefixes[below(sizeof(prefixes))];
    }
    return p;
}

static uint8_t *put_legacy_escape(uint8_t *p, int map, int *rex)
{
    if (below(map ? 4 : 2)) {
        *p++ = below(2) ? 0x66 : 0xf2 + below(2);
    }
    *rex = below(2) ? 0x40 + below(16) : 0;
    if (*rex) {
        *p++ = *rex;
    }
    if (map) {
        *p++ = 0x0f;
    }
    if (map > 1) {
        *p++ = map == 2 ? 0x38 : 0x3a;
    }
    return p;
}

static uint8_t *put_vex(uint8_t *p, int map, int *rex)
{
    uint8_t last = below(256) | (below(2) ? 0x78 : 0);

    if (map == 1 && below(2)) {
        *rex = 0;
        *p++ = 0xc5;
    } else {
        *rex = below(8);
        *p++ = 0xc4;
        *p++ = ~*rex << 5 | map;
    }
    *p++ = last;
    return p;
}

static bool has_prefix(const Instruction *insn, int prefixes, uint8_t prefix)
{
    return memchr(insn->bytes, prefix, prefixes);
}

static void put32(uint8_t *p, uint32_t value)
{
    memcpy(p, &value, sizeof(value));
}

/* Note the parts of the address; if it has no base, point it at the data. */
static void parse_address(Instruction *insn, uint8_t *p, int rex)
{
    int mod = *p >> 6, rm = *p & 7, base = rm;
    int32_t displacement;

    if (rm == 4) {
        int index = (*++p >> 3 & 7) | (rex & REX_X ? 8 : 0);

        insn->index = index == RSP ? NO_REGISTER : index;
        insn->scale = 1 << (*p >> 6);
        base = *p & 7;
    }
    p++;
    if (mod == 0 && base == RBP) {
        uint64_t from = rm == 4 ? 0 : CODE + insn->decoded.length;

        put32(p, choose_address() - from - insn->offset);
        insn->offset += from;
    } else {
        insn->base = base | (rex & REX_B ? 8 : 0);
    }
    memcpy(&displacement, p, sizeof(displacement));
    insn->offset += mod == 1 ? (int8_t)*p :
                    mod == 2 || insn->base == NO_REGISTER ? displacement : 0;
}

static bool is_opcode(int map, uint8_t byte)
{
    static const char others[] =
        "\x0f\x26\x2e\x36\x3e\x64\x65\x66\x67\xc4\xc5\xf0\xf2\xf3";

    if (map == 0) {
        return (byte & 0xf0) != 0x40 && !memchr(others, byte, strlen(others));
    }
    /* Nor will a system call do. */
    return map > 1 || (byte != 0x38 && byte != 0x3a && byte != 0x05);
}

static bool try_instruction(uint32_t features, bool vex, int map,
                            uint8_t opcode, Instruction *insn)
{
    uint8_t *p, *end;
    int prefixes, rex;

    *insn = (Instruction) { .base = NO_REGISTER, .index = NO_REGISTER };
    p = put_prefixes(insn->bytes);
    prefixes = p - insn->bytes;
    p = vex ? put_vex(p, map, &rex) : put_legacy_escape(p, map, &rex);
    *p++ = opcode;
    for (int i = 0; i < 12; i++) {
        p[i] = i > 0 && !below(3) ? below(4) : below(256);
    }
    *p |= below(3) ? 0 : 0xc0;
    cp_insn_decode(features, insn->bytes, &insn->decoded);
    if (insn->decoded.verdict != CP_INSN_NATIVE) {
        return false;
    }

    end = insn->bytes + insn->decoded.length;
    insn->has_modrm = insn->bytes + insn->decoded.head > p;
    insn->has_memory = insn->has_modrm && *p < 0xc0;
    insn->repeats = !map && !insn->has_modrm &&
                    (has_prefix(insn, p - insn->bytes, 0xf2) ||
                     has_prefix(insn, p - insn->bytes, 0xf3));
    insn->offset = has_prefix(insn, prefixes, 0x65) ? GS_BASE : 0;
    if (insn->has_memory) {
        parse_address(insn, p, rex);
    } else if (insn->decoded.flow >= CP_FLOW_CALL) {
        /* Past the way out, into the breakpoints that fill the page. */
        put32(p, 48 + below(70));
    } else if (!insn->has_modrm && end - p >= 4 && below(2)) {
        put32(p, choose_address());
        put32(p + 4, 0);
    }
    cp_insn_decode(features, insn->bytes, &insn->decoded);
    return true;
}

/* Floating point has more special cases than all the rest. */
static void choose_arithmetic(int *map, uint8_t *opcode)
{
    static const struct {
        uint8_t map, first, last;
    } ranges[] = {
        { 1, 0x2a, 0x2f }, { 1, 0x51, 0x51 }, { 1, 0x58, 0x5b },
        { 1, 0x58, 0x5f }, { 1, 0x5c, 0x5f }, { 1, 0x7c, 0x7d },
        { 1, 0xc2, 0xc2 }, { 1, 0xe6, 0xe6 }, { 2, 0x13, 0x13 },
        { 2, 0x96, 0x9f }, { 2, 0xa6, 0xaf }, { 2, 0xb6, 0xbf },
        { 3, 0x08, 0x0b }, { 3, 0x1d, 0x1d },
    };
    int i = below(ARRAY_SIZE(ranges));

    *map = ranges[i].map;
    *opcode = ranges[i].first + below(ranges[i].last - ranges[i].first + 1);
}

static void make_one(uint32_t features, Instruction *insn)
{
    for (;;) {
        int kind = below(7), map = kind % 4 + kind / 4;
        uint8_t opcode = below(256);

        if (!below(10)) {
            choose_arithmetic(&map, &opcode);
        }
        /* Give those with few valid forms their share. */
        for (int i = 0; i < 16 && is_opcode(map, opcode); i++) {
            if (try_instruction(features, kind >= 4, map, opcode, insn)) {
                return;
            }
        }
    }
}

static bool is_some(int flags)
{
    return flags && flags != CP_FLAGS;
}

/* TCG has other code for a flag that it can trace to the last instruction. */
static void add_sequel(uint32_t features, Instruction *insn)
{
    CpInsn *both = &insn->decoded;
    Instruction second;
    const CpInsn *next = &second.decoded;

    do {
        make_one(features, &second);
    } while (second.has_memory || (next->reads & both->undefined) ||
             !(next->reads || is_some(next->writes | next->undefined)));

    memcpy(insn->bytes + both->length, second.bytes, next->length);
    insn->sequel = both->length;
    both->length += next->length;
    both->reads |= next->reads & ~both->writes;
    both->writes |= next->writes;
    both->undefined = (both->undefined & ~next->writes) | next->undefined;
}

void make_instruction(uint32_t features, Instruction *insn)
{
    make_one(features, insn);
    if ((insn->decoded.writes | insn->decoded.undefined) && below(3)) {
        add_sequel(features, insn);
    }
}

static void aim_operand(const Instruction *insn, Input *input)
{
    uint64_t *regs = input->state.regs;
    int64_t rest = input->address - insn->offset;

    if (insn->base == NO_REGISTER) {
        input->address = insn->offset;
        if (insn->index != NO_REGISTER) {
            regs[insn->index] = below(2) * 32;
            input->address += regs[insn->index] * insn->scale;
        }
    } else if (insn->base == insn->index) {
        regs[insn->base] = rest / (1 + insn->scale);
    } else if (insn->index == NO_REGISTER) {
        regs[insn->base] = rest;
    } else {
        regs[insn->base] = rest - regs[insn->index] * insn->scale;
    }
}

static uint32_t choose_mxcsr(void)
{
    const uint32_t modes = 0xe040, sticky = 0x3f;
    uint32_t bits = random_bits();

    return (below(3) ? MXCSR_MASKS : bits & MXCSR_MASKS) |
           (below(4) ? bits & modes : 0) | (below(3) ? 0 : bits & sticky);
}

void make_input(const Instruction *insn, Input *input)
{
    const uint64_t *pool = choose_pool();
    uint64_t *regs = input->state.regs;

    for (int i = 0; i < 16; i++) {
        memcpy(input->state.vectors[i], choose_values(pool), 32);
        regs[i] = i && !below(8) ? regs[below(i)] : nasty_integer();
    }
    memcpy(input->memory, choose_values(pool), sizeof(input->memory));
    if (!below(8)) {
        /* What compare-and-exchange hopes for. */
        input->memory[0] = regs[RAX];
        input->memory[1] = regs[RDX];
    }
    input->state.flags = random_bits() & (CP_FLAGS | FLAG_DF);
    input->state.mxcsr = choose_mxcsr();
    input->address = choose_address();

    /* Any instruction may have an operand that is implied. */
    if (below(8)) {
        regs[RSP] = choose_address();
    }
    if (!insn->has_modrm && below(4)) {
        regs[RBX] = choose_address();
        regs[RBP] = choose_address();
        regs[RSI] = choose_address();
        regs[RDI] = choose_address();
    }
    if (insn->repeats) {
        regs[RCX] = below(2) ? below(3) : below(300);
    }
    if (insn->has_memory) {
        aim_operand(insn, input);
        /* Of a store's page fault and an SSE exception, either may be first. */
        if (input->address < WRITABLE || input->address > READABLE - 32) {
            input->state.mxcsr |= MXCSR_MASKS;
        }
    }
}
