/*
 * Manifests: the record that says what a checkpoint consists of
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "internal.h"

CpManifest *cp_manifest_new(void)
{
    CpManifest *manifest = g_atomic_rc_box_new0(CpManifest);

    manifest->id = manifest->parent = CP_NO_ID;
    manifest->maps = g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                           g_free);
    return manifest;
}

CpManifest *cp_manifest_ref(CpManifest *manifest)
{
    return manifest ? g_atomic_rc_box_acquire(manifest) : NULL;
}

static void manifest_clear(void *opaque)
{
    CpManifest *manifest = opaque;

    g_hash_table_unref(manifest->maps);
    cp_pin_unref(manifest->pin);
    g_free(manifest->label);
    g_free(manifest->member);
}

void cp_manifest_unref(CpManifest *manifest)
{
    if (manifest) {
        g_atomic_rc_box_release_full(manifest, manifest_clear);
    }
}

const CpMapRoot *cp_manifest_map(const CpManifest *manifest, const char *name,
                                 Error **errp)
{
    const CpMapEntry *entry = g_hash_table_lookup(manifest->maps, name);

    if (!entry) {
        error_setg(errp, "Checkpoint %" PRId64 " has no part '%s'",
                   manifest->id, name);
    }
    return entry ? &entry->root : NULL;
}

GList *cp_manifest_names(const CpManifest *manifest)
{
    return g_list_sort(g_hash_table_get_keys(manifest->maps),
                       (GCompareFunc)strcmp);
}

bool cp_label_check(const char *label, Error **errp)
{
    size_t size = strlen(label);

    if (size == 0 || size > CP_LABEL_MAX) {
        error_setg(errp, "A label must have 1 to %d bytes", CP_LABEL_MAX);
        return false;
    }
    if (strspn(label, "0123456789") == size) {
        error_setg(errp, "Label '%s' is all digits, like an id; add a letter",
                   label);
        return false;
    }
    if (!g_utf8_validate(label, size, NULL)) {
        error_setg(errp, "A label must be UTF-8 text");
        return false;
    }
    return true;
}

/* A checkpoint that no reader would accept must not be announced. */
static bool check(const CpManifest *manifest, GList *names, Error **errp)
{
    if (manifest->parent < CP_NO_ID || manifest->parent >= manifest->id) {
        error_setg(errp, "Checkpoint %" PRId64 " cannot follow checkpoint %"
                   PRId64 "; use a new store", manifest->id, manifest->parent);
        return false;
    }
    for (GList *name = names; name; name = name->next) {
        if (!g_utf8_validate(name->data, -1, NULL)) {
            g_autofree char *shown = g_strescape(name->data, NULL);

            error_setg(errp, "The name of part '%s' is not UTF-8 text", shown);
            return false;
        }
    }
    return !manifest->label || cp_label_check(manifest->label, errp);
}

GByteArray *cp_manifest_encode(const CpManifest *manifest, Error **errp)
{
    g_autoptr(GByteArray) out = g_byte_array_new();
    g_autoptr(GList) names = cp_manifest_names(manifest);
    const char *label = manifest->label ?: "";
    CpManifestHead head = {
        .version = cpu_to_le32(CP_MANIFEST_VERSION),
        .label_size = cpu_to_le16(strlen(label)),
        .maps = cpu_to_le16(g_hash_table_size(manifest->maps)),
        .id = cpu_to_le64(manifest->id),
        .parent = cpu_to_le64(manifest->parent),
        .time_us = cpu_to_le64(manifest->time_us),
        .guest_ns = cpu_to_le64(manifest->guest_ns),
        .pause_us = cpu_to_le64(manifest->pause_us),
        .dirty_pages = cpu_to_le64(manifest->dirty_pages),
        .dirty_blocks = cpu_to_le64(manifest->dirty_blocks),
        .instructions = cpu_to_le64(manifest->instructions),
    };

    if (!check(manifest, names, errp)) {
        return NULL;
    }
    g_byte_array_append(out, (void *)&head, sizeof(head));
    g_byte_array_append(out, (void *)label, strlen(label));
    for (GList *name = names; name; name = name->next) {
        const CpMapEntry *entry = g_hash_table_lookup(manifest->maps,
                                                      name->data);
        CpManifestMap map = {
            .size = cpu_to_le64(entry->root.size),
            .root = cpu_to_le64(entry->root.ref),
            .zeros = cpu_to_le64(entry->counts.zeros),
            .duplicates = cpu_to_le64(entry->counts.duplicates),
            .deltas = cpu_to_le64(entry->counts.deltas),
            .whole = cpu_to_le64(entry->counts.whole),
            .name_size = cpu_to_le16(strlen(name->data)),
        };

        g_byte_array_append(out, (void *)&map, sizeof(map));
        g_byte_array_append(out, name->data, strlen(name->data));
    }
    if (out->len > CP_CHUNK_MAX) {
        error_setg(errp, "The checkpoint has too many parts: their list takes "
                   "%u bytes, and the limit is %d", out->len, CP_CHUNK_MAX);
        return NULL;
    }
    return g_steal_pointer(&out);
}

