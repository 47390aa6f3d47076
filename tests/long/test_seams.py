"""Each row of the table of seams holds on every supported release, of which CI has only some."""

import pytest

from ci.maintain.suite_runs import borrowed
from ci.maintain.support_window import RELEASES
from tests.releases import test_seams as in_ci


@pytest.mark.parametrize("release", RELEASES)
def test_a_release_breaks_no_seam(release):
    with borrowed(stack := f"vllm-{release}"):
        in_ci.test_a_release_breaks_no_seam(stack)
