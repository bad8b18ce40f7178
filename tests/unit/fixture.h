/*
 * A new store on a disk in memory, with a writer and the model
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef TESTS_UNIT_FIXTURE_H
#define TESTS_UNIT_FIXTURE_H

#include "qemu/module.h"
#include "disk.h"
#include "model.h"

typedef struct Fixture {
    Disk *disk;
    History *history;
    CpStore *store;
    CpWriter *writer;
} Fixture;

/* Opens the store and starts the writer, if they are not there. */
bool fixture_start(Fixture *f, Error **errp);
/* Ends both, as the end of a process does. */
void fixture_stop(Fixture *f);
void fixture_restart(Fixture *f);
Fixture fixture_new(void);
/* A stopped one, with copies of the disk and the model. */
Fixture fixture_clone(Fixture *f);
void fixture_clear(Fixture *f);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(Fixture, fixture_clear)

/* Starts from the newest checkpoint. */
Draft *fixture_draft(Fixture *f);
/* Commits such a draft after one draft_put_run(). */
Version *fixture_write(Fixture *f, uint64_t block, unsigned count,
                       uint32_t seed, Error **errp);
void fixture_prune(Fixture *f, int64_t id);

/* Sealed transactions, each of which builds on the one before */
#define CHAIN_MAX 12
typedef struct Chain {
    Fixture *f;
    unsigned length;
    Version versions[CHAIN_MAX];
    CpManifest *newest;
    CpCommit *commits[CHAIN_MAX]; /* NULL for one that could not be sealed */
} Chain;

Chain *chain_new(Fixture *f);
Draft *chain_draft(Chain *chain);
/* Seals such a draft after one draft_put_run(), unless a seal has failed. */
void chain_write(Chain *chain, uint64_t block, unsigned count, uint32_t seed);
/* Ends them, adds them to the history, and frees @chain.  How many failed? */
unsigned chain_end(Chain *chain);

/* A path for a store in a real folder, which goes with the test. */
char *folder_for_store(void);

#endif
