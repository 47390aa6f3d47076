"""Has Triton compile for the simulated GPU, which loads PTX in place of machine code."""

from __future__ import annotations

import re
import subprocess
import zlib
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.cache import build_once, cache_root, fingerprint
from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.seams.signatures import call_with_known
from pytest_vllm_guard.simulator.cuda.runtime import gap

_LOCKS = 256


def install() -> None:
    seams.around("triton.assembler", _keeping_ptx)
    seams.around("triton.compile", _surviving_damage)


def _keeping_ptx(assemble: Callable[..., bytes], backend: Any, ptx: str, *rest: Any) -> bytes:
    """For a virtual architecture, ptxas checks the PTX and saves the minutes of making code."""
    if _run_ptxas(ptx, backend.target.arch, "compute_").returncode:
        assemble(backend, ptx, *rest)  # Triton says what is wrong
    return ptx.encode() + b"\0"


def _surviving_damage(build: Callable[..., Any], src: Any, *rest: Any, **options: Any) -> Any:
    try:
        with _lock_for(src):
            return build(src, *rest, **options)
    except (OSError, ValueError):  # Triton trusts its cache, which may be damaged
        with TemporaryDirectory() as empty, changed_variables({"TRITON_CACHE_DIR": empty}):
            return build(src, *rest, **options)


def _lock_for(source: Any) -> FileLock:
    """Two processes or threads would both compile a kernel, which can take half a minute."""
    name = source.hash() if hasattr(source, "hash") else str(source)
    number = zlib.crc32(name.encode()) % _LOCKS
    return FileLock(cache_root() / "modules" / f"{fingerprint('triton', number)}.lock")


def count_spills_and_registers(kernel: Any) -> tuple[int, int]:
    ptx, architecture = kernel.asm["ptx"], kernel.metadata.target.arch

    def count(folder: Path) -> None:
        report = _run_ptxas(ptx, architecture, "sm_", "-v").stderr
        found = re.search(r"(\d+) bytes stack frame.*?Used (\d+) registers", report, re.DOTALL)
        if not found:
            raise gap(f"ptxas did not count the registers of {kernel.name}: {report}")
        (folder / "counts").write_text(f"{found[1]} {found[2]}")

    folder = build_once(f"objects/{fingerprint(ptx, architecture, _ptxas(architecture))}", count)
    stack, registers = map(int, (folder / "counts").read_text().split())
    return stack // 4, registers


def _ptxas(architecture: int) -> Any:
    return call_with_known(seams.get("triton.ptxas"), "arch", arch=architecture)


def _run_ptxas(
    ptx: str, architecture: int, kind: str, *options: str
) -> subprocess.CompletedProcess[str]:
    ptxas = _ptxas(architecture).path
    target = seams.get("triton.architecture")(architecture).replace("sm_", kind)
    with TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [ptxas, *options, f"--gpu-name={target}", "kernel.ptx"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
