# SPDX-License-Identifier: GPL-2.0-or-later

cp_capstone = dependency('capstone', include_type: 'system')
cp_plugin_sources = {
  'bbv': [],
  'cache': ['cache-model.c', 'cache-options.c', 'cache-state.c', 'metrics.c'],
  'champsim': ['xz-file.c'],
  'insn': ['metrics.c'],
  'reuse': ['metrics.c'],
}
cp_plugins = []
foreach name, more : cp_plugin_sources
  cp_plugins += shared_module(name, name + '.c', 'common.c', more,
                              name_prefix: '',
                              dependencies: [glib, cp_capstone,
                                             dependency('liblzma')],
                              gnu_symbol_visibility: 'hidden')
endforeach
alias_target('cp-plugins', cp_plugins)
