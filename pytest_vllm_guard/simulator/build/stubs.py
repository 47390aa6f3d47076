"""Generates the stand-in's functions that need no code of their own, from cuda/calls.toml."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from pytest_vllm_guard.core.toml import read_toml

TABLE = Path(__file__).parents[1] / "cuda" / "calls.toml"

# Each header's way of declaring a function that returns a status.
_CUDA = r"\b(?:CUDAAPI|CUDARTAPI)\s+(cu\w+)\s*\(|\b(cu(?:da)?[A-Z]\w+_v\d)\b"
_CUBLAS = r"\bcublasStatus_t\s+CUBLASWINAPI\s+(cublas\w+)\s*\("
_DECLARATIONS = {
    "cuda.h": _CUDA,
    "cuda_runtime_api.h": _CUDA,
    "cublas_api.h": _CUBLAS,
    "cublasLt.h": _CUBLAS,
    "nccl.h": r"\bncclResult_t\s+(nccl\w+)\s*\(",
}
# These need no GPU, and the real library knows the answer.
_LEFT_TO_THE_LIBRARY = {"cudaRuntimeGetVersion", "cublasGetProperty", "ncclGetVersion"}
_BODIES = {"accepted": "0", "machine_code": "guard_launch_machine_code(__func__)"}
_PROTOTYPES = "".join(
    f"int guard_{name}(const char*);\n"
    for name in ("unmodelled", "unmodelled_elsewhere", "launch_machine_code")
)


def generated_calls(libraries: Iterable[str]) -> dict[str, str]:
    """The value that each of them returns, as C."""
    table = read_toml(TABLE)
    return {
        symbol: body
        for library in libraries
        for treatment, body in _BODIES.items()
        for name in table[library].get(treatment, ())
        for symbol in (name, f"{name}_v2")
    }


def declared_calls(header_folders: Sequence[Path]) -> set[str]:
    names: set[str] = set()
    for folder in header_folders:
        for header, declaration in _DECLARATIONS.items():
            if (folder / header).is_file():
                text = (folder / header).read_text(errors="replace")
                names.update(match[1] or match[2] for match in re.finditer(declaration, text))
    return names - _LEFT_TO_THE_LIBRARY


def describe_headers(header_folders: Sequence[Path]) -> list[tuple[str, int]]:
    """Tells one release's declarations from another's, wherever they are installed."""
    paths = (folder / header for folder in header_folders for header in _DECLARATIONS)
    return [(path.name, zlib.crc32(path.read_bytes())) for path in paths if path.is_file()]


def _reporter(call: str) -> str:
    """Only the runtime's own calls set its last error, which a later call would trip over."""
    return "guard_unmodelled" if call.startswith("cuda") else "guard_unmodelled_elsewhere"


def source(generated: dict[str, str], declared: set[str]) -> str:
    """The stubs of unmodelled calls are weak, so a function in native/ replaces its own."""
    unmodelled = (
        f"__attribute__((weak)) int {name}() {{ return {_reporter(name)}(__func__); }}\n"
        for name in sorted(declared - generated.keys())
    )
    modelled = (f"int {name}() {{ return {value}; }}\n" for name, value in generated.items())
    return f'extern "C" {{\n{_PROTOTYPES}{"".join(modelled)}{"".join(unmodelled)}}}\n'
