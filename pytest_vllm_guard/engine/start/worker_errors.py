"""Brings the first error of any of vLLM's own processes to the one that started them.

A worker logs its error, and the engine then raises a sentence that names no cause.
"""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import tempfile
from pathlib import Path
from types import ModuleType

import msgspec

from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.core.secrets import hide_in_text
from pytest_vllm_guard.engine.start.errors import Explained, explain
from pytest_vllm_guard.fence.inside import on_import_everywhere
from pytest_vllm_guard.hardware.gpus import SIMULATED_CLASS_VARIABLE


def listen_in_every_worker() -> None:
    on_import_everywhere("start.workers_log", _listen)


def first() -> Explained | None:
    """The others then fail only because this one has gone."""
    with contextlib.suppress(FileNotFoundError):
        return Explained(*msgspec.json.decode(_place().read_bytes(), type=tuple[Finding, str]))
    return None


def _listen(executor: ModuleType) -> None:
    logger = logging.getLogger(executor.__name__)
    logger.setLevel(min(logger.getEffectiveLevel(), logging.ERROR))
    logger.addFilter(_keep)


def _keep(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if error and "Worker" in str(record.processName):
        keep(error)
    return True


def keep(error: BaseException) -> None:
    explained = explain(error, is_simulated=SIMULATED_CLASS_VARIABLE in os.environ)
    finding = explained.finding.rewritten(hide_in_text)
    detail = f"In {multiprocessing.current_process().name}:\n{explained.detail}"
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(buffering=0) as draft:
        draft.write(msgspec.json.encode((finding, hide_in_text(detail))))
        os.link(draft.name, _place())


def _place() -> Path:
    """Every process behind one fence has the same temporary folder."""
    return Path(tempfile.gettempdir(), "worker-error.json")
