/*
 * The decoder's tables
 *
 * An instruction is native if Intel's CPUs, AMD's and TCG all give it the same
 * results, and TCG touches no memory for it that they would not.  The undefined
 * flags are those of either vendor's manual.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "opcodes.h"

#define ENTRY(v, t, ...) { .verdict = CP_INSN_##v, .traits = t, __VA_ARGS__ }
#define RUN(...)        ENTRY(NATIVE, __VA_ARGS__)
#define TCG(...)        ENTRY(TCG, __VA_ARGS__)
#define FAULTS(...)     ENTRY(FAULTS, __VA_ARGS__)
#define INVALID         FAULTS(ODD)
#define GROUP(g, t, ...) TCG(MODRM | t, .group = G_##g, __VA_ARGS__)

#define IMM(size)       .immediate = IMM_##size
#define FLOW(kind)      .flow = CP_FLOW_##kind
#define NEEDS(name)     .feature = F_##name

/* What happens to the flags. */
#define SETS            .writes = CP_FLAGS
#define SETS_BUT(flags) SETS, .undefined = flags
#define CARRIES         SETS, .reads = CP_CF
#define LOGIC           SETS_BUT(CP_AF)
#define COUNTS          .writes = CP_FLAGS & ~CP_CF
#define MULTIPLIES      SETS_BUT(CP_SF | CP_ZF | CP_AF | CP_PF)
#define TESTS_BIT       SETS_BUT(CP_FLAGS & ~CP_CF)
#define FINDS_BIT       SETS_BUT(CP_FLAGS & ~CP_ZF)
#define COUNTS_ZEROS    SETS_BUT(CP_FLAGS & ~(CP_CF | CP_ZF))
#define MASKS_BITS      SETS_BUT(CP_AF | CP_PF)
#define ROTATES         .writes = CP_CF | CP_OF

/* x87, but for the forms that do not wait for a pending exception */
#define WAITS(t)        FAULTS(t, NEEDS(X87_TRAPS))

/* With a 16-bit operand, AMD cuts the target to 16 bits and Intel does not. */
#define NEAR (NO_16 | REPNE)
/* With 67, CPUs differ in when they clear the registers' upper halves. */
#define STRING (NO_67 | REP)

#define ARITHMETIC(op, lock, ...)                                           \
    [op ... op + 1] = RUN(MODRM | lock, __VA_ARGS__),                       \
    [op + 2 ... op + 3] = RUN(MODRM, __VA_ARGS__),                          \
    [op + 4] = RUN(0, IMM(8), __VA_ARGS__),                                 \
    [op + 5] = RUN(0, IMM(32), __VA_ARGS__)

#define CONDITIONS(op, ...)                                                 \
    [op ... op + 1] = RUN(__VA_ARGS__, .reads = CP_OF),                     \
    [op + 2 ... op + 3] = RUN(__VA_ARGS__, .reads = CP_CF),                 \
    [op + 4 ... op + 5] = RUN(__VA_ARGS__, .reads = CP_ZF),                 \
    [op + 6 ... op + 7] = RUN(__VA_ARGS__, .reads = CP_CF | CP_ZF),         \
    [op + 8 ... op + 9] = RUN(__VA_ARGS__, .reads = CP_SF),                 \
    [op + 10 ... op + 11] = RUN(__VA_ARGS__, .reads = CP_PF),               \
    [op + 12 ... op + 13] = RUN(__VA_ARGS__, .reads = CP_SF | CP_OF),       \
    [op + 14 ... op + 15] = RUN(__VA_ARGS__, .reads = CP_SF | CP_OF | CP_ZF)

enum {
    G_ARITHMETIC = 1, G_POP, G_SHIFT, G_MOV, G_UNARY_8, G_UNARY, G_INC_8, G_INC,
    G_PREFETCH, G_BIT, G_CMPXCHG, G_STATE, G_VECTOR_SHIFT, G_VECTOR_SHIFT_64,
    G_LOWEST_BIT, G_X87_STORES, G_X87_CONTROL,
};

#define UNARY(size) {                                                       \
    [0] = RUN(0, IMM(size), LOGIC),                 /* test */              \
    [1] = TCG(ODD, IMM(size)),                                              \
    [2] = RUN(LOCK),                                /* not */               \
    [3] = RUN(LOCK, SETS),                          /* neg */               \
    [4 ... 5] = RUN(0, MULTIPLIES),                                         \
    [6 ... 7] = RUN(0, SETS_BUT(CP_FLAGS)),         /* div */               \
}

