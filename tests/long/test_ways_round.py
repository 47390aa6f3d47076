"""A way round a real bug, and a report of it whose command fails as it says."""

import re
import shlex
import shutil

from ci.maintain.suite_runs import python_of
from tests.support.helpers import MODELS

BROKEN = "vllm-0.36.0"  # its Triton MLA asks an L40S for too much shared memory, with an fp8 cache
SECRET = "s3cr3t0123456789"


def test_a_way_round_is_found_and_the_report_repeats_the_failure(vllm_guard, tmp_path):
    model = shutil.copytree(MODELS / "mla", tmp_path / "acme-7b")
    (tmp_path / "acme.yaml").write_text(
        f"model: {model}\nkv-cache-dtype: fp8\napi-key: {SECRET}\nserved-model-name: acme-chat\n"
        "max-model-len: 2048\nmax-num-seqs: 4\nenforce-eager: true\n"
    )
    python = python_of(BROKEN)
    words = [f"--from={python}", f"--to={python}", "--guard-gpu=sim", "--gpu=l40s", "--only=full"]
    words += ["-k=none_of_the_suites", "--ways-round=1", "--out=out", "--config=acme.yaml"]
    run = vllm_guard("upgrade", *words, stack="lint")
    assert run.status == 1
    assert "Change: remove --kv-cache-dtype" in run.output
    assert not [each for each in (tmp_path / "out").iterdir() if SECRET in each.read_text()]

    report = (tmp_path / "out/bug-report.md").read_text()
    assert not re.search(f"acme|{tmp_path}|--api-key|--max-num-seqs", report)
    command = re.search(r"(?m)^vllm-guard (.*)", report)[1].replace("YOUR_MODEL", str(model))
    again = vllm_guard(*shlex.split(command), stack=BROKEN)
    assert again.status == 1
    assert "OutOfResources" in again.output
