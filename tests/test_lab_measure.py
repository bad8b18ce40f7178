# SPDX-License-Identifier: GPL-2.0-or-later
"""qemu-lab measure: from a program on the host to its figures."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from rig import lab, tool
from rig.paths import BUILD, QEMU_LAB, ROOT
from rig.wait import wait_until

pytestmark = pytest.mark.xdist_group("measure")

# Its path depends on nothing but its argument.
WORK = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef MARKS
#include <qemucp.h>
#endif
static unsigned table[1 << 18];
static void work(void)
{
    unsigned x = 1;
    for (int i = 0; i < 3000000; i++) {
        x = x * 1103515245 + 12345 + table[x >> 14]++;
    }
    printf("%u\n", x);
    fflush(stdout);
}
int main(int argc, char **argv)
{
    for (const char *step = argv[1]; *step; step++) {
        switch (*step) {
        case 'w': work(); break;
        case 'c': if (!fork()) { work(); return 0; } wait(NULL); break;
        case 'b': if (!fork()) { for (volatile long i = 0;; i++); } break;
        case 'l': for (volatile long i = 0;; i++);
        case 's': *(volatile int *)0 = 0; break;
        case 'z': __asm__("vpxord %zmm0, %zmm0, %zmm0"); break;
        case 'y': __asm__("vpaddd %ymm0, %ymm0, %ymm0"); break;
        case 'm': for (;;) memset(*(char *volatile[]) { malloc(1 << 20) }, 1, 1 << 20);
#ifdef MARKS
        case '[': qemucp_checkpoint("begin"); break;
        case ']': qemucp_checkpoint("end"); break;
#endif
        }
    }
}
"""

# Not in WORK, whose AVX-512 instruction keeps its page of code off the host's CPU.
MANY_PAGES = r"""
#include <stddef.h>
#include <sys/mman.h>
static void idle(int turns)
{
    __asm__ volatile("1: .fill 18, 1, 0x90; dec %0; jnz 1b" : "+r"(turns));
}
int main(void)
{
    volatile char *bytes = mmap(NULL, 300 << 20, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    for (int i = 0; i < 300; i++) {
        idle(100000);
        bytes[i % 150 << 21]++;
    }
    idle(100000000);
}
"""

FORKS = r"""
#include <sys/wait.h>
#include <unistd.h>
int main(void)
{
    for (int i = 0, turns = 50000; i < 100; i++) {
        if (!fork()) {
            __asm__ volatile("1: .fill 18, 1, 0x90; dec %0; jnz 1b" : "+r"(turns));
            _exit(0);
        }
        wait(NULL);
    }
    if (!fork()) {
        for (;;);
    }
    usleep(50000);
}
"""


def compile(path, source, *flags):
    subprocess.run(
        ["cc", "-O1", "-xc", "-", "-o", path, *flags], input=source, text=True, check=True
    )
    return path


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return compile(tmp_path_factory.mktemp("work") / "work", WORK)


@pytest.fixture(scope="module")
def by_valgrind(work):
    done = subprocess.run(["valgrind", "--tool=lackey", work, "w"], capture_output=True, text=True)
    count = int(re.search(r"guest instrs: +([\d,]+)", done.stderr)[1].replace(",", ""))
    return count, done.stdout


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def measure(*args, status=0, out="out"):
    return lab.run("measure", "--out", out, *args, status=status)


def user_instructions(out="out"):
    return lab.result(Path(out))["user-instructions"]


@pytest.mark.parametrize("linking", [[], ["-static"]], ids=["dynamic", "static"])
def test_the_count_is_valgrind_s(by_valgrind, tmp_path, linking):
    done = measure("--plugin", "insn", "--", compile(tmp_path / "work", WORK, *linking), "yw")
    assert done.stdout.startswith(by_valgrind[1])
    result = lab.result(tmp_path / "out")
    assert result["metrics"]["user-instructions"] == pytest.approx(by_valgrind[0], rel=0.02)
    assert result["metrics"]["user-instructions"] == result["user-instructions"]
    assert "work yw" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("how", ["fork", "shell"])
def test_a_busy_process_is_left_out_and_shown(work, by_valgrind, tmp_path, how):
    # A child that has ended counts, although the busy one gets its page tables.
    command = [work, "cbw"] if how == "fork" else ["sh", "-c", '"$0" w; "$0" l & "$0" w', work]
    done = measure("--", *command)
    assert user_instructions() == pytest.approx(2 * by_valgrind[0], rel=0.02)
    assert "still running when the program ended: work" in done.stderr
    assert "Booting" not in (again := measure("--only", "all", "--", *command, out="all")).stderr
    assert user_instructions("all") > 1.2 * user_instructions() and "still" not in again.stderr


