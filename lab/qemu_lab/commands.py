# SPDX-License-Identifier: GPL-2.0-or-later
"""What each command does with its arguments.  Slow modules are imported only where needed."""

import os
import shlex
import sys
from argparse import Namespace
from contextlib import closing
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from qemu_lab import (
    arch,
    key,
    measured,
    models,
    options,
    plugins,
    programs,
    simpoint,
    store,
    summary,
    tables,
)
from qemu_lab.errors import UsageError
from qemu_lab.files import write_text
from qemu_lab.follow import Follower, Source
from qemu_lab.intervals import Choice
from qemu_lab.job import Setup
from qemu_lab.results import RECORDING, RESULT, STORE, Result, Results
from qemu_lab.selection import Selection
from qemu_lab.simulate import Simulation
from qemu_lab.study import Study

if TYPE_CHECKING:
    from qemu_lab.record import Recording

STALL_SECONDS = 120
_REPORT = "report.html"


@dataclass(frozen=True)
class Answer:
    json: object
    text: str
    status: int = 0


def _recording(args: Namespace, where: str, logs: Path) -> "Recording":
    from qemu_lab.record import CONSOLE, Recording

    if not args.qemu_args:
        raise UsageError("Give QEMU's arguments after --")
    ms = None if args.interval == "auto" else args.interval
    log = (args.console_log or logs / CONSOLE).absolute()
    if args.console_log:
        options.require_utf8(str(log), "The log's path")
    return Recording(
        *(where, args.qemu_args, ms, args.count, args.exact, args.native),
        stdout_to_stderr=args.json,
        start_at=args.start_at,
        console_log=log,
        insists=bool(args.console_log),
        arch=arch.choose(args.arch, args.qemu_args),
    )


def record(args: Namespace) -> Answer:
    from qemu_lab.record import record

    recorder = record(_recording(args, args.store, Path(args.store)))
    taken = recorder.completed
    size = sum(checkpoint["stored-bytes"] for checkpoint in taken) / 2**20
    text = f"Recorded {len(taken)} checkpoint{'s' * (len(taken) != 1)}, {size:.1f} MiB."
    if recorder.console and recorder.console.last:
        text += f"\nThe console's log is {recorder.console.path}."
    return Answer({"store": args.store, "checkpoints": taken}, text)


def open(args: Namespace) -> Answer:
    from qemu_lab.reopen import reopen

    id = reopen(
        args.store,
        args.checkpoint,
        args.qemu_args,
        accel=args.accel,
        gdb_port=args.gdb_port or (1234 if args.gdb else None),
        backing_dir=args.backing_dir,
        stdout_to_stderr=args.json,
    )
    return Answer({"id": id}, "")


def replay(args: Namespace) -> Answer:
    from qemu_lab import debug

    start, last = debug.choose(args.store, args.checkpoint, args.end)
    debug.serve(args.store, start, last, args.qemu_args, args.gdb_port, args.backing_dir, args.json)
    return Answer({"id": start, "last": last}, "")


def _simulation(args: Namespace, where: str, qemu_args: list[str], only: Selection) -> Simulation:
    if args.exec and args.plugin:
        raise UsageError("--exec runs another simulator in QEMU's place; leave out --plugin")
    if args.sbatch and not args.slurm:
        raise UsageError("--sbatch needs --slurm")
    if args.slurm:
        key.require_file("Slurm's nodes need the store's passphrase")
    try:
        sbatch_args = [word for text in args.sbatch for word in shlex.split(text)]
    except ValueError as error:
        raise UsageError(f"--sbatch: {error}") from error
    setup = Setup(
        store=store.locate(where),
        backing_dir=args.backing_dir and os.path.abspath(args.backing_dir),
        plugins=plugins.parse(args.plugin),
        command=args.exec,
        qemu_args=qemu_args,
        cwd=os.getcwd(),
        programs=str(programs.folder()),
        key_file=key.file(),
        selection=only,
    )
    # A warm-up ends with a load-cp, which sends this path over QMP.
    if setup.backing_dir and setup.plugins and args.warmup != 0:
        options.require_utf8(setup.backing_dir, "The backing folder's path")
    # Another simulator may be silent for hours.
    timeout = args.timeout or (None if args.exec else STALL_SECONDS)
    sbatch = sbatch_args if args.slurm else None
    return Simulation(
        setup, args.jobs, sbatch, args.mips, args.retries, timeout, args.warmup, args.estimate
    )


