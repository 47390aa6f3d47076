"""Records a live server's answers, speed and shape of replies, for `compare`."""

from __future__ import annotations

import argparse
import contextlib
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pytest_vllm_guard.cli import arguments
from pytest_vllm_guard.cli.parser import Parser
from pytest_vllm_guard.core import numbers
from pytest_vllm_guard.core.errors import CheckFailed, NotChecked, SetupError
from pytest_vllm_guard.core.text import say
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.live import addresses
from pytest_vllm_guard.live.client import PROBE_SECONDS, ServerClient
from pytest_vllm_guard.live.measuring.prompts import read_prompts
from pytest_vllm_guard.live.measuring.stages import SHORTEST, STAGES, Measuring, Wishes
from pytest_vllm_guard.report import terminal
from pytest_vllm_guard.report.measured.results import result_of_stage
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.report.verdict import judge_run

_MOST_TOKENS = 1 << 18
_MOST_AT_ONCE = 256
_MOST_LEVELS = 8


def _tokens_from(lowest: int) -> Callable[[str], int]:
    def tokens(text: str) -> int:
        if not lowest <= (count := numbers.count(text)) <= _MOST_TOKENS:
            raise argparse.ArgumentTypeError(f"{count} is not from {lowest} to {_MOST_TOKENS}")
        return count

    return tokens


def _levels(text: str) -> list[int]:
    levels = sorted({numbers.count(each.strip()) for each in text.split(",")})
    if levels[-1] > _MOST_AT_ONCE or len(levels) > _MOST_LEVELS:
        raise argparse.ArgumentTypeError(
            f"give at most {_MOST_LEVELS} numbers, up to {_MOST_AT_ONCE}"
        )
    return levels


def _parser(starts: bool) -> argparse.ArgumentParser:
    usage = "%(prog)s (URL | --start (FILE | -- vllm serve MODEL ...)) --json PATH [options]"
    parser = Parser("vllm-guard measure", usage, __doc__, addresses.EPILOG, allow_abbrev=False)
    add = parser.add_argument
    if starts:
        arguments.add_deployment_options(parser)
    else:
        add("url", metavar="URL", help="such as http://127.0.0.1:8000")
    add("--json", type=Path, required=True, metavar="PATH", help="write the record to this file")
    add("--start", action="store_true", help="start this deployment on loopback, with its weights")
    add("--prompts", type=Path, metavar="JSONL", help="also measure these; no record holds them")
    for name, lowest, default, meaning in (
        ("--longest", SHORTEST, 32768, "of the longest prompt, with its continuation"),
        ("--input-tokens", 1, 512, "of a timed prompt"),
        ("--output-tokens", 2, 128, "of a timed reply"),
    ):
        add(
            name,
            type=_tokens_from(lowest),
            default=default,
            metavar="TOKENS",
            help=f"{meaning} (default: {default})",
        )
    add("--concurrency", type=_levels, default=[1, 4, 16], metavar="N,N", help="default: 1,4,16")
    add("--only", choices=STAGES, action="append", help="run only this stage; may be repeated")
    for name, default, meaning in (
        ("--max-seconds", 1800, "for all requests"),
        ("--stall-after", 300, "for one request"),
    ):
        purpose = f"{meaning} (default: {default})"
        add(name, type=numbers.positive_seconds, default=default, metavar="SECONDS", help=purpose)
    arguments.add_report_options(parser)
    return parser


def main(words: list[str]) -> int:
    command = None
    if "--start" in words:
        options, files, command = arguments.parse_with_command(_parser(starts=True), words)
        if command is None:
            raise SetupError("--start needs a deployment: a file, or a command line after `--`")
    else:
        options = _parser(starts=False).parse_args(words)
        files = arguments.cleared_report_files(options)
    wishes = Wishes(
        read_prompts(options.prompts) if options.prompts else (),
        options.longest,
        options.concurrency,
        options.input_tokens,
        options.output_tokens,
        options.max_seconds,
        options.stall_after,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    record = RunRecord.begin(["measure", *words], "quick")
    try:
        with _server(options, command) as server:
            _measure(Measuring(server, wishes), options.only or STAGES, record, options.json)
    except CheckFailed as failure:
        record.results.append(result_of_stage("start", failure))
    record.complete = True
    verdict = judge_run(record)
    record.exit_status = verdict.status
    record.write(options.json)
    files.write(verdict)
    terminal.show(terminal.in_full(verdict))
    return verdict.status


@contextlib.contextmanager
def _server(options: argparse.Namespace, command: ServeCommand | None) -> Iterator[ServerClient]:
    if command is None:
        yield addresses.client_for(options.url, PROBE_SECONDS)
        return
    from pytest_vllm_guard.upgrade.serving import serving

    say("starting the server")
    with serving(command, options.max_seconds) as server:
        yield server


def _measure(measuring: Measuring, chosen: Sequence[str], record: RunRecord, path: Path) -> None:
    """The record is written after each stage, and has what a stage got before it stopped."""
    record.stack, record.measurement = {"vllm": measuring.version}, measuring.measurement
    has_broken = False
    for stage in (each for each in STAGES if each in chosen):
        ending, started = None, time.monotonic()
        try:
            if has_broken:
                raise NotChecked("the server broke down in an earlier stage")
            measuring.run(stage, say)
        except (CheckFailed, NotChecked) as error:
            ending, has_broken = error, has_broken or isinstance(error, CheckFailed)
        finally:
            record.write(path)
        record.results.append(result_of_stage(stage, ending, time.monotonic() - started))
