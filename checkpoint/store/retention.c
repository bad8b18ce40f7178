/*
 * Which checkpoints stay as a history grows
 *
 * Each rule holds a reference to the checkpoints that it keeps, in the order in
 * which it will let them go.  So a new checkpoint is compared only with the
 * first of each rule, and nothing is remembered of those that have gone.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "retention.h"

typedef struct Kept {
    int64_t id;
    int64_t time_us;
    unsigned refs;
} Kept;

/* A minute, an hour or a day that has a checkpoint */
typedef struct Bucket {
    int64_t number;
    Kept *last;
    GList link;
} Bucket;

typedef struct Buckets {
    GHashTable *by_number;
    GQueue order; /* by when they last got a checkpoint */
    Kept *first; /* of all, for as long as the rule has buckets to spare */
} Buckets;

struct CpRetention {
    CpRules rules;
    GTimeZone *zone;
    GQueue last; /* of Kept */
    GSequence *within; /* of Kept, by time */
    Buckets periods[CP_PERIODS];
};

bool cp_rules_by_age(const CpRules *rules)
{
    return rules->within_us || rules->periods[CP_MINUTE] ||
           rules->periods[CP_HOUR] || rules->periods[CP_DAY];
}

static Kept *hold(Kept *kept)
{
    kept->refs++;
    return kept;
}

/* Both may be NULL. */
static void release(Kept *kept, GArray *released)
{
    if (kept && !--kept->refs) {
        if (released) {
            g_array_append_val(released, kept->id);
        }
        g_free(kept);
    }
}

static void add_last(CpRetention *r, Kept *kept, GArray *released)
{
    g_queue_push_tail(&r->last, hold(kept));
    if (r->last.length > r->rules.last) {
        release(g_queue_pop_head(&r->last), released);
    }
}

static int by_time(const void *a, const void *b, void *unused)
{
    const Kept *x = a, *y = b;

    return (x->time_us > y->time_us) - (x->time_us < y->time_us);
}

static void add_within(CpRetention *r, Kept *kept, int64_t now_us,
                       GArray *released)
{
    g_sequence_insert_sorted(r->within, hold(kept), by_time, NULL);
    while (kept->time_us <= now_us) {
        GSequenceIter *iter = g_sequence_get_begin_iter(r->within);
        Kept *oldest = g_sequence_get(iter);

        /* Unsigned, since the times in a store may be anything. */
        if ((uint64_t)kept->time_us - oldest->time_us < r->rules.within_us) {
            break;
        }
        g_sequence_remove(iter);
        release(oldest, released);
    }
}

static int64_t divide_down(int64_t a, int64_t b)
{
    return a / b - (a % b < 0);
}

static int64_t bucket_number(CpRetention *r, CpPeriod period, int64_t time_us)
{
    static const int lengths[CP_PERIODS] = { 60, 60 * 60, 24 * 60 * 60 };
    int64_t seconds = divide_down(time_us, G_USEC_PER_SEC);

    /* The minutes of an hour that the clocks repeat must stay apart. */
    if (period != CP_MINUTE) {
        int interval = g_time_zone_find_interval(r->zone, G_TIME_TYPE_UNIVERSAL,
                                                 seconds);

        seconds += g_time_zone_get_offset(r->zone, interval);
    }
    return divide_down(seconds, lengths[period]);
}

static void remove_bucket(Buckets *buckets, Bucket *bucket, GArray *released)
{
    g_hash_table_remove(buckets->by_number, &bucket->number);
    g_queue_unlink(&buckets->order, &bucket->link);
    release(bucket->last, released);
    g_free(bucket);
}

static Bucket *new_bucket(Buckets *buckets, int64_t number)
{
    Bucket *bucket = g_new(Bucket, 1);

    *bucket = (Bucket) { .number = number, .link.data = bucket };
    g_hash_table_insert(buckets->by_number, &bucket->number, bucket);
    return bucket;
}

static void add_period(CpRetention *r, CpPeriod period, Kept *kept,
                       GArray *released)
{
    Buckets *buckets = &r->periods[period];
    int64_t number = bucket_number(r, period, kept->time_us);
    /* If there is one, it is the latest, unless the clock has been set back. */
    Bucket *bucket = g_hash_table_lookup(buckets->by_number, &number);

    if (!buckets->order.length) {
        buckets->first = hold(kept);
    }
    if (bucket) {
        g_queue_unlink(&buckets->order, &bucket->link);
        release(bucket->last, released);
    } else {
        bucket = new_bucket(buckets, number);
    }
    bucket->last = hold(kept);
    g_queue_push_tail_link(&buckets->order, &bucket->link);

    if (buckets->order.length >= r->rules.periods[period]) {
        release(g_steal_pointer(&buckets->first), released);
    }
    if (buckets->order.length > r->rules.periods[period]) {
        remove_bucket(buckets, g_queue_peek_head(&buckets->order), released);
    }
}

void cp_retention_add(CpRetention *r, int64_t id, int64_t time_us,
                      int64_t now_us, GArray *released)
{
    Kept *kept = g_new(Kept, 1);

    *kept = (Kept) { id, time_us, .refs = 1 };
    add_last(r, kept, released);
    if (r->rules.within_us) {
        add_within(r, kept, now_us, released);
    }
    for (CpPeriod period = 0; period < CP_PERIODS; period++) {
        if (r->rules.periods[period]) {
            add_period(r, period, kept, released);
        }
    }
    release(kept, released);
}

CpRetention *cp_retention_new(const CpRules *rules)
{
    CpRetention *r = g_new0(CpRetention, 1);

    r->rules = *rules;
    r->zone = g_time_zone_new_local();
    r->within = g_sequence_new(NULL);
    for (Buckets *b = r->periods; b < r->periods + CP_PERIODS; b++) {
        b->by_number = g_hash_table_new(g_int64_hash, g_int64_equal);
    }
    return r;
}

static void forget(void *kept, void *unused)
{
    release(kept, NULL);
}

void cp_retention_free(CpRetention *r)
{
    for (Buckets *b = r->periods; b < r->periods + CP_PERIODS; b++) {
        while (b->order.length) {
            remove_bucket(b, g_queue_peek_head(&b->order), NULL);
        }
        release(b->first, NULL);
        g_hash_table_unref(b->by_number);
    }
    g_sequence_foreach(r->within, forget, NULL);
    g_sequence_free(r->within);
    g_queue_foreach(&r->last, forget, NULL);
    g_queue_clear(&r->last);
    g_time_zone_unref(r->zone);
    g_free(r);
}
