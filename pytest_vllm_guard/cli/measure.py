"""Records a live server's answers, speed and shape of replies, for `compare`."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_vllm_guard.cli import arguments
from pytest_vllm_guard.cli.parser import Parser
from pytest_vllm_guard.core import numbers
from pytest_vllm_guard.core.errors import SetupError, Status
from pytest_vllm_guard.core.text import say
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM
from pytest_vllm_guard.live import addresses
from pytest_vllm_guard.live.client import PROBE_SECONDS, ServerClient
from pytest_vllm_guard.live.measure.answers import MOST_SCORED
from pytest_vllm_guard.live.measure.prompts import read_prompts
from pytest_vllm_guard.live.measure.stages import REQUESTS, SHORTEST, STAGES, Measuring, Wishes
from pytest_vllm_guard.live.measure.traffic import Traffic
from pytest_vllm_guard.live.measure.turns import take_turns
from pytest_vllm_guard.report.comparison import compare
from pytest_vllm_guard.report.files import ReportFiles
from pytest_vllm_guard.report.layout import report_of
from pytest_vllm_guard.report.measured import soundness
from pytest_vllm_guard.report.measured.results import passed, result_of_stage
from pytest_vllm_guard.report.printers import terminal
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.report.request_results import results_of
from pytest_vllm_guard.report.verdict import Verdict, judge_run

_MOST_TOKENS = 1 << 18
_MOST_AT_ONCE = 256
_MOST_LEVELS = 8
_OLD_KEY = "VLLM_GUARD_OLD_API_KEY"
_Records = list[tuple[Path, RunRecord]]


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


def _add_options_of_addresses(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="such as http://127.0.0.1:8000")
    add("--assume-idle", action="store_true", help="go on if /metrics does not show the traffic")
    add("--allow-busy", action="store_true", help="put the load on a server that has other traffic")
    addresses.add_key_option(parser)
    add(
        "--old",
        metavar="URL",
        help=f"measure this server too, in turns, and compare; {_OLD_KEY} may have its own key",
    )
    add("--old-json", type=Path, metavar="PATH", help="write the old server's record to this file")
    arguments.add_limits(parser)


def _parser(starts: bool) -> argparse.ArgumentParser:
    usage = "%(prog)s (URL | --start (FILE | -- vllm serve MODEL ...)) --json PATH [options]"
    parser = Parser("vllm-guard measure", usage, __doc__, addresses.EPILOG, allow_abbrev=False)
    add = parser.add_argument
    if starts:
        arguments.add_deployment_options(parser)
        parser.set_defaults(old_json=None, allow_busy=False, assume_idle=True)
    else:
        _add_options_of_addresses(parser)
    add("--json", type=Path, required=True, metavar="PATH", help="write the run record")
    add("--start", action="store_true", help="start this deployment on loopback, with its weights")
    add("--prompts", type=Path, metavar="JSONL", help="also measure the prompts in this file")
    for name, lowest, default, meaning in (
        ("--longest", SHORTEST, 32768, "the length of the longest prompt, with its reply"),
        ("--scored-tokens", 1, MOST_SCORED, "how many prompt log-probabilities to ask for at once"),
        ("--input-tokens", 1, 512, "the length of a timed prompt"),
        ("--output-tokens", 2, 128, "the length of a timed reply"),
    ):
        add(
            name,
            type=_tokens_from(lowest),
            default=default,
            metavar="TOKENS",
            help=f"{meaning} (default: {default})",
        )
    purpose = "the numbers of simultaneous requests to time (default: 1,4,16)"
    add("--concurrency", type=_levels, default=[1, 4, 16], metavar="N,N", help=purpose)
    add("--only", choices=STAGES, action="append", help="run only this stage; may be repeated")
    for name, default, meaning in (
        ("--max-seconds", 1800, "the time limit of all requests together"),
        ("--stall-after", 300, "the time limit of one request"),
    ):
        purpose = f"{meaning} (default: {default})"
        add(name, type=numbers.positive_seconds, default=default, metavar="SECONDS", help=purpose)
    arguments.add_report_options(parser)
    return parser


def main(words: list[str]) -> int:
    options, files, command = _parse(words)
    wishes = Wishes(
        read_prompts(options.prompts) if options.prompts else (),
        options.longest,
        options.concurrency,
        options.input_tokens,
        options.output_tokens,
        options.max_seconds,
        options.stall_after,
        options.scored_tokens,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    paths = filter(None, (options.old_json, options.json))
    records = [(path, RunRecord.begin(["measure", *words], "quick")) for path in paths]
    try:
        with _servers(options, command) as (servers, notes):
            sides = _begin(servers, wishes, options, records)
            for side, (_, record) in zip(sides, records, strict=True):
                side.measurement.notes += notes
                record.measurement = side.measurement
            for stage in (each for each in STAGES if each in (options.only or STAGES)):
                _run(stage, sides, records)
    except (CheckFailed, NotChecked) as ending:
        for _, record in records:
            record.results.append(result_of_stage("start", ending))
    verdict = _conclude(records, options)
    files.write(report := report_of(verdict))
    terminal.show_report(report)
    return verdict.status


def _parse(words: list[str]) -> tuple[argparse.Namespace, ReportFiles, ServeCommand | None]:
    if "--start" in words:
        options, files, command = arguments.parse_with_command(_parser(starts=True), words)
        if command is None:
            raise SetupError("--start needs a deployment: a file, or a command line after `--`")
        return options, files, command
    options = _parser(starts=False).parse_args(words)
    if (options.old is None) != (options.old_json is None):
        raise SetupError("--old and --old-json go together; give both")
    files = ReportFiles(options.html, options.markdown)
    files.clear(options.json, options.old_json, inputs=[options.prompts])
    return options, files, None


@contextlib.contextmanager
def _servers(
    options: argparse.Namespace, command: ServeCommand | None
) -> Iterator[tuple[list[ServerClient], list[str]]]:
    """Yields the servers, the old one first, and notes on how they were started."""
    if command is None:
        old_key = _OLD_KEY if _OLD_KEY in os.environ else addresses.KEY_VARIABLE
        named = ((options.old, old_key), (options.url, addresses.KEY_VARIABLE))
        servers = [
            addresses.client_for(url, PROBE_SECONDS, options.send_key_unverified, variable)
            for url, variable in named
            if url is not None
        ]
        yield servers, []
        return
    from pytest_vllm_guard.upgrade.own_server import serving

    with serving(command, options.max_seconds) as (server, notes):
        yield [server], notes


def _begin(
    servers: list[ServerClient], wishes: Wishes, options: argparse.Namespace, records: _Records
) -> list[Measuring]:
    """No server gets any load unless all are idle. One that is named twice has one count of it."""
    traffic = {each.url: Traffic(each, options.allow_busy, options.assume_idle) for each in servers}
    turns = uuid.uuid4().hex if len(servers) > 1 else None
    sides = [Measuring(traffic[each.url], wishes, turns) for each in servers]
    for side, (_, record) in zip(sides, records, strict=True):
        record.stack = {"vllm": side.version}
    for each in traffic.values():
        each.require_idle()
    return sides


def _run(stage: str, sides: list[Measuring], records: _Records) -> None:
    """A record is written after each stage, and has what a stage got before it stopped."""
    started = time.monotonic()
    try:
        stops = take_turns([each.steps(stage) for each in sides], lambda e: say(f"{stage}: {e}"))
        for side, (_, record), stop in zip(sides, records, stops, strict=True):
            ending = soundness.ending_of(stage, side.measurement, stop)
            record.results.append(result_of_stage(stage, ending, time.monotonic() - started))
            if stage == REQUESTS:
                kinds, like = side.measurement.kinds, passed(stage)
                facts = {"act": ["measure"]}
                record.results += results_of(kinds, like, facts, CPU_PLATFORM, record)
    finally:
        for path, record in records:
            record.write(path)


def _conclude(records: _Records, options: argparse.Namespace) -> Verdict:
    for path, record in records:
        record.complete = True
        verdict = judge_run(record)
        record.exit_status = verdict.status
        record.write(path)
    if len(records) == 1:
        return verdict
    (_, old), (_, new) = records
    compared = compare(old, new, arguments.limits_of(options))
    # A fault that the old server shares is no regression, and is still a fault.
    return verdict if verdict.status == Status.FOUND != compared.status else compared
