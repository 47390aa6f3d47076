"""Installs the wrappers through which FlashInfer compiles for the simulated GPU."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from pytest_vllm_guard.core.cache import build_once, cache_root, contents_of, fingerprint
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.hardware.toolkit import Toolkit, wheel_folders, write_driver_stub

_WRAPPERS = Path(__file__).with_name("wrappers")
# These change no code. GCC then keeps no history of macros, and collects no garbage below 1 GB.
_GCCS_SHORTCUTS = ("-w", "-Xcompiler=-ftrack-macro-expansion=0,--param=ggc-min-heapsize=1048576")


def build_tools(toolkit: Toolkit) -> Path:
    """Returns a folder with the `nvcc` and `ninja` that FlashInfer is to compile with."""
    ninja = shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which("ninja")
    # torch's and CUTLASS's headers include those of libraries that a small toolkit lacks.
    fallback_headers = wheel_folders("*/include")
    compilers = f"nvcc {toolkit.version} {_host_compiler()}"
    shortcuts = _GCCS_SHORTCUTS if re.search(r"gcc|g\+\+", compilers) else ()
    inputs = (contents_of(_WRAPPERS), compilers, toolkit, ninja, fallback_headers, _interpreter())
    name = f"tools/{fingerprint(*inputs, shortcuts, cache_root())}"

    def build(folder: Path) -> None:
        tried = build_once(f"tools/{fingerprint(compilers)}", lambda new: _try_out(toolkit, new))
        shutil.copy(tried / "libcuda.so", folder)
        (folder / "compilers").write_text(compilers)
        nvcc = [str(toolkit.nvcc), *(f"-Xcompiler=-idirafter,{path}" for path in fallback_headers)]
        _install_wrapper(folder, "cached_nvcc", nvcc)
        for each in ("nvcc", "splitting_nvcc"):
            _install_wrapper(folder, each, [str(cache_root() / name / "cached_nvcc"), *shortcuts])
        _install_wrapper(folder, "ptx_nvcc", nvcc)
        _install_wrapper(folder, "naming_nvcc", [str(toolkit.nvcc)])
        if ninja:
            _install_wrapper(folder, "ninja", [ninja])

    return build_once(name, build)


def explain_build_failure(log: str) -> str:
    start = "a module did not compile for the simulated GPU"
    if missing := re.search(r"error: (\S+): No such file", log):
        library = re.match(r"cu(blas|rand|solver|sparse)", missing[1])
        remedy = f"run: pip install nvidia-{library[0]}" if library else "install that header"
        return f"{start}, for lack of {missing[1]}; {remedy}"
    errors = (line for line in log.splitlines() if re.search(r"\berror\b|Killed", line))
    return f"{start}: {next(errors, 'see the log above')}"


def _host_compiler() -> str:
    """Tells one build of nvcc's host compiler from another, without running it."""
    found = shutil.which(os.environ.get("CC", "gcc"))
    return f"{Path(found).resolve()} of {Path(found).stat().st_size} bytes" if found else ""


def _interpreter() -> str:
    return os.path.realpath(sys.executable)


def _install_wrapper(folder: Path, name: str, wrapped: list[str]) -> None:
    shutil.copyfile(_WRAPPERS / f"{name}.py", folder / f"{name}.py")
    script = folder / name
    python = shlex.quote(_interpreter())
    script.write_text(f'#!/bin/sh\nexec {python} -I -S "$0.py" {shlex.join(wrapped)} "$@"\n')
    script.chmod(0o755)


def _try_out(toolkit: Toolkit, folder: Path) -> None:
    """Fails once with one clear line, so that every test does not show the same compiler error."""
    source = folder / "probe.cu"
    source.write_text("#include <cuda_bf16.h>\n__global__ void probe() {}\n")
    host = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []
    command = [str(toolkit.nvcc), *host, "-c", str(source), "-o", str(folder / "probe.o")]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[-1])
        raise SetupError(
            f"{toolkit.nvcc} cannot compile ({reason}); install a g++ that it supports, "
            "or set CUDA_HOME to another toolkit"
        )
    write_driver_stub(folder)
