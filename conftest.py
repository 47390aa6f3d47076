"""The checkout's own set-up. A wheel has no such file, and its suites need none.

Because this file is here, pytest puts the checkout on the import path, so the tests can import
`ci`, `tests.support` and the suites.
"""

import pytest

collect_ignore = ["tests/long"]  # they run when they are named, as ci/matrix does


def pytest_configure(config):
    if not hasattr(config.option, "guard_gpu"):
        raise pytest.UsageError(
            "this Python has not loaded pytest-vllm-guard; run ci/pytest, which installs all that "
            "is needed, or: pip install --editable '.[test]'"
        )
