"""Brings the error of one of vLLM's own workers to the engine's process.

A worker logs its error, and the engine then raises a sentence that names no cause.
"""

from __future__ import annotations

import contextlib
import logging
import os
import tempfile
from pathlib import Path
from types import ModuleType

import msgspec

from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.core.secrets import hide_in_text
from pytest_vllm_guard.engine.start.errors import Explained, explain
from pytest_vllm_guard.fence.inside import on_import_everywhere


def listen_in_every_worker() -> None:
    on_import_everywhere("start.workers_log", _listen)


def first() -> Explained | None:
    """The other ranks then fail only because this one has gone."""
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
        explained = explain(error, is_simulated=False)
        finding = explained.finding.rewritten(hide_in_text)
        detail = f"In {record.processName}:\n{explained.detail}"
        with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(buffering=0) as draft:
            draft.write(msgspec.json.encode((finding, hide_in_text(detail))))
            os.link(draft.name, _place())
    return True


def _place() -> Path:
    """Every process behind one fence has the same temporary folder."""
    return Path(tempfile.gettempdir(), "worker-error.json")
