# Print a C file with `count` functions that all differ, for one large compile.
#
# SPDX-License-Identifier: GPL-2.0-or-later

function below(limit) {
    state = (state * 75 + 74) % 65537
    return state % limit
}

BEGIN {
    print "#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>"
    print "unsigned f0(unsigned *a, unsigned n);"
    for (f = 1; f <= count; f++) {
        print "unsigned f" f "(unsigned *a, unsigned n)\n{"
        print "unsigned x = " below(1000) ", y = n;"
        print "for (unsigned i = 0; i < n; i++) {\nswitch (a[i] % " 5 + below(9) ") {"
        print "case 0: x += a[i / 2] * " below(500) "; break;"
        print "case 1: y ^= x >> " 1 + below(20) "; a[i] = y; break;"
        print "case 2: while (y > " 9 + below(999) ") y = y / " 2 + below(9) " + (x & 3); break;"
        print "case 3: x += f" below(f) "(a + i, n - i - 1); break;"
        print "default: memset(a, x, " 4 * below(9) " + 4); y += strlen((char *)a);\n}\n}"
        print "if (x == " below(9999) ") printf(\"%u\\n\", y);"
        print "return x * " 3 + below(99) " + y;\n}"
    }
}
