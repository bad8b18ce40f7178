# SPDX-License-Identifier: GPL-2.0-or-later
"""Our plugins, other people's, and other simulators."""

import itertools
import json
import re
import shutil
import struct
import subprocess
from collections import Counter, OrderedDict, defaultdict

import pytest

from rig import lab
from rig.bare import Workload
from rig.paths import BUILD, PROGRAMS

RECORD = struct.Struct("<Q2B2B4B2Q4Q")


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    """Intervals of about 100,000 instructions, since a trace is large."""
    store = tmp_path_factory.mktemp("short") / "run.cp"
    workload = Workload(mib=1, pages=64, work_us=0.05, timeless=True)
    return lab.record_bare(store, workload, count=4, slow=True)


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """One of QEMU's own plugins, at an awkward path."""
    path = tmp_path_factory.mktemp("foreign") / "in sn,1.so"
    glib = subprocess.check_output(["pkgconf", "--cflags", "glib-2.0"], text=True).split()
    source = BUILD / "qemu" / "tests/tcg/plugins/insn.c"
    include = f"-I{BUILD}/qemu/include/qemu"
    subprocess.run(["cc", "-shared", "-fPIC", *glib, include, "-o", path, source], check=True)
    return path


def trace(out):
    return list(RECORD.iter_unpack(lab.trace(out / "cpu0.champsim.xz")))


def test_the_trace_has_each_instruction_once(short, out, tmp_path):
    result = lab.simulate(short, out, "--plugin", "champsim")
    lab.simulate(short, tmp_path / "serial", "--plugin", "champsim", "--checkpoints", "0,3")
    records = trace(out)
    assert len(records) == result["instructions"] > 10_000
    assert records == trace(tmp_path / "serial")
    branches = 0
    for (ip, is_branch, taken, *registers), after in itertools.pairwise(records):
        assert taken or 0 < after[0] - ip <= 15
        # ChampSim knows a branch by its writing the instruction pointer.
        assert is_branch == (26 in registers[:2])
        branches += is_branch and not taken
    assert branches


def test_a_branch_through_a_fixed_address_reads_no_register(store, out):
    lab.run("record", store, "--exact", "--interval", 0, "--", *lab.ticks_args())
    lab.simulate(store, out, "--plugin", "champsim")
    # The guest, at 1 MiB, has two branches that load their target: a far one, and this.
    *_, jump = (r for r in trace(out) if r[0] >> 12 == 0x100 and r[1] and r[-4])
    assert jump[5:9] == (255, 0, 0, 0)


def test_the_trace_can_be_limited(short, out):
    lab.simulate(short, out, "--plugin", "champsim,limit=1K")
    assert len(trace(out)) == 3 * 1024


