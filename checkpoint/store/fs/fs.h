/*
 * Where a store's files are: a folder, a web server, or memory
 *
 * Any thread may call any operation.  They return -errno on failure, and those
 * that get an @errp may also set it, if they can say more than errno does.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_STORE_FS_FS_H
#define CP_STORE_FS_FS_H

typedef struct CpFs CpFs;

typedef struct CpFsOps {
    void (*free)(CpFs *fs);

    /*
     * @flags are O_RDONLY, O_WRONLY, O_RDWR, O_CREAT, O_EXCL and O_TRUNC; and
     * where there is fd(), also O_DIRECT, which may fail.
     */
    int (*open)(CpFs *fs, const char *name, int flags, void **file);
    void (*close)(void *file);
    /* A missing file may show only here, as -ENOENT. */
    int64_t (*size)(void *file, Error **errp);
    /* Reads less than @size only at the end of the file. */
    ssize_t (*read)(void *file, void *buf, size_t size, uint64_t offset,
                    Error **errp);
    /* Optional: is the range known to be all zeros, without reading it? */
    bool (*is_hole)(void *file, uint64_t offset, uint64_t size);

    /*
     * Optional, where reads are slow.  After cache(), @file's bytes may come
     * from a cache that all files with that @key share; it may have grown
     * since.  forget() drops a range that turned out to be stale or damaged.
     */
    void (*cache)(void *file, const char *key);
    void (*forget)(void *file, uint64_t offset, uint64_t size);
    /* From now on, read nothing that was cached before. */
    void (*bypass_cache)(CpFs *fs);
    /*
     * Optional, where each read looks the file's name up anew.  After this,
     * reads of segments fail once slot @id no longer has @uid: another store
     * has then taken this one's place, and its references mean other bytes.
     */
    bool (*rely_on)(CpFs *fs, int64_t id, uint32_t uid, Error **errp);
    /* Optional: does its path or URL lead to another store by now? */
    bool (*was_replaced)(CpFs *fs);

    /* The rest is NULL if the store can only be read. */

    ssize_t (*write)(void *file, const void *buf, size_t size, uint64_t offset);
    int (*sync)(void *file); /* optional */
    /* Optional: let other hosts see the writes, as closing the file would. */
    int (*flush)(void *file);
    int (*truncate)(void *file, uint64_t size);
    /* Free the whole disk blocks of a range, which then reads as zeros. */
    int (*punch)(void *file, uint64_t offset, uint64_t size);
    int64_t (*disk_usage)(void *file);
    /* Optional: a descriptor for io_uring to write to. */
    int (*fd)(void *file);

    /*
     * As fcntl()'s locks on open file descriptions, of one byte each.  @type
     * is F_RDLCK, F_WRLCK or F_UNLCK.  Without @wait, a conflict is -EAGAIN.
     */
    int (*lock)(void *file, int type, uint64_t byte, bool wait);
    /* Any byte of the range that another open file has locked, or -ENOENT. */
    int64_t (*find_lock)(void *file, uint64_t first, uint64_t count);

    /* The store's own folder is ".".  An existing folder is no error. */
    int (*make_dir)(CpFs *fs, const char *name);
    int (*sync_dir)(CpFs *fs, const char *name); /* optional */
    /* Append the names to @names, which frees them. */
    int (*list_dir)(CpFs *fs, const char *name, GPtrArray *names);
    int (*rename)(CpFs *fs, const char *from, const char *to);
    int (*remove)(CpFs *fs, const char *name);

    /* Optional: does @name no longer lead to @file? */
    bool (*is_unlinked)(CpFs *fs, const char *name, void *file);
    /* Optional: a mount option that hides locks from other hosts, or NULL. */
    const char *(*local_locks)(CpFs *fs);
} CpFsOps;

struct CpFs {
    const CpFsOps *ops;
    /* Equal for two CpFs that are the same place. */
    const char *identity;
    /* It ends with this process, and no other can see it. */
    bool in_memory;
};

/* What a CpFs over HTTP must know of the store's format */
typedef struct CpHttpLayout {
    const char *header; /* the name of the file that is read first */
    const char *catalog; /* and of the array of slots */
    size_t slot_size;
    size_t uid_offset; /* of the 32 little-endian bits in a slot */
    const char *segment_prefix; /* of the names of segments */
    size_t segment_header_size;
} CpHttpLayout;

CpFs *cp_fs_folder(const char *path, bool create, Error **errp);
CpFs *cp_fs_memory(void);
/* Its identity is @url without password and query.  @layout must outlive it. */
CpFs *cp_fs_http(const char *url, const CpHttpLayout *layout, Error **errp);

/* The two lock operations, where @file is GINT_TO_POINTER() of a descriptor. */
int cp_fd_lock(void *file, int type, uint64_t byte, bool wait);
int64_t cp_fd_find_lock(void *file, uint64_t first, uint64_t count);

#endif
