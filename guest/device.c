/*
 * Finding the port through sysfs, and talking to it
 *
 * SPDX-License-Identifier: MIT
 */

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
#include "device.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

/* Set once, under @mutex */
static int folder = -1, registers_fd = -1;
/* Each access reaches the device, so they are volatile. */
static volatile uint64_t *_Atomic registers;
static void *shared;

static long read_number(int dir, const char *name)
{
    int fd = openat(dir, name, O_RDONLY | O_CLOEXEC);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "r");
    long value = -1;

    if (file) {
        if (fscanf(file, "%li", &value) != 1) {
            value = -1;
        }
        fclose(file);
    }
    return value;
}

static int find_folder(void)
{
    glob_t devices = {};
    int found = -1;

    glob("/sys/bus/pci/devices/*", 0, NULL, &devices);
    for (size_t i = 0; found < 0 && i < devices.gl_pathc; i++) {
        found = open(devices.gl_pathv[i], O_DIRECTORY | O_CLOEXEC);
        if (found >= 0 && (read_number(found, "vendor") != CP_PORT_VENDOR ||
                           read_number(found, "device") != CP_PORT_DEVICE)) {
            close(found);
            found = -1;
        }
    }
    globfree(&devices);
    errno = ENODEV;
    return found;
}

/* Enable the PCI device, which has no driver that would do so. */
static int enable(void)
{
    int fd, ret;

    if (read_number(folder, "enable") > 0) {
        return 0;
    }
    fd = openat(folder, "enable", O_WRONLY | O_CLOEXEC);
    if (fd < 0) {
        return -1;
    }
    ret = write(fd, "1", 1);
    close(fd);
    return ret;
}

static void *map(int fd, size_t size)
{
    void *at = fd < 0 ? MAP_FAILED : mmap(NULL, size, PROT_READ | PROT_WRITE,
                                          MAP_SHARED, fd, 0);

    return at == MAP_FAILED ? NULL : at;
}

static void reset_mutex(void)
{
    pthread_mutex_init(&mutex, NULL);
}

static int connect_locked(void)
{
    if (registers) {
        return 0;
    }
    folder = folder < 0 ? find_folder() : folder;
    if (folder < 0 || enable() < 0) {
        return -1;
    }
    if (registers_fd < 0) {
        registers_fd = openat(folder, "resource0", O_RDWR | O_CLOEXEC);
    }
    registers = map(registers_fd, CP_PORT_SIZE);
    if (registers) {
        pthread_atfork(NULL, NULL, reset_mutex);
    }
    return registers ? 0 : -1;
}

static int lock_file(short type)
{
    struct flock lock = { .l_type = type };

    return TEMP_FAILURE_RETRY(fcntl(registers_fd, F_SETLKW, &lock));
}

int qemucp_port_lock(void)
{
    pthread_mutex_lock(&mutex);
    if (connect_locked() < 0 || lock_file(F_WRLCK) < 0) {
        pthread_mutex_unlock(&mutex);
        return -1;
    }
    return 0;
}

void qemucp_port_unlock(void)
{
    lock_file(F_UNLCK);
    pthread_mutex_unlock(&mutex);
}

void qemucp_port_write(unsigned int offset, uint64_t value)
{
    registers[offset / sizeof(*registers)] = value;
}

static uint64_t port_read(unsigned int offset)
{
    return registers[offset / sizeof(*registers)];
}

int qemucp_port_command(uint64_t command)
{
    static const int errors[] = {
        [CP_PORT_OFF] = ENOTCONN,
        [CP_PORT_INVALID] = EINVAL,
        [CP_PORT_NOT_FOUND] = ENOENT,
        [CP_PORT_NOT_RAM] = EFAULT,
        [CP_PORT_TOO_MANY] = ENOSPC,
    };
    uint64_t status;

    /* Barriers, since the command may save or replace any memory. */
    __sync_synchronize();
    qemucp_port_write(CP_PORT_COMMAND, command);
    do {
        status = port_read(CP_PORT_STATUS);
    } while (status == CP_PORT_BUSY);
    __sync_synchronize();

    if (status <= CP_PORT_RESUMED) {
        return status;
    }
    errno = status < sizeof(errors) / sizeof(*errors) ? errors[status] : EIO;
    return -1;
}

/* A single write needs no lock, so a heartbeat never waits for a checkpoint. */
int qemucp_heartbeat(unsigned int timeout_ms)
{
    if (!registers) {
        if (qemucp_port_lock() < 0) {
            return -1;
        }
        qemucp_port_unlock();
    }
    qemucp_port_write(CP_PORT_HEARTBEAT, timeout_ms);
    return 0;
}

void *qemucp_shared(size_t *len)
{
    size_t size;

    if (qemucp_port_lock() < 0) {
        return NULL;
    }
    size = port_read(CP_PORT_SHARED_SIZE);
    if (!size) {
        errno = ENXIO;
    } else if (!shared) {
        int fd = openat(folder, "resource2", O_RDWR | O_CLOEXEC);

        shared = map(fd, size);
        if (fd >= 0) {
            close(fd);
        }
    }
    qemucp_port_unlock();
    if (shared && len) {
        *len = size;
    }
    return shared;
}
