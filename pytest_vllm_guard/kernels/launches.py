"""Audits the launches of a call whose library plans nothing that we could read."""

from __future__ import annotations

import re

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.simulator.cuda.log import DeviceLog, Launch


def require_launches(log: DeviceLog, pattern: str, least: int, purpose: str) -> list[Launch]:
    found = [each for each in log.launches if re.search(pattern, each.kernel)]
    if len(found) < least:
        raise CheckFailed(
            "launch audit",
            f"{purpose} got {len(found)} launches, not {least}",
            "too_few",
            kernel=pattern,
        )
    return found
