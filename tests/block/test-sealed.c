/*
 * The sealed block driver, under power cuts, damage and concurrent requests
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "block/block-io.h"
#include "block/block_int.h"
#include "cp/block/sealed.h"
#include "qapi/error.h"
#include "qemu/main-loop.h"
#include "qemu/units.h"
#include "qobject/qdict.h"
#include "system/block-backend.h"
#include "tests/unit/iothread.h"
#include "ram-disk.h"

#define SECTOR 512
#define BLOCK 4096
#define WORDS (SECTOR / sizeof(uint32_t))
#define ok(call) g_assert_cmpint(call, ==, 0)

static const uint8_t key[CP_SEALED_KEY_SIZE] = "the key of the tests";

typedef enum Mode { READ, WRITE, CREATE } Mode;

static BlockBackend *backend_on(BlockDriverState *bs, Mode mode)
{
    BlockBackend *blk = blk_new_with_bs(
        bs, mode == READ ? 0 : BLK_PERM_WRITE | BLK_PERM_RESIZE, BLK_PERM_ALL,
        &error_abort);

    bdrv_unref(bs);
    blk_set_enable_write_cache(blk, true);
    blk_set_allow_write_beyond_eof(blk, true);
    return blk;
}

static BlockBackend *try_open(RamDisk *disk, const uint8_t *with_key, Mode mode,
                              Error **errp)
{
    BlockDriverState *file = ram_disk_open(disk, mode != READ);
    BlockDriverState *bs = cp_sealed_open(file, with_key, mode == CREATE, errp);

    bdrv_unref(file);
    return bs ? backend_on(bs, mode) : NULL;
}

static BlockBackend *open_disk(RamDisk *disk, Mode mode)
{
    return try_open(disk, key, mode, &error_abort);
}

/* Fills sectors with the word @stamp. */
static int put(BlockBackend *blk, int64_t sector, int count, uint32_t stamp)
{
    g_autofree uint32_t *buf = g_new(uint32_t, count * WORDS);

    for (int i = 0; i < count * WORDS; i++) {
        buf[i] = stamp;
    }
    return blk_pwrite(blk, sector * SECTOR, count * SECTOR, buf, 0);
}

/* The word that fills each sector. */
static int get(BlockBackend *blk, int64_t sector, int count, uint32_t *stamps)
{
    g_autofree uint32_t *buf = g_new(uint32_t, count * WORDS);
    int ret = blk_pread(blk, sector * SECTOR, count * SECTOR, buf, 0);

    for (int i = 0; i < count && ret == 0; i++) {
        uint32_t *words = buf + i * WORDS;

        ok(memcmp(words, words + 1, SECTOR - sizeof(*words)));
        stamps[i] = *words;
    }
    return ret;
}

static void assert_has(BlockBackend *blk, int64_t sector, uint32_t stamp)
{
    uint32_t found;

    ok(get(blk, sector, 1, &found));
    g_assert_cmpuint(found, ==, stamp);
}

/* The sectors of the model lie across the border of two leaves. */
#define FIRST (512 * KiB / SECTOR - SECTORS / 2)
#define SECTORS 128

static struct {
    uint32_t now[SECTORS];
    GArray *allowed[SECTORS]; /* the stamp at the last flush, and all since */
    GPtrArray *cuts;
    RamDisk *killed;
    bool faults;
} model;

static int coroutine_fn cut_kill_or_fail(RamDisk *disk, RamDiskOp op)
{
    if (op != RAM_DISK_READ) {
        g_ptr_array_add(model.cuts, ram_disk_cut(disk));
        if (!model.killed &&
            !g_test_rand_int_range(0, op == RAM_DISK_SYNC ? 4 : 60)) {
            model.killed = ram_disk_copy(disk);
        }
    }
    return model.faults && !g_test_rand_int_range(0, 20) ? -ENOSPC : 0;
}

static void assert_allowed(BlockBackend *blk, uint32_t *stamps)
{
    ok(get(blk, FIRST, SECTORS, stamps));
    for (int i = 0; i < SECTORS; i++) {
        bool found = false;

        for (int j = 0; j < model.allowed[i]->len; j++) {
            found |= g_array_index(model.allowed[i], uint32_t, j) == stamps[i];
        }
        g_assert_true(found);
    }
}

