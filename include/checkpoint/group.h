/*
 * What others call of checkpoint/group/: checkpoints of a network of VMs
 *
 * They need the BQL unless they say otherwise.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_GROUP_H
#define CHECKPOINT_GROUP_H

#include "qapi/qapi-types-checkpoint-group.h"
#include "qemu/atomic.h"

struct CpRequest;
struct Netdev;

/* The options of a request that cp_serve_member() serves */
typedef struct CpMemberCommand {
    enum CpMemberStep {
        CP_MEMBER_ARM, /* answered with the epoch in the place of an id */
        CP_MEMBER_FREEZE,
        CP_MEMBER_PREPARE,
        CP_MEMBER_COMMIT,
        CP_MEMBER_ABORT,
    } step;
    union {
        struct CpArmOptions *arm;
        struct CpFreezeOptions *freeze;
        struct CpMember *prepared; /* to be filled in */
        struct CpCommitOptions *commit;
        int64_t epoch;
    };
} CpMemberCommand;

void coroutine_fn cp_serve_member(struct CpRequest *req);
/* Refuse QEMU's own snapshots, which would separate a VM from its group. */
bool cp_member_may_loadvm(Error **errp);

int cp_net_init_link(const struct Netdev *netdev, const char *name,
                     NetClientState *peer, Error **errp);
SocketAddress * coroutine_fn cp_link_connect(const CpConnectOptions *opts,
                                             Error **errp);
CpLinkSettings *cp_link_set(const CpSetLinkOptions *opts, Error **errp);

/* Before any thread waits for the BQL; if true, call the second after it. */
bool cp_vcpu_wants_bql(void);
void cp_vcpu_has_bql(void);

/* Without the BQL, around a translation, also one that ends in a longjmp. */
void cp_translation_begin(void);
void cp_translation_end(void);

extern bool cp_in_new_code; /* atomic */
void cp_new_code_ends(void);

/* TCG has found a block that was translated before, or ends cpu_exec(). */
static inline void cp_no_new_code(void)
{
    if (unlikely(qatomic_read(&cp_in_new_code))) {
        cp_new_code_ends();
    }
}

#endif
