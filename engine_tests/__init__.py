"""The engine suite: vLLM's scheduler, engine core, output processor, model runner and server."""

import pytest

SUITE_MARKS = [
    pytest.mark.guard(mode="reuse", default_timeout=600),
    # Deprecations in upstream's own dependencies are not findings of this suite.
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
