"""Fits the configuration that the checks made to what a rehearsal can run here."""

from __future__ import annotations

import argparse
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.safety import consent
from pytest_vllm_guard.engine.safety.private_places import describe_moves
from pytest_vllm_guard.engine.start import nodes
from pytest_vllm_guard.engine.start.missing_files import Lacks
from pytest_vllm_guard.hardware.gpus import GpuTarget


def for_a_rehearsal(config: Any, lacks: Lacks, gpu: GpuTarget, journal: Journal) -> Any:
    options, is_multimodal = lacks.options, config.model_config.is_multimodal_model
    note_what_is_withheld(lacks, journal)
    if sentence := describe_moves(lacks.moved):
        journal.leave_out(sentence)
    has_processor = is_multimodal and lacks.has_processor()
    if not gpu.simulated:
        as_checked = dict(vars(options))
        nodes.fit_to_rehearse(options, gpu.count, journal)
        if is_multimodal and not has_processor:
            do_without_media(options, gpu)
        if vars(options) != as_checked:
            config = lacks.configure()
    for each in lacks.found.values():
        journal.leave_out(each.text, each.code)
    if is_multimodal and not config.model_config.is_encoder_decoder:
        _allow_for_media(has_processor, options, gpu, journal)
    elif is_multimodal and not has_processor:  # each of its requests goes through the encoder
        raise NotChecked("put the model's processor and tokenizer beside its config.json")
    return config


def note_what_is_withheld(lacks: Lacks, journal: Journal) -> None:
    for doubt in lacks.doubts:
        journal.add_gap(doubt, "withheld_code")
    if lacks.withholds_remote_code:
        journal.absent_packages["trust_remote_code"] = consent.NEEDS_REMOTE_CODE


def do_without_media(options: argparse.Namespace, gpu: GpuTarget) -> None:
    """The model still builds its encoder, so that its weights count."""
    if not gpu.simulated:  # vLLM's own workers would look for the processor
        options.limit_mm_per_prompt = dict.fromkeys(("image", "video", "audio"), 0)
    seams.patch("start.takes_media", lambda old: (lambda *_: False) if callable(old) else False)


def _allow_for_media(
    has_processor: bool, options: argparse.Namespace, gpu: GpuTarget, journal: Journal
) -> None:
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
    do_without_media(options, gpu)
