"""Will this `vllm serve` command line start on the installed vLLM, and with what?"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from pytest_vllm_guard.cli import arguments, roles
from pytest_vllm_guard.cli.parser import Parser
from pytest_vllm_guard.core.cache import cache_root, fingerprint
from pytest_vllm_guard.core.errors import SetupError, Status
from pytest_vllm_guard.core.suites import WITHOUT_ITS_MINIATURE, WITHOUT_THE_CHECK
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.launchers import FORMS
from pytest_vllm_guard.engine import supervisor
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.targets import choose_gpu, gpu_options
from pytest_vllm_guard.report.check_records import record_of
from pytest_vllm_guard.report.deployment_text import describe_deployment, notes_of
from pytest_vllm_guard.report.document import Paragraph
from pytest_vllm_guard.report.files import ReportFiles
from pytest_vllm_guard.report.layout import rehearsal_of, report_of
from pytest_vllm_guard.report.printers import terminal
from pytest_vllm_guard.report.record import RunRecord, merge
from pytest_vllm_guard.report.summary import closing
from pytest_vllm_guard.report.verdict import Verdict, describe_stack, judge_run

VERDICTS = {
    Status.NOTHING_FOUND: "No problem found. No weights were loaded, and no server was started.",
    Status.FOUND: "This command line has problems on this vLLM.",
    Status.NOT_CHECKED: "No problem found, but not all that is needed was checked.",
}


def main(words: list[str]) -> int:
    parser = parser_for("check", __doc__)
    parser.add_argument("--sweep", action="store_true", help="also test its kernels and its engine")
    return roles.judge_each(_check, arguments.parse_words(parser, words), words)


def _check(options: argparse.Namespace, words: list[str]) -> Verdict:
    files, command, gpu = prepare(options, "check")
    deployment = supervisor.check(command, gpu, options.verbose)
    record = record_of(deployment, gpu, ["check", *words])
    show(record, deployment, gpu)
    if options.sweep:
        record = merge([record, _sweep(record, gpu)])
    verdict = judge_run(record)
    if not options.sweep:
        verdict.headline = VERDICTS[verdict.status]
    return conclude(record, verdict, options, files)


def parser_for(name: str, description: str | None) -> Parser:
    usage = "%(prog)s [options] (FILE | -- [NAME=value ...] vllm serve MODEL ...)"
    parser = Parser(f"vllm-guard {name}", usage, description, allow_abbrev=False)
    arguments.add_deployment_options(parser)
    parser.add_argument("--json", type=Path, metavar="PATH", help="write the run record")
    arguments.add_report_options(parser)
    parser.add_argument("-v", "--verbose", action="store_true", help="show vLLM's log")
    return parser


def prepare(options: argparse.Namespace, verb: str) -> tuple[ReportFiles, ServeCommand, GpuTarget]:
    files, command = arguments.files_and_command(options)
    if command is None:
        raise SetupError(f"there is nothing to {verb}; after `--`, {FORMS}")
    return files, command, choose_gpu(options.guard_gpu, options.gpu)


def show(record: RunRecord, deployment: Deployment, gpu: GpuTarget) -> None:
    heading = Paragraph(describe_stack(record), "Stack:"), Paragraph(str(gpu), "GPU:")
    described = *describe_deployment(deployment), *notes_of(deployment)
    terminal.show(*heading, *described, *rehearsal_of(record))


def conclude(
    record: RunRecord, verdict: Verdict, options: argparse.Namespace, files: ReportFiles
) -> Verdict:
    if options.json:
        record.exit_status = int(verdict.status)
        record.write(options.json)
    files.write(report_of(verdict))
    terminal.show(*closing(verdict))
    return verdict


def _sweep(checked: RunRecord, gpu: GpuTarget) -> RunRecord:
    from pytest_vllm_guard.cli import run

    # This file goes in the cache, because each failure's rerun command names it.
    source = (
        cache_root() / "deployments" / f"{fingerprint(checked.stack, checked.deployments)}.json"
    )
    checked.write(source)
    with tempfile.TemporaryDirectory() as scratch:
        record = Path(scratch, "sweep.json")
        options = [f"--guard-deployment={source}", f"--guard-json={record}", *gpu_options(gpu)]
        chosen = f"test_deployment and {WITHOUT_THE_CHECK} and {WITHOUT_ITS_MINIATURE}"
        run.main([*options, "-k", chosen])
        return RunRecord.read(record)
