/*
 * Loading one checkpoint
 *
 * The steps are: check, stop, apply, reset, repair, devices, confirm, commit,
 * end, run.  Nothing is touched until every check has passed, and whatever
 * fails from there up to the commit is reverted.  All of it runs at the top of
 * the main loop.
 *
 * A rollback stops the VM before the parts' checks.  Where its devices need no
 * reset, it leaves out reset, repair and confirm.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_LOAD_H
#define CHECKPOINT_LOAD_H

#include "cp/checkpoint/store/store.h"
#include "qapi/qapi-types-checkpoint.h"
#include "qapi/qapi-types-checkpoint-machine.h"

typedef struct CpLoad {
    CpStore *store;
    const CpManifest *manifest;
    const char *backing_dir; /* or NULL */
    GBytes *secret; /* NULL unless the guest's data must be encrypted */
    bool encrypted; /* a drive is, though its secret may be gone */
    const char *secret_id; /* for an encrypted backing image, or NULL */
    bool has_disks;
    CpDiskMode disks;
    bool going_back; /* within the VM's own run */
    bool lazy; /* RAM may come in while the guest runs */
    bool quiet; /* send no STOP or RESUME */
    /* For a rollback: what the dirty logs are relative to, in @store. */
    const CpManifest *base;

    /* Set on return if the dirty logs no longer hold what they did. */
    bool touched;
    /* Why no RAM was left to a lazy load, or NULL.  The caller frees it. */
    char *eager_reason;
    uint64_t pages; /* that a rollback has looked at */
    bool reset; /* the whole machine has been */
    bool rebooted; /* the guest had powered off, and now starts anew */

    /* For participants */
    CpMachine *machine;
    bool again; /* the last rollback was to @base, and so is this one */
} CpLoad;

/* A part of the VM that devices read as they load.  It needs check and end. */
typedef struct CpLoadOps {
    /* Returns what the other steps get, or NULL. */
    void *(*check)(CpLoad *load, Error **errp);
    /* The VM is stopped and its disks are drained from here on. */
    bool (*apply)(void *opaque, Error **errp);
    /* Apply again whatever has been overwritten since. */
    bool (*repair)(void *opaque, Error **errp);
    /* The last chance to fail, once the devices have loaded. */
    bool (*confirm)(void *opaque, Error **errp);
    /* Do what cannot be reverted.  A failure leaves the VM unfit to run. */
    bool (*commit)(void *opaque, Error **errp);
    /* Undo as much as was applied, which may be nothing. */
    void (*revert)(void *opaque);
    void (*end)(void *opaque, bool loaded);
} CpLoadOps;

extern const CpLoadOps cp_load_boot;
extern const CpLoadOps cp_load_boot_files;
extern const CpLoadOps cp_load_boot_images;
extern const CpLoadOps cp_load_disks;
extern const CpLoadOps cp_load_links;
extern const CpLoadOps cp_load_ram;
extern const CpLoadOps cp_load_scraps;

bool cp_load(CpLoad *load, Error **errp);
/* Free what was kept for further rollbacks. */
void cp_load_forget(void);
/* Is this a rollback that leaves the map @name as it is? */
bool cp_load_keeps(const CpLoad *load, const char *name);

#endif
