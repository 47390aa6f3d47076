"""Builds the PTX executor on first use, for the vector instructions that this CPU has."""

from __future__ import annotations

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pytest_vllm_guard.core.cache import build_once, contents_of, fingerprint, run_compiler
from pytest_vllm_guard.core.errors import SetupError

SOURCES = Path(__file__).parents[1] / "ptx"
FLAGS = (
    *(
        "-std=c++20",
        "-O2",
        "-ftree-vectorize",
        "-fpeel-loops",
        "-fPIC",
        "-pthread",
        "-fvisibility=hidden",
    ),
    *("-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math", "-Wno-psabi"),
    # Only within one instruction can a product and a sum be fused, and there it is harmless.
    "-ffp-contract=fast",
)

_AVX2 = ("avx2", "fma", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
VECTOR_SETS = {"AVX-512": _AVX512, "AVX2": _AVX2, "no vectors": ()}
_MOST_COMPILERS = 8


def vector_sets() -> list[str]:
    """Names the sets of vector instructions that this CPU has, the widest first."""
    listed = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    features = set(listed[1].split() if listed else ())
    return [name for name, needed in VECTOR_SETS.items() if features.issuperset(needed)]


def _common_includes() -> str:
    """Reading these would take half of the build, if each file did it."""
    texts = b"".join(contents_of(SOURCES)).decode()
    standard = sorted(set(re.findall(r"#include <\w+>", texts)))
    return "\n".join(
        [*standard, f'#include "{SOURCES}/decoder.h"', f'#include "{SOURCES}/warp.h"\n']
    )


def build_executor(vector_set: str | None = None) -> Path:
    """The flags are in the cache key, so machines with different CPUs may share a cache."""
    flags = (*FLAGS, *(f"-m{each}" for each in VECTOR_SETS[vector_set or vector_sets()[0]]))

    def build(folder: Path) -> None:
        def compile_one(source: Path) -> Path:
            output = folder / f"{source.stem}.o"
            run_compiler("CXX", *flags, "-include", header, "-c", source, "-o", output)
            return output

        header, precompiled = folder / "common.h", folder / "common.h.gch"
        header.write_text(_common_includes())
        run_compiler("CXX", *flags, "-x", "c++-header", header, "-o", precompiled)
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)) as pool:
            objects = list(pool.map(compile_one, sorted(SOURCES.glob("*.cpp"))))
        run_compiler("CXX", *flags, "-shared", *objects, "-o", folder / "executor.so")
        for each in (*objects, header, precompiled):
            each.unlink()

    key = fingerprint(contents_of(SOURCES), flags, os.uname().machine)
    try:
        return build_once(f"executor/{key}", build) / "executor.so"
    except SetupError as error:
        raise SetupError(f"the PTX executor (C++20): {error}, or use --guard-emulate=0") from error
