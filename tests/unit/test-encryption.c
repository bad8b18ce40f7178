/*
 * Encrypted stores: their keys, and changes by someone who has none
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sodium.h>
#include "cp/checkpoint/store/internal.h"
#include "qemu/bswap.h"
#include "fixture.h"

#define SEGMENT CP_SEGMENT_DIR "/00000001"

static unsigned derivations;

typeof(crypto_pwhash) __real_crypto_pwhash, __wrap_crypto_pwhash;

int __wrap_crypto_pwhash(unsigned char *const key, unsigned long long key_size,
                         const char *const text, unsigned long long text_size,
                         const unsigned char *const salt,
                         unsigned long long passes, size_t memory, int kind)
{
    derivations++;
    return __real_crypto_pwhash(key, key_size, text, text_size, salt, passes,
                                memory, kind);
}

/* Two checkpoints, with whole blocks and deltas.  It is stopped. */
static Fixture encrypted_store(void)
{
    Fixture f = { disk_new(g_test_rand_int()), history_new() };

    f.disk->secret = disk_passphrase();
    fixture_start(&f, &error_abort);
    fixture_write(&f, 0, 4, NOISE(1), &error_abort);
    fixture_write(&f, 0, 4, NOISE(1) + 1, &error_abort);
    fixture_stop(&f);
    return f;
}

static void assert_refused(Disk *disk, const char *pattern)
{
    Error *err = NULL;

    g_assert_null(disk_open_store(disk, &err));
    assert_error(&err, pattern);
    g_assert_null(disk_create_store(disk, &err));
    assert_error(&err, pattern);
}

static void test_only_its_passphrase_opens_it(void)
{
    g_autoptr(GBytes) wrong = g_bytes_new_static("guess", 5);
    g_autoptr(GBytes) empty = g_bytes_new(NULL, 0);
    g_auto(Fixture) f = encrypted_store();

    f.disk->secret = NULL;
    assert_refused(f.disk, "Store 'disk' is encrypted; give its passphrase*");
    f.disk->secret = wrong;
    assert_refused(f.disk, "Wrong key for the encrypted store 'disk'*");
    f.disk->secret = empty;
    assert_refused(f.disk, "Wrong key*");
    f.disk->secret = disk_passphrase();
    fixture_start(&f, &error_abort);
    g_assert_true(cp_store_secret(f.store) == disk_passphrase());
    history_check(f.history, f.store);
}

static void test_plain_store_is_read_but_not_written_with_a_passphrase(void)
{
    g_auto(Fixture) f = fixture_new();
    g_autoptr(CpStore) store = NULL;
    g_autoptr(CpStore) memory = cp_store_create(NULL, disk_passphrase(),
                                                &error_abort);
    uint8_t key[CP_KEY_SIZE];
    Error *err = NULL;

    fixture_write(&f, 0, 4, NOISE(1), &error_abort);
    f.disk->secret = disk_passphrase();
    g_assert_null(disk_create_store(f.disk, &err));
    assert_error(&err, "Store 'disk' is not encrypted*");
    store = disk_open_store(f.disk, &error_abort);
    history_check(f.history, store);
    g_assert_null(cp_store_secret(store));
    g_assert_false(cp_store_derive_key(store, "a", key));
    g_assert_false(cp_store_is_encrypted(memory));
}

static void test_keys_are_derived_once_and_differ(void)
{
    unsigned before = derivations;
    g_auto(Fixture) f = encrypted_store();
    g_auto(Fixture) other = encrypted_store();
    uint8_t keys[4][CP_KEY_SIZE];

    fixture_start(&f, &error_abort);
    fixture_start(&other, &error_abort);
    g_assert_true(cp_store_derive_key(f.store, "a", keys[0]));
    fixture_restart(&f);
    cp_store_derive_key(f.store, "a", keys[1]);
    cp_store_derive_key(f.store, "b", keys[2]);
    cp_store_derive_key(other.store, "a", keys[3]);
    g_assert_cmpmem(keys[0], CP_KEY_SIZE, keys[1], CP_KEY_SIZE);
    g_assert_true(memcmp(keys[0], keys[2], CP_KEY_SIZE));
    g_assert_true(memcmp(keys[0], keys[3], CP_KEY_SIZE));
    g_assert_cmpuint(derivations - before, ==, 2);
}

