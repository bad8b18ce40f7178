# SPDX-License-Identifier: GPL-2.0-or-later
"""libqemucp when it cannot read /proc/self/pagemap.  This runs on the host, without the port."""

import subprocess

from rig.paths import ROOT

PROGRAM = """
#include <assert.h>
#include <sys/resource.h>
#include "pin.c"

void qemucp_port_write(unsigned int offset, uint64_t value)
{
}

int main(void)
{
    int fd = memfd_create("shared", 0);
    char *page = mmap(NULL, CP_PORT_PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    char byte;

    assert(!qemucp_frames((void *)(1UL << 62), 1) && errno == EFAULT);

    assert(ftruncate(fd, CP_PORT_PAGE) == 0);
    assert(make_anonymous(page) < 0 && errno == EOPNOTSUPP);
    assert(setrlimit(RLIMIT_NOFILE, &(struct rlimit) {}) == 0);
    assert(make_anonymous(page) < 0 && errno == EMFILE);
    *page = 1;
    assert(read(fd, &byte, 1) == 1 && byte == 1);
}
"""


def test_errno_is_set_and_a_shared_page_stays_shared(tmp_path):
    program = tmp_path / "pins"
    argv = ["cc", "-D_GNU_SOURCE", "-pthread", "-I", ROOT / "guest", "-o", program, "-xc", "-"]
    subprocess.run(argv, input=PROGRAM, text=True, check=True)
    subprocess.run([program], check=True)
