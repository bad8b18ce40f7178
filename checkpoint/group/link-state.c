/*
 * Saving and loading links: the frames on their way to the guest, the settings,
 * and how far seeded loss has come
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

/* Link id; the netdev's options; the settings in force; the loss's flows */
#define STATES_MAP "link-states"
#define STATE_FORMAT "(s(ttu)(ttub)a(ttt))"
#define STATES_TYPE G_VARIANT_TYPE("a" STATE_FORMAT)

#define PEER_TIMEOUT_US (5 * G_USEC_PER_SEC)
#define PEER_POLL_NS (200 * SCALE_US)

typedef struct Loading {
    const CpLoad *load;
    GVariant *frames;
    GVariant *states; /* empty in a checkpoint of an earlier release */
} Loading;

typedef struct State {
    CpLinkSettings given, settings;
    GVariantIter *flows;
} State;

static void clear_state(State *state)
{
    g_clear_pointer(&state->flows, g_variant_iter_free);
}

G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(State, clear_state)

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
        if (link->loss) {
            cp_loss_freeze(link->loss, epoch);
        }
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

static GBytes *serialise(GVariantBuilder *builder)
{
    g_autoptr(GVariant) all =
        g_variant_ref_sink(g_variant_builder_end(builder));

    return g_variant_get_data_as_bytes(all);
}

static GBytes *encode_frames(void)
{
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
    return serialise(&builder);
}

/*
 * The settings are those of now and not of the instant, since a change in
 * between has acted on the saved frames too.
 */
static GBytes *encode_states(void)
{
    GVariantBuilder builder, flows;

    g_variant_builder_init(&builder, STATES_TYPE);
    FOR_EACH_LINK(link) {
        const CpLinkSettings *given = &link->given, *now = &link->settings;

        g_variant_builder_init(&flows, G_VARIANT_TYPE("a(ttt)"));
        if (link->loss && link->saved) {
            cp_loss_save(link->loss, &flows);
        }
        g_variant_builder_add(&builder, STATE_FORMAT, link->nc.name,
                              given->delay_us, given->bandwidth,
                              given->loss_ppm, now->delay_us, now->bandwidth,
                              now->loss_ppm, now->down, &flows);
    }
    return serialise(&builder);
}

static bool coroutine_fn links_finish(void *opaque, Error **errp)
{
    ERRP_GUARD();
    int64_t deadline = g_get_monotonic_time() + PEER_TIMEOUT_US;

    while (must_wait(g_get_monotonic_time() >= deadline, errp)) {
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, PEER_POLL_NS);
    }
    if (!*errp && cp_link_from(QTAILQ_FIRST(&net_clients))) {
        cp_capture_put_blob(opaque, LINKS_MAP, encode_frames());
        cp_capture_put_blob(opaque, STATES_MAP, encode_states());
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

/* An empty array if there is no such map */
static GVariant *read_array(CpLoad *load, const char *map,
                            const GVariantType *type, Error **errp)
{
    g_autoptr(GBytes) data = cp_manifest_map(load->manifest, map, NULL)
        ? cp_store_read_blob(load->store, load->manifest, map, LINKS_MAX, errp)
        : g_bytes_new(NULL, 0);

    return data ? g_variant_ref_sink(g_variant_new_from_bytes(type, data,
                                                              false))
                : NULL;
}

/* If @all lacks the link, it was as its options say. */
static State find_state(CpLink *link, GVariant *all)
{
    GVariantIter iter;
    g_autofree char *name = NULL;
    gboolean down;
    State s = {};

    g_variant_iter_init(&iter, all);
    while (g_variant_iter_next(&iter, STATE_FORMAT, &name, &s.given.delay_us,
                               &s.given.bandwidth, &s.given.loss_ppm,
                               &s.settings.delay_us, &s.settings.bandwidth,
                               &s.settings.loss_ppm, &down, &s.flows)) {
        if (g_str_equal(name, link->nc.name)) {
            s.settings.down = down;
            return s;
        }
        g_clear_pointer(&name, g_free);
        clear_state(&s);
    }
    return (State) { .given = link->given, .settings = link->given };
}

static void *links_check(CpLoad *load, Error **errp)
{
    g_autoptr(GVariant) frames = read_array(load, LINKS_MAP, LINKS_TYPE, errp);
    g_autoptr(GVariant) states =
        frames ? read_array(load, STATES_MAP, STATES_TYPE, errp) : NULL;
    Loading *loading;

    if (!states) {
        return NULL;
    }
    FOR_EACH_LINK(link) {
        g_auto(State) state = find_state(link, states);

        if (!cp_link_settings_check(&state.settings, errp)) {
            return NULL;
        }
    }
    loading = g_new(Loading, 1);
    *loading = (Loading) {
        .load = load,
        .frames = g_steal_pointer(&frames),
        .states = g_steal_pointer(&states),
    };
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

/* The link is as it was, and then changes where the user has a new option. */
static void restore(CpLink *link, const Loading *loading)
{
    g_auto(State) state = find_state(link, loading->states);
    CpLinkSettings new = state.settings;

    link->settings = state.settings;
    restore_frames(link, loading->frames);
    if (link->loss) {
        cp_loss_load(link->loss, state.flows);
    }
    if (link->given.delay_us != state.given.delay_us) {
        new.delay_us = link->given.delay_us;
    }
    if (link->given.bandwidth != state.given.bandwidth) {
        new.bandwidth = link->given.bandwidth;
    }
    if (link->given.loss_ppm != state.given.loss_ppm) {
        new.loss_ppm = link->given.loss_ppm;
    }
    cp_link_change(link, &new);
}

static void links_load_end(void *opaque, bool loaded)
{
    g_autofree Loading *loading = opaque;

    if (loaded) {
        FOR_EACH_LINK(link) {
            restore(link, loading);
        }
        cp_timeline_loaded(loading->load->manifest,
                           loading->load->machine->powered_off);
    }
    g_variant_unref(loading->frames);
    g_variant_unref(loading->states);
}

const CpLoadOps cp_load_links = {
    .check = links_check,
    .end = links_load_end,
};
