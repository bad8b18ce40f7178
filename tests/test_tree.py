# SPDX-License-Identifier: GPL-2.0-or-later
"""scripts/qemu-tree loses no work: a copy of it, on a source of three files."""

import re
import shutil
import subprocess

import pytest

from rig.paths import ROOT


class Checkout:
    def __init__(self, root):
        self.root = root
        self.source = root / "source"
        self.tree = root / "build/qemu"
        for folder in "scripts", "patches", "qapi", "source/include", "source/qapi":
            (root / folder).mkdir(parents=True)
        shutil.copy(ROOT / "scripts/qemu-tree", root / "scripts")
        (root / "qapi/checkpoint.json").touch()
        (self.source / "VERSION").write_text("10.0.0\n")
        for name in "ab":
            (self.source / name).write_text("stock\n")

    def run(self, *args, fails=False):
        argv = [self.root / "scripts/qemu-tree", *args]
        result = subprocess.run(argv, cwd=self.root, capture_output=True, text=True)
        assert bool(result.returncode) == fails, result.stderr
        return result.stderr

    def commit(self, name, text):
        (self.tree / name).write_text(f"{text}\n")
        self.run("git", "commit", "--all", "--message", f"Change {name}")

    def patches(self):
        return sorted((self.root / "patches").glob("*/*.patch"), key=lambda path: path.name)

    def renew(self, verb, fails=False):
        """Have the script make the tree anew, in one of its two ways."""
        if verb == "unpack":
            return self.run("unpack", self.source, fails=fails)
        first = self.patches()[0]
        first.write_text(first.read_text().replace("+patched", "+pulled"))
        return self.run("apply", fails=fails)

    def texts(self):
        return [(self.tree / name).read_text().strip() for name in "ab"]


@pytest.fixture
def checkout(tmp_path):
    """As ./configure leaves it, with a patch for each of the files a and b."""
    checkout = Checkout(tmp_path)
    checkout.run("unpack", checkout.source)
    for name in "ab":
        checkout.commit(name, "patched")
    checkout.run("export")
    checkout.run("unpack", checkout.source)
    checkout.run("apply")
    assert checkout.texts() == ["patched", "patched"]
    return checkout


def test_hooks_and_fixes_have_a_folder_each_and_apply_in_their_order(checkout):
    (checkout.tree / "a").write_text("hooked\n")
    checkout.run("git", "commit", "--all", "--message", "checkpoint: hook a")
    checkout.commit("a", "fixed")
    checkout.run("export")
    assert [path.parent.name for path in checkout.patches()] == ["fixes", "fixes", "hooks", "fixes"]
    checkout.renew("unpack")
    checkout.run("apply")
    assert checkout.texts() == ["fixed", "patched"]


@pytest.mark.parametrize("verb", ["apply", "unpack"])
def test_commits_stay_until_they_are_exported(checkout, verb):
    checkout.commit("b", "mine")
    checkout.run("apply")
    assert "qemu-tree export" in checkout.renew(verb, fails=True)
    assert checkout.texts() == ["patched", "mine"]
    checkout.run("export")
    checkout.renew(verb)
    checkout.run("apply")
    assert checkout.texts()[1] == "mine"


@pytest.mark.parametrize("verb", ["apply", "unpack"])
@pytest.mark.parametrize("committed", [False, True])
def test_work_is_discarded_as_the_refusal_says(checkout, verb, committed):
    (checkout.tree / "b").write_text("mine\n")
    if committed:
        checkout.run("git", "commit", "--all", "--amend", "--no-edit")
    refusal = checkout.renew(verb, fails=True)
    assert checkout.texts() == ["patched", "mine"]
    checkout.run(*re.search(r"git reset --hard.*", refusal)[0].split())
    checkout.renew(verb)
    checkout.run("apply")
    assert checkout.texts()[1] == "patched"


def test_a_stash_outlives_apply_and_stops_unpack(checkout):
    (checkout.tree / "b").write_text("mine\n")
    checkout.run("git", "stash")
    checkout.renew("apply")
    assert "stash" in checkout.renew("unpack", fails=True)
    checkout.run("git", "stash", "pop")
    assert checkout.texts() == ["pulled", "mine"]


@pytest.mark.parametrize("verb", ["apply", "unpack"])
def test_a_tree_with_no_record_of_its_head_works(checkout, verb):
    (checkout.root / "build/patches.head").unlink(missing_ok=True)
    checkout.renew(verb)
    checkout.run("apply")
    assert checkout.texts()[1] == "patched"


def test_a_tree_with_no_record_of_its_head_gets_one(checkout):
    (checkout.root / "build/patches.head").unlink(missing_ok=True)
    checkout.run("apply")
    checkout.commit("b", "mine")
    checkout.renew("apply", fails=True)


def test_a_patch_that_does_not_apply_is_mended_in_the_tree(checkout):
    (checkout.source / "a").write_text("newer\n")
    checkout.run("unpack", checkout.source)
    checkout.run("apply", fails=True)
    assert "am --continue" in checkout.run("export", fails=True)
    (checkout.tree / "a").write_text("mended\n")
    checkout.run("git", "add", "a")
    checkout.run("git", "am", "--continue")
    assert "qemu-tree export" in checkout.run("apply", fails=True)
    checkout.run("export")
    checkout.run("unpack", checkout.source)
    checkout.run("apply")
    assert checkout.texts() == ["mended", "patched"]


@pytest.mark.parametrize("aborted", [False, True])
def test_a_patch_that_does_not_apply_is_put_right_in_patches(checkout, aborted):
    last = checkout.patches()[-1]
    right = last.read_text()
    last.write_text(right.replace("-stock", "-other"))
    checkout.run("apply", fails=True)
    if aborted:
        checkout.run("git", "am", "--abort")
    last.write_text(right)
    checkout.run("apply")
    assert checkout.texts() == ["patched", "patched"]


def test_unpack_leaves_no_build_of_the_old_source(checkout):
    builds = [checkout.root / "build" / name for name in ("out", "stock", "asan")]
    for build in builds:
        build.mkdir()
    checkout.run("unpack", checkout.source)
    assert not any(build.exists() for build in builds)
