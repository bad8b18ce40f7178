/*
 * Writing and reading landmarks
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <xxhash.h>
#include "cp/checkpoint/replay/replay.h"
#include "cp/util/array.h"
#include "landmark.h"
#include "system/replay.h"
#include "replay/replay-internal.h"

/* As many as fill a log */
#define CHECKS_MAX (1 << 26)

void cp_landmark_init(CpLandmark *mark)
{
    *mark = (CpLandmark) {
        .words = g_array_new(false, false, sizeof(CpCheck)),
        .pages = g_array_new(false, false, sizeof(CpCheck)),
    };
}

void cp_landmark_clear(CpLandmark *mark)
{
    g_array_unref(mark->words);
    g_array_unref(mark->pages);
}

uint64_t cp_page_hash(const void *page)
{
    return XXH3_64bits(page, TARGET_PAGE_SIZE);
}

static void put_checks(const GArray *checks)
{
    replay_put_dword(checks->len);
    FOR_EACH_ELEMENT(CpCheck, check, checks) {
        replay_put_qword(check->address);
        replay_put_qword(check->value);
    }
}

void cp_landmark_put(const CpLandmark *mark)
{
    replay_put_event(EVENT_STRETCH);
    replay_put_byte(mark->end);
    replay_put_dword(mark->ns);
    replay_put_word(mark->flags);
    replay_put_word(mark->mxcsr);
    replay_put_qword(mark->pc);
    if (mark->end == CP_AT_FAULT) {
        return;
    }
    for (int i = 0; i < CPU_NB_REGS; i++) {
        replay_put_qword(mark->regs[i]);
    }
    replay_put_qword(mark->vectors);
    put_checks(mark->words);
    put_checks(mark->pages);
}

static bool get_checks(GArray *checks)
{
    uint32_t count = replay_get_dword();

    if (count > CHECKS_MAX) {
        return false;
    }
    while (count--) {
        CpCheck check;

        check.address = replay_get_qword();
        check.value = replay_get_qword();
        /* This is what reading past the log's end comes to. */
        if (check.address >> TARGET_PHYS_ADDR_SPACE_BITS) {
            return false;
        }
        g_array_append_val(checks, check);
    }
    return true;
}

bool cp_landmark_get(CpLandmark *mark)
{
    g_array_set_size(mark->words, 0);
    g_array_set_size(mark->pages, 0);
    mark->end = replay_get_byte();
    mark->ns = replay_get_dword();
    mark->flags = replay_get_word() & CP_USER_FLAGS;
    mark->mxcsr = replay_get_word();
    mark->pc = replay_get_qword();
    if (mark->end == CP_AT_FAULT) {
        return true;
    }
    for (int i = 0; i < CPU_NB_REGS; i++) {
        mark->regs[i] = replay_get_qword();
    }
    mark->vectors = replay_get_qword();
    return mark->end < CP_AT__MAX && get_checks(mark->words) &&
           get_checks(mark->pages);
}
