# SPDX-License-Identifier: GPL-2.0-or-later
"""scripts/check-layers.py finds what goes against the layers, and the fixes stand alone."""

import os
import re
import subprocess
import sys

import pytest

from rig.paths import BUILD, ROOT


def check(tmp_path, name, text):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text(f"{text}\n")
    argv = [sys.executable, ROOT / "scripts/check-layers.py", name]
    result = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert bool(result.returncode) == bool(result.stderr)
    return result.stderr


@pytest.mark.parametrize(
    ("name", "header", "allowed"),
    [
        ("checkpoint/engine/a.c", "cp/checkpoint/store/store.h", True),
        ("checkpoint/engine/a.c", "checkpoint/hooks.h", True),
        ("checkpoint/engine/a.c", "migration/vmstate.h", True),
        ("checkpoint/engine/a.c", "cp/checkpoint/ram/ram.h", False),
        ("checkpoint/engine/a.c", "../ram/ram.h", False),
        ("checkpoint/store/fs/a.c", "cp/checkpoint/store/store.h", False),
        ("block/a.c", "cp/checkpoint/ram/ram.h", False),
        ("block/a.c", "checkpoint/replay.h", False),
        ("checkpoint/sim/a.c", "checkpoint/replay.h", True),
        ("checkpoint/replay/a.c", "checkpoint/sim.h", False),
        ("include/checkpoint/replay.h", "checkpoint/sim.h", False),
        ("monitor/a.c", "cp/target/target.h", True),
        ("monitor/a.c", "cp/target/i386/x86.h", False),
        ("hw/a.c", "hw/i386/x86.h", False),
    ],
)
def test_includes_run_one_way(tmp_path, name, header, allowed):
    assert (check(tmp_path, name, f'#include "{header}"') == "") == allowed


@pytest.mark.parametrize(
    "text", ["if (opts->member)", "cp_replay_on", "/* The port asks. */", "CP_GROUP_MAP", "x86"]
)
def test_the_engine_names_no_feature(tmp_path, text):
    assert "must not name" in check(tmp_path, "checkpoint/engine/a.c", text)
    assert check(tmp_path, "hw/a.c", text) == ""


@pytest.mark.parametrize("text", ["timers_state.qemu_icount", "ram_list.version", "KVMSlot *slot"])
def test_private_state_has_one_place(tmp_path, text):
    assert "must not name" in check(tmp_path, "hw/a.c", text)


def test_a_new_folder_needs_a_layer(tmp_path):
    assert "no layer" in check(tmp_path, "net/a.c", "")


@pytest.mark.parametrize("patch", sorted(ROOT.glob("patches/*/*.patch")), ids=lambda p: p.name[:4])
def test_a_patch_says_why_and_a_fix_stands_alone(tmp_path, patch):
    text = patch.read_text()
    assert len(text.split("\n---\n")[0].partition("\n\n")[2].split()) >= 8
    if patch.parent.name == "fixes":
        assert not re.search(r"\bcp_", text) and "checkpoint" not in text.lower()
        git = ["git", f"--git-dir={BUILD}/qemu.git"]
        env = {**os.environ, "GIT_INDEX_FILE": str(tmp_path / "index")}
        subprocess.run([*git, "read-tree", "upstream"], env=env, check=True)
        subprocess.run(
            [*git, "apply", "--cached", "--check", patch], cwd=tmp_path, env=env, check=True
        )
