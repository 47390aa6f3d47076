"""Keeps the records of an upgrade's steps, so that the old stack need not run again."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_guard.core.cache import build_once, cache_root, is_whole, remove
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.outputs import RECORD, Output
from pytest_vllm_guard.report import green
from pytest_vllm_guard.report.failures import is_broken
from pytest_vllm_guard.report.record import Result, RunRecord

_FILE = "record.json"
_FIRST_RECORD = "{the record of the rehearsal}"


@dataclass(frozen=True)
class KeptRecord:
    key: str
    """This is a fingerprint of all that the record depends on."""
    path: Path
    """The step has its record here."""
    first_record: Path
    """The commands that rerun a test name this file, which each upgrade has in another place."""

    def keep(self) -> None:
        """A hang, or a fault of ours or of the machine, may not last, so such a step runs again."""
        with contextlib.suppress(SetupError, OSError):  # the next upgrade only takes longer
            remove(cache_root() / self._name)
            if _is_settled(RunRecord.read(self.path)):
                text = self.path.read_text("utf-8").replace(self._as_in_json, _FIRST_RECORD)
                build_once(self._name, lambda folder: _write(folder / _FILE, text))

    def restore(self) -> bool:
        folder = cache_root() / self._name
        if not is_whole(folder):
            return False
        text = (folder / _FILE).read_text("utf-8")
        _write(self.path, text.replace(_FIRST_RECORD, self._as_in_json))
        return True

    @property
    def _name(self) -> str:
        return f"results/{self.key}"

    @property
    def _as_in_json(self) -> str:
        return json.dumps(str(self.first_record), ensure_ascii=False)[1:-1]


def _write(path: Path, text: str) -> None:
    Output(path, RECORD).write(text)


def has_gaps_of_its_own(kept: RunRecord | None, fresh: RunRecord | None) -> bool:
    """A gap may have closed since, as by a download, unless the other stack has it now."""
    return not (kept and fresh and _gaps_in(kept) <= _gaps_in(fresh))


def _gaps_in(record: RunRecord) -> set[str]:
    gaps = {each.id for each in record.results if green.is_needed(each) and not each.is_checked}
    for found in record.deployments.values():
        for act in (found.rehearsal, found.miniature and found.miniature.run):
            gaps.update(act.gap_codes if act else ())
    return gaps


def _is_settled(record: RunRecord) -> bool:
    return not (any(green.gaps_in_the_run(record)) or any(map(_may_not_last, record.results)))


def _may_not_last(result: Result) -> bool:
    hangs = result.finding is not None and result.finding.kind == "hang"
    return result.is_harness_error or is_broken(result) or (hangs and not result.known_bug)
