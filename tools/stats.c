/*
 * qemu-cp stats
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "output.h"
#include "qemu-cp.h"

#define NO_TIME INT64_MIN

/* The same calls write the titles, a row of CSV or a JSON object. */
typedef struct Row {
    JSONWriter *json;
    bool titles;
    int cells;
} Row;

void add_counts(CpCounts *sum, const CpManifest *manifest, const char *prefix)
{
    GHashTableIter iter;
    void *name, *value;

    g_hash_table_iter_init(&iter, manifest->maps);
    while (g_hash_table_iter_next(&iter, &name, &value)) {
        const CpMapEntry *entry = value;

        if (g_str_has_prefix(cp_member_map_name(name), prefix)) {
            sum->zeros += entry->counts.zeros;
            sum->duplicates += entry->counts.duplicates;
            sum->deltas += entry->counts.deltas;
            sum->whole += entry->counts.whole;
        }
    }
}

/* Returns whether the cell is to get a value in CSV. */
static bool begin_cell(Row *row, const char *name)
{
    if (!row->json) {
        printf("%s%s", row->cells++ ? "," : "", row->titles ? name : "");
    }
    return !row->json && !row->titles;
}

static void put_optional(Row *row, const char *name, bool known, int64_t value)
{
    if (begin_cell(row, name) && known) {
        printf("%" PRId64, value);
    } else if (row->json && known) {
        json_writer_int64(row->json, name, value);
    }
}

static void put_number(Row *row, const char *name, int64_t value)
{
    put_optional(row, name, true, value);
}

static void print_quoted(const char *raw)
{
    g_autofree char *text = printable(raw, "\n");
    char first = text[strspn(text, "\n ")];

    /* A spreadsheet runs what starts like a formula, even in quotes. */
    fputs(first && strchr("=+-@", first) ? "\"'" : "\"", stdout);
    for (const char *p = text; *p; p++) {
        if (*p == '"') {
            putchar('"');
        }
        putchar(*p);
    }
    putchar('"');
}

static void put_text(Row *row, const char *name, const char *text)
{
    if (begin_cell(row, name) && text) {
        print_quoted(text);
    } else if (row->json && text) {
        json_writer_str(row->json, name, text);
    }
}

static void put_row(Row row, const CpManifest *manifest, bool labelled,
                    int64_t parent_time_us)
{
    g_autofree char *time = format_iso_time(manifest->time_us);
    CpCounts ram = {}, disk = {};

    add_counts(&ram, manifest, CP_RAM_PREFIX);
    add_counts(&disk, manifest, CP_DISK_PREFIX);

    if (row.json) {
        json_writer_start_object(row.json, NULL);
    }
    put_number(&row, "id", manifest->id);
    put_optional(&row, "parent", manifest->parent != CP_NO_ID,
                 manifest->parent);
    put_text(&row, "label", labelled ? manifest->label : NULL);
    put_text(&row, "time", time);
    put_number(&row, "time-us", manifest->time_us);
    put_number(&row, "guest-ns", manifest->guest_ns);
    put_optional(&row, "interval-us", parent_time_us != NO_TIME,
                 manifest->time_us - parent_time_us);
    put_number(&row, "pause-us", manifest->pause_us);
    put_number(&row, "write-us", manifest->write_us);
    put_number(&row, "dirty-pages", manifest->dirty_pages);
    put_number(&row, "dirty-blocks", manifest->dirty_blocks);
    put_number(&row, "zero-chunks", ram.zeros + disk.zeros);
    put_number(&row, "duplicate-chunks", ram.duplicates + disk.duplicates);
    put_number(&row, "delta-chunks", ram.deltas + disk.deltas);
    put_number(&row, "whole-chunks", ram.whole + disk.whole);
    put_number(&row, "stored-bytes", manifest->stored_bytes);
    put_number(&row, "zero-pages", ram.zeros);
    put_number(&row, "duplicate-pages", ram.duplicates);
    put_number(&row, "new-pages", ram.deltas + ram.whole);
    put_number(&row, "zero-blocks", disk.zeros);
    put_number(&row, "duplicate-blocks", disk.duplicates);
    put_number(&row, "new-blocks", disk.deltas + disk.whole);
    if (row.json) {
        json_writer_end_object(row.json);
    } else {
        putchar('\n');
    }
}

/* Returns how many checkpoints could not be read. */
static unsigned put_rows(Call *call, GArray *list)
{
    g_autofree int64_t *times = g_new(int64_t, list->len);
    const CpListed *all = (CpListed *)list->data;
    unsigned damaged = 0;

    for (unsigned i = 0; i < list->len; i++) {
        g_autoptr(Error) err = NULL;
        g_autoptr(CpManifest) manifest =
            cp_store_get_unless_pruned(call->store, &all[i], &err);

        times[i] = manifest ? manifest->time_us : NO_TIME;
        if (manifest) {
            const CpListed *parent = cp_listed_find(list, manifest->parent);

            put_row((Row) { call->json }, manifest, all[i].labelled,
                    parent ? times[parent - all] : NO_TIME);
        } else if (err) {
            complain("Checkpoint %" PRId64 ": %s", all[i].id,
                     error_get_pretty(err));
            damaged++;
        }
    }
    return damaged;
}

bool cmd_stats(Call *call, Error **errp)
{
    g_autoptr(GArray) list = cp_store_list(call->store, errp);
    g_autoptr(CpManifest) blank = cp_manifest_new();
    unsigned damaged;

    if (!list) {
        return false;
    }
    if (call->json) {
        json_writer_start_array(call->json, NULL);
    } else {
        put_row((Row) { .titles = true }, blank, false, NO_TIME);
    }
    damaged = put_rows(call, list);
    if (call->json) {
        json_writer_end_array(call->json);
    }
    if (damaged) {
        error_setg(errp, "Damage has kept %u of %u checkpoints out of the "
                   "figures", damaged, list->len);
    }
    return !damaged;
}
