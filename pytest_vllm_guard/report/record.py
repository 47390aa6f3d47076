"""Defines the run record that --guard-json writes. docs/run-record.md describes its format."""

from __future__ import annotations

import gc
import importlib.metadata
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.evidence import KINDS
from pytest_vllm_guard.core.files import MIB, read_text
from pytest_vllm_guard.core.findings import Finding, Leak
from pytest_vllm_guard.core.installed import versions
from pytest_vllm_guard.core.outputs import RECORD, Output, is_stream
from pytest_vllm_guard.core.secrets import hide_secrets
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.engine.manifest import Miniature, Rehearsal
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM, GpuTarget
from pytest_vllm_guard.known_bugs.bug import KnownBug, Versions, is_rehearsal
from pytest_vllm_guard.live.measurement import Measurement
from pytest_vllm_guard.report.way_round import WayRound

FORMAT_VERSION = 1
CHECK_PREFIX = "check::"
REHEARSAL_PREFIX = "rehearsal::"
MEASURE_PREFIX = "measure::"
WHOLE_REHEARSAL = f"{REHEARSAL_PREFIX}the whole"
MINIATURE = f"{REHEARSAL_PREFIX}the miniature"
REQUESTS = "requests"
BOTH_MINIATURES = f"{REHEARSAL_PREFIX}both miniatures"
"""Only a comparison has this result."""

_MOST_BYTES = 512 * MIB
_MOST_LEVELS = 200

Outcome = Literal["passed", "failed", "error", "xfailed", "not_checked"]


@dataclass
class Result:
    id: str
    outcome: Outcome
    seconds: float = 0.0
    gpu: str | None = None
    evidence: str | None = None
    case: dict[str, Any] | None = None
    size: int = 0
    reason: str | None = None
    finding: Finding | None = None
    detail: str | None = None
    known_bug: str | None = None
    properties: dict[str, Any] = field(default_factory=dict)
    family: str | None = None
    rerun: str | None = None
    of_deployment: bool = False
    ran_on: str | None = None
    checks: list[str] | None = None
    """This is None if the record does not say, as in records of the first release."""
    later_failures: list[str] = field(default_factory=list)
    """These are the causes of further failures, as in a subtest or in the teardown."""
    raised: list[str] = field(default_factory=list)
    """This has the exception, each of its causes or members, and last the test's failing line."""
    rehearsal: Rehearsal | None = None
    """This is a test's own rehearsal. That of the user's deployment is kept with the deployment."""
    miniature: Miniature | None = None

    @property
    def is_of_check(self) -> bool:
        return self.id.startswith(CHECK_PREFIX)

    @property
    def is_of_rehearsal(self) -> bool:
        return self.id.startswith(REHEARSAL_PREFIX) or is_rehearsal(self.case or {})

    @property
    def is_of_a_request(self) -> bool:
        return self.id.startswith(
            (f"{REHEARSAL_PREFIX}{REQUESTS}[", f"{MEASURE_PREFIX}{REQUESTS}[")
        )

    @property
    def is_of_an_engine(self) -> bool:
        return (
            "driver" in (self.case or {})
            or self.is_of_rehearsal
            or self.gpu == CPU_PLATFORM.gpu_class
        )

    @property
    def is_harness_error(self) -> bool:
        return self.finding is not None and self.finding.kind == "harness"

    @property
    def is_checked(self) -> bool:
        return self.outcome != "not_checked" and not self.is_harness_error

    @property
    def has_numbers(self) -> bool:
        kind = KINDS.get(self.evidence or "")
        return self.is_checked and kind is not None and kind.has_numbers

    @property
    def is_failing(self) -> bool:
        return self.is_checked and self.outcome != "passed"


@dataclass
class BugStatus:
    status: Literal["present", "fixed"]
    title: str
    links: list[str]
    advice: str | None
    has_later_fix: bool = False

    @classmethod
    def present(cls, bug: KnownBug, stack: Versions) -> BugStatus:
        has_later_fix = bool(bug.fixed_in) and not bug.is_fixed_in(stack)
        return cls("present", bug.title, bug.links, bug.advice(stack), has_later_fix)


class Gpu(TypedDict):
    gpu_class: str
    name: str
    capability: tuple[int, int]
    memory_mib: int
    simulated: bool
    count: int