const CpOpcode cp_opcode_groups[][8] = {
    [G_ARITHMETIC] = {
        RUN(LOCK, SETS), RUN(LOCK, LOGIC), RUN(LOCK, CARRIES),
        RUN(LOCK, CARRIES), RUN(LOCK, LOGIC), RUN(LOCK, SETS), RUN(LOCK, LOGIC),
        RUN(0, SETS),
    },
    [G_POP] = { RUN(NO_16), [1 ... 7] = INVALID },
    [G_SHIFT] = {
        [0 ... 1] = RUN(ROTATE, ROTATES),
        [2 ... 3] = RUN(ROTATE, ROTATES, .reads = CP_CF),
        [4 ... 5] = RUN(SHIFT, LOGIC),
        [6] = TCG(ODD),
        [7] = RUN(SHIFT, LOGIC),
    },
    [G_MOV] = {
        [0] = RUN(0),
        [1 ... 6] = INVALID,
        [7] = TCG(0),                               /* xabort, xbegin */
    },
    [G_UNARY_8] = UNARY(8),
    [G_UNARY] = UNARY(32),
    [G_INC_8] = { [0 ... 1] = RUN(LOCK, COUNTS), [2 ... 7] = INVALID },
    [G_INC] = {
        [0 ... 1] = RUN(LOCK, COUNTS),
        [2] = RUN(NEAR, FLOW(CALL_INDIRECT)),
        [3] = TCG(ODD),                             /* far call */
        [4] = RUN(NEAR, FLOW(END)),
        [5] = TCG(ODD),                             /* far jump */
        [6] = RUN(NO_16),                           /* push */
        [7] = INVALID,
    },
    [G_PREFETCH] = { [0 ... 1] = RUN(NO_REG) },
    [G_BIT] = {
        [0 ... 3] = INVALID,
        [4] = RUN(0, TESTS_BIT),
        [5 ... 7] = RUN(LOCK, TESTS_BIT),
    },
    [G_CMPXCHG] = {
        [1] = RUN(LOCK | NO_REG | NO_VEX, NEEDS(CX8), .writes = CP_ZF),
    },
    [G_STATE] = {
        [2 ... 3] = RUN(NO_REG | NO_256, NEEDS(SSE2)),  /* ldmxcsr, stmxcsr */
        [5 ... 7] = RUN(NO_MEM | NO_VEX, NEEDS(SSE2)),  /* fences */
    },
    [G_VECTOR_SHIFT] = {
        [2] = RUN(0, NEEDS(SSE2)),
        [4] = RUN(0, NEEDS(SSE2)),
        [6] = RUN(0, NEEDS(SSE2)),
    },
    [G_VECTOR_SHIFT_64] = {
        [2 ... 3] = RUN(0, NEEDS(SSE2)),
        [6 ... 7] = RUN(0, NEEDS(SSE2)),
    },
    [G_LOWEST_BIT] = { [1 ... 3] = RUN(0, NEEDS(BMI1), MASKS_BITS) },
    [G_X87_STORES] = {
        [0 ... 5] = WAITS(0),
        [6 ... 7] = WAITS(NO_MEM),                  /* fnstenv, fnstcw... */
    },
    [G_X87_CONTROL] = {
        [0 ... 3] = WAITS(0),
        [4] = WAITS(NO_REG),                        /* fninit, fnstsw... */
        [5 ... 7] = WAITS(0),
    },
};

