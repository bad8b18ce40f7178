/*
 * Reading many blocks with few calls
 *
 * Neighbouring blocks were mostly stored together, but those that have changed
 * since lie elsewhere, and are often deltas against the chunk that they
 * replace.  Read in the order of the blocks, each of these would cut a long
 * read in two and add small ones.  So all the chunks that are needed, sources
 * included, are first listed, and then read in the order in which they lie.
 *
 * A delta's source is decoded into the delta's own place in the output.  Going
 * through the chunks by depth therefore has each source ready in time.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/bswap.h"
#include "qemu/units.h"
#include "chunk.h"

/* What one call reads should stay in the CPU's cache until it is decoded. */
#define READ_MAX (96 * KiB)
/* Copying this many unwanted bytes costs about as much as another call. */
#define GAP_MAX (4 * KiB)

QEMU_BUILD_BUG_ON(READ_MAX < CP_CHUNK_MAX);

/* One chunk, and the block that it is decoded into */
typedef struct Step {
    CpRef ref;
    void *out;
    CpChunkEntry entry;
} Step;

typedef struct Gather {
    CpStore *store;
    /* The last that was used.  Keeping all could take too many descriptors. */
    CpSegment *segment;
    /* By depth.  A block adds at most one step to each list. */
    Step *steps[CP_DEPTH_MAX + 1];
    size_t counts[CP_DEPTH_MAX + 1];
    uint8_t *source; /* room for a block */
    uint8_t *data; /* room for READ_MAX bytes */
} Gather;

static bool use_segment(Gather *g, CpRef ref, Error **errp)
{
    if (!g->segment || g->segment->number != cp_ref_segment(ref)) {
        cp_segment_put(g->segment);
        g->segment = cp_chunk_segment(g->store, ref, errp);
    }
    return g->segment;
}

/* List @step and its sources. */
static CpGathered add_chain(Gather *g, Step step, Error **errp)
{
    int depth_max = CP_DEPTH_MAX;

    while (cp_entry_is_sound(&step.entry, depth_max)) {
        int depth = step.entry.depth;

        g->steps[depth][g->counts[depth]++] = step;
        if (!depth) {
            return CP_GATHER_DONE;
        }
        depth_max = depth - 1;
        step.ref = le64_to_cpu(step.entry.source);
        if (!use_segment(g, step.ref, errp) ||
            !cp_segment_entries(g->segment, cp_ref_ordinal(step.ref), 1,
                                &step.entry, errp)) {
            return CP_GATHER_FAILED;
        }
    }
    return CP_GATHER_DOUBTFUL;
}

static CpGathered list_steps(Gather *g, const CpRef *refs, size_t count,
                             void *buf, Error **errp)
{
    CpChunkEntry entries[CP_MAP_FANOUT];
    CpGathered result = CP_GATHER_DONE;

    for (size_t at = 0, run; at < count && result == CP_GATHER_DONE;
         at += run) {
        run = 1;
        if (refs[at] == CP_REF_ZERO) {
            continue;
        }
        while (run < ARRAY_SIZE(entries) && at + run < count &&
               refs[at + run] == refs[at] + run &&
               cp_ref_ordinal(refs[at + run]) != 0) {
            run++;
        }
        if (!use_segment(g, refs[at], errp) ||
            !cp_segment_entries(g->segment, cp_ref_ordinal(refs[at]), run,
                                entries, errp)) {
            return CP_GATHER_FAILED;
        }
        for (size_t i = 0; i < run && result == CP_GATHER_DONE; i++) {
            void *out = buf + (at + i) * CP_BLOCK_SIZE;

            result = add_chain(g, (Step) { refs[at + i], out, entries[i] },
                               errp);
        }
    }
    return result;
}

static int compare_steps(const void *a, const void *b)
{
    CpRef x = ((const Step *)a)->ref, y = ((const Step *)b)->ref;

    return (x > y) - (x < y);
}

static void sort_steps(Step *steps, size_t count)
{
    for (size_t i = 1; i < count; i++) {
        if (steps[i].ref < steps[i - 1].ref) {
            qsort(steps, count, sizeof(*steps), compare_steps);
            return;
        }
    }
}

