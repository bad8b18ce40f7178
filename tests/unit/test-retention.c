/*
 * The rules keep just those checkpoints that they name
 *
 * The model says for each checkpoint by itself whether it stays, looking back
 * from the newest, and has its calendar from the C library.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "cp/checkpoint/store/retention.h"
#include "qemu/module.h"

#define SECOND ((int64_t)G_USEC_PER_SEC)
#define HOUR (60 * 60)
#define DAY (24 * HOUR)
#define WEEK (7 * DAY)

#define BERLIN "CET-1CEST,M3.5.0,M10.5.0/3"
/* Its clocks change by half an hour. */
#define LORD_HOWE "LHST-10:30LHDT-11,M10.1.0,M4.1.0"

typedef struct Step {
    int at; /* the first checkpoint that sees it */
    int seconds;
} Step;

typedef struct Week {
    const char *name;
    const char *zone;
    const char *start;
    Step steps[5];
} Week;

static const Week weeks[] = {
    { "half-hour-zone", "IST-5:30", "2020-12-28T09:41:07.5Z" },
    /* These three end shortly after the change. */
    { "summer-time-begins", BERLIN, "2021-03-21T01:40:00Z" },
    { "summer-time-ends", BERLIN, "2021-10-24T01:40:00Z" },
    { "summer-time-ends-by-half", LORD_HOWE, "2021-03-27T15:40:00Z" },
    { "clock-is-set-back", BERLIN, "2021-06-07T22:00:00Z",
      { { DAY + 5, -10 }, { 3 * DAY, -2 * DAY }, { WEEK - 2 * HOUR, -HOUR },
        { WEEK - 20, -200 } } },
    { "clock-is-wrong-for-a-while", "UTC0", "2021-06-07T12:00:00Z",
      { { 2 * DAY, 400 * DAY }, { 2 * DAY + 100, -400 * DAY },
        { WEEK - 500, -9000 * DAY }, { WEEK - 400, 9000 * DAY } } },
};

static const CpRules rule_sets[] = {
    { .within_us = 60 * SECOND, .periods = { 90, 24, 5 } },
    { .last = 300, .periods = { [CP_HOUR] = 3, [CP_DAY] = 30 } },
};

/* Checkpoint N has element N of each. */
typedef struct History {
    int count;
    int64_t *times;
    int64_t *names[CP_PERIODS]; /* such as 2021010409 for an hour */
} History;

static History history_new(int count)
{
    History h = { count, g_new(int64_t, count) };

    for (int p = 0; p < CP_PERIODS; p++) {
        h.names[p] = g_new(int64_t, count);
    }
    return h;
}

