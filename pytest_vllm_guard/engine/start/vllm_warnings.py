"""Collects vLLM's warnings, without secrets and without those that a server would not print."""

from __future__ import annotations

import logging
import re
import sys
import warnings
from typing import Any

from pytest_vllm_guard.core.findings import shorten_paths, without_numbers
from pytest_vllm_guard.core.text import fit_to_show

_MOST = 50
_LONGEST = 400
# These come of how we drive vLLM, or of the machine that we run on.
_NOT_OF_THE_DEPLOYMENT = re.compile(
    "Passing raw prompts to InputProcessor|Using None for EOS token id"
    "|Reducing Torch parallelism|Found ulimit of|Using 'pin_memory=False' as WSL"
    "|Failed to connect to NVIDIA artifactory|Failed to get the IP address"
    # The check itself judges each variable.
    "|Unknown vLLM environment variable detected"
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
        message = message if len(message) <= _LONGEST else f"{message[: _LONGEST - 3]}..."
        if message and len(self._found) < _MOST and not _NOT_OF_THE_DEPLOYMENT.match(message):
            self._found.setdefault(without_numbers(message), message)

    def listen(self) -> None:
        """Hears what vLLM logs in this process, and what it says through `warnings.warn`."""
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
        warnings.warn = hear_warning
        _keep_warnings_enabled(logging.getLogger("vllm"))


def _keep_warnings_enabled(logger: logging.Logger) -> None:
    """A quiet VLLM_LOGGING_LEVEL would hide them. The handler stays as quiet as it was."""
    set_level = logger.setLevel

    def at_most_warning(level: int | str) -> None:
        set_level(level)
        set_level(min(logger.level, logging.WARNING))

    logger.setLevel = at_most_warning  # type: ignore[method-assign]


def _is_vllms(module: object) -> bool:
    return str(module).partition(".")[0] == "vllm"
