"""Goes through the stages of a start, in the process that engine/supervisor.py watches."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from pathlib import Path
from typing import Any

import msgspec

from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.input_screen import screen
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.manifest import Failure
from pytest_vllm_guard.engine.start import worker_errors
from pytest_vllm_guard.engine.start.checks import Checks
from pytest_vllm_guard.engine.start.errors import explain, is_of_dynamo
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.kernel_downloads import explaining_shortages
from pytest_vllm_guard.simulator.cuda import ledger, log, runtime


def start(command: ServeCommand, gpu: GpuTarget, journal: Journal, scratch: Path) -> Any:
    """Returns the engine's driver, or None if vLLM made no configuration."""
    if journal.is_simulated:
        log.start_afresh()
        runtime.allow_forks(True)
    else:
        worker_errors.listen_in_every_worker()
    checks = Checks(command, gpu, journal, rehearses=True)
    if (config := checks.run()) is None:
        return None
    with journal.interrupted_by("import"):
        from pytest_vllm_guard.engine.start import configuration, engine_core
        from pytest_vllm_guard.engine.weights import checkpoint
    gc.freeze()
    gc.enable()
    config = configuration.for_a_rehearsal(config, checks.lacks, gpu, journal)
    checkpoint.prepare(config, scratch, journal)
    journal.found.checks = ["configuration", "start"]
    if journal.is_simulated:
        journal.note_check("refusals")
    return engine_core.start(config, journal)


def _serve(driver: Any, gpu: GpuTarget, seed: int, journal: Journal) -> None:
    from pytest_vllm_guard.engine.oracles import attention_audit
    from pytest_vllm_guard.engine.start import workers
    from pytest_vllm_guard.engine.workloads.rehearsal import RehearsalPlayer

    found, executor = journal.found, driver.executor
    workers.describe(executor, journal)
    if executor.vllm_config.lora_config:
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
    else:
        journal.found.failure = Failure(stage, finding, explained.detail)
        if journal.found.is_in_doubt:
            journal.found.doubt_failure()
    if journal.is_simulated and journal.found.implementation:
        from pytest_vllm_guard.engine.start import workers

        with contextlib.suppress(Exception):
            workers.note_kernels(ledger.tally(), journal)


def main() -> None:
    gc.disable()  # what imports make lasts, and searching it again and again takes seconds
    request = tuple[ServeCommand, GpuTarget, int | None]
    command, gpu, seed = msgspec.json.decode(sys.stdin.read(), type=request)
    screen(command)  # an error's text is cut short here, so its secrets must go first
    output = Path(sys.argv[1])
    journal = Journal(output, gpu.simulated and seed is not None)
    if seed is None:
        Checks(command, gpu, journal, rehearses=False).run()
    else:
        try:
            with explaining_shortages():
                if driver := start(command, gpu, journal, output.parent):
                    _serve(driver, gpu, seed, journal)
        except Exception as error:
            _note_error(error, journal)
    journal.save()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # unloading vLLM takes seconds
