"""Finds a CUDA compiler: the machine's toolkit if it is suitable, or else NVIDIA's wheels."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_guard.core.cache import build_once, fingerprint, run_compiler
from pytest_vllm_guard.core.errors import SetupError

COMPILER_WHEELS = "cuda-toolkit[cccl,crt,cudart,curand,nvcc,nvvm]>=13"
_INSTALL = f"install a CUDA toolkit and set CUDA_HOME, or run: pip install '{COMPILER_WHEELS}'"


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str
    from_wheels: bool

    @property
    def nvcc(self) -> Path:
        return self.home / "bin" / "nvcc"


@functools.cache
def find_toolkit(capability: tuple[int, int]) -> Toolkit:
    architecture = "compute_{}{}".format(*capability)
    rejected = []
    wheel_homes = wheel_folders("cu[0-9]*")
    for home in dict.fromkeys([*_system_homes(), *wheel_homes]):
        nvcc = home / "bin" / "nvcc"
        if not nvcc.is_file():
            continue
        release = re.search(r"V(\d+\.\d+\.\d+)", _ask(nvcc, "--version"))
        if not release:
            rejected.append(f"{nvcc} does not run")
        elif architecture not in _ask(nvcc, "--list-gpu-arch").split():
            rejected.append(f"{nvcc} is release {release[1]}")
        elif not (home / "include" / "cuda_runtime_api.h").is_file():
            rejected.append(f"{home} has no CUDA headers")
        elif home in wheel_homes:
            return Toolkit(_lay_out_as_toolkit(home), release[1], from_wheels=True)
        else:
            return Toolkit(home, release[1], from_wheels=False)
    reasons = f" ({'; '.join(rejected)})" if rejected else ""
    raise SetupError(f"found no CUDA compiler for {architecture}{reasons}; {_INSTALL}")


def wheel_folders(pattern: str) -> list[Path]:
    """Finds paths under the `nvidia` package, where NVIDIA's wheels put their files."""
    found = (path for entry in sys.path for path in sorted(Path(entry, "nvidia").glob(pattern)))
    return list(dict.fromkeys(path.resolve() for path in found))


def write_driver_stub(folder: Path) -> None:
    """Lets `-lcuda` link on a machine that has no driver."""
    run_compiler(
        "CXX",
        *("-shared", "-x", "c++", os.devnull, "-Wl,-soname,libcuda.so.1"),
        *("-o", folder / "libcuda.so"),
    )


def _system_homes() -> list[Path]:
    if chosen := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return [Path(chosen)]
    on_path = shutil.which("nvcc")
    return [*([Path(on_path).resolve().parents[1]] if on_path else []), Path("/usr/local/cuda")]


def _ask(nvcc: Path, option: str) -> str:
    try:
        return subprocess.run([nvcc, option], capture_output=True, text=True, check=False).stdout
    except OSError:
        return ""


def _lay_out_as_toolkit(wheels: Path) -> Path:
    """FlashInfer links against lib64/libcudart.so, a name that the wheels lack."""

    def build(home: Path) -> None:
        for name in ("bin", "include", "nvvm"):
            (home / name).symlink_to(wheels / name)
        libraries = home / "lib64"
        (libraries / "stubs").mkdir(parents=True)
        for library in (wheels / "lib").glob("lib*.so.*"):
            link = libraries / f"{library.name.partition('.so')[0]}.so"
            if not link.exists():
                link.symlink_to(library)
        write_driver_stub(libraries / "stubs")

    return build_once(f"toolkits/{fingerprint(wheels)}", build)
