/*
 * The template: a checkpoint's RAM in a sealed memfd, which its clones share
 *
 * The blocks lie in it one after the other, and pages of zeros are holes.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sys/resource.h>
#include "qapi/error.h"
#include "qemu/memfd.h"
#include "handover.h"
#include "load.h"

#define SEALS (F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)

char *cp_template_subject(const CpLoad *load)
{
    const CpManifest *m = load->manifest;

    /* Another store's checkpoint must not be able to pass for this one. */
    return g_strdup_printf("%s %" PRId64 " %u %" PRId64 " %s",
                           cp_store_identity(load->store), m->id, m->uid,
                           m->time_us, m->member ?: "");
}

/* Gives each block its place.  Templates of one name have the same bytes. */
static void lay_out(RamLoad *rl)
{
    g_autofree char *subject = cp_template_subject(rl->load);
    g_autoptr(GString) text = g_string_new(subject);
    g_autofree char *digest = NULL;

    FOR_EACH_BLOCK(block, rl) {
        if (block->shared) {
            g_string_append_printf(text, "\n%s %" PRIu64 " %" PRIu64,
                                   block->ram->map_name, block->root.size,
                                   block->root.ref);
            block->template_offset = rl->template_size;
            rl->template_size += block->root.size;
        }
    }
    digest = g_compute_checksum_for_string(G_CHECKSUM_SHA256, text->str, -1);
    rl->template_name = g_strconcat("qemu-cp/", digest, NULL);
}

static bool write_pages(int fd, const uint8_t *data, size_t size, off_t offset,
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

bool cp_template_fill(Loader *loader, Block *block, CpMap *map, uint64_t page,
                      uint64_t end, uint8_t *buf)
{
    for (size_t count; page < end; page += count) {
        CpRef refs[BATCH_PAGES];

        count = MIN(BATCH_PAGES, end - page);
        if (!cp_map_refs(map, page, count, refs, &loader->err) ||
            !cp_store_read_sparse(loader->rl->load->store, refs, count, buf,
                                  &loader->err)) {
            return false;
        }
        for (size_t at = 0, to; at < count; at = to + 1) {
            for (to = at; to < count && refs[to] != CP_REF_ZERO; to++) {
                continue;
            }
            if (!write_pages(loader->rl->template_fd, buf + at * CP_BLOCK_SIZE,
                             (to - at) * CP_BLOCK_SIZE, block->template_offset +
                             (page + at) * CP_BLOCK_SIZE, &loader->err)) {
                return false;
            }
        }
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

static bool fill_and_seal(RamLoad *rl, Error **errp)
{
    FOR_EACH_BLOCK(block, rl) {
        block->method = block->shared ? METHOD_TEMPLATE : METHOD_NONE;
    }
    if (!cp_ram_write_blocks(rl, errp)) {
        return false;
    }
    if (fcntl(rl->template_fd, F_ADD_SEALS, SEALS) < 0) {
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

CpHandover *cp_template_get(RamLoad *rl, Error **refusal, Error **errp)
{
    CpHandover *handover;

    lay_out(rl);
    handover = cp_room_for(0, 1, refusal)
               ? cp_handover_join(rl->template_name, refusal) : NULL;
    if (!handover) {
        return NULL;
    }
    rl->template_fd = cp_handover_file(handover);
    if (rl->template_fd >= 0) {
        if (is_sound(rl->template_fd, rl->template_size)) {
            return handover;
        }
        error_setg(refusal, "another process offers pages that are not sealed");
    } else {
        rl->template_fd = create(rl->template_size, refusal);
        if (rl->template_fd >= 0 && fill_and_seal(rl, errp)) {
            cp_handover_offer(handover, rl->template_fd);
            return handover;
        }
        if (rl->template_fd >= 0) {
            close(rl->template_fd);
        }
    }
    cp_handover_leave(handover);
    return NULL;
}
