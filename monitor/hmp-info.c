/*
 * HMP's "info cp"
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/hmp.h"
#include "cp/checkpoint/engine/engine.h"
#include "monitor/monitor.h"
#include "qemu/cutils.h"

static void print_reached(Monitor *mon, const CpReached *reached)
{
    monitor_printf(mon, "Ran to checkpoint %" PRId64 ": %s, after %" PRId64
                   " instructions%s%s\n", reached->id, CpEnd_str(reached->end),
                   reached->instructions, reached->reason ? "; " : "",
                   reached->reason ?: "");
}

static void print_last(Monitor *mon, const CpInfo *last)
{
    g_autofree char *stored = size_to_str(last->stored_bytes);

    monitor_printf(mon, "Last: checkpoint %" PRId64, last->id);
    if (last->label) {
        monitor_printf(mon, " '%s'", last->label);
    }
    monitor_printf(mon, ", pause %.2f ms, %" PRId64 " pages, %" PRId64
                   " disk blocks, %s written in %.1f ms\n",
                   last->pause_us / 1e3, last->dirty_pages, last->dirty_blocks,
                   stored, last->write_us / 1e3);
}

static void add_count(GString *rules, int64_t count, const char *kind)
{
    if (count) {
        g_string_append_printf(rules, "%" PRId64 " %s, ", count, kind);
    }
}

static void print_rules(Monitor *mon, const CpStatus *s)
{
    g_autoptr(GString) rules = g_string_new(NULL);

    if (s->has_keep) {
        g_string_append_printf(rules, "the newest %" PRId64 ", ", s->keep);
    }
    if (s->keep_within) {
        g_string_append_printf(rules, "all within %s, ", s->keep_within);
    }
    add_count(rules, s->keep_minutely, "minutely");
    add_count(rules, s->keep_hourly, "hourly");
    add_count(rules, s->keep_daily, "daily");
    if (rules->len) {
        monitor_printf(mon, "Keeping: %sand the labelled ones\n", rules->str);
    }
}

void hmp_info_cp(Monitor *mon, const QDict *qdict)
{
    g_autoptr(CpStatus) s = cp_status();
    g_autofree char *stored = size_to_str(s->stored_bytes);

    monitor_printf(mon, "Checkpointing: %s\n", s->active ? "on" : "off");
    if (s->store) {
        const char *io = s->io_uring ? " (io_uring)" : " (plain writes)";

        monitor_printf(mon, "Store: %s%s%s\n", s->store,
                       s->encrypted ? ", encrypted" : "", s->active ? io : "");
    } else if (s->in_memory) {
        monitor_printf(mon, "Store: in memory\n");
    }
    if (s->active) {
        monitor_printf(mon, "Interval: %" PRId64 " ms%s", s->interval,
                       s->interval ? "" : " (on request)");
        if (s->has_max_pause) {
            monitor_printf(mon, ", max-pause: %g ms", s->max_pause);
        }
        monitor_printf(mon, "\n");
    }
    if (s->active && s->interval && s->has_interval_us) {
        monitor_printf(mon, "Interval achieved: %.1f ms\n",
                       s->interval_us / 1e3);
    }
    if (s->has_interval) {
        monitor_printf(mon, "Completed: %" PRId64, s->completed);
        if (s->has_count) {
            monitor_printf(mon, " of %" PRId64, s->count);
        }
        monitor_printf(mon, ", %s stored, longest pause %.2f ms\n", stored,
                       s->longest_pause_us / 1e3);
    }
    print_rules(mon, s);
    if (s->last) {
        print_last(mon, s->last);
    }
    if (s->has_parent) {
        monitor_printf(mon, "The VM descends from checkpoint %" PRId64 "\n",
                       s->parent);
    }
    if (s->load && s->load->lazy) {
        monitor_printf(mon, "Load: lazy, through userfaultfd; %s\n",
                       s->load->pending ? "RAM is still coming in" : "done");
    } else if (s->load && s->load->has_pages) {
        monitor_printf(mon, "Load: a rollback of %" PRId64 " pages%s\n",
                       s->load->pages, s->load->reset ? ", with a reset" : "");
    } else if (s->load) {
        monitor_printf(mon, "Load: all at once, since %s\n", s->load->reason);
    }
    if (s->load && s->load->shared) {
        monitor_printf(mon, "RAM is shared with other clones\n");
    }
    if (s->load && s->load->not_shared) {
        monitor_printf(mon, "Not shared: %s\n", s->load->not_shared);
    }
    for (CpOverlayInfoList *l = s->overlays; l; l = l->next) {
        monitor_printf(mon, "Overlay of drive '%s': %s%s\n", l->value->drive,
                       l->value->file,
                       l->value->written ? "" : " (from the first write on)");
    }
    if (s->no_count) {
        monitor_printf(mon, "Instructions are not counted: %s\n", s->no_count);
    }
    if (s->native) {
        monitor_printf(mon, "Native: %" PRId64 " stretches in %.2f s%s%s\n",
                       s->native->stretches, s->native->ns / 1e9,
                       s->native->error ? "; off, since " : "",
                       s->native->error ?: "");
    }
    if (s->has_instructions) {
        monitor_printf(mon, "Running to a checkpoint: %" PRId64 " instructions "
                       "so far\n", s->instructions);
    } else if (s->reached) {
        print_reached(mon, s->reached);
    }
    if (s->member) {
        monitor_printf(mon, "Member of a group: %s\n", s->member);
    }
    for (CpLinkInfoList *l = s->links; l; l = l->next) {
        const CpLinkInfo *link = l->value;

        monitor_printf(mon, "Link %s: %" PRId64 " frames sent, %" PRId64
                       " received, %" PRId64 " lost, %" PRId64 " overflowed, %"
                       PRId64 " malformed, %" PRId64 " mistimed\n", link->id,
                       link->sent, link->received, link->lost,
                       link->overflowed, link->malformed, link->mistimed);
        monitor_printf(mon, "  delay-us=%" PRIu64 " bandwidth=%" PRIu64
                       " loss-ppm=%" PRIu32 " down=%s\n", link->delay_us,
                       link->bandwidth, link->loss_ppm,
                       link->down ? "on" : "off");
    }
    if (s->has_recoveries) {
        monitor_printf(mon, "Recoveries: %" PRId64 "\n", s->recoveries);
    }
    if (s->held) {
        monitor_printf(mon, "Output: %" PRId64 " packets held, %" PRId64
                       " dropped\n", s->held->packets, s->held->dropped);
    }
    if (s->failed) {
        monitor_printf(mon, "Failed: %" PRId64 "\n", s->failed);
    }
    if (s->error) {
        monitor_printf(mon, "Error: %s\n", s->error);
    }
}
