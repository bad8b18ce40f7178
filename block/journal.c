/*
 * The journal of a rollback, and the marks that lead to it; also in qemu-cp
 *
 * The file has a section for each drive: a Head, then Changes with their data.
 * Each section is an encrypted stream whose key is in the drive's mark.  So the
 * journal of an encrypted image gives nothing away, and a guest that forges a
 * mark cannot have another file of the host's copied to its disk.
 *
 * Drives cannot be marked all at once, so one byte after the last section says
 * that they all are.  Without it nothing else has changed, and recovery only
 * takes the marks away.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sodium.h>
#include "block/block_int.h"
#include "checkpoint/exports.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/cutils.h"
#include "qemu/units.h"
#include "journal.h"

#define SUFFIX ".cp-journal-"
#define PIECE_SIZE (1 * MiB)

#define KEY_SIZE crypto_secretstream_xchacha20poly1305_KEYBYTES
#define NONCE_SIZE crypto_secretstream_xchacha20poly1305_HEADERBYTES
#define TAG_SIZE crypto_secretstream_xchacha20poly1305_ABYTES
typedef crypto_secretstream_xchacha20poly1305_state Stream;

/* Integers are little-endian. */
typedef struct Mark {
    char magic[sizeof(CP_MARK_MAGIC)];
    uint8_t key[KEY_SIZE];
    uint8_t nonce[NONCE_SIZE];
    uint64_t section; /* its offset in the journal */
    uint64_t end; /* of the last section */
    uint64_t drives; /* that the journal has */
    uint64_t inode; /* of the image, which tells it from a copy */
    char path[392]; /* of the journal; just its name if that is too long */
} Mark;
QEMU_BUILD_BUG_ON(sizeof(Mark) != BDRV_SECTOR_SIZE);

typedef struct Head {
    uint64_t size;
    uint8_t old_sector[BDRV_SECTOR_SIZE];
    uint8_t block[CP_BLOCK_SIZE];
} Head;

/* A Change of 0 bytes ends the section. */
typedef struct Change {
    uint64_t offset;
    uint32_t bytes;
    uint32_t has_data;
} Change;

typedef struct Target {
    const char *name;
    BdrvChild *child;
    BlockBackend *resizer; /* NULL if the size stays */
    Mark mark;
} Target;

struct CpJournal {
    const char *folder;
    char *path;
    FILE *file;
    Stream stream;
    GArray *targets;
    bool needed; /* by a marked image */
};

/* The paths of the journals that could not be applied */
static GSList *unfinished;

/* The regular file at the bottom of @bs, if there is one. */
static const char *image_file(BlockDriverState *bs, uint64_t *inode)
{
    struct stat st;

    GRAPH_RDLOCK_GUARD_MAINLOOP();
    while (bdrv_primary_bs(bs)) {
        bs = bdrv_primary_bs(bs);
    }
    *inode = cp_file_node_stat(bs, &st) == 0 ? cpu_to_le64(st.st_ino) : 0;
    return *inode ? bs->filename : NULL;
}

bool cp_sync_name(const char *path)
{
    g_autofree char *folder = g_path_get_dirname(path);
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int error = fd < 0 || fsync(fd) < 0 ? errno : 0;

    if (fd >= 0) {
        close(fd);
    }
    errno = error;
    return !error;
}

/* Writing the journal */

CpJournal *cp_journal_new(const char *folder)
{
    CpJournal *journal = g_new0(CpJournal, 1);

    journal->folder = folder;
    journal->targets = g_array_new(false, true, sizeof(Target));
    return journal;
}

void cp_journal_free(CpJournal *journal)
{
    FOR_EACH_ELEMENT(Target, target, journal->targets) {
        blk_unref(target->resizer);
    }
    if (journal->file) {
        fclose(journal->file);
        if (journal->needed) {
            unfinished = g_slist_prepend(unfinished, g_strdup(journal->path));
        } else {
            unlink(journal->path);
        }
    }
    g_array_unref(journal->targets);
    g_free(journal->path);
    g_free(journal);
}

static bool create_in(CpJournal *journal, const char *folder, const char *name)
{
    g_autofree char *dir = g_canonicalize_filename(folder, NULL);
    int fd;

    g_free(journal->path);
    journal->path = g_strdup_printf("%s/%.200s" SUFFIX "XXXXXX", dir, name);
    fd = g_mkstemp_full(journal->path, O_RDWR | O_CLOEXEC, 0600);
    journal->file = fd < 0 ? NULL : fdopen(fd, "r+");
    return journal->file;
}

