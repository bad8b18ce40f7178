/*
 * From the cache plugin's options to its model
 *
 * Each name=NAME begins a geometry, whose metrics are called NAME.METRIC.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "cache.h"

#define LINES_MAX (1 << 26)
#define NAME_KEY "name="
#define NAME_SIGNS "+-=_"

enum {
    LINE, L1I_SIZE, L1I_WAYS, L1D_SIZE, L1D_WAYS, L2_SIZE, L2_WAYS, L3_SIZE,
    L3_WAYS, OPTIONS
};

static const Number defaults[] = {
    [LINE] = { "line", 64 },
    [L1I_SIZE] = { "l1i-size", 32 << 10 },
    [L1I_WAYS] = { "l1i-ways", 8 },
    [L1D_SIZE] = { "l1d-size", 32 << 10 },
    [L1D_WAYS] = { "l1d-ways", 8 },
    [L2_SIZE] = { "l2-size", 2 << 20 },
    [L2_WAYS] = { "l2-ways", 16 },
    [L3_SIZE] = { "l3-size", 0 },
    [L3_WAYS] = { "l3-ways", 16 },
};

static bool G_GNUC_PRINTF(1, 2) complain(const char *format, ...)
{
    va_list args;

    va_start(args, format);
    fputs("Plugin cache: ", stderr);
    vfprintf(stderr, format, args);
    fputc('\n', stderr);
    va_end(args);
    return false;
}

/* @size is among the options, where the cache's number of ways comes next. */
static bool read_shape(const Number *size, uint64_t line, Shape *shape)
{
    uint64_t ways = size[1].value, unit = line * ways;

    *shape = (Shape) { size->value, ways };
    if (!ways || ways > LINES_MAX || size->value / line > LINES_MAX) {
        return complain("%s must be at least 1, and %s at most 2^26 lines",
                        size[1].name, size->name);
    }
    if (!size->value || size->value % unit) {
        uint64_t example = unit << g_bit_storage(size->value / unit);

        return complain("%s must be a multiple of line times %s, such as %"
                        PRIu64 "%s", size->name, size[1].name,
                        example % 1024 ? example : example / 1024,
                        example % 1024 ? "" : "K");
    }
    return true;
}

static bool add_metric(const char *geometry, const char *name,
                       const Level *level, bool code, bool data)
{
    Metric metric = { level, { [CODE] = code, [DATA] = data } };
    char *whole = g_strconcat(geometry, *geometry ? "." : "", name, NULL);
    bool taken = g_ptr_array_find_with_equal_func(model.names, whole,
                                                  g_str_equal, NULL);

    g_array_append_val(model.metrics, metric);
    g_ptr_array_add(model.names, whole);
    return !taken;
}

static bool add_geometry(const char *name, int argc, char **argv)
{
    Level first = { .depth = 1 }, second = { .depth = 2 };
    Level third = { .depth = 3, .shared = true };
    Number options[OPTIONS];
    uint64_t line;

    memcpy(options, defaults, sizeof(options));
    if (!parse_options("cache", argc, argv, options, OPTIONS)) {
        return false;
    }
    line = options[LINE].value;
    if (!line || line & (line - 1) || line > 4096) {
        return complain("line must be a power of 2 up to 4096");
    }
    second.shared = !options[L3_SIZE].value;
    if (!read_shape(&options[L1I_SIZE], line, &first.code) ||
        !read_shape(&options[L1D_SIZE], line, &first.data) ||
        !read_shape(&options[L2_SIZE], line, &second.data) ||
        (!second.shared && !read_shape(&options[L3_SIZE], line, &third.data))) {
        return false;
    }
    first.line_bits = second.line_bits = third.line_bits = __builtin_ctz(line);
    model.smallest_line_bits = MIN(model.smallest_line_bits, first.line_bits);
    second.code = second.data;
    third.code = third.data;

    g_string_append_printf(model.settings, "%s%s", name, *name ? ": " : "");
    for (int i = 0; i < (second.shared ? L3_SIZE : OPTIONS); i++) {
        g_string_append_printf(model.settings, "%s%s=%" PRIu64, i ? ", " : "",
                               options[i].name, options[i].value);
    }
    g_string_append_c(model.settings, '\n');

    second.above = model_add(&first);
    third.above = model_add(&second);
    if (!add_metric(name, "l1i-misses", second.above, true, false)) {
        return complain("two geometries are named '%s'", name);
    }
    add_metric(name, "l1d-accesses", NULL, false, true);
    add_metric(name, "l1d-misses", second.above, false, true);
    add_metric(name, "l2-misses", third.above, true, true);
    if (!second.shared) {
        add_metric(name, "l3-misses", model_add(&third), true, true);
    }
    return true;
}

static bool is_name(const char *text)
{
    return !text[strspn(text, G_CSET_a_2_z G_CSET_A_2_Z G_CSET_DIGITS
                        NAME_SIGNS)];
}

bool model_parse(int argc, char **argv)
{
    int geometries = 0, next = 0;

    model.caches = g_ptr_array_new();
    model.metrics = g_array_new(false, false, sizeof(Metric));
    model.names = g_ptr_array_new();
    model.settings = g_string_new(NULL);
    model.smallest_line_bits = INT_MAX;
    do {
        bool named = next < argc && g_str_has_prefix(argv[next], NAME_KEY);
        const char *name = named ? argv[next++] + strlen(NAME_KEY) : "";
        int first = next;

        while (next < argc && !g_str_has_prefix(argv[next], NAME_KEY)) {
            next++;
        }
        if (!is_name(name)) {
            return complain("'%s' is no name; use letters, digits and "
                            NAME_SIGNS, name);
        }
        if (++geometries > GEOMETRIES_MAX) {
            return complain("at most %d geometries", GEOMETRIES_MAX);
        }
        if (!add_geometry(name, next - first, argv + first)) {
            return false;
        }
    } while (next < argc);
    g_ptr_array_add(model.names, NULL);
    return true;
}
