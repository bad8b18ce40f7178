/*
 * For a build without checkpoint/group/
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "checkpoint/group.h"
#include "stub.h"

static bool check_start(const CpStartOptions *opts, Error **errp)
{
    return !opts->member || stub_refuse("groups", errp);
}

static bool plan_load(CpLoad *load, Error **errp)
{
    return !load->opts->member || stub_refuse("groups", errp);
}

const CpListener cp_group_listener = {
    .check_start = check_start,
    .plan_load = plan_load,
};
const CpCaptureOps cp_capture_links;
const CpLoadOps cp_load_links;
bool cp_in_new_code;

void coroutine_fn cp_serve_member(CpRequest *req)
{
    stub_refuse("groups", &req->err);
}

int cp_net_init_link(const struct Netdev *netdev, const char *name,
                     NetClientState *peer, Error **errp)
{
    stub_refuse("groups", errp);
    return -1;
}

SocketAddress * coroutine_fn cp_link_connect(const CpConnectOptions *opts,
                                             Error **errp)
{
    stub_refuse("groups", errp);
    return NULL;
}

CpLinkSettings *cp_link_set(const CpSetLinkOptions *opts, Error **errp)
{
    stub_refuse("groups", errp);
    return NULL;
}

STUB(bool cp_member_may_loadvm(Error **errp), true)
STUB(bool cp_vcpu_wants_bql(void), false)
STUB(void cp_vcpu_has_bql(void))
STUB(void cp_translation_begin(void))
STUB(void cp_translation_end(void))
STUB(void cp_new_code_ends(void))
