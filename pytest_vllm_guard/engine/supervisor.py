"""Runs a start in a process of its own, so that its crash or its hang is explained."""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec
import psutil

from pytest_vllm_guard import seams
from pytest_vllm_guard.core import installed
from pytest_vllm_guard.core.cache import cache_root
from pytest_vllm_guard.core.errors import HARNESS_EXIT_STATUS
from pytest_vllm_guard.core.relay import Relay
from pytest_vllm_guard.core.text import fit_to_show
from pytest_vllm_guard.datatypes.errors import Symptom
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.engine.journal import change_texts, take_notes
from pytest_vllm_guard.engine.judgements import ENDED, Deployment, Judgement
from pytest_vllm_guard.engine.manifest import Failure, Rehearsal, Substitute
from pytest_vllm_guard.engine.safety import consent
from pytest_vllm_guard.engine.start import settlement
from pytest_vllm_guard.engine.start.launch import Order, Start
from pytest_vllm_guard.engine.start.vllm_warnings import Warnings
from pytest_vllm_guard.fence.folder import Fence
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.variables import real_variables, real_workspace, toolkit_for
from pytest_vllm_guard.isolation.compilers import compiling, is_downloading
from pytest_vllm_guard.isolation.deaths import FAULTS, Explanation
from pytest_vllm_guard.isolation.programs import Program
from pytest_vllm_guard.seams.targets import describe_break
from pytest_vllm_guard.simulator import environment
from pytest_vllm_guard.simulator.policy import REHEARSAL, SERVER, SUITE
from pytest_vllm_guard.simulator.sources import SOURCE_VARIABLE
from pytest_vllm_guard.triage.lines import parse

DEFAULT_TIMEOUT = 600.0

_POLICIES = {"check": SUITE, "full": REHEARSAL, "miniature": SERVER}
_LONGEST_COMPILATION = 3600.0
_PATIENCE_AFTER_A_REFUSAL = 120.0
_LEAST_FREE_BYTES = 8 << 20
_POLL_SECONDS = 0.25
_PROGRESS_SECONDS = 30.0
_LONGEST_LINE = 400
_MAY_REACH_OUT = ("command line", "configuration", "model")
_UNCAUGHT = re.compile(r'Traceback \(most recent call last\):\n  File "<string>", line 1, in <mod')


def start_of(order: Order) -> Start:
    installed.require_installed("vllm")
    if order.gpu.simulated:
        ours = environment.simulated_variables(order.gpu, _POLICIES[order.act])
        ours[SOURCE_VARIABLE] = order.source
    else:
        ours = real_variables(order.gpu, toolkit_for(order.gpu))
    return Start.of(f"{__package__}.start.process", order.command, order.gpu, ours)


def check(
    command: ServeCommand, gpu: GpuTarget, shows_log: bool = False, preloads: bool = True
) -> Deployment:
    """Takes a start as far as vLLM's configuration, and then builds the model with no weights."""
    order = Order(command, gpu, "check")
    return supervise(start_of(order), order, lambda _: None, shows_log, DEFAULT_TIMEOUT, preloads)


def supervise(
    start: Start,
    order: Order,
    say: Callable[[str], object],
    shows_log: bool,
    timeout: float,
    preloads: bool = True,
) -> Deployment:
    """`say` is told of progress. A hang is `timeout` seconds of silence; 0 means no limit."""
    log, given, outside = (
        _Log(shows_log),
        msgspec.json.encode(order),
        environment.variables_outside(),
    )
    with (
        contextlib.closing(Relay(log.hear)) as relay,
        contextlib.closing(Program(given, relay.file, outside, preloads)) as program,
        start.fenced(program.scratch) as (fence, variables),
    ):
        watch = _Watch(program, relay, log, say, fence)
        (seam_notes := program.scratch / "seams").mkdir()
        variables[seams.NOTES_VARIABLE] = str(seam_notes)
        program.start(start.words(watch.output), variables, start.folder)
        why = watch.until_the_end(timeout or math.inf, _compile_cache(start))
        take_notes(watch.output, watch.rehearsal)
        used, broken = seams.read_notes(seam_notes)
        refused, full = fence.refused(), _full_disk(program.scratch, cache_root())
    found, rehearsal = watch.saved, watch.rehearsal
    found.command, found.gpu_class = str(order.command), order.gpu.gpu_class
    found.notes += start.theirs.notes
    found.judgements += map(consent.judgement_of, start.theirs.withheld)
    if order.act == "check" or settlement.obstacle(found):
        found.rehearsal = None
        found.judgements += [
            Judgement(each.id, "not_checked", describe_break(each), "broken_seam")
            for each in broken
        ]
    else:
        rehearsal.substitutes = [Substitute(each.id, each.why) for each in used]
        rehearsal.warnings = log.warnings.found
        for seam in broken:
            rehearsal.add_gap(describe_break(seam), "broken_seam")
        # A server's engine does not run our other checks, so only we can die in them.
        if any(each.code == ENDED and each.subject != "configuration" for each in found.judgements):
            rehearsal.add_gap("The check of the command line did not end", ENDED)
        _conclude(rehearsal, why, log.last_line, full, refused)
    _conclude_the_check(found, why, log.last_line, refused)
    return msgspec.convert(change_texts(msgspec.to_builtins(found), fit_to_show), Deployment)


