/*
 * What a reset copies into RAM, such as the segments of an ELF kernel
 *
 * A machine that is rebuilt from a store lacks them.  They are large and seldom
 * needed, so they stay in the store until a reset.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hooks.h"
#include "cp/checkpoint/engine/capture.h"
#include "cp/checkpoint/engine/load.h"
#include "exec/address-spaces.h"
#include "exec/memory.h"
#include "hw/boards.h"
#include "qapi/error.h"
#include "system/reset.h"

#define PREFIX "boot/image/"
/* A map's name has the address, and the size including trailing zeros. */
#define NAME_FORMAT PREFIX "%" PRIx64 "+%" PRIx64

/* A map's name -> the GBytes that this process was started with */
static GHashTable *own;

/* The checkpoint that was last loaded, if it has images that @own lacks */
static struct {
    CpStore *store;
    CpManifest *manifest;
} loaded;

void cp_note_reset_image(uint64_t address, uint64_t size, const void *data,
                         size_t data_size)
{
    own = own ?: g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                       (GDestroyNotify)g_bytes_unref);
    g_hash_table_insert(own, g_strdup_printf(NAME_FORMAT, address, size),
                        g_bytes_new_static(data, data_size));
}

static GBytes *own_image(const char *name)
{
    return own ? g_hash_table_lookup(own, name) : NULL;
}

static GPtrArray *image_names(const CpManifest *manifest)
{
    GHashTable *table = manifest ? manifest->maps : own;
    g_autoptr(GList) keys = table ? g_hash_table_get_keys(table) : NULL;
    GPtrArray *names = g_ptr_array_new();

    for (GList *key = keys; key; key = key->next) {
        if (g_str_has_prefix(key->data, PREFIX)) {
            g_ptr_array_add(names, key->data);
        }
    }
    return names;
}

static GBytes *read_image(const char *name, Error **errp)
{
    return own_image(name)
           ? g_bytes_ref(own_image(name))
           : cp_store_read_blob(loaded.store, loaded.manifest, name,
                                current_machine->ram_size, errp);
}

static void *images_prepare(CpCapture *cap, Error **errp)
{
    g_autoptr(GPtrArray) names = image_names(loaded.manifest);

    FOR_EACH_POINTER(const char, name, names) {
        const CpMapRoot *map = cap->origin
            ? cp_manifest_map(cap->origin, name, NULL) : NULL;
        GBytes *data = map ? NULL : read_image(name, errp);

        if (map) {
            cp_writer_map(cap->writer, name, *map);
        } else if (data) {
            cp_capture_put_blob(cap, name, data);
        } else {
            return NULL;
        }
    }
    return cap;
}

const CpCaptureOps cp_capture_reset_images = { .prepare = images_prepare };

/* All images together must fit in @room, since a store may claim any size. */
static bool copy_image(const char *name, uint64_t *room, Error **errp)
{
    g_autoptr(GBytes) data = NULL;
    MemTxAttrs only_ram = { .memory = true };
    uint64_t address, size;
    size_t filled;

    if (sscanf(name, NAME_FORMAT, &address, &size) != 2 || size > *room) {
        error_setg(errp, "'%s' does not fit into RAM", name);
        return false;
    }
    *room -= size;
    data = read_image(name, errp);
    if (!data) {
        return false;
    }
    filled = MIN(g_bytes_get_size(data), size);
    address_space_write(&address_space_memory, address, only_ram,
                        g_bytes_get_data(data, NULL), filled);
    address_space_set(&address_space_memory, address + filled, 0, size - filled,
                      only_ram);
    return true;
}

static void images_reset(void *unused)
{
    g_autoptr(GPtrArray) names = image_names(loaded.manifest);
    uint64_t room = current_machine->ram_size;
    Error *err = NULL;

    /* A load would only have to undo what its own reset copies. */
    for (unsigned i = 0; !cp_load_resetting && !err && i < names->len; i++) {
        if (!own_image(names->pdata[i]) &&
            !copy_image(names->pdata[i], &room, &err)) {
            error_reportf_err(err, "Cannot boot the checkpoint's kernel: ");
        }
    }
}

static void images_end(void *opaque, bool success)
{
    static bool registered;
    CpLoad *load = opaque;
    g_autoptr(GPtrArray) names = image_names(load->manifest);

    if (!success) {
        return;
    }
    if (!registered) {
        qemu_register_reset(images_reset, NULL);
        registered = true;
    }
    g_clear_pointer(&loaded.manifest, cp_manifest_unref);
    g_clear_pointer(&loaded.store, cp_store_unref);
    for (unsigned i = 0; !loaded.store && i < names->len; i++) {
        if (!own_image(names->pdata[i])) {
            loaded.store = cp_store_ref(load->store);
            loaded.manifest = cp_manifest_ref(load->manifest);
        }
    }
}

const CpLoadOps cp_load_reset_images = { .end = images_end };