/* The decoder deals with prefixes and escapes before it looks here. */
const CpOpcode cp_opcodes[2][256] = { {
    ARITHMETIC(0x00, LOCK, SETS),                   /* add */
    [0x06 ... 0x07] = INVALID,
    ARITHMETIC(0x08, LOCK, LOGIC),                  /* or */
    [0x0e] = INVALID,
    ARITHMETIC(0x10, LOCK, CARRIES),                /* adc */
    [0x16 ... 0x17] = INVALID,
    ARITHMETIC(0x18, LOCK, CARRIES),                /* sbb */
    [0x1e ... 0x1f] = INVALID,
    ARITHMETIC(0x20, LOCK, LOGIC),                  /* and */
    [0x27] = INVALID,
    ARITHMETIC(0x28, LOCK, SETS),                   /* sub */
    [0x2f] = INVALID,
    ARITHMETIC(0x30, LOCK, LOGIC),                  /* xor */
    [0x37] = INVALID,
    ARITHMETIC(0x38, 0, SETS),                      /* cmp */
    [0x3f] = INVALID,
    [0x50 ... 0x5f] = RUN(NO_16),                   /* push, pop */
    [0x60 ... 0x62] = INVALID,
    [0x63] = RUN(MODRM | NO_16),                    /* movsxd */
    [0x68] = RUN(NO_16, IMM(32)),                   /* push */
    [0x69] = RUN(MODRM, IMM(32), MULTIPLIES),
    [0x6a] = RUN(NO_16, IMM(8)),                    /* push */
    [0x6b] = RUN(MODRM, IMM(8), MULTIPLIES),
    [0x6c ... 0x6f] = FAULTS(ODD),                  /* ins, outs */
    CONDITIONS(0x70, NEAR, IMM(8), FLOW(BRANCH)),
    [0x80] = GROUP(ARITHMETIC, 0, IMM(8)),
    [0x81] = GROUP(ARITHMETIC, 0, IMM(32)),
    [0x82] = INVALID,
    [0x83] = GROUP(ARITHMETIC, 0, IMM(8)),
    [0x84 ... 0x85] = RUN(MODRM, LOGIC),            /* test */
    [0x86 ... 0x87] = RUN(MODRM | LOCK),            /* xchg */
    [0x88 ... 0x8b] = RUN(MODRM),                   /* mov */
    [0x8c] = TCG(MODRM | ODD),                      /* from a segment */
    [0x8d] = RUN(MODRM | NO_REG),                   /* lea */
    [0x8e] = TCG(MODRM | ODD),                      /* to a segment */
    [0x8f] = GROUP(POP, 0),
    [0x90] = RUN(PADS | REP),                       /* nop; with F3, pause */
    [0x91 ... 0x99] = RUN(0),                       /* xchg, cbw, cwd */
    [0x9a] = INVALID,
    [0x9b] = WAITS(0),                              /* fwait */
    [0x9c ... 0x9d] = TCG(ODD),                     /* pushf, popf */
    [0x9e] = RUN(ODD, NEEDS(SAHF), .writes = CP_FLAGS & ~CP_OF),
    [0x9f] = TCG(ODD),                              /* lahf */
    [0xa0 ... 0xa3] = RUN(ODD, IMM(ADDRESS)),       /* mov */
    [0xa4 ... 0xa5] = RUN(STRING),                  /* movs */
    /* cmps and scas set the flags too, but not if they are repeated 0 times. */
    [0xa6 ... 0xa7] = RUN(STRING | REPNE, SETS),
    [0xa8] = RUN(0, IMM(8), LOGIC),                 /* test */
    [0xa9] = RUN(0, IMM(32), LOGIC),
    [0xaa ... 0xad] = RUN(STRING),                  /* stos, lods */
    [0xae ... 0xaf] = RUN(STRING | REPNE, SETS),
    [0xb0 ... 0xb7] = RUN(0, IMM(8)),               /* mov */
    [0xb8 ... 0xbf] = RUN(0, IMM(64)),
    [0xc0 ... 0xc1] = GROUP(SHIFT, 0, IMM(8)),
    [0xc2] = RUN(NEAR, IMM(16), FLOW(END)),         /* ret */
    [0xc3] = RUN(NEAR | REP, FLOW(END)),
    [0xc4] = INVALID,
    [0xc6] = GROUP(MOV, 0, IMM(8)),
    [0xc7] = GROUP(MOV, 0, IMM(32)),
    [0xc8] = TCG(ODD, IMM(24)),                     /* enter */
    [0xc9] = RUN(NO_16),                            /* leave */
    [0xca] = TCG(ODD, IMM(16)),                     /* far return */
    [0xcb] = TCG(ODD),
    [0xcc] = FAULTS(0, FLOW(END)),                  /* int3 */
    [0xcd] = TCG(ODD, IMM(8)),                      /* int */
    [0xce] = INVALID,
    [0xcf] = TCG(ODD),                              /* iret */
    [0xd0 ... 0xd1] = GROUP(SHIFT, 0),
    [0xd2 ... 0xd3] = GROUP(SHIFT, BY_CL),
    [0xd4 ... 0xd6] = INVALID,
    [0xd7] = RUN(ODD | NO_67),                      /* xlat */
    [0xd8] = WAITS(MODRM),
    [0xd9] = GROUP(X87_STORES, 0),
    [0xda] = WAITS(MODRM),
    [0xdb] = GROUP(X87_CONTROL, 0),
    [0xdc] = WAITS(MODRM),
    [0xdd] = GROUP(X87_STORES, 0),
    [0xde] = WAITS(MODRM),
    [0xdf] = GROUP(X87_CONTROL, 0),
    [0xe0 ... 0xe1] = RUN(NO_16 | NO_67 | ODD, IMM(8), FLOW(BRANCH),
                          .reads = CP_ZF),          /* loopne, loope */
    [0xe2 ... 0xe3] = RUN(NO_16 | NO_67, IMM(8), FLOW(BRANCH)),
    [0xe4 ... 0xe7] = FAULTS(ODD, IMM(8)),          /* in, out */
    [0xe8] = RUN(NEAR, IMM(32), FLOW(CALL)),
    [0xe9] = RUN(NEAR, IMM(32), FLOW(JUMP)),
    [0xea] = INVALID,
    [0xeb] = RUN(NEAR, IMM(8), FLOW(JUMP)),
    [0xec ... 0xef] = FAULTS(ODD),                  /* in, out */
    [0xf1] = TCG(ODD),                              /* int1 */
    [0xf4] = FAULTS(0, FLOW(END)),                  /* hlt */
    [0xf5] = RUN(ODD, .reads = CP_CF, .writes = CP_CF),     /* cmc */
    [0xf6] = GROUP(UNARY_8, 0),
    [0xf7] = GROUP(UNARY, 0),
    [0xf8 ... 0xf9] = RUN(ODD, .writes = CP_CF),    /* clc, stc */
    [0xfa ... 0xfb] = FAULTS(ODD),                  /* cli, sti */
    [0xfc] = RUN(0),                                /* cld */
    [0xfd] = RUN(ODD),                              /* std */
    [0xfe] = GROUP(INC_8, 0),
    [0xff] = GROUP(INC, 0),
}, {
    [0x00] = TCG(MODRM | ODD),                      /* sldt and the like */
    [0x01] = TCG(MODRM | SOLITARY | NO_MEM),        /* xgetbv, rdtscp... */
    [0x02 ... 0x03] = TCG(MODRM),                   /* lar, lsl */
    [0x04] = INVALID,
    [0x05] = RUN(NO_PREFIX),                        /* syscall */
    [0x06 ... 0x09] = FAULTS(ODD),
    [0x0a] = INVALID,
    [0x0b] = RUN(0, FLOW(END)),                     /* ud2 */
    [0x0c] = INVALID,
    [0x0d] = GROUP(PREFETCH, 0),
    /* No CPU has both 3DNow! and tzcnt. */
    [0x0e] = FAULTS(ODD),
    [0x0f] = FAULTS(MODRM | ODD, IMM(8)),
    [0x10 ... 0x17] = TCG(MODRM | BY_PREFIX),
    [0x18] = RUN(MODRM | NO_REG),                   /* prefetch */
    [0x19 ... 0x1d] = TCG(MODRM),                   /* MPX and other hints */
    /* endbr64 and rdssp do nothing while CET is off. */
    [0x1e] = RUN(MODRM | NO_MEM | REP),
    [0x1f] = RUN(MODRM | PADS),                     /* nop */
    [0x20 ... 0x23] = FAULTS(ODD, IMM(8)),          /* control registers */
    [0x24 ... 0x27] = INVALID,
    [0x28 ... 0x2f] = TCG(MODRM | BY_PREFIX),
    [0x30] = FAULTS(ODD),                           /* wrmsr */
    [0x31] = FAULTS(0),                             /* rdtsc */
    [0x32] = FAULTS(ODD),                           /* rdmsr */
    [0x33] = TCG(SOLITARY),                         /* rdpmc */
    [0x34 ... 0x37] = TCG(ODD),                     /* sysenter to getsec */
    [0x39] = INVALID,
    [0x3b ... 0x3f] = INVALID,
    CONDITIONS(0x40, MODRM, NEEDS(CMOV)),
    [0x50 ... 0x6f] = TCG(MODRM | BY_PREFIX),
    [0x70 ... 0x73] = TCG(MODRM | BY_PREFIX, IMM(8)),
    [0x74 ... 0x76] = TCG(MODRM | BY_PREFIX),
    [0x77] = TCG(BY_PREFIX),
    [0x78] = TCG(MODRM, IMM(16)),                   /* SSE4A */
    [0x79 ... 0x7f] = TCG(MODRM | BY_PREFIX),
    CONDITIONS(0x80, NEAR, IMM(32), FLOW(BRANCH)),
    CONDITIONS(0x90, MODRM),                        /* setcc */
    [0xa0 ... 0xa1] = TCG(ODD),                     /* push and pop FS */
    [0xa2] = TCG(SOLITARY),                         /* cpuid */
    [0xa3] = RUN(MODRM, TESTS_BIT),
    /* In 16 bits, a count above 16 leaves the result undefined. */
    [0xa4] = RUN(MODRM | NO_16 | SHIFT, IMM(8), LOGIC),     /* shld */
    [0xa5] = RUN(MODRM | NO_16 | SHIFT | BY_CL, LOGIC),
    [0xa6 ... 0xa7] = TCG(MODRM),                   /* VIA's PadLock */
    [0xa8 ... 0xaa] = TCG(ODD),                     /* push and pop GS, rsm */
    [0xab] = RUN(MODRM | LOCK, TESTS_BIT),
    [0xac] = RUN(MODRM | NO_16 | SHIFT, IMM(8), LOGIC),     /* shrd */
    [0xad] = RUN(MODRM | NO_16 | SHIFT | BY_CL, LOGIC),
    [0xae] = TCG(MODRM | BY_PREFIX | SOLITARY),
    [0xaf] = RUN(MODRM, MULTIPLIES),
    [0xb0 ... 0xb1] = RUN(MODRM | LOCK, SETS),      /* cmpxchg */
    [0xb2] = TCG(MODRM | ODD),                      /* lss */
    [0xb3] = RUN(MODRM | LOCK, TESTS_BIT),
    [0xb4 ... 0xb5] = TCG(MODRM | ODD),             /* lfs, lgs */
    [0xb6 ... 0xb7] = RUN(MODRM),                   /* movzx */
    [0xb8] = TCG(MODRM | BY_PREFIX),
    [0xb9] = RUN(MODRM, FLOW(END)),                 /* ud1 */
    [0xba] = GROUP(BIT, 0, IMM(8)),
    [0xbb] = RUN(MODRM | LOCK, TESTS_BIT),
    [0xbc ... 0xbd] = TCG(MODRM | BY_PREFIX),
    [0xbe ... 0xbf] = RUN(MODRM),                   /* movsx */
    [0xc0 ... 0xc1] = RUN(MODRM | LOCK, SETS),      /* xadd */
    [0xc2] = TCG(MODRM | BY_PREFIX, IMM(8)),
    [0xc3] = TCG(MODRM | BY_PREFIX),
    [0xc4 ... 0xc6] = TCG(MODRM | BY_PREFIX, IMM(8)),
    [0xc7] = TCG(MODRM | BY_PREFIX | SOLITARY),
    [0xc8 ... 0xcf] = RUN(NO_16),                   /* bswap */
    [0xd0 ... 0xfe] = TCG(MODRM | BY_PREFIX),
    [0xff] = INVALID,
} };

