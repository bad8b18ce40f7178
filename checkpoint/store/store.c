/*
 * Opening and creating a store
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sys/random.h>
#include <xxhash.h>
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/units.h"
#include "internal.h"

#define RESERVE_SIZE (256 * KiB)
#define ONE_HOST_VARIABLE "QEMU_CP_ONE_HOST"

static const CpHttpLayout http_layout = {
    .header = CP_HEADER_FILE,
    .catalog = CP_CATALOG_FILE,
    .slot_size = sizeof(CpSlot),
    .uid_offset = offsetof(CpSlot, uid),
    .segment_prefix = CP_SEGMENT_DIR "/",
    .segment_header_size = sizeof(CpSegmentHeader),
};

void cp_record_set_check(void *record, size_t size)
{
    stq_le_p(record + size - 8, XXH3_64bits(record, size - 8));
}

bool cp_record_intact(const void *record, size_t size)
{
    return ldq_le_p(record + size - 8) == XXH3_64bits(record, size - 8);
}

uint64_t cp_random(void)
{
    g_autoptr(GRand) rand = g_rand_new();

    return (uint64_t)g_rand_int(rand) << 32 | g_rand_int(rand);
}

void cp_store_damaged(CpStore *store, Error **errp, const char *fmt, ...)
{
    g_autofree char *what = NULL;
    va_list ap;

    va_start(ap, fmt);
    what = g_strdup_vprintf(fmt, ap);
    va_end(ap);
    error_setg(errp, "Store '%s' is damaged: %s", store->path, what);
}

bool cp_store_check_writable(CpStore *store, Error **errp)
{
    const CpFsOps *ops = store->fs->ops;
    const char *option = ops->local_locks ? ops->local_locks(store->fs) : NULL;

    if (!ops->write) {
        error_setg(errp, "Store '%s' can only be read; name a folder",
                   store->path);
        return false;
    }
    if (option && g_strcmp0(g_getenv(ONE_HOST_VARIABLE), "1")) {
        error_setg(errp, "Store '%s' is on a mount with '%s', so other hosts "
                   "would not see its locks; mount it with locks or, if only "
                   "this host uses the store, set " ONE_HOST_VARIABLE "=1",
                   store->path, option);
        return false;
    }
    return true;
}

static bool was_replaced(CpStore *store)
{
    return store->fs->ops->was_replaced &&
           store->fs->ops->was_replaced(store->fs);
}

/* 1 if the header is the one opened, 0 if it is missing or another, or -1. */
static int has_its_header(CpStore *store, Error **errp)
{
    ERRP_GUARD();
    g_autoptr(CpFile) file = cp_file_open(store, CP_HEADER_FILE, O_RDONLY,
                                          errp);
    CpStoreHeader copies[2];

    if (!file && (errno == ENOENT || errno == ESTALE)) {
        g_clear_pointer(errp, error_free);
        return 0;
    }
    if (!file || cp_file_read_some(file, copies, sizeof(copies), 0, errp) < 0) {
        return -1;
    }
    return !memcmp(&copies[0], &store->header, sizeof(store->header)) ||
           !memcmp(&copies[1], &store->header, sizeof(store->header));
}

bool cp_store_check_present(CpStore *store, CpFile *file, Error **errp)
{
    const CpFsOps *ops = store->fs->ops;
    int present = store->fs->in_memory ? 1 : has_its_header(store, errp);

    if (present < 0) {
        return false;
    }
    /* @gone stays set: later checkpoints would build on lost chunks. */
    if (!present || qatomic_read(&store->gone) || was_replaced(store) ||
        (file && ops->is_unlinked &&
         ops->is_unlinked(store->fs, file->name, file->handle))) {
        qatomic_set(&store->gone, true);
        error_setg(errp, "Store '%s' has been deleted or replaced; start "
                   "checkpointing anew", store->path);
        return false;
    }
    return true;
}

static CpStore *store_new(CpFs *fs, const char *path)
{
    CpStore *store = g_atomic_rc_box_new0(CpStore);

    store->path = g_strdup(path);
    store->fs = fs;
    qemu_mutex_init(&store->lock);
    return store;
}

static bool has_magic(const CpStoreHeader *header)
{
    return !memcmp(header->magic, CP_STORE_MAGIC, sizeof(header->magic));
}

