/*
 * Which checkpoints stay as a history grows
 *
 * The rules are those of restic, and docs/history.md has them.  Checkpoints are
 * given in the order in which they were taken, whatever their times say.  QEMU
 * gives each as it comes and qemu-cp prune gives all at once, to the same end.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_STORE_RETENTION_H
#define CP_STORE_RETENTION_H

typedef enum CpPeriod {
    CP_MINUTE,
    CP_HOUR,
    CP_DAY,
    CP_PERIODS,
} CpPeriod;

/* What any rule keeps stays.  A rule that is 0 keeps nothing. */
typedef struct CpRules {
    uint64_t last;
    int64_t within_us;
    uint64_t periods[CP_PERIODS]; /* the last checkpoint of so many of each */
} CpRules;

/* Does any rule look at the time? */
bool cp_rules_by_age(const CpRules *rules);

typedef struct CpRetention CpRetention;

/* Hours and days are those of the local time zone. */
CpRetention *cp_retention_new(const CpRules *rules);
void cp_retention_free(CpRetention *retention);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(CpRetention, cp_retention_free)

/*
 * Add the next checkpoint, and append to @released, as int64_t, the ids that no
 * rule keeps any more.  One whose time is after @now_us makes no other too old.
 */
void cp_retention_add(CpRetention *retention, int64_t id, int64_t time_us,
                      int64_t now_us, GArray *released);

#endif
