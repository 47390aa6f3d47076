"""Typed values that travel with a pytest report, from a test's process to the one that prints."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

import pytest

from pytest_vllm_guard.core.findings import Finding, Leak

T = TypeVar("T")


@dataclass(frozen=True)
class Attachment(Generic[T]):
    """The report holds the value as plain data, because that is all that xdist can send."""

    attribute: str
    kind: type[T]

    def put(self, report: pytest.TestReport, value: T | None) -> None:
        import msgspec  # here, so that a run which does not use this plugin never waits for it

        vars(report)[self.attribute] = msgspec.to_builtins(value, enc_hook=str)

    def get(self, report: pytest.TestReport) -> T | None:
        if (data := vars(report).get(self.attribute)) is None:
            return None
        import msgspec

        return msgspec.convert(data, self.kind)


FINDING = Attachment("guard_finding", Finding)
LEAKS = Attachment("guard_leaks", list[Leak])
