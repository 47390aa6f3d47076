"""Finds out what a release offers, and raises a harness error when we cannot tell."""

from __future__ import annotations

import contextlib
import inspect
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.core.suites import PACKAGE

_DECORATOR_FRAME = re.compile(r"(decorate_context|inner|wrapper)$")


def unrecognised(what: str) -> HarnessError:
    return HarnessError(f"pytest-vllm-guard does not recognise this release's API: {what}")


@contextlib.contextmanager
def recognising() -> Iterator[None]:
    """Turns a bad name or signature in our own code into a harness error, not a regression."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = next(f for f in reversed(frames) if not _DECORATOR_FRAME.search(f.name))
        if Path(last.filename).is_relative_to(PACKAGE):
            raise unrecognised(str(error)) from error
        raise


def accepts(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def call_with_known(function: Callable[..., Any], /, *optional: str, **offered: Any) -> Any:
    """Leaves out those of the `optional` arguments that this release does not take.

    It must take the others, or a renamed option would leave a case to run on its default.
    """
    unknown = offered.keys() - inspect.signature(function).parameters.keys()
    if lacked := sorted(unknown.difference(optional)):
        raise unrecognised(f"{function.__qualname__} does not take {', '.join(lacked)}")
    return function(**{name: value for name, value in offered.items() if name not in unknown})