/* Every checkpoint needs the header, so a spare copy follows the first. */
static bool read_header(CpStore *store, GBytes *secret, Error **errp)
{
    Error *err = NULL;
    g_autoptr(CpFile) file = cp_file_open(store, CP_HEADER_FILE, O_RDONLY,
                                          &err);
    CpStoreHeader copies[2] = {};
    const CpStoreHeader *header;
    uint32_t version;

    if (!file || cp_file_read_some(file, copies, sizeof(copies), 0, &err) < 0) {
        if (errno != ENOENT && errno != EISDIR) {
            error_propagate(errp, err);
            return false;
        }
        error_free(err);
    }
    if (!has_magic(&copies[0]) && !has_magic(&copies[1])) {
        error_setg(errp, "'%s' is not a checkpoint store; name one that "
                   "start-cp made or, to write, a new or empty folder",
                   store->path);
        return false;
    }

    /* In a later version, only the magic and the version may be in place. */
    header = &copies[!cp_record_intact(&copies[0], sizeof(*header)) &&
                     cp_record_intact(&copies[1], sizeof(*header))];
    version = le32_to_cpu(header->version);
    if (has_magic(header) && version > CP_VERSION_ENCRYPTED) {
        error_setg(errp, "Store '%s' has format version %u, and this program "
                   "knows only those up to %u; use a newer one", store->path,
                   version, CP_VERSION_ENCRYPTED);
        return false;
    }
    if (!cp_record_intact(header, sizeof(*header)) || !version) {
        cp_store_damaged(store, errp, "its header, which every checkpoint "
                         "needs, fails its checksum");
        return false;
    }
    store->header = *header;
    store->header_damaged = memcmp(&copies[0], &copies[1], sizeof(*header));
    if (version == CP_VERSION_PLAIN) {
        memcpy(store->secret, header->secret, CP_SECRET_SIZE);
        return true;
    }
    if (!secret) {
        error_setg(errp, "Store '%s' is encrypted; give its passphrase with "
                   "key-secret in QEMU, or --key-file in the tools",
                   store->path);
        return false;
    }
    return cp_key_slot_open(store, &header->key, secret, errp);
}

/* Whoever gives a @secret must not end up writing in the clear. */
static bool read_header_to_write(CpStore *store, GBytes *secret, Error **errp)
{
    if (!read_header(store, secret, errp)) {
        return false;
    }
    if (secret && !store->keys) {
        error_setg(errp, "Store '%s' is not encrypted, and cannot become so; "
                   "name a new folder, or give encrypt=off in QEMU or --plain "
                   "to qemu-cp", store->path);
        return false;
    }
    return true;
}

static bool write_header(CpStore *store, GBytes *secret, Error **errp)
{
    CpStoreHeader copies[2] = {};

    memcpy(copies[0].magic, CP_STORE_MAGIC, sizeof(copies[0].magic));
    copies[0].version = cpu_to_le32(secret ? CP_VERSION_ENCRYPTED
                                           : CP_VERSION_PLAIN);
    if (secret) {
        if (!cp_key_slot_make(store, &copies[0].key, secret, errp)) {
            return false;
        }
    } else if (getentropy(copies[0].secret, CP_SECRET_SIZE) < 0) {
        error_setg_errno(errp, errno, "Cannot make a secret for the store");
        return false;
    }
    cp_record_set_check(&copies[0], sizeof(copies[0]));
    copies[1] = copies[0];
    return cp_file_replace(store, CP_HEADER_FILE, copies, sizeof(copies), errp);
}

void cp_store_set_reserve(CpStore *store, bool filled)
{
    g_autoptr(CpFile) file = cp_file_open(store, CP_RESERVE_FILE,
                                          O_WRONLY | O_CREAT, NULL);
    g_autofree uint32_t *noise = NULL;

    if (file && !filled) {
        file->ops->truncate(file->handle, 0);
    } else if (file && cp_file_size(file, NULL) < RESERVE_SIZE) {
        /* A file system that compresses would keep no room for zeros. */
        g_autoptr(GRand) rand = g_rand_new();

        noise = g_malloc(RESERVE_SIZE);
        for (int i = 0; i < RESERVE_SIZE / sizeof(*noise); i++) {
            noise[i] = g_rand_int(rand);
        }
        cp_file_write(file, noise, RESERVE_SIZE, 0, NULL);
    }
}

static bool is_empty(GPtrArray *names)
{
    static const char *const ignored[] = {
        ".", "..", "lost+found", CP_LOCK_FILE, CP_HEADER_FILE CP_NEW_SUFFIX,
        NULL
    };

    for (unsigned i = 0; i < names->len; i++) {
        if (!g_strv_contains(ignored, names->pdata[i])) {
            return false;
        }
    }
    return true;
}

/* segments/ is made last.  Once it exists, a missing catalog is damage. */
static bool lay_out(CpStore *store, GBytes *secret, Error **errp)
{
    g_autoptr(GPtrArray) names = cp_dir_list(store, ".", errp);
    g_autoptr(CpFile) catalog = NULL;
    bool done = names && g_ptr_array_find_with_equal_func(
        names, CP_SEGMENT_DIR, g_str_equal, NULL);

    if (!names || (is_empty(names) && !write_header(store, secret, errp)) ||
        !read_header_to_write(store, secret, errp) ||
        (!done && !cp_dir_sync(store, ".", errp))) {
        return false;
    }
    catalog = cp_file_open(store, CP_CATALOG_FILE,
                           done ? O_RDWR : O_RDWR | O_CREAT, errp);
    if (!catalog || (!done && !(cp_live_write(store, NULL, NULL, errp) &&
                                cp_dir_sync(store, ".", errp)))) {
        return false;
    }
    cp_store_set_reserve(store, true);
    return cp_dir_make(store, CP_SEGMENT_DIR, errp) &&
           cp_dir_sync(store, ".", errp);
}

