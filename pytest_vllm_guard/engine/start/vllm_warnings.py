"""Collects vLLM's warnings, without secrets and without those that a server would not print."""

from __future__ import annotations

import contextlib
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.findings import shorten_paths, without_numbers
from pytest_vllm_guard.core.text import fit_to_show

_MOST = 50
_LONGEST = 1000
# These come of how we drive vLLM, or of the machine that we run on.
_NOT_OF_THE_DEPLOYMENT = (
    *("start.raw_prompts", "start.no_eos", "start.our_scheduler", "start.threads", "start.ulimit"),
    *("start.wsl", "start.no_artifactory", "start.no_address", "start.unknown_variable"),
)


class Warnings:
    def __init__(self) -> None:
        self._found: dict[str, str] = {}

    @property
    def found(self) -> list[str]:
        return list(self._found.values())

    def add(self, text: str) -> None:
        """Of those that differ only in their numbers, the first is kept."""
        message = " ".join(shorten_paths(fit_to_show(text)).split())
        if len(message) > _LONGEST:  # its advice comes last
            message = f"{message[: _LONGEST // 2]} [...] {message[-_LONGEST // 2 :]}"
        is_noise = any(seams.pattern(row).match(message) for row in _NOT_OF_THE_DEPLOYMENT)
        if message and len(self._found) < _MOST and not is_noise:
            self._found.setdefault(without_numbers(message), message)

    def drop(self, row: str) -> None:
        """Forgets those that this row of the table of seams describes."""
        is_meant = seams.pattern(row).match
        self._found = {key: text for key, text in self._found.items() if not is_meant(text)}

    def listen(self) -> contextlib.ExitStack[Any]:
        """Hears what vLLM logs in this process, and what it says through `warnings.warn`.

        Use it in a `with` that ends before a model is compiled, as Dynamo cannot trace ours.
        """
        make_record, warn = logging.getLogRecordFactory(), warnings.warn

        # vLLM replaces its handlers whenever it configures its log.
        def hear_record(*arguments: Any, **options: Any) -> logging.LogRecord:
            record = make_record(*arguments, **options)
            if record.levelno == logging.WARNING and _is_vllms(record.name):
                try:
                    self.add(record.getMessage())
                except (TypeError, ValueError):  # logging forgives a bad format, so we must
                    self.add(str(record.msg))
            return record

        # Python's filters hide deprecations, and blame whichever module `stacklevel` points at.
        def hear_warning(
            message: Any, category: Any = None, stacklevel: int = 1, *a: Any, **k: Any
        ) -> None:
            if _is_vllms(sys._getframe(1).f_globals.get("__name__")):
                self.add(str(message))
            warn(message, category, stacklevel + 1, *a, **k)

        logging.setLogRecordFactory(hear_record)
        seams.around("start.log_level", _at_most_warning, on=logging.getLogger("vllm"))
        return seams.replace("start.warnings", hear_warning)


def _at_most_warning(set_level: Callable[[int | str], None], level: int | str) -> None:
    """A quiet VLLM_LOGGING_LEVEL would hide them. The handler stays as quiet as it was."""
    set_level(level)
    set_level(min(logging.getLogger("vllm").level, logging.WARNING))


def _is_vllms(module: object) -> bool:
    return str(module).partition(".")[0] == "vllm"
