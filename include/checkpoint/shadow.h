/*
 * KVM's copies of the guest's page tables
 *
 * The vCPUs must be stopped, with their registers fetched.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_SHADOW_H
#define CHECKPOINT_SHADOW_H

typedef enum CpShadows {
    CP_SHADOWS_NONE,
    CP_SHADOWS_64_BIT, /* those that cp_shadow_outdated() knows */
    CP_SHADOWS_ANY,
} CpShadows;

/*
 * What KVM may have of these RAM blocks.  Call this once in each load, with the
 * BQL, and before the dirty log is synced.
 */
CpShadows cp_shadow_survey(GPtrArray *blocks);
/* Could a copy of this page be wrong once it has changed?  For any thread. */
bool cp_shadow_outdated(const void *old_page, const void *new_page);
/* Have KVM drop them all.  Needs the BQL. */
bool cp_shadow_drop(Error **errp);

#endif
