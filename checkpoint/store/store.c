/*
 * Opening and creating a store
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sys/file.h>
#include <sys/random.h>
#include <xxhash.h>
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "internal.h"

#define NEW_HEADER_FILE CP_HEADER_FILE ".new"

CpHash cp_store_hash(CpStore *store, const void *data, size_t size)
{
    XXH128_hash_t hash = XXH3_128bits_withSecret(data, size, store->secret,
                                                 CP_SECRET_SIZE);

    return (CpHash) { cpu_to_le64(hash.low64), cpu_to_le64(hash.high64) };
}

void cp_record_seal(void *record, size_t size)
{
    stq_le_p(record + size - 8, XXH3_64bits(record, size - 8));
}

bool cp_record_intact(const void *record, size_t size)
{
    return ldq_le_p(record + size - 8) == XXH3_64bits(record, size - 8);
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

static CpStore *store_new(const char *path, Error **errp)
{
    int dirfd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    CpStore *store;
    struct stat st;

    if (dirfd < 0) {
        error_setg(errp, "Cannot open store '%s': %s; a store is a folder "
                   "made by start-cp", path, strerror(errno));
        return NULL;
    }
    store = g_atomic_rc_box_new0(CpStore);
    store->path = g_strdup(path);
    store->dirfd = dirfd;
    if (fstat(dirfd, &st) == 0) {
        store->dev = st.st_dev;
        store->ino = st.st_ino;
    }
    qemu_mutex_init(&store->lock);
    return store;
}

static void set_foreign_error(CpStore *store, Error **errp)
{
    error_setg(errp, "'%s' is not a checkpoint store; name one that start-cp "
               "made or, for start-cp, a new or empty folder", store->path);
}

static bool read_header(CpStore *store, Error **errp)
{
    ERRP_GUARD();
    g_autoptr(CpFile) file = cp_file_open(store, CP_HEADER_FILE, O_RDONLY,
                                          errp);
    CpStoreHeader header;

    if (!file && errno != ENOENT) {
        return false;
    }
    if (!file || !cp_file_read(file, header.magic, sizeof(header.magic), 0,
                               errp) ||
        memcmp(header.magic, CP_STORE_MAGIC, sizeof(header.magic))) {
        g_clear_pointer(errp, error_free);
        set_foreign_error(store, errp);
        return false;
    }
    if (!cp_file_read(file, &header, sizeof(header), 0, errp)) {
        return false;
    }
    if (le32_to_cpu(header.version) != CP_FORMAT_VERSION) {
        error_setg(errp, "Store '%s' has format version %u, and this program "
                   "knows only version %u; use a newer one", store->path,
                   le32_to_cpu(header.version), CP_FORMAT_VERSION);
        return false;
    }
    if (!cp_record_intact(&header, sizeof(header))) {
        cp_store_damaged(store, errp, "its header fails its checksum");
        return false;
    }
    memcpy(store->secret, header.secret, CP_SECRET_SIZE);
    return true;
}

static bool write_header(CpStore *store, Error **errp)
{
    CpStoreHeader header = { .version = cpu_to_le32(CP_FORMAT_VERSION) };
    g_autoptr(CpFile) file = NULL;

    memcpy(header.magic, CP_STORE_MAGIC, sizeof(header.magic));
    if (getentropy(header.secret, CP_SECRET_SIZE) < 0) {
        error_setg_errno(errp, errno, "Cannot make a secret for the store");
        return false;
    }
    cp_record_seal(&header, sizeof(header));

    file = cp_file_open(store, NEW_HEADER_FILE, O_WRONLY | O_CREAT, errp);
    return file && cp_file_write(file, &header, sizeof(header), 0, errp) &&
           cp_file_sync(file, errp) &&
           cp_dir_rename(store, NEW_HEADER_FILE, CP_HEADER_FILE, errp);
}

static bool is_empty(GStrv names)
{
    static const char *const ignored[] = {
        ".", "..", "lost+found", NEW_HEADER_FILE, NULL
    };

    for (; *names; names++) {
        if (!g_strv_contains(ignored, *names)) {
            return false;
        }
    }
    return true;
}

CpStore *cp_store_open(const char *path, Error **errp)
{
    g_autoptr(CpStore) store = store_new(path, errp);

    return store && read_header(store, errp) ? g_steal_pointer(&store) : NULL;
}

CpStore *cp_store_create(const char *path, Error **errp)
{
    g_autoptr(CpStore) store = NULL;
    g_autoptr(CpFile) dir = NULL;
    g_autoptr(CpFile) catalog = NULL;
    g_auto(GStrv) names = NULL;
    bool is_new = mkdir(path, 0777) == 0;

    if (!is_new && errno != EEXIST) {
        error_setg(errp, "Cannot create store '%s': %s; name a folder inside "
                   "one that you can write to", path, strerror(errno));
        return NULL;
    }
    store = store_new(path, errp);
    if (!store) {
        return NULL;
    }

    /* Two VMs may start on the same new store at once. */
    dir = cp_file_open(store, ".", O_RDONLY, errp);
    if (!dir || !cp_file_lock(dir, LOCK_EX, errp)) {
        return NULL;
    }
    names = cp_dir_list(store, ".", errp);
    if (!names || (is_empty(names) && !write_header(store, errp)) ||
        !read_header(store, errp)) {
        return NULL;
    }

    /* The catalog comes first, so segments without one mean that it is lost. */
    catalog = cp_file_open(store, CP_CATALOG_FILE,
                           g_strv_contains((const char **)names, CP_SEGMENT_DIR)
                           ? O_RDWR : O_RDWR | O_CREAT, errp);
    if (!catalog || !cp_dir_make(store, CP_SEGMENT_DIR, errp) ||
        !cp_dir_sync(store, ".", errp) ||
        (is_new && !cp_dir_sync(store, "..", errp))) {
        return NULL;
    }
    return g_steal_pointer(&store);
}

CpStore *cp_store_ref(CpStore *store)
{
    return g_atomic_rc_box_acquire(store);
}

static void store_close(void *opaque)
{
    CpStore *store = opaque;

    for (int i = 0; i < CP_OPEN_SEGMENTS; i++) {
        cp_file_unref(store->segments[i].file);
    }
    qemu_mutex_destroy(&store->lock);
    close(store->dirfd);
    g_free(store->path);
}

void cp_store_unref(CpStore *store)
{
    if (store) {
        g_atomic_rc_box_release_full(store, store_close);
    }
}

bool cp_store_exists(const char *path)
{
    g_autofree char *header = g_build_filename(path, CP_HEADER_FILE, NULL);

    return g_file_test(header, G_FILE_TEST_EXISTS);
}

const char *cp_store_path(CpStore *store)
{
    return store->path;
}

bool cp_store_same(CpStore *a, CpStore *b)
{
    /* A copy has the same secret, but may have grown differently since. */
    return a && b && a->dev == b->dev && a->ino == b->ino &&
           !memcmp(a->secret, b->secret, CP_SECRET_SIZE);
}
