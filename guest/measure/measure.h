/*
 * The first and only program in the guest of qemu-lab measure
 *
 * It talks to the host through a virtio port, in messages of a kind, a size
 * and that many bytes.  lab/qemu_lab/measure/channel.py is the other end.
 *
 * SPDX-License-Identifier: MIT
 */

#ifndef QEMUCP_MEASURE_H
#define QEMUCP_MEASURE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MESSAGE_MAX 65536

enum {
    /* Either way */
    KIND_FILE = 'F', /* an Entry */
    KIND_CONTENTS = 'C', /* more of that file */
    KIND_SYNC = '?', /* the guest answers with the same once it is idle */

    /* From the host */
    KIND_BATCH = 'B', /* a uint32_t; see channel.c */
    KIND_FOLDER = 'D', /* an Entry */
    KIND_LINK = 'L', /* a path, a zero byte, and the target */
    KIND_WORDS = 'W', /* more of the words of the command; see program.c */
    KIND_TIME = 'T', /* an int64_t of seconds */
    KIND_RUN = 'R', /* the path of standard input, or nothing for KIND_INPUT */
    KIND_INPUT = 'I', /* more of it, or nothing at its end */
    KIND_COLLECT = 'G', /* send the files that the program has written */

    /* From the guest */
    KIND_STDOUT = '1',
    KIND_STDERR = '2',
    KIND_EXIT = 'X', /* an int32_t from wait() */
    KIND_ERROR = '!', /* text; nothing follows */
};

typedef struct Message {
    uint32_t kind;
    uint32_t size;
    /* With a zero byte added */
    char data[MESSAGE_MAX + 1] __attribute__((aligned(8)));
} Message;

typedef struct Entry {
    int64_t modified_ns;
    uint64_t mode;
    char path[];
} Entry;

/* channel.c */

extern int channel;

void channel_open(void);
void receive(Message *message);
void send_message(int kind, const void *data, size_t size);
/* Unless @ok, tell the host @what has failed, with errno, and stop. */
void check(bool ok, const char *what);

/* files.c */

/* Act on a message about files; false if it is another. */
bool files_take(const Message *message);
void files_note_start(void);
void files_send_written(void);

/* program.c */

void program_add_words(const Message *message);
void program_run(const char *input_path);

#endif
