/*
 * qemu-cp copy --follow
 *
 * A thread does the copying.  A request to the source may take long to fail,
 * and meanwhile the main thread goes on saying how far behind the copy is.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/format/format.h"
#include "cp/checkpoint/store/follow/follow.h"
#include "qemu/lockable.h"
#include "qemu/thread.h"
#include "output.h"
#include "qemu-cp.h"

/* Two, since the guest may have crashed already in the newest checkpoint. */
#define KEEP_LEAST 2
#define TICK_MS 50
#define JSON_US G_USEC_PER_SEC
#define LINE_US (10 * G_USEC_PER_SEC)
/* How long the thread gets to stop; the copy is sound even if it does not. */
#define GRACE_US G_USEC_PER_SEC

typedef struct Standby {
    CpFollow follow;
    GHashTable *images; /* the thread's: the digests that have been named */

    /* Under @lock */
    QemuMutex lock;
    QemuCond changed;
    CpFollowStatus status;
    GPtrArray *notes; /* for the main thread to print */
    bool stop;
    bool ended;
    Error *err;

    /* The main thread's */
    CpFollowStatus seen;
    int64_t printed_at;
} Standby;

static bool interrupted; /* atomic */

static void interrupt(int signal)
{
    qatomic_set(&interrupted, true);
}

/* @to owns its trouble. */
static void copy_status(CpFollowStatus *to, const CpFollowStatus *from)
{
    g_free((char *)to->trouble);
    *to = *from;
    to->trouble = g_strdup(from->trouble);
}

static bool take_status(CpFollow *follow, const CpFollowStatus *status)
{
    Standby *s = container_of(follow, Standby, follow);

    QEMU_LOCK_GUARD(&s->lock);
    if (status->id != s->status.id) {
        qemu_cond_signal(&s->changed);
    }
    copy_status(&s->status, status);
    return !s->stop;
}

static void name_images(Standby *s, const CpManifest *whole, const char *member)
{
    g_autoptr(CpManifest) vm = cp_member_view(whole, member, NULL);
    g_autoptr(CpMachine) machine =
        vm ? cp_machine_read(s->follow.dest, vm, NULL) : NULL;

    for (CpDriveList *l = machine ? machine->drives : NULL; l; l = l->next) {
        const CpBacking *image = cp_drive_backing(vm, l->value);

        if (image && g_hash_table_add(s->images, g_strdup(image->digest))) {
            QEMU_LOCK_GUARD(&s->lock);
            g_ptr_array_add(s->notes, g_strdup_printf(
                "A load from the copy also needs the backing image '%s', which "
                "is not copied", image->path ?: image->name));
        }
    }
}

static void arrived(CpFollow *follow, const CpManifest *manifest)
{
    Standby *s = container_of(follow, Standby, follow);
    g_autoptr(CpGroup) group = cp_is_group(manifest)
        ? cp_group_read(follow->dest, manifest, NULL) : NULL;

    if (!group) {
        name_images(s, manifest, NULL);
    }
    for (CpMemberList *l = group ? group->members : NULL; l; l = l->next) {
        name_images(s, manifest, l->value->name);
    }
}

static void *follow_thread(void *opaque)
{
    Standby *s = opaque;
    Error *err = NULL;

    cp_store_follow(&s->follow, &err);
    QEMU_LOCK_GUARD(&s->lock);
    error_propagate(&s->err, err);
    s->ended = true;
    qemu_cond_signal(&s->changed);
    return NULL;
}

static void print_json(const CpFollowStatus *status, int64_t now)
{
    g_autoptr(JSONWriter) json = json_writer_new(false);

    json_writer_start_object(json, NULL);
    if (status->id != CP_NO_ID) {
        json_writer_int64(json, "id", status->id);
        json_writer_int64(json, "time-us", status->time_us);
    }
    if (status->current_at != CP_NEVER) {
        json_writer_int64(json, "behind-us", now - status->current_at);
    }
    if (status->source_id != CP_NO_ID) {
        json_writer_int64(json, "source-id", status->source_id);
        json_writer_int64(json, "idle-us", now - status->news_at);
        json_writer_uint64(json, "missing", status->missing);
    }
    json_writer_uint64(json, "copied", status->copied);
    json_writer_uint64(json, "fetched-bytes", status->fetched_bytes);
    if (status->trouble) {
        json_writer_str(json, "trouble", status->trouble);
    }
    json_writer_end_object(json);
    puts(json_writer_get(json));
}

static char *describe(const CpFollowStatus *status, int64_t now)
{
    g_autofree char *size = format_size(status->fetched_bytes);
    GString *text = g_string_new(NULL);
    int64_t idle = (now - status->news_at) / G_USEC_PER_SEC;

    if (status->id == CP_NO_ID) {
        g_string_printf(text, "No checkpoint yet");
    } else if (status->current_at == CP_NEVER) {
        g_string_printf(text, "At checkpoint %" PRId64 ", not caught up yet",
                        status->id);
    } else {
        g_string_printf(text, "At checkpoint %" PRId64 ", %.2f s behind",
                        status->id,
                        (double)(now - status->current_at) / G_USEC_PER_SEC);
    }
    if (status->id != CP_NO_ID && status->id == status->source_id &&
        idle >= 2 && !status->trouble) {
        g_string_append_printf(text, "; no new one for %" PRId64 " s", idle);
    }
    g_string_append_printf(text, "; fetched %s", size);
    return g_string_free(text, false);
}

