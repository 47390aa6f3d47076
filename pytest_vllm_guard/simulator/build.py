"""Builds the stand-in libraries and the compiler wrappers on first use."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from pytest_vllm_guard.cache import build_once, contents_of, fingerprint, run_compiler
from pytest_vllm_guard.datatypes.errors import HARNESS_EXIT_STATUS, SetupError
from pytest_vllm_guard.hardware.toolkit import Toolkit, wheel_folders, write_driver_stub

NATIVE = Path(__file__).with_name("native")
TOOLS = Path(__file__).with_name("tools")
CXX_FLAGS = ("-std=c++17", "-O2", "-fPIC", f"-DGUARD_COMPILE_FAILED_STATUS={HARNESS_EXIT_STATUS}")

_LEFT_TO_THE_REAL_RUNTIME = {"cudaRuntimeGetVersion"}


def build_libraries(toolkit: Toolkit) -> Path:
    """Returns a folder with our `libcuda.so.1` and `libnvidia-ml.so.1`."""
    own_headers = toolkit.home / "include"
    releases = _headers_by_release([own_headers, *wheel_folders("*/include")])

    def build(folder: Path) -> None:
        stubs = folder / "unmodelled.cpp"
        stubs.write_text(_unmodelled_stubs(list(releases.values())))
        objects = [folder / f"properties{release}.o" for release in releases]
        for headers, output in zip(releases.values(), objects, strict=True):
            includes = ("-isystem", str(headers), "-isystem", str(own_headers))
            run_compiler(
                "CXX", *CXX_FLAGS, *includes, "-c", NATIVE / "properties.cpp", "-o", output
            )
        separate = ("properties.cpp", "nvml.cpp")
        sources = [path for path in sorted(NATIVE.glob("*.cpp")) if path.name not in separate]
        for name, inputs in {
            "libcuda.so.1": [*sources, stubs, *objects],
            "libnvidia-ml.so.1": [NATIVE / "nvml.cpp"],
        }.items():
            flags = (*CXX_FLAGS, "-isystem", str(own_headers), "-shared", f"-Wl,-soname,{name}")
            run_compiler("CXX", *flags, *inputs, "-ldl", "-o", folder / name)

    contract = (NATIVE.with_name("ptx") / "executor.h").read_bytes()
    inputs = (contents_of(NATIVE), contract, Path(__file__).read_bytes(), toolkit, releases)
    return build_once(f"simulator/{fingerprint(*inputs)}", build)


def build_tools(toolkit: Toolkit) -> Path:
    """Returns a folder with the `nvcc` and `ninja` that FlashInfer is to compile with."""
    ninja = shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which("ninja")
    # torch's and CUTLASS's headers include those of libraries that a small toolkit lacks.
    fallback_headers = wheel_folders("*/include")

    def build(folder: Path) -> None:
        _check_that_nvcc_compiles(toolkit, folder)
        write_driver_stub(folder)
        nvcc = [str(toolkit.nvcc), *(f"-Xcompiler=-idirafter,{path}" for path in fallback_headers)]
        _install_wrapper(folder, "nvcc", nvcc)
        if ninja:
            _install_wrapper(folder, "ninja", [ninja])

    inputs = (contents_of(TOOLS), toolkit, ninja, fallback_headers, _interpreter())
    return build_once(f"tools/{fingerprint(*inputs)}", build)


def explain_build_failure(log: str) -> str:
    start = "a module did not compile for the simulated GPU"
    if missing := re.search(r"error: (\S+): No such file", log):
        library = re.match(r"cu(blas|rand|solver|sparse)", missing[1])
        remedy = f"run: pip install nvidia-{library[0]}" if library else "install that header"
        return f"{start}, for lack of {missing[1]}; {remedy}"
    errors = (line for line in log.splitlines() if re.search(r"\berror\b|Killed", line))
    return f"{start}: {next(errors, 'see the log above')}"


def _interpreter() -> str:
    return os.path.realpath(sys.executable)


def _install_wrapper(folder: Path, name: str, wrapped: list[str]) -> None:
    shutil.copyfile(TOOLS / f"{name}.py", folder / f"{name}.py")
    script = folder / name
    python = shlex.quote(_interpreter())
    script.write_text(f'#!/bin/sh\nexec {python} -I -S "$0.py" {shlex.join(wrapped)} "$@"\n')
    script.chmod(0o755)


def _check_that_nvcc_compiles(toolkit: Toolkit, folder: Path) -> None:
    """One clear line now, rather than the same compiler error in every test."""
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


def _headers_by_release(folders: list[Path]) -> dict[int, Path]:
    """The toolkit and torch may come from different major releases of CUDA."""
    found: dict[int, Path] = {}
    for folder in folders:
        header = folder / "cuda_runtime_api.h"
        if header.is_file():
            text = header.read_text(errors="replace")
            if version := re.search(r"define\s+CUDART_VERSION\s+(\d+)", text):
                found.setdefault(int(version[1]) // 1000, folder)
    return found


def _unmodelled_stubs(folders: list[Path]) -> str:
    """A weak definition of every CUDA function, which logs its name and fails."""
    names: set[str] = set()
    for folder in folders:
        for header in ("cuda.h", "cuda_runtime_api.h"):
            text = (folder / header).read_text(errors="replace")
            names.update(re.findall(r"\b(?:CUDAAPI|CUDARTAPI)\s+(cu\w+)\s*\(", text))
            names.update(re.findall(r"\b(cu(?:da)?[A-Z]\w+_v\d)\b", text))
    stubs = (
        f'__attribute__((weak)) int {name}() {{ return guard_unmodelled("{name}"); }}\n'
        for name in sorted(names - _LEFT_TO_THE_REAL_RUNTIME)
    )
    return f'extern "C" {{\nint guard_unmodelled(const char*);\n{"".join(stubs)}}}\n'
