/*
 * Data that the clones of a checkpoint have in common, in sealed memfds
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sys/resource.h>
#include "qapi/error.h"
#include "qemu/memfd.h"
#include "qemu/units.h"
#include "common.h"

#define SEALS (F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)
/* A smaller blob is not worth a thread and three descriptors. */
#define LARGE_BLOB (1 * MiB)

char *cp_common_subject(const CpLoad *load)
{
    const CpManifest *m = load->manifest;

    /* Another store's checkpoint must not be able to pass for this one. */
    return g_strdup_printf("%s %" PRId64 " %u %" PRId64 " %s",
                           cp_store_identity(load->store), m->id, m->uid,
                           m->time_us, m->member ?: "");
}

bool cp_common_write(int fd, const void *data, size_t size, off_t offset,
                     Error **errp)
{
    for (size_t at = 0; at < size;) {
        ssize_t done = RETRY_ON_EINTR(pwrite(fd, data + at, size - at,
                                             offset + at));

        if (done < 0) {
            error_setg_errno(errp, errno, "the host has no memory for the "
                             "pages to share");
            return false;
        }
        at += done;
    }
    return true;
}

static int create(uint64_t size, Error **errp)
{
    struct rlimit limit;
    int fd;

    /* Going beyond this limit would end QEMU with SIGXFSZ. */
    getrlimit(RLIMIT_FSIZE, &limit);
    if (size > limit.rlim_cur) {
        error_setg(errp, "RAM is larger than a file may be (ulimit -f)");
        return -1;
    }
    fd = qemu_memfd_create("cp-template", size, false, 0, F_SEAL_SHRINK, errp);
    if (fd >= 0) {
        fchmod(fd, S_IRUSR);
    }
    return fd;
}

static bool seal(int fd, Error **errp)
{
    if (fcntl(fd, F_ADD_SEALS, SEALS) < 0) {
        error_setg_errno(errp, errno, "the host cannot seal the shared pages");
        return false;
    }
    return true;
}

static bool is_sound(int fd, uint64_t size)
{
    int seals = fcntl(fd, F_GET_SEALS);
    struct stat st;

    return seals >= 0 && (seals & SEALS) == SEALS && !fstat(fd, &st) &&
           st.st_size == size;
}

CpHandover *cp_common_get(const char *name, uint64_t size, CpCommonFill *fill,
                          void *opaque, Error **refusal, Error **errp)
{
    CpHandover *handover = cp_handover_join(name, refusal);
    int fd;

    if (!handover) {
        return NULL;
    }
    fd = cp_handover_file(handover);
    if (fd >= 0) {
        if (is_sound(fd, size)) {
            return handover;
        }
        error_setg(refusal, "another process offers pages that are not sealed");
    } else {
        fd = create(size, refusal);
        if (fd >= 0 && fill(opaque, fd, errp) && seal(fd, refusal)) {
            cp_handover_offer(handover, fd);
            return handover;
        }
        if (fd >= 0) {
            close(fd);
        }
    }
    cp_handover_leave(handover);
    return NULL;
}

/* Blobs */

typedef struct Blob {
    const CpLoad *load; /* only while it is filled */
    const char *name;
    CpHandover *handover;
    void *data;
    size_t size;
} Blob;

static bool fill_blob(void *opaque, int fd, Error **errp)
{
    Blob *b = opaque;
    g_autoptr(GBytes) data = cp_store_read_blob(
        b->load->store, b->load->manifest, b->name, b->size, errp);

    return data &&
           cp_common_write(fd, g_bytes_get_data(data, NULL), b->size, 0, errp);
}

static void blob_free(void *opaque)
{
    g_autofree Blob *b = opaque;

    munmap(b->data, b->size);
    cp_handover_leave(b->handover);
}

/* NULL if anything fails.  Reading it in the usual way then tells what. */
static GBytes *share_blob(const CpLoad *load, const char *name, size_t size)
{
    g_autofree char *subject = cp_common_subject(load);
    g_autofree char *full_name = g_strconcat(subject, "\n", name, NULL);
    Blob b = { .load = load, .name = name, .size = size };

    b.handover = cp_common_get(full_name, size, fill_blob, &b, NULL, NULL);
    if (!b.handover) {
        return NULL;
    }
    b.data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE,
                  cp_handover_file(b.handover), 0);
    if (b.data == MAP_FAILED) {
        cp_handover_leave(b.handover);
        return NULL;
    }
    return g_bytes_new_with_free_func(b.data, size, blob_free,
                                      g_memdup2(&b, sizeof(b)));
}

GBytes *cp_common_blob(const CpLoad *load, const char *name, size_t limit,
                       Error **errp)
{
    const CpMapRoot *root = cp_manifest_map(load->manifest, name, NULL);
    /* If RAM cannot be shared, the cause would hold up each blob again. */
    bool share = load->opts->share_ram && !load->info->not_shared && root &&
                 root->size >= LARGE_BLOB && root->size <= limit;

    return (share ? share_blob(load, name, root->size) : NULL) ?:
           cp_store_read_blob(load->store, load->manifest, name, limit, errp);
}
