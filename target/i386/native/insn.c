/*
 * The length of a 64-bit instruction, and whether the host's CPU may run it
 *
 * An instruction's prefixes and operands are collected as its "form", in the
 * bits of the traits in opcodes.h that forbid or allow them.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "opcodes.h"

enum {
    PREFIX_66       = 1 << 0,
    PREFIX_REX      = 1 << 1,
    PREFIX_FS       = 1 << 2,
    PREFIX_GS       = 1 << 3,
    PREFIX_CS_DS    = 1 << 4,   /* hints for branches, and padding */
    PREFIX_ES_SS    = 1 << 5,
    PREFIX_SEGMENTS = PREFIX_FS | PREFIX_GS | PREFIX_CS_DS | PREFIX_ES_SS,
    /* The other prefixes are forms. */
    PREFIX_FORMS    = NO_67 | LOCK | REP | REPNE,
};

static const uint32_t prefix_bits[256] = {
    [0x26] = PREFIX_ES_SS, [0x2e] = PREFIX_CS_DS,
    [0x36] = PREFIX_ES_SS, [0x3e] = PREFIX_CS_DS,
    [0x40 ... 0x4f] = PREFIX_REX,
    [0x64] = PREFIX_FS, [0x65] = PREFIX_GS, [0x66] = PREFIX_66, [0x67] = NO_67,
    [0xf0] = LOCK, [0xf2] = REPNE, [0xf3] = REP,
};

typedef struct Decoder {
    const uint8_t *next;
    uint32_t prefixes;
    uint32_t form;
    bool refused;       /* it is for TCG, whatever its entry says */
    bool senseless;     /* no program has a use for its prefixes */
    int map;            /* 0 for one byte; then 0F, 0F 38, 0F 3A and others */
    int selector;       /* P_NONE, P_66, P_F3 or P_F2 */
    uint8_t opcode;
} Decoder;

static uint32_t feature_if(uint32_t word, int bit, CpFeature feature)
{
    return (word >> bit & 1) << feature;
}

uint32_t cp_insn_features(const CpIsa *isa)
{
    /* TCG takes some of BMI2 for BMI1, and SSE2 stands for SSE too. */
    uint32_t bmi2 = isa->leaf7_ebx & isa->leaf7_ebx << 5;
    uint32_t sse2 = isa->leaf1_edx & isa->leaf1_edx << 1;

    return 1 << F_BASE |
           feature_if(isa->leaf1_edx, 8, F_CX8) |
           feature_if(isa->leaf1_edx, 15, F_CMOV) |
           feature_if(sse2, 26, F_SSE2) |
           feature_if(isa->leaf1_ecx, 0, F_SSE3) |
           feature_if(isa->leaf1_ecx, 1, F_PCLMUL) |
           feature_if(isa->leaf1_ecx, 9, F_SSSE3) |
           feature_if(isa->leaf1_ecx, 12, F_FMA) |
           feature_if(isa->leaf1_ecx, 13, F_CX16) |
           feature_if(isa->leaf1_ecx, 19, F_SSE41) |
           feature_if(isa->leaf1_ecx, 20, F_SSE42) |
           feature_if(isa->leaf1_ecx, 22, F_MOVBE) |
           feature_if(isa->leaf1_ecx, 23, F_POPCNT) |
           feature_if(isa->leaf1_ecx, 25, F_AES) |
           feature_if(isa->leaf1_ecx, 28, F_AVX) |
           feature_if(isa->leaf1_ecx, 29, F_F16C) |
           feature_if(isa->leaf7_ebx, 3, F_BMI1) |
           feature_if(isa->leaf7_ebx, 5, F_AVX2) |
           feature_if(bmi2, 8, F_BMI2) |
           feature_if(isa->leaf7_ebx, 19, F_ADX) |
           feature_if(isa->leaf7_ebx, 29, F_SHA) |
           feature_if(isa->leaf7_ecx, 9, F_VAES) |
           feature_if(isa->ext1_ecx, 0, F_SAHF) |
           !!isa->x87_traps << F_X87_TRAPS;
}

static bool several(uint32_t bits)
{
    return bits & (bits - 1);
}

