"""Tells when a foreign test failed for want of something that this machine does not have."""

from __future__ import annotations

import os
import re

import pytest

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.findings import STILL_COMPILING, Finding, message_of
from pytest_vllm_guard.plugin.raised import with_causes
from pytest_vllm_guard.simulator.torch import dependence

_WORKS_FOR_THE_GPU = re.compile(r"executor\.so|libtorch_cpu|libtriton|simulator/")


def what_cut_it_short(finding: Finding) -> str | None:
    """Here a GPU's memory is the host's, and its work takes far longer."""
    if finding.ran_out_of_memory:
        return "this machine has too little RAM for its tensors"
    if finding.code == STILL_COMPILING:
        return finding.summary
    if finding.kind == "hang" and _WORKS_FOR_THE_GPU.search(f"{finding.library} {finding.where}"):
        return "its time was up while the simulated GPU still worked; --timeout raises that limit"
    return None


def what_was_lacking(error: BaseException) -> str | None:
    if not isinstance(error, Exception | pytest.fail.Exception):
        return None
    if reason := dependence.reason_for(error):
        return reason
    of_the_hub = seams.table()["simulator.hub_errors"].names
    if any(type(each).__name__ in of_the_hub for each in with_causes(error)):
        return "it needs a model that the model hub did not give"
    found = seams.pattern("simulator.no_model").search(message_of(error))
    if found and os.environ.get("HF_HUB_OFFLINE"):
        return f"it needs {found[1]} from the model hub, and HF_HUB_OFFLINE is set"
    return None
