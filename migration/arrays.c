/*
 * Saving long arrays of plain integers quickly
 *
 * Each virtio device saves 1,024 queues, used or not, and VMState takes a
 * millisecond to walk their fields.  This writes the same bytes from a list of
 * offsets.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "migration/qemu-file.h"
#include "qemu/bswap.h"
#include "devices.h"

#define MIN_ELEMENTS 8
#define MAX_INTEGERS 32

typedef struct Integer {
    size_t offset;
    int size;
    bool unused; /* saved as zeros */
} Integer;

/* What one element of an array is made of */
typedef struct Layout {
    int count;
    size_t bytes;
    Integer integers[MAX_INTEGERS];
} Layout;

static bool add_integer(Layout *layout, const VMStateInfo *info, size_t offset,
                        size_t size)
{
    static const struct {
        const VMStateInfo *info;
        size_t size;
    } plain[] = {
        { &vmstate_info_bool, 1 }, { &vmstate_info_unused_buffer, 1 },
        { &vmstate_info_uint8, 1 }, { &vmstate_info_uint16, 2 },
        { &vmstate_info_uint32, 4 }, { &vmstate_info_uint64, 8 },
    };

    for (int i = 0; i < ARRAY_SIZE(plain); i++) {
        if (info == plain[i].info && size == plain[i].size &&
            layout->count < MAX_INTEGERS) {
            layout->integers[layout->count++] = (Integer) {
                offset, size, info == &vmstate_info_unused_buffer
            };
            layout->bytes += size;
            return true;
        }
    }
    return false;
}

static bool add_struct(Layout *layout, const VMStateDescription *vmsd)
{
    if (vmsd->pre_save || vmsd->post_save || vmsd->subsections) {
        return false;
    }
    for (const VMStateField *f = vmsd->fields; f->name; f++) {
        if (f->field_exists || f->version_id > vmsd->version_id ||
            (f->flags & ~(VMS_SINGLE | VMS_ARRAY | VMS_BUFFER))) {
            return false;
        }
        for (int i = 0; i < (f->flags & VMS_ARRAY ? f->num : 1); i++) {
            if (!add_integer(layout, f->info, f->offset + i * f->size,
                             f->size)) {
                return false;
            }
        }
    }
    return true;
}

/* One integer of every element at a time, to keep the loops simple. */
static void put_column(uint8_t *out, size_t out_step, const uint8_t *in,
                       size_t in_step, int count, int size)
{
    for (; count; count--, out += out_step, in += in_step) {
        stn_be_p(out, size, ldn_he_p(in, size));
    }
}

bool cp_devices_put_array(QEMUFile *f, const VMStateField *field,
                          const void *first, int count, int size)
{
    g_autofree uint8_t *bytes = NULL;
    Layout layout;
    size_t at = 0;

    if (count < MIN_ELEMENTS ||
        (field->flags & (VMS_ARRAY_OF_POINTER | VMS_VSTRUCT))) {
        return false;
    }
    layout.count = layout.bytes = 0;
    if (field->flags & VMS_STRUCT ? !add_struct(&layout, field->vmsd)
                                  : !add_integer(&layout, field->info, 0,
                                                 size)) {
        return false;
    }

    bytes = g_malloc0(count * layout.bytes);
    for (int n = 0; n < layout.count; n++) {
        const Integer *i = &layout.integers[n];

        if (!i->unused) {
            put_column(bytes + at, layout.bytes, first + i->offset, size, count,
                       i->size);
        }
        at += i->size;
    }
    qemu_put_buffer(f, bytes, count * layout.bytes);
    return true;
}