def test_data_misses_equal_those_of_a_model_fed_the_trace(short, out):
    plugins = "--plugin", "champsim", "--plugin", "cache,l1d-size=8K,l1d-ways=4"
    metrics = lab.simulate(short, out, *plugins, "--to", 1)["metrics"]
    sets, accesses, misses = defaultdict(OrderedDict), 0, 0
    for record in trace(out):
        # The guest's addresses are physical ones, and loads come first.
        for address in filter(None, record[-4:] + record[-6:-4]):
            lines = sets[address // 64 % 32]
            accesses += 1
            misses += not lines.pop(address // 64, False)
            lines[address // 64] = True
            if len(lines) > 4:
                lines.popitem(last=False)
    assert (metrics["l1d-accesses"], metrics["l1d-misses"]) == (accesses, misses)
    assert 0 < misses < accesses


def test_a_warm_up_gives_the_serial_misses_and_is_not_counted(short, tmp_path):
    def run(name, *args):
        plugins = "--plugin", "cache", "--plugin", "insn"
        return lab.simulate(short, tmp_path / name, *plugins, *args)["metrics"]

    assert run("warm", "--warmup", 2) == run("serial", "--checkpoints", "0,3")


@pytest.mark.parametrize(
    "cache",
    [
        "cache",
        "cache,l1d-size=1K,l1d-ways=2,l2-size=8K",
        "cache,l1d-ways=512",
        "cache,l1d-size=4K,l2-size=5K,l2-ways=2,l3-size=9K,l3-ways=3",
    ],
)
def test_misses_do_not_depend_on_where_the_run_is_cut(short, tmp_path, cache):
    def run(name, *args):
        return lab.simulate(short, tmp_path / name, "--plugin", cache, *args)

    serial = run("serial", "--checkpoints", "0,3")["metrics"]
    assert run("parts")["metrics"] == serial
    assert run("warmed", "--warmup", 1)["metrics"] == serial


def test_an_interval_that_is_simulated_alone_is_warmed_up(short, tmp_path):
    def misses(name, *args):
        result = lab.simulate(short, tmp_path / name, "--plugin", "cache", *args)
        return result["intervals"][-1]["metrics"]["l2-misses"]

    cold = misses("cold", "--intervals", 2, "--warmup", 0)
    assert cold > misses("alone", "--intervals", 2) == misses("all")


def test_a_trace_is_kept_once_and_outlives_another_choice(short, out):
    def simulate(*args):
        result = lab.simulate(short, out, "--plugin", "champsim", *args)
        assert len(trace(out)) == result["instructions"]
        return result["resumed"], trace(out)

    _, first = simulate("--to", 2)
    assert list(out.rglob("*.xz")) == [out / "cpu0.champsim.xz"]
    resumed, whole = simulate()
    assert resumed == 2 and whole[: len(first)] == first
    assert list(out.rglob("*.xz")) == [out / "cpu0.champsim.xz"]
    assert (out / "cpu0.champsim.xz").stat().st_size < len(whole) * RECORD.size / 20
    assert simulate("--to", 2) == (2, first)
    assert simulate() == (3, whole)
    (out / "cpu0.champsim.xz").unlink()
    assert simulate() == (0, whole)


def test_three_levels_of_any_shape_miss_as_a_model_does(short, out):
    shapes = {"l1i": (1, 1), "l1d": (5, 3), "l2": (7, 5), "l3": (100, 11)}
    options = [f"{n}-size={64 * sets * ways},{n}-ways={ways}" for n, (sets, ways) in shapes.items()]
    plugins = "--plugin", "champsim", "--plugin", ",".join(["cache", *options])
    metrics = lab.simulate(short, out, *plugins, "--to", 1)["metrics"]
    caches, misses = defaultdict(OrderedDict), Counter()

    def access(first, address):
        for level in first, "l2", "l3":
            sets, ways = shapes[level]
            lines = caches[level, address // 64 % sets]
            hit, lines[address // 64] = lines.pop(address // 64, False), True
            if hit:
                return
            misses[f"{level}-misses"] += 1
            if len(lines) > ways:
                lines.popitem(last=False)

    for record in trace(out):
        access("l1i", record[0])
        for address in filter(None, record[-4:] + record[-6:-4]):
            access("l1d", address)
    assert {name: metrics[name] for name in misses} == misses
    assert misses["l2-misses"] > misses["l3-misses"] > 0


def test_geometries_in_one_run_count_as_each_does_alone(short, tmp_path):
    geometries = {
        "default": "cache",
        "l2-size=8K+l2-ways=2": "cache,l2-size=8K,l2-ways=2",
        "deep": "cache,l2-size=8K,l2-ways=2,l3-size=24K,name=deep",
        "line=16+l1d-size=1K": "cache,line=16,l1d-size=1K",
    }
    args = [arg for text in geometries.values() for arg in ("--plugin", text)]
    together, alone = lab.simulate(short, tmp_path / "all", *args), {}
    for name, text in geometries.items():
        found = lab.simulate(short, tmp_path / name, "--plugin", text.removesuffix(",name=deep"))
        alone |= {f"{name}.{metric}": value for metric, value in found["metrics"].items()}
    assert together["metrics"] == alone
    ratio = alone["deep.l3-misses"] / alone["deep.l2-misses"]
    assert together["rates"]["deep.l3-misses"]["miss-ratio"] == ratio


@pytest.mark.parametrize(
    ("plugin", "pattern"),
    [
        ("hotblocks", "collected [1-9]"),
        ("hotpages", "0x0+1"),
        ("execlog,ifilter=cmp", '"cmp'),
        ("contrib/cache", "data accesses"),
    ],
)
def test_qemu_s_own_plugins_go_by_name_and_are_said_to_be_cold(short, out, plugin, pattern):
    done = lab.run("simulate", short, "--out", out, "--plugin", plugin, "--plugin", "cache")
    assert re.search(pattern, (out / "intervals/1/plugin.log").read_text())
    name = "contrib/" + plugin.removeprefix("contrib/").partition(",")[0]
    assert f"Plugin '{name}' cannot be warmed up" in done.stderr
    assert lab.result(out)["warm-up"]["cannot-be-warmed"] == [name]


def test_another_plugin_with_state_is_warmed_up_by_default(short, tmp_path, out):
    # Under another name, ours is a stranger's whose state qemu-lab cannot carry over.
    plugin = shutil.copy(PROGRAMS / "plugins/cache.so", tmp_path / "theirs.so")
    result = lab.simulate(short, out, "--plugin", plugin)
    intervals = result["intervals"]
    assert [i["warm-up"] for i in intervals] == [i["first-instruction"] for i in intervals]
    assert result["warm-up"]["cannot-be-warmed"] == []
    assert [int(row["warm-up"]) for row in lab.table(out / "results.csv")][-1] > 10_000


def test_another_plugin_s_output_is_kept_for_each_interval(short, foreign, out):
    result = lab.simulate(short, out, "--plugin", f"{foreign},inline=on", "--warmup", 1)
    for interval in result["intervals"]:
        log = (out / "intervals" / str(interval["from"]) / "plugin.log").read_text()
        assert f"total insns: {interval['instructions']}\n" in log


@pytest.mark.parametrize(
    ("plugin", "word"),
    [
        ("cash", "'cash'"),
        ("cache,size=1", "'size=1'"),
        ("cache,l2-ways=12", "l2-size must be a multiple of line times l2-ways, such as 3072K"),
        ("ips", "clock"),
        ("stoptrigger,icount=9", "ends QEMU"),
        ("cache,l3-size=1M,l3-ways=0", "l3-ways"),
        ("cache,name=a b", "'a b' is no name"),
        ("cache,name=a,name=a", "two geometries"),
        ("cache,line=0", "power of 2"),
        (__file__, "test_lab_plugins.py"),
    ],
)
def test_a_bad_plugin_is_caught_before_any_interval(short, out, plugin, word):
    assert word in lab.simulate(short, out, "--plugin", plugin, status=1)["error"]
    assert not (out / "intervals").exists()


def test_another_simulator_gets_its_interval_and_its_numbers_are_merged(short, out):
    command = """cd "$QEMU_CP_OUT" && qemu-cp --json info "$QEMU_CP_STORE" $QEMU_CP_TO >info &&
        echo "{\\"instructions\\": 10, \\"cycles\\": $QEMU_CP_FROM.5}" >metrics.json"""
    result = lab.simulate(short, out, "--exec", command)
    assert (result["instructions"], result["metrics"]) == (30, {"cycles": 4.5})
    assert json.loads((out / "intervals/2/info").read_text())["id"] == 3


@pytest.mark.parametrize(
    ("command", "word"),
    [
        ("echo no licence; exit 3", "status 3\nno licence"),
        ('echo "[" >"$QEMU_CP_OUT/metrics.json"', "not JSON"),
        ("""echo '{"a": NaN}' >"$QEMU_CP_OUT/metrics.json" """, "must be a number"),
        (
            """cd "$QEMU_CP_OUT"; echo '{"a": 1}' | tee metrics.json >b-metrics.json""",
            "'a' is in both 'b-metrics.json' and 'metrics.json'",
        ),
    ],
)
def test_a_failed_simulator_fails_its_interval(short, out, command, word):
    result = lab.simulate(short, out, "--exec", command, "--to", 1, "--retries", 1, status=1)
    (interval,) = result["intervals"]
    assert interval["end"] == "failed" and word in interval["error"]
    assert len(interval["attempts"]) == 2
