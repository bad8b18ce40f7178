/*
 * qemu-cp: its commands, and what they share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef TOOLS_QEMU_CP_H
#define TOOLS_QEMU_CP_H

#include "cp/checkpoint/format/backing.h"
#include "cp/checkpoint/listing/listing.h"
#include "cp/checkpoint/store/retention.h"
#include "qapi/error.h"
#include "qobject/json-writer.h"

typedef enum ExportKind {
    EXPORT_RAM,
    EXPORT_CORE,
    EXPORT_DISK,
} ExportKind;

typedef struct Export {
    ExportKind kind;
    const char *drive; /* for EXPORT_DISK */
    const char *path;
} Export;

/* The command line, with the STORE that it names first. */
typedef struct Call {
    CpStore *store;
    const char *args[2]; /* those after STORE, or NULL */
    JSONWriter *json; /* NULL without --json */
    const char *member;
    GBytes *key; /* from --key-file, or NULL */
    GBytes *output_key; /* for the images and stores that are made, or NULL */
    bool plain;

    GPtrArray *lists; /* each LIST of --keep or --checkpoints */
    CpRules rules;
    bool drop_labelled;
    bool dry_run;
    bool standalone;
    bool follow;
    const char *aside; /* or NULL */
    int64_t wait_us; /* negative without --wait */
    GArray *exports;
    const char *format; /* of disks, or NULL */
    bool paging;
    const char *overlay;
    bool only_overlays;
} Call;

/*
 * A command prints text, or else writes a whole document to @call->json.  One
 * that fails has either finished that or not begun it.  Only cmd_follow()
 * prints JSON itself, an object a line.
 */
typedef bool CommandFunc(Call *call, Error **errp);

CommandFunc cmd_copy, cmd_diff, cmd_export, cmd_follow, cmd_info, cmd_list;
CommandFunc cmd_prune, cmd_stats, cmd_verify;

/* Exit with status 2. */
G_NORETURN void wrong_call(const char *fmt, ...) G_GNUC_PRINTF(1, 2);
/* Exit, with @err if it is not NULL, while another thread may still run. */
G_NORETURN void abandon(Error *err);

/* copy.c */

/* Open or create a store to copy to, with the passphrase for what is written */
CpStore *open_output_store(Call *call, const char *path, Error **errp);

/* select.c */

/* The checkpoint that the id or label @name means, or its --member. */
CpManifest *select_one(Call *call, const char *name, Error **errp);
/* A bit for each of @list, set if one of @call's lists has it. */
unsigned long *select_many(Call *call, GArray *list, Error **errp);

/* overlays.c: what loaded VMs have written, and no checkpoint has */

/* The store's, and those that this user's VMs could not put there. */
GArray *overlays_of(Call *call);
/* Remove the unwritten ones that killed VMs have left in @store. */
void overlays_tidy(CpStore *store);

/* stats.c */

/* Add what became of the blocks of the maps whose names start with @prefix. */
void add_counts(CpCounts *sum, const CpManifest *manifest, const char *prefix);

#endif
