/*
 * For a build without hw/port/
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "stub.h"

const CpListener cp_port_listener;
