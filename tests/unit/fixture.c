/*
 * A new store on a disk in memory, with a writer and the model
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "fixture.h"

bool fixture_start(Fixture *f, Error **errp)
{
    f->store = f->store ?: disk_create_store(f->disk, errp);
    if (f->store && !f->writer) {
        f->writer = cp_writer_new(f->store);
    }
    return f->store;
}

void fixture_stop(Fixture *f)
{
    g_clear_pointer(&f->writer, cp_writer_free);
    g_clear_pointer(&f->store, cp_store_unref);
}

void fixture_restart(Fixture *f)
{
    fixture_stop(f);
    fixture_start(f, &error_abort);
}

Fixture fixture_new(void)
{
    Fixture f = { disk_new(g_test_rand_int()), history_new() };

    fixture_start(&f, &error_abort);
    return f;
}

Fixture fixture_clone(Fixture *f)
{
    return (Fixture) { disk_clone(f->disk, g_test_rand_int()),
                       history_clone(f->history) };
}

void fixture_clear(Fixture *f)
{
    fixture_stop(f);
    g_ptr_array_unref(f->history);
    disk_free(f->disk);
}

Draft *fixture_draft(Fixture *f)
{
    return history_branch(f->store, f->writer, history_newest(f->history));
}

Version *fixture_write(Fixture *f, uint64_t block, unsigned count,
                       uint32_t seed, Error **errp)
{
    Draft *draft = fixture_draft(f);

    draft_put_run(draft, block, count, seed);
    return history_commit(f->history, draft, errp);
}

void fixture_prune(Fixture *f, int64_t id)
{
    history_prune(f->history, f->store, &id, 1, &error_abort);
}

Chain *chain_new(Fixture *f)
{
    Chain *chain = g_new0(Chain, 1);

    chain->f = f;
    return chain;
}

Draft *chain_draft(Chain *chain)
{
    return chain->length ? draft_new(chain->f->writer,
                                     &chain->versions[chain->length - 1],
                                     cp_manifest_ref(chain->newest))
                         : fixture_draft(chain->f);
}

void chain_write(Chain *chain, uint64_t block, unsigned count, uint32_t seed)
{
    unsigned n = chain->length;
    Draft *draft;

    if (n && !chain->commits[n - 1]) {
        return;
    }
    g_assert_cmpuint(n, <, CHAIN_MAX);
    draft = chain_draft(chain);
    draft_put_run(draft, block, count, seed);
    cp_manifest_unref(chain->newest);
    chain->newest = draft_seal(draft, &chain->versions[n], &chain->commits[n]);
    chain->length++;
}

unsigned chain_end(Chain *chain)
{
    unsigned failed = 0;

    cp_writer_abort(chain->f->writer);
    for (unsigned i = 0; i < chain->length; i++) {
        g_autoptr(CpCommit) commit = chain->commits[i];
        Version *version = &chain->versions[i];

        if (commit && cp_commit_check(commit, NULL)) {
            g_assert_cmpuint(failed, ==, 0);
            version->announced = true;
            version->fate = FATE_KEPT;
        } else {
            failed++;
        }
        if (version->id != CP_NO_ID) {
            g_ptr_array_add(chain->f->history,
                            g_memdup2(version, sizeof(*version)));
        }
    }
    cp_manifest_unref(chain->newest);
    g_free(chain);
    return failed;
}

char *folder_for_store(void)
{
    g_assert_no_errno(g_mkdir_with_parents(g_get_user_data_dir(), 0700));
    return g_build_filename(g_get_user_data_dir(), "store", NULL);
}
