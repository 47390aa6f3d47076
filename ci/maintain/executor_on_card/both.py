"""A fixture with which each launch that finishes in the executor is repeated on the card."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pytest

from ci.maintain.executor_on_card import card
from tests.support import executor_driver
from tests.support.executor_driver import Array, Job

# The PTX manual leaves it open what a card does with the first. The others race on purpose.
NOT_LAUNCHED = (b"arrive_then_sync",)
SETTLED_PART: dict[bytes, Callable[[Array], Array]] = {
    b"staged_copies": lambda array: array[-1],
    b"take_tickets": np.sort,
}


@pytest.fixture(autouse=True)
def on_both(monkeypatch: pytest.MonkeyPatch) -> None:
    in_executor = executor_driver.execute

    def execute(job: Job, values: Array, arrays: dict[int, Array]) -> tuple[int, bytes]:
        copies = {i: each.copy() if each.flags.writeable else each for i, each in arrays.items()}
        ending, why = in_executor(job, values, arrays)
        if not ending and job.kernel not in NOT_LAUNCHED:
            card.execute(job, values, copies)
            settled = SETTLED_PART.get(job.kernel, np.asarray)
            for index, array in arrays.items():
                ours, theirs = settled(array), settled(copies[index])
                if array.dtype.kind == "f":  # Tensor cores add in another order.
                    np.testing.assert_allclose(ours, theirs, rtol=0, atol=4e-6)
                else:
                    np.testing.assert_array_equal(ours, theirs)
        return ending, why

    monkeypatch.setattr(executor_driver, "execute", execute)
