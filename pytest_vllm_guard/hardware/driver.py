"""Asks the CUDA driver's library what it can run, and finds the one that vLLM's workers load."""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
from collections.abc import Mapping

COMPATIBILITY_VARIABLE = "VLLM_ENABLE_CUDA_COMPATIBILITY"

_LIBRARY = "libcuda.so.1"
_START_ERRORS = {
    802: "the system is not ready; start the fabric manager",
    803: "the library does not match the kernel's driver",
    804: f"this GPU has no forward compatibility; leave out {COMPATIBILITY_VARIABLE}",
}
# vLLM sets the path as its import begins, so an import that fails later has still answered.
_PRINT_THE_PATH = """
import os, sys
sys.path[:] = filter(None, sys.path)
try:
    import vllm
finally:
    print("\\0" + os.environ.get("LD_LIBRARY_PATH", ""), end="", flush=True)
    os._exit(0)
"""


def compatibility_variables(
    variables: Mapping[str, str], folder: str | None = None
) -> dict[str, str]:
    """Returns the library path that vLLM gives its workers, if forward compatibility changes it.

    Only a process that starts with that path loads the newer library, so a fork would not.
    """
    if variables.get(COMPATIBILITY_VARIABLE, "0") == "0":  # vLLM's image sets it so
        return {}
    question = [sys.executable, "-c", _PRINT_THE_PATH]
    asked = subprocess.run(question, env=variables, cwd=folder, capture_output=True, check=False)
    _, answered, path = os.fsdecode(asked.stdout).rpartition("\0")
    is_changed = answered and path != variables.get("LD_LIBRARY_PATH", "")
    return {"LD_LIBRARY_PATH": path} if is_changed else {}


def driver_version() -> tuple[int, int]:
    """Returns the newest CUDA that the driver knows, or zeros if it does not say."""
    version = ctypes.c_int()
    ctypes.CDLL(_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def driver_problem(built_for: str) -> str | None:
    """Asks the library that torch will load, which may be a forward-compatibility package's."""
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError as error:
        return f"its library does not load ({error}); install it, or give the container a GPU"
    major, minor = driver_version()
    if not major:
        return "its library gives no version; take any folder of CUDA's stubs off LD_LIBRARY_PATH"
    # Within a major release, an older driver runs the machine code of a newer toolkit.
    if major < int(built_for.partition(".")[0]):
        return (
            f"it runs CUDA {major}.{minor} at most, and torch was built for CUDA {built_for}; "
            f"update it, install wheels for CUDA {major}, or install CUDA's forward-compatibility "
            f"package and set {COMPATIBILITY_VARIABLE}=1"
        )
    if hasattr(driver, "cuInit") and (error_number := driver.cuInit(0)):
        meaning = _START_ERRORS.get(error_number, "see the kernel's log")
        return f"CUDA does not start (error {error_number}): {meaning}"
    return None


def cuda_memory_bytes() -> int:
    """Returns the first GPU's total, from which vLLM budgets, or 0 if the driver does not say."""
    driver, device, total = ctypes.CDLL(_LIBRARY), ctypes.c_int(), ctypes.c_size_t()
    if hasattr(driver, "cuDeviceTotalMem_v2") and not driver.cuDeviceGet(ctypes.byref(device), 0):
        driver.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    return total.value
