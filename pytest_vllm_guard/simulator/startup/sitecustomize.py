"""Runs as each descendant of a simulated process starts, and puts it on the same simulated GPU.

A Python that lacks this package has only the stand-in, which then reports torch's kernels.
"""

import importlib.machinery
import importlib.util
import os
import sys

sys.path[:] = [entry for entry in sys.path if entry != __file__.rpartition("/")[0]]
if _hidden := importlib.machinery.PathFinder.find_spec(__name__):
    assert _hidden.loader
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))

_gpu_class = os.environ.get("GUARD_SIMULATED_CLASS")
if _gpu_class and importlib.util.find_spec("pytest_vllm_guard"):
    from pytest_vllm_guard.simulator import activate

    activate(_gpu_class)
