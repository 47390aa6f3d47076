"""A pytest plugin for prove_contracts.py, which picks a proof's cases and notes their contracts."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import json
import os
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from ci.maintain.smallest_cases import size_of
from pytest_vllm_guard.simulator.cuda import ledger

PINS_VARIABLE = "GUARD_PROOF_PINS"
CALLS_VARIABLE = "GUARD_PROOF_CALLS"
PROJECT_VARIABLE = "GUARD_PROOF_PROJECT"
_ALIASES = (
    *(f"vllm_flash_attn{inner}" for inner in ("", ".flash_attn_interface")),
    *(f"flash_attn{inner}" for inner in ("", ".cute", ".cute.interface", ".cute.testing")),
)
_MOST_CASES = 8
_MOST_OPTIONS = 3
"""A parameter with more values than this is taken for a size."""


class _Alias(ModuleType):
    """FlashAttention's tests import it by its own names, and some functions that vLLM left out."""

    def __getattr__(self, name: str) -> Any:
        inner = "".join(self.__name__.partition(".")[1:])
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(f"vllm.vllm_flash_attn{inner}"), name, None)


def pytest_configure() -> None:
    if os.environ[PROJECT_VARIABLE] == "flash-attention":
        sys.modules.update({name: _Alias(name) for name in _ALIASES})


@functools.cache
def _pins() -> dict[str, list[dict[str, str]]]:
    return dict(json.loads(os.environ[PINS_VARIABLE]))


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str) -> list[Any] | None:
    """A file's other functions may have many thousands of cases."""
    return None if f"{collector.nodeid}::{name}" in _pins() else []


@pytest.hookimpl(wrapper=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None]:
    yield
    every = _pins()[metafunc.definition.nodeid]
    picked = (call for pins in every for call in _sample(_pinned(metafunc._calls, pins)))
    metafunc._calls[:] = {call.id: call for call in picked}.values()


def _pinned(calls: list[Any], pins: dict[str, str]) -> list[Any]:
    """A pin keeps the cases that have its value. If none has, it replaces the test's first."""
    for name, text in pins.items():
        having = [call for call in calls if str(call.params[name]).replace(" ", "") == text]
        first, value = calls[0].params[name], int(text) if text.isdigit() else text
        calls = having or [
            dataclasses.replace(call, params=call.params | {name: value})
            for call in calls
            if call.params[name] == first
        ]
    return calls


def _sample(calls: list[Any]) -> Iterator[Any]:
    """Yields the smallest cases that have each value of each option, and then other sizes."""
    calls = sorted(calls, key=lambda call: size_of(list(call.params.values())))
    left = {
        index: {(name, repr(value)) for name, value in call.params.items()}
        for index, call in enumerate(calls)
    }
    unseen = set().union(*left.values())
    names = [name for name, _ in unseen]
    options = {each for each in unseen if names.count(each[0]) <= _MOST_OPTIONS}
    for _ in range(min(_MOST_CASES, len(calls))):
        new_options = options & unseen
        best = max(left, key=lambda i: (len(left[i] & new_options), bool(left[i] & unseen)))
        unseen -= left.pop(best)
        yield calls[best]


@pytest.fixture(autouse=True)
def _no_benchmark(monkeypatch: pytest.MonkeyPatch) -> None:
    """Some tests time their kernel after they have checked it, and divide by that time."""
    monkeypatch.setattr("triton.testing.do_bench", lambda *_, **__: 1.0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    before = ledger.tally()
    try:
        yield
    finally:
        called = [each.name for each in ledger.tally() - before if each.evidence == "contract"]
        with Path(os.environ[CALLS_VARIABLE]).open("a") as file:
            print(json.dumps([item.nodeid, called]), file=file)
