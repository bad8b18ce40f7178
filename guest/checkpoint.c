/*
 * Checkpoints, rollbacks, and the callbacks around them
 *
 * SPDX-License-Identifier: MIT
 */

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include "device.h"

typedef struct Callbacks {
    qemucp_callback *before, *after, *restored;
    void *arg;
} Callbacks;

/* Held through a checkpoint, so that the stack is the same before and after. */
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static Callbacks *stack;
static size_t depth;

static void reset_mutex(void)
{
    mutex = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
}

static void __attribute__((constructor)) init(void)
{
    pthread_atfork(NULL, NULL, reset_mutex);
}

static int ask(uint64_t command, const char *label)
{
    uint64_t words[CP_PORT_LABEL_SIZE / sizeof(uint64_t)] = {};
    size_t len = label ? strlen(label) : 0;
    int ret;

    if (label && (!len || len >= sizeof(words))) {
        errno = EINVAL;
        return -1;
    }
    memcpy(words, label ?: "", len);
    if (qemucp_port_lock() < 0) {
        return -1;
    }
    for (size_t at = 0; at <= len; at += sizeof(*words)) {
        qemucp_port_write(CP_PORT_LABEL + at, words[at / sizeof(*words)]);
    }
    ret = qemucp_port_command(command);
    qemucp_port_unlock();
    return ret;
}

static void call(qemucp_callback *fn, void *arg)
{
    if (fn) {
        fn(arg);
    }
}

int qemucp_checkpoint(const char *label)
{
    int ret, error;

    pthread_mutex_lock(&mutex);
    for (size_t i = depth; i-- > 0;) {
        call(stack[i].before, stack[i].arg);
    }
    ret = ask(CP_PORT_CHECKPOINT, label);
    error = errno;
    for (size_t i = 0; i < depth; i++) {
        call(ret == 1 ? stack[i].restored : stack[i].after, stack[i].arg);
    }
    pthread_mutex_unlock(&mutex);
    errno = error;
    return ret;
}

int qemucp_rollback(const char *label)
{
    return ask(CP_PORT_ROLLBACK, label);
}

int qemucp_push_callbacks(qemucp_callback *before, qemucp_callback *after,
                          qemucp_callback *restored, void *arg)
{
    Callbacks *grown;

    pthread_mutex_lock(&mutex);
    grown = reallocarray(stack, depth + 1, sizeof(*stack));
    if (grown) {
        stack = grown;
        stack[depth++] = (Callbacks) { before, after, restored, arg };
    }
    pthread_mutex_unlock(&mutex);
    return grown ? 0 : -1;
}

int qemucp_pop_callbacks(void)
{
    int ret = 0;

    pthread_mutex_lock(&mutex);
    if (depth) {
        depth--;
    } else {
        errno = ENOENT;
        ret = -1;
    }
    pthread_mutex_unlock(&mutex);
    return ret;
}