static void history_clear(History *h)
{
    g_free(h->times);
    for (int p = 0; p < CP_PERIODS; p++) {
        g_free(h->names[p]);
    }
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(History, history_clear)

static void history_set(History *h, int id, int64_t time_us)
{
    time_t seconds = time_us / SECOND;
    struct tm tm;
    int64_t day;

    localtime_r(&seconds, &tm);
    day = (1900 + tm.tm_year) * 10000 + (tm.tm_mon + 1) * 100 + tm.tm_mday;
    h->times[id] = time_us;
    h->names[CP_DAY][id] = day;
    h->names[CP_HOUR][id] = day * 100 + tm.tm_hour;
    h->names[CP_MINUTE][id] = seconds - tm.tm_sec;
}

static void model_period(const int64_t *names, int count, uint64_t wanted,
                         bool *stays)
{
    g_autoptr(GHashTable) seen = g_hash_table_new(g_int64_hash, g_int64_equal);

    for (int id = count - 1; id >= 0 && g_hash_table_size(seen) < wanted;
         id--) {
        if (id == count - 1 || names[id] != names[id + 1]) {
            stays[id] |= g_hash_table_add(seen, (void *)&names[id]);
        }
    }
    stays[0] |= g_hash_table_size(seen) < wanted;
}

/* Which of the first @count stay, if the clock says @now_us. */
static bool *model(const History *h, int count, const CpRules *rules,
                   int64_t now_us)
{
    bool *stays = g_new(bool, count);
    int64_t latest = 0;

    for (int id = count - 1; id >= 0; id--) {
        if (h->times[id] <= now_us) {
            latest = MAX(latest, h->times[id]);
        }
        stays[id] = count - id <= rules->last ||
                    (rules->within_us &&
                     h->times[id] > latest - rules->within_us);
    }
    for (int p = 0; p < CP_PERIODS; p++) {
        model_period(h->names[p], count, rules->periods[p], stays);
    }
    return stays;
}

static void add(CpRetention *retention, const History *h, int id,
                int64_t now_us, bool *stays)
{
    static GArray *released;

    released = released ?: g_array_new(false, false, sizeof(int64_t));
    g_array_set_size(released, 0);
    stays[id] = true;
    cp_retention_add(retention, id, h->times[id], now_us, released);
    for (unsigned i = 0; i < released->len; i++) {
        int64_t gone = g_array_index(released, int64_t, i);

        g_assert_true(stays[gone]);
        stays[gone] = false;
    }
}

static void assert_as_model(const bool *stays, const History *h, int count,
                            const CpRules *rules, int64_t now_us)
{
    g_autofree bool *expected = model(h, count, rules, now_us);

    for (int id = 0; id < count; id++) {
        if (stays[id] != expected[id]) {
            g_error("Of %d checkpoints, %d should %s", count, id,
                    expected[id] ? "stay" : "go");
        }
    }
}

/* As QEMU: each when it is taken.  Compares after @every so many. */
static void check_one_by_one(const History *h, const CpRules *rules, int every)
{
    g_autoptr(CpRetention) retention = cp_retention_new(rules);
    g_autofree bool *stays = g_new(bool, h->count);

    for (int id = 0; id < h->count; id++) {
        add(retention, h, id, h->times[id], stays);
        g_assert_true(stays[id]);
        if (id % every == 0 || id == h->count - 1) {
            assert_as_model(stays, h, id + 1, rules, INT64_MAX);
        }
    }
}

/* As prune: all of them, just after the last was taken. */
static void check_at_once(const History *h, const CpRules *rules)
{
    g_autoptr(CpRetention) retention = cp_retention_new(rules);
    g_autofree bool *stays = g_new(bool, h->count);
    int64_t now_us = h->times[h->count - 1] + SECOND;

    for (int id = 0; id < h->count; id++) {
        add(retention, h, id, now_us, stays);
    }
    assert_as_model(stays, h, h->count, rules, now_us);
}

static int64_t go_to(const char *zone, const char *time)
{
    g_autoptr(GDateTime) start = g_date_time_new_from_iso8601(time, NULL);

    g_setenv("TZ", zone, true);
    tzset();
    return g_date_time_to_unix(start) * SECOND +
           g_date_time_get_microsecond(start);
}

static void test_week(const void *opaque)
{
    const Week *week = opaque;
    const Step *step = week->steps;
    g_auto(History) h = history_new(WEEK);
    int64_t time_us = go_to(week->zone, week->start);

    for (int id = 0; id < WEEK; id++, time_us += SECOND) {
        if (step->at && step->at == id) {
            time_us += step++->seconds * SECOND;
        }
        history_set(&h, id, time_us);
    }
    for (int i = 0; i < ARRAY_SIZE(rule_sets); i++) {
        check_one_by_one(&h, &rule_sets[i], DAY + 7);
        check_at_once(&h, &rule_sets[i]);
    }
}

static int some(int most)
{
    return g_test_rand_bit() ? g_test_rand_int_range(1, most + 1) : 0;
}

static void test_random(void)
{
    static const int strides[] = { 1, 40, HOUR / 2, DAY };
    g_auto(History) h = history_new(80);

    for (int round = 0; round < 500; round++) {
        int64_t time_us = go_to(BERLIN, "2021-10-29T12:00:00Z");
        CpRules rules = { some(4), some(100) * SECOND,
                          { some(8), some(8), some(8) } };

        for (int id = 0; id < h.count; id++) {
            int stride = strides[g_test_rand_int_range(0, ARRAY_SIZE(strides))];

            time_us += g_test_rand_int_range(-stride / 2, stride + 1) * SECOND;
            history_set(&h, id, time_us);
        }
        if (rules.last || cp_rules_by_age(&rules)) {
            check_one_by_one(&h, &rules, 1);
            check_at_once(&h, &rules);
        }
    }
}

static void test_any_time_will_do(void)
{
    static const int64_t times[] = { INT64_MIN, -1, 0, INT64_MAX, INT64_MIN };
    static const int64_t expected[] = { 0, 1, 2 };
    CpRules rules = { .within_us = 1, .periods = { 1, 1, 1 } };
    g_autoptr(CpRetention) retention = cp_retention_new(&rules);
    g_autoptr(GArray) released = g_array_new(false, false, sizeof(int64_t));

    for (int id = 0; id < ARRAY_SIZE(times); id++) {
        cp_retention_add(retention, id, times[id], times[id], released);
    }
    /* The one that lies ahead is still within the time. */
    g_assert_cmpmem(released->data, released->len * sizeof(int64_t), expected,
                    sizeof(expected));
}

static void register_tests(void)
{
    for (int i = 0; i < ARRAY_SIZE(weeks); i++) {
        g_autofree char *path = g_strconcat("/retention/week/", weeks[i].name,
                                            NULL);

        g_test_add_data_func(path, &weeks[i], test_week);
    }
    g_test_add_func("/retention/follows-model", test_random);
    g_test_add_func("/retention/any-time-will-do", test_any_time_will_do);
}
libqos_init(register_tests);
