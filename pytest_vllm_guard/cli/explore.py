"""Plays generated traffic on the miniature of a deployment or family, and shrinks what fails."""

from __future__ import annotations

import argparse
import itertools
import math
import os
import shlex
import signal
from collections.abc import Iterator
from pathlib import Path

from pytest_vllm_guard.cli import arguments, check, roles
from pytest_vllm_guard.cli.parser import Parser
from pytest_vllm_guard.core import installed, numbers
from pytest_vllm_guard.core.errors import SetupError, Status
from pytest_vllm_guard.core.files import writable
from pytest_vllm_guard.core.secrets import hide_secrets
from pytest_vllm_guard.core.suites import SUITES, suites_root
from pytest_vllm_guard.core.text import say
from pytest_vllm_guard.datatypes.engines import EngineSetup
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.engine import supervisor
from pytest_vllm_guard.engine.acts import Acts
from pytest_vllm_guard.engine.search import setups
from pytest_vllm_guard.engine.search.results import PROPERTY
from pytest_vllm_guard.exploration import reproducers
from pytest_vllm_guard.exploration.reproducers import Reproducer
from pytest_vllm_guard.exploration.runs import Runs
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.targets import choose_gpu, gpu_options
from pytest_vllm_guard.report import document as doc
from pytest_vllm_guard.report import exploration, green
from pytest_vllm_guard.report.check_records import record_of
from pytest_vllm_guard.report.layout import report_of
from pytest_vllm_guard.report.printers import terminal
from pytest_vllm_guard.report.record import RunRecord, merge
from pytest_vllm_guard.report.rehearsal_records import record_of_rehearsal
from pytest_vllm_guard.report.verdict import Verdict, bug_name, judge_run

_SERVED = "served"
_MINUTES_A_ROUND = 2


def _parser() -> argparse.ArgumentParser:
    usage = "%(prog)s [options] [FILE | -- vllm serve MODEL ...]"
    parser = Parser("vllm-guard explore", usage, __doc__, allow_abbrev=False)
    add = parser.add_argument
    arguments.add_deployment_options(parser)
    add(
        "--minutes",
        type=numbers.above_zero,
        default=10.0,
        metavar="N",
        help="how long each worker searches, apart from starts and shrinking (default: 10)",
    )
    add("--seed", type=int, default=0, help="seed the workload (default: 0)")
    add(
        "-k", dest="keyword", metavar="TEXT", help="search only on set-ups with this in their names"
    )
    add(
        "--tx",
        action="append",
        metavar="WORKER",
        help="a worker of xdist, such as ssh=HOST (default: one on each core, or one on a GPU)",
    )
    add("--out", type=Path, metavar="FOLDER", help="for its runs (default: vllm-guard-explore)")
    add("--json", type=Path, metavar="PATH", help="write the run record")
    arguments.add_report_options(parser)
    return parser


def main(words: list[str]) -> int:
    return roles.judge_each(_explore, arguments.parse_words(_parser(), words), words)


