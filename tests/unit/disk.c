/*
 * What a disk shows, what it would hold after a power cut, and the way between
 *
 * Only a sector, and a single change to a folder, is all or nothing.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "disk.h"

#define SECTOR 512

typedef struct Change {
    enum { WRITE, TRUNCATE, PUNCH } type;
    uint64_t offset;
    uint64_t size;
    void *data;
} Change;

/* Either name may be NULL. */
typedef struct Move {
    char *from;
    char *to;
    Inode *inode;
} Move;

static void copy_contents(Contents *to, const Contents *from)
{
    GHashTableIter iter;
    void *index, *page;

    to->size = from->size;
    g_hash_table_remove_all(to->pages);
    g_hash_table_iter_init(&iter, from->pages);
    while (g_hash_table_iter_next(&iter, &index, &page)) {
        g_hash_table_insert(to->pages, index, g_bytes_ref(page));
    }
}

static void load(Contents *c, void *buf, size_t size, uint64_t offset)
{
    for (size_t done = 0, n; done < size; done += n) {
        size_t at = (offset + done) % DISK_PAGE;
        GBytes *page = g_hash_table_lookup(
            c->pages, GSIZE_TO_POINTER((offset + done) / DISK_PAGE));

        n = MIN(size - done, DISK_PAGE - at);
        if (page) {
            memcpy(buf + done, g_bytes_get_data(page, NULL) + at, n);
        } else {
            memset(buf + done, 0, n);
        }
    }
}

/* Pages never change, so that copies can share them. */
static void save(Contents *c, const void *buf, size_t size, uint64_t offset)
{
    for (size_t done = 0, n; done < size; done += n) {
        uint64_t index = (offset + done) / DISK_PAGE;
        size_t at = (offset + done) % DISK_PAGE;
        uint8_t page[DISK_PAGE];

        n = MIN(size - done, DISK_PAGE - at);
        load(c, page, DISK_PAGE, index * DISK_PAGE);
        memcpy(page + at, buf + done, n);
        g_hash_table_insert(c->pages, GSIZE_TO_POINTER(index),
                            g_bytes_new(page, DISK_PAGE));
    }
    c->size = MAX(c->size, offset + size);
}

static void free_pages(Contents *c, uint64_t start, uint64_t end)
{
    GHashTableIter iter;
    void *index;

    g_hash_table_iter_init(&iter, c->pages);
    while (g_hash_table_iter_next(&iter, &index, NULL)) {
        uint64_t offset = GPOINTER_TO_SIZE(index) * DISK_PAGE;

        if (offset >= start && offset + DISK_PAGE <= end) {
            g_hash_table_iter_remove(&iter);
        }
    }
}

static void apply(Contents *c, const Change *change)
{
    static const uint8_t zeros[DISK_PAGE];
    uint64_t offset = change->offset;

    switch (change->type) {
    case WRITE:
        save(c, change->data, change->size, offset);
        break;
    case TRUNCATE:
        free_pages(c, offset, UINT64_MAX);
        if (g_hash_table_contains(c->pages,
                                  GSIZE_TO_POINTER(offset / DISK_PAGE))) {
            save(c, zeros, DISK_PAGE - offset % DISK_PAGE, offset);
        }
        c->size = offset;
        break;
    case PUNCH:
        free_pages(c, offset, offset + change->size);
        break;
    }
}

/* The file may also grow without getting the data. */
static void tear(Disk *disk, Contents *c, const Change *write)
{
    for (size_t done = 0, n; done < write->size; done += n) {
        n = MIN(write->size - done, SECTOR - (write->offset + done) % SECTOR);
        if (g_rand_boolean(disk->rand)) {
            save(c, write->data + done, n, write->offset + done);
        }
    }
    if (g_rand_boolean(disk->rand)) {
        c->size = MAX(c->size, write->offset + write->size);
    }
}

static bool survives(Disk *disk, bool last)
{
    return disk->luck == LUCK_RANDOM ? g_rand_boolean(disk->rand)
                                     : disk->luck == LUCK_KEEP_LAST && last;
}

