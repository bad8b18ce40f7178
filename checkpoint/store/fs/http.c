/*
 * A store's files on a web server
 *
 * Segments are cached, and fetched in whole units.  A request reads ahead about
 * as many units as are cached right before the wanted one.  So sequential reads
 * make large requests, also from several threads, and random reads small ones.
 *
 * Cached bytes go stale as a segment grows or is rewritten.  The chunks' hashes
 * show that to the caller, who then has us forget them.
 *
 * No hash shows that the URL now leads to a copy of the store that has grown on
 * its own, and has other chunks under the same references.  So whenever a
 * segment's ETag changes, we check that the catalog still has the "witness":
 * the newest checkpoint in use.  A copy that diverged earlier cannot have it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <xxhash.h>
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/lockable.h"
#include "http.h"

#define FETCH_UNITS_MAX 16
#define LOOK_BACK_UNITS (2 * FETCH_UNITS_MAX)
/* How long to wait for another's fetch; its process may have been stopped. */
#define CLAIM_WAIT_US (5 * G_USEC_PER_SEC)
#define CLAIM_POLL_US 500
/*
 * A store under "keep" gets new segments without end, so @versions is emptied
 * at this size.  That costs one more request for each segment that is in use.
 */
#define VERSIONS_MAX 4096

typedef struct Witness {
    int64_t id;
    uint32_t uid; /* 0 if there is none */
} Witness;

typedef struct Site {
    CpFs fs;
    const CpHttpLayout *layout;
    CpHttp *http;
    CpCache *cache;

    /*
     * Under @lock.  @heads has the header of each cached segment.  Its cache
     * key is made from that, so the segment opens again without a request.
     */
    QemuMutex lock;
    GHashTable *heads; /* name -> GBytes */
    GHashTable *versions; /* name -> its version at the last witness check */
    Witness witness;
} Site;

typedef struct File {
    Site *site;
    char *name;
    GBytes *head; /* or NULL */
    bool cached;
    uint8_t key[32];
} File;

static void site_free(CpFs *fs)
{
    Site *site = container_of(fs, Site, fs);

    g_hash_table_unref(site->heads);
    g_hash_table_unref(site->versions);
    qemu_mutex_destroy(&site->lock);
    cp_cache_free(site->cache);
    cp_http_free(site->http);
    g_free(site);
}

static int site_open(CpFs *fs, const char *name, int flags, void **opaque)
{
    Site *site = container_of(fs, Site, fs);
    GBytes *head;
    File *file;

    if (flags != O_RDONLY) {
        return -EROFS;
    }
    *opaque = file = g_new0(File, 1);
    file->site = site;
    file->name = g_strdup(name);

    QEMU_LOCK_GUARD(&site->lock);
    head = g_hash_table_lookup(site->heads, name);
    file->head = head ? g_bytes_ref(head) : NULL;
    return 0;
}

static void site_close(void *opaque)
{
    File *file = opaque;

    g_bytes_unref(file->head);
    g_free(file->name);
    g_free(file);
}

static int64_t site_size(void *opaque, Error **errp)
{
    File *file = opaque;

    return cp_http_size(file->site->http, file->name, errp);
}

static Witness witness_of(Site *site)
{
    QEMU_LOCK_GUARD(&site->lock);
    return site->witness;
}

/* Returns 0 if the catalog still has @witness, or else -errno. */
static int check_store(Site *site, Witness witness, Error **errp)
{
    const CpHttpLayout *layout = site->layout;
    g_autofree uint8_t *slot = g_malloc0(layout->slot_size);
    uint64_t version;
    ssize_t n;

    if (!witness.uid) {
        return 0;
    }
    n = cp_http_read(site->http, layout->catalog, slot, layout->slot_size,
                     witness.id * layout->slot_size, &version, errp);
    if (n >= 0 && ldl_le_p(slot + layout->uid_offset) != witness.uid) {
        error_setg(errp, "the store at this URL has been replaced, and no "
                   "longer has checkpoint %" PRId64 "; name the URL to load "
                   "from the new one", witness.id);
        return -EIO;
    }
    return MIN(n, 0);
}

