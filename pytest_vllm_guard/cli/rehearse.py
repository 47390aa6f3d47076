"""Starts this deployment's real engine with dummy weights, and sends it requests."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import get_args

from pytest_vllm_guard.cli import check
from pytest_vllm_guard.core import numbers
from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.core.text import say
from pytest_vllm_guard.engine import supervisor
from pytest_vllm_guard.engine.acts import Acts, Only
from pytest_vllm_guard.report import manifests
from pytest_vllm_guard.report.rehearsal_records import record_of_rehearsal
from pytest_vllm_guard.report.verdict import judge_run
from pytest_vllm_guard.simulator.sources import csrc_folder


def main(words: list[str]) -> int:
    parser = check.parser_for("rehearse", __doc__)
    parser.add_argument("--seed", type=int, default=0, help="seed the workload (default: 0)")
    parser.add_argument(
        "--timeout",
        type=numbers.limit_seconds,
        default=supervisor.DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="how long the engine may show no sign of life, apart from compiling (default: 600)",
    )
    parser.add_argument("--only", choices=get_args(Only), help="run one act (default: both)")
    parser.add_argument("--source", type=Path, metavar="PATH", help=csrc_folder.HELP)
    options, files, command, gpu = check.parse(parser, words, "rehearse")

    say(f"starting on the {gpu}")
    acts = Acts(command, gpu, options.seed, say, options.verbose, options.timeout)
    deployment = replace(acts, source=options.source).rehearse(options.only)
    record = record_of_rehearsal(deployment, gpu, ["rehearse", *words])
    check.show(record, deployment, gpu)
    verdict = judge_run(record)
    where = manifests.place_of(gpu.name, gpu.simulated)
    if deployment.rehearsal and (failure := deployment.rehearsal.failure):
        verdict.headline = f"The rehearsal failed in the stage {failure.stage!r}, {where}."
    elif verdict.status == Status.NOTHING_FOUND:
        verdict.headline = f"The engine started and served, {where}. No numbers were checked."
    else:
        verdict.headline = check.VERDICTS[verdict.status]
    return check.conclude(record, verdict, options, files)
