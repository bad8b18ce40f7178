/*
 * Running the program between two checkpoints, and passing its streams on
 *
 * SPDX-License-Identifier: MIT
 */

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#include "measure.h"
#include "qemucp.h"

#define CANNOT_RUN 127
#define STREAMS 3

/*
 * Each ends with a zero byte: the folder, the program's path, the number of
 * arguments, the arguments, and the environment.
 */
static char *words;
static size_t words_size;

/* Our ends of the program's streams, or -1 */
static int streams[STREAMS];
static Message input;
static size_t input_passed;

void program_add_words(const Message *message)
{
    words = realloc(words, words_size + message->size);
    check(words, "reading the arguments");
    memcpy(words + words_size, message->data, message->size);
    words_size += message->size;
}

static void become_program(const int *theirs)
{
    char **list = calloc(words_size + 2, sizeof(*list)), **next = list;
    char *path = words + strlen(words) + 1, *count = path + strlen(path) + 1;
    int arguments = atoi(count);
    sigset_t none;

    for (char *word = count + strlen(count) + 1;
         list && word < words + words_size; word += strlen(word) + 1) {
        next += next - list == arguments;
        *next++ = word;
    }
    for (int fd = 0; fd < STREAMS; fd++) {
        dup2(theirs[fd], fd);
    }
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    umask(022);
    setsid();
    if (list && !chdir(words) && !qemucp_mark()) {
        execve(path, list, list + arguments + 1);
    }
    perror(path);
    _exit(CANNOT_RUN);
}

static pid_t start(const char *input_path)
{
    int theirs[STREAMS];
    pid_t pid;

    for (int fd = 0; fd < STREAMS; fd++) {
        int ends[2] = { -1, -1 };

        if (!fd && *input_path) {
            ends[0] = open(input_path, O_RDONLY | O_CLOEXEC);
            check(ends[0] >= 0, input_path);
        } else {
            check(!pipe2(ends, O_CLOEXEC), "making a pipe");
        }
        theirs[fd] = ends[fd > 0];
        streams[fd] = ends[!fd];
        fcntl(streams[fd], F_SETFL, O_NONBLOCK);
    }
    check(qemucp_checkpoint("program-start") >= 0, "taking a checkpoint");
    pid = fork();
    check(pid >= 0, "starting the program");
    if (!pid) {
        become_program(theirs);
    }
    for (int fd = 0; fd < STREAMS; fd++) {
        close(theirs[fd]);
    }
    return pid;
}

static void end_stream(int fd)
{
    close(streams[fd]);
    streams[fd] = -1;
}

static bool pass_output(int fd)
{
    static char data[MESSAGE_MAX];
    ssize_t size = read(streams[fd], data, sizeof(data));

    if (size > 0) {
        send_message(fd == 1 ? KIND_STDOUT : KIND_STDERR, data, size);
    } else if (!size) {
        end_stream(fd);
    }
    return size > 0;
}

static void pass_input(void)
{
    ssize_t done;

    if (input_passed == input.size) {
        receive(&input);
        input_passed = 0;
    }
    done = write(streams[0], input.data + input_passed,
                 input.size - input_passed);
    if (!input.size || (done < 0 && errno != EAGAIN)) {
        end_stream(0);
    }
    input_passed += done > 0 ? done : 0;
}

static bool has_ended(pid_t program, int signals, int *status)
{
    struct signalfd_siginfo info;
    pid_t pid;

    check(read(signals, &info, sizeof(info)) > 0, "waiting for the program");
    do {
        pid = waitpid(-1, status, WNOHANG);
    } while (pid > 0 && pid != program);
    return pid == program;
}

static int wait_for(pid_t program, int signals)
{
    for (;;) {
        bool pending = input_passed < input.size;
        struct pollfd fds[STREAMS + 1] = {
            { pending || streams[0] < 0 ? streams[0] : channel,
              pending ? POLLOUT : POLLIN },
            { streams[1], POLLIN }, { streams[2], POLLIN }, { signals, POLLIN },
        };
        int status;

        poll(fds, STREAMS + 1, -1);
        if (fds[STREAMS].revents && has_ended(program, signals, &status)) {
            return status;
        }
        if (fds[0].revents) {
            pass_input();
        }
        for (int fd = 1; fd < STREAMS; fd++) {
            if (fds[fd].revents) {
                pass_output(fd);
            }
        }
    }
}

/* Each has to run to end, which shows a simulation their address spaces. */
static void end_background(void)
{
    pid_t pid;

    do {
        pid = waitpid(-1, NULL, WNOHANG);
    } while (pid > 0);
    if (pid < 0) {
        return;
    }
    do {
        kill(-1, SIGKILL);
    } while (wait(NULL) > 0);
    check(qemucp_checkpoint("background-ended") >= 0, "taking a checkpoint");
}

void program_run(const char *input_path)
{
    sigset_t blocked;
    int32_t status;
    int signals;

    sigemptyset(&blocked);
    sigaddset(&blocked, SIGCHLD);
    signals = signalfd(-1, &blocked, SFD_CLOEXEC);
    check(signals >= 0, "signalfd");
    sigaddset(&blocked, SIGPIPE);
    sigprocmask(SIG_BLOCK, &blocked, NULL);

    status = wait_for(start(input_path), signals);
    check(qemucp_checkpoint("program-exit") >= 0, "taking a checkpoint");
    end_background();
    for (int fd = 1; fd < STREAMS; fd++) {
        while (pass_output(fd)) {
            /* Until the pipe is empty. */
        }
    }
    send_message(KIND_EXIT, &status, sizeof(status));
}
