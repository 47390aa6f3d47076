"""The kernel suite: FlashInfer's attention, directly and through vLLM."""

import pytest

SUITE_MARKS = [
    pytest.mark.guard(mode="reuse", default_timeout=120),
    # What upstream's own dependencies deprecate is no finding of this suite.
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
