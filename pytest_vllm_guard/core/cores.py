"""Divides the machine's cores among xdist's workers."""

from __future__ import annotations

import os


def share_of_cores() -> int:
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    return max(1, len(os.sched_getaffinity(0)) // workers)
