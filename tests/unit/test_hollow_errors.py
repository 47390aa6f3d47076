"""An error in building a model is our gap only if it comes from what this machine lacks."""

from types import SimpleNamespace

import pytest

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.start.hollow_errors import without_weights

MODEL, PROCESSOR = "/vllm/model_executor/models/a.py", "/vllm/transformers_utils/processor.py"
TOKENIZER = "/vllm/tokenizers/hf.py"


@pytest.mark.parametrize(
    ("file", "message", "has_files", "raised"),
    [
        (MODEL, "this logits processor is not supported", False, ValueError),
        (MODEL, "the tokenizer's vocabulary is larger than the model's", False, ValueError),
        (MODEL, "meta-llama/a needs another all2all backend", False, ValueError),
        (MODEL, "Cannot copy out of meta tensor", True, NotChecked),
        (PROCESSOR, "no such class", False, NotChecked),
        (PROCESSOR, "no such processor", True, ValueError),
        (TOKENIZER, "no vocabulary", False, NotChecked),
        (TOKENIZER, "a bad tokenizer", True, ValueError),
    ],
)
def test_whose_error_it_is(file, message, has_files, raised):
    lacks = SimpleNamespace(
        found={}, has_processor=lambda: has_files, drop_tokenizer=lambda: not has_files
    )
    with pytest.raises(raised, match=message), without_weights(lacks):
        exec(compile(f"raise ValueError({message!r})", file, "exec"))
