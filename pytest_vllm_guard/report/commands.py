"""Writes the commands that a report offers for running something again."""

from __future__ import annotations

import shlex
import sys

from pytest_vllm_guard.core.secrets import hide_secrets
from pytest_vllm_guard.simulator.environment import variables_outside


def in_this_python(words: list[str]) -> str:
    """Returns the shell command that runs a module, with its arguments, in this Python."""
    search_path = variables_outside().get("PYTHONPATH")
    prefix = f"PYTHONPATH={shlex.quote(search_path)} " if search_path else ""
    return prefix + shlex.join([sys.executable, "-m", *hide_secrets(words)])
