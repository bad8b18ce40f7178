/*
 * Breakpoints and watchpoints that leave a replay as it is
 *
 * QEMU's own would flush the TLB, which the guest can see, and stop the VM,
 * which its devices can.  They also make a whole page of code run one
 * instruction at a time.  These only end the vCPU's turn: before the
 * instruction at a breakpoint, and after the one that hits a watchpoint.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/exports.h"
#include "exec/exec-all.h"
#include "exec/tb-flush.h"
#include "exec/translation-block.h"
#include "exec/translator.h"
#include "qemu/bitmap.h"
#include "qemu/range.h"
#include "tcg/tcg-op.h"
#include "internal.h"

#define HELPER_H "cp/checkpoint/travel/helper.h"
#include "exec/helper-proto.h.inc"
#include "exec/helper-gen.h.inc"
#include "exec/helper-info.c.inc"
#undef HELPER_H

/* The size of a page in every machine that takes checkpoints */
#define OFFSETS CP_BLOCK_SIZE

static GArray *points;
static bool armed;
static bool watching; /* TCG's TLBs may have marks of watchpoints */
static bool passing; /* the turn begins at a breakpoint, and has not left it */
static GArray *hits; /* the watchpoints that the present step has hit */
static GArray *matches;

/*
 * A block may run at any address with its offset in the page, so that decides
 * which blocks test for a breakpoint.  gdb takes its breakpoints out at every
 * stop; their tests stay until a new one makes it necessary to translate again.
 */
static DECLARE_BITMAP(tested, OFFSETS);

static void __attribute__((constructor)) points_init(void)
{
    points = g_array_new(false, false, sizeof(CpPoint));
    hits = g_array_copy(points);
    matches = g_array_copy(points);
}

/* Its index in @array, or -1. */
static int find(const GArray *array, const CpPoint *point)
{
    FOR_EACH_ELEMENT(const CpPoint, p, array) {
        if (p->accesses == point->accesses && p->address == point->address &&
            p->size == point->size) {
            return p - (const CpPoint *)array->data;
        }
    }
    return -1;
}

void cp_points_add(CpPoint point)
{
    g_array_append_val(points, point);
}

bool cp_points_remove(CpPoint point)
{
    int index = find(points, &point);

    if (index >= 0) {
        g_array_remove_index(points, index);
    }
    return index >= 0;
}

void cp_points_clear(void)
{
    g_array_set_size(points, 0);
    if (!bitmap_empty(tested, OFFSETS)) {
        bitmap_zero(tested, OFFSETS);
        tb_flush(first_cpu);
    }
}

void cp_points_arm(bool on)
{
    DECLARE_BITMAP(wanted, OFFSETS) = {};
    bool watched = watching;
    CPUState *cpu;

    armed = on;
    watching = false;
    cp_points_take_hits(false);
    FOR_EACH_ELEMENT(CpPoint, p, points) {
        if (on && p->accesses) {
            watching = true;
        } else if (on) {
            set_bit(p->address % OFFSETS, wanted);
        }
    }
    CPU_FOREACH(cpu) {
        for (int i = 0; (watched || watching) && i < NB_MMU_MODES; i++) {
            cp_tcg_tlb_empty(cpu, i);
        }
    }
    for (int i = 0; i < ARRAY_SIZE(wanted); i++) {
        if (wanted[i] & ~tested[i]) {
            bitmap_copy(tested, wanted, OFFSETS);
            tb_flush(first_cpu);
        }
    }
}

/* Breakpoints */

bool cp_points_has_breakpoint(vaddr pc)
{
    FOR_EACH_ELEMENT(CpPoint, p, points) {
        if (!p->accesses && p->address == pc) {
            return true;
        }
    }
    return false;
}

void cp_points_begin_turn(CPUState *cpu)
{
    passing = cp_points_has_breakpoint(cpu->cc->get_pc(cpu));
}

bool cp_points_may_break(vaddr pc)
{
    return test_bit(pc % OFFSETS, tested);
}

void cp_points_translate(DisasContextBase *db)
{
    /* Such a block runs an instruction again, or one that will fault. */
    if (cp_points_may_break(db->pc_next) && !(tb_cflags(db->tb) & CF_NOIRQ)) {
        gen_helper_cp_breakpoint(tcg_env, tcg_constant_i64(db->pc_next));
    }
}

void HELPER(cp_breakpoint)(CPUArchState *env, uint64_t pc)
{
    CPUState *cpu = env_cpu(env);

    if (tcg_cflags_has(cpu, CF_PCREL)) {
        pc = deposit64(cpu->cc->get_pc(cpu), 0, TARGET_PAGE_BITS, pc);
    }
    if (!armed || !cp_points_has_breakpoint(pc)) {
        return;
    }
    if (!passing) {
        cpu->exception_index = EXCP_INTERRUPT;
        cpu_loop_exit_restore(cpu, GETPC());
    }
    passing = false;
}

/* Watchpoints */

static bool covers(const CpPoint *p, vaddr addr, vaddr len)
{
    return p->accesses && ranges_overlap(p->address, p->size, addr, len);
}

int cp_points_watched(vaddr addr, vaddr len)
{
    int accesses = 0;

    if (!watching) {
        return 0;
    }
    FOR_EACH_ELEMENT(CpPoint, p, points) {
        accesses |= covers(p, addr, len) ? p->accesses : 0;
    }
    return accesses;
}

void cp_points_accessed(CPUState *cpu, vaddr addr, vaddr len, int flags,
                        uintptr_t ra)
{
    FOR_EACH_ELEMENT(CpPoint, p, points) {
        if (!watching || !(p->accesses & flags) || !covers(p, addr, len) ||
            find(hits, p) >= 0) {
            continue;
        }
        /* A turn can end only with a block, so run this instruction alone. */
        if (!cpu->neg.can_do_io && ra) {
            cpu->cflags_next_tb = 1 | CF_NOIRQ | cpu->tcg_cflags;
            cpu_loop_exit_restore(cpu, ra);
        }
        g_array_append_val(hits, *p);
        cpu_exit(cpu);
    }
}

bool cp_points_were_hit(void)
{
    return hits->len;
}

void cp_points_take_hits(bool match)
{
    if (match) {
        g_array_set_size(matches, 0);
        g_array_append_vals(matches, hits->data, hits->len);
    }
    g_array_set_size(hits, 0);
}

bool cp_points_next_match(CpPoint *watchpoint)
{
    while (matches->len) {
        *watchpoint = g_array_index(matches, CpPoint, 0);
        g_array_remove_index(matches, 0);
        if (find(points, watchpoint) >= 0) {
            return true;
        }
    }
    return false;
}
