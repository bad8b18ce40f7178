/*
 * Which instructions a run selects, and whose they are
 *
 * That changes only with a vCPU's privilege or page tables, or when the guest
 * switches tasks.  Each of those leaves translated code, so it is enough to
 * look before a block is entered from outside.  The guest's state alone decides
 * what is found there, and so every replay counts the same.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/accel/timers.h"
#include "hw/core/cpu.h"
#include "qapi/clone-visitor.h"
#include "qapi/qapi-visit-checkpoint.h"
#include "internal.h"

/* What a vCPU was doing when it was last looked at */
typedef struct Task {
    CpContext context;
    CpSpaceCount *space; /* NULL until the first look */
    bool unwanted; /* the options name that space */
    bool marked;
    bool selected;
} Task;

bool cp_selecting;

static struct {
    CpRunOptions *opts;
    CpWithout *without;
    Task *tasks; /* by cpu_index */
    GHashTable *spaces; /* a CpSpaceCount by its id */

    CPUState *cpu; /* it has run all instructions since @counted; or NULL */
    int64_t counted;
    int64_t left; /* to be selected before the run stops partway */
    CpReached *result;
} sel;

static bool is_selected(const Task *task)
{
    const CpRunOptions *opts = sel.opts;

    if (opts->has_privilege &&
        task->context.user != (opts->privilege == CP_PRIVILEGE_USER)) {
        return false;
    }
    return !task->unwanted && (task->marked || !opts->marked);
}

void cp_select_count(void)
{
    int64_t now = cp_timers_instructions(), ran = now - sel.counted;
    CpVcpuCountList *counts = sel.result->vcpus;
    Task *task = sel.cpu ? &sel.tasks[sel.cpu->cpu_index] : NULL;

    sel.counted = now;
    if (!task) {
        return;
    }
    while (counts->value->index != sel.cpu->cpu_index) {
        counts = counts->next;
    }
    counts->value->instructions += ran;
    sel.result->instructions += ran;
    if (!task->selected) {
        task->space->left_out += ran;
        return;
    }
    *(task->context.user ? &task->space->user : &task->space->kernel) += ran;
    counts->value->selected += ran;
    sel.result->selected += ran;
    sel.left -= ran;
}

static CpSpaceCount *find_space(CPUState *cpu, uint64_t page_table)
{
    char id[CP_SPACE_ID_SIZE];
    const char *name = cp_process_find(cpu, id);
    CpSpaceCount *space;

    if (!name) {
        snprintf(id, sizeof(id), "0x%" PRIx64, page_table);
    }
    space = g_hash_table_lookup(sel.spaces, id);
    if (!space) {
        space = g_new0(CpSpaceCount, 1);
        space->id = g_strdup(id);
        space->name = name ? g_utf8_make_valid(name, -1) : NULL;
        g_hash_table_insert(sel.spaces, space->id, space);
    }
    return space;
}

static void look(CPUState *cpu, Task *task, CpContext now)
{
    CpSpaceCount *before = task->space;
    bool was_selected = task->selected;

    /* exec() changes the page tables before it fills the stack. */
    if (!before || now.page_table != task->context.page_table ||
        (now.user && !before->name && !task->context.user)) {
        cp_without_watch(sel.without);
        task->space = find_space(cpu, now.page_table);
        task->unwanted = cp_without_has(sel.without, task->space->id);
    }
    if (task->space != before) {
        cp_plugins_enter(cpu, task->space->id);
    }
    task->marked = sel.opts->marked &&
                   cp_vcpu_is_marked(cpu, before && task->space != before &&
                                          !now.user);
    task->context = now;
    task->selected = is_selected(task);
    if (was_selected && !task->selected) {
        cp_plugins_leave(cpu);
    }
}

static CpAudience audience(const Task *task)
{
    if (sel.opts->hidden) {
        return CP_SHOW_NONE;
    }
    return task->selected && !sel.opts->warm_up ? CP_SHOW_ALL : CP_SHOW_WARMING;
}

bool cp_select_between_blocks(CPUState *cpu)
{
    Task *task = &sel.tasks[cpu->cpu_index];
    CpContext now = cp_vcpu_context(cpu);
    bool changed = !task->space || now.user != task->context.user ||
                   now.page_table != task->context.page_table ||
                   (now.may_have_switched && sel.opts->marked);

    if (!changed && cpu == sel.cpu) {
        return false;
    }
    cp_select_count();
    if (cpu != sel.cpu) {
        cp_without_watch(sel.without);
    }
    sel.cpu = cpu;
    if (changed) {
        look(cpu, task, now);
    }
    cp_plugins_show(cpu, audience(task));
    if (task->selected &&
        cpu->neg.icount_decr.u16.low + cpu->icount_extra > sel.left) {
        cpu_exit(cpu);
        return true;
    }
    return false;
}

int64_t cp_select_allowed(CPUState *cpu)
{
    /* Otherwise the turn is cut short as soon as something is selected. */
    return sel.tasks[cpu->cpu_index].selected || !sel.left ? sel.left
                                                           : INT64_MAX;
}

void cp_select_begin(const CpRunOptions *opts, CpReached *result)
{
    CpVcpuCountList **tail = &result->vcpus;
    int indexes = 0;
    CPUState *cpu;

    CPU_FOREACH(cpu) {
        CpVcpuCount *count = g_new0(CpVcpuCount, 1);

        count->index = cpu->cpu_index;
        QAPI_LIST_APPEND(tail, count);
        indexes = MAX(indexes, cpu->cpu_index + 1);
    }
    if (!cp_selecting) {
        sel.tasks = g_new0(Task, indexes);
        sel.spaces = g_hash_table_new_full(
            g_str_hash, g_str_equal, NULL,
            (GDestroyNotify)qapi_free_CpSpaceCount);
    }
    g_clear_pointer(&sel.without, cp_without_free);
    qapi_free_CpRunOptions(sel.opts);
    sel.opts = QAPI_CLONE(CpRunOptions, opts);
    sel.without = cp_without_new(sel.opts->without);
    sel.result = result;
    sel.cpu = NULL;
    sel.counted = cp_timers_instructions();
    sel.left = opts->has_stop_after ? MIN(opts->stop_after, INT64_MAX)
                                    : INT64_MAX;
    cp_selecting = true;
}

static bool same_spaces(const CpSpaceSinceList *a, const CpSpaceSinceList *b)
{
    while (a && b && g_str_equal(a->value->id, b->value->id) &&
           a->value->since_ns == b->value->since_ns) {
        a = a->next;
        b = b->next;
    }
    return !a && !b;
}

bool cp_select_same(const CpRunOptions *opts)
{
    return opts->has_privilege == sel.opts->has_privilege &&
           opts->privilege == sel.opts->privilege &&
           opts->marked == sel.opts->marked &&
           same_spaces(opts->without, sel.opts->without);
}

static void take_space(void *id, void *value, void *unused)
{
    CpSpaceCount *space = value;

    if (space->user || space->kernel || space->left_out) {
        QAPI_LIST_PREPEND(sel.result->spaces, QAPI_CLONE(CpSpaceCount, space));
        space->user = space->kernel = space->left_out = 0;
    }
}

void cp_select_end(bool partway)
{
    g_hash_table_foreach(sel.spaces, take_space, NULL);
    qapi_free_CpSpaceSinceList(sel.result->renewed);
    sel.result->renewed = cp_without_renewed(sel.without);
    sel.result->has_renewed = sel.result->renewed;
    if (!partway) {
        cp_selecting = false;
        g_clear_pointer(&sel.tasks, g_free);
        g_clear_pointer(&sel.spaces, g_hash_table_unref);
    }
}
