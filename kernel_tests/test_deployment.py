"""Tests the kernels that the command line in --guard-deployment would run."""

import pytest

from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked

from . import SUITE_MARKS, deployment_parts, deployment_sweeps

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


@pytest.mark.guard_cases(cases=deployment_parts.sampler)
def test_its_sampler(case, check_kernel):
    """Samples on its model runner, with its vocabulary and drafts, up to its most requests."""
    check_kernel(case)


@pytest.mark.guard_cases(cases=deployment_parts.experts)
def test_its_experts(case, check_kernel):
    """Runs the layer that vLLM builds for it, with its own widths and with narrow ones."""
    check_kernel(case)


@pytest.mark.guard_cases(cases=deployment_parts.drafter)
def test_its_drafter(case, check_kernel):
    """Sweeps those layers of a model that drafts which differ from the target's."""
    check_kernel(case)
