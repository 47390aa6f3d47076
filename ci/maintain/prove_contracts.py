"""Runs upstream's own tests of each kernel that has a contract, with the contract in its place.

    $(ci/stack vllm) -m ci.maintain.prove_contracts --flashinfer DIR --flash-attention DIR SOURCE

SOURCE is the installed vLLM's source, whose tests need `tblib`. The others are checkouts of
FlashInfer and of vLLM's fork of FlashAttention. A contract's `proof` has tests that are parted by
semicolons, each of this form:

    [PROJECT:]FILE::FUNCTION [PARAMETER=VALUE ...] [gpu=CLASS]

A value keeps the cases that have it. If none has, it takes the place of a size, or of a model of
the hub: `llama` names a configuration of ours. A few of the smallest cases run. None may fail, and
one must pass with the contract called. A contract that is only for other releases is left out, and
needs a run on one of those.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ci.maintain.proof_cases import CALLS_VARIABLE, PINS_VARIABLE, PROJECT_VARIABLE
from ci.maintain.suite_runs import CHECKOUT, options_with_results
from pytest_vllm_guard.datatypes.model_configs import LLAMA
from pytest_vllm_guard.hardware.targets import choose_gpu
from pytest_vllm_guard.report.record import Result, RunRecord
from pytest_vllm_guard.seams.rows import table
from pytest_vllm_guard.simulator.contracts import every_contract
from pytest_vllm_guard.simulator.environment import simulated_variables
from pytest_vllm_guard.simulator.policy import SIMULATE
from pytest_vllm_guard.simulator.sources import SOURCE_VARIABLE

PROVING = dataclasses.replace(SIMULATE, contracts=True, libraries="listed", budget=False)
_SECONDS_A_CASE = 300


@dataclasses.dataclass(frozen=True)
class Proof:
    contract: str
    project: str
    test: str
    gpu: str
    pins: dict[str, str]


def proofs_of(contract: str, text: str) -> Iterator[Proof]:
    for place, *words in filter(None, map(str.split, text.split(";"))):
        project, test = re.sub(r"^(?![\w-]+:)", "vllm:", place).split(":", 1)
        pins = dict(each.split("=", 1) for each in words)
        yield Proof(contract, project, test, pins.pop("gpu", "h100"), pins)


def run(
    proofs: list[Proof], source: Path, csrc: Path, folder: Path
) -> list[tuple[Result, list[str]]]:
    """Returns each case with the contracts that it called. All are of one project and GPU."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "tests").exists():  # the source's own package would hide the installed one
        (folder / "tests").symlink_to(source.resolve() / "tests")
    (folder / "llama").mkdir(exist_ok=True)
    (folder / "llama" / "config.json").write_text(json.dumps(LLAMA))
    record, calls = folder / "record.json", folder / "calls.jsonl"
    record.unlink(missing_ok=True)
    calls.write_text("")
    pins = defaultdict(list)
    for proof in proofs:
        pins[proof.test].append(proof.pins)
    variables = os.environ | simulated_variables(choose_gpu("sim", proofs[0].gpu), PROVING)
    variables["PYTHONPATH"] += os.pathsep + str(CHECKOUT)
    variables |= {SOURCE_VARIABLE: str(csrc.resolve()), "HF_HUB_OFFLINE": "1"}
    variables |= {PINS_VARIABLE: json.dumps(pins), CALLS_VARIABLE: str(calls)}
    variables[PROJECT_VARIABLE] = proofs[0].project
    command = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", "--rootdir=."]
    command += ["-pci.maintain.proof_cases", "--continue-on-collection-errors"]
    command += [f"--timeout={_SECONDS_A_CASE}", f"--guard-json={record}", "--guard-emulate=1000"]
    command += ["--import-mode=importlib"] if proofs[0].project == "flashinfer" else []
    command += dict.fromkeys(test.partition("::")[0] for test in pins)
    with (folder / "log").open("w") as log:
        subprocess.run(command, cwd=folder, env=variables, stdout=log, stderr=log, check=False)
    called = dict(map(json.loads, calls.read_text().splitlines()))
    results = RunRecord.read(record).results if record.exists() else []
    return [(each, called.get(each.id, [])) for each in results]


def judge(proof: Proof, cases: list[tuple[Result, list[str]]]) -> tuple[bool, str]:
    own = [(case, names) for case, names in cases if case.id.partition("[")[0] == proof.test]
    through = [case for case, names in own if proof.contract in names]
    failing = (case for case, _ in own if case.is_failing)
    if bad := next(failing, None) or next((e for e in through if e.outcome != "passed"), None):
        return False, f"{bad.id} is {bad.outcome}: {str(bad.finding or bad.reason)[:300]}"
    if not through:
        why = next((f", as {case.reason}" for case, _ in own if case.reason), "")
        return False, f"none of {len(own)} cases of {proof.test} called it{why}"
    return True, f"{len(through)} of {len(own)} cases of {proof.test} passed through it"


def main(options: argparse.Namespace) -> int:
    groups, verdicts = defaultdict(list), []
    for contract in every_contract():
        if not (seam := table()[contract.seam]).is_required:
            if re.search(options.only, contract.name):
                print(f"left out: {contract.name}: it is for {seam.releases}")
            continue
        if not contract.proof and re.search(options.only, contract.name):
            print(f"NOT PROVED: {contract.name}: it names no test")
            verdicts.append(False)
        for proof in proofs_of(contract.name, contract.proof):
            if re.search(options.only, f"{proof.contract} {proof.project}:{proof.test}"):
                groups[proof.project, proof.gpu].append(proof)
    for (project, gpu), proofs in groups.items():
        source = getattr(options, project.replace("-", "_"))
        folder = options.out.resolve() / f"{project}-{gpu}"
        cases = run(proofs, source, options.vllm / "csrc", folder) if source else []
        for proof in proofs:
            holds, why = judge(proof, cases) if source else (False, f"it needs --{project}")
            print(f"{'proved' if holds else 'NOT PROVED'}: {proof.contract}: {why}", flush=True)
            verdicts.append(holds)
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("vllm", type=Path, metavar="SOURCE")
    parser.add_argument("--flashinfer", type=Path, metavar="DIR")
    parser.add_argument("--flash-attention", type=Path, metavar="DIR")
    parser.add_argument("--only", default="", metavar="REGEX", help="of contracts and their tests")
    parser.set_defaults(own=CHECKOUT)  # for kernels that upstream gives no cases
    with options_with_results(parser) as given:
        sys.exit(main(given))