CpStore *cp_store_open_fs(CpFs *fs, const char *path, GBytes *secret,
                          Error **errp)
{
    g_autoptr(CpStore) store = store_new(fs, path);

    return read_header(store, secret, errp) ? g_steal_pointer(&store) : NULL;
}

CpStore *cp_store_create_fs(CpFs *fs, const char *path, GBytes *secret,
                            Error **errp)
{
    g_autoptr(CpStore) store = store_new(fs, path);
    g_autoptr(GPtrArray) names = cp_store_check_writable(store, errp)
                                 ? cp_dir_list(store, ".", errp) : NULL;
    g_autoptr(CpFile) lock = NULL;

    /* Do not even create the lock file in a folder that is not a store. */
    if (!names ||
        (!is_empty(names) && !read_header_to_write(store, secret, errp))) {
        return NULL;
    }
    /* Two VMs may start on the same new store at once. */
    lock = cp_lock(store, F_WRLCK, CP_LOCK_CREATE, true, errp);
    return lock && lay_out(store, secret, errp) ? cp_store_ref(store) : NULL;
}

/* In lower case; NULL for a folder, whose name may have a colon too. */
static const char *scheme_of(const char *path)
{
    const char *scheme = g_uri_peek_scheme(path);

    return scheme && g_str_has_prefix(path + strlen(scheme), "://") ? scheme
                                                                    : NULL;
}

CpStore *cp_store_open(const char *path, GBytes *secret, Error **errp)
{
    const char *scheme = scheme_of(path);
    CpFs *fs;

    if (!scheme) {
        fs = cp_fs_folder(path, false, errp);
        return fs ? cp_store_open_fs(fs, path, secret, errp) : NULL;
    }
    if (!g_str_equal(scheme, "http") && !g_str_equal(scheme, "https")) {
        error_setg(errp, "Cannot read a store through %s://; name a folder, or "
                   "an http:// or https:// URL", scheme);
        return NULL;
    }
    /* Messages get the URL without its password. */
    fs = cp_fs_http(path, &http_layout, errp);
    return fs ? cp_store_open_fs(fs, fs->identity, secret, errp) : NULL;
}

CpStore *cp_store_create(const char *path, GBytes *secret, Error **errp)
{
    CpFs *fs;

    if (!path) {
        return cp_store_create_fs(cp_fs_memory(), "memory", NULL, errp);
    }
    if (scheme_of(path)) {
        error_setg(errp, "A store at a URL can only be read; name a folder");
        return NULL;
    }
    if (secret && !g_bytes_get_size(secret)) {
        error_setg(errp, "The store's passphrase is empty; give one that is "
                   "hard to guess");
        return NULL;
    }
    fs = cp_fs_folder(path, true, errp);
    return fs ? cp_store_create_fs(fs, path, secret, errp) : NULL;
}

/* Any URL counts as a store, since asking its server would block the caller. */
bool cp_store_exists(const char *path)
{
    g_autofree char *header = g_build_filename(path, CP_HEADER_FILE, NULL);
    g_autofree char *segments = g_build_filename(path, CP_SEGMENT_DIR, NULL);

    return scheme_of(path) || (g_file_test(header, G_FILE_TEST_IS_REGULAR) &&
                               g_file_test(segments, G_FILE_TEST_IS_DIR));
}

CpStore *cp_store_ref(CpStore *store)
{
    return g_atomic_rc_box_acquire(store);
}

static void store_close(void *opaque)
{
    CpStore *store = opaque;

    cp_segments_close(store);
    cp_settled_forget(store);
    qemu_mutex_destroy(&store->lock);
    store->fs->ops->free(store->fs);
    cp_keys_free(store->keys);
    g_free(store->path);
}

void cp_store_unref(CpStore *store)
{
    if (store) {
        g_atomic_rc_box_release_full(store, store_close);
    }
}

const char *cp_store_path(CpStore *store)
{
    return store->path;
}

bool cp_store_in_memory(CpStore *store)
{
    return store->fs->in_memory;
}

const char *cp_store_identity(CpStore *store)
{
    return store->fs->identity;
}

bool cp_store_same(CpStore *a, CpStore *b)
{
    /*
     * A copy has the same secret, but may have grown differently since.  Its
     * identity differs, unless it has taken the original's place at a URL.
     */
    return a && b && g_str_equal(a->fs->identity, b->fs->identity) &&
           !memcmp(a->secret, b->secret, CP_SECRET_SIZE) &&
           (a == b || !a->fs->ops->rely_on ||
            !(was_replaced(a) || was_replaced(b)));
}
