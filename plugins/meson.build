# SPDX-License-Identifier: GPL-2.0-or-later

cp_capstone = dependency('capstone', include_type: 'system')
cp_plugins = []
foreach name : ['bbv', 'cache', 'champsim', 'insn']
  cp_plugins += shared_module(name, name + '.c', 'common.c', name_prefix: '',
                              dependencies: [glib, cp_capstone],
                              gnu_symbol_visibility: 'hidden')
endforeach
alias_target('cp-plugins', cp_plugins)
