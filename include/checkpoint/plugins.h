/*
 * Telling TCG plugins what the plugin API does not
 *
 * See plugins/cp-plugin.h for their side.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CHECKPOINT_PLUGINS_H
#define CHECKPOINT_PLUGINS_H

/* A plugin is about to install; @module is its GModule. */
void cp_plugins_add(uint64_t id, void *module);
/* With the vCPUs stopped, before a run; translated code is dropped after. */
void cp_plugins_begin(bool warm_up);
/* @cpu does not go on where it is, for now. */
void cp_plugins_leave(CPUState *cpu);
/* From a vCPU thread: is this plugin to see the block being translated? */
bool cp_plugins_may_instrument(uint64_t id);

#endif
