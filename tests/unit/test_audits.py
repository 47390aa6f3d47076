"""Each audit accepts a right plan, and names each fault that is planted in it."""

from dataclasses import replace

import numpy as np
import pytest

from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.kernels.attention.launch_audit import audit_launches
from pytest_vllm_guard.kernels.attention.plan_audit import audit_plan
from pytest_vllm_guard.kernels.attention.plans import (
    NoSchedule,
    PersistentSchedule,
    Plan,
    Requests,
    Scratch,
    TiledSchedule,
)
from pytest_vllm_guard.simulator.cuda.log import DeviceLog, Launch

CASE = AttentionCase("paged_prefill", "fa2", (1, 9), (200, 20), query_heads=2, kv_heads=1)
WANTED = Requests(CASE.query_lens, CASE.kv_lens, (np.arange(13), np.array([13, 14])))

# Request 0 has one tile of two chunks; request 1 has 18 packed rows, so two tiles of one chunk.
SCRATCH = Scratch(
    chunk_size=128,
    output_indptr=np.array([0, 2, 11]),
    merge_indptr=np.array([0, *range(2, 12)]),
    values_offset=0,
    sums_offset=11 * 2 * 128 * 2,
    workspace_bytes=11 * 2 * (128 * 2 + 4),
)
TILES = [[0, 0, 0], [0, 0, 1], [1, 0, 0], [1, 1, 0]]
FA2 = TiledSchedule("Attend", 2, blocks=4, query_tile=16, tiles=np.array(TILES), scratch=SCRATCH)
FA3 = PersistentSchedule(
    "Attend",
    query_tile=128,
    same_for_all_heads=False,
    work_indptr=np.array([0, 3, 4]),
    tiles=np.array([[0, 0, 0], [0, 0, 1], [1, 0, 0], [1, 0, 1]]),
    query_lens=np.array([1, 1, 9, 9]),
    kv_lens=np.array([200, 200, 20, 20]),
)


def with_scratch(**changes):
    return replace(FA2, scratch=replace(SCRATCH, **changes))


@pytest.mark.parametrize("schedule", [FA2, FA3])
def test_right_plans_pass(schedule):
    audit_plan(CASE, Plan(WANTED, schedule, given=WANTED))


@pytest.mark.parametrize(
    ("schedule", "complaint"),
    [
        (replace(FA2, tiles=np.array(TILES[:3])), "3 blocks will run, for 4 tiles"),
        (replace(FA2, tiles=np.array([*TILES[:3], [1, 0, 0]])), "1 tiles never run"),
        (replace(FA2, tiles=np.array([*TILES[:3], [2, 0, 0]])), "outside the batch"),
        (replace(FA2, tiles=np.array([*TILES[:3], [1, 0, 1]])), "outside the batch"),
        (replace(FA2, tiles=np.array([*TILES[:3], [1, -1, 0]])), "outside the batch"),
        (replace(FA2, query_tile=0), "the query tile has 0 rows"),
        (with_scratch(chunk_size=0), "a KV chunk has 0 keys"),
        (with_scratch(output_indptr=np.array([0, 1, 10])), "o_indptr"),
        (with_scratch(merge_indptr=np.arange(11)), "merge_indptr"),
        (with_scratch(values_offset=16), "16 bytes into the sums"),
        (with_scratch(workspace_bytes=SCRATCH.workspace_bytes - 1), "1 bytes past the workspace"),
        (replace(FA3, same_for_all_heads=True), "4 blocks will run, for 2 tiles"),
        (replace(FA3, work_indptr=np.array([0, 5, 4])), "work_indptr"),
        (replace(FA3, query_lens=np.array([1, 1, 9, 1])), "number of queries"),
        (replace(FA3, kv_lens=np.array([200, 200, 20, 19])), "number of keys"),
    ],
)
def test_faults_in_a_schedule(schedule, complaint):
    with pytest.raises(CheckFailed, match=complaint):
        audit_plan(CASE, Plan(WANTED, schedule))


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        (Requests((1,), (200,)), "given 1 of 2 requests"),
        (replace(WANTED, query_lens=(9, 1)), "has 1 queries; the kernel is given 9"),
        (replace(WANTED, kv_lens=(200, 32)), "has 20 keys; the kernel is given 32"),
        (replace(WANTED, pages=(np.arange(13), np.array([14, 13]))), "wrong pages for request 1"),
    ],
)
def test_faults_in_a_page_table(given, complaint):
    with pytest.raises(CheckFailed, match=complaint):
        audit_plan(CASE, Plan(WANTED, NoSchedule("Attend"), given))


def launch(kernel, *grid):
    return Launch(kernel, "module.so", grid or (1, 1, 1), (32, 4, 1), 0)


ATTEND, MERGE = launch("Attend", 4, 1, 1), launch("MergeStates")


def test_right_launches_pass():
    log = DeviceLog(
        (launch("reshape_and_cache"), ATTEND, MERGE), estimated_occupancy=("MergeStates",)
    )
    audit_launches(CASE, [Plan(WANTED, FA2)], log)
    audit_launches(CASE, [Plan(WANTED, FA3)], DeviceLog((launch("Attend", 2, 1, 1),)))


@pytest.mark.parametrize(
    ("schedules", "log", "error", "complaint"),
    [
        ([FA2], DeviceLog(), CheckFailed, "planned and not launched"),
        ([FA2], DeviceLog((ATTEND,)), CheckFailed, "chunks whose results are never merged"),
        ([FA2], DeviceLog((launch("Attend", 4, 1, 16), MERGE)), CheckFailed, "16 KV heads"),
        ([FA2], DeviceLog((launch("Attend", 3, 1, 1), MERGE)), CheckFailed, "3 blocks"),
        ([FA3], DeviceLog((ATTEND,)), CheckFailed, r"planned \(2, 1, 1\)"),
        ([FA2, FA2], DeviceLog((ATTEND, MERGE) * 2), CheckFailed, "levels of a cascade"),
        ([FA2], DeviceLog((launch("Novel"),)), HarnessError, "did not expect the kernel Novel"),
        ([FA2], DeviceLog(estimated_occupancy=("Attend",)), NotChecked, "registers"),
    ],
)
def test_faults_in_launches(schedules, log, error, complaint):
    with pytest.raises(error, match=complaint):
        audit_launches(CASE, [Plan(WANTED, schedule) for schedule in schedules], log)
