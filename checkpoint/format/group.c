/*
 * A group's checkpoint: its members' maps, under one id
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/qapi-visit-checkpoint-group.h"
#include "format.h"

#define CP_GROUP_MAP "group"
#define CP_MEMBER_PREFIX "vm/"

#define NAME_LENGTH_MAX 32

bool cp_member_name_check(const char *name, Error **errp)
{
    size_t length = strspn(name, G_CSET_a_2_z G_CSET_A_2_Z G_CSET_DIGITS "-_");

    if (!length || length > NAME_LENGTH_MAX || name[length]) {
        error_setg(errp, "A member's name has 1 to %d letters, digits, '-' and "
                   "'_'; '%s' has not", NAME_LENGTH_MAX, name);
        return false;
    }
    return true;
}

bool cp_is_group(const CpManifest *manifest)
{
    return cp_manifest_map(manifest, CP_GROUP_MAP, NULL);
}

CpGroup *cp_group_read(CpStore *store, const CpManifest *manifest, Error **errp)
{
    Visitor *v = cp_description_open(store, manifest, CP_GROUP_MAP, errp);
    CpGroup *group = NULL;

    if (v) {
        visit_type_CpGroup(v, NULL, &group, errp);
        visit_free(v);
    }
    return group;
}

const char *cp_member_map_name(const char *name)
{
    const char *slash = g_str_has_prefix(name, CP_MEMBER_PREFIX)
                        ? strchr(name + strlen(CP_MEMBER_PREFIX), '/') : NULL;

    return slash ? slash + 1 : name;
}

/* Copy the maps whose names start with @old, giving them @new instead. */
static void copy_maps(const CpManifest *from, const char *old, CpManifest *to,
                      const char *new)
{
    GHashTableIter iter;
    void *name, *entry;

    g_hash_table_iter_init(&iter, from->maps);
    while (g_hash_table_iter_next(&iter, &name, &entry)) {
        if (g_str_has_prefix(name, old)) {
            g_hash_table_insert(to->maps,
                                g_strconcat(new, name + strlen(old), NULL),
                                g_memdup2(entry, sizeof(CpMapEntry)));
        }
    }
}

CpManifest *cp_member_view(const CpManifest *manifest, const char *member,
                           Error **errp)
{
    g_autofree char *prefix = NULL;
    g_autoptr(CpManifest) view = NULL;
    GHashTable *maps;

    if (!member) {
        return cp_manifest_ref((CpManifest *)manifest);
    }
    prefix = g_strconcat(CP_MEMBER_PREFIX, member, "/", NULL);
    view = cp_manifest_new();
    maps = view->maps;
    *view = *manifest;
    view->maps = maps;
    view->label = g_strdup(manifest->label);
    view->member = g_strdup(member);
    cp_pin_ref(view->pin);
    copy_maps(manifest, prefix, view, "");
    if (!g_hash_table_size(maps)) {
        error_setg(errp, "Checkpoint %" PRId64 " has no member '%s'",
                   manifest->id, member);
        return NULL;
    }
    return g_steal_pointer(&view);
}

static bool add_member(CpStore *store, CpManifest *whole, CpMember *member,
                       Error **errp)
{
    g_autofree char *prefix = g_strconcat(CP_MEMBER_PREFIX, member->name, "/",
                                          NULL);
    g_autoptr(CpManifest) twin = cp_member_view(whole, member->name, NULL);
    g_autoptr(CpManifest) share = NULL;

    if (twin) {
        error_setg(errp, "Member '%s' is given twice", member->name);
        return false;
    }
    share = cp_member_name_check(member->name, errp)
            ? cp_store_get_prepared(store, member->part, errp) : NULL;
    if (!share) {
        return false;
    }
    if (share->time_us != member->time_us) {
        error_setg(errp, "The part of member '%s' is not in this store",
                   member->name);
        return false;
    }
    copy_maps(share, "", whole, prefix);
    whole->time_us = MIN(whole->time_us, share->time_us);
    whole->guest_ns = MAX(whole->guest_ns, share->guest_ns);
    whole->pause_us = MAX(whole->pause_us, share->pause_us);
    whole->dirty_pages += share->dirty_pages;
    whole->dirty_blocks += share->dirty_blocks;
    whole->stored_bytes += member->stored_bytes;
    member->part = 0;
    g_clear_pointer(&member->timeline, qapi_free_CpTimeline);
    return true;
}

/*
 * Are both on the same timeline?  If @a took no part in the first checkpoint
 * that @b committed on it, then @a was loaded later than @b, and they are not.
 */
static bool in_step(const CpTimeline *a, const CpTimeline *b)
{
    return a->origin == b->origin && a->generation == b->generation &&
           (!a->generation || !b->first_commit ||
            a->first_freeze <= b->first_commit);
}

static bool check_timelines(CpMemberList *members, Error **errp)
{
    for (CpMemberList *a = members; a; a = a->next) {
        if (!a->value->timeline) {
            error_setg(errp, "Give the part of member '%s' as prepare-cp has "
                       "returned it", a->value->name);
            return false;
        }
        for (CpMemberList *b = members; b != a; b = b->next) {
            if (!in_step(a->value->timeline, b->value->timeline) ||
                !in_step(b->value->timeline, a->value->timeline)) {
                error_setg(errp, "Members '%s' and '%s' are at different "
                           "times since a load; stop all members, and load "
                           "the same checkpoint in each", b->value->name,
                           a->value->name);
                return false;
            }
        }
    }
    return true;
}

int64_t cp_group_commit(CpStore *store, CpWriter *writer, CpMemberList *members,
                        int64_t parent, const char *label, int64_t since,
                        Error **errp)
{
    g_autoptr(CpManifest) whole = cp_manifest_new();
    g_autoptr(GBytes) json = NULL;
    CpGroup *group = &(CpGroup) { .members = members };
    Visitor *v;

    if (!check_timelines(members, errp)) {
        return CP_NO_ID;
    }
    whole->parent = parent;
    whole->label = g_strdup(label);
    whole->time_us = INT64_MAX;
    for (CpMemberList *l = members; l; l = l->next) {
        if (!add_member(store, whole, l->value, errp)) {
            return CP_NO_ID;
        }
    }
    v = cp_description_new();
    visit_type_CpGroup(v, NULL, &group, &error_abort);
    json = cp_description_close(v);
    return cp_writer_commit_prepared(writer, whole, CP_GROUP_MAP, json, since,
                                     errp) ? whole->id : CP_NO_ID;
}
