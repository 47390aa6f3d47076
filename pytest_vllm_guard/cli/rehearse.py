"""Starts this deployment's real engine with dummy weights, and checks its numbers in miniature."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path
from typing import get_args

import msgspec

from pytest_vllm_guard.cli import arguments, check, roles
from pytest_vllm_guard.core import numbers
from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.core.text import say
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.engine import supervisor
from pytest_vllm_guard.engine.acts import Acts, Only
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.report import manifests, miniatures
from pytest_vllm_guard.report.rehearsal_records import record_of_rehearsal
from pytest_vllm_guard.report.verdict import Verdict, judge_run
from pytest_vllm_guard.simulator.sources import csrc_folder


def add_options_of_the_acts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=numbers.limit_seconds,
        default=supervisor.DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="how long the engine may show no sign of life, apart from compiling (default: 600)",
    )
    parser.add_argument("--only", choices=get_args(Only), help="run one act (default: both)")
    arguments.add_ranks(parser)


def main(words: list[str]) -> int:
    parser = check.parser_for("rehearse", __doc__)
    parser.add_argument("--seed", type=int, default=0, help="seed the workload (default: 0)")
    add_options_of_the_acts(parser)
    parser.add_argument("--source", type=Path, metavar="PATH", help=csrc_folder.HELP)
    # upgrade/attempts.py gives these two.
    parser.add_argument("--last-stage", default="", help=argparse.SUPPRESS)
    parser.add_argument("--no-diagnosis", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--changed-command", type=Path, help=argparse.SUPPRESS)  # of a way round
    return roles.judge_each(_rehearse, arguments.parse_words(parser, words), words)


def _rehearse(options: argparse.Namespace, words: list[str]) -> Verdict:
    files, command, gpu = check.prepare(options, "rehearse")
    if options.changed_command:
        command = msgspec.json.decode(options.changed_command.read_bytes(), type=ServeCommand)

    def keep(so_far: Deployment) -> None:
        """`upgrade` tells of a failure from this record, and an interruption leaves it."""
        if options.json:
            record = record_of_rehearsal(so_far, gpu, ["rehearse", *words])
            replace(record, complete=False, exit_status=None).write(options.json)

    say(f"starting on the {gpu}")
    acts = Acts(
        command,
        gpu,
        options.seed,
        say,
        options.verbose,
        options.timeout,
        source=options.source,
        diagnoses=not options.no_diagnosis,
        describes=not options.changed_command,
        ranks=options.ranks,
        last_stage=options.last_stage,
        keep=keep,
    )
    deployment = acts.rehearse(options.only)
    record = record_of_rehearsal(deployment, gpu, ["rehearse", *words])
    check.show(record, deployment, gpu)
    verdict = judge_run(record)
    where = manifests.place_of(gpu.name, gpu.simulated)
    opening = _opening(deployment, verdict.status, where)
    verdict.headline = f"{opening} {miniatures.what_it_found(deployment.miniature)}"
    return check.conclude(record, verdict, options, files)


def _opening(deployment: Deployment, status: Status, where: str) -> str:
    rehearsal, miniature = deployment.rehearsal, deployment.miniature
    if rehearsal and rehearsal.failure:
        return f"The rehearsal failed in the stage {rehearsal.failure.stage!r}, {where}."
    if miniature and miniature.run.failure:
        return f"The rehearsal failed, {where}."
    if status != Status.NOTHING_FOUND:
        return check.VERDICTS[status] + (f" It ran {where}." if miniature else "")
    if rehearsal:
        return f"The engine started and served, {where}."
    return f"Only the miniature ran, {where}."