static void test_cost_is_bounded(void)
{
    static const uint32_t costs[][2] = {
        { 0, 64 }, { UINT32_MAX, 64 }, { 1, 0 }, { 1, UINT32_MAX },
    };
    g_auto(Fixture) f = encrypted_store();
    Inode *file = disk_find(f.disk, CP_HEADER_FILE);
    CpStoreHeader header;

    inode_read(file, &header, sizeof(header), 0);
    for (int i = 0; i < ARRAY_SIZE(costs); i++) {
        header.key.passes = cpu_to_le32(costs[i][0]);
        header.key.memory_kib = cpu_to_le32(costs[i][1]);
        cp_record_set_check(&header, sizeof(header));
        inode_write(file, &header, sizeof(header), 0);
        assert_refused(f.disk, "*is damaged*out of bounds");
    }
}

/* The model ends the test on any wrong data. */
static void assert_noticed(Fixture *f)
{
    g_autoptr(CpStore) store = disk_open_store(f->disk, &error_abort);
    bool first = version_loads(history_find(f->history, 0), store, NULL);
    bool second = version_loads(history_find(f->history, 1), store, NULL);

    g_assert_false(first && second);
}

/* In a plain store, this swaps two blocks and passes every check. */
static void test_swapped_chunks_are_noticed(void)
{
    g_auto(Fixture) whole = encrypted_store();
    CpChunkEntry entries[32];
    int count = 0;

    inode_read(disk_find(whole.disk, SEGMENT), entries, sizeof(entries),
               CP_ENTRY_OFFSET(0));
    while (count < ARRAY_SIZE(entries) && entries[count].encoding) {
        count++;
    }
    g_assert_cmpint(count, >, 8);
    for (int a = 0; a < count; a++) {
        for (int b = 0; b < a; b++) {
            g_auto(Fixture) f = fixture_clone(&whole);
            Inode *file = disk_find(f.disk, SEGMENT);

            inode_write(file, &entries[a], sizeof(*entries),
                        CP_ENTRY_OFFSET(b));
            inode_write(file, &entries[b], sizeof(*entries),
                        CP_ENTRY_OFFSET(a));
            assert_noticed(&f);
        }
    }
}

static void test_changed_bytes_are_noticed(void)
{
    g_auto(Fixture) whole = encrypted_store();
    uint64_t size = disk_find(whole.disk, SEGMENT)->cached.size;

    for (uint64_t at = CP_ENTRY_OFFSET(CP_SEGMENT_CHUNKS); at < size;
         at += g_test_rand_int_range(1, 200)) {
        g_auto(Fixture) f = fixture_clone(&whole);
        uint8_t byte;

        inode_read(disk_find(f.disk, SEGMENT), &byte, 1, at);
        byte ^= 1 << g_test_rand_int_range(0, 8);
        inode_write(disk_find(f.disk, SEGMENT), &byte, 1, at);
        assert_noticed(&f);
    }
}

static void test_forged_slots_are_noticed(void)
{
    g_auto(Fixture) whole = encrypted_store();
    CpSlot slots[2], forged[3];

    inode_read(disk_find(whole.disk, CP_CATALOG_FILE), slots, sizeof(slots), 0);
    forged[0] = slots[0];
    forged[1] = forged[2] = slots[1];
    forged[1].flags ^= cpu_to_le16(CP_SLOT_STANDALONE);
    forged[2].uid ^= cpu_to_le32(2);
    cp_record_set_check(&forged[2], sizeof(CpSlot));
    for (int i = 0; i < ARRAY_SIZE(forged); i++) {
        g_auto(Fixture) f = fixture_clone(&whole);
        Error *err = NULL;

        inode_write(disk_find(f.disk, CP_CATALOG_FILE), &forged[i],
                    sizeof(CpSlot), sizeof(CpSlot));
        fixture_start(&f, &error_abort);
        g_assert_null(cp_store_get(f.store, 1, &err));
        assert_error(&err, "*entry for checkpoint 1 fails its checksum");
    }
}

static void register_tests(void)
{
    g_test_add_func("/encryption/only-its-passphrase-opens-it",
                    test_only_its_passphrase_opens_it);
    g_test_add_func("/encryption/plain-store-is-not-written-with-a-passphrase",
                    test_plain_store_is_read_but_not_written_with_a_passphrase);
    g_test_add_func("/encryption/keys-are-derived-once-and-differ",
                    test_keys_are_derived_once_and_differ);
    g_test_add_func("/encryption/cost-is-bounded", test_cost_is_bounded);
    g_test_add_func("/encryption/swapped-chunks-are-noticed",
                    test_swapped_chunks_are_noticed);
    g_test_add_func("/encryption/changed-bytes-are-noticed",
                    test_changed_bytes_are_noticed);
    g_test_add_func("/encryption/forged-slots-are-noticed",
                    test_forged_slots_are_noticed);
}
libqos_init(register_tests);
