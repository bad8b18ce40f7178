/*
 * Making TCG compute what the hardware does
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef CP_NATIVE_FOLLOW_H
#define CP_NATIVE_FOLLOW_H

/*
 * With @on, TCG gives the hardware's results for all that scan.h lets run
 * natively; without, those that older replay logs depend on.  This holds for
 * all vCPUs, through resets and loads.  Needs the BQL, and no vCPU may be in
 * translated code.
 */
void cp_tcg_follow_hardware(bool on);

#endif
