/*
 * Opening the backing images that a store names; also part of qemu-cp
 *
 * A store may be someone else's, and so may an image that came with it.  Who
 * owns its files says nothing, since unpacking or copying makes them ours.  Nor
 * does a stamp, which anyone who can stat the image can compute.
 *
 * So QEMU signs what it says of an image that it has open, with a key that only
 * its user can read.  A description with a right proof is the user's "own".  Of
 * any other, neither the path nor the stamp may be relied on.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_FORMAT_BACKING_H
#define CP_FORMAT_BACKING_H

#include "cp/checkpoint/store/maintenance.h"
#include "qapi/qapi-types-checkpoint-machine.h"
#include "qemu/coroutine.h"

/* Digests are in hexadecimal, and the caller frees them. */
char *cp_digest_text(const char *text);
/* Of what a guest reads from @reader, which has @backing's name and size. */
char * coroutine_fn cp_co_digest(BlockBackend *reader, const CpBacking *backing,
                                 CpProgressFunc *progress, Error **errp);
/* Run @fn in a coroutine of its own, and wait for it. */
void no_coroutine_fn cp_run_in_coroutine(CoroutineEntry *fn, void *opaque);

/* The file or folder @name among those that we keep for this user. */
char *cp_user_state_path(const char *name);

/* The proof for @backing.  NULL if it has no path, or there is no key. */
char *cp_backing_vouch(const CpBacking *backing);
/* Is its proof right, and has no other user's file come to be at its path? */
bool cp_backing_is_own(const CpBacking *backing);

/*
 * Open the file @path and its backing chain read-only, as what @wanted
 * describes.  The caller has yet to compare the digest.  @path must be in a
 * folder that the user named, or else be the path of an own or raw @wanted.
 *
 * Only plain files are opened, in a format that is never probed for and that
 * names no other file than a backing image.  Unless @wanted is own, that one is
 * looked for only beside @path.
 *
 * @secret_id, or NULL, is for encrypted images.  @paths, or NULL, gets the name
 * of each file that this comes to, also if it then fails.
 */
BlockDriverState *cp_backing_open(const CpBacking *wanted, const char *path,
                                  const char *secret_id, GPtrArray *paths,
                                  Error **errp);

#endif
