# SPDX-License-Identifier: GPL-2.0-or-later
"""The command line."""

import argparse
import json
import math
import re
import signal
import sys
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import NoReturn

from qemu_lab import __version__, arch, commands, interrupts, key, options, plugins, selection
from qemu_lab.errors import LabError, UsageError, without_passwords

_INTERRUPTED = 128 + signal.SIGINT
_LARGEST = 1e15


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see '{self.prog} --help'")


def _number(
    kind: type[int] | type[float], least: float, most: float = _LARGEST, auto: bool = False
) -> Callable[[str], object]:
    def parse(text: str) -> object:
        if auto and text == "auto":
            return text
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            what = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"'{text}' is not {what} from {least:g} to {most:g}")
        return value

    return parse


_COUNT = _number(int, 1)
_POSITIVE = _number(float, 1e-9)


def _scaled(base: int, bare: int, example: str) -> Callable[[str], int]:
    """A number that may end in K, M or G.  One that does not is in units of `bare`."""

    def parse(text: str) -> int:
        found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?([KMG]?)", text.strip().upper())
        if found:
            unit = base ** ("KMG".index(found[2]) + 1) if found[2] else bare
            if (value := Fraction(found[1]) * unit).denominator == 1 and 0 < value <= _LARGEST:
                return int(value)
        raise argparse.ArgumentTypeError(f"'{text}' is not an amount such as {example}")

    return parse


def _add_recording(parser: argparse.ArgumentParser, auto: bool) -> None:
    add = parser.add_argument_group("recording").add_argument
    add("--arch", choices=arch.ALL, help=f"the guest's architecture ({arch.X86})")
    default = "2000, or 500 with --native; 'auto' for the model's optimum" if auto else "2000"
    help = f"milliseconds between checkpoints ({default})"
    add("--interval", metavar="MS", type=_number(int, 0, 2**31 - 1, auto), help=help)
    add("--count", metavar="N", type=_COUNT, help="end after N checkpoints, not at power-off")
    help = "log all input, under TCG, so that intervals replay"
    add("--exact", action="store_true", help=f"{help} (unless --estimate)" if auto else help)
    help = "with --exact: run the guest's user code under KVM"
    add("--native", action="store_true", help=f"{help} (as with -accel kvm)" if auto else help)
    help = "no periodic checkpoints before the guest has taken one with this label"
    add("--start-at", metavar="LABEL", type=_label, help=help)
    help = f"keep the serial console's output here ({'DIR' if auto else 'STORE'}/console.log)"
    add("--console-log", metavar="FILE", type=Path, help=help)
    if auto:
        add("--runtime", metavar="S", type=_POSITIVE, help="for 'auto': the run's length, if known")
        add("--store", help="where the checkpoints go (DIR/run.cp)")