static void check_cuts(RamDisk *disk)
{
    g_ptr_array_add(model.cuts, ram_disk_cut(disk));
    for (int i = 0; i < model.cuts->len; i++) {
        BlockBackend *blk = open_disk(model.cuts->pdata[i], READ);
        uint32_t stamps[SECTORS];

        assert_allowed(blk, stamps);
        blk_unref(blk);
    }
    g_ptr_array_set_size(model.cuts, 0);
}

static void model_set(int first, int count, uint32_t stamp)
{
    for (int i = first; i < first + count; i++) {
        model.now[i] = stamp;
        g_array_append_val(model.allowed[i], stamp);
    }
}

/* Returns whether it was a flush.  What fails is tried again. */
static bool random_request(BlockBackend *blk, uint32_t stamp)
{
    int kind = g_test_rand_int_range(0, 10);
    int first = g_test_rand_int_range(0, SECTORS);
    int count = g_test_rand_int_range(1, MIN(SECTORS - first, 40) + 1);
    int64_t offset = (FIRST + first) * SECTOR;
    int ret;

    if (kind == 4) {
        first = ROUND_UP(first, BLOCK / SECTOR);
        count = SECTORS - first;
    }
    if (kind > 2) {
        model_set(first, count, kind > 4 ? stamp : 0);
    }
    do {
        ret = kind <= 2 ? blk_flush(blk) :
              kind == 3 ? blk_pwrite_zeroes(blk, offset, count * SECTOR, 0) :
              kind == 4 ? blk_truncate(blk, offset, false, PREALLOC_MODE_OFF,
                                       0, NULL) :
              put(blk, FIRST + first, count, stamp);
        g_assert_true(ret == 0 || (model.faults && ret == -ENOSPC));
    } while (ret);
    return kind <= 2;
}

static void test_power_cuts(const void *faults)
{
    RamDisk *disk = ram_disk_new(true);
    BlockBackend *blk = open_disk(disk, CREATE);
    uint32_t stamps[SECTORS];
    int kills = 0;

    for (int i = 0; i < SECTORS; i++) {
        model.allowed[i] = g_array_new(false, false, sizeof(uint32_t));
    }
    model_set(0, SECTORS, 0);
    model.cuts = g_ptr_array_new_with_free_func((GDestroyNotify)ram_disk_free);
    model.faults = faults;
    ok(blk_flush(blk));

    for (uint32_t step = 1; step <= 600; step++) {
        bool flushed;

        disk->hook = cut_kill_or_fail;
        flushed = random_request(blk, step);
        disk->hook = NULL;
        check_cuts(disk);
        ok(get(blk, FIRST, SECTORS, stamps));
        g_assert_cmpmem(stamps, sizeof(stamps), model.now, sizeof(stamps));

        if (model.killed) {
            /* The next process goes on, and the power may yet fail. */
            blk_unref(blk);
            ram_disk_free(disk);
            disk = g_steal_pointer(&model.killed);
            blk = open_disk(disk, WRITE);
            assert_allowed(blk, model.now);
            ok(put(blk, 0, 1, step));
            check_cuts(disk);
            kills++;
        } else if (flushed) {
            for (int i = 0; i < SECTORS; i++) {
                g_array_set_size(model.allowed[i], 0);
                model_set(i, 1, model.now[i]);
            }
            check_cuts(disk);
        }
    }
    g_assert_cmpint(kills, >, 20);
    /* The places that failed writes and killed processes took came back. */
    g_assert_cmpint(disk->bytes->len, <, 1 * MiB);
    blk_unref(blk);
    ram_disk_free(disk);
}

#define SAMPLE_BLOCKS 6

/* Block i is at i times 200 KiB, and has the stamp @base + i. */
static void write_sample(RamDisk *disk, Mode mode, uint32_t base)
{
    BlockBackend *blk = open_disk(disk, mode);

    for (int i = 0; i < SAMPLE_BLOCKS; i++) {
        ok(put(blk, i * 400, BLOCK / SECTOR, base + i));
    }
    blk_unref(blk);
}

