/*
 * Choosing the checkpoint to go back to after a crash
 *
 * The newest is too likely to hold the error already, so the one before is
 * first.  If the guest crashes again before it is well past that point, the
 * next is one further back.  Meanwhile no periodic checkpoint pushes out the
 * older ones.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/recovery.h"
#include "qemu/timer.h"

#define LINE_LENGTH 8

/*
 * Some ancestors of the VM, the newest first, and NULL after the last.  Their
 * pins outlast `keep`.
 */
typedef struct Line {
    CpManifest *at[LINE_LENGTH];
} Line;

static struct {
    CpStore *store; /* NULL while off */
    int length;
    Line now;
    Line at_beat; /* all since may be of a guest that hangs */

    Line tried; /* from the one last chosen on */
    bool taken_since;
    int64_t probation_ns; /* its end, in the guest's time */
} recovery;

/* Make @line @first, if that is not NULL, and then @rest from @skip on. */
static void set_line(Line *line, CpManifest *first, const Line *rest, int skip)
{
    Line old = *line;
    Line next = { { first } };

    for (int i = !!first; rest && i < recovery.length && skip < LINE_LENGTH;) {
        next.at[i++] = rest->at[skip++];
    }
    for (int i = 0; i < LINE_LENGTH; i++) {
        line->at[i] = cp_manifest_ref(next.at[i]);
    }
    for (int i = 0; i < LINE_LENGTH; i++) {
        cp_manifest_unref(old.at[i]);
    }
}

/* From the store, where the line has no more. */
static CpManifest *second_of(Line *line)
{
    if (line->at[0] && !line->at[1] && line->at[0]->parent != CP_NO_ID) {
        line->at[1] = cp_store_get(recovery.store, line->at[0]->parent, NULL);
    }
    return line->at[1];
}

void cp_recovery_start(CpStore *store, int64_t keep)
{
    recovery.store = cp_store_ref(store);
    recovery.length = CLAMP(keep, 2, LINE_LENGTH);
}

void cp_recovery_stop(void)
{
    cp_recovery_note_loaded(NULL);
    g_clear_pointer(&recovery.store, cp_store_unref);
}

bool cp_recovery_on(void)
{
    return recovery.store;
}

bool cp_recovery_on_probation(void)
{
    return recovery.tried.at[0] &&
           qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) < recovery.probation_ns;
}

void cp_recovery_note_taken(CpManifest *manifest)
{
    if (recovery.store) {
        set_line(&recovery.now, manifest, &recovery.now, 0);
        recovery.taken_since = true;
        if (!cp_recovery_on_probation()) {
            set_line(&recovery.tried, NULL, NULL, 0);
        }
    }
}

void cp_recovery_note_loaded(CpManifest *manifest)
{
    if (recovery.store) {
        set_line(&recovery.now, manifest, NULL, 0);
        set_line(&recovery.at_beat, NULL, NULL, 0);
        set_line(&recovery.tried, NULL, NULL, 0);
    }
}

void cp_recovery_note_beat(void)
{
    if (recovery.at_beat.at[0] != recovery.now.at[0]) {
        set_line(&recovery.at_beat, NULL, &recovery.now, 0);
    }
}

static bool allowed(const CpManifest *manifest, int64_t floor)
{
    return manifest && manifest->id >= floor;
}

CpManifest *cp_recovery_choose(CpCrash crash, int64_t floor)
{
    int64_t now = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);
    bool again = recovery.tried.at[0] &&
                 (!recovery.taken_since || cp_recovery_on_probation());
    Line *line = again ? &recovery.tried :
                 crash == CP_CRASH_HEARTBEAT &&
                 allowed(recovery.at_beat.at[0], floor) ? &recovery.at_beat
                                                        : &recovery.now;
    int index = again || allowed(second_of(line), floor);
    CpManifest *chosen = index ? second_of(line) : line->at[0];

    if (!allowed(chosen, floor)) {
        return NULL;
    }
    set_line(&recovery.tried, NULL, line, index);
    set_line(&recovery.now, NULL, &recovery.tried, 0);
    set_line(&recovery.at_beat, NULL, &recovery.tried, 0);
    recovery.taken_since = false;
    /* A guest does not run at just the same speed twice. */
    recovery.probation_ns = MAX(again ? recovery.probation_ns : 0,
                                now + (now - chosen->guest_ns) / 2);
    return cp_manifest_ref(chosen);
}
