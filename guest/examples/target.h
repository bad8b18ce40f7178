/*
 * What the example fuzzer tests
 *
 * SPDX-License-Identifier: MIT
 */

#ifndef TARGET_H
#define TARGET_H

/* Takes four bytes, and works only once in a process. */
void parse(const unsigned char *bytes);

#endif