static bool site_rely_on(CpFs *fs, int64_t id, uint32_t uid, Error **errp)
{
    Site *site = container_of(fs, Site, fs);
    Witness old = witness_of(site);

    if ((old.id != id || old.uid != uid) && check_store(site, old, errp) < 0) {
        return false;
    }
    QEMU_LOCK_GUARD(&site->lock);
    if (id >= site->witness.id) {
        site->witness = (Witness) { id, uid };
    }
    return true;
}

static bool site_was_replaced(CpFs *fs)
{
    Site *site = container_of(fs, Site, fs);

    return check_store(site, witness_of(site), NULL) < 0;
}

static ssize_t read_segment(File *file, void *buf, size_t size, uint64_t offset,
                            Error **errp)
{
    Site *site = file->site;
    uint64_t version = 0;
    ssize_t n = cp_http_read(site->http, file->name, buf, size, offset,
                             &version, errp);
    bool known = false;
    int ret;

    WITH_QEMU_LOCK_GUARD(&site->lock) {
        known = version && GSIZE_TO_POINTER(version) ==
                           g_hash_table_lookup(site->versions, file->name);
    }
    if (n < 0 || known) {
        return n;
    }
    ret = check_store(site, witness_of(site), errp);
    if (ret < 0) {
        return ret;
    }
    QEMU_LOCK_GUARD(&site->lock);
    if (g_hash_table_size(site->versions) >= VERSIONS_MAX) {
        g_hash_table_remove_all(site->versions);
    }
    g_hash_table_insert(site->versions, g_strdup(file->name),
                        GSIZE_TO_POINTER(version));
    return n;
}

static uint64_t tag_of(File *file, uint64_t unit)
{
    return XXH3_64bits_withSeed(file->key, sizeof(file->key), unit);
}

static bool is_cached(File *file, uint64_t unit)
{
    return cp_cache_has(file->site->cache, tag_of(file, unit));
}

/*
 * The length of the run of cached units before @unit.  A gap shortens the run
 * and does not end it, since a thread that overtakes another leaves one.
 */
static unsigned run_before(File *file, uint64_t unit)
{
    int length = 0, longest = 0;

    for (unsigned i = 1; i <= MIN(unit, LOOK_BACK_UNITS); i++) {
        length += is_cached(file, unit - i) ? 1 : -1;
        longest = MAX(longest, length);
    }
    return longest;
}

/* How many units to fetch from @unit on.  With @claim, claims the others. */
static unsigned units_to_fetch(File *file, uint64_t unit, bool claim)
{
    unsigned most = MIN(1 + run_before(file, unit), FETCH_UNITS_MAX);
    unsigned count = 1;

    while (count < most && !is_cached(file, unit + count) &&
           (!claim ||
            cp_cache_claim(file->site->cache, tag_of(file, unit + count)))) {
        count++;
    }
    return count;
}

/* If we have not @claimed @unit, ignore the claims on the next ones too. */
static ssize_t fetch(File *file, uint64_t unit, bool claimed, void *buf,
                     size_t size, size_t offset, Error **errp)
{
    Site *site = file->site;
    unsigned count = units_to_fetch(file, unit, claimed);
    g_autofree uint8_t *data = g_malloc(count * CP_CACHE_UNIT);
    ssize_t got = read_segment(file, data, count * CP_CACHE_UNIT,
                               unit * CP_CACHE_UNIT, errp);

    for (unsigned i = 0; i < count; i++) {
        uint64_t tag = tag_of(file, unit + i);
        ssize_t at = i * CP_CACHE_UNIT;

        if (at < got) {
            cp_cache_write(site->cache, tag, data + at,
                           MIN(got - at, CP_CACHE_UNIT));
        }
        if (i && claimed) {
            cp_cache_release(site->cache, tag);
        }
    }
    if (got <= (ssize_t)offset) {
        return MIN(got, 0);
    }
    size = MIN(size, got - offset);
    memcpy(buf, data + offset, size);
    return size;
}

static ssize_t read_unit(File *file, uint64_t unit, void *buf, size_t size,
                         size_t offset, Error **errp)
{
    CpCache *cache = file->site->cache;
    uint64_t tag = tag_of(file, unit);
    int64_t deadline = g_get_monotonic_time() + CLAIM_WAIT_US;
    bool claimed = false;
    ssize_t ret = size;

    /* Look once more after claiming: the last claimant may have fetched it. */
    while (!cp_cache_read(cache, tag, buf, size, offset)) {
        if (claimed || g_get_monotonic_time() > deadline) {
            ret = fetch(file, unit, claimed, buf, size, offset, errp);
            break;
        }
        claimed = cp_cache_claim(cache, tag);
        if (!claimed) {
            g_usleep(CLAIM_POLL_US);
        }
    }
    if (claimed) {
        cp_cache_release(cache, tag);
    }
    return ret;
}

