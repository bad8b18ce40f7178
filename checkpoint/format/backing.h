/*
 * Finding and recognizing the backing images that a store names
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
#include "system/block-backend.h"
#include "format.h"

G_DEFINE_AUTOPTR_CLEANUP_FUNC(BlockDriverState, bdrv_unref)
G_DEFINE_AUTOPTR_CLEANUP_FUNC(BlockBackend, blk_unref)

/* Digests are in hexadecimal, and the caller frees them. */
char *cp_digest_text(const char *text);
/* Of what a guest reads from @reader, which has @backing's name and size. */
char *coroutine_mixed_fn
cp_digest_image(BlockBackend *reader, const CpBacking *backing,
                CpProgressFunc *progress, Error **errp);
/* Of the inodes, sizes and times of @bs's files, without reading them. */
char *cp_stamp_image(BlockDriverState *bs);

/* The path of @name in our folder under the user's XDG_STATE_HOME. */
char *cp_user_state_path(const char *name);

/* The proof for @backing.  NULL if it has no path, or there is no key. */
char *cp_backing_sign(const CpBacking *backing);
/* Is its proof right, and has no other user's file come to be at its path? */
bool cp_backing_is_own(const CpBacking *backing);

/* Where @wanted would be in @dir, a folder that the user named. */
char *cp_backing_path_in(const CpBacking *wanted, const char *dir);
/* May the path that the store gives for @wanted be opened? */
bool cp_backing_path_is_trusted(const CpBacking *wanted);
/* The paths to try: in @dir, unless that is NULL; then a trusted path. */
GPtrArray *cp_backing_places(const CpBacking *wanted, const char *dir);

/*
 * Open the file @path and its backing chain read-only, as what @wanted
 * describes.  The caller has yet to compare the digest.  @path must be one of
 * cp_backing_places().
 *
 * Only regular files are opened, and their format is never probed for.  A
 * header may name no other file than the next image of the chain.  Unless
 * @wanted is own, that one is looked for only beside @path.
 *
 * @secret_id, or NULL, is for encrypted images.  @paths, or NULL, gets the name
 * of each file that this tries to open, also if it then fails.
 */
BlockDriverState *cp_backing_open(const CpBacking *wanted, const char *path,
                                  const char *secret_id, GPtrArray *paths,
                                  Error **errp);
/* Open @path without those precautions: not for a file that a store names. */
BlockDriverState *cp_open_image_file(const char *path, const char *format,
                                     const char *secret_id, int flags,
                                     Error **errp);

typedef struct CpBackingSearch {
    /* Each may be NULL. */
    const char *dir;
    const char *secret_id;
    CpProgressFunc *progress;
    /* Do not read an image that is own and still has its stamp. */
    bool trust_stamp;
} CpBackingSearch;

/*
 * The first of cp_backing_places() that has @wanted's contents, with writers
 * kept off.  The error says what is wrong with each, but not what to do.
 */
BlockBackend *cp_backing_search(const CpBacking *wanted,
                                const CpBackingSearch *search, Error **errp);

#endif
