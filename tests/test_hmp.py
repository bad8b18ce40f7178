# SPDX-License-Identifier: GPL-2.0-or-later
"""The commands as a person types them."""

import re
import tempfile
from contextlib import suppress

import pytest

from rig.oracle import SLOW_SWEEP, completed, history, start, take
from rig.place import Place
from rig.terminal import Terminal
from rig.vm import VM


@pytest.fixture
def monitor_path():
    # The test's own folder may be too long for a socket.
    with tempfile.TemporaryDirectory() as folder:
        yield f"{folder}/hmp"


@pytest.fixture
def vm(tmp_path, monitor_path):
    args = [*SLOW_SWEEP.args("tcg"), "-S", "-monitor", f"unix:{monitor_path},server=on,wait=off"]
    with VM(args, place=Place(tmp_path)) as vm:
        yield vm


@pytest.fixture
def terminal(vm, monitor_path):
    terminal = Terminal(monitor_path)
    with terminal.socket:
        yield terminal


@pytest.fixture(params=["through-qmp", "interactive"])
def hmp(request, vm):
    return vm.hmp if request.param == "through-qmp" else request.getfixturevalue("terminal").type


def test_start_takes_a_store_and_options(vm, hmp):
    assert hmp("start-cp run.cp interval=500 count=10 max-pause=0.5") == ""
    expected = {"store": "run.cp", "interval": 500, "count": 10, "max-pause": 0.5}
    assert expected.items() <= vm.qmp("query-cp").items()


def test_take_prints_the_id(vm, hmp):
    hmp("start-cp store=run.cp")
    assert hmp("take-cp") == "Took checkpoint 1\n"
    assert hmp("take-cp booted") == "Took checkpoint 2\n"
    assert completed(vm, id=2)["label"] == "booted"


def test_stop_returns_when_all_are_durable(vm, hmp):
    hmp("start-cp run.cp interval=0")
    hmp("cont")
    assert hmp("stop-cp") == ""
    assert {"active": False, "completed": 2}.items() <= vm.qmp("query-cp").items()


def test_load_takes_every_form(vm, hmp, store):
    start(vm, store)
    take(vm, label="booted")
    take(vm)
    forms = {
        "run.cp": 2,
        "": 2,
        "0": 0,
        "booted": 1,
        "run.cp booted": 1,
        "run.cp 0": 0,
        "store=run.cp": 2,
        "store=run.cp booted": 1,
        "id=0 run.cp": 0,
        "label=booted": 1,
        "run.cp 1 backing-dir=.": 1,
    }
    assert {form: hmp(f"load-cp {form}") for form in forms} == {
        form: f"Loaded checkpoint {id}\n" for form, id in forms.items()
    }


def test_names_may_have_spaces_commas_and_accents(vm, hmp, tmp_path):
    assert hmp('start-cp "mon été, 1.cp"') == ""
    hmp("take-cp 'déjà vu'")
    assert hmp('load-cp "mon été, 1.cp" "déjà vu"') == "Loaded checkpoint 1\n"
    assert (tmp_path / "mon été, 1.cp").is_dir()


def test_path_may_have_an_equals_sign(vm, hmp):
    assert hmp("start-cp ./cpus=2.cp") == ""
    assert hmp("load-cp ./cpus=2.cp 0") == "Loaded checkpoint 0\n"


def test_trailing_spaces_are_ignored(vm, hmp):
    assert hmp("start-cp run.cp  ") == ""
    assert hmp("take-cp  ") == "Took checkpoint 1\n"


def test_mistakes_are_explained(vm, hmp):
    mistakes = {
        "start-cp run.cp 500": "Unexpected '500'.*key=value",
        "start-cp run.cp period=5": "Unknown argument 'period'.*interval=",
        "start-cp run.cp interval=soon": "'interval' expects integer",
        "start-cp run.cp interval=-1": "interval must be",
        "start-cp run.cp count=1 count=2": "'count' is given twice",
        "start-cp 'run.cp": "quot",
        "take-cp": "use start-cp first",
        "take-cp two words": "put quotes around",
        "load-cp 3": "no current store",
        "load-cp gone.cp": "Cannot open store 'gone.cp'",
    }
    for line, message in mistakes.items():
        assert re.match(f"Error: .*{message}", hmp(line)), line
    assert not vm.qmp("query-cp")["active"]


def test_info_shows_the_state(vm, hmp):
    assert hmp("info cp") == "Checkpointing: off\n"
    hmp("start-cp run.cp interval=500 count=10")
    take(vm, label="booted")
    info = hmp("info cp")
    for line in "Checkpointing: on", "Store: run.cp", "Interval: 500 ms", "Completed: 2 of 10":
        assert line in info
    assert "Last: checkpoint 1 'booted'" in info


def test_help_covers_every_command(hmp):
    for command in "start-cp", "take-cp", "stop-cp", "load-cp", "info cp":
        assert re.match(f"{command} .*-- .*checkpoint", hmp(f"help {command}"))


