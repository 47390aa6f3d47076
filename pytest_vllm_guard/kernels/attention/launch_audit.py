"""Checks that what was launched on a simulated GPU is what was planned."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.kernels.attention.plans import (
    PersistentSchedule,
    Plan,
    Schedule,
    TiledSchedule,
)
from pytest_vllm_guard.seams.kernel_roles import role_of
from pytest_vllm_guard.simulator.cuda.log import DeviceLog, Launch


def audit_launches(case: AttentionCase, plans: Sequence[Plan], log: DeviceLog) -> None:
    # The merge kernel loops over its work, so its occupancy only sizes its grid.
    if any("merges chunks" not in role_of(kernel).traits for kernel in log.estimated_occupancy):
        raise NotChecked("the plan depends on the registers of a kernel that was not compiled here")
    remaining = list(log.launches)
    for plan in plans:
        schedule = plan.schedule
        if isinstance(schedule, TiledSchedule) and schedule.blocks == 0:
            continue
        while remaining and not re.search(schedule.kernel, remaining[0].kernel):
            _allow_helper(remaining.pop(0))
        if not remaining:
            raise _fault(
                f"{schedule.kernel} was planned and not launched", "missing", kernel=schedule.kernel
            )
        _audit_grid(case, schedule, remaining.pop(0))
        splits = isinstance(schedule, TiledSchedule) and schedule.scratch is not None
        if splits and not (remaining and "merges chunks" in remaining[0].role.traits):
            raise _fault(
                "the keys were split into chunks whose results are never merged", "chunks_unmerged"
            )
    for launch in remaining:
        _allow_helper(launch)
    if is_cascade(case, plans) and not any(
        "merges levels" in each.role.traits for each in remaining
    ):
        raise _fault("the levels of a cascade are never merged", "levels_unmerged")


def is_cascade(case: AttentionCase, plans: Sequence[Plan]) -> bool:
    """Each level of a cascade takes all the queries."""
    return sum(sum(plan.wanted.query_lens) for plan in plans) > sum(case.query_lens)


def _fault(message: str, code: str, **values: object) -> CheckFailed:
    return CheckFailed("launch audit", message, code, **values)


def _allow_helper(launch: Launch) -> None:
    if "helps" not in launch.role.traits:
        raise HarnessError(f"the launch audit did not expect the kernel {launch.kernel[:160]}")


def _audit_grid(case: AttentionCase, schedule: Schedule, launch: Launch) -> None:
    if isinstance(schedule, PersistentSchedule):
        heads = case.query_heads if schedule.same_for_all_heads else 1
        planned = (len(schedule.work_indptr) - 1, heads, 1)
        if launch.grid != planned:
            raise _fault(f"launched a grid of {launch.grid}, planned {planned}", "grid")
        return
    if schedule.heads_axis is not None and launch.grid[schedule.heads_axis] != case.kv_heads:
        launched = launch.grid[schedule.heads_axis]
        message = f"launched with {launched} KV heads, planned {case.kv_heads}"
        raise _fault(message, "kv_heads", launched=launched, planned=case.kv_heads)
    if isinstance(schedule, TiledSchedule) and launch.grid[0] != schedule.blocks:
        raise _fault(
            f"launched {launch.grid[0]} blocks a head, planned {schedule.blocks}", "blocks"
        )
