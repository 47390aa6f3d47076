"""Runs the two acts of a rehearsal, each in a process of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.engine import second_act, supervisor
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.engine.manifest import STOPPED, Miniature, Rehearsal
from pytest_vllm_guard.engine.start import settlement
from pytest_vllm_guard.engine.start.launch import Order, RankCount
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.simulator.cuda import execution
from pytest_vllm_guard.simulator.sources import csrc_folder, download

Only = Literal["full", "miniature"]

_NEEDS_PTX = (
    "On a simulated GPU the engine cannot run without its Triton kernels, and --guard-emulate=0 "
    "forbids executing their PTX"
)


@dataclass(frozen=True)
class Acts:
    command: ServeCommand
    gpu: GpuTarget
    seed: int
    say: Callable[[str], object]
    """It is told of progress."""
    shows_log: bool = False
    timeout: float = supervisor.DEFAULT_TIMEOUT
    preloads: bool = True
    source: Path | None = None
    diagnoses: bool = True
    """A miniature that fails is run again, to find the layer and the features of its fault."""
    describes: bool = True
    """After a start that ends early, a check finds the model's layers and estimates its memory."""
    seeds: int = 1
    ranks: RankCount = "few"
    last_stage: str = ""
    """One act goes no further than this."""
    keep: Callable[[Deployment], object] = lambda _: None
    """It is given what is known so far, before each long step that follows a result."""

    def rehearse(self, only: Only | None = None) -> Deployment:
        """A deployment that fails at full size gets no miniature."""
        if self.gpu.simulated and execution.is_forbidden():
            unstarted = Rehearsal(gaps=[_NEEDS_PTX], gap_codes=["no_ptx"])
            return settlement.settle(self._check(), unstarted)
        csrc = csrc_folder.find_csrc(self.source)  # a wrong one is refused before any work
        if only == "miniature":
            return self._in_miniature(csrc, None)
        found = self._at_full_size()
        if not only and found.is_configured and found.rehearsal and not found.rehearsal.failure:
            self.keep(found)
            served = self._in_miniature(csrc, found)
            found.miniature = served.miniature or Miniature()
            second_act.take_judgements(found, served)
            second_act.note_other_backends(found.miniature, found.rehearsal)
        return found

    def _check(self) -> Deployment:
        return supervisor.check(self.command, self.gpu, self.shows_log, self.preloads)

    def _run(self, order: Order, say: Callable[[str], object]) -> Deployment:
        start = supervisor.start_of(order)
        return supervisor.supervise(start, order, say, self.shows_log, self.timeout, self.preloads)

    def _order(self, act: Only) -> Order:
        return Order(self.command, self.gpu, act, self.seed, last_stage=self.last_stage)

    def _note_a_stop(self, run: Rehearsal) -> bool:
        """What was cut short must not read as a pass of the whole."""
        if is_stopped := bool(self.last_stage and run.finished and not run.failure):
            run.add_gap(f"It was to go no further than the stage {self.last_stage!r}", STOPPED)
        return is_stopped

    def _at_full_size(self) -> Deployment:
        found = self._run(self._order("full"), self.say)
        if not (rehearsal := found.rehearsal):
            return found
        is_stopped = self._note_a_stop(rehearsal)
        is_open = found.is_configured and not (is_stopped or settlement.has_answered(found))
        if is_open and self.describes:
            # Known bugs and sweeps go by the layers, and a model that does not fit needs advice.
            self.say("building the model with no weights")
            notes, found = found.notes, self._check()
            found.notes += [each for each in notes if each not in found.notes]
        return settlement.settle(found, rehearsal)

    def _in_miniature(self, csrc: Path | None, full_size: Deployment | None) -> Deployment:
        """The result has the judgements of the command line, and nothing of the full size."""
        lack = None
        if self.gpu.simulated and not csrc:
            try:
                csrc = download.fetch_csrc()
            except SetupError as error:
                lack = f"{error}; name a checkout or the source distribution with --source"
        order = self._order("miniature")
        order = replace(order, source=str(csrc or ""), seeds=self.seeds, ranks=self.ranks)
        first = replace(order, finds_the_layer=self.diagnoses)
        found = self._run(first, lambda text: self.say(f"the miniature: {text}"))
        if not found.rehearsal:
            return found
        miniature = second_act.miniature_of(found)
        if "media" in miniature.features and "not_shrunk" in miniature.run.gap_codes:
            # An encoder may take its full sizes for granted.
            reason = miniature.run.gaps[-1].removeprefix("after that, ")
            self.say("the miniature again, without media")
            found = self._run(replace(order, without="media"), lambda _: None)
            miniature = second_act.miniature_of(found)
            miniature.features = []  # a further start could do without only one of them
            miniature.differs.append(f"With its small encoder, vLLM failed {reason}.")
        if lack and "unfinished_kernel" in miniature.run.gap_codes:
            miniature.run.add_gap(lack, "no_source")
        if miniature.run.gaps and self.gpu.simulated and not self.gpu.computes_engines:
            remedy = (
                "With no GPU, a miniature needs a compute capability of 8 to 10; try --gpu h100"
            )
            miniature.run.add_gap(remedy, "no_contracts")
        self._note_a_stop(miniature.run)
        if self.diagnoses and miniature.run.failure:
            self.keep(replace(full_size or replace(found, rehearsal=None), miniature=miniature))
            second_act.find_features(
                miniature,
                lambda each, stage: self._run(
                    replace(order, without=each, last_stage=stage), lambda _: None
                ),
                self.say,
            )
        judgements = settlement.indispensable(found.judgements)
        return replace(found, rehearsal=None, miniature=miniature, layers=[], judgements=judgements)