def _conclude_the_check(
    found: Deployment, why: Explanation | None, last_line: str, refused: str | None
) -> None:
    unmet = refused
    for index, each in enumerate(found.judgements):
        if each.code == ENDED:
            cause = f": {why.finding}" if why else ""
            each = replace(each, text=f"vLLM's process ended{cause}. Its last line: {last_line}")
        # The stage that stopped the check may have failed only because of the fence.
        if unmet and each.subject in _MAY_REACH_OUT and each.outcome != "passed":
            each = replace(each, outcome="not_checked", text=f"{unmet}. Then: {each.text}")
            unmet = None
        found.judgements[index] = each
    if unmet and not found.rehearsal:  # a manifest says it itself
        found.notes.append(f"{unmet}.")


def _conclude(
    rehearsal: Rehearsal,
    why: Explanation | None,
    last_line: str,
    full_disk: str | None,
    refused: str | None,
) -> None:
    if why:
        _take_explanation(rehearsal, why, last_line)
    if rehearsal.finished and not rehearsal.failure:
        rehearsal.left_out += [f"{refused}."] if refused else []
    elif cause := full_disk or refused:
        rehearsal.gaps.insert(0, cause)
        rehearsal.gap_codes.append("full_disk" if full_disk else "fenced")
    if "broken_seam" in rehearsal.gap_codes or full_disk or refused:
        rehearsal.doubt_failure()
    if not (rehearsal.finished or rehearsal.failure or rehearsal.gaps):
        rehearsal.add_gap(f"The engine's process ended early. Its last line: {last_line}", ENDED)


def _compile_cache(start: Start) -> Path:
    """The engine may wait for a module that another process builds in this folder."""
    return Path(start.variables.get("FLASHINFER_WORKSPACE_BASE") or real_workspace())


def _full_disk(*folders: Path) -> str | None:
    """A compiler that runs out of room fails in many ways, and seldom says why."""
    for folder, variable in zip(folders, ("TMPDIR", "VLLM_GUARD_CACHE"), strict=True):
        with contextlib.suppress(OSError):
            status = os.statvfs(folder)
            lacks_inodes = status.f_files and not status.f_favail
            if lacks_inodes or status.f_bavail * status.f_frsize < _LEAST_FREE_BYTES:
                return f"The disk of {folder} is full; make room, or set {variable}"
    return None


class _Log:
    def __init__(self, is_shown: bool) -> None:
        self._is_shown = is_shown
        self.warnings = Warnings()
        self.last_line = ""
        self.has_uncaught_error = False
        self.only_waits = False
        """The latest lines said no more than that vLLM is waiting."""

    def hear(self, text: str) -> None:
        if self._is_shown:
            print(text, end="", file=sys.stderr, flush=True)
        lines = text.strip().split("\n")
        self.last_line = lines[-1][:_LONGEST_LINE] or self.last_line
        self.has_uncaught_error |= bool(_UNCAUGHT.search(text))
        self.only_waits = all(map(seams.pattern("start.still_waiting").search, lines))
        # A progress bar of any length may stand in front of a warning.
        for line in (line[line.find("WARNING ") :] for line in lines if "WARNING " in line):
            for each in parse(line, "", 0):
                if each.level == "WARNING":
                    self.warnings.add(each.message)


