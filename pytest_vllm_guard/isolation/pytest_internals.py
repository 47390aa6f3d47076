"""Every use of a private part of pytest, so that a new pytest needs changes in this file alone."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import pytest
from _pytest import junitxml
from _pytest._code import code
from _pytest.skipping import evaluate_xfail_marks

from pytest_vllm_guard import seams


def fixture_module(node: pytest.Item, name: str) -> str | None:
    """Names the module that defines this test's fixture `name`, if the test uses one."""
    info = getattr(node, "_fixtureinfo", None)
    definitions = info.name2fixturedefs.get(name) if info else None
    return definitions[-1].func.__module__ if definitions else None


def parametrize_in_front(
    metafunc: pytest.Metafunc,
    names: Sequence[str],
    values_for: Callable[[Sequence[pytest.Mark]], Sequence[Any]],
) -> None:
    """Call it last, when each call's own marks are known. Ids and order are as if it came first."""
    if not metafunc._calls:
        metafunc.parametrize(names, values_for(()))
        return
    calls = []
    for call in list(metafunc._calls):
        seams.replace("isolation.calls", [call], on=metafunc)
        metafunc.parametrize(names, values_for(call.marks))
        for each in metafunc._calls:
            *others, own = each._idlist
            calls.append(dataclasses.replace(each, _idlist=[own, *others]))
    calls.sort(key=lambda each: each.indices[names[0]])
    seams.replace("isolation.calls", calls, on=metafunc)


def has_live_fixtures(session: pytest.Session) -> bool:
    return bool(session._setupstate.stack)


def tear_down_fixtures(session: pytest.Session, next_test: pytest.Item | None) -> None:
    """Tears down all fixtures but those that the next test shares."""
    session._setupstate.teardown_exact(next_test)


def parse_options(config: pytest.Config, arguments: list[str]) -> dict[str, Any]:
    return vars(config._parser.parse_known_args(arguments))


def unconfigure(config: pytest.Config) -> None:
    config._ensure_unconfigure()


def base_temp(config: pytest.Config) -> Path | None:
    factory = getattr(config, "_tmp_path_factory", None)
    return factory.getbasetemp() if factory else None


def share_base_temp(config: pytest.Config, folder: str) -> None:
    """Sets the folder directly, because the --basetemp option would empty it first."""
    if factory := getattr(config, "_tmp_path_factory", None):
        seams.replace("isolation.base_temp", Path(folder), on=factory)


def redirect_terminal(config: pytest.Config, file: TextIO) -> None:
    if reporter := config.pluginmanager.get_plugin("terminalreporter"):
        seams.replace("isolation.terminal", file, on=reporter._tw)


def writes_junit(config: pytest.Config) -> bool:
    return junitxml.xml_key in config.stash


def stand_in_for_junit(config: pytest.Config, add: Callable[[str, str, object], None]) -> None:
    """Puts a writer where fixtures and plugins look for JUnit's. It gets no hooks, so no file.

    `add` is given `suite` for a property or `test` for an attribute, then the name and the value.
    """

    class Writer(junitxml.LogXML):
        def add_global_property(self, name: str, value: object) -> None:
            __tracebackhide__ = True
            super().add_global_property(name, value)  # it checks the name
            add("suite", name, value)

        def node_reporter(self, report: Any) -> Any:
            reporter = super().node_reporter(report)
            seams.replace("isolation.junit_attribute", partial(add, "test"), on=reporter)
            return reporter

    config.stash[junitxml.xml_key] = Writer(os.devnull, None, family=config.getini("junit_family"))


def add_junit_property(config: pytest.Config, name: str, value: str) -> None:
    config.stash[junitxml.xml_key].add_global_property(name, value)


def add_junit_attribute(item: pytest.Item, name: str, value: str) -> None:
    item.config.stash[junitxml.xml_key].node_reporter(item.nodeid).add_attribute(name, value)


def capture_into(
    config: pytest.Config, stream: str, file: int, terminal: int, take_text: Callable[[], str]
) -> None:
    """Gives pytest's capture of `out` or `err` other descriptors. Under -s there is no capture."""
    manager = config.pluginmanager.get_plugin("capturemanager")
    capture: Any = getattr(getattr(manager, "_global_capturing", None), stream, None)
    if hasattr(capture, "targetfd_save"):  # pytest restores it whenever it stops capturing
        os.dup2(terminal, capture.targetfd_save, inheritable=False)
        os.dup2(file, capture.tmpfile.fileno(), inheritable=False)
        seams.replace("isolation.capture", take_text, on=capture)


def unconditional_xfail(item: pytest.Item) -> str | None:
    """Returns the reason of an xfail marker that applies to this test and has no `raises`."""
    try:
        xfail = evaluate_xfail_marks(item)
    except pytest.fail.Exception:  # a bad condition, which pytest is about to report
        return None
    return xfail.reason if xfail and xfail.raises is None else None


def skip_at_the_test(reason: str) -> BaseException:
    """Makes a skip that pytest locates at the test, and not at the line that raises it."""
    return pytest.skip.Exception(reason, _use_item_location=True)


def failure_text(item: pytest.Item, lines: list[str], summary: str) -> Any:
    """Builds a `longrepr`. `summary` goes into pytest's short summary and JUnit's message."""
    path, line, _ = item.location
    return code.ReprExceptionInfo(
        reprtraceback=code.ReprTraceback([code.ReprEntryNative(lines)], None, "native"),
        reprcrash=code.ReprFileLocation(path, (line or 0) + 1, summary),
    )


def prepend_to_failure(report: pytest.TestReport, text: str) -> None:
    longrepr: Any = report.longrepr
    entry = code.ReprEntryNative([text])
    if isinstance(longrepr, code.ExceptionChainRepr):
        first = (code.ReprTraceback([entry], None, "native"), None, None)
        longrepr.chain = [first, *longrepr.chain]
    elif isinstance(longrepr, code.ReprExceptionInfo):
        longrepr.reprtraceback.reprentries = [entry, *longrepr.reprtraceback.reprentries]
    else:
        report.longrepr = f"{text}{longrepr}"


def append_to_failure(report: pytest.TestReport, title: str, text: str) -> None:
    longrepr: Any = report.longrepr
    if hasattr(longrepr, "addsection"):
        longrepr.addsection(title, text)
    else:
        report.longrepr = f"{longrepr}\n\n{text}"


def rewrite_failure(report: pytest.TestReport, change: Callable[[str], str]) -> None:
    text = change(report.longreprtext)
    if crash := getattr(report.longrepr, "reprcrash", None):
        crash.message = change(crash.message)
        entries = code.ReprTraceback([code.ReprEntryNative([text, "\n"])], None, "native")
        report.longrepr = code.ReprExceptionInfo(reprtraceback=entries, reprcrash=crash)
    else:
        report.longrepr = text


def prepend_to_summary(report: pytest.TestReport, text: str) -> None:
    if crash := getattr(report.longrepr, "reprcrash", None):
        crash.message = f"{text}{crash.message}"
