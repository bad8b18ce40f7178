/*
 * The files that qemu-cp export writes
 *
 * Each is written under another name, and gets its own only when it is whole
 * and synced.  An error or a signal that ends the program removes it.  It is
 * private, unless it replaces a file of the user's that was not.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef TOOLS_OUTFILE_H
#define TOOLS_OUTFILE_H

typedef struct OutFile {
    const char *name; /* as the user gave it */
    char *path; /* absolute, with links followed */
    char *temp;
    int fd;

    /* Writes go to this, if it is set, instead of @fd. */
    BlockBackend *image;

    /* Private: writes that follow one another, yet to be made */
    GByteArray *batch;
    uint64_t batch_offset;
} OutFile;

/* This only finds its path; nothing is written until it is created. */
OutFile *outfile_new(const char *name, Error **errp);
bool outfile_create(OutFile *out, Error **errp);
void outfile_free(OutFile *out);

/* What is never written is a hole. */
bool outfile_write(OutFile *out, uint64_t offset, const void *data, size_t size,
                   Error **errp);
bool outfile_set_size(OutFile *out, uint64_t size, Error **errp);

/* Flush and sync it; then put it in its place. */
bool outfile_finish(OutFile *out, Error **errp);
bool outfile_commit(OutFile *out, Error **errp);

#endif