/* Takes @disk.  Returns whether any of it is lost; none may be wrong. */
static bool sample_is_lost(RamDisk *disk, uint32_t base)
{
    BlockBackend *blk = try_open(disk, key, READ, NULL);
    bool lost = !blk;

    for (int i = 0; blk && i < SAMPLE_BLOCKS; i++) {
        uint32_t stamp;
        int ret = get(blk, i * 400, 1, &stamp);

        g_assert_true(ret == -EIO || (ret == 0 && stamp == base + i));
        lost |= ret;
    }
    blk_unref(blk);
    ram_disk_free(disk);
    return lost;
}

static RamDisk *with_block(RamDisk *disk, int to, const uint8_t *from)
{
    RamDisk *copy = ram_disk_copy(disk);

    memcpy(copy->bytes->data + to * BLOCK, from, BLOCK);
    return copy;
}

static void test_damage(void)
{
    static const uint8_t zeros[BLOCK];
    g_autoptr(RamDisk) disk = ram_disk_new(false);
    g_autoptr(RamDisk) other = ram_disk_new(false);
    g_autoptr(RamDisk) earlier = NULL;
    int used = 0;

    write_sample(other, CREATE, 400);
    write_sample(other, WRITE, 500);
    write_sample(disk, CREATE, 100);
    earlier = ram_disk_copy(disk);
    write_sample(disk, WRITE, 200);
    /* This puts each block where its first version was. */
    write_sample(disk, WRITE, 300);
    g_assert_false(sample_is_lost(ram_disk_copy(disk), 300));

    for (int i = 0; i < 128; i++) {
        RamDisk *copy = ram_disk_copy(disk);

        copy->bytes->data[i] ^= 1 << i % 8;
        g_assert_true(sample_is_lost(copy, 300));
    }
    for (int i = 1; i < disk->bytes->len / BLOCK; i++) {
        RamDisk *copy = ram_disk_copy(disk);

        copy->bytes->data[i * BLOCK + g_test_rand_int_range(0, BLOCK)] ^= 4;
        if (!sample_is_lost(copy, 300)) {
            continue;
        }
        used++;
        copy = ram_disk_copy(disk);
        g_byte_array_set_size(copy->bytes, i * BLOCK + SECTOR);
        g_assert_true(sample_is_lost(copy, 300));
        g_assert_true(sample_is_lost(with_block(disk, i, zeros), 300));
        g_assert_true(sample_is_lost(
            with_block(disk, i, earlier->bytes->data + i * BLOCK), 300));
        g_assert_true(sample_is_lost(
            with_block(disk, i, other->bytes->data + i * BLOCK), 300));
        for (int j = 1; j < disk->bytes->len / BLOCK; j++) {
            copy = with_block(disk, i, disk->bytes->data + j * BLOCK);
            g_assert_cmpint(sample_is_lost(copy, 300), ==, i != j);
        }
    }
    /* There are two leaves, and four nodes above them. */
    g_assert_cmpint(used, ==, SAMPLE_BLOCKS + 2 + 4);
    g_assert_true(sample_is_lost(with_block(disk, 0, other->bytes->data), 300));
}

/* Otherwise the rest of the block would be made up, and sealed as good. */
static void test_small_write_to_damage(void)
{
    g_autoptr(RamDisk) disk = ram_disk_new(false);
    BlockBackend *blk = open_disk(disk, CREATE);

    ok(put(blk, 0, BLOCK / SECTOR, 1));
    disk->bytes->data[BLOCK] ^= 1;
    g_assert_cmpint(put(blk, 1, 1, 2), ==, -EIO);
    g_assert_cmpint(blk_pwrite_zeroes(blk, 0, SECTOR, 0), ==, -EIO);
    ok(put(blk, 0, BLOCK / SECTOR, 3));
    assert_has(blk, 7, 3);
    blk_unref(blk);
}

