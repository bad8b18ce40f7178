/*
 * What the files of this folder share
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_SECTIONS_H
#define CHECKPOINT_SECTIONS_H

#include "migration/register.h"
#include "devices.h"

typedef struct Section {
    const char *name;
    uint32_t instance;
    int version;
    const VMStateDescription *vmsd; /* or else */
    const SaveVMHandlers *ops;
    void *opaque;
} Section;

/* This VM's, in the order of loading. */
GArray *cp_sections_list(void);
/* The state of a back end, which another VM need not have. */
bool cp_section_is_optional(const char *name);
bool cp_section_is_virtio(const Section *s);
/* NULL if the device refuses. */
GBytes *cp_section_save(const Section *s);
bool cp_section_load(const Section *s, const CpSection *saved, const void *data,
                     Error **errp);

#endif