def _add_simulating(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("simulating").add_argument
    add("--out", metavar="DIR", type=Path, required=True, help="for the results; resumes if used")
    help = f"{', '.join(plugins.OURS)}, one of QEMU's such as hotblocks, or a path; repeatable"
    add("--plugin", metavar="P[,ARGS]", action="append", default=[], help=help)
    help = "run this shell command instead, with $QEMU_CP_STORE, _FROM, _TO and _OUT"
    add("--exec", metavar="CMD", help=help)
    help = f"count only these instructions: {', '.join(selection.WORDS)}, or two of them"
    add("--only", metavar="WHAT", action="append", default=[], help=help)
    help = "cut an exact recording every N instructions, such as 100M"
    add("--slice", metavar="N", type=_scaled(1000, 1, "100M"), help=help)
    help = "simulate only some slices, which stand for the rest"
    add("--sample", choices=["simpoint"], help=help)
    help = "with --sample: how many (as many as fit in a tenth of the run, up to 100)"
    add("--clusters", metavar="N", type=_number(int, 1, 1000), help=help)
    help = "warm up with N earlier intervals or slices (as much as the plugins need)"
    add("--warmup", metavar="N", type=_number(int, 0), help=help)
    help = "the recorded guest's speed, which sets how far an interval is run"
    add("--mips", type=_number(float, 1e-3, 1e9), help=help)
    help = "accept intervals that end at a guessed budget; without it they fail"
    add("--estimate", action="store_true", help=help)
    add("--backing-dir", metavar="DIR", help="where the backing images are now")

    add = parser.add_argument_group("jobs").add_argument
    add("-j", "--jobs", metavar="N", type=_COUNT, help="how many at once (one a core)")
    add("--slurm", action="store_true", help="run them as Slurm job arrays")
    help = "options for sbatch, such as '-p long --mem=4G'"
    add("--sbatch", metavar="OPTIONS", action="append", default=[], help=help)
    add("--retries", metavar="N", type=_number(int, 0), default=2, help="of a failed job (2)")
    help = f"kill a job that makes no progress for S seconds ({commands.STALL_SECONDS})"
    add("--timeout", metavar="S", type=_POSITIVE, help=help)


def _add_choice(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("intervals").add_argument
    add("--from", dest="first", metavar="A", help="the first checkpoint (the oldest)")
    add("--to", dest="last", metavar="B", help="the last, whose ancestry is followed (the newest)")
    add("--checkpoints", metavar="LIST", help="cut the run only at these, such as 0,booted,5-9")
    add("--intervals", metavar="LIST", help="only those that start at these checkpoints")
    add("--simpoints", metavar="FILE", type=Path, help="only those that SimPoint chose ...")
    add("--weights", metavar="FILE", type=Path, help="... with these weights")
    help = "the folder of the vectors that SimPoint read (that of --simpoints, or one in it)"
    add("--vectors", metavar="DIR", type=Path, help=help)
    add("--follow", action="store_true", help="go on for as long as the store is recorded")


def _add_measuring(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the guest").add_argument
    help = "a file or folder that the program needs, and its arguments do not name; repeatable"
    add("--file", metavar="PATH", action="append", default=[], help=help)
    help = "set a variable, or pass it on; repeatable"
    add("--env", metavar="NAME[=VALUE]", action="append", default=[], help=help)
    help = "such as 512M or 8G; it holds the files too (2G, or more for large files)"
    add("--memory", metavar="SIZE", type=_scaled(1024, 2**20, "4G"), help=help)
    add("--cpus", metavar="N", type=_number(int, 1, 255), default=1, help="vCPUs (1)")
    help = "fail if the program has not ended after S seconds"
    add("--time-limit", metavar="S", type=_POSITIVE, help=help)
    help = "milliseconds between checkpoints (200)"
    add("--interval", metavar="MS", type=_number(int, 0, 2**31 - 1), default=200, help=help)
    help = "measure from this label of the program's ('begin', or its start)"
    add("--from", dest="first", metavar="LABEL", help=help)
    add("--to", dest="last", metavar="LABEL", help="up to this one ('end', or its end)")


def _add_speedup(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--from", dest="source", metavar="STORE-or-DIR", help="measure what is not given")
    add("--runtime", metavar="S", type=_POSITIVE, help="of the workload under KVM")
    add("--sim-slowdown", metavar="X", type=_POSITIVE, help="of the simulation against KVM")
    add("--log-slowdown", metavar="X", type=_POSITIVE, help="from logging events (1)")
    add("--cp-slowdown", metavar="X", type=_POSITIVE, help="from checkpointing (1)")
    add("--pause", metavar="S", type=_number(float, 0), help="of each checkpoint")
    add("--init", metavar="S", type=_number(float, 0), help="to start one simulation")
    help = "between checkpoints ('auto', the optimum)"
    add("--interval", metavar="S", type=_number(float, 1e-9, auto=True), help=help)
    add("--nodes", metavar="N", type=_COUNT, help="simulations at once (--from's, or unlimited)")


def _add_recovery(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rate", type=_POSITIVE, required=True, help="at which errors become failures, per ms")
    add("--interval", metavar="MS", type=_POSITIVE, help="between checkpoints")
    help = "find the shortest interval at which the older checkpoint's chance is at most P"
    add("--risk", metavar="P", type=_number(float, 1e-100, 0.999999), help=help)
    add("--from", dest="source", metavar="STORE-or-DIR", help="take the interval from that run")


def _add_group(parser: argparse.ArgumentParser, loading: bool) -> None:
    parser.set_defaults(loading=loading, backing_dir=None)
    add = parser.add_argument
    add("topology", metavar="FILE.toml", type=Path, help="the VMs and their links")
    add("store", metavar="STORE")
    if loading:
        add("checkpoint", metavar="CHECKPOINT", nargs="?", help="an id or a label (the newest)")
        add("--backing-dir", metavar="DIR", help="where the backing images are now")
    help = "milliseconds between checkpoints (2000); 0 for only on request"
    add("--interval", metavar="MS", type=_number(int, 0, 2**31 - 1), default=2000, help=help)
    add("--count", metavar="N", type=_COUNT, help="end after N checkpoints, not at power-off")
    add("--accel", help="kvm or tcg, in place of what the file has")


def _add_link(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("store", metavar="STORE")
    add("number", metavar="NUMBER", type=_COUNT, help="its place in the topology, from 1")
    add("--delay", metavar="D", help="one way, such as 20ms")
    add("--bandwidth", metavar="B", help="towards each end, such as 100Mbit; 0 for no limit")
    add("--loss", metavar="L", help="the fraction of frames lost, such as 0.01 or 1%%")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--down", action="store_const", const=True, help="cut it: all frames are lost")
    either("--up", dest="down", action="store_const", const=False, help="mend it")


def _label(text: str) -> str:
    options.require_utf8(text, "The label")
    if not 0 < len(text.encode()) < 256 or (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError("a label has 1 to 255 bytes, and is not all digits")
    return text


def _parser() -> argparse.ArgumentParser:
    top = _Parser(prog="qemu-lab", description="Record VMs, and simulate them in parallel.")
    as_json = "print one JSON document"
    top.add_argument("--json", action="store_true", help=as_json)
    top.add_argument("--version", action="version", version=f"qemu-lab version {__version__}")
    # command() adds to whichever list of subcommands this names at the time.
    subcommands = top.add_subparsers(metavar="COMMAND", required=True)

    def command(
        name: str,
        does: Callable[[argparse.Namespace], commands.Answer],
        help: str,
        usage: str | None = None,
        opens_store: bool = True,
    ) -> argparse.ArgumentParser:
        usage = usage and f"%(prog)s {usage}"
        description = help[0].upper() + help[1:]
        parser = subcommands.add_parser(name, help=help, description=description, usage=usage)
        parser.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help=as_json)
        if opens_store:
            about = "has the passphrase of an encrypted store"
            parser.add_argument("--key-file", metavar="FILE", type=Path, help=about)
        parser.set_defaults(does=does, key_file=None, takes_qemu_args="-- " in (usage or ""))
        return parser

    usage = "--out DIR [options] -- PROGRAM [ARGS]"
    help = "run a program of the host's in a guest, simulate it, and report"
    parser = command("measure", commands.measure, help, usage)
    _add_measuring(parser)
    _add_simulating(parser)

    usage = "STORE [options] -- QEMU-ARGS"
    parser = command("record", commands.record, "run a machine with checkpoints", usage)
    parser.add_argument("store", metavar="STORE", help="a folder, which is created or continued")
    _add_recording(parser, auto=False)

    usage = "STORE [CHECKPOINT] [options] [-- QEMU-ARGS]"
    add = command("open", commands.open, "start a stored machine", usage).add_argument
    add("store", metavar="STORE", help="a folder or a URL")
    add("checkpoint", metavar="CHECKPOINT", nargs="?", help="an id or a label (the newest)")
    add("--accel", help="kvm or tcg")
    add("--gdb", action="store_true", help="wait for gdb on 127.0.0.1:1234; see also replay")
    add("--gdb-port", metavar="PORT", type=_number(int, 1, 65535), help="the same on this port")
    add("--backing-dir", metavar="DIR", help="where the backing images are now")

    usage = "STORE [CHECKPOINT] [options] [-- QEMU-ARGS]"
    help = "debug an exact recording with gdb, forwards and backwards"
    add = command("replay", commands.replay, help, usage).add_argument
    add("store", metavar="STORE", help="a folder or a URL")
    help = "where to begin: an id or a label (the recording's start)"
    add("checkpoint", metavar="CHECKPOINT", nargs="?", help=help)
    add("--end", action="store_true", help="begin at the recording's end")
    help = "wait for gdb on this port of 127.0.0.1 (1234)"
    add("--gdb-port", metavar="PORT", type=_number(int, 1, 65535), default=1234, help=help)
    add("--backing-dir", metavar="DIR", help="where the backing images are now")

    usage = "STORE --out DIR [options] [-- QEMU-ARGS]"
    parser = command("simulate", commands.simulate, "simulate each interval, and merge", usage)
    parser.add_argument("store", metavar="STORE", help="a folder or a URL")
    _add_simulating(parser)
    _add_choice(parser)

    usage = "--out DIR [options] -- QEMU-ARGS"
    parser = command("run", commands.run, "record and simulate at once", usage)
    _add_recording(parser, auto=True)
    _add_simulating(parser)

    usage = "STORE GOOD BAD [options] -- CMD [ARGS]"
    help = "find the first checkpoint for which a command fails"
    parser = command("bisect", commands.bisect, help, usage)
    parser.epilog = (
        "CMD finds the checkpoint in $QEMU_CP_STORE and $QEMU_CP_ID. It exits with 0 if that is "
        "good, with 1 to 124 if it is bad, and with 125 to skip it."
    )
    add = parser.add_argument
    add("store", metavar="STORE", help="a folder or a URL")
    add("good", metavar="GOOD", help="an id or a label, for which CMD succeeds")
    add("bad", metavar="BAD", help="one that descends from it, for which CMD fails")
    add("--backing-dir", metavar="DIR", help="where the backing images are now")

    add = command("report", commands.report, "write a page of plots").add_argument
    add("source", metavar="STORE-or-DIR", help="a store, or a simulation's folder")
    add("-o", "--output", metavar="FILE.html", type=Path, required=True)

    plan = subcommands.add_parser("plan", help="predict from models")
    networks = subcommands.add_parser("group", help="checkpoint a network of VMs as one")
    subcommands = networks.add_subparsers(metavar="COMMAND", required=True)
    help = "start it; Ctrl-C stops it into the store"
    _add_group(command("run", commands.group_run_or_load, help), loading=False)
    help = "resume it from a checkpoint"
    _add_group(command("load", commands.group_run_or_load, help), loading=True)
    for name, does, help in (
        ("take", commands.group_take, "take a checkpoint of a running group"),
        ("stop", commands.group_stop, "stop a running group into its store"),
    ):
        add = command(name, does, help, opens_store=False).add_argument
        add("store", metavar="STORE")
        add("label", metavar="LABEL", nargs="?", type=_label)
    help = "change a link of a running group, or show it"
    _add_link(command("link", commands.group_link, help, opens_store=False))

    subcommands = plan.add_subparsers(metavar="MODEL", required=True)
    _add_speedup(command("speedup", commands.plan_speedup, "the speed-up of parallel simulation"))
    help = "the chance that a checkpoint already holds an error"
    _add_recovery(command("recovery", commands.plan_recovery, help))
    return top


def _parse(ours: list[str], qemu_args: list[str]) -> argparse.Namespace:
    # The value of --sbatch begins with a dash, so argparse accepts it only after an equals sign.
    while "--sbatch" in ours[:-1]:
        at = ours.index("--sbatch")
        ours[at : at + 2] = [f"--sbatch={ours[at + 1]}"]
    args = _parser().parse_args(ours)
    if qemu_args and not args.takes_qemu_args:
        raise UsageError("This command takes nothing after --")
    args.qemu_args = qemu_args
    return args


def _answer(ours: list[str], qemu_args: list[str]) -> commands.Answer:
    """Runs the command.  An error goes to stderr, and into the answer's JSON."""
    try:
        args = _parse(ours, qemu_args)
        if args.key_file:
            key.use_given(args.key_file)
        answer: commands.Answer = args.does(args)
        return answer
    except LabError as error:
        message, status = str(error), error.exit_status
    except OSError as error:
        message = f"'{error.filename}': {error.strerror}" if error.filename else str(error)
        status = 1
    except KeyboardInterrupt:
        message, status = "Interrupted; the same command goes on from here", _INTERRUPTED
    message = without_passwords(message)
    print(f"qemu-lab: {message}", file=sys.stderr)
    return commands.Answer({"error": message}, "", status)


def main() -> None:
    interrupts.install()
    argv = sys.argv[1:]
    split = argv.index("--") if "--" in argv else len(argv)
    answer = _answer(argv[:split], argv[split + 1 :])
    if "--json" in argv[:split]:
        print(json.dumps(answer.json, indent=2))
    elif answer.text:
        print(answer.text)
    sys.exit(answer.status)
