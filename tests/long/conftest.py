"""With SLICE set, as to a commit's hash, only a few tests run, and that text chooses them."""

import os
import random

import pytest

SLICE_SIZE = 4
# These need no tool or stack that CI lacks, and no test of theirs takes it more than two minutes.
SLICED = {
    "test_attention_inputs",
    "test_deployments",
    "test_flash_attention",
    "test_full_tier",
    "test_hub_headers",
    "test_measure_start",
    "test_production_files",
    "test_real_branch",
    "test_real_machines",
    "test_rehearsal_faults",
    "test_rehearsed_attention",
    "test_rehearsed_checkpoints",
    "test_rms_norm",
    "test_server_faults",
    "test_server_inputs",
    "test_sweeps_follow_rehearsals",
    "test_triage_advice",
    "test_upgrade",
    "test_what_is_lacking",
}


def pytest_collection_modifyitems(config, items):
    if not (seed := os.environ.get("SLICE")):
        return
    fitting = [item for item in items if item.path.stem in SLICED]
    if gone := SLICED - {item.path.stem for item in fitting}:
        raise pytest.UsageError(f"SLICE needs all of tests/long, and there is no {min(gone)}")
    random.Random(seed).shuffle(fitting)
    # A test of many parameters would crowd the others out.
    one_of_each = {(item.path, item.originalname): item for item in fitting}
    chosen = random.Random(seed).sample(sorted(one_of_each.values(), key=items.index), SLICE_SIZE)
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = chosen
