"""Shows that vLLM's own tests notice faults in its kernels under `vllm-guard simulate`.

    $(ci/stack vllm-0.35.0) -m ci.maintain.plant_upstream_faults SOURCE --out FOLDER

SOURCE is as for survey.py. Each test must pass first, and then fail with its fault.
"""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from ci.maintain import survey
from ci.maintain.altered_copies import alter
from ci.maintain.suite_runs import options_with_results
from pytest_vllm_guard.core.toml import read_toml

FAULTS = read_toml(Path(__file__).with_name("upstream_faults.toml"))["fault"]


def is_caught(fault: dict[str, str], source: Path, record: Path) -> bool:
    folder, _, file = fault["file"].partition("/")
    with tempfile.TemporaryDirectory() as name:
        copy, variables = Path(name, "source"), {}
        shutil.copytree(source, copy, ignore=shutil.ignore_patterns("rust", "__pycache__"))
        if folder == "csrc":
            text = (source / fault["file"]).read_text()
            (copy / fault["file"]).write_text(text.replace(fault["old"], fault["new"]))
        else:
            variables = alter(sys.executable, Path(name), folder, file, fault["old"], fault["new"])
        (result,) = survey.run(copy, [fault["test"]], record, variables=variables)
    print(f"{fault['name']}: {result.outcome} ({str(result.finding)[:90]})", flush=True)
    return result.outcome == "failed"


def main(options: argparse.Namespace) -> bool:
    source, out = options.source.resolve(), options.out.resolve()
    sound = survey.run(source, [fault["test"] for fault in FAULTS], out / "sound.json")
    passing = {result.id for result in sound if result.outcome == "passed"}
    caught = [
        any(each.startswith(fault["test"]) for each in passing)
        and is_caught(fault, source, out / f"fault{number}.json")
        for number, fault in enumerate(FAULTS)
    ]
    print(f"{len(passing)} tests pass with no fault, and {sum(caught)} of {len(caught)} are caught")
    return all(caught)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    with options_with_results(parser) as given:
        sys.exit(not main(given))
