"""Builds the stand-in libraries on first use."""

from __future__ import annotations

import platform
import re
from pathlib import Path

from pytest_vllm_guard.core.cache import build_once, contents_of, fingerprint, run_compiler
from pytest_vllm_guard.core.errors import HARNESS_EXIT_STATUS
from pytest_vllm_guard.hardware.toolkit import Toolkit, wheel_folders
from pytest_vllm_guard.simulator.build import stubs

NATIVE = Path(__file__).parents[1] / "cuda" / "native"
CXX_FLAGS = ("-std=c++17", "-O1", "-fPIC", f"-DGUARD_COMPILE_FAILED_STATUS={HARNESS_EXIT_STATUS}")

_PRELOADED = ("runtime", "driver", "cublas", "nccl")


def build_libraries(toolkit: Toolkit) -> Path:
    """Returns a folder with our `libcuda.so.1` and `libnvidia-ml.so.1`."""
    own_headers = toolkit.home / "include"
    declaring = [own_headers, *wheel_folders("*/include")]
    releases = _headers_by_release(declaring)

    def build(folder: Path) -> None:
        def stubs_of(name: str, libraries: tuple[str, ...], declared: set[str]) -> Path:
            path = folder / f"{name}.cpp"
            path.write_text(stubs.source(stubs.generated_calls(libraries), declared))
            run_compiler("CXX", "-fPIC", "-c", path, "-o", path.with_suffix(".o"))
            return path.with_suffix(".o")

        objects = [folder / f"properties{release}.o" for release in releases]
        for headers, output in zip(releases.values(), objects, strict=True):
            includes = ("-isystem", str(headers), "-isystem", str(own_headers))
            run_compiler(
                "CXX", *CXX_FLAGS, *includes, "-c", NATIVE / "properties.cpp", "-o", output
            )
        separate = ("properties.cpp", "nvml.cpp")
        sources = [path for path in sorted(NATIVE.glob("*.cpp")) if path.name not in separate]
        # As one file, they read CUDA's headers only once.
        whole = folder / "whole.cpp"
        whole.write_text("".join(f'#include "{path}"\n' for path in sources))
        cuda = stubs_of("cuda", _PRELOADED, stubs.declared_calls(declaring))
        # Preloaded, our instances of C++'s templates would replace those of other libraries.
        (hidden := folder / "hidden.map").write_text("{ local: _Z*; };")
        for name, inputs in {
            "libcuda.so.1": [whole, cuda, *objects],
            "libnvidia-ml.so.1": [NATIVE / "nvml.cpp", stubs_of("nvml", ("nvml",), set())],
        }.items():
            flags = (*CXX_FLAGS, "-isystem", str(own_headers), "-shared", f"-Wl,-soname,{name}")
            run_compiler(
                "CXX",
                *flags,
                *inputs,
                f"-Wl,--version-script={hidden}",
                "-ldl",
                "-o",
                folder / name,
            )

    others = (NATIVE.parents[1] / "ptx" / "executor.h", stubs.TABLE, __file__, stubs.__file__)
    texts = [*contents_of(NATIVE), *(Path(each).read_bytes() for each in others)]
    inputs = (texts, toolkit.version, stubs.describe_headers(declaring), platform.machine())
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
