/*
 * Writing one checkpoint to a store and to the model, and comparing the two
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "model.h"

#define WORDS (CP_BLOCK_SIZE / sizeof(uint64_t))
#define BLOB_SIZE 1000

const char *const map_names[MAPS] = { "ram", "disk" };
/* Three levels of nodes, and two. */
const uint64_t map_blocks[MAPS] = { BLOCKS_MAX, 200 };

void make_block(uint32_t seed, void *block)
{
    uint32_t family = seed / FAMILY;
    uint64_t words[WORDS] = {};
    uint64_t x = family;

    for (int i = 0; family && i < WORDS; i += family % 2 ? 1 : 32) {
        x = x * 0x9e3779b97f4a7c15ULL + family;
        words[i] = x ^ x >> 29;
    }
    words[seed % FAMILY] ^= seed;
    memcpy(block, words, sizeof(words));
}

void assert_block(uint32_t seed, const void *block)
{
    uint8_t expected[CP_BLOCK_SIZE];

    make_block(seed, expected);
    g_assert_cmpmem(block, CP_BLOCK_SIZE, expected, CP_BLOCK_SIZE);
}

static bool map_matches(const uint32_t *seeds, uint64_t blocks, CpStore *store,
                        const CpMapRoot *root, Error **errp)
{
    g_autoptr(CpMap) map = cp_map_open(store, *root);
    uint8_t data[16][CP_BLOCK_SIZE];
    uint64_t run;

    g_assert_cmpuint(root->size, ==, blocks * CP_BLOCK_SIZE);
    for (uint64_t at = 0; at < blocks; at += run) {
        CpRef ref;

        if (!cp_map_lookup(map, at, &ref, &run, errp)) {
            return false;
        }
        if (!cp_ref_is_chunk(ref)) {
            for (uint64_t i = at; i < MIN(at + run, blocks); i++) {
                g_assert_true(seeds[i] == ref);
            }
            continue;
        }
        while (run < ARRAY_SIZE(data) && at + run < blocks &&
               cp_ref_is_chunk(seeds[at + run])) {
            run++;
        }
        if (!cp_map_read(map, at, run, data, errp)) {
            return false;
        }
        for (uint64_t i = 0; i < run; i++) {
            assert_block(seeds[at + i], data[i]);
        }
    }
    return true;
}

bool version_matches(const Version *version, CpStore *store,
                     const CpManifest *manifest, Error **errp)
{
    g_autoptr(GBytes) blob = NULL;
    uint8_t expected[CP_BLOCK_SIZE];

    g_assert_cmpint(manifest->id, ==, version->id);
    g_assert_cmpint(manifest->parent, ==, version->parent);
    g_assert_cmpstr(manifest->label, ==, version->label);
    g_assert_cmpint(manifest->guest_ns, ==, version->blob);
    for (int i = 0; i < MAPS; i++) {
        if (!map_matches(version->seeds[i], map_blocks[i], store,
                         cp_manifest_map(manifest, map_names[i], &error_abort),
                         errp)) {
            return false;
        }
    }
    blob = cp_store_read_blob(store, manifest, "blob", BLOB_SIZE, errp);
    if (blob) {
        make_block(version->blob, expected);
        g_assert_cmpmem(g_bytes_get_data(blob, NULL), g_bytes_get_size(blob),
                        expected, BLOB_SIZE);
    }
    return blob;
}

bool version_loads(const Version *version, CpStore *store, Error **errp)
{
    g_autoptr(CpManifest) manifest = cp_store_get(store, version->id, errp);

    return manifest && version_matches(version, store, manifest, errp);
}

Draft *draft_new(CpWriter *writer, const Version *from, CpManifest *base)
{
    Draft *draft = g_new0(Draft, 1);

    draft->writer = writer;
    draft->base = base;
    draft->version.id = CP_NO_ID;
    draft->version.parent = from ? from->id : CP_NO_ID;
    draft->version.blob = from ? from->blob + 1 : NOISE(0);
    if (from) {
        memcpy(draft->version.seeds, from->seeds, sizeof(from->seeds));
    }
    for (int i = 0; i < MAPS; i++) {
        CpMapRoot root = { map_blocks[i] * CP_BLOCK_SIZE, CP_REF_ZERO };

        if (base) {
            root = *cp_manifest_map(base, map_names[i], &error_abort);
        }
        draft->maps[i] = cp_writer_map(writer, map_names[i], root);
    }
    return draft;
}

