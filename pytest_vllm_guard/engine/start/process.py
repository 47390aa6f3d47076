"""Runs in a process of its own, where vLLM's engine starts and serves under supervising.py."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

import msgspec

from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.input_screen import screen
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.manifest import Failure
from pytest_vllm_guard.engine.start import packages, worker_errors
from pytest_vllm_guard.engine.start.errors import explain, is_of_dynamo
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.kernel_downloads import explaining_shortages
from pytest_vllm_guard.simulator.cuda import ledger, log, runtime
from pytest_vllm_guard.simulator.ranks.cluster import ignore_this_machines_memory


def _perform(
    command: ServeCommand, gpu: GpuTarget, seed: int, journal: Journal, scratch: Path
) -> None:
    found = journal.found
    if journal.is_simulated:
        log.start_afresh()
        runtime.allow_forks(True)
        ignore_this_machines_memory()
    else:
        worker_errors.listen_in_every_worker()
    journal.begin("import")
    from pytest_vllm_guard.engine.oracles import attention_audit
    from pytest_vllm_guard.engine.start import configuration, engine_core, workers
    from pytest_vllm_guard.engine.weights import checkpoint
    from pytest_vllm_guard.engine.workloads.rehearsal import RehearsalPlayer

    journal.begin("configuration")
    config = configuration.configure(command, journal, gpu.count)
    journal.absent_packages |= packages.absent_for(config)
    checkpoint.prepare(config, scratch, journal)
    found.checks = ["configuration", "start", *(["refusals"] if journal.is_simulated else [])]
    driver = engine_core.start(config, journal)
    executor = driver.executor
    workers.describe(executor, journal)
    if config.lora_config:
        journal.leave_out("Dummy adapters were used in the start, and no request named an adapter.")
    found.checks += ["progress", "invariants"]
    attention_audit.begin(executor, gpu, journal)
    RehearsalPlayer(driver, journal).serve(seed)
    workers.describe(executor, journal)
    journal.raise_refusal()
    found.finished = True


def _note_error(error: Exception, journal: Journal) -> None:
    explained = worker_errors.first() or explain(error, journal.is_simulated)
    print(explained.detail, file=sys.stderr)
    if is_of_dynamo(error) and journal.stage == "profile" and not journal.refusal:
        journal.begin("compile")
    journal.save()
    finding, stage = explained.finding, journal.stage
    if journal.refusal and finding.kind == "exception":  # CUDA's own error names no cause
        finding = Finding.of_check(journal.refusal, finding.where)
    if finding.kind == "exception" and (lack := journal.absent_package_in(str(finding))):
        finding = Finding("harness", f"{lack} {finding}")
    if finding.kind == "harness":
        journal.add_gap(f"at {stage}: {finding}", "harness")
    elif journal.found.is_in_doubt:
        journal.found.add_gap(f"after that, at {stage}: {finding}", "doubted_failure")
    else:
        journal.found.failure = Failure(stage, finding, explained.detail)
    if journal.is_simulated and journal.found.implementation:
        from pytest_vllm_guard.engine.start import workers

        with contextlib.suppress(Exception):
            workers.note_kernels(ledger.tally(), journal)


def main() -> None:
    request = tuple[ServeCommand, GpuTarget, int]
    command, gpu, seed = msgspec.json.decode(sys.stdin.read(), type=request)
    screen(command)  # an error's text is cut short here, so its secrets must go first
    output = Path(sys.argv[1])
    journal = Journal(output, gpu.simulated)
    try:
        with explaining_shortages():
            _perform(command, gpu, seed, journal, output.parent)
    except Exception as error:
        _note_error(error, journal)
    journal.save()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # unloading vLLM takes seconds
