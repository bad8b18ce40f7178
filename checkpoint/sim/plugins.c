/*
 * Telling TCG plugins of warm-ups, and of instructions that did not complete
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <gmodule.h>
#include "cp/plugins/cp-plugin.h"
#include "cpu.h"
#include "exec/translation-block.h"
#include "hw/qdev-core.h"
#include "internal.h"

typedef struct Plugin {
    uint64_t id;
    CpPlugin *hooks;
    void (*report)(void);
    QSIMPLEQ_ENTRY(Plugin) next;
} Plugin;

/* The plugins that export a CpPlugin */
static QSIMPLEQ_HEAD(, Plugin) hooked = QSIMPLEQ_HEAD_INITIALIZER(hooked);
static int plugins; /* with hooks or without */
static bool warming_up;
static __thread bool skip_undo;

static bool in_user_mode(void)
{
    return (cp_vcpu_mode(current_cpu) & CP_MODE_PRIVILEGE) == CP_MODE_PRIVILEGE;
}

static int code_bits(void)
{
    return cp_vcpu_code_bits(current_cpu);
}

static uint64_t physical_address(uint64_t virtual)
{
    return cpu_get_phys_page_debug(current_cpu, virtual & TARGET_PAGE_MASK) |
           (virtual & ~TARGET_PAGE_MASK);
}

/* With CF_PCREL, plugins see only the address that a block first ran at. */
static void translate_for_each_address(DeviceListener *unused, DeviceState *dev)
{
    if (object_dynamic_cast(OBJECT(dev), TYPE_CPU)) {
        CPU(dev)->tcg_cflags &= ~CF_PCREL;
    }
}

void cp_plugins_add(uint64_t id, void *module)
{
    static const CpPluginHost host = {
        in_user_mode, code_bits, physical_address
    };
    static DeviceListener listener = { .realize = translate_for_each_address };
    Plugin p = { .id = id };

    plugins++;
    if (g_module_symbol(module, "qemu_cp_plugin", (void **)&p.hooks)) {
        Plugin *copy = g_memdup2(&p, sizeof(p));

        g_module_symbol(module, "qemu_cp_plugin_report",
                        (void **)&copy->report);
        /* We go on calling it even if it uninstalls itself. */
        g_module_make_resident(module);
        if (QSIMPLEQ_EMPTY(&hooked)) {
            device_listener_register(&listener);
        }
        QSIMPLEQ_INSERT_TAIL(&hooked, copy, next);
        p.hooks->host = &host;
    }
}

bool cp_plugins_begin(bool warm_up)
{
    bool changed = warm_up != warming_up;
    int told = 0;
    CPUState *cpu;
    Plugin *p;

    if (!plugins) {
        return false;
    }
    /* In a run, plugins without hooks get true addresses as well. */
    CPU_FOREACH(cpu) {
        translate_for_each_address(NULL, DEVICE(cpu));
    }
    warming_up = warm_up;
    QSIMPLEQ_FOREACH(p, &hooked, next) {
        if (p->hooks->begin) {
            p->hooks->begin(warm_up);
            told++;
        }
    }
    /* The others are left out of a warm-up's code. */
    return changed && told < plugins;
}

void cp_plugins_report(void)
{
    Plugin *p;

    QSIMPLEQ_FOREACH(p, &hooked, next) {
        if (p->report) {
            p->report();
        }
    }
}

bool cp_plugins_may_instrument(uint64_t id)
{
    Plugin *p;

    if (!warming_up) {
        return true;
    }
    QSIMPLEQ_FOREACH(p, &hooked, next) {
        if (p->id == id) {
            return p->hooks->begin;
        }
    }
    return false;
}

void cp_plugins_skip_undo(void)
{
    skip_undo = true;
}

void cp_plugins_undo_insn(CPUState *cpu)
{
    Plugin *p;

    QSIMPLEQ_FOREACH(p, &hooked, next) {
        if (!skip_undo && p->hooks->undo && cp_plugins_may_instrument(p->id)) {
            p->hooks->undo(cpu->cpu_index, cpu->cc->get_pc(cpu));
        }
    }
    skip_undo = false;
}

void cp_plugins_leave(CPUState *cpu)
{
    Plugin *p;

    QSIMPLEQ_FOREACH(p, &hooked, next) {
        if (p->hooks->leave) {
            p->hooks->leave(cpu->cpu_index, cpu->cc->get_pc(cpu));
        }
    }
}

void cp_guest_interrupted(CPUState *cpu)
{
    cp_guest_takes_input();
    cp_plugins_leave(cpu);
}
