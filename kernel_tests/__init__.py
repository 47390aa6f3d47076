"""The kernel suite: FlashInfer's attention, directly and through vLLM."""

import pytest

SUITE_MARKS = [
    pytest.mark.guard(mode="reuse", default_timeout=120),
    # Deprecations in upstream's own dependencies are not findings of this suite.
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
