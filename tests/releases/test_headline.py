"""The README's main examples. A small model has the heads of its 480B deployment."""

import json
import re
import shlex
import shutil
from dataclasses import replace

import pytest

from ci.maintain.suite_runs import CHECKOUT, python_of
from engine_tests.families import FAMILIES
from tests.support.helpers import NEWEST, OLD

MOE = FAMILIES["fp8_moe"]
# Each of two ranks gets 12 query heads and one KV head, as each of that deployment's eight does.
CONFIG = MOE.config | {"num_attention_heads": 24, "num_key_value_heads": 2}
# trtllm-gen's attention would need a download.
ON_FLASHINFER = "--attention-backend FLASHINFER --attention-config.use_trtllm_attention=0"


@pytest.fixture
def serve(tmp_path):
    def words(flags):
        family = replace(MOE, config=CONFIG, flags=f"-tp 2 --enable-expert-parallel {flags}")
        return ["--gpu=b200", "--guard-gpu=sim", "--", *shlex.split(family.command(tmp_path))]

    return words


def test_the_first_example_runs_as_written(vllm_guard, tmp_path):
    def in_outline(text):
        """The figures move with each release."""
        return " ".join(re.sub(r"\b\d[\d.,]*\b", "N", text).split())

    readme = (CHECKOUT / "README.md").read_text()
    shutil.copytree(CHECKOUT / "examples", tmp_path / "examples")
    command, *words = re.search(r"(?m)^vllm-guard (.*)", readme)[1].split()
    run = vllm_guard(command, "--guard-gpu=sim", *words, stack=NEWEST)
    assert run.status == 0, run.output
    for part in re.search(r"(?s)\n```\n(Miniature.*?)```", readme)[1].split("..."):
        assert in_outline(part) in in_outline(run.output)


def test_a_compiled_moe_with_ranks_serves_on_flashinfer(vllm_guard, serve, tmp_path):
    words = serve(f"-pp 2 {MOE.flags} {ON_FLASHINFER}")
    run = vllm_guard("rehearse", "--only=full", "--json=r.json", *words, stack=NEWEST)
    assert run.status == 0
    assert "SIMULATED NVIDIA B200" in run.output
    rehearsal = json.loads((tmp_path / "r.json").read_text())["deployments"]["b200"]["rehearsal"]
    assert rehearsal["ranks"] == [0, 2]
    assert {"plan", "launches"} <= set(rehearsal["checks"])
    assert "graph capture" in {stage["name"] for stage in rehearsal["stages"]}
    kernels = " ".join(kernel["name"] for kernel in rehearsal["kernels"])
    assert all(name in kernels for name in ("BatchPrefillWithPagedKVCache", "triton_poi_", "moe"))
    assert any(each["digest"] and ".sample." in each["module"] for each in rehearsal["kernels"])


def test_vllm_0_10_2_meets_the_b200_crash(vllm_guard, serve):
    run = vllm_guard("rehearse", "--only=full", *serve("--enforce-eager"), stack=OLD)
    said = " ".join(run.output.split())
    assert run.status == 1
    assert "Failed in the stage 'serve: a shared prefix'" in said
    assert "Crashed with SIGFPE" in said
    assert "Known bug vllm #27194: move to vllm 0.11.0 or later" in said


def test_an_upgrade_comes_to_its_verdict(vllm_guard, serve, tmp_path):
    """It goes back to 0.10.2, since a break shows more of the report than a fix."""
    stacks = ["--from", python_of(NEWEST), "--to", python_of(OLD)]
    narrow = ["-k", "vllm_27194 or test_the_deployment", "--ways-round=0", "--out=out"]
    run = vllm_guard(
        "upgrade", "--only=full", *stacks, *narrow, *serve("--enforce-eager"), stack="lint"
    )
    assert run.status == 1
    verdict = " ".join(run.output[run.output.index("Deployment: ") :].split())
    assert "2 x NVIDIA B200, SIMULATED" in verdict
    assert "Verdict: The rehearsal fails on the new stack." in verdict
    assert "3 cases: vllm #27194" in verdict
    for name in ("report.html", "bug-report.md"):
        assert "vllm #27194" in (tmp_path / "out" / name).read_text()
    # With no downloads, trtllm-gen's attention is not checked.
    assert vllm_guard("compare", "out/new.json", "out/old.json").status == 3
