"""A deployment's sweep launches the attention kernels that its rehearsal does."""

import json
import re
import shlex

import pytest

from engine_tests.families import FAMILIES
from tests.support.helpers import NEWEST

ATTENTION = re.compile(
    "(?i)attn|attention|flash|fmha|mla|cache|stage[12]|conv1d|chunk|delta|recurrent|gdn|tril"
)
# The last saves a recurrent state for prefix caching, which the manual lists as not swept.
OTHERS = re.compile("^triton_|moe|sampling|store_cache_checkpoints_kernel")


@pytest.mark.parametrize(("family", "gpu"), [("dense", "a100")])
def test_no_attention_kernel_is_left_out(vllm_guard, run_suite, tmp_path, family, gpu):
    record, words = tmp_path / "rehearsal.json", shlex.split(FAMILIES[family].command(tmp_path))
    done = vllm_guard(
        "rehearse", "--only=full", f"--gpu={gpu}", f"--json={record}", "--", *words, stack=NEWEST
    )
    assert done.status == 0, done.output
    kernels = json.loads(record.read_text())["deployments"][gpu]["rehearsal"]["kernels"]
    names = (use["name"] for use in kernels if not OTHERS.search(use["name"]))
    served = set(filter(ATTENTION.search, names))

    run = run_suite(NEWEST, "-m", gpu, f"--guard-deployment={record}", "-k", "test_its_attention")
    assert {result["outcome"] for result in run.results.values()} == {"passed"}
    swept = {name for r in run.results.values() for name in r["properties"]["guard_kernels"]}
    assert served
    assert served - swept == set()
