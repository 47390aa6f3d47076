"""Rehearses a deployment on two stacks, tests what it reaches, and gives one verdict."""

from __future__ import annotations

import argparse
import contextlib
import functools
import shlex
import signal
from pathlib import Path

from pytest_vllm_guard.cli import arguments, roles
from pytest_vllm_guard.cli.parser import Parser
from pytest_vllm_guard.core import numbers
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.text import show_lines
from pytest_vllm_guard.hardware.targets import choose_gpu
from pytest_vllm_guard.report.files import ReportFiles
from pytest_vllm_guard.report.layout import report_of
from pytest_vllm_guard.report.printers import terminal
from pytest_vllm_guard.report.verdict import Verdict
from pytest_vllm_guard.upgrade import images, stacks
from pytest_vllm_guard.upgrade.plan import Plan
from pytest_vllm_guard.upgrade.results_folder import ResultsFolder
from pytest_vllm_guard.upgrade.runner import Runner
from pytest_vllm_guard.upgrade.steps import say
from pytest_vllm_guard.upgrade.way_round.trials import Bounds, look_for_a_way_round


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
    add("--everything", action="store_true", help="also run what the deployment does not reach")
    add("--tier", choices=("quick", "full"), default="quick", help="how wide the sweeps are")
    add("--only", choices=["full"], help="rehearse with no miniature")
    arguments.add_ranks(parser)
    add("-k", dest="keywords", metavar="EXPRESSION", help="choose among all tests, as pytest's -k")
    add(
        "--measure",
        nargs="?",
        const="",
        metavar="'OPTIONS'",
        help="on real GPUs, also start each server with its weights and `measure` it, with these "
        "options",
    )
    add(
        "--ways-round",
        type=numbers.count_from_zero,
        default=Bounds.tries,
        metavar="COUNT",
        help="if it breaks, try so many changes, and as many smaller commands for the bug report; "
        "0 tries none (default: %(default)s)",
    )
    add(
        "--ways-round-minutes",
        type=numbers.above_zero,
        default=Bounds.minutes,
        metavar="MINUTES",
        help="how long all those tries may take (default: %(default)g)",
    )
    arguments.add_limits(parser)
    add("--out", type=Path, metavar="FOLDER", help="for results (default: vllm-guard-OLD-to-NEW)")
    add("--restart", action="store_true", help="use no results of an earlier run")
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
    return roles.judge_each(
        _upgrade, options, words, options.out and ResultsFolder(options.out).reports
    )


def _upgrade(options: argparse.Namespace, _: list[str]) -> Verdict:
    new = stacks.parse("--to", options.new)
    old = None if options.old is None else stacks.parse("--from", options.old)
    measuring = None if options.measure is None else _words_of(options.measure)
    ReportFiles(options.html, options.markdown).check()
    is_deployed = bool(options.served or options.file or options.config or options.model)
    if old is None and not is_deployed:
        raise SetupError("give --from, the version of vLLM that you run now")
    gpu = choose_gpu(options.guard_gpu, options.gpu)
    if measuring is not None and (gpu.simulated or not is_deployed):
        raise SetupError("--measure needs a deployment, and the real GPUs that it runs on")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with contextlib.ExitStack() as held:

        @functools.cache
        def hold(path: Path) -> ResultsFolder:
            folder = ResultsFolder(path)
            held.enter_context(folder.held())
            return folder

        def hold_if_known() -> None:
            """An earlier verdict goes as soon as its folder is known, since any step may fail."""
            if options.out or (isinstance(old, str) and isinstance(new, str)):
                hold(_folder(options, old, new))

        hold_if_known()
        asked = arguments.cleared_report_files(options, options.file, options.config)
        command = arguments.read_command(options, is_passed_on=True)
        if old is None:
            old, source = images.release_of(command)
            say(f"--from is {old}, by {source}")
            hold_if_known()
        both = {"old": stacks.prepare(old, gpu, say), "new": stacks.prepare(new, gpu, say)}
        folder = hold(_folder(options, both["old"].version, both["new"].version))
        deployment = arguments.deployment_words(options) if is_deployed else []
        plan = Plan(
            both,
            gpu,
            options.tier,
            options.keywords,
            deployment,
            folder.path,
            measuring,
            options.only,
            options.ranks,
            options.everything,
            command,
        )
        usual = folder.reports
        files = ReportFiles(asked.html or usual.html, asked.markdown or usual.markdown)
        taken = [path for step in plan.all_steps() for path in (step.path, step.log)]
        files.check(*map(plan.record_path, both), inputs=[*taken, folder.bug_report.path])
        is_interrupted = False
        with folder.underway(
            plan.inputs, options.restart, lambda: plan.is_done() and not is_interrupted
        ):
            runner = Runner(plan, reuses=not options.restart)
            bounds = Bounds(options.ways_round, options.ways_round_minutes)
            is_interrupted = _is_interrupted(runner, plan, bounds)
            verdict = plan.verdict(arguments.limits_of(options), runner.reused, is_interrupted)
            files.write(report := report_of(verdict))
    terminal.show_report(report, terminal.ONE_SCREEN)
    show_lines([f"Report: {files.html}"])
    if is_interrupted:
        raise KeyboardInterrupt
    return verdict


def _folder(options: argparse.Namespace, old: object, new: object) -> Path:
    role = options.role.name if options.role else ""
    return Path(options.out or f"vllm-guard-{old}-to-{new}", role).absolute()


def _is_interrupted(runner: Runner, plan: Plan, bounds: Bounds) -> bool:
    try:
        runner.run()
        look_for_a_way_round(plan, bounds)
    except KeyboardInterrupt:
        return True
    return False