void draft_put(Draft *draft, int map, uint64_t block, uint32_t seed)
{
    uint8_t data[CP_BLOCK_SIZE];

    make_block(seed, data);
    cp_writer_put(draft->writer, draft->maps[map], block, data);
    draft->version.seeds[map][block] = seed;
}

void draft_put_run(Draft *draft, uint64_t block, unsigned count, uint32_t seed)
{
    g_autofree uint8_t *data = g_malloc_n(count, CP_BLOCK_SIZE);
    g_autofree CpPut *puts = g_new(CpPut, count);
    uint32_t *seeds = draft->version.seeds[MAP_RAM] + block;

    for (unsigned i = 0; i < count; i++) {
        seeds[i] = seed + 2 * FAMILY * i;
        make_block(seeds[i], data + i * CP_BLOCK_SIZE);
        puts[i] = (CpPut) { block + i, data + i * CP_BLOCK_SIZE };
    }
    cp_writer_put_many(draft->writer, draft->maps[MAP_RAM], puts, count);
}

void draft_fill(Draft *draft, int map, uint64_t block, uint64_t count,
                CpRef ref)
{
    cp_writer_fill(draft->writer, draft->maps[map], block, count, ref);
    for (uint64_t i = 0; i < count; i++) {
        draft->version.seeds[map][block + i] = ref;
    }
}

void draft_scribble(Draft *draft, GRand *rand, unsigned changes)
{
    while (changes--) {
        int map = g_rand_int_range(rand, 0, MAPS);
        int blocks = map_blocks[map];
        /* Most changes hit a few blocks, which makes chains of deltas. */
        int at = g_rand_int_range(rand, 0, changes % 4 ? 12 : blocks);
        uint32_t old = draft->version.seeds[map][at];
        int choice = g_rand_int_range(rand, 0, 40);

        if (choice == 0) {
            draft_fill(draft, map, at,
                       g_rand_int_range(rand, 0, blocks - at) + 1,
                       g_rand_boolean(rand) ? CP_REF_BACKING : CP_REF_ZERO);
        } else if (choice == 1) {
            draft_put(draft, map, at, CP_REF_ZERO);
        } else if (choice < 25 && cp_ref_is_chunk(old)) {
            draft_put(draft, map, at, old + 1);
        } else {
            draft_put(draft, map, at, FAMILY * g_rand_int_range(rand, 1, 300));
        }
    }
}

static void draft_free(Draft *draft)
{
    cp_manifest_unref(draft->base);
    g_free(draft);
}

static CpManifest *draft_finish(Draft *draft, Version *result)
{
    CpManifest *manifest = cp_manifest_new();
    uint8_t blob[CP_BLOCK_SIZE];

    *result = draft->version;
    make_block(result->blob, blob);
    cp_writer_put_blob(draft->writer, "blob", blob, BLOB_SIZE);
    if (result->id == CP_NO_ID) {
        result->id = cp_writer_new_id(draft->writer);
    }
    manifest->id = result->id;
    manifest->parent = result->parent;
    manifest->label = g_strdup(result->label);
    manifest->guest_ns = result->blob;
    return manifest;
}

CpManifest *draft_seal(Draft *draft, Version *result, CpCommit **commit)
{
    CpManifest *manifest = draft_finish(draft, result);

    *commit = cp_writer_seal(draft->writer, manifest, 0, NULL);
    result->announced = false;
    result->fate = FATE_UNSURE;
    draft_free(draft);
    return manifest;
}

bool draft_commit(Draft *draft, Version *result, Error **errp)
{
    g_autoptr(CpManifest) manifest = draft_finish(draft, result);

    result->announced = cp_writer_commit(draft->writer, manifest, 0, errp);
    result->fate = result->announced ? FATE_KEPT : FATE_UNSURE;
    draft_free(draft);
    return result->announced;
}

void draft_abort(Draft *draft)
{
    cp_writer_abort(draft->writer);
    draft_free(draft);
}
