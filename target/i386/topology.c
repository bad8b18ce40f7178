/*
 * The options that give a VM the vCPUs of a checkpoint
 *
 * A count is not enough where some were plugged or unplugged.  -smp also sizes
 * the table of possible vCPUs and the queues of virtio disks, so it has to stay
 * as it was, and the other vCPUs have to be devices.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "migration/vmstate.h"
#include "qemu/cutils.h"
#include "x86.h"

/* From the innermost outwards */
static const struct {
    const char *count;
    const char *id;
} levels[] = {
    { "threads", "thread-id" },
    { "cores", "core-id" },
    { "modules", "module-id" },
    { "dies", "die-id" },
    { "sockets", "socket-id" },
};

/* 0 if the description has none. */
static unsigned smp_value(const CpMachine *machine, const char *key)
{
    g_autofree char *prefix = g_strconcat(key, "=", NULL);
    unsigned value = 0;
    const char *text;
    strList *p;

    for (CpComponentList *c = machine->hardware; c; c = c->next) {
        for (p = c->value->properties; p; p = p->next) {
            if (c->value->kind == CP_COMPONENT_KIND_SMP &&
                strstart(p->value, prefix, &text)) {
                qemu_strtoui(text, NULL, 10, &value);
            }
        }
    }
    return value;
}

static void add_device(GString *text, const CpMachine *machine, unsigned index)
{
    g_string_append_printf(text, " -device %s" X86_CPU_TYPE_SUFFIX,
                           machine->cpu->model);
    for (int i = 0; i < ARRAY_SIZE(levels); i++) {
        unsigned count = smp_value(machine, levels[i].count);

        if (count) {
            g_string_append_printf(text, ",%s=%u", levels[i].id, index % count);
            index /= count;
        }
    }
}

char *cp_topology_options(const CpMachine *machine)
{
    unsigned smp_cpus = smp_value(machine, "cpus"), initial = 0;
    unsigned most = smp_value(machine, "maxcpus");
    g_autoptr(GString) devices = g_string_new(NULL);
    GString *text = g_string_new(NULL);

    for (CpSectionList *s = machine->sections; s; s = s->next) {
        if (strcmp(s->value->name, vmstate_cp_cpu.name)) {
            continue;
        }
        if (s->value->instance == initial && initial < smp_cpus) {
            initial++;
        } else {
            add_device(devices, machine, s->value->instance);
        }
    }
    g_string_printf(text, "-smp %u", initial);
    if (most != initial || smp_value(machine, "cores") != most) {
        g_string_append_printf(text, ",maxcpus=%u", most);
        for (int i = ARRAY_SIZE(levels) - 1; i >= 0; i--) {
            unsigned count = smp_value(machine, levels[i].count);

            if (count) {
                g_string_append_printf(text, ",%s=%u", levels[i].count, count);
            }
        }
    }
    return g_string_free(g_string_append(text, devices->str), false);
}