def _study(
    args: Namespace, where: str, choice: Choice, qemu_args: list[str], program: bool = False
) -> Study:
    """With `program`, that is what counts unless the user says otherwise."""
    if args.exec and (args.only or args.slice or args.sample):
        raise UsageError("--only, --slice and --sample take QEMU's plugins; leave out --exec")
    if choice.starts_at and (args.slice or args.sample):
        raise UsageError("Slices are cut from one stretch; give --from and --to, not --intervals")
    if args.clusters and not args.sample:
        raise UsageError("--clusters needs --sample simpoint")
    if choice.weights and args.sample:
        raise UsageError("Give --sample or --simpoints, not both")
    only = Selection.parse(args.only, program and not args.exec)
    choice = replace(choice, estimate=args.estimate, only=only.text)
    simulation = _simulation(args, where, qemu_args, only)
    return Study(simulation, choice, args.slice, bool(args.sample), args.clusters)


def _simulated(result: Result, out: Path) -> Answer:
    warnings = [*summary.errors(result), *summary.caveats(result), summary.failure(result)]
    for warning in filter(None, warnings):
        print(warning, file=sys.stderr)
    where = f"The results are in {out / RESULT} and {tables.RESULTS}."
    text = "\n".join([*summary.lines(result), where])
    return Answer(result, text, 0 if result["complete"] else 1)


def _choice(args: Namespace) -> Choice:
    if bool(args.simpoints) != bool(args.weights):
        raise UsageError("--simpoints and --weights go together")
    if args.simpoints and args.intervals:
        raise UsageError("Give --intervals or --simpoints, not both")
    if args.simpoints and args.follow:
        raise UsageError("SimPoint has chosen among intervals that are there; leave out --follow")
    if args.vectors and not args.simpoints:
        raise UsageError("--vectors needs --simpoints")
    choice = Choice(args.first, args.last, args.checkpoints, args.intervals)
    if args.simpoints:
        choice.weights = simpoint.read_choice(args.simpoints, args.weights)
        folders = [args.vectors] if args.vectors else simpoint.vector_folders(args.simpoints)
        choice.vectors = [simpoint.read_vectors(folder) for folder in folders]
    return choice


def simulate(args: Namespace) -> Answer:
    if Path(args.store, RECORDING).exists() and (inner := Path(args.store, STORE)).exists():
        raise UsageError(f"'{args.store}' is a folder of results; its store is '{inner}'")
    study = _study(args, args.store, _choice(args), args.qemu_args)
    source = (Follower if args.follow else Source)(study.simulation.setup.store)
    with closing(Results(args.out)) as results:
        return _simulated(study.run(source, results), args.out)


def measure(args: Namespace) -> Answer:
    from qemu_lab.measure import recording

    if not args.qemu_args:
        raise UsageError("Give the program and its arguments after --")
    where = store.locate(str(args.out / STORE))
    options.require_utf8(where, "The folder's path")
    study = _study(args, where, Choice(), qemu_args=[], program=True)
    payload, guest = recording.pack(args.qemu_args, args.file, args.env, args.memory, args.cpus)
    measurement = recording.Measurement(payload, guest, args.interval, args.time_limit, args.json)
    with closing(Results(args.out)) as results:
        if not (results.folder / RECORDING).exists():
            results.require_absent(_REPORT)
        first, last = recording.region(measurement.record(results), args.first, args.last)
        study = replace(
            study,
            choice=replace(study.choice, first=first, last=last),
            simulation=replace(study.simulation, about=measurement.about),
        )
        answer = _simulated(study.run(Source(where), results), args.out)
        _write_report(str(args.out), results.folder / _REPORT)
    return replace(answer, text=f"{answer.text}\nThe report is {args.out / _REPORT}.")


def run(args: Namespace) -> Answer:
    from qemu_lab.run import Tuner, exactly, run, use_drive_key

    where = store.locate(args.store or str(args.out / STORE))
    recording = _recording(args, where, args.out)
    if args.exact or args.native or not args.estimate:
        recording = exactly(recording)
    if not args.key_file:
        use_drive_key(args.qemu_args)
    if (args.slice or args.sample) and not recording.exact:
        raise UsageError("Only an exact recording can be cut into slices; give --exact")
    study = _study(args, where, Choice(args.start_at), qemu_args=[])
    nodes = args.jobs if args.slurm else study.simulation.local_jobs
    tuner = Tuner(nodes, args.runtime) if args.interval == "auto" else None
    with closing(Results(args.out)) as results:
        return _simulated(run(recording, study, results, tuner), args.out)


