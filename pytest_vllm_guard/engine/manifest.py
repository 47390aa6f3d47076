"""Describes what a rehearsal of a deployment did. docs/run-record.md describes the fields."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.live.kinds.subject import Outcome
from pytest_vllm_guard.seams.kernel_roles import role_of

Feature = Literal[
    "drafts", "the prefix cache", "graphs", "compilation", "batching", "further ranks", "media"
]
COMPARISON = "the comparison"
API_SERVER = "API server"
LOAD = "a load of many clients"
INNER_STAGES = ("compile", "graph capture")
"""These run inside the stage before them, which has then not ended either."""
IN_A_LAYER, OUTSIDE_THE_LAYERS = "in_a_layer", "outside_the_layers"
"""A diagnosis adds one of these clues to a wrong answer."""
STOPPED = "stopped"
"""This is the code of the gap in a rehearsal that was told to go no further."""

# An audit only looks on. trtllm-gen's launcher writes only attention's output, which stays zero.
_CHANGE_NOTHING = frozenset({"unaudited", "headers_unread", "attention_output_unwritten", STOPPED})


@dataclass
class Stage:
    """One stage of the start, or one part of the workload."""

    name: str
    seconds: float = 0.0


@dataclass(frozen=True)
class KernelUse:
    name: str
    launches: int
    evidence: str
    """It is `executed` (from its PTX), `audited` (its host code ran, and its launch was checked)
    or `listed` (its library was not built, so only the call was seen). In a miniature it is
    `executed`, or `contract` (plain torch did its documented work)."""
    origin: str = ""
    role: str = ""
    traits: tuple[str, ...] = ()
    """These two are decided when the kernel is first seen. Reports go by what the record says."""
    module: str = ""
    digest: str = ""
    """A Triton kernel is written in this module, and its code has this digest under any name."""

    def __post_init__(self) -> None:
        if not self.role:
            vars(self)["role"], vars(self)["traits"] = role_of(self.name, self.module)


@dataclass(frozen=True)
class Failure:
    stage: str
    finding: Finding
    detail: str = ""
    """This is the traceback, or the stacks of a crash or a hang."""


@dataclass(frozen=True)
class Substitute:
    """A row of the table of seams that replaced code under test."""

    seam: str
    why: str


@dataclass
class Rehearsal:
    """Sizes are in GiB, for the first rank. One that the start did not reach is None."""

    stages: list[Stage] = field(default_factory=list)
    """These were begun, in this order. Unless `finished` is true, the last one did not end."""
    finished: bool = False
    failure: Failure | None = None
    """This is a fault of vLLM or of the deployment. One that follows a gap is listed as a gap."""
    gaps: list[str] = field(default_factory=list)
    """Each is a reason why the rehearsal cannot say that the deployment holds."""
    gap_codes: list[str] = field(default_factory=list)
    """These name the kinds of gap that there are, each once."""
    left_out: list[str] = field(default_factory=list)
    """These sentences name what was not rehearsed. They do not change the answer."""
    left_out_codes: list[str] = field(default_factory=list)
    """These name the files that it did without, such as `no_tokenizer`."""
    substitutes: list[Substitute] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    """These ranks ran, out of `world_size`."""
    world_size: int = 1
    implementation: str = ""
    checkpoint: str | None = None
    """This says where the tensors' names came from. It is None for dummy weights."""
    backends: dict[str, list[str]] = field(default_factory=dict)
    """The keys are `attention`, `moe`, `gemm`, `all_to_all` and `all_reduce`."""
    weights_gib: float | None = None
    activations_gib: float | None = None
    non_torch_gib: float | None = None
    kv_available_gib: float | None = None
    kv_tokens: int | None = None
    graphs_gib: float | None = None
    allowance_gib: float | None = None
    """The simulated GPU charged this much for its context, kernels, NCCL and graphs."""
    kernels: list[KernelUse] = field(default_factory=list)
    launches_per_decode_step: int | None = None
    compiled_while_serving: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add_gap(self, text: str, code: str) -> None:
        add_new(self.gaps, text)
        add_new(self.gap_codes, code)

    def doubt_failure(self) -> None:
        """Lists the failure as a gap, since it may be a result of an earlier one."""
        if failure := self.failure:
            self.add_gap(f"after that, at {failure.stage}: {failure.finding}", "doubted_failure")
        self.failure = None

    @property
    def stage_to_repeat(self) -> str:
        """A run that is to meet its failure again need go no further than this stage.

        An inner stage comes in several others, and a comparison follows each kind of request.
        """
        assert self.failure
        stage = self.failure.stage
        if stage == COMPARISON:
            served = (each.name for each in reversed(self.stages) if each.name.startswith("serve"))
            return next(served, stage)
        if stage in INNER_STAGES:
            return "warm-up"
        return "configuration" if stage == "import" else stage

    @property
    def is_in_doubt(self) -> bool:
        """Whether a failure after its gaps could be a result of one."""
        return not _CHANGE_NOTHING.issuperset(self.gap_codes)


@dataclass
class Miniature:
    """Describes the second act. Errors and limits are in nats, and None if nothing was compared."""

    run: Rehearsal = field(default_factory=Rehearsal)
    """This has its stages, its failure or its gaps, its backends and its kernels."""
    reference: str = ""
    """It is `transformers`, or `itself` for an architecture that transformers lacks."""
    ranks: int = 0
    collectives: int = 0
    """So many were compared among its ranks, which happens only on a simulated GPU."""
    compared: int = 0
    """So many log-probabilities were compared with the reference."""
    largest_error: float | None = None
    limit: float | None = None
    mean_error: float | None = None
    mean_limit: float | None = None
    contracts: list[str] = field(default_factory=list)
    requests: list[str] = field(default_factory=list)
    kinds: list[Outcome] = field(default_factory=list)
    """A wrong reply spoils nothing else, so it is here, and is no failure of the run."""
    differs: list[str] = field(default_factory=list)
    """These sentences say how it differs from the full size."""
    other_backends: list[str] = field(default_factory=list)
    """These keys of `backends` have another value than at full size."""
    features: list[Feature] = field(default_factory=list)
    without: dict[str, str] = field(default_factory=dict)
    """After a failure, it `passes`, `fails` or is `unknown` without each of its features."""
    first_layer: int | None = None
    weights: str = ""
    """Two miniatures with this digest have the same weights."""
    probe: list[float] = field(default_factory=list)
    """The engine gave these log-probabilities to the tokens of one fixed prompt."""
    has_its_tokenizer: bool = False
    """Its tokenizer was cut from the model's, and is not one of our making."""

    @property
    def has_passed(self) -> bool:
        run = self.run
        return bool(self.compared and run.finished and not (run.failure or run.gaps))

    @property
    def has_an_outside_reference(self) -> bool:
        return self.reference == "transformers"


def add_new(found: list[str], text: str) -> None:
    if text and text not in found:
        found.append(text)