/* libvirt lets QEMU write to an image, but not to the folder around it. */
static bool create_file(CpJournal *journal, const char *image, Error **errp)
{
    g_autofree char *folder = image ? g_path_get_dirname(image) : NULL;
    g_autofree char *name = g_path_get_basename(image ?: "disk");

    if ((folder && create_in(journal, folder, name)) ||
        (journal->folder && create_in(journal, journal->folder, name)) ||
        create_in(journal, g_getenv("TMPDIR") ?: "/var/tmp", name)) {
        return true;
    }
    error_setg_errno(errp, errno, "cannot make a journal beside the image, or "
                     "as '%s' (TMPDIR says where)", journal->path);
    return false;
}

static bool write_failed(CpJournal *journal, Error **errp)
{
    error_setg_errno(errp, errno, "cannot write the journal '%s'",
                     journal->path);
    return false;
}

static bool put(CpJournal *journal, const void *data, size_t size, Error **errp)
{
    g_autofree uint8_t *sealed = g_malloc(size + TAG_SIZE);

    crypto_secretstream_xchacha20poly1305_push(&journal->stream, sealed, NULL,
                                               data, size, NULL, 0, 0);
    return fwrite(sealed, size + TAG_SIZE, 1, journal->file) == 1 ||
           write_failed(journal, errp);
}

static bool end_section(CpJournal *journal, Error **errp)
{
    return put(journal, &(Change) { 0 }, sizeof(Change), errp);
}

static BlockBackend *open_image(BlockDriverState *bs, uint64_t perm,
                                Error **errp)
{
    BlockBackend *blk = blk_new_with_bs(bs, perm, BLK_PERM_ALL, errp);

    if (blk) {
        blk_set_disable_request_queuing(blk, true);
    }
    return blk;
}

bool cp_journal_begin(CpJournal *journal, const char *name, BlockBackend *blk,
                      int64_t size, const void *head_block, Error **errp)
{
    Head head = { .size = cpu_to_le64(size) };
    /* The device does not share its write permission, so use its own child. */
    Target target = { .name = name, .child = (BdrvChild *)blk_root(blk) };
    Mark *mark = &target.mark;
    const char *image = image_file(blk_bs(blk), &mark->inode);
    int ret;

    if (journal->file ? !end_section(journal, errp)
                      : !create_file(journal, image, errp)) {
        return false;
    }
    ret = bdrv_pread(target.child, 0, BDRV_SECTOR_SIZE, head.old_sector, 0);
    if (ret < 0) {
        error_setg_errno(errp, -ret, "cannot read drive '%s'", name);
        return false;
    }
    if (size != bdrv_getlength(blk_bs(blk))) {
        target.resizer = open_image(blk_bs(blk), BLK_PERM_RESIZE, errp);
        if (!target.resizer) {
            error_prepend(errp, "drive '%s' had another size: ", name);
            return false;
        }
    }

    strcpy(mark->magic, CP_MARK_MAGIC);
    pstrcpy(mark->path, sizeof(mark->path),
            strlen(journal->path) < sizeof(mark->path)
            ? journal->path : strrchr(journal->path, '/') + 1);
    mark->section = cpu_to_le64(ftello(journal->file));
    crypto_secretstream_xchacha20poly1305_keygen(mark->key);
    crypto_secretstream_xchacha20poly1305_init_push(&journal->stream,
                                                    mark->nonce, mark->key);
    g_array_append_val(journal->targets, target);

    memcpy(head.block, head_block, sizeof(head.block));
    return put(journal, &head, sizeof(head), errp);
}

bool cp_journal_add(CpJournal *journal, int64_t offset, int64_t bytes,
                    const void *data, Error **errp)
{
    for (int64_t at = 0; at < bytes; at += PIECE_SIZE) {
        size_t size = MIN(bytes - at, PIECE_SIZE);
        Change change = { cpu_to_le64(offset + at), cpu_to_le32(size),
                          cpu_to_le32(!!data) };

        if (!put(journal, &change, sizeof(change), errp) ||
            (data && !put(journal, data + at, size, errp))) {
            return false;
        }
    }
    return true;
}

static bool sync_file(CpJournal *journal, bool all_marked, Error **errp)
{
    return ((!all_marked || fputc(1, journal->file) != EOF) &&
            fflush(journal->file) == 0 &&
            qemu_fdatasync(fileno(journal->file)) == 0) ||
           write_failed(journal, errp);
}

