"""Writes a scenario that has been played as a script that needs only vLLM, beside its model."""

from __future__ import annotations

import copy
import pprint
import shutil
from collections.abc import Iterator
from pathlib import Path
from string import Template
from typing import Any

from pytest_vllm_guard.core.cache import fingerprint
from pytest_vllm_guard.engine.drivers import asking
from pytest_vllm_guard.engine.drivers.settings import engine_variables
from pytest_vllm_guard.engine.oracles.transcript import Transcript
from pytest_vllm_guard.engine.workloads.scenario import Scenario, Sent

_TEMPLATE = Path(__file__).with_name("script.py.in")


def write_script(path: Path, scenario: Scenario, engine_arguments: dict[str, Any]) -> None:
    def beside(folder: str) -> str:
        name = f"models/{Path(folder).name}-{fingerprint(folder)[:8]}"
        shutil.copytree(folder, path.parent / name, dirs_exist_ok=True)
        return name

    arguments, steps = copy.deepcopy((engine_arguments, _with_every_stream_closed(scenario.sent)))
    for owner in (arguments, arguments.get("speculative_config", {})):
        owner |= {key: beside(owner[key]) for key in ("model", "tokenizer") if key in owner}
    for options in (each.options for each in steps if each.options):
        if isinstance(adapter := options.get("adapter"), tuple):
            options["adapter"] = adapter[0], beside(adapter[1])
    values = {
        "variables": engine_variables(scenario.setup),
        "arguments": arguments,
        "steps": list(map(tuple, steps)),
        "expected": dict(_greedy_answers(scenario)),
    }
    texts = {name: pprint.pformat(each, width=100, compact=True) for name, each in values.items()}
    texts["asking"] = Path(asking.__file__).read_text().partition("\n\n")[2].strip()
    path.write_text(Template(_TEMPLATE.read_text()).substitute(texts))


def _with_every_stream_closed(sent: list[Sent]) -> list[Sent]:
    """A scenario that failed did not get so far."""
    last = {each.request: each.verb for each in sent}
    return [*sent, *(Sent("close", each, []) for each, verb in last.items() if verb == "update")]


def _greedy_answers(scenario: Scenario) -> Iterator[tuple[int, list[int]]]:
    chunks: dict[int, list[tuple[Any, dict[str, Any]]]] = {}
    for each in scenario.sent:
        if each.request is not None and each.options:
            chunks.setdefault(each.request, []).append((each.prompt, each.options))
    for request, own in chunks.items():
        adapter = own[0][1].get("adapter")
        model = scenario.model.adapters[adapter[0] - 1][1] if adapter else scenario.model
        transcript = Transcript("", scenario.setup.max_model_len, model=model)
        for prompt, options in own:
            transcript.send(prompt, options)
        if (answer := transcript.answer_greedily()) is not None:
            yield request, answer
