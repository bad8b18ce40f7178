/*
 * Telling whether a checkpoint's guest had powered off or crashed
 *
 * Only the description of the machine says so, and parsing one takes far longer
 * than all else that list does with a checkpoint.  But most checkpoints share
 * theirs with others, and a search of the text rules out nearly all the rest.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "listing.h"

typedef struct Seen {
    CpRef description; /* first, since it is the key */
    CpGuestState state;
} Seen;

static bool has_text(GBytes *json, const char *text)
{
    size_t size;
    const void *data = g_bytes_get_data(json, &size);

    return size && memmem(data, size, text, strlen(text));
}

static CpGuestState read_state(CpStore *store, const CpManifest *manifest)
{
    g_autoptr(GBytes) json = cp_store_read_blob(store, manifest, CP_MACHINE_MAP,
                                                CP_DESCRIPTION_MAX, NULL);
    g_autoptr(CpMachine) machine = NULL;

    if (json && (has_text(json, "\"crash\"") ||
                 !has_text(json, "\"powered-off\": false"))) {
        machine = cp_machine_read(store, manifest, NULL);
    }
    return (CpGuestState) {
        .powered_off = machine && machine->powered_off,
        .crash = machine ? g_intern_string(machine->crash) : NULL,
    };
}

static CpGuestState state_of_vm(CpListing *listing, const CpManifest *manifest)
{
    const CpMapRoot *root = manifest
        ? cp_manifest_map(manifest, CP_MACHINE_MAP, NULL) : NULL;
    Seen *seen;

    if (!root) {
        return (CpGuestState) {};
    }
    if (!listing->states) {
        listing->states = g_hash_table_new_full(g_int64_hash, g_int64_equal,
                                                g_free, NULL);
    }
    seen = g_hash_table_lookup(listing->states, &root->ref);
    if (!seen) {
        seen = g_new(Seen, 1);
        *seen = (Seen) { root->ref, read_state(listing->store, manifest) };
        g_hash_table_add(listing->states, seen);
    }
    return seen->state;
}

CpGuestState cp_guest_state(CpListing *listing, const CpManifest *manifest)
{
    g_autoptr(CpGroup) group = NULL;
    CpGuestState whole;

    if (!cp_is_group(manifest)) {
        return state_of_vm(listing, manifest);
    }
    group = cp_group_read(listing->store, manifest, NULL);
    whole = (CpGuestState) { .powered_off = group && group->members };
    for (CpMemberList *l = group ? group->members : NULL; l; l = l->next) {
        g_autoptr(CpManifest) vm = cp_member_view(manifest, l->value->name,
                                                  NULL);
        CpGuestState state = state_of_vm(listing, vm);

        whole.powered_off &= state.powered_off;
        whole.crash = whole.crash ?: state.crash;
    }
    return whole;
}
