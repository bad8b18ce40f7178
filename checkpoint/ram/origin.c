/*
 * The origin: the checkpoint that RAM was loaded from, outside a session
 *
 * For as long as the dirty log has all writes since that load, the first
 * checkpoint into the same store has to look at no other page, and nor has
 * another load from it.
 *
 * The log costs a guest its huge pages, and a fault for each page that it
 * writes.  RAM that lies on a template pays that anyway, so there the log stays
 * on.  Any other has an origin only until the guest runs.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "system/replay.h"
#include "origin.h"

static struct {
    CpStore *store; /* NULL if there is no origin */
    int64_t id;
    uint32_t uid;
    char *member;
    CpManifest *manifest; /* only if it lasts, since this pins it */
    bool armed; /* KVM has been told to log from the load on */
} origin;

void cp_ram_origin_forget(void)
{
    if (origin.store) {
        cp_ram_log_stop(CP_LOG_ORIGIN);
        cp_manifest_unref(origin.manifest);
        cp_store_unref(origin.store);
        g_free(origin.member);
        memset(&origin, 0, sizeof(origin));
    }
}

/* It takes time in proportion to RAM, and must come before the guest runs. */
static void arm(void)
{
    g_autoptr(GPtrArray) blocks = cp_ram_blocks();

    cp_ram_log_mute_kvm();
    cp_ram_log_unmute_kvm(blocks);
    origin.armed = true;
}

void cp_ram_origin_set(const CpLoad *load, bool lasting)
{
    cp_ram_origin_forget();
    if (load->kind == CP_LOAD_ROLLBACK ||
        (!lasting && (cp_session() || replay_mode != REPLAY_MODE_NONE)) ||
        !cp_ram_log_start(CP_LOG_ORIGIN, NULL)) {
        return;
    }
    origin.store = cp_store_ref(load->store);
    origin.id = load->manifest->id;
    origin.uid = load->manifest->uid;
    origin.member = g_strdup(load->manifest->member);
    if (lasting) {
        origin.manifest = cp_manifest_ref(load->manifest);
        arm();
    }
}

/* NULL if it has been pruned. */
static CpManifest *get_again(CpStore *store)
{
    g_autoptr(CpManifest) whole = cp_store_get(store, origin.id, NULL);

    return whole && whole->uid == origin.uid
           ? cp_member_view(whole, origin.member, NULL) : NULL;
}

static CpManifest *origin_find(CpStore *store)
{
    g_autoptr(CpManifest) manifest = NULL;

    if (cp_store_same(store, origin.store)) {
        manifest = cp_manifest_ref(origin.manifest) ?: get_again(store);
    }
    return manifest && manifest->pin ? g_steal_pointer(&manifest) : NULL;
}

/* Without a pin, as over HTTP, a prune may have taken its maps. */
static bool is_readable(const CpLoad *load)
{
    g_autoptr(CpManifest) again = NULL;

    return origin.manifest->pin || load->manifest->id == origin.id ||
           (again = get_again(load->store));
}

static bool origin_plan_load(CpLoad *load, Error **errp)
{
    if (origin.manifest && !load->ram_base &&
        cp_store_same(load->store, origin.store) && is_readable(load)) {
        load->ram_base = origin.manifest;
    }
    return true;
}

static void forget_with_session(void *unused)
{
    cp_ram_origin_forget();
}

static void origin_started(CpSession *session, const CpStartOptions *opts)
{
    if (origin.store && !origin.armed) {
        if (cp_store_same(session->store, origin.store)) {
            arm();
            cp_session_set("origin", &origin, forget_with_session);
        } else {
            cp_ram_origin_forget();
        }
    }
}

static void origin_running(void)
{
    if (!origin.armed) {
        cp_ram_origin_forget();
    }
}

const CpListener cp_origin_listener = {
    .find_origin = origin_find,
    .plan_load = origin_plan_load,
    .started = origin_started,
    .running = origin_running,
    .replaced = cp_ram_origin_forget,
};
