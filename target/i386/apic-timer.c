/*
 * How far each local APIC's timer has counted down
 *
 * KVM reports the current count and accepts it back, but QEMU's "apic" section
 * leaves it out.  A loaded timer would then fire at once or start afresh,
 * depending on its mode and on the host's kernel.  The counts are saved with
 * the clocks, so that they are known by the time an APIC is handed to KVM.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <linux/kvm.h>
#include "checkpoint/hooks.h"
#include "hw/i386/apic_internal.h"
#include "migration/qemu-file-types.h"
#include "migration/vmstate.h"
#include "system/kvm.h"
#include "x86.h"

#define APIC_CURRENT_COUNT_OFFSET 0x390

/* From cpu_index to count, while a checkpoint that has counts is loaded */
static GHashTable *loaded_counts;

/* NULL unless the vCPU has an APIC whose timer has been started. */
static APICCommonState *timed_apic(CPUState *cs)
{
    APICCommonState *apic = APIC_COMMON(X86_CPU(cs)->apic_state);

    return apic && apic->initial_count ? apic : NULL;
}

static uint32_t current_count(CPUState *cs)
{
    APICCommonState *apic = timed_apic(cs);
    struct kvm_lapic_state state = {};

    if (!apic) {
        return 0;
    }
    if (!kvm_irqchip_in_kernel()) {
        return apic_get_current_count(apic);
    }
    kvm_vcpu_ioctl(cs, KVM_GET_LAPIC, &state);
    return ldl_he_p(state.regs + APIC_CURRENT_COUNT_OFFSET);
}

uint32_t cp_apic_loaded_count(APICCommonState *apic)
{
    void *index = GINT_TO_POINTER(CPU(apic->cpu)->cpu_index);
    uint32_t count;

    if (!loaded_counts) {
        return 0;
    }
    count = GPOINTER_TO_UINT(g_hash_table_lookup(loaded_counts, index));
    /* KVM stretches a very short period, and then counts from further up. */
    return MIN(count, apic->initial_count);
}

void cp_apic_forget_counts(void)
{
    g_clear_pointer(&loaded_counts, g_hash_table_destroy);
}

static int put_counts(QEMUFile *f, void *unused, size_t size,
                      const VMStateField *field, JSONWriter *vmdesc)
{
    CPUState *cs;

    CPU_FOREACH(cs) {
        qemu_put_be32(f, cs->cpu_index);
        qemu_put_be32(f, current_count(cs));
    }
    return 0;
}

/* The load has checked that the checkpoint has as many vCPUs as the VM. */
static int get_counts(QEMUFile *f, void *unused, size_t size,
                      const VMStateField *field)
{
    CPUState *cs;

    cp_apic_forget_counts();
    loaded_counts = g_hash_table_new(NULL, NULL);
    CPU_FOREACH(cs) {
        int index = qemu_get_be32(f);
        uint32_t count = qemu_get_be32(f);

        g_hash_table_insert(loaded_counts, GINT_TO_POINTER(index),
                            GUINT_TO_POINTER(count));
    }
    return 0;
}

static bool counts_needed(void *unused)
{
    CPUState *cs;

    CPU_FOREACH(cs) {
        if (timed_apic(cs)) {
            return true;
        }
    }
    return false;
}

static const VMStateInfo vmstate_info_counts = {
    .name = "APIC timer counts",
    .get = get_counts,
    .put = put_counts,
};

const VMStateDescription vmstate_cp_apic_timers = {
    .name = "checkpoint/clock/apic-timers",
    .needed = counts_needed,
    .fields = (const VMStateField[]) {
        { .name = "counts", .info = &vmstate_info_counts, .flags = VMS_SINGLE },
        VMSTATE_END_OF_LIST()
    }
};
