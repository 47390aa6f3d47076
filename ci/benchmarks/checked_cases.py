"""A pytest plugin for kernels.py, which keeps only the cases that an earlier run checked."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

RECORD_VARIABLE = "BENCHMARK_RECORD"


def pytest_collection_modifyitems(items: list[Any]) -> None:
    results = json.loads(Path(os.environ[RECORD_VARIABLE]).read_text())["results"]
    checked = {each["id"] for each in results if each["outcome"] != "not_checked"}
    items[:] = [item for item in items if item.nodeid in checked]
    assert len(items) == len(checked), "a case has been renamed or dropped"
