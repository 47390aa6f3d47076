"""Compiles a Triton kernel for the simulated GPU, to learn whether that GPU could launch it."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import subprocess
from collections.abc import Hashable
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler as nvidia
from triton.compiler import CompiledKernel
from triton.runtime import jit

from pytest_vllm_guard.core.cache import cache_root, fingerprint
from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.seams.signatures import call_with_known
from pytest_vllm_guard.simulator.cuda.runtime import gap

_WARP_SIZE = 32
_run_for_real = jit.JITFunction.run
_assemble = nvidia.CUDABackend.make_cubin


class Needs(NamedTuple):
    threads: int
    shared_memory: int

    @classmethod
    def of(cls, compiled: Any) -> Needs:
        return cls(compiled.metadata.num_warps * _WARP_SIZE, compiled.metadata.shared)


_known: dict[str, Needs] = {}


def install() -> None:
    nvidia.CUDABackend.make_cubin = _check_with_ptxas
    CompiledKernel._init_handles = _count_registers


def _check_with_ptxas(backend: Any, ptx: str, *arguments: Any) -> bytes:
    """For a virtual architecture, ptxas checks the PTX and saves the minutes of making code."""
    if _run_ptxas(ptx, backend.target.arch, "compute_").returncode:
        return bytes(_assemble(backend, ptx, *arguments))  # Triton says what is wrong
    return b""


def _count_registers(compiled: Any) -> None:
    """Code that sizes its grid by a kernel's registers asks for this. Loading is not needed."""
    if not hasattr(compiled, "n_regs"):
        report = _run_ptxas(compiled.asm["ptx"], compiled.metadata.target.arch, "sm_", "-v").stderr
        found = re.search(r"(\d+) bytes stack frame.*?Used (\d+) registers", report, re.DOTALL)
        if not found:
            raise gap(f"ptxas did not count the registers of {compiled.name}: {report}")
        compiled.n_spills, compiled.n_regs = int(found[1]) // 4, int(found[2])


def _run_ptxas(
    ptx: str, architecture: int, kind: str, *options: str
) -> subprocess.CompletedProcess[str]:
    ptxas = call_with_known(nvidia.get_ptxas, "arch", arch=architecture).path
    target = nvidia.sm_arch_from_capability(architecture).replace("sm_", kind)
    with TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [ptxas, *options, f"--gpu-name={target}", "kernel.ptx"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def compile_kernel(kernel: Any, arguments: dict[str, Any]) -> Any:
    """Compiles without Triton's own driver, which would first build a C extension."""
    major, minor = torch.cuda.get_device_capability()
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _device: 0,
        get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, _WARP_SIZE),
    )
    with mock.patch.object(jit, "driver", SimpleNamespace(active=driver)):
        try:
            return _run_for_real(kernel, grid=(1,), warmup=True, **arguments)
        except (OSError, ValueError):  # Triton trusts its cache, which may be damaged
            with TemporaryDirectory() as empty, changed_variables({"TRITON_CACHE_DIR": empty}):
                return _run_for_real(kernel, grid=(1,), warmup=True, **arguments)


def needs_of(kernel: Any, arguments: dict[str, Any]) -> Needs:
    """Returns the threads and shared memory that a launch needs, and caches the answer.

    Triton also specialises on the values of integers. Here the first values seen count for all.
    """
    variables = {each.name for each in kernel.params if not each.is_constexpr}
    deciding = [(name, _describe(value, name in variables)) for name, value in arguments.items()]
    capability = torch.cuda.get_device_capability()
    key = fingerprint(Needs._fields, triton.__version__, kernel.cache_key, deciding, capability)
    if key not in _known:
        path = cache_root() / "triton" / key
        needs = _read(path)
        if needs is None:
            needs = Needs.of(compile_kernel(kernel, arguments))
            draft = path.with_suffix(f".{os.getpid()}")
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(needs))
            draft.replace(path)
        _known[key] = needs
    return _known[key]


def _read(path: Path) -> Needs | None:
    try:
        return Needs(*json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError):  # it is missing or damaged
        return None


def _describe(value: Any, is_variable: bool) -> Hashable:
    if hasattr(value, "data_ptr"):
        return str(value.dtype)
    if isinstance(value, jit.JITFunction):
        return str(value.cache_key)
    if isinstance(value, tuple):
        return tuple(_describe(each, is_variable) for each in value)
    if dataclasses.is_dataclass(value):  # a tensor descriptor
        return tuple(_describe(each, False) for each in vars(value).values())
    return type(value).__name__ if is_variable and type(value) in (int, float) else repr(value)