class _Watch:
    def __init__(
        self, program: Program, relay: Relay, log: _Log, say: Callable[[str], object], fence: Fence
    ) -> None:
        self._program, self._relay, self._log, self._say = program, relay, log, say
        self._fence = fence
        self.output = program.scratch / "journal.json"
        unbegun = Judgement("start", "not_checked", code=ENDED)
        self.saved = Deployment("", judgements=[unbegun], rehearsal=Rehearsal())
        self._version: object = None
        self._log_bytes = 0
        self._last_said = time.monotonic()
        self._began = {_last_stage(self.rehearsal): self._last_said}

    @property
    def rehearsal(self) -> Rehearsal:
        assert self.saved.rehearsal
        return self.saved.rehearsal

    def until_the_end(self, timeout: float, compile_cache: Path) -> Explanation | None:
        """Returns what went wrong, if the process could not say that itself."""
        program, quiet, waited, last = self._program, 0.0, 0.0, time.monotonic()
        while not program.has_ended(_POLL_SECONDS):
            below = program.descendants()
            program.diagnosis.note(below)
            source = compiling(program.pid, below, compile_cache)
            downloads = is_downloading(program.pid, below)
            activity = f"compiling {source}" if source else "downloading" if downloads else ""
            passed, last = time.monotonic() - last, time.monotonic()
            if self._shows_life():
                quiet = waited = 0.0
            elif activity:
                waited += passed
            else:
                quiet += passed
            if waited > _LONGEST_COMPILATION:
                text = f"We gave up after {_LONGEST_COMPILATION:g} s of {activity}"
                return Explanation.of_harness_error(text)
            if quiet > _PATIENCE_AFTER_A_REFUSAL and self._fence.refused_a_connection():
                return Explanation.of_harness_error(f"The engine waited for {quiet:.0f} s")
            if quiet > timeout:
                with contextlib.suppress(psutil.NoSuchProcess):  # it has just ended
                    return self._explain_hang(psutil.Process(program.pid), below, timeout)
            self._show_progress(activity)
        self._shows_life()
        self._relay.pass_on(has_ended=True)
        return self._explain_end()

    def _shows_life(self) -> bool:
        log_bytes, earlier = self._relay.size(), (self._version, self._log_bytes)
        self._log.only_waits = False
        self._relay.pass_on()
        self._read_output()
        self._log_bytes = log_bytes
        return self._version != earlier[0] or (log_bytes > earlier[1] and not self._log.only_waits)

    def _read_output(self) -> None:
        if (version := _version_of(self.output)) == self._version:
            return
        self._version, known = version, {stage.name for stage in self.rehearsal.stages}
        try:
            self.saved = msgspec.json.decode(self.output.read_bytes(), type=Deployment)
        except (OSError, msgspec.DecodeError) as error:
            text = f"Harness error: the journal could not be read ({error})"
            self.rehearsal.add_gap(text, "harness")
        for stage in self.rehearsal.stages:  # one that comes again moves to the end
            if stage.name not in known:
                self._began[stage.name] = self._last_said = time.monotonic()
                self._say(fit_to_show(stage.name))

    def _show_progress(self, activity: str) -> None:
        if (now := time.monotonic()) - self._last_said >= _PROGRESS_SECONDS:
            self._last_said, stage = now, _last_stage(self.rehearsal)
            parts = (stage, f"{now - self._began[stage]:.0f} s so far", activity)
            self._say(fit_to_show(", ".join(filter(None, parts))))

    def _explain_hang(
        self, process: psutil.Process, below: list[psutil.Process], timeout: float
    ) -> Explanation:
        silence = Symptom(f"Timeout: no sign of life for {timeout:g} s", "timeout.silence")
        why = self._program.diagnosis.explain_hang(process, below, "hang", silence)
        return self._with_first_cause(why)

    def _explain_end(self) -> Explanation | None:
        program = self._program
        if not program.status:
            return self._dead_descendant()
        why = program.diagnosis.explain_end(program.pid, program.status)
        if program.status == 1 and self._log.has_uncaught_error:  # it catches all that vLLM raises
            why = Explanation.of_harness_error("Harness error: the engine's process failed")
        is_a_cause = program.status == HARNESS_EXIT_STATUS or -program.status in FAULTS
        return why if is_a_cause else self._with_first_cause(why)

    def _dead_descendant(self) -> Explanation | None:
        why = self._program.diagnosis.explain_failure(self._program.pid, [])
        return why if why and why.finding else None

    def _with_first_cause(self, why: Explanation) -> Explanation:
        """An engine that has lost a worker waits or exits, and that is only a symptom."""
        dead = self._dead_descendant()
        return Explanation(dead.finding, why.text) if dead else why


def _version_of(path: Path) -> object:
    with contextlib.suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size
    return None


def _last_stage(rehearsal: Rehearsal) -> str:
    return rehearsal.stages[-1].name if rehearsal.stages else "start"


def _is_ours(why: Explanation) -> bool:
    """A kill comes from this machine, as from its OOM killer, and says nothing about vLLM."""
    finding = why.finding
    return finding is None or finding.kind == "harness" or finding.was_killed


def _take_explanation(rehearsal: Rehearsal, why: Explanation, last_line: str) -> None:
    assert why.finding
    stage, earlier = _last_stage(rehearsal), rehearsal.failure
    # What the engine raised is the root, unless it was raised because a descendant had died.
    if earlier and not why.finding.is_of_a_descendant:
        return
    if _is_ours(why) or rehearsal.is_in_doubt or not rehearsal.stages:
        rehearsal.failure = None
        text = f"{why.finding}, in the stage {stage!r}. The last line: {last_line}"
        rehearsal.add_gap(text, ENDED)
        return
    then = f"\n\nThen the engine failed: {earlier.finding}\n{earlier.detail}" if earlier else ""
    rehearsal.failure = Failure(earlier.stage if earlier else stage, why.finding, why.text + then)
