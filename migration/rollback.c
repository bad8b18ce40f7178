/*
 * Rolling devices back without a reset of the machine
 *
 * A reset takes milliseconds, and makes KVM forget the guest's pages.  So where
 * only well-known devices have changed, just those are loaded.  A subsection
 * that the checkpoint lacks would retain its old values, so each section is
 * saved again and compared, unless its traits say otherwise.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/target/target.h"
#include "hw/core/cpu.h"
#include "hw/virtio/virtio-scsi.h"
#include "system/cpus.h"
#include "trace/trace-cp.h"
#include "devices.h"

/* The sections that need no reset, besides cp_board_sections */
static const CpSectionTraits common_sections[] = {
    { "checkpoint/clock", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { "checkpoint/cpu", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { "cpu_common", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { "cpu", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { "PCIBUS", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { "globalstate", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { "checkpoint-port", CP_SECTION_CLEAN },
    { "vmgenid-tree", CP_SECTION_CLEAN },
    { "serial" },
    { "vga" },
    { "i6300esb_wdt" },
    { "virtio-blk", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { "virtio-net", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { "virtio-rng", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { "virtio-scsi", CP_SECTION_ALWAYS | CP_SECTION_CLEAN },
    { NULL }
};

typedef struct Step {
    const Section *section;
    const CpSection *saved;
    const uint8_t *data;
    const CpSectionTraits *traits;
} Step;

static const CpSectionTraits *find(const CpSectionTraits *t, const char *name)
{
    while (t->name && strcmp(t->name, name)) {
        t++;
    }
    return t->name ? t : NULL;
}

/* NULL unless the section is known to bear a load without a reset. */
static const CpSectionTraits *traits_of(const Section *s)
{
    static const CpSectionTraits always = { .flags = CP_SECTION_ALWAYS };

    if (!s->vmsd) {
        return NULL;
    }
    /* The reset of virtio-scsi resets its drives too. */
    if (g_str_equal(s->vmsd->name, "scsi-disk") &&
        object_dynamic_cast(OBJECT(qdev_get_parent_bus(s->opaque)->parent),
                            TYPE_VIRTIO_SCSI)) {
        return &always;
    }
    return find(common_sections, s->vmsd->name) ?:
           find(cp_board_sections, s->vmsd->name);
}

/* Fill in @steps, and return their end; or NULL if a reset is needed. */
static Step *plan(Step *steps, GArray *sections, const CpDevices *now,
                  const CpDevices *wanted)
{
    const CpSectionList *a = now->sections, *b = wanted->sections;
    const uint8_t *old = g_bytes_get_data(now->data, NULL);
    const uint8_t *data = g_bytes_get_data(wanted->data, NULL);

    for (unsigned i = 0; i < sections->len && a && b; i++) {
        const Section *s = &g_array_index(sections, Section, i);
        Step step = { s, b->value, data, traits_of(s) };
        size_t size = b->value->size;
        bool resized = a->value->size != size;
        /* virtio caches its position in the rings, which are rolled back. */
        bool always = cp_section_is_virtio(s) ||
                      (step.traits && (step.traits->flags & CP_SECTION_ALWAYS));

        if (strcmp(s->name, b->value->name) ||
            s->instance != b->value->instance) {
            return NULL;
        }
        if (!cp_section_is_optional(s->name) &&
            (resized || memcmp(old, data, size) || always)) {
            if (!step.traits || !size ||
                (resized && (step.traits->flags & CP_SECTION_TIMED))) {
                trace_cp_rollback_resets(s->name);
                return NULL;
            }
            *steps++ = step;
        }
        old += a->value->size;
        data += size;
        a = a->next;
        b = b->next;
    }
    return !a && !b ? steps : NULL;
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

bool cp_devices_roll_back(const CpDevices *now, const CpDevices *wanted)
{
    g_autoptr(GArray) sections = cp_sections_list();
    g_autofree Step *steps = g_new(Step, sections->len);
    const Step *end = plan(steps, sections, now, wanted);

    if (!end) {
        return false;
    }
    reset_vcpus();
    for (const Step *s = steps; s < end; s++) {
        if (cp_section_is_virtio(s->section)) {
            device_cold_reset(qdev_get_parent_bus(s->section->opaque)->parent);
        }
    }
    for (const Step *s = steps; s < end; s++) {
        if (!cp_section_load(s->section, s->saved, s->data, NULL)) {
            return false;
        }
    }
    for (const Step *s = steps; s < end; s++) {
        if (!(s->traits->flags & (CP_SECTION_TIMED | CP_SECTION_CLEAN)) &&
            !cp_section_saves_as(s->section, s->data, s->saved->size)) {
            trace_cp_rollback_resets(s->section->name);
            return false;
        }
    }
    cp_cpu_rolled_back();
    cp_cpu_put_loaded();
    return true;
}