def test_lines_typed_ahead_run_in_order(vm, terminal):
    output = terminal.type("start-cp run.cp\ntake-cp a\ntake-cp b\nload-cp a", prompts=4)
    assert re.findall(r"(\w+) checkpoint (\d)", output) == [
        ("Took", "1"),
        ("Took", "2"),
        ("Loaded", "1"),
    ]


def test_monitor_works_after_a_client_left_in_mid_command(vm, terminal, monitor_path):
    terminal.socket.sendall(b"start-cp run.cp\n")
    terminal.socket.close()
    completed(vm)
    again = Terminal(monitor_path)
    with again.socket:
        assert again.type("take-cp") == "Took checkpoint 1\n"


def test_quit_typed_ahead_keeps_the_checkpoints(vm, terminal):
    with suppress(ConnectionError):
        terminal.socket.sendall(b"start-cp run.cp\ntake-cp\nquit\n")
    assert vm.wait() == 0
    completed(vm, id=1)
    assert len(history(vm)) == 2


def test_tab_completes_commands_and_keys(vm, terminal):
    assert terminal.type("start-c\trun.cp int\t7 max\t3") == ""
    assert {"interval": 7, "max-pause": 3}.items() <= vm.qmp("query-cp").items()


@pytest.mark.parametrize("keys", ["dee\tr\t", "store=dee\tr\t", "dee\tr\t0", "dee\tr\t id=0"])
def test_tab_completes_stores(vm, terminal, tmp_path, keys):
    (tmp_path / "deeper").mkdir()
    start(vm, tmp_path / "deeper" / "run.cp")
    assert terminal.type(f"load-cp {keys}") == "Loaded checkpoint 0\n"


LABELS = [
    "booted",
    "two words",
    "two words more",
    "it's",
    'say "hi"',
    "back\\slash",
    "#hash $x",
    "déjà Û",
    "ends in space ",
    "a=b",
    "x/y",
    "fork a",
    "fork'b",
]


def test_tab_completes_labels(vm, terminal, store):
    start(vm, store)
    ids = {label: take(vm, label=label)["id"] for label in LABELS}
    typed = {
        "boo\t": "booted",
        "boo\tlazy=off": "booted",
        "label=boo\t": "booted",
        "run.cp boo\t": "booted",
        "tw\t": "two words",
        "tw\t\\ \t": "two words more",
        "'two words \t": "two words more",
        'label="two words \t': "two words more",
        "it\t": "it's",
        "'it\t": "it's",
        "sa\t": 'say "hi"',
        "'sa\t": 'say "hi"',
        'label="sa\t': 'say "hi"',
        "back\\\t": "back\\slash",
        "'#\t": "#hash $x",
        "label=\\#\t": "#hash $x",
        "dé\t": "déjà Û",
        "end\t": "ends in space ",
        "label=a\t": "a=b",
        "label=x\t": "x/y",
        "run.cp x\t": "x/y",
        "fo\t'\t": "fork'b",
        "fo\t \t": "fork a",
    }
    for keys, label in typed.items():
        terminal.socket.sendall(f"load-cp {keys}\n".encode())
        answer = ""
        # A list of choices ends in a prompt too.
        while not re.search("(Loaded|Error).*\n.*qemu", answer):
            answer += terminal.read()
        assert f"Loaded checkpoint {ids[label]}\n" in answer, keys


def test_tab_offers_only_labels_that_are_there_and_harmless(vm, terminal):
    start(vm, None)
    for label in "one", "one", "only", "on\x1b[2J", "on/off":
        take(vm, label=label)
    terminal.socket.sendall(b"load-cp on\t")
    assert terminal.read().split("\n")[-2].split() == ["one", "only"]
    assert terminal.type("e") == "Loaded checkpoint 2\n"


def test_tab_completes_the_labels_of_another_store(vm, terminal, store):
    start(vm, store)
    take(vm, label="booted")
    vm.qmp("stop-cp")
    start(vm, None)
    take(vm, label="bookmark")
    assert terminal.type("take-cp boo\t") == "Took checkpoint 2\n"
    assert completed(vm, id=2)["label"] == "bookmark"
    assert terminal.type("load-cp store=run.cp boo\t") == "Loaded checkpoint 1\n"
    assert "Cannot open store" in terminal.type("load-cp gone.cp boo\t")


def test_the_list_comes_before_the_next_line_typed_ahead(vm, terminal):
    output = terminal.type("start-cp\ntake-cp booted\nload-cp 0\ninfo cp-list\ntake-cp", prompts=5)
    assert re.search(r"LABEL\n.*\n.* booted\n.*\nTook checkpoint 2", output)


def test_quit_during_a_listing(vm, terminal, store):
    start(vm, store, count=1)
    with (store / "catalog").open("ab") as catalog:
        catalog.write(b"x" * 64 * 50_000)
    terminal.socket.sendall(b"info cp-list\n")
    while b"\n" not in terminal.socket.recv(65536):
        pass
    vm.quit()
