/*
 * Saving and loading the frames that are on their way to the guest
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/engine/load.h"
#include "net/eth.h"
#include "qapi/error.h"
#include "qemu/timer.h"
#include "internal.h"

#define LINKS_MAP "links"
#define LINKS_TYPE G_VARIANT_TYPE("a(sxay)") /* link id, due_ns, frame */
#define LINKS_MAX (4 * GiB)

#define PEER_TIMEOUT_US (5 * G_USEC_PER_SEC)
#define PEER_POLL_NS (200 * SCALE_US)

typedef struct Loading {
    const CpLoad *load;
    GVariant *frames;
} Loading;

static bool links_freeze(void *opaque, Error **errp)
{
    int64_t epoch = cp_member_epoch();

    if (epoch && epoch <= cp_links_epoch()) {
        error_setg(errp, "This member is too late for epoch %" PRId64 ": its "
                   "guest has been given frames from after it", epoch);
        return false;
    }
    cp_links_advance(epoch);
    FOR_EACH_LINK(link) {
        link->saved = g_ptr_array_new_with_free_func(g_rc_box_release);
        link->saved_bytes = 0;
        link->saved_below = epoch;
        for (GList *f = link->frames.head; f; f = f->next) {
            if (!epoch || ((CpFrame *)f->data)->epoch < epoch) {
                g_ptr_array_add(link->saved, g_rc_box_acquire(f->data));
            }
        }
    }
    return true;
}

/* May frames from before the checkpoint still come? */
static bool must_wait(bool timed_out, Error **errp)
{
    FOR_EACH_LINK(link) {
        if (link->saved && link->saved_bytes > CP_LINK_SAVED_MAX) {
            error_setg(errp, "Too much was in flight on link '%s'",
                       link->nc.name);
            return false;
        }
        for (unsigned i = 0; link->saved && i < link->peers->len; i++) {
            CpPeer *peer = link->peers->pdata[i];

            if (cp_peer_epoch(peer) >= link->saved_below) {
                continue;
            }
            if (!timed_out && !cp_peer_gone(peer)) {
                return true;
            }
            error_setg(errp, "A peer on link '%s' %s", link->nc.name,
                       timed_out ? "has not taken its checkpoint" : "has gone");
            return false;
        }
    }
    return false;
}

static GBytes *encode(void)
{
    g_autoptr(GVariant) frames = NULL;
    GVariantBuilder builder;

    g_variant_builder_init(&builder, LINKS_TYPE);
    FOR_EACH_LINK(link) {
        for (unsigned i = 0; link->saved && i < link->saved->len; i++) {
            CpFrame *frame = link->saved->pdata[i];

            g_variant_builder_add(&builder, "(sx@ay)", link->nc.name,
                frame->due_ns, g_variant_new_fixed_array(G_VARIANT_TYPE_BYTE,
                                                         frame->data,
                                                         frame->size, 1));
        }
    }
    frames = g_variant_ref_sink(g_variant_builder_end(&builder));
    return g_variant_get_data_as_bytes(frames);
}

static bool coroutine_fn links_finish(void *opaque, Error **errp)
{
    ERRP_GUARD();
    int64_t deadline = g_get_monotonic_time() + PEER_TIMEOUT_US;

    while (must_wait(g_get_monotonic_time() >= deadline, errp)) {
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, PEER_POLL_NS);
    }
    if (!*errp && cp_link_from(QTAILQ_FIRST(&net_clients))) {
        cp_capture_put_blob(opaque, LINKS_MAP, encode());
    }
    return !*errp;
}

static void links_end(void *opaque, bool committed)
{
    FOR_EACH_LINK(link) {
        g_clear_pointer(&link->saved, g_ptr_array_unref);
    }
}

const CpCaptureOps cp_capture_links = {
    .freeze = links_freeze,
    .finish = links_finish,
    .end = links_end,
};

static void *links_check(CpLoad *load, Error **errp)
{
    g_autoptr(GBytes) data = cp_manifest_map(load->manifest, LINKS_MAP, NULL)
        ? cp_store_read_blob(load->store, load->manifest, LINKS_MAP, LINKS_MAX,
                             errp)
        : g_bytes_new(NULL, 0);
    Loading *loading;

    if (!data) {
        return NULL;
    }
    loading = g_new(Loading, 1);
    loading->load = load;
    loading->frames =
        g_variant_ref_sink(g_variant_new_from_bytes(LINKS_TYPE, data, false));
    return loading;
}

static void restore_frames(CpLink *link, GVariant *all)
{
    GVariant *content;
    GVariantIter iter;
    const char *name;
    int64_t due_ns;

    cp_link_clear(link);
    g_variant_iter_init(&iter, all);
    while (g_variant_iter_loop(&iter, "(&sx@ay)", &name, &due_ns, &content)) {
        size_t size;
        const void *data = g_variant_get_fixed_array(content, &size, 1);

        if (g_str_equal(name, link->nc.name) &&
            size >= ETH_HLEN && size <= NET_BUFSIZE) {
            cp_link_restore(link, due_ns, data, size);
        }
    }
}

static void links_load_end(void *opaque, bool loaded)
{
    g_autofree Loading *loading = opaque;
    g_autoptr(GVariant) all = loading->frames;

    if (loaded) {
        FOR_EACH_LINK(link) {
            restore_frames(link, all);
        }
        cp_timeline_loaded(loading->load->manifest,
                           loading->load->machine->powered_off);
    }
}

const CpLoadOps cp_load_links = {
    .check = links_check,
    .end = links_load_end,
};
