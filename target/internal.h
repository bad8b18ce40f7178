/*
 * What the files of this folder share with those of the architectures
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_TARGET_INTERNAL_H
#define CP_TARGET_INTERNAL_H

#include "cp/checkpoint/engine/vm.h"
#include "cp/target/target.h"
#include "hw/core/cpu.h"
#include "qemu/iov.h"

/* Each architecture defines these. */

CpMmu cp_vcpu_mmu(CPUState *cpu);
/* Add to @parts what cp_cpu_copy() is to copy of @cpu's own structure. */
void cp_cpu_list_parts(CPUState *cpu, QEMUIOVector *parts);

/* This folder has those. */

static inline void cp_add_part(QEMUIOVector *parts, void *start, void *end)
{
    qemu_iovec_add(parts, start, end - start);
}

static inline bool cp_list_has(const strList *list, const char *text)
{
    while (list && strcmp(list->value, text)) {
        list = list->next;
    }
    return list;
}

/* For the pre_load of vmstate_cp_cpu */
static inline int cp_cpu_pre_load(void *cpu)
{
    if (cpu == first_cpu) {
        cp_guest_requests_drop();
    }
    return 0;
}

/* The 4 KiB around @address; NULL if they are not in RAM. */
const uint8_t *cp_ram_page(uint64_t address);

#endif
