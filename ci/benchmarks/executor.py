"""Measures the PTX executor on FlashInfer's FA2 prefill, on a simulated B200.

    $(ci/stack vllm) -m ci.benchmarks.executor

Each of 200 random cases is run every way in turn. Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import importlib
import random
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from ci.benchmarks.costs import report
from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.simulator import activate
from pytest_vllm_guard.simulator.build.executor import build_executor, vector_sets
from pytest_vllm_guard.simulator.cuda import execution, log
from pytest_vllm_guard.simulator.cuda.chance import ALL_BLOCKS, ONE_BLOCK, Chance

PROFILE = PROFILES["b200"]
CASES = 200
HEADS = ((8, 2), (4, 4), (12, 1), (7, 1), (16, 1))


def prefill(
    queries: list[int], keys: list[int], heads: tuple[int, int], **rest: Any
) -> AttentionCase:
    rest |= {"query_heads": heads[0], "kv_heads": heads[1], "page_order": "shuffled"}
    return AttentionCase("paged_prefill", "fa2", tuple(queries), tuple(keys), layout="NHD", **rest)


def random_case(chance: random.Random) -> AttentionCase:
    keys = [int(2 ** chance.uniform(0, 9.5)) for _ in range(chance.randint(1, 4))]
    most, heads = chance.choice((1, 4, 16, 100)), chance.choice(HEADS)
    queries = [chance.randint(1, min(length, most)) for length in keys]
    page_size = chance.choice((1, 5, 16, 64))
    return prefill(queries, keys, heads, page_size=page_size, cuda_graph=chance.random() < 0.15)


def kernel_seconds(
    case: AttentionCase, gpu: Gpu, ways: dict[str, dict[str, Any]]
) -> dict[str, float]:
    """Times the call with each set of options, and subtracts its time with no kernel run."""
    from pytest_vllm_guard.kernels import checks

    call = checks.prepare(case, gpu)

    def timed() -> float:
        started = time.perf_counter()
        call.run()
        return time.perf_counter() - started

    seconds = {}
    for name, options in ways.items():
        with gpu.emulating(**options):
            with execution.paused():
                around = min(timed(), timed())
            seconds[name] = timed() - around
    gpu.take_log()
    return seconds


def benchmark(others: list[Path]) -> bool:
    from pytest_vllm_guard.kernels import checks

    importlib.import_module("flashinfer")  # first, since it probes for what is not modelled
    log.start_afresh()
    gpu, chance = Gpu(PROFILE.simulated()), random.Random(0)
    cases = [random_case(chance) for _ in range(CASES)]
    for case in cases:  # compiles and decodes, and shows that what is timed is right
        checks.check_kernel(case, gpu, budget=float("inf"))
    ways: dict[str, dict[str, Any]] = {
        "one thread": {"threads": 1},
        "every core": {},
        "two blocks watched": {"threads": 1, "chance": Chance(1, ONE_BLOCK)},
        "all blocks watched": {"threads": 1, "chance": Chance(1, ALL_BLOCKS)},
        **{name: {"threads": 1, "executor": build_executor(name)} for name in vector_sets()[1:]},
        **{str(path): {"threads": 1, "executor": path} for path in others},
    }
    totals: Any = Counter()
    for case in cases:
        kernel_seconds(case, gpu, ways)  # each executor decodes a kernel on first sight
        totals.update(kernel_seconds(case, gpu, ways))
    for name, seconds in totals.items():
        share = totals["one thread"] / seconds
        print(f"{name}: {1000 * seconds / CASES:.1f} ms a case, {share:.2f} of one thread's rate")

    def cost(tokens: int) -> float:
        case = prefill([tokens], [tokens], HEADS[0], split_kv=False)
        return min(kernel_seconds(case, gpu, {"": {"threads": 1}})[""] for _ in range(3))

    small, large = cost(768), cost(3072)
    print(f"768 x 768: {small:.2f} s; 3,072 x 3,072: {large:.2f} s")
    met = [report("cost for each unit of work, at 16 times the work", large / small / 16, high=1.2)]
    for path in others:
        met.append(
            report(f"rate, against {path}", totals[str(path)] / totals["one thread"], low=1.5)
        )
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("others", nargs="*", type=Path, help="builds of executor.so to outrun")
    others = [path.resolve() for path in parser.parse_args().others]
    if missing := [path for path in others if not path.is_file()]:
        parser.error(f"there is no file {missing[0]}")
    activate(PROFILE.gpu_class)
    return 0 if benchmark(others) else 1


if __name__ == "__main__":
    sys.exit(main())
