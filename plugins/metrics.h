/*
 * Writing a plugin's metrics: in total, for each vCPU and each address space
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef PLUGINS_METRICS_H
#define PLUGINS_METRICS_H

#include "common.h"

typedef uint64_t MetricFunc(int vcpu, int metric);

/* @names ends with NULL.  None of them may need escapes in JSON. */
void metrics_init(const char *plugin, const char *const *names,
                  MetricFunc *value, int vcpus);
/* The plugin has to set all its metrics to 0 afterwards. */
void metrics_write(void);
/* The id of @vcpu's address space, which is never freed; "" if unknown. */
const char *metrics_space(int vcpu);

#endif