static void leave_to_luck(Disk *disk, Inode *inode)
{
    for (unsigned i = 0; i < inode->pending->len; i++) {
        const Change *change = &g_array_index(inode->pending, Change, i);

        if (survives(disk, i + 1 == inode->pending->len)) {
            apply(&inode->durable, change);
        } else if (change->type == WRITE && survives(disk, false)) {
            tear(disk, &inode->durable, change);
        }
    }
    g_array_set_size(inode->pending, 0);
}

static void change_inode(Inode *inode, Change change)
{
    apply(&inode->cached, &change);
    g_array_append_val(inode->pending, change);
}

size_t inode_read(Inode *inode, void *buf, size_t size, uint64_t offset)
{
    size = MIN(size, inode->cached.size - MIN(offset, inode->cached.size));
    load(&inode->cached, buf, size, offset);
    return size;
}

void inode_write(Inode *inode, const void *buf, size_t size, uint64_t offset)
{
    change_inode(inode, (Change) { WRITE, offset, size, g_memdup2(buf, size) });
}

void inode_truncate(Inode *inode, uint64_t size)
{
    change_inode(inode, (Change) { TRUNCATE, size });
}

void inode_punch(Inode *inode, uint64_t offset, uint64_t size)
{
    g_assert_cmpuint((offset | size) % DISK_PAGE, ==, 0);
    change_inode(inode, (Change) { PUNCH, offset, size });
}

void inode_sync(Inode *inode)
{
    for (unsigned i = 0; i < inode->pending->len; i++) {
        apply(&inode->durable, &g_array_index(inode->pending, Change, i));
    }
    g_array_set_size(inode->pending, 0);
}

void inode_fail_sync(Disk *disk, Inode *inode)
{
    leave_to_luck(disk, inode);
    apply(&inode->durable, &(Change) { TRUNCATE, inode->cached.size });
    if (disk->failed_sync_evicts) {
        copy_contents(&inode->cached, &inode->durable);
    }
}

static void change_clear(void *change)
{
    g_free(((Change *)change)->data);
}

static Inode *inode_new(Disk *disk)
{
    GDestroyNotify unref = (GDestroyNotify)g_bytes_unref;
    Inode *inode = g_new0(Inode, 1);

    inode->linked = true;
    inode->cached.pages = g_hash_table_new_full(NULL, NULL, NULL, unref);
    inode->durable.pages = g_hash_table_new_full(NULL, NULL, NULL, unref);
    inode->pending = g_array_new(false, false, sizeof(Change));
    g_array_set_clear_func(inode->pending, change_clear);
    g_ptr_array_add(disk->inodes, inode);
    return inode;
}

static void inode_free(void *opaque)
{
    Inode *inode = opaque;

    g_hash_table_unref(inode->cached.pages);
    g_hash_table_unref(inode->durable.pages);
    g_array_unref(inode->pending);
    g_free(inode);
}

static void move_free(void *opaque)
{
    Move *move = opaque;

    g_free(move->from);
    g_free(move->to);
    g_free(move);
}

static void apply_move(GHashTable *names, const Move *move)
{
    if (move->from && g_hash_table_lookup(names, move->from) == move->inode) {
        g_hash_table_remove(names, move->from);
    }
    if (move->to) {
        g_hash_table_insert(names, g_strdup(move->to), move->inode);
    }
}

static void change_names(Disk *disk, const char *from, const char *to,
                         Inode *inode)
{
    Move move = { g_strdup(from), g_strdup(to), inode };
    Inode *unlinked = to ? disk_find(disk, to) : inode;

    if (unlinked) {
        unlinked->linked = false;
    }
    apply_move(disk->names, &move);
    g_ptr_array_add(disk->pending, g_memdup2(&move, sizeof(move)));
}

Inode *disk_find(Disk *disk, const char *name)
{
    return g_hash_table_lookup(disk->names, name);
}

Inode *disk_create(Disk *disk, const char *name)
{
    change_names(disk, NULL, name, inode_new(disk));
    return disk_find(disk, name);
}

