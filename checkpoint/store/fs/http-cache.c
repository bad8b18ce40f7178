/*
 * The cache of HTTP downloads, which all the processes of a user share
 *
 * The cache is one sparse file, laid out like a CPU's: a tag selects a set,
 * whose directory says which of its ways holds the unit.  So the file cannot
 * outgrow its limit, and nobody ever scans it or cleans up after a crash.
 *
 * Each 4 KiB piece of a unit has a check that covers its tag and its place.
 * That turns damage, and any race between processes, into a miss, so readers
 * and writers need no lock.
 *
 * Units that the file cannot take go to a small one in memory, without which
 * each block of a load would be a request.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sys/resource.h>
#include <xxhash.h>
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "qemu/error-report.h"
#include "qemu/lockable.h"
#include "http.h"

#define SIZE_VARIABLE "QEMU_CP_CACHE_SIZE"
#define FOLDER_VARIABLE "QEMU_CP_CACHE_DIR"
#define FILE_NAME "http-cache"
#define SHARED_SIZE_DEFAULT (4 * GiB)
#define PRIVATE_SIZE (64 * MiB)

#define WAYS 16
#define PIECE_SIZE 4096
#define UNIT_PIECES (CP_CACHE_UNIT / PIECE_SIZE)
#define DIRECTORY_ROOM 4096
#define WAY_ROOM ROUND_UP(UNIT_PIECES * sizeof(Piece), 4096)
#define SET_ROOM (DIRECTORY_ROOM + WAYS * WAY_ROOM)
/* A hit updates a way's @used_us only this often, to save writes. */
#define TOUCH_US (10 * G_USEC_PER_SEC)

typedef struct Piece {
    uint64_t check;
    uint8_t data[PIECE_SIZE];
} Piece;

typedef struct Way {
    uint64_t tag;
    uint64_t size;
    uint64_t used_us;
} Way;

typedef struct Tier {
    int fd;
    uint64_t sets; /* atomic; 0 if the tier is not in use */
} Tier;

/* A tag's set, as it was when it was read. */
typedef struct Set {
    int fd;
    uint64_t offset;
    Way ways[WAYS];
    int way; /* the tag's, or -1 */
} Set;

enum { SHARED, PRIVATE, TIERS };

struct CpCache {
    char *path;
    Tier tiers[TIERS];

    QemuMutex lock; /* also keeps two threads from choosing the same way */
    GHashTable *claims; /* a set of tags, as pointers */
};

static Tier tier_of(int fd, uint64_t size)
{
    struct rlimit limit;

    /* A write beyond this limit would kill the process with SIGXFSZ. */
    getrlimit(RLIMIT_FSIZE, &limit);
    return (Tier) { fd, fd < 0 ? 0 : MIN(size, limit.rlim_cur) / SET_ROOM };
}

static void warn_unusable(CpCache *cache)
{
    warn_report_once("Cannot write to the cache '%s': %s; set " FOLDER_VARIABLE
                     " to another folder", cache->path, strerror(errno));
}