static void assert_refused(RamDisk *disk, const uint8_t *with_key, Mode mode,
                           const char *message)
{
    g_autoptr(RamDisk) before = ram_disk_copy(disk);
    Error *err = NULL;

    g_assert_null(try_open(disk, with_key, mode, &err));
    g_assert_nonnull(strstr(error_get_pretty(err), message));
    error_free(err);
    g_assert_cmpmem(disk->bytes->data, disk->bytes->len,
                    before->bytes->data, before->bytes->len);
}

static void test_refusals(void)
{
    static const uint8_t wrong[CP_SEALED_KEY_SIZE] = "the key of the test";
    g_autoptr(RamDisk) disk = ram_disk_new(false);
    BlockBackend *blk;

    assert_refused(disk, key, WRITE, "not an encrypted overlay");
    write_sample(disk, CREATE, 1);
    assert_refused(disk, wrong, WRITE, "another key");
    assert_refused(disk, key, CREATE, "File exists");
    g_assert_true(cp_sealed_has_magic(disk->bytes->data, 8));
    g_assert_false(cp_sealed_has_magic(disk->bytes->data, 7));
    g_assert_false(cp_sealed_has_magic("QFI\xfb\0\0\0\3", 8));

    blk = open_disk(disk, READ);
    g_assert_true(bdrv_is_read_only(blk_bs(blk)));
    blk_unref(blk);
    blk = open_disk(disk, WRITE);
    g_assert_cmpint(put(blk, 16 * TiB / SECTOR, 1, 1), ==, -EFBIG);
    blk_unref(blk);
}

/* Equal data shows neither within a file, nor over time, nor between files. */
static void test_secrecy(void)
{
    g_autoptr(GHashTable) seen = g_hash_table_new_full(
        g_bytes_hash, g_bytes_equal, (GDestroyNotify)g_bytes_unref, NULL);

    for (int file = 0; file < 2; file++) {
        g_autoptr(RamDisk) disk = ram_disk_new(false);

        for (int round = 0; round < 4; round++) {
            BlockBackend *blk = open_disk(disk, round ? WRITE : CREATE);
            g_autoptr(RamDisk) before = ram_disk_copy(disk);

            ok(put(blk, 0, 64, 7));
            blk_unref(blk);
            for (int at = BLOCK; at < disk->bytes->len; at += 16) {
                uint8_t *piece = disk->bytes->data + at;

                if (at >= before->bytes->len ||
                    memcmp(piece, before->bytes->data + at, 16)) {
                    g_assert_true(g_hash_table_add(seen,
                                                   g_bytes_new(piece, 16)));
                }
            }
        }
    }
    /* Each round has written 8 blocks and 5 nodes. */
    g_assert_cmpint(g_hash_table_size(seen), ==, 2 * 4 * 13 * BLOCK / 16);
}

static void assert_cuts_are_readable(RamDisk *disk)
{
    for (int i = 0; i < 8; i++) {
        g_autoptr(RamDisk) cut = ram_disk_cut(disk);
        BlockBackend *blk = open_disk(cut, READ);
        uint32_t stamp;

        ok(get(blk, 0, 1, &stamp));
        g_assert_cmpuint(stamp, >, 0);
        blk_unref(blk);
    }
}

static void test_space_without_flushes(void)
{
    g_autoptr(RamDisk) disk = ram_disk_new(true);
    BlockBackend *blk = open_disk(disk, CREATE);

    for (int i = 1; i <= 75; i++) {
        ok(put(blk, 0, 2 * MiB / SECTOR, i));
        if (i == 1) {
            ok(blk_flush(blk));
        } else if (i == 36) {
            /* By now the places of the flushed data are in use again. */
            assert_cuts_are_readable(disk);
        }
    }
    assert_has(blk, 4000, 75);
    g_assert_cmpint(disk->bytes->len, <, 70 * MiB);
    blk_unref(blk);
}

