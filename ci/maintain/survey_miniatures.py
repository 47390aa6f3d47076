"""Computes many miniatures on a simulated GPU. Exits with 1 if one fails.

With no folders, it takes each architecture for text that both vLLM and transformers have, with
the default configuration of transformers, and runs it eagerly.
"""

from __future__ import annotations

import argparse
import json
import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ci.maintain.miniatures import computed, in_words
from ci.maintain.suite_runs import options_with_results

_EAGER = "--enforce-eager --max-num-seqs 8"


def architectures(folder: Path) -> Iterator[Path]:
    import transformers
    from vllm.model_executor.models.registry import _TEXT_GENERATION_MODELS

    for name in sorted(set(_TEXT_GENERATION_MODELS) & set(dir(transformers))):
        if not (path := folder / name / "config.json").exists():
            config = getattr(transformers, name).config_class().to_dict()
            path.parent.mkdir(parents=True)
            path.write_text(json.dumps(config | {"architectures": [name], "dtype": "bfloat16"}))
        yield path.parent


def main(options: argparse.Namespace) -> bool:
    flags = options.flags if options.folders else f"{_EAGER} {options.flags}"
    outcomes = Counter[str]()
    for folder in options.folders or list(architectures(options.out / "models")):
        for seed in range(options.seeds):
            command = f"vllm serve {shlex.quote(str(folder.absolute()))} {flags}"
            record = options.out / f"{folder.name}-{seed}.json"
            words = in_words(computed(command, record, options.gpu, seed))
            outcomes[words.partition(":")[0]] += 1
            print(f"{record.stem}: {words:.400}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return not outcomes["FAILED"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="each has a config.json")
    parser.add_argument("--flags", default="", help="more flags of `vllm serve`")
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--seeds", type=int, default=1)
    with options_with_results(parser) as given:
        sys.exit(not main(given))