static int open_shared(CpCache *cache, const char *folder, uint64_t size)
{
    /* It holds guests' memory, so it is for this user alone. */
    int fd = g_mkdir_with_parents(folder, 0700) < 0 ? -1 :
             open(cache->path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    struct stat st;

    if (fd < 0 || fstat(fd, &st) < 0 ||
        (st.st_size > size && ftruncate(fd, size) < 0)) {
        warn_unusable(cache);
    }
    return fd;
}

CpCache *cp_cache_new(Error **errp)
{
    const char *size_text = g_getenv(SIZE_VARIABLE);
    const char *folder = g_getenv(FOLDER_VARIABLE);
    g_autofree char *usual = g_build_filename(g_get_user_cache_dir(), "qemu-cp",
                                              NULL);
    uint64_t size = SHARED_SIZE_DEFAULT;
    CpCache *cache;

    if (size_text && *size_text && qemu_strtosz(size_text, NULL, &size) < 0) {
        error_setg(errp, SIZE_VARIABLE " is '%s'; give a size such as 500M or "
                   "20G, or 0 for no cache", size_text);
        return NULL;
    }
    folder = folder && *folder ? folder : usual;

    cache = g_new(CpCache, 1);
    cache->path = g_build_filename(folder, FILE_NAME, NULL);
    cache->tiers[SHARED] = tier_of(size ? open_shared(cache, folder, size) : -1,
                                   size);
    cache->tiers[PRIVATE] = tier_of(memfd_create(FILE_NAME, MFD_CLOEXEC),
                                    PRIVATE_SIZE);
    qemu_mutex_init(&cache->lock);
    cache->claims = g_hash_table_new(NULL, NULL);
    return cache;
}

void cp_cache_free(CpCache *cache)
{
    for (int i = 0; i < TIERS; i++) {
        if (cache->tiers[i].fd >= 0) {
            close(cache->tiers[i].fd);
        }
    }
    g_hash_table_unref(cache->claims);
    qemu_mutex_destroy(&cache->lock);
    g_free(cache->path);
    g_free(cache);
}

void cp_cache_go_private(CpCache *cache)
{
    qatomic_set(&cache->tiers[SHARED].sets, 0);
}

static bool read_set(Tier *tier, uint64_t tag, Set *set)
{
    uint64_t sets = qatomic_read(&tier->sets);

    if (!sets) {
        return false;
    }
    /* What lies past the end of the file stays zeros. */
    *set = (Set) { .fd = tier->fd, .offset = tag % sets * SET_ROOM, .way = -1 };
    if (pread(set->fd, set->ways, sizeof(set->ways), set->offset) < 0) {
        return false;
    }
    for (int i = 0; i < WAYS; i++) {
        if (set->ways[i].tag == tag) {
            set->way = i;
        }
    }
    return true;
}

static bool find(Tier *tier, uint64_t tag, Set *set)
{
    return read_set(tier, tag, set) && set->way >= 0;
}

static bool write_at(int fd, const void *data, size_t size, uint64_t offset)
{
    /* A short write sets no errno. */
    errno = ENOSPC;
    return pwrite(fd, data, size, offset) == size;
}

static bool write_way(Set *set, Way way)
{
    return write_at(set->fd, &way, sizeof(way),
                    set->offset + set->way * sizeof(way));
}

static uint64_t piece_offset(Set *set, size_t index)
{
    return set->offset + DIRECTORY_ROOM + set->way * WAY_ROOM +
           index * sizeof(Piece);
}

static uint64_t piece_check(const Piece *piece, const Way *way, size_t index)
{
    return XXH3_64bits(piece->data,
                       MIN(way->size - index * PIECE_SIZE, PIECE_SIZE)) +
           way->tag + index;
}

bool cp_cache_has(CpCache *cache, uint64_t tag)
{
    for (int i = 0; i < TIERS; i++) {
        Set set;

        if (find(&cache->tiers[i], tag, &set) &&
            set.ways[set.way].size == CP_CACHE_UNIT) {
            return true;
        }
    }
    return false;
}

static bool read_unit(Set *set, void *buf, size_t size, size_t offset)
{
    Way way = set->ways[set->way];
    size_t first = offset / PIECE_SIZE;
    size_t count = DIV_ROUND_UP(offset + size, PIECE_SIZE) - first;
    g_autofree Piece *pieces = g_new(Piece, count);
    uint64_t now = g_get_real_time();

    if (offset + size > way.size ||
        pread(set->fd, pieces, count * sizeof(Piece),
              piece_offset(set, first)) != count * sizeof(Piece)) {
        return false;
    }
    for (size_t i = 0, done = 0; i < count; i++) {
        size_t skip = (offset + done) % PIECE_SIZE;
        size_t n = MIN(size - done, PIECE_SIZE - skip);

        if (pieces[i].check != piece_check(&pieces[i], &way, first + i)) {
            return false;
        }
        memcpy(buf + done, pieces[i].data + skip, n);
        done += n;
    }
    if (now - way.used_us > TOUCH_US) {
        way.used_us = now;
        write_way(set, way);
    }
    return true;
}

bool cp_cache_read(CpCache *cache, uint64_t tag, void *buf, size_t size,
                   size_t offset)
{
    assert(size && offset + size <= CP_CACHE_UNIT);
    for (int i = 0; i < TIERS; i++) {
        Set set;

        if (find(&cache->tiers[i], tag, &set) &&
            read_unit(&set, buf, size, offset)) {
            return true;
        }
    }
    return false;
}

/* A time in the future can only be wrong, and so counts as the oldest. */
static int oldest_way(Set *set, uint64_t now)
{
    int oldest = 0;

    for (int i = 1; i < WAYS; i++) {
        if (now - set->ways[i].used_us > now - set->ways[oldest].used_us) {
            oldest = i;
        }
    }
    return oldest;
}

static bool write_unit(CpCache *cache, Tier *tier, Way way, const Piece *pieces,
                       size_t count)
{
    Set set;

    WITH_QEMU_LOCK_GUARD(&cache->lock) {
        if (!read_set(tier, way.tag, &set)) {
            return false;
        }
        way.used_us = g_get_real_time();
        if (set.way < 0) {
            set.way = oldest_way(&set, way.used_us);
        }
        if (!write_way(&set, way)) {
            return false;
        }
    }
    return write_at(set.fd, pieces, count * sizeof(Piece),
                    piece_offset(&set, 0));
}

void cp_cache_write(CpCache *cache, uint64_t tag, const void *data, size_t size)
{
    size_t count = DIV_ROUND_UP(size, PIECE_SIZE);
    g_autofree Piece *pieces = g_new(Piece, count);
    Way way = { tag, size };

    assert(size && size <= CP_CACHE_UNIT);
    memset(&pieces[count - 1], 0, sizeof(Piece));
    for (size_t i = 0; i < count; i++) {
        memcpy(pieces[i].data, data + i * PIECE_SIZE,
               MIN(size - i * PIECE_SIZE, PIECE_SIZE));
        pieces[i].check = piece_check(&pieces[i], &way, i);
    }
    if (qatomic_read(&cache->tiers[SHARED].sets)) {
        if (write_unit(cache, &cache->tiers[SHARED], way, pieces, count)) {
            return;
        }
        warn_unusable(cache);
        cp_cache_forget(cache, tag);
    }
    write_unit(cache, &cache->tiers[PRIVATE], way, pieces, count);
}

void cp_cache_forget(CpCache *cache, uint64_t tag)
{
    for (int i = 0; i < TIERS; i++) {
        Set set;

        /* A file that cannot be corrected would give stale bytes for ever. */
        if (find(&cache->tiers[i], tag, &set) && !write_way(&set, (Way) {})) {
            qatomic_set(&cache->tiers[i].sets, 0);
        }
    }
}

/* False only if another process has the lock.  The shift makes it an off_t. */
static bool lock_tag(CpCache *cache, uint64_t tag, int type)
{
    return cp_fd_lock(GINT_TO_POINTER(cache->tiers[SHARED].fd), type, tag >> 2,
                      false) != -EAGAIN;
}

bool cp_cache_claim(CpCache *cache, uint64_t tag)
{
    QEMU_LOCK_GUARD(&cache->lock);
    return !g_hash_table_contains(cache->claims, GSIZE_TO_POINTER(tag)) &&
           lock_tag(cache, tag, F_WRLCK) &&
           g_hash_table_add(cache->claims, GSIZE_TO_POINTER(tag));
}

void cp_cache_release(CpCache *cache, uint64_t tag)
{
    QEMU_LOCK_GUARD(&cache->lock);
    lock_tag(cache, tag, F_UNLCK);
    g_hash_table_remove(cache->claims, GSIZE_TO_POINTER(tag));
}
