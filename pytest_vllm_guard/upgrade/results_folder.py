"""Keeps the folder of an upgrade: resumes a run, sets an earlier one aside, and loses nothing."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.files import cannot_write, writable
from pytest_vllm_guard.core.outputs import RECORD, Kind, Output
from pytest_vllm_guard.core.suites import SUITES
from pytest_vllm_guard.deployment import fingerprints
from pytest_vllm_guard.report.files import ReportFiles
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.upgrade.steps import LOG, say

TRIAL = "trial"
"""This step rehearses each changed command, in the search for a way round."""
BUG_REPORT_OPENING = "<!-- vllm-guard upgrade, a bug report."

_SIDES = ("old", "new")
_STEPS = ("check", "rehearsal", *SUITES, "measure", TRIAL)
_UNFINISHED = "unfinished"
_KEY = "vllm-guard upgrade"
_BARE_MARK = Kind("mark", rb"[0-9a-f]{16}\Z")  # as earlier releases wrote it
_MARK = Kind(
    "mark of an interrupted upgrade", rb'\{\s*"%s"|%s' % (_KEY.encode(), _BARE_MARK.opening)
)
_BARE_LOG = Kind("log", rb"")


@dataclass(frozen=True)
class ResultsFolder:
    path: Path

    @property
    def reports(self) -> ReportFiles:
        return ReportFiles(self.path / "report.html", self.path / "summary.md")

    @property
    def bug_report(self) -> Output:
        return Output(self.path / "bug-report.md", Kind("bug report", BUG_REPORT_OPENING.encode()))

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Locks the folder, and leaves nothing in it that would pass for this run's verdict."""
        try:
            with FileLock(writable(self.path / ".vllm-guard.lock"), timeout=0):
                self._refuse_other_files()
                if _MARK.is_of(self._mark.path):
                    for output in self._verdict():
                        output.remove_stale()
                else:
                    self._set_aside("an earlier run")
                yield
        except Timeout:
            raise SetupError(
                f"another upgrade is writing to {self.path}; wait, or choose --out"
            ) from None

    @contextlib.contextmanager
    def underway(
        self, inputs: Callable[[], Mapping[str, str]], restart: bool, is_done: Callable[[], bool]
    ) -> Iterator[None]:
        """Within this, the folder has no results but those of a run with the same inputs."""
        now = inputs()
        was = self._inputs()
        if was is not None and restart:
            for output in self._ours():
                output.remove_stale()
        elif was is not None and (changed := fingerprints.changes(was, now)):
            if was:
                say(f"Changed since the interrupted run: {', '.join(changed)}")
            self._set_aside("the interrupted run")
        if not restart and self._inputs() is None:
            self._bring_back(now)
        self._note(now)
        try:
            yield
        finally:
            self._note(fingerprints.with_downloads(now, inputs()))
        if is_done():
            self._mark.remove_stale()

    @property
    def _mark(self) -> Output:
        return Output(self.path / _UNFINISHED, _MARK)

    def _note(self, inputs: Mapping[str, str]) -> None:
        self._mark.write(json.dumps({_KEY: inputs}, indent=1))

    def _inputs(self) -> dict[str, str] | None:
        """Returns those of the interrupted run, if there is one. They may be unknown, and empty."""
        if not _MARK.is_of(self._mark.path):
            return None
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self._mark.path.read_text())[_KEY])
        return {}

    def _verdict(self) -> list[Output]:
        merged = (Output(self.path / f"{side}.json", RECORD) for side in _SIDES)
        return [*merged, *self.reports.outputs, self.bug_report]

    def _outputs(self) -> Iterator[Output]:
        """The mark is the last, so that it outlives all that it speaks for."""
        yield from self._verdict()
        for side, step in itertools.product(_SIDES, _STEPS):
            record = self.path / f"{side}-{step}.json"
            log = record.with_suffix(".log")
            yield Output(log, _BARE_LOG if self._is_of_an_earlier_release(record) else LOG)
            yield Output(record, RECORD)
        yield self._mark

    def _is_of_an_earlier_release(self, record: Path) -> bool:
        """Their logs have no heading, so such a log is known by what stands beside it."""
        is_theirs = (self.path / ".lock").exists()
        return is_theirs and (RECORD.is_of(record) or _BARE_MARK.is_of(self._mark.path))

    def _ours(self) -> list[Output]:
        return [each for each in self._outputs() if each.kind.is_of(each.path)]

    def _refuse_other_files(self) -> None:
        for output in self._outputs():
            writable(output.path)
            output.refuse_another_file()
        for path in (each.path for each in self._verdict() if RECORD.is_of(each.path)):
            if _command_of(path) == ["measure"]:
                raise SetupError(f"{path} is your measurement of a server; choose another --out")

    def _set_aside(self, whose: str) -> None:
        if files := self._ours():
            names = (self.path / f"earlier-{number}" for number in itertools.count(1))
            target = next(each for each in names if not (each.exists() or each.is_symlink()))
            _move(files, target)
            say(f"The results of {whose} are now in {target}")

    def _bring_back(self, inputs: Mapping[str, str]) -> None:
        """A mistyped command must not cost the hours of the run that it set aside."""
        for earlier in map(ResultsFolder, sorted(self.path.glob("earlier-*"))):
            if (was := earlier._inputs()) and not fingerprints.changes(was, inputs):
                _move(earlier._ours()[::-1], self.path)
                with contextlib.suppress(OSError):
                    earlier.path.rmdir()
                return


def _command_of(record: Path) -> list[str]:
    with contextlib.suppress(SetupError):
        return RunRecord.read(record).arguments[:1]
    return []


def _move(files: list[Output], folder: Path) -> None:
    try:
        folder.mkdir(exist_ok=True)
        for each in files:
            each.path.rename(folder / each.path.name)
    except OSError as error:
        raise cannot_write(folder, error) from error
