/*
 * Loops over GLib's arrays
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_UTIL_ARRAY_H
#define CP_UTIL_ARRAY_H

/* Point @var at each element of a GArray of @type, which must not grow. */
#define FOR_EACH_ELEMENT(type, var, array) \
    for (type *var = (type *)(array)->data; \
         var < (type *)(array)->data + (array)->len; var++)

/* The same for a GPtrArray, which must have no NULL in it. */
#define FOR_EACH_POINTER(type, var, array) \
    for (type **at_ = (type **)(array)->pdata, *var; \
         at_ < (type **)(array)->pdata + (array)->len && (var = *at_); at_++)

#endif
