"""Fits the simulated GPU to a command that knows nothing of it: `vllm-guard simulate`."""

import os

BUDGET_VARIABLE = "GUARD_SIMULATED_COMMAND_BUDGET"
"""It is set for such a command. Its value is a test's work, in billions of multiplications."""
SOURCE_VARIABLE = "GUARD_SIMULATED_COMMAND_SOURCE"


def is_simulating_a_command() -> bool:
    return BUDGET_VARIABLE in os.environ
