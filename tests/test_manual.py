# SPDX-License-Identifier: GPL-2.0-or-later
"""The manual's commands work, and its links lead somewhere."""

import re
import textwrap

import pytest

from rig import lab, manual, tool
from rig.paths import ROOT
from rig.wait import wait_until

QEMU = f"qemu-system-x86_64 {manual.MACHINE}"
RECORD = [QEMU, "(qemu) start-cp run.cp", "(qemu) take-cp booted", *["(qemu) take-cp"] * 12]


@pytest.mark.parametrize(
    ("page", "before", "result"),
    [
        ("checkpoints", [], "booted"),
        ("commands", [QEMU], "Loaded checkpoint"),
        ("encryption", [], "booted"),
        ("qemu-cp", RECORD, "booted"),
        ("qemu-lab", [], "instructions"),
        ("recovery", [QEMU], "memory"),
    ],
)
def test_the_commands_of_a_page(tmp_path, page, before, result):
    lines = [line for line in manual.commands(f"docs/{page}.md") if "--slurm" not in line]
    assert len(lines) >= 3
    assert result in manual.type_in(before + lines, tmp_path)


def test_the_commands_for_simulating(tmp_path):
    lines = manual.commands("docs/qemu-lab.md")[:1]
    for number, line in enumerate(manual.commands("docs/simulation.md")):
        lines += [line.replace("--out sim", f"--out sim{number}")] * ("--slurm" not in line)
    assert " slices: " in manual.type_in(lines, tmp_path)


def test_the_commands_for_a_web_server(tmp_path, nginx):
    site = f"127.0.0.1:{nginx.port}"
    lines = [line.replace("host:8080", site) for line in manual.commands("docs/http.md")]
    manual.type_in(RECORD + lines, tmp_path)
    assert tool.ids(tmp_path / "here.cp") == [3]


def test_the_topology_of_the_guide(tmp_path, store):
    found = re.search(r"    # net.toml\n(    .*\n|\n)+", (ROOT / "docs/groups.md").read_text())
    (tmp_path / "net.toml").write_text(textwrap.dedent(found[0]))
    for name in "client", "server":
        manual.make_disk(tmp_path / f"{name}.qcow2", "long")
    args = [tmp_path / "net.toml", store, "--accel", lab.best_accel()]
    with lab.started("group", "run", *args) as process:
        wait_until(lambda: (store / "segments").exists() and tool.ids(store), "a checkpoint")
        lab.run("group", "stop", store, "end")
        assert process.wait(60) == 0
    assert len(lab.query("group", "load", *args[:2], "end", *args[2:], "--count", 1)["ids"]) == 1


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]

    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                path,
                anchor,
            )
