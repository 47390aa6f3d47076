"""Lets the simulator know where each tensor ends, so that a kernel's overrun is seen."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.cache import build_once, fingerprint, run_compiler
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.simulator.cuda import runtime


def install(_torch: ModuleType) -> None:
    """Gives each tensor an allocation of its own."""
    if torch.version.cuda:
        seams.get("simulator.allocator")(False)
        runtime.library().guard_on_out_of_memory(_find_raiser)
        seams.replace("simulator.sharing", _refuse_to_share)


def install_bounds(_torch: ModuleType) -> None:
    """Keeps the caching allocator, on which graphs depend."""
    if torch.version.cuda:
        _built("tensor_bounds").guard_follow_tensors(runtime.library().guard_note_tensor)


def _refuse_to_share(*_: object) -> NoReturn:
    raise runtime.gap("the simulated GPU cannot share a tensor between processes")


@functools.cache
def _build_raiser() -> int | None:
    """Builds the function that raises OutOfMemoryError, and returns its address.

    With its caching allocator off, torch would pass on CUDA's own error instead.
    """
    try:
        function = _built("out_of_memory").guard_raise_out_of_memory
    except SetupError as error:
        print(f"vllm-guard: {error}", file=sys.stderr)
        return None
    return ctypes.cast(function, ctypes.c_void_p).value


def _built(name: str) -> ctypes.CDLL:
    """Compiles a file of this folder against the installed torch."""
    home, source = Path(torch.__file__).parent, Path(__file__).with_name(f"{name}.cpp")

    def build(folder: Path) -> None:
        run_compiler(
            "CXX",
            *("-std=c++20", "-shared", "-fPIC", source, "-o", folder / f"{name}.so"),
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            *(f"-isystem{each}/include" for each in (home, os.environ["CUDA_HOME"])),
            *(f"-L{home}/lib", "-lc10_cuda", "-lc10"),
        )

    folder = build_once(f"simulator/{fingerprint(source.read_text(), torch.__version__)}", build)
    return ctypes.CDLL(str(folder / f"{name}.so"))


_find_raiser = ctypes.CFUNCTYPE(ctypes.c_void_p)(_build_raiser)
