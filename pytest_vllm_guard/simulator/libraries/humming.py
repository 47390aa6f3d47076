"""Builds Humming's small kernels as PTX, and none of its products, which have a contract."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.cache import build_once, fingerprint
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.simulator.sources import kernel_builds

_FLAGS = ("-std=c++17", "-O3", "-w", "--expt-relaxed-constexpr", "--expt-extended-lambda")

products: list[Any] = []
"""This has the description of each product's kernel, at the number that its launcher is given."""


def install(_module: ModuleType) -> None:
    seams.replace("contracts_products.humming_builds", _prepare)
    seams.replace("contracts_products.humming_threads", lambda: 1)
    seams.replace("contracts_products.humming_products", _leave_unbuilt, name="prepare")
    seams.replace("contracts_products.humming_products", _register, name="register_kernel")


def _leave_unbuilt(_kernel: Any) -> None:
    seams.get("contracts_products.humming_launcher")()  # it defines the operations


def _register(kernel: Any) -> None:
    kernel.kernel_id, kernel.kernel_name = len(products), kernel.name
    products.append(kernel)


def _prepare(kernel: Any) -> None:
    """Humming's launcher reads a kernel's constants from a cubin, so the PTX is assembled too."""
    code = kernel.code
    if expression := getattr(kernel, "kernel_expr", None):
        code += f"\nauto instance = reinterpret_cast<void*>(&{expression});\n"
    flags = [*_FLAGS, *([] if kernel.disable_fast_math else ["--use_fast_math"])]
    target, nvcc = f"-arch=sm_{kernel.sm_version_str}", Path(os.environ["FLASHINFER_NVCC"])
    key = fingerprint(code, flags, target, nvcc.parent.name, metadata.version("humming-kernels"))
    # Kernels that differ only inside this class would otherwise have one symbol.
    code = f"#define TuningConfig TuningConfig_{key}\n{code}"
    headers = seams.get("contracts_products.humming_headers")()
    folder = build_once(f"humming/{key}", _building(nvcc, code, target, [*flags, f"-I{headers}"]))
    text = (folder / "kernel.ptx").read_text()
    for symbol in re.findall(r"\.entry (\S+)\(", text):
        kernel_builds.offer(symbol, text)
    kernel.kernel_filename = str(folder / "kernel.cubin")


def _building(nvcc: Path, code: str, target: str, flags: list[str]) -> Callable[[Path], None]:
    def build(folder: Path) -> None:
        (folder / "kernel.cu").write_text(code)
        for step in ([*flags, "-ptx", "kernel.cu"], ["-cubin", "kernel.ptx"]):
            command = [str(nvcc.with_name("cached_nvcc")), target, *step]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode:
                error = next((line for line in done.stderr.splitlines() if "error" in line), "")
                raise NotChecked(f"a kernel of Humming does not compile here: {error}")

    return build
