/*
 * A QAPI visitor that writes JSON as it goes
 *
 * Each checkpoint stores a description.  QEMU's own way, through a tree of
 * QObjects, takes several times as long.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/visitor-impl.h"
#include "qobject/json-writer.h"
#include "format.h"

typedef struct JsonOutput {
    Visitor visitor;
    JSONWriter *writer;
} JsonOutput;

static JSONWriter *writer_of(Visitor *v)
{
    return container_of(v, JsonOutput, visitor)->writer;
}

static bool start_struct(Visitor *v, const char *name, void **obj, size_t size,
                         Error **errp)
{
    json_writer_start_object(writer_of(v), name);
    return true;
}

static void end_struct(Visitor *v, void **obj)
{
    json_writer_end_object(writer_of(v));
}

static bool start_list(Visitor *v, const char *name, GenericList **list,
                       size_t size, Error **errp)
{
    json_writer_start_array(writer_of(v), name);
    return true;
}

static GenericList *next_list(Visitor *v, GenericList *tail, size_t size)
{
    return tail->next;
}

static void end_list(Visitor *v, void **list)
{
    json_writer_end_array(writer_of(v));
}

static bool put_int64(Visitor *v, const char *name, int64_t *obj, Error **errp)
{
    json_writer_int64(writer_of(v), name, *obj);
    return true;
}

static bool put_uint64(Visitor *v, const char *name, uint64_t *obj,
                       Error **errp)
{
    json_writer_uint64(writer_of(v), name, *obj);
    return true;
}

static bool put_bool(Visitor *v, const char *name, bool *obj, Error **errp)
{
    json_writer_bool(writer_of(v), name, *obj);
    return true;
}

static bool put_str(Visitor *v, const char *name, char **obj, Error **errp)
{
    json_writer_str(writer_of(v), name, *obj ?: "");
    return true;
}

Visitor *cp_description_new(void)
{
    JsonOutput *output = g_new(JsonOutput, 1);

    output->writer = json_writer_new(false);
    output->visitor = (Visitor) {
        .type = VISITOR_OUTPUT,
        .start_struct = start_struct,
        .end_struct = end_struct,
        .start_list = start_list,
        .next_list = next_list,
        .end_list = end_list,
        .type_int64 = put_int64,
        .type_uint64 = put_uint64,
        .type_bool = put_bool,
        .type_str = put_str,
    };
    return &output->visitor;
}

GBytes *cp_description_close(Visitor *v)
{
    g_autofree JsonOutput *output = container_of(v, JsonOutput, visitor);

    return g_string_free_to_bytes(json_writer_get_and_free(output->writer));
}