static void read_legacy_prefixes(Decoder *d)
{
    const uint8_t *limit = d->next + CP_INSN_MAX;

    /* A REX that does not come last means nothing, but TCG obeys it. */
    while (prefix_bits[d->next[0]] && d->next < limit) {
        if (prefix_bits[d->next[0]] == PREFIX_REX && !prefix_bits[d->next[1]]) {
            break;
        }
        d->prefixes |= prefix_bits[*d->next++];
    }
    d->refused = (d->prefixes & PREFIX_REX) ||
                 several(d->prefixes & (REP | REPNE)) ||
                 several(d->prefixes & PREFIX_SEGMENTS);
    d->senseless = d->refused || (d->prefixes & PREFIX_ES_SS);
    d->form = (d->prefixes ? NO_PREFIX : 0) | (d->prefixes & PREFIX_FORMS) |
              (d->prefixes & PREFIX_66 ? NO_16 : 0);
    d->selector = d->prefixes & REPNE ? P_F2 : d->prefixes & REP ? P_F3 :
                  d->prefixes & PREFIX_66 ? P_66 : P_NONE;
}

static void read_rex(Decoder *d)
{
    bool rex = (*d->next & 0xf0) == 0x40, wide = (*d->next & 0xf8) == 0x48;

    d->next += rex;
    d->prefixes |= rex * PREFIX_REX;
    d->form &= ~(wide * NO_16);
    d->form |= rex * NO_PREFIX | NO_W0 << wide | NO_LEGACY;
}

/* Read the @size bytes after the first of VEX, XOP or EVEX, and the opcode. */
static void read_vex(Decoder *d, int size)
{
    uint8_t last = d->next[size > 1];

    if (d->prefixes & (PREFIX_66 | PREFIX_REX | LOCK | REP | REPNE)) {
        d->refused = d->senseless = true;
    }
    d->selector = last & 3;
    d->form = NO_VEX | (d->form & NO_67) |
              (size > 1 && (last & 0x80) ? NO_W1 : NO_W0) |
              (last & 4 ? NO_256 : NO_128) |
              (~last & 0x78 ? VVVV : 0);
    d->next += size;
    d->opcode = *d->next++;
}

static void read_opcode(Decoder *d)
{
    int map;

    d->opcode = *d->next++;
    switch (d->opcode) {
    case 0x0f:
        d->map = *d->next == 0x38 ? 2 : *d->next == 0x3a ? 3 : 1;
        d->next += d->map > 1;
        d->opcode = *d->next++;
        break;
    case 0x90:      /* TCG takes PAUSE with a REX for XCHG. */
        d->refused |= (d->prefixes & REP) && (d->prefixes & PREFIX_REX);
        break;
    case 0xc5:
        d->map = 1;
        read_vex(d, 1);
        break;
    case 0xc4:
        map = *d->next & 0x1f;
        if (map >= 1 && map <= 3) {
            d->map = map;
            read_vex(d, 2);
        }
        break;
    case 0x8f:      /* XOP */
        map = *d->next & 0x1f;
        if (map >= 8 && map <= 10) {
            d->map = map;
            d->refused = true;
            read_vex(d, 2);
        }
        break;
    case 0x62:      /* EVEX */
        map = *d->next & 0xf;
        if (map >= 1 && map <= 6 && map != 4 && (d->next[1] & 4)) {
            d->map = map;
            d->refused = true;
            read_vex(d, 3);
        }
        break;
    }
}

/* Put into @op what @more adds to it. */
static void refine(CpOpcode *op, const CpOpcode *more)
{
    uint32_t traits = op->traits;
    uint8_t immediate = op->immediate;

    *op = *more;
    op->traits |= traits;
    op->immediate |= immediate;
}

static void look_up_prefixed(Decoder *d, CpOpcode *op)
{
    *op = (CpOpcode) { .traits = MODRM };
    if (d->map == 1 && (cp_opcodes[1][d->opcode].traits & BY_PREFIX)) {
        *op = cp_opcodes[1][d->opcode];
    } else if (d->map == 3 || d->map == 8) {
        op->immediate = IMM_8;
    } else if (d->map == 10) {
        op->immediate = IMM_32;
    }
    if (d->map <= 3) {
        refine(op, &cp_prefixed_opcodes[d->map - 1][d->opcode][d->selector]);
    }
    if (d->selector >= P_F3 && (d->prefixes & PREFIX_66) &&
        !(op->traits & INTEGER)) {
        d->refused = true;
    }
    d->form &= ~(REP | REPNE);
}

static void look_up(Decoder *d, CpOpcode *op)
{
    *op = cp_opcodes[d->map & 1][d->opcode];
    if (d->map > 1 || (d->form & NO_VEX) || (op->traits & BY_PREFIX)) {
        look_up_prefixed(d, op);
    }
    if (op->group) {
        refine(op, &cp_opcode_groups[op->group][*d->next >> 3 & 7]);
    }
}

