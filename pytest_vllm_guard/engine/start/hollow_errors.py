"""Tells which errors come from building a model with no weights, no other ranks and few files."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.start.refusals import describe, says

if TYPE_CHECKING:
    from pytest_vllm_guard.engine.start.missing_files import Lacks

_LOADS_A_TOKENIZER = re.compile(r"/vllm/tokenizers/|/transformers/.*tokenization_\w+\.py")
_LOADS_A_PROCESSOR = re.compile(
    r"/vllm/transformers_utils/processor\.py|/transformers/.*processing_"
)


@contextlib.contextmanager
def without_weights(lacks: Lacks) -> Iterator[None]:
    """Raises NotChecked in place of such an error. Any other is vLLM's verdict."""
    try:
        yield
    except (ValueError, NotImplementedError, AssertionError) as error:
        if says(error, "start.on_meta", "start.no_communicator") or _is_of_an_absent_file(
            error, lacks
        ):
            raise NotChecked(f"it needs its files or its other ranks: {describe(error)}") from error
        if isinstance(error, AssertionError) and says(error, "start.indivisible"):
            raise ValueError(str(error)) from error
        raise


def _is_of_an_absent_file(error: Exception, lacks: Lacks) -> bool:
    """The error must come from loading a tokenizer or a processor that this machine lacks."""
    files = "\n".join(frame.filename for frame in traceback.extract_tb(error.__traceback__))
    if _LOADS_A_PROCESSOR.search(files) and not lacks.has_processor():
        return True
    is_loading = _LOADS_A_TOKENIZER.search(files) or _LOADS_A_PROCESSOR.search(files)
    if "tokenizer" in lacks.found:
        return bool(is_loading) or says(error, "start.no_tokenizer")
    return bool(is_loading) and lacks.drop_tokenizer()
