"""Tells when a foreign test failed for want of something that this machine does not have."""

from __future__ import annotations

import os
import re

from pytest_vllm_guard.core.findings import message_of
from pytest_vllm_guard.plugin.raised import with_causes
from pytest_vllm_guard.simulator.cuda import log

_HUBS_ERRORS = {"GatedRepoError", "LocalEntryNotFoundError", "OfflineModeIsEnabled"}
# vLLM says this of any model that it cannot get, and pydantic then drops the cause.
_NO_MODEL = re.compile(r"Invalid repository ID or local directory specified: '([^']+)'")


def what_was_lacking(error: BaseException) -> str | None:
    if not isinstance(error, Exception):
        return None
    if log.take_timings():
        return "it failed after it had timed the GPU, and nothing takes time on a simulated one"
    if any(type(each).__name__ in _HUBS_ERRORS for each in with_causes(error)):
        return "it needs a model that the model hub did not give"
    if os.environ.get("HF_HUB_OFFLINE") and (found := _NO_MODEL.search(message_of(error))):
        return f"it needs {found[1]} from the model hub, and HF_HUB_OFFLINE is set"
    return None
