/*
 * Running a loop whose page the scan has refused
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "loop.h"
#include "opcodes.h"
#include "window.h"

/* PUSH ES, which is invalid in 64-bit code, and as short as any instruction */
#define OPCODE_TRAP 0x06

#define WIDEST_READ 32

enum { QUEUED = 1, USED = 2 };

typedef struct Copier {
    CpWindow window;
    int64_t shift;
    uint8_t *copy;
    uint8_t marks[CP_PAGE];
    uint16_t queue[CP_PAGE];
    int queued;
} Copier;

static void reach(Copier *c, int pos)
{
    if (pos >= 0 && !(c->marks[pos] & QUEUED)) {
        c->marks[pos] |= QUEUED;
        c->queue[c->queued++] = pos;
    }
}

/* False if another instruction has one of these bytes. */
static bool claim(Copier *c, int pos, int length)
{
    for (int i = pos; i < pos + length; i++) {
        if (c->marks[i] & USED) {
            return false;
        }
        c->marks[i] |= USED;
    }
    return true;
}

/* Does a register choose what it reads?  That might be the copy itself. */
static bool may_read_anywhere(const uint8_t *code, const CpInsn *insn)
{
    uint8_t last = code[insn->head - 1];
    uint8_t opcode = code[insn->head - 1 - insn->has_modrm];

    if (!insn->has_modrm) {
        switch (opcode) {
        case 0x58 ... 0x5f: case 0xc9:          /* pop, leave */
        case 0xa0 ... 0xa7: case 0xac ... 0xaf: /* absolute, and strings */
        case 0xd7:                              /* xlat */
            return true;
        default:
            return false;
        }
    }
    if (last >= 0xc0) {
        return opcode == 0x8f;                  /* pop */
    }
    if (opcode == 0x8d || opcode == 0x1f) {     /* lea, nop */
        return false;
    }
    /* BT adds a register, FS and GS a base, and 67 cuts the address short. */
    return !cp_modrm_is_relative(last) || opcode == 0xa3 ||
           memchr(code, 0x64, insn->head) || memchr(code, 0x65, insn->head) ||
           memchr(code, 0x67, insn->head);
}

static bool may_move(const Copier *c, int pos, const CpInsn *insn)
{
    const uint8_t *code = c->window.bytes + pos;
    bool is_syscall = code[0] == 0x0f && code[1] == 0x05;
    /* Its page may have been refused for spinning. */
    bool is_pause = code[0] == 0xf3 && code[1] == 0x90;

    return insn->verdict == CP_INSN_NATIVE && pos + insn->length < CP_PAGE &&
           (insn->flow == CP_FLOW_NEXT || insn->flow > CP_FLOW_CALL) &&
           !is_syscall && !is_pause && !may_read_anywhere(code, insn) &&
           !cp_window_needs_tcg(&c->window, pos, insn);
}

/* Replace the 32 bits that follow the head of @insn. */
static bool set_distance(Copier *c, int pos, const CpInsn *insn, int64_t value)
{
    if (insn->length < insn->head + 4 || value != (int32_t)value) {
        return false;
    }
    memcpy(c->copy + pos + insn->head, &(int32_t) { value }, 4);
    return true;
}

/* Returns whether @insn runs in the copy. */
static bool move(Copier *c, int pos, const CpInsn *insn)
{
    const uint8_t *operand = c->window.bytes + pos + insn->head;

    if (!may_move(c, pos, insn)) {
        return false;
    }
    if (insn->has_modrm && cp_modrm_is_relative(operand[-1])) {
        int64_t distance = cp_read_le32(operand) + c->shift;
        int64_t to = pos + insn->length + distance;

        return (to <= -WIDEST_READ || to >= CP_PAGE) &&
               set_distance(c, pos, insn, distance);
    }
    return insn->flow == CP_FLOW_NEXT ||
           cp_window_target(&c->window, pos, insn) >= 0 ||
           set_distance(c, pos, insn, -CP_PAGE - insn->length);
}

bool cp_copy_loop(const CpIsa *isa, const uint8_t *page, int entry,
                  int64_t shift, uint8_t *copy)
{
    uint8_t bytes[CP_PAGE + CP_INSN_READ] = { 0 };
    Copier c = {
        .window = { cp_insn_features(isa), bytes, 0, CP_PAGE },
        .shift = shift,
        .copy = copy,
    };
    CpInsn insn;

    memcpy(bytes, page, CP_PAGE);
    memcpy(copy, page, CP_PAGE);
    for (reach(&c, entry); c.queued;) {
        int pos = c.queue[--c.queued];
        int length = cp_window_decode(&c.window, pos, &insn);
        bool runs = move(&c, pos, &insn);

        if (!claim(&c, pos, runs ? length : 1)) {
            return false;
        }
        if (!runs) {
            copy[pos] = OPCODE_TRAP;
            continue;
        }
        if (insn.flow != CP_FLOW_NEXT) {
            reach(&c, cp_window_target(&c.window, pos, &insn));
        }
        if (insn.flow != CP_FLOW_JUMP) {
            reach(&c, pos + length);
        }
    }
    return copy[entry] != OPCODE_TRAP;
}
