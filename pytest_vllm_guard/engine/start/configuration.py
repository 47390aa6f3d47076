"""Builds vLLM's configuration for a command line, without the files that this machine lacks."""

from __future__ import annotations

import argparse
import os
from typing import Any

from vllm.config import ModelConfig
from vllm.model_executor.models import registry
from vllm.multimodal import MULTIMODAL_REGISTRY

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.safety import consent
from pytest_vllm_guard.engine.safety.private_places import describe_moves
from pytest_vllm_guard.engine.start import nodes, vllm_serve
from pytest_vllm_guard.engine.start.missing_files import Lacks
from pytest_vllm_guard.simulator.environment import count_variables

_CODES = {
    f"missing {n}": f"no_{n.replace(' ', '_')}" for n in ("tokenizer", "remote code", "drafter")
}


def configure(command: ServeCommand, journal: Journal, real_gpus: int = 1) -> Any:
    """Goes on without the flags and variables that vLLM rejects, which `check` has reported."""
    parser = vllm_serve.ServeParser()
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        if vllm_serve.variable_problem(name, []):
            del os.environ[name]
    options = parser.parse(command.local_arguments)
    options.model = command.model or command.local(options.model)
    journal.found.world_size = vllm_serve.gpus_wanted(options)[0]
    if journal.is_simulated:
        os.environ.update(count_variables(journal.found.world_size))
        # vLLM would import itself again, to keep CUDA out of a process that is about to fork.
        registry._run_in_subprocess = lambda function: function()
    elif obstacle := nodes.obstacle(options, real_gpus):
        raise NotChecked(f"{obstacle}; add --guard-gpu=sim")
    elif sentence := nodes.gather_here(options):
        journal.leave_out(sentence)
    lacks = Lacks(options)
    for doubt in lacks.doubts:
        journal.add_gap(doubt, "withheld_code")
    if lacks.withholds_remote_code:
        journal.absent_packages["trust_remote_code"] = consent.NEEDS_REMOTE_CODE
    if sentence := describe_moves(lacks.moved):
        journal.leave_out(sentence)
    lacks.drop_tokenizer()
    has_processor = lacks.has_processor()
    if not (has_processor or journal.is_simulated):  # vLLM's own workers would look for it
        options.limit_mm_per_prompt = dict.fromkeys(("image", "video", "audio"), 0)
    config = lacks.configure()
    for subject, sentence in lacks.found.items():
        journal.leave_out(sentence, _CODES.get(subject, ""))
    if config.model_config.is_multimodal_model:
        if not config.model_config.is_encoder_decoder:
            _allow_for_media(has_processor, options, journal)
        elif not has_processor:  # each of its requests goes through the encoder
            raise NotChecked("put the model's processor and tokenizer beside its config.json")
    return config


def _allow_for_media(has_processor: bool, options: argparse.Namespace, journal: Journal) -> None:
    if getattr(options, "language_model_only", False):
        return
    if has_processor:
        journal.leave_out(
            "The encoder ran in the profile run, and no request had an image or audio."
        )
        return
    journal.leave_out(
        "No processor could be had, so the encoder never ran, and the memory that it and its "
        "cache would take was not counted.",
        "no_processor",
    )
    # The model still builds its encoder, so that its weights count.
    if hasattr(ModelConfig, "supports_multimodal_inputs"):
        ModelConfig.supports_multimodal_inputs = False
    else:
        type(MULTIMODAL_REGISTRY).supports_multimodal_inputs = lambda *_: False
