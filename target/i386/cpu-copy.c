/*
 * Copying TCG's vCPUs bit for bit
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/iov.h"
#include "x86.h"

static void add(QEMUIOVector *parts, void *start, void *end)
{
    qemu_iovec_add(parts, start, end - start);
}

/* A load gets the rest right, and sets up the debug registers' pointers. */
static void list_parts(QEMUIOVector *parts)
{
    struct iovec clock = cp_clock_state();
    CPUState *cs;

    qemu_iovec_init(parts, 1);
    qemu_iovec_add(parts, clock.iov_base, clock.iov_len);
    CPU_FOREACH(cs) {
        CPUX86State *env = cpu_env(cs);

        add(parts, env, env->cpu_breakpoint);
        add(parts, &env->old_exception, &env->end_reset_fields);
        add(parts, &cs->halted, &cs->halted + 1);
        add(parts, &cs->interrupt_request, &cs->interrupt_request + 1);
        add(parts, &cs->exception_index, &cs->exception_index + 1);
    }
}

GBytes *cp_cpu_copy(void)
{
    QEMUIOVector parts;
    size_t size;
    void *copy;

    list_parts(&parts);
    copy = g_malloc(parts.size);
    size = qemu_iovec_to_buf(&parts, 0, copy, parts.size);
    qemu_iovec_destroy(&parts);
    return g_bytes_new_take(copy, size);
}

void cp_cpu_put_back(GBytes *copy)
{
    QEMUIOVector parts;

    list_parts(&parts);
    assert(parts.size == g_bytes_get_size(copy));
    qemu_iovec_from_buf(&parts, 0, g_bytes_get_data(copy, NULL), parts.size);
    qemu_iovec_destroy(&parts);
}
