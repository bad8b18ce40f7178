# SPDX-License-Identifier: GPL-2.0-or-later
"""Topology files, as people type and save them."""

import pytest

from qemu_lab.group import topology
from rig import lab

VMS = '[vm.a]\nargs = "-m 16 -pidfile started"\n[vm.b]\nargs = ["-m", "16"]\n'
LINK = '[[link]]\nends = ["a", "b"]\n'
CLEAN = VMS + LINK + 'delay = "20ms"\nbandwidth = "100Mbit"\nloss = 0.01\n'


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n").rstrip(),
        *(CLEAN.replace("20ms", same) for same in ("20 ms", "20\u00a0ms", "0.02s", "20000 µs")),
        *(CLEAN.replace("100Mbit", same) for same in ("100mbit", "100 Mbit/s", "0.1Gbps")),
        CLEAN.replace("0.01", '"1 %"'),
        CLEAN.replace("-m 16", "-m\u00a016"),
        CLEAN.replace('"-m 16 -pidfile started"', "'''\r\n-m 16 \\\r\n  -pidfile \"started\"'''"),
    ],
)
def test_ordinary_spellings_mean_the_same(tmp_path, text):
    (tmp_path / "net.toml").write_bytes(text.encode())
    read = topology.read(tmp_path / "net.toml")
    assert read.links == [topology.Link(["a", "b"], 20_000, 100_000_000, 0.01)]
    assert [vm.args for vm in read.vms.values()] == [
        ["-m", "16", "-pidfile", "started"],
        ["-m", "16"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "jitter = 1", "link 1 has an unknown key 'jitter'"),
        (CLEAN.replace("args = [", "arg = ["), "[vm.b] has an unknown key 'arg'"),
        (CLEAN.replace("[[link]]", "[[links]]"), "unknown key 'links'"),
        (CLEAN.replace("[[link]]", "[link]"), "two brackets"),
        (CLEAN.replace('"b"]', '"c"]'), "there is no [vm.c]"),
        (CLEAN.replace('"b"]', '"a"]'), "the end 'a' twice"),
        (CLEAN.replace(', "b"]', "]"), "two or more ends"),
        (CLEAN.replace("20ms", "20 parsecs"), "delay of link 1 is '20 parsecs'"),
        (CLEAN.replace('"20ms"', "20"), "delay of link 1 is 20"),
        (CLEAN.replace('"20ms"', "20ms"), "line 7"),
        (CLEAN.replace("20ms", "-1ms"), "delay of link 1 is '-1ms'"),
        (CLEAN.replace("100Mbit", "100MBps"), "bandwidth of link 1 is '100MBps'"),
        (CLEAN.replace("0.01", "5"), "loss of link 1 is"),
        *((CLEAN + f"seed = {bad}", "seed of link 1 is") for bad in ("-1", "1.5", "true", '"x"')),
        *((CLEAN + f"pcap = {bad}", "pcap of link 1 is") for bad in ("true", '""', '"a\\tb"')),
        (CLEAN + 'pcap = "."', "is a folder"),
        (CLEAN + f'pcap = "a"\n{LINK}pcap = "./a"', "two links have the pcap"),
        (CLEAN + f'pcap = "a"\n{LINK}pcap = "none/a"', "none/a': No such file"),
        (CLEAN.replace("-m 16", "-nographic"), "cannot have '-nographic'"),
        (CLEAN.replace("-m 16", "-name 'open"), "No closing quotation"),
        (CLEAN.replace("[vm.b]", '[vm.b]\nshell = "sh -c"'), "give 'a' or 'b' an address"),
        (VMS + '[vm."../c"]\nargs = ""', "a name has"),
        ("".join(f'[vm.v{n}]\nargs = ""\n' for n in range(25)), "1 to 24"),
        ("", "1 to 24"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_is_named_before_any_vm_starts(tmp_path, store, text, message):
    (tmp_path / "net.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    assert message in lab.run("group", "run", tmp_path / "net.toml", store, status=1).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["net.toml"]
