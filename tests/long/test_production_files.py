"""A deployment that names production, on the releases that an upgrade starts from."""

import pytest

from tests.releases import test_production_files as newest
from tests.support.helpers import MIDDLE

listeners, model = newest.listeners, newest.model


@pytest.mark.parametrize("stack", [MIDDLE, "vllm-0.26.0"])
def test_an_older_release_touches_nothing(vllm_guard, write, model, listeners, tmp_path, stack):
    newest.test_a_rehearsal_touches_nothing_that_the_file_names(
        vllm_guard, write, model, listeners, tmp_path, stack
    )
