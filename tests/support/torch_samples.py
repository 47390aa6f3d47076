"""Runs torch's own samples of each operation on a simulated GPU and on the CPU.

It prints one JSON object, with the operations' names under each verdict.
"""

import collections
import itertools
import json
import warnings

from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.simulator import activate
from pytest_vllm_guard.simulator.cuda import log

SAMPLES = 4


def verdict_on(operation, dtype):
    import torch

    def moved(value):
        if isinstance(value, torch.Tensor):
            return value.cpu()
        return "cpu" if str(value).startswith("cuda") else value

    def called(sample):
        return operation(sample.input, *sample.args, **sample.kwargs)

    try:
        for sample in itertools.islice(operation.sample_inputs("cuda:0", dtype), SAMPLES):
            on_cpu = sample.transform(moved)
            on_cpu.kwargs = {name: moved(value) for name, value in on_cpu.kwargs.items()}
            got, expected = called(sample), called(on_cpu)
            if not operation.has_nondeterministic_output and not is_random(operation):
                torch.testing.assert_close(got, expected, check_device=False, equal_nan=True)
        verdict = "right"
    except HarnessError:
        verdict = "harness error"
    except Exception as error:
        verdict = f"wrong: {error!r}"[:200]
    codes = {gap.code for gap in log.take_log().gaps}
    return "harness error" if codes & {log.ESCAPED, "unmodelled"} else verdict


def is_random(operation):
    """torch seeds these before each call, but the CPU and a GPU draw different numbers."""
    return "wrapper_set_seed" in getattr(getattr(operation.op, "__code__", None), "co_names", ())


def main():
    activate("h100")
    warnings.simplefilter("ignore")
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    log.start_afresh()
    found = collections.defaultdict(list)
    # The CPU has no jiterator to compare with, though torch lists it as supported there.
    operations = [each for each in op_db if not each.name.startswith("jiterator")]
    for operation, dtype in itertools.product(operations, (torch.float32, torch.int64)):
        if all(dtype in operation.supported_dtypes(device) for device in ("cpu", "cuda")):
            found[verdict_on(operation, dtype)].append(operation.full_name)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
