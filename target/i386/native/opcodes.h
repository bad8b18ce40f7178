/*
 * The decoder's tables, and what its files share
 *
 * The tables are an allow-list: an empty entry is left to TCG.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_OPCODES_H
#define CP_NATIVE_OPCODES_H

#include "insn.h"

typedef enum CpFeature {
    F_BASE, F_CX8, F_CMOV, F_SSE2, F_SSE3, F_PCLMUL, F_SSSE3, F_FMA, F_CX16,
    F_SSE41, F_SSE42, F_MOVBE, F_POPCNT, F_AES, F_AVX, F_F16C, F_BMI1, F_AVX2,
    F_BMI2, F_ADX, F_SHA, F_VAES, F_SAHF, F_X87_TRAPS,
} CpFeature;

typedef enum CpImmediate {
    IMM_NONE,
    IMM_8,
    IMM_16,
    IMM_24,
    IMM_32,         /* 16 bits with a 16-bit operand */
    IMM_64,         /* as wide as the operand */
    IMM_ADDRESS,
} CpImmediate;

/* The prefix that is part of a vector opcode, numbered as in VEX. */
enum { P_NONE, P_66, P_F3, P_F2, P_COUNT };

enum {
    MODRM       = 1 << 0,
    ODD         = 1 << 1,
    SOLITARY    = 1 << 2,   /* with NO_MEM, only its register forms */
    PADS        = 1 << 3,
    SHIFT       = 1 << 4,   /* the flags depend on the count, as below */
    ROTATE      = 1 << 5,
    BY_CL       = 1 << 6,
    BY_PREFIX   = 1 << 7,   /* look in cp_prefixed_opcodes */

    /* An instruction with one of these forms is left to TCG... */
    NO_REG      = 1 << 8,   /* ModRM names a register */
    NO_MEM      = 1 << 9,
    NO_16       = 1 << 10,  /* a 16-bit operand size */
    NO_67       = 1 << 11,
    NO_W0       = 1 << 12,
    NO_W1       = 1 << 13,
    NO_128      = 1 << 14,  /* VEX.L */
    NO_256      = 1 << 15,
    NO_VEX      = 1 << 16,
    NO_LEGACY   = 1 << 17,
    NO_PREFIX   = 1 << 18,  /* any at all */
    /* ...and with one of these, unless its entry has it. */
    LOCK        = 1 << 19,
    REP         = 1 << 20,
    REPNE       = 1 << 21,
    VVVV        = 1 << 22,  /* VEX names a register */
    OPT_IN      = LOCK | REP | REPNE | VVVV,

    VVVV_IF_REG = 1 << 23,
    AVX2_IF_256 = 1 << 24,
    AVX2_IF_REG = 1 << 25,
    VAES_IF_256 = 1 << 26,
    INTEGER     = 1 << 27,  /* needs no AVX with VEX, and 66 may be a size */
};

typedef struct CpOpcode {
    uint32_t traits;
    uint16_t reads, writes, undefined;
    uint8_t verdict;        /* CpVerdict */
    uint8_t flow;           /* CpFlow */
    uint8_t immediate;      /* CpImmediate */
    uint8_t feature;        /* CpFeature */
    /*
     * If not 0, the row of cp_opcode_groups in which ModRM selects the rest.
     * The traits of both add up, and either may name the immediate.
     */
    uint8_t group;
} CpOpcode;

/* Opcodes of one byte, and those after 0F. */
extern const CpOpcode cp_opcodes[2][256];
/* Those after 0F, 0F 38 and 0F 3A, or in VEX's maps, that a prefix selects. */
extern const CpOpcode cp_prefixed_opcodes[3][256][P_COUNT];
extern const CpOpcode cp_opcode_groups[][8];

/* cp_insn_decode() without its shortcuts. */
void cp_insn_decode_any(uint32_t features, const uint8_t *code, CpInsn *insn);

static inline int32_t cp_read_le32(const uint8_t *p)
{
    return p[0] | p[1] << 8 | p[2] << 16 | (uint32_t)p[3] << 24;
}

static inline bool cp_modrm_is_relative(uint8_t modrm)
{
    return (modrm & 0xc7) == 0x05;
}

/* Has the ModRM at @p a SIB with a displacement in place of its base? */
static inline bool cp_sib_lacks_base(const uint8_t *p)
{
    return ((p[0] | p[1] << 8) & 0x07c7) == 0x0504;
}

/* The bytes of SIB and displacement that follow the ModRM at @p. */
static inline int cp_address_size(const uint8_t *p)
{
    static const uint8_t sizes[4][8] = {
        { 0, 0, 0, 0, 1, 4, 0, 0 },
        { 1, 1, 1, 1, 2, 1, 1, 1 },
        { 4, 4, 4, 4, 5, 4, 4, 4 },
    };

    return sizes[p[0] >> 6][p[0] & 7] + 4 * cp_sib_lacks_base(p);
}

#endif