bool cp_journal_close(CpJournal *journal, Error **errp)
{
    GArray *targets = journal->targets;

    if (!targets->len) {
        return true;
    }
    if (!end_section(journal, errp)) {
        return false;
    }
    FOR_EACH_ELEMENT(Target, target, targets) {
        target->mark.end = cpu_to_le64(ftello(journal->file));
        target->mark.drives = cpu_to_le64(targets->len);
    }
    /* A single drive gets the "all marked" byte at once, which saves a sync. */
    return sync_file(journal, targets->len == 1, errp) &&
           (cp_sync_name(journal->path) || write_failed(journal, errp));
}

/* Making the changes.  These return 0 or -errno. */

typedef struct Reader {
    FILE *file;
    Stream stream;
} Reader;

static int get(Reader *reader, void *data, size_t size)
{
    g_autofree uint8_t *sealed = g_malloc(size + TAG_SIZE);

    return fread(sealed, size + TAG_SIZE, 1, reader->file) == 1 &&
           !crypto_secretstream_xchacha20poly1305_pull(&reader->stream, data,
                                                       NULL, NULL, sealed,
                                                       size + TAG_SIZE, NULL, 0)
           ? 0 : -EBADMSG;
}

static int write_first_sector(Target *target, const void *sector)
{
    int ret = bdrv_pwrite(target->child, 0, BDRV_SECTOR_SIZE, sector, 0);

    return ret ?: bdrv_flush(target->child->bs);
}

static int make_changes(Reader *reader, BdrvChild *child)
{
    g_autofree uint8_t *data = g_malloc(PIECE_SIZE);
    Change change;
    int ret;

    while (!(ret = get(reader, &change, sizeof(change))) && change.bytes) {
        int64_t offset = le64_to_cpu(change.offset);
        size_t bytes = le32_to_cpu(change.bytes);

        if (bytes > PIECE_SIZE) {
            ret = -EBADMSG;
        } else if (change.has_data) {
            ret = get(reader, data, bytes) ?:
                  bdrv_pwrite(child, offset, bytes, data, 0);
        } else {
            ret = bdrv_pwrite_zeroes(child, offset, bytes, BDRV_REQ_MAY_UNMAP);
        }
        if (ret < 0) {
            break;
        }
    }
    return ret;
}

/*
 * Make the changes, or only remove the mark if not all drives had been marked.
 * This may be cut short and repeated at any point.
 */
static int finish(Target *target, FILE *file)
{
    BdrvChild *child = target->child;
    Reader reader = { file };
    int64_t size, rest;
    struct stat st;
    Head head;
    int ret;

    if (fstat(fileno(file), &st) < 0 ||
        fseeko(file, le64_to_cpu(target->mark.section), SEEK_SET) < 0) {
        return -errno;
    }
    crypto_secretstream_xchacha20poly1305_init_pull(&reader.stream,
                                                    target->mark.nonce,
                                                    target->mark.key);
    if (st.st_size < le64_to_cpu(target->mark.end) ||
        get(&reader, &head, sizeof(head)) < 0) {
        return -EBADMSG;
    }
    if (st.st_size == le64_to_cpu(target->mark.end) &&
        le64_to_cpu(target->mark.drives) > 1) {
        return write_first_sector(target, head.old_sector);
    }

    size = le64_to_cpu(head.size);
    rest = MIN(size, CP_BLOCK_SIZE) - BDRV_SECTOR_SIZE;
    ret = size == bdrv_getlength(child->bs) ? 0 :
          blk_truncate(target->resizer, size, false, PREALLOC_MODE_OFF, 0,
                       NULL);
    /* Some file systems have their signature in a later sector; hide it too. */
    ret = ret ?: bdrv_pwrite_zeroes(child, BDRV_SECTOR_SIZE, rest, 0);
    ret = ret ?: make_changes(&reader, child);
    ret = ret ?: bdrv_pwrite(child, BDRV_SECTOR_SIZE, rest,
                             head.block + BDRV_SECTOR_SIZE, 0);
    ret = ret ?: bdrv_flush(child->bs);
    return ret ?: write_first_sector(target, head.block);
}

static bool apply_failed(Target *target, int ret, Error **errp)
{
    error_setg_errno(errp, -ret, "cannot write to drive '%s'", target->name);
    return false;
}

bool cp_journal_apply(CpJournal *journal, Error **errp)
{
    int ret;

    journal->needed = true;
    FOR_EACH_ELEMENT(Target, target, journal->targets) {
        ret = write_first_sector(target, &target->mark);
        if (ret < 0) {
            return apply_failed(target, ret, errp);
        }
    }
    if (journal->targets->len > 1 && !sync_file(journal, true, errp)) {
        return false;
    }
    FOR_EACH_ELEMENT(Target, target, journal->targets) {
        ret = finish(target, journal->file);
        if (ret < 0) {
            return apply_failed(target, ret, errp);
        }
    }
    journal->needed = false;
    return true;
}

