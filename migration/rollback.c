/*
 * Rolling devices back without a reset of the machine
 *
 * A reset takes milliseconds, and makes KVM forget the guest's pages.  So where
 * only the usual devices have changed, just those are loaded.  A load over
 * other state may leave a subsection's old values, so each is saved again and
 * compared, unless it follows a clock.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/target/target.h"
#include "hw/qdev-core.h"
#include "hw/virtio/virtio.h"
#include "hw/virtio/virtio-scsi.h"
#include "kvm/hyperv.h"
#include "system/cpus.h"
#include "trace/trace-cp.h"
#include "devices.h"

enum {
    /* Loading others may change it, or it has state that is not saved. */
    ALWAYS = 1,
    /* It cannot be compared afterwards, so it must be of the same size. */
    TIMED = 2,
    /* Nothing of the old state survives its load. */
    CLEAN = 4,
    /* Its device is reset. */
    VIRTIO = 8,
    KNOWN = 16,
};

static const struct {
    const char *name;
    int traits;
} known[] = {
    { "checkpoint/clock", ALWAYS | CLEAN },
    { "checkpoint/cpu", ALWAYS | CLEAN },
    { "cpu_common", ALWAYS | CLEAN },
    { "cpu", ALWAYS | CLEAN },
    { "apic", ALWAYS | CLEAN },
    { "ioapic", ALWAYS | CLEAN },
    { "i8259", ALWAYS | TIMED },
    { "i8254", ALWAYS | CLEAN },
    { "PCIBUS", ALWAYS | CLEAN },
    { "PIIX3", ALWAYS },
    { "globalstate", ALWAYS | CLEAN },
    { "mc146818rtc", TIMED },
    { "hpet", TIMED },
    { "checkpoint-port", CLEAN },
    { "serial" },
    { "pckbd" },
    { "ps2kbd" },
    { "piix4_pm" },
    { "vga" },
    { "i6300esb_wdt" },
    { "ib700_wdt" },
    { "virtio-blk", ALWAYS | CLEAN | VIRTIO },
    { "virtio-net", ALWAYS | CLEAN | VIRTIO },
    { "virtio-rng", ALWAYS | CLEAN | VIRTIO },
    { "virtio-scsi", ALWAYS | CLEAN | VIRTIO },
};

typedef struct Step {
    const Section *section;
    const CpSection *saved;
    const uint8_t *data;
    int traits;
} Step;

static int traits_of(const Section *s)
{
    /* The reset of virtio-scsi resets its drives too. */
    if (s->vmsd && g_str_equal(s->vmsd->name, "scsi-disk") &&
        object_dynamic_cast(OBJECT(qdev_get_parent_bus(s->opaque)->parent),
                            TYPE_VIRTIO_SCSI)) {
        return ALWAYS | KNOWN;
    }
    for (int i = 0; s->vmsd && i < ARRAY_SIZE(known); i++) {
        if (g_str_equal(known[i].name, s->vmsd->name)) {
            return known[i].traits | KNOWN;
        }
    }
    /* It remembers how far it has seen its rings, which are rolled back. */
    return cp_section_is_virtio(s) ? ALWAYS : 0;
}

static bool plan(GArray *steps, GArray *sections, const CpDevices *now,
                 const CpDevices *wanted)
{
    const CpSectionList *a = now->sections, *b = wanted->sections;
    const uint8_t *old = g_bytes_get_data(now->data, NULL);
    const uint8_t *data = g_bytes_get_data(wanted->data, NULL);

    for (unsigned i = 0; i < sections->len && b; i++) {
        const Section *s = &g_array_index(sections, Section, i);
        Step step = { s, b->value, data, traits_of(s) };
        size_t size = b->value->size;
        bool resized = a->value->size != size;

        if (strcmp(s->name, b->value->name) ||
            s->instance != b->value->instance) {
            return false;
        }
        if (!cp_section_is_optional(s->name) &&
            (resized || memcmp(old, data, size) || (step.traits & ALWAYS))) {
            if (!(step.traits & KNOWN) || !size ||
                (resized && (step.traits & TIMED))) {
                trace_cp_rollback_resets(s->name);
                return false;
            }
            g_array_append_val(steps, step);
        }
        old += a->value->size;
        data += size;
        a = a->next;
        b = b->next;
    }
    return !a && !b;
}

static bool took_effect(const Step *step)
{
    g_autoptr(GBytes) wanted = g_bytes_new_static(step->data,
                                                  step->saved->size);
    g_autoptr(GBytes) got = cp_section_save(step->section);

    return got && g_bytes_equal(got, wanted);
}

/*
 * KVM must see the reset too.  It takes registers in an order that suits only a
 * fresh vCPU: it would refuse CR4 in VMX operation, give the segments to a
 * nested guest, and drop the AMX state that the old XFD disables.  And it
 * flushes the TLB only if a control register changes.
 */
static void reset_vcpus(void)
{
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        cpu_reset(cpu);
    }
    cpu_synchronize_all_post_reset();
}

/* A section that leaves out the SynIC does not unmap its pages. */
static void update_synics(void)
{
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        if (hyperv_feat_enabled(X86_CPU(cpu), HYPERV_FEAT_SYNIC)) {
            hyperv_x86_synic_update(X86_CPU(cpu));
        }
    }
}

bool cp_devices_roll_back(const CpDevices *now, const CpDevices *wanted)
{
    g_autoptr(GArray) sections = cp_sections_list();
    g_autoptr(GArray) array = g_array_new(false, false, sizeof(Step));
    const Step *steps, *end;

    if (!plan(array, sections, now, wanted)) {
        return false;
    }
    steps = (Step *)array->data;
    end = steps + array->len;
    reset_vcpus();
    for (const Step *s = steps; s < end; s++) {
        if (s->traits & VIRTIO) {
            device_cold_reset(qdev_get_parent_bus(s->section->opaque)->parent);
        }
    }
    for (const Step *s = steps; s < end; s++) {
        if (!cp_section_load(s->section, s->saved, s->data, NULL)) {
            return false;
        }
    }
    for (const Step *s = steps; s < end; s++) {
        if (!(s->traits & (TIMED | CLEAN)) && !took_effect(s)) {
            trace_cp_rollback_resets(s->section->name);
            return false;
        }
    }
    update_synics();
    cp_cpu_put_loaded();
    return true;
}
