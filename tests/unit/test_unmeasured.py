"""Under `simulate`, only a failure that comes from a time or a statistic of memory is excused."""

import ast
import json
import math
import pickle
import statistics
import unittest

import numpy as np
import pytest

from pytest_vllm_guard.simulator.torch.dependence import reason_for
from pytest_vllm_guard.simulator.torch.unmeasured import MEMORY, marked, no_time

OURS = [
    "assert time() < 5",
    "assert (\n    time() < 5\n), 'slow'",
    "assert not memory() == 0",
    "assert (memory() - memory()) / 2**20 > 0.5",
    "assert round(memory(), 2) * 1.5 > 1",
    "memory_allocated = memory\nassert 1.5 * memory_allocated() > 1",
    "ok = time() < 5\nassert ok",
    "assert total == 16 and time() < 5",
    "assert all(each < 5 for each in [time(), time()])",
    "times = [time(), time()]\nassert np.mean(times) < 5",
    "mean = np.float32(np.mean([time()]) * 2)\nassert mean < 5",
    "assert statistics.median([time()] * 3) < 5",
    "found = {'total': 1, 'ms': time()}\nassert found['ms'] == pytest.approx(1)",
    "if memory() < 10:\n    raise ValueError",
    "if not time() < 5:\n    pytest.fail('slow')",
    "unittest.TestCase().assertGreater(memory(), 1)",
    "ratio = 10 / memory()",
    "repeats = int(100 / time())",
    "assert pickle.loads(pickle.dumps(memory())) > 0",
]
THEIRS = [
    "print(time(), memory())\nassert total == 17",
    "ms = time()\nassert total == 17, f'{ms}'",
    "ms = time()\nassert total == 17, ms",
    "if time() > 5:\n    print('slow')\nassert total == 17",
    "if memory() < 10:\n    assert total == 17",
    "used = memory()\nassert used < 10 and total == 17",
    "ms = time()\nassert total == 17 and ms < 5",
    "ms, error = time(), math.nan\nassert error < 1e-3",
    "found = {'total': total, 'ms': time()}\nassert found['total'] == 17",
    "def is_right(found): return found[0] == 17\nfound = total, time()\nassert is_right(found)",
    "def run(): print(max(time(), 1)); return total\nassert run() == 17",
    "def check(value):\n    assert value < 5\ncheck(memory())\ncheck(total)",
    "ms = time()\nnp.testing.assert_allclose(total, 17, err_msg=f'{ms}')",
    "ms = time()\nif total != 17:\n    pytest.fail(f'{ms}')",
]


@pytest.mark.parametrize("is_rewritten", [False, True], ids=["script", "test"])
@pytest.mark.parametrize("source", OURS + THEIRS)
def test_a_failure_is_excused_only_if_its_condition_read_such_a_value(source, is_rewritten, write):
    from _pytest.assertion.rewrite import rewrite_asserts  # noqa: TID251

    path, tree = write(source, "failing.py"), ast.parse(source)
    if is_rewritten:
        rewrite_asserts(tree, source.encode(), str(path))
    names = {each.__name__: each for each in (math, pickle, pytest, statistics, unittest)}
    names |= {"np": np, "total": 16, "time": no_time, "memory": lambda: marked(0, MEMORY)}
    with pytest.raises((Exception, pytest.fail.Exception)) as failure:
        exec(compile(tree, path, "exec"), names)
    assert not failure.errisinstance((NameError, TypeError))
    assert bool(reason_for(failure.value)) == (source in OURS)


def test_a_marked_value_is_otherwise_an_ordinary_number():
    used = marked({"all": {"peak": 6}}, MEMORY)["all"]["peak"]
    assert json.dumps([used, used // 4, used / 4, 2.5 + used]) == "[6, 1, 1.5, 8.5]"
    assert f"{used} {used > 1} {used / 4:.1f} {no_time():.2f}" == "6 True 1.5 nan"
    assert ([0, 1] * used, {6: "a"}[used], used != "6") == ([0, 1] * 6, "a", True)
