/*
 * Changing images so that a crash cannot leave them half changed
 *
 * The changes go to a journal first.  Then a mark replaces each image's first
 * sector, the changes are made, and the real sector comes last.  So an image is
 * either whole or marked, whatever its format and wherever it is copied to.  A
 * marked one does not boot, and its mark says how to finish it.
 *
 * Functions need the BQL.  The strings that a journal is given must outlast it.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_BLOCK_JOURNAL_H
#define CP_BLOCK_JOURNAL_H

#include "cp/checkpoint/format/backing.h"

#define CP_MARK_MAGIC "qemu-cp: unfinished rollback 1\n"

typedef struct CpJournal CpJournal;

/* Its file goes beside the first image, or else into @folder, if not NULL. */
CpJournal *cp_journal_new(const char *folder);
/* This removes the file, unless a marked image still needs it. */
void cp_journal_free(CpJournal *journal);

/*
 * Begin the changes to the drive @blk, which is to have @size bytes and the
 * block @head at its start.  The drive must stay drained from here on.
 */
bool cp_journal_begin(CpJournal *journal, const char *name, BlockBackend *blk,
                      int64_t size, const void *head, Error **errp);
/* Add a change after the first block.  @data is NULL for zeros. */
bool cp_journal_add(CpJournal *journal, int64_t offset, int64_t bytes,
                    const void *data, Error **errp);
/* Make the journal durable.  No image has been touched so far. */
bool cp_journal_close(CpJournal *journal, Error **errp);
bool cp_journal_apply(CpJournal *journal, Error **errp);

/* Fails after cp_journal_apply() has: the VM may then not run or be saved. */
bool cp_journal_check(Error **errp);
/* End that state: a load has made the images whole, or moved off them. */
void cp_journal_forget(bool images_whole);

/* If the drive @name is marked, finish its rollback or fail. */
bool cp_journal_finish(BlockBackend *blk, const char *name, Error **errp);

/* Make the name of the file @path durable.  Sets errno if it cannot. */
bool cp_sync_name(const char *path);

#endif
