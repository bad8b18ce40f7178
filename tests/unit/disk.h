/*
 * A disk in memory that keeps only the promises that POSIX makes
 *
 * Everything here belongs to one thread.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef TESTS_UNIT_DISK_H
#define TESTS_UNIT_DISK_H

#include "cp/checkpoint/store/fs/fs.h"
#include "cp/checkpoint/store/store.h"

#define DISK_PAGE 4096
#define DISK_UNLIMITED UINT64_MAX

typedef enum Fault {
    FAULT_NONE,
    /* These strike a call that changes something: */
    FAULT_KILL, /* it and all later calls fail, until disk_revive() */
    FAULT_IO, /* it fails with EIO */
    FAULT_NO_SPACE, /* it fails with ENOSPC */
    FAULT_FULL, /* from it on, the capacity is what is in use */
    /* This one strikes any other call, with EIO. */
    FAULT_READ,
} Fault;

/* What becomes of the changes that were not synced. */
typedef enum Luck {
    LUCK_LOSE_ALL,
    LUCK_KEEP_LAST, /* of each file and of the folders: the worst order */
    LUCK_RANDOM, /* each change, and each sector of a write, on its own */
} Luck;

typedef struct Contents {
    uint64_t size;
    GHashTable *pages; /* index -> GBytes; the others are holes */
} Contents;

typedef struct Inode {
    bool linked;
    unsigned opens;
    Contents cached;
    Contents durable;
    GArray *pending; /* the changes from @durable to @cached */
} Inode;

typedef struct Disk {
    /* For tests to set */
    GBytes *secret; /* the passphrase of its store, or NULL; not owned */
    uint64_t capacity; /* in pages */
    bool copy_on_write; /* even overwriting needs a free page */
    bool cannot_punch;
    Luck luck;
    bool failed_sync_evicts; /* else the cache goes on showing what was lost */
    Fault fault;
    unsigned countdown; /* calls that the fault lets pass first */

    /* For tests to read */
    bool struck;
    bool dead;
    uint64_t reads;

    GRand *rand;
    GPtrArray *inodes;
    GHashTable *names; /* path -> Inode */
    GHashTable *durable_names;
    GPtrArray *pending; /* the changes from @durable_names to @names */
    GPtrArray *handles;
} Disk;

/* disk.c */

Disk *disk_new(uint32_t seed);
/* Has what @disk shows, all of it durable. */
Disk *disk_clone(Disk *disk, uint32_t seed);
void disk_free(Disk *disk);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Disk, disk_free)

uint64_t disk_pages_used(Disk *disk);
/* Ends any fault, and makes room. */
void disk_revive(Disk *disk);
/* No file may be open. */
void disk_cut_power(Disk *disk);

Inode *disk_find(Disk *disk, const char *name);
Inode *disk_create(Disk *disk, const char *name);
/* Without @to, this removes. */
void disk_rename(Disk *disk, const char *from, const char *to);
void disk_sync_dir(Disk *disk, const char *name);

size_t inode_read(Inode *inode, void *buf, size_t size, uint64_t offset);
void inode_write(Inode *inode, const void *buf, size_t size, uint64_t offset);
void inode_truncate(Inode *inode, uint64_t size);
void inode_punch(Inode *inode, uint64_t offset, uint64_t size);
void inode_sync(Inode *inode);
/* As Linux does: what did not reach the disk is not tried again. */
void inode_fail_sync(Disk *disk, Inode *inode);

/* disk-fs.c */

/* One for Disk.secret, which lasts. */
GBytes *disk_passphrase(void);
CpFs *disk_fs_new(Disk *disk);
CpStore *disk_open_store(Disk *disk, Error **errp);
CpStore *disk_create_store(Disk *disk, Error **errp);

#endif
