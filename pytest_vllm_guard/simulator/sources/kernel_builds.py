"""Compiles vLLM's C++ kernels to PTX as they are launched. Their launchers are the wheel's."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.installed import is_installed
from pytest_vllm_guard.core.symbols import full_names
from pytest_vllm_guard.simulator.cuda import execution, log, runtime
from pytest_vllm_guard.simulator.sources import SOURCE_VARIABLE, file_of, has_source
from pytest_vllm_guard.simulator.sources.files import files_for, needs_cutlass

_FLAGS = ("-std=c++20", "-O3", "-w", "--expt-relaxed-constexpr", "--extended-lambda")
_DEFINITIONS = ("ENABLE_FP8", "NDEBUG", "USE_CUDA")
_VLLMS_LIBRARY = re.compile(r"/_(moe_)?C(_stable_libtorch)?\.[^/]*so$")
_TORCHS_HEADERS = Path(torch.__file__).with_name("include")
_HEADERS = (
    _TORCHS_HEADERS,
    _TORCHS_HEADERS / "torch/csrc/api/include",
    sysconfig.get_path("include"),
)
_MOST_FILES = 12

_offered: dict[bytes, bytes] = {}


def install(_torch: ModuleType) -> None:
    runtime.library().guard_set_source_finder(_finder)


def offer(symbol: str, ptx: str) -> None:
    """A kernel of this name, which another library loads as machine code, runs from this PTX."""
    _offered.setdefault(symbol.encode(), ptx.encode())


@functools.cache
def _find(symbol: str) -> bytes | Exception | None:
    csrc = Path(os.environ[SOURCE_VARIABLE])
    # A symbol in an anonymous namespace has a hash of its file, which its full name has not.
    (wanted,) = full_names([symbol])
    failure = None
    for path in files_for(log.short_name(symbol), csrc)[:_MOST_FILES]:
        built = _compile(path, csrc)
        if isinstance(built, Exception):
            failure = failure or built
        elif entry := built[1].get(wanted):
            file_of[symbol] = str(path.relative_to(csrc.parent))
            return _only(entry, built[0]).replace(f".entry {entry}(", f".entry {symbol}(").encode()
    return failure


def _only(entry: str, module: str) -> str:
    """A file may have hundreds of kernels, and each one that is used keeps a copy of its text."""
    parts = re.split(r"(?m)^(?=(?:\.(?:visible|weak) )?\.entry )", module)
    others = (part.partition("\n}\n")[2] for part in parts[1:] if f" {entry}(" not in part)
    return "".join([parts[0], *others, *(part for part in parts[1:] if f" {entry}(" in part)])


@functools.cache
def _compile(path: Path, csrc: Path, suffix: str = "") -> tuple[str, dict[str, str]] | Exception:
    """Returns the PTX, and its kernels' symbols by their full names."""
    nvcc = Path(os.environ["FLASHINFER_NVCC"]).with_name("cached_nvcc")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernels.ptx")
        command = [
            *(
                nvcc,
                *_FLAGS,
                *(f"-D{each}" for each in (*_DEFINITIONS, *_torchs_release(path, csrc))),
            ),
            "-arch=compute_{}{}".format(*torch.cuda.get_device_capability()) + suffix,
            *(f"-I{each}" for each in (csrc, *_HEADERS, *_cutlass_for(path, csrc))),
            *("--generate-dependencies-with-compile", "-MF", output.with_suffix(".d")),
            *("-ptx", path, "-o", output),
        ]
        done = subprocess.run(
            list(map(str, command)), capture_output=True, errors="replace", check=False
        )
        if done.returncode and not suffix and ".target" in done.stderr:
            return _compile(path, csrc, "a")  # it has instructions of this very chip, as for FP4
        if done.returncode:
            error = next((line for line in done.stderr.splitlines() if "error" in line), "")
            return ValueError(f"{path.relative_to(csrc.parent)} does not compile here: {error}")
        text = output.read_text()
    entries = re.findall(r"\.entry (\S+)\(", text)
    return text, dict(zip(full_names(entries), entries, strict=True))


def _cutlass_for(path: Path, csrc: Path) -> list[Path]:
    is_possible = needs_cutlass(path, csrc) and is_installed("flashinfer")
    return list(seams.get("contracts_products.cutlass_headers")) if is_possible else []


def _torchs_release(path: Path, csrc: Path) -> list[str]:
    """Files that keep to torch's stable interface are built for the release that CMake names."""
    stable = csrc / "libtorch_stable"  # later releases have no other files, and no such folder
    if stable.is_dir() and not path.is_relative_to(stable):
        return []
    recipe = csrc.with_name("CMakeLists.txt")
    text = recipe.read_text(errors="replace") if recipe.is_file() else ""
    return re.findall(r"TORCH_TARGET_VERSION=0x\w+", text)[:1]


def _answer(symbol: bytes, library: bytes) -> int | None:
    is_vllms = has_source() and _VLLMS_LIBRARY.search(os.fsdecode(library))
    found = _find(symbol.decode()) if is_vllms else _offered.get(symbol)
    if isinstance(found, Exception):
        execution.stop("declined", symbol.decode(), str(found))
    return ctypes.cast(found, ctypes.c_void_p).value if isinstance(found, bytes) else None  # type: ignore[arg-type]


_finder = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)(_answer)
