/*
 * The keys of an encrypted store, and the hashes that depend on having them
 *
 * The passphrase opens a random master key in the header, from which each
 * purpose gets a key of its own.  All the primitives are libsodium's.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sodium.h>
#include <xxhash.h>
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/units.h"
#include "internal.h"

/*
 * The cost of Argon2id in a new store is what libsodium advises where someone
 * is waiting, since every process that loads from the store pays it.
 */
#define KDF_PASSES 2
#define KDF_KIB (64 * 1024)
/* Someone else's header must not take all our memory, or minutes. */
#define KDF_PASSES_MAX 8
#define KDF_KIB_MIN 8
#define KDF_KIB_MAX (1024 * 1024)

#define NONCE_SIZE crypto_aead_xchacha20poly1305_ietf_NPUBBYTES
#define TAG_SIZE crypto_aead_xchacha20poly1305_ietf_ABYTES

struct CpKeys {
    GBytes *passphrase;
    uint8_t master[CP_KEY_SIZE];
    uint8_t chunks[CP_KEY_SIZE];
    /* SipHash takes the first half of each. */
    uint8_t hashes[CP_KEY_SIZE];
    uint8_t slots[CP_KEY_SIZE];
    uint8_t labels[CP_KEY_SIZE];
};

/* A cached result of Argon2id, and a digest of its input to find it by. */
typedef struct Stretched {
    uint8_t input[CP_KEY_SIZE];
    uint8_t key[CP_KEY_SIZE];
} Stretched;

/* What a chunk's encryption is bound to, so that it fits nowhere else. */
typedef struct Binding {
    uint8_t nonce[NONCE_SIZE];
    struct QEMU_PACKED {
        uint64_t ref;
        uint64_t source;
        uint8_t encoding;
        uint8_t depth;
    } place;
} Binding;

QEMU_BUILD_BUG_ON(CP_SEAL_SIZE != sizeof(uint64_t) + TAG_SIZE);
QEMU_BUILD_BUG_ON(NONCE_SIZE != sizeof(CpHash) + sizeof(uint64_t));
QEMU_BUILD_BUG_ON(sizeof_field(CpKeySlot, master) != CP_KEY_SIZE + TAG_SIZE);

/* Zeros are safe: thanks to the salt, no key seals two master keys. */
static const uint8_t master_nonce[NONCE_SIZE];

static GMutex stretched_lock;
static GSList *stretched;

static bool start_sodium(Error **errp)
{
    if (sodium_init() < 0) {
        error_setg(errp, "Cannot start libsodium");
        return false;
    }
    return true;
}

/* The key that seals @slot's master key.  A process computes it only once. */
static const uint8_t *stretch(CpStore *store, const CpKeySlot *slot,
                              GBytes *passphrase, Error **errp)
{
    g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&stretched_lock);
    g_autofree Stretched *fresh = g_new(Stretched, 1);
    size_t memory = le32_to_cpu(slot->memory_kib) * KiB;
    size_t size;
    const void *text = g_bytes_get_data(passphrase, &size) ?: "";

    crypto_generichash(fresh->input, CP_KEY_SIZE, text, size, (void *)slot,
                       offsetof(CpKeySlot, master));
    for (GSList *item = stretched; item; item = item->next) {
        const Stretched *known = item->data;

        if (!sodium_memcmp(known->input, fresh->input, CP_KEY_SIZE)) {
            return known->key;
        }
    }
    if (crypto_pwhash(fresh->key, CP_KEY_SIZE, text, size, slot->salt,
                      le32_to_cpu(slot->passes), memory,
                      crypto_pwhash_ALG_ARGON2ID13) < 0) {
        error_setg(errp, "Cannot derive the key of store '%s': that takes %zu "
                   "MiB of memory; free some", store->path, memory >> 20);
        return NULL;
    }
    stretched = g_slist_prepend(stretched, fresh);
    return g_steal_pointer(&fresh)->key;
}

bool cp_key_slot_make(CpStore *store, CpKeySlot *slot, GBytes *passphrase,
                      Error **errp)
{
    uint8_t master[CP_KEY_SIZE];
    const uint8_t *key;

    if (!start_sodium(errp)) {
        return false;
    }
    randombytes_buf(slot->salt, sizeof(slot->salt));
    slot->passes = cpu_to_le32(KDF_PASSES);
    slot->memory_kib = cpu_to_le32(KDF_KIB);
    key = stretch(store, slot, passphrase, errp);
    if (!key) {
        return false;
    }
    randombytes_buf(master, sizeof(master));
    crypto_aead_xchacha20poly1305_ietf_encrypt(slot->master, NULL, master,
                                               sizeof(master), NULL, 0, NULL,
                                               master_nonce, key);
    sodium_memzero(master, sizeof(master));
    return true;
}

static void derive(const CpKeys *keys, const char *purpose,
                   uint8_t key[CP_KEY_SIZE])
{
    crypto_generichash(key, CP_KEY_SIZE, (const void *)purpose, strlen(purpose),
                       keys->master, CP_KEY_SIZE);
}

