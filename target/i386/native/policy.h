/*
 * Choosing when a stretch begins
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_POLICY_H
#define CP_NATIVE_POLICY_H

#include "stretch.h"

/* No block has more instructions, so none is cut short for such a wait. */
#define CP_WAIT_MIN 512

typedef struct CpPolicy CpPolicy;

CpPolicy *cp_policy_new(void); /* for g_free() */

/* User code goes on at @pc: how many instructions should TCG run first? */
int64_t cp_policy_wait(const CpPolicy *policy, uint64_t pc);
/* That wait ends early once TCG has had to translate so many blocks. */
int cp_policy_worth_blocks(const CpPolicy *policy);
/* What became of that: a stretch, or NULL if none could begin... */
void cp_policy_learn(CpPolicy *policy, uint64_t pc, const CpStretch *stretch);
/* ...or the kernel took over after so many instructions. */
void cp_policy_missed(CpPolicy *policy, uint64_t pc, int64_t instructions,
                      bool by_syscall);

#endif