static void show(Standby *s, const CpFollowStatus *status, bool json, bool last)
{
    int64_t now = g_get_monotonic_time();
    g_autofree char *text = describe(status, now);
    const CpFollowStatus *seen = &s->seen;
    bool new_trouble = g_strcmp0(status->trouble, seen->trouble);
    bool due = last || new_trouble ||
               (seen->current_at == CP_NEVER && status->current_at != CP_NEVER);

    if (new_trouble && status->trouble) {
        complain("%s; trying again", status->trouble);
    }
    if (json && (due || status->id != seen->id ||
                 (seen->missing && !status->missing) ||
                 now > s->printed_at + JSON_US)) {
        print_json(status, now);
        s->printed_at = now;
    } else if (!json && (last || (!show_status(text) &&
                                  (due || now > s->printed_at + LINE_US)))) {
        say("%s", text);
        s->printed_at = now;
    }
    fflush(stdout);
    copy_status(&s->seen, status);
}

/* Returns whether the thread has ended.  It never waits for our output. */
static bool tick(Standby *s, bool json, bool give_up)
{
    g_autoptr(GPtrArray) notes = g_ptr_array_new_with_free_func(g_free);
    CpFollowStatus status = {};
    bool ended;

    qemu_mutex_lock(&s->lock);
    if (!s->ended && s->status.id == s->seen.id) {
        qemu_cond_timedwait(&s->changed, &s->lock, TICK_MS);
    }
    copy_status(&status, &s->status);
    ended = s->ended;
    g_ptr_array_extend_and_steal(notes, s->notes);
    s->notes = g_ptr_array_new();
    qemu_mutex_unlock(&s->lock);

    FOR_EACH_POINTER(const char, note, notes) {
        complain("%s", note);
    }
    show(s, &status, json, ended || give_up);
    g_free((char *)status.trouble);
    return ended;
}

static bool watch(Standby *s, bool json, Error **errp)
{
    int64_t deadline = CP_NEVER;
    Error *err = NULL;
    QemuThread thread;

    qemu_thread_create(&thread, "cp-follow", follow_thread, s,
                       QEMU_THREAD_JOINABLE);
    for (bool give_up = false; !tick(s, json, give_up);) {
        if (give_up) {
            abandon(err);
        }
        if (deadline == CP_NEVER &&
            (qatomic_read(&interrupted) || ferror(stdout) ||
             !cp_store_check_no_vm(s->follow.dest, &err))) {
            QEMU_LOCK_GUARD(&s->lock);
            s->stop = true;
            deadline = g_get_monotonic_time() + GRACE_US;
        }
        give_up = g_get_monotonic_time() > deadline;
    }
    qemu_thread_join(&thread);
    error_propagate(&err, s->err);
    error_propagate(errp, err);
    return !err;
}

static char *name_checkpoints(GArray *ids)
{
    const int64_t *id = (int64_t *)ids->data;

    return ids->len == 1
           ? g_strdup_printf("checkpoint %" PRId64, id[0])
           : g_strdup_printf("%u checkpoints (%" PRId64 " to %" PRId64 ")",
                             ids->len, id[0], id[ids->len - 1]);
}

static bool undo_fork(Call *call, CpStore *dest, const CpFork *fork,
                      Error **errp)
{
    g_autoptr(CpStore) aside = NULL;
    g_autofree char *which = NULL;

    if (fork->branch->len) {
        g_autofree char *branch = name_checkpoints(fork->branch);

        complain("Store '%s' keeps %s, which '%s' never got, as a branch",
                 cp_store_path(dest), branch, cp_store_path(call->store));
    }
    if (!fork->own->len) {
        return cp_fork_undo(dest, fork, NULL, errp);
    }
    which = name_checkpoints(fork->own);
    if (!call->aside) {
        error_setg(errp, "Store '%s' has %s of its own; if '%s' is the one to "
                   "go on from, add --set-aside with a new folder for them",
                   cp_store_path(dest), which, cp_store_path(call->store));
        return false;
    }
    aside = open_output_store(call, call->aside, errp);
    if (cp_store_same(aside, call->store)) {
        error_setg(errp, "--set-aside names the source; name a new folder");
        return false;
    }
    if (!aside || !cp_fork_undo(dest, fork, aside, errp)) {
        return false;
    }
    complain("Moved %s of '%s' to '%s'", which, cp_store_path(dest),
             cp_store_path(aside));
    return true;
}

static bool follow(Call *call, CpStore *dest, Error **errp)
{
    struct sigaction action = { .sa_handler = interrupt,
                                .sa_flags = SA_RESTART };
    Standby s = {
        .follow = {
            .source = call->store,
            .dest = dest,
            .keep_last = MAX(call->rules.last, KEEP_LEAST),
            .keep_within_us = call->rules.within_us,
            .wait_us = call->wait_us,
            .report = take_status,
            .arrived = arrived,
        },
        .images = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL),
        .status = { CP_NO_ID, .current_at = CP_NEVER, .source_id = CP_NO_ID },
        .notes = g_ptr_array_new(),
        .printed_at = g_get_monotonic_time(),
    };
    bool ok;

    s.seen = s.status;
    qemu_mutex_init(&s.lock);
    qemu_cond_init(&s.changed);
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    ok = watch(&s, call->json, errp);
    qemu_cond_destroy(&s.changed);
    qemu_mutex_destroy(&s.lock);
    g_hash_table_unref(s.images);
    g_ptr_array_unref(s.notes);
    g_free((char *)s.status.trouble);
    g_free((char *)s.seen.trouble);
    return ok;
}

bool cmd_follow(Call *call, Error **errp)
{
    g_autoptr(CpStore) dest = open_output_store(call, call->args[0], errp);
    CpPin *claim = dest ? cp_follow_claim(call->store, dest, errp) : NULL;
    g_auto(CpFork) fork = {};
    bool ok = claim && cp_fork_find(call->store, dest, &fork, errp) &&
              undo_fork(call, dest, &fork, errp) && follow(call, dest, errp);

    cp_pin_unref(claim);
    return ok;
}
