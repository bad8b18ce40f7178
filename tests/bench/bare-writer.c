/*
 * What the disk and the cores can do with no store in their way
 *
 *   bare-writer buffered|direct|overlapped FILE BYTES
 *   bare-writer compress FILE THREADS
 *
 * The first writes and syncs a new file: through the page cache, past it, or
 * past it with syncs running all along.  The second hashes and compresses each
 * page of a file, as the store does.  Both print the microseconds taken.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <xxhash.h>
#include <zstd.h>
#include "qemu/atomic.h"
#include "qemu/madvise.h"
#include "qemu/memalign.h"
#include "qemu/units.h"

#define PAGE 4096
#define WRITE_SIZE (4 * MiB)
#define PAGES_AT_ONCE 16

static struct {
    char *data;
    size_t size;
    size_t next; /* atomic */
    uint64_t sum; /* atomic: so that no work can be left out */
} pages;

static bool written; /* atomic */

static void check(bool ok, const char *what)
{
    if (!ok) {
        perror(what);
        exit(1);
    }
}

static void *keep_syncing(void *fd)
{
    while (!qatomic_read(&written)) {
        check(fdatasync(GPOINTER_TO_INT(fd)) == 0, "fdatasync");
    }
    return NULL;
}

static int64_t write_file(const char *how, const char *path, size_t size)
{
    uint32_t *noise = qemu_memalign(WRITE_SIZE, WRITE_SIZE);
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL |
                  (g_str_equal(how, "buffered") ? 0 : O_DIRECT), 0600);
    GThread *syncer = NULL;
    int64_t start;

    check(fd >= 0, path);
    qemu_madvise(noise, WRITE_SIZE, QEMU_MADV_HUGEPAGE);
    for (size_t i = 0; i < WRITE_SIZE / sizeof(*noise); i++) {
        noise[i] = g_random_int();
    }
    start = g_get_monotonic_time();
    if (g_str_equal(how, "overlapped")) {
        syncer = g_thread_new("sync", keep_syncing, GINT_TO_POINTER(fd));
    }
    for (size_t left = ROUND_UP(size, PAGE), n; left; left -= n) {
        n = MIN(left, WRITE_SIZE);
        check(write(fd, noise, n) == n, path);
    }
    qatomic_set(&written, true);
    check(fdatasync(fd) == 0, path);
    g_clear_pointer(&syncer, g_thread_join);
    return g_get_monotonic_time() - start;
}

static void *compress_some(void *unused)
{
    ZSTD_CCtx *zstd = ZSTD_createCCtx();
    char out[ZSTD_COMPRESSBOUND(PAGE)];
    uint64_t sum = 0;
    size_t at;

    while ((at = qatomic_fetch_add(&pages.next, PAGES_AT_ONCE * PAGE)) <
           pages.size) {
        for (int i = 0; i < PAGES_AT_ONCE && at < pages.size; i++, at += PAGE) {
            sum += XXH3_128bits(pages.data + at, PAGE).low64;
            sum += ZSTD_compressCCtx(zstd, out, sizeof(out), pages.data + at,
                                     PAGE, 1);
        }
    }
    qatomic_add(&pages.sum, sum);
    return NULL;
}

static int64_t compress_file(const char *path, int count)
{
    g_autofree GThread **threads = g_new(GThread *, count);
    int64_t start;

    check(g_file_get_contents(path, &pages.data, &pages.size, NULL), path);
    pages.size = ROUND_DOWN(pages.size, PAGE);
    start = g_get_monotonic_time();
    for (int i = 1; i < count; i++) {
        threads[i] = g_thread_new("compress", compress_some, NULL);
    }
    compress_some(NULL);
    for (int i = 1; i < count; i++) {
        g_thread_join(threads[i]);
    }
    return g_get_monotonic_time() - start;
}

int main(int argc, char **argv)
{
    uint64_t number = argc == 4 ? g_ascii_strtoull(argv[3], NULL, 10) : 0;

    if (!number) {
        fprintf(stderr, "Usage: bare-writer HOW FILE NUMBER\n");
        return 1;
    }
    printf("%" PRId64 "\n", g_str_equal(argv[1], "compress")
                            ? compress_file(argv[2], number)
                            : write_file(argv[1], argv[2], number));
    return 0;
}