bool cp_key_slot_open(CpStore *store, const CpKeySlot *slot, GBytes *passphrase,
                      Error **errp)
{
    uint32_t passes = le32_to_cpu(slot->passes);
    uint32_t kib = le32_to_cpu(slot->memory_kib);
    g_autofree CpKeys *keys = g_new0(CpKeys, 1);
    const uint8_t *key;

    if (passes < 1 || passes > KDF_PASSES_MAX || kib < KDF_KIB_MIN ||
        kib > KDF_KIB_MAX) {
        cp_store_damaged(store, errp, "its header asks for %u passes over %u "
                         "KiB to derive the key, which is out of bounds",
                         passes, kib);
        return false;
    }
    key = start_sodium(errp) ? stretch(store, slot, passphrase, errp) : NULL;
    if (!key) {
        return false;
    }
    if (crypto_aead_xchacha20poly1305_ietf_decrypt(keys->master, NULL, NULL,
                                                   slot->master,
                                                   sizeof(slot->master), NULL,
                                                   0, master_nonce, key) < 0) {
        error_setg(errp, "Wrong key for the encrypted store '%s'; give the "
                   "passphrase that it was made with, in which even a final "
                   "newline counts", store->path);
        return false;
    }
    keys->passphrase = g_bytes_ref(passphrase);
    derive(keys, "store/chunks", keys->chunks);
    derive(keys, "store/hashes", keys->hashes);
    derive(keys, "store/slots", keys->slots);
    derive(keys, "store/labels", keys->labels);
    for (int i = 0; i < CP_SECRET_SIZE / CP_KEY_SIZE; i++) {
        g_autofree char *purpose = g_strdup_printf("store/secret%d", i);

        derive(keys, purpose, store->secret + i * CP_KEY_SIZE);
    }
    cp_keys_free(store->keys);
    store->keys = g_steal_pointer(&keys);
    return true;
}

void cp_keys_free(CpKeys *keys)
{
    if (keys) {
        g_bytes_unref(keys->passphrase);
        sodium_memzero(keys, sizeof(*keys));
        g_free(keys);
    }
}

bool cp_store_is_encrypted(CpStore *store)
{
    return store->keys;
}

GBytes *cp_store_secret(CpStore *store)
{
    return store->keys ? store->keys->passphrase : NULL;
}

bool cp_store_derive_key(CpStore *store, const char *purpose,
                         uint8_t key[CP_KEY_SIZE])
{
    assert(!g_str_has_prefix(purpose, "store/"));
    if (store->keys) {
        derive(store->keys, purpose, key);
    }
    return store->keys;
}

/*
 * The same hash with the widest vectors that the CPU has, which is about three
 * times as fast.  Only some builds of libxxhash have it, hence the weak symbol.
 */
typeof(XXH3_128bits_withSecret) XXH3_128bits_withSecret_dispatch
    __attribute__((weak));

CpHash cp_store_hash(CpStore *store, const void *data, size_t size)
{
    typeof(XXH3_128bits_withSecret) *xxh3 = XXH3_128bits_withSecret_dispatch ?:
                                            XXH3_128bits_withSecret;
    XXH128_hash_t hash = xxh3(data, size, store->secret, CP_SECRET_SIZE);
    CpHash plain = { cpu_to_le64(hash.low64), cpu_to_le64(hash.high64) };
    CpHash hidden;

    if (!store->keys) {
        return plain;
    }
    /* XXH3 does not claim to hide its secret from whoever sees its results. */
    crypto_shorthash_siphashx24((void *)&hidden, (void *)&plain, sizeof(plain),
                                store->keys->hashes);
    return hidden;
}

/* SipHash under @key, or XXH3 if that is NULL. */
static uint64_t hash64(const uint8_t *key, const void *data, size_t size)
{
    uint8_t hash[crypto_shorthash_siphash24_BYTES];

    if (!key) {
        return XXH3_64bits(data, size);
    }
    crypto_shorthash_siphash24(hash, data, size, key);
    return ldq_le_p(hash);
}

uint64_t cp_label_hash(CpStore *store, const char *label)
{
    const uint8_t *key = store->keys ? store->keys->labels : NULL;

    return label ? hash64(key, label, strlen(label)) : 0;
}

uint64_t cp_slot_check(CpStore *store, const CpSlot *slot)
{
    const uint8_t *key = store->keys ? store->keys->slots : NULL;

    return cpu_to_le64(hash64(key, slot, offsetof(CpSlot, check)));
}

/*
 * Most of the nonce is the entry's hash, which is stored anyway.  The serial
 * number gives two encodings of the same bytes different nonces.
 */
static Binding binding_of(CpRef ref, const CpChunkEntry *entry,
                          const void *serial)
{
    Binding binding = {
        .place = { cpu_to_le64(ref), entry->source, entry->encoding,
                   entry->depth },
    };

    memcpy(binding.nonce, &entry->hash, sizeof(CpHash));
    memcpy(binding.nonce + sizeof(CpHash), serial, sizeof(uint64_t));
    return binding;
}

void cp_keys_seal(const CpKeys *keys, CpRef ref, const CpEncoded *chunk,
                  uint64_t serial, uint8_t *out)
{
    Binding binding;

    stq_le_p(out, serial);
    binding = binding_of(ref, &chunk->entry, out);
    crypto_aead_xchacha20poly1305_ietf_encrypt(
        out + sizeof(serial), NULL, chunk->data, le16_to_cpu(chunk->entry.size),
        (void *)&binding.place, sizeof(binding.place), NULL, binding.nonce,
        keys->chunks);
}

const void *cp_keys_unseal(const CpKeys *keys, CpRef ref, CpChunkEntry *entry,
                           uint8_t *data)
{
    size_t size = le16_to_cpu(entry->size);
    uint8_t *text;
    Binding binding;

    if (size < CP_SEAL_SIZE) {
        return NULL;
    }
    text = data + sizeof(uint64_t);
    binding = binding_of(ref, entry, data);
    entry->size = cpu_to_le16(size - CP_SEAL_SIZE);
    return crypto_aead_xchacha20poly1305_ietf_decrypt(
        text, NULL, NULL, text, size - sizeof(uint64_t), (void *)&binding.place,
        sizeof(binding.place), binding.nonce, keys->chunks) < 0 ? NULL : text;
}
