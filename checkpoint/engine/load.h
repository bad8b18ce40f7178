/*
 * Loading one checkpoint
 *
 *   check -> stop the VM -> apply -> skip_reset, or else
 *                                    reset the machine, repair, finish
 *         -> commit -> end -> resume the VM
 *
 * Nothing is touched until every check has passed, and whatever fails from
 * there up to the commit is reverted.  All but do_slow_work runs at the top of
 * the main loop.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_ENGINE_LOAD_H
#define CP_ENGINE_LOAD_H

#include "cp/checkpoint/format/format.h"
#include "engine.h"

typedef enum CpLoadKind {
    /* Anything may differ between the VM and the checkpoint. */
    CP_LOAD_FULL,
    /* The VM is in prelaunch, so it has next to nothing worth reusing. */
    CP_LOAD_FRESH,
    /* The dirty logs and the map of the base say what differs. */
    CP_LOAD_ROLLBACK,
    /* So for RAM, boot files and @ram_base; all else is as in a full load. */
    CP_LOAD_ONWARD,
} CpLoadKind;

struct CpLoad {
    const CpRequest *req;
    const CpLoadOptions *opts;
    CpStore *store;
    GBytes *secret; /* NULL unless the guest's data must be encrypted */
    bool encrypted; /* a drive is, though its secret may be gone */
    const char *secret_id; /* for an encrypted backing image, or NULL */

    /* For plan_load and begin to adjust */
    CpManifest *manifest; /* a reference */
    const CpManifest *base; /* the session's; NULL rules out a rollback */
    /* Without a base: RAM is this one's, but for the dirty log; or NULL. */
    const CpManifest *ram_base;
    bool going_back; /* to an earlier point of the VM's own run */
    bool verbatim; /* even a guest that had powered off is not booted again */

    /* From the checks on */
    CpLoadKind kind;
    CpMachine *machine;
    bool again; /* the last load was a rollback to the same checkpoint */
    bool reverting; /* the reset in progress leads back to the old state */

    /* For parts to set */
    CpLoadInfo *info;
    bool touched; /* the dirty logs are no longer relative to the base */
    bool wrecked; /* the VM is neither the checkpoint nor what it was */
    bool needs_mending; /* an I/O error has left an image half rolled back */
};

/* How a part of the VM is loaded.  Every step is optional. */
typedef struct CpLoadOps {
    /* Work, such as hashing an image, that would hold up the guest in check. */
    void *(*find_slow_work)(const CpLoad *load);
    /* Do and free it while the guest runs.  False if it has failed. */
    bool coroutine_fn (*do_slow_work)(void *work);
    /* That is done; the kind of load is chosen next. */
    void (*begin)(CpLoad *load);

    /*
     * Returns what the other steps get, or NULL; without it, they get @load.
     * What a rollback has to do depends on the guest's last write, so it stops
     * the VM for this already, unless the part is to be checked while it runs.
     */
    void *(*check)(CpLoad *load, Error **errp);
    bool check_while_running;
    /* The VM is stopped and its disks are drained from here on. */
    bool (*apply)(void *opaque, Error **errp);
    /* True if the part has completed the load without a reset. */
    bool (*skip_reset)(void *opaque);
    /* After each reset: apply again what that has overwritten. */
    bool (*repair)(void *opaque, Error **errp);
    /* The last step that can be reverted. */
    bool (*finish)(void *opaque, Error **errp);
    /* Do what cannot be reverted.  A failure leaves the VM unfit to run. */
    bool (*commit)(void *opaque, Error **errp);
    /* Undo as much as was applied, which may be nothing; the last part first */
    void (*revert)(void *opaque);
    void (*end)(void *opaque, bool loaded);
} CpLoadOps;

extern const CpLoadOps *const cp_load_parts[]; /* ends with NULL */

/* Does the VM have the map @name already, which its guest cannot change? */
bool cp_load_unchanged(const CpLoad *load, const char *name);

/*
 * For the top of the main loop: load @manifest, of the current store.  The
 * options of @req are CpLoadOptions; the caller answers it.
 */
bool cp_load_manifest(const CpRequest *req, CpManifest *manifest, Error **errp);

/* The options of -load-cp, until that has been carried out; or else NULL. */
extern CpLoadOptions *cp_startup_load;

static inline CpDiskMode cp_startup_disk_mode(void)
{
    return cp_startup_load->has_disks ? cp_startup_load->disks
                                      : CP_DISK_MODE_OVERLAY;
}

#endif
