/*
 * What a reset copies into RAM, such as the segments of an ELF kernel
 *
 * A machine that is rebuilt from a store lacks them, or has others.  They are
 * large and seldom needed, so they stay in the store until a reset.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <libfdt.h>
#include <xxhash.h>
#include "checkpoint/hooks.h"
#include "cp/checkpoint/engine/capture.h"
#include "cp/checkpoint/engine/load.h"
#include "exec/address-spaces.h"
#include "exec/memory.h"
#include "hw/boards.h"
#include "qapi/error.h"
#include "system/reset.h"

#define PREFIX "boot/image/"
/* A map's name has the address, the size with trailing zeros, and a hash. */
#define PLACE_FORMAT PREFIX "%" PRIx64 "+%" PRIx64
#define SEED "rng-seed"

/* A map's name -> the GBytes of this process, as of its last reset */
static GHashTable *own;

/* The checkpoint that was last loaded, if it has other images than @own */
static struct {
    CpStore *store;
    CpManifest *manifest;
} loaded;

static gboolean has_data(void *name, void *bytes, void *data)
{
    return g_bytes_get_data(bytes, NULL) == data;
}

bool cp_reset_wants_image(uint64_t address, uint64_t size, const void *data,
                          size_t data_size)
{
    char *name = g_strdup_printf(PLACE_FORMAT "=%" PRIx64, address, size,
                                 (uint64_t)XXH3_64bits(data, data_size));

    own = own ?: g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                       (GDestroyNotify)g_bytes_unref);
    /* A device tree gets a new seed, and so a new name, at each reset. */
    g_hash_table_foreach_remove(own, has_data, (void *)data);
    g_hash_table_replace(own, name, g_bytes_new_static(data, data_size));
    return !loaded.manifest;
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

/* NULL unless @image is a device tree. */
static const void *as_tree(GBytes *image)
{
    const void *tree = g_bytes_get_data(image, NULL);

    return tree && !fdt_check_full(tree, g_bytes_get_size(image)) ? tree : NULL;
}

static gboolean is_tree(void *name, void *image, void *unused)
{
    return !!as_tree(image);
}

/*
 * No two boots may have the same seeds.  QEMU has just drawn new ones for its
 * own device tree, and in a replay they are those of the recording.
 */
static void renew_seeds(GBytes *image, uint64_t address, MemTxAttrs attrs)
{
    static const char *const nodes[] = { "/chosen", "/secure-chosen" };
    GBytes *own_tree = own ? g_hash_table_find(own, is_tree, NULL) : NULL;
    const void *tree = as_tree(image);

    for (int i = 0; tree && own_tree && i < ARRAY_SIZE(nodes); i++) {
        const void *from = as_tree(own_tree);
        int size, new_size;
        const void *old = fdt_getprop(tree, fdt_path_offset(tree, nodes[i]),
                                      SEED, &size);
        const void *new = fdt_getprop(from, fdt_path_offset(from, nodes[i]),
                                      SEED, &new_size);

        if (old && new) {
            address_space_write(&address_space_memory, address + (old - tree),
                                attrs, new, MIN(size, new_size));
        }
    }
}

/* All images together must fit in @room, since a store may claim any size. */
static bool copy_image(const char *name, uint64_t *room, Error **errp)
{
    g_autoptr(GBytes) data = NULL;
    MemTxAttrs only_ram = { .memory = true };
    uint64_t address, size;
    size_t filled;

    if (sscanf(name, PLACE_FORMAT, &address, &size) != 2 || size > *room) {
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
    renew_seeds(data, address, only_ram);
    return true;
}

static void images_reset(void *unused)
{
    g_autoptr(GPtrArray) names = image_names(loaded.manifest);
    uint64_t room = current_machine->ram_size;
    Error *err = NULL;

    /* A load would only have to undo what its own reset copies. */
    if (!loaded.manifest || cp_load_resetting) {
        return;
    }
    for (unsigned i = 0; !err && i < names->len; i++) {
        if (!copy_image(names->pdata[i], &room, &err)) {
            error_reportf_err(err, "Cannot boot the checkpoint's kernel: ");
        }
    }
}

static bool are_own(const GPtrArray *names)
{
    FOR_EACH_POINTER(const char, name, names) {
        if (!own_image(name)) {
            return false;
        }
    }
    return names->len == g_hash_table_size(own);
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
    if (names->len && !are_own(names)) {
        loaded.store = cp_store_ref(load->store);
        loaded.manifest = cp_manifest_ref(load->manifest);
    }
}

const CpLoadOps cp_load_reset_images = { .end = images_end };
