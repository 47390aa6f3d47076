"""Checks whether this machine's driver can run what the wheels were built for."""

from __future__ import annotations

import ctypes


def driver_problem(built_for: str) -> str | None:
    """Asks the library that torch will load, which may be a forward-compatibility package's."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError as error:
        return f"its library does not load ({error}); install it, or give the container a GPU"
    if not version.value:
        return "its library gives no version; take any folder of CUDA's stubs off LD_LIBRARY_PATH"
    major, minor = version.value // 1000, version.value % 1000 // 10
    # Within a major release, an older driver runs what a newer toolkit built.
    if major >= int(built_for.partition(".")[0]):
        return None
    return (
        f"it runs CUDA {major}.{minor} at most, and torch was built for CUDA {built_for}; "
        f"update it, or install wheels for CUDA {major}"
    )
