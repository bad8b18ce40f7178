# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-cp's command line, and the commands that only look: list, info, stats, verify."""

import csv
import io
import itertools
import os
import pty
import shutil
import subprocess
import unicodedata
from contextlib import suppress
from datetime import datetime, timedelta

import pytest

from rig import tool
from rig.bare import MIB, Workload
from rig.disks import SIZE, create, drive, flip, idle_args, overlay, usage
from rig.oracle import advance, assert_loads, history, load_args, start, state, take
from rig.paths import QEMU_CP, escape
from rig.vm import VM, QemuDied

COMMANDS = ["list", "info", "stats", "verify", "diff", "export", "prune", "copy"]
GUEST = Workload(mib=2, pages=50, ram_mib=24)
SLOT = 64  # bytes of the catalog for each checkpoint

LABELS = [
    'a,"b"',
    "=1+2",
    " @SUM(A1)",
    "two\nlines",
    "\x1b[2Jwiped\r",
    "\u009b31m\u202eturned",
    "日本語",
    "e\u0301",
    "%s%n",
    "x" * 255,
]


class Run:
    """A store with two branches off checkpoint 1, the second by another writer.

    0 - 1 - 2 - 3
         `- 4 - 5
    """

    def __init__(self, folder):
        self.store = folder / "run.cp"
        self.base = create(folder / "base.raw")
        self.args = GUEST.args("tcg") + drive(overlay(folder / "top.qcow2", self.base))
        self.states = {}
        with VM(self.args) as vm:
            advance(vm)
            start(vm, self.store)
            for label in "booted", "step", "step":
                self._step(vm, label=label)
            self.events = history(vm)
        self.first_segments = set((self.store / "segments").iterdir())
        with VM(self.args + load_args(self.store, 1)) as vm:
            start(vm, self.store)
            self._step(vm)
            self.events += history(vm)

    def _step(self, vm, **args):
        vm.qmp("cont")
        advance(vm, 100)
        vm.qmp("stop")
        id = take(vm, **args)["id"]
        self.states[id] = state(vm)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("run"))


@pytest.fixture
def spare(run, store):
    """A copy of the run's store, to damage."""
    return shutil.copytree(run.store, store)


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    store = tmp_path_factory.mktemp("labels") / "é, labels.cp"
    with VM([*idle_args(), "-S"]) as vm:
        start(vm, store)
        for label in LABELS:
            take(vm, label=label)
    return store


def rows(store, status=0):
    return list(csv.DictReader(io.StringIO(tool.run("stats", store, status=status).stdout)))


def test_the_help_names_every_command():
    text = tool.run("--help").stdout
    assert [name for name in COMMANDS if f"\n  {name} " in text] == COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_its_help(command):
    text = tool.run(command, "--help").stdout
    assert text.startswith(f"Usage: qemu-cp {command} ")
    assert "--json" in text
    assert ("--keep-last" in text) == (command in ("prune", "copy"))


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "Name a command"),
        (["lsit", "S"], "no command 'lsit'"),
        (["list"], "missing from 'qemu-cp list STORE'"),
        (["list", ""], "missing"),
        (["list", "S", "T"], "'T' is one argument too many"),
        (["list", "S", "--jsno"], "no option '--jsno'"),
        (["list", "S", "-x"], "no option '-x'"),
        (["list", "S", "--keep", "1"], "--keep goes after the command prune"),
        (["diff", "S", "1"], "STORE A B"),
        (["export", "S", "1"], "--ram FILE"),
        (["export", "S", "1", "--ram"], "--ram needs its FILE"),
        (["export", "S", "1", "--ram", "--json"], "FILE to export to is missing"),
        (["export", "S", "1", "--disk", "out.qcow2"], "NAME of a drive and a FILE"),
        (["export", "S", "--disk", "d", "F"], "missing"),
        (["export", "S", "1", "--overlay", "O", "--disk", "d", "F"], "no CHECKPOINT"),
        (["export", "S", "--overlay", "O", "--ram", "F"], "one --disk"),
        (["prune", "S"], "--keep LIST"),
        (["prune", "S", "--keep-last", "0"], "from 1 up"),
        (["prune", "S", "--keep-last", "-1"], "from 1 up"),
        (["prune", "S", "--keep-last", "2x"], "not '2x'"),
        (["prune", "S", "--keep=1", "--keep-labelled", "--drop-labelled"], "not both"),
        (["copy", "S"], "SOURCE DEST"),
        (["list", "S", "--plain"], "--plain goes after the command copy or export"),
    ],
)
def test_a_wrong_call_exits_with_2_and_says_why(args, cause):
    result = tool.run(*args, status=2)
    assert cause in result.stderr
    assert "--help" in result.stderr
    assert not result.stdout


