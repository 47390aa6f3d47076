"""Tries `vllm-guard measure` on real servers of a small model, on the CPU platform.

    $(ci/stack vllm-0.35.0) -m ci.maintain.try_measure --out FOLDER [PART ...]

The published figures are of vLLM 0.35.0, in bf16 with a context of 320 and every prompt scored.
Keep the machine idle for the parts `itself` and `speed`. A record that exists is not made again.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from ci.maintain.suite_runs import CHECKOUT, options_with_results, python_of
from pytest_vllm_guard.engine.drivers.server import Server
from pytest_vllm_guard.hardware.variables import QUIET_VARIABLES
from pytest_vllm_guard.live.measure.stages import STAGES
from pytest_vllm_guard.report.comparison import compare
from pytest_vllm_guard.report.measured.speed import figures_of
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.report.verdict import Verdict
from pytest_vllm_guard.simulator import cpu_platform

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK, INPUT, OUTPUT, LEVELS = 128, 48, 8, (1, 3)
SERVE = [MODEL, "--enforce-eager", "--max-model-len=320", f"--max-num-batched-tokens={CHUNK}"]
SERVE += ["--max-num-seqs=16", "--kv-cache-memory-bytes=300000000"]
SIZES = [f"--input-tokens={INPUT}", f"--output-tokens={OUTPUT}"]
SIZES += [f"--concurrency={','.join(map(str, LEVELS))}", "--scored-tokens=1024"]
OF_ANSWERS: list[dict[str, float]] = [
    {"positions_after": CHUNK},
    {"stale_block": 1},
    *({"scale_in_batches": each} for each in (1.2, 1.1)),
    *({"scale": each} for each in (1.1, 1.05, 1.02)),
    {"nan": 1},
]
OF_SPEED = [{"slower": each} for each in (1.5, 1.3, 1.2, 1.1)]
OTHER_RELEASE = "vllm-0.26.0"
BENCH_FIELDS = {
    "time to first token": "mean_ttft_ms",
    "time per token": "mean_tpot_ms",
    "throughput": "output_throughput",
}


class Trial:
    def __init__(self, out: Path) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self._out, self._fault = out, out / f"fault{os.getpid()}"
        self._variables = {**QUIET_VARIABLES, **cpu_platform.variables()}
        self._variables["PYTHONPATH"] += f"{os.pathsep}{CHECKOUT}"

    def itself(self) -> None:
        records = []
        for start, count in enumerate((3, 2, 2)):
            with self._server() as url:
                records += [self._measure(f"sound-{start}-{n}", url) for n in range(count)]
        pairs = list(itertools.permutations(records, 2))
        for stage in STAGES:
            statuses = Counter(_status_of(stage, compare(*pair)) for pair in pairs)
            print(f"itself, {stage}: {dict(statuses)}")

    def answers(self) -> None:
        with self._server(is_faulty=True) as url:
            self._plant_each(OF_ANSWERS, url, "--only=answers")

    def speed(self) -> None:
        with self._server(is_faulty=True) as url:
            self._plant_each(OF_SPEED, url, "--only=speed")
            self._fault.write_text("{}")
            ours = self._measure("beside-bench", url, "--only=speed").measurement
            assert ours
            for level in LEVELS:
                runs = [self._bench(url, level, seed) for seed in range(2)]
                for kind, name in BENCH_FIELDS.items():
                    theirs = fmean(each[name] for each in runs)
                    figure = figures_of(ours)[kind, f"{level} at once"]
                    print(f"{kind}, {level} at once: ours {figure}, vLLM's {theirs:.1f}")

    def releases(self) -> None:
        stacks = {"other-release": python_of(OTHER_RELEASE), "this-release": sys.executable}
        words = ["--only=shapes", "--only=answers", "--start", "--", "vllm", "serve", *SERVE]
        old, new = (self._measure(name, *words, python=python) for name, python in stacks.items())
        _say(f"{OTHER_RELEASE} against this one", old, new)

    def drafts(self) -> None:
        method = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
        words = [
            "--start",
            "--",
            "vllm",
            "serve",
            *SERVE,
            "--speculative-config",
            json.dumps(method),
        ]
        record = self._measure("drafts", "--only=speed", "--input-tokens=250", *words)
        assert record.measurement
        for name, figure in figures_of(record.measurement).items():
            print(f"with drafts, {', '.join(name)}: {figure}")

    def requests(self) -> None:
        tools = ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
        words = ["--only=requests", "--concurrency=16", "--start", "--", "vllm", "serve"]
        record = self._measure("requests", *words, *SERVE, *tools)
        print(f"requests: {dict(Counter(each.outcome for each in record.results))}")

    def _plant_each(self, faults: list[dict[str, float]], url: str, stage: str) -> None:
        sound = self._measure(f"no-fault{stage}", url, stage)
        for fault in faults:
            self._fault.write_text(json.dumps(fault))
            name = "-".join(map(str, *fault.items()))
            _say(name, sound, self._measure(name, url, stage))

    @contextlib.contextmanager
    def _server(self, is_faulty: bool = False) -> Iterator[str]:
        self._fault.write_text("{}")
        worker = f"ci.maintain.faulty_worker.{'Faulty' if is_faulty else 'Sound'}Worker"
        words = [*SERVE, "--distributed-executor-backend=uni", f"--worker-cls={worker}"]
        variables = os.environ | self._variables | {"PLANTED_FAULT": str(self._fault)}
        server = Server(words, variables, False)
        try:
            server.await_ready(600)
            yield server.url
        finally:
            server.stop()

    def _measure(self, name: str, *words: str, python: str = sys.executable) -> RunRecord:
        path = self._out / f"{name}.json"
        if not path.exists():
            self._run(
                name, python, "-m", "pytest_vllm_guard", "measure", f"--json={path}", *SIZES, *words
            )
        return RunRecord.read(path)

    def _bench(self, url: str, level: int, seed: int) -> dict[str, float]:
        path = self._out / f"bench-{level}-{seed}.json"
        words = ["bench", "serve", f"--base-url={url}", f"--model={MODEL}", "--dataset-name=random"]
        words += [f"--random-input-len={INPUT}", f"--random-output-len={OUTPUT}", "--ignore-eos"]
        words += [f"--num-prompts={3 * level}", f"--max-concurrency={level}", "--temperature=0"]
        words += [f"--seed={100 * level + seed}", "--save-result", f"--result-filename={path}"]
        if not path.exists():
            self._run(path.stem, sys.executable, "-m", "vllm.entrypoints.cli.main", *words)
        return dict(json.loads(path.read_text()))

    def _run(self, name: str, *command: str) -> None:
        with (self._out / f"{name}.log").open("w") as log:
            variables = {**os.environ, **self._variables}
            subprocess.run(command, env=variables, stdout=log, stderr=log, check=False)


def _status_of(stage: str, verdict: Verdict) -> str:
    results = (each for each in verdict.runs["New"].results if stage in each.id)
    outcomes = {each.outcome for each in results}
    return next((each for each in ("failed", "not_checked") if each in outcomes), "passed")


def _say(name: str, old: RunRecord, new: RunRecord) -> None:
    verdict = compare(old, new)
    print(f"{name}: {verdict.status.name}", *verdict.gaps, flush=True)
    for cause in (cause for each in verdict.sections for cause in each.causes):
        print(f"  {len(cause.results)}: {cause.text}", flush=True)


if __name__ == "__main__":
    parts = ("itself", "answers", "speed", "releases", "drafts", "requests")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}")
    with options_with_results(parser) as given:
        for part in given.parts or parts:
            getattr(Trial(given.out.resolve()), part)()
