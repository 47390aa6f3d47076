"""Reads our own WAV files, for the reference, and for a vLLM that was installed with no decoder."""

from __future__ import annotations

import io
import wave
from types import ModuleType
from typing import Any

import numpy as np

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.fence.inside import on_import_everywhere
from pytest_vllm_guard.live.kinds import samples

_NO_DECODER = (
    "This vLLM cannot decode audio, so a stand-in read the WAV files. A server that lacks "
    "`vllm[audio]` too will refuse every request with audio."
)


def read(file: Any, **_: Any) -> tuple[Any, int]:
    """Returns the samples and their rate."""
    with wave.open(file) as reader:
        numbers = np.frombuffer(reader.readframes(reader.getnframes()), "<i2")
        return numbers.astype(np.float32) / 2**15, reader.getframerate()


def samples_of(content: bytes) -> Any:
    return read(io.BytesIO(content))[0]


def stand_in_if_need_be(journal: Journal) -> None:
    """The server's machine may well have the decoder, as it may have any file that we lack."""
    try:
        seams.get("media.sound_reader")().load_bytes(samples.sound(0, 0.01))
    except (ImportError, AttributeError):  # vLLM's placeholder for a package raises either
        if not seams.find("media.chat_decoder"):
            raise NotChecked("This vLLM cannot decode audio; install vllm[audio]") from None
        journal.leave_out(_NO_DECODER, "no_audio_decoder")
        on_import_everywhere("media.sound_reader", _stand_in)


def _stand_in(_: ModuleType) -> None:
    seams.replace("media.chat_decoder", read)
    seams.replace("media.speech_decoder", read)
