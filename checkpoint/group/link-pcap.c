/*
 * Writing the frames that a guest sends to a pcap file
 *
 * The ends of a link on one host share the file.  Each appends a frame with one
 * write, and before it passes the frame on, so the file has every frame once
 * and no answer before its question.  The times are the host's, because each
 * guest's clock leaves out its own pauses.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "internal.h"

#define PCAP_MAGIC 0xa1b2c3d4
#define PCAP_SNAPLEN 262144
#define PCAP_ETHERNET 1

QEMU_BUILD_BUG_ON(NET_BUFSIZE > PCAP_SNAPLEN);

struct CpPcap {
    char *path;
    int fd; /* -1 after a write has failed */
};

/* Ends that start at the same time only write the same header twice. */
static bool prepare(int fd, const char *path, Error **errp)
{
    const uint32_t header[] = {
        cpu_to_le32(PCAP_MAGIC), cpu_to_le32(2 | 4 << 16) /* version 2.4 */,
        0, 0, cpu_to_le32(PCAP_SNAPLEN), cpu_to_le32(PCAP_ETHERNET),
    };
    uint8_t found[sizeof(header)];
    struct stat st;
    ssize_t size;

    if (fstat(fd, &st) || !S_ISREG(st.st_mode)) {
        error_setg(errp, "The pcap '%s' is not a regular file", path);
        return false;
    }
    size = pread(fd, found, sizeof(found), 0);
    if (size > 0 && memcmp(found, header, size)) {
        error_setg(errp, "'%s' exists, and is not a link's pcap file", path);
        return false;
    }
    if (size < 0 ||
        qemu_write_full(fd, header, sizeof(header)) != sizeof(header) ||
        fcntl(fd, F_SETFL, O_APPEND)) {
        error_setg_errno(errp, errno, "Cannot write to '%s'", path);
        return false;
    }
    return true;
}

CpPcap *cp_pcap_open(const char *path, Error **errp)
{
    int fd = qemu_create(path, O_RDWR | O_NONBLOCK, 0600, errp);
    CpPcap *pcap;

    if (fd < 0) {
        return NULL;
    }
    /* A file that outgrows "ulimit -f" must not cost the guest its life. */
    signal(SIGXFSZ, SIG_IGN);
    if (!prepare(fd, path, errp)) {
        qemu_close(fd);
        return NULL;
    }
    pcap = g_new(CpPcap, 1);
    *pcap = (CpPcap) { .path = g_strdup(path), .fd = fd };
    return pcap;
}

void cp_pcap_close(CpPcap *pcap)
{
    if (pcap->fd >= 0) {
        qemu_close(pcap->fd);
    }
    g_free(pcap->path);
    g_free(pcap);
}

/* Readers stop at half a frame, and would miss what other ends add after it. */
static bool take_back(int fd, size_t size)
{
    off_t end = lseek(fd, 0, SEEK_CUR);

    return end == lseek(fd, 0, SEEK_END) && !ftruncate(fd, end - size);
}

void cp_pcap_write(CpPcap *pcap, const void *frame, size_t size)
{
    int64_t now = g_get_real_time();
    uint32_t head[] = {
        cpu_to_le32(now / G_USEC_PER_SEC), cpu_to_le32(now % G_USEC_PER_SEC),
        cpu_to_le32(size), cpu_to_le32(size),
    };
    struct iovec iov[] = { { head, sizeof(head) }, { (void *)frame, size } };
    ssize_t written;

    if (pcap->fd < 0) {
        return;
    }
    written = RETRY_ON_EINTR(writev(pcap->fd, iov, ARRAY_SIZE(iov)));
    if (written == sizeof(head) + size) {
        return;
    }
    warn_report("Cannot write to '%s': %s; it lacks all that this VM sends "
                "from now on", pcap->path,
                written < 0 ? strerror(errno) : "There is no more room");
    if (written > 0 && !take_back(pcap->fd, written)) {
        warn_report("'%s' is damaged from here on", pcap->path);
    }
    qemu_close(pcap->fd);
    pcap->fd = -1;
}
