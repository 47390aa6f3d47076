"""Notes what a test raised, so that `compare` does not depend on how pytest printed it."""

from __future__ import annotations

import traceback
from collections.abc import Generator, Iterator

import pytest

from pytest_vllm_guard.core.findings import message_of, shorten_paths, without_numbers
from pytest_vllm_guard.core.text import fit_to_show
from pytest_vllm_guard.isolation.attachments import Attachment
from pytest_vllm_guard.report.failures import DIFFERS_BY_RUN

RAISED = Attachment("guard_raised", list[str])

_MOST_ERRORS = 20
_LONGEST = 1000


class RaisedErrors:
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo and (report.failed or hasattr(report, "wasxfail")):
            first, *others = with_causes(call.excinfo.value)
            frames = traceback.extract_tb(first.__traceback__)
            lines = [frame.line or "" for frame in frames if frame.filename == str(item.path)]
            texts = [_text_of(first), *map(without_numbers, map(_text_of, others))]
            RAISED.put(report, [*texts, fit_to_show("".join(lines[-1:]))])
        return report


def with_causes(error: BaseException) -> Iterator[BaseException]:
    errors = [error]
    for each in errors:
        yield each
        cause = each.__cause__ or (None if each.__suppress_context__ else each.__context__)
        members = each.exceptions if type(each).__name__.endswith("ExceptionGroup") else ()  # type: ignore[attr-defined]
        errors += [*members, *([] if cause is None else [cause])][: _MOST_ERRORS - len(errors)]


def _text_of(error: BaseException) -> str:
    """Numbers count only in the message's first line, as the rest is often a dump of values."""
    try:
        line = str(error).partition("\n")[0]
        whole = message_of(error)
    except Exception:  # a test's own __str__ may raise
        return type(error).__name__
    head = len(" ".join(f"{type(error).__name__}: {line}".split()))
    text = whole[:head] + without_numbers(whole[head : head + _LONGEST])
    return DIFFERS_BY_RUN.sub("N", shorten_paths(fit_to_show(text)))[:_LONGEST]
