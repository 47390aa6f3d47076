"""Times triage on a 1 GB log beside `grep -cE` for the same messages, and on one line of 50 MB."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ci.benchmarks.costs import report
from pytest_vllm_guard.triage.families import patterns

LOGS = Path(__file__).parents[2] / "tests/support/logs"
GIGABYTE = 10**9
API = "(APIServer pid=1) "
BAD_REQUEST = [
    "Traceback (most recent call last):",
    *['  File "/usr/lib/vllm/entrypoints/openai/serving.py", line 1, in create'] * 8,
    "ValueError: This model's maximum context length is 4096 tokens.",
]


def write_log(path: Path) -> None:
    """Writes the log of a busy server that refuses one request in 500 and finally crashes.

    Each refusal prints a traceback.
    """
    request = [
        f"{API}INFO 06-22 11:24:44 [logger.py:49] Received request chatcmpl-8f2a: params: "
        "SamplingParams(n=1, temperature=0.7, top_p=1.0, max_tokens=512), lora_request: None.",
        f'{API}INFO:     10.0.0.7:50412 - "POST /v1/chat/completions HTTP/1.1" 200 OK',
    ]
    start = (LOGS / "healthy_shm_warning_during_warmup_46367.log").read_text()
    interval = [
        *request * 50,
        start.splitlines()[-1],
        "(Worker_TP0 pid=402) INFO 06-22 11:24:44 [w.py:1] Cached a graph",
    ]
    lines = [
        *interval * 10,
        *(f"{API}ERROR 06-22 11:24:44 [serving.py:1] {each}" for each in BAD_REQUEST),
    ]
    block = "".join(f"{line}\n" for line in lines)
    with path.open("w") as log:
        log.write(start)
        log.writelines([block] * (GIGABYTE // len(block) + 1))
        log.write((LOGS / "cuda_oom_34643.log").read_text())


def run(command: list[str | Path]) -> tuple[str, float, float]:
    """Returns the command's output, its time in seconds, and its peak resident megabytes."""
    started = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env={**os.environ, "LC_ALL": "C"}
    ) as process:
        assert process.stdout
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
        process.returncode = 0
    return output, time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def triage(path: Path) -> tuple[float, float]:
    output, seconds, megabytes = run([sys.executable, "-m", "pytest_vllm_guard", "triage", path])
    if not output.startswith("cuda_oom"):
        sys.exit(f"triage missed the fault: {output}")
    return seconds, megabytes


def main(folder: Path) -> bool:
    log, long_line = folder / "large.log", folder / "line.log"
    write_log(log)
    messages = re.sub(
        r"\\d", "[0-9]", "|".join(patterns("messages", "hints", "kernel", "kernel_hints"))
    )
    rounds = [(run(["grep", "-cE", messages, log])[1], *triage(log)) for _ in range(3)]
    grepping, reading, megabytes = sorted(rounds, key=lambda each: each[1] / each[0])[1]
    print(f"1 GB: grep {grepping:.1f} s, triage {reading:.1f} s")
    with long_line.open("w") as file:
        file.writelines(["error: (CUDA exit code " * 1000] * 2200)
        file.write("\n" + (LOGS / "cuda_oom_34643.log").read_text())
    line_seconds, line_megabytes = triage(long_line)
    print(f"a line of 50 MB: {line_seconds:.1f} s")
    met = [
        report("time, as a multiple of grep's", reading / grepping, high=5),
        report("peak memory in MB", max(megabytes, line_megabytes), high=200),
        report(
            "the long line's time, as a share of the gigabyte's", line_seconds / reading, high=0.5
        ),
    ]
    return all(met)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
