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
    GArray *fragments; /* of CpFragment: what to write after the load */
} FragmentLoad;

static void *fragments_check(CpLoad *load, Error **errp)
{
    FragmentLoad *fl = g_new(FragmentLoad, 1);

    fl->described = load->machine->persistent;
    fl->fragments = g_array_new(false, false, sizeof(CpFragment));
    return fl;
}

static bool fragments_apply(void *opaque, Error **errp)
{
    FragmentLoad *fl = opaque;

    if (fl->described) {
        cp_regions_fragments(fl->described, fl->fragments);
    }
    FOR_EACH_ELEMENT(CpFragment, f, fl->fragments) {
        f->data = g_malloc(f->size);
        cpu_physical_memory_read(f->address, f->data, f->size);
    }
    return true;
}

static void fragments_end(void *opaque, bool loaded)
{
    g_autofree FragmentLoad *fl = opaque;

    cp_regions_fragments(NULL, fl->fragments);
    FOR_EACH_ELEMENT(CpFragment, f, fl->fragments) {
        g_autofree void *data = f->data ?: g_malloc0(f->size);

        if (loaded) {
            cpu_physical_memory_write(f->address, data, f->size);
        }
    }
    g_array_unref(fl->fragments);
}

const CpLoadOps cp_load_fragments = {
    .check = fragments_check,
    .apply = fragments_apply,
    .end = fragments_end,
};
