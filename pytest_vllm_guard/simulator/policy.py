"""Fits the simulated GPU to a command that knows nothing of it: `vllm-guard simulate`."""

import os

COMMAND_VARIABLE = "GUARD_SIMULATED_COMMAND"  # as in cuda/native/profile.h


def is_simulating_a_command() -> bool:
    return COMMAND_VARIABLE in os.environ