static void test_more_nodes_than_memory(void)
{
    g_autoptr(RamDisk) disk = ram_disk_new(false);
    BlockBackend *blk = open_disk(disk, CREATE);
    const int64_t stride = 1700 * MiB / SECTOR;
    const int count = 5000;

    for (int i = 0; i < count; i++) {
        ok(put(blk, i * stride, 1, i + 1));
    }
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < count; i++) {
            assert_has(blk, i * stride, i + 1);
            assert_has(blk, i * stride + 9, 0);
        }
        blk_unref(blk);
        blk = open_disk(disk, READ);
    }
    blk_unref(blk);
}

static BlockBackend *overtaker;

static int coroutine_fn overtake(RamDisk *disk, RamDiskOp op)
{
    disk->hook = NULL;
    for (int stamp = 2; stamp <= 3; stamp++) {
        ok(put(overtaker, 0, BLOCK / SECTOR, stamp));
        ok(blk_co_flush(overtaker));
    }
    return 0;
}

static void test_read_is_overtaken(void)
{
    g_autoptr(RamDisk) disk = ram_disk_new(false);

    overtaker = open_disk(disk, CREATE);
    ok(put(overtaker, 0, 1, 1));
    disk->hook = overtake;
    assert_has(overtaker, 0, 3);
    blk_unref(overtaker);
}

static int coroutine_fn write_in_sync(RamDisk *disk, RamDiskOp op)
{
    if (op == RAM_DISK_SYNC) {
        disk->hook = NULL;
        ok(put(overtaker, 0, BLOCK / SECTOR, 2));
    }
    return 0;
}

static void test_flush_is_overtaken(void)
{
    g_autoptr(RamDisk) disk = ram_disk_new(true);

    overtaker = open_disk(disk, CREATE);
    ok(put(overtaker, 0, 1, 1));
    disk->hook = write_in_sync;
    ok(blk_flush(overtaker));
    ok(put(overtaker, 8, 64, 3));
    assert_cuts_are_readable(disk);
    blk_unref(overtaker);
}

#define THREADS 3
#define WORKERS 12
#define OWNED 50

/* It owns each WORKERS-th sector, so all share their blocks. */
typedef struct Worker {
    BlockBackend *blk;
    int index;
    GRand *rand;
    uint32_t stamps[OWNED];
} Worker;

static int working;

static int coroutine_fn let_others_run(RamDisk *disk, RamDiskOp op)
{
    aio_co_schedule(qemu_get_current_aio_context(), qemu_coroutine_self());
    qemu_coroutine_yield();
    return 0;
}

static void coroutine_fn work(void *opaque)
{
    Worker *w = opaque;

    for (int step = 1; step <= 400; step++) {
        int i = g_rand_int_range(w->rand, 0, OWNED);

        assert_has(w->blk, i * WORKERS + w->index, w->stamps[i]);
        w->stamps[i] = g_rand_int(w->rand);
        ok(put(w->blk, i * WORKERS + w->index, 1, w->stamps[i]));
        if (!g_rand_int_range(w->rand, 0, 8)) {
            ok(blk_co_flush(w->blk));
        }
    }
    qatomic_dec(&working);
    aio_wait_kick();
}

static void test_iothreads(void)
{
    g_autoptr(RamDisk) disk = ram_disk_new(false);
    BlockBackend *blk = open_disk(disk, CREATE);
    IOThread *threads[THREADS];
    Worker workers[WORKERS];

    for (int i = 0; i < THREADS; i++) {
        threads[i] = iothread_new();
    }
    ok(blk_truncate(blk, 1 * MiB, true, PREALLOC_MODE_OFF, 0, &error_abort));
    blk_set_aio_context(blk, iothread_get_aio_context(*threads), &error_abort);
    disk->hook = let_others_run;
    working = WORKERS;
    for (int i = 0; i < WORKERS; i++) {
        workers[i] = (Worker) {
            blk, i, g_rand_new_with_seed(g_test_rand_int())
        };
        aio_co_enter(iothread_get_aio_context(threads[i % THREADS]),
                     qemu_coroutine_create(work, &workers[i]));
    }
    AIO_WAIT_WHILE_UNLOCKED(NULL, qatomic_read(&working));
    blk_unref(blk);

    blk = open_disk(disk, READ);
    for (int i = 0; i < WORKERS * OWNED; i++) {
        assert_has(blk, i, workers[i % WORKERS].stamps[i / WORKERS]);
    }
    blk_unref(blk);
    for (int i = 0; i < WORKERS; i++) {
        g_rand_free(workers[i].rand);
    }
    for (int i = 0; i < THREADS; i++) {
        iothread_join(threads[i]);
    }
}