static uint64_t start_of(const Step *step)
{
    return le32_to_cpu(step->entry.offset);
}

static uint64_t end_of(const Step *step)
{
    return start_of(step) + le16_to_cpu(step->entry.size);
}

/* How many of @steps one call can read, and where that call ends */
static size_t find_run(const Step *steps, size_t count, uint64_t *end)
{
    size_t run;

    *end = end_of(steps);
    for (run = 1; run < count; run++) {
        const Step *next = &steps[run];

        if (next->ref == next[-1].ref) {
            continue;
        }
        if (cp_ref_segment(next->ref) != cp_ref_segment(steps->ref) ||
            start_of(next) < *end || start_of(next) > *end + GAP_MAX ||
            end_of(next) > start_of(steps) + READ_MAX) {
            break;
        }
        *end = end_of(next);
    }
    return run;
}

/* Are these bytes of the file just what the output is to hold? */
static bool is_verbatim(Gather *g, const Step *steps, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (steps[i].entry.encoding != CP_ENCODING_RAW ||
            le16_to_cpu(steps[i].entry.size) != CP_BLOCK_SIZE ||
            start_of(&steps[i]) != start_of(steps) + i * CP_BLOCK_SIZE ||
            steps[i].out != steps->out + i * CP_BLOCK_SIZE) {
            return false;
        }
    }
    return !g->store->keys;
}

static bool check_run(Gather *g, const Step *steps, size_t count)
{
    for (const Step *step = steps; step < steps + count; step++) {
        CpHash hash = cp_store_hash(g->store, step->out, CP_BLOCK_SIZE);

        if (memcmp(&hash, &step->entry.hash, sizeof(hash))) {
            return false;
        }
    }
    return true;
}

static bool decode_run(Gather *g, const Step *steps, size_t count)
{
    for (const Step *step = steps; step < steps + count; step++) {
        if (step > steps && step->ref == step[-1].ref) {
            memcpy(step->out, step[-1].out, CP_BLOCK_SIZE);
            continue;
        }
        if (step->entry.depth) {
            memcpy(g->source, step->out, CP_BLOCK_SIZE);
        }
        if (cp_chunk_decode(g->store, step->ref, step->entry,
                            g->data + (start_of(step) - start_of(steps)),
                            g->source, step->out,
                            CP_BLOCK_SIZE) != CP_BLOCK_SIZE) {
            return false;
        }
    }
    return true;
}

/* If a prune has replaced a file since the listing, the hashes show it. */
static CpGathered read_steps(Gather *g, Step *steps, size_t count, Error **errp)
{
    sort_steps(steps, count);
    for (size_t at = 0, run; at < count; at += run) {
        Step *first = &steps[at];
        uint64_t start = start_of(first), end;
        bool verbatim;

        run = find_run(first, count - at, &end);
        verbatim = is_verbatim(g, first, run);
        if (!use_segment(g, first->ref, errp) ||
            cp_file_read_some(g->segment->file, verbatim ? first->out : g->data,
                              end - start, start, errp) < 0) {
            return CP_GATHER_FAILED;
        }
        if (verbatim ? !check_run(g, first, run) : !decode_run(g, first, run)) {
            return CP_GATHER_DOUBTFUL;
        }
    }
    return CP_GATHER_DONE;
}

CpGathered cp_gather(CpStore *store, const CpRef *refs, size_t count, void *buf,
                     Error **errp)
{
    g_autofree Step *steps = g_new(Step, (CP_DEPTH_MAX + 1) * count);
    g_autofree uint8_t *room = g_malloc(CP_BLOCK_SIZE + READ_MAX);
    Gather g = { .store = store, .source = room, .data = room + CP_BLOCK_SIZE };
    CpGathered result;

    for (int depth = 0; depth <= CP_DEPTH_MAX; depth++) {
        g.steps[depth] = steps + depth * count;
    }
    result = list_steps(&g, refs, count, buf, errp);
    for (int depth = 0; depth <= CP_DEPTH_MAX && result == CP_GATHER_DONE;
         depth++) {
        result = read_steps(&g, g.steps[depth], g.counts[depth], errp);
    }
    cp_segment_put(g.segment);
    return result;
}
