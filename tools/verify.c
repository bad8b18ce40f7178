/*
 * qemu-cp verify
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "output.h"
#include "qemu-cp.h"

typedef struct Damage {
    int64_t id;
    const char *why; /* interned */
} Damage;

typedef struct Findings {
    bool quiet;
    GArray *damaged; /* of Damage */
    GPtrArray *other;
} Findings;

static void note_damage(void *opaque, int64_t id, const char *why)
{
    Findings *findings = opaque;
    Damage damage = { id, g_intern_string(why) };

    if (id == CP_NO_ID) {
        g_ptr_array_add(findings->other, g_strdup(why));
    } else {
        g_array_append_val(findings->damaged, damage);
    }
    if (!findings->quiet && id == CP_NO_ID) {
        say("%s", why);
    } else if (!findings->quiet) {
        say("Checkpoint %" PRId64 ": %s", id, why);
    }
}

static void write_json(JSONWriter *json, const Findings *findings,
                       const CpVerified *verified)
{
    json_writer_start_object(json, NULL);
    json_writer_bool(json, "ok",
                     !findings->damaged->len && !findings->other->len);
    json_writer_uint64(json, "checkpoints", verified->checkpoints);
    json_writer_uint64(json, "chunks", verified->chunks);
    json_writer_start_array(json, "damaged");
    FOR_EACH_ELEMENT(const Damage, damage, findings->damaged) {
        json_writer_start_object(json, NULL);
        json_writer_int64(json, "id", damage->id);
        json_writer_str(json, "error", damage->why);
        json_writer_end_object(json);
    }
    json_writer_end_array(json);
    json_writer_start_array(json, "other-damage");
    FOR_EACH_POINTER(const char, why, findings->other) {
        json_writer_str(json, NULL, why);
    }
    json_writer_end_array(json);
    json_writer_end_object(json);
}

bool cmd_verify(Call *call, Error **errp)
{
    g_autoptr(GArray) damaged = g_array_new(false, false, sizeof(Damage));
    g_autoptr(GPtrArray) other = g_ptr_array_new_with_free_func(g_free);
    Findings findings = { call->json, damaged, other };
    g_autofree char *count = NULL;
    CpVerified verified;

    if (!cp_store_verify(call->store, note_damage, &findings, show_progress,
                         &verified, errp)) {
        return false;
    }
    if (call->json) {
        write_json(call->json, &findings, &verified);
    }

    count = format_count(damaged->len ?: verified.checkpoints, "checkpoint");
    if (damaged->len) {
        error_setg(errp, "Damage affects %s; any others still load.  Prune "
                   "the damaged ones (with --drop-labelled if need be); a copy "
                   "from another store then brings them back", count);
    } else if (other->len) {
        error_setg(errp, "The store has damage that affects none of its %s",
                   count);
    } else if (!call->json) {
        say("Read %s in %" PRIu64 " chunks: no damage", count, verified.chunks);
    }
    return !damaged->len && !other->len;
}
