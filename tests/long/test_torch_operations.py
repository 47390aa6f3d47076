"""On the simulated GPU, each of torch's operations is right or is a harness error."""

import json
import subprocess
import sys

from ci.maintain.suite_runs import CHECKOUT

CANNOT_BE_COMPARED = {
    "as_strided.partial_views",  # it reads beyond the view, which a copy to the CPU loses
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",  # a real GPU has none either
}


def test_torchs_own_samples():
    script = CHECKOUT / "tests/support/torch_samples.py"
    found = json.loads(subprocess.check_output([sys.executable, script]).splitlines()[-1])
    assert len(found.pop("right")) > 50 * len(found.pop("harness error"))
    assert {name for names in found.values() for name in names} <= CANNOT_BE_COMPARED
