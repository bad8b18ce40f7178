/*
 * Setting the guest up, and doing what the host says
 *
 * SPDX-License-Identifier: MIT
 */

#include <fcntl.h>
#include <glob.h>
#include <net/if.h>
#include <sched.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/klog.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <syslog.h>
#include <time.h>
#include <unistd.h>
#include "measure.h"
#include "qemucp.h"

#define SET_CONSOLE_LEVEL 8

static void mount_at(const char *path, const char *type)
{
    mkdir(path, 0755);
    check(!mount(type, path, type, 0, NULL), path);
}

/* Their names sort in the order in which they need each other. */
static void load_modules(void)
{
    glob_t modules = {};

    glob("[0-9]*.ko", 0, NULL, &modules);
    for (size_t i = 0; i < modules.gl_pathc; i++) {
        const char *path = modules.gl_pathv[i];
        int fd = open(path, O_RDONLY);

        check(!syscall(SYS_finit_module, fd, "", 0), path);
        close(fd);
        unlink(path);
    }
    globfree(&modules);
}

static void bring_up_loopback(void)
{
    struct ifreq request = { .ifr_name = "lo", .ifr_flags = IFF_UP };
    int fd = socket(AF_INET, SOCK_DGRAM, 0);

    check(!ioctl(fd, SIOCSIFFLAGS, &request), "lo");
    close(fd);
}

static void set_up(void)
{
    static const char *const links[][2] = {
        { "/proc/self/fd", "/dev/fd" },
        { "fd/0", "/dev/stdin" },
        { "fd/1", "/dev/stdout" },
        { "fd/2", "/dev/stderr" },
    };
    struct sched_param priority = { .sched_priority = 1 };

    umask(0);
    mount_at("/dev", "devtmpfs");
    mount_at("/dev/shm", "tmpfs");
    mount_at("/proc", "proc");
    mount_at("/sys", "sysfs");
    load_modules();
    channel_open();
    check(!mount(NULL, "/", NULL, MS_REMOUNT, "size=95%,nr_inodes=0") &&
          !mkdir("/tmp", 01777) && !unlink("/init"), "/");
    for (size_t i = 0; i < sizeof(links) / sizeof(*links); i++) {
        check(!symlink(links[i][0], links[i][1]), links[i][1]);
    }
    bring_up_loopback();
    /* Linux says at this level where a program has crashed. */
    klogctl(SET_CONSOLE_LEVEL, NULL, LOG_INFO + 1);
    /* Nothing else must run between the program's end and our checkpoint. */
    check(!sched_setscheduler(0, SCHED_FIFO | SCHED_RESET_ON_FORK, &priority),
          "sched_setscheduler");
    check(qemucp_shared(NULL), "checkpoint-port");
}

static void set_time(const Message *message)
{
    struct timespec now = {};

    memcpy(&now.tv_sec, message->data, sizeof(now.tv_sec));
    check(!clock_settime(CLOCK_REALTIME, &now), "setting the time");
}

int main(void)
{
    static Message message;

    set_up();
    send_message(KIND_SYNC, "", 0);
    for (;;) {
        receive(&message);
        if (files_take(&message)) {
            continue;
        }
        switch (message.kind) {
        case KIND_SYNC:
            send_message(KIND_SYNC, "", 0);
            break;
        case KIND_WORDS:
            program_add_words(&message);
            break;
        case KIND_TIME:
            set_time(&message);
            break;
        case KIND_RUN:
            files_note_start();
            program_run(message.data);
            break;
        case KIND_COLLECT:
            files_send_written();
            break;
        }
    }
}
