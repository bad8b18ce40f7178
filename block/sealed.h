/*
 * A file with authenticated encryption, to put an overlay's qcow2 on
 *
 * The node holds what was written up to some flush, whatever became of the
 * process or the host afterwards.  What has been damaged or moved reads as EIO.
 * Only a whole earlier state of the file, or another whole file with the same
 * key, can pass for it.  docs/store-format.md has the bytes.
 *
 * This needs no VM, and is also part of qemu-cp.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_BLOCK_SEALED_H
#define CP_BLOCK_SEALED_H

#define CP_SEALED_KEY_SIZE 32
#define CP_SEALED_MAGIC_SIZE 8

/* Whether a file whose first @size bytes are at @start is a sealed one. */
bool cp_sealed_has_magic(const void *start, size_t size);

/*
 * A node with the plain contents of @file, which grows as it is written, and
 * is read-only if @file is.  It takes its own reference to @file.  Many files
 * may have one @key.  Needs the BQL, and is not for coroutines.
 *
 * With @create, @file must be empty.  Creating does not wait for the disk, so
 * the file is sure to outlast a power cut only from the first flush on.
 *
 * A flush syncs @file twice.  If @file has cache.no-flush, what was flushed
 * still outlasts the process.
 */
BlockDriverState *cp_sealed_open(BlockDriverState *file,
                                 const uint8_t key[CP_SEALED_KEY_SIZE],
                                 bool create, Error **errp);

#endif
