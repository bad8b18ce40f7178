# SPDX-License-Identifier: GPL-2.0-or-later

cp_duration_file = files('duration.c')
cp_shared_files += [cp_duration_file, files('table.c', 'text.c')]
