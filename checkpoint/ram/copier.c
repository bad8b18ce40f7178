/*
 * Copying many scattered pages
 *
 * The hardware's prefetcher stops at the end of a page, so each copy fetches
 * the next one's source.  Streaming stores need not read the destination first,
 * and leave the cache to the guest.  Together they save a quarter of memcpy's
 * time; wider vectors would add little.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <emmintrin.h>
#include "cp/checkpoint/engine/worker.h"
#include "capture.h"

#define MAX_THREADS 8
#define CACHE_LINE 64
/* Threads take this many pages at a time. */
#define BATCH_PAGES 64
/* Waking a thread takes about as long as copying this many. */
#define PAGES_PER_THREAD 1024

typedef struct Run {
    const CpPageCopy *copies;
    size_t count;
    size_t next; /* atomic */
} Run;

ThreadPool *cp_copier_new(void)
{
    int helpers = cp_room_threads(MIN(cp_host_cores(), MAX_THREADS) - 1);
    ThreadPool *pool = helpers ? thread_pool_new() : NULL;

    if (pool && !thread_pool_set_max_threads(pool, helpers)) {
        g_clear_pointer(&pool, thread_pool_free);
    }
    return pool;
}

static void copy_page(void *to, const void *from, const void *next)
{
    for (size_t line = 0; line < CP_BLOCK_SIZE; line += CACHE_LINE) {
        _mm_prefetch(next + line, _MM_HINT_T1);
#pragma GCC unroll 4
        for (size_t at = 0; at < CACHE_LINE; at += sizeof(__m128i)) {
            _mm_stream_si128(to + line + at, _mm_load_si128(from + line + at));
        }
    }
}

static int copy_batches(void *opaque)
{
    Run *run = opaque;
    const CpPageCopy *copies = run->copies;
    size_t count = run->count;

    for (;;) {
        size_t first = qatomic_fetch_add(&run->next, BATCH_PAGES);

        if (first >= count) {
            break;
        }
        for (size_t i = first; i < MIN(first + BATCH_PAGES, count); i++) {
            copy_page(copies[i].to, copies[i].from,
                      copies[MIN(i + 1, count - 1)].from);
        }
    }
    _mm_sfence();
    return 0;
}

void cp_copier_run(ThreadPool *pool, const CpPageCopy *copies, size_t count,
                   int threads)
{
    Run run = { .copies = copies, .count = count };

    threads = pool ? MIN(threads, count / PAGES_PER_THREAD) : 1;
    for (int i = 1; i < threads; i++) {
        thread_pool_submit(pool, copy_batches, &run, NULL);
    }
    copy_batches(&run);
    if (threads > 1) {
        thread_pool_wait(pool);
    }
}
