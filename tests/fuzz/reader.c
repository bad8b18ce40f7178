/*
 * A libFuzzer target for all that reads a store; see scripts/fuzz
 *
 * An input is a store's files, one after another with SEPARATOR between them.
 * Every hash is zero in this program, so all checks pass, as they would in a
 * store that someone has crafted.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <xxhash.h>
#include "../unit/fixture.h"
#include "cp/checkpoint/format/format.h"
#include "cp/checkpoint/store/format.h"

#define SEPARATOR "<<FILE>>"
/* A few nodes can describe a map that takes days to go through. */
#define MOST_STEPS 300

static const char *const files[] = {
    CP_HEADER_FILE, CP_CATALOG_FILE, CP_LIVE_FILE, CP_SEGMENT_DIR "/00000001",
    CP_SEGMENT_DIR "/00000002", CP_SEGMENT_DIR "/00000003",
};

XXH64_hash_t XXH3_64bits(const void *data, size_t size)
{
    return 0;
}

XXH128_hash_t XXH3_128bits_withSecret(const void *data, size_t size,
                                      const void *secret, size_t secret_size)
{
    return (XXH128_hash_t) {};
}

static void write_checkpoint(Fixture *f, uint32_t edit, int64_t deadline)
{
    static const char machine[] =
        "{'type': 'pc', 'kvm': true, 'ram-size': 4096, 'cpus': 1,"
        " 'cpu': {'model': 'm', 'vendor': 'v', 'features': ['f']},"
        " 'drives': [{'name': 'd', 'writable': true}], 'sections': [],"
        " 'memory': [], 'long-mode': true, 'powered-off': false,"
        " 'hardware': [{'kind': 'smp', 'properties': ['cpus=1']}]}";
    Draft *draft = fixture_draft(f);

    cp_writer_compare_bytes(f->writer);
    cp_writer_set_deadline(f->writer, deadline);
    cp_writer_put_blob(f->writer, CP_MACHINE_MAP, machine, strlen(machine));
    draft->version.label = edit % 2 ? "odd" : NULL;
    draft->version.blob = TEXT(9);
    draft_put_run(draft, 62, 3, TEXT(1) + edit);
    draft_fill(draft, MAP_DISK, edit, 70, CP_REF_BACKING);
    history_commit(f->history, draft, &error_abort);
}

static void save_seed(Fixture *f, const char *folder)
{
    g_autofree char *path = g_strdup_printf("%s/seed-%u", folder,
                                            f->history->len);
    g_autoptr(GString) seed = g_string_new(NULL);

    for (int i = 0; i < ARRAY_SIZE(files); i++) {
        Inode *inode = disk_find(f->disk, files[i]);
        size_t at = seed->len;

        if (inode) {
            g_string_set_size(seed, at + inode->cached.size);
            inode_read(inode, seed->str + at, inode->cached.size, 0);
        }
        g_string_append(seed, SEPARATOR);
    }
    g_assert_true(g_file_set_contents(path, seed->str, seed->len, NULL));
}

/* Puts stores with every kind of record in the corpus, the last argument. */
int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    const char *corpus = (*argv)[*argc - 1];
    g_auto(Fixture) f = { disk_new(0), history_new() };

    for (int i = 0; i < 5 && g_file_test(corpus, G_FILE_TEST_IS_DIR); i++) {
        fixture_start(&f, &error_abort);
        write_checkpoint(&f, i, i == 3 ? 0 : CP_NO_DEADLINE);
        if (i == 2) {
            fixture_prune(&f, 1);
        }
        save_seed(&f, corpus);
    }
    return 0;
}

static Disk *unpack(const uint8_t *data, const uint8_t *end)
{
    Disk *disk = disk_new(0);

    cp_store_unref(disk_create_store(disk, &error_abort));
    for (int i = 0; i < ARRAY_SIZE(files); i++) {
        const uint8_t *stop = memmem(data, end - data, SEPARATOR,
                                     strlen(SEPARATOR)) ?: end;

        if (disk_find(disk, files[i])) {
            disk_rename(disk, files[i], NULL);
        }
        if (stop > data) {
            inode_write(disk_create(disk, files[i]), data, stop - data, 0);
        }
        data = MIN(stop + strlen(SEPARATOR), end);
    }
    return disk;
}

static bool count_change(void *steps, uint64_t block, uint64_t count, CpRef ref,
                         const void *data, Error **errp)
{
    return ++*(int *)steps < MOST_STEPS;
}

static void read_map(CpStore *store, CpMapRoot root, const CpMapRoot *earlier)
{
    g_autoptr(CpMap) map = cp_map_open(store, root);
    uint8_t block[CP_BLOCK_SIZE];
    uint64_t at = 0, run;
    int steps = 0;
    CpRef ref;

    for (int i = 0; i < MOST_STEPS && at * CP_BLOCK_SIZE < root.size &&
                    cp_map_lookup(map, at, &ref, &run, NULL); i++) {
        cp_store_read_blocks(store, &ref, 1, block, NULL);
        at += run;
    }
    cp_map_read_changes(store, earlier ? *earlier : (CpMapRoot) { root.size },
                        root, count_change, &steps, NULL);
}

static void read_checkpoint(CpStore *store, const CpManifest *manifest,
                            const CpManifest *earlier)
{
    g_autoptr(GList) names = cp_manifest_names(manifest);

    qapi_free_CpMachine(cp_machine_read(store, manifest, NULL));
    for (GList *name = names; name; name = name->next) {
        read_map(store, *cp_manifest_map(manifest, name->data, &error_abort),
                 earlier ? cp_manifest_map(earlier, name->data, NULL) : NULL);
    }
}

static void ignore_damage(void *opaque, int64_t id, const char *why)
{
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    g_autoptr(Disk) disk = unpack(data, data + size);
    g_autoptr(CpStore) store = disk_open_store(disk, NULL);
    g_autoptr(GArray) list = store ? cp_store_list(store, NULL) : NULL;
    g_autoptr(CpManifest) labelled = NULL;
    CpVerified verified;

    if (!list) {
        return 0;
    }
    labelled = cp_store_find(store, "odd", NULL);
    for (unsigned i = 0; i < list->len; i++) {
        g_autoptr(CpManifest) manifest =
            cp_store_get(store, g_array_index(list, CpListed, i).id, NULL);

        if (manifest) {
            read_checkpoint(store, manifest, labelled);
        }
    }
    cp_store_verify(store, ignore_damage, NULL, NULL, &verified, NULL);
    cp_store_collect(store, &(CpCollection) {}, NULL);
    return 0;
}