#define V(feature, t, ...) RUN(t, NEEDS(feature), __VA_ARGS__)
#define SSE(...)        V(SSE2, __VA_ARGS__)
#define AVX(feature, t, ...) V(feature, NO_LEGACY | t, __VA_ARGS__)
#define BMI(feature, t, ...) AVX(feature, INTEGER | NO_256 | t, __VA_ARGS__)
#define INT(feature, t, ...) V(feature, INTEGER | NO_VEX | t, __VA_ARGS__)

/* The usual forms. */
#define SCALAR          (VVVV | NO_256)
#define PACKED_INT      (VVVV | AVX2_IF_256)

/* Without 66, most of these would be MMX. */
#define WITH_66(...)    { [P_66] = __VA_ARGS__ }
#define PS_PD(...)      { __VA_ARGS__, __VA_ARGS__ }
#define SS_SD(...)      { [P_F3] = __VA_ARGS__, __VA_ARGS__ }
#define PS_PD_SS_SD(packed, scalar) \
    { SSE(packed), SSE(packed), SSE(scalar), SSE(scalar) }

#define FMA_PACKED      WITH_66(AVX(FMA, VVVV))
#define FMA_SCALAR      WITH_66(AVX(FMA, SCALAR))
#define FMA(op)                                                             \
    [op ... op + 2] = FMA_PACKED, [op + 3] = FMA_SCALAR,                    \
    [op + 4] = FMA_PACKED, [op + 5] = FMA_SCALAR,                           \
    [op + 6] = FMA_PACKED, [op + 7] = FMA_SCALAR,                           \
    [op + 8] = FMA_PACKED, [op + 9] = FMA_SCALAR

