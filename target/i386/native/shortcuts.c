/*
 * Decoding the usual instructions from templates
 *
 * Nine in ten instructions are native, have no prefix but REX, and differ from
 * others of their opcode only in their operands.  For those, the full decoder's
 * answer is made once, and then adjusted without a branch that the host would
 * have to predict.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "opcodes.h"

#define OPCODES 512     /* of one byte, and after 0F */
#define VARIANTS 16     /* ModRM's middle field, for memory and for registers */
#define MAX_VARIED 32   /* opcodes for which that makes a difference */
#define ASSUMED_FEATURES (1 << F_BASE | 1 << F_CMOV)

/* Where the next instruction starts must be known soon, so this is apart. */
typedef struct Shape {
    uint8_t length;     /* without REX and address */
    uint8_t modrm;      /* all ones if there is one */
    uint8_t widening;   /* of the immediate, by REX.W */
    uint8_t unused;     /* bits of the 32 at the distance's place */
    uint16_t first;     /* template */
    uint16_t variant_mask;
} Shape;

static Shape shapes[OPCODES];
/* One of length 0 is not to be used. */
static CpInsn templates[OPCODES + MAX_VARIED * VARIANTS];
static uint8_t address_sizes[256];

static void make_template(int opcode, int variant)
{
    const CpOpcode *op = &cp_opcodes[opcode >> 8][opcode & 0xff];
    const CpOpcode *member = &cp_opcode_groups[op->group][variant % 8];
    uint8_t code[1 + CP_INSN_READ] = { 0x48, 0x0f };
    uint8_t *last = &code[1 + (opcode >> 8)];
    bool memory = variant < 8, modrm = op->traits & MODRM;
    Shape *shape = &shapes[opcode];
    CpInsn insn, wide;
    int length;

    /* The flags of a shift depend on its count. */
    if ((op->verdict != CP_INSN_NATIVE && !op->group) ||
        ((op->traits | member->traits) & (SHIFT | ROTATE))) {
        return;
    }
    last[0] = opcode;
    last[1] = variant % 8 << 3 | (memory ? 0x05 : 0xc0);
    cp_insn_decode_any(ASSUMED_FEATURES, code, &wide);
    cp_insn_decode_any(ASSUMED_FEATURES, code + 1, &insn);
    length = insn.length - (modrm && memory ? 4 : 0);
    if (insn.verdict == CP_INSN_NATIVE && wide.verdict == CP_INSN_NATIVE &&
        (!shape->length || shape->length == length)) {
        templates[shape->first + variant] = insn;
        shape->length = length;
        shape->modrm = -modrm;
        shape->widening = wide.length - 1 - insn.length;
        shape->unused = (op->immediate | member->immediate) == IMM_8 ? 24 : 0;
    }
}

static void __attribute__((constructor)) make_templates(void)
{
    int count = 0;

    for (int opcode = 0; opcode < OPCODES; opcode++) {
        const CpOpcode *op = &cp_opcodes[opcode >> 8][opcode & 0xff];
        bool varied = op->group || (op->traits & (NO_REG | NO_MEM));
        int variants = varied ? VARIANTS : 1;

        shapes[opcode].first = count;
        shapes[opcode].variant_mask = variants - 1;
        count += variants;
        assert(count <= ARRAY_SIZE(templates));
        for (int variant = 0; variant < variants; variant++) {
            make_template(opcode, variant);
        }
    }
    for (int modrm = 0; modrm < 256; modrm++) {
        address_sizes[modrm] = cp_address_size((uint8_t[]) { modrm, 0 });
    }
}

int cp_insn_decode(uint32_t features, const uint8_t *code, CpInsn *insn)
{
    uint32_t start = cp_read_le32(code);
    unsigned rex = (start & 0xf0) == 0x40, wide = (start & 0xf8) == 0x48;
    uint32_t rest = start >> 8 * rex;
    unsigned escape = (rest & 0xff) == 0x0f;
    uint8_t opcode = rest >> 8 * escape, modrm = rest >> 8 * escape >> 8;
    const uint8_t *p = code + rex + escape + 1;
    const Shape *shape = &shapes[escape << 8 | opcode];
    unsigned variant = (modrm >= 0xc0) << 3 | (modrm >> 3 & 7);
    const CpInsn *t = &templates[shape->first +
                                 (shape->variant_mask & variant)];
    uint32_t distance = cp_read_le32(p);
    int length = shape->length + rex + (shape->widening & -wide) +
                 (shape->modrm & address_sizes[modrm]);

    if (unlikely(!t->length || (~features & ASSUMED_FEATURES) ||
                 (shape->modrm & cp_sib_lacks_base(p)))) {
        cp_insn_decode_any(features, code, insn);
        return insn->length;
    }
    *insn = *t;
    insn->length = length;
    insn->head = t->head + rex;
    insn->distance = (int32_t)(distance << shape->unused) >> shape->unused;
    return length;
}