def test_what_is_no_store_is_named_and_left_alone(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for path in tmp_path, tmp_path / "missing", tmp_path / "notes":
        assert str(path) in tool.run("list", path, status=1).stderr
        assert str(path) in tool.query("prune", path, "--keep-last", 1, status=1)["error"]
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


def test_list_has_what_the_events_had_and_the_times(run):
    listed = tool.query("list", run.store)
    assert [c["id"] for c in listed] == list(range(6))
    # The label has moved on from this one.
    assert "label" not in listed[2]
    listed[2]["label"] = listed[2].pop("former-label")
    for checkpoint, event in zip(listed, run.events, strict=True):
        assert event.items() <= checkpoint.items()
        since_1970 = datetime.fromisoformat(checkpoint["time"].removesuffix("Z")) - datetime(
            1970, 1, 1
        )
        assert since_1970 == timedelta(microseconds=checkpoint["time-us"])
    assert listed[1]["guest-ns"] < listed[2]["guest-ns"] < listed[3]["guest-ns"]


def test_list_draws_the_branches(run):
    lines = tool.run("list", run.store).stdout.splitlines()
    assert lines[0].split()[:3] == ["ID", "PARENT", "TIME"]
    assert [line[:15] for line in lines[1:]] == [
        "o     0       -",
        "*     1       0",
        "+-*   2       1",
        "| *   3       2",
        "*     4       1",
        "*     5       4",
    ]
    assert [line.endswith("step") for line in lines[3:5]] == [False, True]


def test_more_branches_than_lanes_are_all_listed(store):
    with VM([*idle_args(), "-S"]) as vm:
        start(vm, store)
        for _ in range(15):
            take(vm)
        for id in range(15):
            vm.qmp("load-cp", id=id)
            take(vm)
    lines = tool.run("list", store).stdout.splitlines()
    column = lines[0].index("ID")
    assert [int(line[column : column + 2]) for line in lines[1:]] == list(range(31))
    assert all(line[:column].count("*") == 1 for line in lines[2:])
    assert column < 30


def test_info_shows_the_machine_and_the_savings(run):
    info = tool.query("info", run.store)
    machine = info["machine"]
    assert (info["checkpoints"], info["damaged"]) == (6, 0)
    assert (machine["accel"], machine["cpus"], machine["ram-size"]) == ("tcg", 1, 24 * MIB)
    [disk] = machine["drives"]
    assert (disk["name"], disk["size"], disk["backing"]["path"]) == ("disk", SIZE, str(run.base))

    assert info["stored-bytes"] == sum(event["stored-bytes"] for event in run.events)
    assert info["full-bytes"] > 6 * (24 * MIB + SIZE)
    savings = [info[f"{kind}-bytes"] for kind in ("zero", "duplicate", "compression-saved")]
    assert min(savings) > 0
    assert info["changed-bytes"] - sum(savings) == info["stored-bytes"]
    on_disk = usage(run.store)
    assert info["disk-bytes"] == pytest.approx(on_disk, abs=16384)

    text = tool.run("info", run.store).stdout
    assert "24.0 MiB" in text
    assert f"needs {run.base}" in text


def test_a_checkpoint_is_an_id_or_a_label(run):
    assert tool.query("info", run.store, "step") == tool.query("info", run.store, 3)
    assert run.events[1].items() <= tool.query("info", run.store, "booted").items()
    assert "booted" in tool.run("info", run.store, 1).stdout
    for name, cause in [
        (6, "its newest is 5"),
        ("9" * 30, "no checkpoint " + "9" * 30),
        ("Booted", "no checkpoint labelled 'Booted'"),
    ]:
        assert cause in tool.run("info", run.store, name, status=1).stderr


def test_stats_has_a_row_for_each_checkpoint(run):
    table = rows(run.store)
    for row, event in zip(table, run.events, strict=True):
        for key in "id", "pause-us", "write-us", "dirty-pages", "dirty-blocks", "stored-bytes":
            assert int(row[key]) == event[key]
    assert table[0]["parent"] == table[0]["interval-us"] == ""
    assert int(table[4]["interval-us"]) == int(table[4]["time-us"]) - int(table[1]["time-us"])
    # The VM was paused, so each dirty page was stored just once.
    kinds = [int(table[2][f"{kind}-chunks"]) for kind in ("zero", "duplicate", "delta", "whole")]
    assert sum(kinds) == run.events[2]["dirty-pages"] > 0
    for row, kind in itertools.product(table, ("zero", "duplicate")):
        assert int(row[f"{kind}-pages"]) + int(row[f"{kind}-blocks"]) == int(row[f"{kind}-chunks"])
    for row in table:
        new = int(row["delta-chunks"]) + int(row["whole-chunks"])
        assert int(row["new-pages"]) + int(row["new-blocks"]) == new
    assert int(table[0]["zero-pages"]) > 1000 > int(table[0]["zero-blocks"])

    documents = tool.query("stats", run.store)
    assert [{key: str(value) for key, value in d.items()} for d in documents] == [
        {key: value for key, value in row.items() if value} for row in table
    ]


def has_controls(text):
    return any(unicodedata.category(c) in ("Cc", "Cf") for c in text.replace("\n", ""))


def test_labels_come_back_from_json_as_they_were(labelled):
    assert [c.get("label") for c in tool.query("list", labelled)] == [None, *LABELS]
    for id, label in enumerate(LABELS, 1):
        assert tool.query("info", labelled, label)["id"] == id


def test_labels_cannot_steer_a_terminal(labelled):
    text = tool.run("list", labelled).stdout
    assert len(text.splitlines()) == len(LABELS) + 2
    assert not has_controls(text)
    for shown in r"\x1b[2Jwiped\x0d", r"\u{9b}31m\u{202e}turned", "日本語", "%s%n":
        assert shown in text
    assert not has_controls(tool.run("info", labelled, 5).stdout)
    assert r"'\x1b[2J\xff'" in tool.run("info", labelled, "\x1b[2J\udcff", status=1).stderr


def test_labels_stay_text_in_a_spreadsheet(labelled):
    labels = [row["label"] for row in rows(labelled)]
    assert labels[:5] == ["", 'a,"b"', "'=1+2", "' @SUM(A1)", "two\nlines"]
    assert labels[7:] == LABELS[6:]
    assert not has_controls("".join(labels))


def test_verify_passes_a_sound_store(run):
    assert "6 checkpoints" in tool.run("verify", run.store).stdout
    result = tool.query("verify", run.store)
    assert (result["ok"], result["checkpoints"], result["damaged"]) == (True, 6, [])
    assert result["chunks"] > 2 * MIB // 4096


def branch_segment(run, store):
    """Only checkpoints 4 and 5 have data in it, and it ends with that of 5."""
    [segment] = set((run.store / "segments").iterdir()) - run.first_segments
    return store / "segments" / segment.name


def assert_others_load(run, store, damaged):
    for id in 1, 3, 5:
        if id in damaged:
            with pytest.raises(QemuDied, match=r"damaged|segments/"):
                VM([*run.args, "-load-cp", f"{escape(store)},id={id},lazy=off"])
        else:
            assert_loads(run.args, store, id, run.states[id])


@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_verify_names_the_checkpoints_that_damage_affects(harm, run, spare):
    segment = branch_segment(run, spare)
    middle_of_5 = segment.stat().st_size - run.events[5]["stored-bytes"] // 3
    if harm == "flip":
        flip(segment, middle_of_5)
    elif harm == "cut":
        os.truncate(segment, middle_of_5)
    else:
        segment.unlink()
    expected = [4, 5] if harm == "remove" else [5]

    result = tool.run("verify", spare, status=1)
    assert [line.split(":")[0] for line in result.stdout.splitlines()] == [
        f"Checkpoint {id}" for id in expected
    ]
    assert segment.name in result.stdout
    assert not tool.query("verify", spare, status=1)["ok"]
    assert tool.damaged(spare) == expected
    assert_others_load(run, spare, expected)


def test_list_info_and_stats_work_beside_damage_and_name_it(run, spare):
    flip(spare / "catalog", 3 * SLOT + 20)
    segment = branch_segment(run, spare)
    os.truncate(segment, segment.stat().st_size - 1)
    assert tool.damaged(spare) == [3, 5]

    listed = tool.query("list", spare)
    assert [c["id"] for c in listed] == list(range(6))
    assert [c["id"] for c in listed if "damaged" in c] == [3, 5]
    result = tool.run("list", spare)
    assert ["damaged" in line for line in result.stdout.splitlines()[3:]] == [0, 1, 0, 1]
    assert "Checkpoint 3: " in result.stderr

    info = tool.query("info", spare)
    assert (info["damaged"], info["machine"]["cpus"]) == (2, 1)
    assert [row["id"] for row in rows(spare, status=1)] == ["0", "1", "2", "4"]
    assert_others_load(run, spare, [3, 5])


def test_a_newer_format_is_refused_by_its_version(spare):
    header = spare / "header"
    header.write_bytes(header.read_bytes()[:8] + (99).to_bytes(4, "little"))
    assert "format version 99" in tool.run("list", spare, status=1).stderr


def test_progress_goes_only_to_a_terminal(run):
    assert tool.run("verify", run.store).stderr == ""
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal:
        with open(theirs, "wb") as stderr:
            out = subprocess.check_output([QEMU_CP, "verify", run.store], stderr=stderr)
        shown = b""
        # A terminal hands its text over in pieces, and then fails.
        with suppress(OSError):
            while piece := terminal.read(4096):
                shown += piece
    assert b"Verifying [" in shown
    assert shown.endswith(b"\r\x1b[K")
    assert b"Verifying" not in out


def test_output_that_cannot_be_written_is_a_failure(run):
    with open("/dev/full", "wb") as full:
        result = subprocess.run(
            [QEMU_CP, "stats", run.store], stdout=full, stderr=subprocess.PIPE, check=False
        )
    assert result.returncode == 1
    assert b"No space left" in result.stderr
