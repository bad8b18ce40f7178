# SPDX-License-Identifier: GPL-2.0-or-later

cp_bench_programs = []
foreach name : ['age-store', 'thin-store']
  cp_bench_programs += executable(name, name + '.c', 'fast-store.c',
                                  cp_store_files, genh,
                                  dependencies: [qemuutil, cp_store_deps],
                                  build_by_default: false)
endforeach
cp_bench_programs += executable('bare-writer', 'bare-writer.c', genh,
                                dependencies: [qemuutil, cp_store_deps],
                                build_by_default: false)
alias_target('cp-bench', cp_bench_programs)
