/*
 * Part of target/i386/tcg/decode-new.c.inc
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

static bool is_scalar_fma(const X86DecodedInsn *decode)
{
    return decode->e.cpuid == X86_FEAT_FMA && (decode->b & 9) == 9;
}

static bool is_shift_by_vector(X86GenFunc gen)
{
    return gen == gen_PSLLW_r || gen == gen_PSLLD_r || gen == gen_PSLLQ_r ||
           gen == gen_PSRLW_r || gen == gen_PSRLD_r || gen == gen_PSRLQ_r ||
           gen == gen_PSRAW_r || gen == gen_PSRAD_r;
}

/* Give the operands the sizes that they have on the hardware. */
static void cp_follow_operands(DisasContext *s, X86DecodedInsn *decode)
{
    X86GenFunc gen = decode->e.gen;
    X86DecodedOp *result = &decode->op[0], *source = &decode->op[2];

    /* With no bit set, even the upper half of the result stays as it was. */
    if ((gen == gen_BSF || gen == gen_BSR) && result->ot == MO_32) {
        result->ot = MO_TL;
    }
    /* To read more than the hardware might touch another page. */
    if (source->has_ea && is_scalar_fma(decode)) {
        source->ot = s->vex_w ? MO_64 : MO_32;
    }
    if (source->has_ea && s->vex_l && is_shift_by_vector(gen)) {
        source->ot = MO_128;
    }
    if (source->has_ea && gen == gen_VCVTDQ2PD) {
        source->ot = s->vex_l ? MO_128 : MO_64;
    }
}
