"""The run record that --guard-json writes. docs/run-record.md describes its format."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pytest_vllm_guard.datatypes.results import Evidence, Finding

FORMAT_VERSION = 1

Outcome = Literal["passed", "failed", "error", "xfailed", "not_checked"]


@dataclass
class Result:
    id: str
    outcome: Outcome
    seconds: float = 0.0
    gpu: str | None = None
    evidence: Evidence | None = None
    case: dict[str, Any] | None = None
    size: int = 0
    reason: str | None = None
    finding: Finding | None = None
    detail: str | None = None
    known_bug: str | None = None
    properties: dict[str, Any] = field(default_factory=dict)


@dataclass
class BugStatus:
    status: Literal["present", "fixed"]
    title: str
    links: list[str]
    advice: str | None


@dataclass
class RunRecord:
    tool_version: str
    started: str
    arguments: list[str]
    tier: str
    stack: dict[str, str]
    complete: bool = False
    exit_status: int | None = None
    gpus: dict[str, dict[str, Any]] = field(default_factory=dict)
    known_bugs: dict[str, BugStatus] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    leaks: list[dict[str, Any]] = field(default_factory=list)

    def write(self, path: Path) -> None:
        """Replaces the file in one step, so that a reader never sees half a record."""
        draft = path.with_name(f".{path.name}.partial")
        fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        draft.write_text(json.dumps(fields, default=str) + "\n", encoding="utf-8")
        draft.replace(path)
