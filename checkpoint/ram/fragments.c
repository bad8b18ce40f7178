/*
 * Loading the ends of the guest's regions, which share pages with other data
 *
 * Such a page is saved and loaded like any other.  Afterwards a persistent
 * fragment gets back what it had before the load, and an excluded one zeros.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/load.h"
#include "regions.h"

typedef struct FragmentLoad {
    const uint64List *described;
    GArray *persistent; /* of CpFragment; NULL if there is none */
    GPtrArray *contents; /* of each of those */
} FragmentLoad;

static void *fragments_check(CpLoad *load, Error **errp)
{
    FragmentLoad *fl = g_new0(FragmentLoad, 1);

    fl->described = load->machine->persistent;
    fl->contents = g_ptr_array_new_with_free_func(g_free);
    return fl;
}

static bool fragments_apply(void *opaque, Error **errp)
{
    FragmentLoad *fl = opaque;

    fl->persistent = fl->described ? cp_regions_fragments(fl->described) : NULL;
    for (unsigned i = 0; fl->persistent && i < fl->persistent->len; i++) {
        CpFragment *f = &g_array_index(fl->persistent, CpFragment, i);

        g_ptr_array_add(fl->contents, g_malloc(f->size));
        cpu_physical_memory_read(f->address, fl->contents->pdata[i], f->size);
    }
    return true;
}

static void fragments_end(void *opaque, bool loaded)
{
    g_autofree FragmentLoad *fl = opaque;
    g_autoptr(GArray) persistent = fl->persistent;
    g_autoptr(GPtrArray) contents = fl->contents;
    g_autoptr(GArray) excluded = cp_regions_fragments(NULL);

    for (unsigned i = 0; loaded && i < contents->len; i++) {
        CpFragment *f = &g_array_index(persistent, CpFragment, i);

        cpu_physical_memory_write(f->address, contents->pdata[i], f->size);
    }
    for (unsigned i = 0; loaded && i < excluded->len; i++) {
        CpFragment *f = &g_array_index(excluded, CpFragment, i);
        g_autofree void *zeros = g_malloc0(f->size);

        cpu_physical_memory_write(f->address, zeros, f->size);
    }
}

const CpLoadOps cp_load_fragments = {
    .check = fragments_check,
    .apply = fragments_apply,
    .end = fragments_end,
};