/* Advance *@p by @size bytes and return them, or NULL past @end. */
static const void *take(const uint8_t **p, const uint8_t *end, size_t size)
{
    if (size > end - *p) {
        return NULL;
    }
    *p += size;
    return *p - size;
}

/* NULL if malformed. */
static CpManifest *decode(const uint8_t *data, size_t size)
{
    g_autoptr(CpManifest) manifest = cp_manifest_new();
    const uint8_t *end = data + size;
    const CpManifestHead *head = take(&data, end, sizeof(*head));
    const char *label = head ? take(&data, end, le16_to_cpu(head->label_size))
                             : NULL;

    if (!label || le32_to_cpu(head->version) != CP_MANIFEST_VERSION) {
        return NULL;
    }
    manifest->id = le64_to_cpu(head->id);
    manifest->parent = le64_to_cpu(head->parent);
    manifest->time_us = le64_to_cpu(head->time_us);
    manifest->guest_ns = le64_to_cpu(head->guest_ns);
    manifest->pause_us = le64_to_cpu(head->pause_us);
    manifest->dirty_pages = le64_to_cpu(head->dirty_pages);
    manifest->dirty_blocks = le64_to_cpu(head->dirty_blocks);
    manifest->instructions = le64_to_cpu(head->instructions);
    if (head->label_size) {
        manifest->label = g_strndup(label, le16_to_cpu(head->label_size));
        if (!cp_label_check(manifest->label, NULL)) {
            return NULL;
        }
    }

    for (int i = 0; i < le16_to_cpu(head->maps); i++) {
        const CpManifestMap *map = take(&data, end, sizeof(*map));
        const char *name = map ? take(&data, end, le16_to_cpu(map->name_size))
                               : NULL;
        CpMapEntry entry;

        if (!name || le64_to_cpu(map->size) > CP_MAP_SIZE_MAX ||
            !g_utf8_validate_len(name, le16_to_cpu(map->name_size), NULL)) {
            return NULL;
        }
        entry = (CpMapEntry) {
            .root = { le64_to_cpu(map->size), le64_to_cpu(map->root) },
            .counts = { le64_to_cpu(map->zeros), le64_to_cpu(map->duplicates),
                        le64_to_cpu(map->deltas), le64_to_cpu(map->whole) },
        };
        g_hash_table_insert(manifest->maps,
                            g_strndup(name, le16_to_cpu(map->name_size)),
                            g_memdup2(&entry, sizeof(entry)));
    }
    return data == end ? g_steal_pointer(&manifest) : NULL;
}

CpManifest *cp_manifest_read(CpStore *store, CpRef ref, int64_t id,
                             Error **errp)
{
    g_autofree uint8_t *buf = g_malloc(CP_CHUNK_MAX);
    ssize_t size = cp_chunk_read(store, ref, buf, CP_CHUNK_MAX, errp);
    g_autoptr(CpManifest) manifest = size < 0 ? NULL : decode(buf, size);

    if (size >= 0 && (!manifest || manifest->id != id ||
                      manifest->parent < CP_NO_ID || manifest->parent >= id)) {
        cp_store_damaged(store, errp, "the manifest of checkpoint %" PRId64
                         " is malformed", id);
        return NULL;
    }
    return g_steal_pointer(&manifest);
}

CpManifest *cp_store_get_prepared(CpStore *store, CpRef ref, Error **errp)
{
    /* Its segment may be newer than our last look at it. */
    cp_segments_close(store);
    return cp_manifest_read(store, ref, CP_PREPARED_ID, errp);
}
