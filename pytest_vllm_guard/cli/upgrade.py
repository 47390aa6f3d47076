"""Rehearses a deployment and runs both suites on two stacks, and gives one verdict."""

from __future__ import annotations

import argparse
import os
import shlex
import signal
from pathlib import Path

from pytest_vllm_guard.cli import arguments
from pytest_vllm_guard.cli.parser import Parser
from pytest_vllm_guard.core.cache import fingerprint
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.hardware.targets import choose_gpu
from pytest_vllm_guard.report import terminal
from pytest_vllm_guard.report.files import ReportFiles
from pytest_vllm_guard.upgrade import images, stacks
from pytest_vllm_guard.upgrade.plan import Plan
from pytest_vllm_guard.upgrade.steps import run_lanes, say


def _parser() -> argparse.ArgumentParser:
    usage = "%(prog)s [--from OLD] --to NEW [options] [FILE | -- vllm serve MODEL ...]"
    parser = Parser("vllm-guard upgrade", usage, __doc__, allow_abbrev=False)
    add = parser.add_argument
    add(
        "--from",
        dest="old",
        help="a version of vLLM, or the path of a Python (default: the image's tag)",
    )
    add("--to", dest="new", required=True, help="a version of vLLM, or the path of a Python")
    arguments.add_deployment_options(parser)
    add("--tier", choices=("quick", "full"), default="quick", help="how wide the sweeps are")
    add("-k", dest="keywords", metavar="EXPRESSION", help="run only these tests, as pytest's -k")
    add(
        "--measure",
        nargs="?",
        const="",
        metavar="'OPTIONS'",
        help="on real GPUs, also start each server with its weights and `measure` it, with these "
        "options",
    )
    arguments.add_limits(parser)
    add("--out", type=Path, metavar="FOLDER", help="default: vllm-guard-OLD-to-NEW")
    add("--restart", action="store_true", help="discard the results of an interrupted run")
    arguments.add_report_options(parser)
    return parser


def _words_of(text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise SetupError(f"--measure: {error}; quote it as for a shell") from None
    if words and not words[0].startswith("-"):
        raise SetupError(f"--measure took {words[0]!r} for its options; give the file before it")
    return words


def main(words: list[str]) -> int:
    options = arguments.parse_words(_parser(), words)
    asked = arguments.cleared_report_files(options, options.file, options.config)
    command = arguments.read_command(options, is_passed_on=True)
    if options.old is None:
        options.old = images.version_in(image := command.image if command else "")
        say(f"--from is {options.old}, by the tag of {image}")
    sources = {"old": stacks.parse("--from", options.old), "new": stacks.parse("--to", options.new)}
    gpu = choose_gpu(options.guard_gpu, options.gpu)
    measuring = None if options.measure is None else _words_of(options.measure)
    if measuring is not None and (gpu.simulated or command is None):
        raise SetupError("--measure needs a deployment, and the real GPUs that it runs on")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    both = {side: stacks.prepare(source, gpu, say) for side, source in sources.items()}
    folder = options.out or Path(f"vllm-guard-{both['old'].version}-to-{both['new'].version}")
    deployment = arguments.deployment_words(options)
    plan = Plan(both, gpu, options.tier, options.keywords, deployment, folder.absolute(), measuring)
    lanes = [plan.steps(side) for side in both]
    if not gpu.simulated or len(os.sched_getaffinity(0)) < 2:
        lanes = [[step for lane in lanes for step in lane]]
    files = ReportFiles(
        asked.html or folder / "report.html", asked.markdown or folder / "summary.md"
    )
    with plan.underway(fingerprint(plan, command), options.restart):
        files.clear(*map(plan.record_path, both), inputs=[s.path for lane in lanes for s in lane])
        try:
            run_lanes(lanes)
        except KeyboardInterrupt:
            say("Interrupted. The same command goes on from here.")
            raise
        verdict = plan.verdict(arguments.limits_of(options))
        files.write(verdict)
    terminal.show((*terminal.on_one_screen(verdict), f"Report: {files.html}"))
    return verdict.status
