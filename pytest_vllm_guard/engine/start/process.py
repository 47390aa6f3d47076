"""Goes through the stages of a start, in the process that engine/supervisor.py watches."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.deployment.input_screen import screen
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.manifest import INNER_STAGES, Failure
from pytest_vllm_guard.engine.start import worker_errors
from pytest_vllm_guard.engine.start.checks import Checks
from pytest_vllm_guard.engine.start.errors import Refused, explain, is_of_dynamo
from pytest_vllm_guard.engine.start.launch import Order
from pytest_vllm_guard.hardware.kernel_downloads import explaining_shortages
from pytest_vllm_guard.simulator.cuda import ledger, log, runtime

_RESTART = "It failed with the compile cache of an earlier rehearsal, as a restarted server has."

_kept_to_the_end: list[Any] = []
"""An engine that is dropped shuts down, which takes a second."""


def _rehearse(order: Order, journal: Journal, scratch: Path) -> None:
    if journal.is_simulated:
        log.start_afresh()
        runtime.allow_forks(True)
    else:
        worker_errors.listen_in_every_worker()
    checks = Checks(order.command, order.gpu, journal, rehearses=True)
    if (config := checks.run()) is None:
        return
    act = _at_full_size if order.act == "full" else _in_miniature
    act(order, config, checks, journal, scratch)
    journal.raise_refusal()
    journal.found.finished = True


def _at_full_size(
    order: Order, config: Any, checks: Checks, journal: Journal, scratch: Path
) -> None:
    with _importing(journal):
        from pytest_vllm_guard.engine.oracles import attention_audit
        from pytest_vllm_guard.engine.start import configuration, engine_core, workers
        from pytest_vllm_guard.engine.start.first_start import FirstStart
        from pytest_vllm_guard.engine.weights import checkpoint
        from pytest_vllm_guard.engine.workloads.rehearsal import RehearsalPlayer
    journal.between_stages = functools.partial(_stop_if_far_enough, order, journal)
    config = configuration.for_a_rehearsal(config, checks.lacks, order.gpu, journal)
    checkpoint.prepare(config, scratch, journal)
    journal.note_start()
    first = None if config.model_config.enforce_eager else FirstStart(order, journal)
    driver = engine_core.start(config, journal, first)
    _kept_to_the_end.append(driver)
    workers.describe(driver.executor, journal)
    if config.lora_config:
        journal.leave_out("Dummy adapters were used in the start, and no request named an adapter.")
    journal.found.checks += ["progress", "invariants"]
    attention_audit.begin(driver.executor, order.gpu, journal)
    RehearsalPlayer(driver, journal).serve(order.seed)
    workers.describe(driver.executor, journal)


def _stop_if_far_enough(order: Order, journal: Journal, ended: str, following: str) -> None:
    """vLLM may be in the middle of its start, where it would catch an exception."""
    if ended == order.last_stage and following not in INNER_STAGES:
        journal.found.finished = True
        _exit(journal)


def _in_miniature(order: Order, config: Any, checks: Checks, journal: Journal, _: Path) -> None:
    with _importing(journal):
        from pytest_vllm_guard.engine.miniature.act import Act
    Act(order, config, checks, journal).run()


@contextlib.contextmanager
def _importing(journal: Journal) -> Iterator[None]:
    with journal.interrupted_by("import"):
        yield
    gc.freeze()
    gc.enable()


def _note_error(error: Exception, journal: Journal) -> None:
    first = None if isinstance(error, Refused) else worker_errors.first()
    explained = first or explain(error, journal.is_simulated)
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
        if journal.is_a_restart:
            journal.deployment.notes.append(_RESTART)
        if journal.found.is_in_doubt:
            journal.found.doubt_failure()
    if journal.is_simulated and journal.found.implementation and not journal.deployment.miniature:
        from pytest_vllm_guard.engine.start import workers

        with contextlib.suppress(Exception):
            workers.note_kernels(ledger.tally(), journal)


def main() -> None:
    gc.disable()  # what imports make lasts, and searching it again and again takes seconds
    order = msgspec.json.decode(sys.stdin.read(), type=Order)
    screen(order.command)  # an error's text is cut short here, so its secrets must go first
    output = Path(sys.argv[1])
    journal = Journal(output, order.gpu.simulated and order.act != "check")
    if order.act == "check":
        Checks(order.command, order.gpu, journal, rehearses=False).run()
    else:
        try:
            with explaining_shortages():
                _rehearse(order, journal, output.parent)
        except Exception as error:
            _note_error(error, journal)
    _exit(journal)


def _exit(journal: Journal) -> NoReturn:
    journal.save()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # unloading vLLM takes seconds
