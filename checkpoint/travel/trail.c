/*
 * Checking a run from a waypoint against the run from the store
 *
 * Some devices do not come out of a load as they went into the save.  A
 * recording allows for that at its checkpoints, but knows nothing of waypoints.
 * And a waypoint leaves the disks as they are, later writes included.
 *
 * So a run from the store lays a trail: a hash of each thing that the guest
 * gets from a device.  A run from a waypoint has the very same vCPUs and RAM,
 * and is right for as long as it gets the same things.  It is given up at the
 * first that differs, or at the trail's end.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <xxhash.h>
#include "system/replay.h"
#include "replay/replay-internal.h"
#include "internal.h"

#define MAX_CLUES (1 << 24)

typedef struct Clue {
    uint32_t event; /* of the replay log, during which it came */
    uint32_t hash;
} Clue;

static struct {
    GArray *clues;
    CpPlace end;
    bool enabled;

    bool followed;
    size_t next;
    bool missed;
} trail;

void cp_trail_restart(void)
{
    g_clear_pointer(&trail.clues, g_array_unref);
    trail = (typeof(trail)) {
        .clues = g_array_new(false, false, sizeof(Clue)),
    };
}

void cp_trail_enable(bool on)
{
    trail.enabled = on;
}

void cp_trail_follow(size_t index)
{
    trail.followed = true;
    trail.next = index;
    trail.missed = false;
}

size_t cp_trail_index(void)
{
    return trail.next;
}

bool cp_trail_is_followed(void)
{
    return trail.followed;
}

static const Clue *next_clue(void)
{
    return trail.next < trail.clues->len
           ? &g_array_index(trail.clues, Clue, trail.next) : NULL;
}

void cp_trail_note(uint64_t address, const void *data, size_t size)
{
    Clue clue;

    if (!replay_mutex_locked() || !trail.enabled) {
        return;
    }
    clue.event = replay_state.current_event;
    clue.hash = XXH3_64bits_withSeed(data, size, address);
    if (trail.followed) {
        trail.missed |= !next_clue() ||
                        memcmp(next_clue(), &clue, sizeof(clue));
    } else if (trail.next < MAX_CLUES) {
        g_array_append_val(trail.clues, clue);
    }
    trail.next++;
    /* QEMU exits if a guest asks for a random number that the log lacks. */
    if (trail.missed && current_cpu) {
        cpu_exit(current_cpu);
    }
}

bool cp_trail_holds(void)
{
    return !trail.missed &&
           !(next_clue() && next_clue()->event < replay_state.current_event);
}

bool cp_trail_extend(CpPlace place)
{
    if (!trail.followed && trail.next <= MAX_CLUES) {
        trail.end = place;
    }
    return !cp_place_before(trail.end, place);
}

CpPlace cp_trail_end(void)
{
    return trail.end;
}
