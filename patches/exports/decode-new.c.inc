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

/* Give the operands the sizes and alignment that they have on the hardware. */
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
    /*
     * In this class, an operand must be aligned unless there is a VEX.  SHA
     * stays out of it: Intel's CPUs fault there, but AMD's Zen 5 does not, and
     * a replay must get through all that the hardware ran.
     */
    if (is_shift_by_vector(gen)) {
        decode->e.vex_class = 4;
    }
}

static bool has_sse_exceptions(const X86DecodedInsn *decode)
{
    static const X86GenFunc computations[] = {
        gen_VADD, gen_VSUB, gen_VMUL, gen_VDIV, gen_VSQRT, gen_VMIN, gen_VMAX,
        gen_VADDSUB, gen_VHADD, gen_VHSUB, gen_VDDPS, gen_VDDPD,
        gen_VCMP, gen_VCOMI, gen_VUCOMI,
        gen_VROUNDPS, gen_VROUNDPD, gen_VROUNDSS, gen_VROUNDSD,
        gen_VCVTPS2PD, gen_VCVTPD2PS, gen_VCVTSS2SD, gen_VCVTSD2SS,
        gen_VCVTPH2PS, gen_VCVTPS2PH,
        gen_VCVTDQ2PS, gen_VCVTSI2Sx, gen_CVTPI2Px,
        gen_VCVTPS2DQ, gen_VCVTPD2DQ, gen_VCVTSx2SI, gen_CVTPx2PI,
        gen_VCVTTPS2DQ, gen_VCVTTPD2DQ, gen_VCVTTSx2SI, gen_CVTTPx2PI,
    };

    for (int i = 0; i < ARRAY_SIZE(computations); i++) {
        if (decode->e.gen == computations[i]) {
            return true;
        }
    }
    return decode->e.cpuid == X86_FEAT_FMA;
}

static void gen_sse_with_exceptions(DisasContext *s, X86DecodedInsn *decode)
{
    X86DecodedOp *result = &decode->op[0];
    bool stores = result->has_ea;

    /* VCVTPS2PH: a page fault comes before any flag, and the store last. */
    if (stores) {
        cp_gen_probe_store(tcgv_tl_temp(s->A0), memop_size(result->ot));
        result->has_ea = false;
    }
    /* A general register is written later, by gen_writeback(). */
    cp_gen_sse_begin(result->offset,
                     result->unit == X86_OP_SSE ? sizeof(YMMReg) :
                     result->unit == X86_OP_MMX ? sizeof(MMXReg) : 0);
    decode->e.gen(s, decode);
    cp_gen_sse_end();
    if (stores) {
        result->has_ea = true;
        gen_store_sse(s, decode, result->offset);
    }
}

/* The opcode and the middle of its ModRM byte, as in "D9 /6" */
#define X87_OP(opcode, reg) ((opcode) << 4 | (reg))

static void gen_x87_with_exceptions(DisasContext *s, X86DecodedInsn *decode)
{
    int op = X87_OP(decode->b, extract32(s->modrm, 3, 3));
    bool in_memory = s->modrm < 0xc0;
    /* All but FNSTENV, FNSTCW, FNSAVE, FNSTSW, FNCLEX and FNINIT */
    bool waits = in_memory ? op != X87_OP(0xd9, 6) && op != X87_OP(0xd9, 7) &&
                             op != X87_OP(0xdd, 6) && op != X87_OP(0xdd, 7)
                           : op != X87_OP(0xdb, 4) && op != X87_OP(0xdf, 4);

    if (waits) {
        cp_gen_x87_wait();
    }
    gen_x87(s, decode);
    if (in_memory && op == X87_OP(0xd9, 6)) {
        cp_gen_x87_mask_all();
    }
}

/* In place of decode->e.gen(), to raise floating-point exceptions too. */
static void cp_follow_gen(DisasContext *s, X86DecodedInsn *decode)
{
    X86GenFunc gen = decode->e.gen;
    bool has_x87 = !(s->flags & (HF_EM_MASK | HF_TS_MASK));

    if (has_sse_exceptions(decode)) {
        gen_sse_with_exceptions(s, decode);
    } else if (gen == gen_x87 && has_x87) {
        gen_x87_with_exceptions(s, decode);
    } else {
        if (gen == gen_WAIT && has_x87) {
            cp_gen_x87_wait();
        }
        gen(s, decode);
    }
}
