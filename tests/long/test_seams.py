"""Each row of the table of seams holds on the supported releases that CI does not install."""

import pytest

from ci.maintain.suite_runs import borrowed
from tests.releases import test_seams as in_ci


@pytest.mark.parametrize("stack", ["vllm-0.19.0"])
def test_a_release_breaks_no_seam(stack):
    with borrowed(stack):
        in_ci.test_a_release_breaks_no_seam(stack)
