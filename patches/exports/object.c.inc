/*
 * Part of qom/object.c
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "checkpoint/exports.h"

size_t cp_object_size(Object *obj)
{
    return obj->class->type->instance_size;
}
