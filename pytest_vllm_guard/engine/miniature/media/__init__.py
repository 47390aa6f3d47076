"""Chooses what a miniature gets beside text, by the kind of its model."""

from __future__ import annotations

from typing import Any

from pytest_vllm_guard.engine.miniature.media.attachments import Attachments
from pytest_vllm_guard.engine.miniature.media.base import Media
from pytest_vllm_guard.engine.miniature.media.pooling import Pooling
from pytest_vllm_guard.engine.miniature.media.speech import Speech


def class_for(model: Any, with_attachments: bool) -> type[Media]:
    """`model` is vLLM's configuration of it."""
    if model.runner_type == "pooling":
        return Pooling
    if model.is_encoder_decoder:
        return Speech
    return Attachments if model.is_multimodal_model and with_attachments else Media
