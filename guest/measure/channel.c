/*
 * Messages to and from the host
 *
 * The port carries a few MB a second.  So files come in batches of messages in
 * the buffer that checkpoint-port shares, which are announced by their size.
 * No recording has that buffer, so it is only used before one begins.
 *
 * SPDX-License-Identifier: MIT
 */

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include "measure.h"
#include "qemucp.h"

#define HEADER_SIZE offsetof(Message, data)
#define RETRY_MS 10

int channel = -1;

static const char *batch;
static uint32_t batch_left;

void channel_open(void)
{
    /* The driver adds the port some time after it has loaded. */
    while (channel < 0) {
        glob_t ports = {};

        if (!glob("/dev/vport*", 0, NULL, &ports)) {
            channel = open(ports.gl_pathv[0], O_RDWR | O_CLOEXEC);
        }
        globfree(&ports);
        poll(NULL, 0, RETRY_MS);
    }
}

static void read_all(void *buffer, size_t size)
{
    if (batch_left) {
        memcpy(buffer, batch, size);
        batch += size;
        batch_left -= size;
        return;
    }
    while (size) {
        ssize_t done = read(channel, buffer, size);

        check(done >= 0, "reading from the host");
        buffer += done;
        size -= done;
    }
}

void receive(Message *message)
{
    read_all(message, HEADER_SIZE);
    errno = EMSGSIZE;
    check(message->size <= MESSAGE_MAX, "reading from the host");
    read_all(message->data, message->size);
    message->data[message->size] = 0;
    if (message->kind == KIND_BATCH) {
        batch = qemucp_shared(NULL);
        check(batch, "the shared buffer");
        memcpy(&batch_left, message->data, sizeof(batch_left));
        receive(message);
    }
}

void send_message(int kind, const void *data, size_t size)
{
    static Message message;

    message.kind = kind;
    message.size = size;
    memcpy(message.data, data, size);
    for (size_t at = 0; at < HEADER_SIZE + size;) {
        ssize_t done = write(channel, (char *)&message + at,
                             HEADER_SIZE + size - at);

        if (done < 0) {
            perror("writing to the host");
            exit(1);
        }
        at += done;
    }
}

void check(bool ok, const char *what)
{
    static char text[MESSAGE_MAX];

    if (ok) {
        return;
    }
    snprintf(text, sizeof(text), "%s: %s", what, strerror(errno));
    fprintf(stderr, "%s\n", text);
    send_message(KIND_ERROR, text, strlen(text));
    for (;;) {
        pause();
    }
}