void disk_rename(Disk *disk, const char *from, const char *to)
{
    change_names(disk, from, to, disk_find(disk, from));
}

void disk_sync_dir(Disk *disk, const char *name)
{
    for (unsigned i = 0; i < disk->pending->len;) {
        const Move *move = disk->pending->pdata[i];
        g_autofree char *dir = g_path_get_dirname(move->to ?: move->from);

        if (g_str_equal(dir, name)) {
            apply_move(disk->durable_names, move);
            g_ptr_array_remove_index(disk->pending, i);
        } else {
            i++;
        }
    }
}

void disk_cut_power(Disk *disk)
{
    GHashTableIter iter;
    void *name, *value;

    g_assert_cmpuint(disk->handles->len, ==, 0);
    for (unsigned i = 0; i < disk->inodes->len; i++) {
        Inode *inode = disk->inodes->pdata[i];

        leave_to_luck(disk, inode);
        copy_contents(&inode->cached, &inode->durable);
        inode->linked = false;
    }
    for (unsigned i = 0; i < disk->pending->len; i++) {
        if (survives(disk, i + 1 == disk->pending->len)) {
            apply_move(disk->durable_names, disk->pending->pdata[i]);
        }
    }
    g_ptr_array_set_size(disk->pending, 0);

    g_hash_table_remove_all(disk->names);
    g_hash_table_iter_init(&iter, disk->durable_names);
    while (g_hash_table_iter_next(&iter, &name, &value)) {
        g_autofree char *dir = g_path_get_dirname(name);

        if (g_str_equal(dir, ".") ||
            g_hash_table_contains(disk->durable_names, dir)) {
            g_hash_table_insert(disk->names, g_strdup(name), value);
            ((Inode *)value)->linked = true;
        } else {
            g_hash_table_iter_remove(&iter);
        }
    }
}

void disk_revive(Disk *disk)
{
    disk->fault = FAULT_NONE;
    disk->dead = false;
    disk->capacity = DISK_UNLIMITED;
}

uint64_t disk_pages_used(Disk *disk)
{
    uint64_t pages = 0;

    for (unsigned i = 0; i < disk->inodes->len; i++) {
        Inode *inode = disk->inodes->pdata[i];

        if (inode->linked || inode->opens) {
            pages += g_hash_table_size(inode->cached.pages);
        }
    }
    return pages;
}

Disk *disk_new(uint32_t seed)
{
    Disk disk = {
        .capacity = DISK_UNLIMITED,
        .luck = LUCK_RANDOM,
        .rand = g_rand_new_with_seed(seed),
        .inodes = g_ptr_array_new_with_free_func(inode_free),
        .names = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL),
        .durable_names = g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                               NULL),
        .pending = g_ptr_array_new_with_free_func(move_free),
        .handles = g_ptr_array_new(),
    };

    return g_memdup2(&disk, sizeof(disk));
}

Disk *disk_clone(Disk *disk, uint32_t seed)
{
    Disk *clone = disk_new(seed);
    GHashTableIter iter;
    void *name, *value;

    clone->secret = disk->secret;
    g_hash_table_iter_init(&iter, disk->names);
    while (g_hash_table_iter_next(&iter, &name, &value)) {
        Inode *inode = inode_new(clone);

        copy_contents(&inode->cached, &((Inode *)value)->cached);
        copy_contents(&inode->durable, &inode->cached);
        g_hash_table_insert(clone->names, g_strdup(name), inode);
        g_hash_table_insert(clone->durable_names, g_strdup(name), inode);
    }
    return clone;
}

void disk_free(Disk *disk)
{
    g_assert_cmpuint(disk->handles->len, ==, 0);
    g_rand_free(disk->rand);
    g_ptr_array_unref(disk->inodes);
    g_hash_table_unref(disk->names);
    g_hash_table_unref(disk->durable_names);
    g_ptr_array_unref(disk->pending);
    g_ptr_array_unref(disk->handles);
    g_free(disk);
}