bool cp_journal_check(Error **errp)
{
    if (unfinished) {
        error_setg(errp, "An image is in the middle of a rollback that failed; "
                   "mend the cause, then use load-cp again or restart QEMU");
    }
    return !unfinished;
}

void cp_journal_forget(bool images_whole)
{
    for (GSList *l = unfinished; l && images_whole; l = l->next) {
        unlink(l->data);
    }
    g_slist_free_full(g_steal_pointer(&unfinished), g_free);
}

/* After a crash */

static FILE *open_regular(const char *path)
{
    int fd = g_file_test(path, G_FILE_TEST_IS_REGULAR)
             ? qemu_open(path, O_RDONLY, NULL) : -1;

    return fd < 0 ? NULL : fdopen(fd, "r");
}

/* Look beside the image first, since its folder may have moved. */
static FILE *find_journal(const Mark *mark, const char *image, char **path)
{
    g_autofree char *name = g_path_get_basename(mark->path);
    g_autofree char *folder = g_path_get_dirname(image ?: "");
    FILE *file;

    if (!strstr(name, SUFFIX)) {
        return NULL;
    }
    *path = g_build_filename(folder, name, NULL);
    file = open_regular(*path);
    if (!file) {
        g_free(*path);
        *path = g_strdup(mark->path);
    }
    return file ?: open_regular(*path);
}

/* Remove the journal once each of its drives has been finished. */
static void count_finished(const char *path, uint64_t drives)
{
    static GHashTable *counts;
    size_t count;

    counts = counts ?: g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                             NULL);
    count = GPOINTER_TO_SIZE(g_hash_table_lookup(counts, path)) + 1;
    g_hash_table_insert(counts, g_strdup(path), GSIZE_TO_POINTER(count));
    if (count == drives) {
        unlink(path);
    }
}

static bool recover(BlockDriverState *bs, const Mark *mark, Error **errp)
{
    Target target = { .mark = *mark };
    g_autofree char *path = NULL;
    uint64_t inode;
    const char *image = image_file(bs, &inode);
    FILE *file = find_journal(mark, image, &path);
    int64_t bytes;
    int ret;

    if (!file) {
        g_autofree char *name = g_strescape(mark->path, NULL);

        error_setg(errp, "its journal '%s' cannot be read; put that back, or "
                   "start with -load-cp STORE,disks=image", name);
        return false;
    }
    if (bdrv_is_read_only(bs) ||
        bdrv_is_allocated(bs, 0, BDRV_SECTOR_SIZE, &bytes) <= 0) {
        error_setg(errp, "only a writable drive can finish it; start once "
                   "without -snapshot, readonly=on or an overlay");
    } else {
        target.resizer = open_image(bs, BLK_PERM_CONSISTENT_READ |
                                    BLK_PERM_WRITE | BLK_PERM_RESIZE, errp);
    }
    if (!target.resizer) {
        fclose(file);
        return false;
    }

    target.child = (BdrvChild *)blk_root(target.resizer);
    ret = finish(&target, file);
    blk_unref(target.resizer);
    fclose(file);
    if (ret == -EBADMSG) {
        error_setg(errp, "its journal '%s' is damaged; start with -load-cp "
                   "STORE,disks=image", path);
    } else if (ret < 0) {
        error_setg_errno(errp, -ret, "it cannot be written");
    } else if (inode == mark->inode) {
        count_finished(path, le64_to_cpu(mark->drives));
    }
    return ret == 0;
}

bool cp_journal_finish(BlockBackend *blk, const char *name, Error **errp)
{
    ERRP_GUARD();
    BlockDriverState *bs = blk_bs(blk);
    Mark mark;

    if (bdrv_pread((BdrvChild *)blk_root(blk), 0, sizeof(mark), &mark, 0) < 0 ||
        memcmp(mark.magic, CP_MARK_MAGIC, sizeof(mark.magic))) {
        return true;
    }
    mark.path[sizeof(mark.path) - 1] = 0;
    bdrv_graph_rdlock_main_loop();
    bs = bdrv_skip_filters(bs);
    bdrv_graph_rdunlock_main_loop();
    if (!recover(bs, &mark, errp)) {
        error_prepend(errp, "The image of drive '%s' was caught in the middle "
                      "of a rollback, and ", name);
        return false;
    }
    info_report("The image of drive '%s' was caught in the middle of a "
                "rollback, and is whole again", name);
    return true;
}
