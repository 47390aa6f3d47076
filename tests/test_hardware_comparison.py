"""ci/compare_with_hardware.py notices each kind of difference."""

import json
import subprocess
import sys

import pytest
from conftest import CHECKOUT

LAUNCH = ["BatchPrefillWithPagedKVCacheKernel", [4, 1, 8], [32, 4, 1], 1024]
RESULT = {
    "id": "a",
    "outcome": "passed",
    "known_bug": None,
    "finding": None,
    "properties": {"launches": [LAUNCH]},
}


@pytest.mark.parametrize(
    ("change", "status", "text"),
    [
        ({}, 0, "1 same launch"),
        ({"properties": {"launches": [[*LAUNCH[:3], 2048]]}}, 1, "a: another launch of Batch"),
        ({"properties": {}, "outcome": "failed"}, 1, "passed on hardware, failed simulated"),
    ],
)
def test_it(tmp_path, change, status, text):
    for name, result in (("real", RESULT), ("simulated", RESULT | change)):
        (tmp_path / name).write_text(json.dumps({"results": [result]}))
    command = [sys.executable, CHECKOUT / "ci/compare_with_hardware.py", "real", "simulated"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status
    assert text in done.stdout
