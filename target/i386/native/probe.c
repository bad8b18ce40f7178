/*
 * Trying out, on a few instructions, all that a stretch needs of the host
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/timer.h"
#include "sandbox.h"

#define CODE (1 * TARGET_PAGE_SIZE)
#define DATA (2 * TARGET_PAGE_SIZE)
#define USER_ENTRY (PG_PRESENT_MASK | PG_USER_MASK | PG_ACCESSED_MASK)
#define PATIENCE_NS (2 * NANOSECONDS_PER_SECOND)

typedef struct Probe {
    CpSandbox *box;
    uint64_t *table;
    uint8_t *code;
    uint64_t *data;
    CpUserState state;
    CpExit exit;
} Probe;

static void map_pages(Probe *p)
{
    p->table = cp_sandbox_root(p->box);
    cp_sandbox_switch(p->box, p->table);
    for (int level = 3; level; level--) {
        uint64_t *next = cp_sandbox_page(p->box);

        p->table[0] = cp_sandbox_physical(p->box, next) | USER_ENTRY |
                      PG_RW_MASK;
        p->table = next;
    }
    p->code = cp_sandbox_page(p->box);
    p->data = cp_sandbox_page(p->box);
    p->table[1] = cp_sandbox_physical(p->box, p->code) | USER_ENTRY;
    p->table[2] = cp_sandbox_physical(p->box, p->data) | USER_ENTRY |
                  PG_RW_MASK | PG_NX_MASK;
}

/* An invalid opcode follows @code. */
static void run(Probe *p, const char *code, int64_t ns)
{
    sprintf((char *)p->code, "%s\x06", code);
    p->state.pc = CODE;
    p->exit = cp_sandbox_run(p->box, &p->state, get_clock() + ns);
}

static bool trapped(const Probe *p, int vector, uint64_t pc)
{
    return p->exit.reason == CP_EXIT_EXCEPTION && p->exit.vector == vector &&
           p->state.pc == pc;
}

static bool traps(Probe *p, const char *code, int vector)
{
    run(p, code, PATIENCE_NS);
    return trapped(p, vector, CODE);
}

static bool completes(Probe *p, const char *code)
{
    run(p, code, PATIENCE_NS);
    return trapped(p, EXCP06_ILLOP, CODE + strlen(code));
}

static bool moves_registers(Probe *p)
{
    p->state = (CpUserState) { .mxcsr = 0x1f80, .fs_base = DATA };
    p->state.ymm_high[1][0] = 42;
    /* vmovups %ymm1, %ymm2; vmovups %ymm2, %fs:(%rax) */
    return cp_sandbox_put_vectors(p->box, &p->state) &&
           completes(p, "\xc5\xfc\x10\xd1\x64\xc5\xfc\x11\x10") &&
           cp_sandbox_get_vectors(p->box, &p->state) &&
           p->state.ymm_high[2][0] == 42 && p->data[2] == 42;
}

static bool stores(Probe *p)
{
    p->state.regs[R_EBX] = DATA;
    return completes(p, "\x89\x03"); /* mov %eax, (%rbx) */
}

static bool follows_tables(Probe *p)
{
    for (int i = 0; i < 2; i++) {
        cp_sandbox_set_entry(p->box, &p->table[2],
                             p->table[2] & ~PG_DIRTY_MASK);
        if (!stores(p) || !(p->table[2] & PG_DIRTY_MASK)) {
            return false;
        }
    }
    cp_sandbox_set_entry(p->box, &p->table[2], p->table[2] & ~PG_RW_MASK);
    return !stores(p) && trapped(p, EXCP0E_PAGE, CODE) &&
           p->exit.address == DATA && p->exit.error_code & PG_ERROR_W_MASK;
}

static bool traps_system_calls(Probe *p)
{
    return traps(p, "\x0f\x05", EXCP06_ILLOP) ||
           (p->exit.reason == CP_EXIT_SYSCALL && p->state.pc == CODE);
}

static bool can_be_stopped(Probe *p)
{
    run(p, "\xeb\xfe", SCALE_MS); /* jmp . */
    return p->exit.reason == CP_EXIT_DEADLINE && p->state.pc == CODE;
}

static const char *find_problem(Probe *p)
{
    if (!completes(p, "")) {
        return "run user code";
    }
    if (!moves_registers(p)) {
        return "keep the vector registers or FS";
    }
    if (!follows_tables(p)) {
        return "follow changes of page tables";
    }
    if (!traps_system_calls(p)) {
        return "trap system calls";
    }
    if (!traps(p, "\x0f\x31", EXCP0D_GPF)) {
        return "trap RDTSC";
    }
    return can_be_stopped(p) ? NULL : "stop user code on time";
}

bool cp_sandbox_probe(bool *x87_traps, Error **errp)
{
    g_autoptr(CpSandbox) box = cp_sandbox_new(&(CpGuestRam) {}, errp);
    Probe p = { .box = box };
    const char *problem;

    if (!box) {
        return false;
    }
    map_pages(&p);
    problem = find_problem(&p);
    if (problem) {
        error_setg(errp, "this KVM does not %s as needed", problem);
        return false;
    }
    *x87_traps = traps(&p, "\xd9\xe8", EXCP10_COPR); /* fld1 */
    return true;
}