@pytest.mark.parametrize("cpus", [1, 2])
def test_children_count_whose_page_tables_a_busy_one_gets(tmp_path, cpus):
    program = compile(tmp_path / "forks", FORKS)
    measure("--cpus", cpus, "--interval", 20, "--slice", "7M", "--", program)
    assert user_instructions() == pytest.approx(100 * 10**6, abs=500_000)


def test_a_busy_process_is_left_out_however_long_its_arguments(work, tmp_path):
    script = 'a=$(printf %100000s); "$0" l "$a" "$a" "$a" "$a" "$a" "$a" "$a" & "$0" wwww'
    done = measure("--", "sh", "-c", script, work)
    assert "still running when the program ended: work" in done.stderr
    spaces = lab.result(tmp_path / "out")["address-spaces"]
    assert all(space["name"] for space in spaces if space["user-instructions"])


def test_a_long_stretch_is_not_taken_for_a_stuck_replay(tmp_path):
    # The more pages a program may have written, the longer the host's CPU runs it without a break.
    measure("--retries", 0, "--", compile(tmp_path / "pages", MANY_PAGES))
    assert user_instructions() == pytest.approx(20 * (300 * 10**5 + 10**8), abs=10**6)


def test_a_second_call_boots_no_guest_and_a_third_records_nothing(work, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert "Booting" in measure("--", work, "", out="first").stderr
    assert "Booting" not in measure("--", work, "").stderr
    checkpoints = tool.query("list", "out/run.cp")
    assert "recorded already" in measure("--", work, "").stderr
    assert "another --out" in measure("--", work, "w", status=1).stderr
    assert tool.query("list", "out/run.cp") == checkpoints
    for segment in tmp_path.glob("cache/qemu-lab/*/cp/segments/*"):
        os.truncate(segment, 100_000)
    assert "Booting" in measure("--", work, "", out="damaged").stderr


def test_the_program_s_own_marks_bound_the_count(by_valgrind, tmp_path):
    library = "-DMARKS", f"-I{ROOT}/guest", f"-L{BUILD}/guest", f"-Wl,-rpath,{BUILD}/guest"
    program = compile(tmp_path / "marked", WORK, *library, "-lqemucp")
    measure("--plugin", "cache", "--only", "user", "--slice", "5M", "--", program, "w[w]w")
    result = lab.result(tmp_path / "out")
    assert result["instructions"] == pytest.approx(by_valgrind[0], rel=0.02)
    assert {each["instructions"] for each in result["intervals"][:-1]} == {5_000_000}
    # The table is in the cache from before the mark.
    assert result["metrics"]["l2-misses"] < 2**20 / 64 / 2 < result["metrics"]["l1d-misses"]
    assert "2 times" in measure("--", program, "[][]", out="twice", status=1).stderr


def test_arguments_and_files_arrive_as_they_are(tmp_path, monkeypatch):
    (folder := tmp_path / "a, b=é").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("SECRET", "hunter2")
    for name in "data/deep", "real":
        (folder / name).mkdir(parents=True)
    (folder / "data/deep/one").write_text("1\n")
    (folder / "real/two").write_bytes(large := os.urandom(9 << 20))
    (folder / "link").symlink_to("real")
    (folder / "unnamed").write_text("3\n")
    script = folder / "=script"
    script.write_text(
        '#!/usr/bin/env sh\nprintf \'<%s>\' "$@" "$A$SECRET" >said; read one <data/deep/one\n'
        'cat link/two >copy; echo "$one" >&2; [ ! -e unnamed ] && echo >data/deep/one\n'
    )
    script.chmod(0o755)
    words = [
        "",
        "a b",
        "$(x) `y` 'z\"",
        "--json",
        "--",
        "\n*",
        "\udcff",
        "--in=link/two",
        "x" * 70_000,
    ]
    options = "--file", "data", "--file", "/bin/cat", "--env", "A=b=c"
    assert "1\n" in measure(*options, "--", "./=script", *words).stderr
    said = os.fsdecode((folder / "out/files/said").read_bytes())
    assert said == "".join(f"<{word}>" for word in [*words, "b=c"])
    assert (folder / "out/files/copy").read_bytes() == large
    assert (folder / "out/files/data/deep/one").read_text() == "\n"
    assert (folder / "data/deep/one").read_text() == "1\n" and not (folder / "said").exists()
    assert "'=script" in {row["name"] for row in lab.table(folder / "out/address-spaces.csv")}


@pytest.mark.parametrize("kind", ["file", "pipe"])
def test_standard_input_and_output_are_passed_on(tmp_path, kind):
    (tmp_path / "input").write_bytes(data := os.urandom(1 << 20))
    with open(tmp_path / "input", "rb") as file:
        stdin = {"stdin": file} if kind == "file" else {"input": data}
        argv = [QEMU_LAB, "measure", "--out", "out", "--", "cat"]
        done = subprocess.run(argv, **stdin, stdout=subprocess.PIPE, check=True, timeout=600)
    assert done.stdout.startswith(data) and (tmp_path / "out/stdout").read_bytes() == data


def test_a_pipe_that_stays_open_holds_nothing_up(work, by_valgrind):
    ours, theirs = os.pipe()
    args = "--json", "measure", "--out", "out", "--", work, "w"
    with lab.started(*args, stdin=ours) as process, open(ours), open(theirs, "w"):
        stdout, stderr = process.communicate(timeout=600)
    assert json.loads(stdout) == lab.result(Path("out"))
    assert by_valgrind[1] in stderr


@pytest.mark.parametrize(
    ("options", "step", "status", "words"),
    [
        ([], "s", 139, ["killed by SIGSEGV", "segfault at 0"]),
        ([], "z", 132, ["killed by SIGILL", "AVX-512"]),
        (["--memory", "256M"], "m", 137, ["256 MiB ran out", "--memory"]),
        (["--time-limit", 1], "l", 124, ["--time-limit of 1 s"]),
    ],
)
def test_a_program_that_fails_gives_no_figures(work, tmp_path, options, step, status, words):
    said = measure(*options, "--", work, step, status=status).stderr
    assert all(word in said for word in words), said
    assert not (tmp_path / "out/result.json").exists()


def test_a_failure_is_passed_on_and_the_folder_can_be_used_again(tmp_path):
    command = "--", "sh", "-c", ". ./settings"
    (tmp_path / "settings").write_text("")
    said = measure(*command, status=2).stderr
    assert "./settings" in said and "status 2" in said and "--file" in said
    measure("--file", "settings", *command)


def test_a_chatty_program_is_ended_at_the_time_limit():
    argv = [QEMU_LAB, "measure", "--out", "out", "--time-limit", "1", "--", "yes"]
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    assert subprocess.run(argv, **quiet, timeout=300).returncode == 124


def test_ctrl_c_leaves_no_qemu(work, tmp_path):
    with lab.started("measure", "--out", "out", "--", work, "wl") as process:
        wait_until(
            lambda: any(p.stat().st_size for p in tmp_path.glob("out/stdout")), "output", 300
        )
        lab.ctrl_c(process)
        assert process.wait(60) == 130
    assert lab.processes_in(tmp_path) == [os.getpid()]


def test_what_cannot_run_is_refused_before_a_boot(work, tmp_path, monkeypatch):
    def make(name, data, mode=0o755):
        (tmp_path / name).write_bytes(data)
        (tmp_path / name).chmod(mode)
        return f"./{name}"

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    elf = work.read_bytes()
    library = compile(tmp_path / "libgone.so", "void f(void) {}", "-shared")
    compile("needy", "void f(void); int main(void) { f(); }", "-L.", "-lgone", "-Wl,-rpath,$ORIGIN")
    library.unlink()
    os.mkfifo("fifo")
    with open("huge", "wb") as file:
        file.truncate(1 << 30)
    for args, status, word in [
        (["--", "./needy"], 1, "libgone.so"),
        (["--", make("arm", elf[:18] + b"\xb7\0" + elf[20:])], 1, "aarch64 and needs libraries"),
        (["--", make("mips", elf[:18] + b"\x08\0" + elf[20:])], 1, "MIPS"),
        (["--file", "arm", "--", "true"], 1, "built for aarch64, and the program for x86_64"),
        (["--", make("short", elf[:100])], 1, "cut short"),
        (["--", make("loader", elf.replace(b"/lib64/ld-", b"/lib64/no-"))], 1, "/lib64/no-"),
        (["--", make("plain", elf, 0o644)], 1, "not executable"),
        (["--", make("text", b"echo\n")], 1, "#!"),
        (["--", make("dos", b"#!/bin/sh\r\n")], 1, "Windows"),
        (["--", make("lost", b"#!/bin/nosh\n")], 1, "/bin/nosh"),
        (["--", "needy"], 1, "./needy"),
        (["--", "./none"], 1, "does not exist"),
        (["--file", "none", "--", work], 1, "'none'"),
        (["--file", "fifo", "--", work], 1, "'fifo'"),
        (["--memory", "1G", "--", work, "huge"], 1, "huge"),
        (["--env", "UNSET_", "--", work], 2, "UNSET_"),
        (["--plugin", "cash", "--", work], 1, "'cash'"),
        ([], 2, "after --"),
    ]:
        assert word in measure(*args, status=status).stderr
    assert not (tmp_path / "cache/qemu-lab").exists() and not (tmp_path / "out").exists()
