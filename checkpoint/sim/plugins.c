/*
 * What TCG plugins are shown, and what they are told beside it
 *
 * A block is translated for its audience, which is part of its cflags.  So code
 * that no plugin is to see runs at full speed, even where another process shows
 * the same code to all, and no change of audience throws code away.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <gmodule.h>
#include "cp/plugins/cp-plugin.h"
#include "cpu.h"
#include "exec/exec-all.h"
#include "exec/translation-block.h"
#include "hw/qdev-core.h"
#include "internal.h"

#define CF_AUDIENCE_SHIFT 22
#define CF_AUDIENCE_MASK (3 << CF_AUDIENCE_SHIFT)
QEMU_BUILD_BUG_ON(CF_AUDIENCE_MASK & (CF_CLUSTER_MASK | (2 * CF_BP_PAGE - 1)));

typedef struct Plugin {
    uint64_t id;
    const CpPlugin *hooks; /* empty ones, if it exports none */
    typeof(qemu_cp_plugin_report) *report;
    typeof(qemu_cp_plugin_enter) *enter;
    QSIMPLEQ_ENTRY(Plugin) next;
} Plugin;

static QSIMPLEQ_HEAD(, Plugin) plugins = QSIMPLEQ_HEAD_INITIALIZER(plugins);
static bool any_warms, any_cold;
static CpAudience shown; /* of the code that runs now */
static bool warming_up; /* as the plugins were last told */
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
    CPUState *cpu = current_cpu;
    hwaddr page = cpu_get_phys_page_debug(cpu, virtual & TARGET_PAGE_MASK);
    CPUTLBEntryFull *entry = NULL;

    /* That asks as a load would, which fails for code that can only be run. */
    if (page == -1) {
        probe_access_full_mmu(cpu_env(cpu), virtual, 0, MMU_INST_FETCH,
                              cpu_mmu_index(cpu, true), NULL, &entry);
    }
    return (entry ? entry->phys_addr : page) | (virtual & ~TARGET_PAGE_MASK);
}

static bool is_branch(const uint8_t *code, size_t size)
{
    return cp_insn_is_branch(current_cpu, code, size);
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
        in_user_mode, code_bits, physical_address, is_branch
    };
    static DeviceListener listener = { .realize = translate_for_each_address };
    static const CpPlugin no_hooks;
    static bool listening;
    Plugin *p = g_new(Plugin, 1);
    CpPlugin *hooks;

    *p = (Plugin) { .id = id, .hooks = &no_hooks };
    QSIMPLEQ_INSERT_TAIL(&plugins, p, next);
    if (!g_module_symbol(module, "qemu_cp_plugin", (void **)&hooks)) {
        return;
    }
    g_module_symbol(module, "qemu_cp_plugin_report", (void **)&p->report);
    g_module_symbol(module, "qemu_cp_plugin_enter", (void **)&p->enter);
    /* We go on calling it even if it uninstalls itself. */
    g_module_make_resident(module);
    hooks->host = &host;
    p->hooks = hooks;
    if (!listening) {
        listening = true;
        device_listener_register(&listener);
    }
}

static void tell(bool warm_up)
{
    Plugin *p;

    warming_up = warm_up;
    QSIMPLEQ_FOREACH(p, &plugins, next) {
        if (p->hooks->begin) {
            p->hooks->begin(warm_up);
        }
    }
}

void cp_plugins_begin(bool warm_up)
{
    CPUState *cpu;
    Plugin *p;

    QSIMPLEQ_FOREACH(p, &plugins, next) {
        *(p->hooks->begin ? &any_warms : &any_cold) = true;
        /* In a run, plugins without hooks get true addresses as well. */
        CPU_FOREACH(cpu) {
            translate_for_each_address(NULL, DEVICE(cpu));
        }
    }
    tell(warm_up);
}

static void set_cflags(CPUState *cpu)
{
    uint32_t bits = shown << CF_AUDIENCE_SHIFT;

    cpu->tcg_cflags = (cpu->tcg_cflags & ~CF_AUDIENCE_MASK) | bits;
    if (cpu->cflags_next_tb != -1) {
        cpu->cflags_next_tb = (cpu->cflags_next_tb & ~CF_AUDIENCE_MASK) | bits;
    }
}

void cp_plugins_show(CPUState *cpu, CpAudience audience)
{
    if (QSIMPLEQ_EMPTY(&plugins)) {
        return;
    }
    if (warming_up != (audience != CP_SHOW_ALL)) {
        tell(!warming_up);
    }
    /* Audiences that have the same plugins share their code. */
    if (audience == CP_SHOW_WARMING && !(any_warms && any_cold)) {
        audience = any_warms ? CP_SHOW_ALL : CP_SHOW_NONE;
    }
    shown = audience;
    set_cflags(cpu);
}

void cp_plugins_end(void)
{
    CPUState *cpu;

    shown = CP_SHOW_ALL;
    CPU_FOREACH(cpu) {
        set_cflags(cpu);
    }
}

void cp_plugins_enter(CPUState *cpu, const char *id)
{
    Plugin *p;

    QSIMPLEQ_FOREACH(p, &plugins, next) {
        if (p->enter) {
            p->enter(cpu->cpu_index, id);
        }
    }
}

void cp_plugins_report(bool goes_on)
{
    Plugin *p;

    QSIMPLEQ_FOREACH(p, &plugins, next) {
        if (p->report) {
            p->report(goes_on);
        }
    }
}

boolList *cp_plugins_warming(void)
{
    boolList *list = NULL, **tail = &list;
    Plugin *p;

    QSIMPLEQ_FOREACH(p, &plugins, next) {
        QAPI_LIST_APPEND(tail, p->hooks->begin != NULL);
    }
    return list;
}

static bool sees(const Plugin *p)
{
    return shown == CP_SHOW_ALL ||
           (shown == CP_SHOW_WARMING && p->hooks->begin);
}

bool cp_plugins_shown(void)
{
    return shown != CP_SHOW_NONE;
}

bool cp_plugins_may_instrument(uint64_t id)
{
    Plugin *p;

    QSIMPLEQ_FOREACH(p, &plugins, next) {
        if (p->id == id) {
            return sees(p);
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

    QSIMPLEQ_FOREACH(p, &plugins, next) {
        if (!skip_undo && p->hooks->undo && sees(p)) {
            p->hooks->undo(cpu->cpu_index, cpu->cc->get_pc(cpu));
        }
    }
    skip_undo = false;
}

void cp_plugins_leave(CPUState *cpu)
{
    Plugin *p;

    QSIMPLEQ_FOREACH(p, &plugins, next) {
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
