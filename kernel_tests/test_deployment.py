"""Tests the attention that the command line in --guard-deployment would run."""

import pytest

from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked

from . import SUITE_MARKS, deployment_sweeps

pytestmark = SUITE_MARKS


def test_the_command_line_starts(guard_deployment):
    """The command line starts, as far as `vllm-guard check` can tell."""

    def listed(outcome):
        return "; ".join(f"{each.subject}: {each.text}" for each in guard_deployment.those(outcome))

    if problems := listed("failed"):
        raise CheckFailed("command line", problems)
    if gaps := listed("not_checked"):
        raise NotChecked(gaps)


@pytest.mark.guard_cases(cases=deployment_sweeps.steps)
def test_its_attention(case, check_attention):
    """Runs steps up to the deployment's limits, through vLLM and on FlashInfer's FA2 kernels."""
    check_attention(case)
