/*
 * Copying many scattered pages
 *
 * One thread at a time may use a CpCopier.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_COPIER_H
#define CHECKPOINT_COPIER_H

#define CP_COPIER_THREADS 8

typedef struct CpCopier CpCopier;

typedef struct CpPageCopy {
    void *to;
    const void *from;
} CpPageCopy;

CpCopier *cp_copier_new(void);
void cp_copier_free(CpCopier *copier);
/* Uses up to @threads threads, the caller's included. */
void cp_copier_run(CpCopier *copier, const CpPageCopy *copies, size_t count,
                   int threads);

#endif