static void coroutine_fn create_qcow2(void *opaque)
{
    BlockdevRef file = {
        .type = QTYPE_QSTRING,
        .u.reference = ((BlockDriverState *)opaque)->node_name,
    };
    BlockdevCreateOptions options = {
        .driver = BLOCKDEV_DRIVER_QCOW2,
        .u.qcow2 = {
            .file = &file, .size = 1 * GiB,
            .has_extended_l2 = true, .extended_l2 = true,
        },
    };

    ok(bdrv_find_format("qcow2")->bdrv_co_create(&options, &error_abort));
    working = 0;
}

static BlockBackend *open_qcow2(RamDisk *disk, Mode mode)
{
    BlockDriverState *file = ram_disk_open(disk, mode != READ);
    BlockDriverState *sealed = cp_sealed_open(file, key, mode == CREATE,
                                              &error_abort);
    QDict *options = qdict_new();
    BlockDriverState *bs;

    if (mode == CREATE) {
        working = 1;
        qemu_coroutine_enter(qemu_coroutine_create(create_qcow2, sealed));
        AIO_WAIT_WHILE_UNLOCKED(NULL, working);
    }
    qdict_put_str(options, "driver", "qcow2");
    qdict_put_str(options, "file", sealed->node_name);
    bs = bdrv_open(NULL, NULL, options,
                   mode == READ ? 0 : BDRV_O_RDWR | BDRV_O_UNMAP, &error_abort);
    bdrv_unref(sealed);
    bdrv_unref(file);
    return backend_on(bs, mode);
}

static void test_qcow2(void)
{
    g_autoptr(RamDisk) disk = ram_disk_new(true);
    g_autoptr(RamDisk) cut = NULL;
    BlockBackend *blk = open_qcow2(disk, CREATE);
    BdrvCheckResult check = {};

    for (int i = 0; i < 100; i++) {
        ok(put(blk, i * 20011, 3, i + 1));
    }
    ok(blk_pdiscard(blk, 0, 64 * KiB, 0));
    ok(blk_flush(blk));
    ok(put(blk, 5000, 1, 1));
    cut = ram_disk_cut(disk);
    blk_unref(blk);

    blk = open_qcow2(cut, READ);
    for (int i = 0; i < 100; i++) {
        assert_has(blk, i * 20011 + 2, i ? i + 1 : 0);
        assert_has(blk, i * 20011 + 3, 0);
    }
    ok(bdrv_check(blk_bs(blk), &check, 0));
    ok(check.corruptions + check.check_errors);
    blk_unref(blk);
}

int main(int argc, char **argv)
{
    qemu_init_main_loop(&error_abort);
    bdrv_init();
    g_test_init(&argc, &argv, NULL);
    g_test_add_data_func("/sealed/power-cuts", NULL, test_power_cuts);
    g_test_add_data_func("/sealed/power-cuts-and-failed-requests", "",
                         test_power_cuts);
    g_test_add_func("/sealed/damage", test_damage);
    g_test_add_func("/sealed/small-write-to-damage",
                    test_small_write_to_damage);
    g_test_add_func("/sealed/refusals", test_refusals);
    g_test_add_func("/sealed/secrecy", test_secrecy);
    g_test_add_func("/sealed/space-without-flushes",
                    test_space_without_flushes);
    g_test_add_func("/sealed/more-nodes-than-memory",
                    test_more_nodes_than_memory);
    g_test_add_func("/sealed/read-is-overtaken", test_read_is_overtaken);
    g_test_add_func("/sealed/flush-is-overtaken", test_flush_is_overtaken);
    g_test_add_func("/sealed/iothreads", test_iothreads);
    g_test_add_func("/sealed/qcow2", test_qcow2);
    return g_test_run();
}