static ssize_t read_cached(File *file, void *buf, size_t size, uint64_t offset,
                           Error **errp)
{
    size_t done = 0;

    while (done < size) {
        size_t within = (offset + done) % CP_CACHE_UNIT;
        size_t wanted = MIN(size - done, CP_CACHE_UNIT - within);
        ssize_t n = read_unit(file, (offset + done) / CP_CACHE_UNIT, buf + done,
                              wanted, within, errp);

        if (n != wanted) {
            return n < 0 ? n : done + n;
        }
        done += n;
    }
    return done;
}

static ssize_t site_read(void *opaque, void *buf, size_t size, uint64_t offset,
                         Error **errp)
{
    File *file = opaque;
    const CpHttpLayout *layout = file->site->layout;
    bool is_segment = g_str_has_prefix(file->name, layout->segment_prefix);
    bool is_head = is_segment && !offset && size == layout->segment_header_size;
    uint64_t version;
    ssize_t n;

    if (file->cached) {
        return read_cached(file, buf, size, offset, errp);
    }
    if (is_head && file->head) {
        memcpy(buf, g_bytes_get_data(file->head, NULL), size);
        return size;
    }
    n = is_segment ? read_segment(file, buf, size, offset, errp)
                   : cp_http_read(file->site->http, file->name, buf, size,
                                  offset, &version, errp);
    if (is_head && n == size) {
        file->head = g_bytes_new(buf, size);
    }
    /* On -ENOENT the caller would replace our message by advice on folders. */
    return n == -ENOENT && g_str_equal(file->name, layout->header) ? -EIO : n;
}

static void site_cache(void *opaque, const char *key)
{
    File *file = opaque;
    Site *site = file->site;
    g_autoptr(GChecksum) sum = g_checksum_new(G_CHECKSUM_SHA256);
    gsize size = sizeof(file->key);

    /* With the URL in it, no server can supply the bytes of another. */
    g_checksum_update(sum, (const guchar *)key, -1);
    g_checksum_update(sum, (const guchar *)site->fs.identity, -1);
    g_checksum_get_digest(sum, file->key, &size);
    file->cached = true;

    if (file->head) {
        QEMU_LOCK_GUARD(&site->lock);
        g_hash_table_insert(site->heads, g_strdup(file->name),
                            g_bytes_ref(file->head));
    }
}

static void site_forget(void *opaque, uint64_t offset, uint64_t size)
{
    File *file = opaque;
    Site *site = file->site;

    for (uint64_t unit = offset / CP_CACHE_UNIT;
         file->cached && size && unit * CP_CACHE_UNIT < offset + size; unit++) {
        cp_cache_forget(site->cache, tag_of(file, unit));
    }
    QEMU_LOCK_GUARD(&site->lock);
    g_hash_table_remove(site->heads, file->name);
}

static void site_bypass_cache(CpFs *fs)
{
    cp_cache_go_private(container_of(fs, Site, fs)->cache);
}

static const CpFsOps site_ops = {
    .free = site_free,
    .open = site_open,
    .close = site_close,
    .size = site_size,
    .read = site_read,
    .cache = site_cache,
    .forget = site_forget,
    .bypass_cache = site_bypass_cache,
    .rely_on = site_rely_on,
    .was_replaced = site_was_replaced,
};

CpFs *cp_fs_http(const char *url, const CpHttpLayout *layout, Error **errp)
{
    g_autoptr(CpHttp) http = cp_http_new(url, errp);
    CpCache *cache = http ? cp_cache_new(errp) : NULL;
    Site *site;

    if (!cache) {
        return NULL;
    }
    site = g_new0(Site, 1);
    site->fs = (CpFs) { &site_ops, cp_http_url(http) };
    site->layout = layout;
    site->http = g_steal_pointer(&http);
    site->cache = cache;
    qemu_mutex_init(&site->lock);
    site->heads = g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                        (GDestroyNotify)g_bytes_unref);
    site->versions = g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                           NULL);
    return &site->fs;
}