def _explore(options: argparse.Namespace, words: list[str]) -> Verdict:
    files, command = arguments.files_and_command(options)
    if not command:
        files = arguments.cleared_report_files(options)
    installed.require_installed("vllm")
    gpu = choose_gpu(options.guard_gpu, options.gpu)
    workers = options.tx or ["popen"] * (len(os.sched_getaffinity(0)) if gpu.simulated else 1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    common, suite = gpu_options(gpu), suites_root() / SUITES["engine"]
    if command:
        deployment = supervisor.check(command, gpu)
        checked = record_of(deployment, gpu, ["explore", *words])
        if checked.exit_status == Status.FOUND or not deployment.is_configured:
            check.show(checked, deployment, gpu)
            verdict = judge_run(checked)
            verdict.headline = f"Nothing was explored. {check.VERDICTS[verdict.status]}"
            return check.conclude(checked, verdict, options, files)
        tests = suite / "explore_deployment.py"
        engines = setups.for_deployment(gpu, "full", deployment, len(workers))
    else:
        tests, engines = suite / "explore.py", setups.matrix(gpu, "full", len(workers))
    names = [name for name, each in engines.items() if isinstance(each, EngineSetup)]
    names += [_SERVED] if command else []
    if not (chosen := [name for name in names if (options.keyword or "") in name]):
        raise SetupError(f"-k: no set-up has that in its name; they are {', '.join(names)}")

    folder = _new_folder(options.out or Path("vllm-guard-explore"))
    if command:
        checked.write(folder / "check.json")
        common += [f"--guard-deployment={folder / 'check.json'}"]
    runs = Runs(folder, common, workers)
    records, finds = [], []
    if searched := [name for name in chosen if name != _SERVED]:
        records.append(_search(options, runs, tests, gpu, searched))
        if (finds := reproducers.grouped(records[0])) and records[0].complete:
            reproducers.write_all(finds, runs, gpu, say)
    if command and _SERVED in chosen and not runs.was_interrupted:
        try:
            records.insert(0, _serve(options, command, gpu, words))
        except KeyboardInterrupt:
            if not records:
                raise
            runs.was_interrupted, records[0].complete = True, False
    record = merge(records)
    record.arguments = hide_secrets(["explore", *words])

    verdict = _verdict(record, finds)
    report = report_of(verdict)
    found = doc.Section(
        "Finds", [each for find in finds for each in _about(find, runs)], tone="bad"
    )
    report.blocks = [found, *report.blocks]
    if options.json:
        record.exit_status = int(verdict.status)
        record.write(options.json)
    files.write(report)
    terminal.show_report(report)
    if runs.was_interrupted:
        raise KeyboardInterrupt
    return verdict


def _search(
    options: argparse.Namespace, runs: Runs, tests: Path, gpu: GpuTarget, names: list[str]
) -> RunRecord:
    seconds = 60 * options.minutes * min(1, len(runs.workers) / len(names))
    say(f"searching on the {gpu}: {seconds:.0f} s an engine, on {len(names)}; see {runs.folder}")
    more = [f"--guard-search-seconds={seconds}", f"--guard-seed={options.seed}"]
    more += [f"--guard-shards={len(runs.workers)}", "--guard-tier=full"]
    if options.keyword:  # pytest would also look for it in the names of the file and the test
        more += ["-k", " or ".join(f"[{name}]" for name in names)]
    return runs.run("search", tests, suites_root(), *more)


def _serve(
    options: argparse.Namespace, command: ServeCommand, gpu: GpuTarget, words: list[str]
) -> RunRecord:
    """Chats, tools, media and pooling exist only in a server."""
    rounds = math.ceil(options.minutes / _MINUTES_A_ROUND)
    acts = Acts(command, gpu, options.seed, say, seeds=rounds)
    return record_of_rehearsal(acts.rehearse("miniature"), gpu, ["explore", *words])


def _new_folder(parent: Path) -> Path:
    """No run replaces the finds of another."""
    folders = (parent.absolute() / f"run-{number}" for number in itertools.count(1))
    return writable(next(each for each in folders if not each.exists()) / "search.json").parent


def _verdict(record: RunRecord, finds: list[Reproducer]) -> Verdict:
    verdict = judge_run(record)
    verdict.gaps += exploration.gaps_in(record)
    verdict.changes = []
    failed = [
        result for each in verdict.of_tone("bad") for c in each.causes for result in c.results
    ]
    verdict.status = green.status_of(finds or failed, verdict.gaps)
    searched = [each for _, each in exploration.searches_in(record)]
    played = f"{sum(sum(each.outcomes.values()) for each in searched):,} scenarios"
    if finds:
        verdict.headline = f"{played} showed {len(finds)} kind{'s' * (len(finds) > 1)} of failure."
        for section in verdict.of_tone("bad"):  # a search's failure is among the finds
            section.causes[:] = (
                e for e in section.causes if PROPERTY not in e.results[0].properties
            )
        verdict.sections = [each for each in verdict.sections if each.causes]
    elif searched and not failed:
        verdict.headline = f"{played} showed no new failure."
        verdict.headline += " Not all that is needed was checked." * bool(verdict.gaps)
    return verdict


def _about(reproducer: Reproducer, runs: Runs) -> Iterator[doc.Block]:
    find, test = reproducer.find, runs.folder / f"test_{reproducer.name}.py"
    body: list[doc.Block] = [
        doc.Code(each) for each in (reproducer.setup.as_marker(), *find.actions)
    ]
    if test.exists():
        body.append(doc.Code(shlex.join(["pytest", str(test), *runs.options]), "test:"))
    if reproducer.script:
        body.append(doc.Code(shlex.join(["python", str(reproducer.script)]), "plain vLLM:"))
    elif test.exists():
        body.append(doc.Paragraph("It did not fail in the same way in a new process."))
    name = bug_name(reproducer.name) if find.known_bug else reproducer.name
    yield doc.Paragraph(find.text, f"{name}, in {find.count:,} of them:", body)
