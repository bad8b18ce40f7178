/*
 * Taking the program's files in, and giving back those that it has written
 *
 * SPDX-License-Identifier: MIT
 */

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include "measure.h"

#define NS 1000000000
#define OPEN_FOLDERS 64
/* Longer than a tick, since files are stamped with the time of the last. */
#define SETTLE_MS 20

/* The file being received */
static int file = -1;
static Message announced;

static int64_t start_ns;

static void finish_file(void)
{
    const Entry *entry = (const Entry *)announced.data;
    struct timespec time = { entry->modified_ns / NS, entry->modified_ns % NS };

    if (file >= 0) {
        check(!futimens(file, (struct timespec[]) { time, time }) &&
              !close(file), entry->path);
        file = -1;
    }
}

static void add_contents(const char *data, size_t size)
{
    while (size) {
        ssize_t done = write(file, data, size);

        check(done > 0, ((const Entry *)announced.data)->path);
        data += done;
        size -= done;
    }
}

bool files_take(const Message *message)
{
    const Entry *entry = (const Entry *)message->data;
    const char *text = message->data;

    if (message->kind == KIND_CONTENTS) {
        add_contents(message->data, message->size);
        return true;
    }
    if (message->kind != KIND_SYNC) {
        finish_file();
    }
    switch (message->kind) {
    case KIND_FILE:
        announced = *message;
        file = open(entry->path, O_WRONLY | O_CREAT | O_EXCL, entry->mode);
        check(file >= 0, entry->path);
        return true;
    case KIND_FOLDER:
        check(!mkdir(entry->path, entry->mode) || errno == EEXIST, entry->path);
        return true;
    case KIND_LINK:
        /* The host may have a link where we have an empty folder. */
        rmdir(text);
        check(!symlink(text + strlen(text) + 1, text), text);
        return true;
    default:
        return false;
    }
}

static int64_t to_ns(struct timespec time)
{
    return time.tv_sec * NS + time.tv_nsec;
}

void files_note_start(void)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    start_ns = to_ns(now);
    poll(NULL, 0, SETTLE_MS);
}

static int send_if_written(const char *path, const struct stat *status,
                           int type, struct FTW *unused)
{
    static char data[MESSAGE_MAX] __attribute__((aligned(8)));
    Entry *entry = (Entry *)data;
    ssize_t size;
    int fd;

    if (!S_ISREG(status->st_mode) || to_ns(status->st_ctim) <= start_ns) {
        return 0;
    }
    fd = open(path, O_RDONLY);
    check(fd >= 0, path);
    entry->modified_ns = to_ns(status->st_mtim);
    entry->mode = status->st_mode;
    size = stpcpy(entry->path, path) - data;
    send_message(KIND_FILE, data, size);
    while ((size = read(fd, data, sizeof(data))) > 0) {
        send_message(KIND_CONTENTS, data, size);
    }
    check(!size && !close(fd), path);
    return 0;
}

void files_send_written(void)
{
    check(!nftw("/", send_if_written, OPEN_FOLDERS, FTW_PHYS | FTW_MOUNT),
          "looking for the program's files");
}
