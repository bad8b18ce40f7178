/*
 * cache.state, with which qemu-lab corrects the misses of a cold start
 *
 * Whatever an LRU set held before, its latest lines are those that have been
 * accessed since.  So each cache logs only the accesses that look past those
 * known lines, which none does once they fill the set.  The levels below may
 * or may not see such an access.  They log it too, and know that set no more.
 *
 * The file's first line is JSON.  "caches" has for each its "sets" and "ways",
 * the "metrics" that its misses count in, the indexes of the caches "above" it,
 * the number of "entries" in its log, and how many of the first are what it
 * held after a "warm-up".  "accounts" has for each, from 1 on, whose misses
 * those are: the number of splits before them, the vCPU and the address space.
 *
 * The logs follow, with two little-endian 64-bit integers for each Entry.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "cache.h"

#define FILE_NAME "cache.state"
#define MISSED (1 << 24)

/*
 * From its top, a tag has the access's number, which is the same in all
 * levels; MISSED; and the account, which is 0 in a warm-up.  With a tag of 0,
 * the entry only makes its line the latest.
 */
typedef struct Entry {
    uint64_t line;
    uint64_t tag;
} Entry;

typedef struct Account {
    int splits;
    unsigned int vcpu;
    const char *space;
} Account;

static GArray *accounts;
static GHashTable *numbers; /* of those since the last split, by "VCPU SPACE" */
static int splits;
static uint64_t doubts; /* the number of the latest access that was logged */
static bool begun;

/* The latest answer of account_of() */
static Account last;
static uint64_t last_number;

static uint64_t account_of(unsigned int vcpu)
{
    Account now = { splits, vcpu, metrics_space(vcpu) };
    char *key;

    if (!counting) {
        return 0;
    }
    if (vcpu == last.vcpu && now.space == last.space) {
        return last_number;
    }
    key = g_strdup_printf("%u %s", vcpu, now.space);
    last = now;
    last_number = GPOINTER_TO_SIZE(g_hash_table_lookup(numbers, key));
    if (!last_number) {
        last_number = g_array_append_val(accounts, now)->len;
    }
    g_hash_table_insert(numbers, key, GSIZE_TO_POINTER(last_number));
    return last_number;
}

void state_doubt(Cache *cache, uint64_t row, uint64_t line, unsigned int vcpu,
                 bool missed, bool sure)
{
    Entry entry = { line };

    /* If it is not sure, a level above has given it its number. */
    if (sure) {
        doubts++;
        cache->known[row]++;
    }
    entry.tag = (2 * doubts + missed) * MISSED + account_of(vcpu);
    g_array_append_val(cache->log, entry);
}

static void log_order(Cache *cache, uint64_t row, uint64_t ways)
{
    while (ways--) {
        Entry entry = { cache->lines[row * cache->ways + ways] };

        if (entry.line != NO_LINE) {
            g_array_append_val(cache->log, entry);
        }
    }
}

void state_forget(Cache *cache, uint64_t row)
{
    log_order(cache, row, cache->known[row]);
    cache->known[row] = 0;
}

/* If the job before this one has left its caches, they replace the warm-up. */
void state_begin(void)
{
    for (unsigned i = 0; !begun && i < model.caches->len; i++) {
        Cache *cache = model.caches->pdata[i];

        if (!cache->log->len) {
            continue;
        }
        g_array_set_size(cache->log, 0);
        for (uint64_t row = 0; row < cache->sets; row++) {
            log_order(cache, row, cache->ways);
            /* The first level has seen the very accesses that that job did. */
            if (cache->level->above) {
                cache->known[row] = 0;
            }
        }
        cache->warm = cache->log->len;
    }
    begun = true;
}

void state_split(void)
{
    splits++;
    last.space = NULL;
    g_hash_table_remove_all(numbers);
}

void state_clear(void)
{
    if (!accounts) {
        accounts = g_array_new(false, false, sizeof(Account));
        numbers = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    }
    state_split();
    splits = 0;
    g_array_set_size(accounts, 0);
    doubts = 0;
    begun = false;
    for (unsigned i = 0; i < model.caches->len; i++) {
        Cache *cache = model.caches->pdata[i];

        memset(cache->known, 0, cache->sets * sizeof(*cache->known));
        g_clear_pointer(&cache->log, g_array_unref);
        cache->log = g_array_new(false, false, sizeof(Entry));
        cache->warm = 0;
    }
}

/* Does a miss in @cache go on to @below, or count in a metric for that side? */
static bool serves(const Cache *cache, int side, const Cache *below)
{
    for (int i = side; i < model.vcpus * SIDES; i += SIDES) {
        if (cache->level->sides[i].cache == cache &&
            (!below || below->level->sides[i].cache == below)) {
            return true;
        }
    }
    return false;
}

static void describe(const Cache *cache, const GPtrArray *caches, FILE *file)
{
    const char *comma = "";

    fprintf(file, "{\"sets\": %" PRIu64 ", \"ways\": %" PRIu64
            ", \"entries\": %u, \"warm-up\": %u, \"metrics\": [",
            cache->sets, cache->ways, cache->log->len, cache->warm);
    for (unsigned i = 0; i < model.metrics->len; i++) {
        const Metric *metric = &g_array_index(model.metrics, Metric, i);

        if (metric->level == cache->level &&
            serves(cache, metric->sides[CODE] ? CODE : DATA, NULL)) {
            fprintf(file, "%s\"%s\"", comma, (char *)model.names->pdata[i]);
            comma = ", ";
        }
    }
    fputs("], \"above\": [", file);
    comma = "";
    for (unsigned i = 0; i < caches->len; i++) {
        const Cache *other = caches->pdata[i];

        if (other->level == cache->level->above &&
            (serves(other, CODE, cache) || serves(other, DATA, cache))) {
            fprintf(file, "%s%u", comma, i);
            comma = ", ";
        }
    }
    fputs("]}", file);
}

void state_write(void)
{
    const GPtrArray *caches = model.caches;
    FILE *file = create_file(FILE_NAME);

    fputs("{\"caches\": [", file);
    for (unsigned i = 0; i < caches->len; i++) {
        Cache *cache = caches->pdata[i];

        for (uint64_t row = 0; row < cache->sets; row++) {
            state_forget(cache, row);
        }
        fputs(i ? ", " : "", file);
        describe(cache, caches, file);
    }
    fputs("], \"accounts\": [", file);
    for (unsigned i = 0; i < accounts->len; i++) {
        const Account *account = &g_array_index(accounts, Account, i);

        fprintf(file, "%s[%d, %u, \"%s\"]", i ? ", " : "", account->splits,
                account->vcpu, account->space);
    }
    fputs("]}\n", file);
    for (unsigned i = 0; i < caches->len; i++) {
        const GArray *log = ((Cache *)caches->pdata[i])->log;

        if (log->len) {
            fwrite(log->data, sizeof(Entry), log->len, file);
        }
    }
    close_file(file, FILE_NAME);
}