/*
 * Left out on purpose:
 * - rcp and rsqrt, whose approximations differ;
 * - dpps and dppd, for which the manuals do not say which NaN wins;
 * - masked moves and gathers, for which TCG touches other memory, or which
 *   the hardware may leave half done;
 * - SSE4A, which leaves half of its result undefined.
 */
const CpOpcode cp_prefixed_opcodes[3][256][P_COUNT] = { {
    [0x10 ... 0x11] = PS_PD_SS_SD(0, VVVV_IF_REG | NO_256),     /* movups */
    [0x12] = { SSE(SCALAR), SSE(SCALAR | NO_REG), V(SSE3, 0), V(SSE3, 0) },
    [0x13] = PS_PD(SSE(NO_REG | NO_256)),                       /* movlps */
    [0x14 ... 0x15] = PS_PD(SSE(VVVV)),                         /* unpck */
    [0x16] = { SSE(SCALAR), SSE(SCALAR | NO_REG), V(SSE3, 0) },
    [0x17] = PS_PD(SSE(NO_REG | NO_256)),                       /* movhps */
    [0x28 ... 0x29] = PS_PD(SSE(0)),                            /* movaps */
    [0x2a] = SS_SD(SSE(SCALAR)),                                /* cvtsi2ss */
    [0x2b] = PS_PD(SSE(NO_REG)),                                /* movntps */
    [0x2c ... 0x2d] = SS_SD(SSE(NO_256)),                       /* cvtss2si */
    [0x2e ... 0x2f] = PS_PD(SSE(NO_256, SETS)),                 /* comiss */
    [0x50] = PS_PD(SSE(NO_MEM)),                                /* movmskps */
    [0x51] = PS_PD_SS_SD(0, SCALAR),                            /* sqrt */
    [0x52 ... 0x53] = { TCG(SOLITARY), [P_F3] = TCG(SOLITARY) },
    [0x54 ... 0x57] = PS_PD(SSE(VVVV)),                         /* logic */
    [0x58 ... 0x59] = PS_PD_SS_SD(VVVV, SCALAR),                /* add, mul */
    [0x5a] = PS_PD_SS_SD(0, SCALAR),                            /* cvtps2pd */
    [0x5b] = { SSE(0), SSE(0), SSE(0) },                        /* cvtdq2ps */
    [0x5c ... 0x5f] = PS_PD_SS_SD(VVVV, SCALAR),                /* sub to max */
    [0x60 ... 0x6d] = WITH_66(SSE(PACKED_INT)),
    [0x6e] = WITH_66(SSE(NO_256)),                              /* movd */
    [0x6f] = { [P_66] = SSE(0), SSE(0) },                       /* movdqa */
    [0x70] = { [P_66 ... P_F2] = SSE(AVX2_IF_256) },            /* pshufd */
    [0x71 ... 0x72] = WITH_66(GROUP(VECTOR_SHIFT, PACKED_INT | NO_MEM)),
    [0x73] = WITH_66(GROUP(VECTOR_SHIFT_64, PACKED_INT | NO_MEM)),
    [0x74 ... 0x76] = WITH_66(SSE(PACKED_INT)),                 /* pcmpeq */
    [0x77] = { AVX(AVX, 0) },                                   /* vzeroupper */
    [0x7c ... 0x7d] = { [P_66] = V(SSE3, VVVV), [P_F2] = V(SSE3, VVVV) },
    [0x7e] = { [P_66] = SSE(NO_256), SSE(NO_256) },             /* movd, movq */
    [0x7f] = { [P_66] = SSE(0), SSE(0) },                       /* movdqa */
    [0xae] = { GROUP(STATE, 0) },
    [0xb8] = { [P_F3] = INT(POPCNT, 0, SETS) },
    /* The host must have tzcnt and lzcnt, and TCG is made to follow. */
    [0xbc ... 0xbd] = { INT(BASE, 0, FINDS_BIT), INT(BASE, 0, FINDS_BIT),
                        INT(BASE, 0, COUNTS_ZEROS) },
    [0xc2] = PS_PD_SS_SD(VVVV, SCALAR),                         /* cmpps */
    [0xc3] = { SSE(NO_VEX | NO_REG) },                          /* movnti */
    [0xc4] = WITH_66(SSE(SCALAR)),                              /* pinsrw */
    [0xc5] = WITH_66(SSE(NO_MEM | NO_256)),                     /* pextrw */
    [0xc6] = PS_PD(SSE(VVVV)),                                  /* shufps */
    [0xc7] = { GROUP(CMPXCHG, 0) },
    [0xd0] = { [P_66] = V(SSE3, VVVV), [P_F2] = V(SSE3, VVVV) },
    [0xd1 ... 0xd5] = WITH_66(SSE(PACKED_INT)),
    [0xd6] = WITH_66(SSE(NO_256)),                              /* movq */
    [0xd7] = WITH_66(SSE(NO_MEM | AVX2_IF_256)),                /* pmovmskb */
    [0xd8 ... 0xe5] = WITH_66(SSE(PACKED_INT)),
    [0xe6] = { [P_66 ... P_F2] = SSE(0) },                      /* cvtpd2dq */
    [0xe7] = WITH_66(SSE(NO_REG)),                              /* movntdq */
    [0xe8 ... 0xef] = WITH_66(SSE(PACKED_INT)),
    [0xf0] = { [P_F2] = V(SSE3, NO_REG) },                      /* lddqu */
    [0xf1 ... 0xf6] = WITH_66(SSE(PACKED_INT)),
    [0xf8 ... 0xfe] = WITH_66(SSE(PACKED_INT)),
}, {
    [0x00 ... 0x0b] = WITH_66(V(SSSE3, PACKED_INT)),
    [0x0c ... 0x0d] = WITH_66(AVX(AVX, VVVV | NO_W1)),          /* vpermilps */
    [0x0e ... 0x0f] = WITH_66(AVX(AVX, NO_W1, SETS)),           /* vtestps */
    [0x10] = WITH_66(V(SSE41, NO_VEX)),                         /* pblendvb */
    [0x13] = WITH_66(AVX(F16C, NO_W1)),                         /* vcvtph2ps */
    [0x14 ... 0x15] = WITH_66(V(SSE41, NO_VEX)),                /* blendvps */
    [0x16] = WITH_66(AVX(AVX2, VVVV | NO_W1 | NO_128)),         /* vpermps */
    [0x17] = WITH_66(V(SSE41, 0, SETS)),                        /* ptest */
    [0x18] = WITH_66(AVX(AVX, NO_W1 | AVX2_IF_REG)),            /* vbroadcast */
    [0x19] = WITH_66(AVX(AVX, NO_W1 | NO_128 | AVX2_IF_REG)),
    [0x1a] = WITH_66(AVX(AVX, NO_W1 | NO_128 | NO_REG)),
    [0x1c ... 0x1e] = WITH_66(V(SSSE3, AVX2_IF_256)),           /* pabs */
    [0x20 ... 0x25] = WITH_66(V(SSE41, AVX2_IF_256)),           /* pmovsx */
    [0x28 ... 0x29] = WITH_66(V(SSE41, PACKED_INT)),
    [0x2a] = WITH_66(V(SSE41, AVX2_IF_256 | NO_REG)),           /* movntdqa */
    [0x2b] = WITH_66(V(SSE41, PACKED_INT)),                     /* packusdw */
    [0x30 ... 0x35] = WITH_66(V(SSE41, AVX2_IF_256)),           /* pmovzx */
    [0x36] = WITH_66(AVX(AVX2, VVVV | NO_W1 | NO_128)),         /* vpermd */
    [0x37] = WITH_66(V(SSE42, PACKED_INT)),                     /* pcmpgtq */
    [0x38 ... 0x40] = WITH_66(V(SSE41, PACKED_INT)),
    [0x41] = WITH_66(V(SSE41, NO_256)),                         /* phminposuw */
    [0x45] = WITH_66(AVX(AVX2, VVVV)),                          /* vpsrlv */
    [0x46] = WITH_66(AVX(AVX2, VVVV | NO_W1)),                  /* vpsravd */
    [0x47] = WITH_66(AVX(AVX2, VVVV)),                          /* vpsllv */
    [0x58 ... 0x59] = WITH_66(AVX(AVX2, NO_W1)),                /* broadcasts */
    [0x5a] = WITH_66(AVX(AVX2, NO_W1 | NO_128 | NO_REG)),
    [0x78 ... 0x79] = WITH_66(AVX(AVX2, NO_W1)),
    FMA(0x96),
    FMA(0xa6),
    FMA(0xb6),
    [0xc8 ... 0xcd] = { V(SHA, NO_VEX) },
    [0xdb] = WITH_66(V(AES, NO_256)),                           /* aesimc */
    [0xdc ... 0xdf] = WITH_66(V(AES, VVVV | VAES_IF_256)),
    [0xf0 ... 0xf1] = { INT(MOVBE, NO_REG), INT(MOVBE, NO_REG),
                        [P_F2] = INT(SSE42, 0) },               /* crc32 */
    [0xf2] = { BMI(BMI1, VVVV, MASKS_BITS) },                   /* andn */
    [0xf3] = { GROUP(LOWEST_BIT, INTEGER | NO_LEGACY | SCALAR) },
    [0xf5] = { BMI(BMI2, VVVV, MASKS_BITS),                     /* bzhi */
               [P_F3 ... P_F2] = BMI(BMI2, VVVV) },             /* pext, pdep */
    [0xf6] = { [P_66] = V(ADX, NO_VEX, .reads = CP_CF, .writes = CP_CF),
               V(ADX, NO_VEX, .reads = CP_OF, .writes = CP_OF),
               BMI(BMI2, VVVV) },                               /* mulx */
    [0xf7] = { BMI(BMI1, VVVV, SETS_BUT(CP_AF | CP_SF | CP_PF)), /* bextr */
               [P_66 ... P_F2] = BMI(BMI2, VVVV) },             /* shlx */
}, {
    [0x00 ... 0x01] = WITH_66(AVX(AVX2, NO_W0 | NO_128)),       /* vpermq */
    [0x02] = WITH_66(AVX(AVX2, VVVV | NO_W1)),                  /* vpblendd */
    [0x04 ... 0x05] = WITH_66(AVX(AVX, NO_W1)),                 /* vpermilps */
    [0x06] = WITH_66(AVX(AVX, VVVV | NO_W1 | NO_128)),          /* vperm2f128 */
    [0x08 ... 0x09] = WITH_66(V(SSE41, 0)),                     /* roundps */
    [0x0a ... 0x0b] = WITH_66(V(SSE41, SCALAR)),                /* roundss */
    [0x0c ... 0x0d] = WITH_66(V(SSE41, VVVV)),                  /* blendps */
    [0x0e] = WITH_66(V(SSE41, PACKED_INT)),                     /* pblendw */
    [0x0f] = WITH_66(V(SSSE3, PACKED_INT)),                     /* palignr */
    [0x14 ... 0x17] = WITH_66(V(SSE41, NO_256)),                /* pextr */
    [0x18] = WITH_66(AVX(AVX, VVVV | NO_W1 | NO_128)),          /* vinsertf */
    [0x19] = WITH_66(AVX(AVX, NO_W1 | NO_128)),                 /* vextractf */
    [0x1d] = WITH_66(AVX(F16C, NO_W1)),                         /* vcvtps2ph */
    [0x20 ... 0x22] = WITH_66(V(SSE41, SCALAR)),                /* pinsr */
    [0x38] = WITH_66(AVX(AVX2, VVVV | NO_W1 | NO_128)),         /* vinserti */
    [0x39] = WITH_66(AVX(AVX2, NO_W1 | NO_128)),                /* vextracti */
    [0x42] = WITH_66(V(SSE41, PACKED_INT)),                     /* mpsadbw */
    [0x44] = WITH_66(V(PCLMUL, SCALAR)),
    [0x46] = WITH_66(AVX(AVX2, VVVV | NO_W1 | NO_128)),         /* vperm2i128 */
    [0x4a ... 0x4b] = WITH_66(AVX(AVX, VVVV | NO_W1)),          /* vblendvps */
    [0x4c] = WITH_66(AVX(AVX, PACKED_INT | NO_W1)),             /* vpblendvb */
    [0x60 ... 0x63] = WITH_66(V(SSE42, NO_256 | NO_W1, SETS)),  /* pcmpestr */
    [0xcc] = { V(SHA, NO_VEX) },
    [0xdf] = WITH_66(V(AES, NO_256)),                           /* aeskeygen */
    [0xf0] = { [P_F2] = BMI(BMI2, 0) },                         /* rorx */
} };
