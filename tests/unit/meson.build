# SPDX-License-Identifier: GPL-2.0-or-later

cp_test_rig = files('disk.c', 'disk-fs.c', 'fixture.c', 'history.c', 'main.c',
                    'version.c')

cp_test_programs = {
  'test-store': {
    'sources': files('test-damage.c', 'test-limits.c', 'test-long-runs.c',
                     'test-memory.c', 'test-prune.c', 'test-random.c',
                     'test-reader.c', 'test-retention.c', 'test-threads.c',
                     'test-writer.c'),
    'sanitize': 'address,undefined',
    'c_args': [],
  },
  'test-store-faults': {
    'sources': files('client-fs.c', 'test-encryption.c', 'test-faults.c',
                     'test-follow.c', 'test-holds.c', 'test-nfs.c',
                     'test-overlap.c') + cp_follow_files,
    'sanitize': 'address,undefined',
    'link_args': ['-Wl,--wrap=crypto_pwhash'],
    'c_args': ['-DCP_SEGMENT_CHUNKS=128'],
  },
  'test-store-races': {
    'sources': files('test-threads.c', 'test-writer.c', 'tsan-glib.c',
                     'tsan-uring.c'),
    'sanitize': 'thread',
    'link_args': ['-Wl,--wrap=g_atomic_rc_box_release_full',
                  '-Wl,--wrap=io_uring_queue_init,--wrap=io_uring_queue_exit'],
    'c_args': [],
  },
}

cp_unit_tests = []
foreach name, program : cp_test_programs
  cp_sanitize = ['-fsanitize=' + program['sanitize'],
                 '-fno-sanitize-recover=all', '-fno-omit-frame-pointer']
  cp_unit_tests += executable(name, program['sources'], cp_test_rig,
                              cp_store_files, genh,
                              c_args: cp_sanitize + program['c_args'],
                              link_args: cp_sanitize +
                                         program.get('link_args', []),
                              dependencies: [qemuutil, cp_store_deps],
                              build_by_default: false)
endforeach
alias_target('cp-unit-tests', cp_unit_tests)
