"""Computes many miniatures on a simulated GPU. Exits with 1 if one fails.

With no folders, it takes each architecture for text that both vLLM and transformers have, with
the default configuration of transformers, and runs it eagerly.
"""

from __future__ import annotations

import argparse
import json
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ci.maintain.miniatures import computed, in_words
from ci.maintain.suite_runs import options_with_results

_EAGER = "--enforce-eager --max-num-seqs 8"
_FOR_TEXT = re.compile(r"Transformers(MoE)?ForCausalLM")


def architectures(folder: Path) -> Iterator[Path]:
    import transformers
    from vllm.model_executor.models import registry

    # vLLM runs these through transformers' own code, with its attention and layers put in.
    borrowed = getattr(registry, "_TRANSFORMERS_SUPPORTED_MODELS", {})
    names = {name for name, (_, runner) in borrowed.items() if _FOR_TEXT.fullmatch(runner)}
    for name in sorted({*names, *registry._TEXT_GENERATION_MODELS} & set(dir(transformers))):
        if not (path := folder / name / "config.json").exists():
            config = json.loads(getattr(transformers, name).config_class().to_json_string(False))
            path.parent.mkdir(parents=True)
            path.write_text(json.dumps(config | {"architectures": [name], "dtype": "bfloat16"}))
        yield path.parent


def main(options: argparse.Namespace) -> bool:
    flags = options.flags if options.folders else f"{_EAGER} {options.flags}"
    outcomes = Counter[str]()
    for folder in options.folders or list(architectures(options.out / "models")):
        command = f"vllm serve {shlex.quote(str(folder.absolute()))} {flags}"
        record = options.out / f"{folder.name}.json"
        words = in_words(computed(command, record, options.gpu, options.seeds))
        outcomes[words.partition(":")[0]] += 1
        print(f"{folder.name}: {words:.400}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return not outcomes["FAILED"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="each has a config.json")
    parser.add_argument("--flags", default="", help="more flags of `vllm serve`")
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--seeds", type=int, default=1, help="one start plays them all")
    with options_with_results(parser) as given:
        sys.exit(not main(given))