def bisect(args: Namespace) -> Answer:
    from qemu_lab.bisection import Bisection, Check

    if not args.qemu_args:
        raise UsageError("Give the command that tests a checkpoint after --")
    backing_dir = args.backing_dir and os.path.abspath(args.backing_dir)
    check = Check(args.qemu_args, store.locate(args.store), backing_dir, args.json)
    bisection = Bisection(check, args.good, args.bad)
    bisection.run()
    return Answer(bisection.json(), bisection.text(), 0 if bisection.found else 1)


def group_run_or_load(args: Namespace) -> Answer:
    from qemu_lab.group import run, topology

    network = topology.read(args.topology)
    where = store.locate(args.store)
    if store.is_url(where) and not args.loading:
        raise UsageError("A store on a web server can only be read; run into a folder")
    options.require_utf8(where, "The store's path")
    checkpoint = run.check_members(network, where, args.checkpoint) if args.loading else None
    backing_dir = args.backing_dir and os.path.abspath(args.backing_dir)
    settings = run.Settings(where, args.interval, args.count, args.accel, checkpoint, backing_dir)
    ids = run.run(network, settings)
    text = f"Took {len(ids)} checkpoint{'s' * (len(ids) != 1)}"
    return Answer({"ids": ids}, f"{text}; the last is {ids[-1]}." if ids else f"{text}.")


def group_take(args: Namespace) -> Answer:
    from qemu_lab.group import control

    answer = control.ask(args.store, {"label": args.label})
    return Answer(answer, f"Took checkpoint {answer['id']}.")


def group_stop(args: Namespace) -> Answer:
    from qemu_lab.group import control

    answer = control.ask(args.store, {"label": args.label, "stop": True})
    lines = [f"Stopped into checkpoint {answer['id']}."] if answer["groups"] else []
    if answer["orphans"]:
        lines.append(f"Ended {answer['orphans']} VMs that had no coordinator, unsaved.")
    return Answer(answer, "\n".join(lines))


def group_link(args: Namespace) -> Answer:
    from qemu_lab.group import link_change

    given = {"delay": args.delay, "bandwidth": args.bandwidth, "loss": args.loss}
    link = link_change.ask(args.store, args.number, given, args.down)
    return Answer(link, link_change.describe(link))


def _write_report(source: str, path: Path) -> None:
    from qemu_lab.report import page

    write_text(path, page(source))


def report(args: Namespace) -> Answer:
    _write_report(args.source, args.output)
    return Answer({"report": str(args.output)}, f"Wrote {args.output}.")


def plan_speedup(args: Namespace) -> Answer:
    inputs = measured.of(args.source) if args.source else {}
    names = [field.name for field in fields(models.Run)]
    for name in *names, "interval", "nodes":
        if (value := getattr(args, name)) is not None:
            inputs[name] = None if value == "auto" else value
    if missing := [name for name in ("runtime", "sim_slowdown", "init") if name not in inputs]:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in missing)
        raise UsageError(f"Give {flags}, or --from with a simulation's folder")
    run = models.Run(**{name: inputs[name] for name in names if name in inputs})
    plan = models.speedup(run, inputs.get("interval"), inputs.get("nodes"))
    nodes = f"{plan.nodes} node{'s' * (plan.nodes != 1)}"
    text = (
        f"A checkpoint every {plan.interval:.4g} s and {nodes} give a speed-up of "
        f"{plan.speedup:.4g}, in {summary.number(plan.seconds)} s."
    )
    if plan.idle_nodes:
        text += f"\nThe other {plan.idle_nodes} nodes would be idle."
    return Answer({name.replace("_", "-"): value for name, value in vars(plan).items()}, text)


def plan_recovery(args: Namespace) -> Answer:
    if args.risk and args.interval:
        raise UsageError("Give --interval or --risk, not both")
    if args.risk:
        interval = models.interval_for_risk(args.rate, args.risk)
    elif args.interval or args.source:
        interval = args.interval or 1e3 * measured.of(args.source).get("interval", 0)
    else:
        raise UsageError("Give --interval, --risk or --from")
    newest, older = models.error_chances(args.rate, interval)
    return Answer(
        {"interval": interval, "newest": newest, "older": older},
        f"With a checkpoint every {interval:.4g} ms, the newest already holds the error with a "
        f"chance of {100 * newest:.3g}%, and the one before with {100 * older:.3g}%.",
    )
