"""Plants each fault of faults.toml in a copy of the newest stack, and reports the share caught."""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
from pathlib import Path

from ci.maintain.altered_copies import alter
from ci.maintain.suite_runs import options_with_results, python_of, run_suite
from pytest_vllm_guard.core.toml import read_toml
from pytest_vllm_guard.report.record import RunRecord

STACK = "vllm"
FAULTS = read_toml(Path(__file__).with_name("faults.toml"))
ENGINE = (
    "vllm",
    "engine_tests",
    *(f"--ignore=engine_tests/test_{n}.py" for n in ("server", "rehearsal")),
)
BACKEND = ("vllm", "kernel_tests/test_vllm_backend.py")
SMALL = ("flashinfer", "kernel_tests/test_flashinfer.py", "-k")
ONLY_IN_FULL = ("--guard-tier=full", "-m", "b200", "-k")
# Each part has a package and tests, of the quick tier if it has any. A fault cannot choose the
# tests that catch it.
PARTS = {
    "scheduler": ENGINE,
    "model runner": ENGINE,
    "streams": (
        "vllm",
        "engine_tests/test_scenarios.py",
        *("-k", "generated and async and mixed", "--guard-examples=150"),
    ),
    "backend": BACKEND,
    "backend before Hopper": (*BACKEND, "-m", "a100"),
    "trtllm-gen": (*BACKEND, "-m", "b200", "-k", "default"),
    "Triton kernels": (*BACKEND, "-k", "triton"),
    "FlashAttention": (*BACKEND, "-m", "a100", "-k", "flash_attn"),
    "FlashInfer kernels": ("flashinfer", "kernel_tests/test_flashinfer.py"),
    "FA2's barriers": (*SMALL, "small_prefill and fa2 and d128 and bf16"),
    "FA3's barriers": (*SMALL, "small_prefill and fa3 and d128 and bf16", "-m", "h100"),
    "the decode's barriers": (*SMALL, "small_decode and cuda-core and d128 and bf16"),
    "MLA": ("vllm", "kernel_tests/test_mla.py", "-m", "a100", "-k", "not flashinfers"),
    "FlashInfer's MLA": ("flashinfer", "kernel_tests/test_mla.py", "-m", "a100", "-k", "fa2"),
    "Blackwell's prefill": (*SMALL[:2], *ONLY_IN_FULL, "test_cutlass_prefill"),
    "Blackwell's MLA": (
        "flashinfer",
        "kernel_tests/test_mla.py",
        *ONLY_IN_FULL,
        "test_cutlass_mla",
    ),
    "Blackwell's DeepGEMM": ("vllm", "kernel_tests/test_products.py", *ONLY_IN_FULL, "deep_gemm"),
    "recurrent layers": ("vllm", "kernel_tests/test_recurrent.py", "-m", "a100"),
    "samplers": ("vllm", "kernel_tests/test_sampling.py", "-m", "a100"),
    "RMSNorm": ("vllm", "kernel_tests/test_rms_norm.py", "-m", "a100"),
    "experts": ("vllm", "kernel_tests/test_moe.py", "-m", "a100"),
}


def try_fault(part: str, fault: dict[str, str], folder: Path) -> bool:
    package, *tests = PARTS[part]
    path = folder / (re.sub(r"\W+", "-", fault["name"]) + ".json")
    record = RunRecord.read(path) if path.exists() else None
    if record is None or record.exit_status not in (0, 1):
        with tempfile.TemporaryDirectory() as copy:
            change = (fault["file"], fault["old"], fault["new"])
            variables = alter(python_of(STACK), Path(copy), package, *change)
            record = run_suite(STACK, path, "-x", *tests, variables=variables)
    first = next((each for each in record.results if each.outcome in ("failed", "error")), None)
    # A harness error also stops a run, but does not blame the code under test.
    is_caught = first is not None and not first.is_harness_error
    how = f" ({str(first.finding)[:90]})" if first else ""
    print(f"{'caught' if is_caught else 'MISSED':7}{part}: {fault['name']}{how}", flush=True)
    return is_caught


def main(options: argparse.Namespace) -> bool:
    caught = [
        try_fault(part, fault, options.out)
        for part, faults in FAULTS.items()
        for fault in faults
        if options.words in f"{part}: {fault['name']}"
    ]
    if not caught:
        sys.exit(f"no fault in faults.toml has {options.words!r}")
    print(f"{sum(caught)} of {len(caught)} caught")
    return all(caught)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="?", default="", help="only the faults whose part or name has these"
    )
    with options_with_results(parser) as given:
        sys.exit(not main(given))
