"""Builds the stand-in libraries on first use."""

from __future__ import annotations

import re
from pathlib import Path

from pytest_vllm_guard.core.cache import build_once, contents_of, fingerprint, run_compiler
from pytest_vllm_guard.core.errors import HARNESS_EXIT_STATUS
from pytest_vllm_guard.hardware.toolkit import Toolkit, wheel_folders

NATIVE = Path(__file__).parents[1] / "cuda" / "native"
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

    contract = (NATIVE.parents[1] / "ptx" / "executor.h").read_bytes()
    inputs = (contents_of(NATIVE), contract, Path(__file__).read_bytes(), toolkit, releases)
    return build_once(f"simulator/{fingerprint(*inputs)}", build)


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
