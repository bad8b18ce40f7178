/*
 * Copying TCG's vCPUs bit for bit
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/core/cpu.h"
#include "internal.h"

static void list_parts(QEMUIOVector *parts)
{
    CPUState *cs;

    qemu_iovec_init(parts, 1);
    CPU_FOREACH(cs) {
        cp_cpu_list_parts(cs, parts);
        cp_add_part(parts, &cs->halted, &cs->halted + 1);
        cp_add_part(parts, &cs->interrupt_request, &cs->interrupt_request + 1);
        cp_add_part(parts, &cs->exception_index, &cs->exception_index + 1);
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