/* Read all that follows the opcode of the instruction at @code. */
static void read_operands(Decoder *d, const CpOpcode *op, const uint8_t *code,
                          CpInsn *insn)
{
    static const uint8_t immediate_sizes[][4] = {
        /* The operand has 32, 16 or 64 bits. */
        [IMM_8] = { 1, 1, 1 },
        [IMM_16] = { 2, 2, 2 },
        [IMM_24] = { 3, 3, 3 },
        [IMM_32] = { 4, 2, 4 },
        [IMM_64] = { 4, 2, 8 },
        [IMM_ADDRESS] = { 8, 8, 8 },
    };
    int size = immediate_sizes[op->immediate][d->form & NO_W1 ? 2 :
                                              d->form & NO_16 ? 1 : 0];

    if (op->immediate == IMM_ADDRESS && (d->form & NO_67)) {
        size = 4;
    }
    insn->distance = size == 1 ? (int8_t)*d->next : cp_read_le32(d->next);
    insn->has_modrm = op->traits & MODRM;
    if (insn->has_modrm) {
        insn->head = d->next + 1 - code;
        d->form |= *d->next >= 0xc0 ? NO_REG : NO_MEM;
        d->next += 1 + cp_address_size(d->next);
    } else {
        insn->head = d->next - code;
    }
    d->next += size;
    insn->length = d->next - code;
}

static uint32_t needed_features(const Decoder *d, const CpOpcode *op)
{
    uint32_t needs = 1 << op->feature;

    if ((d->form & NO_VEX) && !(op->traits & INTEGER)) {
        needs |= 1 << F_AVX;
    }
    if (((d->form & NO_256) && (op->traits & AVX2_IF_256)) ||
        ((d->form & NO_REG) && (op->traits & AVX2_IF_REG))) {
        needs |= 1 << F_AVX2;
    }
    if ((d->form & NO_256) && (op->traits & VAES_IF_256)) {
        needs |= 1 << F_VAES;
    }
    if (op->feature == F_CX8 && (d->form & NO_W1)) {
        needs |= 1 << F_CX16;
    }
    return needs;
}

static bool form_is_allowed(const Decoder *d, const CpOpcode *op,
                            uint32_t features)
{
    uint32_t traits = op->traits, needs = needed_features(d, op);

    if (d->form & NO_REG) {
        traits = (traits & ~LOCK) | (traits & VVVV_IF_REG ? VVVV : 0);
    }
    return !((d->form & (traits ^ OPT_IN)) | (needs & ~features) | d->refused);
}

/* A shift by 0 keeps the flags, and only one by 1 defines OF. */
static void set_shift_flags(const Decoder *d, const CpOpcode *op, CpInsn *insn)
{
    int bits = !d->map && !(d->opcode & 1) ? 8 : d->form & NO_16 ? 16 :
               d->form & NO_W1 ? 64 : 32;
    int count = op->immediate ? d->next[-1] & (bits == 64 ? 63 : 31) : 1;

    if (op->traits & BY_CL) {
        count = 31;
        insn->writes = 0;
    } else if (!count) {
        insn->writes = 0;
    }
    if (count > 1) {
        insn->undefined |= CP_OF;
    }
    if (count >= bits && (op->traits & SHIFT)) {
        insn->undefined |= CP_CF;
    }
    /* Through the carry, a small operand may come full circle. */
    if (count > bits && op->reads) {
        insn->writes = 0;
    }
}

void cp_insn_decode_any(uint32_t features, const uint8_t *code, CpInsn *insn)
{
    Decoder d = { .next = code };
    CpOpcode op;

    read_legacy_prefixes(&d);
    read_rex(&d);
    read_opcode(&d);
    look_up(&d, &op);
    read_operands(&d, &op, code, insn);

    insn->verdict = op.verdict;
    insn->flow = op.flow;
    insn->pads = op.traits & PADS;
    insn->solitary = (op.traits & SOLITARY) && !(op.traits & d.form & NO_MEM);
    insn->reads = op.reads;
    insn->writes = d.form & (REP | REPNE) ? 0 : op.writes;
    insn->undefined = op.undefined;
    if (op.traits & (SHIFT | ROTATE)) {
        set_shift_flags(&d, &op, insn);
    }
    if (op.verdict != CP_INSN_TCG && !form_is_allowed(&d, &op, features)) {
        insn->verdict = CP_INSN_TCG;
    }
    insn->odd = d.senseless || (op.traits & ODD);
    if (insn->length > CP_INSN_MAX) {
        *insn = (CpInsn) {
            .length = 1, .head = CP_INSN_MAX, .verdict = CP_INSN_FAULTS,
            .odd = true,
        };
    }
}
