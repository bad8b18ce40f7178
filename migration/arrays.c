/*
 * Saving and loading plain integers quickly
 *
 * VMState moves integers a byte at a time.  Each virtio device has 1,024
 * queues, used or not, and walking their fields takes a millisecond.  This
 * moves the same bytes at once, by a list of offsets.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "migration/qemu-file.h"
#include "qemu/bswap.h"
#include "qemu/units.h"
#include "devices.h"

#define MAX_INTEGERS 32

typedef struct Integer {
    const VMStateInfo *info;
    size_t offset;
    int size;
} Integer;

/* What one element of an array is made of */
typedef struct Layout {
    int count;
    size_t bytes;
    Integer integers[MAX_INTEGERS];
} Layout;

/* A whole field as it is in the stream.  The BQL protects it. */
static uint8_t streamed[64 * KiB];

/* 0 unless @info is that of an integer which any bytes are valid for. */
static size_t plain_size(const VMStateInfo *info)
{
    if (info == &vmstate_info_uint64 || info == &vmstate_info_int64) {
        return 8;
    }
    if (info == &vmstate_info_uint32 || info == &vmstate_info_int32) {
        return 4;
    }
    if (info == &vmstate_info_uint16) {
        return 2;
    }
    return info == &vmstate_info_uint8 || info == &vmstate_info_bool ||
           info == &vmstate_info_unused_buffer;
}

static bool add_integer(Layout *layout, const VMStateInfo *info, size_t offset,
                        size_t size)
{
    if (!size || size != plain_size(info) || layout->count == MAX_INTEGERS) {
        return false;
    }
    layout->integers[layout->count++] = (Integer) { info, offset, size };
    layout->bytes += size;
    return true;
}

static bool add_struct(Layout *layout, const VMStateDescription *vmsd)
{
    if (vmsd->pre_save || vmsd->post_save || vmsd->pre_load ||
        vmsd->post_load || vmsd->subsections) {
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

/* NULL unless the field is plain.  The result is good until the next call. */
static Layout *lay_out(const VMStateField *field, int count, int size)
{
    static Layout layout;
    bool plain;

    if (count <= 0 || (field->flags & (VMS_ARRAY_OF_POINTER | VMS_VSTRUCT))) {
        return NULL;
    }
    layout.count = layout.bytes = 0;
    plain = field->flags & VMS_STRUCT
            ? add_struct(&layout, field->vmsd)
            : add_integer(&layout, field->info, 0, size);
    return plain && count * layout.bytes <= sizeof(streamed) ? &layout : NULL;
}

/* One integer of every element, so that the loop need not look at its type */
typedef struct Column {
    uint8_t *at;
    size_t step;
} Column;

static inline void swap_sized(Column to, Column from, int count, int size)
{
    for (; count; count--, to.at += to.step, from.at += from.step) {
        stn_be_p(to.at, size, ldn_he_p(from.at, size));
    }
}

/* From the host's byte order to the stream's, or back. */
static void swap_column(Column to, Column from, int count, int size)
{
    switch (size) {
    case 1:
        swap_sized(to, from, count, 1);
        break;
    case 2:
        swap_sized(to, from, count, 2);
        break;
    case 4:
        swap_sized(to, from, count, 4);
        break;
    default:
        swap_sized(to, from, count, 8);
    }
}

bool cp_devices_put_array(QEMUFile *f, const VMStateField *field,
                          const void *first, int count, int size)
{
    const Layout *layout = lay_out(field, count, size);
    uint8_t *at = streamed, zero = 0;

    if (!layout) {
        return false;
    }
    for (int n = 0; n < layout->count; n++) {
        const Integer *i = &layout->integers[n];
        Column device = i->info == &vmstate_info_unused_buffer
                        ? (Column) { &zero, 0 }
                        : (Column) { (void *)first + i->offset, size };

        swap_column((Column) { at, layout->bytes }, device, count, i->size);
        at += i->size;
    }
    qemu_put_buffer(f, streamed, count * layout->bytes);
    return true;
}

bool cp_devices_get_array(QEMUFile *f, const VMStateField *field, void *first,
                          int count, int size)
{
    const Layout *layout = lay_out(field, count, size);
    uint8_t *at = streamed;

    /* A stream that ends early keeps its error, which the caller then meets. */
    if (!layout || qemu_get_buffer(f, streamed, count * layout->bytes) !=
                   count * layout->bytes) {
        return false;
    }
    for (int n = 0; n < layout->count; n++) {
        const Integer *i = &layout->integers[n];

        if (i->info == &vmstate_info_bool) {
            for (size_t k = 0; k < count; k++) {
                *(bool *)(first + k * size + i->offset) = at[k * layout->bytes];
            }
        } else if (i->info != &vmstate_info_unused_buffer) {
            swap_column((Column) { first + i->offset, size },
                        (Column) { at, layout->bytes }, count, i->size);
        }
        at += i->size;
    }
    return true;
}
