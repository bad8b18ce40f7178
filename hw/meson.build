# SPDX-License-Identifier: GPL-2.0-or-later

cp_ss.add(fdt, files(
  'debug-view.c',
  'fw-cfg-files.c',
  'fw-cfg-items.c',
  'generation-input.c',
  'generation.c',
  'hardware.c',
  'machine.c',
  'net-sink.c',
  'nic-addresses.c',
  'reset-images.c',
))
cp_ss.add(when: 'CONFIG_ACPI_VMGENID', if_true: files('vmgenid-acpi.c'),
          if_false: files('vmgenid-aml.c', 'vmgenid-tree.c'))
