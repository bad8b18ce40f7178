/*
 * cache.state, with which qemu-lab subtracts the misses of a cold start
 *
 * Its first line is JSON.  "caches" has for each its "sets" and "ways", the
 * "metrics" that its misses count in, and the indexes of the caches "above" it.
 * "accounts" has for each, from 1 on, whose misses those are: the number of
 * splits before them, the vCPU and the address space.
 *
 * Little-endian 64-bit integers follow, for one cache after another: how many
 * lines each set has; the Fills of each set; and the lines that each set has
 * now, latest first.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "cache.h"

#define FILE_NAME "cache.state"

typedef struct Account {
    int splits;
    unsigned int vcpu;
    const char *space;
} Account;

static GArray *accounts;
static GHashTable *numbers; /* of those since the last split, by "VCPU SPACE" */
static int splits;

/* The latest answer of state_account() */
static Account last;
static uint64_t last_number;

uint64_t state_account(unsigned int vcpu)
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
            ", \"metrics\": [", cache->sets, cache->ways);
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

static void write_lines(const Cache *cache, FILE *file)
{
    uint64_t sets = cache->sets, ways = cache->ways;
    g_autofree uint64_t *filled = g_new0(uint64_t, sets);

    for (uint64_t at = 0; at < sets * ways; at++) {
        filled[at / ways] += cache->lines[at] != NO_LINE;
    }
    fwrite(filled, sizeof(uint64_t), sets, file);
    for (uint64_t set = 0; set < sets; set++) {
        fwrite(cache->fills + set * ways, sizeof(Fill), filled[set], file);
    }
    for (uint64_t set = 0; set < sets; set++) {
        fwrite(cache->lines + set * ways, sizeof(uint64_t), filled[set], file);
    }
}

void state_write(void)
{
    g_autoptr(GPtrArray) caches = g_ptr_array_new();
    FILE *file = create_file(FILE_NAME);

    for (unsigned i = 0; i < model.levels->len; i++) {
        const Level *level = model.levels->pdata[i];

        for (int k = 0; k < level->cache_count; k++) {
            g_ptr_array_add(caches, &level->caches[k]);
        }
    }
    fputs("{\"caches\": [", file);
    for (unsigned i = 0; i < caches->len; i++) {
        fputs(i ? ", " : "", file);
        describe(caches->pdata[i], caches, file);
    }
    fputs("], \"accounts\": [", file);
    for (unsigned i = 0; i < accounts->len; i++) {
        const Account *account = &g_array_index(accounts, Account, i);

        fprintf(file, "%s[%d, %u, \"%s\"]", i ? ", " : "", account->splits,
                account->vcpu, account->space);
    }
    fputs("]}\n", file);
    for (unsigned i = 0; i < caches->len; i++) {
        write_lines(caches->pdata[i], file);
    }
    close_file(file, FILE_NAME);
}