@dataclass
class RunRecord:
    tool_version: str
    started: str
    arguments: list[str]
    tier: str
    stack: dict[str, str]
    complete: bool = False
    exit_status: int | None = None
    gpus: dict[str, Gpu] = field(default_factory=dict)
    known_bugs: dict[str, BugStatus] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    leaks: list[Leak] = field(default_factory=list)
    selected: int | None = None
    deployments: dict[str, Deployment] = field(default_factory=dict)
    metrics: list[str] = field(default_factory=list)
    min_checked: int | None = None
    uncollected: dict[str, str] = field(default_factory=dict)
    """This gives the error of each file whose tests could not be collected."""
    suites_selected: int | None = None
    """Where suites followed `check`, this many of the selected tests are theirs."""
    options: dict[str, str] | None = None
    """These are pytest's options that can change a result. A resumed run must have the same."""
    measurement: Measurement | None = None
    keywords: str | None = None
    """This is the user's -k, which may have left out part of a sweep."""
    inputs: dict[str, str] | None = None
    """These are fingerprints of the code, files and variables that a resumed run must share."""
    way_round: WayRound | None = None
    ran_only_the_reached: bool = False

    @classmethod
    def begin(
        cls, arguments: Iterable[str], tier: str, started: datetime | None = None
    ) -> RunRecord:
        return cls(
            tool_version=importlib.metadata.version("pytest-vllm-guard"),
            started=(started or datetime.now(timezone.utc)).isoformat(timespec="seconds"),
            arguments=hide_secrets(list(arguments)),
            tier=tier,
            stack=versions(),
        )

    @property
    def has_rehearsal(self) -> bool:
        """Whether the user's deployment was rehearsed, or found impossible to rehearse."""
        return any(each.is_rehearsed for each in self.deployments.values()) or bool(
            self.deployments and any(each.id == WHOLE_REHEARSAL for each in self.results)
        )

    @property
    def deployment(self) -> Deployment | None:
        """Of the deployments on several GPU classes, this is the first that was rehearsed."""
        return max(self.deployments.values(), key=lambda d: d.is_rehearsed, default=None)

    @property
    def kv_tokens(self) -> int | None:
        rehearsal = self.deployment.rehearsal if self.deployment else None
        return rehearsal.kv_tokens if rehearsal else None

    def add_gpu(self, gpu: GpuTarget) -> None:
        self.gpus[gpu.gpu_class] = cast(Gpu, {key: vars(gpu)[key] for key in Gpu.__annotations__})

    def write(self, path: Path, encoded: Iterable[str] | None = None) -> None:
        """`encoded` has the JSON of each result, for a caller that writes them many times."""
        if self.exit_status is None and is_stream(path):
            return  # a checkpoint could not be replaced there
        head = {name: value for name, value in vars(self).items() if name != "results"}
        opening = as_json({"format_version": FORMAT_VERSION, **head}).removesuffix("}")
        results = ",\n".join(map(as_json, self.results) if encoded is None else encoded)
        Output(path, RECORD).write(f'{opening}, "results": [\n{results}]}}\n')

    @classmethod
    def read(cls, path: Path) -> RunRecord:
        import msgspec

        from pytest_vllm_guard.report.migration import migrate

        remedy = "give a record that a command wrote with --json, or pytest with --guard-json"
        try:
            fields = json.loads(read_text(path, _MOST_BYTES))
            _refuse_deep_nesting(fields)
        except RecursionError:
            raise SetupError(f"{path} has more than {_MOST_LEVELS} levels; {remedy}") from None
        except ValueError as error:
            raise SetupError(f"{path} is damaged, or is not JSON ({error}); {remedy}") from None
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if type(version) is not int:
            raise SetupError(f"{path} is no run record, as it has no format_version; {remedy}")
        if version > FORMAT_VERSION:
            raise SetupError(
                f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}; "
                "upgrade pytest-vllm-guard"
            )
        try:
            return migrate(msgspec.convert(fields, cls))
        except (msgspec.ValidationError, UnicodeError) as error:
            raise SetupError(f"{path} is damaged ({error}); {remedy}") from None


def as_json(value: object) -> str:
    """Writes strict JSON, which has no NaN or infinity."""
    return json.dumps(_plain(value, _MOST_LEVELS // 2), ensure_ascii=False, allow_nan=False)


def _plain(value: Any, levels: int) -> object:
    """Turns what JSON cannot hold into text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if not levels:
        return "..."
    if is_dataclass(value) and hasattr(value, "__dict__"):
        value = vars(value)
    if isinstance(value, dict):
        return {str(name): _plain(each, levels - 1) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, levels - 1) for each in value]
    return str(value)


def _refuse_deep_nesting(value: object) -> None:
    level = [value]
    for _ in range(_MOST_LEVELS):
        level = gc.get_referents(*level)  # their members, several times as fast as a loop here
    if any(isinstance(each, dict | list) for each in level):
        raise RecursionError


def merge(records: Sequence[RunRecord]) -> RunRecord:
    """Merges the record of `check` and those of the suites that followed it on one stack."""
    merged = replace(records[0], results=[], gpus={}, known_bugs={}, deployments={}, leaks=[])
    merged.complete = all(each.complete for each in records)
    merged.exit_status = max(each.exit_status or 0 for each in records)
    merged.selected = sum(each.selected or 0 for each in records)
    if merged.complete and len(records) > 1:
        merged.suites_selected = sum(each.selected or 0 for each in records[1:])
    merged.ran_only_the_reached = any(each.ran_only_the_reached for each in records)
    merged.uncollected = {name: why for each in records for name, why in each.uncollected.items()}
    merged.metrics = sorted({name for each in records for name in each.metrics})
    for record in records:
        merged.results += record.results
        merged.leaks += record.leaks
        merged.gpus |= record.gpus
        merged.measurement = merged.measurement or record.measurement
        merged.deployments = record.deployments | merged.deployments
        for name, bug in record.known_bugs.items():
            if bug.status == "present" or name not in merged.known_bugs:
                merged.known_bugs[name] = bug
    return merged
