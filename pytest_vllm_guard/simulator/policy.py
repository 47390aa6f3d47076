"""Says how the simulated GPU behaves. Code reads the field that it depends on, never a preset."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from typing import Literal

POLICY_VARIABLE = "GUARD_SIMULATED_POLICY"  # as in cuda/native/policy.h


@dataclasses.dataclass(frozen=True)
class Policy:
    compute: Literal["all", "steering"] = "all"
    """Steering is the integers that an engine decides by, and few floats."""
    execution: Literal["on_request", "from_the_start"] = "on_request"
    """This is when a process loads the PTX executor. Under --guard-emulate=0, none ever does."""
    torch_kernels: Literal["replaced", "launched"] = "replaced"
    """The CPU computes either way. If they are launched too, torch.compile works."""
    libraries: Literal["built", "listed"] = "built"
    """Of what libraries compile at run time, `listed` builds only what is quick and computed."""
    contracts: bool = False
    """Plain torch does the work of the kernels in contracts/, which cannot be executed."""
    allocator: Literal["exact", "caching", "bounded"] = "exact"
    """An allocation for each tensor shows an overrun. torch's caching allocator counts memory.
    If that is `bounded`, it tells the simulator where each tensor ends."""
    launches: Literal["logged", "tallied"] = "logged"
    graphs: Literal["refused", "counted", "replayed"] = "refused"
    unfinished_kernel: Literal["stops_all", "stops_itself"] = "stops_all"
    """Later kernels would read what it did not write. An engine must go on, to name them all."""
    ranks: Literal["refused", "absent", "real"] = "refused"
    """One rank stands for `absent` ones. `real` ones are processes, which ranks/switch.py joins."""
    timers: Literal["refused", "unmeasured", "tied"] = "refused"
    budget: bool = False
    """torch's operations are charged to a test's budget, as PTX is."""
    weights: Literal["as_asked", "dummy"] = "as_asked"
    """With `dummy`, an engine reads no checkpoint, whatever its program asks for."""
    foreign: bool = False
    """The program knows nothing of us, so all its tests get the GPU, and we judge what they met."""

    def variables(self) -> dict[str, str]:
        """A process that starts with these has this policy, in Python and in C++."""
        return {POLICY_VARIABLE: json.dumps(dataclasses.asdict(self))}


SUITE = Policy()
SIMULATE = Policy(execution="from_the_start", timers="unmeasured", budget=True, foreign=True)
REHEARSAL = Policy(
    compute="steering",
    execution="from_the_start",
    torch_kernels="launched",
    libraries="listed",
    allocator="caching",
    launches="tallied",
    graphs="counted",
    unfinished_kernel="stops_itself",
    ranks="absent",
    timers="tied",
)
SCRIPTED_ENGINE = dataclasses.replace(REHEARSAL, weights="dummy")
MINIATURE = dataclasses.replace(
    REHEARSAL, compute="all", contracts=True, allocator="bounded", graphs="replayed"
)
SERVER = dataclasses.replace(MINIATURE, ranks="real")


@functools.cache
def policy() -> Policy:
    """Returns what this process was started with, which is the default off the simulated GPU."""
    return Policy(**json.loads(os.environ.get(POLICY_VARIABLE, "{}")))
